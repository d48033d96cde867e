"""Dividing rows among training, validation, calibration and test.

Copies of a record must stay in one split, or a model is calibrated on rows that it has memorised. Cases that
recur must not: new rows will repeat training rows too, and calibration rows that never do are too hard.
"""

import math
from dataclasses import dataclass, field
from fractions import Fraction

import numpy as np
import pandas as pd

from torchregress._utils.conformal import rows_needed
from torchregress._utils.errors import InputError, unknown
from torchregress.tables.columns import is_numeric, kind_of, listing
from torchregress.tables.rows import Rows

CALIBRATION_FRACTION = Fraction(15, 100)
STEADINESS = 2.7
"""The variance of the coverage falls as 1 / m in m rows, whose loss to training costs m / n: so m ∝ √n."""

MAX_HELD_OUT = 5000
MIN_TRAIN = 3
MIN_TIMES = 20

_BLOCKS_IN_A_FOLD, _LATEST = 4, 0.1
"""Where all times train, a fold is this many stretches of time, and this last part of the rows is in none."""

_FEWEST_AT_AN_ORIGIN = 30
_CELLS_FOR_KIND = 50

_PARTS = {
    "train": "train", "training": "train", "test": "test", "testing": "test",
    "validation": "validation", "valid": "validation", "val": "validation", "dev": "validation",
    "calibration": "calibration", "calib": "calibration", "cal": "calibration",
}  # fmt: skip

_FEWEST_ORIGINALS = 30
_MARGIN = 5
"""How many times more or less often than by chance a thing must happen to count."""


@dataclass
class Split:
    """Ascending row indices.

    Attributes:
        fold: For each training row, the validation set that it belongs to, below `n_folds`, or -1 for none.
    """

    train: np.ndarray
    calibration: np.ndarray
    test: np.ndarray
    fold: np.ndarray
    n_folds: int
    notes: list[str] = field(default_factory=list)


