"""Reading a Parquet file, or a folder of them, in batches."""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from torchregress._utils.errors import InputError
from torchregress.tables.columns import UNNAMED, key
from torchregress.tables.layout import no_rows
from torchregress.tables.spelling import as_text, is_opaque

PARQUET = (".parquet", ".pq")

_EXACT_DIGITS = 15
_ROWS_AT_ONCE = 1024
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"
_MASKED = {pa.int64(): pd.Int64Dtype(), pa.uint64(): pd.UInt64Dtype(), pa.bool_(): pd.BooleanDtype()}
"""Plain NumPy would turn integers into floats beside a missing value, and round 64-bit ids."""


def is_parquet(path: Path) -> bool:
    return path.suffix.lower() in PARQUET or path.is_dir()


@dataclass
class Dataset:
    """The files that make one table.

    Attributes:
        parts: Each file, with the cells that its folders' names give, as year=2024 does.
        schema: The columns of all the files together.
    """

    parts: dict[str, dict[str, str | None]]
    schema: pa.Schema
    n_rows: int

    @classmethod
    def open(cls, path: Path) -> "Dataset":
        import pyarrow.parquet as pq

        parts = _partitions(path) if path.is_dir() else {str(path): {}}
        schemas, n_rows = [], 0
        for name in parts:
            with open(name, "rb") as file:
                try:
                    source = pq.ParquetFile(file)
                except pa.ArrowInvalid:
                    raise InputError(
                        f"{name} is not a Parquet file, or is damaged. Restore it, or name another."
                    ) from None
                schemas.append(source.schema_arrow)
                n_rows += source.metadata.num_rows
        if not n_rows:
            raise no_rows(path)
        schema = schemas[0] if len(schemas) == 1 else pa.unify_schemas(schemas, promote_options="permissive")
        return cls(parts, schema if path.is_file() else schema.remove_metadata(), n_rows)

    def tables(self, rows: int, columns: list[str] | None = None) -> Iterator[pa.Table]:
        import pyarrow.parquet as pq

        fields = [field for field in self.schema if columns is None or field.name in columns]
        for name, cells in self.parts.items():
            with open(name, "rb") as file:
                source = pq.ParquetFile(file, buffer_size=1 << 16, pre_buffer=False)
                for batch in source.iter_batches(rows, columns=columns):
                    table = pa.Table.from_batches([batch])
                    if len(self.parts) > 1:
                        table = pa.table([_column(table, field) for field in fields], pa.schema(fields))
                    for label in [label for label in cells if label not in table.column_names]:
                        table = table.append_column(
                            label, pa.repeat(pa.scalar(cells[label], pa.string()), len(table))
                        )
                    yield table

    def vectors(self, skipped: Collection[str]) -> dict[str, int]:
        """The length of each column whose cells are all lists of as many numbers, as embeddings are."""
        lengths: dict[str, set[int]] = {
            field.name: set()
            for field in self.schema
            if _holds_numbers(field.type) and key(field.name) not in skipped
        }
        for table in self.tables(_ROWS_AT_ONCE, list(lengths)) if lengths else ():
            for name, seen in lengths.items():
                seen.update(pc.unique(pc.list_value_length(table[name])).drop_null().to_pylist())
        return {name: max(seen) for name, seen in lengths.items() if len(seen) == 1}

    def ranges(self) -> dict[str, range]:
        """A named index of evenly spaced numbers, which pandas keeps only in the file's metadata."""
        indices: list[Any] = (self.schema.pandas_metadata or {}).get("index_columns", [])
        named = [index for index in indices if isinstance(index, dict) and index["name"] is not None]
        spans = {str(index["name"]): range(index["start"], index["stop"], index["step"]) for index in named}
        return {
            name: span
            for name, span in spans.items()
            if len(span) == self.n_rows and name not in self.schema.names
        }


def _partitions(folder: Path) -> dict[str, dict[str, str | None]]:
    import pyarrow.dataset as ds

    # A schema of our own spares Arrow opening a file, and then `Dataset.open` can name one that is foreign.
    files = ds.dataset(str(folder.absolute()), pa.schema([]), "parquet").files
    if not files:
        raise InputError(f"The folder {folder} holds no Parquet files. Name a file.")
    cells = {name: _folder_cells(Path(name).relative_to(folder.absolute())) for name in files}
    absent = dict.fromkeys(label for named in cells.values() for label in named)
    return {name: absent | cells[name] for name in sorted(cells)}


