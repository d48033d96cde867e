"""Which column of a table plays which part, and so which rows can train, calibrate or test."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from torchregress._utils.errors import InputError
from torchregress.tables.columns import UNNAMED, Header
from torchregress.tables.files import read_table
from torchregress.tables.missing import declared_codes, screen, without_codes
from torchregress.tables.rows import Parts, Rows, assemble, numbers, require_weight, take_rows, weighted

_LISTS = ("target", "id", "features", "drop", "event", "lower", "upper", "y_error")
_SINGLES = ("weight", "group", "time", "split", "exposure", "entry", "propensity")
_NEVER_FEATURES = ("target", "event", "lower", "upper")

_OUTCOMES = ("target", "lower", "upper")
_CODED = (*_OUTCOMES, "features", "x_error")


@dataclass
class Roles:
    """Column names, which match whatever their letter case and spaces. A list of one can be a bare name.

    The features are the columns with no other role, unless `features` lists them. A `time` is one too, and
    with it the `group`, unless they are in `drop`. `event`, `lower`, `upper` and `y_error` have one column
    for each target, and `x_error` maps features to their standard deviations.
    `missing` lists the numbers that stand for a missing value in targets and features.

    Examples:
        >>> table = pd.DataFrame({"Price ": [3.0, None, 5.0], "area": [1, 2, 3]})
        >>> rows = Roles(target="price").select(table)
        >>> rows.y.tolist(), rows.notes
        ([[3.0], [5.0]], ['Left out 1 of 3 rows, which have no target.'])
    """

    target: list[str] = field(default_factory=list)
    id: list[str] = field(default_factory=list)
    features: list[str] = field(default_factory=list)
    drop: list[str] = field(default_factory=list)
    weight: str | None = None
    group: str | None = None
    time: str | None = None
    split: str | None = None
    exposure: str | None = None
    event: list[str] = field(default_factory=list)
    lower: list[str] = field(default_factory=list)
    upper: list[str] = field(default_factory=list)
    propensity: str | None = None
    y_error: list[str] = field(default_factory=list)
    x_error: dict[str, str] = field(default_factory=dict)
    missing: list[float] | None = None
    entry: str | None = None

    def __post_init__(self) -> None:
        for role in _LISTS:
            setattr(self, role, self._names(role))
        for role in _SINGLES:
            if len(names := self._names(role)) > 1:
                raise InputError(f"{role} takes one column, not {names}.")
            setattr(self, role, names[0] if names else None)
        if not isinstance(self.x_error or {}, Mapping):
            raise InputError("x_error maps each feature to its column of errors, as in {mass: mass_error}.")
        self.x_error = {str(feature): str(error) for feature, error in (self.x_error or {}).items()}
        self.missing = declared_codes(self.missing)

    def _names(self, role: str) -> list[str]:
        value = getattr(self, role)
        if value is None or isinstance(value, str | int | float):
            return [] if value is None else [str(value)]
        return [str(name) for name in (value.values() if isinstance(value, Mapping) else value)]

    @property
    def verbatim(self) -> list[str]:
        """The columns that a reader should leave as they are written."""
        return self.id + self.drop + self._names("group") + self._names("split")

    def read(self, path: str | os.PathLike[str]) -> Rows:
        """The rows of a file, to train on."""
        return self.select(read_table(path, text=self.verbatim))

    def select(self, table: pd.DataFrame, complete: bool = False) -> Rows:
        """The rows that have a weight above 0 and some target, or if they must be `complete`, all targets."""
        parts, notes = self._labelled_parts(table)
        rows = self._named(labelled_rows(parts, self.missing, complete=complete))
        rows.notes = notes + rows.notes
        return rows

    def screen(self, tables: Iterable[pd.DataFrame]) -> list[str]:
        """Look for undeclared codes as `select` does, in a table that comes in batches. Returns the notes."""
        return screen_batches((self._labelled_parts(table)[0] for table in tables), self.missing)

    def select_targets(self, table: pd.DataFrame) -> np.ndarray:
        """Every row's targets, (n, d), with NaN where one is missing or the row's weight is 0."""
        header = Header(table.columns)
        present = np.ones(len(table), bool)
        if self.weight is not None:
            present = numbers(table[header.require([self.weight])])[:, 0] != 0
        y = np.full((len(table), len(self.target)), np.nan)
        y[present] = numbers(without_codes(table.loc[present, header.require(self.target)], self.missing))
        return y

    def select_inputs(self, table: pd.DataFrame) -> Rows:
        """Every row, to predict. Exposure and errors are needed; ids, group and entry, if present."""
        table = table.rename(columns=str)
        header = Header(table.columns)
        columns = {role: header.require(self._names(role)) for role in ("exposure", "x_error")}
        columns["id"] = [header.find(name) for name in self.id if name in header]
        for role in ("group", "entry"):
            columns[role] = [header.find(name) for name in self._names(role) if name in header]
        parts = {role: table[names] for role, names in columns.items() if names}
        return self._named(input_rows(parts | {"features": table}, self.missing))

    def _labelled_parts(self, table: pd.DataFrame) -> tuple[Parts, list[str]]:
        if not self.target and not self.lower:
            raise InputError("Say which column to predict, as in dataset.target=price.")
        table = table.rename(columns=str)
        header = Header(table.columns)
        columns = {
            role: [header.find(name, f"{role} column") for name in names]
            for role in (*_LISTS, *_SINGLES, "x_error")
            if (names := self._names(role))
        }
        columns["features"], notes = _features(columns, header)
        return {role: table[names] for role, names in columns.items() if role != "drop"}, notes

    def _named(self, rows: Rows) -> Rows:
        """The rows, with the names that the roles use in place of the table's spellings."""
        if rows.y is not None and self.target:
            rows.targets = list(self.target)
        if rows.ids.shape[1] == len(self.id):
            rows.ids = rows.ids.set_axis(self.id, axis=1)
        if rows.x_error is not None:
            header = Header(rows.features.columns)
            rows.x_error.columns = [header.find(name, "feature") for name in self.x_error]
        return rows


