"""Checks of a posterior against simulations: N simulations, S draws for each, D parameters.

They take tensors on any device, and work and answer on the CPU.
"""

import math
from typing import Any

import scipy
import torch
from torch import Tensor

from torchregress._utils.errors import InputError
from torchregress.distributions.priors import on_cpu

LEAST_EXPECTED = 5
"""The count that each bin must expect, for Pearson's statistic to follow χ²."""

MOST_COMPARED, NEIGHBOURS = 2000, 5
ROWS_TO_WHITEN, RIDGE = 3, 1e-3


def simulation_based_calibration_ranks(
    posterior_samples: Tensor, true_values: Tensor, *, dim: int = -1
) -> Tensor:
    """The number of draws below the truth, plus half the ties: uniform on 0..S for an exact posterior.

    Args:
        posterior_samples: Draws, (N, S, D).
        true_values: The parameters that were simulated, (N, D).
        dim: The axis of `posterior_samples` that holds the parameters.

    Returns:
        Ranks as floats, (N, D).

    Examples:
        >>> simulation_based_calibration_ranks(torch.arange(4.0).view(1, 4, 1), torch.tensor([[2.0]]))
        tensor([[2.5000]])
    """
    draws, truth = _simulations(torch.as_tensor(posterior_samples).movedim(dim, -1), true_values)
    return (draws < truth[:, None]).sum(1) + (draws == truth[:, None]).sum(1) / 2


