"""The mixture of several members' distributions."""

import math
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor
from torch.distributions import Distribution, constraints

from torchregress._utils import sampling
from torchregress.distributions.family import Family
from torchregress.distributions.law import Law, gauss_hermite


class Ensemble(Law):
    """p(y) = (1/M) Σₘ Πⱼ pₘⱼ(yⱼ).

    Args:
        family: Maps outputs (..., n, outputs) to a distribution of batch shape (..., n, d), with a `cdf`.
        outputs: Each member's outputs, (M, n, outputs).

    Examples:
        >>> law = Ensemble(lambda loc: torch.distributions.Normal(loc, 3.0), torch.tensor([[[0.0]], [[8.0]]]))
        >>> law.mean.item(), law.aleatoric.item(), law.epistemic.item(), law.stddev.item()
        (4.0, 9.0, 16.0, 5.0)
    """

    def __init__(self, family: Callable[[Tensor], Distribution], outputs: Tensor) -> None:
        self.family, self.outputs, self.members = family, outputs, family(outputs)
        self.low, self.high, self.discrete = support_of(self.members)
        super().__init__(*self.members.batch_shape[1:])

    def __getitem__(self, rows: slice | Tensor) -> Self:
        return type(self)(self.family, self.outputs[:, rows])

    @property
    def mean(self) -> Tensor:
        return self.members.mean.mean(0)

    @property
    def aleatoric(self) -> Tensor:
        """The mean of the members' variances, (n, d)."""
        return self.members.variance.mean(0)

    @property
    def epistemic(self) -> Tensor:
        """The variance of the members' means, (n, d)."""
        return (self.members.mean - self.mean).square().mean(0)

    @property
    def variance(self) -> Tensor:
        return self.aleatoric + self.epistemic

    @property
    def covariance(self) -> Tensor:
        offsets = (self.members.mean - self.mean)[..., None]
        return self.aleatoric.diag_embed() + (offsets * offsets.mT).mean(0)

    def log_prob(self, value: Tensor) -> Tensor:
        each = log_prob_anywhere(self.members, value.to(self.outputs).unsqueeze(-3)).sum(-1)
        return each.logsumexp(-2) - math.log(len(self.outputs))

    def log_prob_between(self, lower: Tensor, upper: Tensor) -> Tensor:
        ends = (self.broadcast(end).to(self.outputs).unsqueeze(-3) for end in (lower, upper))
        return log_prob_in(self.members, *ends).sum(-1).logsumexp(-2) - math.log(len(self.outputs))

    def cdf(self, value: Tensor) -> Tensor:
        return cdf_anywhere(self.members, self.broadcast(value).to(self.outputs).unsqueeze(-3)).mean(-3)

    def log_survival(self, value: Tensor) -> Tensor:
        value = self.broadcast(value).to(self.outputs.device, torch.float64).unsqueeze(-3)
        if isinstance(self.members, Family):
            each = self.members.log_survival(value)
        else:
            each = (-cdf_anywhere(self.members, value).clamp(max=1)).log1p()
        return _log_mean(each, -3)

    def icdf(self, value: Tensor) -> Tensor:
        value = self.broadcast(value).to(self.outputs.device)
        if len(self.outputs) == 1 and defines(self.members, "icdf"):
            return self.members.icdf(value.unsqueeze(-3)).squeeze(-3).to(self.outputs)
        return super().icdf(value)

    def guess(self, level: Tensor) -> tuple[Tensor, Tensor]:
        # Heavy tails have no moments to start from, but the members' quantiles always exist.
        if not defines(self.members, "icdf"):
            return super().guess(level)
        low, middle, high = (self.members.icdf(self.outputs.new_tensor(p)) for p in (0.16, 0.5, 0.84))
        scale = (((high - low) / 2).square() + (middle - middle.mean(0)).square()).mean(0).sqrt()
        return middle.mean(0) + scale * torch.special.ndtri(level).to(scale), scale

    def sample(self, sample_shape: Any = ()) -> Tensor:
        members, n, _ = self.outputs.shape
        device = self.outputs.device
        chosen = torch.randint(members, (*sample_shape, n), device=device)
        return self.family(self.outputs[chosen, torch.arange(n, device=device)]).sample().to(self.outputs)

    def points(self, count: int) -> Tensor:
        members, d = len(self.outputs), self.event_shape[0]
        each = -(-count // members)
        levels = sampling.uniform(each * members, d).view(members, each, 1, d).transpose(0, 1)
        return self._member_quantiles(levels).flatten(0, 1)[:count]

    def expect(self, function: Callable[[Tensor], Tensor]) -> Tensor:
        if self.discrete or not defines(self.members, "icdf"):
            return super().expect(function)
        nodes, weights = gauss_hermite()
        levels = torch.special.ndtr(nodes).view(-1, 1, 1, 1)
        values = (function(part._member_quantiles(levels)).mean(1) for _, part in self.blocks(len(nodes)))
        return torch.cat([torch.tensordot(weights.to(value), value, 1) for value in values])

    def _member_quantiles(self, levels: Tensor) -> Tensor:
        """From levels that broadcast to (count, M, n, d), to values of that shape."""
        levels = levels.to(self.outputs.device).expand(len(levels), *self.members.batch_shape)
        apart = Ensemble(self.family, self.outputs.flatten(0, 1)[None])
        return apart.icdf(levels.flatten(1, 2)).view(levels.shape)


def _log_mean(logs: Tensor, axis: int) -> Tensor:
    """The log of the mean of probabilities, which keeps the digits of their distance from 1 too."""
    far = logs.logsumexp(axis) - math.log(logs.shape[axis])
    return far.where(far < -1, logs.expm1().mean(axis).log1p())


def defines(distribution: Distribution, method: str) -> bool:
    """Whether a distribution has a method of its own, rather than the one that raises."""
    return getattr(type(distribution), method) is not getattr(Distribution, method)


def support_of(distribution: Distribution) -> tuple[float, float, bool]:
    """The least and the greatest value of any entry, and whether values are whole numbers."""
    support = _support(distribution)
    support = getattr(support, "base_constraint", support)
    if support is constraints.boolean:
        return 0.0, 1.0, True
    low = torch.as_tensor(getattr(support, "lower_bound", -math.inf), dtype=torch.float64).min()
    high = torch.as_tensor(getattr(support, "upper_bound", math.inf), dtype=torch.float64).max()
    return low.item(), high.item(), bool(support and support.is_discrete)


def log_prob_anywhere(distribution: Distribution, value: Tensor) -> Tensor:
    """`log_prob`, with -∞ outside the support, where torch's own families raise or return nonsense."""
    inside, safe = _supported(distribution, value)
    return distribution.log_prob(safe).where(inside, -math.inf)


def cdf_anywhere(distribution: Distribution, value: Tensor) -> Tensor:
    """The CDF of scalar distributions, with 0 below the support and 1 above it."""
    low, _, discrete = support_of(distribution)
    value = value.floor() if discrete else value
    inside, safe = _supported(distribution, value)
    floor = getattr(_support(distribution), "lower_bound", low)
    return distribution.cdf(safe).where(inside, (value > floor).to(value))


def log_prob_in(distribution: Distribution, lower: Tensor, upper: Tensor) -> Tensor:
    """log P(lower < Y ≤ upper) for scalar distributions, or the log-density where the ends are equal."""
    mass = cdf_anywhere(distribution, upper) - cdf_anywhere(distribution, lower)
    return mass.clamp(min=1e-30).log().where(lower < upper, log_prob_anywhere(distribution, lower))


def _support(distribution: Distribution) -> Any:
    """The real numbers, for a distribution that declares no support, as zuko's flows do not."""
    try:
        return distribution.support
    except NotImplementedError:
        return constraints.independent(constraints.real, len(distribution.event_shape))


def _supported(distribution: Distribution, value: Tensor) -> tuple[Tensor, Tensor]:
    """Which values are in the support, and the values with a harmless one in place of each other."""
    support = _support(distribution)
    finite = value.isfinite().all(-1) if distribution.event_shape else value.isfinite()
    inside = support.check(value) & finite
    support = getattr(support, "base_constraint", support)
    blank = value.new_zeros(())
    if support.is_discrete:
        harmless = blank + getattr(support, "lower_bound", 0)
    else:
        harmless = torch.distributions.transform_to(support)(blank)
    return inside, value.where(inside[..., None] if distribution.event_shape else inside, harmless)
