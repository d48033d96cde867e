"""Models of rows in time order: trends, rolling origins, panels and updates."""

import copy
import warnings

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.base import clone

from torchregress import Regressor, load
from torchregress._utils.errors import InputError
from torchregress.calibration import DriftWarning
from torchregress.methods import fitting
from torchregress.model.trend import Trend
from torchregress.tables import Rows, rolling_origins, split_rows

QUICK = {"trainer.max_epochs": 0, "method.members": 1}
N, SEEN = 700, 400


def table(n=N, seed=0):
    rng = np.random.default_rng(seed)
    return pd.DataFrame({"day": pd.date_range("2021-03-01", periods=n), "x": rng.normal(size=n)}), rng


def fitted(X, y, method="gaussian", seen=SEEN, options=None, **roles):
    roles = {name: each[:seen] for name, each in ({"time": X.get("day")} | roles).items()}
    return Regressor(method, options=QUICK | (options or {})).fit(X[:seen], y[:seen], **roles)


def coverage(model, X, y, **roles):
    lower, upper = model.predict_interval(X, **roles)
    return ((lower <= y) & (y <= upper)).reshape(len(y), -1).all(1).mean()


def followed(model, X, y, step, regions=False):
    """The coverage of each batch of rows, which is predicted and then learned from."""
    held = []
    for start in range(0, len(y), step):
        rows = slice(start, start + step)
        held.append([coverage(model, X[rows], y[rows])])
        if regions:
            held[-1].append(model.predict_region(X[rows]).contains(y[rows]).double().mean().item())
        with warnings.catch_warnings(action="ignore", category=DriftWarning):
            model.update(X[rows], y[rows])
    return np.array(held)


@pytest.fixture(scope="module")
def steady():
    X, rng = table()
    y = X.x.to_numpy() + rng.normal(size=N)
    return X, y, fitted(X, y)


@pytest.mark.parametrize("method", ["mdn", "quantile", "mse"])
def test_a_straight_trend_carries_on_far_beyond_training(method):
    X, rng = table(1500)
    truth = -0.05 * np.arange(1500) + X.x.to_numpy()
    y = truth + rng.normal(size=1500)
    model = fitted(X, y, method)
    assert np.abs(model.predict(X) - truth)[SEEN:].mean() < 0.05 * 0.05 * (1500 - SEEN)
    assert coverage(model, X[SEEN:500], y[SEEN:500]) > 0.8
    assert not model.far_outside(X.assign(x=0.0)).any()
    if method != "mse":
        np.testing.assert_allclose(model.predict_quantiles(X[-3:], 0.5)[:, 0], truth[-3:], atol=3)


@pytest.mark.parametrize("method", ["poisson", "gamma"])
def test_a_trend_in_counts_or_amounts_keeps_their_support(method):
    X, rng = table()
    mean = 10 * np.exp(0.002 * np.arange(N) + 0.2 * X.x.to_numpy())
    y = rng.poisson(mean) if method == "poisson" else rng.gamma(20, mean / 20)
    model, later = fitted(X, y, method), slice(SEEN + 50, SEEN + 150)
    assert model.predict(X[later]).sum() == pytest.approx(mean[later].sum(), rel=0.08)
    law = model.predict_distribution(X[later][:1])
    grid = torch.arange(0, 200, 1 if method == "poisson" else 0.05).double()[1:, None]
    mass = law.log_prob(grid).exp() * (grid[1] - grid[0])
    assert [mass.sum(), (mass * grid).sum()] == pytest.approx([1, law.mean.item()], rel=1e-3)


def test_a_trend_in_whole_numbers_carries_their_point_masses_on():
    X, rng = table(1000)
    mean = 10 + 0.015 * np.arange(1000)
    y = np.round(mean + rng.normal(size=1000))
    model = fitted(X, y, "mdn")
    assert any("point mass" in note for note in model.notes_)
    assert model.predict(X[-1:]).item() == pytest.approx(mean[-1], abs=1.5)
    assert coverage(model, X[SEEN:600], y[SEEN:600]) > 0.85
    law, values = model.predict_distribution(X[-1:]), torch.arange(60.0).double()[:, None]
    mass = law.log_prob(values).exp()
    assert [mass.sum(), (mass * values).sum()] == pytest.approx([1, law.mean.item()], abs=0.05)
    draws, median = law.sample((2000,)), model.predict_quantiles(X[-1:], 0.5).item()
    assert abs((draws <= median).double().mean() - mass[: int(median) + 1].sum()) < 0.04
    assert coverage(model.calibrate(X[SEEN:600], y[SEEN:600]), X[600:700], y[600:700]) > 0.8


