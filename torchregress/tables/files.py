"""Reading and writing a table's file, whole or in batches, whatever its format."""

import csv
import gzip
import io
import json
import lzma
import os
import tarfile
import zipfile
import zlib
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from itertools import chain, pairwise, product, tee
from pathlib import Path
from typing import Any, BinaryIO

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from torchregress._utils.errors import InputError
from torchregress._utils.files import atomic
from torchregress.tables.columns import UNNAMED, key, require_unique
from torchregress.tables.delimited import text_batches
from torchregress.tables.layout import Layout, is_value
from torchregress.tables.parquet import PARQUET, is_parquet, parquet_batches
from torchregress.tables.parsing import Spellings, TableParser
from torchregress.tables.spelling import as_text, is_opaque
from torchregress.tables.workbook import WORKBOOKS, find_sheet, sheet_batches, sheet_columns, sheet_names

SETTINGS_OF = {"Parquet": (), "a workbook": ("header", "sheet"), "text": ("separator", "header", "encoding")}
"""The settings of a `Layout` that each format has a use for."""

_DAMAGED = (EOFError, gzip.BadGzipFile, zlib.error, lzma.LZMAError, zipfile.BadZipFile, tarfile.TarError)


def read_table(
    path: str | os.PathLike[str], *, text: Collection[str] = (), layout: Layout | None = None
) -> pd.DataFrame:
    """Read a whole file, with its numbers, dates and durations parsed. See `read_batches`."""
    batches = list(_unparsed(Path(path), 100_000, text, None, layout or Layout()))
    parser = TableParser(batches, text)
    # Popping frees each batch's text as soon as it is parsed.
    return pd.concat([parser.parse(batches.pop(0)) for _ in range(len(batches))], ignore_index=True)


def read_batches(
    path: str | os.PathLike[str],
    rows: int,
    *,
    text: Collection[str] = (),
    columns: Collection[str] | None = None,
    layout: Layout | None = None,
    remembered: Spellings | None = None,
) -> Iterator[pd.DataFrame]:
    """Read a file in batches. A first pass settles how each column is spelled.

    A column stays text if a number could not hold it exactly (007, or 20 digits), if it has a cell that is
    no number or date, or if it is ambiguous. Whatever then needs numbers or dates from it names the cause.
    Times with several offsets from UTC become ISO text. Memory is bounded, except for a workbook.

    Args:
        path: A Parquet file or folder, a workbook, or delimited text, which may be compressed.
        rows: The most rows in a batch. The index counts the file's rows from 0.
        text: Columns to leave exactly as written, such as ids.
        columns: The only columns to return, where the file has them.
        layout: Where the table is, if that is not to be found from the file.
        remembered: How a training table was spelled, which decides what this one leaves open.
    """
    path, layout = Path(path), layout or Layout()
    first, second = (_unparsed(path, rows, text, columns, layout) for _ in range(2))
    if format_of(path) == "a workbook":
        first, second = tee(first)
    yield from map(TableParser(first, text, remembered).parse, second)


def column_names(
    path: str | os.PathLike[str], layout: Layout | None = None, text: Collection[str] = ()
) -> list[str]:
    """The names of a file's columns, as `read_batches` gives them, even if some are the same."""
    path, layout = Path(path), layout or Layout()
    with _explained(path, layout):
        if format_of(path) == "a workbook":
            return sheet_columns(path, layout)
        return list(next(_read(path, 1, text, layout)).columns)


def format_of(path: Path) -> str:
    """One of the keys of `SETTINGS_OF`."""
    if is_parquet(path):
        return "Parquet"
    return "a workbook" if path.suffix.lower() in WORKBOOKS else "text"


def _read(path: Path, rows: int, text: Collection[str], layout: Layout) -> Iterator[pd.DataFrame]:
    if format_of(path) == "Parquet":
        return parquet_batches(path, rows, text)
    if format_of(path) == "a workbook":
        return sheet_batches(path, rows, layout, text)
    return text_batches(path, rows, layout)


def _unparsed(
    path: Path, rows: int, text: Collection[str], columns: Collection[str] | None, layout: Layout
) -> Iterator[pd.DataFrame]:
    """Batches of the wanted columns, with their text as it is written and an index that counts the rows."""
    wanted = None if columns is None else set(map(key, columns))
    count = 0
    with _explained(path, layout):
        for batch in _read(path, rows, text, layout):
            if wanted is not None:
                batch = batch.loc[:, [key(name) in wanted for name in batch.columns]]
            require_unique(batch.columns)
            yield batch.set_axis(pd.RangeIndex(count, count + len(batch)))
            count += len(batch)


