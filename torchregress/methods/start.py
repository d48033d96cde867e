"""The linear model that training starts from, and the choice of K."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from torchregress._utils.batches import Batch
from torchregress._utils.linalg import principal_axes, ridge
from torchregress.backbones import Backbone, linear_outputs
from torchregress.distributions.mixture import mixture_log_prob
from torchregress.losses import Loss, Objective
from torchregress.losses.mixture import fit_mixture, whitened_residuals
from torchregress.methods.stopping import surely_lower

_ROWS_FOR_A_SLOPE = 10


def component_counts(n: int, d: int, *, rows_each: int) -> list[int]:
    """Those K of 1, 2, 4 and 8 that leave `rows_each` of `n` rows for each parameter."""
    return [K for K in (1, 2, 4, 8) if K == 1 or K * (d + 1) * (d + 2) / 2 * rows_each <= n]


def choose_components(batch: Batch, folds: int = 4) -> int:
    """The smallest K that cross-validation cannot tell from the best, for a linear model's residuals."""
    residuals = whitened_residuals(batch)[-1]
    n, d = residuals.shape
    candidates = component_counts(n, d, rows_each=12)
    fold = torch.arange(n) % folds
    if len(candidates) == 1:
        return 1

    def held_out_losses(K: int) -> Tensor:
        parts = ((residuals[fold == k], fit_mixture(residuals[fold != k], K, starts=1)) for k in range(folds))
        return -torch.cat([mixture_log_prob(points, *mixture) for points, mixture in parts])

    losses = torch.stack([held_out_losses(K) for K in candidates])
    best = losses[losses.mean(1).argmin()]
    beaten = surely_lower(best, losses, 0.5)
    return candidates[beaten.tolist().index(False)]


def fit_start(
    backbone: Backbone,
    loss: Loss,
    batch: Batch,
    first: tuple[Tensor, Tensor],
    exact: bool,
    head: Callable | None = None,
) -> None:
    """Refine a first linear model by L-BFGS, for each member on its own rows, and store it in the backbone.

    Args:
        first: The slopes and intercepts of `loss.start`.
        exact: Whether to converge, under the backbone's own `penalty`. Otherwise one is chosen from the data.
    """
    members = backbone.members
    dtype = torch.float64 if exact else torch.float32
    batch = {name: value.to(dtype) for name, value in batch.items()}
    x, weights, loss = batch["x"], batch["member_weight"].T, loss.to(dtype)
    slopes, intercepts = first[0].to(dtype)[None], first[1].to(dtype)[None, None]
    locations, training = slopes.shape[-1], Objective.of(loss)

    def objective(slopes: Tensor, intercepts: Tensor) -> Tensor:
        network = partial(linear_outputs, slopes=slopes, intercepts=intercepts)
        return training.training_loss(training.outputs(network, batch, head), batch)

    with torch.no_grad():
        gain, curvature, steps = _newton(
            lambda shift: objective(slopes, intercepts + shift)[0], intercepts, locations
        )
    penalty = (
        x.new_full((locations,), backbone.penalty) if exact else ridge(x, x @ slopes[0] + steps)[2] / len(x)
    )

    # In these coordinates the problem is close to isotropic, so L-BFGS needs few iterations.
    spectrum, basis = principal_axes(x.double() / len(x) ** 0.5)
    spectrum = spectrum.to(dtype)[:, None]
    stretch = ((spectrum + penalty) * curvature).rsqrt().where(spectrum > 1e-9, 0)
    basis, unit = basis.to(dtype), torch.ones_like(intercepts)
    unit[..., :locations] = curvature.rsqrt()
    moves = [
        torch.zeros(members, *shape, dtype=dtype, requires_grad=True)
        for shape in (stretch.shape, intercepts.shape[1:])
    ]
    optimizer = torch.optim.LBFGS(
        moves + (list(loss.parameters()) if exact else []),
        max_iter=1000 if exact else 10,
        tolerance_change=1e-12 if exact else 1e-4,
        history_size=20,
        line_search_fn="strong_wolfe",
    )

    if not exact and len(x) < _ROWS_FOR_A_SLOPE * x.shape[1] and locations:
        # Few iterations would not make a wide model forget the rows that its member holds out.
        working = x @ slopes[0] + intercepts[0, :, :locations] + steps
        own = [ridge(x[each > 0], working[each > 0], each[each > 0]) for each in weights]
        slopes, intercepts = torch.stack([each[0] for each in own]), intercepts.repeat(len(own), 1, 1)
        intercepts[:, 0, :locations] = torch.stack([each[1] for each in own])

    def moved() -> tuple[Tensor, Tensor]:
        return slopes + basis @ (stretch * moves[0]), intercepts + unit * moves[1]

    prior = _separation_prior(loss, batch)
    # A deviance is a log-likelihood times a dispersion, which Pearson's statistic estimates.
    dispersion = curvature * steps.square().mean(0)

    def closure() -> Tensor:
        optimizer.zero_grad()
        slopes, intercepts = moved()
        misfit = (objective(slopes, intercepts) * weights).mean(1).sum()
        total = (
            misfit + (penalty * curvature * slopes**2).sum() / 2 + prior(dispersion.sqrt() * slopes) / len(x)
        )
        total.backward()
        # A line search backs away from a large value, but not from NaN.
        return total.nan_to_num(1e30, 1e30)

    optimizer.step(closure)
    loss.float().zero_grad()
    if all(move.isfinite().all() for move in moves):
        slopes, intercepts = moved()
    backbone.slopes.copy_(slopes.detach())
    backbone.intercepts.copy_(intercepts.detach())
    backbone.gain[:locations] = gain


