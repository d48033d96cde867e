"""Importances, partial effects and cross-validated runs."""

import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from sklearn.inspection import permutation_importance

from examples import explain
from torchregress import Regressor
from torchregress._utils.errors import InputError
from torchregress.cli import cross_validation, main
from torchregress.report.importances import Shuffler, leading_importances
from torchregress.tables import Rows, folds

LINEAR = {"backbone": "linear", "method.members": 1}


@pytest.fixture
def table():
    """Columns of every kind, and a linear predictor."""
    rng, n = np.random.default_rng(0), 600
    X = pd.DataFrame({"a": rng.normal(size=n), "b": rng.normal(size=n), "one": 1.0})
    X["town"], X["day"] = rng.choice(["$x$", "<b>"], n), pd.to_datetime(rng.integers(0, 5, n), unit="D")
    return X.assign(b=X["b"].mask(X.index % 50 == 0)), (X["a"] + (X["town"] == "<b>")).to_numpy(), rng


def test_the_example_puts_the_noisy_column_first_under_spread_alone():
    importances, weather = explain.main()
    assert importances.idxmax().tolist() == ["km", "weather"]
    assert abs(importances.loc["weather", "location"]) < 0.01 and importances.loc["kg"].abs().max() < 0.02
    # Half of the rows swap their scale, and then lose (3 + 1/3) / 2 - 1 on average.
    assert importances.loc["weather", "spread"] == pytest.approx(1 / 3, abs=0.1)
    np.testing.assert_allclose(weather["upper"] - weather["lower"], 2 * 1.645 * np.array([3, 9]), rtol=0.2)


def test_the_location_is_scikit_learns_and_the_effect_is_the_slope(table):
    X, mean, rng = table
    y = 100 * rng.normal(mean)
    model = Regressor("gaussian", options=LINEAR).fit(X, y)
    found = model.feature_importances(X, y)
    peer = permutation_importance(model, X, y, n_repeats=8, random_state=0).importances_mean
    assert found.index.tolist() == list(X) and found["spread"].abs().max() < 1e-6
    np.testing.assert_allclose(found["location"], peer, atol=0.05)
    effect, slopes = model.partial_effect(X, "A"), model.coefficients_["y"]
    np.testing.assert_allclose(np.diff(effect["prediction"]) / np.diff(effect.index), slopes["a"], rtol=1e-3)
    assert (effect["lower"] < effect["prediction"]).all() and model.partial_effect(
        X, "day"
    ).index.is_monotonic_increasing
    with pytest.raises(InputError, match="constant"):
        model.partial_effect(X, "one")


@pytest.mark.parametrize(
    "method",
    ["mse", "quantile", "student_t", "flow", "poisson", "aft", "censored_quantile", "functional_eiv"],
)
def test_every_kind_of_prediction_is_explained(table, method, tmp_path):
    X, mean, rng = table
    y = np.exp(rng.normal(mean, 0.3) / 2)
    roles = {
        "poisson": {"exposure": rng.uniform(0.9, 1.1, len(X))},
        "aft": {"event": y < 2},
        "censored_quantile": {"event": y < 2},
        "functional_eiv": {"x_error": {"a": rng.uniform(0, 0.1, len(X))}},
    }.get(method, {})
    y = np.minimum(y, 2) if "event" in roles else rng.poisson(20 * y) if "exposure" in roles else y
    model = Regressor(method, options={"trainer.max_epochs": 0, "method.members": 1}).fit(X, y, **roles)
    found = model.feature_importances(X, y, **roles)
    assert np.isfinite(found).all(axis=None) and found["location"].nlargest(2).index.tolist() == ["a", "town"]
    if method in ("quantile", "aft"):
        model.report(X, y, tmp_path / "report.html", **roles)
        assert "Partial effects" in (tmp_path / "report.html").read_text("utf-8")


def test_groups_of_columns_lead_to_the_few_that_matter():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(500, 60))
    y = np.column_stack([X[:, 7], X[:, 41]]) + 0.1 * rng.normal(size=(500, 2))
    model = Regressor("mse", options=LINEAR).fit(X, y)
    found = leading_importances(Shuffler(model.model_, Rows.from_arrays(X, y), 200), 8)
    assert len(found) <= 8 and set(found["location"].nlargest(2).index) == {"x7", "x41"}
    assert model.partial_effect(X, "x41")["y1", "prediction"].is_monotonic_increasing


@settings(max_examples=20, derandomize=True, deadline=None)
@given(st.integers(2, 5), st.integers(0, 1000), st.sampled_from(["rows", "groups", "time"]))
def test_folds_test_each_row_once_and_leak_neither_groups_nor_the_future(count, seed, kind):
    rng = np.random.default_rng(seed)
    rows = Rows.from_arrays(rng.normal(size=(200, 1)), rng.normal(size=200))
    rows.group = rng.integers(0, 25, 200).astype(str).astype(object) if kind == "groups" else None
    rows.time = rng.integers(0, 40, 200).astype(float) if kind == "time" else None
    pairs = [(each[each.split == "train"], each[each.split == "test"]) for each in folds(rows, count, seed)]
    tested = np.concatenate([test.features.index for _, test in pairs])
    assert len(pairs) == count and len(set(tested)) == len(tested) and (kind == "time" or len(tested) == 200)
    for train, test in pairs:
        assert kind != "groups" or not set(train.group) & set(test.group)
        assert kind != "time" or train.time.max() < test.time.min()


def test_a_run_reports_its_folds_and_resumes_between_them(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    X, y = explain.deliveries(300, np.random.default_rng(0))
    X.assign(minutes=y).to_csv("trips.csv", index=False)
    fits, fit = [], cross_validation.fit

    def interrupted_once(config, rows):
        fits.append(rows)
        if len(fits) == 2:
            raise KeyboardInterrupt
        return fit(config, rows)

    monkeypatch.setattr(cross_validation, "fit", interrupted_once)
    data = ["dataset=table", "dataset.path=trips.csv", "dataset.target=minutes"]
    with pytest.raises(SystemExit):
        main(["train", *data, "method=gaussian", "backbone=linear", "trainer.cv=3", "output_dir=run"])
    main(["train", "resume=run"])
    figures, each = (
        json.loads((tmp_path / "run" / name).read_text()) for name in ("metrics.json", "folds.json")
    )
    assert len(fits) == 4 and [fold["n_test"] for fold in each] == [100] * 3
    assert figures["cv_rmse_sem"] == pytest.approx(stats.sem([fold["rmse"] for fold in each]))
    assert (
        figures["cv_rmse"] == pytest.approx(45**0.5, rel=0.15) and "over 3 folds" in capsys.readouterr().out
    )
    with pytest.raises(InputError, match="cross_validate"):
        Regressor(options={"trainer.cv": 3}).fit(X, y)
