"""What online calibration remembers of each series: its bias, the size of its errors, and its thresholds."""

import json
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields, is_dataclass, replace
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torchregress._utils.conformal import rows_needed
from torchregress._utils.errors import InputError
from torchregress.calibration import inputs
from torchregress.calibration.alarm import Alarm
from torchregress.calibration.levels import Level, Rule, thinned
from torchregress.calibration.moments import Moments, asymmetry

Scorer = Callable[[Tensor, Tensor], Tensor]
"""From each row's bias and stretch, (n, d), to its scores under one or more calibrators, (n, m)."""

MAX_DELAY = 1000

_ALL = ""
"""The label of the only series, where there are no groups."""

_REPLAYED = 2000
"""Of a longer history, the earlier rows would be forgotten anyway."""

_PRIOR_ROWS = 10
"""A series' first size is that of its own history and of this many average rows."""

_WINSORISED = 0.99


@dataclass(frozen=True)
class Issued:
    """What a series' regions were made from before some update."""

    moments: Moments
    skew: np.ndarray
    thresholds: list[float]


@dataclass(frozen=True)
class Series:
    """The state of one group.

    Attributes:
        errors: The latest residuals less their bias, over their size, if regions follow their skew.
        skew: How many sizes a region's middle lies above the bias, (d,).
        levels: One for each calibrator.
        past: What was issued before the latest updates, oldest first, as far back as the delay asks.
    """

    moments: Moments
    errors: np.ndarray
    skew: np.ndarray
    levels: list[Level]
    past: list[Issued]


_SAVED = {kind.__name__: kind for kind in (Alarm, Issued, Level, Moments, Series)}


