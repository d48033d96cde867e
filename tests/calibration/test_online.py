"""Online calibration, against nominal coverage, its stated bounds and the formulas of ACI and PID."""

import io
import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import signal, stats
from torch.distributions import MultivariateNormal, Normal, Poisson

from torchregress._utils.errors import InputError
from torchregress.calibration import (
    ACI,
    CQR,
    CTI,
    Alarm,
    ConformalPID,
    EllipsoidConformal,
    OnlineConformal,
    SLSConformal,
)
from torchregress.losses import SLSLoss

ZERO = torch.zeros(1, dtype=torch.float64)


def noise(n, seed=0):
    return np.random.default_rng(seed).normal(size=n)


def started(calibrator=None, history=None):
    history = noise(100, 99) if history is None else history
    return (calibrator or OnlineConformal()).calibrate(np.zeros(len(history)), history)


def interval(calibrator, **groups):
    return [end.item() for end in calibrator.predict_interval(ZERO, **groups)]


def followed(calibrator, y, batch=1, late=0, **options):
    """Whether each row was covered, and its interval, when outcomes come `late` batches after their own."""
    batches, ends = np.reshape(y, (-1, batch)), []
    for t in range(len(batches)):
        ends += batch * [interval(calibrator)]
        if t >= late:
            calibrator.update(np.zeros(batch), batches[t - late], **options)
    lower, upper = np.transpose(ends)
    return (lower <= y) & (y <= upper), lower, upper


def test_an_adversary_who_sees_each_interval_wins_no_more_than_the_bound():
    calibrator, steps, missed, scores = started(history=noise(100) / 10), 1000, 0, []
    unit = stats.iqr(calibrator.scores)
    for _ in range(steps):
        lower, upper = interval(calibrator)
        assert -math.inf < lower <= upper < math.inf
        y = upper + 1e-3 if upper < 0.99 else lower - 1e-3 if lower > -0.99 else 0.0
        missed += not lower <= y <= upper
        calibrator.update(ZERO, [y])
        scores.append(calibrator.tracker.series[""].levels[0].scores[-1])
    assert 0.05 * steps < missed <= 0.1 * steps + 8 + 10 * math.log2(1 + np.ptp(scores) / unit) + 1
    assert missed < 0.13 * steps


@pytest.mark.parametrize(("shift", "stretch"), [(50, 1), (0, 20), (-1e4, 0.01)])
def test_after_a_sudden_shift_the_intervals_cover_and_are_near_the_narrowest(shift, stretch):
    covered, lower, upper = followed(started(), shift + stretch * noise(500))
    assert covered.mean() == pytest.approx(0.9, abs=0.025) and covered[30:130].mean() > 0.8
    assert np.median((upper - lower)[-200:]) == pytest.approx(2 * 1.645 * stretch, rel=0.25)


def test_without_drift_little_is_lost_and_one_wild_value_is_forgotten():
    y = noise(700)
    y[200] = 1e9
    covered, lower, upper = followed(started(), y)
    assert covered.mean() == pytest.approx(0.9, abs=0.015)
    assert np.mean((upper - lower)[230:]) < 1.1 * 2 * 1.645


def test_around_a_point_the_intervals_follow_skewed_errors():
    errors, calibrator = np.exp(0.8 * noise(900)), OnlineConformal()
    _, lower, upper = followed(started(calibrator, errors[:300]), errors[300:], batch=5)
    ends = [np.median(lower), np.median(upper)]
    assert np.mean(ends) == pytest.approx(stats.lognorm(0.8).ppf([0.05, 0.95]).mean(), abs=0.4)
    assert ends[0] > -0.2
    assert calibrator.predict_point(ZERO).item() < np.mean(ends)


def test_batches_cover_as_they_are_issued():
    y = signal.lfilter([1], [1, -0.9], noise(24 * 200))
    assert followed(started(), y, batch=24)[0].mean() == pytest.approx(0.9, abs=0.015)


def test_late_outcomes_cover_and_a_declared_delay_serves_errors_that_persist():
    assert followed(started(), 5 + noise(350), late=5)[0][50:].mean() == pytest.approx(0.9, abs=0.03)
    y = signal.lfilter([1], [1, -0.9], noise(600))
    assert followed(started(), y, late=5, delay=5)[0].mean() == pytest.approx(0.9, abs=0.025)


