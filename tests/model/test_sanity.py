"""Predictions stay sane for any finite input, with every method."""

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.distributions import constraints

from torchregress import InputError, Regressor
from torchregress._utils.configs import choices
from torchregress.methods.building import build_method
from torchregress.methods.config import compose

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

QUICK = {"trainer.max_epochs": 1, "method.members": 2, "backbone.width": 16}


def awkward_table(seed, loss):
    """Heavy tails, ties, and a signal in the tiny difference of two columns."""
    rng = np.random.default_rng(seed)
    n = rng.choice([60, 150])
    x = rng.standard_t(rng.choice([2, 30]), (n, 4))
    x[:, 1], x[:, 3] = x[:, 0] + 1e-3 * rng.normal(size=n), x[:, 3].round()
    signal, noise = np.tanh(x[:, 0]) + 200 * (x[:, 1] - x[:, 0]), 0.3 * rng.standard_t(3, n)
    y = [signal + noise, np.exp(signal + noise), (signal + noise).clip(0), (2 * signal + noise).round()][
        seed % 4
    ]
    if loss.support.is_discrete:
        y = rng.poisson(3 * np.abs(y))
    elif loss.support is not constraints.real:
        y = np.abs(y) + 0.05
    corrupted = x[rng.integers(n, size=24)]
    with np.errstate(over="ignore"):
        typos = np.nan_to_num(corrupted * rng.choice([0, -1, 10, 1e3, -1e6, 1e30, 1e308], corrupted.shape))
    return x, y, np.where(rng.random(corrupted.shape) < 0.4, typos, corrupted)


@pytest.mark.parametrize("method", choices("method"))
@settings(max_examples=3)
@given(seed=st.integers(0, 10_000))
def test_corrupted_rows_get_finite_ordered_results_near_the_training_range(method, seed):
    loss = build_method(compose({"method": method})).build_loss(4, 1)
    x, y, corrupted = awkward_table(seed, loss)
    roles = dict.fromkeys(loss.roles & {"x_error"}, 0.1)
    model = Regressor(method, options=QUICK).fit(
        x, y, **roles, **dict.fromkeys(loss.roles & {"propensity"}, 0.5)
    )
    point, (lower, upper) = model.predict(corrupted, **roles), model.predict_interval(corrupted, **roles)
    assert (lower <= upper).all()
    results = np.stack([point, lower, upper])
    margin = (1 + 1e-6) * np.ptp(y)
    assert ((y.min() - margin <= results) & (results <= y.max() + margin)).all()
    assert not model.predict_region(corrupted, **roles).log_volume().isnan().any()


@pytest.mark.parametrize("method", ["mdn", "gaussian", "quantile", "flow"])
def test_the_distribution_itself_stays_near_the_data(method):
    x, y, corrupted = awkward_table(4, build_method(compose({})).build_loss(4, 1))
    model = Regressor(method, options=QUICK).fit(x, y)
    assert np.abs(model.predict_quantiles(corrupted, [0.05, 0.5, 0.95]) - np.median(y)).max() < 2 * np.ptp(y)


@pytest.mark.parametrize("method", ["gaussian", "poisson", "mdn", "weibull_aft"])
def test_a_linear_model_carries_on_but_stays_finite(method):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(300, 2))
    y = 1 + rng.poisson(50 * np.exp(0.3 * x[:, 0]))
    model = Regressor(method, options={"backbone": "linear"}).fit(x, y)
    assert model.predict([[30.0, 0.0]]) > 2 * y.max()
    wild = np.array([[1e308, -1e308], [-1e40, 0], [1e40, 1e40]])
    assert np.isfinite([model.predict(wild), *model.predict_interval(wild)]).all()


def test_exposure_scales_a_rate_without_bound():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(300, 2))
    model = Regressor("poisson", options=QUICK).fit(x, rng.poisson(2, 300), exposure=1)
    np.testing.assert_allclose(model.predict(x, exposure=1e4), 1e4 * model.predict(x, exposure=1), rtol=1e-3)


@pytest.mark.parametrize("backbone", ["linear", "mlp"])
@pytest.mark.parametrize("method", ["poisson", "negative_binomial", "zero_inflated_poisson", "tweedie"])
@pytest.mark.parametrize("empty", ["bus", "truck"], ids=["reference", "other"])
def test_a_level_with_no_claims_is_cheap_but_not_free(method, backbone, empty):
    rng = np.random.default_rng(0)
    x = pd.DataFrame({"body": np.where(np.arange(2000) < 25, empty, rng.choice(["car", "coupe"], 2000))})
    y = rng.poisson(0.1, 2000) * (x.body != empty)
    options = QUICK if backbone == "mlp" else {"backbone": "linear"}
    assert 0.02 < Regressor(method, options=options).fit(x, y).predict(x[:1])[0] < 0.13


def test_a_level_with_no_deaths_does_not_live_for_ever():
    rng = np.random.default_rng(0)
    x = pd.DataFrame({"arm": np.where(np.arange(500) < 10, "new", "old"), "age": rng.normal(size=500)})
    life = 5 * rng.weibull(1.5, 500)
    event = (life < 2) & (x.arm == "old").to_numpy()
    model = Regressor("weibull_aft", options={"backbone": "linear"}).fit(
        x, np.where(event, life, 2), event=event
    )
    assert 1 < torch.tensor(model.predict(x[:10])).mean() / model.predict(x[10:]).mean() < 10


@pytest.mark.parametrize("method", ["mse", "poisson", "gamma"])
def test_point_masses_are_refused_without_a_distribution_on_the_whole_line(method):
    model = Regressor(method, options={"method.point_masses": True})
    with pytest.raises(InputError, match="no point masses"):
        model.fit(np.arange(200.0)[:, None], 1 + np.arange(200) % 5)