@contextmanager
def _explained(path: Path, layout: Layout) -> Iterator[None]:
    """Refuse settings that the format has no use for, and turn the libraries' errors into ours."""
    if unused := [name for name in layout.given if name not in SETTINGS_OF[format_of(path)]]:
        raise InputError(f"{path} is {format_of(path)}, which has no {unused[0]} to set. Leave that out.")
    try:
        yield
    except InputError:
        raise
    except UnicodeError:
        raise InputError(
            f"{path} is not {(layout.encoding or 'utf-8').upper()} text. Save it as CSV in UTF-8, or name "
            "its encoding, as in dataset.encoding=cp1252 or utf-16 (encoding= for predict and calibrate)."
        ) from None
    except _DAMAGED as error:
        raise InputError(f"Cannot unpack {path}: {error}. Restore it, or correct its extension.") from None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}. Check the path.") from None
    except (ValueError, ImportError, csv.Error, pa.ArrowException) as error:
        raise InputError(f"Cannot read {path} as a table: {str(error).strip()}") from None


def locate(
    path: str | os.PathLike[str],
    needed: Collection[str],
    given: Layout,
    remembered: Layout | None = None,
    text: Collection[str] = (),
) -> tuple[Layout, list[str]]:
    """The layout to read a file with, and its columns' names.

    Args:
        needed: The columns to look for. If no layout has them all, it is the one that has most.
        given: Settings that hold, whatever the file is like.
        remembered: Those of training, which hold unless the file plainly differs.
        text: As for `read_batches`.
    """
    path, wanted = Path(path), set(map(key, needed))
    found: list[tuple[Layout, list[str]]] = []
    errors: list[InputError] = []
    for layout in _candidates(path, given, remembered or Layout()):
        try:
            names = column_names(path, layout, text)
        except InputError as error:
            errors.append(error)
            continue
        found.append((layout, names))
        if wanted <= set(map(key, names)):
            break
    matches = [len(wanted & set(map(key, names))) for _, names in found]
    if not found or (errors and not any(matches) and all(len(names) < 2 for _, names in found)):
        raise errors[0]
    layout, names = found[matches.index(max(matches))]
    if layout.header is None and format_of(path) != "Parquet":
        _require_header(path, names, complete=max(matches) == len(wanted))
    return layout, names


def sheet_notes(path: str | os.PathLike[str], layout: Layout, setting: str) -> list[str]:
    """Which sheet is read, if there is a choice, and the setting that makes it."""
    if layout.sheet is None or len(names := sheet_names(Path(path))) < 2:
        return []
    return [
        f"Read the sheet {find_sheet(names, layout.sheet)!r}, one of {len(names)}. {setting}= chooses it."
    ]


def _candidates(path: Path, given: Layout, remembered: Layout) -> Iterator[Layout]:
    """A file that speaks for itself comes first, but it cannot say which sheet or encoding is meant."""
    choices: dict[str, list[Any]] = {
        name: [None, getattr(remembered, name)] for name in SETTINGS_OF[format_of(path)]
    }
    if "separator" in choices:
        # A lone column may hold spaces and commas.
        choices["separator"].append("\t")
    if "encoding" in choices:
        choices["encoding"] = [remembered.encoding]
    if "sheet" in choices and path.is_file():
        names = sheet_names(path)
        usual = remembered.sheet and find_sheet(names, remembered.sheet)
        choices["sheet"] = [usual, *names] if usual else names
    choices |= {name: [value] for name, value in given.given.items()}
    tried = []
    for values in product(*choices.values()):
        if values not in tried:
            tried.append(values)
            yield Layout(**dict(zip(choices, values, strict=True)))


def _require_header(path: Path, names: list[str], complete: bool) -> None:
    """Refuse names that are a row of data. Numbers can be names too, as years and wavelengths are."""
    named = [name for name in names if not name.startswith(UNNAMED)]
    values = [name for name in named if is_value(name)]
    if complete:
        ascending = all((len(a), a) < (len(b), b) for a, b in pairwise(values))
        bare = len(values) == len(named) and not ascending
    else:
        bare = 3 * len(values) >= len(named)
    if values and bare:
        raise InputError(
            f"{path} seems to have no header: its first row is {', '.join(named[:5])}. Add a row of names, "
            "or give them, as in dataset.header=[mass,radius]. dataset.header=false calls the columns x0, "
            "x1, ..., and dataset.header=1 takes that row for the names. predict and calibrate take header=."
        )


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