def test_each_group_has_its_own_state():
    groups = np.repeat(["calm", "wild"], 300)
    y = noise(600) * np.where(groups == "wild", 10, 1)
    calibrator = OnlineConformal().calibrate(np.zeros(600), y, groups=groups)
    calm, wild, new = (interval(calibrator, groups=[name]) for name in ("calm", "wild", "new"))
    assert np.ptp(calm) == pytest.approx(3.3, rel=0.35) and np.ptp(wild) == pytest.approx(33, rel=0.35)
    for y in 100 + noise(40):
        calibrator.update(ZERO, [y], groups=["wild"])
    assert [interval(calibrator, groups=[name]) for name in ("calm", "new")] == [calm, new]
    assert calibrator.predict_point(ZERO, groups=["wild"]).item() == pytest.approx(100, abs=3)
    assert np.isfinite(new).all() and calibrator.q_hat.shape == (2,)


COVARIANCE = torch.tensor([[1.0, 0.8], [0.8, 1.0]])


def joint(n):
    return MultivariateNormal(torch.zeros(n, 2), COVARIANCE)


@pytest.mark.parametrize(
    ("score", "predicted"),
    [
        (None, joint),
        (CTI(), joint),
        (EllipsoidConformal(), joint),
        (CQR(), lambda n: torch.tensor([-2.0, -2, 2, 2]).expand(n, 4)),
        (SLSConformal(SLSLoss(d=2, context_dim=3)), lambda n: torch.zeros(n, 3)),
    ],
    ids=["box", "density", "ellipsoid", "quantiles", "sls"],
)
def test_joint_regions_of_any_score_follow_a_shift(score, predicted):
    torch.manual_seed(0)
    calibrator = OnlineConformal(score=score).calibrate(predicted(300), joint(300).sample())
    before, covered = calibrator.predict_region(predicted(1)).log_volume().item(), []
    for _ in range(50):
        y = torch.tensor([8.0, -3.0]) + torch.tensor([3.0, 0.5]) * joint(40).sample()
        region = calibrator.predict_region(predicted(40))
        covered.append(region.contains(y))
        calibrator.update(predicted(40), y)
    assert torch.cat(covered[10:]).double().mean() == pytest.approx(0.9, abs=0.03)
    assert region.log_volume()[0].item() == pytest.approx(before + math.log(1.5), abs=0.4)
    draws, (lower, upper) = region.sample(20), region.bounds()
    assert region.contains(draws).double().mean() > 0.98 and ((lower <= draws) & (draws <= upper)).all()


@pytest.mark.parametrize("rate", [0.5, 12.0])
def test_counts_stay_whole_and_covered(rate):
    torch.manual_seed(0)
    law, covered = Poisson(torch.full((20,), 4.0)), []
    calibrator = OnlineConformal().calibrate(law, law.sample())
    for y in Poisson(rate).sample((40, 20)):
        lower, upper = calibrator.predict_interval(law)
        assert (lower >= 0).all() and lower.equal(lower.round()) and upper.equal(upper.round())
        covered.append((lower <= y) & (y <= upper))
        calibrator.update(law, y)
    assert 0.88 < torch.cat(covered[10:]).double().mean() < 0.97


def test_the_bias_is_in_units_of_each_rows_spread():
    torch.manual_seed(0)
    law = Normal(torch.zeros(50), torch.tensor([1.0, 10.0]).repeat(25))
    calibrator = OnlineConformal().calibrate(law, law.sample())
    for _ in range(15):
        calibrator.update(law, law.sample() + 2 * law.scale)
    assert calibrator.predict_point(law)[:2].tolist() == pytest.approx([2, 20], rel=0.15)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.lists(st.sampled_from([0.0, 1.0, -1e-9, 1e12]) | st.floats(-1e6, 1e6), min_size=12, max_size=30))
def test_any_sequence_gives_finite_ordered_intervals(y):
    _, lower, upper = followed(started(history=np.array(y[:10])), np.array(y[10:]))
    assert np.isfinite([lower, upper]).all() and (lower <= upper).all()


def test_units_do_not_matter():
    y, history = noise(60) + np.arange(60) / 10, noise(50, 1)
    plain, scaled = (followed(started(history=k * history), k * y)[2] / k for k in (1, 2.0**-40))
    np.testing.assert_allclose(scaled, plain)


@pytest.mark.parametrize("made", [OnlineConformal(0.2), ACI(gamma=0.03), ConformalPID(rate=0.3, gain=2)])
def test_a_loaded_state_goes_on_alike(made):
    calibrator, file = started(made), io.BytesIO()
    followed(calibrator, 2 + noise(20), delay=2)
    torch.save(calibrator.state_dict(), file)
    fresh = type(made)()
    fresh.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    np.testing.assert_array_equal(*(followed(each, noise(20, 1), delay=2) for each in (calibrator, fresh)))
    assert fresh.alarm.evidence == calibrator.alarm.evidence


