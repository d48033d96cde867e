import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from torch.testing import assert_close

from torchregress.distributions.family import (
    Gamma,
    InverseGaussian,
    NegativeBinomial,
    Poisson,
    Tweedie,
    ZeroInflatedPoisson,
)
from torchregress.distributions.location import (
    Gaussian,
    LogNormal,
    SmallestExtreme,
    StudentT,
    Weibull,
    censored_log_prob,
)


def t(value):
    return torch.tensor(value, dtype=torch.float64)


def log(value):
    return t(value).log()


COUNTS = np.arange(60)
INFLATED = stats.rv_discrete(values=(COUNTS, 0.75 * stats.poisson(3).pmf(COUNTS) + 0.25 * (COUNTS == 0)))
TAILED = [
    (Gaussian(t(1.0), log(4.0)), stats.norm(1, 2)),
    (SmallestExtreme(t(1.0), log(2.0)), stats.gumbel_l(1, 2)),
    (LogNormal(log(3.0), log(0.5)), stats.lognorm(0.5, scale=3)),
    (Weibull(log(3.0), log(0.5)), stats.weibull_min(2, scale=3)),
]
WITH_QUANTILES = [
    *TAILED,
    (StudentT(t(1.0), log(2.0), t(4.5)), stats.t(4.5, 1, 2)),
    (Gamma(log(3.0), log(0.5)), stats.gamma(2, scale=1.5)),
]
PAIRS = [
    *WITH_QUANTILES,
    (InverseGaussian(log(3.0), log(0.5)), stats.invgauss(1.5, scale=2)),
    (Poisson(log(3.0)), stats.poisson(3)),
    (NegativeBinomial(log(3.0), log(1.5)), stats.nbinom(1.5, 1.5 / 4.5)),
    (ZeroInflatedPoisson(log(3.0), log(1 / 3)), INFLATED),
]


@pytest.mark.parametrize(("law", "reference"), PAIRS)
def test_a_family_matches_scipy(law, reference):
    y = t([-1, 0, 0.5, 1, 3, 20])
    density = reference.logpmf if law.support.is_discrete else reference.logpdf
    assert_close(law.log_prob(y), t(density(y.numpy())))
    assert_close(law.cdf(y), t(reference.cdf(y.numpy())))
    assert_close(law.cdf(t([-math.inf, math.inf])), t([0, 1]))
    assert_close((law.mean, law.variance), (t(reference.mean()), t(reference.var())))
    draws = law.sample((20_000,))
    assert law.support.check(draws).all()
    assert_close((draws[:, None] <= y).double().mean(0), law.cdf(y), atol=0.012, rtol=0)


@pytest.mark.parametrize(("law", "reference"), WITH_QUANTILES)
def test_quantiles_match_scipy(law, reference):
    levels = t([0, 1e-4, 0.3, 0.99, 1])
    assert_close(law.icdf(levels), t(reference.ppf(levels.numpy())))


@pytest.mark.parametrize(("law", "reference"), TAILED)
def test_tails_and_intervals_match_scipy(law, reference):
    y = t([1e-8, 0.5, 3, 40])
    assert_close(law.log_tail(y, above=torch.zeros_like(y, dtype=torch.bool)), t(reference.logcdf(y.numpy())))
    assert_close(law.log_survival(y), t(reference.logsf(y.numpy())))
    lower, upper = t([-np.inf, -np.inf, 0, 0.1, 1, 4, 5, 2]), t([np.inf, 2, 2, 0.2, 5, 6, np.inf, 2 + 1e-7])
    assert_close(censored_log_prob(law, lower, upper), log(reference.cdf(upper) - reference.cdf(lower)))


@given(st.floats(1.05, 1.95), st.floats(-2, 4), st.floats(-4, 3))
def test_tweedie_matches_the_plain_sum_over_counts(p, log_mean, log_dispersion):
    law, mu, phi = Tweedie(t(log_mean), t(log_dispersion), p), math.exp(log_mean), math.exp(log_dispersion)
    rate, y = mu ** (2 - p) / (phi * (2 - p)), mu * np.array([0.8, 1.0, 1.3])
    counts = np.arange(1, 2 * rate + 100)[:, None]
    mass, sums = (
        stats.poisson.pmf(counts, rate),
        (counts * (2 - p) / (p - 1), 0, phi * (p - 1) * mu ** (p - 1)),
    )
    assert_close(law.log_prob(t(0.0)), t(-rate))
    assert_close(
        law.log_prob(t(y)).exp(), t((mass * stats.gamma.pdf(y, *sums)).sum(0)), rtol=1e-5, atol=1e-12
    )
    assert_close(
        law.cdf(t(y)), t(math.exp(-rate) + (mass * stats.gamma.cdf(y, *sums)).sum(0)), rtol=0, atol=1e-6
    )


def test_tweedie_draws_have_its_moments_and_its_atom():
    law = Tweedie(log([0.5, 20.0]), log(2.0), 1.4)
    draws = law.sample((50_000,))
    assert_close((draws.mean(0), draws.var(0)), (law.mean, law.variance), rtol=0.05, atol=0)
    assert_close((draws == 0).double().mean(0), law.cdf(t(0.0)), atol=0.01, rtol=0)
    assert law.cdf(t([-1, math.inf])).tolist() == [0, 1]


def test_large_counts_keep_their_precision_in_float32():
    log_mean, y = torch.tensor(1e6).log(), torch.tensor(1e6)
    mean = log_mean.double().exp().item()
    assert Poisson(log_mean).log_prob(y) == pytest.approx(stats.poisson.logpmf(1e6, mean), abs=1e-4)
    expected = stats.nbinom.logpmf(1e6, math.exp(9), 1 / (1 + mean / math.exp(9)))
    assert NegativeBinomial(log_mean, torch.tensor(9.0)).log_prob(y) == pytest.approx(expected, abs=1e-4)
