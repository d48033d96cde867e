"""Rules that steer a threshold by its misses, so that a proportion alpha of the rows is missed."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

_FEWEST_KEPT, _MISSES_KEPT = 500, 20
"""A window holds at least this many scores, and enough for this many of them to be misses."""

_MISSES_TO_SETTLE = 10
"""A surplus of misses is made good over as many rows as would bring this many."""

_BATCHES_TO_SETTLE = 10
"""And over at least this many batches, or each would undo the last."""

_LOWEST, _HIGHEST = 0.2, 4.0
"""The multiples of alpha between which the level picks a quantile of the scores."""

_MOST_DOUBLINGS = 500


@dataclass(frozen=True)
class Level:
    """The state of one series' threshold.

    Attributes:
        scores: The latest, oldest first.
        borrows: Whether the history of all series makes up for a shortage of its own scores.
        offset: What the rule has added to its level or to its threshold.
        surplus: The sum of (missed - alpha) over the updates.
        steps: The number of updates.
    """

    scores: np.ndarray
    borrows: bool = True
    offset: float = 0.0
    surplus: float = 0.0
    steps: int = 0

    def window(self, history: np.ndarray) -> np.ndarray:
        """The latest scores, made up to the length of the `history` with its quantiles."""
        lacking = len(history) - len(self.scores)
        return (
            np.concatenate([thinned(history, lacking), self.scores])
            if self.borrows and lacking > 0
            else self.scores
        )

    def after(self, scores: np.ndarray, excess: float, offset: float, kept: int) -> Self:
        latest = np.concatenate([self.scores, scores])[-kept:]
        return replace(
            self, scores=latest, offset=offset, surplus=self.surplus + excess, steps=self.steps + 1
        )


@dataclass(frozen=True)
class Rule:
    """The default: adaptive conformal inference whose threshold stays finite. See `OnlineConformal`.

    Its methods take the `history`, which is the calibration's scores in ascending order.
    """

    alpha: float

    @property
    def kept(self) -> int:
        """The length of the window."""
        return max(_FEWEST_KEPT, math.ceil(_MISSES_KEPT / self.alpha))

    def start(self, level: Level, history: np.ndarray) -> Level:
        """The state of a series that has only its part of the history."""
        return level

    def threshold(self, level: Level, history: np.ndarray) -> float:
        alpha, lowest = self.alpha + level.offset, _LOWEST * self.alpha
        window = level.window(history)
        quantile = _quantile(window, max(alpha, lowest))
        if alpha >= lowest:
            return quantile
        # Scores may be -inf, from which no step would lead up.
        doublings = min((lowest - alpha) / self.alpha, _MOST_DOUBLINGS)
        return (quantile if math.isfinite(quantile) else 0.0) + _unit(history) * (2**doublings - 1)

    def updated(self, level: Level, scores: np.ndarray, missed: float, history: np.ndarray) -> Level:
        """The state after a batch of scores, of which a proportion was `missed`."""
        step = min(len(scores) * self.alpha / _MISSES_TO_SETTLE, 1 / _BATCHES_TO_SETTLE)
        # A calm stretch must not earn the right to a long run of misses.
        highest = min(_HIGHEST * self.alpha, (1 + self.alpha) / 2)
        offset = min(level.offset + step * (self.alpha - missed), highest - self.alpha)
        return level.after(scores, missed - self.alpha, offset, self.kept)


@dataclass(frozen=True)
class ACIRule(Rule):
    """See `ACI`."""

    gamma: float

    def threshold(self, level: Level, history: np.ndarray) -> float:
        window = level.window(history)
        return _ranked(window, _rank(len(window), self.alpha + level.offset))

    def updated(self, level: Level, scores: np.ndarray, missed: float, history: np.ndarray) -> Level:
        step = min(len(scores) * self.gamma, max(self.gamma, 1 / _BATCHES_TO_SETTLE))
        return level.after(
            scores, missed - self.alpha, level.offset + step * (self.alpha - missed), self.kept
        )


@dataclass(frozen=True)
class PIDRule(Rule):
    """See `ConformalPID`."""

    rate: float
    window: int
    gain: float | None
    saturation: float
    scorecaster: Callable[[np.ndarray], float] | None

    @property
    def kept(self) -> int:
        return max(super().kept, self.window)

    def start(self, level: Level, history: np.ndarray) -> Level:
        return (
            level if self.scorecaster else replace(level, offset=_quantile(level.window(history), self.alpha))
        )

    def threshold(self, level: Level, history: np.ndarray) -> float:
        forecast = float(self.scorecaster(level.window(history))) if self.scorecaster else 0.0
        return forecast + level.offset + self._integral(level, history)

    def updated(self, level: Level, scores: np.ndarray, missed: float, history: np.ndarray) -> Level:
        latest = level.scores[-self.window :]
        step = self.rate * _range(latest if len(latest) > 1 else history)
        return level.after(
            scores, missed - self.alpha, level.offset + step * (missed - self.alpha), self.kept
        )

    def _integral(self, level: Level, history: np.ndarray) -> float:
        gain = _range(history) if self.gain is None else self.gain
        if not gain or not level.steps:
            return 0.0
        angle = level.surplus * math.log(level.steps) / (level.steps * self.saturation)
        return gain * math.tan(angle) if abs(angle) < math.pi / 2 else math.copysign(math.inf, angle)


def thinned(ordered: np.ndarray, count: int) -> np.ndarray:
    """At most `count` evenly spaced order statistics of ascending values.

    Examples:
        >>> thinned(np.arange(1, 10), 4).tolist()
        [2, 4, 6, 8]
    """
    if count >= len(ordered):
        return ordered
    return ordered[np.ceil(np.arange(1, count + 1) * (len(ordered) + 1) / (count + 1)).astype(int) - 1]


def _rank(n: int, alpha: float) -> int:
    """`conformal_rank` for any level. The slack keeps rounding from raising a whole number."""
    return math.ceil((n + 1) * (1 - alpha) - 1e-9)


def _ranked(scores: np.ndarray, rank: int) -> float:
    if not 1 <= rank <= len(scores):
        return math.inf if rank > 0 else -math.inf
    return float(np.partition(scores, rank - 1)[rank - 1])


def _quantile(scores: np.ndarray, alpha: float) -> float:
    """The conformal quantile, or the greatest score if there are too few for one."""
    return _ranked(scores, min(_rank(len(scores), alpha), len(scores)))


def _range(scores: np.ndarray) -> float:
    finite = scores[np.isfinite(scores)]
    return float(np.ptp(finite)) if len(finite) else 0.0


def _unit(history: np.ndarray) -> float:
    """The interquartile range of the finite scores, or 1 if they have none."""
    return _range(thinned(history[np.isfinite(history)], 3)) or 1.0
