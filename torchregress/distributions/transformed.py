"""A law in the user's units, and a view of it for one target."""

from collections.abc import Callable
from typing import Any, Self, cast

import torch
from torch import Tensor
from torch.distributions import Distribution, constraints

from torchregress._utils.linalg import total
from torchregress.distributions.expanded import Expanded
from torchregress.distributions.law import Law
from torchregress.distributions.scaling import TargetScaler
from torchregress.distributions.wrappers import WrappedLaw


class Transformed(WrappedLaw):
    """The law of y = scaler.decode(z), in float64: log p(y) = log p(z) - Σⱼ log dyⱼ/dzⱼ.

    A point mass at the lower end of the base's support keeps its probability, which has no units. At an end
    of a declared range, `log_prob` is that of the value just inside which stood for the end in training.

    Examples:
        >>> from torchregress.distributions import as_law
        >>> scaler = TargetScaler(1)
        >>> _ = scaler.centre.fill_(10), scaler.spread.fill_(2)
        >>> law = Transformed(as_law(torch.distributions.Normal(torch.zeros(1), 1)), scaler)
        >>> law.mean.item(), law.variance.item()
        (10.0, 4.0)
    """

    low: Tensor
    high: Tensor

    def __init__(self, base: Law, scaler: TargetScaler) -> None:
        self.scaler = scaler
        super().__init__(base, scaler)

    def forward(self, y: Tensor) -> Tensor:
        return self.scaler.decode(y)

    def map_end(self, end: Tensor | float) -> Tensor:
        return self.forward(torch.as_tensor(end).to(self.scaler.centre))

    def expect(self, function: Callable[[Tensor], Tensor]) -> Tensor:
        return self.base.expect(lambda z: function(self.forward(z)))

    @property
    def affine(self) -> bool:
        """Whether the map is a straight line, so that moments carry over."""
        return self.scaler.affine

    @property
    def mean(self) -> Tensor:
        if self.affine:
            return self.forward(self.base.mean)
        return (self._typical + self._moment(1)).clamp(self.low, self.high)

    @property
    def variance(self) -> Tensor:
        if self.affine:
            return self.scaler.spread.square() * self.base.variance
        return (self._moment(2) - self._moment(1).square()).clamp(min=0)

    @property
    def covariance(self) -> Tensor:
        if not self.affine:
            return super().covariance
        return self.base.covariance * self.scaler.spread.outer(self.scaler.spread)

    @property
    def mode(self) -> Tensor:
        return self.forward(self.base.mode) if self.affine else super().mode

    def log_prob(self, value: Tensor) -> Tensor:
        z = self.scaler.encode(self.broadcast(value))
        log_prob = self.base.log_prob(z).double()
        if self.discrete:
            return log_prob
        ends = torch.as_tensor(self.base.low).to(z)
        if self.scaler.affine and ends.isinf().all():
            return log_prob - self.scaler.spread.log().sum()
        slope = self.scaler.log_slope(z).nan_to_num(posinf=0)
        if ends.isfinite().any() and (edge := (z == ends) & z.isfinite()).any():
            slope = slope.masked_fill(edge & (self.base.cdf(ends.nan_to_num(neginf=0)) > 0), 0)
        return log_prob - total(slope)

    def cdf(self, value: Tensor) -> Tensor:
        value = self.broadcast(value).to(self.scaler.centre)
        return self._within_range(value, self.base.cdf(self.scaler.encode(value)))

    def icdf(self, value: Tensor) -> Tensor:
        return super().icdf(self.broadcast(value).to(self.scaler.centre))

    def rsample(self, sample_shape: Any = ()) -> Tensor:
        """The same as `sample`: a fitted model's predictions are constants, which carry no gradient."""
        return self.sample(sample_shape)

    def _within_range(self, value: Tensor, probability: Tensor) -> Tensor:
        """A declared range has no probability on its ends, whatever stands in for them."""
        ends, probability = self.scaler.range, probability.double()
        if not ends.opened:
            return probability
        return probability.masked_fill(value <= ends.low, 0).masked_fill(value >= ends.high, 1)

    @property
    def _typical(self) -> Tensor:
        return self.forward(0 * self.scaler.centre)

    def _moment(self, order: int) -> Tensor:
        """About a typical target, since moments about zero lose their digits far from it."""
        typical = self._typical
        return self.expect(lambda y: (y - typical) ** order)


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

    @property
    def support(self) -> constraints.Constraint:
        return cast(constraints.independent, self.law.support).base_constraint

    def __getitem__(self, rows: slice | Tensor) -> Self:
        return type(self)(self.law[rows])

    def expand(self, batch_shape: Any, _instance: Any = None) -> Distribution:
        return Expanded(self, batch_shape)

    def entropy(self) -> Tensor:
        return self.law.entropy()

    def rsample(self, sample_shape: Any = ()) -> Tensor:
        return self.law.rsample(sample_shape)[..., 0]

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

    def cdf_below(self, value: Tensor) -> Tensor:
        return self.law.cdf_below(self._column(value))[..., 0]

    def icdf(self, value: Tensor) -> Tensor:
        return self.law.icdf(self._column(value))[..., 0]

    def sample(self, sample_shape: Any = ()) -> Tensor:
        return self.law.sample(sample_shape)[..., 0]

    def _column(self, value: Any) -> Tensor:
        return self.law.broadcast(torch.as_tensor(value, dtype=torch.float64)[..., None])
