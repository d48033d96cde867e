"""Calibrators whose regions are boxes, made by moving each face in or out."""

import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.special import ndtri

from torchregress._utils.errors import InputError
from torchregress._utils.precision import portable
from torchregress._utils.registry import register
from torchregress.calibration import inputs
from torchregress.calibration.base import Calibrator, UnboundedWarning
from torchregress.distributions.law import Law
from torchregress.predictions import Point, Quantiles
from torchregress.regions.box import Box

LEAST_WIDTH = 1e-30
"""Stands in for the width of a single value in a division. A box no wider than this is that value."""

_BEYOND = 1e-3
"""How much probability lies between a point mass and the quantile that counts as its neighbour."""


@dataclass
class Faces:
    """A box before calibration.

    Attributes:
        lower, upper: Its corners, (n, d). An infinite face never moves.
        down, up: How far those faces move for each unit of threshold. They broadcast to (n, d).
    """

    lower: Tensor
    upper: Tensor
    down: Tensor | float = 1.0
    up: Tensor | float = 1.0


class BoxCalibrator(Calibrator):
    """The score maxⱼ max((lowerⱼ - yⱼ) / downⱼ, (yⱼ - upperⱼ) / upⱼ), for a subclass that defines `faces`.

    A censored row takes its worst score. No upper bound can be vouched for beyond the least value at which a
    row was censored from the right, so one that reaches it becomes infinite. No lower bound can be beyond the
    greatest such value, so it stops there. Left censoring mirrors this. Censored rows that are rarer than
    alpha / 4 simply count as misses.

    Args:
        normalize_fn: Maps (y_pred, x) to a difficulty for each row, (n,), which multiplies the correction.

    Attributes:
        censoring: The least and the greatest limit of left censoring, then those of right censoring, (4, d).
    """

    boxes = cross = True

    _optional = ("_scaled", "_levels", "_width")
    _saved = (*Calibrator._saved, "censoring", "_normalized", *_optional)

    def __init__(self, alpha: float = 0.1, normalize_fn: Callable[[Any, Any], Tensor] | None = None) -> None:
        super().__init__(alpha)
        self.normalize_fn = normalize_fn

    def faces(self, y_pred: Any) -> Faces:
        raise NotImplementedError

    def reset(self) -> None:
        super().reset()
        self.censoring: list[list[float]] | None = None
        self._normalized: bool | None = None
        self._scaled: bool | None = None
        self._levels: list[float] | None = None
        self._width: int | None = None

    def score(self, y_pred: Any, target: Tensor, x: Tensor | None) -> Tensor:
        return self._worst(y_pred, target, target, x)

    def censored_score(self, y_pred: Any, lower: Tensor, upper: Tensor, x: Tensor | None) -> Tensor:
        low, high = _support(y_pred, lower)
        left, right = (lower < upper) & (lower <= low), (lower < upper) & (upper >= high)
        limits = torch.cat([-self._span(-upper, left).flip(0), self._span(lower, right)])
        self.censoring = limits.tolist()
        if (limits[1] >= limits[2]).any():
            message = "Left and right censoring overlap, so most intervals are unbounded on both sides."
            warnings.warn(message, UnboundedWarning, stacklevel=2)
        return self._worst(y_pred, lower.maximum(low), upper.minimum(high), x)

    def region(self, y_pred: Any, threshold: Tensor, x: Tensor | None) -> Box:
        lower, upper, down, up, dtype = self._faces(y_pred, x)
        low, high = _support(y_pred, lower)
        bottom, floor, ceiling, top = self.limits(lower)
        # A negative threshold shrinks the box no further than to a point.
        least = ((lower.maximum(low) - upper.minimum(high)) / (down + up)).nan_to_num(neginf=-1e100)
        threshold = threshold.to(lower)[..., None].maximum(least)
        lower = -_advance(-lower, down * threshold)
        upper = _advance(upper, up * threshold)
        lower, upper = lower.minimum(top).clamp(low, high), upper.maximum(bottom).clamp(low, high)
        upper = low.where(upper - low <= LEAST_WIDTH, upper)
        lower, upper = lower.minimum(upper), upper.maximum(lower)
        lower, upper = low.where(lower <= floor, lower), high.where(upper >= ceiling, upper)
        discrete = getattr(y_pred, "discrete", False)
        if discrete:
            nearest = ((lower + upper) / 2).round()
            empty = lower.ceil() > upper
            lower, upper = nearest.where(empty, lower.ceil()), nearest.where(empty, upper.floor())
        return Box(lower.to(dtype), upper.to(dtype), discrete)

    def limits(self, like: Tensor) -> Tensor:
        """`censoring` as a tensor whose first axis has 4 entries, infinite where there is none."""
        return like.new_tensor(self.censoring or [-math.inf, -math.inf, math.inf, math.inf])

    def _read(self, y_pred: Any, x: Any) -> tuple[Any, Tensor | None]:
        # `normalize_fn` may run a network, so it gets both on their own device and in their own precision.
        if self.normalize_fn is None:
            return super()._read(y_pred, x)
        return inputs.prediction(y_pred), None if x is None else inputs.tensor(x)

    def _like_calibration(self, y_pred: Any) -> Any:
        """A threshold suits one kind of prediction, and a bare tensor may be a network's raw outputs."""
        if not isinstance(y_pred, Tensor):
            if not self.calibrated:
                self._scaled = isinstance(y_pred, Law) or bool((torch.as_tensor(y_pred.scale) != 1).any())
                if isinstance(y_pred, Quantiles):
                    self._levels, self._width = list(y_pred.levels), y_pred.values.shape[1:].numel()
            return y_pred
        if self._scaled:
            raise InputError(
                f"This {type(self).__name__} was calibrated on distributions or scaled predictions, "
                "so a bare tensor is not enough. For a network's outputs, pass loss.prediction(outputs)."
            )
        if self._levels is None or y_pred.ndim < 2 or y_pred.shape[1:].numel() != self._width:
            return y_pred
        values = y_pred.flatten(1).unflatten(1, (len(self._levels), -1))
        return Quantiles(tuple(self._levels), values.sort(1).values)

    def _span(self, ends: Tensor, censored: Tensor) -> Tensor:
        """The least and the greatest value at which each target was censored, or +∞ if that was rare."""
        common = censored.double().mean(0) > self.aim / 4
        span = ends.where(censored, math.inf).amin(0), ends.where(censored, -math.inf).amax(0)
        return torch.stack(span).double().where(common, math.inf)

    def _worst(self, y_pred: Any, least: Tensor, most: Tensor, x: Tensor | None) -> Tensor:
        lower, upper, down, up, _ = self._faces(y_pred, x)
        inputs.require_shape("target", least, lower.shape)
        bottom, floor, ceiling, top = self.limits(lower)
        least = least.to(lower)
        most = most.to(lower)
        below = ((lower - least.maximum(floor)) / down).masked_fill(
            lower.isneginf() | (least >= top), -math.inf
        )
        above = ((most.minimum(ceiling) - upper) / up).masked_fill(
            upper.isposinf() | (most <= bottom), -math.inf
        )
        return below.maximum(above).amax(-1)

    def _faces(self, y_pred: Any, x: Tensor | None) -> tuple[Tensor, Tensor, Tensor, Tensor, torch.dtype]:
        normalized = self.normalize_fn is not None
        if self.calibrated and self._normalized not in (None, normalized):
            raise InputError(
                "Functions are not saved. Give the same normalize_fn as in calibration, or none."
            )
        self._normalized, faces = normalized, self.faces(self._like_calibration(portable(y_pred)))
        dtype = torch.result_type(faces.lower, 1.0)
        lower = faces.lower.double()
        upper = faces.upper.double()
        difficulty: Tensor | float = 1.0
        if self.normalize_fn is not None:
            difficulty = inputs.columns(self.normalize_fn(y_pred, x)).to(lower)
            if difficulty.shape not in (lower.shape, (len(lower), 1)) or (difficulty < 0).any():
                raise InputError(
                    f"normalize_fn must give a positive number for each of the {len(lower)} rows."
                )
        down, up = (
            (torch.as_tensor(step).to(lower) * difficulty).clamp(1e-150, 1e150)
            for step in (faces.down, faces.up)
        )
        return lower, upper, down, up, dtype


