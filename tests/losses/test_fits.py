"""Each method recovers a known truth through its hooks."""

import math

import pytest
import torch
from scipy import stats
from sklearn.linear_model import PoissonRegressor
from torch.testing import assert_close

from torchregress import losses as L
from torchregress.distributions.family import (
    Gamma,
    InverseGaussian,
    NegativeBinomial,
    Tweedie,
    ZeroInflatedPoisson,
)
from torchregress.losses import Objective
from torchregress.losses.robust import robust_start


def near(actual, expected, tolerance):
    assert_close(actual.flatten(), torch.tensor(expected).to(actual).flatten(), atol=tolerance, rtol=0)


@pytest.mark.parametrize("loss", [L.GaussianNLLLoss(), L.BetaNLLLoss(1)])
def test_a_gaussian_fit_is_least_squares(loss, fit):
    x = torch.randn(30, 1)
    y = 0.3 * x + 3 * torch.randn(30, 1)
    line, fitted = stats.linregress(x[:, 0], y[:, 0]), fit(loss, {"x": x, "y": y})
    near(fitted.slopes, line.slope, 5e-3)
    near(fitted.intercepts[1], (y - line.slope * x).var(correction=0).log().item(), 5e-3)


@pytest.mark.parametrize("cls", [L.TukeyBiweightLoss, L.CauchyLoss, L.AdaptiveRobustLoss, L.StudentTLoss])
def test_robust_fits_resist_leverage_points(cls, fit):
    x = torch.randn(200, 3)
    y = x @ torch.tensor([[2.0], [-1.0], [0.0]]) + 0.2 * torch.randn(200, 1)
    x[:30, 0] += 6
    near(fit(cls(), {"x": x, "y": y}).slopes, [2, -1, 0], 0.15)


@pytest.mark.parametrize("unit", [1e-4, 1.0, 1e4])
def test_the_robust_start_survives_two_fifths_of_outliers_in_any_units(unit):
    x = torch.randn(300, 2)
    y = x.sum(1, keepdim=True) + 0.1 * torch.randn(300, 1)
    x[:120] += 5
    slopes, _, scale = robust_start({"x": x, "y": unit * y})
    near(slopes / unit, [1, 1], 0.05)
    assert 0.1 < scale / unit < 0.3


def test_the_robust_start_keeps_rare_categories():
    category = torch.arange(600).clamp(max=200) // 10
    x = torch.nn.functional.one_hot(category).float()
    y = 5.0 * category[:, None] + 0.1 * torch.randn(600, 1)
    slopes, intercepts, _ = robust_start({"x": x, "y": y})
    assert (y - x @ slopes - intercepts).abs().max() < 1


def test_the_adaptive_loss_learns_its_shape():
    x, shapes = torch.randn(1000, 1), []
    for noise in (torch.randn(1000, 1), torch.empty(1000, 1).cauchy_()):
        loss = L.AdaptiveRobustLoss()
        Objective.of(loss).start({"x": x, "y": x + noise})
        shapes.append(loss.alpha.item())
    assert shapes[0] > 1.8
    assert shapes[1] < 0.2


def test_exposure_is_an_offset(fit):
    x, exposure = torch.randn(300, 2).double(), torch.rand(300).double() + 0.05
    y = torch.poisson(exposure * (1 + 0.5 * x[:, 0]).exp())
    reference = PoissonRegressor(alpha=0, tol=1e-8).fit(
        x.numpy(), y / exposure, sample_weight=exposure.numpy()
    )
    fitted = fit(L.PoissonDevianceLoss(), {"x": x, "y": y[:, None], "exposure": exposure})
    near(fitted.slopes, reference.coef_, 1e-4)
    near(fitted.intercepts, reference.intercept_, 1e-4)


@pytest.mark.parametrize(
    ("loss", "family"),
    [(L.NegativeBinomialNLLLoss(), NegativeBinomial), (L.ZeroInflatedPoissonNLLLoss(), ZeroInflatedPoisson)],
)
def test_count_fits_recover_both_parameters(loss, family, fit):
    x, exposure = torch.randn(4000, 1), torch.rand(4000) + 0.5
    y = family(1 + 0.5 * x + exposure.log()[:, None], torch.tensor(-0.5)).sample()
    fitted = fit(loss, {"x": x, "y": y, "exposure": exposure})
    near(torch.cat([fitted.slopes[0], fitted.intercepts]), [0.5, 1, -0.5], 0.1)


