"""Rows of data with every column in its role, checked."""

import re
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from torchregress._utils.errors import InputError, require_known
from torchregress.tables.columns import MISSING, Header, as_dates, as_labels, as_numbers, kind_of, refuse

MAX_TARGETS = 256

RENAMED = "_target"
"""What is added to the name of a target that a feature has too."""

Parts = dict[str, pd.DataFrame]
"""The columns of each role, unchecked. "features" is always there, and all have the same rows."""

_ARGUMENTS = {
    "y": "target", "sample_weight": "weight", "groups": "group", "exposure": "exposure", "event": "event",
    "lower": "lower", "upper": "upper", "x_error": "x_error", "y_error": "y_error",
    "propensity": "propensity", "entry": "entry", "time": "time",
}  # fmt: skip
_TIMING = {"time": "time", "series": "group"}
_BY_TARGET = ("target", "event", "lower", "upper", "y_error")
_RULES = {
    "weight": (lambda v: v >= 0, "a weight must be finite and not negative"),
    "exposure": (lambda v: v > 0, "an exposure must be finite and positive"),
    "propensity": (lambda v: (v > 0) & (v <= 1), "a propensity must be above 0 and at most 1"),
    "entry": (
        lambda v: v < np.inf,
        "an entry must be a finite number, such as 0 for a row watched from the start",
    ),
    "event": (lambda v: (v == 0) | (v == 1), "an event must be 1 (seen) or 0 (censored)"),
    "y_error": (lambda v: v >= 0, "a standard deviation must be finite and not negative"),
}
_ERROR_AFFIX = re.compile(r"^(e|err|error|sd|sigma)_|[_ ]?(err|error|sd|std|sigma)$", re.IGNORECASE)
_FIX = "Correct that cell or leave the row out."


