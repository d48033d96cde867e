"""A distribution under each row's own straight line, which is how a trend carries it on."""

import math
from typing import Any, Self

import torch
from torch import Tensor

from torchregress.distributions.law import Law
from torchregress.distributions.wrappers import WrappedLaw

_GOLDEN = (math.sqrt(5) - 1) / 2
_LEAST_MASS = 1e-16
"""A difference of distribution functions resolves no less."""


class Shifted(WrappedLaw):
    """The distribution of shift + factor Y, where Y follows `base`.

    The line must leave the ends of the support and any point mass in place. So a target that is moved either
    has none, or has them at zero and is only scaled.

    Args:
        shift, factor: For each row and target, (n, d). The factors are positive.

    Examples:
        >>> from torchregress.distributions import as_law
        >>> one = torch.ones(1, 1)
        >>> law = Shifted(as_law(torch.distributions.Normal(torch.ones(1), 1)), 5 * one, 2 * one)
        >>> law.mean.item(), law.variance.item()
        (7.0, 4.0)
    """

    def __init__(self, base: Law, shift: Tensor, factor: Tensor) -> None:
        self.shift, self.factor = shift, factor
        super().__init__(base)

    def __getitem__(self, rows: slice | Tensor) -> Self:
        return type(self)(self.base[rows], self.shift[rows], self.factor[rows])

    def forward(self, y: Tensor) -> Tensor:
        return self.shift + self.factor * y

    @property
    def mean(self) -> Tensor:
        return self.forward(self.base.mean)

    @property
    def variance(self) -> Tensor:
        return self.factor.square() * self.base.variance

    @property
    def covariance(self) -> Tensor:
        return self.base.covariance * self.factor[:, :, None] * self.factor[:, None]

    @property
    def mode(self) -> Tensor:
        return self.forward(self.base.mode)

    def log_prob(self, value: Tensor) -> Tensor:
        y = self._source(value)
        # A point mass has a probability, which has no units.
        return self.base.log_prob(y) - self.factor.log().masked_fill(y == self.low, 0).sum(-1)

    def cdf(self, value: Tensor) -> Tensor:
        return self.base.cdf(self._source(value))

    def cdf_below(self, value: Tensor) -> Tensor:
        return self.base.cdf_below(self._source(value))

    def log_survival(self, value: Tensor) -> Tensor:
        return self.base.log_survival(self._source(value))

    def rsample(self, sample_shape: Any = ()) -> Tensor:
        return self.forward(self.base.rsample(sample_shape))

    def _source(self, value: Tensor) -> Tensor:
        return (self.broadcast(value).to(self.shift) - self.shift) / self.factor


class ShiftedCounts(Law):
    """The distribution of one whole-numbered target under such a line, rounded and kept to its support.

    Each whole number's probability is first spread evenly over the values that round to it, so that a
    stretch leaves out none.

    Args:
        low: The least value, where that is above the base's own.

    Examples:
        >>> from torchregress.distributions import as_law
        >>> one, counts = torch.ones(1, 1), as_law(torch.distributions.Poisson(torch.tensor([3.0])))
        >>> ShiftedCounts(counts, 2 * one, one).cdf(4 * one).allclose(counts.cdf(2 * one).double())
        True
    """

    discrete = True

    def __init__(self, base: Law, shift: Tensor, factor: Tensor, low: float = -math.inf) -> None:
        self.base, self.shift, self.factor = base, shift.double(), factor.double()
        self.low = max(float(base.low), low)
        super().__init__(base.batch_shape[0], 1)

    def __getitem__(self, rows: slice | Tensor) -> Self:
        return type(self)(self.base[rows], self.shift[rows], self.factor[rows], float(self.low))

    @property
    def mean(self) -> Tensor:
        return self._moment("mean", self.shift + self.factor * self.base.mean)

    @property
    def variance(self) -> Tensor:
        return self._moment("variance", self.factor.square() * self.base.variance)

    def cdf(self, value: Tensor) -> Tensor:
        value = self.broadcast(value).to(self.shift)
        z = ((value.floor() + 0.5 - self.shift) / self.factor).nan_to_num()
        below, above = (self.base.cdf(z.round() + half).double() for half in (-0.5, 0.5))
        return below.lerp(above, z - z.round() + 0.5).masked_fill(value < self.low, 0)

    def log_prob(self, value: Tensor) -> Tensor:
        value = self.broadcast(value).to(self.shift)
        mass = (self.cdf(value) - self.cdf(value - 1)).clamp(min=_LEAST_MASS)
        return mass.log().masked_fill((value != value.round()) | (value < self.low), -math.inf)[..., 0]

    def sample(self, sample_shape: Any = ()) -> Tensor:
        z = self.base.sample(torch.Size(sample_shape)).to(self.shift)
        return self._rounded(z, torch.rand_like(z))

    def points(self, count: int) -> Tensor:
        z = self.base.points(count).to(self.shift)
        return self._rounded(z, (torch.arange(count).to(z) * _GOLDEN).frac()[:, None, None])

    def _moment(self, name: str, uncut: Tensor) -> Tensor:
        """The line's own moment, which ignores the rounding, unless the line leads below the support."""
        cut = self.shift + self.factor * self.low < self.low
        return getattr(super(), name).where(cut, uncut) if cut.any() else uncut

    def _rounded(self, z: Tensor, level: Tensor) -> Tensor:
        y = (self.shift + self.factor * (z.round() + level - 0.5)).round()
        return y.maximum(torch.as_tensor(self.low).to(y))
