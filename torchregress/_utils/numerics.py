"""Searches that solve many small problems at once, from function values alone."""

from collections.abc import Callable

import torch
from torch import Tensor


def bisect(
    holds: Callable[[Tensor], Tensor],
    inside: Tensor,
    outside: Tensor,
    steps: int,
    *,
    tolerance: Tensor | float | None = None,
    whole: bool = False,
) -> tuple[Tensor, Tensor]:
    """Narrow each entry's bracket around the point at which a condition stops holding.

    Args:
        holds: Maps points to booleans that broadcast with them.
        inside, outside: Points at which it holds, and at which it does not. Either may be the greater.
        steps: How many times to halve each bracket.
        tolerance: A width at which a bracket is left alone, so that the search can end early. Without one
            no value is read, so an accelerator never waits for the host.
        whole: Whether only whole numbers are tried.

    Returns:
        The narrowed `inside` and `outside`.

    Examples:
        >>> bisect(lambda y: y * y <= 2, torch.zeros(1), torch.full((1,), 2.0), steps=20)[0]
        tensor([1.4142])
    """
    for _ in range(steps):
        middle = (inside + outside) / 2
        middle = middle.floor() if whole else middle
        if tolerance is None:
            held = holds(middle)
            inside, outside = middle.where(held, inside), outside.where(held, middle)
            continue
        busy = (middle != inside) & (middle != outside) & ((outside - inside).abs() > tolerance)
        if not busy.any():
            break
        held = holds(middle)
        inside, outside = middle.where(busy & held, inside), middle.where(busy & ~held, outside)
    return inside, outside


def pattern_search(
    function: Callable[[Tensor], Tensor],
    start: Tensor,
    moves: Tensor,
    low: Tensor,
    high: Tensor,
    rounds: int,
    *,
    whole: bool = False,
    leap: Callable[[Tensor], Tensor] | None = None,
    reach: Tensor | float = 0.0,
) -> tuple[Tensor, Tensor]:
    """Climb to a local maximum in a box: take the best of some moves, and halve them when none gains.

    Args:
        function: Maps points (k, ..., d) to values (k, ...). NaN counts as -∞.
        start: One point for each problem, (..., d).
        moves: The steps to try at first, which broadcast to (k, ..., d).
        low, high: The corners of the box.
        rounds: How many times to try them.
        whole: Whether steps are rounded away from zero, to whole numbers.
        leap: Maps the moves' gains, (k, ...), to one more step, (..., d), such as Newton's. It is scaled as
            the moves are.
        reach: The moves also halve after a step that is no longer than this, so scaled, along every axis.

    Returns:
        The best points, (..., d), and their values, (...).

    Examples:
        >>> one, moves = torch.ones(1), torch.tensor([[1.0], [-1.0]])
        >>> pattern_search(lambda y: -(y[..., 0] - 0.3).abs(), 0 * one, moves, -one, one, rounds=40)[0]
        tensor([0.3000])
    """
    best, top, size = start, function(start[None])[0], torch.ones_like(start[..., :1])

    def attempt(steps: Tensor) -> tuple[Tensor, Tensor]:
        steps = size * steps
        points = (best + (steps.sign() * steps.abs().ceil() if whole else steps)).clamp(low, high)
        return points, function(points)

    for _ in range(rounds):
        tried = [(best[None], top[None]), attempt(moves)]
        if leap is not None:
            tried.insert(1, attempt(leap(tried[1][1] - top)[None]))
        points, values = (torch.cat(parts) for parts in zip(*tried, strict=True))
        top, winner = values.masked_fill(values.isnan(), -torch.inf).max(0)
        moved = points.take_along_dim(winner[None, ..., None], 0)[0]
        travelling = ((moved - best).abs() > size * reach).any(-1, keepdim=True)
        best, size = moved, size.where(travelling, size / 2)
    return best, top
