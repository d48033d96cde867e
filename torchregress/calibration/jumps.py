"""Reading a distribution whose CDF jumps, at whole numbers or at point masses."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from torchregress.distributions.law import Law

_BEYOND = 1e-3
"""How much probability lies between a point mass and the quantile that counts as its neighbour."""


def cdf_below(law: Law, value: Tensor) -> Tensor:
    """P(Y < value) in float64, even for a user's distribution that does not declare its point masses."""
    value = value.double()
    below = law.cdf_below(value).double()
    if law.discrete or law.has_point_masses:
        return below
    return below.minimum(law.cdf(value.nextafter(value.new_tensor(-math.inf))))


def spread_quantiles(law: Law, levels: Sequence[float]) -> Tensor:
    """Quantiles that move continuously with the distribution, so that scores seldom tie: (levels, n, d).

    The mass of a jump is spread evenly from halfway to the value before it to halfway to the value after.
    Two kinds of point mass stay as they are: one at an end of the support, where a box's face stops anyway,
    and one that is large enough to be the whole interval.
    """
    level = torch.tensor(levels, dtype=torch.float64)[:, None, None]
    value = law.icdf(level)
    if not (law.discrete or law.has_point_masses):
        return value
    below, above = law.cdf_below(value), law.cdf(value)
    position = ((level.to(value) - below) / (above - below).clamp(min=1e-30)).clamp(0, 1)
    if law.discrete:
        return value - 0.5 + position
    innermost = min(abs(1 - 2 * each) for each in levels)
    spread = (below < above) & (above - below < innermost) & (value > law.low) & (value < law.high)
    if not spread.any():
        return value
    neighbours = law.icdf(torch.stack([below - _BEYOND, above + _BEYOND]).clamp(_BEYOND, 1 - _BEYOND))
    start, end = (neighbours.to(value) + value) / 2
    return start.minimum(value).lerp(end.maximum(value), position.to(value)).where(spread, value)
