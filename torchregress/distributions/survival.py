"""Laws of times to an event, and the likelihood of censored values."""

import math

import torch
from torch import Tensor
from torch.distributions import constraints

from torchregress.distributions.location import Gaussian, SmallestExtreme, Tailed


class Exponentiated(Tailed):
    """The distribution of exp(X). A subclass defines `log_moment`."""

    support = constraints.positive

    def __init__(self, logarithm: Tailed) -> None:
        super().__init__(logarithm.like)
        self.logarithm = logarithm

    def log_moment(self, order: int) -> Tensor:
        """log E[(Y / exp(loc))^order]."""
        raise NotImplementedError

    @property
    def mean(self) -> Tensor:
        return (self.like + self.log_moment(1)).exp()

    @property
    def variance(self) -> Tensor:
        return self.mean.square() * (self.log_moment(2) - 2 * self.log_moment(1)).expm1().to(self.like)

    def log_density(self, value: Tensor) -> Tensor:
        log_value = value.log()
        return self.logarithm.log_density(log_value) - log_value

    def log_tail(self, value: Tensor, above: Tensor) -> Tensor:
        return self.logarithm.log_tail(value.clamp(min=0).log(), above)

    def cdf(self, value: Tensor) -> Tensor:
        return self.logarithm.cdf(value.clamp(min=0).log())

    def icdf(self, value: Tensor) -> Tensor:
        return self.logarithm.icdf(value).exp()


class LogNormal(Exponentiated):
    """log Y ~ N(loc, exp(log_scale)²).

    Examples:
        >>> LogNormal(torch.tensor(0.0), torch.tensor(0.0)).mean
        tensor(1.6487)
    """

    def __init__(self, loc: Tensor, log_scale: Tensor) -> None:
        super().__init__(Gaussian(loc, 2 * log_scale))

    def log_moment(self, order: int) -> Tensor:
        return order**2 / 2 * self.logarithm.variance


class Weibull(Exponentiated):
    """P(Y > y) = exp(-(y / λ)ᵏ), with λ = exp(loc) and k = exp(-log_scale).

    Examples:
        >>> Weibull(torch.tensor(0.0), torch.tensor(0.0)).log_survival(torch.tensor(2.0))
        tensor(-2.)
    """

    def __init__(self, loc: Tensor, log_scale: Tensor) -> None:
        super().__init__(SmallestExtreme(loc, log_scale))
        self.log_scale = log_scale

    def log_moment(self, order: int) -> Tensor:
        return (1 + order * self.log_scale.exp()).lgamma()


def censored_log_prob(law: Tailed, lower: Tensor, upper: Tensor) -> Tensor:
    """log P(lower < Y ≤ upper) for each entry, or the log-density where the two are equal.

    Either end may be infinite. Values and gradients stay accurate far into both tails.

    Examples:
        >>> law = Gaussian(torch.tensor(0.0), torch.tensor(0.0))
        >>> censored_log_prob(law, torch.tensor([0.0, 0.0, -1.0]), torch.tensor([0.0, torch.inf, 1.0]))
        tensor([-0.9189, -0.6931, -0.3817])
    """
    has_lower, has_upper = lower > getattr(law.support, "lower_bound", -math.inf), upper < math.inf
    # An open end is moved on to the other one: a branch that is not taken must still have a finite gradient.
    lower = lower.where(has_lower, upper.where(has_upper, 1))
    upper = upper.where(has_upper, lower)
    two_sided, width = has_lower & has_upper, upper - lower
    with torch.no_grad():
        above = ~has_upper | (has_lower & (lower > law.icdf(lower.new_full((), 0.5))))
    near = law.log_tail(lower.where(above, upper), above)
    gap = law.log_tail(upper.where(above, lower), above) - near
    # Where rounding would spoil the difference of two tails, the midpoint rule is the more accurate.
    narrow = two_sided & (gap > -(torch.finfo(gap.dtype).eps ** (1 / 3)))
    midpoint = law.log_density(lower + width / 2) + width.masked_fill(width == 0, 1).log()
    between = near + (-gap.masked_fill(narrow | ~two_sided, -math.inf).expm1()).log()
    return midpoint.where(narrow, between).where(has_lower | has_upper, 0)
