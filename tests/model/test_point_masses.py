"""Targets are never altered: values that many rows share, and rare large ones."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate, stats

from torchregress import Regressor, load
from torchregress.distributions import GaussianMixture
from torchregress.distributions.point_masses import PointMasses, find_point_masses
from torchregress.distributions.scaling import TargetScaler

START = {"trainer.max_epochs": 0, "method.members": 1}
SHORT = {"trainer.max_epochs": 8, "method.members": 1, "backbone.frequency": 0.3, "backbone.dropout": 0.0}
MASSES = {"zeros": 0.0, "cap": 100.0, "rating": 4.0}


def table(kind, n, d=1, seed=0):
    """Features, targets, and each row's true probability of the point mass in `MASSES`."""
    rng = np.random.default_rng(seed)
    x, noise = rng.normal(size=(n, 2)), rng.normal(size=n)
    if kind == "zeros":
        y, p = (rng.random(n) > 0.8) * (50 + rng.gamma(2, 400, n)), np.full(n, 0.8)
    elif kind == "cap":
        y, p = np.minimum(80 + 10 * x[:, 0] + 3 * noise, 100), stats.norm.sf(100, 80 + 10 * x[:, 0], 3)
    else:
        y = (3.5 + x[:, 0] + 0.6 * noise).round().clip(1, 5)
        p = np.diff(stats.norm.cdf([[3.5], [4.5]], 3.5 + x[:, 0], 0.6), axis=0)[0]
    return x, np.c_[y, x[:, 1] + 0.5 * noise + rng.normal(size=n)][:, :d], p


@cache
def fitted(method, kind, d):
    return Regressor(method, options=SHORT if method == "flow" else START).fit(*table(kind, 2500, d)[:2])


CASES = [(method, kind, d) for method, d in (("mdn", 1), ("sls", 2), ("flow", 1)) for kind in MASSES]


@pytest.mark.parametrize(("method", "kind", "d"), [*CASES, ("flow", "rating", 2)])
def test_a_shared_value_has_its_probability_in_every_answer(method, kind, d):
    x, y, p = table(kind, 2500, d)
    n = 24 if method == "flow" and d > 1 else 300
    law = fitted(method, kind, d).predict_distribution(x[:n])
    at = torch.full((n, d), MASSES[kind])
    mass = (law.cdf(at) - law.cdf_below(at))[:, 0]
    assert np.abs(mass.numpy() - p[:n]).mean() < (0.07 if n < 300 else 0.04)

    draws, mean = law.sample((100,))[..., 0], law.mean[:, 0].mean().item()
    assert (draws == MASSES[kind]).double().mean() == pytest.approx(mass.mean().item(), abs=0.2 / n**0.5)
    assert draws.mean() == pytest.approx(mean, rel=0.05)
    assert mean == pytest.approx(y[:n, 0].mean() if kind != "zeros" else 170, rel=0.12)
    shown = torch.cat([draws.flatten(), law.quantile([0.001, 0.3, 0.999])[..., 0].flatten()]).numpy()
    assert {"zeros": shown >= 0, "cap": shown <= 100, "rating": np.isin(shown, [1, 2, 3, 4, 5])}[kind].all()
    if d == 1:
        torch.testing.assert_close(law.log_prob(at).exp(), mass, atol=1e-4, rtol=0)


@pytest.mark.parametrize(("method", "kind", "d"), CASES)
def test_regions_and_intervals_cover_and_have_a_size(method, kind, d, tmp_path):
    fitted(method, kind, d).save(tmp_path / "model.pt")
    x, y, _ = table(kind, 2000, d, seed=1)
    model = load(tmp_path / "model.pt").calibrate(x, y)
    lower, upper = model.predict_interval(x)
    # On the calibration rows themselves only ties can add to the coverage.
    assert 0.9 <= ((lower <= y) & (y <= upper)).all(1).mean() < 0.915
    assert 0.9 <= model.predict_region(x).contains(y).double().mean() < 0.915

    region = model.predict_region(x[:20])
    lower, upper = region.bounds()
    points = model.predict_distribution(x[:20]).sample((300,))
    assert ((lower <= points) & (points <= upper)).all(-1)[region.contains(points)].all()
    assert region.contains(region.sample(20)).double().mean() > 0.98
    assert region.log_volume().isfinite().all()
    if kind == "rating" and d == 1:
        held = region.contains(torch.arange(1.0, 6.0)[:, None, None]).sum(0)
        torch.testing.assert_close(region.log_volume().exp(), held.double(), atol=1e-3, rtol=0)
        assert not region.contains(torch.full((20, 1), 3.5)).any()


def test_probabilities_and_densities_add_up_to_one():
    law = fitted("mdn", "zeros", 1).predict_distribution(np.zeros((1, 2)))
    grid = torch.linspace(1e-6, 2e4, 20001, dtype=torch.float64)
    density = law.log_prob(grid[:, None, None]).exp()[:, 0]
    total = law.log_prob(torch.zeros(1, 1)).exp() + torch.trapezoid(density, grid)
    assert total.item() == pytest.approx(1, abs=1e-3)
    assert torch.trapezoid(grid * density, grid).item() == pytest.approx(law.mean.item(), rel=1e-3)
    assert law.log_prob(-torch.ones(1, 1)).item() == -np.inf


