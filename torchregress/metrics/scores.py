"""Errors and proper scores. Lower is better, and all are in the target's units except those of densities.

Targets are (n,) or (n, d). `reduction="none"` gives one value for each row, in place of their mean.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.distributions import Distribution, Normal

from torchregress._utils.errors import InputError
from torchregress._utils.precision import on_any_device
from torchregress.distributions.location import Gaussian, censored_log_prob
from torchregress.metrics.calibration import cdf_up_to
from torchregress.metrics.inputs import (
    DRAWS,
    Forecast,
    Intervals,
    Reduction,
    as_bounds,
    as_distribution,
    as_draws,
    as_point,
    check_level,
    columns,
    is_quasi_random,
    matched,
    quantile,
    reduce,
    shaped_for,
)
from torchregress.predictions import Quantiles


@on_any_device
def rmse(prediction: Forecast, target: Tensor) -> Tensor:
    """√mean (ŷ - y)², over rows and targets, where ŷ is a distribution's mean or the median of quantiles.

    Examples:
        >>> rmse(torch.tensor([1.0, 5.0]), torch.tensor([[4.0], [2.0]])).item()
        3.0
    """
    point, target = matched(as_point(prediction), target)
    return (point - target).square().mean().sqrt()


@on_any_device
def nll(prediction: Distribution, target: Tensor, *, reduction: Reduction = "mean") -> Tensor:
    """-log p(y), joint over a row's targets.

    Examples:
        >>> round(nll(Normal(torch.tensor([2.0]), 2.0), torch.tensor([3.0])).item(), 4)
        1.7371
    """
    law = as_distribution(prediction)
    return reduce(-law.log_prob(shaped_for(law, target)).double(), reduction)


@on_any_device
def censored_nll(
    prediction: Distribution, lower: Tensor, upper: Tensor, *, reduction: Reduction = "mean"
) -> Tensor:
    """-log P(lower ≤ y ≤ upper) for one target, or -log p(y) where the two are equal.

    A right-censored row has an infinite `upper`, and a left-censored row a `lower` of -inf.

    Examples:
        >>> law = Normal(torch.tensor([2.0]), 2.0)
        >>> round(censored_nll(law, torch.tensor([3.0]), torch.tensor([torch.inf])).item(), 4)
        1.1759
    """
    lower, upper = matched(lower, upper)
    if lower.shape[1] != 1 or (lower > upper).any():
        raise InputError("Censored rows need one target, with lower at most upper.")
    inside = upper.where(upper.isfinite(), lower.where(lower.isfinite(), 1))
    exact = nll(prediction, inside, reduction="none")
    return reduce(exact.where((lower == upper)[:, 0], -_log_mass(prediction, lower, upper)[:, 0]), reduction)


@on_any_device
def crps(prediction: Forecast, target: Tensor, *, fair: bool = True, reduction: Reduction = "mean") -> Tensor:
    """The continuous ranked probability score E|X - y| - ½ E|X - X'|, averaged over targets.

    Draws (m, n) or (m, n, d) get the fair estimator, which is unbiased for any m and costs one sort.
    `fair=False` scores their empirical distribution instead, which suits quasi-random points.
    A `Normal` gets the closed form, and other distributions 256 draws, quasi-random where they have them.
    `Quantiles` are interpolated and extrapolated to 256 levels, and a `Point` scores its absolute error.

    Examples:
        >>> crps(torch.tensor([[0.0], [1.0], [5.0]]), torch.tensor([3.0])).round(decimals=4).item()
        0.6667
    """
    if isinstance(prediction, Normal):
        mean, scale, target = matched(prediction.loc, prediction.scale, target)
        z = (target - mean) / scale
        scores = z * torch.erf(z / 2**0.5) + (2**0.5 * (-z.square() / 2).exp() - 1) / torch.pi**0.5
        return reduce((scale * scores).mean(1), reduction)
    draws, target = as_draws(prediction, target)
    errors, m = (draws - target).permute(1, 2, 0).contiguous().sort().values, len(draws)
    weights = torch.arange(1 - m, m, 2).to(errors) / _pairs(prediction, m, fair)
    return reduce((errors.abs().mean(-1) - errors @ weights).mean(1), reduction)


@on_any_device
def cde_loss(
    prediction: Distribution | Tensor,
    target: Tensor,
    grid: Tensor | None = None,
    *,
    reduction: Reduction = "mean",
) -> Tensor:
    """∫ p² - 2 p(y): the integrated squared error of a conditional density, less a constant.

    Unlike `nll` it stays finite where a target is ruled out. A distribution's integral is the mean of its
    density at quasi-random points, joint over the targets.

    Args:
        prediction: A distribution, or one target's densities on the `grid`, (n, points).
        grid: Ascending, (points,). The density is linear between its points, and 0 beyond them.

    Examples:
        >>> round(cde_loss(torch.distributions.Uniform(torch.zeros(1), 2.0), torch.ones(1)).item(), 3)
        -0.5
    """
    if grid is None:
        law = as_distribution(prediction)
        y = shaped_for(law, target)
        each = [cde_from_draws(part, part.points(DRAWS), y[rows]) for rows, part in law.blocks(DRAWS)]
        return reduce(torch.cat(each), reduction)
    densities, grid = columns(prediction), columns(grid).flatten()
    if densities.shape[1] != len(grid) or len(grid) < 2 or not (grid.diff() > 0).all():
        raise InputError(
            "Densities of shape (rows, points) need a grid of as many points, in ascending order."
        )
    y = matched(densities[:, 0], target)[1].contiguous()
    left = torch.bucketize(y, grid[1:-1])
    along = (y - grid[left]) / grid.diff()[left]
    at_target = densities.gather(1, left).lerp(densities.gather(1, left + 1), along)
    at_target = at_target.masked_fill((along < 0) | (along > 1), 0)[:, 0]
    return reduce(torch.trapezoid(densities.square(), grid) - 2 * at_target, reduction)


@on_any_device
def energy_score(
    prediction: Forecast,
    target: Tensor,
    *,
    partners: int = 32,
    fair: bool = True,
    reduction: Reduction = "mean",
) -> Tensor:
    """E‖X - y‖ - ½ E‖X - X'‖, the CRPS of several targets at once. Their units should be comparable.

    Time and memory are linear in the draws, (m, n, d): each is paired with `partners` others, which is
    unbiased. With `partners` ≥ m - 1 every pair counts, and this is the exact fair estimator.
    `fair` is as for `crps`.

    Examples:
        >>> energy_score(torch.tensor([[[3.0, 4.0]], [[3.0, 4.0]]]), torch.zeros(1, 2)).item()
        5.0
    """
    if partners < 1:
        raise InputError(f"partners must be at least 1, not {partners}.")
    draws, target = as_draws(prediction, target)
    m = len(draws)
    # A `Law`'s rows have the same quasi-random points, so the error of a few pairs would not average out.
    partners = m if is_quasi_random(prediction) else partners
    # Neighbours in a chain, a sorted sample or a Sobol sequence are not independent, so shuffle first.
    errors = (draws - target)[torch.randperm(m, generator=torch.Generator().manual_seed(0))]
    shifts = range(1, min((partners + 1) // 2, m // 2) + 1)
    # Shifts k and m - k make the same pairs, so each counts twice unless it is its own mirror.
    weights = [1 if 2 * shift == m else 2 for shift in shifts]
    spread = sum(
        weight * (errors - errors.roll(shift, 0)).norm(dim=-1).mean(0)
        for shift, weight in zip(shifts, weights, strict=True)
    )
    spread = spread / sum(weights) * m * (m - 1) / _pairs(prediction, m, fair)
    return reduce(errors.norm(dim=-1).mean(0) - spread / 2, reduction)


@on_any_device
def pinball_score(
    prediction: Forecast,
    target: Tensor,
    levels: Sequence[float] | None = None,
    *,
    reduction: Reduction = "mean",
) -> Tensor:
    """max(τ (y - q), (τ - 1) (y - q)), averaged over levels τ and targets.

    Args:
        prediction: A distribution, `Quantiles`, or values of shape (n, levels) or (n, levels, d).
        levels: The levels τ. `Quantiles` have their own by default.

    Examples:
        >>> pinball_score(torch.tensor([[1.0]]), torch.tensor([3.0]), [0.75]).item()
        1.5
    """
    if isinstance(prediction, Quantiles) and levels is None:
        levels = prediction.levels
    if levels is not None and isinstance(prediction, Distribution | Quantiles):
        prediction = torch.stack([quantile(prediction, check_level(level)) for level in levels], 1)
    if not isinstance(prediction, Tensor) or levels is None or prediction.shape[1:2] != (len(levels),):
        raise InputError(
            "Pass Quantiles, or levels with a distribution or values of shape (rows, levels[, targets])."
        )
    _, target = matched(prediction[:, 0], target)
    errors = target[:, None] - prediction.reshape(len(target), len(levels), target.shape[1])
    tau = errors.new_tensor([check_level(level) for level in levels])[:, None]
    return reduce(torch.maximum(tau * errors, (tau - 1) * errors).mean((1, 2)), reduction)


@on_any_device
def interval_score(
    prediction: Intervals, target: Tensor, level: float, *, reduction: Reduction = "mean"
) -> Tensor:
    """The width of a central interval plus 2 / (1 - level) times y's distance from it, averaged over targets.

    Examples:
        >>> interval_score((torch.zeros(1), torch.ones(1)), torch.tensor([2.0]), level=0.5).item()
        5.0
    """
    lower, upper, target = matched(*as_bounds(prediction, level), target)
    miss = (lower - target).relu() + (target - upper).relu()
    return reduce((upper - lower + 2 / (1 - check_level(level)) * miss).mean(1), reduction)


def cde_from_draws(law: Distribution, draws: Tensor, y: Tensor) -> Tensor:
    """Each row's `cde_loss`, (n,), given draws that stand for the distribution."""
    return law.log_prob(draws).double().exp().mean(0) - 2 * law.log_prob(y).double().exp()


def _log_mass(prediction: Distribution, lower: Tensor, upper: Tensor) -> Tensor:
    """log P(lower ≤ Y ≤ upper), (n, 1). Far out a difference of CDFs is zero, so tails are used if known."""
    if isinstance(prediction, Normal):
        loc, scale, _ = matched(prediction.loc, prediction.scale, lower)
        return censored_log_prob(Gaussian(loc, 2 * scale.log()), lower, upper)
    law = as_distribution(prediction)
    if law.discrete or law.has_point_masses:
        return (cdf_up_to(law, upper) - cdf_up_to(law, lower, inclusive=False)).log()
    ends = torch.stack([lower, upper])
    start, stop = law.log_survival(ends.nan_to_num(0, 0, 0)).to(ends)
    start = start.masked_fill(lower <= law.ends(lower)[0], 0)
    return start + (-(stop - start).masked_fill(upper.isposinf(), -math.inf).expm1()).log().nan_to_num(
        -math.inf, 0, -math.inf
    )


def _pairs(prediction: Forecast, m: int, fair: bool) -> int:
    """Quasi-random points stand for the distribution, so unlike random draws they pair with themselves."""
    return m * (m - 1) if fair and not is_quasi_random(prediction) else m * m
