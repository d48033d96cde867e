"""Expectations over one tail of a distribution, from its survival function."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

if TYPE_CHECKING:
    from torchregress.distributions.law import Law

NODES = 160
_SUMMED = 64
"""How many terms of a sum over whole numbers are added one by one, before an integral stands for the rest."""

_LEVELS = 256


def tail_mean(law: "Law", level: float) -> Tensor:
    """The mean of each target's quantiles above `level`, (n, d), for rows few enough to take at once."""
    if law.has_point_masses or not law.exact_cdf:
        # A survival function with steps defeats the quadrature, whereas the quantiles stay bounded.
        levels = level + (1 - level) * (torch.arange(_LEVELS, dtype=torch.float64) + 0.5) / _LEVELS
        return law.icdf(levels[:, None, None]).double().mean(0)
    start, beyond = law.quantile([level, (1 + level) / 2]).double().unbind(1)
    mean = law.mean.double()
    scale = (beyond - start).where(beyond > start, mean.abs())
    summed: Tensor | float = 0.0
    edge = start
    if law.discrete:
        steps = torch.arange(_SUMMED).to(start)[:, None, None]
        summed, edge = law.log_survival(start + steps).exp().sum(0), start + _SUMMED
    total = summed + excess_moments(law, edge, scale)[0]
    return (start + total / (1 - level)).where(mean.isfinite(), torch.inf)


def excess_moments(
    law: "Law", start: Tensor, scale: Tensor, *, below: bool = False, log_divisor: Tensor | float = 0.0
) -> tuple[Tensor, Tensor]:
    """E (Y - start)₊ and E (Y - start)₊², each (n, d), as ∫ S(start + t) dt and ∫ 2t S(start + t) dt.

    Args:
        start: Where the tail begins, (n, d).
        scale: Roughly how far it reaches. The nodes span 1e-7 to 1e10 times that, and crowd around it.
        below: Whether to take the other tail, (start - Y)₊.
        log_divisor: The log of what both are divided by, which may be too small for a float.
    """
    grid = torch.linspace(-3, 3.5, NODES).to(start)[:, None, None]
    distance = scale * (1.5 * grid.sinh()).exp()
    widths = distance * 1.5 * grid.cosh() * (grid[1] - grid[0])
    if below:
        tail = -law.log_survival(start - distance).expm1()
    else:
        tail = (law.log_survival(start + distance) - log_divisor).exp()
    # Rounding may leave a CDF just short of 1 for ever, and the last nodes are very wide.
    terms = (tail - tail[-1]).relu() * widths
    return terms.sum(0), (2 * distance * terms).sum(0)
