"""Regions for a device that has no float64."""

from typing import Any

import torch
from torch import Tensor

from torchregress._utils.precision import delivered, portable
from torchregress.regions.base import Region
from torchregress.regions.box import Box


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
