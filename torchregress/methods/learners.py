"""Fitting the base learners: ridge, lasso, a Gaussian process and boosted trees, each cross-fitted."""

import math
import warnings
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import product
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from torchregress._utils.errors import InputError
from torchregress._utils.linalg import principal_axes, ridge
from torchregress.model.learners import Affine, Forest, RandomFeatures

KERNEL_INPUTS = 24
"""More features than this reach the kernel as their leading principal components."""

KERNEL_FEATURES, KERNEL_ROWS, KERNEL_STEPS = 2048, 300, 25
"""Its random features, and the rows and steps with which each fold chooses its length scales."""


@dataclass(frozen=True)
class Problem:
    """A weighted least-squares problem, with folds.

    Attributes:
        x, y, weight: (n, p), (n, d) and (n,).
        held_out: Whether each fold holds each row out, (n, folds). Some rows may be in none.
        observed: 1, or 0 where `y` holds a stand-in, (n, d). Trees ignore those, and they judge no learner.
    """

    x: Tensor
    y: Tensor
    weight: Tensor
    held_out: Tensor
    observed: Tensor

    def __getitem__(self, rows: Tensor) -> Self:
        return replace(self, **{name: value[rows] for name, value in vars(self).items()})

    def folds(self) -> Iterator[tuple[Self, Tensor]]:
        """Each fold's training rows, and the mask of its own."""
        return ((self[~held], held) for held in self.held_out.T)

    def errors(self, predictions: Tensor) -> Tensor:
        """The weighted squared error of predictions (..., n, d) on the rows that are held out: (..., d)."""
        return (self.weight * self.held_out.any(1)) @ (self.observed * (predictions - self.y).square())


class Learned(NamedTuple):
    """A learner, and for each row of a fold, the prediction of a fit without that fold: (n, d)."""

    learner: nn.Module
    held_out: Tensor


def fit_ridge(problem: Problem) -> Learned:
    """Ridge regression. Each fit chooses its own penalty."""
    predictions = torch.zeros_like(problem.y)
    for rows, held in problem.folds():
        predictions[held] = Affine(*ridge(rows.x, rows.y, rows.weight)[:2])(problem.x[held])
    return Learned(Affine(*ridge(problem.x, problem.y, problem.weight)[:2]), predictions)


def fit_lasso(problem: Problem) -> Learned:
    """The relaxed lasso (Meinshausen, 2007), whose penalty and relaxation the folds choose together."""
    centred = problem.weight[:, None] * (problem.y - _mean(problem.y, problem.weight))
    largest = (problem.x.T @ centred).abs().amax(0) / problem.weight.sum()
    penalties = largest[:, None].clamp(min=1e-12) * torch.logspace(0, -2, 14)
    predictions = problem.y.new_zeros(2 * penalties.shape[1], *problem.y.shape)
    for rows, held in problem.folds():
        slopes, intercepts = _lasso_paths(rows, penalties)
        predictions[:, held] = problem.x[held] @ slopes + intercepts
    best = problem.errors(predictions).argmin(0)[None, None]
    slopes, intercepts = (part.take_along_dim(best, 0)[0] for part in _lasso_paths(problem, penalties))
    return Learned(Affine(slopes, intercepts[0]), predictions.take_along_dim(best, 0)[0])


