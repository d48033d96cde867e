"""Constraints chosen by config."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from torchregress._utils.errors import InputError
from torchregress.backbones import Backbone, BatchedLinear, Monotone
from torchregress.distributions.scaling import TargetScaler
from torchregress.metrics import coverage_range
from torchregress.model.storage import load_model, save_model
from torchregress.tables import Rows

PERCENT = {"constraint": "bounded", "constraint__low": 0, "constraint__high": 100}


def scores(n, seed, d=1):
    """Percentages, of which about a tenth lie exactly on each bound."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, 2))
    return X, (50 + 35 * X[:, :d] + 12 * rng.normal(size=(n, d))).clip(0, 100)


@pytest.mark.parametrize(
    ("method", "d"),
    [(name, 1) for name in ("mse", "tukey", "quantile", "gaussian", "student_t", "mdn", "sls")]
    + [(name, 2) for name in ("quantile", "multivariate_gaussian", "mdn", "sls")],
)
def test_a_range_binds_everything_and_still_covers(train, method, d, tmp_path):
    model = train(method, *scores(400, 0, d), trainer__max_epochs=1, **PERCENT)
    model.calibrate(Rows.from_arrays(*scores(600, 1, d)))
    save_model(model, tmp_path / "model.pt")
    model, (X, y) = load_model(tmp_path / "model.pt"), scores(600, 2, d)
    rows, y, (least, most) = Rows.from_arrays(X), torch.tensor(y), coverage_range(600, 600, 0.9)
    (lower, upper), inside = model.interval(rows), model.region(rows).contains(y)
    assert least <= inside.double().mean() <= most + 0.03
    assert least <= ((lower <= y) & (y <= upper)).all(1).double().mean() <= most + 0.03
    assert (model.point(rows) - y).abs().mean() < 12

    some = Rows.from_arrays(np.concatenate([X[:40], 1e6 * X[:4]]))
    region = model.region(some)
    for values in (model.point(some), *model.interval(some), *region.bounds(), region.sample(20)):
        assert ((values >= 0) & (values <= 100)).all()
    lower, upper = (end[:40] for end in region.bounds())
    assert ((lower <= y[:40]) & (y[:40] <= upper)).all(1)[inside[:40]].all()
    assert not region.contains(torch.full((44, d), -1e-6)).any()


@pytest.mark.parametrize("method", ["gaussian", "mdn"])
def test_a_law_is_transformed_and_not_clamped(train, method):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(600, 1))
    law = train(method, X, 100 * rng.beta(2, 3 + X[:, 0].clip(-1, 1)), **PERCENT).law(Rows.from_arrays(X[:3]))
    grid = torch.linspace(0, 100, 4001, dtype=torch.float64)[:, None, None]
    density, draws = law.log_prob(grid).exp(), law.sample((4000,))
    torch.testing.assert_close(density.sum(0) / 40, torch.ones(3).double(), atol=0.01, rtol=0)
    torch.testing.assert_close((density.cumsum(0) / 40)[2000], law.cdf(grid[2000])[:, 0], atol=0.01, rtol=0)
    torch.testing.assert_close(draws.mean(0), law.mean, atol=1.5, rtol=0)
    torch.testing.assert_close(draws.std(0), law.stddev, atol=1.0, rtol=0)
    assert ((draws > 0) & (draws < 100)).all() and (density[[0, -1]] > 0).all()
    assert law.log_prob(torch.tensor([-1.0, 101.0])[:, None, None]).isneginf().all()
    assert law.cdf(torch.tensor([-1.0, 0.0, 100.0, 101.0])[:, None, None])[:, 0, 0].tolist() == [0, 0, 1, 1]


@pytest.mark.parametrize("method", ["mse", "gaussian"])
def test_a_range_is_in_the_users_units_and_a_distant_one_changes_nothing(train, method):
    (X, y), rows = scores(300, 0), Rows.from_arrays(scores(5, 1)[0])
    moved = train(method, X, 1e6 * y + 1e9, constraint="bounded", constraint__low=1e9, constraint__high=1.1e9)
    distant = train(method, X, y, constraint="bounded", constraint__low=-1e4, constraint__high=None)
    for model, plain, scale, shift in (
        (moved, train(method, X, y, **PERCENT), 1e6, 1e9),
        (distant, train(method, X, y), 1, 0),
    ):
        ours, theirs = (torch.cat([each.point(rows), *each.interval(rows)]) for each in (model, plain))
        torch.testing.assert_close((ours - shift) / scale, theirs, atol=0.1, rtol=0)


@given(st.floats(-1e3, 1e3), st.floats(1e-3, 1e3), st.floats(1e-6, 1 - 1e-6), st.booleans())
def test_the_map_into_a_range_has_its_inverse_and_its_slope(low, width, share, one_sided):
    ends = torch.tensor([[low], [torch.inf if one_sided else low + width]], dtype=torch.float64)
    scaler, seen = TargetScaler(1), low + width * torch.rand(50, 1, dtype=torch.float64)
    scaler.range.fit(*ends, torch.randn(50, 1), seen, opened=True)
    scaler.fit(seen)
    z = scaler.encode(seen.new_tensor([low + width * share])).requires_grad_()
    assert (y := scaler.decode(z)).item() == pytest.approx(low + width * share, abs=1e-8 * width + 1e-12)
    assert torch.autograd.grad(y, z)[0].log().item() == pytest.approx(scaler.log_slope(z).item(), abs=1e-6)


