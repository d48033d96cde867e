"""The likelihood of a conditional normalising flow."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.distributions import Distribution, Transform

from torchregress._utils.batches import Batch, is_complete
from torchregress._utils.errors import InputError
from torchregress._utils.layers import for_members, one_member
from torchregress._utils.linalg import decoupled
from torchregress._utils.registry import register
from torchregress.distributions.flow import FlowLaw, Whitened, create_flow_model
from torchregress.distributions.law import Law
from torchregress.losses.base import Call, Loss, same_shape
from torchregress.losses.gaussian import joint_nll
from torchregress.losses.objective import Objective, masked
from torchregress.predictions import Prediction


class NetworkLoss(Loss):
    """A loss that owns a network, of which each member has its own copy."""

    predicts = "distribution"

    def predict_members(self, outputs: Tensor) -> list[Prediction]:
        return [one_member(self, index).predict(part) for index, part in enumerate(outputs.split(1))]


class FlowObjective(Objective):
    """Starts from a linear Gaussian model, and trains the flow on the residuals that the outputs whiten.

    A flow has no marginals. So a row that lacks a target is scored by the Gaussian that the outputs describe.
    """

    loss: "NormalizingFlowLoss"
    masks = True

    def start(self, batch: Batch) -> tuple[Tensor, Tensor]:
        slopes, intercepts = Whitened.start(batch["x"], batch["y"], batch.get("weight"))
        return slopes, self.padded(intercepts, batch["y"].shape[1])

    def training_loss(self, outputs: Tensor, batch: Batch) -> Tensor:
        # The linear start is one model for all members.
        outputs = outputs.expand(max(self.loss.members or 1, len(outputs)), -1, -1)
        members = Whitened(self.loss.flow, outputs, batch["y"].shape[-1])
        if "lower" in batch and batch["y"].shape[-1] == 1:
            return -members.log_prob_between(batch["lower"], batch["upper"])
        joint = -members.log_prob(batch["y"])
        if "observed" not in batch:
            return joint
        covariance = decoupled(members.covariance(), batch["observed"] > 0)
        return joint.where(is_complete(batch), joint_nll(masked(batch["y"] - members.loc, batch), covariance))


@register
class NormalizingFlowLoss(NetworkLoss):
    """ℓ = -log p(y | c), for a context c of shape (n, context_dim) and targets y of shape (n, d).

    The flow's parameters belong to the loss, so put `loss.parameters()` in the optimiser. As a method, the
    network gives a location, a scale and a shear before the context, and the flow models what they leave.

    Args:
        flow: Maps a context to a distribution, as zuko's flows do. If it is left out, one is made from `d`
            and the other arguments, which are those of `create_flow_model`.
        d: The number of targets.
        context_dim: The size of a context. A method needs it for a flow of your own too.
        members: For a method, the size of its ensemble: each member gets its own flow.

    Examples:
        >>> loss = NormalizingFlowLoss(create_flow_model(2, context_dim=4))
        >>> round(loss(torch.randn(8, 4), torch.zeros(8, 2)).item(), 3)
        1.838
    """

    objective_type: type[Objective] = FlowObjective

    def __init__(
        self,
        flow: nn.Module | None = None,
        reduction: str = "mean",
        *,
        d: int | None = None,
        context_dim: int = 16,
        flow_type: str = "coupling",
        n_transforms: int | None = None,
        hidden_features: int = 64,
        members: int | None = None,
    ) -> None:
        super().__init__(reduction)
        if flow is None:
            if d is None:
                raise InputError(
                    "Give a flow, such as create_flow_model(d, context_dim), or the number of targets d."
                )
            flow = for_members(
                create_flow_model(d, context_dim, flow_type, n_transforms, hidden_features), members
            )
        self.flow, self.context_dim, self.members = flow, context_dim, members

    def pointwise(self, y_pred: Tensor, target: Tensor) -> Tensor:
        return -self.log_prob(y_pred, target)

    def example_call(self, target: Tensor) -> Call | None:
        return None if self.members else Call(torch.randn(len(target), self.context_dim), target)

    def distribution(self, context: Tensor) -> Distribution:
        """p(· | c), with batch shape (n,) and event shape (d,)."""
        return self.flow(context)

    def log_prob(self, context: Tensor, target: Tensor) -> Tensor:
        """log p(y | c), (n,)."""
        distribution = self.distribution(context)
        same_shape(distribution.batch_shape + distribution.event_shape, target)
        return distribution.log_prob(target)

    def sample(self, context: Tensor, n_samples: int = 1) -> Tensor:
        """Draws, (n_samples, n, d)."""
        return self.distribution(context).sample(torch.Size([n_samples]))

    def cdf(self, context: Tensor, values: Tensor) -> Tensor:
        """P(y ≤ value | c) for one target, exactly: (..., n, 1) to (..., n, 1)."""
        return torch.special.ndtr(self._scalar(context)(values))

    def quantile(self, context: Tensor, levels: Sequence[float] | Tensor) -> Tensor:
        """The exact quantiles of one target, (n, levels, 1)."""
        noise = torch.special.ndtri(torch.as_tensor(levels).to(context)).view(-1, 1, 1)
        return self._scalar(context).inv(noise.expand(-1, len(context), 1)).transpose(0, 1)

    def _scalar(self, context: Tensor) -> Transform:
        distribution = self.flow(context)
        if distribution.event_shape != (1,):
            raise InputError("A flow has exact quantiles for one target only. For several, use `sample`.")
        return distribution.transform

    def n_outputs(self, d: int) -> int:
        return Whitened.size(d) + self.context_dim

    def predict(self, outputs: Tensor) -> Law:
        return FlowLaw(self.flow, outputs, self.flow.get_submodule("base")().event_shape[0])
