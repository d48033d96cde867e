"""Families of counts, given by the logarithms of their rates."""

from typing import Any

import torch
from torch import Tensor
from torch.distributions import constraints
from torch.nn.functional import softplus

from torchregress.distributions.family import Family, rounded, special


class Count(Family):
    """A family on 0, 1, 2, ... A subclass defines `up_to`."""

    support = constraints.nonnegative_integer

    def up_to(self, count: Tensor) -> Tensor:
        """P(Y ≤ count) for whole, finite, non-negative counts, in float64."""
        raise NotImplementedError

    def cdf(self, value: Tensor) -> Tensor:
        below = self.up_to(value.double().floor().clamp(0, 1e100))
        return rounded(below.masked_fill(value < 0, 0).masked_fill(value == torch.inf, 1), value, self.like)


class Poisson(Count):
    """P(y) = λʸ exp(-λ) / y!

    Examples:
        >>> Poisson(torch.tensor(0.0)).cdf(torch.tensor(1.0))
        tensor(0.7358)
    """

    def __init__(self, log_rate: Tensor) -> None:
        super().__init__(log_rate)
        self.log_rate = log_rate

    @property
    def mean(self) -> Tensor:
        return self.log_rate.exp()

    @property
    def variance(self) -> Tensor:
        return self.mean

    def log_density(self, value: Tensor) -> Tensor:
        # The terms are of size y log y, and their sum only of size log y.
        y, log_rate = value.double(), self.log_rate.double()
        return rounded(y * log_rate - log_rate.exp() - (y + 1).lgamma(), value, self.like)

    def up_to(self, count: Tensor) -> Tensor:
        return torch.special.gammaincc(count + 1, self.log_rate.double().exp())

    def sample(self, sample_shape: Any = ()) -> Tensor:
        return torch.poisson(self.mean.detach().expand(self._extended_shape(sample_shape)))


class NegativeBinomialLogMass(torch.autograd.Function):
    """log P(y), worked in float64, since its terms all but cancel once y or θ is large.

    The gradient is written out because autograd in float64 takes twice the time of the plain formula.
    """

    @staticmethod
    def forward(ctx: Any, value: Tensor, log_mean: Tensor, log_theta: Tensor) -> Tensor:
        y, theta = value.double(), log_theta.double().exp()
        total = y + theta
        log_share = (log_mean.double().exp() + theta).log_().neg_().add_(log_theta)
        ctx.save_for_backward(value, log_mean, theta, total, log_share)
        result = (total * log_share).add_(total.lgamma()).sub_(theta.lgamma()).sub_((y + 1).lgamma_())
        return rounded(result.addcmul_(y, log_mean).addcmul_(y, log_theta, value=-1), value, log_mean)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor, Tensor]:
        value, log_mean, theta, total, log_share = ctx.saved_tensors
        by_mean = (value - log_mean.exp()) * log_share.to(gradient).exp()
        by_theta = (log_share + total.digamma()).sub_(theta.digamma()).mul_(theta).to(gradient).sub_(by_mean)
        return None, gradient * by_mean, gradient * by_theta


class NegativeBinomial(Count):
    """A Poisson count whose rate is Gamma distributed: the mean is μ and the variance μ + μ²/θ.

    Examples:
        >>> NegativeBinomial(torch.tensor(2.0).log(), torch.tensor(4.0).log()).variance
        tensor(3.)
    """

    def __init__(self, log_mean: Tensor, log_theta: Tensor) -> None:
        super().__init__(log_mean, log_theta)
        self.log_mean, self.log_theta = log_mean, log_theta

    @property
    def mean(self) -> Tensor:
        return self.like.exp()

    @property
    def variance(self) -> Tensor:
        return self.mean * (1 + (self.log_mean - self.log_theta).exp())

    def log_density(self, value: Tensor) -> Tensor:
        return NegativeBinomialLogMass.apply(value, self.log_mean, self.log_theta)

    def up_to(self, count: Tensor) -> Tensor:
        log_theta = self.log_theta.double()
        return special("betainc", log_theta.exp(), count + 1, (log_theta - self.log_mean).sigmoid())

    def sample(self, sample_shape: Any = ()) -> Tensor:
        theta = self.log_theta.exp()
        rates = torch.distributions.Gamma(theta, theta / self.mean, validate_args=False)
        return torch.poisson(rates.sample(sample_shape))


class ZeroInflatedPoisson(Count):
    """Zero with probability π = sigmoid(logits), and otherwise a Poisson count.

    Examples:
        >>> ZeroInflatedPoisson(torch.tensor(4.0).log(), torch.tensor(0.0)).mean
        tensor(2.)
    """

    def __init__(self, log_rate: Tensor, logits: Tensor) -> None:
        super().__init__(log_rate, logits)
        self.poisson, self.logits = Poisson(self.like), logits

    @property
    def mean(self) -> Tensor:
        return (-self.logits).sigmoid() * self.poisson.mean

    @property
    def variance(self) -> Tensor:
        return self.mean * (1 + self.logits.sigmoid() * self.poisson.mean)

    def log_density(self, value: Tensor) -> Tensor:
        counted = self.poisson.log_density(value)
        return counted.where(value > 0, counted.logaddexp(self.logits)) - softplus(self.logits)

    def up_to(self, count: Tensor) -> Tensor:
        inflated = self.logits.double().sigmoid()
        return inflated + (1 - inflated) * self.poisson.up_to(count)

    def sample(self, sample_shape: Any = ()) -> Tensor:
        counts = self.poisson.sample(sample_shape)
        return counts * (torch.rand_like(counts) >= self.logits.sigmoid())
