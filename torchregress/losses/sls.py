"""Super-level-set regression."""

import math
from typing import cast

import torch
from torch import Tensor

from torchregress._utils.errors import InputError
from torchregress._utils.linalg import chi2_quantile, log_det
from torchregress._utils.precision import full_precision, origin, portable, portable_module
from torchregress._utils.registry import register
from torchregress.frontiers import (
    Components,
    Frontier,
    MahalanobisFrontier,
    QuantileNetwork,
    UnionFrontier,
)
from torchregress.losses.base import Loss, same_shape
from torchregress.losses.quantile import pinball
from torchregress.regions.union import Union
from torchregress.regions.wrappers import on_device


@register
class SLSLoss(Loss):
    """Learns the smallest region {y : G(y | x) ≤ t(x)} that holds a proportion τ of the targets at x.

    The call is `loss(context, target)`, with a context (B, context_dim) from any network and targets
    (B, d). The loss owns the frontier G and the network for t, so its parameters go in the optimiser.

    During warm-up it is the likelihood G/2 - log det L, or for K > 1 that of an equally weighted mixture.
    Afterwards it is the mean of (d/2) log G - log det L over the rows with t_low ≤ G ≤ t_high, which
    estimates the region's log-volume. Throughout, a pinball loss on log G teaches the three thresholds the
    levels τ - e, τ and τ + e. The region covers only as well as it generalises: `SLSConformal` calibrates it.

    Args:
        K: The number of components. More than one gives a union.
        mode, rank: The form of each precision, "full" or "low_rank". The rank is ⌈√d⌉ by default.
        hidden_dim: The width of the flow's, the frontier's and the thresholds' networks.
        n_transforms: The number of coupling layers.
        tau: The coverage τ.
        error_init, error_min, k, t0: s steps after warm-up,
            e = error_min + (error_init - error_min) sigmoid(k (t0 - s)).
        frontier: A frontier of your own, in place of the one that `K` and `mode` describe.
        quantile_net: A `QuantileNetwork` of your own for the thresholds, in place of the default one.

    References:
        Braun, Jordan and Bach (2026), Super-Level-Set Regression: Conditional Quantiles via Volume
        Minimization, arXiv:2605.06210.

    Examples:
        >>> loss = SLSLoss(d=2, context_dim=8, K=2)
        >>> context, y = torch.randn(32, 8), torch.randn(32, 2)
        >>> bool(loss(context, y, step=600) == loss(context, y, step=600))
        True
        >>> loss.region(context).sample(5).shape
        torch.Size([5, 32, 2])
    """

    predicts = "region"
    monotone = False
    exact_gradient = False
    step: Tensor

    def __init__(
        self,
        d: int,
        context_dim: int,
        K: int = 1,
        mode: str = "full",
        rank: int | None = None,
        hidden_dim: int = 64,
        n_transforms: int = 4,
        tau: float = 0.9,
        warmup_steps: int = 500,
        error_init: float = 0.4,
        error_min: float = 0.05,
        k: float = 0.005,
        t0: float = 1000,
        frontier: Frontier | None = None,
        reduction: str = "mean",
        *,
        quantile_net: QuantileNetwork | None = None,
    ) -> None:
        super().__init__(reduction)
        if not 0 < tau < 1:
            raise InputError(f"tau must lie strictly between 0 and 1, not {tau}.")
        if min(d, K) < 1 or not 0 < error_min <= error_init:
            raise InputError("SLSLoss needs d ≥ 1, K ≥ 1 and 0 < error_min ≤ error_init.")
        self.d, self.context_dim, self.tau, self.warmup_steps = d, context_dim, tau, warmup_steps
        self.error_init, self.error_min, self.k, self.t0 = error_init, error_min, k, t0
        shape = mode, rank, hidden_dim, n_transforms
        self.frontier = frontier or (
            MahalanobisFrontier(d, context_dim, *shape)
            if K == 1
            else UnionFrontier(d, context_dim, K, *shape)
        )
        self.register_buffer("step", torch.zeros((), dtype=torch.long))
        self.quantile_net = quantile_net or QuantileNetwork(
            context_dim, hidden_dim, self.initial_thresholds()
        )

    def initial_thresholds(self) -> tuple[float, ...]:
        """The three thresholds that would be right at the first step if G followed χ² with d degrees."""
        return tuple(chi2_quantile(self.d, level) for level in self.levels(0).tolist())

    def forward(
        self,
        y_pred: Tensor,
        target: Tensor,
        mask: Tensor | None = None,
        weights: Tensor | None = None,
        step: int | None = None,
    ) -> Tensor:
        """With `step` this is a pure function. Without it a saved counter advances in training mode."""
        target = self.admit(target, mask)
        if mask is not None and mask.shape == target.shape:
            mask = mask.all(-1)
        return self.reduce(self.pointwise(y_pred, target, step), mask, weights)

    def pointwise(self, y_pred: Tensor, target: Tensor, step: int | None = None) -> Tensor:
        same_shape(torch.Size([*y_pred.shape[:-1], self.d]), target)
        if step is None and self.training:
            self.step += 1
        # Tensors, not branches, choose the phase, so that a GPU never waits for the host.
        since = self._since_warmup(step)
        parts = self._components(y_pred, since)
        distances = self.frontier.distances(target.to(y_pred), y_pred, parts)
        scores = self.frontier.scores(distances, parts)

        levels = self._levels(since)
        excess = scores.detach().amin(-1, keepdim=True).add(1e-12).log() - self.quantile_net(y_pred).log()
        in_window = (excess[..., 0] >= 0) & (excess[..., 2] <= 0)

        window = self.window_objective(scores, parts, since) * in_window / (levels[2] - levels[0])
        shape = torch.where(since > 0, window, self.warmup_objective(distances, parts))
        return pinball(excess, levels).sum(-1) + shape

    def window_objective(self, scores: Tensor, parts: Components, since: Tensor) -> Tensor:
        """The log of the components' summed volumes, up to a constant, at the level of a softened G."""
        beta = (since * math.log(1.01)).clamp(0, math.log(100)).exp()
        soft = ((-beta * scores.detach()).softmax(-1) * scores).sum(-1)
        return self.d / 2 * (soft + 1e-12).log() - self.frontier.log_det(parts)

    def warmup_objective(self, distances: Tensor, parts: Components) -> Tensor:
        """The negative log-likelihood, up to a constant. The window's objective alone is unbounded below."""
        return -(parts.log_shares + log_det(parts.factors) - distances / 2).logsumexp(-1)

    def levels(self, step: int | None = None) -> Tensor:
        """The levels τ - e, τ and τ + e at a step, kept inside (0, 1)."""
        return self._levels(self._since_warmup(step))

    def evaluate_frontier(self, y: Tensor, context: Tensor, step: int | None = None) -> tuple[Tensor, Tensor]:
        """G and log det L, without side effects. Without `step` a union has its learned weights."""
        if step is None:
            return self.frontier(y, context)
        return self.frontier.evaluate(y, context, self._components(context, self._since_warmup(step)))

    @torch.no_grad()
    def region(self, context: Tensor, scale: Tensor | float = 1.0) -> Union:
        """The sets G ≤ scale · t_mid, with membership, volume, bounds and uniform draws."""
        loss, device = portable_module(self), origin(context)
        context = portable(context)
        scale = portable(scale).to(context.device) if isinstance(scale, Tensor) else scale
        with full_precision():
            region = loss.frontier.region(context, scale * loss.quantile_net(context)[..., 1])
        return cast(Union, on_device(region, device))

    def n_outputs(self, d: int) -> int:
        return self.context_dim

    def n_locations(self, d: int) -> int:
        return 0

    def _since_warmup(self, step: int | None) -> Tensor:
        return (self.step if step is None else torch.full_like(self.step, step)) - self.warmup_steps

    def _levels(self, since: Tensor) -> Tensor:
        narrowing = torch.sigmoid(self.k * (self.t0 - since.clamp(min=0)))
        half_width = self.error_min + (self.error_init - self.error_min) * narrowing
        levels = self.tau + half_width * torch.arange(-1, 2, device=since.device)
        return levels.clamp(self.tau / 20, 1 - (1 - self.tau) / 20)

    def _components(self, context: Tensor, since: Tensor) -> Components:
        parts = self.frontier.components(context)
        uniform = -math.log(parts.log_shares.shape[-1])
        return parts._replace(log_shares=parts.log_shares.where(since > 0, uniform))
