"""Exposure, errors and censoring, from training through to the commands."""

import numpy as np
import pandas as pd
import pytest

from torchregress import Regressor, load
from torchregress._utils.errors import InputError
from torchregress.cli import main

QUICK = "trainer.max_epochs=0 method.members=1"


@pytest.fixture(autouse=True)
def new(tmp_path, monkeypatch):
    """The rows of new.csv. Others like them are in old.csv."""
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(700, 2)), columns=["a", "b"])
    table["years"], table["a_err"], table["b_err"] = rng.uniform([0.5, 0.1, 0], [2, 1, 0.1], (700, 3)).T
    table["claims"] = rng.poisson(3 * table.years * np.exp(0.5 * table.a))
    table["y"] = 2 * (table.a + table.a_err * rng.normal(size=700)) + 0.2 * rng.normal(size=700)
    table[:300].to_csv("old.csv", index=False)
    table[300:].to_csv("new.csv", index=False)
    return table[300:]


def run(line):
    main(line.split())


def train(settings, folder="run"):
    run(f"train dataset.path=old.csv dataset.features=[a,b] {QUICK} output_dir={folder} {settings}")


def predict(options="", model="run/model.pt", source="new.csv"):
    run(f"predict model={model} input={source} output=out.csv {options}")
    return pd.read_csv("out.csv")


def test_exposure(new, capsys):
    train("method=poisson dataset.target=claims dataset.exposure=years")
    assert "add up to" in capsys.readouterr().out
    counts = predict().claims_prediction
    new[["a", "b"]].to_csv("quotes.csv", index=False)
    rates = predict("exposure=1", source="quotes.csv").claims_prediction
    np.testing.assert_allclose(counts, rates * new.years.to_numpy(), 1e-5)
    np.testing.assert_allclose(load("run/model.pt").predict(new, exposure=1), rates, 1e-5)
    with pytest.raises(SystemExit, match="exposure=1 for a rate"):
        predict(source="quotes.csv")
    run("calibrate model=run/model.pt input=new.csv output=half.pt coverage=0.5")
    assert predict(model="half.pt").in_region.mean() == pytest.approx(0.5, abs=0.05)


def test_errors_in_the_features(new):
    train("method=functional_eiv dataset.target=y dataset.x_error={a:a_err,b:b_err}")
    run("calibrate model=run/model.pt input=new.csv output=half.pt coverage=0.5")
    out, model = predict(model="half.pt"), load("half.pt")
    assert out.in_region.mean() == pytest.approx(0.5, abs=0.01)
    assert np.corrcoef(out.y_upper - out.y_lower, new.a_err)[0, 1] > 0.9
    lower, _ = model.predict_interval(new[["a", "b"]], x_error=new[["b_err", "a_err"]])
    np.testing.assert_allclose(lower, out.y_lower, atol=1e-5)
    assert (model.predict_interval(new, x_error=0)[0] > lower).all()


def test_compare(capsys):
    for method in ("mse", "gaussian"):
        train(f"method={method} dataset.target=y", f"runs/{method}")
    capsys.readouterr()
    run("compare runs output=page.html")
    assert {"mse", "gaussian", "page.html"} <= set(capsys.readouterr().out.split())


def test_a_role_without_its_prefix_is_named():
    with pytest.raises(SystemExit, match=r"Did you mean 'dataset\.target'"):
        train("target=y")


def test_censoring_is_neither_a_feature_nor_forgotten(new):
    model, seen = (
        Regressor("censored_gaussian", options={"trainer.max_epochs": 0}),
        new.y.lt(1).rename("seen"),
    )
    with pytest.raises(InputError, match="'seen' is both event and a feature"):
        model.fit(new[["a"]].assign(seen=seen), new.y, event=seen)
    with pytest.raises(InputError, match="'y' is both y and a feature"):
        model.fit(new, new.y)
    with pytest.raises(InputError, match=r"table\['seen'\]"):
        model.fit(new[["a"]], new.y, event="seen")
    model.fit(new[["a"]], new.y.clip(upper=1), event=seen)
    with pytest.raises(InputError, match="give event"):
        model.calibrate(new[["b"]].to_numpy(), new.y)
