"""Reading text files, workbooks and Parquet, whole or in batches, with one spelling for each column."""

import csv
import gzip
import lzma
import os
import tarfile
import zipfile
import zlib
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from itertools import tee
from pathlib import Path

import pandas as pd
import pyarrow as pa

from torchregress._utils.errors import InputError
from torchregress.tables.delimited import text_batches
from torchregress.tables.layout import Layout
from torchregress.tables.names import Header, key
from torchregress.tables.parquet import is_parquet, parquet_batches
from torchregress.tables.survey import Memory, Survey
from torchregress.tables.workbook import WORKBOOKS, sheet_batches, sheet_columns

SETTINGS_OF = {"Parquet": (), "a workbook": ("header", "sheet"), "text": ("separator", "header", "encoding")}
"""The settings of a `Layout` that each format has a use for."""

_DAMAGED = (EOFError, gzip.BadGzipFile, zlib.error, lzma.LZMAError, zipfile.BadZipFile, tarfile.TarError)


def read_table(
    path: str | os.PathLike[str], *, text: Collection[str] = (), layout: Layout | None = None
) -> pd.DataFrame:
    """Read a whole file, with its numbers, dates and durations parsed. See `read_batches`."""
    batches = list(_batches(Path(path), 100_000, text, None, layout or Layout()))
    survey = Survey(batches, text)
    # Popping frees each batch's text as soon as it is parsed.
    return pd.concat([survey.parse(batches.pop(0)) for _ in range(len(batches))], ignore_index=True)


def read_batches(
    path: str | os.PathLike[str],
    rows: int,
    *,
    text: Collection[str] = (),
    columns: Collection[str] | None = None,
    layout: Layout | None = None,
    remembered: Memory | None = None,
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
    first, second = (_batches(path, rows, text, columns, layout) for _ in range(2))
    if format_of(path) == "a workbook":
        first, second = tee(first)
    yield from map(Survey(first, text, remembered).parse, second)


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


def _batches(
    path: Path, rows: int, text: Collection[str], columns: Collection[str] | None, layout: Layout
) -> Iterator[pd.DataFrame]:
    wanted, count = None if columns is None else set(map(key, columns)), 0
    with _explained(path, layout):
        for batch in _read(path, rows, text, layout):
            if wanted is not None:
                batch = batch.loc[:, [key(name) in wanted for name in batch.columns]]
            if batch.columns.has_duplicates:
                Header(batch.columns)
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
