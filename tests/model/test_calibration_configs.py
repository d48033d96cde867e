"""Calibrators chosen by config, groups, covariate shift and censoring, through the whole model."""

import numpy as np
import pytest
import torch

from torchregress._utils.configs import choices
from torchregress._utils.errors import InputError
from torchregress.calibration import UnboundedWarning
from torchregress.cli.predict import prediction_table
from torchregress.metrics import coverage_range
from torchregress.model.storage import load_model, save_model
from torchregress.tables import Rows


def fanning(n, seed, shift=0.0):
    """Noise that grows with the feature, and groups of unequal noise."""
    rng = np.random.default_rng(seed)
    x = rng.normal(shift, 1, n)
    return x[:, None], x + np.exp(0.7 * x) * rng.normal(size=n), np.where(x > 0.5, "loud", "quiet")


def covered(model, X, y, groups=None, **shift):
    lower, upper = (end[:, 0].numpy() for end in model.interval(Rows.from_arrays(X, groups=groups), **shift))
    return (lower <= y) & (y <= upper)


@pytest.mark.parametrize("name", sorted(choices("calibration").keys() - {"none"}))
def test_every_calibration_covers_after_saving(train, name, tmp_path):
    X, y, groups = fanning(2000, 0)
    roles = {"groups": groups} if name == "mondrian" else {}
    model = train("sls" if name == "sls" else "gaussian", X, y, roles, calibration=name)
    save_model(model, tmp_path / "model.pt")
    loaded, (X, y, groups) = load_model(tmp_path / "model.pt"), fanning(1000, 1)
    rows, (least, most) = (
        Rows.from_arrays(X, groups=groups),
        coverage_range(model.box_calibrator.n_calibration, 1000, 0.9),
    )
    assert least <= loaded.region(rows).contains(torch.tensor(y)).double().mean() <= most
    assert least <= covered(loaded, X, y, groups).mean() <= most
    assert torch.equal(loaded.interval(rows)[0], model.interval(rows)[0])


@pytest.mark.parametrize("name", ["variance_scaling", "pit"])
def test_a_recalibrated_law_fits_the_held_out_rows_and_is_then_left_alone(train, name):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(6000, 1))
    y, rows = X[:, 0] + 2 * rng.normal(size=6000), Rows.from_arrays(X[:3])
    # In training units the noise has a variance of 0.8.
    model = train("gaussian", X, y, calibration=name)
    model.backbone.intercepts[..., 1] -= 1
    model.backbone.limits[:, 1] -= 1
    model.recalibration.fitted = model.recalibration.fitted.new_empty(0)
    assert (model.law(rows).stddev < 1.4).all()
    model.calibrate(Rows.from_arrays(X, y))
    spread = model.law(rows).stddev
    torch.testing.assert_close(spread, torch.full_like(spread, 2), rtol=0.08, atol=0)
    torch.testing.assert_close(sum(model.uncertainty(rows)), spread**2)
    model.calibrate(Rows.from_arrays(X, 3 * y))
    assert torch.equal(model.law(rows).stddev, spread)


def test_mondrian_covers_each_group_and_names_an_unseen_one(train):
    X, y, groups = fanning(8000, 0)
    model, plain = train("mse", X, y, {"groups": groups}, calibration="mondrian"), train("mse", X, y)
    X, y, groups = fanning(8000, 1)
    assert covered(plain, X, y)[groups == "loud"].mean() < 0.8
    for group in ("loud", "quiet"):
        assert covered(model, X, y, groups)[groups == group].mean() == pytest.approx(0.9, abs=0.04)
    with pytest.warns(UnboundedWarning, match="'new'"):
        assert model.interval(Rows.from_arrays(X[:1], groups=["new"]))[1].isinf().all()
    with pytest.raises(InputError, match="each row's group"):
        covered(model, X, y)


@pytest.mark.filterwarnings("ignore::torchregress.calibration.UnboundedWarning")
@pytest.mark.parametrize("method", ["mse", "sls"])
def test_shift_weights_restore_coverage(train, method, tmp_path):
    model, old = train(method, *fanning(300, 0)[:2]), Rows.from_arrays(*fanning(4000, 1)[:2])
    X, y, _ = fanning(2000, 2, shift=1.2)
    new, weights = Rows.from_arrays(X), np.exp(1.2 * X[:, 0])
    model.calibrate(old)
    assert covered(model, X, y).mean() < 0.8 and model.effective_sample_size == 4000

    model.calibrate(old, shift_weights=np.exp(1.2 * old.features["x0"]))
    assert covered(model, X, y, shift_weights=weights).mean() == pytest.approx(0.9, abs=0.04)
    assert model.effective_sample_size == pytest.approx(4000 / np.exp(1.2**2), rel=0.3)
    with pytest.raises(InputError, match="shift weights"):
        model.interval(new)

    model.calibrate(old, unlabelled=Rows.from_arrays(fanning(2000, 3, shift=1.2)[0]))
    save_model(model, tmp_path / "model.pt")
    model = load_model(tmp_path / "model.pt")
    assert covered(model, X, y).mean() == pytest.approx(0.9, abs=0.04)
    assert model.region(new).contains(torch.tensor(y)).double().mean() == pytest.approx(0.9, abs=0.04)
    assert model.unbounded_share(new) == model.interval(new)[1].isinf().double().mean() < 0.05


