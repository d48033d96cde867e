"""Which column of a table plays which part."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from torchregress.errors import InputError
from torchregress.tables.delimited import UNNAMED
from torchregress.tables.names import Header
from torchregress.tables.reading import read_table
from torchregress.tables.rows import Rows, assemble, numbers

_LISTS = ("target", "id", "features", "drop", "event", "lower", "upper", "y_error")
_SINGLES = ("weight", "group", "time", "split", "exposure", "propensity")
_OUTCOMES = ("target", "event", "lower", "upper")


@dataclass
class Roles:
    """Column names, which match whatever their letter case and spaces. A list of one can be a bare name.

    The features are the columns with no other role, unless `features` lists them. `event`, `lower`, `upper`
    and `y_error` have one column for each target, and `x_error` maps features to their standard deviations.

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

    def select(self, table: pd.DataFrame) -> Rows:
        """The rows to train or calibrate on. Those with no target are left out and counted."""
        if not self.target and not self.lower:
            raise InputError("Say which column to predict, as in dataset.target=price.")
        table = table.rename(columns=str)
        header = Header(table.columns)
        columns = {
            role: [header.find(name, f"{role} column") for name in names]
            for role in (*_LISTS, *_SINGLES, "x_error")
            if (names := self._names(role))
        }
        features, notes = _features(columns, header)
        known = _known(table, columns)
        if not known.any():
            raise InputError(f"No row has a value for the target {self.target or self.lower}.")
        if not known.all():
            notes.append(f"Left out {np.sum(~known)} of {len(known)} rows, which have no target.")
        rows = self._assemble(table[known], features, columns)
        rows.notes += notes
        return rows

    def select_inputs(self, table: pd.DataFrame) -> Rows:
        """Every row, to predict. Exposure and errors are needed; ids and group are taken if present."""
        table = table.rename(columns=str)
        header = Header(table.columns)
        columns = {role: header.require(self._names(role)) for role in ("exposure", "x_error")}
        columns["id"] = [header.find(name) for name in self.id if name in header]
        columns["group"] = [header.find(name) for name in self._names("group") if name in header]
        return self._assemble(table, header.names, {role: names for role, names in columns.items() if names})

    def _assemble(self, table: pd.DataFrame, features: list[str], columns: dict[str, list[str]]) -> Rows:
        parts = {role: table[names] for role, names in columns.items() if role not in ("features", "drop")}
        rows = assemble(table[features], parts)
        if rows.y is not None and self.target:
            rows.targets = list(self.target)
        if rows.ids.shape[1] == len(self.id):
            rows.ids = rows.ids.set_axis(self.id, axis=1)
        if rows.x_error is not None:
            header = Header(features)
            rows.x_error.columns = [header.find(name, "feature") for name in self.x_error]
        return rows


def _features(columns: dict[str, list[str]], header: Header) -> tuple[list[str], list[str]]:
    """The features' names, and notes."""
    listed, targets = columns.get("features", []), columns.get("target", [])
    if len(set(targets)) < len(targets):
        raise InputError(f"A target is named twice in {targets}. Name each once.")
    for role in _OUTCOMES:
        if leaks := [name for name in columns.get(role, []) if name in listed]:
            raise InputError(
                f"Column {leaks[0]!r} is both the {role} and a feature. Take it out of features."
            )
    taken = {name for role, names in columns.items() if role != "features" for name in names}
    if listed:
        return [name for name in dict.fromkeys(listed) if name not in columns.get("drop", [])], []
    free = [name for name in header.names if name not in taken]
    unnamed = [name for name in free if name.startswith(UNNAMED)]
    notes = [f"Column {name!r} has no name in the file, so it is not a feature." for name in unnamed]
    return [name for name in free if name not in unnamed], notes


def _known(table: pd.DataFrame, columns: dict[str, list[str]]) -> np.ndarray:
    """Whether each row has a value or a bound for all its targets."""
    values = [numbers(table[columns[role]]) for role in ("target", "lower", "upper") if role in columns]
    matching = [~np.isnan(value) for value in values if value.shape == values[0].shape]
    return np.any(matching, axis=0).all(1)
