import json
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import skew, zscore

from torchregress._utils.errors import InputError
from torchregress.model.migrations import _upgrade_encoder
from torchregress.tables import Encoder
from torchregress.tables.parsing import parse_outcomes
from torchregress.tables.rows import as_parts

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


def numbers_read(trained, new):
    """What an encoder that was fitted to one table's text makes of another's first column."""
    encoder = Encoder.fit(pd.DataFrame(trained), linear=True)
    encoder = Encoder.from_state(json.loads(json.dumps(encoder.state())))
    z, scaler = encoder.transform(pd.DataFrame(new))[:, 0].astype(float), encoder.scaler
    return z * scaler.spread[0] + scaler.centre[0] + scaler.anchor[0]


GERMAN = {"km": ["1.500", "80.000", "200.000"], "price": ["1,5", "2,25", "7"]}


@pytest.mark.parametrize(
    ("trained", "new", "expected"),
    [
        (GERMAN, {"km": ["150.000"], "price": ["2"]}, [150_000]),
        (GERMAN, {"km": ["9.150.000", "1.000"], "price": ["2", "2"]}, [9_150_000, 1000]),
        (GERMAN, {"km": ["150000.5"], "price": ["2"]}, [150_000.5]),
        (GERMAN, {"km": ["950.125"], "price": ["2.5"]}, [950.125]),
        (GERMAN, {"km": [950.125], "price": [2]}, [950.125]),
        (GERMAN, {"km": [Decimal("950.125")], "price": [2]}, [950.125]),
        (GERMAN, {"km": [950.125, "n/a"], "price": [2, 2]}, [950.125, 80_000]),
        (GERMAN | {"km": ["15", "500", "990"]}, {"km": ["1.050"], "price": ["2"]}, [1050]),
        (GERMAN | {"km": ["15", "500", "990"]}, {"km": ["25.000"], "price": ["2,5"]}, [25_000]),
        (
            GERMAN | {"km": ["15", "500", "990"]},
            {"km": ["25.000", "70", "80"], "price": ["2"] * 3},
            [25_000, 70, 80],
        ),
        ({"x": ["0,5", "2,125", "3"]}, {"x": ["1.234"]}, [1.234]),
        ({"x": ["0.5", "2.125", "3"]}, {"x": ["1,234"]}, [1.234]),
        ({"x": ["1,000.5", "2,500", "3"]}, {"x": ["1,234"]}, [1234]),
        ({"x": ["100000", "900000", "400000"]}, {"x": ["250.000"]}, [250_000]),
        ({"day": ["25/01/1970", "26/01/1970"]}, {"day": ["01/02/1970"]}, [31]),
        ({"day": ["01/25/1970", "01/26/1970"]}, {"day": ["01/02/1970"]}, [1]),
        ({"day": ["25/01/1970", "26/01/1970"]}, {"day": ["01/02/1970", "01/13/1970"]}, [1, 12]),
    ],
)
def test_new_text_is_read_as_in_training_unless_it_plainly_differs(trained, new, expected):
    np.testing.assert_allclose(numbers_read(trained, new), expected, rtol=2e-5)


@pytest.mark.parametrize("days", [["1970-01-25", "1970-01-26"], ["25.01.1970", "26.01.1970"]])
def test_what_training_did_not_show_is_still_ambiguous(days):
    with pytest.raises(InputError, match="ambiguous"):
        numbers_read({"day": days}, {"day": ["01/02/1970"]})


def test_a_duration_is_not_taken_for_a_plain_number():
    assert numbers_read({"x": ["1 days", "3 days"]}, {"x": pd.to_timedelta(["2h"])}) == pytest.approx(
        7200, abs=0.1
    )
    for trained in ([1, 3], ["1", "3"]):
        with pytest.raises(InputError, match="in training"):
            numbers_read({"x": trained}, {"x": ["2 days"]})


HOURS = pd.Series(pd.date_range("2023-01-01", periods=900, freq="7h", tz="America/New_York"), name="at")
TIMES = {
    "named": HOURS,
    "text": HOURS.astype(str),
    "day first": HOURS.dt.strftime("%d/%m/%Y %H:%M %z"),
    "utc": HOURS.dt.tz_convert("UTC"),
    "tokyo": HOURS.dt.tz_convert("Asia/Tokyo").astype(str),
    "naive": HOURS.dt.tz_localize(None),
}


@pytest.mark.parametrize("trained", ["named", "text", "naive"])
@pytest.mark.parametrize("new", TIMES)
def test_cycles_follow_local_time_or_the_times_are_refused(trained, new):
    encoder = Encoder.from_state(json.loads(json.dumps(Encoder.fit(TIMES[trained].to_frame()).state())))
    if (trained == "naive") != (new == "naive") or (trained == "text" and new in ("utc", "tokyo")):
        with pytest.raises(InputError, match="zone"):
            encoder.transform(TIMES[new].to_frame())
        return
    z = encoder.transform(TIMES[new].to_frame())
    np.testing.assert_allclose(
        z[:, encoder.names.index("at sin(day)")], np.sin(HOURS.dt.hour * np.pi / 12), atol=1e-5
    )
    np.testing.assert_allclose(z, encoder.transform(TIMES[trained].to_frame()), atol=1e-5)


def test_one_season_of_offsets_serves_the_other_and_utc():
    encoder = Encoder.fit(TIMES["text"][:200].to_frame())
    for times in (TIMES["text"], TIMES["utc"][:200]):
        wave = encoder.transform(times.to_frame())[:, encoder.names.index("at sin(day)")]
        np.testing.assert_allclose(wave, np.sin(HOURS.dt.hour * np.pi / 12)[: len(times)], atol=1e-5)


