"""Densities on a grid, the CDE loss, robust errors, and targets that are never negative."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats
from torch.distributions import MultivariateNormal, Normal

from examples import redshifts
from torchregress import Regressor, metrics
from torchregress.cli import main
from torchregress.distributions import GaussianMixture, Truncated, as_law, check_distribution

QUICK = {"trainer.max_epochs": 0, "method.members": 1}
pytestmark = pytest.mark.filterwarnings("ignore:.*unlike the training rows")


def test_a_grid_holds_the_density_and_loses_no_narrow_peak():
    grid = np.linspace(-5, 5, 401)
    density = as_law(Normal(torch.tensor([0.0, 0.0111]), torch.tensor([1.0, 1e-4]))).density(grid)[..., 0]
    np.testing.assert_allclose(density[0], stats.norm.pdf(grid), atol=1e-4)
    np.testing.assert_allclose(torch.trapezoid(density, torch.tensor(grid)), 1, atol=1e-5)


def test_the_cde_loss_of_a_gaussian_has_its_closed_form():
    scale, y, grid = torch.tensor([0.5, 2.0]), torch.tensor([0.3, 99.0]), np.linspace(-12, 12, 2001)
    gaussian = Normal(torch.zeros(2), scale)
    expected = 1 / (2 * np.sqrt(np.pi) * scale.numpy()) - 2 * stats.norm.pdf(y, 0, scale)
    np.testing.assert_allclose(metrics.cde_loss(gaussian, y, reduction="none"), expected, atol=1e-3)
    on_grid = stats.norm.pdf(grid, 0, scale[:, None])
    np.testing.assert_allclose(metrics.cde_loss(on_grid, y, grid, reduction="none"), expected, atol=1e-4)
    metric = metrics.CDELoss()
    metric.update(MultivariateNormal(torch.zeros(1, 2), torch.eye(2)), torch.zeros(1, 2))
    assert metric.compute().item() == pytest.approx(1 / (4 * np.pi) - 1 / np.pi, abs=1e-3)


@pytest.mark.parametrize("scaled", [False, True])
def test_the_robust_errors_are_scipys(scaled):
    rng = np.random.default_rng(0)
    y = rng.uniform(0, 3, (200, 2))
    points = y + 0.1 * rng.standard_t(2, y.shape)
    errors = (points - y) / (1 + y if scaled else 1)
    spread = stats.median_abs_deviation(errors, scale="normal")
    np.testing.assert_allclose(metrics.bias(points, y, scaled=scaled), errors.mean(0))
    np.testing.assert_allclose(metrics.nmad(points, y, scaled=scaled), spread, rtol=1e-5)
    outlying = np.abs(errors) > (0.15 if scaled else 3 * spread)
    np.testing.assert_allclose(metrics.outlier_rate(points, y, scaled=scaled), outlying.mean(0))


@pytest.mark.parametrize("d", [1, 2])
@pytest.mark.parametrize("method", ["mdn", "gaussian", "student_t", "flow"])
def test_no_probability_lies_below_zero_until_a_target_does(method, d):
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(300, 2)), np.column_stack([rng.uniform(0, 1, 300), rng.normal(size=300)])[:, :d]
    model = Regressor(method, options=QUICK).fit(X, y)
    distribution = model.predict_distribution(X[:2])
    assert not distribution.cdf(-1e-9)[:, 0].any() and (distribution.sample((2000,))[..., 0] >= 0).all()
    assert (model.predict_quantiles(X[:2], [1e-4])[..., 0] >= 0).all()
    assert d == 1 or (distribution.cdf(0.0)[:, 1] > 0.2).all()
    check_distribution(distribution)
    model.calibrate(rng.normal(size=(40, 2)), rng.normal(size=(40, d)))
    assert (model.predict_quantiles(X[:2], [1e-4])[..., 0] < 0).all()


def test_a_row_that_lies_wholly_below_its_start_ends_there():
    centres = torch.tensor([-100.0, 0.0]).view(2, 1, 1)
    found = Truncated(GaussianMixture(torch.zeros(2, 1), centres, torch.ones(2, 1, 1, 1)), torch.zeros(2))
    np.testing.assert_allclose(found.mean[:, 0], [0, np.sqrt(2 / np.pi)], atol=1e-4)
    np.testing.assert_allclose(found.quantile([0.5]).flatten(), [0, stats.norm.ppf(0.75)], atol=1e-4)


def test_the_command_writes_densities_and_their_stack(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    X, z = redshifts.galaxies(300, np.random.default_rng(0))
    table = pd.DataFrame(X, columns=["colour", "r"])
    table.to_csv("survey.csv", index=False)
    model = Regressor("gaussian", options=QUICK).fit(table, pd.Series(z, name="z"))
    model.save("model.pt")
    assert {"cde_loss", "bias", "scaled_nmad", "scaled_outlier_rate"} <= model.report(table, z).keys()
    command = ["predict", "model=model.pt", "input=survey.csv", "output=out.csv"]
    for last, is_short in ((0.3, True), (3, False)):
        main([*command, f"grid=[0,{last},31]", "stacked=nz.csv"])
        assert ("Widen it" in capsys.readouterr().out) == is_short
    expected, stack = model.predict_density(table, np.linspace(0, 3, 31)), pd.read_csv("nz.csv")
    np.testing.assert_allclose(pd.read_csv("out.csv").loc[:, "z_density0":"z_density3"], expected, atol=1e-5)
    np.testing.assert_allclose(stack["z_density"], expected.mean(0), atol=1e-5)
    assert stack["grid"][3] == 0.3
    refusals = {
        "number of points": ["grid=[1,0,5]"],
        "2,001": ["grid=[0,1,1e9]"],
        "needs one": ["stacked=nz.csv"],
        "name of its own": ["grid=[0,1,5]", "stacked=out.csv"],
        "overwrite the input": ["grid=[0,1,5]", "stacked=survey.csv"],
    }
    for message, options in refusals.items():
        with pytest.raises(SystemExit, match=message):
            main([*command, *options])


def test_the_example():
    figures = redshifts.main()
    assert figures["mean redshift of the stack"] == pytest.approx(figures["true mean redshift"], abs=0.03)
    # The targets' own gamma density, which ignores the features, has a loss of -4 / π.
    assert figures["probability below 0"] == 0 and figures["CDE loss"] < -3 * 4 / np.pi
