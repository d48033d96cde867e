"""Finding the table in a text file, compressed or not, and reading its cells as text."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import NamedTuple, TextIO

import numpy as np
import pandas as pd
from pandas.io.common import get_handle

from torchregress._utils.errors import InputError
from torchregress.tables.layout import (
    HEAD_ROWS,
    SPACES,
    Layout,
    Row,
    body,
    find_header,
    has_row_names,
    is_data,
    is_value,
    names_of,
    no_table,
    supplied_names,
    value_columns,
)

# A comma comes last because it is the one that numbers and prose also hold.
SEPARATORS = "\t;|,"

_REMARK = re.compile(r"\s*#(?!N/A)")


class Record(NamedTuple):
    """A row that is not empty, the number of lines up to its end, and its last line."""

    cells: Row
    end: int
    line: str

    @property
    def marked(self) -> bool:
        """Whether it starts with #."""
        return bool(_REMARK.match(self.line))


@dataclass
class Dialect:
    """How a line is cut into cells.

    Attributes:
        padded: Whether spaces after a separator belong to it.
    """

    separator: str
    padded: bool = True

    def split(self, lines: Iterable[str]) -> Iterator[tuple[int, Row]]:
        """Each row, after the number of lines up to its end."""
        if self.separator == SPACES and self.padded:
            lines = (line.replace("\t", " ").strip() + "\n" for line in lines)
        reader = csv.reader(lines, delimiter=self.separator, skipinitialspace=self.padded)
        return ((reader.line_num, row) for row in reader)

    def records(self, lines: list[str]) -> list[Record]:
        try:
            rows = [(end, [cell.strip() for cell in row]) for end, row in self.split(lines)]
        except csv.Error:
            return []
        return [Record(row, end, lines[end - 1]) for end, row in rows if any(row)]


@contextmanager
def open_text(path: Path, encoding: str | None) -> Iterator[TextIO]:
    """The file's text. Its extension says how it is compressed."""
    with get_handle(path.absolute(), "rb", compression="infer", is_text=False) as handles:
        yield io.TextIOWrapper(handles.handle, "utf-8-sig" if encoding in (None, "utf-8") else encoding)


def _agreement(records: list[Record]) -> int:
    """How many rows have the commonest number of cells, if that is several."""
    unmarked = [record for record in records if not record.marked] or records
    widths = Counter(len(record.cells) for record in unmarked)
    single = widths.pop(1, 0)
    return max(widths.values(), default=0) if widths.total() >= single / 4 else 0


def _separator(lines: list[str]) -> str:
    """The one that cuts the most rows into the same number of cells. Spaces are the last resort."""
    if all(re.fullmatch(r"(-?\d+(,\d+)?)?", line.strip()) for line in lines[1:]) and "," not in lines[0]:
        return "\t"
    text = "".join(lines)
    records = {each: Dialect(each).records(lines) if each in text else [] for each in SEPARATORS}
    records[SPACES] = Dialect(SPACES).records(lines)
    best = max(SEPARATORS, key=lambda separator: _agreement(records[separator]))
    spaced = _agreement(records[SPACES])
    if not spaced or spaced < _agreement(records[best]):
        return best
    # Decimal commas, or a tab among the spaces, cut the rows alike, but do not cut the header into names.
    if _agreement(records[best]) and _are_words(_header(records[best], best).cells):
        return best
    names = _header(records[SPACES], SPACES).cells
    return SPACES if _are_words(names) or (len(names) > 1 and not _agreement(records[best])) else best


def _are_words(names: Row) -> bool:
    return len(names) > 1 and not any(map(is_value, names))


def _header(records: list[Record], separator: str) -> Record:
    """The row of names. Lines that start with # are remarks, but the last may be the header of bare rows."""
    first = next((at for at, record in enumerate(records) if not record.marked), 0)
    below = records[first:]
    if separator == SPACES:
        below = [record for record in below if not record.marked] or below
    rows = [record.cells for record in below]
    at, columns = find_header(rows), value_columns(rows)
    if at == 0 and (not columns or is_data(rows[0], columns)):
        for record in reversed(records[:first]):
            cells = _unmarked(record.cells, separator, len(rows[0]))
            fits = len(cells) == len(rows[0]) or has_row_names(cells, rows)
            # Units in brackets, or a rule of dashes, may stand between the names and the rows.
            if (
                fits
                and any(cell.lstrip("# ")[:1].isalpha() for cell in cells)
                and not is_data(cells, columns)
            ):
                return record._replace(cells=cells)
    return below[at]


def _unmarked(cells: Row, separator: str, width: int) -> Row:
    """A header without its #, which stays where it may be part of a name, as in "# of rooms"."""
    if not cells[0].strip("#") and (separator == SPACES or len(cells) > width):
        return cells[1:]
    return [cells[0].lstrip("#"), *cells[1:]] if separator == SPACES else cells