def test_a_random_walk_is_seldom_taken_for_a_trend():
    rng, time = np.random.default_rng(0), np.arange(400.0)
    walks = rng.normal(size=(400, 200)).cumsum(0)
    trend = Trend.fit(time, walks, np.broadcast_to(walks[-1], walks.shape), None, 200 * ["any"])
    assert trend.moves.mean() < 0.2
    # Over 100 steps the walk itself strays by 10.
    assert np.sqrt(np.mean(np.square(trend.slopes))) * 100 < 3


def test_intervals_start_from_the_latest_errors_if_those_have_grown():
    X, rng = table(1500)
    y = rng.normal(size=1500) * np.where(np.arange(1500) < 1050, 1, 2)
    assert coverage(fitted(X, y, "mse", seen=1200), X[1200:], y[1200:]) > 0.85


def test_the_calendar_is_a_feature():
    hours = np.arange(24 * 35)
    X = pd.DataFrame({"day": pd.Timestamp("2022-01-03") + pd.to_timedelta(hours, "h")})
    truth = 5 * np.exp(-(((hours % 24 - 8) / 2) ** 2)) + np.sin(2 * np.pi * hours / 168)
    model = fitted(X, truth + 0.3 * np.random.default_rng(0).normal(size=len(X)), seen=24 * 28)
    assert np.abs(model.predict(X) - truth)[24 * 28 :].max() < 0.5


def test_each_origin_trains_on_the_past_alone_and_the_last_fit_on_the_latest_rows(monkeypatch):
    X, rng = table(SEEN)
    fits, real = [], fitting.Setup

    def recorded(method, data, *arguments, **options):
        fits.append((data.seen["row"].numpy(), data.split.fold))
        return real(method, data, *arguments, **options)

    monkeypatch.setattr(fitting, "Setup", recorded)
    order = rng.permutation(SEEN)
    model = fitted(X.iloc[order], rng.normal(size=SEEN))
    assert [sorted(order[rows]) for rows, _ in fits] == [list(range(n)) for n in (400, 340, 280, 220)]
    assert model.facts_["n_calibration"] == 180


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.integers(25, 400), st.integers(20, 400), st.integers(1, 5))
def test_origins_never_look_ahead_and_the_latest_rows_never_validate(n, times, groups):
    rng = np.random.default_rng(n)
    time = rng.permutation(np.arange(n) % times)
    rows = Rows.from_arrays(np.zeros((n, 1)), np.arange(n), time=time, groups=rng.integers(groups, size=n))
    shared = {"coverage": 0.9, "test_fraction": 0, "validation_fraction": 0.1, "folds": 4, "seed": 0}
    origins = rolling_origins(rows, split_rows(rows, **shared), 3)
    assert all(time[earlier].max() < time[later].min() for earlier, later in origins)
    assert sum(len(later) for _, later in origins) >= 9 and sum(map(len, origins[-1])) == n
    whole = split_rows(rows, **shared, calibrate=False)
    assert len(whole.train) == n and whole.n_folds > 1 and (whole.fold[time == time.max()] == -1).all()


def test_a_panel_has_a_level_a_trend_and_a_state_for_each_series():
    days, rng = table(260)
    X = pd.concat([days.assign(shop=shop) for shop in (7, 8, 9)]).sort_values("day", kind="stable")
    t = (X.day - X.day.min()).dt.days.to_numpy()
    y = X.shop.map({7: 0, 8: 30, 9: 10}).to_numpy() + 0.05 * t + rng.normal(size=len(X))
    model = fitted(X, y, seen=600, groups=X.shop)
    assert np.abs(model.predict(X[600:]) - y[600:]).mean() < 1.1
    one = (X.shop == 8).to_numpy() & (t >= 200)
    before = model.predict(X[-3:])
    followed(model, X[one][:40], y[one][:40] + 5, 5)
    moved = model.predict(X[-3:]) - before
    assert moved[1] == pytest.approx(5, abs=1.5) and not moved[[0, 2]].any()
    # The other series have not been seen so far, so their earlier rows are still new.
    with warnings.catch_warnings(action="error"):
        model.update(X[600:601], y[600:601])


