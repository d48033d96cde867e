"""Each metric takes each kind of prediction that it is defined for, and names what it lacks otherwise."""

import pandas as pd
import pytest
import torch
from scipy import stats
from torch import distributions as D
from torch.testing import assert_close

from torchregress import metrics
from torchregress._utils.errors import InputError
from torchregress.distributions import as_law
from torchregress.distributions.adapter import Scalar
from torchregress.losses import create_flow_model
from torchregress.predictions import Point, Quantiles

N = 400
ZEROS, ONES = torch.zeros(N), torch.ones(N)
DISTRIBUTIONS = {
    "student": D.StudentT(3.0, ZEROS, 1.0),
    "cauchy": D.Cauchy(ZEROS, 1.0),
    "gamma": D.Gamma(2 * ONES, 1.0),
    "beta": D.Beta(2 * ONES, 3.0),
    "poisson": D.Poisson(400 * ONES),
    "mixture": D.MixtureSameFamily(D.Categorical(torch.ones(N, 2)), D.Normal(torch.randn(N, 2), 1.0)),
    "independent": D.Independent(D.Normal(torch.zeros(N, 2), 1.0), 1),
    "multivariate": D.MultivariateNormal(torch.zeros(N, 2), torch.eye(2) + 1),
    "transformed": D.TransformedDistribution(D.StudentT(5.0, ZEROS, 1.0), D.AffineTransform(3.0, 2.0)),
    "flow": create_flow_model(1, 2, n_transforms=1, hidden_features=4)(torch.zeros(N, 2)),
    "scalar": Scalar(as_law(D.Normal(ZEROS, 1.0))),
}


@pytest.mark.parametrize("name", DISTRIBUTIONS)
@torch.no_grad()
def test_a_distribution_is_calibrated_for_its_own_draws(name):
    distribution = DISTRIBUTIONS[name]
    y = distribution.sample()
    assert (metrics.marginal_coverage(distribution, y, 0.8) - 0.8).abs().max() < 0.07
    assert stats.kstest(metrics.pit(distribution, y).reshape(N, -1)[:, 0], "uniform").pvalue > 1e-3
    assert_close(metrics.nll(distribution, y).float(), -distribution.log_prob(y).mean(), rtol=1e-3, atol=1e-4)
    # The interval score is the pinball score of its two ends, rescaled.
    assert_close(
        metrics.interval_score(distribution, y, 0.8), 20 * metrics.pinball_score(distribution, y, [0.1, 0.9])
    )
    assert metrics.rmse(distribution, y).isfinite() and metrics.crps(distribution, y) > 0


def test_quantiles_and_points_score_as_what_they_stand_for():
    levels, y = (0.1, 0.5, 0.9), torch.randn(N).double()
    normal = D.Normal(ZEROS, 1.0)
    quantiles = Quantiles(levels, torch.tensor(stats.norm.ppf(levels)).expand(N, 3)[..., None])
    for score in (metrics.crps, metrics.energy_score):
        assert score(quantiles, y) == pytest.approx(metrics.crps(normal, y).item(), abs=1e-3)
        assert score(Point(ZEROS[:, None]), y) == pytest.approx(y.abs().mean().item())
    assert_close(metrics.pit(quantiles, y), normal.cdf(y), atol=0.01, rtol=0)
    assert_close(metrics.pinball_score(quantiles, y, [0.3]), metrics.pinball_score(normal, y, [0.3]))
    with pytest.raises(InputError, match="needs a distribution"):
        metrics.nll(quantiles, y)


def test_a_series_is_read_by_position():
    y, normal = torch.randn(N).double(), D.Normal(ZEROS, 1.0)
    series = pd.Series(y.numpy(), index=range(N, 0, -1))
    for metric in (metrics.pit, metrics.crps, metrics.nll, metrics.rmse):
        assert_close(metric(normal, series), metric(normal, y))


def test_half_precision_rounds_no_target():
    mean, y = torch.full((N, 2), 300.0), 300 + torch.randn(N, 2)
    single = D.MixtureSameFamily(D.Categorical(logits=0 * mean), D.Normal(mean, 1.0))
    half = D.MixtureSameFamily(D.Categorical(logits=0 * mean), D.Normal(mean.bfloat16(), 1.0))
    for metric in (metrics.pit, metrics.nll, metrics.rmse):
        with torch.autocast("cpu", torch.bfloat16):
            found = metric(half, y[:, 0])
        assert_close(found, metric(single, y[:, 0]))
