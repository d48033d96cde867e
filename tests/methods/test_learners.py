"""The base learners, against the libraries and closed forms that they must agree with."""

from dataclasses import replace

import lightgbm
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import ConstantKernel, Matern, WhiteKernel
from sklearn.linear_model import Ridge

from torchregress._utils.linalg import principal_axes, ridge
from torchregress.backbones import PiecewiseLinearEmbedding
from torchregress.methods.learners import Problem, fit_kernel, fit_lasso, fit_ridge, fit_trees

TREES = {"num_iterations": 30, "num_leaves": 12, "max_depth": 6, "min_data_in_leaf": 3, "seed": 0}
STUMPS = TREES | {"num_iterations": 60, "num_leaves": 2, "min_data_in_leaf": 40}


def problem(x, y, folds=4, weight=None):
    held_out = torch.arange(len(x))[:, None] % 5 == torch.arange(folds)
    y = y.reshape(len(x), -1)
    return Problem(x, y, torch.ones(len(x)) if weight is None else weight, held_out, torch.ones_like(y))


def test_trees_ignore_the_stand_ins_for_missing_targets():
    x, observed = torch.linspace(0, 1, 400)[:, None], torch.arange(400)[:, None] % 3 == 0
    rows = replace(problem(x, x.where(observed, 50)), observed=observed.float())
    forest, held_out = fit_trees(rows, TREES | {"learning_rate": 0.3, "objective": "l2"}, 1)
    assert (forest(x) - x).abs().max() < 0.1 and rows.errors(held_out) < 0.5


def error(learned, x, y):
    return (learned.learner(x)[:, 0] - y).square().mean().sqrt().item()


@pytest.mark.parametrize("threads", [1, 3])
def test_the_forest_predicts_as_lightgbm_does(threads):
    x, new = torch.randn(300, 4), 3 * torch.randn(2000, 4)
    y = torch.stack([x[:, 0] * x[:, 1], x[:, 2].sign()], 1)
    task, expected = problem(x, y, folds=2), np.zeros((2000, 2))
    settings = TREES | {"verbose": -1}
    for target in range(2):
        table = lightgbm.Dataset(x.numpy(), y[:, target].contiguous().numpy(), params=settings).construct()
        for fold, held in enumerate(task.held_out.T):
            booster = lightgbm.train(settings | {"seed": fold}, table.subset(np.flatnonzero(~held).tolist()))
            expected[:, target] += booster.predict(new.numpy()) / 2
    forest = fit_trees(task, TREES, threads).learner
    np.testing.assert_allclose(forest(new), expected, atol=1e-5)
    torch.testing.assert_close(forest(new[7:8]), forest(new)[7:8])
    assert forest(new[:0]).shape == (0, 2)


def test_trees_that_cannot_split_predict_the_mean():
    y = torch.randn(50)
    task = problem(torch.zeros(50, 2), y, folds=1)
    expected = y[~task.held_out[:, 0]].mean().expand(3, 1)
    torch.testing.assert_close(fit_trees(task, TREES).learner(torch.randn(3, 2)), expected)


@pytest.mark.parametrize("fit", [fit_ridge, fit_lasso, fit_kernel, lambda task: fit_trees(task, TREES)])
def test_out_of_fold_predictions_know_nothing_of_noise(fit):
    task = problem(torch.randn(150, 200), torch.randn(150))
    held = task.held_out.any(1)
    assert (fit(task).held_out - task.y)[held].square().mean() > 0.93 * task.y[held].var()


@pytest.mark.parametrize("fit", [fit_ridge, fit_lasso, fit_kernel, lambda task: fit_trees(task, STUMPS)])
def test_learners_follow_the_weights(fit):
    x, heavy = torch.randn(400, 3), torch.rand(400) < 0.5
    y = x[:, 0] + 4 * heavy
    learned = fit(problem(x, y, weight=0.2 + 1.6 * heavy))
    new = torch.randn(2000, 3)
    assert (learned.learner(new)[:, 0] - new[:, 0]).mean() == pytest.approx(4 * 0.9, abs=0.3)


def test_the_lasso_finds_two_features_among_many():
    x, new = torch.randn(80, 300), torch.randn(1000, 300)
    learned = fit_lasso(problem(x, 3 * x[:, 0] + x[:, 1] + 0.5 * torch.randn(80)))
    # Least squares on the two true features would err by 0.5 √(3 / 80).
    assert error(learned, new, 3 * new[:, 0] + new[:, 1]) < 0.25


def test_the_kernel_is_as_good_as_an_exact_gaussian_process():
    x, new = torch.randn(150, 4), torch.randn(1000, 4)
    y, truth = ((2 * each[:, 0]).sin() + each[:, 1].square() / 2 for each in (x, new))
    y = y + 0.2 * torch.randn(150)
    kernel = ConstantKernel() * Matern(np.ones(4), (0.1, 1e7), nu=2.5) + WhiteKernel(0.1)
    exact = GaussianProcessRegressor(kernel, normalize_y=True).fit(x.double(), y.double()).predict(new)
    assert error(fit_kernel(problem(x, y)), new, truth) < 1.25 * np.sqrt(
        np.mean((exact - truth.numpy()) ** 2)
    )


@given(st.integers(1, 12), st.integers(1, 12))
def test_principal_axes_rebuild_the_gram_matrix(n, p):
    x = torch.randn(n, p, dtype=torch.float64)
    spectrum, axes = principal_axes(x)
    assert len(spectrum) == min(n, p)
    torch.testing.assert_close(axes * spectrum @ axes.T, x.T @ x)


def test_a_wide_ridge_is_scikit_learns():
    x = torch.randn(30, 3).double() @ torch.randn(3, 200).double() + 0.1 * torch.randn(30, 200)
    y = x[:, :1] + 0.3 * torch.randn(30, 1)
    slopes, _, penalty = ridge(x, y)
    np.testing.assert_allclose(slopes[:, 0], Ridge(penalty.item()).fit(x, y[:, 0]).coef_, atol=1e-8)


def test_piecewise_linear_features_interpolate_between_quantiles():
    x, new = torch.randn(101, 2).exp(), torch.linspace(-1, 20, 50)[:, None].expand(-1, 2)
    embedding = PiecewiseLinearEmbedding([1], bins=4, curves=1, members=1)
    embedding.adapt(x)
    rises = torch.nn.init.normal_(embedding.rises).detach().flatten()
    heights = np.append(0, rises.cumsum(0)) - rises.sum().item() / 2
    expected = np.interp(new[:, 1], np.quantile(x[:, 1], np.linspace(0, 1, 5)), heights)
    np.testing.assert_allclose(embedding(new).detach().flatten(), expected, atol=1e-5)
