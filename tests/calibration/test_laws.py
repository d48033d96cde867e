import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from torch import distributions as D

from torchregress._utils.errors import InputError
from torchregress.distributions import Ensemble, GaussianMixture, Law, Scalar, as_law
from torchregress.distributions.family import InverseGaussian, Poisson, Tweedie, ZeroInflatedPoisson
from torchregress.distributions.mixture import mixture_log_prob
from torchregress.distributions.scaling import TargetScaler
from torchregress.predictions import Quantiles

LEVELS = torch.tensor([1e-4, 0.05, 0.5, 0.9, 0.9999], dtype=torch.float64)[:, None, None]
FAMILIES = {
    "normal": lambda raw: D.Normal(raw, 3.0),
    "gamma": lambda raw: D.Gamma(raw.exp() + 0.2, 2.0),
    "inverse_gaussian": lambda raw: InverseGaussian(raw, raw.new_tensor(-1.0)),
    "poisson": lambda raw: Poisson(raw + 1),
    "zero_inflated": lambda raw: ZeroInflatedPoisson(raw + 2, raw.new_tensor(0.0)),
    "tweedie": lambda raw: Tweedie(raw, raw.new_tensor(0.0), 1.5),
}
every_family = pytest.mark.parametrize("family", FAMILIES.values(), ids=FAMILIES)


def warp(spread=1.0):
    scaler = TargetScaler(1)
    scaler.knee.fill_(2), scaler.centre.fill_(1), scaler.spread.fill_(spread)
    return scaler


@every_family
def test_ensemble_agrees_with_its_own_draws(family):
    law = Ensemble(family, 0.5 * torch.randn(3, 3, 2, dtype=torch.float64))
    draws, points = law.sample((20_000,)), law.points(500)
    assert points.shape == (500, 3, 2)
    assert ((draws.mean(0) - law.mean).abs() < 0.04 * law.stddev).all()
    assert ((points.mean(0) - law.mean).abs() < 0.04 * law.stddev).all()
    torch.testing.assert_close(draws.var(0), law.variance, rtol=0.15, atol=0)
    torch.testing.assert_close(
        draws[:, 0].T.cov(), law.covariance[0], atol=0.1 * law.variance[0].max(), rtol=0
    )
    torch.testing.assert_close((draws <= law.mean).double().mean(0), law.cdf(law.mean), atol=0.015, rtol=0)


@every_family
def test_icdf_is_the_least_value_that_reaches_the_level(family):
    law = Ensemble(family, torch.randn(3, 80, 1, dtype=torch.float64))
    y = law.icdf(LEVELS)
    assert (law.cdf(y) >= LEVELS - 1e-8).all()
    assert (law.cdf(y - (1 if law.discrete else 1e-4 * y.abs() + 1e-300)) < LEVELS).all()
    assert (law.icdf(torch.tensor(1.0)) == math.inf).all()


@every_family
def test_one_member_is_its_member(family):
    outputs = torch.randn(1, 5, 2)
    law, member = Ensemble(family, outputs), family(outputs[0])
    y = member.sample()
    torch.testing.assert_close(law.log_prob(y.double()), member.log_prob(y).sum(-1))
    torch.testing.assert_close(law.variance, member.variance)
    assert law.low == -math.inf or law.log_prob(-y - 1).isneginf().all()


@given(st.floats(-6, 6), st.floats(0, 1e4), st.floats(1e-4, 1 - 1e-4))
def test_quantiles_of_far_and_uneven_modes(log_scale, gap, level):
    centres, scales = torch.tensor([0, gap]).double(), torch.tensor([1, math.exp(log_scale)]).double()
    law = GaussianMixture(
        torch.tensor([[0.0, -1.0]]).double(), centres.view(1, 2, 1), 1 / scales.view(1, 2, 1, 1)
    )
    y = law.icdf(torch.tensor(level, dtype=torch.float64)).item()
    assert stats.norm(centres, scales).cdf(y) @ law.weights[0].numpy() == pytest.approx(level, abs=1e-7)


def test_quantiles_without_moments_and_of_huge_counts():
    cauchy = Ensemble(lambda loc: D.Cauchy(loc, 1.0), torch.zeros(2, 1, 1, dtype=torch.float64))
    np.testing.assert_allclose(cauchy.icdf(LEVELS).flatten(), stats.cauchy.ppf(LEVELS.flatten()), 1e-6, 1e-8)
    counts = Ensemble(Poisson, torch.full((1, 1, 1), math.log(1e6), dtype=torch.float64))
    np.testing.assert_allclose(
        counts.icdf(LEVELS).flatten(), stats.poisson(1e6).ppf(LEVELS.flatten()), atol=1
    )


@pytest.mark.parametrize("d", [1, 2, 6])
def test_mixture_density_of_many_points(d, mixture):
    law = mixture(3, 4, d)
    y = 3 * law.sample((5, 7))
    torch.testing.assert_close(
        law.log_prob(y), mixture_log_prob(y, law.log_weights, law.centres, law.factors)
    )


