import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from torchregress._utils.errors import InputError
from torchregress.tables import Roles, Rows, require_distinct_groups, split_rows


def split(n, coverage=0.9, seed=0, **columns):
    table = pd.DataFrame({"x": 0.0, "y": np.arange(n), **columns})
    rows = Roles(target="y", **{role: role for role in columns}).select(table)
    return split_rows(rows, coverage=coverage, test_fraction=0.2, validation_fraction=0.1, folds=4, seed=seed)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.integers(60, 400), st.integers(1, 5), st.integers(0, 99))
def test_groups_never_straddle(n, size, seed):
    group = np.arange(n) // size
    parts = split(n, seed=seed, group=group)
    sets = [parts.calibration, parts.test, *(parts.train[parts.fold == k] for k in range(-1, parts.n_folds))]
    assert sorted(np.concatenate(sets)) == list(range(n))
    assert sum(len(set(group[rows])) for rows in sets) == len(set(group))
    assert len(parts.calibration) >= 9 and "approximate" in parts.notes[0]


def test_later_rows_calibrate_and_test():
    time = np.random.default_rng(0).integers(0, 50, 300)
    parts = split(300, time=time)
    sets = [parts.train[parts.fold < 0], parts.train[parts.fold == 0], parts.calibration, parts.test]
    assert all(time[sets[i]].max() < time[sets[i + 1]].min() for i in range(3)) and parts.n_folds == 1


def test_own_split_is_kept_and_completed():
    parts = split(200, split=["Train"] * 120 + ["val"] * 20 + ["test"] * 60)
    assert parts.test.tolist() == list(range(140, 200)) and parts.calibration.max() < 120
    assert parts.train[parts.fold == 0].tolist() == list(range(120, 140))


def test_the_rows_asked_for_are_enough():
    assert len(split(10, coverage=0.5).calibration) == 2
    with pytest.raises(InputError, match="at least 22 in all"):
        split(21)
    assert len(split(22).calibration) == 9


@pytest.mark.parametrize(
    ("roles", "message"),
    [
        ({"sample_weight": [1, -1]}, "'sample_weight' has '-1' in row 2"),
        ({"exposure": [0, 1]}, "'exposure' has '0' in row 1"),
        ({"lower": [0, 3], "upper": [1, 2]}, "'lower' has '3' in row 2"),
        ({"event": [1, 2]}, "'event' has '2' in row 2"),
        ({"y": [[], []]}, "y has no columns"),
        ({"groups": [1]}, "groups has 1"),
        ({"y": [1, np.nan]}, "NaN"),
    ],
)
def test_bad_roles_are_named(roles, message):
    with pytest.raises(InputError, match=message):
        Rows.from_arrays([[0], [1]], **{"y": [1, 2]} | roles)


def test_empty_bounds_are_open():
    table = pd.DataFrame({"x": 0, "a": [1, None, 2, None], "b": [3, 5, None, None]})
    rows = Roles(lower="a", upper="b").select(table)
    assert rows.y[:, 0].tolist() == [2, 5, 2] and rows.extras["lower"][:, 0].tolist() == [1, -np.inf, 2]


def test_the_notes_say_what_time_and_group_hold_out():
    time, group = np.arange(300) % 30, np.arange(300) // 30
    panel = split(300, time=time, group=group)
    assert "Later rows" in panel.notes[0] and time[panel.train].max() < time[panel.calibration].min()
    assert set(group[panel.train]) == set(group[panel.test]) == set(group)
    assert "Whole groups" in split(300, group=group).notes[0]
    assert not split(300, time=time, split=["cal", "test", "train"] * 100).notes


def catalogue(n, seed):
    """Independent draws of labelled items, a few of them popular, whose labels fix their targets."""
    item = np.random.default_rng(seed).zipf(1.2, n) % 5000
    table = pd.DataFrame({"maker": item % 97, "title": item}).astype(str)
    return Rows.from_arrays(table, np.sin(item)), item


def split_of(rows):
    return split_rows(rows, coverage=0.9, test_fraction=0, validation_fraction=0.1, folds=4, seed=0)


def test_cases_that_recur_calibrate_as_they_will_be_met():
    (rows, item), (_, new) = catalogue(4000, 0), catalogue(4000, 1)
    parts = split_of(rows)
    familiar = [np.isin(each, item[parts.train]).mean() for each in (item[parts.calibration], new)]
    assert familiar[0] == pytest.approx(familiar[1], abs=0.05) and not parts.notes


@pytest.mark.parametrize("times", [2, 3])
def test_a_table_of_labels_that_was_appended_to_itself_has_copies(times):
    rows, item = catalogue(1000, 0)
    source = np.tile(np.arange(1000), times)
    parts = split_of(rows[source])
    assert not set(item[source[parts.train]]) & set(item[source[parts.calibration]])


@pytest.mark.parametrize("shift", [0, 2])
def test_spellings_of_a_group_stay_together_but_share_a_guarantee_only_if_alike(shift):
    rng = np.random.default_rng(0)
    x, groups = rng.normal(size=(600, 1)), rng.choice(["AA", "Aa", *"bcdefghijk"], 600)
    rows = Rows.from_arrays(x, x[:, 0] + shift * (groups == "Aa") + rng.normal(size=600), groups=groups)
    assert len(set(rows.group[np.isin(groups, ["AA", "Aa"])])) == 1
    if shift:
        with pytest.raises(InputError, match="'AA', 'Aa' would be calibrated as one"):
            require_distinct_groups(rows[100:])
    else:
        require_distinct_groups(rows[100:])
