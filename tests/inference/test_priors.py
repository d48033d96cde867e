import io
import math

import pytest
import torch
from torch import distributions as D

from torchregress._utils.errors import InputError
from torchregress.distributions.priors import Prior
from torchregress.inference.files import check_sizes, describe, rebuild

LOG_UNIFORM = D.TransformedDistribution(D.Uniform(0.0, 1.0), [D.AffineTransform(-1.0, 2.0), D.ExpTransform()])
PRIORS = [
    D.Normal(1.0, 2.0),
    D.Uniform(torch.zeros(2), torch.tensor([1.0, 3.0])),
    D.Independent(D.Gamma(torch.tensor([2.0, 3.0]), 2.0), 1),
    D.MultivariateNormal(torch.ones(2), torch.tensor([[1.0, 0.5], [0.5, 2.0]])),
    D.Beta(2.0, 3.0),
    D.LogNormal(0.0, 0.5),
    D.Dirichlet(torch.tensor([2.0, 3.0, 4.0])),
    D.MixtureSameFamily(D.Categorical(torch.ones(2)), D.Normal(torch.tensor([-2.0, 2.0]), 0.5)),
    LOG_UNIFORM,
]


@pytest.mark.parametrize("distribution", PRIORS)
def test_working_density_integrates_to_one(distribution):
    prior = Prior(distribution)
    axis = torch.linspace(-9, 9, 3600 if prior.working_d == 1 else 360, dtype=torch.float64)
    grid = torch.cartesian_prod(*[axis] * prior.working_d).view(-1, prior.working_d)
    mass = prior.working_log_prob(grid).exp().sum() * (axis[1] - axis[0]) ** prior.working_d
    assert mass.item() == pytest.approx(1, abs=0.01)
    theta = prior.sample(5)
    torch.testing.assert_close(prior.decode(prior.encode(theta)).float(), theta)


@pytest.mark.parametrize("distribution", PRIORS)
def test_priors_survive_a_safe_file(distribution):
    torch.save(describe(distribution), file := io.BytesIO())
    check_sizes(describe(distribution), Prior(distribution).d)
    file.seek(0)
    loaded, theta = rebuild(torch.load(file, weights_only=True)), distribution.sample((4,))
    torch.testing.assert_close(loaded.log_prob(theta), distribution.log_prob(theta))


def test_a_file_names_nothing_but_known_priors():
    with pytest.raises(InputError, match="Unknown prior"):
        rebuild({"name": "register_kl", "arguments": []})


def test_the_support_is_the_true_one_and_the_users_prior_still_validates():
    log_prob = Prior(LOG_UNIFORM).log_prob(torch.tensor([[-1.0], [0.1], [1.0], [3.0]]))
    assert log_prob.tolist() == pytest.approx([-math.inf, -math.inf, -math.log(2), -math.inf])
    with pytest.raises(ValueError):
        LOG_UNIFORM.log_prob(torch.tensor(-1.0))


@pytest.mark.parametrize("bad", [D.Poisson(1.0), D.Normal(torch.zeros(2, 2), 1.0), "uniform", []])
def test_unusable_priors_are_refused(bad):
    with pytest.raises(InputError, match="prior"):
        Prior(bad)
