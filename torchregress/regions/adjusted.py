"""Regions that are moved and stretched row by row, as a trend or a drift asks."""

from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from torchregress.regions.base import Region, as_points
from torchregress.regions.box import Box

_ROUNDINGS = 8


@dataclass(frozen=True)
class Adjustment:
    """The map y = centre + factor (z - origin), from a prediction's own targets z, kept to their support.

    Every attribute has the shape (n, d), and the numbers are float64.

    Attributes:
        origin, scale: The centre and the scale of the prediction itself.
        low, high: The ends of the support. A region that holds one keeps it, since it may be a point mass.
        whole: Whether the targets are whole numbers. Each then stands for all values that round to it.

    Examples:
        >>> one = torch.ones(1, 1).double()
        >>> counts = Adjustment.none(3 * one, one, low=0, whole=True).corrected(2 * one, 2 * one)
        >>> [end.item() for end in counts.bounds(2 * one, 4 * one)]
        [2.0, 8.0]
    """

    origin: Tensor
    scale: Tensor
    centre: Tensor
    factor: Tensor
    low: Tensor
    high: Tensor
    whole: Tensor

    @classmethod
    def none(
        cls, origin: Tensor, scale: Any, low: Any = -torch.inf, high: Any = torch.inf, whole: Any = False
    ) -> Self:
        """The identity. All but `origin` need only broadcast to (n, d)."""
        origin = origin.double()
        scale, low, high, whole = (
            torch.as_tensor(each, dtype=torch.float64, device=origin.device).expand_as(origin)
            for each in (scale, low, high, whole)
        )
        return cls(origin, scale.clamp(min=1e-150), origin, torch.ones_like(origin), low, high, whole.bool())

    def residuals(self, y: Tensor) -> Tensor:
        """How many scales each target lies above the centre."""
        return (y.to(self.centre) - self.centre) / (self.factor * self.scale)

    def corrected(self, bias: Tensor, stretch: Tensor) -> Self:
        """The map that goes on to stretch about the centre, and to move it by `bias` scales."""
        return replace(
            self, centre=self.centre + bias * self.factor * self.scale, factor=self.factor * stretch
        )

    def forward(self, z: Tensor) -> Tensor:
        """From (..., n, d) to the same shape, without regard to the support."""
        z = z.to(self.centre)
        return z.where(self._idle, self.centre + self.factor * (z - self.origin))

    def sources(self, y: Tensor) -> list[Tensor]:
        """One or two values of z, each shaped like `y`. A region holds y if it held either."""
        y = y.to(self.centre)
        z = y.where(self._idle, self.supported(self.origin + (y - self.centre) / self.factor))
        # A target outside the support stays there, and so outside the regions.
        z = y.where((y < self.low) | (y > self.high), z)
        ends = ((y == self.low) | (y == self.high)) & (z != y)
        return [z, y.where(ends, z)] if ends.any() else [z]

    def bounds(self, lower: Tensor, upper: Tensor) -> tuple[Tensor, Tensor]:
        """The corners of the image of a box, from and to (..., n, d)."""
        lower, upper = lower.to(self.centre), upper.to(self.centre)
        least = self.forward((lower.ceil() - 0.5).where(self.whole, lower))
        most = self.forward((upper.floor() + 0.5).where(self.whole, upper))
        middle = self.supported(self.forward(lower / 2 + upper / 2))
        # A few roundings wider, since many targets may tie exactly at the boundary.
        slack = (
            _ROUNDINGS * torch.finfo(least.dtype).eps * (self.centre.abs() + self.factor * self.origin.abs())
        )
        least = (least - slack).ceil().where(self.whole, least - slack).clamp(self.low, self.high)
        most = (most + slack).floor().where(self.whole, most + slack).clamp(self.low, self.high)
        # The image of one whole number may lie between two.
        least, most = middle.where(least > most, least), middle.where(least > most, most)
        least, most = self.low.where(lower <= self.low, least), self.high.where(upper >= self.high, most)
        return lower.where(self._idle, least + 0), upper.where(self._idle, most)

    def region(self, region: Region) -> Region:
        """The image of each row's region."""
        if self._idle.all():
            return region
        if isinstance(region, Box):
            lower, upper = self.bounds(region.lower, region.upper)
            return Box(lower.to(region.lower), upper.to(region.upper), region.discrete)
        return Adjusted(region, self)

    @property
    def _idle(self) -> Tensor:
        return (self.factor == 1) & (self.centre == self.origin)

    def supported(self, values: Tensor) -> Tensor:
        """The nearest values in the support."""
        return values.round().where(self.whole, values).clamp(self.low, self.high)


class Adjusted(Region):
    """The image of any region. Its volume is that before rounding, and before any cut at the support."""

    def __init__(self, region: Region, adjustment: Adjustment) -> None:
        self.region, self.adjustment = region, adjustment

    def contains(self, y: Any) -> Tensor:
        adjustment = self.adjustment
        y = as_points(y, adjustment.centre.shape, adjustment.centre.device)
        inside = torch.stack([self.region.contains(z) for z in adjustment.sources(y)]).any(0)
        return inside & ((y == y.round()) | ~adjustment.whole).all(-1)

    def log_volume(self) -> Tensor:
        return self.region.log_volume() + self.adjustment.factor.log().sum(-1)

    def bounds(self) -> tuple[Tensor, Tensor]:
        return self.adjustment.bounds(*self.region.bounds())

    def sample(self, k: int) -> Tensor:
        adjustment, z = self.adjustment, self.region.sample(k)
        return adjustment.supported(adjustment.forward(z + adjustment.whole * (torch.rand_like(z) - 0.5)))

    def pieces(self) -> tuple[Tensor, Tensor, Tensor]:
        centres, lower, upper = (part.transpose(0, 1) for part in self.region.pieces())
        lower, upper = self.adjustment.bounds(lower, upper)
        centres = self.adjustment.forward(centres).clamp(lower, upper)
        return centres.transpose(0, 1), lower.transpose(0, 1), upper.transpose(0, 1)
