"""Families of amounts with mean μ and variance φ μᵖ, given by log μ and log φ."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.distributions import constraints
from torch.special import gammainc, log_ndtr

from torchregress.distributions.family import Family, rounded, special


class Amount(Family):
    """A family with variance φ μᵖ, worked in float64 because its terms cancel when φ is small."""

    support: Any = constraints.positive
    p: float

    def __init__(self, log_mean: Tensor, log_dispersion: Tensor) -> None:
        super().__init__(log_mean, log_dispersion)
        self.mu, self.phi = self.like.double().exp(), log_dispersion.double().exp()

    @property
    def mean(self) -> Tensor:
        return self.like.exp()

    @property
    def variance(self) -> Tensor:
        return (self.phi * self.mu**self.p).to(self.like)

    def up_to(self, y: Tensor) -> Tensor:
        """P(Y ≤ y) for finite, non-negative y, in float64."""
        raise NotImplementedError

    def cdf(self, value: Tensor) -> Tensor:
        below = self.up_to(value.double().clamp(0, 1e100)).clamp(max=1)
        return rounded(below.masked_fill(value < 0, 0), value, self.like)


class Gamma(Amount):
    """The Gamma distribution with shape 1/φ.

    Examples:
        >>> Gamma(torch.tensor(0.0), torch.tensor(0.0)).cdf(torch.tensor(1.0))
        tensor(0.6321)
    """

    p = 2

    def log_density(self, value: Tensor) -> Tensor:
        shape, scaled = 1 / self.phi, value / (self.mu * self.phi)
        return rounded(shape * scaled.log() - scaled - shape.lgamma() - value.log(), value, self.like)

    def up_to(self, y: Tensor) -> Tensor:
        return gammainc(1 / self.phi, y / (self.mu * self.phi))

    def icdf(self, value: Tensor) -> Tensor:
        return rounded(self.mu * self.phi * special("gammaincinv", 1 / self.phi, value), value, self.like)

    def sample(self, sample_shape: Any = ()) -> Tensor:
        law = torch.distributions.Gamma(1 / self.phi, 1 / (self.mu * self.phi), validate_args=False)
        return law.sample(sample_shape).to(self.like).clamp(min=torch.finfo(self.like.dtype).tiny)


class InverseGaussian(Amount):
    """p(y) = (2π φ y³)^(-1/2) exp(-(y - μ)² / (2 φ μ² y)).

    Examples:
        >>> InverseGaussian(torch.tensor(0.0), torch.tensor(0.0)).cdf(torch.tensor(1.0))
        tensor(0.6681)
    """

    p = 3

    def log_density(self, value: Tensor) -> Tensor:
        y = value.double()
        deviance = (y / self.mu - 1).square() / (self.phi * y)
        return rounded(-0.5 * (deviance + (2 * math.pi * self.phi).log() + 3 * y.log()), value, self.like)

    def up_to(self, y: Tensor) -> Tensor:
        ratio, root = y / self.mu, (self.phi * y).rsqrt()
        reflected = 2 / (self.phi * self.mu) + log_ndtr(-root * (ratio + 1))
        return log_ndtr(root * (ratio - 1)).exp() + reflected.exp()

    @torch.no_grad()
    def sample(self, sample_shape: Any = ()) -> Tensor:
        # Michael, Schucany and Haas (1976): a χ² draw leaves two candidates, μ / root and μ · root.
        half = self.blank(sample_shape).normal_().square() * self.phi * self.mu / 2
        root = 1 + half + (half * (half + 2)).sqrt()
        return (self.mu * root.where(torch.rand_like(root) < 1 / (1 + root), 1 / root)).to(self.like)


class Tweedie(Amount):
    """The sum of a Poisson number of Gamma amounts, for 1 < p < 2.

    `log_prob` is the log of the mass P(0) at zero, and of the density elsewhere. Its series and the CDF's
    are summed around their largest terms, with a stride where neighbouring terms hardly differ.

    Examples:
        >>> law = Tweedie(torch.tensor(0.0), torch.tensor(0.0), p=1.5)
        >>> law.log_prob(torch.tensor(0.0)), law.cdf(torch.tensor(0.0))
        (tensor(-2.), tensor(0.1353))
    """

    support = constraints.nonnegative

    def __init__(self, log_mean: Tensor, log_dispersion: Tensor, p: float) -> None:
        super().__init__(log_mean, log_dispersion)
        self.p, self.shape = p, (2 - p) / (p - 1)
        self.rate = self.mu ** (2 - p) / (self.phi * (2 - p))
        self.scale = self.phi * (p - 1) * self.mu ** (p - 1)

    def stride(self, count: Tensor) -> Tensor:
        """Half the standard deviation of the number of amounts in a sum that holds about `count`."""
        return ((count.detach() / (1 + self.shape)).sqrt() / 2).floor().clamp(min=1)

    def log_density(self, value: Tensor) -> Tensor:
        y = value.double().where(value > 0, 1)
        peak = y ** (2 - self.p) / (self.phi * (2 - self.p))
        slope = (1 + self.shape) * peak.log() + self.shape * math.log(self.shape)
        stride = self.stride(peak)
        first = (peak.detach().round() - 28 * stride).clamp(min=1)
        series = torch.full_like(peak, -math.inf)
        for step in range(64):
            j = first + step * stride
            series = series.logaddexp(j * slope - (j + 1).lgamma() - (j * self.shape).lgamma())
        positive = series + (stride / y).log() - y / self.scale
        return rounded(positive.masked_fill(value == 0, 0) - self.rate, value, self.like)

    @torch.no_grad()
    def up_to(self, y: Tensor) -> Tensor:
        stride, reach, scaled = self.stride(self.rate), 7 * self.rate.sqrt(), y / self.scale
        first = (self.rate - reach).floor().clamp(min=0)
        steps = ((self.rate + reach + 6 - first) / stride).nan_to_num(1).ceil()
        below, total = torch.zeros_like(scaled), torch.zeros_like(first)
        for step in range(int(steps.max()) if steps.numel() else 0):
            j = first + step * stride
            # Each entry stops at its own last term, so that it does not depend on the others.
            mass = (j.xlogy(self.rate) - self.rate - (j + 1).lgamma()).exp() * (step < steps)
            below += mass * gammainc(j * self.shape, scaled).where(j > 0, 1)
            total += mass
        return below / total

    @torch.no_grad()
    def sample(self, sample_shape: Any = ()) -> Tensor:
        counts = torch.poisson(self.rate.expand(self._extended_shape(sample_shape)))
        sums = torch.distributions.Gamma(
            counts.clamp(min=1) * self.shape, 1 / self.scale, validate_args=False
        )
        return sums.sample().where(counts > 0, 0).to(self.like)
