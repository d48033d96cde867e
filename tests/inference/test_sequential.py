"""Rounds of simulations, against posteriors that are known."""

import math

import pytest
import torch
from scipy import stats
from torch.distributions import Gamma, LogNormal, Normal, Uniform

from torchregress._utils.errors import InputError
from torchregress.distributions import GaussianMixture
from torchregress.distributions.priors import Prior
from torchregress.inference import PosteriorEstimator, Rounds
from torchregress.inference.posterior import DirectPosterior
from torchregress.inference.proposals import Design, Proposal, Vicinity

PRIOR = Normal(torch.zeros(2), 1.0)
OBSERVED = torch.tensor([[1.0, -0.5]])
LINEAR = {"trainer.max_epochs": 0, "method.members": 1}


def simulate(theta, noise=0.05):
    return theta + noise * torch.randn_like(theta)


def linear(method="npe", prior=PRIOR):
    density = {"method.K": 1} if method in ("npe", "nle") else {}
    return PosteriorEstimator(prior, method, random_state=0, options=LINEAR | density)


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture(scope="module", params=["npe", "nle"])
def fitted(request):
    torch.manual_seed(0)
    return linear(request.param).fit_sequential(simulate, OBSERVED, 600)


@pytest.mark.parametrize("method", ["npe", "nle", "nre", "contrastive"])
def test_every_method_spends_its_budget_near_the_observation_and_corrects_for_that(method):
    estimator = linear(method).fit_sequential(simulate, OBSERVED, 1500)
    rounds, posterior = estimator.rounds_, estimator.posterior(OBSERVED)
    assert sum(estimator.facts_["rounds"]) == len(rounds.theta) == len(rounds.x) == 1500
    assert ((rounds.theta - OBSERVED).norm(dim=1) < 0.4).double().mean() > 0.6
    assert posterior.mean.numpy() == pytest.approx(OBSERVED.numpy() / 1.0025, abs=0.015)
    # Uncorrected, npe's would be a tenth too small.
    assert posterior.stddev.mean().item() == pytest.approx(0.05, rel=0.07)


def test_the_corrected_density_is_normalised_and_is_that_of_the_draws(fitted):
    posterior, axis = fitted.posterior(OBSERVED), torch.linspace(-0.3, 0.3, 61)
    grid = OBSERVED + torch.cartesian_prod(axis, axis)
    mass = posterior.log_prob(grid[:, None])[:, 0].exp() * 0.01**2
    assert mass.sum().item() == pytest.approx(1, abs=0.03)
    spread = (mass @ (grid - mass @ grid / mass.sum()).square()).sqrt()
    assert posterior.sample((4000,))[:, 0].std(0).numpy() == pytest.approx(spread.numpy(), rel=0.05)


def test_another_observation_is_pointed_out_even_after_loading(fitted, tmp_path, recwarn):
    fitted.save(tmp_path / "posterior.pt")
    loaded = PosteriorEstimator.load(tmp_path / "posterior.pt")
    theta = OBSERVED + 0.1 * torch.randn(20, 1, 2)
    assert torch.equal(
        loaded.posterior(OBSERVED.numpy()).log_prob(theta), fitted.posterior(OBSERVED).log_prob(theta)
    )
    assert not recwarn
    with pytest.warns(UserWarning, match="1 of 2 observations are not the one"):
        loaded.posterior(torch.cat([OBSERVED, OBSERVED + 0.01]))


def test_both_modes_keep_their_weights_where_the_prior_favours_one():
    prior, observed = Normal(0.3, 1.0), torch.ones(1, 1)
    estimator = PosteriorEstimator(
        prior, "npe", random_state=0, options={"trainer.max_epochs": 15, "method.K": 2}
    )
    estimator.fit_sequential(lambda theta: simulate(theta.abs()), observed, 600)
    draws = estimator.posterior(observed).sample((4000,))
    assert (draws > 0).double().mean().item() == pytest.approx(1 / (1 + math.exp(-0.6)), abs=0.1)
    assert (draws.abs() - 1).abs().median().item() == pytest.approx(0.05 * 0.674, rel=0.3)


