"""A distribution under each row's own straight line, which is how a trend carries it on."""

from typing import Any, Self

from torch import Tensor

from torchregress.distributions.law import Law
from torchregress.distributions.wrappers import WrappedLaw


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
