"""The running bias and size of a series' residuals, with no rate to choose.

Each is a weighted mean of exponential averages at many rates. An average weighs more the better it has
lately foreseen the residuals, so quick ones take over after a shift, and slow ones while nothing changes.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

BIAS_RATES = np.array([0, *0.5 ** np.arange(10, 0, -1), 0.75, 1])
SIZE_RATES = 0.5 ** np.arange(9, 1, -1)
"""The weight of the latest row in each average. At rate 0 the bias stays zero."""

_CORRELATIONS = (-0.25, 0.25, 0.5, 0.75, -0.5)
_MEANS = np.searchsorted(BIAS_RATES, [0, 1 / 64])
_ONLY = np.eye(len(BIAS_RATES))
_FORECASTS = np.vstack([_ONLY, *((1 - c) * _ONLY[k] + c * _ONLY[-1] for k in _MEANS for c in _CORRELATIONS)])
"""The candidates for the bias, as weights on the averages.

First comes each average alone, then first-order autoregressions about zero and about a slow average.
"""

LEAST_SIZE = 1e-6
"""Relative to the history's. A run of exact predictions must not shrink the regions beyond recovery."""

_MEMORY = 0.99
"""The proportion of an average's past losses that outlasts an update of one row."""

_OUTLIER = 8
"""Residuals are winsorised at this many sizes from the bias, so that one wild value is soon forgotten."""

_FEWEST_MISSES, _CHANCE = 4, 0.2
"""One and a half standard errors of a normal interval's middle, over its width, if one error lies outside."""

_PRIOR = 0.15
"""The handicap of each candidate, in log-likelihood, against the one before it."""


@dataclass(frozen=True)
class Moments:
    """The state of one series. Residuals are in units of the history's mean absolute residual.

    Attributes:
        biases, sizes: The averages of the residuals, and of their distances from the bias: (rates, d).
        bias_losses, size_losses: The discounted negative log-likelihood of each candidate.
        bias, size: Their weighted means, (d,).

    Examples:
        >>> moments = Moments.start(np.ones(1))
        >>> for _ in range(30):
        ...     moments = moments.updated(np.full((1, 1), 5.0), moments)
        >>> moments.bias.round(1).tolist()
        [5.0]
    """

    biases: np.ndarray
    sizes: np.ndarray
    bias_losses: np.ndarray
    size_losses: np.ndarray
    bias: np.ndarray
    size: np.ndarray

    @classmethod
    def start(cls, size: np.ndarray) -> Self:
        """No bias, and this size for each target, (d,)."""
        size = np.maximum(size, LEAST_SIZE)
        biases, sizes = np.zeros((len(BIAS_RATES), len(size))), np.tile(size, (len(SIZE_RATES), 1))
        return cls(biases, sizes, _FORECASTS @ biases, np.zeros_like(sizes), biases[0], size)

    def updated(self, residuals: np.ndarray, then: "Moments") -> Self:
        """The state after residuals, (n, d) in time order, that were predicted in state `then`."""
        errors = residuals - then.bias
        reach = _OUTLIER * then.size
        if len(errors) > 2:
            # What most of a batch shares is a shift.
            reach = np.maximum(reach, _OUTLIER * np.median(np.abs(errors), axis=0))
        errors = errors.clip(-reach, reach)
        residuals, distances = then.bias + errors, np.abs(errors)
        # The rows of one batch err together, so they count for less than as many updates would.
        weight = len(errors) ** 0.5
        typical = distances.mean(0)
        unit = np.maximum(then.size, typical / _OUTLIER)
        misfit = np.abs(residuals - (_FORECASTS @ then.biases)[:, None]).mean(1) / unit
        bias_losses = _MEMORY**weight * self.bias_losses + weight * misfit
        misfit = np.log(then.sizes) + np.minimum(typical / then.sizes, 2 * _OUTLIER)
        size_losses = _MEMORY**weight * self.size_losses + weight * misfit
        biases = _averaged(self.biases, residuals, BIAS_RATES)
        sizes = np.maximum(_averaged(self.sizes, distances, SIZE_RATES), LEAST_SIZE)
        bias, size = _pooled(_FORECASTS @ biases, bias_losses), _pooled(sizes, size_losses)
        return type(self)(biases, sizes, bias_losses, size_losses, bias, size)


def asymmetry(errors: np.ndarray, alpha: float) -> np.ndarray:
    """The middle of the equal-tailed interval of errors, (n, d), shrunk to zero within chance of it: (d,).

    It is the lesser of those of the earlier and the later half, since one shift would skew only one of them.

    Examples:
        >>> errors = np.random.default_rng(0).normal(size=(500, 1))
        >>> asymmetry(errors, 0.1).item() == 0, asymmetry(np.exp(errors), 0.1).item() > 2
        (True, True)
    """
    if len(errors) * alpha < _FEWEST_MISSES:
        return np.zeros(errors.shape[1])
    middles = []
    for half in np.array_split(errors, 2):
        tail = int(len(half) * alpha / 2)
        low, high = np.partition(half, [tail, -1 - tail], axis=0)[[tail, -1 - tail]]
        middle, chance = (low + high) / 2, _CHANCE * (high - low) / np.sqrt(len(half) * alpha)
        middles.append(middle - middle * chance**2 / np.maximum(middle**2, chance**2).clip(1e-300))
    return np.median([*middles, 0 * middles[0]], axis=0)


def _averaged(averages: np.ndarray, values: np.ndarray, rates: np.ndarray) -> np.ndarray:
    """Exponential averages, (rates, d), after more values, (n, d)."""
    kept = (1 - rates)[:, None] ** np.arange(len(values), -1, -1)
    return kept[:, :1] * averages + (rates[:, None] * kept[:, 1:]) @ values


def _pooled(averages: np.ndarray, losses: np.ndarray) -> np.ndarray:
    losses = losses + _PRIOR * np.arange(len(losses))[:, None]
    weights = np.exp(losses.min(0) - losses)
    return (weights * averages).sum(0) / weights.sum(0)
