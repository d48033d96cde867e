"""What the training targets say of a way to group the rows."""

from collections.abc import Callable
from functools import cached_property

import numpy as np
import pandas as pd

from torchregress.tables.scaling import SAMPLE_ROWS

SIGNIFICANCE = 1e-3
FEWEST_ROWS = 3

_MOST_CONTROLS = 100
_ROWS_PER_CONTROL = 10


class Evidence:
    """A sample of the targets, and what is left of them once the other features have had their say.

    Args:
        y: The targets, (n, d).
        context: From rows' positions to their encoded features. It is called only if a question is asked.

    Attributes:
        rows: The positions of the sample.
    """

    def __init__(self, y: np.ndarray, context: Callable[[np.ndarray], np.ndarray]) -> None:
        self.rows = np.sort(np.random.default_rng(0).choice(len(y), min(len(y), SAMPLE_ROWS), replace=False))
        self._y, self._context = y, context

    @cached_property
    def targets(self) -> np.ndarray:
        y = np.asarray(self._y, np.float64).reshape(len(self._y), -1)[self.rows]
        return np.where(np.isnan(y), np.nanmedian(y, axis=0), y)

    @cached_property
    def residuals(self) -> np.ndarray:
        """Those of the winsorised targets, from a line in the features that are most correlated with them."""
        y = _standardised(self.targets.clip(*np.quantile(self.targets, [0.001, 0.999], axis=0)))
        x = _standardised(self._context(self.rows))
        count = min(_MOST_CONTROLS, len(y) // _ROWS_PER_CONTROL)
        x = x[:, np.argsort(-np.abs(x.T @ y.astype(x.dtype)).max(1))[:count]].astype(np.float64)
        # Rounding keeps an exact fit's noise from passing for a pattern.
        return (y - x @ np.linalg.lstsq(x, y, rcond=1e-6)[0]).round(5)


def _standardised(x: np.ndarray) -> np.ndarray:
    x = x - x.mean(0)
    x /= np.maximum(np.abs(x).max(0), np.finfo(x.dtype).tiny)
    return x / np.maximum(x.std(0), np.finfo(x.dtype).tiny)


def _ranks(values: np.ndarray) -> np.ndarray:
    return _standardised(pd.DataFrame(values).rank().to_numpy())


def _sums(groups: np.ndarray, values: np.ndarray) -> np.ndarray:
    return np.column_stack([np.bincount(groups, column) for column in values.T])


def groups_differ(groups: np.ndarray, values: np.ndarray, questions: int = 1) -> bool:
    """Whether any column of `values`, (n, d), differs between the groups in location or in spread.

    It is the Kruskal–Wallis test, of the values and of their distances from the median, with Bonferroni's
    correction for those and for the number of `questions` like this one.
    """
    from scipy.special import chdtrc

    _, groups, counts = np.unique(groups, return_inverse=True, return_counts=True)
    if len(counts) < 2:
        return False
    ranks = _ranks(np.hstack([values, np.abs(values - np.median(values, axis=0))]))
    statistics = (_sums(groups, ranks) ** 2 / counts[:, None]).sum(0) * (1 - 1 / len(groups))
    return bool(chdtrc(len(counts) - 1, statistics.max()) * len(statistics) * questions < SIGNIFICANCE)


def explained(groups: np.ndarray, values: np.ndarray) -> float:
    """How much of the variance of a column's ranks the rest of each row's group predicts, at best."""
    groups, ranks = np.unique(groups, return_inverse=True)[1], _ranks(values)
    # Dividing by the whole group's size shrinks a small group towards the overall mean.
    predicted = (_sums(groups, ranks)[groups] - ranks) / np.bincount(groups)[groups, None]
    return float(np.mean(ranks**2 - (ranks - predicted) ** 2, axis=0).max())
