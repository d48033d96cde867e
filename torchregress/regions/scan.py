"""The intervals that make up a level set of one target."""

import math

import torch
from torch import Tensor

from torchregress.distributions.law import Law

POINTS, STRIDES = 64, 8
SCANNED = 2 * POINTS + 2 * STRIDES
"""About how many densities a row's scan takes at once."""


def scan(law: Law, level: Tensor) -> tuple[Tensor, Tensor]:
    """The lower and the upper ends of {y : log p(y) ≥ level}, each (n, pieces, 1) and padded with NaN."""
    grid = _grid(law)
    inside = law.log_prob(grid) >= level
    # The ends of the grid are those of the support, or so far out that they can stand for them.
    outside = torch.zeros_like(inside[:1])
    before, after = torch.cat([outside, inside[:-1]]), torch.cat([inside[1:], outside])
    first, last = inside & ~before, inside & ~after
    count = first.sum(0)
    most = max(1, int(count.max())) if len(count) else 1
    starts, ends = (mark.int().argsort(dim=0, descending=True, stable=True)[:most] for mark in (first, last))
    inner = torch.cat([starts, ends])
    outer = torch.cat([starts - 1, ends + 1]).clamp(0, len(grid) - 1)
    edges = _bisect(law, level, grid.gather(0, inner[..., None]), grid.gather(0, outer[..., None]))
    low, high = (torch.as_tensor(end).to(grid) for end in (law.low, law.high))
    lower = edges[:most].where(starts[..., None] > 0, low)
    upper = edges[most:].where(ends[..., None] < len(grid) - 1, high)
    absent = (torch.arange(most, device=count.device)[:, None] >= count)[..., None]
    return lower.masked_fill(absent, math.nan).transpose(0, 1), upper.masked_fill(absent, math.nan).transpose(
        0, 1
    )


def _grid(law: Law) -> Tensor:
    """Ascending points: the law's own, those halfway between them, and ever longer strides into each tail."""
    points, peaks = law.points(POINTS), law.peaks()
    points = (points if peaks is None else torch.cat([points, peaks.to(points)])).sort(0).values
    span = (points[-1] - points[0]).clamp(min=float(law.discrete))
    span = span.where(span > 0, points[0].abs() + 1)
    strides = points.new_tensor([0.05, 0.15, 0.4, 1, 4, 64, 1e4, 1e9])[:, None, None] * span
    grid = torch.cat([points, (points[1:] + points[:-1]) / 2, points[0] - strides, points[-1] + strides])
    low, high = (torch.as_tensor(end).to(grid) for end in (law.low, law.high))
    return (grid.round() if law.discrete else grid).clamp(low, high).sort(0).values


def _bisect(law: Law, level: Tensor, inner: Tensor, outer: Tensor) -> Tensor:
    """The last point inside the set, on the way from `inner` to `outer`."""
    tolerance = 1e-6 * (outer - inner).abs().minimum(inner.abs().amax(0) + inner.amax(0) - inner.amin(0))
    for _ in range(64):
        middle = (inner + outer) / 2
        middle = middle.floor() if law.discrete else middle
        busy = (middle != inner) & (middle != outer) & (law.discrete | ((outer - inner).abs() > tolerance))
        if not busy.any():
            break
        inside = (law.log_prob(middle) >= level)[..., None]
        inner, outer = middle.where(busy & inside, inner), middle.where(busy & ~inside, outer)
    return inner
