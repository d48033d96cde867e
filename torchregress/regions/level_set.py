"""The targets whose density is high enough."""

import math
from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchregress._utils.errors import InputError
from torchregress._utils.numerics import bisect
from torchregress.distributions.law import Law
from torchregress.regions.base import Region, as_points
from torchregress.regions.box import Intervals
from torchregress.regions.monte_carlo import Test, WeightedPoints, point_count


class LevelSet(Region):
    """{y : log p(y) ≥ level}. For whole numbers the volume is a count.

    Membership is exact. So are one target's intervals, whose ends are found by bisection. With several
    targets the volume is an importance-sampling estimate, and the bounds come from a search.

    Args:
        law: The distribution of n rows.
        level: Each row's log-density at the boundary, (n,). At -∞ the set is the whole support.
        refine: Maps the distribution of some rows, and their index, to costly levels, which replace `level`
            where they are lower. Membership then needs them only in rows with a point below `level`.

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
        volume = torch.cat(self._each(WeightedPoints.log_volume))
        low, high = self._support(volume)
        return volume.where(~self.whole, (high - low + self.law.discrete).log().sum())

    def bounds(self) -> tuple[Tensor, Tensor]:
        if self.single:
            return self._intervals.bounds()
        lower, upper = (torch.cat(end) for end in zip(*self._each(WeightedPoints.bounds), strict=True))
        return self._confine(lower, upper, self.whole[:, None])

    def sample(self, k: int) -> Tensor:
        if self.single:
            return self._intervals.sample(k)
        if self.whole.any():
            raise InputError("An unbounded region has no uniform draws. Leave out those rows.")
        return torch.cat(self._each(lambda points: points.sample(k), k), 1)

    def pieces(self) -> tuple[Tensor, Tensor, Tensor]:
        if self.single:
            return self._intervals.pieces()
        centre, lower, upper = (
            _join(parts) for parts in zip(*self._each(WeightedPoints.pieces), strict=True)
        )
        rest = self.whole[:, None, None] & (torch.arange(centre.shape[1], device=centre.device) > 0)[:, None]
        corners = self._confine(lower, upper, self.whole[:, None, None])
        centre, lower, upper = (part.masked_fill(rest, math.nan) for part in (centre, *corners))
        return centre, lower, upper

    def test(self, part: Law, rows: slice) -> Test:
        """What tells the members of some rows' sets, given those rows' distribution."""
        return lambda y, log_p: log_p >= self.level[rows]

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
        found = [scan(part, self.test(part, rows)) for rows, part in self.law.blocks(SCANNED)]
        lower, upper = (_join(ends)[..., 0] for ends in zip(*found, strict=True))
        return Intervals(lower, upper, self.law.discrete)

    @torch.no_grad()
    def _each(self, work: Callable[[WeightedPoints], Any], cost: int = 0) -> list:
        return [
            work(WeightedPoints(part, self.level[rows], self.test(part, rows)))
            for rows, part in self.law.blocks(max(point_count(self.law), cost))
        ]

    def _support(self, like: Tensor) -> tuple[Tensor, Tensor]:
        low, high = (end.expand(self.law.event_shape) for end in self.law.ends(like))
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


POINTS, STRIDES = 64, 8
SCANNED = 2 * POINTS + 2 * STRIDES
"""About how many densities a row's scan takes at once."""


def scan(law: Law, test: Test) -> tuple[Tensor, Tensor]:
    """The lower and the upper ends of the set that passes a test, each (n, pieces, 1) and padded with NaN."""
    grid = _grid(law)
    inside = test(grid, law.log_prob(grid))
    # The ends of the grid are those of the support, or so far out that they can stand for them.
    outside = torch.zeros_like(inside[:1])
    before, after = torch.cat([outside, inside[:-1]]), torch.cat([inside[1:], outside])
    first, last = inside & ~before, inside & ~after
    count = first.sum(0)
    most = max(1, int(count.max())) if len(count) else 1
    starts, ends = (mark.int().argsort(dim=0, descending=True, stable=True)[:most] for mark in (first, last))
    inner = torch.cat([starts, ends])
    outer = torch.cat([starts - 1, ends + 1]).clamp(0, len(grid) - 1)
    edges = _boundary(law, test, grid.gather(0, inner[..., None]), grid.gather(0, outer[..., None]))
    low, high = law.ends(grid)
    lower = edges[:most].where(starts[..., None] > 0, low)
    upper = edges[most:].where(ends[..., None] < len(grid) - 1, high)
    absent = (torch.arange(most, device=count.device)[:, None] >= count)[..., None]
    lower, upper = (end.masked_fill(absent, math.nan).transpose(0, 1) for end in (lower, upper))
    return lower, upper


def _grid(law: Law) -> Tensor:
    """Ascending points: the distribution's own, their midpoints, and ever longer strides into each tail."""
    points, peaks = law.points(POINTS), law.peaks()
    points = (points if peaks is None else torch.cat([points, peaks.to(points)])).sort(0).values
    span = (points[-1] - points[0]).clamp(min=float(law.discrete))
    span = span.where(span > 0, points[0].abs() + 1)
    strides = points.new_tensor([0.05, 0.15, 0.4, 1, 4, 64, 1e4, 1e9])[:, None, None] * span
    grid = torch.cat([points, (points[1:] + points[:-1]) / 2, points[0] - strides, points[-1] + strides])
    low, high = law.ends(grid)
    return (grid.round() if law.discrete else grid).clamp(low, high).sort(0).values


def _boundary(law: Law, test: Test, inner: Tensor, outer: Tensor) -> Tensor:
    """The last point inside the set, on the way from `inner` to `outer`."""
    width = (outer - inner).abs().minimum(inner.abs().amax(0) + inner.amax(0) - inner.amin(0))
    tolerance = 0.0 if law.discrete else 1e-6 * width

    def holds(y: Tensor) -> Tensor:
        return test(y, law.log_prob(y))[..., None]

    return bisect(holds, inner, outer, 64, tolerance=tolerance, whole=law.discrete)[0]