def test_a_likelihood_is_chosen_where_it_is_far_simpler_than_the_posterior():
    def simulator(theta):
        return theta + 0.05 * torch.randn(len(theta), 30)

    estimator = PosteriorEstimator(
        Normal(0.0, 1.0), random_state=0, options=LINEAR | {"trainer.max_epochs": 1}
    )
    estimator.fit_sequential(simulator, simulator(torch.ones(1, 1)), 300)
    assert (estimator.facts_["method"], estimator.facts_["density"]) == ("nle", "gaussian")


def test_small_counts_give_the_conjugate_posterior_by_a_dequantised_likelihood():
    observed = torch.tensor([[2.0, 4, 3, 6, 1, 3, 5, 2, 4, 3, 2, 5, 3, 4, 0, 3]])
    estimator = PosteriorEstimator(
        Gamma(2.0, 0.3), random_state=0, options=LINEAR | {"trainer.max_epochs": 1}
    )
    rounds = Rounds(estimator, observed, 400)
    while rounds.remaining:
        rounds.tell(torch.poisson(rounds.ask().expand(-1, 16)))
    rounds._scores["nle"] = math.inf
    posterior, exact = rounds.fit().posterior(observed), stats.gamma(2 + 50, scale=1 / 16.3)
    assert estimator.facts_["method"] == "nle" and estimator.model_.masses is None
    assert posterior.mean.item() == pytest.approx(exact.mean(), abs=0.4 * exact.std())
    assert posterior.stddev.item() == pytest.approx(exact.std(), rel=0.25)


def test_several_observations_of_one_parameter_multiply():
    observed = simulate(OBSERVED.expand(4, 2), 0.2)[None]
    estimator = PosteriorEstimator(PRIOR, random_state=0, options=LINEAR | {"method.K": 1})
    posterior = estimator.fit_sequential(lambda theta: simulate(theta, 0.2), observed, 600).posterior(
        observed
    )
    assert posterior.mean.numpy() == pytest.approx(observed.mean(1).numpy() / 1.01, abs=0.03)
    assert posterior.stddev.numpy() == pytest.approx(0.1, rel=0.15)


def test_failures_are_counted_and_kept():
    def simulator(theta):
        return simulate(theta).where(torch.rand(len(theta), 1) > 0.6, math.nan)

    with pytest.warns(UserWarning, match=r"\d+ of 700 simulations failed"):
        estimator = linear().fit_sequential(simulator, OBSERVED, 700)
    failed = int(estimator.rounds_.x.isnan().any(1).sum())
    assert (estimator.facts_["n_dropped"], estimator.facts_["n_simulations"]) == (failed, 700 - failed)
    assert estimator.posterior(OBSERVED).mean.numpy() == pytest.approx(OBSERVED.numpy(), abs=0.03)


def test_rounds_that_are_saved_at_every_step_end_as_those_that_are_not(tmp_path):
    prior, observed, path = [LogNormal(0.0, 1.0), Uniform(-1.0, 1.0)], OBSERVED, tmp_path / "rounds.pt"
    direct = linear(prior=prior).fit_sequential(simulate, observed, 400)
    torch.manual_seed(0)
    Rounds(linear(prior=prior), observed, 400).save(path)
    while (rounds := Rounds.load(path)).remaining:
        theta = rounds.ask()
        rounds.save(path)
        rounds = Rounds.load(path)
        assert torch.equal(rounds.ask(), theta) and theta.dtype == torch.float32
        rounds.tell(simulate(theta).numpy())
        rounds.save(path)
    assert torch.equal(rounds.fit().posterior(observed).mean, direct.posterior(observed).mean)
    with pytest.raises(InputError, match="another prior"):
        Rounds.load(path, PRIOR)
    with pytest.raises(InputError, match="not a torchregress model"):
        PosteriorEstimator.load(path)


@pytest.mark.parametrize("own_seed", range(3))
def test_a_simulators_own_seed_does_not_repeat_the_parameters(own_seed):
    theta = Rounds(linear(), OBSERVED, 100).ask()
    torch.manual_seed(own_seed)
    assert not torch.equal(theta, torch.randn_like(theta))


