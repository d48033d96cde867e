"""Posteriors of experiments with 500 independent events, against the exact ones.

An event is a mass: a proportion of them, the parameter of interest, lie in a Gaussian peak, and the others
follow an exponential background. A nuisance parameter shifts the peak. The set encoder learns from whole
experiments, and the likelihood from single events, which `posterior` multiplies.
"""

import time
from collections.abc import Callable

import torch
from torch import Tensor
from torch.distributions import Exponential, Normal, Uniform

from torchregress.inference import PosteriorEstimator, SetEncoder

EVENTS, ONE_SIGMA = 500, 0.6827
PRIOR = Uniform(torch.tensor([0.05, -0.3]), torch.tensor([0.5, 0.3]))
BACKGROUND, PEAK, WIDTH = Exponential(0.5, validate_args=False), 2.0, 0.3
QUICK = {"experiments": 200, "cases": 10}


def simulate(theta: Tensor, events: int = EVENTS) -> Tensor:
    """(n, events, 1)."""
    proportion, shift = theta[:, :1], theta[:, 1:]
    shape = len(theta), events
    signal = PEAK + shift + WIDTH * torch.randn(shape)
    return signal.where(torch.rand(shape) < proportion, BACKGROUND.sample(shape))[..., None]


def exact_moments(x: Tensor) -> tuple[Tensor, Tensor]:
    """The posterior mean and standard deviation of one experiment, each (2,), on a grid."""
    steps = (torch.arange(60) + 0.5) / 60
    proportion, shift = (PRIOR.low + steps[:, None] * (PRIOR.high - PRIOR.low)).T
    signal = Normal(PEAK + shift[:, None], WIDTH).log_prob(x[:, 0]).exp()
    densities = torch.lerp(BACKGROUND.log_prob(x[:, 0]).exp(), signal, proportion[:, None, None])
    weights, grid = densities.log().sum(-1).flatten().softmax(0), torch.cartesian_prod(proportion, shift)
    mean = weights @ grid
    return mean, (weights @ (grid - mean).square()).sqrt()


def with_set_encoder(experiments: int) -> PosteriorEstimator:
    theta = PRIOR.sample((experiments,))
    return PosteriorEstimator(PRIOR, embedding=SetEncoder(1), random_state=0).fit(theta, simulate(theta))


def with_likelihood(experiments: int) -> PosteriorEstimator:
    theta = PRIOR.sample((20 * experiments,))
    return PosteriorEstimator(PRIOR, "nle", random_state=0).fit(theta, simulate(theta, 1)[:, 0])


ENTRANTS: dict[str, Callable[[int], PosteriorEstimator]] = {
    "npe with SetEncoder": with_set_encoder,
    "nle of one event": with_likelihood,
}


def measure(name: str, experiments: int, cases: int) -> dict:
    torch.manual_seed(0)
    truth = PRIOR.sample((cases,))
    observed = simulate(truth)
    mean, deviation = map(torch.stack, zip(*map(exact_moments, observed), strict=True))
    started = time.process_time()
    posterior = ENTRANTS[name](experiments).posterior(observed, particles=200)
    errors = ((posterior.mean - mean) / deviation).square().mean(0).sqrt()
    lower, upper = posterior.interval(ONE_SIGMA)
    covered = ((lower <= truth) & (truth <= upper)).double().mean(0)
    figures = dict(
        zip(
            ("error", "nuisance_error", "coverage", "nuisance_coverage"),
            [*errors.tolist(), *covered.tolist()],
            strict=True,
        )
    )
    return {"method": name, "cases": cases} | figures | {"seconds": time.process_time() - started}


def run(experiments: int = 5000, cases: int = 200) -> list[dict]:
    """The posterior mean's RMS error, in exact standard deviations, and the 68% intervals' coverage."""
    # Each step of the likelihood's sampler pays for every event, so it gets a tenth of the cases.
    counts = (cases, max(cases // 10, 2))
    return [measure(name, experiments, count) for name, count in zip(ENTRANTS, counts, strict=True)]
