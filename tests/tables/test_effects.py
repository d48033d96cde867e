"""The shrunken effects of columns with many labels."""

import numpy as np
import pandas as pd
import pytest

from torchregress import Regressor, load
from torchregress.data import RegressionDataModule
from torchregress.tables import Encoder, Rows
from torchregress.tables.effects import with_effects


def shops(n, labels, spread, seed=0):
    rng = np.random.default_rng(seed)
    effects, codes = np.random.default_rng(9).normal(scale=spread, size=labels), rng.integers(labels, size=n)
    x = pd.DataFrame({"size": rng.normal(size=n), "shop": [f"shop {code}" for code in codes]})
    return x, x["size"].to_numpy() + effects[codes] + rng.normal(size=n), effects[codes]


def encoded(x, y, **roles):
    return with_effects(Encoder.fit(x), Rows.from_arrays(x, y, **roles))


def test_effects_are_the_best_linear_unbiased_predictors():
    x, y, _ = shops(6000, 1000, 0.7)
    encoder, _ = encoded(x, y)
    residuals = pd.Series(y - x["size"]).groupby(x["shop"])
    expected = residuals.transform("sum") / (residuals.transform("size") + 1 / 0.7**2)
    found = encoder.transform(x)[:, encoder.names.index("shop effect 1")]
    assert np.corrcoef(found, expected)[0, 1] > 0.98
    assert encoder.n_outputs < 40


def test_a_training_rows_effect_does_not_know_its_target():
    x, y, _ = shops(3000, 1000, 0.7)
    noise = y - x["size"].to_numpy() - shops(3000, 1000, 0.7)[2]
    data = RegressionDataModule(Rows.from_arrays(x, y), test_fraction=0, calibrate=False)
    column = data.encoder.names.index("shop effect 1")
    assert abs(np.corrcoef(data.seen["x"][:, column], noise)[0, 1]) < 0.06
    assert np.corrcoef(data.encoder.transform(x)[:, column], noise)[0, 1] > 0.3


def test_labels_that_mean_nothing_get_next_to_no_effect():
    x, y, _ = shops(5000, 500, 0)
    # The plain means of eight rows would have a spread of 1 / √8, and are scaled by at most 5.
    assert encoded(x, y)[1][:, 0].std() < 5 / 8**0.5 / 6


def test_a_rate_is_not_mistaken_for_its_exposure():
    x, _, _ = shops(5000, 100, 0)
    exposure = 1 + 9.0 * (x["shop"].str[-1] < "5").to_numpy()
    encoder, _ = encoded(x, np.random.default_rng(0).poisson(20 * exposure), exposure=exposure)
    assert np.abs(encoder.transform(x)[:, -2]).mean() < 0.15


def test_thousands_of_labels_are_predicted_and_reloaded(tmp_path):
    (x, y, _), (new, _, effects) = shops(12_000, 2000, 1), shops(2000, 2000, 1, seed=1)
    Regressor("mse", options={"trainer.max_epochs": 0}).fit(x, y).save(tmp_path / "model.pt")
    model = load(tmp_path / "model.pt")
    # With about five rows a label, the best that can be done is 1 / √6.
    assert np.sqrt(np.mean((model.predict(new) - new["size"] - effects) ** 2)) < 0.53
    with pytest.warns(UserWarning, match="unlike"):
        assert model.predict(pd.DataFrame({"size": [0.0], "shop": ["new"]})) == pytest.approx(0, abs=0.3)
