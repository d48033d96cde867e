"""Observations unlike the simulations."""

import warnings
from functools import cache

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.distributions import Dirichlet, Exponential, Normal, Uniform

from torchregress import Regressor
from torchregress.distributions.priors import Prior
from torchregress.inference import PosteriorEstimator

METHODS = ["npe", "nle", "nre", "contrastive"]
BRIEF = {"trainer.max_epochs": 2, "method.members": 1}
MIXED = [Uniform(1.0, 2.0), Exponential(1.0), Dirichlet(torch.ones(2))]
BOX = Uniform(-2.0, 2.0)
FINITE = st.floats(allow_nan=False, allow_infinity=False)


def estimator(prior, method, **arguments):
    options = BRIEF | ({"method.K": 2} if method in ("npe", "nle") else {})
    return PosteriorEstimator(prior, method, random_state=0, options=options, **arguments)


@cache
def mixed(method, embedded):
    torch.manual_seed(0)
    theta = Prior(MIXED).sample(400)
    x = torch.stack([theta[:, 0] + theta[:, 2] + 0.1 * torch.randn(400), torch.poisson(theta[:, 1])], 1)
    return estimator(MIXED, method, embedding=nn.Linear(2, 2) if embedded else None).fit(theta, x)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("embedded", [False, True])
@pytest.mark.parametrize("method", METHODS)
@settings(max_examples=2)
@given(x=st.lists(st.tuples(FINITE, FINITE), min_size=3, max_size=3))
@example(x=[(1.7e308, -1.7e308), (-1e30, 1e30), (1e4, 0.5), (2.0, -1.0)])
def test_any_finite_observation_has_finite_draws_and_densities(method, embedded, x):
    posterior = mixed(method, embedded).posterior(x, particles=64)
    draws = posterior.sample((20,))
    assert Prior(MIXED).log_prob(draws).isfinite().all()
    assert posterior.log_prob(draws).isfinite().all()
    assert posterior.mean.isfinite().all() and posterior.variance.isfinite().all()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("method", METHODS)
def test_densities_far_beyond_the_prior_integrate_to_one(method):
    theta = BOX.sample((1000,))
    fitted = estimator(BOX, method).fit(theta, theta + 0.3 * torch.randn(1000))
    posterior = fitted.posterior([0.0, 2.7, -3.5, 6.0, -50.0, 1e30])
    # The points crowd towards the walls, as the posteriors do.
    grid = 2 * torch.linspace(-8, 8, 4001, dtype=torch.float64).tanh()
    mass = torch.trapezoid(posterior.log_prob(grid[:, None, None]).double().exp(), grid, dim=0)
    assert mass.tolist() == pytest.approx([1] * 6, abs=0.025)


def test_nle_reads_an_entry_that_no_simulation_could_have_as_the_nearest_one():
    theta = BOX.sample((500,))
    x = torch.stack([torch.bernoulli(theta.sigmoid()), theta + torch.randn(500)], 1)
    fitted, observed = estimator(BOX, "nle").fit(theta, x), [[1.0, 0.5], [0.8, 0.5], [1.4, 0.5]]
    assert fitted.far_outside(observed).tolist() == [False, True, True]
    with pytest.warns(UserWarning, match="2 of 3"):
        values = fitted.posterior(observed).log_likelihood(torch.tensor([0.3]))
    assert values.isfinite().all() and values.tolist() == pytest.approx(3 * [values[0].item()])


@pytest.mark.parametrize(
    ("options", "simulate", "impossible", "nearest"),
    [
        ({"method": "poisson"}, torch.poisson, [-1.0, 0.2, 2.4], [0.0, 0.0, 2.0]),
        ({"method": "gamma"}, lambda mean: mean * (0.5 + torch.rand(500)), [-0.1, 0.0, 5e-324], 3 * [0.0]),
        ({"method": "tweedie"}, lambda mean: torch.poisson(mean) * torch.rand(500), [-0.1], [0.0]),
        ({"method.K": 1, "constraint": "non_negative"}, lambda mean: mean * torch.rand(500), [-0.1], [0.0]),
    ],
)
@pytest.mark.filterwarnings("ignore:.*far outside")
def test_nle_reads_an_entry_outside_its_support_as_the_nearest_inside(options, simulate, impossible, nearest):
    theta = BOX.sample((500,))
    fitted = PosteriorEstimator(BOX, "nle", options=BRIEF | options).fit(theta, simulate(theta.exp()))
    assert fitted.far_outside([*impossible, 1.0]).tolist() == len(impossible) * [True] + [False]
    posterior, at = fitted.posterior(impossible, particles=64), torch.tensor([0.3])
    torch.testing.assert_close(posterior.log_likelihood(at), fitted.posterior(nearest).log_likelihood(at))
    assert posterior.log_prob(posterior.sample((20,))).isfinite().all()


def waves(theta):
    return torch.sin(torch.arange(100) / 8 + 2 * theta[:, None]) + 0.3 * torch.randn(len(theta), 100)


@pytest.mark.parametrize("method", METHODS)
def test_noise_is_pointed_out_though_an_embedding_hides_it(method, tmp_path):
    prior, embedding = Normal(0.0, 1.0), nn.Sequential(nn.Linear(100, 4), nn.Tanh())
    theta = prior.sample((600,))
    estimator(prior, method, embedding=embedding).fit(theta, waves(theta)).save(tmp_path / "waves.pt")
    fitted = PosteriorEstimator.load(tmp_path / "waves.pt", embedding=embedding)
    ordinary = waves(prior.sample((100,)))
    noise = torch.tensor([[0.0], [0.3], [0.77], [1.0]]) * torch.randn(4, 100)
    assert fitted.far_outside(noise).all()
    with warnings.catch_warnings(action="error"):
        fitted.posterior(ordinary)
    with pytest.warns(UserWarning, match=r"1 of 101 observations, first \[100\], lie far outside"):
        fitted.posterior(torch.cat([ordinary, noise[2:3]]))


@pytest.mark.parametrize("method", METHODS)
def test_every_method_flags_far_observations_and_few_others(method):
    def simulate(theta):
        noise = torch.randn(len(theta), 2)
        return torch.stack([theta + noise[:, 0], noise[:, 1].exp(), torch.ones_like(theta)], 1)

    theta = BOX.sample((1000,))
    fitted = estimator(BOX, method).fit(theta, simulate(theta))
    assert fitted.far_outside(
        [[30.0, 1.0, 1.0], [0.0, -30.0, 1.0], [0.0, 1.0, 99.0], [1e300, 1.0, 1.0]]
    ).all()
    # With so long a tail, a few in a thousand do lie well beyond a thousand simulations.
    assert fitted.far_outside(simulate(BOX.sample((2000,)))).sum() < 10


@pytest.mark.parametrize("method", ["neural_ratio", "contrastive_flow"])
def test_as_regression_methods_an_absurd_target_has_no_density(method):
    theta = torch.randn(200, 2)
    x = (theta + torch.randn(200, 2)).numpy()
    model = Regressor(method, options=BRIEF | {"calibration": "none"}).fit(x, theta.numpy())
    log_prob = model.predict_distribution(x[:2]).log_prob(torch.tensor([[1e30, -1e30], [0.0, 0.0]]))
    assert log_prob[0] == -torch.inf and log_prob[1].isfinite()
