"""Regions made from another: with a declared range, with point masses, or on a device without float64."""

from typing import Any

import torch
from torch import Tensor

from torchregress._utils.precision import delivered, portable
from torchregress.distributions.point_masses import PointMasses, at, before
from torchregress.distributions.scaling import Range
from torchregress.regions.base import Region, as_points
from torchregress.regions.box import Box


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


_FAR = 1e100


class Collapsed(Region):
    """A region on the line of cells, shown in the user's units. It holds a point mass with its cell's centre.

    A point mass counts in the volume as one step of its target, and the empty space between two neighbouring
    point masses counts for nothing. For ratings or counts the volume is thus the number of values.

    Args:
        region: The regions of `n` rows on the line of `masses.cells`.
    """

    def __init__(self, region: Region, masses: PointMasses, n: int) -> None:
        self.masses, self.shape, self.box = masses, (n, len(masses.step)), isinstance(region, Box)
        if self.box:
            lower, upper = self._corners(*region.bounds())
            region = Box(masses.in_cells(lower, 0), masses.in_cells(upper, 1))
        self.region = region

    @staticmethod
    def stand_in(masses: PointMasses, y: Tensor, box: bool) -> Tensor:
        """What is scored for targets, (..., d). Only a box holds values that the distribution rules out."""
        centres = masses.in_cells(y)
        return centres if box else centres.where(masses.possible(y) | y.isnan(), _FAR)

    def contains(self, y: Any) -> Tensor:
        low, high = self.bounds() if self.box else self.masses.ends
        y = as_points(y, self.shape, low.device).double()
        within = ((low <= y) & (y <= high)).all(-1)
        return within if self.box else within & self.region.contains(self.stand_in(self.masses, y, False))

    def log_volume(self) -> Tensor:
        return self.region.log_volume()

    def bounds(self) -> tuple[Tensor, Tensor]:
        return self._corners(*self.region.bounds())

    def sample(self, k: int) -> Tensor:
        return self.masses.cells.close(self.region.sample(k)).clamp(*self.masses.ends)

    def pieces(self) -> tuple[Tensor, Tensor, Tensor]:
        centres, lower, upper = self.region.pieces()
        lower, upper = self._corners(lower, upper)
        return self.masses.cells.close(centres).clamp(lower, upper), lower, upper

    def _corners(self, lower: Tensor, upper: Tensor) -> tuple[Tensor, Tensor]:
        """An end that stops short of a cell's centre moves in to the next point mass, if that is next."""
        cells, half = self.masses.cells, self.masses.step / 2
        j, tied = cells.locate(lower)
        following = (j + 1).clamp(max=cells.values.shape[1] - 1)
        passed = tied & (lower > at(cells.lower, j) + half) & ~self._stretch_after(j)
        least = at(cells.values, following).where(passed, cells.close(lower))
        j, tied = cells.locate(upper)
        short = tied & (upper < at(cells.lower, j) + half) & (j > 0) & ~self._stretch_after(j - 1)
        most = before(cells.values, j).where(short, cells.close(upper))
        nearest = cells.close((lower + upper) / 2)
        corners = torch.stack([least, most]).where(least <= most, nearest).clamp(*self.masses.ends)
        least, most = corners.masked_fill(lower.isnan(), torch.nan)
        return least, most

    def _stretch_after(self, j: Tensor) -> Tensor:
        """Whether other values lie between cell j and the next."""
        cells = self.masses.cells
        following = (j + 1).clamp(max=cells.values.shape[1] - 1)
        return at(cells.lower, following) > at(cells.upper, j)


def on_device(region: Region, device: torch.device | None) -> Region:
    """A region that was made on the CPU, answering on `device` in float32. With None, the region itself."""
    if device is None or isinstance(region, Box):
        return delivered(region, device)
    return Delivered(region, device)


class Delivered(Region):
    """A region that computes on the CPU, and takes and returns tensors on another device."""

    def __init__(self, region: Region, device: torch.device) -> None:
        self.region, self.device = region, device

    def contains(self, y: Any) -> Tensor:
        return delivered(self.region.contains(portable(y)), self.device)

    def log_volume(self) -> Tensor:
        return delivered(self.region.log_volume(), self.device)

    def bounds(self) -> tuple[Tensor, Tensor]:
        return delivered(self.region.bounds(), self.device)

    def sample(self, k: int) -> Tensor:
        return delivered(self.region.sample(k), self.device)

    def pieces(self) -> tuple[Tensor, Tensor, Tensor]:
        return delivered(self.region.pieces(), self.device)
