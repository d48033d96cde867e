import math
import subprocess
import sys
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.distributions import Distribution, LogNormal, Normal, Uniform, constraints

from torchregress import Regressor, load
from torchregress._utils.errors import InputError
from torchregress.inference import PosteriorEstimator
from torchregress.metrics import sbc_uniformity_pvalue, simulation_based_calibration_ranks, tarp_coverage

METHODS = ["npe", "nle", "nre", "contrastive"]
PRIOR = Normal(torch.tensor([100.0, 0.0]), torch.tensor([10.0, 0.1]))
UNTRAINED = {"trainer.max_epochs": 0, "method.members": 1}
OBSERVED = torch.tensor([[0.5, -1.0], [-0.8, 0.3]])


def simulate(theta):
    return (theta - PRIOR.loc) / PRIOR.scale + 0.5 * torch.randn_like(theta)


def exact(x):
    """The posterior of observations (n, m, 2)."""
    precision = 1 + 4 * x.shape[1]
    return Normal(PRIOR.loc + PRIOR.scale * 4 * x.sum(1) / precision, PRIOR.scale / precision**0.5)


@cache
def fitted(method):
    torch.manual_seed(1)
    theta, options = PRIOR.sample((3000,)), {"trainer.max_epochs": 2, "method.members": 2}
    options |= {"method.temperature": 0.5} if method == "contrastive" else {}
    return PosteriorEstimator(PRIOR, method, random_state=0, options=options).fit(theta, simulate(theta))


def assert_near(posterior, truth, tolerance):
    draws = posterior.sample((1000,))
    white = (draws - truth.loc) / truth.scale
    assert white.mean(0).abs().max() < tolerance
    assert white.std(0).log().abs().max() < tolerance
    gap = posterior.log_prob(draws[:200]) - truth.log_prob(draws[:200]).sum(-1)
    assert gap.mean(0).abs().max() < tolerance


@pytest.mark.parametrize("method", METHODS)
def test_every_method_recovers_a_gaussian_posterior(method):
    assert_near(fitted(method).posterior(OBSERVED, particles=1000), exact(OBSERVED[:, None]), 0.2)


@pytest.mark.parametrize("method", METHODS[1:])
def test_several_observations_of_one_parameter_multiply(method):
    x = OBSERVED[:, None] + 0.3 * torch.randn(2, 4, 2)
    assert_near(fitted(method).posterior(x, particles=500), exact(x), 0.35)


@pytest.mark.parametrize("method", METHODS[1:])
def test_scans_find_the_likelihood_and_not_the_posterior(method):
    scan = fitted(method).posterior(OBSERVED).scan()
    lower, upper = scan.interval(0)
    torch.testing.assert_close(((scan.best - PRIOR.loc) / PRIOR.scale).float(), OBSERVED, atol=0.15, rtol=0)
    assert (upper - lower).tolist() == pytest.approx([10, 10], rel=0.12)


@pytest.mark.parametrize("method", METHODS)
def test_a_row_ignores_its_batch_and_the_generator_is_left_alone(method):
    estimator, theta, state = fitted(method), exact(OBSERVED[:, None]).loc, torch.get_rng_state()
    together = estimator.posterior(OBSERVED, particles=200).log_prob(theta)
    alone = estimator.posterior(OBSERVED[1:], particles=200).log_prob(theta[1:])
    torch.testing.assert_close(alone, together[1:], atol=1e-3, rtol=0)
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("method", METHODS)
def test_a_saved_estimator_gives_the_same_posterior(method, tmp_path):
    fitted(method).save(path := tmp_path / "posterior.pt")
    assert torch.load(path, weights_only=True)["posterior"]["method"] == method
    before, after = (
        each.posterior(OBSERVED, particles=100) for each in (fitted(method), PosteriorEstimator.load(path))
    )
    assert torch.equal(before.log_prob(PRIOR.loc), after.log_prob(PRIOR.loc))


