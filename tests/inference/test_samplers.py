import math

import pytest
import scipy.stats
import torch
from torch.distributions import Dirichlet, Normal, Uniform

from torchregress._utils.errors import InputError
from torchregress.distributions.mixture import GaussianMixture
from torchregress.distributions.priors import Prior
from torchregress.inference.posterior import DirectPosterior, Posterior


def noisy(x, sigma, prior, **options):
    """The exact posterior of x ~ N(θ, σ² I)."""

    def log_likelihood(theta, rows):
        return Normal(theta, sigma).log_prob(x[rows].double()).sum(-1)

    return Posterior(Prior(prior), log_likelihood, len(x), **options)


def cut_normal(centres):
    n = len(centres)
    law = GaussianMixture(torch.zeros(n, 1), torch.tensor(centres).view(n, 1, 1), torch.ones(n, 1, 1, 1))
    return DirectPosterior(Prior(Uniform(0.0, 2.0)), law)


def test_draws_and_density_are_right_in_ten_dimensions():
    x = torch.randn(2, 10)
    posterior, exact = noisy(x, 0.2, Normal(torch.zeros(10), 1.0)), Normal(x / 1.04, (0.04 / 1.04) ** 0.5)
    draws = posterior.sample((1000,))
    assert scipy.stats.kstest(exact.cdf(draws).flatten(), "uniform").pvalue > 0.01
    torch.testing.assert_close(
        posterior.log_prob(draws[0]), exact.log_prob(draws[0]).sum(-1), atol=0.3, rtol=0
    )


def test_distant_modes_of_unequal_width_get_their_weights():
    signs = torch.tensor([[1, 1, 1], [-1, 1, -1], [1, -1, -1], [-1, -1, 1]])
    modes, weights = Normal(2.0 * signs, torch.tensor([[0.05], [0.1], [0.2], [0.1]])), torch.arange(1, 5) / 10

    def log_likelihood(theta, rows):
        return (modes.log_prob(theta[..., None, :]).sum(-1) + weights.log()).logsumexp(-1)

    draws = Posterior(Prior(Uniform(-4 * torch.ones(3), 4)), log_likelihood, 1).sample((4000,))
    torch.testing.assert_close((draws.sign() == signs).all(-1).float().mean(0), weights, atol=0.04, rtol=0)
    assert len(draws.unique(dim=0)) > 3900


def test_a_simplex_prior_gives_the_conjugate_posterior():
    prior, counts = Prior(Dirichlet(torch.ones(3))), torch.tensor([12.0, 3.0, 0.0])
    posterior = Posterior(prior, lambda z, rows: (counts * prior.decode(z).log()).sum(-1), 1)
    draws, exact = posterior.sample((2000,)), Dirichlet(1 + counts)
    torch.testing.assert_close(draws.mean(0)[0], exact.mean, atol=0.01, rtol=0)
    torch.testing.assert_close(posterior.log_prob(draws[:3]), exact.log_prob(draws[:3]), atol=0.2, rtol=0)


def test_a_row_ignores_its_batch_and_densities_leave_the_generator_alone():
    x, prior = torch.tensor([[0.0, 0.5], [0.99, -0.99], [-0.5, 0.1]]), Uniform(-torch.ones(2), 1)
    state, posterior = torch.get_rng_state(), noisy(x, 0.03, prior)
    torch.testing.assert_close(
        noisy(x[[2, 1]], 0.03, prior).log_prob(x[[2, 1]]), posterior.log_prob(x)[[2, 1]]
    )
    assert torch.equal(state, torch.get_rng_state())
    draws = posterior.sample((3, 101))
    assert draws.shape == (3, 101, 3, 2) and (draws - x).abs().max() < 0.2 and draws.abs().max() < 1
    torch.set_rng_state(state)
    assert torch.equal(posterior.sample((3, 101)), draws)
    assert not torch.equal(posterior.sample((3, 101)), draws)


def test_truncation_matches_scipy_and_reports_its_acceptance():
    centres = [1.0, -1.5]
    posterior = cut_normal(centres)
    draws = posterior.sample((3000,))
    for row, centre in enumerate(centres):
        exact = scipy.stats.truncnorm(-centre, 2 - centre, centre)
        assert scipy.stats.kstest(draws[:, row, 0], exact.cdf).pvalue > 0.01
        assert posterior.log_prob(torch.tensor([0.3]))[row].item() == pytest.approx(
            exact.logpdf(0.3), abs=0.01
        )
        mass = scipy.stats.norm.cdf(2, centre) - scipy.stats.norm.cdf(0, centre)
        assert posterior.acceptance[row].item() == pytest.approx(mass, rel=0.1)
    assert posterior.log_prob(torch.tensor([2.1])).tolist() == [-math.inf] * 2


def test_rejection_gives_way_to_tempering_when_its_budget_is_spent():
    posterior, exact = cut_normal([1.0, -8.0]), scipy.stats.truncnorm(8, 10, -8)
    with pytest.warns(UserWarning, match=r"accepted only 0.00% .* \[1\]"):
        draws = posterior.sample((1000,))
    assert scipy.stats.kstest(draws[:, 1, 0], exact.cdf).pvalue > 0.01
    assert posterior.log_prob(torch.tensor([0.1]))[1].item() == pytest.approx(exact.logpdf(0.1), abs=0.2)


def test_an_impossible_observation_and_bad_shapes_are_refused():
    posterior = Posterior(Prior(Normal(0.0, 1.0)), lambda z, rows: z[..., 0] * math.nan, 1)
    with pytest.raises(InputError, match="no likelihood"):
        posterior.sample((1,))
    with pytest.raises(InputError, match="shape"):
        cut_normal([1.0, 1.0]).log_prob(torch.zeros(3, 1))


@pytest.mark.parametrize("centre", [-0.3, -1.2, -2.2, -2.4, -5.0, -20.0, -100.0])
def test_a_density_far_beyond_the_prior_is_normalised(centre):
    x, exact = torch.tensor([[centre]]), scipy.stats.truncnorm(-centre, 2 - centre, centre)
    for posterior in (cut_normal([centre]), noisy(x, 1.0, Uniform(0.0, 2.0))):
        assert posterior.log_prob(torch.tensor([0.01])).item() == pytest.approx(exact.logpdf(0.01), abs=0.02)


def test_a_density_in_a_far_corner_is_normalised():
    x, point = torch.tensor([[-3.0, 6.0, -10.0]]), torch.tensor([0.01, 1.99, 0.01])
    exact = scipy.stats.truncnorm(-x[0] / 0.5, (2 - x[0]) / 0.5, x[0], 0.5).logpdf(point).sum()
    posterior = noisy(x, 0.5, Uniform(torch.zeros(3), 2.0))
    assert posterior.log_prob(point).item() == pytest.approx(exact, abs=0.03)


def test_no_draw_rounds_on_to_a_bound():
    law = GaussianMixture(torch.zeros(1, 1), torch.full((1, 1, 1), -5.0), torch.ones(1, 1, 1, 1))
    posterior = DirectPosterior(Prior(Uniform(1.0, 2.0), stretch=True), law)
    draws = posterior.sample((500,))
    assert (draws > 1).all() and posterior.log_prob(draws).isfinite().all()
