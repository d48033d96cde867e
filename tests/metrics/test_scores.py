import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn.metrics import mean_pinball_loss
from torch.distributions import LogNormal, MultivariateNormal, Normal, Poisson

from torchregress import metrics
from torchregress._utils.errors import InputError
from torchregress.distributions import Ensemble, Transformed
from torchregress.distributions.location import Gaussian
from torchregress.distributions.scaling import TargetScaler
from torchregress.predictions import Point, Quantiles


@pytest.fixture
def scoringrules():
    return pytest.importorskip("scoringrules")


@pytest.mark.parametrize("draws", [2, 7, 50])
def test_crps_equals_scoringrules(scoringrules, draws):
    samples, y = torch.randn(draws, 7).double().round(decimals=1), torch.randn(7).double()
    expected = scoringrules.crps_ensemble(y.numpy(), samples.T.numpy(), estimator="fair")
    np.testing.assert_allclose(metrics.crps(samples, y, reduction="none"), expected, atol=1e-12)


def test_normal_crps_and_interval_score_equal_scoringrules(scoringrules):
    mean, scale, y = torch.randn(9).double(), torch.rand(9).double() + 0.1, torch.randn(9).double()
    law, (lower, upper) = Normal(mean, scale), stats.norm(mean, scale).interval(0.8)
    assert metrics.crps(law, y) == pytest.approx(scoringrules.crps_normal(y, mean, scale).mean())
    expected = scoringrules.interval_score(y.numpy(), lower, upper, 0.2).mean()
    assert metrics.interval_score(law, y, 0.8) == pytest.approx(expected)


@pytest.mark.parametrize("draws", [2, 7, 8])
def test_energy_score_equals_scoringrules(scoringrules, draws):
    samples, y = torch.randn(draws, 5, 3).double(), torch.randn(5, 3).double()
    expected = scoringrules.es_ensemble(y.numpy(), samples.transpose(0, 1).numpy(), estimator="fair")
    np.testing.assert_allclose(metrics.energy_score(samples, y, reduction="none"), expected)


def test_a_million_sorted_draws_need_no_table_of_pairs():
    samples, y = torch.randn(10**6, 1).sort(0).values, torch.tensor([0.3])
    exact = metrics.crps(Normal(torch.zeros(1), 1), y).item()
    assert metrics.crps(samples, y) == pytest.approx(exact, abs=2e-3)
    assert metrics.energy_score(samples, y, partners=4) == pytest.approx(exact, abs=2e-3)


def test_few_draws_are_unbiased():
    y = torch.randn(50_000)
    assert metrics.crps(torch.randn(3, 50_000), y) == pytest.approx(np.pi**-0.5, abs=0.01)


@given(st.floats(1e-6, 1e6), st.floats(-1e6, 1e6), st.integers(2, 12))
def test_sample_scores_follow_the_units_and_agree_on_one_target(scale, shift, draws):
    samples, y = torch.randn(draws, 3).double(), torch.randn(3).double()
    for score in (metrics.crps, metrics.energy_score):
        moved = score(scale * (samples + shift), scale * (y + shift)) / scale
        assert moved == pytest.approx(metrics.crps(samples, y).item(), abs=1e-8)


def test_scoring_a_distribution_leaves_the_random_state_alone():
    law, state = Poisson(torch.full((4,), 3.0)), torch.get_rng_state()
    assert metrics.crps(law, torch.ones(4)) > 0
    assert torch.equal(torch.get_rng_state(), state)


def test_pinball_equals_scikit_learn():
    levels, values, y = (0.1, 0.5, 0.8), torch.randn(3, 3).sort().values, torch.randn(3)
    expected = np.mean([mean_pinball_loss(y, values[:, j], alpha=level) for j, level in enumerate(levels)])
    assert metrics.pinball_score(values, y, levels) == pytest.approx(expected)
    assert metrics.pinball_score(Quantiles(levels, values[..., None]), y) == pytest.approx(expected)


def test_nll_is_joint_over_targets():
    y = torch.randn(2, 2)
    expected = -stats.norm.logpdf(y).sum(1).mean()
    assert metrics.nll(Normal(torch.zeros(2, 2), 1), y) == pytest.approx(expected)
    assert metrics.nll(MultivariateNormal(torch.zeros(2, 2), torch.eye(2)), y) == pytest.approx(expected)


def test_censored_nll_of_exact_right_left_and_interval_rows():
    lower, upper = torch.tensor([[3, 3, -torch.inf, 2], [3, torch.inf, 3, 4]])
    values = metrics.censored_nll(Normal(torch.full((4,), 2.0), 2), lower, upper, reduction="none")
    np.testing.assert_allclose(values, [1.737086, 1.175912, 0.368946, 1.074862], atol=1e-6)
    truth = stats.lognorm(1)
    expected = -np.log([truth.pdf(3), truth.sf(3), truth.cdf(3), truth.cdf(4) - truth.cdf(2)])
    values = metrics.censored_nll(LogNormal(torch.zeros(4), 1), lower, upper, reduction="none")
    np.testing.assert_allclose(values, expected, atol=1e-6)


def test_censored_nll_stays_exact_forty_sigma_out():
    scaler, lower, upper = TargetScaler(1), torch.tensor([80.0]), torch.tensor([torch.inf])
    scaler.spread.fill_(2)
    members = Ensemble(lambda loc: Gaussian(loc, 0 * loc), torch.zeros(3, 1, 1))
    for law in (Normal(torch.zeros(1), 2), Transformed(members, scaler)):
        assert metrics.censored_nll(law, lower, upper) == pytest.approx(-stats.norm.logsf(40))


SCORES = {
    "rmse": lambda mean, y: metrics.rmse(mean, y),
    "point": lambda mean, y: metrics.rmse(Point(mean.reshape(len(mean), -1)), y),
    "nll": lambda mean, y: metrics.nll(Normal(mean, 1), y),
    "crps": lambda mean, y: metrics.crps(torch.stack([mean, mean + 1]), y),
    "energy": lambda mean, y: metrics.energy_score(torch.stack([mean, mean + 1]), y),
    "pinball": lambda mean, y: metrics.pinball_score(mean[:, None], y, [0.3]),
    "interval": lambda mean, y: metrics.interval_score((mean, mean + 1), y, 0.9),
    "coverage": lambda mean, y: metrics.joint_coverage((mean, mean + 1), y),
    "calibration": lambda mean, y: metrics.calibration_error(Normal(mean, 1), y),
}


@pytest.mark.parametrize("n", [1, 2, 5])
@pytest.mark.parametrize("score", SCORES.values(), ids=SCORES)
def test_a_column_never_broadcasts_against_a_row(score, n):
    mean, y = torch.randn(n), torch.randn(n)
    assert score(mean[:, None], y) == score(mean, y[:, None]) == score(mean, y)
    for wrong in (torch.randn(n + 1), torch.randn(n, 2)):
        with pytest.raises(InputError, match="must agree"):
            score(mean, wrong)
