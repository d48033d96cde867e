"""Finding the table in a CSV or TSV file, and reading its cells as text."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import pandas as pd

from torchregress.errors import InputError

# A comma comes last because it is the one that numbers and prose also hold.
SEPARATORS = "\t;|,"
HEAD_LINES = 200
UNNAMED = "Unnamed: "

Record = tuple[int, list[str]]


def _records(lines: list[str], separator: str) -> list[Record]:
    """Each row that is not empty, with the number of lines up to its end."""
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    rows = ((reader.line_num, [cell.strip() for cell in row]) for row in reader)
    try:
        return [(end, row) for end, row in rows if any(row)]
    except csv.Error:
        return []


def _separator(lines: list[str]) -> str:
    """The one that cuts the most rows into the same number of cells."""

    def agreement(separator: str) -> int:
        widths = Counter(len(row) for _, row in _records(lines, separator))
        single = widths.pop(1, 0)
        return max(widths.values(), default=0) if widths.total() >= single / 4 else 0

    lone_numbers = all(re.fullmatch(r"(-?\d+(,\d+)?)?", line.strip()) for line in lines[1:])
    return "\t" if lone_numbers and "," not in lines[0] else max(SEPARATORS, key=agreement)


def _header(records: list[Record]) -> Record:
    """The first row with a name over every column in use, which a title lacks."""
    filled = [{i for i, cell in enumerate(row) if cell} for _, row in records]
    # Row labels, as pandas and R write them, have no name.
    used = set().union(*filled[len(filled) // 2 :]) - {0}
    for (end, row), named in zip(records, filled, strict=True):
        words = not any(re.fullmatch(r"[-+\d.,/: ]+", cell) for cell in row)
        numbers_next = words and 2 * len(named) > len(used) + 1 and len(named) > 2
        if (used <= named and (used or len(named) > 1 or max(map(len, filled)) == 1)) or numbers_next:
            return end, row
    return records[0]


def _check_end(last: pd.DataFrame, path: Path) -> None:
    cells = last.iloc[-1].str.strip()
    name = cells.ne("").idxmax()
    total = re.fullmatch(r"(grand )?totals?:?|sum:?", cells[name], re.IGNORECASE)
    if total and last[name].str.strip().eq(cells[name]).sum() == 1:
        raise InputError(f"The last row of {path} is a row of totals ({cells[name]!r}), not data. Delete it.")


def text_batches(path: Path, rows: int) -> Iterator[pd.DataFrame]:
    """The cells under the header as they are written, without empty rows, numbered from 0."""
    with path.open(encoding="utf-8-sig") as file:
        lines = list(islice(file, HEAD_LINES))
        separator = _separator(lines or [""])
        if not (records := _records(lines, separator)):
            raise InputError(f"{path} holds no table. It needs a row of column names, then rows of data.")
        end, header = _header(records)
        while not header[-1]:
            header.pop()
        names = [name or f"{UNNAMED}{i}" for i, name in enumerate(header)]
        file.seek(0)
        for _ in range(end):
            file.readline()
        width = max(len(row) for _, row in records) + 2
        chunks = pd.read_csv(
            file, sep=separator, names=range(width), index_col=False, dtype="str", na_filter=False,
            skipinitialspace=True, chunksize=rows,
        )  # fmt: skip
        count, last = 0, None
        for chunk in chunks:
            chunk = _without_empty_rows(chunk)
            chunk.index = pd.RangeIndex(count, count := count + len(chunk))
            if len(overflowing := _without_empty_rows(chunk.iloc[:, len(names) :])):
                raise InputError(
                    f"Row {overflowing.index[0] + 1} of {path} has more cells than the header's {len(names)} "
                    f"names. Name every column, and put quotes around cells that hold {separator!r}."
                )
            if len(chunk):
                yield (last := chunk.iloc[:, : len(names)].set_axis(names, axis=1))
        if last is None:
            raise InputError(f"{path} has column names but no rows of data.")
        _check_end(last, path)


def _without_empty_rows(frame: pd.DataFrame) -> pd.DataFrame:
    empty = pd.Series(True, frame.index)
    for _, column in frame.items():
        empty &= column.fillna("").str.strip().eq("")
        if not empty.any():
            return frame
    return frame[~empty]
