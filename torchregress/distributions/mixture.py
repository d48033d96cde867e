"""Mixtures of multivariate Gaussians."""

import math
from functools import cached_property
from typing import Self

import torch
from torch import Tensor
from torch.distributions import Categorical

from torchregress import quasi
from torchregress.distributions.law import Law
from torchregress.ellipsoids import invert, log_det, mahalanobis, transform


def mixture_log_prob(y: Tensor, log_weights: Tensor, centres: Tensor, factors: Tensor) -> Tensor:
    """log Σₖ wₖ N(y; μₖ, (LₖᵀLₖ)⁻¹) for y (..., d), with the components on the parameters' next axis."""
    each = torch.add(log_weights + log_det(factors), mahalanobis(y, centres, factors), alpha=-0.5)
    return each.logsumexp(-1) - y.shape[-1] / 2 * math.log(2 * math.pi)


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
        return mixture_log_prob(value.to(self.centres), self.log_weights, self.centres, self.factors)

    def cdf(self, value: Tensor) -> Tensor:
        standard = (value.to(self.centres).unsqueeze(-2) - self.centres) / self.scales
        return (self.weights.unsqueeze(-1) * torch.special.ndtr(standard)).sum(-2)

    def sample(self, sample_shape: tuple[int, ...] = ()) -> Tensor:  # type: ignore[override]
        count = math.prod(sample_shape)
        chosen = Categorical(logits=self.log_weights, validate_args=False).sample((count,))
        noise = torch.randn(*chosen.shape, *self.event_shape).to(self.centres)
        return self._place(chosen, noise).reshape(self._extended_shape(torch.Size(sample_shape))).detach()

    def points(self, count: int) -> Tensor:
        unit = quasi.uniform(count, 1 + self.event_shape[0]).to(self.centres)
        edges = self.weights.cumsum(-1)[:, :-1].contiguous()
        chosen = torch.searchsorted(edges, unit[:, 0].expand(len(edges), -1).contiguous()).T
        return self._place(chosen, torch.special.ndtri(unit[:, None, 1:]))

    def _place(self, chosen: Tensor, noise: Tensor) -> Tensor:
        rows = torch.arange(len(self.centres), device=chosen.device)
        return self.centres[rows, chosen] + transform(self.roots[rows, chosen], noise)
