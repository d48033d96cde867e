"""A law in the user's units, and a view of it for one target."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor
from torch.distributions import Distribution

from torchregress.distributions.law import Law
from torchregress.ellipsoids import total
from torchregress.units import Units


class Transformed(Law):
    """The law of y = units.decode(z), in float64: log p(y) = log p(z) - Σⱼ log dyⱼ/dzⱼ.

    An atom at the lower end of the support keeps its mass, which has no units.

    Examples:
        >>> from torchregress.distributions import as_law
        >>> units = Units(1)
        >>> _ = units.centre.fill_(10), units.spread.fill_(2)
        >>> law = Transformed(as_law(torch.distributions.Normal(torch.zeros(1), 1)), units)
        >>> law.mean.item(), law.variance.item()
        (10.0, 4.0)
    """

    def __init__(self, base: Law, units: Units) -> None:
        self.base, self.units = base, units
        self.low, self.high = (
            units.decode(torch.as_tensor(end).to(units.centre)) for end in (base.low, base.high)
        )
        self.discrete, self.sliceable, self.stratified = base.discrete, base.sliceable, base.stratified
        self.costly, self.bulk = base.costly, base.bulk
        super().__init__(base.batch_shape[0], base.event_shape[0])

    def __getitem__(self, rows: slice | Tensor) -> Self:
        return type(self)(self.base[rows], self.units)

    def expect(self, function: Callable[[Tensor], Tensor]) -> Tensor:
        return self.base.expect(lambda z: function(self.units.decode(z)))

    @property
    def mean(self) -> Tensor:
        return self.units.decode(self.base.mean) if self.units.affine else super().mean

    @property
    def variance(self) -> Tensor:
        linear = self.units.spread.square() * self.base.variance
        if self.units.affine:
            return linear
        # Only the warped targets go through raw moments, which lose digits far from zero.
        return linear.where(
            self.units.knee.isinf(), (self.expect(torch.square) - self.mean.square()).clamp(min=0)
        )

    @property
    def covariance(self) -> Tensor:
        if not self.units.affine:
            return super().covariance
        return self.base.covariance * self.units.spread.outer(self.units.spread)

    @property
    def mode(self) -> Tensor:
        return self.units.decode(self.base.mode) if self.units.affine else super().mode

    def log_prob(self, value: Tensor) -> Tensor:
        z = self.units.encode(self.broadcast(value))
        log_prob = self.base.log_prob(z).double()
        if self.discrete:
            return log_prob
        ends = torch.as_tensor(self.base.low).to(z)
        if self.units.affine and ends.isinf().all():
            return log_prob - self.units.spread.log().sum()
        slope = self.units.log_slope(z).nan_to_num(posinf=0)
        if ends.isfinite().any() and (edge := (z == ends) & z.isfinite()).any():
            slope = slope.masked_fill(edge & (self.base.cdf(ends.nan_to_num(neginf=0)) > 0), 0)
        return log_prob - total(slope)

    def cdf(self, value: Tensor) -> Tensor:
        return self.base.cdf(self.units.encode(self.broadcast(value))).double()

    def icdf(self, value: Tensor) -> Tensor:
        return self.units.decode(self.base.icdf(self.broadcast(value).to(self.units.centre)))

    def sample(self, sample_shape: Any = ()) -> Tensor:
        return self.units.decode(self.base.sample(sample_shape))

    def points(self, count: int) -> Tensor:
        return self.units.decode(self.base.points(count))

    def peaks(self) -> Tensor | None:
        peaks = self.base.peaks()
        return None if peaks is None else self.units.decode(peaks)


class Scalar(Distribution):
    """A law of one target without its last axis: batch shape (n,), event shape ().

    Examples:
        >>> from torchregress.distributions import as_law
        >>> Scalar(as_law(torch.distributions.Normal(torch.zeros(5, 1), 1))).sample((3,)).shape
        torch.Size([3, 5])
    """

    def __init__(self, law: Law) -> None:
        self.law = law
        super().__init__(law.batch_shape, validate_args=False)

    @property
    def arg_constraints(self) -> dict:
        return {}

    def __getitem__(self, rows: slice | Tensor) -> Self:
        return type(self)(self.law[rows])

    @property
    def mean(self) -> Tensor:
        return self.law.mean[..., 0]

    @property
    def variance(self) -> Tensor:
        return self.law.variance[..., 0]

    @property
    def mode(self) -> Tensor:
        return self.law.mode[..., 0]

    def log_prob(self, value: Tensor) -> Tensor:
        return self.law.log_prob(self._column(value))

    def cdf(self, value: Tensor) -> Tensor:
        return self.law.cdf(self._column(value))[..., 0]

    def icdf(self, value: Tensor) -> Tensor:
        return self.law.icdf(self._column(value))[..., 0]

    def sample(self, sample_shape: Any = ()) -> Tensor:
        return self.law.sample(sample_shape)[..., 0]

    def _column(self, value: Any) -> Tensor:
        return self.law.broadcast(torch.as_tensor(value, dtype=torch.float64)[..., None])
