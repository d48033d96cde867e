"""Codes for missing values, missing targets and rows of weight 0, at both fronts."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from torchregress import InputError, Regressor, load
from torchregress.cli import main
from torchregress.data import streaming
from torchregress.tables import Roles, Rows
from torchregress.tables.missing import suspects, without_codes

LINEAR = {"backbone": "linear"}
CODED = LINEAR | {"dataset.missing": [-200]}
TRAIN = "train dataset.path=rows.csv method=gaussian backbone=linear trainer.test_fraction=0 output_dir=run"


@pytest.fixture(autouse=True)
def table(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 10, 400).round(3)
    return pd.DataFrame({"x": x, "y": (5 + 2 * x + 0.1 * rng.normal(size=400)).round(3)})


def spoiled(table, value):
    return table.assign(
        x=table.x.mask(table.index % 9 == 0, value), y=table.y.mask(table.index % 7 == 0, value)
    )


def fitted(table, options=LINEAR, **roles):
    return Regressor("gaussian", options=options).fit(table[["x"]], table.y, **roles)


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([-9, -9, 0, 500], [-9]),
        ([-8, -8, 0, 500], []),
        ([-9, -9, -1, 500], []),
        ([-200, 3, 4], []),
        ([-200.5, -200.5, 3, 4], []),
        ([-1, -1, 30, 40], [-1]),
        ([-999, -999, -20, 35], [-999]),
        ([0, 40, 99, 99], [99]),
        ([0, 50, 99, 99], []),
        ([1, 2, 5000, 5000], []),
        ([-99, -99, 1, 2, 9999, 9999, np.nan, np.inf], [-99, 9999]),
        ([99, 99], []),
        ([np.nan], []),
    ],
)
def test_suspects(values, expected):
    assert suspects(np.array(values, float)) == expected


def by_definition(values):
    for value in sorted(set(values)):
        others = [other for other in values if other != value]
        lone = value <= -9 and all(other >= 0 for other in others)
        far = others and min(abs(other - value) for other in others) > max(others) - min(others)
        if values.count(value) > 1 and (lone or (far and (value < 0 or value in (9, 99, 999)))):
            yield value


@settings(max_examples=100, deadline=None, derandomize=True)
@given(st.lists(st.sampled_from([-999, -9, -1, 0, 1, 2, 3, 9, 60, 99, 500, 999]), min_size=1, max_size=10))
def test_a_table_in_batches_has_the_suspects_of_the_definition(values):
    expected = list(by_definition(values))
    assert suspects(np.array(values, float)) == expected
    table = pd.DataFrame({"x": values, "y": 0.5})
    notes = Roles(target="y").screen([table[:3], table[3:]])
    assert [int(note.split()[0]) for note in notes] == expected


def test_codes_are_found_in_every_type_of_column():
    table = pd.DataFrame(
        {
            "single": np.float32([-999.9, 1]),
            "long": [-200, 2**60 + 1],
            "text": ["-200,0", "1,5"],
            "label": ["-200", "red"],
            "category": pd.Categorical([-200, 3]),
        }
    )
    before, result = table.copy(), without_codes(table, [-200, -999.9])
    assert result.iloc[0].isna().all() and result.iloc[1].tolist() == table.iloc[1].tolist()
    assert table.equals(before)


@pytest.mark.parametrize("missing", ["-200", ["n/a"], [np.nan], [True], {"y": -200}])
def test_codes_must_be_numbers(table, missing):
    with pytest.raises(InputError, match=r"dataset\.missing takes"):
        fitted(table, {"dataset.missing": missing})


def test_a_suspect_stops_a_target_and_is_noted_in_a_feature(table):
    coded = spoiled(table, -200)
    with pytest.raises(InputError, match=r"'y' repeats -200.*dataset\.missing=\[-200\]"):
        fitted(coded)
    with pytest.raises(InputError, match="repeats -200"):
        fitted(table[:200]).calibrate(table[["x"]][200:], coded.y[200:])
    assert any("-200 in 'x'" in note for note in fitted(table.assign(x=coded.x)).notes_)
    real = fitted(coded, LINEAR | {"dataset.missing": []})
    assert real.predict(coded[["x"]]).mean() < 0 and not any("-200" in note for note in real.notes_)
    assert len(Rows.from_arrays(coded[["x"]], coded.y)) == 400


def test_declared_codes_are_missing_values_in_python(table):
    coded, empty = spoiled(table, -200), spoiled(table, np.nan)
    fitted(coded[:200], CODED).save("model.pt")
    model = load("model.pt").calibrate(coded[["x"]][200:], coded.y[200:])
    with pytest.warns(UserWarning, match="Left out 29 rows"):
        peer = fitted(empty[:200]).calibrate(empty[["x"]][200:], empty.y[200:])
    np.testing.assert_array_equal(model.predict_interval(coded[["x"]]), peer.predict_interval(empty[["x"]]))
    assert not model.far_outside(coded[["x"]]).any()
    assert model.score(table[["x"]], coded.y) > 0.999


def test_declared_codes_are_missing_values_in_the_commands(table):
    spoiled(table[:200], -200).to_csv("rows.csv", index=False)
    with pytest.raises(SystemExit, match=r"dataset\.missing=\[-200\]"):
        main(f"{TRAIN} dataset.target=y".split())
    main(f"{TRAIN}2 dataset.target=y dataset.missing=[-200]".split())
    results = []
    for name, value in (("coded", -200), ("empty", np.nan)):
        spoiled(table[200:], value).to_csv(f"{name}.csv", index_label="nr")
        main(f"calibrate model=run2/model.pt input={name}.csv output={name}.pt".split())
        main(f"predict model={name}.pt input={name}.csv output={name}_out.csv".split())
        results.append(pd.read_csv(f"{name}_out.csv"))
    pd.testing.assert_frame_equal(*results)


def test_the_targets_of_new_rows_lose_their_codes_and_weightless_rows():
    table = pd.DataFrame({"y": ["1", "-200", "junk"], "w": [1, 2, 0]})
    y = Roles(target="y", weight="w", missing=[-200]).select_targets(table)
    np.testing.assert_array_equal(y, [[1], [np.nan], [np.nan]])


def test_both_fronts_say_which_rows_lack_one_of_two_targets(table):
    table["z"] = -table.y - table.index % 3
    table.loc[:9, "y"] = table.loc[6:19, "z"] = np.nan
    notes = Roles(target=["y", "z"]).select(table).notes
    assert notes == ["Left out 4 of 400 rows, which have no target."]
    assert "16 of 400 rows, which have only" in Roles(target=["y", "z"]).select(table, complete=True).notes[1]
    with pytest.warns(UserWarning, match="Left out 4 rows"):
        model = Regressor("gaussian", options=LINEAR).fit(table[["x"]], table[["y", "z"]])
    assert set(notes) <= set(model.notes_)


@pytest.fixture
def junk(table):
    """The table, with weightless rows of junk among its own."""
    extra = pd.DataFrame({"x": [1e9, np.inf, None, 3] * 10, "y": [-999, None, np.inf, -999] * 10, "w": 0})
    return pd.concat([table.assign(w=1), extra.set_axis(np.arange(40) * 10)]).sort_index(kind="stable")


@pytest.mark.parametrize("method", ["mdn", "quantile", "gamma"])
def test_rows_of_weight_zero_are_absent_in_python(table, junk, method):
    def use(rows, weights):
        model = Regressor(method, options={"trainer.max_epochs": 1, "method.members": 1})
        half = rows.index < 200
        model.fit(rows[["x"]][half], rows.y[half], weights[half])
        new = rows[["x"]][~half], rows.y[~half]
        model.calibrate(*new, sample_weight=weights[~half], shift_weights=1 + rows.index[~half] % 2)
        intervals = model.predict_interval(table[["x"]], shift_weights=np.ones(400))
        return *np.ravel(intervals), model.score(*new, weights[~half])

    assert use(junk, junk.w.to_numpy()) == use(table, np.ones(400))


def test_rows_of_weight_zero_are_absent_from_a_file_and_a_report(table, junk):
    junk.astype({"y": object}).fillna({"y": "broken"}).to_csv("rows.csv", index=False)
    main(f"{TRAIN} dataset.target=y dataset.weight=w".split())
    model, peer = load("run/model.pt"), fitted(table, sample_weight=1)
    np.testing.assert_allclose(model.predict_interval(table[["x"]]), peer.predict_interval(table[["x"]]))
    assert model.report(junk[["x"]][:22], junk.y[:22], sample_weight=junk.w[:22])["n_test"] == 20
    with pytest.raises(InputError, match="shift_weights"):
        model.calibrate(table[["x"]], table.y + 0.01, sample_weight=table.x)


def test_a_streamed_file_is_judged_as_a_whole(table, monkeypatch):
    monkeypatch.setattr(streaming, "_CELLS_AT_ONCE", 100)

    def remainder(y, missing=None):
        table.assign(y=y).to_parquet("rows.parquet")
        rows, rest = streaming.read_rows("rows.parquet", Roles(target="y", missing=missing), limit=30)
        return np.concatenate([rows.y, *(batch.y for batch in rest._rows())])

    coded = table.y.mask(table.index.isin([7, 390]), -200)
    with pytest.raises(InputError, match="repeats -200"):
        remainder(coded)
    assert sorted(remainder(coded, [-200])[:, 0]) == sorted(coded[coded > 0])
    assert sorted(remainder(coded, [])[:, 0]) == sorted(coded)
    # Within its own batch, -10 is the only negative value.
    assert len(remainder(np.r_[-10, -10, table.y[2:-1], -3])) == 400
