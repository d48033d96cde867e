"""Laws whose spread, or whose quantile levels, have been corrected."""

from typing import Any

import torch
from torch import Tensor
from torch.special import ndtr, ndtri

from torchregress import quasi
from torchregress.distributions.law import Law
from torchregress.distributions.wrapped import WrappedLaw


class Stretched(WrappedLaw):
    """The law of μ + s (Y - μ), where Y follows `base` and μ is its mean.

    Args:
        factor: s for each target, (d,).
    """

    def __init__(self, base: Law, factor: Tensor) -> None:
        self.centre = base.mean
        self.factor = factor.to(self.centre)
        super().__init__(base, factor)

    def forward(self, y: Tensor) -> Tensor:
        return self.centre + self.factor * (y - self.centre)

    @property
    def mean(self) -> Tensor:
        return self.centre

    @property
    def variance(self) -> Tensor:
        return self.base.variance * self.factor.square()

    @property
    def covariance(self) -> Tensor:
        return self.base.covariance * self.factor.outer(self.factor)

    def log_prob(self, value: Tensor) -> Tensor:
        return self.base.log_prob(self._shrink(value)) - self.factor.log().sum()

    def log_prob_between(self, lower: Tensor, upper: Tensor) -> Tensor:
        change = (self.factor.log() * (lower == upper)).sum(-1)
        return self.base.log_prob_between(self._shrink(lower), self._shrink(upper)) - change

    def cdf(self, value: Tensor) -> Tensor:
        return self.base.cdf(self._shrink(value))

    def _shrink(self, y: Tensor) -> Tensor:
        return self.centre + (y.to(self.centre) - self.centre) / self.factor


class Relevelled(WrappedLaw):
    """The law of one target with CDF Φ(h(Φ⁻¹(F(y)))), where F is the CDF of `base`.

    Args:
        old, new: The ascending knots of the piecewise linear h, (knots,). Their first and their last
            entries agree, and h is the identity beyond them.
    """

    def __init__(self, base: Law, old: Tensor, new: Tensor) -> None:
        self.old, self.new = old.double(), new.double()
        super().__init__(base, old, new)
        self.stratified = True

    def log_prob(self, value: Tensor) -> Tensor:
        before, after = self.base.cdf_below(value).double(), self.base.cdf(value).double()
        z = ndtri(after).clamp(-8, 8)
        moved, slope = _broken_line(z, self.old, self.new)
        ratio = slope * ((z.square() - moved.square()) / 2).exp()
        # A mass is scaled by the mean slope over its step, which for a tiny step is the slope at its end.
        ratio = ratio.where(
            after - before < 1e-6, (self._moved(after) - self._moved(before)) / (after - before)
        )
        return self.base.log_prob(value) + ratio[..., 0].log()

    def cdf(self, value: Tensor) -> Tensor:
        return self._moved(self.base.cdf(value).double())

    def cdf_below(self, value: Tensor) -> Tensor:
        return self._moved(self.base.cdf_below(value).double())

    def icdf(self, value: Tensor) -> Tensor:
        return self.base.icdf(
            ndtr(_broken_line(ndtri(self.broadcast(value).to(self.new)), self.new, self.old)[0])
        )

    def sample(self, sample_shape: Any = ()) -> Tensor:
        return self.icdf(self.new.new_empty(self._extended_shape(sample_shape)).uniform_(1e-7, 1 - 1e-7))

    def points(self, count: int) -> Tensor:
        return self.icdf(quasi.uniform(count, 1)[:, None])

    def _moved(self, level: Tensor) -> Tensor:
        return ndtr(_broken_line(ndtri(level), self.old, self.new)[0])


def _broken_line(z: Tensor, knots: Tensor, heights: Tensor) -> tuple[Tensor, Tensor]:
    """Its value and its slope."""
    i = torch.bucketize(z.contiguous(), knots[1:-1].to(z))
    knots, heights, within = knots.to(z), heights.to(z), z.abs() < knots[-1].to(z)
    slope = (heights.diff() / knots.diff())[i]
    return (heights[i] + slope * (z - knots[i])).where(within, z), slope.where(within, 1)
