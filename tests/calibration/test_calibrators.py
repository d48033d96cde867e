import io
import math
from functools import partial

import pytest
import torch
from scipy import stats
from torch.distributions import Exponential, MultivariateNormal, Normal

from torchregress._utils.errors import InputError
from torchregress._utils.registry import registered
from torchregress.calibration import (
    CQR,
    CTI,
    Calibrator,
    EllipsoidConformal,
    JointBox,
    SplitConformal,
    UnboundedWarning,
)
from torchregress.distributions import Ensemble, GaussianMixture, as_law
from torchregress.distributions.family import Poisson, Tweedie
from torchregress.distributions.scaling import TargetScaler
from torchregress.predictions import Point, Quantiles

BANDS = [SplitConformal, CQR, JointBox]
KINDS = [*BANDS, CTI, partial(CTI, per_row=True), EllipsoidConformal]
every_kind = pytest.mark.parametrize("kind", KINDS)


def coverage(region, y):
    return region.contains(y).double().mean().item()


@every_kind
@pytest.mark.parametrize("d", [1, 3])
def test_a_wrong_law_still_covers(kind, d, mixture):
    truth = mixture(3000, 3, d)
    wrong = GaussianMixture(truth.log_weights, truth.centres + 0.3, 2 * truth.factors)
    region = kind().calibrate(wrong, truth.sample()).predict_region(wrong)
    assert coverage(region, truth.sample((4,))) == pytest.approx(0.9, abs=0.02)


@every_kind
def test_region_is_the_set_of_low_scores(kind, mixture):
    law = mixture(300, 2, 2)
    calibrator, y = kind().calibrate(law, law.sample()), law.sample()
    assert (
        calibrator.predict_region(law).contains(y).equal(calibrator.score(law, y, None) <= calibrator.q_hat)
    )


@every_kind
def test_too_few_rows_give_everything_and_say_how_many_are_needed(kind, mixture):
    law = mixture(8, 2, 2)
    with pytest.warns(UnboundedWarning, match="needs 9 rows, but it has 8"):
        region = kind().calibrate(law, law.sample()).predict_region(law)
    lower, upper = region.bounds()
    assert lower.isneginf().all() and upper.isposinf().all() and region.log_volume().isposinf().all()
    assert region.contains(torch.full((8, 2), 1e6)).all()


@every_kind
@pytest.mark.parametrize("d", [1, 2])
def test_results_ignore_the_batch_and_the_random_state(kind, d, mixture):
    law = mixture(40, 3, d)
    calibrator, state = kind().calibrate(law, law.sample()), torch.get_rng_state()
    rows = torch.tensor([17, 3, 29])
    whole, part = calibrator.predict_region(law), calibrator.predict_region(law[rows])
    torch.testing.assert_close(whole.log_volume()[rows], part.log_volume(), atol=1e-3, rtol=0)
    torch.testing.assert_close(whole.bounds()[0][rows], part.bounds()[0], atol=1e-3, rtol=0)
    assert state.equal(torch.get_rng_state())


@every_kind
def test_results_follow_the_units(kind, mixture):
    law, scaler = mixture(200, 2, 2), TargetScaler(2)
    scaler.centre.copy_(torch.tensor([1e9, 0])), scaler.spread.copy_(torch.tensor([1e6, 1e-6]))
    y, plain, moved = law.sample(), law.transformed(TargetScaler(2)), law.transformed(scaler)
    expected = scaler.decode(torch.stack(kind().calibrate(plain, y).predict_interval(plain[:5])))
    found = torch.stack(kind().calibrate(moved, scaler.decode(y)).predict_interval(moved[:5]))
    assert ((found - expected).abs() / scaler.spread).max() < 0.02


@every_kind
def test_state_loads_into_a_fresh_instance(kind, mixture):
    law, groups = mixture(100, 2, 1), ["a", "é"] * 50
    x = torch.randn(100, 2)
    calibrator = kind(alpha=0.3).calibrate(law, law.sample(), groups=groups, x=x, unlabelled=x + 0.2)
    file = io.BytesIO()
    torch.save(calibrator.state_dict(), file)
    fresh = registered(Calibrator)[type(calibrator).__name__]()
    fresh.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    for ours, theirs in zip(
        *(c.predict_interval(law, groups=groups, x=x) for c in (fresh, calibrator)), strict=True
    ):
        assert ours.equal(theirs)
    assert fresh.float().alpha == 0.3 and fresh.q_hat.dtype == torch.float32
    assert fresh.to("meta").scores.is_meta


@every_kind
def test_a_new_alpha_stays_valid(kind, mixture):
    law = mixture(3000, 2, 1)
    calibrator = kind().calibrate(law, law.sample())
    calibrator.alpha = 0.3
    assert coverage(calibrator.predict_region(law), law.sample((4,))) == pytest.approx(0.7, abs=0.03)