def sbc_uniformity_pvalue(
    ranks: Tensor, *, n_bins: int | None = None, n_posterior_samples: int | None = None
) -> dict[str, Any]:
    """Pearson's χ² test that each parameter's ranks are uniform on 0..S.

    Args:
        ranks: Shape (N, D), or (N,) for one parameter.
        n_bins: Bin j starts at ⌊j (S + 1) / n_bins⌋, and must expect five ranks. By default as many
            as allow that, up to S + 1.
        n_posterior_samples: S. By default the largest rank, which hides a posterior that never reaches S.

    Returns:
        `p_values` and `chi2`, each (D,); `min_p_value`; `bonferroni_min_p_value`, which is the one to
        compare with a significance level; `dof`, `n_ranks`, `n_bins` and `n_posterior_samples`.

    Examples:
        >>> sbc_uniformity_pvalue(torch.arange(100) % 10)["min_p_value"]
        1.0
    """
    ranks = _finite("ranks", ranks)
    if ranks.ndim not in (1, 2):
        raise InputError(f"Ranks must have shape (simulations, parameters), not {tuple(ranks.shape)}.")
    ranks = ranks.reshape(len(ranks), -1)
    n, d = ranks.shape
    largest = math.ceil(ranks.max())
    top = largest if n_posterior_samples is None else n_posterior_samples
    if n_bins is None:
        narrowest = max(math.ceil(LEAST_EXPECTED * (top + 1) / n), 1)
        n_bins = max((top + 1) // narrowest, 2)
    if ranks.min() < 0 or largest > top:
        raise InputError(f"Ranks must lie between 0 and n_posterior_samples, which is {top}.")
    if not 2 <= n_bins <= top + 1:
        raise InputError(f"n_bins must lie between 2 and n_posterior_samples + 1 = {top + 1}, not {n_bins}.")

    edges = torch.arange(n_bins + 1).to(ranks).mul(top + 1).div(n_bins, rounding_mode="floor")
    expected = n * edges.diff()[:, None] / (top + 1)
    if expected.min() < LEAST_EXPECTED:
        remedy = "Lower n_bins, or simulate more." if n_bins > 2 else "Simulate more."
        raise InputError(
            f"With {n} simulations a bin expects only {expected.min():.2g} ranks, and the test needs "
            f"{LEAST_EXPECTED}. {remedy}"
        )
    bins = torch.bucketize(ranks.contiguous(), edges[1:-1], right=True)
    observed = ranks.new_zeros(n_bins, d).scatter_add_(0, bins, torch.ones_like(ranks))
    chi2 = ((observed - expected).square() / expected).sum(0)
    p_values = torch.special.gammaincc(torch.full_like(chi2, (n_bins - 1) / 2), chi2 / 2)
    return {
        "p_values": p_values,
        "min_p_value": float(p_values.min()),
        "bonferroni_min_p_value": min(1.0, d * float(p_values.min())),
        "chi2": chi2,
        "dof": n_bins - 1,
        "n_ranks": n,
        "n_bins": n_bins,
        "n_posterior_samples": top,
    }


def tarp_coverage(
    posterior_samples: Tensor,
    true_values: Tensor,
    reference_values: Tensor | None = None,
    *,
    alphas: Tensor | None = None,
) -> dict[str, Any]:
    """How often the ball round a reference point that holds a proportion α of the draws holds the truth.

    For an exact posterior that is α (Lemos et al., 2023).

    Args:
        posterior_samples: Draws, (N, S, D).
        true_values: Shape (N, D).
        reference_values: Shape (N, D) or (D,), chosen without sight of the row's truth. Distances from
            them are Euclidean, so a parameter with small units hardly counts. By default the parameters
            are standardised, and each reference is the truth of another simulation.
        alphas: Levels in [0, 1]. By default 101 evenly spaced ones.

    Returns:
        `alpha` and `coverage`, each (levels,); `tarp_error`, their widest gap; `tarp_error_bound`, which
        an exact posterior exceeds in at most 1% of trials; `n_samples` (N) and `n_posterior_samples` (S).

    Examples:
        >>> result = tarp_coverage(torch.randn(500, 200, 2), torch.randn(500, 2))
        >>> result["tarp_error"] < result["tarp_error_bound"]
        True
    """
    draws, truth = _simulations(posterior_samples, true_values)
    n, count, d = draws.shape
    if reference_values is None:
        if n < 2:
            raise InputError("One simulation has no other to serve as its reference. Pass reference_values.")
        draws, truth = draws / _spread(truth), truth / _spread(truth)
        order = torch.randperm(n, generator=torch.Generator().manual_seed(0))
        reference_values = truth[order.roll(1)][order.argsort()]
    references = _finite("reference_values", reference_values).to(truth)
    if references.shape not in ((n, d), (d,)):
        raise InputError(
            f"reference_values must have shape {(n, d)} or {(d,)}, not {tuple(references.shape)}."
        )
    alpha = torch.linspace(0, 1, 101, dtype=torch.float64) if alphas is None else _finite("alphas", alphas)
    if alpha.ndim != 1 or alpha.min() < 0 or alpha.max() > 1:
        raise InputError("alphas must be a sequence of levels between 0 and 1.")

    distances = (draws - references.unsqueeze(-2)).norm(dim=-1).sort().values
    position = alpha.to(truth) * (count - 1)
    radii = distances[:, position.floor().long()].lerp(distances[:, position.ceil().long()], position.frac())
    coverage = ((truth - references).norm(dim=-1, keepdim=True) <= radii).double().mean(0)
    return {
        "alpha": alpha.to(truth),
        "coverage": coverage,
        "tarp_error": float((coverage - alpha.to(truth)).abs().max()),
        # Kolmogorov's band, widened by the step between the levels that S draws can resolve.
        "tarp_error_bound": float(scipy.stats.kstwo.isf(0.01, n)) + 1 / (count + 1),
        "n_samples": n,
        "n_posterior_samples": count,
    }


def c2st(reference: Tensor, draws: Tensor, *, folds: int = 5, seed: int = 0) -> float:
    """The classifier two-sample test: held-out accuracy at telling two sets of draws apart.

    It is 0.5 for draws of one distribution and 1 for disjoint ones. The classifier is a perceptron with two
    layers of 10 D units, on standardised draws. The larger set is thinned, so that guessing scores 0.5.

    Args:
        reference: Shape (S, D), or (S,) for one parameter.
        draws: Shape (S', D) or (S',).
        folds: The number of cross-validation folds.
        seed: Fixes the folds and the classifier. No global random state is used.

    Examples:
        >>> c2st(torch.randn(100, 2), torch.randn(100, 2) + 10)
        1.0
    """
    from sklearn.model_selection import StratifiedKFold, cross_val_score
    from sklearn.neural_network import MLPClassifier

    sets = [_finite("reference", reference), _finite("draws", draws)]
    if sets[0].ndim not in (1, 2) or sets[0].shape[1:] != sets[1].shape[1:] or min(map(len, sets)) < folds:
        shapes = " and ".join(str(tuple(each.shape)) for each in sets)
        raise InputError(
            f"c2st needs two sets of shape (draws, parameters) with {folds} draws or more: {shapes}."
        )
    count, generator = min(map(len, sets)), torch.Generator().manual_seed(seed)
    both = torch.cat([each[torch.randperm(len(each), generator=generator)[:count]] for each in sets])
    both = both.reshape(2 * count, -1)
    both = (both - both[:count].mean(0)) / _spread(both[:count])
    classifier = MLPClassifier((10 * both.shape[1],) * 2, max_iter=10_000, random_state=seed)
    splits = StratifiedKFold(folds, shuffle=True, random_state=seed)
    return float(cross_val_score(classifier, both.numpy(), [0] * count + [1] * count, cv=splits).mean())


def typicality_pvalue(simulations: Tensor, observed: Tensor) -> float:
    """The p-value of the hypothesis that an observation is one more draw of the simulations.

    It is the rank of the observation's distance to its nearest neighbours among those of the simulations.
    All are whitened and judged alike, so the test is exact whatever their distribution. With simulations of
    the prior it tests the model, and with simulations of a posterior's draws it is a predictive check.

    Args:
        simulations: Shape (N, ...). At most 2000 are used. The least p-value is 1 / (N + 1).
        observed: Shape (...).

    Examples:
        >>> typicality_pvalue(torch.randn(999, 3), torch.tensor([0.0, 9.0, 0.0]))
        0.001
    """
    simulations, observed = _finite("simulations", simulations), _finite("observed", observed)
    if not simulations.ndim or simulations.shape[1:] != observed.shape:
        raise InputError(
            f"An observation of shape {tuple(observed.shape)} is not one of simulations of shape "
            f"{tuple(simulations.shape)}."
        )
    rows = torch.randperm(len(simulations), generator=torch.Generator().manual_seed(0))[:MOST_COMPARED]
    x = torch.cat([observed[None], simulations[rows]]).reshape(len(rows) + 1, -1)
    x = (x - x.mean(0)) / _spread(x)
    if len(x) >= ROWS_TO_WHITEN * x.shape[1]:
        # An observation can be ordinary in each entry, and yet break a relation among them.
        root = torch.linalg.cholesky(x.T @ x / len(x) + RIDGE * torch.eye(x.shape[1]))
        x = torch.linalg.solve_triangular(root, x.T, upper=False).T
    nearest = torch.cdist(x, x).topk(min(NEIGHBOURS + 1, len(x)), largest=False).values.sum(1)
    # Equal rows must tie, whatever the rounding of their distances.
    return int((nearest >= nearest[0] - 1e-5).sum()) / len(x)


def _spread(values: Tensor) -> Tensor:
    spread = values.std(0)
    return spread.where(spread > 0, 1)


def _finite(name: str, values: Any) -> Tensor:
    values = on_cpu(values).detach()
    if values.numel() == 0:
        raise InputError(f"{name} is empty.")
    if bad := int((~values.isfinite()).sum()):
        raise InputError(f"{name} holds {bad} NaN or infinite values. Drop those simulations first.")
    return values


def _simulations(posterior_samples: Tensor, true_values: Tensor) -> tuple[Tensor, Tensor]:
    draws, truth = _finite("posterior_samples", posterior_samples), _finite("true_values", true_values)
    if draws.ndim != 3 or truth.shape != draws.shape[::2]:
        raise InputError(
            "posterior_samples must be (simulations, draws, parameters) and true_values (simulations, "
            f"parameters), not {tuple(draws.shape)} and {tuple(truth.shape)}. "
            "Draws from `sample` need .transpose(0, 1)."
        )
    return draws, truth.to(draws)
