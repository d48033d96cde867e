"""Each bare loss against SciPy, scikit-learn or a closed form."""

import math

import numpy as np
import pytest
import torch
from scipy import integrate, special, stats
from sklearn import metrics
from torch.testing import assert_close

from torchregress import losses as L
from torchregress._utils.errors import InputError
from torchregress.losses import Objective


def t(*values):
    return torch.tensor(values, dtype=torch.float64)


LOG_2, NORMAL = t(2).log(), (t(2), t(4).log())


@pytest.mark.parametrize(
    ("loss", "arguments", "expected"),
    [
        (L.GaussianNLLLoss(), (NORMAL, t(3)), 1.737086),
        (L.GaussianNLLLoss(fixed_variance=4), (t(2), t(3)), 1.737086),
        (L.BetaNLLLoss(0), (NORMAL, t(3)), 1.737086),
        (L.CensoredGaussianNLLLoss(), (NORMAL, t(3), t(1)), 1.175912),
        (L.CensoredGaussianNLLLoss(), (NORMAL, t(3), t(-1)), 0.368946),
        (L.CensoredGaussianNLLLoss(), (NORMAL, t(math.nan), t(1), t(2), t(4)), 1.074862),
        (L.CensoredGaussianNLLLoss(), (NORMAL, t(3), t(1), t(math.nan), t(math.nan)), 1.175912),
        (L.CensoredGaussianNLLLoss(), (NORMAL, t(0), None, t(3)), 1.175912),
        (L.AFTLoss(), ((t(1), LOG_2), t(3)), -stats.lognorm.logpdf(3, 2, scale=math.e)),
        (L.AFTLoss(), ((t(1), LOG_2), t(3), t(1)), -stats.lognorm.logsf(3, 2, scale=math.e)),
        (L.WeibullAFTLoss(), ((t(1), LOG_2), t(3), t(-1)), -stats.weibull_min.logcdf(3, 0.5, scale=math.e)),
        (L.CensoredQuantileLoss(0.3), (t(0, 3, 6), t(0, 0, 0), None, t(2, 2, 2), t(5, 5, 5)), 1.3 / 3),
        (L.PoissonDevianceLoss(), (LOG_2, t(3)), 0.216395),
        (L.TweedieLoss(1.5), (LOG_2, t(3)), 0.142865),
        (L.TweedieLoss(1.5), (LOG_2, t(0)), 2.828427),
        (L.GammaLoss(), (LOG_2, t(3)), 0.094535),
        (L.InverseGaussianLoss(), (LOG_2, t(3)), 0.041667),
        (L.NegativeBinomialNLLLoss(), ((LOG_2, t(1.5).log()), t(3)), 2.167035),
        (L.NegativeBinomialNLLLoss(), (LOG_2, t(3)), -stats.nbinom.logpmf(3, 1, 1 / 3)),
        (L.ZeroInflatedPoissonNLLLoss(), ((LOG_2, t(0.25).logit()), t(3)), 2.0),
        (L.ZeroInflatedPoissonNLLLoss(), ((LOG_2, t(0.25).logit()), t(0)), 1.045541),
        (L.WeightedHuberLoss(delta=1.5), (t(0, 0), t(1, 4)), special.huber(1.5, [1, 4]).mean()),
        (L.CauchyLoss(2), (t(0), t(1)), math.log(1.25)),
        (L.TukeyBiweightLoss(), (t(0), t(2)), 1.657663),
        (L.TukeyBiweightLoss(3), (t(0), t(20)), 1.5),
        (L.BarronLoss(2), (t(0), t(2)), 2),
        (L.BarronLoss(1), (t(0), t(2)), math.sqrt(5) - 1),
        (L.BarronLoss(0), (t(0), t(2)), math.log(3)),
        (L.BarronLoss(-2, scale=2), (t(0), t(4)), 1),
        (L.BarronLoss(-math.inf), (t(0), t(2)), 1 - math.exp(-2)),
        (L.StudentTLoss(), ((t(1), LOG_2, LOG_2), t(3)), -stats.t.logpdf(3, 4, 1, 2)),
        (L.ExpectileLoss(0.8), (t(0, 0), t(1, -2)), 1.6),
        (L.FocalRLoss(0.5, 2, "mae"), (t(0), t(2)), 2 * special.expit(1) ** 2),
        (L.PropensityWeightedLoss(), (t(0, 0, 0), t(1, 2, math.nan), t(0.5, 0.25, 0.5), t(1, 1, 0)), 3),
        (L.PropensityWeightedLoss(normalize_weights=False), (t(0, 0), t(1, 2), t(0.5, 0), t(1, 1)), 201),
    ],
)
def test_known_values(loss, arguments, expected):
    assert loss(*arguments).item() == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("p", [0, 1, 1.2, 1.9, 2, 2.5, 3, 4])