def _names(records: list[Record], separator: str, layout: Layout, path: Path) -> tuple[list[str], int]:
    """The columns' names, and the number of lines before the data."""
    unmarked = [record for record in records if not record.marked] or records
    if layout.header is None:
        header = _header(records, separator)
    elif layout.header_line:
        header = next((record for record in records if record.end >= layout.header_line), records[-1])
        if header.end < layout.header_line:
            raise InputError(f"header={layout.header_line} is past the end of {path}.")
        if header.marked:
            header = header._replace(cells=_unmarked(header.cells, separator, len(unmarked[-1].cells)))
    else:
        names, repeated = supplied_names(layout, [record.cells for record in unmarked], path)
        remarks = [record.end for record in records if record.end < unmarked[0].end]
        return names, unmarked[0].end if repeated else max(remarks, default=0)
    below = [record for record in unmarked if record.end > header.end]
    quoted = all(record.line.startswith('"') for record in [header, *below[:1]])
    labelled = has_row_names(header.cells, [record.cells for record in below], quoted, separator == ",")
    return names_of(["", *header.cells] if labelled else header.cells), header.end


def _is_padded(lines: list[str], end: int, separator: str, width: int) -> bool:
    """Whether spaces after a separator are only there for the eye. Otherwise they are the cell's own."""
    if separator == SPACES:
        rows = Dialect(SPACES, padded=False).records(lines[end:])
        single = all(len(record.cells) == width for record in rows if not record.marked)
        return (
            not single
            or any("\t" in line for line in lines)
            or bool(end and re.search(r"\S  ", lines[end - 1]))
        )
    before_quote = any(re.search(rf'{re.escape(separator)} +"', line) for line in lines)
    return before_quote or f"{separator} " in lines[max(end - 1, 0)]


def text_batches(path: Path, rows: int, layout: Layout) -> Iterator[pd.DataFrame]:
    """The cells under the header as they are written, without empty rows."""
    with open_text(path, layout.encoding) as file:
        lines = list(islice(file, layout.header_line + HEAD_ROWS)) or [""]
    if "\0" in lines[0]:
        raise UnicodeError
    lines[0] = lines[0].removeprefix("\ufeff")
    dialect = Dialect(layout.separator or _separator(lines[max(layout.header_line - 1, 0) :] or lines))
    if not (records := dialect.records(lines)):
        raise no_table(path)
    names, end = _names(records, dialect.separator, layout, path)
    dialect = replace(dialect, padded=_is_padded(lines, end, dialect.separator, len(names)))
    width = max(len(names), *(len(record.cells) for record in records)) + 2
    columns = value_columns([record.cells for record in records if record.end > end])
    with open_text(path, layout.encoding) as file:
        for _ in range(end):
            file.readline()
        if dialect.separator == SPACES:
            chunks = _spaced_chunks(file, rows, dialect, len(names), path)
        else:
            chunks = pd.read_csv(
                file,
                sep=dialect.separator,
                names=range(width),
                index_col=False,
                dtype="str",
                na_filter=False,
                skipinitialspace=dialect.padded,
                chunksize=rows,
                engine="c" if dialect.separator.isascii() else "python",
            )
        advice = f"Name every column, and put quotes around cells that hold {dialect.separator!r}."
        count = 0
        for batch in body(chunks, names, path, advice):
            _check_quotes(batch, count, dialect.separator, columns, path)
            count += len(batch)
            yield batch


def _spaced_chunks(
    file: TextIO, size: int, dialect: Dialect, width: int, path: Path
) -> Iterator[pd.DataFrame]:
    """Rows of exactly the header's width, since spaces do not show which cell a short row lacks."""

    def rows() -> Iterator[Row]:
        lines = (line for line in file if line.strip() and not _is_remark(line, dialect, width))
        for number, (_, row) in enumerate(dialect.split(lines), 1):
            if len(row) < width or any(row[width:]):
                raise InputError(
                    f"Row {number} of {path} has {len(row)} cells between its spaces, but the header has "
                    f"{width} names. Write NA for a missing value, and quote cells that hold spaces."
                )
            yield row[:width]

    remaining = rows()
    while chunk := list(islice(remaining, size)):
        yield pd.DataFrame(chunk, dtype="str")


def _is_remark(line: str, dialect: Dialect, width: int) -> bool:
    """Whether a line among the rows is commented out. A row may also start with a cell such as #12."""
    if not _REMARK.match(line):
        return False
    cells = next(dialect.split([line]))[1]
    return len(cells) != width or not cells[0].strip("#")


def _check_quotes(batch: pd.DataFrame, before: int, separator: str, columns: set[int], path: Path) -> None:
    """Refuse a cell that has swallowed whole rows, as happens between two quotes that are meant as text."""
    for j, (name, column) in enumerate(batch.items()):
        for at in np.flatnonzero(column.str.contains("\n", regex=False)):
            lines = separator.join(batch.iloc[at]).split("\n")
            rows = [line.split(separator) for line in lines if line.strip()]
            if _are_whole_rows(rows, batch.shape[1], columns - {j}):
                raise InputError(
                    f"In row {before + at + 1} of {path}, a quote in column {name!r} is closed only in a "
                    f"later row, which makes {len(rows)} rows one. Remove both quotes, or write each as "
                    '"" inside a quoted cell.'
                )


def _are_whole_rows(rows: list[Row], width: int, columns: set[int]) -> bool:
    if width < 2 or len(rows) < 2 or any(len(row) != width for row in rows):
        return False
    return not columns or 2 * sum(is_data(row, columns) for row in rows) > len(rows)
