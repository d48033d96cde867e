"""Calibrators whose regions are boxes, made by moving each face in or out."""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torchregress._utils.errors import InputError
from torchregress._utils.precision import portable
from torchregress.calibration import inputs
from torchregress.calibration.base import Calibrator, UnboundedWarning
from torchregress.distributions.law import Law
from torchregress.predictions import Quantiles
from torchregress.regions.box import Box

LEAST_WIDTH = 1e-30
"""Stands in for the width of a single value in a division. A box no wider than this is that value."""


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

    boxes = True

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
        threshold = threshold.to(lower)[:, None].maximum(least)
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