def _separation_prior(loss: Loss, batch: Batch) -> Callable[[Tensor], Tensor]:
    """A penalty on the slopes, (members, p, locations), for which maximum likelihood has no finite answer.

    A level whose rows all have no claim, or are all censored, gains by moving its location to infinity. Such
    directions are those that the other rows do not determine. Along each, the location relative to the
    average row gets a standard normal prior. If there are none, the penalty is zero.
    """
    informative = batch["y"] > 0 if loss.log_link else torch.ones_like(batch["y"], dtype=torch.bool)
    if "lower" in batch and "lower" in loss.roles:
        informative = informative & batch["lower"].isfinite() & batch["upper"].isfinite()
    informative, factors = informative & (batch.get("observed", 1) > 0), {}
    for j, rows in enumerate(informative.T):
        if rows.any() and not rows.all():
            centred = batch["x"].double() - batch["x"][rows].double().mean(0)
            spectrum, basis = torch.linalg.eigh(centred[rows].T @ centred[rows] / rows.sum())
            others = centred[~rows]
            free, sizes, _ = torch.linalg.svd(others @ basis[:, spectrum < 1e-9], full_matrices=False)
            free = free[:, sizes > 1e-2]
            # Weighed by leverage, the rows of a level count once in all.
            root = torch.linalg.cholesky(free.T @ (free.square().sum(1, keepdim=True) * free))
            factors[j] = (root.T @ free.T @ others).to(batch["x"])

    def prior(slopes: Tensor) -> Tensor:
        d = informative.shape[1]
        terms = ((factor @ slopes[..., j::d]).square().sum() / 2 for j, factor in factors.items())
        return sum(terms, slopes.new_zeros(()))

    return prior


def _newton(
    objective: Callable[[Tensor], Tensor], like: Tensor, locations: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Each location's residual scale and mean curvature, and each row's Newton step, (n, locations).

    Differences over about one residual serve losses whose second derivative is zero or erratic.
    """
    here = objective(torch.zeros_like(like))
    scales = like.new_full((locations,), 0.3)
    curvatures = like.new_ones(locations)
    steps = like.new_zeros(len(here), locations)
    for j, direction in enumerate(torch.eye(like.shape[-1]).to(like)[:locations]):
        for _ in range(3):
            ahead, behind = (objective(sign * scales[j] * direction) for sign in (1, -1))
            curvatures[j] = (
                ((ahead + behind - 2 * here).mean() / scales[j] ** 2).nan_to_num(1).clamp(1e-3, 1e12)
            )
            steps[:, j] = ((behind - ahead) / (2 * scales[j] * curvatures[j])).nan_to_num(0, 0, 0)
            scales[j] = steps[:, j].square().mean().sqrt().clamp(1e-5, 1)
    return scales, curvatures, steps
