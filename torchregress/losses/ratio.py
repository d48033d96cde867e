"""Losses that tell true parameters from others, and so learn the ratio of posterior to prior."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from torchregress._utils.batches import Batch
from torchregress._utils.errors import InputError, unknown
from torchregress._utils.layers import MemberLinear, for_members, perceptron
from torchregress._utils.linalg import ridge
from torchregress._utils.registry import register
from torchregress.distributions.flow import Whitened, Whitening
from torchregress.distributions.law import Law
from torchregress.distributions.ratio import RatioLaw, Reference
from torchregress.losses.base import Call, same_shape
from torchregress.losses.flow import NetworkLoss, NormalizingFlowLoss
from torchregress.losses.objective import Objective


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
    stackable = False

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

    contrastive = True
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
        self.members = members
        if classifier is None:
            if d is None:
                raise InputError(
                    "Give a classifier, such as build_ratio_classifier(...), or the number of parameters d."
                )
            sizes = [2 * d + context_dim, *hidden_dims, 1]
            classifier = for_members(perceptron(sizes, zero_output=True), members)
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

    def example_call(self, target: Tensor) -> Call | None:
        if self.members:
            return None
        n, d = target.shape
        size = next(self.classifier.parameters()).shape[-1] - d
        return Call(
            torch.randn(n, size), target, {"negative_context": torch.randn(n, self.n_negatives, size)}
        )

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
                perceptron([d, hidden_features, hidden_features, size], zero_output=True), members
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

    def example_call(self, target: Tensor) -> Call | None:
        if self.members:
            return None
        contexts = torch.randn(len(target), 1 + self.n_negatives, self.context_dim)
        return Call(contexts[:, 0], self.sample(contexts[:, 0])[0], {"negative_context": contexts[:, 1:]})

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
        distribution = Whitened(self.flow, self.linear(y) + self.encoder(y), outputs.shape[-1])
        return distribution.log_prob(outputs) / self.temperature
