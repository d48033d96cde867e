"""Calibrators whose regions are boxes, made by moving each face in or out."""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torchregress.calibration import inputs
from torchregress.calibration.base import Calibrator, UnboundedWarning
from torchregress.errors import InputError
from torchregress.regions.box import Box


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


class Band(Calibrator):
    """The score maxⱼ max((lowerⱼ - yⱼ) / downⱼ, (yⱼ - upperⱼ) / upⱼ), for a subclass that defines `faces`.

    A censored row takes its worst score. Nothing is known beyond the least value at which a row was censored
    from the right, so an upper bound that reaches it becomes infinite, and the lower bound stays finite and
    valid. Left censoring mirrors this. Censored rows that are rarer than alpha / 4 simply count as misses.

    Args:
        normalize_fn: Maps (y_pred, x) to a difficulty for each row, (n,), which multiplies the correction.

    Attributes:
        floor, ceiling: For each target, where censoring begins. They are None without censoring.
    """

    _saved = (*Calibrator._saved, "floor", "ceiling")

    def __init__(self, alpha: float = 0.1, normalize_fn: Callable[[Any, Any], Tensor] | None = None) -> None:
        super().__init__(alpha)
        self.normalize_fn = normalize_fn

    def faces(self, y_pred: Any) -> Faces:
        raise NotImplementedError

    def reset(self) -> None:
        super().reset()
        self.floor: list[float] | None = None
        self.ceiling: list[float] | None = None

    def score(self, y_pred: Any, target: Tensor, x: Tensor | None) -> Tensor:
        return self._worst(y_pred, target, target, x)

    def censored_score(self, y_pred: Any, lower: Tensor, upper: Tensor, x: Tensor | None) -> Tensor:
        low, high = _support(y_pred, lower)
        censored = lower < upper
        self.floor = [-end for end in self._onset(-upper, censored & (lower <= low))]
        self.ceiling = self._onset(lower, censored & (upper >= high))
        if any(floor >= ceiling for floor, ceiling in zip(self.floor, self.ceiling, strict=True)):
            message = "Left and right censoring overlap, so most intervals are unbounded on both sides."
            warnings.warn(message, UnboundedWarning, stacklevel=2)
        return self._worst(y_pred, lower.maximum(low), upper.minimum(high), x)

    def region(self, y_pred: Any, threshold: Tensor, x: Tensor | None) -> Box:
        lower, upper, down, up, dtype = self._faces(y_pred, x)
        (low, high), (floor, ceiling) = _support(y_pred, lower), self.limits(lower)
        # A negative threshold shrinks the box no further than to a point.
        least = ((lower.maximum(low) - upper.minimum(high)) / (down + up)).nan_to_num(neginf=-1e100)
        threshold = threshold.to(lower)[:, None].maximum(least)
        lower, upper = -_advance(-lower, down * threshold), _advance(upper, up * threshold)
        lower, upper = (
            lower.minimum(ceiling).where(lower > floor, low),
            upper.maximum(floor).where(upper < ceiling, high),
        )
        lower, upper = lower.clamp(low, high), upper.clamp(low, high)
        lower, upper = lower.minimum(upper), upper.maximum(lower)
        discrete = getattr(y_pred, "discrete", False)
        if discrete:
            nearest, empty = ((lower + upper) / 2).round(), lower.ceil() > upper
            lower, upper = nearest.where(empty, lower.ceil()), nearest.where(empty, upper.floor())
        return Box(lower.to(dtype), upper.to(dtype), discrete)

    def limits(self, like: Tensor) -> tuple[Tensor, Tensor]:
        """`floor` and `ceiling` as tensors, infinite where there is no censoring."""
        return like.new_tensor(self.floor or -math.inf), like.new_tensor(self.ceiling or math.inf)

    def _onset(self, ends: Tensor, censored: Tensor) -> list[float]:
        common = censored.double().mean(0) > self.aim / 4
        return ends.where(censored & common, math.inf).amin(0).tolist()

    def _worst(self, y_pred: Any, least: Tensor, most: Tensor, x: Tensor | None) -> Tensor:
        lower, upper, down, up, _ = self._faces(y_pred, x)
        inputs.require_shape("target", least, lower.shape)
        if self.floor is not None:
            floor, ceiling = self.limits(lower)
            least, most = least.to(lower).clamp(floor, ceiling), most.to(lower).clamp(floor, ceiling)
            below = ((lower - least) / down).masked_fill(lower.isneginf(), -math.inf)
            return below.maximum(((most - upper) / up).masked_fill(upper.isposinf(), -math.inf)).amax(-1)
        return torch.maximum((lower - least.to(lower)) / down, (most.to(lower) - upper) / up).amax(-1)

    def _faces(self, y_pred: Any, x: Tensor | None) -> tuple[Tensor, Tensor, Tensor, Tensor, torch.dtype]:
        faces = self.faces(y_pred)
        dtype, lower, upper = torch.result_type(faces.lower, 1.0), faces.lower.double(), faces.upper.double()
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
    return torch.as_tensor(low, dtype=torch.float64).to(like), torch.as_tensor(high, dtype=torch.float64).to(
        like
    )


def _advance(face: Tensor, distance: Tensor) -> Tensor:
    """A few roundings further, since many targets may tie exactly at the boundary."""
    slack = 4 * torch.finfo(face.dtype).eps * (face.abs() + distance.abs()) * (distance != 0)
    return (face + distance + slack.nan_to_num(0, 0)).where(face.isfinite(), face)