def _support(y_pred: Any, like: Tensor) -> tuple[Tensor, Tensor]:
    low, high = getattr(y_pred, "low", -math.inf), getattr(y_pred, "high", math.inf)
    low, high = (torch.as_tensor(portable(end), dtype=torch.float64).to(like) for end in (low, high))
    return low, high


def _advance(face: Tensor, distance: Tensor) -> Tensor:
    """A few roundings further, since many targets may tie exactly at the boundary."""
    # A face that is a point mass has next to no step, and must stay exactly on that value.
    distance = distance.masked_fill(distance.abs() <= LEAST_WIDTH, 0)
    slack = 4 * torch.finfo(face.dtype).eps * (face.abs() + distance.abs()) * (distance != 0)
    return (face + distance + slack.nan_to_num(0, 0)).where(face.isfinite(), face)


@register
class SplitConformal(BoxCalibrator):
    """ŷ ± q̂ s, from the score maxⱼ |yⱼ - ŷⱼ| / sⱼ.

    The prediction is a tensor (n,) or (n, d), a `Point` with its scale, `Quantiles` with their median, or a
    distribution with its mean and standard deviation.

    Args:
        normalize: Whether a distribution's standard deviation scales each row's interval.

    Examples:
        >>> calibrator = SplitConformal(alpha=0.1).calibrate(torch.zeros(19), torch.arange(1.0, 20.0))
        >>> calibrator.predict_interval(torch.tensor([100.0]))
        (tensor([82.]), tensor([118.]))
    """

    accepts = frozenset({"tensor", "point", "quantiles", "distribution"})

    _saved = (*BoxCalibrator._saved, "normalize")

    def __init__(
        self,
        alpha: float = 0.1,
        normalize_fn: Callable[[Any, Any], Tensor] | None = None,
        normalize: bool = True,
    ) -> None:
        super().__init__(alpha, normalize_fn)
        self.normalize = normalize

    def faces(self, y_pred: Any) -> Faces:
        if isinstance(y_pred, Law):
            return _around_law(y_pred, self.normalize)
        if isinstance(y_pred, Quantiles):
            y_pred = Point(quantiles(y_pred, 0.5)[0], y_pred.scale)
        return _around_point(y_pred)