def test_loading_and_drawing_need_no_lightning(tmp_path):
    fitted("npe").save(path := tmp_path / "posterior.pt")
    old = Path(__file__).parents[1] / "fixtures" / "posterior_v1_nle.pt"
    program = (
        "import sys; from torchregress.inference import PosteriorEstimator; "
        "PosteriorEstimator.load(sys.argv[1]).posterior([[0.0, 0.0]]).sample((5,)); "
        "PosteriorEstimator.load(sys.argv[2]).posterior([[0.0, 0.0, 1.0, 1.0, 1.0]], 64).sample((5,)); "
        "assert not {'lightning', 'hydra', 'omegaconf', 'sklearn', 'matplotlib'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program, path, old], check=True)


def test_likelihoods_work_in_six_dimensions():
    prior, x = Normal(torch.zeros(6), 1.0), torch.randn(1, 6)
    theta = prior.sample((4000,))
    estimator = PosteriorEstimator(prior, "nle", options=UNTRAINED | {"method.K": 1})
    assert_near(estimator.fit(theta, theta + torch.randn(4000, 6)).posterior(x), Normal(x / 2, 0.5**0.5), 0.2)


def test_broad_posteriors_in_a_box_are_calibrated_and_stay_inside(tmp_path):
    prior = [Uniform(0.0, 1.0), LogNormal(0.0, 1.0)]
    theta = torch.stack([each.sample((2500,)) for each in prior], 1)
    x = torch.stack([theta[:, 0], theta[:, 1].log()], 1) + 0.5 * torch.randn(2500, 2)
    estimator = PosteriorEstimator(prior, random_state=0, options={"trainer.max_epochs": 6, "method.K": 1})
    estimator.fit(theta[:2000], x[:2000]).save(tmp_path / "box.pt")
    posterior = PosteriorEstimator.load(tmp_path / "box.pt").posterior(x[2000:])
    draws = posterior.sample((199,)).transpose(0, 1)
    assert (draws > 0).all() and (draws[..., 0] <= 1).all()
    ranks, tarp = simulation_based_calibration_ranks(draws, theta[2000:]), tarp_coverage(draws, theta[2000:])
    assert sbc_uniformity_pvalue(ranks, n_bins=10, n_posterior_samples=199)["min_p_value"] > 0.005
    assert tarp["tarp_error"] < tarp["tarp_error_bound"]
    grid = torch.cartesian_prod(torch.linspace(-0.195, 1.195, 140), torch.linspace(-5, 5, 101))
    density = (
        estimator.posterior(x[:1]).log_prob(torch.stack([grid[:, 0], grid[:, 1].exp()], 1)[:, None]).exp()
    )
    assert (density[:, 0] * grid[:, 1].exp()).sum().item() * 0.001 == pytest.approx(1, abs=0.03)


@pytest.mark.parametrize("method", METHODS)
def test_every_method_finds_two_modes_that_no_linear_model_can(method):
    prior = Normal(0.0, 1.0)
    theta = prior.sample((1500,))
    estimator = PosteriorEstimator(
        prior,
        method,
        random_state=0,
        options={"trainer.max_epochs": 25 if method == "nre" else 12, "method.members": 1},
    )
    draws = estimator.fit(theta, theta.abs() + 0.1 * torch.randn(1500)).posterior([1.0]).sample((1000,))
    assert ((draws.abs() - 1).abs() < 0.3).float().mean() > 0.9
    assert (draws > 0).float().mean().item() == pytest.approx(0.5, abs=0.12)


class Pooled(nn.Module):
    def __init__(self):
        super().__init__()
        self.each = nn.Sequential(nn.Linear(1, 8), nn.SiLU(), nn.Linear(8, 2))

    def forward(self, events):
        return self.each(events[..., None]).mean(1)


@pytest.mark.parametrize("method", ["npe", "nle"])
def test_an_embedding_is_trained_and_saved(method, tmp_path):
    prior, embedding = Normal(0.0, 0.5), Pooled()
    theta, before = prior.sample((1200, 1)), embedding.each[0].weight.clone()
    x = theta.exp() * torch.randn(1200, 30)
    options = {"trainer.max_epochs": 8, "method.members": 1, "method.K": 1}
    estimator = PosteriorEstimator(prior, method, embedding=embedding, random_state=0, options=options)
    estimator.fit(theta[:1000], x[:1000]).save(path := tmp_path / "embedded.pt")
    median = PosteriorEstimator.load(path, embedding=Pooled()).posterior(x[1000:]).scan().median
    # The sample's own log deviation errs by about 0.13, and the prior's mean by 0.5.
    assert (median - theta[1000:]).square().mean().sqrt() < 0.17
    assert torch.equal(embedding.each[0].weight, before)
    with pytest.raises(InputError, match="with an embedding"):
        PosteriorEstimator.load(path)
    with pytest.raises(InputError, match="not like"):
        PosteriorEstimator.load(path, embedding=nn.Linear(30, 2))


@pytest.mark.parametrize("embedding", [nn.Flatten(), nn.Linear(1, 1).requires_grad_(False)])
def test_an_embedding_with_nothing_to_train_is_used_as_it_is(embedding):
    theta = torch.randn(2000, 1)
    estimator = PosteriorEstimator(Normal(0.0, 1.0), embedding=embedding, options=UNTRAINED)
    posterior = estimator.fit(theta, theta + torch.randn(2000, 1)).posterior([[2.0]])
    assert (posterior.mean.item(), posterior.variance.item()) == pytest.approx((1, 0.5), abs=0.1)


class Logistic(Distribution):
    support = constraints.real

    def sample(self, sample_shape=()):
        return torch.rand(sample_shape).logit(1e-7)

    def log_prob(self, value):
        return -value - 2 * nn.functional.softplus(-value)


def test_a_prior_of_the_users_own_is_passed_again_at_loading(tmp_path):
    prior = Logistic(validate_args=False)
    theta = prior.sample((500,)).numpy()
    x = np.c_[theta + 0.1 * torch.randn(500).numpy(), np.ones(500)]
    PosteriorEstimator(prior, "nle", options=UNTRAINED).fit(theta, x).save(path := tmp_path / "own.pt")
    with pytest.raises(InputError, match="prior="):
        PosteriorEstimator.load(path)
    draws = PosteriorEstimator.load(path, prior).posterior([[0.5, 1.0]]).sample((500,))
    assert draws.mean().item() == pytest.approx(0.5, abs=0.05)


def test_failed_simulations_are_counted():
    theta = PRIOR.sample((100,))
    x = simulate(theta)
    x[:3, 0], x[3, 1], theta[4, 0] = math.nan, math.inf, math.nan
    with pytest.warns(UserWarning, match="5 of 100"):
        estimator = PosteriorEstimator(PRIOR, options=UNTRAINED).fit(theta, x)
    assert (estimator.facts_["n_dropped"], estimator.facts_["n_simulations"]) == (5, 95)
    with pytest.raises(InputError, match="Only 0 of 100"):
        estimator.fit(theta, x * math.nan)


@pytest.mark.parametrize(
    ("observed", "message"),
    [
        ([[0.0, 0.0], [math.nan, 0.0]], r"\[1\] hold NaN"),
        ([0.0, 0.0], r"x\[None\]"),
        (torch.zeros(1, 3, 2), "one observation"),
        (torch.zeros(0, 2), "at least one"),
        ([["a", "b"]], "numbers"),
    ],
)
def test_bad_observations_are_refused_before_sampling(observed, message):
    with pytest.raises(InputError, match=message):
        fitted("npe").posterior(observed)


def test_bad_use_names_its_remedy(tmp_path):
    with pytest.raises(InputError, match="Did you mean 'npe'"):
        PosteriorEstimator(PRIOR, "snpe")
    with pytest.raises(InputError, match="not fitted"):
        PosteriorEstimator(PRIOR).posterior(OBSERVED)
    with pytest.raises(InputError, match="must have shape"):
        PosteriorEstimator(PRIOR).fit(torch.zeros(50, 3), torch.zeros(50, 2))
    with pytest.raises(InputError, match="outside the prior"):
        PosteriorEstimator(Uniform(0.0, 1.0)).fit(torch.randn(50), torch.randn(50))


@pytest.mark.parametrize("method", ["flow", "neural_ratio", "contrastive_flow"])
def test_as_regression_methods_their_level_sets_cover(method):
    theta = torch.randn(900, 1)
    x = theta + 0.5 * torch.randn(900, 1)
    model = Regressor(method=method, random_state=0, options={"trainer.max_epochs": 1, "method.members": 2})
    region = model.fit(x[:700].numpy(), theta[:700].numpy()).predict_region(x[700:].numpy())
    assert region.contains(theta[700:]).float().mean().item() == pytest.approx(0.9, abs=0.09)
    width = model.predict_region(x[700:710].numpy()).log_volume().exp().mean()
    assert width.item() == pytest.approx(2 * 1.645 * 0.2**0.5, rel=0.2)


def test_moments_are_those_of_the_exact_posterior():
    posterior, truth = fitted("npe").posterior(OBSERVED), exact(OBSERVED[:, None])
    assert ((posterior.mean - truth.mean).abs() < 0.25 * truth.stddev).all()
    torch.testing.assert_close(posterior.stddev, truth.stddev, rtol=0.15, atol=0)


def test_an_observation_unlike_any_simulation_is_pointed_out():
    with pytest.warns(UserWarning, match="far outside all the simulations"):
        fitted("npe").posterior(100 * OBSERVED)


def test_a_posterior_does_not_load_as_a_regressor(tmp_path):
    fitted("npe").save(tmp_path / "posterior.pt")
    with pytest.raises(InputError, match=r"PosteriorEstimator\.load"):
        load(tmp_path / "posterior.pt")


@pytest.mark.skipif(not torch.accelerator.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("method", METHODS)
def test_a_prior_on_an_accelerator_gets_its_results_there(method):
    device = torch.accelerator.current_accelerator()
    prior = Normal(torch.zeros(1).to(device), torch.ones(1).to(device))
    theta = prior.sample((3000,))
    estimator = PosteriorEstimator(prior, method, options=UNTRAINED).fit(
        theta, theta + torch.randn_like(theta)
    )
    posterior = estimator.posterior(prior.scale[None])
    draws = posterior.sample((1000,))
    assert draws.device == posterior.log_prob(draws).device == theta.device
    assert draws.mean().item() == pytest.approx(0.5, abs=0.12)
