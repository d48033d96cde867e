"""Finding the table among rows of cells, whether they come from a text file or a workbook."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from pathlib import Path

import pandas as pd

from torchregress._utils.errors import InputError
from torchregress.tables.layout import Layout
from torchregress.tables.names import UNNAMED, names_a_code
from torchregress.tables.spelling import GAPS

HEAD_ROWS = 200

Row = list[str]

_FEWEST_ROWS_BETWEEN_COMMAS = 3


def is_value(cell: str) -> bool:
    """Whether a cell looks like a number or a date, rather than a word."""
    return re.fullmatch(r"[-+−(]?[$€£]?[.,]?\d[-+\d.,/: T]*([eE][-+]?\d+)?[)%Z]?", cell.strip()) is not None


def value_columns(rows: Sequence[Row]) -> set[int]:
    """The columns in which most of the later rows have a number or a date."""
    later = rows[len(rows) // 2 :][-20:]
    return {
        j
        for j in range(max(map(len, later), default=0))
        if 2 * sum(j < len(row) and is_value(row[j]) for row in later) > len(later)
    }


def is_data(row: Row, columns: set[int]) -> bool:
    """Whether a row has values, and no words, in the `value_columns`."""
    cells = [row[j] for j in columns if j < len(row) and row[j].lower() not in GAPS]
    return bool(cells) and all(map(is_value, cells))


def find_header(rows: Sequence[Row]) -> int:
    """The position of the first row with a name over every column in use, which a title lacks."""
    filled = [{i for i, cell in enumerate(row) if cell} for row in rows]
    # Row labels, as pandas and R write them, have no name.
    used = set().union(*filled[len(filled) // 2 :]) - {0}
    for at, (row, named) in enumerate(zip(rows, filled, strict=True)):
        words = not any(re.fullmatch(r"[-+\d.,/: ]+", cell) for cell in row)
        numbers_next = words and 2 * len(named) > len(used) + 1 and len(named) > 2
        if (used <= named and (used or len(named) > 1 or max(map(len, filled)) == 1)) or numbers_next:
            short_header = at > 0 and len(rows[at - 1]) == len(row) - 1 and is_data(row, value_columns(rows))
            return at - 1 if short_header else at
    return 0


def has_row_names(header: Row, rows: Sequence[Row], quoted: bool = False, commas: bool = False) -> bool:
    """Whether each row starts with a label of its own that the header has no name for, as R writes them.

    Args:
        quoted: Whether the file quotes its text, so that a separator too many is no accident.
        commas: Whether it has commas between its cells. A decimal comma then makes each row longer too.
    """
    labels = [row[0] for row in rows]
    if not rows or any(len(row) != len(header) + 1 for row in rows) or not any(row[-1] for row in rows):
        return False
    if quoted:
        return len(set(labels)) == len(labels)
    if commas and (names_a_code(header[0]) or len(rows) < _FEWEST_ROWS_BETWEEN_COMMAS):
        return False
    if all(map(is_value, labels)):
        return all(map(str.isdecimal, labels)) and all(int(a) < int(b) for a, b in pairwise(labels))
    return len(set(labels)) == len(labels)


def names_of(header: Row) -> list[str]:
    """A header's cells as names, without the empty ones at its end."""
    width = max((i + 1 for i, cell in enumerate(header) if cell), default=0)
    return [name or f"{UNNAMED}{i}" for i, name in enumerate(header[:width])]


def supplied_names(layout: Layout, rows: Sequence[Row], path: Path) -> tuple[list[str], int]:
    """The names for a file that is said to have none, and 1 if its first row repeats them, or else 0."""
    width = max(len(names_of(row)) for row in rows)
    names = layout.header or [f"x{j}" for j in range(width)]
    if len(names) > max(map(len, rows)):
        raise InputError(f"header gives {len(names)} names, but the rows of {path} have {width} cells.")
    return names, int(names_of(rows[0]) == names)


def no_table(path: Path) -> InputError:
    return InputError(f"{path} holds no table. It needs a row of column names, then rows of data.")


def no_rows(path: Path) -> InputError:
    return InputError(f"{path} has column names but no rows of data.")


def body(chunks: Iterable[pd.DataFrame], names: list[str], path: Path, advice: str) -> Iterator[pd.DataFrame]:
    """The text under a header, named, without empty rows and remarks, and with the chunks' own index.

    Args:
        advice: What to do about a row that is longer than the header.
    """
    count, last = 0, None
    for chunk in chunks:
        chunk = _without_empty_rows(chunk)
        if len(names) > 1 and (remarks := chunk.iloc[:, 0].str.startswith(("# ", "```"))).any():
            chunk = chunk[~remarks | chunk.index.isin(_without_empty_rows(chunk.iloc[:, 1:]).index)]
        if len(overflowing := _without_empty_rows(chunk.iloc[:, len(names) :])):
            raise InputError(
                f"Row {count + chunk.index.get_loc(overflowing.index[0]) + 1} of {path} has more cells than "
                f"the header's {len(names)} names. {advice}"
            )
        if len(chunk):
            count += len(chunk)
            last = chunk.iloc[:, : len(names)].set_axis(names, axis=1)
            yield last
    if last is None:
        raise no_rows(path)
    _check_end(last, path)


def _check_end(last: pd.DataFrame, path: Path) -> None:
    cells = last.iloc[-1].fillna("").str.strip().tolist()
    first = next(j for j, cell in enumerate(cells) if cell)
    total = re.fullmatch(r"(grand )?totals?:?|sum:?", cells[first], re.IGNORECASE)
    if total and last.iloc[:, first].str.strip().eq(cells[first]).sum() == 1:
        raise InputError(
            f"The last row of {path} is a row of totals ({cells[first]!r}), not data. Delete it."
        )


def _without_empty_rows(frame: pd.DataFrame) -> pd.DataFrame:
    empty = pd.Series(True, frame.index)
    for _, column in frame.items():
        empty &= column.fillna("").str.strip().eq("")
        if not empty.any():
            return frame
    return frame[~empty]