def test_series_with_opposite_trends_keep_their_own():
    time, groups = np.tile(np.arange(200.0), 3), np.repeat(["up", "flat", "down"], 200)
    slopes = np.repeat([0.3, 0.0, -0.1], 200)
    y = (slopes * time + np.random.default_rng(0).normal(size=600))[:, None]
    trend = Trend.fit(time, y, slopes[:, None] * 199, groups, ["any"])
    shift, _ = trend.line(np.full(4, 299.0), np.array(["up", "flat", "down", "new"]))
    assert shift[:, 0].tolist() == pytest.approx([30, 0, -10, 20 / 3], abs=1.5)


@pytest.mark.parametrize("method", ["gaussian", "mse", "sls"])
def test_updates_restore_joint_coverage_after_a_shift_and_move_the_predictions(method):
    X, rng = table()
    y = X[["x"]].to_numpy() * [1, -2] + rng.normal(size=(N, 2))
    model, shifted = fitted(X, y, method), y + np.array([6, -4])
    before, weights = model.predict(X[-1:]), copy.deepcopy(model.model_.backbone.state_dict())
    assert coverage(model, X[SEEN:], shifted[SEEN:]) < 0.1
    assert followed(model, X[SEEN:-100], shifted[SEEN:-100], 20)[2:].mean() > 0.85
    assert model.predict_region(X[-100:]).contains(shifted[-100:]).double().mean() > 0.85
    assert (model.predict(X[-1:]) - before)[0].tolist() == pytest.approx([6, -4], abs=1)
    torch.testing.assert_close(model.model_.backbone.state_dict(), weights)


@pytest.mark.parametrize("kind", ["counts", "zeros", "ratings"])
def test_updates_keep_point_masses_on_their_values(kind):
    X, rng = table()
    latent = X.x.to_numpy() + rng.normal(size=N) + 1.5 * (np.arange(N) >= SEEN)
    y = {
        "counts": rng.poisson(np.exp(latent / 3 + 0.5)),
        "zeros": latent.clip(0),
        "ratings": 10 * latent.round().clip(-2, 2),
    }[kind].astype(float)
    model = fitted(X, y, "mdn")
    assert (followed(model, X[SEEN:], y[SEEN:], 30, regions=True)[2:].mean(0) > 0.85).all()
    lower, upper = model.predict_interval(X[-60:])
    assert (lower >= y.min()).all() and (kind == "zeros" or (upper == upper.round()).all())


def test_rows_given_twice_or_too_late_are_counted_and_never_learned(steady):
    X, y, model = steady
    once, twice = copy.deepcopy(model), copy.deepcopy(model)
    once.update(X[SEEN : SEEN + 10], y[SEEN : SEEN + 10])
    rows = [*range(SEEN + 9, SEEN - 4, -1), SEEN + 2]
    with pytest.warns(
        UserWarning, match="Skipped 3 rows, which are no later.*Skipped 1 rows, which were given"
    ):
        twice.update(X.iloc[rows], y[rows])
    with pytest.warns(UserWarning, match="Skipped 14 rows"):
        twice.update(X.iloc[rows], y[rows])
    torch.testing.assert_close(twice.model_.state_dict(), once.model_.state_dict(), rtol=0, atol=1e-6)
    assert twice.model_.timeline.last == {"": X.day[SEEN + 9].timestamp()} and twice.alarm_.rows == 10