def split_rows(
    rows: Rows,
    *,
    coverage: float,
    test_fraction: float,
    validation_fraction: float,
    folds: int,
    calibrate: bool = True,
    divided: bool = False,
    complete: bool = False,
    seed: int | None,
) -> Split:
    """Split at random, or by the rows' group, time or own split. Copies of a row stay with it.

    Calibration gets 15% of the n rows that are not for testing, or as many as the coverage needs, up to half.
    It gets at most 5000, and unless those are `divided` among groups, or dependent, at most 8.1 √n at
    coverage 0.9, or more at a higher one. Only rows that have all their targets count towards those
    figures. The others train, unless training needs `complete` rows.

    Each of up to `folds` validation sets has `validation_fraction` of the training rows, up to 5000. With a
    time, later rows are held out, of all groups alike. If none calibrate, the validation sets are stretches
    from all over the period, so that the latest rows train.

    Examples:
        >>> rows = Rows.from_arrays(np.zeros((250, 1)), np.zeros(250))
        >>> split = split_rows(rows, coverage=0.9, test_fraction=0.2, validation_fraction=0.1, folds=4,
        ...                    seed=0)
        >>> len(split.train), len(split.calibration), len(split.test), split.n_folds
        (170, 30, 50, 4)
    """
    for name, fraction in (("test_fraction", test_fraction), ("validation_fraction", validation_fraction)):
        if not 0 <= fraction < 1:
            raise InputError(f"{name} must be at least 0 and below 1, not {fraction}.")
    needed = rows_needed(1 - coverage) if calibrate else 0
    members, notes = _members(rows)
    units = _units(rows, members, np.random.default_rng(seed))
    own, whole = _own_parts(rows), rows.complete
    if calibrate:
        notes += _caveats(rows, carved=not len(own["calibration"]))
    notes += _random_despite_dates(rows)
    pool, validation, calibration, test = (
        own[part] for part in ("train", "validation", "calibration", "test")
    )
    if not len(test) and test_fraction:
        pool, test = _carve(pool, units, _count_of(len(pool), test_fraction))
        if rows.split is not None:
            notes.append("The split column has no test rows, so some training rows test.")
    if not calibrate:
        pool, calibration = np.union1d(pool, calibration), calibration[:0]
    elif not len(calibration):
        pool, partial = pool[whole[pool]], pool[~whole[pool]]
        if len(pool) < needed + max(needed, MIN_TRAIN):
            if len(partial):
                raise _too_few_complete(len(pool), needed, coverage)
            raise _too_few(len(rows), len(pool), needed, coverage, test_fraction if rows.split is None else 0)
        n = len(pool) + len(validation)
        enough = (
            n
            if divided or rows.time is not None or rows.group is not None
            else math.ceil(STEADINESS * (n * max(needed, 9)) ** 0.5)
        )
        count = min(math.ceil(CALIBRATION_FRACTION * n), enough, MAX_HELD_OUT, len(pool) // 2)
        pool, calibration = _carve(pool, units, max(count, needed), needed)
        # A row that lacks a target cannot calibrate, but must stay with its group or its period.
        held = np.isin(units[partial], units[calibration])
        if rows.time is not None and len(calibration):
            held = units[partial] >= units[calibration].min()
        pool, calibration = np.union1d(pool, partial[~held]), np.union1d(calibration, partial[held])
    if complete and (count := np.sum(~whole[pool]) + np.sum(~whole[validation])):
        pool, validation = pool[whole[pool]], validation[whole[validation]]
        notes.append(f"Left out {count:,} training rows that lack some targets, since the method needs all.")
    if len(calibration) < needed or len(pool) < (MIN_TRAIN if calibrate else 2):
        raise InputError(
            f"The split leaves {len(pool)} samples to train and {len(calibration)} to calibrate, where "
            f"coverage {coverage} needs {MIN_TRAIN} and {needed}. Add rows or groups, or lower the coverage."
        )
    train = np.union1d(pool, validation)
    if len(validation) and validation_fraction:
        fold = np.isin(train, validation) - 1
    elif rows.time is not None and not calibrate:
        fold = _folds(_stretches(units[train], validation_fraction, seed), validation_fraction, folds)
    else:
        fold = _folds(units[train], validation_fraction, folds if rows.time is None else min(folds, 1))
    return Split(train, calibration, test, fold, int(fold.max()) + 1, notes)


def rolling_origins(rows: Rows, split: Split, count: int) -> list[tuple[np.ndarray, np.ndarray]]:
    """Up to `count` pairs of earlier rows and of the rows that follow them, the latest pair last.

    They cut up the end of the rows that train or calibrate, in blocks of 15%. There are none if the split
    column names the calibration rows.

    Examples:
        >>> rows = Rows.from_arrays(np.zeros((100, 1)), np.arange(100), time=np.arange(100))
        >>> split = split_rows(rows, coverage=0.9, test_fraction=0, validation_fraction=0, folds=1, seed=0)
        >>> [(len(earlier), len(later)) for earlier, later in rolling_origins(rows, split, 3)]
        [(55, 15), (70, 15), (85, 15)]
    """
    if len(_own_parts(rows)["calibration"]):
        return []
    units = _units(rows, _members(rows)[0], np.random.default_rng(0))
    origins: list[tuple[np.ndarray, np.ndarray]] = []
    pool = np.union1d(split.train, split.calibration)
    total = len(pool)
    size = max(math.ceil(CALIBRATION_FRACTION * total), len(split.calibration))
    while len(origins) < count:
        pool, later = _carve(pool, units, size)
        if not len(later) or len(pool) < max(total // 2, _FEWEST_AT_AN_ORIGIN):
            break
        origins.append((pool, later))
    if sum(len(later) for _, later in origins) < len(split.calibration):
        return [(split.train, split.calibration)]
    return origins[::-1]


def _stretches(units: np.ndarray, fraction: float, seed: int | None) -> np.ndarray:
    """Units that join neighbouring times, in random order, except that the latest are held out last."""
    length = max(min(_count_of(len(units), fraction), MAX_HELD_OUT) // _BLOCKS_IN_A_FOLD, 1)
    earlier = np.searchsorted(np.sort(units), units)
    stretches = np.random.default_rng(seed).permutation(len(units))[earlier // length]
    return np.where(earlier >= min((1 - _LATEST) * len(units), earlier.max()), -1, stretches)


def names_held_out_rows(rows: Rows) -> bool:
    """Whether a split column gives some rows to calibration or to validation."""
    own = _own_parts(rows)
    return bool(len(own["calibration"]) or len(own["validation"]))


def _count_of(n: int, fraction: float) -> int:
    return max(1, round(n * fraction))


def _too_few(n: int, left: int, needed: int, coverage: float, test_fraction: float) -> InputError:
    least = needed + max(needed, MIN_TRAIN)
    total = least if test_fraction else least + n - left
    while test_fraction and total - _count_of(total, test_fraction) < least:
        total += 1
    return InputError(
        f"Too few rows (n_samples={n}): coverage {coverage} needs {needed} to calibrate, and so at least "
        f"{max(total, n + 1)} in all. Add rows, or lower the coverage."
    )


def _too_few_complete(count: int, needed: int, coverage: float) -> InputError:
    return InputError(
        f"Only {count} rows that could calibrate have all the targets, where coverage {coverage} needs "
        f"{needed + max(needed, MIN_TRAIN)}. Fit a model for each target, or use calibration=none."
    )


def _caveats(rows: Rows, carved: bool) -> list[str]:
    """Why the guarantee is approximate. `carved` is false if the split column names the calibration rows."""
    if rows.time is not None:
        why = "Later rows are held out, and may differ from earlier ones" if carved else None
    else:
        grouped = rows.group is not None
        why = "Whole groups are held out, and rows of one group are not independent" if grouped else None
    return [f"{why}, so the coverage guarantee is approximate."] if why else []


def _random_despite_dates(rows: Rows) -> list[str]:
    """What a random split assumes of a table that has dates."""
    if rows.time is not None or rows.split is not None:
        return []
    head = rows.features.iloc[:_CELLS_FOR_KIND]
    others = (name for name, dtype in head.dtypes.items() if dtype.kind in "MOU")
    if not (dates := [name for name in others if head[name].ndim == 1 and kind_of(head[name]) == "date"]):
        return []
    return [
        f"The rows were split at random, though there are dates in {listing(dates)}. That assumes that new "
        "rows come from the same period. To predict later ones, name the time: dataset.time, or time= in fit."
    ]


def _members(rows: Rows) -> tuple[np.ndarray, list[str]]:
    """A number for each row, which it shares with its group or with its copies, and notes."""
    if rows.time is not None:
        return np.arange(len(rows)), []
    if rows.group is not None:
        return pd.factorize(rows.group, sort=True)[0], []
    first = originals(rows)
    copies = np.sum(first != np.arange(len(rows)))
    note = (
        f"{copies:,} rows are copies of others and stay with them, so the coverage guarantee is approximate."
    )
    return first, [note] if copies else []


def _units(rows: Rows, members: np.ndarray, generator: np.random.Generator) -> np.ndarray:
    """A number for each row. Rows with the same one stay together, and the highest are held out first."""
    shuffled = generator.permutation(len(rows))[members]
    if rows.time is None:
        return shuffled
    if len(np.unique(rows.time)) >= MIN_TIMES:
        return np.unique(rows.time, return_inverse=True)[1]
    # A few distinct times, such as three years, would make far too coarse a split if each stayed whole.
    when = np.unique(rows.time, return_inverse=True)[1]
    return np.unique(when * len(rows) + shuffled, return_inverse=True)[1]


def _carve(pool: np.ndarray, units: np.ndarray, count: int, least: int = 1) -> tuple[np.ndarray, np.ndarray]:
    """The rest of the pool, and its highest units: as near `count` rows as can be, but `least` or more."""
    distinct, sizes = np.unique(units[pool], return_counts=True)
    taken = np.cumsum(sizes[:0:-1])
    if not len(taken):
        return pool, pool[:0]
    best = np.where(taken >= least, np.abs(taken - count), np.inf).argmin()
    held = units[pool] >= distinct[-1 - best]
    return pool[~held], pool[held]


def _folds(units: np.ndarray, fraction: float, folds: int) -> np.ndarray:
    fold, pool = np.full(len(units), -1), np.arange(len(units))
    count = min(_count_of(len(units), fraction), MAX_HELD_OUT)
    for k in range(min(folds, len(units) // count) if fraction else 0):
        pool, held = _carve(pool, units, count) if k == 0 or len(pool) > count else (pool[:0], pool)
        if len(units) - len(held) < 2:
            break
        fold[held] = k
    return fold


def _own_parts(rows: Rows) -> dict[str, np.ndarray]:
    """The rows that the split column gives to each part. Without one, all are for training."""
    labels = np.full(len(rows), "train") if rows.split is None else rows.split
    codes, distinct = pd.factorize(labels)
    if strange := [label for label in distinct if label not in _PARTS]:
        raise unknown("value in the split column", strange[0], set(_PARTS.values()))
    parts = np.array([_PARTS[label] for label in distinct], dtype=object)[codes]
    whole = rows.group is not None and rows.time is None
    if whole and (spans := pd.Series(parts).groupby(rows.group).nunique()).max() > 1:
        raise InputError(
            f"The split column puts group {spans.idxmax()!r} in two parts. Keep each group whole."
        )
    return {part: np.flatnonzero(parts == part) for part in _PARTS.values()}


def originals(rows: Rows) -> np.ndarray:
    """The position of the row that each row is a copy of, or its own: (n,).

    Equal rows are copies if equal features nearly always have equal targets, and independent draws would
    not repeat as these rows do.

    Examples:
        >>> X = np.random.default_rng(0).normal(size=(50, 2))[[*range(50), 7]]
        >>> originals(Rows.from_arrays(X, X.sum(1)))[-3:].tolist()
        [48, 49, 7]
    """
    own = np.arange(len(rows))
    if rows.y is None or not (targets := pd.DataFrame(rows.y)).duplicated().any():
        return own
    # A cell may hold a list, which has no hash.
    features = rows.features.astype(
        {name: "str" for name, kind in rows.features.dtypes.items() if kind == "O"}
    )
    x, y = (pd.util.hash_pandas_object(part, index=False).to_numpy() for part in (features, targets))
    same_x, same_row = _firsts(x), _firsts(x ^ (y >> 1))
    later = same_x != own
    if not later.any() or np.sum(~later) < _FEWEST_ORIGINALS:
        return own
    if _MARGIN * (y != y[same_x])[later].mean() >= 1 - _agreement(y):
        return own
    copied = _too_exact(rows.features[~later], _agreement(x)) or _too_regular(same_row)
    return same_row if copied else own


def _firsts(values: np.ndarray) -> np.ndarray:
    _, first, index = np.unique(values, return_index=True, return_inverse=True)
    return first[index]


def _agreement(values: np.ndarray) -> float:
    """The proportion of pairs of entries that are equal."""
    counts = np.unique(values, return_counts=True)[1]
    return float(np.sum(counts * (counts - 1)) / (len(values) * (len(values) - 1)))


def _too_exact(distinct: pd.DataFrame, observed: float) -> bool:
    """Whether rows agree far more often than the measurements of the distinct ones would by chance.

    Labels and indicators are no evidence: they name kinds of things, which recur, and they go together.
    """
    chance = 1.0
    for _, column in distinct.items():
        if (is_numeric(column.dtype) or column.dtype.kind in "mM") and column.nunique() > 2:
            chance *= _agreement(pd.factorize(column)[0])
    return observed > _MARGIN * chance


def _too_regular(first: np.ndarray) -> bool:
    """Whether one number of repeats is too common, as when a file is appended to itself.

    If Nₖ cases occur k times, independent draws from any population have k Nₖ² ≤ (k + 1) Nₖ₋₁ Nₖ₊₁ in
    expectation, by the Cauchy-Schwarz inequality for a mixture of Poisson counts.
    """
    cases = np.append(np.bincount(np.bincount(first)), 0).astype(float)
    k = np.arange(2, len(cases) - 1)
    allowed = _MARGIN * (k + 1) * (cases[k - 1] + 1) * (cases[k + 1] + 1)
    return bool(np.any((cases[k] >= _FEWEST_ORIGINALS) & (k * cases[k] ** 2 > allowed)))