@register
class CQR(BoxCalibrator):
    """[lo - q̂, hi + q̂], from the score maxⱼ max(loⱼ - yⱼ, yⱼ - hiⱼ) (Romano, Patterson and Candès, 2019).

    The prediction is a tensor (n, 2 d), the lower quantiles first, or `Quantiles` or a distribution, from
    which the equal-tailed interval is taken.

    Examples:
        >>> band = torch.tensor([[-1.0, 1.0]])
        >>> CQR(alpha=0.1).calibrate(band.expand(19, 2), torch.arange(1.0, 20.0)).predict_interval(band)
        (tensor([[-18.]]), tensor([[18.]]))
    """

    accepts = frozenset({"quantiles", "distribution"})

    def faces(self, y_pred: Any) -> Faces:
        if isinstance(y_pred, Law | Quantiles):
            return _equal_tailed(y_pred, self)
        if isinstance(y_pred, Point) or y_pred.ndim != 2 or y_pred.shape[1] % 2:
            raise InputError(
                "CQR needs a lower and an upper quantile of each target, as (n, 2 d). "
                "Use SplitConformal for a point prediction."
            )
        return Faces(*y_pred.chunk(2, -1))


@register
class JointBox(BoxCalibrator):
    """A narrow box that holds all the targets at once. For one target, the shortest interval.

    From a distribution, the chance of a miss is shared among the faces so that the volume is least. If a
    face's tail is locally exponential with scale s, and its side has width w, its part is in proportion to
    s / w. Calibration then moves each face by a multiple of its s. `Quantiles` are treated as by `CQR`, and
    points as by `SplitConformal`.

    Examples:
        >>> law = torch.distributions.Exponential(torch.ones(4000))
        >>> lower, upper = JointBox(alpha=0.1).calibrate(law, law.sample()).predict_interval(law)
        >>> lower[0].item(), round(upper[0].item())
        (0.0, 2)
    """

    accepts = frozenset({"tensor", "point", "quantiles", "distribution"})

    def faces(self, y_pred: Any) -> Faces:
        if isinstance(y_pred, Law):
            return _shortest(y_pred, self)
        return _equal_tailed(y_pred, self) if isinstance(y_pred, Quantiles) else _around_point(y_pred)


def quantiles(prediction: Law | Quantiles, *levels: float) -> Tensor:
    """Quantiles for a box's faces, (levels, n, d): extrapolated if need be, and spread over any jumps."""
    if isinstance(prediction, Law):
        return spread_quantiles(prediction, levels)
    return prediction.quantile(levels, extrapolate=True).transpose(0, 1)


def spread_quantiles(law: Law, levels: Sequence[float]) -> Tensor:
    """Quantiles that move continuously with the distribution, so that scores seldom tie: (levels, n, d).

    The mass of a jump is spread evenly from halfway to the value before it to halfway to the value after.
    Two kinds of point mass stay as they are: one at an end of the support, where a box's face stops anyway,
    and one that is large enough to be the whole interval.
    """
    level = torch.tensor(levels, dtype=torch.float64)[:, None, None]
    value = law.icdf(level)
    if not (law.discrete or law.has_point_masses):
        return value
    below, above = law.cdf_below(value), law.cdf(value)
    position = ((level.to(value) - below) / (above - below).clamp(min=1e-30)).clamp(0, 1)
    if law.discrete:
        return value - 0.5 + position
    innermost = min(abs(1 - 2 * each) for each in levels)
    spread = (below < above) & (above - below < innermost) & (value > law.low) & (value < law.high)
    if not spread.any():
        return value
    neighbours = law.icdf(torch.stack([below - _BEYOND, above + _BEYOND]).clamp(_BEYOND, 1 - _BEYOND))
    start, end = (neighbours.to(value) + value) / 2
    return start.minimum(value).lerp(end.maximum(value), position.to(value)).where(spread, value)


