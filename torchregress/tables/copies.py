"""Telling copies of a record from rows that are equal because the same case recurs.

Copies must stay in one split, or a model is calibrated on rows that it has memorised. Cases that recur must
not: new rows will repeat training rows too, and calibration rows that never do are too hard.
"""

import numpy as np
import pandas as pd

from torchregress.tables.columns import is_numeric
from torchregress.tables.rows import Rows

_FEWEST_ORIGINALS = 30
_MARGIN = 5
"""How many times more or less often than by chance a thing must happen to count."""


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
