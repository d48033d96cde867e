"""Distributions that are known to lie above a limit: lifetimes given an age, and targets never negative."""

import math
from collections.abc import Callable
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor

from torchregress._utils import sampling
from torchregress._utils.errors import InputError
from torchregress.distributions import tails
from torchregress.distributions.law import Law, covariance
from torchregress.distributions.roots import invert_cdf
from torchregress.distributions.wrappers import WrappedLaw

_RARELY_REACHED = math.log(0.01)
"""Below this log-probability, the base's own quantiles would lose too many digits."""


class Truncated(WrappedLaw):
    """The distribution of one target Y given Y > `start`: P(Y > y) = S(y) / S(start), with S from `base`.

    A row to which the base gives no chance of getting so far ends at its start.

    Args:
        base: A distribution of one continuous target, with a formula for its CDF.
        start: Each row's limit, such as the age that it has reached, (n,).

    Examples:
        >>> from torchregress.distributions import as_law
        >>> lifetime = as_law(torch.distributions.Exponential(torch.ones(1)))
        >>> round(Truncated(lifetime, torch.tensor([5.0])).mean.item(), 3)
        6.0
    """

    def __init__(self, base: Law, start: Tensor) -> None:
        if base.event_shape[0] != 1 or base.discrete or not base.exact_cdf:
            raise InputError(
                "An entry or an age needs the distribution of one continuous target. Use method=aft."
            )
        super().__init__(base)
        self.log_reached = base.log_survival(start.double()[:, None])
        self.start = start[:, None].to(self.log_reached)
        self.unreached = self.log_reached.isneginf()
        self.log_reached = self.log_reached.clamp(min=torch.finfo(torch.float64).min)
        if len(start):
            self.low = base.ends(self.start)[0].maximum(self.start.min())

    def __getitem__(self, rows: slice | Tensor) -> Self:
        return type(self)(self.base[rows], self.start[rows, 0])

    @property
    def mean(self) -> Tensor:
        return self._moments[0]

    @property
    def variance(self) -> Tensor:
        return self._moments[1]

    def log_prob(self, value: Tensor) -> Tensor:
        value = self.broadcast(value).to(self.start)
        log_prob = self.base.log_prob(value) - self.log_reached[:, 0]
        return log_prob.masked_fill(((value < self.start) | self.unreached)[..., 0], -math.inf)

    def log_survival(self, value: Tensor) -> Tensor:
        value = self.broadcast(value).to(self.start)
        return (
            (self.base.log_survival(value) - self.log_reached)
            .clamp(max=0)
            .masked_fill(value <= self.start, 0)
        )

    def cdf(self, value: Tensor) -> Tensor:
        # Adding zero turns -0.0 into 0.0.
        return -self.log_survival(value).expm1() + 0

    def cdf_below(self, value: Tensor) -> Tensor:
        if not self.has_point_masses:
            return self.cdf(value)
        return ((self.base.cdf_below(value) + self.log_reached.expm1()) / self.log_reached.exp()).clamp(0, 1)

    def icdf(self, value: Tensor) -> Tensor:
        level = self.broadcast(value).to(self.start)
        quantiles = self._base_quantiles(level)
        if len(rare := (self.log_reached[:, 0] < _RARELY_REACHED).nonzero()[:, 0]):
            quantiles[..., rare, :] = invert_cdf(self[rare], level[..., rare, :])
        return quantiles.maximum(self.start)

    def guess(self, level: Tensor) -> tuple[Tensor, Tensor]:
        return self.start.expand_as(level), self._scale

    def sample(self, sample_shape: Any = ()) -> Tensor:
        draws = self.base.sample(torch.Size(sample_shape)).to(self.start)
        return self._replaced(draws, torch.rand_like(draws).clamp(1e-7, 1 - 1e-7))

    def rsample(self, sample_shape: Any = ()) -> Tensor:
        """The same as `sample`: a fitted model's predictions are constants, which carry no gradient."""
        return self.sample(sample_shape)

    def points(self, count: int) -> Tensor:
        # The base's points use the sequence's first three coordinates.
        levels = sampling.uniform(count, 4)[:, None, -1:].to(self.start)
        return self._replaced(self.base.points(count).to(self.start), levels)

    def peaks(self) -> Tensor:
        peaks = self.base.peaks()
        return self.start[None] if peaks is None else torch.cat([peaks.maximum(self.start), self.start[None]])

    def _replaced(self, draws: Tensor, levels: Tensor) -> Tensor:
        """The base's draws, of which those that pass the limit are right already."""
        short = draws <= self.start
        if len(rows := short.reshape(-1, len(self.start)).any(0).nonzero()[:, 0]):
            others = self[rows].icdf(levels.expand_as(draws)[..., rows, :])
            draws[..., rows, :] = others.where(short[..., rows, :], draws[..., rows, :])
        return draws

    def _base_quantiles(self, level: Tensor) -> Tensor:
        return self.base.icdf(level * self.log_reached.exp() - self.log_reached.expm1()).to(level)

    @cached_property
    def _scale(self) -> Tensor:
        """The base's interquartile range, or a wider one where a point mass fills that."""
        least, lower, upper, most = self.base.quantile([0.001, 0.25, 0.75, 0.999]).to(self.start).unbind(1)
        return (upper - lower).where(upper > lower, most - least)

    @cached_property
    def _moments(self) -> tuple[Tensor, Tensor]:
        mean, variance = torch.cat([part._mean_and_variance() for _, part in self.blocks(tails.NODES)], 1)
        return mean, variance

    def _mean_and_variance(self) -> Tensor:
        """From the tail that is kept, or if that is the larger one, from the base's less the other."""
        base, reached, lost = self.base, self.log_reached.exp(), -self.log_reached.expm1()
        mean, variance = base.mean.to(reached), base.variance.to(reached)
        start = self.start.where(lost > 0, mean)
        first, second = tails.excess_moments(base, start, self._scale, log_divisor=self.log_reached)
        kept = torch.stack([start + first, second - first.square()])
        first, second = (
            each * (lost > 0) for each in tails.excess_moments(base, start, self._scale, below=True)
        )
        distance = mean - start
        shift = (first + distance * lost) / reached
        removed = second + 2 * first * distance + distance.square() * lost
        rest = torch.stack([mean + shift, (variance - removed) / reached - shift.square()])
        return rest.where(lost < 0.5, kept).where(torch.stack([mean, variance]).isfinite(), math.inf)


