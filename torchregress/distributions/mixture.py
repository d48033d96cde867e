"""Mixtures of multivariate Gaussians."""

import math
from collections.abc import Callable
from functools import cache, cached_property
from typing import Self

import torch
from torch import Tensor
from torch.distributions import Categorical, Chi2

from torchregress._utils import sampling
from torchregress._utils.linalg import (
    invert,
    log_det,
    mahalanobis,
    over_components,
    place,
    squared_norm,
)
from torchregress._utils.precision import constant
from torchregress.distributions.ensemble import Ensemble
from torchregress.distributions.law import INTERVAL_POINTS, Law, gauss_hermite, gauss_legendre
from torchregress.distributions.location import Gaussian, censored_log_prob


def mixture_log_prob(y: Tensor, log_weights: Tensor, centres: Tensor, factors: Tensor) -> Tensor:
    """log Σₖ wₖ N(y; μₖ, (LₖᵀLₖ)⁻¹) for y (..., d), with the components on the parameters' next axis."""
    each = mahalanobis(y, centres, factors).mul_(-0.5).add_(log_weights + log_det(factors))
    return over_components(_logsumexp_, each) - y.shape[-1] / 2 * math.log(2 * math.pi)


def _logsumexp_(values: Tensor, axis: int) -> Tensor:
    """Several times quicker than torch's, since it works in place and never meets subnormal numbers."""
    top = values.detach().amax(axis, keepdim=True).clamp(min=torch.finfo(values.dtype).min)
    return _exp_(values.sub_(top)).sum(axis, keepdim=True).log() + top


def _exp_(values: Tensor) -> Tensor:
    return values.clamp_(min=-60).mul_(math.log2(math.e)).exp2_()


@cache
def _levels(d: int) -> tuple[float, ...]:
    return tuple(sampling.latin(INTERVAL_POINTS, d).flatten().tolist())


def _truncated(law: Gaussian, lower: Tensor, upper: Tensor, level: Tensor) -> Tensor:
    """The quantile `level` of a Gaussian that is cut to an interval, with a finite gradient everywhere."""
    lower, upper = (end.clamp(-1e6, 1e6) for end in (lower, upper))
    below, above = law.cdf(lower), law.cdf(upper)
    return law.icdf((below + (above - below) * level).clamp(1e-6, 1 - 1e-6)).clamp(lower, upper)


@cache
def shells(count: int, d: int) -> tuple[Tensor, Tensor]:
    """Quasi-random uniform numbers (count,), and standard normal points (count, d) independent of them.

    The points' lengths are stratified too, since a density depends on little else in many dimensions.
    """
    with torch.inference_mode(False):
        unit = sampling.uniform(count, 2 + d)
        if d == 1:
            return unit[:, 0], torch.special.ndtri(unit[:, 1:2])
        length = Ensemble(Chi2, unit.new_full((1, count, 1), d)).icdf(unit[:, 1:2]).sqrt()
        return unit[:, 0], length * torch.nn.functional.normalize(torch.special.ndtri(unit[:, 2:]), dim=-1)


