"""From tables as people save them to the arrays that a network trains on, and back to files.

`__all__` lists the public names. The others serve the rest of the package, which imports only from here.
"""

# ruff: noqa: F401

from torchregress.tables.base_levels import linear_encoder
from torchregress.tables.columns import Header, as_labels, as_numbers, is_empty, kind_of
from torchregress.tables.encoder import Encoder, require_distinct_groups
from torchregress.tables.files import (
    column_names,
    locate,
    read_batches,
    read_table,
    sheet_notes,
    write_batches,
)
from torchregress.tables.folds import blocks, folds
from torchregress.tables.layout import SETTINGS, Layout
from torchregress.tables.missing import declared_codes
from torchregress.tables.numeric import ENVELOPE_COLUMNS, SAMPLE_ROWS, Envelope, Scaler
from torchregress.tables.parquet import Dataset, is_parquet
from torchregress.tables.parsing import memory_of, parse_outcomes, respellings
from torchregress.tables.roles import Roles, input_rows, labelled_rows
from torchregress.tables.rows import RENAMED, Parts, Rows, as_frame, as_parts, has_names, weighted
from torchregress.tables.series import completed, with_series
from torchregress.tables.splits import Split, originals, rolling_origins, split_rows

__all__ = [
    "Encoder",
    "Layout",
    "Roles",
    "Rows",
    "Split",
    "read_batches",
    "read_table",
    "split_rows",
    "write_batches",
]
