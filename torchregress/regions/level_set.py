"""The targets whose density is high enough."""

import math
from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchregress.distributions.law import Law
from torchregress.errors import InputError
from torchregress.regions.base import Region, as_points
from torchregress.regions.box import Intervals
from torchregress.regions.cloud import Cloud, cloud_size
from torchregress.regions.scan import SCANNED, scan


class LevelSet(Region):
    """{y : log p(y) ≥ level}. For whole numbers the volume is a count.

    Membership is exact. So are one target's intervals, whose ends are found by bisection. With several
    targets the volume is an importance-sampling estimate, and the bounds come from a search.

    Args:
        law: The law of n rows.
        level: Each row's log-density at the boundary, (n,). At -∞ the set is the whole support.
        refine: Maps the law of some rows, and their index, to costly levels, which replace `level` where they
            are lower. Membership then needs them only in rows that have a point below `level`.

    Examples:
        >>> from torchregress.distributions import as_law
        >>> law = as_law(torch.distributions.Normal(torch.zeros(1), 1))
        >>> LevelSet(law, law.log_prob(torch.ones(1, 1))).log_volume().exp().round(decimals=3)
        tensor([2.])
    """

    def __init__(self, law: Law, level: Tensor, refine: Callable[[Law, Any], Tensor] | None = None) -> None:
        self.law, self._ceiling, self._refine = law, level, refine
        self.whole, self.single = level.isneginf(), law.event_shape[0] == 1

    @cached_property
    @torch.no_grad()
    def level(self) -> Tensor:
        """Each row's log-density at the boundary, (n,)."""
        return (
            self._ceiling
            if self._refine is None
            else self._ceiling.minimum(self._refine(self.law, slice(None)))
        )

    @torch.no_grad()
    def contains(self, y: Any) -> Tensor:
        y = as_points(y, self.law.batch_shape + self.law.event_shape, self._ceiling.device)
        dense = torch.cat(self._dense(y), -1)
        return dense & ((y >= self.law.low) & (y <= self.law.high)).all(-1)

    def log_volume(self) -> Tensor:
        if self.single:
            return self._intervals.log_volume()
        volume = torch.cat(self._each(Cloud.log_volume))
        low, high = self._support(volume)
        return volume.where(~self.whole, (high - low + self.law.discrete).log().sum())

    def bounds(self) -> tuple[Tensor, Tensor]:
        if self.single:
            return self._intervals.bounds()
        lower, upper = (torch.cat(end) for end in zip(*self._each(Cloud.bounds), strict=True))
        return self._confine(lower, upper, self.whole[:, None])

    def sample(self, k: int) -> Tensor:
        if self.single:
            return self._intervals.sample(k)
        if self.whole.any():
            raise InputError("An unbounded region has no uniform draws. Leave out those rows.")
        return torch.cat(self._each(lambda cloud: cloud.sample(k), k), 1)

    def pieces(self) -> tuple[Tensor, Tensor, Tensor]:
        if self.single:
            return self._intervals.pieces()
        centre, lower, upper = (_join(parts) for parts in zip(*self._each(Cloud.pieces), strict=True))
        rest = self.whole[:, None, None] & (torch.arange(centre.shape[1], device=centre.device) > 0)[:, None]
        corners = self._confine(lower, upper, self.whole[:, None, None])
        centre, lower, upper = (part.masked_fill(rest, math.nan) for part in (centre, *corners))
        return centre, lower, upper

    def _dense(self, y: Tensor) -> list[Tensor]:
        count, found = y.shape[:-2].numel(), []
        lazy = count == 1 and self._refine and self.law.sliceable and "level" not in vars(self)
        for rows, part in self.law.blocks(count):
            log_p = part.log_prob(y[..., rows, :])
            found.append(log_p >= (self._enough(part, rows, log_p.flatten()) if lazy else self.level[rows]))
        return found

    def _enough(self, part: Law, rows: slice, log_p: Tensor) -> Tensor:
        """Levels that decide these log-densities as the true ones would."""
        assert self._refine is not None
        level = self._ceiling[rows]
        if not len(unsure := (log_p < level).nonzero()[:, 0]):
            return level
        refined = self._refine(part[unsure], unsure + (rows.start or 0))
        return level.index_put((unsure,), level[unsure].minimum(refined))

    @cached_property
    @torch.no_grad()
    def _intervals(self) -> Intervals:
        found = [scan(part, self.level[rows]) for rows, part in self.law.blocks(SCANNED)]
        lower, upper = (_join(ends)[..., 0] for ends in zip(*found, strict=True))
        return Intervals(lower, upper, self.law.discrete)

    @torch.no_grad()
    def _each(self, work: Callable[[Cloud], Any], cost: int = 0) -> list:
        return [
            work(Cloud(part, self.level[rows]))
            for rows, part in self.law.blocks(max(cloud_size(self.law), cost))
        ]

    def _support(self, like: Tensor) -> tuple[Tensor, Tensor]:
        low, high = (
            torch.as_tensor(end).to(like).expand(self.law.event_shape)
            for end in (self.law.low, self.law.high)
        )
        return low, high

    def _confine(self, lower: Tensor, upper: Tensor, whole: Tensor) -> tuple[Tensor, Tensor]:
        low, high = self._support(lower)
        if self.law.discrete:
            lower, upper = lower.ceil(), upper.floor()
        return low.where(whole, lower.maximum(low)), high.where(whole, upper.minimum(high))


def _join(blocks: tuple[Tensor, ...]) -> Tensor:
    """Blocks of rows, (rows, pieces, d), padded to the same number of pieces."""
    most = max(block.shape[1] for block in blocks)
    return torch.cat([pad(block, (0, 0, 0, most - block.shape[1]), value=math.nan) for block in blocks])
