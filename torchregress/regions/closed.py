"""Regions that reach the ends of a declared range."""

from torch import Tensor

from torchregress.regions.base import Region
from torchregress.units import Range


class Closed(Region):
    """A region whose bounds take in an end of the range wherever it holds the value that stands for that end."""

    def __init__(self, region: Region, ends: Range) -> None:
        self.region, self.ends = region, ends

    def contains(self, y: Tensor) -> Tensor:
        return self.region.contains(y)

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