@pytest.mark.parametrize("tied", [0, 1])
def test_an_interval_in_a_joint_density_matches_its_integral(tied):
    covariance = np.array([[1.0, 0.6], [0.6, 2.0]])
    factor = torch.tensor(np.linalg.inv(np.linalg.cholesky(covariance)))
    law = GaussianMixture(torch.zeros(1, 1).double(), torch.zeros(1, 1, 2).double(), factor[None, None])
    lower, upper = torch.full((2, 1, 2), 0.7, dtype=torch.float64)
    lower[0, tied] = -np.inf
    density = stats.multivariate_normal(cov=covariance).pdf
    exact = integrate.quad(lambda t: density([0.7, t] if tied else [t, 0.7]), -np.inf, 0.7)[0]
    assert law.log_prob_between(lower, upper).exp().item() == pytest.approx(exact, rel=0.01)


@given(st.integers(0, 1000), st.floats(-2, 0.5), st.floats(0.6, 3), st.sampled_from([1e-6, 1.0, 1e6]))
def test_the_latent_line_keeps_the_order_and_closes_to_the_same_values(seed, low, high, scale):
    y = torch.randn(400, 1, generator=torch.Generator().manual_seed(seed)).double().clamp(low, high)
    y = (scale * y.where((y - 0.55).abs() > 0.1, 0.55)).sort(0).values
    scaler = TargetScaler(1)
    scaler.fit(y)
    masses = PointMasses.fit(y, [find_point_masses(y[:, 0])], scaler)
    z = masses.dequantise(y, torch.tensor(0.5), scaler)[0]
    assert (z.diff(dim=0) >= 0).all()
    for closed in (masses.latent.close(z, scaler), masses.cells.close(masses.in_cells(y))):
        torch.testing.assert_close(closed, y, atol=1e-9 * scale, rtol=0)
        assert closed[masses.tied(y)].equal(y[masses.tied(y)])


def test_rounding_and_values_of_one_group_are_not_point_masses():
    assert not len(find_point_masses((30 * torch.randn(5000)).round()))
    group = torch.arange(500) % 10
    assert not len(find_point_masses(torch.randn(10)[group], group))
    assert find_point_masses((torch.arange(500) < 3).float()).tolist() == [0, 1]


@pytest.mark.parametrize(
    "options",
    [
        {"constraint": "non_negative"},
        {"calibration": "pit"},
        {"calibration": "variance_scaling"},
        {"calibration": "ellipsoid"},
        {"calibration": "cqr"},
        {"backbone": "linear", "method.K": 2},
    ],
)
def test_point_masses_go_with_other_settings(options):
    x, y, _ = table("zeros", 2500)
    model = Regressor(options=({} if "backbone" in options else START) | options).fit(x, y)
    assert model.predict_survival(x, [0]).mean() == pytest.approx(0.2, abs=0.05)
    x, y, _ = table("zeros", 2000, seed=1)
    region = model.predict_region(x)
    assert region.contains(y).double().mean() > 0.85 and region.bounds()[0].min() == 0


def test_a_cap_gives_way_to_calibration_rows_beyond_it(tmp_path):
    fitted("mdn", "cap", 1).save(tmp_path / "model.pt")
    x, y, _ = table("cap", 1000, seed=1)
    model = load(tmp_path / "model.pt").calibrate(x, y + 15)
    lower, upper = model.predict_interval(x)
    assert ((lower <= y + 15) & (y + 15 <= upper)).mean() >= 0.9
    assert model.predict_region(x).contains(y + 15).double().mean() >= 0.9


def test_a_linear_model_of_ratings_has_the_slopes_of_least_squares():
    x, y, _ = table("rating", 2500)
    found = Regressor(options={"backbone": "linear"}).fit(x, y).coefficients_
    np.testing.assert_allclose(found, np.linalg.lstsq(np.c_[np.ones(len(x)), x], y)[0], atol=0.05)


@pytest.mark.parametrize("method", ["mdn", "sls", "gaussian", "mse"])
def test_rare_large_values_count_in_full(method):
    rng = np.random.default_rng(3)
    x = pd.DataFrame({"x": rng.normal(size=3000), "plan": np.where(np.arange(3000) % 120, "basic", "large")})
    large = (x.plan == "large").to_numpy()
    y = np.where(large, 20_000, 30) * rng.normal(1, 0.05, 3000)
    model = Regressor(method, options=START).fit(x, y)
    assert model.predict(x[large]).mean() == pytest.approx(20_000, rel=0.1)
    assert model.fit(x[["x"]], y).predict(x[["x"]]).mean() == pytest.approx(y.mean(), rel=0.25)


@pytest.mark.parametrize("shape", [0.5, 1, 3])
def test_a_skewed_target_keeps_its_mean(shape):
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(4000, 2)), rng.gamma(shape, 100, 4000)
    assert Regressor(options=START | {"method.K": 1}).fit(x, y).predict(x).mean() == pytest.approx(
        y.mean(), rel=0.06
    )
