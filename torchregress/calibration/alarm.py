"""An alarm for errors that have grown: a conformal test martingale in constant memory."""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from torchregress._utils.batches import chunks

FALSE_ALARM = 0.01
"""The chance that exchangeable errors ever raise the alarm, however long they go on."""

_LEVELS = np.array([0.25, 0.5, 0.75, 0.9, 0.97])
"""The history's quantiles at these levels cut the errors into bins."""

_TILTS = np.array([0.2, 0.5, 1.0])[:, None]
"""Each bet multiplies the odds of a bin over the one below it by exp(tilt)."""

_LONGEST_DEPENDENCE = 200
_ROWS_AT_ONCE = 10_000


class DriftWarning(UserWarning):
    """A model's errors have grown beyond chance since it was calibrated, so it is time to train it again."""


@dataclass(frozen=True)
class Alarm:
    """Bets that new errors rank higher than earlier ones, and sounds once it has won 100 times its stake.

    Among exchangeable errors, the next falls in each bin with a probability in proportion to the bin's count
    so far, so each bet is fair. A part 1 / (k (k + 1)) of the stake starts betting at row k, which finds a
    late change almost as quickly as an early one. By Ville's inequality, the capital of fair bets ever
    reaches 100 with probability at most 1%.

    Errors that come in runs would win too easily. So each bet is raised to the power 1 / τ, for the
    history's autocorrelation time τ ≥ 1, which can only lower the rate of false alarms.

    Attributes:
        rows: How many errors it has seen since the history.
        raised_at: How many it had seen when it first sounded, or 0.

    Examples:
        >>> errors = np.abs(np.random.default_rng(0).normal(size=(3, 500)))
        >>> calm = Alarm.start(errors[0]).updated(errors[1])
        >>> calm.raised, calm.updated(2 * errors[2]).raised
        (False, True)
    """

    edges: np.ndarray
    counts: np.ndarray
    power: float
    log_capital: np.ndarray
    rows: int = 0
    raised_at: int = 0

    @classmethod
    def start(cls, errors: np.ndarray) -> Self:
        """From the sizes of the history's errors, (n,), in time order."""
        edges = np.unique(np.quantile(errors, _LEVELS, method="lower"))
        bins = np.searchsorted(edges, errors)
        counts = np.bincount(bins, minlength=len(edges) + 1).astype(float)
        # n errors leave n + 1 places for the next, and the last of them lies above all.
        counts[-1] += 1
        return cls(edges, counts, 1 / _autocorrelation_time(bins), np.full(len(_TILTS), -math.inf))

    @property
    def raised(self) -> bool:
        """Whether it has sounded. It stays so until the next calibration."""
        return self.raised_at > 0

    @property
    def evidence(self) -> float:
        """The capital for a stake of 1: a likelihood ratio in favour of drift."""
        return math.exp(min(_log_total(self.log_capital[:, None], np.array([self.rows])).item(), 700))

    def updated(self, errors: np.ndarray) -> Self:
        """The state after more errors, (n,), in time order."""
        for rows in chunks(len(errors), _ROWS_AT_ONCE):
            self = self._after(np.searchsorted(self.edges, errors[rows]))
        return self

    def _after(self, bins: np.ndarray) -> Self:
        heights = np.arange(len(self.counts))
        hits = bins[:, None] == heights
        before = self.counts + hits.cumsum(0) - hits
        fair = np.exp(_TILTS * heights) @ before.T / before.sum(1)
        gains = self.power * (_TILTS * bins - np.log(fair))
        rows = self.rows + np.arange(1.0, len(bins) + 1)
        # Each row's capital is (the last row's + its own part of the stake) times its bet.
        growth = gains.cumsum(1)
        stakes = np.column_stack([self.log_capital, -np.log(rows * (rows + 1)) - (growth - gains)])
        capital = growth + np.logaddexp.accumulate(stakes, 1)[:, 1:]
        sounding = rows[_log_total(capital, rows) >= -math.log(FALSE_ALARM)]
        return replace(
            self,
            counts=before[-1] + hits[-1],
            log_capital=capital[:, -1].copy(),
            rows=int(rows[-1]),
            raised_at=self.raised_at or (int(sounding[0]) if len(sounding) else 0),
        )


def _log_total(log_capital: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """The mean over the bets, (tilts, n), and the part of the stake that has yet to start."""
    return np.logaddexp(np.logaddexp.reduce(log_capital) - math.log(len(_TILTS)), -np.log1p(rows))


def _autocorrelation_time(values: np.ndarray) -> float:
    """1 + 2 Σ ρₖ, up to the first lag at which the autocorrelation ρₖ is within chance of zero."""
    centred, total = values - values.mean(), 1.0
    for lag in range(1, min(len(values) // 4, _LONGEST_DEPENDENCE)):
        correlation = centred[lag:] @ centred[:-lag] / max(centred @ centred, 1e-300)
        if correlation < 2 / math.sqrt(len(values)):
            break
        total += 2 * float(correlation)
    return total
