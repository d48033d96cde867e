"""Boxes, and unions of intervals."""

import math
from typing import Any

import torch
from torch import Tensor

from torchregress._utils import sampling
from torchregress._utils.errors import InputError
from torchregress.regions.base import Region, as_points


class Box(Region):
    """The targets with lower ≤ y ≤ upper.

    Args:
        lower, upper: The corners, (n, d), which may be infinite.
        discrete: Whether only whole numbers count. The corners are then whole, and the volume is a count.

    Examples:
        >>> box = Box(torch.zeros(1, 2), torch.tensor([[2.0, 3.0]]))
        >>> box.contains(torch.ones(1, 2)), box.log_volume().exp()
        (tensor([True]), tensor([6.]))
    """

    def __init__(self, lower: Tensor, upper: Tensor, discrete: bool = False) -> None:
        self.lower, self.upper, self.discrete = lower, upper, discrete

    def contains(self, y: Any) -> Tensor:
        return _between(as_points(y, self.lower.shape, self.lower.device), self).all(-1)

    def log_volume(self) -> Tensor:
        return (self.upper - self.lower + self.discrete).log().sum(-1)

    def bounds(self) -> tuple[Tensor, Tensor]:
        return self.lower, self.upper

    def sample(self, k: int) -> Tensor:
        return _uniform(self.lower.expand(k, -1, -1), self.upper, self.discrete)


class Intervals(Region):
    """Disjoint intervals of one target.

    Args:
        lower, upper: Their ends in ascending order, (n, pieces), with NaN after a row's last.
        discrete: As for `Box`.

    Examples:
        >>> both = Intervals(torch.tensor([[0.0, 5.0]]), torch.tensor([[1.0, 7.0]]))
        >>> both.contains(torch.tensor([[3.0]])), both.log_volume().exp()
        (tensor([False]), tensor([3.]))
    """

    def __init__(self, lower: Tensor, upper: Tensor, discrete: bool = False) -> None:
        self.lower, self.upper, self.discrete = lower, upper, discrete
        self.lengths = (upper - lower + discrete).nan_to_num(0, math.inf)

    def contains(self, y: Any) -> Tensor:
        return _between(as_points(y, (len(self.lower), 1), self.lower.device), self).any(-1)

    def log_volume(self) -> Tensor:
        return self.lengths.sum(-1).log()

    def bounds(self) -> tuple[Tensor, Tensor]:
        last = ((~self.upper.isnan()).sum(-1, keepdim=True) - 1).clamp(min=0)
        return self.lower[:, :1], self.upper.gather(1, last)

    def sample(self, k: int) -> Tensor:
        chosen = sampling.choose(self.lengths, torch.rand(len(self.lengths), k))
        lower, upper = (end.T.gather(0, chosen) for end in (self.lower, self.upper))
        return _uniform(lower, upper, self.discrete)[..., None]

    def pieces(self) -> tuple[Tensor, Tensor, Tensor]:
        return ((self.lower + self.upper) / 2)[..., None], self.lower[..., None], self.upper[..., None]


def _between(y: Tensor, region: Box | Intervals) -> Tensor:
    inside = (region.lower <= y) & (y <= region.upper)
    return inside & (y == y.round()) if region.discrete else inside


def _uniform(lower: Tensor, upper: Tensor, discrete: bool) -> Tensor:
    if not (upper - lower).isfinite().all():
        raise InputError("An unbounded or empty region has no uniform draws. Leave out those rows.")
    offset = (upper - lower + discrete) * torch.rand_like(lower)
    return (lower + (offset.floor() if discrete else offset)).minimum(upper)