def _lasso_paths(rows: Problem, penalties: Tensor) -> tuple[Tensor, Tensor]:
    """Slopes (2 k, p, d) and intercepts (2 k, 1, d): of k penalties, then refitted on what each kept."""
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.linear_model import lasso_path

    x_mean, y_mean = _mean(rows.x, rows.weight), _mean(rows.y, rows.weight)
    root = (rows.weight / rows.weight.mean()).sqrt()[:, None].double()
    x, paths = root * (rows.x - x_mean), []
    for y, alphas in zip((root * (rows.y - y_mean)).T, penalties, strict=True):
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            found = lasso_path(x.numpy(), y.numpy(), alphas=alphas.numpy(), tol=1e-3, max_iter=200)[1]
        shrunk = torch.from_numpy(found.T.copy())
        relaxed = shrunk.clone()
        for slopes in relaxed:
            if 0 < len(kept := slopes.nonzero()[:, 0]) <= min(len(x) // 4, 64):
                slopes[kept] = torch.linalg.lstsq(x[:, kept], y[:, None], 1e-6, driver="gelsd").solution[:, 0]
        paths.append(torch.cat([shrunk, relaxed]))
    slopes = torch.stack(paths, -1).float()
    return slopes, y_mean - x_mean[None] @ slopes


def fit_kernel(problem: Problem) -> Learned:
    """A Gaussian process with a linear and a Matérn-5/2 kernel, and a length scale for each input.

    Each fold finds its own length scales. The fit to all rows takes their geometric means.
    """
    basis = _kernel_inputs(problem.x)
    settings = _kernel_settings([rows for rows, _ in problem.folds()], basis)
    q = basis.shape[1]
    # The spectrum of a Matérn-ν kernel is Student's t with 2ν degrees of freedom.
    frequencies = torch.randn(q, KERNEL_FEATURES) / torch.randn(5, KERNEL_FEATURES).square().mean(0).sqrt()
    waves = frequencies, 2 * math.pi * torch.rand(KERNEL_FEATURES)
    # More rows than chose the settings can bear less smoothing, and finitely many features may need more.
    factors = [0.3, 1.0, 4.0]
    predictions = problem.y.new_zeros(len(factors), *problem.y.shape)
    for (rows, held), own in zip(problem.folds(), settings, strict=True):
        fits = _kernel_regressions(rows, basis, waves, own, factors)
        predictions[:, held] = torch.stack([fit(problem.x[held]) for fit in fits])
    best = int(problem.errors(predictions).log().sum(-1).argmin())
    final = _kernel_regressions(problem, basis, waves, settings.mean(0), [factors[best]])[0]
    return Learned(final, predictions[best])


def _kernel_inputs(x: Tensor) -> Tensor:
    """The map from the features to the kernel's inputs, (p, q)."""
    if x.shape[1] <= KERNEL_INPUTS:
        return torch.eye(x.shape[1])
    spectrum, axes = (part[..., -KERNEL_INPUTS:] for part in principal_axes((x - x.mean(0)).double()))
    return (axes * (len(x) / spectrum).sqrt())[:, spectrum > 1e-10 * spectrum[-1]].float()


def _kernel_settings(folds: list[Problem], basis: Tensor) -> Tensor:
    """For each fold, the most probable logarithms of the kernel's settings, (folds, 3 + q).

    They are the variances of the Matérn part, the linear part and the noise, relative to a target's, and then
    the length scales. A prior draws those towards their common mean.
    """
    n, q = min(KERNEL_ROWS, *(len(rows.x) for rows in folds)), basis.shape[1]
    samples = [rows[torch.randperm(len(rows.x))[:n]] for rows in folds]
    z, y = torch.stack([rows.x @ basis for rows in samples]), torch.stack([rows.y for rows in samples])
    z, y = z - z.mean(1, True), (y - y.mean(1, True)) / y.std(1, keepdim=True).clamp(min=1e-12)
    linear = z @ z.mT / q + 1
    settings = torch.tensor([-0.5, -1.5, -2.0, *q * [0.5 * math.log(q) + 0.5]]).repeat(len(folds), 1)
    optimizer = torch.optim.Rprop([settings.requires_grad_()], lr=0.3, step_sizes=(1e-3, 0.7))
    for _ in range(KERNEL_STEPS):
        optimizer.zero_grad()
        (signal, slope, noise), lengths = settings[:, :3].exp().T[..., None, None], settings[:, None, 3:]
        scaled = z * (5**0.5 * lengths.neg().exp())
        squares = scaled.square().sum(-1, True)
        squared = torch.baddbmm(squares + squares.mT, scaled, scaled.mT, alpha=-2)
        with torch.no_grad():
            distance = squared.clamp(min=0).sqrt()
            decay = distance.neg().exp()
            first = decay.addcmul(decay, distance)
            matern = first.addcmul(decay, squared, value=1 / 3)
            kernel = (signal * matern).addcmul_(slope, linear).double()
            kernel.diagonal(dim1=-2, dim2=-1).add_(noise[:, 0] + 1e-5 * (signal + slope)[:, 0])
            factor, failed = torch.linalg.cholesky_ex(kernel)
            if failed.any():
                break
            inverse = torch.cholesky_inverse(factor).float()
            weights = inverse @ y
            # The derivative of twice the negative log-likelihood with respect to the kernel matrix.
            pull = torch.baddbmm(inverse, weights, weights.mT, beta=y.shape[-1], alpha=-1)
            sums = [(pull * part).sum((1, 2)) for part in (matern, linear)] + [pull.diagonal(0, 1, 2).sum(1)]
            by_distance = (pull * first).mul_(-signal / 6)
        fit = (torch.stack(sums, 1) * settings[:, :3].exp()).sum() + (by_distance * squared).sum()
        (fit + (lengths - lengths.mean(-1, True)).square().sum() / 1.5).backward()
        optimizer.step()
        settings.data.clamp_(-9, 5)
    return settings.detach()


def _kernel_regressions(
    rows: Problem, basis: Tensor, waves: tuple[Tensor, Tensor], settings: Tensor, factors: list[float]
) -> list[RandomFeatures]:
    """The posterior mean on random features, for each of some factors on the noise's variance."""
    signal, slope, noise = settings[:3].exp()
    unit = RandomFeatures(basis * settings[3:].neg().exp(), *waves)
    sizes = (2 * signal / KERNEL_FEATURES).sqrt(), (slope / basis.shape[1]).sqrt()
    features = torch.cat([sizes[0] * unit.features(rows.x), sizes[1] * rows.x @ basis], 1)
    mean, y_mean = _mean(features, rows.weight), _mean(rows.y, rows.weight)
    root = (rows.weight / rows.weight.mean()).sqrt()[:, None]
    features, y = root * (features - mean), (root * (rows.y - y_mean)).double()
    gram, fits = (features @ features.T).double(), []
    for factor in factors:
        # The floor is above float32's rounding of the products.
        damping = (factor * noise + 1e-5 * gram.diagonal().mean()).expand(len(gram))
        dual = torch.cholesky_solve(y, torch.linalg.cholesky_ex(gram + damping.diag()).L).nan_to_num(0, 0, 0)
        weights = (features.double().T @ dual).float()
        line = Affine(sizes[1] * basis @ weights[KERNEL_FEATURES:], y_mean - mean @ weights)
        fits.append(RandomFeatures(unit.projection, *waves, sizes[0] * weights[:KERNEL_FEATURES], line))
    return fits


def fit_trees(problem: Problem, settings: dict[str, Any], threads: int = 1) -> Learned:
    """The average of one LightGBM for each fold and target, each stopped by its fold.

    Each runs on one thread, so the result does not depend on how many run side by side.

    Args:
        settings: LightGBM's.
    """
    try:
        import lightgbm
    except OSError as error:
        raise InputError(
            f"LightGBM cannot start: {error}. Install OpenMP, or set backbone.stack=false."
        ) from error
    settings = settings | {"num_threads": 1, "verbose": -1, "force_col_wise": True, "deterministic": True}
    x, weight, predictions = problem.x.numpy(), problem.weight.numpy(), torch.zeros_like(problem.y)
    (_, folds), d = problem.held_out.shape, problem.y.shape[1]
    tables = [
        lightgbm.Dataset(x, y, weight=weight, params=settings).construct()
        for y in problem.y.T.contiguous().numpy()
    ]

    def grow(job: tuple[int, int]) -> list[_Tree]:
        fold, target = job
        held = problem.held_out[:, fold].numpy()
        seen = problem.observed[:, target].numpy() > 0
        # A part that has no value of the target makes do with the stand-ins.
        parts = (rows & seen if (rows & seen).any() else rows for rows in (~held, held))
        training, own = (tables[target].subset(np.flatnonzero(rows).tolist()) for rows in parts)
        booster = lightgbm.train(settings | {"seed": settings["seed"] + fold}, training, valid_sets=[own])
        found = booster.predict(x[held], raw_score=True, num_threads=1)
        predictions[torch.from_numpy(held), target] = torch.tensor(found, dtype=torch.float32)
        return [_tree(text) for text in booster.model_to_string().split("\nTree=")[1:]]

    jobs = list(product(range(folds), range(d)))
    with ThreadPoolExecutor(threads) as pool:
        grown = list(pool.map(grow, jobs))
    targets = torch.tensor([target for (_, target), trees in zip(jobs, grown, strict=True) for _ in trees])
    weights = nn.functional.one_hot(targets, d) / folds
    return Learned(_forest([tree for trees in grown for tree in trees], weights, settings), predictions)


class _Tree(NamedTuple):
    feature: np.ndarray
    threshold: np.ndarray
    left: np.ndarray
    value: np.ndarray


def _tree(text: str) -> _Tree:
    """A tree in LightGBM's text format, renumbered so that split i has the children 2i + 1 and 2i + 2."""
    entries = dict(line.split("=", 1) for line in text.partition("\n\n")[0].splitlines()[1:])
    feature, threshold, left, right, value = (
        np.array(entries[key].split(), float)
        for key in ("split_feature", "threshold", "left_child", "right_child", "leaf_value")
    )
    # LightGBM writes split i as i, and leaf i as -1 - i.
    nodes = np.append(0 if len(feature) else -1, np.column_stack([left, right])).astype(int)
    splits, count = nodes >= 0, len(nodes)
    tree = _Tree(np.zeros(count), np.full(count, np.inf), np.arange(count), np.zeros(count))
    tree.feature[splits], tree.threshold[splits] = feature[nodes[splits]], threshold[nodes[splits]]
    tree.left[splits], tree.value[~splits] = 2 * nodes[splits] + 1, value[~nodes[~splits]]
    return tree


def _forest(trees: list[_Tree], weights: Tensor, settings: dict[str, Any]) -> Forest:
    sizes = torch.tensor([len(tree.left) for tree in trees])
    roots = sizes.cumsum(0) - sizes
    feature, threshold, left, value = (
        torch.from_numpy(np.concatenate(part)) for part in zip(*trees, strict=True)
    )
    depth = torch.tensor(min(settings["max_depth"], int(sizes.max()) // 2))
    return Forest(feature, threshold, left + roots.repeat_interleave(sizes), value, roots, weights, depth)


def _mean(values: Tensor, weight: Tensor) -> Tensor:
    return weight @ values / weight.sum()
