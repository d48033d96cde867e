"""Choosing the layout under which a file has the columns that are asked of it."""

import os
from collections import deque
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import pairwise, product
from pathlib import Path
from typing import Any

from torchregress._utils.errors import InputError
from torchregress.tables.delimited import open_text
from torchregress.tables.grid import is_value
from torchregress.tables.layout import Layout
from torchregress.tables.names import UNNAMED, key
from torchregress.tables.reading import SETTINGS_OF, column_names, format_of
from torchregress.tables.workbook import find_sheet, sheet_names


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
    """A file that speaks for itself comes first, except that any sheet may have the same columns."""
    choices: dict[str, list[Any]] = {
        name: [None, getattr(remembered, name)] for name in SETTINGS_OF[format_of(path)]
    }
    if "separator" in choices:
        # A lone column may hold spaces and commas.
        choices["separator"].append("\t")
    if "encoding" in choices:
        choices["encoding"] = [None if remembered.encoding is None or _is_utf8(path) else remembered.encoding]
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


def _is_utf8(path: Path) -> bool:
    # Whatever else is wrong with the file is reported when it is read.
    with suppress(Exception), open_text(path, None) as file:
        first = file.readline()
        deque(file, maxlen=0)
        return "\0" not in first
    return False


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