def test_deviances_match_scikit_learn(p):
    y, mu, weights = torch.rand(3, 20, dtype=torch.float64) * 5 + 0.1
    expected = metrics.mean_tweedie_deviance(y, mu, sample_weight=weights, power=p) / 2
    assert L.TweedieLoss(p)(mu.log() if p else mu, y, weights=weights).item() == pytest.approx(expected)


def test_pinball_losses_match_scikit_learn():
    levels, y_pred, y = [0.1, 0.5, 0.8], torch.randn(9, 3, 2), torch.randn(9, 2)
    each = [metrics.mean_pinball_loss(y, y_pred[:, i], alpha=q) for i, q in enumerate(levels)]
    assert L.QuantileLoss(0.1)(y_pred[:, 0], y).item() == pytest.approx(each[0])
    for shaped in (y_pred, y_pred.flatten(1)):
        assert L.MultiQuantileLoss(levels)(shaped, y).item() == pytest.approx(np.mean(each))
    ordered = y_pred.sort(1).values
    assert_close(L.QuantileCrossoverLoss(levels, 2)(ordered, y), 2 * L.MultiQuantileLoss(levels)(ordered, y))


@pytest.mark.parametrize("alpha", [1e-6, 0.5, 1, 1.5, 1.95, 2 - 1e-6])
def test_the_adaptive_loss_is_a_normalised_density(alpha):
    loss = L.AdaptiveRobustLoss(alpha, scale_init=2).double().requires_grad_(False)
    total, _ = integrate.quad(lambda r: math.exp(-loss(t(0), t(r))), 0, math.inf, epsabs=1e-5)
    assert 2 * total == pytest.approx(1, abs=1e-4)


def test_beta_one_gives_the_mean_the_gradient_of_squared_error():
    mean, log_variance, y = torch.randn(3, 5)
    L.BetaNLLLoss(1, reduction="sum")((mean.requires_grad_(), log_variance), y).backward()
    assert_close(mean.grad, mean.detach() - y)


def test_the_multivariate_gaussian_matches_scipy_and_marginalises_masked_targets():
    mean, y, root = torch.randn(3, 3, 3, dtype=torch.float64)
    covariance, loss = root @ root.T + torch.eye(3), L.MultivariateGaussianLoss(0, "none")
    expected = -stats.multivariate_normal.logpdf(y - mean, cov=covariance)
    for given in (covariance, covariance.expand(3, 3, 3)):
        assert_close(loss(mean, y, given), t(*expected))
    mask = torch.tensor([True, True, False]).expand(3, 3)
    marginal = loss(mean[:, :2], y[:, :2], covariance[:2, :2])
    assert_close(loss(mean, y.where(mask, math.nan), covariance, mask=mask), marginal)
    assert loss(mean, y, -covariance).isnan().all()


@pytest.mark.parametrize("cls", [L.CensoredGaussianNLLLoss, L.AFTLoss, L.WeibullAFTLoss])
@pytest.mark.parametrize("z", [40.0, 1e5])
def test_far_censoring_still_pulls_the_right_way(cls, z):
    loc, ones = torch.tensor([-z, z, -z, z], requires_grad=True), torch.ones(4)
    codes, lower = torch.tensor([1, -1, 0, 0]), torch.tensor([math.nan, math.nan, 1, 1])
    for bounds in ((), (lower, lower + 1)):
        value = cls()((loc, torch.zeros(4)), ones, codes, *bounds)
        (gradient,) = torch.autograd.grad(value, loc)
        assert value.isfinite()
        assert gradient.isfinite().all()
        assert torch.equal(gradient.sign(), loc.sign())