class GaussianMixture(Law):
    """p(y) = Σₖ wₖ N(y; μₖ, (LₖᵀLₖ)⁻¹).

    Args:
        logits: log w up to a constant, (n, K).
        centres: μ, (n, K, d).
        factors: L, lower triangular with a positive diagonal, (n, K, d, d).

    Examples:
        >>> law = GaussianMixture(torch.zeros(1, 2), torch.tensor([[[-1.0], [3.0]]]), torch.ones(1, 2, 1, 1))
        >>> law.mean.item(), law.variance.item()
        (1.0, 5.0)
    """

    def __init__(self, logits: Tensor, centres: Tensor, factors: Tensor) -> None:
        self.log_weights = logits.log_softmax(-1)
        self.centres = centres
        self.factors = factors
        self.bulk = max(1, centres.shape[1:].numel() // 64)
        super().__init__(len(centres), centres.shape[-1])

    def __getitem__(self, rows: slice | Tensor) -> Self:
        return type(self)(self.log_weights[rows], self.centres[rows], self.factors[rows])

    @cached_property
    def weights(self) -> Tensor:
        return self.log_weights.exp()

    @cached_property
    def roots(self) -> Tensor:
        """The Cholesky factors of the components' covariances, (n, K, d, d)."""
        return invert(self.factors)

    @cached_property
    def scales(self) -> Tensor:
        """The components' marginal standard deviations, (n, K, d)."""
        return squared_norm(self.roots).sqrt()

    @property
    def mean(self) -> Tensor:
        return (self.weights.unsqueeze(-1) * self.centres).sum(1)

    @property
    def variance(self) -> Tensor:
        spread = self.scales.square() + (self.centres - self.mean[:, None]).square()
        return (self.weights.unsqueeze(-1) * spread).sum(1)

    @property
    def covariance(self) -> Tensor:
        offsets = (self.centres - self.mean[:, None]).unsqueeze(-1)
        return (self.weights[..., None, None] * (self.roots @ self.roots.mT + offsets * offsets.mT)).sum(1)

    def log_prob(self, value: Tensor) -> Tensor:
        value = self.broadcast(value).to(self.centres)
        log_prob = self._by_blocks(value, 1, GaussianMixture._log_prob)[..., 0]
        # An infinite value may have given NaN.
        return (
            log_prob if log_prob.sum().isfinite() else log_prob.masked_fill(value.isinf().any(-1), -math.inf)
        )

    def cdf(self, value: Tensor) -> Tensor:
        centres, slopes, weights = self._marginals
        # Beyond 9 the result is below float32's normal numbers, where arithmetic is many times slower.
        limit = 9 if centres.dtype == torch.float32 else 26
        tails = (centres - value.to(centres).unsqueeze(-1)).mul_(slopes).clamp_(max=limit).erfc_()
        return tails.mul_(weights).sum(-1).clamp(max=1).masked_fill(value.to(centres).isneginf(), 0)

    def log_survival(self, value: Tensor) -> Tensor:
        centres, slopes, weights = (each.double() for each in self._marginals)
        z = (value.to(centres).unsqueeze(-1) - centres) * slopes
        weights = weights / weights.sum(-1, keepdim=True)
        below, above = ((side.erfc() * weights).sum(-1) / 2 for side in (-z, z))
        return above.log().where(above < 0.5, (-below).log1p())

    def guess(self, level: Tensor) -> tuple[Tensor, Tensor]:
        """A few Newton steps on Φ⁻¹(CDF), which leave the slower, guarded search little to do."""
        centres, slopes, weights = self._marginals
        mean = 2 * (weights * centres).sum(-1)
        spread = (weights * (slopes.pow(-2) + 2 * (centres - mean[..., None]).square())).sum(-1).sqrt()
        target, heights = torch.special.ndtri(level.to(mean)), weights * slopes * math.sqrt(8)
        y = mean + spread * target
        for reach in (1, 0.5, 0.25, 0.125):
            gaps = (centres - y.unsqueeze(-1)).mul_(slopes).clamp_(-6, 6)
            z = torch.special.ndtri(gaps.erfc().mul_(weights).sum(-1).clamp(1e-30, 1 - 1e-7))
            scale = (-z.square() / 2).exp() / _exp_(gaps.square_().neg_()).mul_(heights).sum(-1)
            y = y + ((target - z) * scale).clamp(-reach * spread, reach * spread)
        return y, scale.clamp(spread / 100, 4 * spread)

    def expect(self, function: Callable[[Tensor], Tensor]) -> Tensor:
        nodes, weights = (a.to(self.centres) for a in gauss_hermite())
        nodes, means = nodes.view(-1, 1, 1, 1), []
        for _, part in self.blocks(len(nodes) * self.centres.shape[1] // 4):
            values = function(part.centres + nodes * part.scales)
            means.append((torch.tensordot(weights.to(values), values, 1) * part.weights[..., None]).sum(1))
        return torch.cat(means)

    def expect_between(self, function: Callable[[Tensor], Tensor], lower: Tensor, upper: Tensor) -> Tensor:
        nodes, weights = (a.to(lower).view(-1, 1, 1, 1) for a in gauss_legendre())
        means = []
        for _, part in self.blocks(len(nodes) * self.centres.shape[1] // 4):
            start, stop = (((end - part.centres) / part.scales).clamp(-7, 7) for end in (lower, upper))
            u = start.lerp(stop, nodes)
            masses = weights * (stop - start) * (-u.square() / 2).exp() / math.sqrt(2 * math.pi)
            values = function(part.centres + u * part.scales)
            means.append(((masses * values).sum(0) * part.weights[..., None]).sum(1))
        return torch.cat(means)

    def log_prob_between(self, lower: Tensor, upper: Tensor) -> Tensor:
        """Exact for one target. For several it is the GHK simulator, on a few fixed points.

        Within a component each target is Gaussian given those before it. So each adds the probability of its
        interval, and passes a point from inside that interval on to the next.
        """
        lower, upper = (self.broadcast(end).to(self.centres)[None, ..., None, :] for end in (lower, upper))
        d = self.event_shape[0]
        # Skipping the targets that have no interval would make an accelerator wait for the host.
        wide = (lower < upper).flatten(0, -2).any(0).tolist() if d > 1 and lower.is_cpu else d * [True]
        levels = constant(_levels(d), lower).view(INTERVAL_POINTS, *(lower.ndim - 2) * [1], d)
        total, pull = self.log_weights, self.centres.new_zeros(d)
        for j in range(d):
            centre, precision = self.centres[..., j], self.factors[..., j, j]
            given = Gaussian(centre - pull[..., j] / precision, -2 * precision.log())
            start, stop = lower[..., j], upper[..., j]
            total = total + (censored_log_prob(given, start, stop) if wide[j] else given.log_density(start))
            if j < d - 1:
                value = _truncated(given, start, stop, levels[..., j]) if wide[j] else start
                pull = pull + self.factors[..., j] * (value - centre).unsqueeze(-1)
        return total.logsumexp((0, -1)) - math.log(len(total))

    def peaks(self) -> Tensor:
        return self.centres.transpose(0, 1)

    def sample(self, sample_shape: tuple[int, ...] = ()) -> Tensor:  # type: ignore[override]
        count = math.prod(sample_shape)
        chosen = Categorical(logits=self.log_weights, validate_args=False).sample((count,))
        noise = torch.randn(*chosen.shape, *self.event_shape).to(self.centres)
        drawn = place(self.centres, self.roots, chosen, noise).detach().contiguous()
        return drawn.view(self._extended_shape(torch.Size(sample_shape)))

    def points(self, count: int) -> Tensor:
        unit, noise = (a.to(self.centres) for a in shells(count, self.event_shape[0]))
        return place(self.centres, self.roots, sampling.choose(self.weights, unit), noise[:, None])

    @cached_property
    def _marginals(self) -> tuple[Tensor, Tensor, Tensor]:
        """What `cdf` needs, with the components last, where sums are quickest."""
        slopes = math.sqrt(0.5) / self.scales
        return self.centres.mT.contiguous(), slopes.mT.contiguous(), self.weights[:, None] / 2

    def _log_prob(self, value: Tensor) -> Tensor:
        return mixture_log_prob(value, self.log_weights, self.centres, self.factors)[..., None]
