import json

import numpy as np
import pandas as pd
import pytest
from scipy.stats import skew, zscore

from torchregress.errors import InputError
from torchregress.tables import Encoder

rng = np.random.default_rng(0)
NUMBERS = pd.DataFrame({"normal": rng.normal(size=500), "flat": rng.random(500)})
NUMBERS["skewed"] = rng.lognormal(0, 2, 500)
MIXED = NUMBERS.assign(
    gappy=NUMBERS.normal.where(rng.random(500) < 0.8) ** 2,
    town=rng.choice(["a", "b", "c"], 500),
    flag=rng.random(500) < 0.5,
    day=pd.date_range("2020-01-01", periods=500),
    name=[f"n{i}" for i in range(500)],
    same=1,
)


def test_only_long_tails_are_warped_whatever_the_units():
    z = Encoder.fit(NUMBERS).transform(NUMBERS)
    np.testing.assert_allclose(z[:, :2], zscore(NUMBERS)[:, :2], atol=1e-6)
    assert abs(skew(z[:, 2])) < 0.5 and (np.diff(z[NUMBERS.skewed.argsort(), 2]) >= 0).all()
    moved = 1e6 * NUMBERS + 1e9
    np.testing.assert_allclose(Encoder.fit(moved).transform(moved), z, atol=1e-5)


def test_state_is_plain_and_useless_columns_are_not_needed():
    encoder = Encoder.fit(MIXED)
    copy = Encoder.from_state(json.loads(json.dumps(encoder.state())))
    other = MIXED.drop(columns=["name", "same"]).assign(flag=MIXED.flag * 1, day=MIXED.day.astype(str))
    np.testing.assert_array_equal(copy.transform(other), encoder.transform(MIXED))
    assert "nearly every row" in copy.readings["name"] and "day sin(week)" in copy.names


def test_wild_and_unseen_values_are_tamed_and_flagged():
    encoder = Encoder.fit(MIXED)
    new = MIXED[:3].assign(normal=[0, 1e200, 0], town=["A ", "a", "z"])
    assert encoder.far_outside(new).tolist() == [False, True, True]
    cells = encoder.unfamiliar(new)
    assert [cells.columns[row].tolist() for row in cells.to_numpy()] == [[], ["normal"], ["town"]]
    assert np.abs(encoder.transform(new)).max() < 10


def test_coefficients_are_in_the_users_units():
    table = MIXED[["skewed", "gappy", "town"]]
    y = 1 + 2 * table.skewed + (3 * table.gappy).fillna(7) - 4 * (table.town == "c")
    encoder = Encoder.fit(table, linear=True)
    fitted = np.linalg.lstsq(np.c_[encoder.transform(table), np.ones(500)], y.to_frame())[0]
    found = {name: value.item() for name, value in encoder.coefficients(fitted[:-1], fitted[-1]).items()}
    truth = {"intercept": 1, "skewed": 2, "gappy": 3, "gappy is missing": 7, "town=b": 0, "town=c": -4}
    assert found == pytest.approx(truth, abs=1e-4)


def test_errors_follow_the_slope():
    encoder, step = Encoder.fit(NUMBERS), 1e-3 * NUMBERS.abs() + 1e-4
    change = (encoder.transform(NUMBERS + step) - encoder.transform(NUMBERS - step)) / 2
    np.testing.assert_allclose(encoder.transform_error(NUMBERS, step), change, rtol=0.01)


def test_limits():
    with pytest.raises(InputError, match="10,001 features"):
        Encoder.fit(pd.DataFrame(np.zeros((2, 10_001))))
    with pytest.raises(InputError, match="20,001 categories"):
        Encoder.fit(pd.DataFrame({"a": [f"c{i}" for i in range(20_001)] * 2}))


def test_numbers_that_do_not_go_together_are_flagged():
    bands = pd.DataFrame(rng.normal(18, 1, (6000, 1)) + rng.normal(0, 0.05, (6000, 3)), columns=list("gri"))
    bands.loc[0] = [19, 17, 19]
    bands.loc[1::50, "i"] = np.nan
    state = json.loads(json.dumps(Encoder.fit(bands[:3000]).state()))
    encoder = Encoder.from_state(state)
    assert not encoder.far_outside(bands[3000:]).any()
    assert encoder.far_outside(bands[:2]).tolist() == [True, False]
    assert encoder.unfamiliar(bands[:1]).iloc[0].to_dict() == {"g": False, "r": True, "i": False}
    del state["envelope"]
    assert not Encoder.from_state(state).far_outside(bands[:2]).any()


@pytest.mark.parametrize(("n", "judged"), [(100, 10), (1000, 64)])
def test_the_joint_test_is_bounded_and_quiet_on_wide_tables(n, judged):
    table = pd.DataFrame(rng.random((2 * n, 200)))
    encoder = Encoder.fit(table[:n])
    assert len(encoder.envelope.columns) == judged and not encoder.far_outside(table[n:]).any()


def test_a_table_with_no_useful_column_is_never_unfamiliar():
    table = pd.DataFrame({"same": [1, 1, 1]})
    assert Encoder.fit(table).far_outside(table + 1).tolist() == [False] * 3