@dataclass
class Rows:
    """A table's rows, ready to be split and encoded.

    Attributes:
        features: As given. Its index holds each row's position in the original table.
        y: Targets, (n, d), or None at prediction. A censored row holds a finite value from its interval.
            A row may lack some targets, though not all: those are NaN, as are their bounds.
        targets: Their names.
        ids: Columns that are only copied to the predictions.
        extras: Those given among weight, exposure, entry and propensity, (n,), and lower, upper and
            y_error, (n, d). The bounds are equal where y was seen, and infinite where they are open.
        x_error: Standard deviations, each column named after its feature.
        group, split: Labels, (n,), which ignore letter case and extra spaces.
        time: Numbers, (n,). Dates are seconds since 1970.
        notes: What the user should know about how the rows were chosen.
        inputs: Inputs of any shape, (n, ...), which a user's own network takes in place of encoded features.
        group_as_written: The cells that `group` was read from.
        timing: The features that are the "time", and that name each row's "series", where there are such.

    Examples:
        >>> rows = Rows.from_arrays([[0.0], [1.0]], [3.0, 5.0], event=[1, 0])
        >>> len(rows), rows[np.array([1])].extras["upper"].tolist()
        (2, [[inf]])
    """

    features: pd.DataFrame
    y: np.ndarray | None = None
    targets: list[str] = field(default_factory=list)
    ids: pd.DataFrame = field(default_factory=pd.DataFrame)
    extras: dict[str, np.ndarray] = field(default_factory=dict)
    x_error: pd.DataFrame | None = None
    group: np.ndarray | None = None
    time: np.ndarray | None = None
    split: np.ndarray | None = None
    notes: list[str] = field(default_factory=list)
    inputs: np.ndarray | None = None
    group_as_written: np.ndarray | None = None
    timing: dict[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if len(self.ids) != len(self.features):
            self.ids = pd.DataFrame(index=self.features.index)

    def __len__(self) -> int:
        return len(self.features)

    @property
    def complete(self) -> np.ndarray:
        """Whether each row lacks none of its targets, (n,)."""
        return np.ones(len(self), bool) if self.y is None else ~np.isnan(self.y).any(1)

    def __getitem__(self, index: np.ndarray | slice) -> "Rows":
        def take(part: Any) -> Any:
            if isinstance(part, dict):
                return {name: take(value) for name, value in part.items()}
            if isinstance(part, pd.DataFrame):
                return part.iloc[index]
            return part[index] if isinstance(part, np.ndarray) else part

        return Rows(**{name: take(part) for name, part in vars(self).items()})

    @classmethod
    def from_arrays(cls, X: Any, y: Any = None, **roles: Any) -> "Rows":
        """Rows from the arguments of `as_parts`, but for those of weight 0. No number is taken for a code."""
        parts = as_parts(X, y, **roles)
        require_weight(parts)
        return assemble(weighted(parts))


def as_parts(X: Any, y: Any = None, targets: list[str] | None = None, **roles: Any) -> Parts:
    """Columns by role, from arrays, tensors, lists or tables, whose rows are paired by position.

    Features without names are called x0, x1, ..., and targets y, or y0, y1, ....

    Args:
        targets: The order for columns that are named after targets. By default it is that of y.
        roles: The other arguments of `Regressor.fit`. `x_error` has the shape of X, or is a table or dict
            named by feature, as `mass` or `mass_error`.
    """
    require_known("argument", roles, _ARGUMENTS)
    features = as_frame(X, "x", matrix=True)
    parts, named = {"features": features}, set()
    for name, data in ({"y": y} | roles).items():
        if data is None:
            continue
        if isinstance(data, Real):
            # One number serves all rows.
            data = np.full(features.shape if name == "x_error" else len(features), data)
        part = as_frame(data, name)
        if len(part) != len(features):
            raise InputError(
                f"X has {len(features)} rows but {name} has {len(part)}: "
                "the numbers of samples are inconsistent."
            )
        if not part.shape[1] and name != "x_error":
            raise InputError(f"{name} has no columns. Give at least one.")
        parts[_ARGUMENTS[name]] = _name_errors(part, features, has_names(data)) if name == "x_error" else part
        if has_names(data) and _ARGUMENTS[name] in _BY_TARGET:
            named.add(_ARGUMENTS[name])
    if targets is None:
        targets = list(parts["target"].columns) if "target" in named else []
    return _in_order(parts, targets, named)


def _in_order(parts: Parts, targets: list[str], named: set[str]) -> Parts:
    """Each target's columns in the order of `targets`: by name if they have those, or else as y's are."""
    positions = {}
    for role in named:
        header = Header(parts[role].columns)
        if any(_before_renaming(name, header) in header for name in targets):
            spellings = header.require([_before_renaming(name, header) for name in targets])
            positions[role] = [header.names.index(name) for name in spellings]
    if "target" in positions:
        followers = [
            role for role in _BY_TARGET if role in parts and parts[role].shape == parts["target"].shape
        ]
        positions = dict.fromkeys(followers, positions["target"]) | positions
    return parts | {role: parts[role].iloc[:, columns] for role, columns in positions.items()}


def _before_renaming(target: str, header: Header) -> str:
    return target if target in header else target.removesuffix(RENAMED)


def take_rows(parts: Parts, kept: np.ndarray) -> Parts:
    """The rows where `kept`, bool (n,), is true."""
    return parts if kept.all() else {role: part[kept] for role, part in parts.items()}


def weighted(parts: Parts) -> Parts:
    """The rows whose weight is not 0. The others are never read, so they may hold anything."""
    return take_rows(parts, numbers(parts["weight"])[:, 0] != 0) if "weight" in parts else parts


def require_weight(parts: Parts) -> None:
    """Refuse weights that leave no row."""
    if "weight" in parts and not numbers(parts["weight"]).any():
        raise InputError(f"Every weight in {parts['weight'].columns[0]!r} is zero. Some must be positive.")


def has_names(data: Any) -> bool:
    """Whether this is a dict, or a table of pandas, polars or Arrow, with names for its columns."""
    names = data if isinstance(data, dict) else getattr(data, "column_names", getattr(data, "columns", ()))
    return any(isinstance(name, str) for name in names)


def as_frame(data: Any, name: str, matrix: bool = False) -> pd.DataFrame:
    """Any array-like as a frame numbered from 0, whose columns are called after `name` if they have none."""
    if hasattr(data, "toarray"):
        raise InputError(f"Sparse input is not supported. Pass {name}.toarray().")
    if isinstance(data, str):
        raise InputError(f"{name} takes the values, not a column's name. Pass table[{data!r}].")
    if isinstance(data, dict) or (isinstance(data, pd.Series) and not matrix):
        data = pd.DataFrame(data) if isinstance(data, dict) else data.to_frame(data.name or name)
    if isinstance(data, pd.DataFrame):
        if not all(isinstance(column, str) for column in data.columns):
            unnamed = data.columns.equals(pd.RangeIndex(data.shape[1]))
            data = data.rename(columns=(lambda i: f"{name}{i}") if unnamed else str)
        return data.reset_index(drop=True)
    if hasattr(data, "detach"):
        data = data.detach().cpu()
        data = data.double() if data.is_floating_point() else data
    elif hasattr(data, "to_pandas"):
        return as_frame(data.to_pandas(), name, matrix)
    try:
        array = np.asarray(data)
    except ValueError:
        raise InputError(f"The rows of {name} differ in length. Fill them up with NaN.") from None
    if array.dtype.kind == "c":
        raise InputError(f"Complex data not supported: split {name} into its real and imaginary parts.")
    if array.ndim != 2 and (matrix or array.ndim != 1):
        raise InputError(f"{name} has shape {array.shape}. Reshape your data to (rows, columns).")
    names = [name] if array.ndim == 1 else [f"{name}{i}" for i in range(array.shape[1])]
    return pd.DataFrame(array, columns=names, copy=False)


def _name_errors(errors: pd.DataFrame, features: pd.DataFrame, named: bool) -> pd.DataFrame:
    header = Header(features.columns)
    stems = [_ERROR_AFFIX.sub("", name) for name in errors.columns]
    if all(stem in header for stem in stems) and not any(name in header for name in errors.columns):
        errors = errors.set_axis(stems, axis=1)
    if errors.shape == features.shape and not (named and any(name in header for name in errors.columns)):
        return errors.set_axis(features.columns, axis=1)
    if not named:
        raise InputError(f"x_error has shape {errors.shape}, but needs that of X, {features.shape}.")
    return errors.rename(columns=lambda name: header.find(name, "feature"))


def numbers(part: pd.DataFrame) -> np.ndarray:
    """A frame as float64, NaN for a missing value."""
    return np.column_stack([as_numbers(column) for _, column in part.items()])


def _checked(part: pd.DataFrame, role: str, optional: np.ndarray | bool = False) -> np.ndarray:
    """The numbers, if they keep the role's rule. Where they are `optional`, a missing one is 0."""
    values = numbers(part)
    rule, demand = _RULES[role]
    values = np.where(np.isnan(values) & optional, 0, values)
    _refuse_any(~(np.isfinite(values) & rule(values)), part, f"but {demand}")
    return values


def _refuse_any(bad: np.ndarray, part: pd.DataFrame, fault: str) -> None:
    for j in np.flatnonzero(bad.any(0)):
        refuse(bad[:, j], part.iloc[:, j], fault, _FIX)


def _intervals(parts: Parts, y: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A finite y, and the bounds on it."""
    lower, upper = numbers(parts["lower"]), numbers(parts["upper"])
    seen = np.isnan(lower) & np.isnan(upper)
    lower = np.where(seen, y, np.where(np.isnan(lower), -np.inf, lower))
    upper = np.where(seen, y, np.where(np.isnan(upper), np.inf, upper))
    _refuse_any(lower > upper, parts["lower"], "which is above that row's upper bound")
    _refuse_any(np.isinf(lower) & np.isinf(upper), parts["lower"], "and the row has no finite bound")
    ends = np.where(np.isfinite(lower), lower, upper), np.where(np.isfinite(upper), upper, lower)
    return np.where(np.isnan(y), ends[0] / 2 + ends[1] / 2, y.clip(lower, upper)), lower, upper


def _set_outcomes(parts: Parts, rows: Rows) -> None:
    """Give the rows their targets, with any bounds and errors."""
    target = parts.get("target", parts.get("lower"))
    assert target is not None
    if not 0 < (d := target.shape[1]) <= MAX_TARGETS:
        raise InputError(f"There are {d} targets, but a model takes 1 to {MAX_TARGETS}.")
    for role in {"event", "lower", "upper", "y_error"} & set(parts):
        if parts[role].shape[1] != d:
            raise InputError(
                f"{role} needs one column for each of the {d} targets, not {parts[role].shape[1]}."
            )
    y = numbers(target) if "target" in parts else np.full(target.shape, np.nan)
    _refuse_any(np.isinf(y), target, "but a target must not be infinite")
    if "lower" in parts:
        y, rows.extras["lower"], rows.extras["upper"] = _intervals(parts, y)
    missing = np.isnan(y)
    _refuse_any(missing & missing.all(1, keepdims=True), target, "but every row needs a target")
    if "event" in parts:
        censored = (_checked(parts["event"], "event", optional=missing) == 0) & ~missing
        rows.extras.update(lower=y.copy(), upper=np.where(censored, np.inf, y))
    if "y_error" in parts:
        rows.extras["y_error"] = _checked(parts["y_error"], "y_error", optional=missing)
    rows.y = y
    rows.targets = (
        list(target.columns) if "target" in parts else ["y"] if d == 1 else [f"y{j}" for j in range(d)]
    )


def _apply_entry(column: pd.DataFrame, rows: Rows) -> None:
    """Refuse rows that ended before they entered. A target is at least its entry, whatever its bounds."""
    assert rows.y is not None
    entry, upper = rows.extras["entry"][:, None], rows.extras.get("upper", rows.y)
    last = np.where(np.isfinite(upper), upper, rows.y)
    _refuse_any(entry > last.min(1, keepdims=True), column, "which is after that row's target")
    if "lower" in rows.extras:
        rows.y, rows.extras["lower"] = np.maximum(rows.y, entry), np.maximum(rows.extras["lower"], entry)


def _labels(column: pd.Series, role: str) -> np.ndarray:
    codes, labels = as_labels(column)
    values = np.array(labels, dtype=object)[codes]
    refuse(values == MISSING, column, f"but every row needs its {role}", _FIX)
    return values


def assemble(parts: Parts) -> Rows:
    """Check and parse the columns of each role."""
    if ("lower" in parts) != ("upper" in parts) or {"event", "lower"} <= set(parts):
        raise InputError("Describe censoring either by event, or by both lower and upper.")
    for role in {"weight", "exposure", "entry", "propensity", "group", "time", "split"} & set(parts):
        if parts[role].shape[1] != 1:
            raise InputError(f"{role} must be one column, with shape (rows,), not {parts[role].shape}.")
    rows = Rows(parts["features"], ids=parts["id"]) if "id" in parts else Rows(parts["features"])
    if "target" in parts or "lower" in parts:
        _set_outcomes(parts, rows)
    for role in ("weight", "exposure", "entry", "propensity"):
        if role in parts:
            rows.extras[role] = _checked(parts[role], role)[:, 0]
    if "entry" in parts and rows.y is not None:
        _apply_entry(parts["entry"], rows)
    if (errors := parts.get("x_error")) is not None:
        rows.x_error = pd.DataFrame(_checked(errors, "y_error", optional=True), errors.index, errors.columns)
    if "group" in parts:
        column = parts["group"].iloc[:, 0]
        rows.group, rows.group_as_written = _labels(column, "group"), column.to_numpy()
    if "split" in parts:
        rows.split = _labels(parts["split"].iloc[:, 0], "split")
    if "time" in parts:
        column = parts["time"].iloc[:, 0]
        rows.time = as_numbers(column) if kind_of(column) == "number" else as_dates(column)
        refuse(~np.isfinite(rows.time), column, "but every row needs its time", _FIX)
        names = {key: parts[role].columns[0] for key, role in _TIMING.items() if role in parts}
        rows.timing = {key: name for key, name in names.items() if name in rows.features}
    return rows
