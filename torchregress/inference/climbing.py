"""Many small maximisations at once, from function values alone."""

from collections.abc import Callable
from itertools import combinations

import torch
from torch import Tensor


def climb(
    function: Callable[[Tensor], Tensor],
    start: Tensor,
    steps: Tensor,
    low: Tensor,
    high: Tensor,
    rounds: int = 10,
) -> tuple[Tensor, Tensor]:
    """Refine maxima inside a box, by a pattern search whose stencil also gives a Newton step.

    Args:
        function: Maps points (k, ..., d) to values (k, ...).
        start: One point for each problem, (..., d).
        steps: The stencil's first size, (d,). A coordinate whose step is 0 stays fixed.

    Returns:
        The best points, (..., d), and their values, (...).

    Examples:
        >>> one = torch.ones(2, dtype=torch.float64)
        >>> climb(lambda z: -(z - 0.3).square().sum(-1), 0 * one, one / 4, -one, one)[0]
        tensor([0.3000, 0.3000], dtype=torch.float64)
    """
    axes, best = steps.diag()[steps > 0], start
    top, size, free = function(start[None])[0], torch.ones_like(start[..., :1]), len(axes)
    if not free:
        return best, top
    stencil = _stencil(axes, start)
    for _ in range(rounds):
        points = (best + size * stencil).clamp(low, high)
        values = function(points)
        gradient, hessian = _quadratic(values - top, free)
        newton = torch.linalg.solve_ex(-hessian, gradient).result.nan_to_num(0, 0, 0)
        newton = (best + size * newton @ axes).clamp(low, high)[None]
        points = torch.cat([best[None], newton, points])
        values = torch.cat([top[None], function(newton), values])
        top, winner = values.nan_to_num(-torch.inf, neginf=-torch.inf).max(0)
        moved = points.take_along_dim(winner[None, ..., None], 0)[0]
        # The stencil shrinks once the maximum lies inside it.
        travelling = ((moved - best).abs() > 0.99 * size * steps)[..., steps > 0].any(-1, keepdim=True)
        best, size = moved, size.where(travelling, size / 2)
    return best, top


def curvature(function: Callable[[Tensor], Tensor], centre: Tensor, axes: Tensor) -> Tensor:
    """The Hessian at `centre`, (..., d), by differences along `axes`, (free, d), and in their units."""
    return _quadratic(function(centre + _stencil(axes, centre)) - function(centre[None]), len(axes))[1]


def _stencil(axes: Tensor, centre: Tensor) -> Tensor:
    half = torch.stack([*axes, *(a + b for a, b in combinations(axes, 2))])
    return torch.cat([half, -half]).view(-1, *[1] * (centre.ndim - 1), centre.shape[-1])


def _quadratic(rises: Tensor, free: int) -> tuple[Tensor, Tensor]:
    """The gradient and Hessian of the quadratic through the stencil."""
    forward, backward = rises.nan_to_num(0, 0, 0).movedim(0, -1).chunk(2, -1)
    gradient, bend = (forward - backward)[..., :free] / 2, forward + backward
    rows, columns = torch.triu_indices(free, free, 1, device=rises.device)
    hessian = bend[..., :free].diag_embed()
    hessian[..., rows, columns] = hessian[..., columns, rows] = (
        bend[..., free:] - bend[..., rows] - bend[..., columns]
    ) / 2
    return gradient, hessian