def test_a_failed_calibration_changes_nothing(train):
    X, y, _ = fanning(300, 0)
    model, rows = train("gaussian", X, y), Rows.from_arrays(X, y)
    before = model.interval(rows)
    for arguments in ({"coverage": 0.999}, {"coverage": 0.5, "shift_weights": -np.ones(300)}):
        with pytest.raises(InputError):
            model.calibrate(rows, **arguments)
    assert model.coverage == 0.9 and torch.equal(model.interval(rows)[0], before[0])


@pytest.mark.parametrize("method", ["censored_gaussian", "aft", "weibull_aft", "censored_quantile"])
def test_right_censoring_gives_a_valid_lower_bound(train, method):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(5000, 1))
    times, ends = 100 * np.exp(0.3 * X[:, 0]) * rng.weibull(3, 5000), rng.exponential(400, 5000)
    model = train(method, X[:3000], np.minimum(times, ends)[:3000], {"event": (times <= ends)[:3000]})
    lower, upper = (end[:, 0].numpy() for end in model.interval(Rows.from_arrays(X[3000:])))
    assert model.censored and np.isposinf(upper).all() and np.median(lower) > 10
    assert (lower <= times[3000:]).mean() >= 0.9
    if method == "weibull_aft":
        curve = model.survival(Rows.from_arrays([[0.0]]), [0, 50, 100, 150])[0, :, 0]
        np.testing.assert_allclose(curve, np.exp(-(np.array([0, 0.5, 1, 1.5]) ** 3)), atol=0.03)


def test_quantile_levels_follow_the_coverage(train):
    X, y, _ = fanning(1000, 0)
    model, rows = train("quantile", X, y, coverage=0.98, calibration="none"), Rows.from_arrays(X)
    assert model.predict(rows).levels == (0.01, 0.25, 0.5, 0.75, 0.99)
    assert covered(model, X, y).mean() == pytest.approx(0.98, abs=0.015)
    with pytest.raises(InputError, match=r"span 0\.01 to 0\.99"):
        model.quantiles(rows, [0.001])


@pytest.mark.parametrize("method", ["tukey", "expectile"])
def test_without_calibration_a_point_method_leaves_its_intervals_empty(train, method):
    X, y, _ = fanning(100, 0)
    model, rows = train(method, X, y, calibration="none"), Rows.from_arrays(X)
    table = prediction_table(model, rows)
    assert table["y_prediction"].notna().all() and table[["y_lower", "y_upper"]].isna().all(axis=None)
    with pytest.raises(InputError, match="calibration=auto"):
        model.interval(rows)


def test_the_middle_expectile_is_the_mean_and_no_quantile(train):
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(2000, 1)), rng.exponential(size=2000)
    model, rows = train("expectile", X, y), Rows.from_arrays([[0.0]])
    assert model.expectiles(rows, [0.5]).item() == pytest.approx(1, abs=0.07)
    with pytest.raises(InputError, match="not quantiles"):
        model.quantiles(rows, [0.5])


@pytest.mark.parametrize(
    ("method", "calibration", "roles", "message"),
    [
        ("mse", "cti", {}, "predicts no distribution"),
        ("quantile", "ellipsoid", {}, "predicts no distribution"),
        ("huber", "cqr", {}, "predicts no quantiles"),
        ("gaussian", "sls", {}, "no mixture"),
        ("gamma", "ellipsoid", {}, "would leave"),
        ("aft", "cti", {"event": np.arange(400) % 2}, "censored rows"),
        ("aft", "auto", {"event": np.zeros(400)}, "right-censored in every training row"),
        ("mdn", "auto", {"event": np.arange(400) % 2}, "would ignore the censoring.*weibull_aft"),
        ("mse", "mondrian", {}, "each row's group"),
        ("mse", "mondrian", {"groups": np.arange(400) % 50}, "needs 9 rows, but even the largest group"),
        ("mse", "pit", {}, "needs a distribution"),
        ("gamma", "variance_scaling", {}, "below 0"),
        ("simex", "auto", {}, "dataset.x_error"),
        ("propensity_weighted", "auto", {}, "dataset.propensity"),
    ],
)
def test_senseless_pairs_are_refused_before_training(train, method, calibration, roles, message, monkeypatch):
    monkeypatch.setattr("torchregress.methods.setup.fit_start", pytest.fail)
    X, y, _ = fanning(400, 0)
    with pytest.raises(InputError, match=message):
        train(method, X, np.abs(y), roles, calibration=calibration)


@pytest.mark.parametrize(
    ("method", "value"), [("poisson", -1), ("poisson", 0.5), ("gamma", 0), ("tweedie", -2)]
)
def test_a_target_outside_the_support_is_named(train, method, value):
    y = 1.0 + np.arange(100) % 5
    y[[41, 70]] = value
    with pytest.raises(InputError, match=f"'y' is {value} in row 42"):
        train(method, np.arange(100.0)[:, None], y)