def test_parameters_that_still_wait_do_not_change_the_fit():
    rounds = Rounds(linear(), OBSERVED, 1000)
    for _ in range(2):
        rounds.tell(simulate(rounds.ask()))
    before = rounds.fit().posterior(OBSERVED).stddev
    rounds.ask()
    assert torch.equal(rounds.fit().posterior(OBSERVED).stddev, before)


def test_mistakes_are_named_and_lose_nothing():
    for observed, budget, message in [
        (OBSERVED, 10, "from 50 up"),
        (OBSERVED[0], 100, "serve one observation"),
        (OBSERVED * math.nan, 100, "NaN"),
    ]:
        with pytest.raises(InputError, match=message):
            Rounds(linear(), observed, budget)
    rounds = Rounds(linear(), OBSERVED, 100)
    for call, message in [(rounds.fit, "Nothing has been"), (lambda: rounds.tell(OBSERVED), "Call ask")]:
        with pytest.raises(InputError, match=message):
            call()
    theta = rounds.ask()
    for x, message in [(theta[:5], "100 parameters"), (theta[:, :1], "observations have shape")]:
        with pytest.raises(InputError, match=message):
            rounds.tell(x)
    rounds.tell(theta)
    with pytest.raises(InputError, match="All 100"):
        rounds.ask()


@pytest.mark.parametrize("distribution", [Uniform(0.0, 4.0), LogNormal(0.0, 1.0), Normal(0.0, 3.0)])
def test_a_designs_ratio_turns_its_draws_into_the_priors(distribution):
    prior = Prior(distribution)
    posterior = torch.cat([0.05 + 0.05 * torch.randn(500, 1).abs(), 2 + 0.2 * torch.randn(1500, 1)])
    design = Design(prior, [Proposal.around(prior.encode(posterior), prior)], [20_000, 60_000])
    theta = design.sample()
    weights = (-design.log_ratio(theta)).exp()
    for edge in (0.1, 1.0, 2.0, 3.5):
        below = (weights * (theta[:, 0] < edge)).mean().item()
        assert below == pytest.approx(distribution.cdf(torch.tensor(edge)).item(), abs=0.012)


def test_a_broad_mode_gets_as_many_simulations_as_a_narrow_one_for_its_size():
    prior = Prior(Uniform(-10.0, 10.0))
    z = torch.cat([0.01 * torch.randn(1000, 1), torch.randn(1000, 1)]).double()
    centre, shoulder = Proposal.around(z, prior).log_ratio(torch.tensor([[0.0], [0.7]]).double(), prior)
    assert centre - shoulder < 0.1


def test_dividing_out_a_design_gives_the_exact_posterior():
    prior = Prior(Normal(0.0, 10.0))
    one = torch.ones(1, 1, dtype=torch.float64)
    proposal = Proposal(0 * one[0], 0 * one, one[None] / 2, one[0, 0] * math.inf, 0 * one[0, 0])
    # A likelihood N(θ; 1, 1) times the proposal N(0, 4).
    law = GaussianMixture(0 * one, 0.8 * one[None], one[None, None] / 0.8**0.5)
    posterior = DirectPosterior(prior, law, design=Design(prior, [proposal], [0, 1]))
    exact = stats.norm(100 / 101, (100 / 101) ** 0.5)
    assert stats.kstest(posterior.sample((5000,)).flatten(), exact.cdf).pvalue > 0.01
    assert posterior.log_prob(torch.tensor([[2.0]])).item() == pytest.approx(exact.logpdf(2), abs=0.02)


def test_a_vicinity_holds_a_stray_point_and_leaves_the_likelihood_inside_alone():
    z = torch.cat([0.01 * torch.randn(200, 2), torch.tensor([[3.0, 3.0]])]).double()
    vicinity = Vicinity.around(z)
    confined = vicinity.confine(lambda z, rows: z.sum(-1))
    assert torch.allclose(confined(z[:, None], torch.arange(1)), z.sum(1, keepdim=True))
    assert confined(torch.tensor([[[9.0, -3.0]]]).double(), torch.arange(1)) < -100