def test_dates_need_no_zone_but_times_need_it_in_every_row():
    days = pd.DataFrame({"at": pd.date_range("2023-01-01", periods=60, tz="Asia/Tokyo")})
    encoder = Encoder.fit(days)
    np.testing.assert_allclose(encoder.transform(days.assign(at=days["at"].dt.date)), encoder.transform(days))
    for odd in (
        TIMES["text"].mask(HOURS.index == 5, "2023-01-02 11:00"),
        HOURS.dt.strftime("%Y-%m-%d %H:%M %Z"),
    ):
        with pytest.raises(InputError, match="zone"):
            Encoder.fit(odd.to_frame())


def test_format_1_reads_times_as_utc_and_remembers_no_spelling():
    table = pd.DataFrame({"at": TIMES["utc"], "km": np.resize(["1.500.000", "80.000"], 900)})
    state = {
        name: value
        for name, value in Encoder.fit(table).state().items()
        if name not in ("clocks", "durations", "spellings")
    }
    old = Encoder.from_state(_upgrade_encoder(state))
    expected = old.transform(table.assign(at=TIMES["utc"].dt.tz_localize(None), km=150))
    np.testing.assert_allclose(
        expected[:, old.names.index("at sin(day)")], np.sin(table["at"].dt.hour * np.pi / 12), atol=1e-5
    )
    for times in ("named", "text", "tokyo"):
        np.testing.assert_allclose(
            old.transform(table.assign(at=TIMES[times], km="150.000")), expected, atol=1e-6
        )


@pytest.mark.parametrize("spellings", [("AA", "Aa", "aa"), ("mW", "MW"), ("-", "--", "+"), ("NA", "", "EU")])
@pytest.mark.parametrize("effect", ["shift", "spread"])
def test_spellings_that_mean_different_things_stay_apart(spellings, effect):
    rng = np.random.default_rng(1)
    which, x, noise = rng.integers(len(spellings), size=600), rng.normal(size=600), rng.normal(size=600)
    table = pd.DataFrame({"kind": np.array(spellings)[which], "x": x})
    table["town"] = rng.choice(["Oslo", "oslo ", "OSLO", "Bern", "bern."], 600)
    y = (
        100 * x
        + 5 * table.town.str.contains("ern")
        + (which + noise if effect == "shift" else 3**which * noise)
    )
    encoder = Encoder.from_state(Encoder.fit(table, y.to_numpy()[:, None]).state())
    assert encoder.categories["town"].levels == ["bern", "oslo"]
    assert len(np.unique(encoder.categories["kind"].positions(table.kind))) == len(spellings)
    assert not encoder.far_outside(table.assign(town="OsLo", kind=" " + table.kind)).any()


@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.integers(0, 10**6), st.sampled_from([30, 300, 3000]))
def test_random_changes_of_case_merge(seed, n):
    rng = np.random.default_rng(seed)
    which, x = rng.integers(3, size=n), rng.normal(size=n)
    cases = rng.choice([str.lower, str.upper, str.title], n)
    towns = [case(town) for case, town in zip(cases, np.array(["oslo", "bern", "rome"])[which], strict=True)]
    y = np.exp(which + x + rng.standard_t(3, n))[:, None]
    assert not Encoder.fit(pd.DataFrame({"town": towns, "x": x}), y).categories["town"].apart


@pytest.mark.parametrize("name", ["lines_of_code", "source_code", "pipe_ID", "zip"])
@pytest.mark.parametrize("highest", [50, 400, 100_000])
@pytest.mark.parametrize("shape", [lambda u: u, lambda u: (u - 0.5) ** 2])
def test_a_name_alone_discards_no_number(name, highest, shape):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({name: rng.integers(1, highest, 800), "z": rng.normal(size=800)})
    y = 10 * shape(table[name] / highest) + 5 * table.z + rng.normal(size=800)
    assert name in Encoder.fit(table, y.to_numpy()[:, None]).numbers


def test_row_ids_neither_leak_nor_harm():
    rng, rows = np.random.default_rng(0), np.arange(1000)
    y, shops = np.sort(rng.normal(size=1000)), rng.integers(40, size=1000)
    ids = {
        "id": rows,
        "order_code": 7 * rows + 10**12,
        "visit_id": rows // 2,
        "objid": rng.integers(10**17, size=1000),
    }
    table = pd.DataFrame(ids | {"sparse_id": np.cumsum(rng.integers(1, 10**6, 1000))})
    some = rng.permutation(1000)[:700]
    assert not Encoder.fit(table.iloc[some], y[some, None]).numbers
    assert not Encoder.fit(table[list(ids)].iloc[some].reset_index(drop=True), y[some, None]).numbers
    y = rng.normal(size=40)[shops] + shops / 40 + 0.1 * rng.normal(size=1000)
    assert list(Encoder.fit(pd.DataFrame({"shop_id": shops}), y[:, None]).categories) == ["shop_id"]


def test_vectors_in_cells_are_not_dropped_in_silence():
    with pytest.raises(InputError, match="'embedding' holds vectors"):
        Encoder.fit(pd.DataFrame({"embedding": list(rng.normal(size=(20, 3)))}))


def test_text_targets_are_read_with_their_features_and_remembered():
    parts = parse_outcomes(as_parts({"km": ["150.000", "80.000"]}, pd.Series(["1.500,5", "9"], name="price")))
    encoder = Encoder.fit(parts["features"])
    assert parts["target"]["price"].tolist() == [1500.5, 9] and encoder.scaler.fill.tolist() == [115_000]
    later = parse_outcomes(as_parts({"km": [1]}, pd.Series(["1.200"], name="price")), encoder.spellings)
    assert later["target"]["price"].tolist() == [1200]
