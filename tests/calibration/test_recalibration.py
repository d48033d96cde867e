import pytest
import torch
from scipy import stats
from torch.distributions import Normal

from torchregress._utils.errors import InputError
from torchregress.calibration import PITRecalibration, VarianceScaling
from torchregress.distributions import Ensemble
from torchregress.distributions.family import NegativeBinomial, Poisson


def test_variance_scaling_recovers_each_targets_scale():
    truth = Normal(torch.randn(5000, 2), torch.tensor([0.5, 3.0]))
    stated, y = Normal(truth.loc, 1), truth.sample()
    scaling = VarianceScaling()
    scaling.load_state_dict(VarianceScaling().fit(stated, y).state_dict())
    law = scaling(stated)
    torch.testing.assert_close(law.stddev, truth.stddev, rtol=0.03, atol=0)
    exact = Normal(truth.loc, law.stddev)
    torch.testing.assert_close(law.log_prob(y), exact.log_prob(y).sum(1))
    torch.testing.assert_close(law.icdf(law.cdf(y)), y, atol=0.01, rtol=0)


def test_pit_recalibration_mends_bias_and_skew_and_stays_a_density():
    stated = Normal(torch.zeros(5000, dtype=torch.float64), 1)
    y, fresh = (torch.tensor(stats.skewnorm(4, scale=1.2).rvs(5000, random_state=seed)) for seed in (0, 1))
    law = PITRecalibration().fit(stated, y)(stated)
    assert stats.kstest(law.cdf(fresh[:, None])[:, 0], "uniform").statistic < 0.03
    grid = torch.linspace(-8, 8, 8001).double()
    assert torch.trapezoid(law[:1].log_prob(grid[:, None, None])[:, 0].exp(), grid) == pytest.approx(
        1, abs=0.005
    )
    assert law.sample().mean() == pytest.approx(y.mean().item(), abs=0.04)


def test_pit_recalibration_of_counts_keeps_whole_numbers():
    log_mean = torch.full((1, 3000, 1), 2.0)
    stated, truth = Ensemble(Poisson, log_mean), NegativeBinomial(log_mean[0], torch.tensor(2.5))
    law, y = PITRecalibration().fit(stated, truth.sample())(stated), truth.sample()
    assert law[:1].log_prob(torch.arange(60.0)[:, None, None]).exp().sum() == pytest.approx(1, abs=1e-3)
    assert law.log_prob(y).mean() > stated.log_prob(y).mean() + 0.03
    with pytest.raises(InputError, match="support"):
        VarianceScaling().fit(stated, y)
