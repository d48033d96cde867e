"""Location-scale families, their exponentials for survival times, and the likelihood of censored values."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.distributions import constraints, transform_to

from torchregress._utils.numerics import bisect
from torchregress.distributions.family import Family, clip, rounded, special

LOG_2PI = math.log(2 * math.pi)
_HALVINGS = 26
_MOST_EXTREME = 20.0
"""Beyond this, eᶻ makes a loss whose slope a line search could not square in float32."""


class LogNormalCdf(torch.autograd.Function):
    """log Φ(z). Torch's own gradient subtracts two terms near z²/2, and overflows far in the left tail."""

    @staticmethod
    def forward(ctx: Any, z: Tensor) -> Tensor:
        ctx.save_for_backward(z, result := torch.special.log_ndtr(z))
        return result

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        z, result = ctx.saved_tensors
        exact = torch.addcmul(-LOG_2PI / 2 - result, z, z, value=-0.5).exp_()
        # Beyond this point the asymptotic series is the more accurate.
        return gradient * exact.where(z > -(torch.finfo(z.dtype).eps ** (-1 / 6)), -z - z.reciprocal())


class Tailed(Family):
    """A family whose tail probabilities are differentiable and accurate on the log scale, for censoring."""

    def log_tail(self, value: Tensor, above: Tensor) -> Tensor:
        """The log-survival function where `above` is true, and the log-CDF elsewhere."""
        raise NotImplementedError

    def log_survival(self, value: Tensor) -> Tensor:
        return self.log_tail(value, torch.ones_like(value, dtype=torch.bool))


class Gaussian(Tailed):
    """N(loc, exp(log_variance)).

    Examples:
        >>> law = Gaussian(torch.tensor(0.0), torch.tensor(0.0))
        >>> round(law.log_survival(torch.tensor(10.0)).item(), 2)
        -53.23
    """

    def __init__(self, loc: Tensor, log_variance: Tensor) -> None:
        super().__init__(loc, log_variance)
        self.loc, self.log_variance = loc, log_variance
        self.inverse_scale = (-0.5 * log_variance).exp()

    @property
    def mean(self) -> Tensor:
        return self.like

    @property
    def variance(self) -> Tensor:
        return self.log_variance.exp().expand_as(self.like)

    def standardise(self, value: Tensor) -> Tensor:
        return (value - self.loc) * self.inverse_scale

    def log_density(self, value: Tensor) -> Tensor:
        return -0.5 * (self.standardise(value).square() + self.log_variance + LOG_2PI)

    def log_tail(self, value: Tensor, above: Tensor) -> Tensor:
        return LogNormalCdf.apply(self.standardise(value) * (1 - 2 * above.to(self.like.dtype)))

    def cdf(self, value: Tensor) -> Tensor:
        return 0.5 * torch.erfc(self.standardise(value) * -math.sqrt(0.5))

    def icdf(self, value: Tensor) -> Tensor:
        return self.loc + torch.special.ndtri(value) / self.inverse_scale


class SmallestExtreme(Tailed):
    """A Weibull variable's logarithm: P(Y > y) = exp(-eᶻ), z = (y - loc) / exp(log_scale).

    Examples:
        >>> SmallestExtreme(torch.tensor(0.0), torch.tensor(0.0)).log_survival(torch.tensor(0.0)).item()
        -1.0
    """

    def __init__(self, loc: Tensor, log_scale: Tensor) -> None:
        super().__init__(loc, log_scale)
        self.loc, self.log_scale = loc, log_scale

    @property
    def mean(self) -> Tensor:
        return self.loc - 0.5772156649015329 * self.log_scale.exp()

    @property
    def variance(self) -> Tensor:
        return (math.pi**2 / 6 * (2 * self.log_scale).exp()).expand_as(self.like)

    def standardise(self, value: Tensor) -> Tensor:
        return (value - self.loc) * (-self.log_scale).exp()

    def log_density(self, value: Tensor) -> Tensor:
        z = clip(self.standardise(value), None, _MOST_EXTREME)
        return z - z.exp() - self.log_scale

    def log_tail(self, value: Tensor, above: Tensor) -> Tensor:
        z = self.standardise(value)
        log_survival = -clip(z, high=_MOST_EXTREME).exp()
        # Far to the left eᶻ underflows, and the log-CDF is z itself.
        return log_survival.where(above, z.where(z < -30, (-log_survival.expm1()).log()))

    def cdf(self, value: Tensor) -> Tensor:
        return -torch.expm1(-self.standardise(value).exp())

    def icdf(self, value: Tensor) -> Tensor:
        return self.loc + self.log_scale.exp() * (-torch.log1p(-value)).log()


