"""Reading CSV, TSV and Parquet files, whole or in batches, with one spelling for each column."""

import os
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from torchregress.errors import InputError
from torchregress.tables.delimited import UNNAMED, text_batches
from torchregress.tables.names import Header, key
from torchregress.tables.spelling import PARSERS, RIVALS, Census, clean

PARQUET = (".parquet", ".pq")

Converter = Callable[[pd.Series], object]


def read_table(path: str | os.PathLike[str], *, text: Collection[str] = ()) -> pd.DataFrame:
    """Read a whole file, with its numbers and dates parsed. See `read_batches`."""
    batches = list(_batches(Path(path), 100_000, None))
    converters = _survey(batches, text)
    # Popping frees each batch's text as soon as it is parsed.
    return pd.concat([_convert(batches.pop(0), converters) for _ in range(len(batches))], ignore_index=True)


def read_batches(
    path: str | os.PathLike[str],
    rows: int,
    *,
    text: Collection[str] = (),
    columns: Collection[str] | None = None,
) -> Iterator[pd.DataFrame]:
    """Read a file in batches, in bounded memory. A first pass settles how each column is spelled.

    A column stays text if a number could not hold it exactly (007, or 20 digits), if it has a cell that is
    no number or date, or if it is ambiguous. Whatever then needs numbers or dates from it names the cause.

    Args:
        path: A Parquet file (.parquet, .pq), or delimited text in UTF-8.
        rows: The most rows in a batch. The index counts the file's rows from 0.
        text: Columns to leave exactly as written, such as ids.
        columns: The only columns to return, where the file has them.
    """
    converters = _survey(_batches(Path(path), rows, columns), text)
    for batch in _batches(Path(path), rows, columns):
        yield _convert(batch, converters)


def column_names(path: str | os.PathLike[str]) -> list[str]:
    """The names of a file's columns."""
    return list(next(_batches(Path(path), 1, None)).columns)


def _batches(path: Path, rows: int, columns: Collection[str] | None) -> Iterator[pd.DataFrame]:
    wanted = None if columns is None else set(map(key, columns))
    read = _parquet_batches if path.suffix.lower() in PARQUET else text_batches
    try:
        for batch in read(path, rows):
            if wanted is not None:
                batch = batch.loc[:, [key(name) in wanted for name in batch.columns]]
            if batch.columns.has_duplicates:
                Header(batch.columns)
            yield batch
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as CSV in UTF-8, or as .parquet.") from None
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}. Check the path.") from None
    except (pd.errors.ParserError, pa.ArrowException) as error:
        raise InputError(f"Cannot read {path} as a table: {str(error).strip()}") from None


def _parquet_batches(path: Path, rows: int) -> Iterator[pd.DataFrame]:
    import pyarrow.parquet as pq

    # Plain NumPy would turn integers into floats beside a gap, and round 64-bit ids.
    exact = {pa.int64(): pd.Int64Dtype(), pa.uint64(): pd.UInt64Dtype(), pa.bool_(): pd.BooleanDtype()}
    with path.open("rb") as file:
        source, count = pq.ParquetFile(file, buffer_size=1 << 16, pre_buffer=False), 0
        for batch in source.iter_batches(rows):
            frame = batch.to_pandas(ignore_metadata=True, types_mapper=exact.get, date_as_object=False)
            frame.index = pd.RangeIndex(count, count := count + len(frame))
            yield frame.rename(columns={"__index_level_0__": f"{UNNAMED}0"})
    if not count:
        raise InputError(f"{path} has column names but no rows of data.")


class _Survey:
    """What one pass learns about a text column."""

    def __init__(self) -> None:
        self.census = Census()
        self.whole, self.gaps, self.inexact = True, False, False

    def update(self, column: pd.Series) -> None:
        if self.census.kind is None:
            return
        self.census.update(text := clean(column))
        self.gaps |= text.null_count > 0
        self.whole = self.whole and pc.all(pc.match_substring_regex(text, r"^-?\d+$"), min_count=0).as_py()
        if self.whole:
            self.inexact |= bool(pc.any(pc.match_substring_regex(text, r"^-?0\d|\d{16}")).as_py())

    def converter(self, habits: set[str]) -> Converter | None:
        spelling = self.census.settle(habits)
        if spelling is None or (self.whole and self.inexact):
            return None
        parse = PARSERS[spelling]
        if spelling in RIVALS["date"]:
            return lambda cells: np.round(parse(clean(cells)) * 1e6).astype("datetime64[us]")
        return lambda cells: parse(clean(cells)).astype(int if self.whole and not self.gaps else float)


def _survey(batches: Iterable[pd.DataFrame], text: Collection[str]) -> dict[str, Converter]:
    verbatim, surveys = set(map(key, text)), defaultdict[str, _Survey](_Survey)
    for batch in batches:
        for name, column in batch.items():
            if isinstance(column.dtype, pd.StringDtype) and key(name) not in verbatim:
                surveys[name].update(column)
    habits: set[str] = set()
    for name, survey in surveys.items():
        fitting = survey.census.fitting
        if survey.census.kind and not fitting:
            # Left as text, each batch of it could look sound and be read in its own way.
            raise InputError(survey.census.complaint(name))
        habits.update(fitting if len(fitting) == 1 else ())
    return {name: convert for name, survey in surveys.items() if (convert := survey.converter(habits))}


def _convert(batch: pd.DataFrame, converters: dict[str, Converter]) -> pd.DataFrame:
    parsed = {name: converters[name](cells) if name in converters else cells for name, cells in batch.items()}
    return pd.DataFrame(parsed, index=batch.index)
