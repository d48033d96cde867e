"""The frontiers of super-level-set regression: scores G(y | x) whose sublevel sets have a known volume."""

from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from torchregress._utils.layers import perceptron
from torchregress._utils.linalg import PrecisionFactor, log_det, mahalanobis, transform
from torchregress.backbones import BatchedLinear
from torchregress.regions.union import Union, WarpedUnion


class VolumePreservingFlow(nn.Module):
    """An invertible map φ(y; context) with Jacobian determinant 1, which starts as the identity.

    Each layer shifts some coordinates by a function of the others and the context (Dinh et al., 2015).
    With one target there is nothing to couple, and the map stays the identity.

    Args:
        copies: If given, that many independent flows act on points of shape (..., copies, d).

    Examples:
        >>> flow, y, context = VolumePreservingFlow(2, 3), torch.randn(5, 2), torch.randn(5, 3)
        >>> torch.allclose(flow.inverse(flow(y, context), context), y)
        True
    """

    masks: Tensor

    def __init__(
        self, d: int, context_dim: int, hidden_dim: int = 64, n_transforms: int = 4, copies: int | None = None
    ) -> None:
        super().__init__()
        self.copies, count = copies, n_transforms if d > 1 else 0
        layer = torch.arange(count)[:, None]
        # Successive pairs of layers split on successive bits of the index, so that all coordinates meet.
        bit = (layer // 2) % max((d - 1).bit_length(), 1)
        self.register_buffer("masks", (((torch.arange(d) >> bit) + layer) % 2).float(), persistent=False)
        self.shifts = nn.ModuleList(
            nn.Sequential(
                BatchedLinear(copies or 1, d + context_dim, hidden_dim),
                nn.SiLU(),
                BatchedLinear(copies or 1, hidden_dim, d, zero=True),
            )
            for _ in range(count)
        )

    def forward(self, y: Tensor, context: Tensor) -> Tensor:
        """φ(y), for points (..., d) and a context (..., context_dim) that broadcast."""
        for layer in range(len(self.shifts)):
            y = y + self._shift(layer, y, context)
        return y

    def inverse(self, z: Tensor, context: Tensor) -> Tensor:
        """φ⁻¹(z), shaped as in `forward`."""
        for layer in reversed(range(len(self.shifts))):
            z = z - self._shift(layer, z, context)
        return z

    def _shift(self, layer: int, y: Tensor, context: Tensor) -> Tensor:
        kept, context = self.masks[layer], context.unsqueeze(-2)
        y = y if self.copies else y.unsqueeze(-2)
        shape = torch.broadcast_shapes(y.shape[:-1], context.shape[:-1], (self.copies or 1,))
        inputs = torch.cat([(y * kept).expand(*shape, -1), context.expand(*shape, -1)], -1)
        shift = self.shifts[layer](inputs.reshape(-1, *inputs.shape[-2:]).transpose(0, 1))
        shift = shift.transpose(0, 1).reshape(*shape, -1) * (1 - kept)
        return shift if self.copies else shift.squeeze(-2)


class Components(NamedTuple):
    """K ellipsoids in each row: log weights log pₖ (..., K), centres (..., K, d), factors (..., K, d, d)."""

    log_shares: Tensor
    centres: Tensor
    factors: Tensor


class Frontier(nn.Module):
    """G(y | x) = minₖ Gₖ / pₖ^(2/d), with Gₖ = |Lₖ (φₖ(y; x) - μₖ)|². A subclass gives the `components`."""

    def __init__(self, d: int, flow: VolumePreservingFlow) -> None:
        super().__init__()
        self.d, self.flow = d, flow

    def components(self, context: Tensor) -> Components:
        raise NotImplementedError

    def distances(self, y: Tensor, context: Tensor, parts: Components) -> Tensor:
        """Each component's Gₖ, (..., K)."""
        if not self.flow.shifts:
            return mahalanobis(y, parts.centres, parts.factors)
        return transform(parts.factors, self._warp(y.unsqueeze(-2), context) - parts.centres).square().sum(-1)

    def scores(self, distances: Tensor, parts: Components) -> Tensor:
        """Each component's Gₖ / pₖ^(2/d), (..., K)."""
        return distances * (-2 / self.d * parts.log_shares).exp()

    def log_det(self, parts: Components) -> Tensor:
        """-log Σₖ pₖ / det Lₖ, which for one component is log det L."""
        return -(parts.log_shares - log_det(parts.factors)).logsumexp(-1)

    def forward(self, y: Tensor, context: Tensor) -> tuple[Tensor, Tensor]:
        """G and `log_det`, each (..., n), for points (..., n, d) and a context (n, context_dim).

        The components' volumes at G ≤ t add up to V_d t^(d/2) / exp(log_det), V_d being the unit ball's.
        """
        return self.evaluate(y, context, self.components(context))

    def evaluate(self, y: Tensor, context: Tensor, parts: Components) -> tuple[Tensor, Tensor]:
        """`forward`, with components that the caller supplies."""
        score = self.scores(self.distances(y.to(context), context, parts), parts).amin(-1)
        return score, self.log_det(parts).expand_as(score)

    def region(self, context: Tensor, threshold: Tensor) -> Union:
        """The sets G ≤ threshold, for a context (n, context_dim) and thresholds (n,)."""
        log_shares, centres, factors = self.components(context)
        radii = threshold.to(centres).sqrt().unsqueeze(-1) * (log_shares / self.d).exp()
        if not self.flow.shifts:
            return Union(centres, factors, radii)
        return WarpedUnion(centres, factors, radii, context, self._warp, partial(self._warp, inverse=True))

    def _warp(self, y: Tensor, context: Tensor, inverse: bool = False) -> Tensor:
        context = context if self.flow.copies else context.unsqueeze(-2)
        return self.flow.inverse(y, context) if inverse else self.flow(y, context)


class MahalanobisFrontier(Frontier):
    """G = |L(x) (φ(y; x) - μ(x))|², whose set G ≤ t has log-volume log V_d + (d/2) log t - log det L.

    Args:
        mode, rank: The form of the precision LᵀL, "full" or "low_rank", as in `PrecisionFactor`.

    Examples:
        >>> G, log_det = MahalanobisFrontier(d=2, context_dim=3)(torch.ones(1, 2), torch.randn(1, 3))
        >>> G.item(), abs(log_det.item())
        (2.0, 0.0)
    """

    def __init__(
        self,
        d: int,
        context_dim: int,
        mode: str = "full",
        rank: int | None = None,
        hidden_dim: int = 64,
        n_transforms: int = 4,
    ) -> None:
        super().__init__(d, VolumePreservingFlow(d, context_dim, hidden_dim, n_transforms))
        self.precision = PrecisionFactor(d, mode, rank)
        self.net = perceptron([context_dim, hidden_dim, d + self.precision.size], zero_output=True)

    def _get_params(self, context: Tensor) -> tuple[Tensor, Tensor]:
        raw = self.net(context).to(context.dtype)
        return raw[..., : self.d], self.precision(raw[..., self.d :])

    def components(self, context: Tensor) -> Components:
        centre, factor = self._get_params(context)
        return Components(torch.zeros_like(centre[..., :1]), centre.unsqueeze(-2), factor.unsqueeze(-3))


class UnionFrontier(Frontier):
    """The union of K Mahalanobis frontiers, each with its own flow, held as one batched tensor.

    Examples:
        >>> frontier = UnionFrontier(d=2, context_dim=3, K=4)
        >>> frontier(torch.randn(100, 5, 2), torch.randn(5, 3))[0].shape
        torch.Size([100, 5])
    """

    def __init__(
        self,
        d: int,
        context_dim: int,
        K: int = 2,
        mode: str = "full",
        rank: int | None = None,
        hidden_dim: int = 64,
        n_transforms: int = 4,
    ) -> None:
        super().__init__(d, VolumePreservingFlow(d, context_dim, hidden_dim, n_transforms, copies=K))
        self.K, self.precision = K, PrecisionFactor(d, mode, rank)
        self.net = perceptron([context_dim, hidden_dim, K * (1 + d + self.precision.size)], zero_output=True)
        # Components start apart and narrow, so that each claims its own rows before one spreads over all.
        self.anchors = nn.Parameter(0.5 * torch.randn(K, d))

    def components(self, context: Tensor) -> Components:
        raw = self.net(context).to(context.dtype).unflatten(-1, (self.K, -1))
        logits, centres, shapes = raw.split([1, self.d, self.precision.size], -1)
        return Components(
            logits.squeeze(-1).log_softmax(-1), self.anchors + centres, 3 * self.precision(shapes)
        )


class QuantileNetwork(nn.Module):
    """Thresholds t_low ≤ t_mid ≤ t_high on a frontier's score: (..., context_dim) to (..., 3).

    Args:
        start: The thresholds before training.

    Examples:
        >>> QuantileNetwork(context_dim=4, start=(1.0, 2.0, 4.0))(torch.randn(4))
        tensor([1., 2., 4.], grad_fn=<ExpBackward0>)
    """

    def __init__(self, context_dim: int, hidden_dim: int = 64, start: tuple[float, ...] = (1, 2, 4)) -> None:
        super().__init__()
        self.context_dim = context_dim
        self.net = perceptron([context_dim, hidden_dim, 3], zero_output=True)
        self.start_at(start)

    def start_at(self, thresholds: tuple[float, ...]) -> None:
        """Set the thresholds of the untrained network."""
        self.log_start = nn.Parameter(torch.tensor(thresholds, dtype=torch.get_default_dtype()).log())

    def forward(self, context: Tensor) -> Tensor:
        raw = self.log_start + self.net(context[..., -self.context_dim :]).to(context.dtype)
        return raw.clamp(-30, 30).sort(-1).values.exp()
