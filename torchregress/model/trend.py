"""The trend beyond the training period, where a network or a tree would only repeat its last level.

What the model has learned of time is read off by holding time at its last value: the targets then differ
from the predictions by the path of the level. A trend carries on as far as that path has been steady.
"""

from dataclasses import dataclass
from typing import Literal, Self

import numpy as np
import pandas as pd

Form = Literal["any", "proportional", "none"]

PERIODS = 8
"""The level is measured in this many stretches of the training period."""

_FEWEST_PERIODS = 4
_RECENCY = 0.8
"""Where the level wanders, the weight of each step between two periods, relative to the next one."""

_BEYOND_CHANCE = 2.0
"""Steps that vary up to this many times as much as their noise explains show no wandering."""

_STANDARD_ERRORS = 2.5
"""A slope within this many standard errors of zero is taken for a random walk's, and one beyond is shrunk."""

_LEAST_FACTOR = 0.01
_CLEARLY_LIKELIER = 5.0
"""The gain in log-likelihood that makes a trend proportional, where it could be added too."""


@dataclass(frozen=True)
class Trend:
    """At h after the `end` a target is y + slope h, or where it is `proportional`, y (1 + slope h).

    Attributes:
        end: The last time of training.
        proportional, slopes: One for each target.
        groups: The slopes of those series that have their own.

    Examples:
        >>> time = np.arange(100.0)
        >>> y = 3 * time[:, None]
        >>> trend = Trend.fit(time, y, np.full_like(y, 297), None, ["any"])
        >>> shift, factor = trend.line(np.array([50.0, 109.0]), None)
        >>> shift.round().flatten().tolist(), factor.flatten().tolist()
        ([0.0, 30.0], [1.0, 1.0])
    """

    end: float
    proportional: list[bool]
    slopes: list[float]
    groups: dict[str, list[float]]

    @classmethod
    def fit(
        cls, time: np.ndarray, y: np.ndarray, frozen: np.ndarray, groups: np.ndarray | None, forms: list[Form]
    ) -> Self:
        """From the training rows.

        Args:
            y, frozen: The targets, and what the model would predict for their rows at the last time: (n, d).
            forms: What each target's support allows: "any" trend, only a "proportional" one, or "none".
        """
        series, labels = (np.zeros(len(time), int), []) if groups is None else pd.factorize(groups)
        edges = np.unique(np.quantile(time, np.arange(1, PERIODS) / PERIODS, method="higher"))
        period = np.unique(np.searchsorted(edges, time, side="right"), return_inverse=True)[1]
        proportional, slopes = [], np.zeros((1 + len(labels), len(forms)))
        for j, form in enumerate(forms):
            columns = y[:, j], frozen[:, j]
            proportional.append(form == "proportional" or (form == "any" and _scales(period, *columns)))
            if form != "none":
                slopes[:, j] = _slopes(time, period, series, *columns, proportional[j])[: len(slopes)]
        own = {str(label): row.tolist() for label, row in zip(labels, slopes[1:], strict=True)}
        shared = slopes[0].tolist()
        return cls(float(time.max()), proportional, shared, {k: v for k, v in own.items() if v != shared})

    @property
    def moves(self) -> np.ndarray:
        """Whether each target has a trend in some series, (d,)."""
        return np.any([self.slopes, *self.groups.values()], axis=0)

    def line(self, time: np.ndarray, groups: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
        """Each row's shift and factor, (n, d). They change nothing until the `end`."""
        slopes = np.array([self.slopes])
        if groups is not None and self.groups:
            codes, labels = pd.factorize(groups)
            slopes = np.array([self.groups.get(label, self.slopes) for label in labels])[codes]
        change = slopes * np.maximum(time - self.end, 0)[:, None]
        factor = np.maximum(1 + change, _LEAST_FACTOR)
        return np.where(self.proportional, 0, change), np.where(self.proportional, factor, 1)


def _scales(period: np.ndarray, y: np.ndarray, frozen: np.ndarray) -> bool:
    """Whether targets are likelier if each period multiplies them, noise and all, than if it adds to them."""
    totals = np.bincount(period, y)
    if (y < 0).any() or (frozen <= 0).any() or not totals.all():
        return False
    factor = (totals / np.bincount(period, frozen))[period]
    shift = (np.bincount(period, y - frozen) / np.bincount(period))[period]
    added, scaled = np.std(y - frozen - shift), np.std(y / factor - frozen) * np.exp(np.log(factor).mean())
    return bool(added > scaled * np.exp(_CLEARLY_LIKELIER / len(y)))


@np.errstate(all="ignore")
def _slopes(
    time: np.ndarray, period: np.ndarray, series: np.ndarray, y: np.ndarray, frozen: np.ndarray, ratios: bool
) -> np.ndarray:
    """The slope of all series together, and then that of each."""
    shape = series.max() + 1, period.max() + 1

    def means(values: np.ndarray, total: bool = False) -> np.ndarray:
        cells = np.ravel_multi_index((series, period), shape)
        sums = [np.bincount(cells, each, np.prod(shape)).reshape(shape) for each in (values, None)]
        summed, count = (np.vstack([each.sum(0), each]) for each in sums)
        return summed if total else summed / count

    when, counts = means(time - time.max()), means(np.ones_like(y), total=True)
    size = means(frozen) if ratios else 1.0
    levels = means(y) / size if ratios else means(y - frozen)
    own = levels[1:][series, period]
    errors = y - (own * frozen if ratios else own + frozen)
    # Each level's variance, from that of the rows within its series' periods.
    within = np.nansum(means(errors**2, total=True) / size**2, 1) / np.nansum(counts.clip(1) - 1, 1).clip(1)
    noise = within[:, None] / counts
    # At the end a ratio is 1, so a line through it and one through its logarithm give the same kind of slope.
    paths = [(levels, noise), *([(np.log(levels), noise / levels**2)] if ratios else [])]
    levels, noise = min(paths, key=lambda path: _curvature(when[0], path[0][0], path[1][0]))
    shared = np.prod(_drift(when[:1], levels[:1], noise[:1]))
    # A series follows the others, unless its own path steadily leaves their line.
    apart = np.prod(_drift(when[1:], levels[1:] - shared * when[1:], noise[1:]), axis=0)
    return np.append(shared, shared + apart)


def _curvature(when: np.ndarray, levels: np.ndarray, noise: np.ndarray) -> float:
    """How badly a straight line fits one path, as a chi-square."""
    weights = (noise + 1e-12) ** -0.5
    if not np.isfinite(levels * weights).all():
        return np.inf
    line = np.column_stack([weights, weights * when / max(np.ptp(when), 1e-300)])
    return float(np.sum((weights * levels - line @ np.linalg.lstsq(line, weights * levels, None)[0]) ** 2))


def _drift(when: np.ndarray, levels: np.ndarray, noise: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each series' slope, and the proportion of it that carries on. The arguments are (series, periods).

    The levels are taken for a line, a random walk and noise, and the line is fitted by generalised least
    squares. The walk has the variance of the steps that the noise leaves unexplained.
    """
    known, count = np.isfinite(levels), levels.shape[1]
    durations, moves = np.diff(when), np.diff(levels)
    stepped = np.isfinite(moves).sum(1)
    surprises = (
        moves - durations * (np.nansum(moves, 1) / np.nansum(durations * np.isfinite(moves), 1))[:, None]
    )
    explained = np.nansum((noise[:, 1:] + noise[:, :-1]) * np.isfinite(moves), 1) / stepped
    walk = (np.nansum(surprises**2, 1) / (stepped - 1) - _BEYOND_CHANCE * explained).clip(0)
    usable = stepped >= _FEWEST_PERIODS - 1
    # Each period differs from the last by the steps after it, of which older ones say less of the present.
    steps = _RECENCY ** -np.arange(count - 1.0)
    after = np.append(0, (steps * np.mean(1 / steps)).cumsum())[::-1]
    floor = 1e-12 * np.nansum(moves**2, 1) + 1e-300
    covariance = np.where(usable, walk, 0)[:, None, None] * np.minimum.outer(after, after)
    covariance *= known[:, :, None] & known[:, None]
    covariance += np.where(known, noise + floor[:, None], 1)[..., None] * np.eye(count)
    span = np.nanmax(np.abs(when), initial=1e-300)
    design = np.where(known[..., None], np.stack([np.ones_like(when), when / span], -1), 0)[usable]
    weighted = np.linalg.solve(covariance[usable], design).transpose(0, 2, 1)
    variances = np.linalg.pinv(weighted @ design)
    slope = (variances @ weighted @ np.where(known, levels, 0)[usable, :, None])[:, 1, 0]
    result = np.zeros((2, len(levels)))
    result[:, usable] = slope / span, 1 - _STANDARD_ERRORS**2 * variances[:, 1, 1] / slope**2
    return np.nan_to_num(result[0]), np.nan_to_num(result[1]).clip(0, 1)