@pytest.mark.parametrize("cls", [L.CensoredGaussianNLLLoss, L.AFTLoss, L.WeibullAFTLoss])
def test_intervals_stay_finite_at_extreme_outputs(cls):
    ends = torch.tensor([[1, 1], [1, 2], [1, math.inf], [-math.inf, 1], [0, 1], [-math.inf, math.inf]])
    outputs = torch.cartesian_prod(*[torch.tensor([-100.0, 0, 100])] * 2)[:, None].repeat(1, 6, 1)
    values = Objective.of(cls()).training_loss(
        outputs.requires_grad_(), {"lower": ends[:, :1], "upper": ends[:, 1:]}
    )
    assert values.isfinite().all()
    assert torch.autograd.grad(values.sum(), outputs)[0].isfinite().all()


@pytest.mark.parametrize("cls", [L.PoissonDevianceLoss, L.TweedieLoss, L.GammaLoss, L.InverseGaussianLoss])
def test_an_extreme_log_mean_is_pulled_back(cls):
    log_mean = torch.tensor([-100.0, 100.0], requires_grad=True)
    cls()(log_mean, torch.ones(2)).backward()
    assert log_mean.grad[0] < 0 <= log_mean.grad[1]


def test_density_weights_match_an_exact_kernel_estimate():
    y, loss = torch.randn(300).exp(), L.DensityWeightedLoss(0.4, reweight_factor=0.5)
    loss.fit_density(y)
    rarity = 1 / t(*stats.norm.pdf(y[:, None] - y, scale=0.4).sum(1)).float()
    assert_close(loss.weight(y), 0.5 + 0.5 * rarity / rarity.mean(), rtol=0.01, atol=0)
    assert loss.weight(torch.tensor([-1e30, 1e30])).max() <= loss.weight(y).max()


@pytest.mark.parametrize(
    ("name", "kernel"),
    [("gaussian", stats.norm.pdf), ("laplace", stats.laplace.pdf), ("triang", stats.triang(0.5, -1, 2).pdf)],
)
def test_lds_weights_match_a_smoothed_histogram(name, kernel):
    y, loss = torch.randn(300, dtype=torch.float64), L.LDSLoss(name)
    loss.fit(y, n_bins=30)
    counts, edges = np.histogram(y, 30)
    rarity = 1 / np.convolve(counts, kernel(np.arange(-6, 7) / 2), "same")[np.digitize(y, edges[1:-1])]
    assert_close(loss.weight(y), t(*rarity / rarity.mean()))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: L.TweedieLoss(0.5), "p must"),
        (lambda: Objective.of(L.TweedieLoss(2.5)).start({}), "distribution"),
        (lambda: L.GammaLoss()(t(0), t(0)), "above 0"),
        (lambda: L.TweedieLoss()(t(0), t(-1)), "at least 0"),
        (lambda: L.NegativeBinomialNLLLoss()(t(0), t(1), theta=0), "theta"),
        (lambda: L.BetaNLLLoss(-1), "beta"),
        (lambda: L.CauchyLoss(0), "positive"),
        (lambda: L.QuantileLoss(1), "between 0 and 1"),
        (lambda: L.MultiQuantileLoss([0.9, 0.1]), "ascending"),
        (lambda: L.LDSLoss()(t(0), t(0)), "Fit"),
        (lambda: L.LDSLoss().fit(t(math.nan)), "finite"),
        (lambda: L.FocalRLoss(base_loss="l2"), "base_loss"),
        (lambda: L.PropensityWeightedLoss()(t(0), t(0), t(2)), "probabilities"),
        (lambda: L.AFTLoss()(NORMAL, t(1), t(2)), "censoring"),
        (lambda: L.AFTLoss()(NORMAL, t(1), None, t(3), t(2)), "lower bound"),
        (lambda: Objective.of(L.MultivariateGaussianLoss()).start({}), "multivariate_gaussian"),
    ],
)
def test_bad_settings_are_refused(call, message):
    with pytest.raises(InputError, match=message):
        call()
