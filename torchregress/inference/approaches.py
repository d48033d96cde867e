"""The four ways from simulations to a posterior, each of which declares what its network learns."""

from dataclasses import dataclass
from typing import ClassVar, TypeVar

from torch import Tensor

from torchregress._utils.errors import require_known
from torchregress.inference.likelihoods import density_likelihood, nearest_possible, ratio_likelihood
from torchregress.inference.samplers import LogLikelihood
from torchregress.inference.summaries import InputScaler
from torchregress.model import Model

T = TypeVar("T")


@dataclass(frozen=True)
class Approach:
    """What a network learns from pairs (θ, x), and how it is read.

    Attributes:
        name: As users and files give it.
        method: The method that it trains. If it is None, that is any density, which validation or the
            user chooses.
        learns_prior: Whether the distribution of the simulated θ is part of what is learned. Then it must be
            the prior or be divided out, and observations cannot be multiplied together. Otherwise any design
            serves, but the chance that a simulation succeeds must be learned too.
        predicts_simulations: Whether the network maps θ to x, and not x to θ.
    """

    name: str
    method: str | None = None
    learns_prior: ClassVar[bool] = False
    predicts_simulations: ClassVar[bool] = False

    @property
    def options(self) -> dict[str, str]:
        return {} if self.method is None else {"method": self.method}

    def arrange(self, x: T, theta: T) -> tuple[T, T]:
        """Something of x and of θ, as that of the network's inputs and targets. It is its own inverse."""
        return (theta, x) if self.predicts_simulations else (x, theta)

    def log_likelihood(self, model: Model, inputs: InputScaler, x: Tensor) -> LogLikelihood:
        """Σⱼ log p(xⱼ | θ) up to a function of x, for summaries (n, m, size), unless it `learns_prior`."""
        raise NotImplementedError

    def far_outside(self, model: Model, inputs: InputScaler, x: Tensor) -> Tensor:
        """Whether the network met nothing like each summary: (..., size) to bool (...)."""
        return inputs.far_outside(x)


class PosteriorDensity(Approach):
    """Learns p(θ | x)."""

    learns_prior = True


class LikelihoodDensity(Approach):
    """Learns p(x | θ)."""

    predicts_simulations = True

    def log_likelihood(self, model: Model, inputs: InputScaler, x: Tensor) -> LogLikelihood:
        return density_likelihood(model, inputs, x)

    def far_outside(self, model: Model, inputs: InputScaler, x: Tensor) -> Tensor:
        return (nearest_possible(model, x) != x).any(-1)


class LikelihoodRatio(Approach):
    """Learns p(x | θ) / p(x), by telling true pairs from others."""

    def log_likelihood(self, model: Model, inputs: InputScaler, x: Tensor) -> LogLikelihood:
        return ratio_likelihood(model, inputs, x)


APPROACHES = {
    approach.name: approach
    for approach in (
        PosteriorDensity("npe"),
        LikelihoodDensity("nle"),
        LikelihoodRatio("nre", "neural_ratio"),
        LikelihoodRatio("contrastive", "contrastive_flow"),
    )
}


AUTO = "auto"


def contenders(method: str) -> list[Approach]:
    """The approaches that a user's `method` allows. The first serves unless another proves better."""
    require_known("method", [method], [AUTO, *APPROACHES])
    return [APPROACHES[name] for name in (("npe", "nle") if method == AUTO else (method,))]