def test_defaults_come_from_points(mixture):
    exact = mixture(4, 3, 2)

    class Bare(Law):
        log_prob, points = staticmethod(exact.log_prob), staticmethod(exact.points)

    bare, y = Bare(4, 2), exact.sample((3,))
    torch.testing.assert_close(bare.mean, exact.mean, atol=0.08, rtol=0)
    torch.testing.assert_close(bare.covariance, exact.covariance, atol=0.25, rtol=0.05)
    torch.testing.assert_close(bare.cdf(y), exact.cdf(y), atol=0.03, rtol=0)
    assert ((exact.cdf(bare.icdf(torch.tensor(0.3))) - 0.3).abs() < 0.03).all()


def test_modes():
    centres, factors = (
        torch.tensor([[[0.0, 0.0], [9.0, 5.0]]]),
        torch.eye(2) * torch.tensor([1, 1e2]).view(1, 2, 1, 1),
    )
    torch.testing.assert_close(
        GaussianMixture(torch.tensor([[0.0, -8]]), centres, factors).mode, centres[:, 1]
    )
    assert as_law(D.Gamma(torch.tensor([3.0]), 2.0)).mode.item() == pytest.approx(1, abs=0.005)
    assert Ensemble(Poisson, torch.tensor([[[40.5]]]).log()).mode.item() == 40


@pytest.mark.parametrize(
    "base",
    [
        lambda: Ensemble(FAMILIES["normal"], torch.zeros(1, 1, 1)),
        lambda: as_law(D.MultivariateNormal(torch.zeros(1, 1), 9 * torch.eye(1))),
    ],
)
def test_warped_law_has_a_true_density_and_mean(base):
    law = base().transformed(warp(0.5))
    grid = 2 * torch.linspace(-12, 14, 4001).double().sinh()
    assert torch.trapezoid(law.log_prob(grid[:, None, None])[:, 0].exp(), grid) == pytest.approx(1, abs=1e-3)
    assert law.mean.item() == pytest.approx(2 * math.sinh(1) * math.exp(1.5**2 / 2), rel=1e-4)
    assert law.icdf(torch.tensor(0.5)).item() == pytest.approx(2 * math.sinh(1), rel=1e-4)
    assert law.mean.dtype == torch.float64


def test_an_atom_keeps_its_mass_in_any_units():
    scaler = TargetScaler(1)
    scaler.spread.fill_(1000)
    base = Ensemble(FAMILIES["tweedie"], torch.zeros(1, 1, 1))
    assert base.transformed(scaler).log_prob(torch.zeros(1, 1)).item() == pytest.approx(-2)
    assert base.transformed(scaler).log_prob(torch.tensor([[1e3]])) == pytest.approx(
        base.log_prob(torch.ones(1, 1)) - math.log(1e3)
    )


def test_quantiles_get_the_local_slope():
    moved = Quantiles((0.1, 0.9), torch.tensor([[[-1.0], [1.0]]]), scale=3.0).transformed(warp())
    assert moved.values.flatten().tolist() == pytest.approx([0, 2 * math.sinh(2)])
    assert moved.scale.item() == pytest.approx(3 * 2 * math.cosh(1))


def test_scalar_view_matches_torch():
    normal, y = D.Normal(torch.randn(4), 2.0), torch.randn(3, 4)
    view = Scalar(as_law(normal))
    assert view.event_shape == () and view.sample((2,)).shape == (2, 4)
    for method in ("log_prob", "cdf", "icdf"):
        torch.testing.assert_close(
            getattr(view, method)(y.sigmoid().double()), getattr(normal, method)(y.sigmoid())
        )


@pytest.mark.parametrize(
    "build",
    [
        lambda a: D.StudentT(4, a, 1.0),
        lambda a: D.Independent(D.Laplace(a.outer(a), 1.0), 1),
        lambda a: D.MultivariateNormal(a.outer(a), torch.eye(3) + 1),
        lambda a: D.MixtureSameFamily(D.Categorical(a.outer(a)), D.Normal(a.outer(a), 1.0)),
        lambda a: D.TransformedDistribution(D.Normal(a, 0.3), D.ExpTransform()),
        lambda a: D.NegativeBinomial(5, logits=a),
        lambda a: D.Beta(a, 2.0),
    ],
)
def test_torch_distributions_become_laws(build):
    distribution = build(torch.tensor([0.5, 1.0, 2.0]))
    law, y, state = as_law(distribution), distribution.sample((4000,)), torch.get_rng_state()
    columns = y.reshape(4000, 3, -1)
    torch.testing.assert_close(law.log_prob(columns), distribution.log_prob(y))
    assert (((columns <= law.icdf(torch.tensor(0.7))).double().mean(0) - 0.72).abs() < 0.07).all()
    assert state.equal(torch.get_rng_state())
    if law.sliceable:
        torch.testing.assert_close(law[1:].log_prob(columns[:, 1:]), law.log_prob(columns)[:, 1:])


def test_a_distribution_needs_rows():
    with pytest.raises(InputError, match="for each row"):
        as_law(D.Normal(0.0, 1.0))
