"""backbone=linear against scikit-learn, closed forms and known truths."""

import numpy as np
import pandas as pd
import pytest
from sklearn import linear_model

from torchregress._utils.errors import InputError
from torchregress.tables import Rows

EXACT = {"backbone": "linear", "calibration": "none"}


@pytest.fixture
def table():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"year": rng.normal(2000, 10, 400), "dose": rng.exponential(1e-3, 400)})
    return X, 0.03 * (X["year"] - 2000) + 400 * X["dose"], rng


@pytest.mark.parametrize(
    "method", ["mse", "gaussian", "beta_nll", "multivariate_gaussian", "censored_gaussian"]
)
def test_weighted_least_squares(train, table, method):
    X, mean, rng = table
    y, weights = 1e4 * (mean + rng.normal(size=400)), rng.uniform(0.1, 3, 400)
    model = train(method, X, y, {"sample_weight": weights}, **EXACT)
    peer = linear_model.LinearRegression().fit(X, y, weights)
    assert model.coefficients().index.tolist() == ["intercept", "year", "dose"]
    np.testing.assert_allclose(model.coefficients()["y"], [peer.intercept_, *peer.coef_], rtol=1e-3)


@pytest.mark.parametrize(
    "method", ["mdn", "poisson", "negative_binomial", "tweedie", "gamma", "expectile", "huber", "aft"]
)
def test_coefficients_reproduce_the_predictions(train, table, method):
    X, mean, rng = table
    y = 1 + rng.poisson(5 * np.exp(mean) * rng.gamma(2, 1, 400))
    own = {"aft": {"point": "median"}, "mdn": {"method__point_masses": False}}.get(method, {})
    model = train(method, X, y, **own, **EXACT)
    terms = model.coefficients()["y at 0.5" if method == "expectile" else "y"]
    linear = terms["intercept"] + X @ terms[X.columns]
    predicted = model.point(Rows.from_arrays(X))[:, 0].numpy()
    close = np.isclose(np.exp(linear) if model.loss.log_link else linear, predicted, rtol=1e-3, atol=1e-3)
    # Sorting may replace a few expectiles where the lines cross.
    assert close.mean() > (0.9 if method == "expectile" else 0.999)


def test_exposure_is_an_offset(train, table):
    X, mean, rng = table
    exposure = rng.uniform(0.1, 5, 400)
    y, standard = rng.poisson(exposure * np.exp(mean)), (X - X.mean()) / X.std()
    model = train("poisson", standard, y, {"exposure": exposure}, **EXACT)
    peer = linear_model.PoissonRegressor(alpha=0, tol=1e-8).fit(standard, y / exposure, exposure)
    np.testing.assert_allclose(model.coefficients()["y"], [peer.intercept_, *peer.coef_], atol=1e-4)
    once, twice = (model.point(Rows.from_arrays(standard, exposure=k * exposure)) for k in (1, 2))
    np.testing.assert_allclose(twice, 2 * once, rtol=1e-5)
    assert once.sum().item() == pytest.approx(y.sum(), rel=1e-4)


@pytest.mark.parametrize(
    ("method", "slope"),
    [
        ("regression_calibration", 2),
        ("orthogonal_distance_regression", 2),
        # The quadratic through 2 / (1 + (1 + λ) / 4) at λ = 0, 1 and 2, read at -1.
        ("simex", 3 * 2 / 1.25 - 3 * 2 / 1.5 + 2 / 1.75),
    ],
)
def test_attenuation_is_removed(train, method, slope):
    rng = np.random.default_rng(0)
    x, errors = rng.normal(size=(6000, 1)), np.full((6000, 1), 0.5)
    X, y = 10 * rng.normal(x, errors), rng.normal(2 * x[:, 0], 0.5)
    model = train(method, X, y, {"x_error": 10 * errors}, **EXACT)
    assert 10 * model.coefficients().loc["x0", "y"] == pytest.approx(slope, abs=0.05)


@pytest.mark.parametrize("method", ["huber", "cauchy", "tukey", "barron", "adaptive_robust", "student_t"])
def test_outliers_of_high_leverage_do_not_turn_a_robust_line(train, method):
    rng = np.random.default_rng(0)
    x = rng.normal(size=100)
    y = 2 * x + rng.normal(size=100)
    x[:10] = rng.normal(-12, 1, 10)
    assert train("mse", x[:, None], y, **EXACT).coefficients().loc["x0", "y"] < 0.5
    assert train(method, x[:, None], y, **EXACT).coefficients().loc["x0", "y"] == pytest.approx(2, abs=0.3)


def test_errors_of_the_target_shape_the_fit_but_not_the_predictions(train):
    rng = np.random.default_rng(0)
    X, errors = rng.normal(size=(300, 1)), rng.uniform(0.1, 2, 300)
    y, roles = rng.normal(X[:, 0], errors), {"x_error": np.full((300, 1), 0.1)}
    model = train("functional_eiv", X, y, roles | {"y_error": errors})
    known, unknown = Rows.from_arrays(X, y, y_error=errors, **roles), Rows.from_arrays(X, **roles)
    np.testing.assert_array_equal(model.interval(known), model.interval(unknown))


def test_a_network_has_no_coefficients(train, table):
    with pytest.raises(InputError, match="backbone=linear"):
        train("mse", *table[:2]).coefficients()
