"""The stack: what it gains, what it respects, and where it steps aside."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from torchregress import Regressor, load
from torchregress._utils.errors import InputError
from torchregress.losses import AnchoredMixtureLoss, Objective
from torchregress.methods import fitting
from torchregress.methods.config import compose

BRIEF = {"trainer.max_epochs": 1, "calibration.strategy": "split"}
OPEN = torch.tensor([[-torch.inf], [torch.inf]])


def steps(n, seed=0):
    """A function that trees fit and a network that has barely trained does not."""
    x = np.random.default_rng(seed).uniform(-1, 1, (n, 3))
    return x, 2.0 * ((x[:, 0] > 0.3) ^ (x[:, 1] > -0.2)) + (x[:, 2] > 0)


def noise(n, scale=0.3):
    return np.random.default_rng(1).normal(scale=scale, size=n)


@pytest.mark.parametrize("method", ["mdn", "gaussian", "quantile", "huber", "student_t"])
def test_the_stack_corrects_a_poor_network_and_its_spread(method, tmp_path):
    (x, mean), (new, truth) = steps(1200), steps(1000, 1)
    model = Regressor(method, options=BRIEF).fit(x, mean + noise(1200))
    assert model.facts_["weight_of_trees"] > 0.5
    assert np.sqrt(np.mean((model.predict(new) - truth) ** 2)) < 0.35
    lower, upper = model.predict_interval(new)
    assert np.mean(upper - lower) < 1.5 * 2 * 1.645 * 0.3
    if method != "huber":
        ends = model.predict_quantiles(new, [0.25, 0.75])
        y = truth + np.random.default_rng(2).normal(scale=0.3, size=1000)
        assert np.mean((ends[:, 0] < y) & (y < ends[:, 1])) == pytest.approx(0.5, abs=0.09)

    model.save(tmp_path / "model.pt")
    np.testing.assert_array_equal(load(tmp_path / "model.pt").predict_interval(new), (lower, upper))
    np.testing.assert_allclose(model.predict(new[5:6]), model.predict(new)[5:6], atol=1e-5)


def test_few_features_among_many_are_found():
    x, new = np.split(np.random.default_rng(0).normal(size=(1100, 200)), [100])
    model = Regressor(options=BRIEF).fit(x, 3 * x[:, 0] + x[:, 1] + noise(100, 0.5))
    assert np.sqrt(np.mean((model.predict(new) - 3 * new[:, 0] - new[:, 1]) ** 2)) < 0.4


def test_rates_keep_their_exposure():
    (x, mean), (new, truth) = steps(3000), steps(1000, 1)
    rng = np.random.default_rng(0)
    exposure = rng.uniform(0.2, 3, 3000) * (1 + (x[:, 2] > 0))
    model = Regressor("poisson", options=BRIEF).fit(
        x, rng.poisson(exposure * np.exp(mean)), exposure=exposure
    )
    rates = model.predict(new, exposure=1)
    assert model.model_.stack is not None and np.median(np.abs(np.log(rates) - truth)) < 0.15
    np.testing.assert_allclose(model.predict(new, exposure=2), 2 * rates, rtol=1e-4)


def test_a_robust_method_stays_robust():
    (x, mean), (new, truth) = steps(1200), steps(1000, 1)
    y = mean + noise(1200) + 100 * (np.random.default_rng(3).random(1200) < 0.08)
    assert np.median(np.abs(Regressor("tukey", options=BRIEF).fit(x, y).predict(new) - truth)) < 0.3


@pytest.mark.parametrize(
    ("method", "options", "roles"),
    [
        ("gaussian", {"backbone": "monotone", "backbone.increasing": "x2"}, {}),
        ("gaussian", {"constraint": "spectral_norm"}, {}),
        ("gaussian", {"backbone.stack": False}, {}),
        ("censored_gaussian", {}, {"event": np.arange(300) % 4 > 0}),
        ("functional_eiv", {}, {"x_error": np.full((300, 3), 0.1)}),
    ],
)
def test_the_stack_steps_aside(method, options, roles):
    x, mean = steps(300)
    assert Regressor(method, options=BRIEF | options).fit(x, mean + noise(300), **roles).model_.stack is None


def test_the_file_holds_no_training_row(tmp_path):
    x = np.random.default_rng(0).normal(size=(140, 3))
    model = Regressor("gaussian", options=BRIEF).fit(x, np.sin(3 * x[:, 0]) + noise(140, 0.1))
    assert "kernel" in model.model_.stack.learners
    model.save(tmp_path / "model.pt")
    state = torch.load(tmp_path / "model.pt", weights_only=True)["state"]
    encoded = model.model_.batch(model._inputs(x))["x"]
    stored = torch.cat([value.flatten().float() for name, value in state.items() if "learners" in name])
    assert not torch.isin(encoded, stored).all(1).any()


@given(st.integers(1, 3), st.integers(1, 4), st.sampled_from([0.0, 1.0]))
def test_a_mixture_is_relocated_to_exactly_the_mean_that_is_asked(d, K, reweighting):
    loss = AnchoredMixtureLoss(d, K)
    loss.whitener.copy_(torch.eye(d) + 0.3 * torch.rand(d, d).tril())
    objective, ends = Objective.of(loss), OPEN.expand(2, d)
    outputs, wanted = 0.5 * torch.randn(1, 6, loss.n_outputs(d)), torch.randn(1, 6, d)
    torch.testing.assert_close(objective.location(outputs, ends)[0], loss.predict(outputs).mean)
    moved = objective.relocated(outputs, wanted, ends, reweighting)
    torch.testing.assert_close(loss.predict(moved).mean, wanted[0], atol=1e-4, rtol=0)


def test_reweighting_leaves_a_sharp_mode_in_its_place():
    loss = AnchoredMixtureLoss(1, 2)
    outputs = torch.tensor([[[0.0, 0.0, 0.0, 0.0, -1.0, 1.0, -8.0, 0.0]]])
    moved = loss.predict(Objective.of(loss).relocated(outputs, torch.full((1, 1, 1), 0.3), OPEN, 1.0))
    assert moved.centres[0, 0, 0].item() == pytest.approx(-1, abs=1e-5)
    assert moved.log_weights.exp()[0, 1] > 0.55


def test_no_component_is_wider_than_its_limit():
    loss = AnchoredMixtureLoss(1, 2)
    outputs = torch.tensor([[[0.0, 2.0, 0.0, 0.0, 0.0, 0.0, -3.0, 4.0]]])
    narrowed = loss.predict(Objective.of(loss).narrowed(outputs, torch.tensor([1.5])))
    torch.testing.assert_close(narrowed.scales.flatten(), torch.tensor([np.exp(-1), 1.5]).float())


def test_effort_is_checked_and_sets_the_work():
    with pytest.raises(InputError, match="best"):
        compose({"effort": "bets"})
    fast, default, best = (compose({"effort": name}).trainer.effort for name in ("fast", "default", "best"))
    steps = [fitting.budget(20_000, effort=effort).steps for effort in (fast, default, best)]
    assert steps[0] < steps[1] < steps[2]


def test_a_large_fit_takes_the_callers_threads_and_repeats_itself(monkeypatch):
    monkeypatch.setattr(fitting, "ROWS_FOR_THREADS", 500)
    used, finish = [], fitting.finish
    monkeypatch.setattr(
        fitting, "finish", lambda *a, **k: used.append(torch.get_num_threads()) or finish(*a, **k)
    )
    x, mean = steps(700)
    torch.set_num_threads(2)
    try:
        first, second = (Regressor("mse", options=BRIEF).fit(x, mean).predict(x) for _ in range(2))
        Regressor("mse", options=BRIEF).fit(x[:100], mean[:100])
    finally:
        torch.set_num_threads(1)
    assert used == [2, 2, 1]
    np.testing.assert_array_equal(first, second)
