"""A counting experiment with a signal strength μ and a nuisance shift ν, reduced to eight summaries."""

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.distributions import Distribution, Independent, Uniform

from torchregress._utils.errors import InputError
from torchregress._utils.registry import register
from torchregress.data.synthetic.base import SyntheticData
from torchregress.tables import Rows

PARAMETERS = ("mu", "nuisance")
SUMMARIES = ("mean", "std", "skewness", "quantile_10", "median", "quantile_90", "above_1.5", "above_cut")
LOW, HIGH = (0.6, -0.7), (1.4, 0.7)


def prior() -> Distribution:
    """μ ~ U(0.6, 1.4) and ν ~ U(-0.7, 0.7)."""
    return Independent(Uniform(torch.tensor(LOW), torch.tensor(HIGH)), 1)


def simulate(theta: Tensor, events: int = 128, leaky: bool = False) -> Tensor:
    """The summaries, (n, 8), of one experiment for each (μ, ν), (n, 2), following torch's generator.

    Events follow p N(1.6μ + 0.35ν, 0.7²) + (1 - p) N(0.8ν, (1.05 + 0.15|ν|)²), with p = 0.18 + 0.24(μ - 1).

    Args:
        leaky: Move the last summary's cut from 0.6 to 0.6 + 0.4ν. That uses the true ν, which real data
            cannot supply, and makes every method look better than it is.

    Examples:
        >>> simulate(prior().sample((5,))).shape
        torch.Size([5, 8])
    """
    if events < 2:
        raise InputError(f"An experiment needs at least 2 events, not {events}.")
    mu, nu = theta.split(1, -1)
    noise = torch.randn(len(theta), events).to(theta)
    signal = torch.rand_like(noise) < (0.18 + 0.24 * (mu - 1)).clamp(0.05, 0.55)
    values = (1.6 * mu + 0.35 * nu + 0.7 * noise).where(signal, 0.8 * nu + (1.05 + 0.15 * nu.abs()) * noise)
    std, mean = torch.std_mean(values, 1, correction=0, keepdim=True)
    std = std.clamp(min=1e-4)
    skewness = ((values - mean) / std).pow(3).mean(1, keepdim=True).clamp(-8, 8)
    quantiles = torch.cat(
        [part.quantile(theta.new_tensor([0.1, 0.5, 0.9]), 1).T for part in values.split(4096)]
    )
    shares = [(values > cut).to(theta).mean(1, keepdim=True) for cut in (1.5, 0.6 + 0.4 * leaky * nu)]
    return torch.cat([mean, std, skewness, quantiles, *shares], 1)


def draw(n: int, seed: int, events: int = 128, leaky: bool = False) -> tuple[Tensor, Tensor]:
    """Parameters from the prior, (n, 2), and their summaries, (n, 8), leaving torch's generator alone."""
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        theta = prior().sample((n,))
        return theta, simulate(theta, events, leaky)


@register
class PseudoExperiments(SyntheticData):
    """A signal strength and a nuisance shift as targets, and eight summaries of an experiment as features.

    Args:
        events, leaky: As in `simulate`.
    """

    def __init__(self, n_fit: int = 1400, n_test: int = 600, events: int = 128, leaky: bool = False) -> None:
        super().__init__(n_fit, n_test)
        self.events, self.leaky = events, leaky

    def draw(self, n: int, rng: np.random.Generator) -> Rows:
        theta, x = draw(n, int(rng.integers(2**31)), self.events, self.leaky)
        return Rows.from_arrays(
            pd.DataFrame(x.numpy(), columns=SUMMARIES),
            pd.DataFrame(theta.numpy(), columns=PARAMETERS),
        )
