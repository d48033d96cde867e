"""Elementwise families of distributions: their base, and those of counts and of amounts."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution, constraints
from torch.nn.functional import logsigmoid, softplus
from torch.special import gammainc, log_ndtr

LOG_LIMIT = 40.0
"""The largest exponent that is taken: its exponential can still be squared in float32."""


class Family(Distribution):
    """Independent scalar distributions, one for each entry of the parameters, which broadcast together.

    Every method accepts values outside the support. A subclass defines `log_density`, `cdf`, `mean` and
    `variance`, and `icdf` or `sample`.
    """

    support: Any = constraints.real

    def __init__(self, *parameters: Tensor) -> None:
        self.like = torch.broadcast_tensors(*parameters)[0]
        super().__init__(self.like.shape, validate_args=False)

    @property
    def arg_constraints(self) -> dict:
        return {}

    def log_density(self, value: Tensor) -> Tensor:
        """`log_prob` for values that are known to lie in the support."""
        raise NotImplementedError

    def log_prob(self, value: Tensor) -> Tensor:
        if self.support is constraints.real:
            return self.log_density(value)
        outside = ~(self.support.check(value) | value.isnan()) | value.isinf()
        return self.log_density(value.masked_fill(outside, 1)).masked_fill(outside, -math.inf)

    def log_survival(self, value: Tensor) -> Tensor:
        """log P(Y > value), as accurate as the type of `value` allows."""
        return (-self.cdf(value).clamp(max=1)).log1p()

    def sample(self, sample_shape: Any = ()) -> Tensor:
        with torch.no_grad():
            return self.icdf(self.blank(sample_shape).uniform_().clamp(min=1e-16)).to(self.like)

    def blank(self, sample_shape: Any) -> Tensor:
        """Room for draws, in float64 so that they reach far into the tails."""
        return self.like.new_empty(self._extended_shape(sample_shape), dtype=torch.float64)


def clip(x: Tensor, low: float | None = -LOG_LIMIT, high: float | None = LOG_LIMIT) -> Tensor:
    """Clamp `x` but let its gradient through, so that an output that has gone too far can come back.

    Examples:
        >>> x = torch.tensor(100.0, requires_grad=True)
        >>> clip(x).item(), torch.autograd.grad(clip(x), x)[0].item()
        (40.0, 1.0)
    """
    x = x.clone()
    x.detach().clamp_(low, high)
    return x


def special(name: str, *arguments: Tensor) -> Tensor:
    """A function of `scipy.special` that torch lacks, in float64 and without a gradient."""
    import scipy.special

    function: Callable = getattr(scipy.special, name)
    result = function(*(argument.detach().cpu().double().numpy() for argument in arguments))
    return torch.as_tensor(result, device=arguments[0].device)


def rounded(result: Tensor, value: Tensor, like: Tensor) -> Tensor:
    """A float64 result, in the type that arithmetic on a value and a parameter would have given."""
    return result.to(torch.promote_types(value.dtype, like.dtype))


class Count(Family):
    """A family on 0, 1, 2, ..., given by the logarithm of its rate. A subclass defines `up_to`."""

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


class Amount(Family):
    """A family with mean μ and variance φ μᵖ, given by log μ and log φ.

    It is worked in float64, because its terms cancel when φ is small.
    """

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


class Burr(Family):
    """Burr's type XII distribution, P(Y > y) = (1 + (y/s)ᶜ)^(-α/c), given by its mean.

    The tail falls as y to the power -α, and moments exist below that order. c = 1 is the Pareto distribution
    of the second kind, and α → ∞ the Weibull. It is worked in float64.

    Args:
        log_mean: The log of the mean.
        log_shape: log c.
        tail_index: α > 1.

    Examples:
        >>> Burr(torch.tensor(0.0), torch.tensor(0.0), torch.tensor(2.0)).cdf(torch.tensor(1.0))
        tensor(0.7500)
    """

    support = constraints.positive

    def __init__(self, log_mean: Tensor, log_shape: Tensor, tail_index: Tensor) -> None:
        super().__init__(log_mean, log_shape, tail_index)
        self.c, self.alpha = log_shape.double().exp(), tail_index.double()
        self.k = self.alpha / self.c
        self.log_scale = self.like.double() - self.log_moment(1)

    def log_moment(self, order: int) -> Tensor:
        """log E[(Y / s)^order]."""
        finite = (self.k - order / self.c).lgamma() + (1 + order / self.c).lgamma() - self.k.lgamma()
        return finite.where(self.alpha > order, math.inf)

    @property
    def mean(self) -> Tensor:
        return self.like.exp()

    @property
    def variance(self) -> Tensor:
        return self.mean.square() * (self.log_moment(2) - 2 * self.log_moment(1)).expm1().to(self.like)

    def log_density(self, value: Tensor) -> Tensor:
        log_y = value.double().log()
        z = self.c * (log_y - self.log_scale)
        return rounded(self.alpha.log() + z - log_y + (self.k + 1) * logsigmoid(-z), value, self.like)

    def log_survival(self, value: Tensor) -> Tensor:
        z = self.c * (value.double().clamp(min=0).log() - self.log_scale)
        return rounded(self.k * logsigmoid(-z), value, self.like)

    def cdf(self, value: Tensor) -> Tensor:
        return -self.log_survival(value).expm1()

    def icdf(self, value: Tensor) -> Tensor:
        odds = (-(-value.double()).log1p() / self.k).expm1()
        return rounded((self.log_scale + odds.log() / self.c).exp(), value, self.like)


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