def test_distinct_rows_of_one_time_all_count():
    X, rng = table()
    X["day"], y = X.day.to_numpy()[np.arange(N) // 5], rng.normal(size=N)
    rows = [*range(SEEN, SEEN + 10), SEEN]
    with pytest.warns(UserWarning, match="Skipped 1 rows"):
        assert fitted(X, y).update(X.iloc[rows], y[rows]).alarm_.rows == 10


def test_the_alarm_warns_once_and_a_calibration_resets_it(steady):
    X, y, model = copy.deepcopy(steady)
    assert not model.update(X[SEEN:500], y[SEEN:500]).alarm_.raised
    with pytest.warns(DriftWarning, match="train again"):
        model.update(X[500:550], y[500:550] + 4)
    with warnings.catch_warnings(action="error"):
        assert model.update(X[550:560], y[550:560] + 4).alarm_.raised
    assert not model.calibrate(X[560:], y[560:] + 4, coverage=0.8).alarm_.raised
    assert coverage(model, X[560:], y[560:] + 4) == pytest.approx(0.8, abs=0.02)


def test_a_saved_model_goes_on_alike(steady, tmp_path):
    X, y, model = copy.deepcopy(steady)
    model.update(X[SEEN:450], y[SEEN:450] + 1).save(tmp_path / "model.pt")
    both = [each.update(X[450:460], y[450:460]) for each in (model, load(tmp_path / "model.pt"))]
    np.testing.assert_array_equal(*(each.predict_interval(X[-5:]) for each in both))
    np.testing.assert_allclose(
        both[0].predict_interval(X[-1:]), np.array(both[0].predict_interval(X[-5:]))[:, -1:], atol=1e-5
    )


def test_a_time_that_is_no_column_is_needed_later_too(steady):
    X, y, named = steady
    x, time = X[["x"]].to_numpy(), X.day.to_numpy()
    model = clone(named).fit(x[:SEEN], y[:SEEN], time=time[:SEEN])
    assert model.n_features_in_ == 1
    np.testing.assert_allclose(model.predict(x[-5:], time=time[-5:]), named.predict(X[-5:]), atol=0.02)
    for call in (lambda: model.predict(x), lambda: model.update(x, y)):
        with pytest.raises(InputError, match="Give time="):
            call()
    assert model.update(x[SEEN:], y[SEEN:], time=time[SEEN:]).alarm_.rows == N - SEEN


def test_dates_are_read_as_in_training(steady):
    X, y, named = steady
    text = X.assign(day=X.day.dt.strftime("%d/%m/%Y"))
    model, row = fitted(text, y), slice(SEEN + 1, SEEN + 2)
    assert text.day[row].item() == "06/04/2022"
    np.testing.assert_allclose(model.predict(text[row]), named.predict(X[row]))
    assert model.update(text[row], y[row]).model_.timeline.last == {
        "": pd.Timestamp("2022-04-06").timestamp()
    }
    with pytest.raises(InputError, match="every row needs its time"):
        model.predict(X[:2].assign(day=pd.NaT))


@pytest.mark.parametrize("calibration", ["aci", "pid", "pit"])
def test_other_calibrations_take_updates(steady, calibration):
    X, y, _ = steady
    model = fitted(X, y, options={"calibration": calibration})
    before = model.predict(X[-1:])
    assert followed(model, X[SEEN:], 1.5 * y[SEEN:] + 0.5, 20)[5:].mean() > 0.83
    assert (model.predict(X[-1:]) == before).all() == (calibration != "pit")


def test_a_network_of_ones_own_takes_a_time_beside_its_arrays():
    rng = np.random.default_rng(0)
    x, time = rng.normal(size=(300, 2, 2)), np.arange(300)
    y = x.sum((1, 2)) + rng.normal(size=300)
    model = Regressor("gaussian", options=QUICK, backbone=torch.nn.Flatten()).fit(
        x[:200], y[:200], time=time[:200]
    )
    model.update(x[200:250], y[200:250] + 1, time=time[200:250])
    assert coverage(model, x[250:], y[250:] + 1) > 0.8


def test_a_random_split_of_dates_says_what_it_assumes_and_takes_no_updates(steady):
    X, y, timed = steady
    model = clone(timed).fit(X.assign(day=X.day.astype(str)), y)
    assert any("dates in 'day'" in note for note in model.notes_)
    assert not any("at random" in note for note in timed.notes_)
    with pytest.raises(InputError, match="trained with a time"):
        model.update(X, y)
    with pytest.raises(InputError, match="without a time"):
        model.predict(X, time=X.day)


def test_censored_rows_keep_one_calibration_set_and_still_read_the_time():
    X, rng = table(SEEN)
    y = 0.01 * np.arange(SEEN) + rng.normal(size=SEEN)
    model = fitted(X, y.clip(max=4), "censored_gaussian", event=y < 4)
    assert np.ptp(model.predict(X.assign(x=0.0))) > 2
    with pytest.raises(InputError, match="lifetimes"):
        model.update(X, y)
