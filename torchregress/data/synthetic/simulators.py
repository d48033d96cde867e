"""Simulators with a known likelihood, after the tasks of the sbibm benchmark (Lueckmann et al., 2021)."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.distributions import (
    Binomial,
    Categorical,
    Distribution,
    Independent,
    LogNormal,
    MixtureSameFamily,
    MultivariateNormal,
    Normal,
    TransformedDistribution,
    Uniform,
)
from torch.distributions.transforms import ReshapeTransform

POPULATION, TESTED = 1e6, 1000
READINGS = 10


@dataclass(frozen=True)
class Task:
    """A prior and a simulator.

    Attributes:
        likelihood: Maps parameters (k, d), in float64, to the distribution of their simulations.

    Examples:
        >>> task = TASKS["slcp"]
        >>> task.simulate(task.prior.sample((3,))).shape
        torch.Size([3, 8])
    """

    prior: Distribution
    likelihood: Callable[[Tensor], Distribution]

    def simulate(self, theta: Tensor) -> Tensor:
        return self.likelihood(theta.double()).sample().float()


class Crescent(Distribution):
    """A point at a Gaussian distance from a centre, (k, 2), in a uniform direction to its right."""

    radius = Normal(0.1, 0.01, validate_args=False)

    def __init__(self, centre: Tensor) -> None:
        super().__init__(centre.shape[:-1], centre.shape[-1:], validate_args=False)
        self.centre = centre

    def sample(self, sample_shape: tuple[int, ...] = ()) -> Tensor:  # type: ignore[override]
        shape = (*sample_shape, *self.batch_shape)
        arc = torch.polar(self.radius.sample(shape), math.pi * (torch.rand(shape) - 0.5))
        return self.centre + torch.view_as_real(arc)

    def log_prob(self, value: Tensor) -> Tensor:
        offset = value - self.centre
        distance = offset.norm(dim=-1)
        return (self.radius.log_prob(distance) - (math.pi * distance).log()).where(
            offset[..., 0] > 0, -math.inf
        )


def two_moons(theta: Tensor) -> Distribution:
    """Two thin, curved modes."""
    along, across = theta.sum(1) / math.sqrt(2), theta.diff()[:, 0] / math.sqrt(2)
    return Crescent(torch.stack([0.25 - along.abs(), across], 1))


def gaussian_mixture(theta: Tensor) -> Distribution:
    """A narrow peak on a base ten times as wide."""
    noise = Independent(Normal(theta[:, None], theta.new_tensor([[1.0], [0.1]])), 1)
    return MixtureSameFamily(Categorical(theta.new_ones(len(theta), 2)), noise)


def gaussian_linear(theta: Tensor) -> Distribution:
    return Independent(Normal(theta, math.sqrt(0.1)), 1)


def slcp(theta: Tensor) -> Distribution:
    """A simple likelihood, of four points of one Gaussian, whose posterior has four modes."""
    scales, correlation, eye = theta[:, 2:4].square(), theta[:, 4, None, None].tanh(), torch.eye(2)
    covariance = scales[:, :, None] * scales[:, None] * (eye + correlation * (1 - eye)) + 1e-6 * eye
    points = MultivariateNormal(theta[:, None, :2].expand(-1, 4, -1), covariance[:, None])
    return TransformedDistribution(
        Independent(points, 1), ReshapeTransform(torch.Size([4, 2]), torch.Size([8]))
    )


def sir(theta: Tensor) -> Distribution:
    """How many of those tested are infected, at ten dates of an epidemic with these two rates."""
    contact, recovery = theta.T
    zero = torch.zeros_like(contact)
    rates = torch.stack([zero, -recovery], 1), torch.stack([-contact, contact], 1)
    infected = _two_species(*rates, start=(1 - 1 / POPULATION, 1 / POPULATION), interval=17, steps=34)[:, 1]
    return Independent(Binomial(TESTED, infected.clamp(0, 1), validate_args=False), 1)


def lotka_volterra(theta: Tensor) -> Distribution:
    """Ten noisy counts of prey and ten of predators, which swing over many orders of magnitude."""
    birth, predation, death, feeding = theta.T
    rates = torch.stack([birth, -death], 1), torch.stack([-predation, feeding], 1)
    sizes = _two_species(*rates, start=(30, 1), interval=2.1, steps=42).flatten(1)
    return Independent(LogNormal(sizes.clamp(1e-10, 1e4).log(), 0.1, validate_args=False), 1)


def _two_species(
    own: Tensor, other: Tensor, start: tuple[float, float], interval: float, steps: int
) -> Tensor:
    """Solve d log yᵢ / dt = ownᵢ + otherᵢ yⱼ by Runge-Kutta's rule: from rates (k, 2) to (k, 2, READINGS)."""

    def slope(logs: Tensor) -> Tensor:
        return own.addcmul(other, logs.exp().flip(1))

    step, path = interval / steps, [own.new_tensor(start).log().expand_as(own)]
    for _ in range((READINGS - 1) * steps):
        slopes = [slope(path[-1])]
        for reach in (step / 2, step / 2, step):
            slopes.append(slope(path[-1].add(slopes[-1], alpha=reach)))
        path.append(path[-1].add(slopes[0] + slopes[3] + 2 * (slopes[1] + slopes[2]), alpha=step / 6))
    return torch.stack(path[::steps], -1).exp()


def _cube(d: int, half_side: float) -> Distribution:
    return Independent(Uniform(-half_side * torch.ones(d), half_side * torch.ones(d)), 1)


def _positive(medians: list[float], spreads: list[float]) -> Distribution:
    return Independent(LogNormal(torch.tensor(medians).log(), torch.tensor(spreads)), 1)


TASKS = {
    "two_moons": Task(_cube(2, 1), two_moons),
    "gaussian_mixture": Task(_cube(2, 10), gaussian_mixture),
    "gaussian_linear": Task(Independent(Normal(torch.zeros(10), math.sqrt(0.1)), 1), gaussian_linear),
    "slcp": Task(_cube(5, 3), slcp),
    "sir": Task(_positive([0.4, 0.125], [0.5, 0.2]), sir),
    "lotka_volterra": Task(_positive(2 * [math.exp(-0.125), math.exp(-3)], 4 * [0.5]), lotka_volterra),
}