def test_shares_add_up_to_their_total(train):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(300, 2))
    y = np.exp(X @ rng.normal(size=(2, 3)) + 0.2 * rng.normal(size=(300, 3)))
    y *= 100 / y.sum(1, keepdims=True)
    options = {
        "constraint": "simplex",
        "constraint__total": 100,
        "method__members": 2,
        "trainer__max_epochs": 5,
    }
    model, rows = train("mse", X, y, **options), Rows.from_arrays(np.concatenate([X, 1e6 * X]))
    shares, (lower, upper) = model.point(rows).numpy(), model.interval(rows)
    assert shares.min() >= 0 and lower.min() >= 0 and upper.max() <= 100
    np.testing.assert_allclose(shares.sum(1), 100, rtol=1e-12)
    assert np.abs(shares[:300] - y).mean() < 0.4 * np.abs(y - y.mean(0)).mean()
    with pytest.raises(InputError, match="add up to 50 in row 1"):
        train("mse", X, y / 2, **options)
    with pytest.raises(InputError, match="needs a point prediction"):
        train("gaussian", X, y, **options)


def test_a_spectral_norm_stacks_with_a_range_and_caps_every_layer(train):
    X, y = scores(300, 0)
    model = train("quantile", X, y, trainer__max_epochs=3, constraint__spectral_norm=0.5, **PERCENT)
    layers = [layer for layer in model.backbone.modules() if isinstance(layer, BatchedLinear)]
    assert len(layers) > 1
    for layer in layers:
        eye = torch.eye(layer.weight.shape[1])
        assert torch.linalg.matrix_norm(layer(eye) - layer(0 * eye), 2).max() <= 0.5 + 1e-4
    quantiles = model.quantiles(Rows.from_arrays(10 * X), [0.05, 0.3, 0.5, 0.95])
    assert quantiles.min() >= 0 and quantiles.max() <= 100 and (quantiles.diff(dim=1) >= 0).all()


@given(st.integers(0, 2**31))
def test_the_monotone_backbone_is_so_whatever_its_weights(seed):
    torch.manual_seed(seed)
    network: Backbone = Monotone(p=3, outputs=3, locations=2, signs=[1, -1, 0], members=2, width=8).double()
    for weights in (*network.parameters(), network.slopes):
        weights.data.normal_()
    x = 3 * torch.randn(50, 3, dtype=torch.float64)
    change = network(x + torch.rand(50, 3) * torch.tensor([1, -1, 0])) - network(x)
    assert (change[..., :2] >= 0).all() and (change[..., 2] == 0).all()


@pytest.mark.parametrize("method", ["mdn", "quantile"])
def test_monotone_predictions_follow_a_step_and_ignore_a_dip(train, method):
    rng = np.random.default_rng(0)
    X = rng.uniform(-2, 2, (500, 2))
    y = -np.tanh(4 * X[:, 0]) + 0.2 * np.sin(6 * X[:, 0]) + X[:, 1] ** 2 + 0.1 * rng.normal(size=500)
    model = train(method, X, y, backbone="monotone", backbone__decreasing=["X0"], trainer__max_epochs=30)
    line = Rows.from_arrays(np.column_stack([np.linspace(-4, 4, 100), np.ones(100)]))
    for values in (model.point(line), model.quantiles(line, [0.1, 0.9])):
        assert (values.diff(dim=0) <= 1e-3).all()
    assert np.std(model.point(Rows.from_arrays(X))[:, 0].numpy() - y) < 0.25


@pytest.mark.parametrize(
    ("method", "options", "message"),
    [
        ("mdn", PERCENT | {"constraint__high": 90}, r"'y0' is 100 in row \d+, but that is above"),
        ("mdn", PERCENT | {"constraint__low": 100}, "low < high"),
        ("mdn", PERCENT | {"constraint__low": [0, 0]}, "a list of 1"),
        ("tweedie", PERCENT, "has its own range"),
        ("mse", {"constraint": "simplex"}, "several targets"),
        ("mse", {"constraint": "spectral_norm", "backbone": "linear"}, "no layers"),
        ("mse", {"constraint": "spectral_norm", "constraint__spectral_norm": -1}, "positive number"),
        ("mse", {"backbone": "monotone"}, "Name the monotone features"),
        ("mse", {"backbone": "monotone", "backbone__increasing": ["x7"]}, "x7"),
        ("mse", {"backbone": "monotone", "backbone__increasing": "x0", "backbone__decreasing": "x0"}, "both"),
    ],
)
def test_senseless_constraints_are_refused(train, method, options, message):
    with pytest.raises(InputError, match=message):
        train(method, *scores(200, 0), **options)