class Floored(WrappedLaw):
    """The distribution of max(Y, floor), where Y follows `base`.

    Above the floors `log_prob` is the base's. On one it is the base's density there, not a probability.

    Args:
        floor: Each target's least value, or -∞, (d,).
    """

    def __init__(self, base: Law, floor: Tensor) -> None:
        self.floor = floor
        super().__init__(base, floor)

    def forward(self, y: Tensor) -> Tensor:
        return y.maximum(self.floor.to(y))

    def map_end(self, end: Tensor | float) -> Tensor:
        return self.floor.clamp(min=end)  # type: ignore[call-overload]

    @property
    def mean(self) -> Tensor:
        return self._corrected(self.base.mean, lambda points: points.mean(0))

    @property
    def variance(self) -> Tensor:
        return self._corrected(self.base.variance, lambda points: points.var(0)).relu()

    @property
    def covariance(self) -> Tensor:
        return self._corrected(self.base.covariance, covariance)

    def log_prob(self, value: Tensor) -> Tensor:
        value = self.broadcast(value).to(self.floor)
        return self.base.log_prob(value).masked_fill((value < self.floor).any(-1), -math.inf)

    def cdf(self, value: Tensor) -> Tensor:
        value = self.broadcast(value).to(self.floor)
        return self.base.cdf(value).masked_fill(value < self.floor, 0)

    def cdf_below(self, value: Tensor) -> Tensor:
        value = self.broadcast(value).to(self.floor)
        return self.base.cdf_below(value).masked_fill(value <= self.floor, 0)

    def log_survival(self, value: Tensor) -> Tensor:
        value = self.broadcast(value).to(self.floor)
        return self.base.log_survival(value).masked_fill(value < self.floor, 0)

    def rsample(self, sample_shape: Any = ()) -> Tensor:
        return self.forward(self.base.rsample(sample_shape))

    def _corrected(self, moment: Tensor, summary: Callable[[Tensor], Tensor]) -> Tensor:
        """The base's moment, plus what the floor does to that of its points. Far above it, that is 0."""
        return moment + self.base._from_points(lambda points: summary(self.forward(points)) - summary(points))


def non_negative(law: Law, targets: Tensor) -> Law:
    """The distribution with no probability below 0, for some `targets`, bool (d,).

    One target is conditioned on being positive, which keeps its density. For several that has no formula, so
    what lies below 0 moves on to it.

    Examples:
        >>> from torchregress.distributions import as_law
        >>> half = non_negative(as_law(torch.distributions.Normal(torch.zeros(1), 1)), torch.tensor([True]))
        >>> round(half.mean.item(), 3)
        0.798
    """
    zero = torch.zeros(len(targets), dtype=torch.float64, device=targets.device)
    if not (targets & (law.ends(zero)[0] < 0)).any():
        return law
    if len(targets) == 1 and law.exact_cdf:
        return Truncated(law, zero.expand(law.batch_shape))
    return Floored(law, zero.where(targets, -math.inf))