@pytest.mark.parametrize(
    ("loss", "family"),
    [
        (L.GammaLoss(), Gamma),
        (L.InverseGaussianLoss(), InverseGaussian),
        (L.TweedieLoss(1.5), lambda *parameters: Tweedie(*parameters, 1.5)),
    ],
)
def test_amount_fits_recover_the_dispersion_and_match_the_total(loss, family, fit):
    x, weight = torch.randn(3000, 1), torch.rand(3000)
    y = family(0.5 * x.expand(-1, 2), torch.tensor([-2.0, 1.0])).sample()
    fitted = fit(loss, {"x": x, "y": y, "weight": weight})
    near(fitted.slopes, [0.5, 0.5], 0.1)
    near(loss.log_dispersion, [-2, 1], 0.1)
    biased = fitted.outputs + torch.tensor([0.2, 0.6])[:, None, None]
    Objective.of(loss).finish(biased, {"x": x, "y": y, "weight": weight})
    assert_close(weight @ loss.distribution(biased).mean.mean(0), weight @ y, rtol=1e-4, atol=0)


@pytest.mark.parametrize("cls", [L.CensoredGaussianNLLLoss, L.AFTLoss, L.WeibullAFTLoss])
def test_censored_fits_see_through_every_kind_of_censoring(cls, fit):
    x, loss = torch.randn(3000, 1), cls()
    y = loss.distribution((1 + 0.8 * x, torch.full_like(x, -0.5))).sample()
    low, high = y.quantile(torch.tensor([0.15, 0.7]))
    binned = (torch.rand_like(y) < 0.5) & (low < y) & (y < high)
    lower = y.floor().where(binned, y).clamp(low, high).masked_fill(y < low, -math.inf)
    upper = y.ceil().where(binned, y).clamp(low, high).masked_fill(y > high, math.inf)
    fitted = fit(loss, {"x": x, "y": y.clamp(low, high), "lower": lower, "upper": upper})
    near(torch.cat([fitted.slopes[0], fitted.intercepts]), [0.8, 1, -0.5], 0.08)


def test_quantiles_cover_and_never_cross(fit):
    x, loss = torch.rand(2000, 1), L.MultiQuantileLoss([0.1, 0.5, 0.9])
    y = torch.tensor([0.0, 10.0]) + x * torch.randn(2000, 2)
    fitted = fit(loss, {"x": x, "y": y})
    below = y[:, None] < loss.predict(fitted.outputs).values
    near(below.float().mean(0), [0.1, 0.1, 0.5, 0.5, 0.9, 0.9], 0.01)
    assert (loss.predict(fitted.network(x - 5).detach()).values.diff(dim=1) >= 0).all()


def test_propensity_weights_undo_selection(fit):
    x = torch.randn(20_000, 1)
    y = x + torch.randn(20_000, 1)
    propensity = 0.1 + 0.8 * (2 * y[:, 0]).sigmoid()
    seen = torch.rand(20_000) < propensity
    batch = {"x": x[seen], "y": y[seen], "propensity": propensity[seen]}
    near(fit(L.PropensityWeightedLoss(), batch).intercepts, 0, 0.05)
    assert fit(L.MSELoss(), batch).intercepts > 0.3


@pytest.mark.parametrize("cls", [L.DensityWeightedLoss, L.LDSLoss])
def test_rarity_weights_lower_the_error_in_the_tails(cls, fit):
    x = torch.randn(2000, 1)
    y = (x + torch.randn(2000, 1)) / 2**0.5
    plain, weighted = ((fit(loss, {"x": x, "y": y}).outputs[0] - y).abs() for loss in (L.MSELoss(), cls()))
    assert weighted[y.abs() > 2].mean() < 0.8 * plain[y.abs() > 2].mean()
