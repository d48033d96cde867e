"""Reading a sheet of an Excel or OpenDocument workbook."""

from collections.abc import Collection, Iterator
from datetime import datetime, time
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from torchregress._utils.errors import InputError, unknown
from torchregress.tables.columns import key
from torchregress.tables.layout import (
    HEAD_ROWS,
    Layout,
    body,
    find_header,
    names_of,
    no_table,
    supplied_names,
)
from torchregress.tables.spelling import keeping_numbers

if TYPE_CHECKING:
    from python_calamine import CalamineWorkbook

WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")


def sheet_names(path: Path) -> list[str]:
    """The names of a workbook's sheets, with the hidden ones last."""
    from python_calamine import SheetTypeEnum, SheetVisibleEnum

    with _open(path) as book:
        sheets = [sheet for sheet in book.sheets_metadata if sheet.typ == SheetTypeEnum.WorkSheet]
    return [
        sheet.name for sheet in sorted(sheets, key=lambda sheet: sheet.visible != SheetVisibleEnum.Visible)
    ]


def find_sheet(names: list[str], wanted: str) -> str | None:
    """The sheet of that name, whatever its letter case, or else the one of that number."""
    if wanted in names:
        return wanted
    matches = [name for name in names if key(name) == key(wanted)]
    matches += [name for number, name in enumerate(names, 1) if str(number) == wanted]
    return matches[0] if matches else None


def _open(path: Path) -> "CalamineWorkbook":
    from python_calamine import CalamineError, CalamineWorkbook

    try:
        with path.open("rb") as file:
            return CalamineWorkbook.from_filelike(file)
    except CalamineError as error:
        raise InputError(
            f"Cannot read {path} as a workbook: {error}. Save it again as .xlsx or .csv."
        ) from None


def _cells(path: Path, wanted: str | None, rows: int | None) -> pd.DataFrame:
    """A sheet's first rows, or all, from its top left corner."""
    from python_calamine import CalamineError, CellError

    def value(cell: Any) -> Any:
        if isinstance(cell, CellError):
            return cell.value
        return int(cell) if isinstance(cell, float) and cell.is_integer() else cell

    names = sheet_names(path)
    sheet = find_sheet(names, wanted or "1")
    if sheet is None:
        raise unknown("sheet", wanted, names)
    with _open(path) as book:
        try:
            # pandas' reader would turn a formula's error, such as #DIV/0!, into a missing value.
            found = book.get_sheet_by_name(sheet, load_merged_cells=False)
            cells = found.to_python(skip_empty_area=False, nrows=rows, preserve_errors=True)
        except CalamineError as error:
            raise InputError(f"Cannot read sheet {sheet!r} of {path}: {error}. Save it again.") from None
    return pd.DataFrame([list(map(value, row)) for row in cells], dtype=object)


def _written(cell: Any) -> str:
    """A cell as a text file would hold it."""
    return str(cell.date() if isinstance(cell, datetime) and cell.time() == time() else cell)


def _header(cells: pd.DataFrame, layout: Layout, path: Path) -> tuple[list[str], int]:
    """The columns' names, and the number of the sheet's rows before the data."""
    start = max(layout.header_line - 1, 0)
    head = cells.iloc[start : start + HEAD_ROWS].to_numpy()
    numbered = {end: [_written(cell).strip() for cell in row] for end, row in enumerate(head, start + 1)}
    ends = [end for end, row in numbered.items() if any(row)]
    if not (rows := [numbered[end] for end in ends]):
        raise no_table(path)
    if layout.header is None or layout.header_line:
        at = 0 if layout.header_line else find_header(rows)
        return names_of(rows[at]), ends[at]
    names, repeated = supplied_names(layout, rows, path)
    return names, ends[0] if repeated else 0


def sheet_columns(path: Path, layout: Layout) -> list[str]:
    """The names of a sheet's columns."""
    return _header(_cells(path, layout.sheet, layout.header_line + HEAD_ROWS), layout, path)[0]


def sheet_batches(path: Path, rows: int, layout: Layout, text: Collection[str]) -> Iterator[pd.DataFrame]:
    """The cells under the header as text, in which what the sheet holds as a number has only one reading."""
    cells = _cells(path, layout.sheet, None)
    names, end = _header(cells, layout, path)
    cells, verbatim = cells.iloc[end:], set(map(key, text))
    written = cells.map(_written).astype("str")
    for j, name in enumerate(names):
        if key(name) not in verbatim:
            stored = cells[j].map(lambda cell: isinstance(cell, float)).astype(bool)
            written[j] = keeping_numbers(cells[j].where(stored, written[j].astype(object)))
    typed = [j for j in written if written[j].dtype.kind == "f"]
    advice = "Name every column, or move what is not part of the table to another sheet."
    (table,) = body([written.astype("str")], names, path, advice)
    for j in typed:
        table.isetitem(j, written[j].loc[table.index])
    return (table.iloc[start : start + rows] for start in range(0, len(table), rows))
