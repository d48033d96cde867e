"""What real tables do to the default method."""

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from torchregress import Regressor, load
from torchregress._utils.errors import InputError
from torchregress.model.targets import Limits
from torchregress.tables import Encoder, Rows, split_rows

QUICK = {"trainer.max_epochs": 0, "method.members": 1}


@pytest.fixture
def data():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(1500, 2))
    return X, X[:, 0] + rng.normal(size=1500), rng


def split(X, y):
    rows = Rows.from_arrays(X, y)
    return split_rows(rows, coverage=0.9, test_fraction=0.2, validation_fraction=0.1, folds=4, seed=0)


def test_copies_of_a_row_stay_in_one_part(data):
    X, y, rng = data
    source = rng.integers(200, size=1000)
    parts = split(X[source], y[source])
    sets = [parts.calibration, parts.test, *(parts.train[parts.fold == k] for k in range(-1, parts.n_folds))]
    assert sum(len(set(source[rows])) for rows in sets) == len(set(source))
    assert "copies" in parts.notes[0]


@pytest.mark.parametrize("rate", [0.05, 3])
def test_rows_that_repeat_by_chance_are_split_as_any_others(data, rate):
    X, y, rng = data
    parts = split(rng.integers(100, size=(1500, 1)), rng.poisson(rate, 1500))
    assert not parts.notes and parts.test.tolist() == split(X, y).test.tolist()


def test_ratings_get_whole_intervals_that_cover(data):
    X, y, _ = data
    y = (y + 3).round().clip(1, 5)
    model = Regressor(options=QUICK).fit(X[:1000], y[:1000]).calibrate(X[1000:], y[1000:])
    lower, upper = model.predict_interval(X[1000:])
    assert not (lower % 1).any() and not (upper % 1).any()
    assert 0.9 <= np.mean((lower <= y[1000:]) & (y[1000:] <= upper)) < 0.91


def test_a_target_stays_non_negative_until_calibration_shows_otherwise(data, tmp_path):
    X, y, _ = data
    model = Regressor("gaussian", options=QUICK).fit(X[:500], np.abs(y[:500] + 1))
    model.save(tmp_path / "model.pt")
    model = load(tmp_path / "model.pt")
    assert model.predict_interval(X)[0].min() == 0 == model.predict(10 * X).min()
    assert model.calibrate(X[500:], y[500:]).predict_interval(X)[0].min() < 0


@settings(max_examples=100, deadline=None, derandomize=True)
@given(st.floats(-9, 9), st.floats(0, 9), st.integers(0, 9))
def test_limits_never_lose_a_target_that_keeps_to_them(start, width, y):
    ends = torch.tensor([[[start]], [[start + width]]], dtype=torch.float64)
    limits = Limits(1)
    limits.fit({"y": torch.arange(100.0).double()[:, None] % 10}, inferred=True, extrapolates=False)
    lower, upper = limits.interval(*ends)
    assert 0 <= lower <= upper and (lower <= y <= upper or not start <= y <= start + width)


def test_ids_are_not_used_and_codes_are_categories(data):
    *_, rng = data
    table = pd.DataFrame({"Order ID": range(200), "shopId": rng.integers(5, size=200), "day": range(200)})
    encoder = Encoder.fit(table.assign(acid=rng.integers(5, size=200)))
    assert encoder.numbers == ["day", "acid"] and list(encoder.categories) == ["shopId"]


def test_training_rows_do_not_calibrate(data):
    X, y, _ = data
    model = Regressor("gaussian", options=QUICK).fit(X[:1000], y[:1000])
    for rows in (slice(None), slice(200)):
        with pytest.raises(InputError, match="trained the model"):
            model.calibrate(X[rows], y[rows])
    assert model.calibrate(X[1000:], y[1000:]).effective_sample_size_ == pytest.approx(500)


def test_rows_that_repeat_by_chance_do_calibrate(data):
    *_, rng = data
    X, y = rng.integers(30, size=(1000, 1)), rng.poisson(3, 1000)
    model = Regressor("poisson", options=QUICK).fit(X[:500], y[:500])
    assert model.calibrate(X[500:], y[500:]).effective_sample_size_ == pytest.approx(500)