@every_kind
@pytest.mark.parametrize("n", [1, 2])
def test_shapes_never_broadcast(kind, n):
    law = Normal(torch.zeros(20), 1)
    calibrator, y = kind(), law.sample()
    assert calibrator.calibrate(law, y).q_hat == kind().calibrate(law, y[:, None]).q_hat
    assert calibrator.predict_interval(Normal(torch.zeros(n), 1))[0].shape == (n,)
    for wrong in (torch.zeros(1), torch.zeros(20, 2), torch.zeros(20, 1, 1)):
        with pytest.raises(InputError, match="shape"):
            kind().calibrate(law, wrong)


@pytest.mark.parametrize("kind", KINDS[:-1])
@pytest.mark.parametrize("family", [Poisson, lambda log_mean: Tweedie(log_mean, torch.tensor(1.0), 1.5)])
def test_atoms_neither_break_nor_inflate_coverage(kind, family):
    law = Ensemble(family, 0.5 + torch.randn(1, 600, 1))
    calibrator = kind().calibrate(law, law.sample())
    assert 0.865 < coverage(calibrator.predict_region(law), law.sample((4,))) < 0.935
    lower, upper = calibrator.predict_interval(law[:20])
    assert (lower >= 0).all() and (lower <= upper).all()
    assert not law.discrete or (lower.equal(lower.round()) and upper.equal(upper.round()))


def test_ties_at_the_boundary_stay_inside():
    y = torch.full((50, 1), 0.1, dtype=torch.float64)
    for value in torch.rand(30, dtype=torch.float64):
        point = Point(value.expand(50, 1) + 1, scale=0.7)
        assert SplitConformal().calibrate(point, y).predict_region(point).contains(y).all()


@pytest.mark.parametrize("kind", [CQR, JointBox])
def test_a_negative_correction_keeps_order_and_support(kind):
    def band(middle, reach):
        return Quantiles((0.05, 0.95), torch.stack([middle - reach, middle + reach], 1), low=0.0, high=10.0)

    calibrator = kind().calibrate(band(torch.full((99, 1), 5.0), 4), 5 + 0.1 * torch.randn(99, 1))
    lower, upper = calibrator.predict_interval(
        band(torch.linspace(-3, 13, 50)[:, None], 8 * torch.rand(50, 1))
    )
    assert calibrator.q_hat < -3
    assert ((lower >= 0) & (lower <= upper) & (upper <= 10)).all()


def test_tensors_follow_the_formulas():
    y, low, difficulty = torch.randn(19, 2), -torch.rand(19, 2), torch.rand(19) + 0.5
    split = SplitConformal(normalize_fn=lambda y_pred, x: x).calibrate(low, y, x=difficulty)
    assert split.q_hat == pytest.approx(((y - low).abs().amax(1) / difficulty).sort().values[17])
    torch.testing.assert_close(
        split.predict_interval(low, x=difficulty)[1], low + split.q_hat * difficulty[:, None]
    )
    cqr = CQR().calibrate(torch.cat([low, low + 1], 1), y)
    assert cqr.q_hat == pytest.approx(torch.maximum(low - y, y - low - 1).amax(1).sort().values[17])
    fresh = SplitConformal()
    fresh.load_state_dict(split.state_dict())
    with pytest.raises(InputError, match="normalize_fn"):
        fresh.predict_interval(low)


def test_density_hull_on_a_grid():
    y = torch.randn(19)
    calibrator = CTI(grid_size=2001).calibrate(Normal(0, 1).log_prob(y), y)
    scales = torch.tensor([[1.0], [10.0]])
    lower, upper = calibrator.predict_intervals_from_density(
        lambda g, x: Normal(0, x).log_prob(g), scales, -5, 5
    )
    assert upper[0] == pytest.approx(y.abs().sort().values[17].item(), abs=0.006)
    assert -0.02 < lower[1] <= upper[1] < 0.02


@pytest.mark.parametrize(("d", "level"), [(1, 0.9), (1, 0.5), (3, 0.9), (10, 0.5)])
def test_per_row_level_sets_cover_each_row(d, level, mixture):
    law = mixture(1500, 8, d)
    region = CTI(1 - level, per_row=True).calibrate(law, law.sample()).predict_region(law[:40])
    by_row = region.contains(law[:40].sample((3000,))).double().mean(0)
    assert (by_row - by_row.mean()).abs().mean() < 0.022


def test_one_threshold_leaves_no_row_empty():
    law = Normal(torch.zeros(500), torch.ones(500).index_fill(0, torch.tensor([0]), 1e4))
    assert CTI().calibrate(law, law.sample()).predict_region(law).log_volume().isfinite().all()


def test_ellipsoid_has_the_chi_square_volume():
    law = MultivariateNormal(torch.zeros(8000, 2), torch.tensor([[4.0, 1.6], [1.6, 1.0]]))
    volume = EllipsoidConformal().calibrate(law, law.sample()).predict_region(law).log_volume()[0].exp()
    assert volume == pytest.approx(math.pi * stats.chi2(2).ppf(0.9) * 1.2, rel=0.04)