class Tracker(nn.Module):
    """Follows each group's residuals and scores, in time and memory that do not grow with their number.

    A residual is the target less the prediction's centre, over the prediction's scale. Groups are any labels,
    or None for one series. One that is new starts as the history's average series.

    Attributes:
        unit: The history's mean absolute residual, (d,).
        movable: Whether each target's bias and size are followed, (d,).
        symmetric: Whether the predictions are points, whose regions have no skew of their own.
        histories: For each calibrator, quantiles of the history's scores.
        alarm: It watches the residuals of all groups, before any correction.
    """

    def __init__(self) -> None:
        super().__init__()
        self.unit, self.movable = np.zeros(0), np.zeros(0)
        self.symmetric = False
        self.histories: list[np.ndarray] = []
        self.series: dict[str, Series] = {}
        self.alarm: Alarm | None = None

    @property
    def grouped(self) -> bool:
        """Whether it has met any group."""
        return len(self.series) > (_ALL in self.series)

    def start(
        self,
        rule: Rule,
        residuals: Tensor,
        score: Scorer,
        groups: Any,
        movable: Tensor,
        symmetric: bool,
        replay: bool,
    ) -> Tensor:
        """Begin from a history, in time order, and return its scores, (n, m).

        Args:
            movable: Whether to follow each target's bias and size, (d,).
            symmetric: Whether the predictions are points.
            replay: Whether each row was predicted after the outcome of the one before. Otherwise all were
                predicted at once, and the bias starts at zero. The size then starts at the history's, or at
                that of its latest rows if they are surely worse.
        """
        values = residuals.numpy(force=True)
        sizes = np.minimum(np.abs(values), np.quantile(np.abs(values), _WINSORISED, axis=0, method="higher"))
        self.unit = np.where(sizes.any(0), sizes.mean(0), 1.0)
        self.movable, self.symmetric = movable.numpy(force=True).astype(float), symmetric
        values, sizes = values / self.unit, sizes / self.unit
        members, latest = dict(_by_group(groups, len(values))), {}
        bias, size = np.zeros_like(values), np.ones_like(values)
        growth = _growth(sizes)
        for label, rows in members.items():
            own = (sizes[rows].sum(0) + _PRIOR_ROWS) / (len(rows) + _PRIOR_ROWS)
            moments = Moments.start(own if len(members) > 1 else np.ones_like(own))
            size[rows] = moments.size
            if not replay:
                moments = Moments.start(growth * moments.size)
            for row in rows[-_REPLAYED:] if replay else ():
                bias[row], size[row] = moments.bias, moments.size
                moments = moments.updated(values[row, None], moments)
            replayed = rows[-rule.kept :] if replay and symmetric else rows[:0]
            errors = (values[replayed] - bias[replayed]) / size[replayed]
            latest[label] = Series(moments, errors, asymmetry(errors, rule.alpha), [], [])
            bias[rows] += latest[label].skew * size[rows]
        scores = score(*self._corrections(bias, size, residuals.device))
        columns = _usable(scores.numpy(force=True), []).T
        self.histories = [thinned(np.sort(column), rule.kept) for column in columns]
        self.series = {}
        for label, rows in members.items():
            # Scores of one long batch have no order that would say which to forget first.
            own = rows[-rule.kept :] if replay or len(members) > 1 else rows[:0]
            # Other series' scores are comparable only once each series' size is divided out.
            borrows = bool(self.movable.all()) or len(own) < rows_needed(rule.alpha)
            self.series[label] = replace(latest[label], levels=self._levels(rule, columns[:, own], borrows))
        self.alarm = Alarm.start(np.abs(values).max(1))
        return scores

    def corrections(
        self, groups: Any, like: Tensor, delay: int = 0, skewed: bool = True
    ) -> tuple[Tensor, Tensor]:
        """Each row's bias, in units of its scale, and the factor that stretches its region: both (n, d).

        Args:
            like: Any tensor of that shape.
            skewed: Whether the bias is that of a region's middle, and not that of a point.
        """
        n, d = like.shape
        if d != len(self.unit):
            raise InputError(f"The history had {len(self.unit)} targets, not {d}.")
        bias, size = np.zeros((n, d)), np.ones((n, d))
        for label, rows in _by_group(groups, n):
            if series := self.series.get(label):
                then = series.past[-delay:][0] if delay and series.past else series
                bias[rows], size[rows] = then.moments.bias, then.moments.size
                if skewed:
                    bias[rows] += then.skew * then.moments.size
        return self._corrections(bias, size, like.device)

    def thresholds(self, rule: Rule, groups: Any, n: int) -> Tensor:
        """Each row's threshold for each calibrator, (n, m)."""
        thresholds = np.empty((n, len(self.histories)))
        for label, rows in _by_group(groups, n):
            thresholds[rows] = self._thresholds(rule, self._series(rule, label))
        return torch.from_numpy(thresholds)

    def update(self, rule: Rule, residuals: Tensor, score: Scorer, groups: Any, delay: int = 0) -> Tensor:
        """Learn from rows in time order, all of which were predicted `delay` updates of their group ago.

        If that fails, nothing changes.

        Returns:
            Whether each calibrator's region missed each row, (n, m).
        """
        if not isinstance(delay, Integral) or not 0 <= delay <= MAX_DELAY:
            raise InputError(
                f"delay must be a whole number of updates, from 0 to {MAX_DELAY}, not {delay!r}."
            )
        assert self.alarm is not None
        scores = score(*self.corrections(groups, residuals, delay)).numpy(force=True)
        values, n = residuals.numpy(force=True) / self.unit, len(residuals)
        kept, missed, changed = _usable(scores, self.histories), np.empty(scores.shape, bool), {}
        for label, rows in _by_group(groups, n):
            series = self._series(rule, label)
            issued = [*series.past, Issued(series.moments, series.skew, self._thresholds(rule, series))][
                -delay - 1 :
            ]
            missed[rows] = scores[rows] > issued[0].thresholds
            levels = [
                rule.updated(level, kept[rows, j], float(missed[rows, j].mean()), self.histories[j])
                for j, level in enumerate(series.levels)
            ]
            then, errors = issued[0].moments, series.errors
            if self.symmetric:
                errors = np.concatenate([errors, (values[rows] - then.bias) / then.size])[-rule.kept :]
            moments, skew = series.moments.updated(values[rows], then), asymmetry(errors, rule.alpha)
            changed[label] = Series(moments, errors, skew, levels, issued[-delay:] if delay else [])
        self.alarm = self.alarm.updated(np.abs(values).max(1))
        self.series |= changed
        return torch.from_numpy(missed)

    def get_extra_state(self) -> Tensor:
        """A line of JSON, then the numbers of its arrays. It is one tensor, as a calibrator's is."""
        arrays = []

        def plain(value: Any) -> dict[str, Any]:
            if is_dataclass(value):
                return {
                    "class": type(value).__name__,
                    "fields": [getattr(value, f.name) for f in fields(value)],
                }
            arrays.append(value.astype("<f8").tobytes())
            return {"class": "array", "fields": value.shape}

        state = [
            self.unit,
            self.movable,
            self.symmetric,
            self.histories,
            list(self.series.items()),
            self.alarm,
        ]
        text = json.dumps(state, default=plain).encode()
        return torch.frombuffer(bytearray(b"".join([text, b"\n", *arrays])), dtype=torch.uint8)

    def set_extra_state(self, state: Tensor) -> None:
        text, _, data = state.numpy(force=True).tobytes().partition(b"\n")
        numbers = np.frombuffer(data, "<f8").astype(float)

        def rebuilt(saved: dict[str, Any]) -> Any:
            nonlocal numbers
            if saved["class"] != "array":
                return _SAVED[saved["class"]](*saved["fields"])
            count = math.prod(saved["fields"])
            array, numbers = numbers[:count], numbers[count:]
            return array.reshape(saved["fields"])

        saved = json.loads(text, object_hook=rebuilt)
        self.unit, self.movable, self.symmetric, self.histories, series, self.alarm = saved
        self.series = dict(series)

    def _series(self, rule: Rule, label: str) -> Series:
        if label in self.series:
            return self.series[label]
        d, levels = len(self.unit), self._levels(rule, np.zeros((len(self.histories), 0)), borrows=True)
        return Series(Moments.start(np.ones(d)), np.zeros((0, d)), np.zeros(d), levels, [])

    def _levels(self, rule: Rule, scores: np.ndarray, borrows: bool) -> list[Level]:
        pairs = zip(scores, self.histories, strict=True)
        return [rule.start(Level(own, borrows), history) for own, history in pairs]

    def _thresholds(self, rule: Rule, series: Series) -> list[float]:
        return [rule.threshold(*each) for each in zip(series.levels, self.histories, strict=True)]

    def _corrections(self, bias: np.ndarray, size: np.ndarray, device: torch.device) -> tuple[Tensor, Tensor]:
        bias, size = np.where(self.movable, bias * self.unit, 0), np.where(self.movable, size, 1)
        return torch.from_numpy(bias).to(device), torch.from_numpy(size).to(device)


