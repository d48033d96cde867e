"""Losses that tell true parameters from others, and so learn the ratio of posterior to prior."""

from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from torchregress._utils.batches import Batch
from torchregress._utils.errors import InputError, unknown
from torchregress._utils.registry import register
from torchregress.distributions.flow import Whitening
from torchregress.distributions.law import Law
from torchregress.distributions.members import for_members
from torchregress.distributions.ratio import RatioLaw, Reference
from torchregress.losses.base import same_shape
from torchregress.losses.flow import NetworkLoss
from torchregress.losses.objective import Objective

__all__ = ["NeuralRatioLoss", "build_ratio_classifier", "neural_ratio_logits"]


def perceptron(sizes: Sequence[int]) -> nn.Sequential:
    layers = [layer for pair in pairwise(sizes) for layer in (nn.Linear(*pair), nn.SiLU())]
    return nn.Sequential(*layers[:-1])


def silenced(network: nn.Sequential) -> nn.Sequential:
    """Zero the last layer, so that the network starts by adding nothing to a closed-form fit."""
    for parameter in network[-1].parameters():
        nn.init.zeros_(parameter)
    return network


def build_ratio_classifier(
    context_dim: int, observable_dim: int, hidden_dims: Sequence[int] = (64, 64)
) -> nn.Sequential:
    """A perceptron from parameters and an observation, joined in that order, to one logit."""
    return perceptron([context_dim + observable_dim, *hidden_dims, 1])


def neural_ratio_logits(classifier: nn.Module, context: Tensor, observable: Tensor) -> Tensor:
    """The logits, (...), of parameters (..., C) and observations (..., D) whose leading shapes broadcast."""
    shape = torch.broadcast_shapes(context.shape[:-1], observable.shape[:-1])
    return classifier(torch.cat([context.expand(*shape, -1), observable.expand(*shape, -1)], -1)).squeeze(-1)


def negatives_by_row(negatives: Tensor, context: Tensor, shared: bool | None = None) -> Tensor:
    """Negatives as (K, n, C), from (n, K, C), (1, K, C), or a 2-D input that can be read one way only."""
    n, size = context.shape
    given = tuple(negatives.shape)
    if negatives.ndim == 2:
        if shared is None and len(negatives) == n > 1:
            raise InputError(
                f"Negatives of shape {given} could be one for each row or a bank for all rows. Give them as "
                "[batch, n_negatives, context_dim], or set shared_negative_context."
            )
        negatives = negatives[:, None] if shared is False else negatives[None]
    if negatives.ndim != 3 or len(negatives) not in (1, n) or negatives.shape[2] != size or 0 in given:
        raise InputError(f"Negatives of shape {given} do not fit. Give them as ({n}, n_negatives, {size}).")
    return negatives.expand(n, -1, -1).transpose(0, 1)


def pick_first(scores: Tensor) -> Tensor:
    """-log softmax(scores)₀ along the first axis."""
    return scores.logsumexp(0) - scores[0]