def test_the_state_that_an_update_works_on_is_the_same_size_after_a_million_rows():
    calibrator, sizes = started(), []
    for n in (1000, 1_000_000):
        calibrator.update(np.zeros(n), noise(n))
        sizes.append(sum(map(torch.numel, calibrator.state_dict().values())))
    assert calibrator.alarm.rows == 1_001_000 and sizes[1] == pytest.approx(sizes[0], abs=30)


@pytest.mark.filterwarnings("ignore:Coverage 0.9 needs")
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"target": [math.nan]}, "must be finite"),
        ({"y_pred": [math.inf]}, "not finite"),
        ({"target": [1.0, 2.0]}, "shape"),
        ({"y_pred": [[0.0, 0.0]], "target": [[0.0, 0.0]]}, "had 1 targets"),
        ({"groups": ["a"]}, "Pass groups"),
        ({"delay": -1}, "delay must"),
    ],
)
def test_a_bad_update_changes_nothing(arguments, message):
    calibrator = started()
    before = calibrator.state_dict()
    with pytest.raises(InputError, match=message):
        calibrator.update(**{"y_pred": [0.0], "target": [1.0]} | arguments)
    calibrator.update([0.0], [math.nan], mask=[False])
    with pytest.raises(InputError, match="history of 9 rows"):
        started(calibrator, noise(5))
    torch.testing.assert_close(calibrator.state_dict(), before)


def test_aci_follows_its_formula_and_keeps_its_bound():
    history, y, gamma = noise(50), noise(300, 1) * np.linspace(1, 6, 300), 0.05
    covered, _, upper = followed(started(ACI(gamma=gamma), history), y)
    level, scores, expected = 0.1, sorted(np.abs(history)), []
    for score in np.abs(y):
        rank = math.ceil(round((len(scores) + 1) * (1 - level), 6))
        expected.append(scores[rank - 1] if rank <= len(scores) else math.inf)
        level += gamma * (0.1 - (score > expected[-1]))
        scores = sorted([*scores, score])
    np.testing.assert_allclose(upper, expected)
    assert abs(covered.mean() - 0.9) <= (0.9 + gamma) / (gamma * len(y))


@pytest.mark.parametrize(("gain", "scorecaster"), [(0, None), (2.0, None), (2.0, lambda scores: scores[-1])])
def test_pid_follows_its_formula(gain, scorecaster):
    history, y = noise(50), 3 + noise(150, 1)
    calibrator = ConformalPID(window=30, gain=gain, saturation=0.8, scorecaster=scorecaster)
    upper = followed(started(calibrator, history), y)[2]
    scores, proportional, surplus, expected = list(np.abs(history)), 0.0, 0.0, []
    for t, score in enumerate(np.abs(y)):
        forecast = scores[-1] if scorecaster else sorted(scores[:50])[45]
        integral = gain * math.tan(surplus * math.log(t) / (t * 0.8)) if t else 0
        expected.append(forecast + proportional + integral)
        excess = (score > expected[-1]) - 0.1
        proportional, surplus = proportional + 0.1 * np.ptp(scores[-30:]) * excess, surplus + excess
        scores.append(score)
    np.testing.assert_allclose(upper, np.maximum(expected, 0))


@pytest.mark.parametrize("draw", [lambda rng, n: rng.exponential(size=n), lambda rng, n: rng.poisson(0.5, n)])
@pytest.mark.parametrize("history", [20, 500])
def test_exchangeable_errors_raise_the_alarm_at_most_once_in_a_hundred(draw, history):
    rng = np.random.default_rng(0)
    alarms = [Alarm.start(draw(rng, history)).updated(draw(rng, 1000)) for _ in range(500)]
    assert sum(alarm.raised for alarm in alarms) <= stats.binom.ppf(0.99, 500, 0.01)


def test_the_alarms_bets_are_fair():
    rng = np.random.default_rng(0)
    capital = [Alarm.start(rng.random(9)).updated(rng.random(3)).evidence for _ in range(2000)]
    assert np.mean(capital) == pytest.approx(1, abs=3 * stats.sem(capital))


def test_the_alarm_finds_a_late_change_soon_however_the_rows_are_batched():
    errors = np.abs(noise(5600)) * np.repeat([1, 2], [5300, 300])
    whole = pieces = Alarm.start(errors[:300])
    whole = whole.updated(errors[300:])
    for piece in np.array_split(errors[300:], 70):
        pieces = pieces.updated(piece)
    assert 5000 < whole.raised_at == pieces.raised_at < 5120
    assert math.log(whole.evidence) == pytest.approx(math.log(pieces.evidence))


def test_errors_that_come_in_runs_seldom_raise_the_alarm():
    runs = np.abs(signal.lfilter([1], [1, -0.9], noise((100, 4000))))
    assert sum(Alarm.start(each[:1000]).updated(each[1000:]).raised for each in runs) <= 4