def _growth(sizes: np.ndarray) -> np.ndarray:
    """How many times their mean the last quarter of sizes, (n, d), surely are: at least 1, (d,)."""
    latest = sizes[-math.ceil(len(sizes) / 4) :]
    return np.maximum(latest.mean(0) - 2 * sizes.std(0) / math.sqrt(len(latest)), 1)


def _by_group(groups: Any, n: int) -> Iterator[tuple[str, np.ndarray]]:
    """Each label, and the positions of its rows in ascending order."""
    if groups is None:
        return iter([(_ALL, np.arange(n))])
    labels, index = inputs.labelled(groups, n)
    order = np.argsort(index.numpy(), kind="stable")
    return zip(labels, np.split(order, np.bincount(index.numpy()).cumsum()), strict=False)


def _usable(scores: np.ndarray, histories: list[np.ndarray]) -> np.ndarray:
    """Scores, (n, m), with the greatest finite one for any that is +∞, which no threshold may become."""
    if broken := int(np.isnan(scores).any(1).sum()):
        raise InputError(f"{broken} rows score NaN. Check that their predictions are finite.")
    if not np.isposinf(scores).any():
        return scores
    known = np.vstack([scores, [history[-1] for history in histories]]) if histories else scores
    return np.minimum(scores, known.max(0, initial=0, where=np.isfinite(known)))