def _folder_cells(file: Path) -> dict[str, str | None]:
    """The cells that a file's folders name, as text. Arrow's own reading would make 7 of 007."""
    pairs = (part.split("=", 1) for part in file.parent.parts if "=" in part)
    return {unquote(label): None if cell == _NULL_PARTITION else unquote(cell) for label, cell in pairs}


def _column(table: pa.Table, field: pa.Field) -> pa.ChunkedArray:
    """A column in the type that all files share. It is empty for a file that lacks it."""
    return (
        table[field.name].cast(field.type)
        if field.name in table.column_names
        else pa.nulls(len(table), field.type)
    )


def _holds_numbers(dtype: pa.DataType) -> bool:
    lists = pa.types.is_list(dtype) or pa.types.is_large_list(dtype) or pa.types.is_fixed_size_list(dtype)
    return lists and (pa.types.is_floating(dtype.value_type) or pa.types.is_integer(dtype.value_type))


def _plain(
    name: str, cells: pa.ChunkedArray, vectors: dict[str, int]
) -> Iterator[tuple[str, pa.ChunkedArray]]:
    """A column as columns of single values: a record's fields, or a vector's elements."""
    if name in vectors:
        yield from ((f"{name}[{i}]", pc.list_element(cells, i)) for i in range(vectors[name]))
    elif pa.types.is_struct(cells.type):
        for field, part in zip(cells.type, cells.flatten(), strict=True):
            yield from _plain(f"{name}.{field.name}", part, {})
    elif pa.types.is_decimal(cells.type):
        long_id = cells.type.scale == 0 and cells.type.precision > _EXACT_DIGITS
        # By way of text, since Arrow's own cast does not give the nearest float.
        yield name, cells.cast(pa.string()) if long_id else cells.cast(pa.string()).cast(pa.float64())
    elif isinstance(cells.type, pa.UuidType):
        yield name, pa.array(as_text(cells.to_pandas(types_mapper=pd.ArrowDtype)))
    else:
        yield name, cells


def _exact_dtype(dtype: pa.DataType) -> object:
    """The pandas type that loses nothing of an id's, or None if the usual one does."""
    if pa.types.is_integer(dtype):
        return pd.array(np.zeros(0, dtype.to_pandas_dtype())).dtype
    unusual = pa.types.is_decimal(dtype) or pa.types.is_date(dtype) or pa.types.is_time(dtype)
    return pd.ArrowDtype(dtype) if unusual or (is_opaque(dtype) and not pa.types.is_nested(dtype)) else None


def _frame(columns: list[tuple[str, pa.ChunkedArray]], verbatim: Collection[str]) -> pd.DataFrame:
    names = [name for name, _ in columns]
    exact = {
        j: cells
        for j, (name, cells) in enumerate(columns)
        if key(name) in verbatim and _exact_dtype(cells.type)
    }
    usual = [pa.nulls(len(cells)) if j in exact else cells for j, (_, cells) in enumerate(columns)]
    table = pa.table(usual, [str(j) for j in range(len(usual))])
    frame = table.to_pandas(types_mapper=_MASKED.get, date_as_object=False)
    for j, cells in exact.items():
        frame.isetitem(j, cells.to_pandas(types_mapper=_exact_dtype))
    return frame.set_axis(names, axis=1)


def parquet_batches(path: Path, rows: int, text: Collection[str]) -> Iterator[pd.DataFrame]:
    """The file's rows. The columns in `text` keep their own types."""
    dataset, verbatim = Dataset.open(path), set(map(key, text))
    vectors, ranges, count = dataset.vectors(verbatim), dataset.ranges(), 0
    for table in dataset.tables(rows):
        columns = [(name, pa.array(span[count : count + len(table)])) for name, span in ranges.items()]
        for stored, cells in zip(table.column_names, table.columns, strict=True):
            name = re.sub(r"^__index_level_(\d+)__$", rf"{UNNAMED}\1", stored)
            columns += [(name, cells)] if key(name) in verbatim else _plain(name, cells, vectors)
        count += len(table)
        yield _frame(columns, verbatim)
