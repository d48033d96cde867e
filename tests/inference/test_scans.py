import math

import pytest
import scipy.stats
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.distributions import MultivariateNormal, Normal, Uniform

from torchregress._utils.errors import InputError
from torchregress.distributions.priors import Prior
from torchregress.inference.scans import Scan, posterior_log_weights

BOX = Prior(Uniform(-2 * torch.ones(2), 2))


def covariance(correlation, sigma=0.1):
    return sigma**2 * torch.tensor([[1, correlation], [correlation, 1]], dtype=torch.float64)


def gaussian_scan(x, covariance, prior=BOX, axes=None):
    return Scan(lambda theta: MultivariateNormal(theta, covariance).log_prob(x), prior, len(x), axes)


def test_log_weights_are_importance_weights():
    ratio, prior, reference = torch.rand(3, 5), torch.rand(5), torch.rand(3, 1) + 0.1
    weights = posterior_log_weights(ratio.log(), log_prior=prior.log(), log_reference=reference.log()).exp()
    torch.testing.assert_close(weights, ratio * prior / (ratio * prior).sum(1, keepdim=True))
    for bad in (torch.zeros(2, 3, 5), torch.zeros(4), torch.full((5,), math.inf)):
        with pytest.raises(InputError, match="log_prior"):
            posterior_log_weights(ratio, log_prior=bad)


@given(correlation=st.floats(-0.98, 0.98), centre=st.floats(-1, 1))
def test_the_maximum_is_found_between_grid_points(correlation, centre):
    x = torch.tensor([[centre, 0.123]], dtype=torch.float64)
    torch.testing.assert_close(gaussian_scan(x, covariance(correlation)).best, x, atol=1e-4, rtol=0)


@pytest.mark.parametrize("nuisance", ["profile", "marginal"])
def test_intervals_are_exact_on_a_grid_coarser_than_the_likelihood(nuisance):
    x = torch.rand(4, 2, dtype=torch.float64)
    scan = gaussian_scan(x, covariance(0.95))
    lower, upper = scan.interval(1, coverage=0.95, nuisance=nuisance)
    torch.testing.assert_close(lower, x[:, 1] - 0.196, atol=0.002, rtol=0)
    torch.testing.assert_close(upper, x[:, 1] + 0.196, atol=0.002, rtol=0)
    expected = ((scan.axes[1] - x[:, 1:]) / 0.1).square()
    torch.testing.assert_close(
        scan.curve(1, nuisance)[expected < 25], expected[expected < 25], atol=0.05, rtol=0
    )


def test_marginalising_uses_the_nuisance_prior():
    prior, x = Prior([Uniform(-2.0, 2.0), Normal(0.0, 0.3)]), torch.tensor([0.2], dtype=torch.float64)
    scan = Scan(lambda theta: Normal(theta.sum(-1), 0.4).log_prob(x), prior, 1)
    assert [end.item() for end in scan.interval(0, nuisance="marginal")] == pytest.approx(
        [-0.3, 0.7], abs=0.01
    )


def test_five_nuisance_parameters_are_profiled_from_a_coarse_grid():
    root, x = 0.1 * torch.eye(6).double() + 0.05, torch.rand(1, 6).double()
    axes = [torch.linspace(-2, 2, 9)] + 5 * [torch.tensor([-2.0, 0.0, 2.0])]
    lower, upper = gaussian_scan(x, root @ root, Prior(Uniform(-2 * torch.ones(6), 2)), axes).interval(0)
    assert (upper - lower).item() == pytest.approx(2 * root[0].norm().item(), abs=0.005)


def test_simulations_expose_and_cure_an_overconfident_likelihood():
    theta = 2 * torch.rand(2, 600, 2, dtype=torch.float64) - 1
    x, axes = MultivariateNormal(theta, covariance(0.5)).sample(), 2 * [torch.linspace(-2, 2, 7)]
    assert gaussian_scan(x[0], covariance(0.5), axes=axes).coverage(theta[0], 0, 0.9) == pytest.approx(
        0.9, abs=0.04
    )
    first, second = (gaussian_scan(each, covariance(0.5, sigma=0.05), axes=axes) for each in x)
    assert first.coverage(theta[0], 0, 0.9) == pytest.approx(0.589, abs=0.06)
    threshold = first.calibrated_threshold(theta[0], 0, 0.9)
    assert second.coverage(theta[1], 0, threshold=threshold) == pytest.approx(0.9, abs=0.05)


def test_a_maximum_on_the_edge_is_reported():
    scan = gaussian_scan(torch.tensor([[0.0, 0.0], [0.0, 2.5]], dtype=torch.float64), covariance(0))
    with pytest.warns(UserWarning, match=r"edge for 1 of 2 observations, in parameters \[1\]"):
        assert scan.best[1, 1].item() == pytest.approx(2, abs=0.01)
    assert scan.on_edge.tolist() == [[False, False], [False, True]]


def test_grid_draws_of_a_flat_likelihood_follow_the_prior():
    scan = Scan(
        lambda theta: 0 * theta[..., 0], Prior(Uniform(0.0, 1.0)), 1, [torch.tensor([0, 0.2, 0.7, 1])]
    )
    assert scipy.stats.kstest(scan.sample(5000).flatten(), "uniform").pvalue > 0.01


@pytest.mark.parametrize(
    ("axes", "message"),
    [
        ([torch.linspace(-2, 2, 5)], "2 axes"),
        (2 * [torch.linspace(2, -2, 5)], "ascending"),
        (2 * [torch.linspace(-4, 4, 9)], "support"),
        (2 * [torch.linspace(-2, 2, 2000)], "too large"),
    ],
)
def test_bad_grids_are_refused(axes, message):
    with pytest.raises(InputError, match=message):
        gaussian_scan(torch.zeros(1, 2).double(), covariance(0), axes=axes)