class ContrastObjective(Objective):
    """Scores a row's own targets against those of other rows in its batch."""

    loss: "Contrast"

    def require_parts(self) -> None:
        if not hasattr(self.loss, "reference"):
            name = type(self.loss).__name__
            raise InputError(f"To train as a method, {name} must build its own parts: give `d`.")

    def training_loss(self, outputs: Tensor, batch: Batch) -> Tensor:
        y = batch["y"].reshape(-1, *batch["y"].shape[-2:])
        # Fixed shifts keep the objective deterministic, as L-BFGS and early stopping need.
        count = min(self.loss.n_negatives + 1, max(2, y.shape[1]))
        candidates = torch.stack([y.roll(k * y.shape[1] // count, 1) for k in range(count)])
        return self.loss.contrast(self.loss.score(outputs, candidates))

    def finish(self, outputs: Tensor, batch: Batch) -> None:
        self.loss.reference.fit(outputs.mean(0), batch["y"])


class Contrast(NetworkLoss):
    """A loss that learns a density ratio by telling a row's own targets from others.

    A subclass defines `score` and `contrast`, and sets `n_negatives` and `reference`.
    """

    n_negatives: int
    reference: Reference

    def score(self, outputs: Tensor, y: Tensor) -> Tensor:
        """log p(y | x) / p(y) up to a function of x, (..., M, n), for y of shape (..., M or 1, n, d)."""
        raise NotImplementedError

    def contrast(self, scores: Tensor) -> Tensor:
        """The loss of each row, from scores whose first axis holds the true pair and then the negatives."""
        raise NotImplementedError

    def predict(self, outputs: Tensor) -> Law:
        return RatioLaw(self.score, self.reference, outputs)


class RatioObjective(ContrastObjective):
    """Starts from the ratio of a linear Gaussian posterior to a Gaussian prior."""

    loss: "NeuralRatioLoss"

    def start(self, batch: Batch) -> tuple[Tensor, Tensor]:
        self.require_parts()
        x, y = batch["x"], batch["y"]
        self.loss.marginal.copy_(Whitening.start(torch.zeros_like(x[:, :1]), y)[1])
        slopes, intercepts = Whitening.start(x, y, batch.get("weight"))
        return slopes, self.padded(intercepts, y.shape[1])


@register
class NeuralRatioLoss(Contrast):
    """Classify pairs (θ, x) that were simulated together against pairs that were not.

    With logits s⁺ and s⁻ₖ, "bce" is softplus(-s⁺) + meanₖ softplus(s⁻ₖ), whose optimum is
    s = log p(x | θ) - log p(x) if the negatives follow the prior. "multiclass" is
    -log softmax(s⁺, s⁻₁, ...)₀, which fixes s up to a function of x.

    Called as `loss(theta, x, negative_context, negative_target=None)`, with θ (n, C), x (n, D) and negatives
    (n, K, C). Negatives are paired with the row's own x, or with `negative_target`, (n, D) or (n, K, D).

    As a method, the network turns x into a Gaussian guess at θ and a context. The logit is that guess's log
    ratio to the prior's Gaussian, plus the classifier's correction.

    Args:
        classifier: Maps θ and x, joined, to one logit. Its parameters belong to the loss.
        d: The number of parameters, for a method, which builds its own classifier.
        context_dim, hidden_dims, n_negatives, members: A method's sizes.

    Examples:
        >>> loss = NeuralRatioLoss(build_ratio_classifier(2, 3))
        >>> round(loss(torch.randn(8, 2), torch.randn(8, 3), torch.randn(8, 4, 2)).item(), 1)
        1.4
    """

    objective_type = RatioObjective
    marginal: Tensor

    def __init__(
        self,
        classifier: nn.Module | None = None,
        reduction: str = "mean",
        *,
        criterion: str = "bce",
        d: int | None = None,
        context_dim: int = 16,
        hidden_dims: Sequence[int] = (64, 64),
        n_negatives: int = 8,
        members: int | None = None,
    ) -> None:
        super().__init__(reduction)
        if criterion not in (known := ("bce", "multiclass")):
            raise unknown("criterion", criterion, known)
        if n_negatives < 1:
            raise InputError(f"n_negatives must be at least 1, not {n_negatives}.")
        self.binary = criterion == "bce"
        self.context_dim = context_dim
        self.n_negatives = n_negatives
        if classifier is None:
            if d is None:
                raise InputError(
                    "Give a classifier, such as build_ratio_classifier(...), or the number of parameters d."
                )
            classifier = for_members(
                silenced(build_ratio_classifier(2 * d, context_dim, hidden_dims)), members
            )
            self.reference = Reference(self.n_outputs(d), d)
            self.register_buffer("marginal", torch.zeros(Whitening.size(d)))
        self.classifier = classifier

    def forward(  # type: ignore[override]
        self,
        theta: Tensor,
        x: Tensor,
        negative_context: Tensor,
        negative_target: Tensor | None = None,
        *,
        shared_negative_context: bool | None = None,
        mask: Tensor | None = None,
        weights: Tensor | None = None,
    ) -> Tensor:
        same_shape(theta.shape[:-1] + x.shape[-1:], x)
        x = self.admit(x, mask)
        negatives = negatives_by_row(negative_context, theta, shared_negative_context)
        others = x if negative_target is None else negatives_by_row(negative_target, x, shared=False)
        positive = neural_ratio_logits(self.classifier, theta, x)
        scores = torch.cat([positive[None], neural_ratio_logits(self.classifier, negatives, others)])
        return self.reduce(self.contrast(scores), mask, weights)

    def contrast(self, scores: Tensor) -> Tensor:
        if self.binary:
            return nn.functional.softplus(-scores[0]) + nn.functional.softplus(scores[1:]).mean(0)
        return pick_first(scores)

    def n_outputs(self, d: int) -> int:
        return Whitening.size(d) + self.context_dim

    def score(self, outputs: Tensor, y: Tensor) -> Tensor:
        guess, prior = Whitening(outputs, y.shape[-1]), Whitening(self.marginal, y.shape[-1])
        white = guess.whiten(y)
        gaussian = (
            (prior.whiten(y).square().sum(-1) - white.square().sum(-1)) / 2 + guess.log_det - prior.log_det
        )
        features = torch.cat([y.expand_as(white), white.asinh()], -1)
        return gaussian + neural_ratio_logits(self.classifier, features, guess.context)