class StudentT(Family):
    """loc + exp(log_scale) · T, where T follows Student's distribution with `df` degrees of freedom.

    Examples:
        >>> cauchy = StudentT(torch.tensor(0.0), torch.tensor(0.0), torch.tensor(1.0))
        >>> cauchy.cdf(torch.tensor(1.0)).item()
        0.75
    """

    def __init__(self, loc: Tensor, log_scale: Tensor, df: Tensor) -> None:
        super().__init__(loc, log_scale, df)
        self.loc, self.log_scale, self.df = loc, log_scale, df

    @property
    def mean(self) -> Tensor:
        return self.like.where(self.df > 1, math.nan)

    @property
    def variance(self) -> Tensor:
        return ((2 * self.log_scale).exp() * self.df / (self.df - 2).clamp(min=0)).expand_as(self.like)

    def log_density(self, value: Tensor) -> Tensor:
        z, half = (value - self.loc) * (-self.log_scale).exp(), (self.df + 1) / 2
        constant = half.lgamma() - (self.df / 2).lgamma() - 0.5 * (math.pi * self.df).log()
        return constant - self.log_scale - half * (z.square() / self.df).log1p()

    def cdf(self, value: Tensor) -> Tensor:
        z = (value - self.loc) * (-self.log_scale).exp()
        return rounded(special("stdtr", self.df, z), value, self.like)

    def icdf(self, value: Tensor) -> Tensor:
        z = special("stdtrit", self.df, value).where(value > 0, -math.inf).where(value < 1, math.inf)
        return self.loc + self.log_scale.exp() * rounded(z, value, self.like)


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


class Mixture(Tailed):
    """Σₖ wₖ pₖ(y) for each entry, where the pₖ are of one family.

    Args:
        logits: log w up to a constant, (..., K).
        components: A family of that batch shape.

    Examples:
        >>> both = Mixture(torch.zeros(2), Gaussian(torch.tensor([-1.0, 3.0]), torch.zeros(2)))
        >>> both.mean.item(), both.variance.item(), round(both.icdf(torch.tensor(0.5)).item(), 3)
        (1.0, 5.0, 1.0)
    """

    def __init__(self, logits: Tensor, components: Tailed) -> None:
        super().__init__(components.like[..., 0])
        self.log_weights, self.components = logits.log_softmax(-1), components
        self.support = components.support

    @property
    def mean(self) -> Tensor:
        return (self.log_weights.exp() * self.components.mean).sum(-1)

    @property
    def variance(self) -> Tensor:
        spread = self.components.variance + (self.components.mean - self.mean[..., None]).square()
        return (self.log_weights.exp() * spread).sum(-1)

    def log_density(self, value: Tensor) -> Tensor:
        return (self.log_weights + self.components.log_density(value[..., None])).logsumexp(-1)

    def log_tail(self, value: Tensor, above: Tensor) -> Tensor:
        each = self.components.log_tail(value[..., None], above[..., None])
        # Normalised again, so that a certain event has a probability of exactly 1 in any precision.
        log_weights = self.log_weights.to(each).expand_as(each)
        return (log_weights + each).logsumexp(-1) - log_weights.logsumexp(-1)

    def cdf(self, value: Tensor) -> Tensor:
        return (self.log_weights.exp() * self.components.cdf(value[..., None])).sum(-1).clamp(max=1)

    @torch.no_grad()
    def icdf(self, value: Tensor) -> Tensor:
        # The components' own quantiles bracket the mixture's.
        least, most = self.components.icdf(value[..., None]).aminmax(dim=-1)
        onto = transform_to(self.support)
        found = bisect(lambda t: self.cdf(onto(t)) < value, onto.inv(least), onto.inv(most), _HALVINGS)[1]
        return onto(found).where(least < most, most)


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
        above = ~has_upper | (has_lower & (law.cdf(lower) > 0.5))
    near = law.log_tail(lower.where(above, upper), above)
    gap = law.log_tail(upper.where(above, lower), above) - near
    # Where rounding would spoil the difference of two tails, the midpoint rule is the more accurate.
    narrow = two_sided & (gap > -(torch.finfo(gap.dtype).eps ** (1 / 3)))
    midpoint = law.log_density(lower + width / 2) + width.masked_fill(width == 0, 1).log()
    between = near + (-gap.masked_fill(narrow | ~two_sided, -math.inf).expm1()).log()
    return midpoint.where(narrow, between).where(has_lower | has_upper, 0)
