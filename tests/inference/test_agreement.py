import numpy as np
import pytest
import torch
from torch import distributions as D

from torchregress.distributions.priors import Prior
from torchregress.inference import simulations
from torchregress.inference.simulations import find_difference


def correlated(rho, d=2):
    return D.MultivariateNormal(torch.zeros(d), rho + (1 - rho) * torch.eye(d))


def kept(distribution, n, condition):
    theta = Prior(distribution).sample(20 * n)
    return theta[condition(theta)][:n]


def one_pair_correlated():
    theta = torch.randn(1000, 30)
    theta[:, 17] = 0.5 * theta[:, 4] + 0.75**0.5 * theta[:, 17]
    return theta


NORMAL, BOX = D.Normal(0.0, 1.0), D.Uniform(torch.zeros(3), 1.0)
CORNERS = torch.tensor([[2.0, 0.0], [-2.0, 0.0], [0.0, 2.0], [0.0, -2.0]])
CROSS = D.MixtureSameFamily(D.Categorical(torch.ones(4)), D.Independent(D.Normal(CORNERS, 0.3), 1))
PRIORS = {
    "normal": NORMAL,
    "box": BOX,
    "correlated": correlated(0.99, 4),
    "simplex": D.Dirichlet(torch.ones(2)),
    "mixture": CROSS,
    "heavy": [D.Cauchy(0.0, 1.0), D.Gamma(0.05, 1.0), D.Beta(0.1, 0.1)],
    "coarse": D.Normal(1e6, 1.0),
}
WRONG = {
    "shifted": (NORMAL, lambda: 0.3 + torch.randn(1000, 1)),
    "narrowed": (NORMAL, lambda: 0.75 * torch.randn(1000, 1)),
    "widened": (NORMAL, lambda: 1.3 * torch.randn(1000, 1)),
    "truncated": (NORMAL, lambda: kept(NORMAL, 1000, lambda t: t[:, 0].abs() < 2)),
    "with a hole": (NORMAL, lambda: kept(NORMAL, 1000, lambda t: t[:, 0].abs() > 0.3)),
    "few": (NORMAL, lambda: 3 + torch.randn(20, 1)),
    "constant": (NORMAL, lambda: torch.zeros(100, 1)),
    "repeated": (NORMAL, lambda: (1 + torch.randn(200, 1)).repeat(5, 1)),
    "smaller box": (BOX, lambda: BOX.sample((1000,)) * torch.tensor([1, 1, 0.9])),
    "ordered": (BOX, lambda: kept(BOX, 500, lambda t: t[:, 0] < t[:, 2])),
    "correlated": (correlated(0.0), lambda: correlated(0.4).sample((1000,))),
    "uncorrelated": (correlated(0.5), lambda: correlated(0.0).sample((1000,))),
    "less correlated": (correlated(0.99), lambda: correlated(0.97).sample((1000,))),
    "one pair of many": (correlated(0.0, 30), one_pair_correlated),
    "all a little": (correlated(0.0, 50), lambda: 0.06 + torch.randn(1000, 50)),
    "margins alone": (CROSS, lambda: torch.stack([CROSS.sample((300,))[:, j] for j in (0, 1)], 1)),
    "simplex": (D.Dirichlet(torch.ones(3)), lambda: D.Dirichlet(torch.full((3,), 2.0)).sample((1000,))),
}


@pytest.mark.parametrize("name", WRONG)
def test_draws_of_another_distribution_are_caught(name):
    prior, draw = WRONG[name]
    assert find_difference(Prior(prior), draw().double()) is not None


@pytest.mark.parametrize("name", PRIORS)
def test_false_alarms_are_no_more_frequent_than_stated(name, monkeypatch):
    prior = Prior(PRIORS[name])
    assert find_difference(prior, prior.sample(30_000).double()) is None
    # One in a million cannot be counted, but the same bound at a level that can be must hold too.
    monkeypatch.setattr(simulations, "FALSE_ALARMS", 0.1)
    alarms = [find_difference(prior, prior.sample(200).double(), seed) is not None for seed in range(20)]
    assert sum(alarms) <= 4


def test_sound_designs_that_are_not_torchs_independent_draws_pass():
    rng, sobol = np.random.default_rng(0), torch.quasirandom.SobolEngine(3, scramble=True, seed=0)
    designs = [
        (BOX, sobol.draw(4096)),
        (BOX, BOX.sample((100,)).repeat(50, 1)),
        (NORMAL, torch.randn(5000, 1).sort(0).values.round(decimals=2)),
        (D.Dirichlet(torch.ones(3)), torch.tensor(rng.dirichlet(np.ones(3), 5000))),
        (D.Beta(0.1, 0.1), torch.tensor(rng.beta(0.1, 0.1, (5000, 1)))),
    ]
    state = torch.get_rng_state()
    assert [find_difference(Prior(prior), theta.double()) for prior, theta in designs] == [None] * 5
    assert torch.equal(state, torch.get_rng_state())