def _around_point(y_pred: Point | Tensor) -> Faces:
    point = y_pred if isinstance(y_pred, Point) else Point(inputs.columns(y_pred))
    return Faces(point.value, point.value, point.scale, point.scale)


def _around_law(law: Law, normalize: bool) -> Faces:
    centre, scale = law.mean, law.stddev if normalize else 1.0
    # Tails as heavy as Cauchy's have quantiles but no moments.
    if not (usable := (centre + scale).isfinite()).all():
        low, middle, high = quantiles(law, 0.16, 0.5, 0.84)
        centre = centre.where(usable, middle)
        scale = torch.where(usable, scale, (high - low) / 2 if normalize else 1)
    return Faces(centre, centre, scale, scale)


def _tail(alpha: float, d: int) -> float:
    """The mass beyond each face that gives independent targets their joint coverage."""
    return -math.expm1(math.log1p(-alpha) / d) / 2


def _equal_tailed(prediction: Law | Quantiles, calibrator: BoxCalibrator) -> Faces:
    d = prediction.event_shape[0]
    tail = _tail(calibrator.aim, d)
    lower, upper = quantiles(prediction, tail, 1 - tail)
    _, floor, ceiling, _ = calibrator.limits(lower)
    below, above = lower <= floor, upper >= ceiling
    if isinstance(prediction, Law):
        below, above = below | (lower <= prediction.low), above | (upper >= prediction.high)
    if (below | above).any():
        # A face that is open, or at the end of the support, misses nothing: the opposite one takes its share.
        alone = quantiles(prediction, 2 * tail, 1 - 2 * tail)
        lower = alone[0].where(above, lower).masked_fill(below, -math.inf)
        upper = alone[1].where(below, upper).masked_fill(above, math.inf)
    scale = prediction.scale if isinstance(prediction, Quantiles) else 1.0
    if isinstance(prediction, Law) and d > 1:
        # Targets in different units cannot share one additive correction.
        scale = quantiles(prediction, 0.001, 0.999).diff(dim=0)[0]
    return _pinned(Faces(lower, upper, scale, scale), prediction)


def _shortest(law: Law, calibrator: BoxCalibrator) -> Faces:
    d = law.event_shape[0]
    tail = _tail(calibrator.aim, d)
    far, near = tail / 3, min(2 * tail, (tail + 0.5) / 2)
    # Negating the lower faces makes outward mean upward for both.
    knots = quantiles(law, far, 1 - far, near, 1 - near)
    outer, inner = knots.unflatten(0, (2, 2)) * knots.new_tensor([-1, 1])[:, None, None]
    width = ((outer + inner).sum(0) / 2).clamp(min=LEAST_WIDTH)
    step = (outer - inner).clamp(min=0) / math.log(near / far)
    _, floor, ceiling, _ = calibrator.limits(outer)
    censored = torch.stack([-inner[0] <= floor, inner[1] >= ceiling])
    need = (step / width).masked_fill(censored, 0) + 1e-9
    z_far, z_near = ndtri(torch.tensor([far, near])).tolist()
    mass = 2 * d * tail * need / need.sum((0, 2), keepdim=True)
    for _ in range(2):
        # A tail's scale varies along it, here as a Gaussian's does: by Mills' ratio.
        mass = mass.clamp(tail / 50, near)
        weighted = need * mass * (ndtri(mass).square() / 2).exp()
        mass = 2 * d * tail * weighted / weighted.sum((0, 2), keepdim=True)
    z = ndtri(mass.clamp(tail / 50, near))
    outward = (z - z_near) / (z_far - z_near)
    # A point mass that holds enough by itself is the whole interval, whatever the rounding.
    outward = outward.masked_fill((inner[1] <= law.low) & (outward.abs() < 1e-5), 0)
    if law.has_point_masses and not law.discrete:
        alone = law.cdf(inner[1]) - law.cdf_below(inner[1]) >= 1 - 2 * tail
        outward = outward.masked_fill(alone, 0)
    face = inner.lerp(outer, outward).masked_fill(censored, math.inf)
    # A face that could hardly move would let a few targets beyond it blow up the whole box.
    step = step.maximum(0.02 * width.where(~censored.any(0), 0))
    return _pinned(Faces(-face[0], face[1], step[0], step[1]), law)


def _pinned(faces: Faces, prediction: Law | Quantiles) -> Faces:
    """Fix the faces that reach the end of the support, so that shrinking never cuts off an atom there."""
    lower = faces.lower.masked_fill(faces.lower <= prediction.low, -math.inf)
    return Faces(
        lower, faces.upper.masked_fill(faces.upper >= prediction.high, math.inf), faces.down, faces.up
    )
