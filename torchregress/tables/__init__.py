"""From tables as people save them to the arrays that a network trains on, and back to files."""

from torchregress.tables.encoder import Encoder
from torchregress.tables.layout import Layout
from torchregress.tables.reading import read_batches, read_table
from torchregress.tables.roles import Roles
from torchregress.tables.rows import Rows
from torchregress.tables.splits import Split, split_rows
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
