"""Numbers that stand for a missing value, such as -200 or 9999."""

import math
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from torchregress._utils.errors import InputError
from torchregress.tables.columns import as_numbers, kind_of, listing

_HIGHEST_LONE_CODE = -9


def declared_codes(missing: Any) -> list[float] | None:
    """The setting `dataset.missing` as a list of numbers, or None if it is not set."""
    if missing is None:
        return None
    codes = list(missing) if isinstance(missing, Sequence | np.ndarray) else [missing]
    if not all(
        isinstance(code, Real) and not isinstance(code, bool) and math.isfinite(code) for code in codes
    ):
        raise InputError(f"dataset.missing takes a list of finite numbers, such as [-200], not {missing!r}.")
    return [float(code) for code in codes]


def without_codes(table: pd.DataFrame, codes: Sequence[float] | None) -> pd.DataFrame:
    """The table with a missing value in each cell that holds one of the codes.

    Examples:
        >>> without_codes(pd.DataFrame({"ozone": [31.0, -200.0]}), [-200])["ozone"].tolist()
        [31.0, nan]
    """
    if not codes:
        return table
    table = table.copy(deep=False)
    for position, (_, column) in enumerate(table.items()):
        if (coded := _is_code(column, codes)).any():
            # NumPy's integers would become floats beside a missing value, which rounds long ids.
            exact = column.convert_dtypes() if column.dtype.kind in "iu" else column
            table.isetitem(position, exact.mask(coded))
    return table


def suspects(values: np.ndarray) -> list[float]:
    """The values that look like codes.

    A suspect is a repeated whole number that is either -9 or less and the only negative value, or else
    negative or all nines, and further from the other values than their own range.

    Examples:
        >>> suspects(np.array([-200, 3.5, 80, -200])), suspects(np.array([12, 85, 99, 99]))
        ([-200.0], [])
    """
    values = _extremes(values)
    ends = np.unique(values[[0, -1]]).tolist() if len(values) else []
    return [float(end) for end in ends if _is_suspect(end, values)]


def screen(
    batches: Iterable[Mapping[str, pd.DataFrame]], outcomes: Sequence[str], codes: list[float] | None
) -> list[str]:
    """Refuse a suspect in a target until codes are declared, and return notes on the other suspects.

    Args:
        batches: A whole table in pieces, each with its columns by role and without the declared codes.
            All are consumed.
        outcomes: The roles whose columns hold targets.
    """
    roles = () if codes == [] else (*outcomes, "features")
    extremes: dict[tuple[str, str], np.ndarray] = {}
    for parts in batches:
        for role in [role for role in roles if role in parts]:
            for name, column in parts[role].items():
                if (values := _amounts(column)) is not None:
                    extremes[role, name] = _extremes(np.append(extremes.get((role, name), []), values))
    holders: dict[float, list[str]] = {}
    for (role, name), values in extremes.items():
        found = suspects(values)
        if found and role in outcomes and codes is None:
            raise InputError(
                f"Target {name!r} repeats {_spelled(found, ' and ')}, which looks like a code for a missing "
                f"value. If it is one, train with dataset.missing=[{_spelled(found)}]. If it is real, train "
                "with dataset.missing=[]."
            )
        for value in found:
            holders.setdefault(value, []).append(name)
    return [_note(value, names, codes or []) for value, names in holders.items()]


def _amounts(column: pd.Series) -> np.ndarray | None:
    """The column's numbers, or None if it holds something else."""
    if column.dtype.kind not in "mM" and kind_of(column) == "number":
        # Whatever needs the numbers names a stray cell later.
        with suppress(InputError):
            return as_numbers(column)
    return None


def _is_code(column: pd.Series, codes: Sequence[float]) -> np.ndarray:
    if column.dtype.kind in "bmM":
        return np.zeros(len(column), bool)
    if (values := _amounts(column)) is None:
        values = pd.to_numeric(column.astype("str"), errors="coerce").to_numpy(float, na_value=np.nan)
    if column.dtype.kind == "f":
        # Single precision cannot hold a code such as -999.9 exactly.
        with np.errstate(over="ignore"):
            return np.isin(values, np.array(codes, f"f{column.dtype.itemsize}"))
    return np.isin(values, codes)


def _extremes(values: np.ndarray) -> np.ndarray:
    """All that decides the suspects: the two least and two greatest values, twice if repeated, ascending."""
    distinct, counts = np.unique(values[np.isfinite(values)], return_counts=True)
    counts[2:-2] = 0
    return distinct.repeat(counts.clip(max=2))


def _is_suspect(value: float, values: np.ndarray) -> bool:
    others = values[values != value]
    if len(values) - len(others) < 2 or value % 1:
        return False
    if value <= _HIGHEST_LONE_CODE and (others >= 0).all():
        return True
    code_like = value < 0 or set(f"{value:.0f}") == {"9"}
    return code_like and len(others) > 0 and np.abs(others - value).min() > np.ptp(others)


def _spelled(values: Sequence[float], separator: str = ",") -> str:
    return separator.join(str(value).removesuffix(".0") for value in values)


def _note(value: float, names: list[str], codes: list[float]) -> str:
    return (
        f"{_spelled([value])} in {listing(names)} looks like a code for a missing value, but is read as a "
        f"number. If it is one, train with dataset.missing=[{_spelled([*codes, value])}]."
    )