def test_box_is_the_shortest_on_a_skewed_law():
    law = Exponential(torch.ones(20_000))
    lower, upper = JointBox().calibrate(law, law.sample()).predict_interval(law)
    assert lower[0] == 0 and upper[0] == pytest.approx(math.log(10), rel=0.03)


def test_box_covers_jointly_and_gains_from_correlation():
    matrix = 0.1 * torch.eye(3) + 0.9
    law = MultivariateNormal(torch.zeros(8000, 3), matrix)
    lower, upper = (end[0] for end in JointBox().calibrate(law, law.sample()).predict_interval(law))
    assert stats.multivariate_normal(cov=matrix).cdf(upper, lower_limit=lower) == pytest.approx(0.9, abs=0.01)
    assert upper.max() < 0.93 * stats.norm.ppf((1 + 0.9 ** (1 / 3)) / 2)


@pytest.mark.parametrize("kind", BANDS)
@pytest.mark.parametrize("side", [1, -1])
def test_censoring_leaves_a_useful_bound_on_the_other_side(kind, side):
    law = Normal(torch.randn(4000), 1)
    y, limit = law.sample(), side * (2 + torch.randn(4000)) + law.mean
    censored = side * y > side * limit
    seen = limit.where(censored, y)
    open_end = {"upper" if side == 1 else "lower": seen.masked_fill(censored, side * math.inf)}
    calibrator = kind().calibrate(law, seen, **open_end)
    near, far = calibrator.predict_interval(law)[::side]
    assert near.isfinite().all() and far.isinf().double().mean() > 0.95
    assert 0.885 < coverage(calibrator.predict_region(law), law.sample()) < 0.94
    assert (law.mean - near).abs().mean() < 1.5


def test_censored_lifetimes_get_a_positive_lower_bound():
    law, limit = Exponential(torch.ones(4000)), 5 * torch.rand(4000)
    y = law.sample()
    calibrator = JointBox().calibrate(law, y.minimum(limit), upper=y.masked_fill(y > limit, math.inf))
    lower, upper = calibrator.predict_interval(law)
    assert 0.07 < lower[0] < -math.log(0.9) and upper.isinf().all()


def test_a_detection_limit_opens_only_the_intervals_that_reach_it():
    law = Normal(3 * torch.randn(4000), 1)
    y = law.sample()
    calibrator = JointBox().calibrate(law, y.clamp(min=0), lower=y.masked_fill(y < 0, -math.inf))
    lower, upper = calibrator.predict_interval(law)
    assert (
        lower[law.mean > 3].isfinite().all() and lower[law.mean < 1].isinf().all() and upper.isfinite().all()
    )
    assert coverage(calibrator.predict_region(law), law.sample()) > 0.885
    with pytest.raises(InputError, match="censored"):
        CTI().calibrate(law, y, upper=y + 1)


def test_masked_rows_do_not_count_and_a_failure_changes_nothing():
    y = torch.cat([torch.arange(1.0, 20.0), torch.tensor([math.nan])])
    calibrator = SplitConformal().calibrate(torch.zeros(20), y, mask=y.isfinite())
    for y_pred, target in ((torch.zeros(20), y), (y, torch.zeros(20))):
        with pytest.raises(InputError, match="finite"):
            calibrator.calibrate(y_pred, target)
    assert (calibrator.q_hat, calibrator.n_calibration) == (18, 19)
    with pytest.raises(RuntimeError, match="not calibrated"):
        SplitConformal().predict_interval(y)


def test_no_rows_to_predict(mixture):
    law = mixture(30, 2, 2)
    assert JointBox().calibrate(law, law.sample()).predict_interval(as_law(law)[:0])[0].shape == (0, 2)


@pytest.mark.parametrize("kind", KINDS[:-1])
def test_mostly_zero_counts_are_not_over_covered(kind):
    law = Ensemble(Poisson, torch.randn(1, 3000, 1) - 2)
    region = kind().calibrate(law, law.sample()).predict_region(law)
    assert coverage(region, law.sample((4,))) == pytest.approx(0.9, abs=0.025)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("alpha", [0.1, 0.15, 0.2, 0.3])
def test_an_atom_that_holds_the_coverage_is_the_whole_interval(alpha, dtype):
    log_mean = torch.linspace(-14, -5.5, 400, dtype=dtype).view(1, -1, 1)
    law = Ensemble(lambda each: Tweedie(each, torch.tensor(0.5), 1.5), log_mean)
    assert (law.cdf(torch.zeros(1, 1)) > 0.92).all()
    lower, upper = JointBox(alpha).calibrate(law, law.sample()).predict_interval(law)
    assert not lower.any() and not upper.any()
