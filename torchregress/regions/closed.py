"""Regions that reach the ends of a declared range."""

import torch
from torch import Tensor

from torchregress.regions.base import Region, as_points
from torchregress.regions.box import Box
from torchregress.units import Range


def closed(region: Region, ends: Range) -> Region:
    """The region, with each end of the range whose stand-in it holds."""
    if not ends.opened:
        return region
    return Box(*ends.close(*region.bounds())) if isinstance(region, Box) else Closed(region, ends)


class Closed(Region):
    """A region that already takes an end of the range for its stand-in, with bounds to match."""

    def __init__(self, region: Region, ends: Range) -> None:
        self.region, self.ends = region, ends

    def contains(self, y: Tensor) -> Tensor:
        inside, y = self.region.contains(y), torch.as_tensor(y).to(self.ends.low)
        # An unbounded region holds everything that is in the range, and no more.
        y = as_points(y, (inside.shape[-1], len(self.ends.low)))
        return inside & ((y >= self.ends.low) & (y <= self.ends.high)).all(-1)

    def log_volume(self) -> Tensor:
        # Even a region that no calibration row bounds is no larger than the range.
        return self.region.log_volume().clamp(max=(self.ends.high - self.ends.low).log().sum())

    def bounds(self) -> tuple[Tensor, Tensor]:
        return self.ends.close(*self.region.bounds())

    def sample(self, k: int) -> Tensor:
        return self.region.sample(k)

    def pieces(self) -> tuple[Tensor, Tensor, Tensor]:
        centres, lower, upper = self.region.pieces()
        return centres, *self.ends.close(lower, upper)
