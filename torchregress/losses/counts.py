"""Likelihoods for counts that vary more than a Poisson law allows."""

from typing import Any

import torch
from torch import Tensor

from torchregress._utils.errors import InputError
from torchregress._utils.precision import delivered, has_float64, portable
from torchregress._utils.registry import register
from torchregress.distributions.counts import Count, NegativeBinomial, ZeroInflatedPoisson
from torchregress.distributions.family import clip
from torchregress.losses.base import parts, same_shape, spread
from torchregress.losses.rates import RateLoss

__all__ = ["NegativeBinomialNLLLoss", "ZeroInflatedPoissonNLLLoss"]


class CountLoss(RateLoss):
    """-log P(y) under a law with a log rate and one more parameter."""

    def distribution(self, outputs: Any) -> Count:
        raise NotImplementedError

    def pointwise(self, y_pred: Any, target: Tensor) -> Tensor:
        if not has_float64(target.device):
            # The terms cancel, so they are summed in float64, on the CPU if need be.
            return delivered(self.pointwise(*portable((y_pred, target))), target.device)
        law = self.distribution(y_pred)
        same_shape(law.batch_shape, target)
        return -law.log_density(target)

    def n_outputs(self, d: int) -> int:
        return 2 * d


@register
class NegativeBinomialNLLLoss(CountLoss):
    """-log P(y) for counts with mean μ and variance μ + μ²/θ.

    `y_pred` is (log μ, log θ), as a pair or one tensor (n, 2d). It may also be log μ alone, with a known
    `theta=` in the call, which defaults to 1.

    Examples:
        >>> NegativeBinomialNLLLoss()(torch.tensor([2.0]).log(), torch.tensor([3.0]), theta=1.5)
        tensor(2.1670)
    """

    def forward(
        self,
        y_pred: Any,
        target: Tensor,
        mask: Tensor | None = None,
        weights: Tensor | None = None,
        *,
        theta: Tensor | float | None = None,
    ) -> Tensor:
        if theta is not None or (isinstance(y_pred, Tensor) and y_pred.shape == target.shape):
            theta = torch.as_tensor(1 if theta is None else theta, dtype=y_pred.dtype, device=y_pred.device)
            if not theta.min() > 0:
                raise InputError("theta must be positive.")
            y_pred = (
                y_pred,
                (spread(theta, y_pred, "Thetas") if theta.numel() > 1 else theta.reshape(())).log(),
            )
        return super().forward(y_pred, target, mask, weights)

    def distribution(self, outputs: Any) -> NegativeBinomial:
        log_mean, log_theta = parts(outputs)
        return NegativeBinomial(clip(log_mean), log_theta.clamp(-14, 20))


@register
class ZeroInflatedPoissonNLLLoss(CountLoss):
    """-log P(y) for a count that is 0 with probability π, and otherwise Poisson with rate λ.

    `y_pred` is (log λ, logit π), as a pair or one tensor (n, 2d), or log λ with `pi_logits=` in the call.

    Examples:
        >>> y_pred = torch.tensor([[2.0, 1 / 3]]).log()
        >>> ZeroInflatedPoissonNLLLoss()(y_pred, torch.zeros(1, 1))
        tensor(1.0455)
    """

    def forward(
        self,
        y_pred: Any,
        target: Tensor,
        mask: Tensor | None = None,
        weights: Tensor | None = None,
        *,
        pi_logits: Tensor | None = None,
    ) -> Tensor:
        return super().forward(y_pred if pi_logits is None else (y_pred, pi_logits), target, mask, weights)

    def distribution(self, outputs: Any) -> ZeroInflatedPoisson:
        log_rate, logits = parts(outputs)
        return ZeroInflatedPoisson(clip(log_rate, low=None), logits)
