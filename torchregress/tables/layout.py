"""Where the table is in a text file or a workbook: the settings that say so, and finding it without them."""

import codecs
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, fields
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from torchregress._utils.errors import InputError
from torchregress.tables.columns import UNNAMED, names_a_code
from torchregress.tables.spelling import MISSING_CELLS

SPACES = " "

_SEPARATOR_NAMES = {"tab": "\t", "\\t": "\t", "space": SPACES, "whitespace": SPACES, "\\s+": SPACES}
_SEPARATOR_NAMES |= {"comma": ",", "semicolon": ";", "bar": "|"}

HEAD_ROWS = 200

Row = list[str]

_FEWEST_ROWS_BETWEEN_COMMAS = 3
_NUMBER_WITH_COMMA = re.compile(
    r"[-+−($€£ ]*(\d+([. ]\d{3})*,\d+([eE][-+]?\d+)?|\d{1,3},\d{3}\.\d+)[ )%$€£-]*"
)


@dataclass
class Layout:
    r"""Where a file's table is. Whatever is None is found from the file. Each setting can be given as text.

    Attributes:
        separator: One character, or "tab", "comma", "semicolon" or "bar". "space" also reads aligned columns.
        header: The number of the line with the column names, from 1, and True for the first. If the file has
            none, a list of names, or False to call the columns x0, x1, ....
        sheet: A workbook's sheet, by name or else by number, from 1.
        encoding: That of a text file, by default UTF-8.

    Examples:
        >>> Layout(separator="tab", header="[mass, radius]")
        Layout(separator='\t', header=['mass', 'radius'], sheet=None, encoding=None)
    """

    separator: str | None = None
    header: Any = None
    sheet: str | None = None
    encoding: str | None = None

    def __post_init__(self) -> None:
        self.separator = None if self.separator is None else _separator(str(self.separator))
        self.header = None if self.header is None else _header(self.header)
        self.sheet = None if self.sheet is None else str(self.sheet)
        self.encoding = None if self.encoding is None else _encoding(str(self.encoding))

    @classmethod
    def of(cls, dataset: dict[str, Any]) -> "Layout":
        """The layout that a `dataset` config describes."""
        return cls(**{name: dataset.get(name) for name in SETTINGS})

    @property
    def given(self) -> dict[str, Any]:
        """The settings that are not left to be found."""
        return {name: value for name, value in vars(self).items() if value is not None}

    @property
    def header_line(self) -> int:
        """The number of the line that is said to hold the names, or 0."""
        return self.header if type(self.header) is int else 0


SETTINGS = tuple(setting.name for setting in fields(Layout))


def _separator(text: str) -> str:
    separator = _SEPARATOR_NAMES.get(text.lower(), text)
    if len(separator) != 1 or separator in '"\r\n':
        raise InputError(f"separator must be one character, or tab, space, comma or semicolon, not {text!r}.")
    return separator


def _header(header: Any) -> Any:
    if isinstance(header, list | tuple) and header:
        return [str(name) for name in header]
    text = str(header).strip()
    if names := re.fullmatch(r"\[(.+)\]", text):
        return [name.strip().strip("'\"") for name in names[1].split(",")]
    if text.lower() in ("true", "false"):
        return 1 if text.lower() == "true" else False
    if re.fullmatch(r"[1-9][0-9]{0,5}", text):
        return int(text)
    raise InputError(
        f"header must be the number of the line with the column names, from 1, not {header!r}. For a file "
        "without them give header=false, or the names, as in header=[mass,radius]."
    )


def _encoding(name: str) -> str:
    try:
        "".encode(name)
    except (LookupError, ValueError):
        raise InputError(f"Unknown encoding {name!r}. Common ones are utf-8, cp1252 and utf-16.") from None
    return codecs.lookup(name).name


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
    cells = [row[j] for j in columns if j < len(row) and row[j].lower() not in MISSING_CELLS]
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
        quoted: Whether the file quotes its text.
        commas: Whether it has commas between its cells.
    """
    labels = [row[0] for row in rows]
    if not rows or any(len(row) != len(header) + 1 for row in rows) or not any(row[-1] for row in rows):
        return False
    if commas and _may_be_cut(header, rows, quoted):
        return False
    if not quoted and all(map(is_value, labels)):
        return all(map(str.isdecimal, labels)) and all(int(a) < int(b) for a, b in pairwise(labels))
    return len(set(labels)) == len(labels)


def _may_be_cut(header: Row, rows: Sequence[Row], quoted: bool) -> bool:
    """Whether a comma within a cell, as in 1,5 or 1,250, would explain each row's extra cell as well."""
    starts_with_id = names_a_code(header[0])
    if quoted:
        # What quotes its text writes all numbers alike, and only R quotes the numbers of its rows.
        points = any(re.fullmatch(r"-?\d+\.\d+", cell) for row in rows for cell in row[1:])
        numbered = not starts_with_id and all(row[0].isdecimal() for row in rows)
        return not points and not numbered and all(_has_cut_number(row[1:]) for row in rows)
    return starts_with_id or len(rows) < _FEWEST_ROWS_BETWEEN_COMMAS or all(map(_has_cut_number, rows))


def _has_cut_number(row: Row) -> bool:
    return any(_NUMBER_WITH_COMMA.fullmatch(f"{left},{right}") for left, right in pairwise(row))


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
    empty = np.ones(len(frame), bool)
    for _, column in frame.items():
        empty &= (column.isna() | column.eq("") | column.str.isspace()).to_numpy()
        if not empty.any():
            return frame
    return frame[~empty]
