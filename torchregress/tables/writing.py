"""Writing CSV, TSV and Parquet files in batches."""

import csv
import io
import json
import os
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import BinaryIO

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from torchregress._utils.errors import InputError
from torchregress._utils.files import atomic
from torchregress.tables.parquet import PARQUET
from torchregress.tables.spelling import as_text, is_opaque


def write_batches(path: str | os.PathLike[str], frames: Iterable[pd.DataFrame]) -> None:
    """Write frames with the same columns as one file, which appears whole or not at all.

    The extension chooses the format. In CSV and TSV, text that a spreadsheet would run as a formula, such
    as =1+1, gets an apostrophe in front. Everything else, 007 and -5 included, is written as it is.
    """
    suffix = Path(path).suffix.lower()
    if suffix not in (".csv", ".tsv", ".txt", *PARQUET):
        raise InputError(f"Cannot tell which format {path} should have. End it in .csv, .tsv or .parquet.")
    tables = map(_table, frames)
    if (first := next(tables, None)) is None:
        raise InputError(f"There are no rows to write to {path}.")
    with atomic(path) as scratch, scratch.open("wb") as file:
        if suffix in PARQUET:
            _write_parquet(file, first, tables)
        else:
            _write_text(file, first, tables, "\t" if suffix == ".tsv" else ",")


def _table(frame: pd.DataFrame) -> pa.Table:
    table = pa.Table.from_pandas(frame, preserve_index=False)
    # Each batch has its own dictionary, whose indices may be wider than the first's.
    fields = [
        field.with_type(field.type.value_type) if pa.types.is_dictionary(field.type) else field
        for field in table.schema
    ]
    metadata = table.schema.pandas_metadata
    for column in metadata["columns"]:
        # pandas cannot read some of the names that it gives to Arrow's types.
        if column["numpy_type"].endswith("[pyarrow]"):
            column["numpy_type"] = "object"
    return table.cast(pa.schema(fields, {"pandas": json.dumps(metadata)}))


def _write_parquet(file: BinaryIO, first: pa.Table, rest: Iterator[pa.Table]) -> None:
    import pyarrow.parquet as pq

    with pq.ParquetWriter(file, first.schema) as writer:
        for table in chain([first], rest):
            writer.write_table(table.cast(first.schema))


def _write_text(file: BinaryIO, first: pa.Table, rest: Iterator[pa.Table], separator: str) -> None:
    header = io.StringIO()
    names = _defuse(pa.array(first.column_names)).to_pylist()
    csv.writer(header, delimiter=separator, lineterminator="\n").writerow(names)
    file.write(header.getvalue().encode())
    for table in chain([first], rest):
        columns = [column if _is_number(column.type) else _defuse(column) for column in table.columns]
        text = (column for column in columns if not _is_number(column.type))
        # Arrow quotes all text or none.
        quote = any(pc.any(pc.match_substring_regex(column, '[,;\t"\r\n]')).as_py() for column in text)
        options = pyarrow.csv.WriteOptions(
            include_header=False, delimiter=separator, quoting_style="needed" if quote else "none"
        )
        pyarrow.csv.write_csv(pa.table(columns, names), file, options)


def _is_number(dtype: pa.DataType) -> bool:
    return pa.types.is_floating(dtype) or pa.types.is_integer(dtype)


def _defuse(cells: pa.Array) -> pa.Array:
    if is_opaque(cells.type):
        cells = pa.array(as_text(cells.to_pandas(types_mapper=pd.ArrowDtype)))
    text = pc.cast(cells, pa.string())
    number = pc.match_substring_regex(text, r"^[+-]([\d.,]*([eE][+-]?\d+)?|inf)$")
    return pc.if_else(number, text, pc.replace_substring_regex(text, r"^(\s*[-=+@]|[\t\r])", r"'\1"))
