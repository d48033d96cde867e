"""Intervals and boxes around points, quantiles and laws."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.special import ndtri

from torchregress._utils.errors import InputError
from torchregress._utils.registry import register
from torchregress.calibration import inputs
from torchregress.calibration.boxes import LEAST_WIDTH, BoxCalibrator, Faces
from torchregress.calibration.jumps import spread_quantiles
from torchregress.distributions.law import Law
from torchregress.predictions import Point, Quantiles


@register
class SplitConformal(BoxCalibrator):
    """ŷ ± q̂ s, from the score maxⱼ |yⱼ - ŷⱼ| / sⱼ.

    The prediction is a tensor (n,) or (n, d), a `Point` with its scale, `Quantiles` with their median, or a
    law with its mean and standard deviation.

    Args:
        normalize: Whether a law's standard deviation scales each row's interval.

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

    The prediction is a tensor (n, 2 d), the lower quantiles first, or `Quantiles` or a law, from which the
    equal-tailed interval is taken.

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

    From a law, the chance of a miss is shared among the faces so that the volume is least. If a face's tail
    is locally exponential with scale s, and its side has width w, its share is in proportion to s / w.
    Calibration then moves each face by a multiple of its s. `Quantiles` are treated as by `CQR`, and points
    as by `SplitConformal`.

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


def _equal_tailed(prediction: Law | Quantiles, band: BoxCalibrator) -> Faces:
    d = prediction.event_shape[0] if isinstance(prediction, Law) else prediction.values.shape[-1]
    tail = _tail(band.aim, d)
    lower, upper = quantiles(prediction, tail, 1 - tail)
    _, floor, ceiling, _ = band.limits(lower)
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


def _shortest(law: Law, band: BoxCalibrator) -> Faces:
    d = law.event_shape[0]
    tail = _tail(band.aim, d)
    far, near = tail / 3, min(2 * tail, (tail + 0.5) / 2)
    # Negating the lower faces makes outward mean upward for both.
    knots = quantiles(law, far, 1 - far, near, 1 - near)
    outer, inner = knots.unflatten(0, (2, 2)) * knots.new_tensor([-1, 1])[:, None, None]
    width = ((outer + inner).sum(0) / 2).clamp(min=LEAST_WIDTH)
    step = (outer - inner).clamp(min=0) / math.log(near / far)
    _, floor, ceiling, _ = band.limits(outer)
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