def _features(columns: dict[str, list[str]], header: Header) -> tuple[list[str], list[str]]:
    """The features' names, and notes."""
    listed, targets = columns.get("features", []), columns.get("target", [])
    if len(set(targets)) < len(targets):
        raise InputError(f"A target is named twice in {targets}. Name each once.")
    for role in _NEVER_FEATURES:
        if leaks := [name for name in columns.get(role, []) if name in listed]:
            raise InputError(
                f"Column {leaks[0]!r} is both the {role} and a feature. Take it out of features."
            )
    taken = {name for role, names in columns.items() if role != "features" for name in names}
    # A time is a feature as well as an order, and then so is the group, which names each row's series.
    timing = [*columns["time"], *columns.get("group", [])] if "time" in columns else []
    taken -= set(timing) - {name for role in ("drop", *_NEVER_FEATURES) for name in columns.get(role, [])}
    if listed:
        listed = [*listed, *(name for name in timing if name not in taken)]
        return [name for name in dict.fromkeys(listed) if name not in columns.get("drop", [])], []
    free = [name for name in header.names if name not in taken]
    unnamed = [name for name in free if name.startswith(UNNAMED) and name not in timing]
    notes = [f"Column {name!r} has no name in the file, so it is not a feature." for name in unnamed]
    return [name for name in free if name not in unnamed], notes


def labelled_rows(
    parts: Parts, codes: list[float] | None, screened: bool = True, complete: bool = False
) -> Rows:
    """The rows that count, checked, with notes on those that were left out and on suspected codes.

    Args:
        codes: The numbers that stand for a missing value, or None if they are not declared.
        screened: Whether to look for undeclared codes.
        complete: Whether a row needs all the targets to count, as it does to calibrate.

    Examples:
        >>> from torchregress.tables.rows import as_parts
        >>> rows = labelled_rows(as_parts([[0], [1], [2]], [5, -200, 7], sample_weight=[1, 1, 0]), [-200])
        >>> rows.y.tolist(), rows.notes[1]
        ([[5.0]], 'Left out 1 of 3 rows, which have no target.')
    """
    require_weight(parts)
    kept, reasons = _observed(parts, codes, complete)
    total = len(parts["features"])
    notes = [f"Left out {count} of {total} rows, which {why}." for why, count in reasons.items() if count]
    if not len(kept["features"]):
        names = list(parts["target" if "target" in parts else "lower"].columns)
        raise InputError(f"No row has a value, other than NaN, for the target {names}. {' '.join(notes)}")
    suspicions = screen([kept], _OUTCOMES, codes) if screened else []
    rows = assemble(kept)
    rows.notes += notes + suspicions
    return rows


def input_rows(parts: Parts, codes: list[float] | None) -> Rows:
    """Every row, checked, with missing values in place of the codes."""
    return assemble(_decoded(parts, codes))


def screen_batches(batches: Iterable[Parts], codes: list[float] | None) -> list[str]:
    """Look for undeclared codes as `labelled_rows` does, in a table that comes in pieces."""
    return screen((_observed(parts, codes)[0] for parts in batches), _OUTCOMES, codes)


def _decoded(parts: Parts, codes: list[float] | None) -> Parts:
    return {role: without_codes(part, codes) if role in _CODED else part for role, part in parts.items()}


def _observed(
    parts: Parts, codes: list[float] | None, complete: bool = False
) -> tuple[Parts, dict[str, int]]:
    """The rows that count, and how many were left out for each reason."""
    present = _decoded(weighted(parts), codes)
    values = [numbers(present[role]) for role in _OUTCOMES if role in present]
    known = np.any([~np.isnan(value) for value in values if value.shape == values[0].shape], axis=0)
    kept, empty = known.all(1) if complete else known.any(1), ~known.any(1)
    reasons = {
        "have a weight of 0": len(parts["features"]) - len(known),
        "have no target": int(empty.sum()),
        "have only some of the targets, where all are needed": int(np.sum(~kept & ~empty)),
    }
    return take_rows(present, kept), reasons
