"""From tables as people save them to the arrays that a network trains on, and back to files.

`__all__` lists the public names. The others serve the rest of the package, which imports only from here.
"""

# ruff: noqa: F401

from torchregress.tables.columns import as_numbers, is_empty, kind_of
from torchregress.tables.copies import originals
from torchregress.tables.encoder import Encoder
from torchregress.tables.layout import SETTINGS, Layout
from torchregress.tables.locating import locate, sheet_notes
from torchregress.tables.missing import declared_codes
from torchregress.tables.names import Header
from torchregress.tables.parquet import Dataset, is_parquet
from torchregress.tables.reading import column_names, read_batches, read_table
from torchregress.tables.roles import Roles
from torchregress.tables.rows import RENAMED, Parts, Rows, as_frame, as_parts, has_names, weighted
from torchregress.tables.selection import input_rows, labelled_rows
from torchregress.tables.splits import Split, split_rows
from torchregress.tables.survey import memory_of, parse_outcomes, respellings
from torchregress.tables.writing import write_batches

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
