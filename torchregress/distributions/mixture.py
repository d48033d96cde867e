"""Mixtures of multivariate Gaussians."""

import math
from collections.abc import Callable
from functools import cache, cached_property
from typing import Self

import torch
from torch import Tensor
from torch.distributions import Categorical, Chi2

from torchregress import quasi
from torchregress.distributions.ensemble import Ensemble
from torchregress.distributions.law import Law, gauss_hermite
from torchregress.ellipsoids import invert, log_det, mahalanobis, transform


def mixture_log_prob(y: Tensor, log_weights: Tensor, centres: Tensor, factors: Tensor) -> Tensor:
    """log Σₖ wₖ N(y; μₖ, (LₖᵀLₖ)⁻¹) for y (..., d), with the components on the parameters' next axis."""
    each = torch.add(log_weights + log_det(factors), mahalanobis(y, centres, factors), alpha=-0.5)
    return each.logsumexp(-1) - y.shape[-1] / 2 * math.log(2 * math.pi)


@cache
def shells(count: int, d: int) -> tuple[Tensor, Tensor]:
    """Quasi-random uniform numbers (count,), and standard normal points (count, d) independent of them.

    The points' lengths are stratified too, since a density depends on little else in many dimensions.
    """
    with torch.inference_mode(False):
        unit = quasi.uniform(count, 2 + d)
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

    Example:
        >>> law = GaussianMixture(torch.zeros(1, 2), torch.tensor([[[-1.0], [3.0]]]), torch.ones(1, 2, 1, 1))
        >>> law.mean.item(), law.variance.item()
        (1.0, 5.0)
    """

    def __init__(self, logits: Tensor, centres: Tensor, factors: Tensor) -> None:
        self.log_weights, self.centres, self.factors = logits.log_softmax(-1), centres, factors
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
        return self.roots.square().sum(-1).sqrt()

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
        if value.shape[:-2].numel() < 16:
            log_prob = mixture_log_prob(value, self.log_weights, self.centres, self.factors)
        else:
            log_prob = self._by_blocks(value, 1, GaussianMixture._log_prob_of_many)[..., 0]
        return log_prob.masked_fill(value.isinf().any(-1), -math.inf)

    def cdf(self, value: Tensor) -> Tensor:
        centres, slopes, weights = self._marginals
        # Beyond 9 the result is below float32's normal numbers, where arithmetic is many times slower.
        limit = 9 if centres.dtype == torch.float32 else 26
        tails = (centres - value.to(centres).unsqueeze(-1)).mul_(slopes).clamp_(max=limit).erfc_()
        return tails.mul_(weights).sum(-1).clamp(max=1).masked_fill(value.to(centres).isneginf(), 0)

    def expect(self, function: Callable[[Tensor], Tensor]) -> Tensor:
        nodes, weights = (a.to(self.centres) for a in gauss_hermite())
        nodes, means = nodes.view(-1, 1, 1, 1), []
        for _, part in self.blocks(len(nodes) * self.centres.shape[1] // 4):
            values = function(part.centres + nodes * part.scales)
            means.append((torch.tensordot(weights.to(values), values, 1) * part.weights[..., None]).sum(1))
        return torch.cat(means)

    def peaks(self) -> Tensor:
        return self.centres.transpose(0, 1)

    def sample(self, sample_shape: tuple[int, ...] = ()) -> Tensor:  # type: ignore[override]
        count = math.prod(sample_shape)
        chosen = Categorical(logits=self.log_weights, validate_args=False).sample((count,))
        noise = torch.randn(*chosen.shape, *self.event_shape).to(self.centres)
        return self._place(chosen, noise).reshape(self._extended_shape(torch.Size(sample_shape))).detach()

    def points(self, count: int) -> Tensor:
        unit, noise = (a.to(self.centres) for a in shells(count, self.event_shape[0]))
        edges = self.weights.cumsum(-1)[:, :-1].contiguous()
        chosen = torch.searchsorted(edges, unit.expand(len(edges), -1).contiguous()).T
        return self._place(chosen, noise[:, None])

    @cached_property
    def _marginals(self) -> tuple[Tensor, Tensor, Tensor]:
        """What `cdf` needs, with the components last, where sums are quickest."""
        slopes = math.sqrt(0.5) / self.scales
        return self.centres.mT.contiguous(), slopes.mT.contiguous(), self.weights[:, None] / 2

    def _log_prob_of_many(self, value: Tensor) -> Tensor:
        """One matrix product whitens a row's points for all its components: (..., n, d) to (..., n, 1)."""
        (n, K, d), mean = self.centres.shape, self.mean
        factors = self.factors * math.sqrt(0.5)
        offsets = transform(factors, mean[:, None] - self.centres).transpose(1, 2).reshape(n, d * K, 1)
        points = (value - mean).reshape(value.shape[:-2].numel(), n, d).permute(1, 2, 0).contiguous()
        white = torch.baddbmm(offsets, factors.transpose(1, 2).reshape(n, d * K, d), points).square_()
        squares = white if d == 1 else white.unflatten(1, (d, K)).sum(1)
        each = (self.log_weights + log_det(self.factors))[..., None] - squares
        top = each.detach().amax(1).clamp(min=torch.finfo(each.dtype).min)
        total = each.sub_(top[:, None]).clamp_(min=-60).exp_().sum(1).log() + top
        return (total - d / 2 * math.log(2 * math.pi)).T.reshape(*value.shape[:-1], 1)

    def _place(self, chosen: Tensor, noise: Tensor) -> Tensor:
        rows = torch.arange(len(self.centres), device=chosen.device)
        return self.centres[rows, chosen] + transform(self.roots[rows, chosen], noise)
