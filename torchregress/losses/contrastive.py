"""A conditional flow trained to rank the true hypothesis above alternatives."""

import math

import torch
from torch import Tensor, nn

from torchregress._utils.batches import Batch
from torchregress._utils.errors import InputError
from torchregress._utils.linalg import ridge
from torchregress._utils.registry import register
from torchregress.distributions.flow import Whitened, Whitening
from torchregress.distributions.members import MemberLinear, for_members
from torchregress.distributions.ratio import Reference
from torchregress.losses.base import same_shape
from torchregress.losses.flow import NormalizingFlowLoss
from torchregress.losses.ratio import (
    Contrast,
    ContrastObjective,
    negatives_by_row,
    perceptron,
    pick_first,
    silenced,
)

__all__ = ["ContrastiveFlowLoss"]


class ContrastiveFlowObjective(ContrastObjective):
    """Starts from summaries that are linear in x, with a distribution that is Gaussian and linear in y."""

    loss: "ContrastiveFlowLoss"

    @torch.no_grad()
    def start(self, batch: Batch) -> tuple[Tensor, Tensor]:
        self.require_parts()
        if self.loss.margin:
            raise InputError("A margin distorts the posterior that this method predicts. Set margin=0.")
        x, y, d = batch["x"], batch["y"], batch["y"].shape[1]
        # The first d summaries start as the regression of y on x, which suffices in a linear Gaussian model.
        slopes = ridge(x, y, batch.get("weight"))[0]
        slopes = slopes / (x @ slopes).std(0).clamp(min=1e-12)
        intercepts = nn.functional.pad(-x.mean(0) @ slopes, (0, d))
        summaries = nn.functional.pad(x @ slopes, (0, d)) + intercepts
        gain, whitening = Whitening.start(y, summaries, floor=0.01)
        whitening[2 * d : 3 * d] -= math.log(self.loss.temperature) / 2
        # The other d start at zero, as all do without a linear signal. Such a summary gets a unit scale, and
        # a mean that depends a little on y, without which it would have no gradient.
        constant = (summaries == 0).all(0)
        whitening[2 * d : 4 * d].masked_fill_(constant, 0)
        gain = gain.where(~constant, 0.1 * torch.eye(d).repeat(1, 2).to(gain))
        linear = self.loss.linear
        linear.weight[..., : len(whitening)] = nn.functional.pad(gain, (0, len(whitening) - 2 * d))
        linear.bias[..., : len(whitening)] = whitening
        return slopes, intercepts


@register
class ContrastiveFlowLoss(Contrast, NormalizingFlowLoss):
    """ℓ = log Σₖ exp(aₖ) - a₀, with a₀ = (log p(s | c⁺) - m) / T and aₖ = log p(s | c⁻ₖ) / T.

    Called as `loss(context, target, negative_context=...)`, with c⁺ (n, C), summaries s (n, D) and negatives
    (n, K, C), or a bank that all rows share, (1, K, C) or (K, C).

    The trained log p is no likelihood. With m = 0, log p / T is one, up to a function of s.

    As a method, the targets are the parameters. The network turns x into 2d summaries, which the loss allows
    because the Jacobian of that map is the same under every hypothesis, and the loss keeps the network from
    parameters to contexts.

    Args:
        flow: Maps a context to a distribution of summaries. Its parameters belong to the loss.
        temperature: T > 0.
        margin: m ≥ 0. It distorts the posterior, so a method refuses it.
        d: The number of parameters, for a method, which builds its own flow.
        context_dim, flow_type, n_transforms, hidden_features, n_negatives, members: A method's sizes.

    Examples:
        >>> from torchregress.losses import create_flow_model
        >>> loss = ContrastiveFlowLoss(create_flow_model(3, context_dim=2), temperature=0.7)
        >>> value = loss(torch.randn(8, 2), torch.randn(8, 3), negative_context=torch.randn(8, 4, 2))
        >>> round(value.exp().item(), 3)  # A new flow cannot tell the five hypotheses apart.
        5.0
    """

    objective_type = ContrastiveFlowObjective

    def __init__(
        self,
        flow: nn.Module | None = None,
        reduction: str = "mean",
        *,
        temperature: float = 1.0,
        margin: float = 0.0,
        d: int | None = None,
        context_dim: int = 16,
        flow_type: str = "coupling",
        n_transforms: int | None = 2,
        hidden_features: int = 64,
        n_negatives: int = 4,
        members: int | None = None,
    ) -> None:
        super().__init__(
            flow,
            reduction,
            d=d and self.n_outputs(d),
            context_dim=context_dim,
            flow_type=flow_type,
            n_transforms=n_transforms,
            hidden_features=hidden_features,
            members=members,
        )
        if not (0 < temperature < math.inf and 0 <= margin < math.inf and n_negatives >= 1):
            raise InputError(
                f"Need temperature > 0, margin ≥ 0 and n_negatives ≥ 1, "
                f"not {temperature}, {margin} and {n_negatives}."
            )
        self.temperature, self.margin, self.n_negatives = temperature, margin, n_negatives
        if flow is None and d is not None:
            size = Whitening.size(self.n_outputs(d)) + context_dim
            self.linear = MemberLinear(nn.Linear(d, size), members or 1)
            self.encoder = for_members(
                silenced(perceptron([d, hidden_features, hidden_features, size])), members
            )
            self.reference = Reference(self.n_outputs(d), d)

    def forward(  # type: ignore[override]
        self,
        context: Tensor,
        target: Tensor,
        mask: Tensor | None = None,
        weights: Tensor | None = None,
        *,
        negative_context: Tensor,
        shared_negative_context: bool | None = None,
    ) -> Tensor:
        target = self.admit(target, mask)
        log_probs = self._hypotheses(context, target, negative_context, shared_negative_context)
        return self.reduce(self.contrast(log_probs / self.temperature), mask, weights)

    def log_likelihood_ratio(
        self,
        context: Tensor,
        target: Tensor,
        negative_context: Tensor,
        shared_negative_context: bool | None = None,
    ) -> Tensor:
        """log p(s | c⁺) - log p(s | c⁻ₖ), (n, K). Divide it by T to get a log-likelihood ratio."""
        log_probs = self._hypotheses(context, target, negative_context, shared_negative_context)
        return (log_probs[0] - log_probs[1:]).T

    def _hypotheses(self, context: Tensor, target: Tensor, negatives: Tensor, shared: bool | None) -> Tensor:
        same_shape(context.shape[:-1] + target.shape[-1:], target)
        contexts = torch.cat([context[None], negatives_by_row(negatives, context, shared)])
        return self.log_prob(contexts, target.expand(len(contexts), -1, -1))

    def contrast(self, scores: Tensor) -> Tensor:
        return pick_first(torch.cat([scores[:1] - self.margin / self.temperature, scores[1:]]))

    def n_outputs(self, d: int) -> int:
        return 2 * d

    def score(self, outputs: Tensor, y: Tensor) -> Tensor:
        law = Whitened(self.flow, self.linear(y) + self.encoder(y), outputs.shape[-1])
        return law.log_prob(outputs) / self.temperature
