"""What every loss shares: masks, weights, reductions, and the hooks that make it a method."""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.distributions import Distribution, constraints

from torchregress.distributions.ensemble import Ensemble
from torchregress.errors import InputError, unknown
from torchregress.predictions import Point, Prediction
from torchregress.regression import ridge

Batch = dict[str, Tensor]
"""Rows in training units: `x` (n, p) and `y` (n, d), and where given `weight` (n,), `exposure` (n,),
`x_error` (n, p), `propensity` (n,), and `lower` and `upper` (n, d), which are equal where y was seen."""


class Loss(nn.Module):
    """A loss for anyone's loop, called as `loss(y_pred, target, mask=None, weights=None)`.

    The mean is Σ w ℓ / Σ w over the entries whose mask is true. A subclass defines `pointwise`. The other
    hooks say how it trains and predicts as a method; their defaults suit a point prediction.

    Args:
        reduction: "mean", "sum", or "none", which leaves 0 at masked entries.

    Attributes:
        registry: Every subclass by name. Configs and saved models can name these and nothing else.
        support: The targets that it accepts. Real ones are centred and scaled before training, positive
            ones only scaled, and whole numbers left alone.
        roles: The optional entries of a `Batch` that it reads, besides `weight`.
    """

    registry: ClassVar[dict[str, type["Loss"]]] = {}
    support: constraints.Constraint = constraints.real
    roles: frozenset[str] = frozenset()

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        Loss.registry[cls.__name__] = cls

    def __init__(self, reduction: str = "mean") -> None:
        super().__init__()
        if reduction not in (known := ("mean", "sum", "none")):
            raise unknown("reduction", reduction, known)
        self.reduction = reduction

    def forward(
        self, y_pred: Any, target: Tensor, mask: Tensor | None = None, weights: Tensor | None = None
    ) -> Tensor:
        return self.reduce(self.pointwise(y_pred, target), mask, weights)

    def pointwise(self, y_pred: Any, target: Tensor) -> Tensor:
        """The loss of each entry, (..., n, d), or of each row, (..., n), for a joint density."""
        raise NotImplementedError

    def reduce(self, values: Tensor, mask: Tensor | None = None, weights: Tensor | None = None) -> Tensor:
        """Mask, weight and reduce the losses of entries or rows."""
        if weights is not None:
            if weights.shape not in (values.shape, values.shape[:1]):
                raise InputError(f"Weights of shape {tuple(weights.shape)} do not fit {tuple(values.shape)}.")
            weights = weights.reshape(weights.shape + (1,) * (values.ndim - weights.ndim)).expand_as(values)
            values = values * weights
        if mask is not None:
            values = values.where(mask, 0)
            weights = mask if weights is None else weights * mask
        if self.reduction != "mean":
            return values.sum() if self.reduction == "sum" else values
        return values.mean() if weights is None else values.sum() / weights.sum().clamp(min=1e-30)

    def n_outputs(self, d: int) -> int:
        """How many raw outputs a network must give for each row with `d` targets."""
        return d

    def n_locations(self, d: int) -> int:
        """How many leading outputs are locations or quantiles.

        Constraint heads act on these alone, and a linear model holds the others constant.
        """
        return d

    def start(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """A first linear model of the training rows: slopes (p, n_locations) and intercepts (n_outputs,).

        Training refines it on `objective` before the network starts from zero on top of it. This is also
        the place to fit what the loss keeps in buffers, such as a robust scale.
        """
        slopes, intercepts, _ = ridge(batch["x"], batch["y"], batch.get("weight"))
        d = len(intercepts)
        return slopes, nn.functional.pad(intercepts, (0, self.n_outputs(d) - d))

    def outputs(self, network: Callable[[Tensor], Tensor], batch: Batch) -> Tensor:
        """Run the network, in training and in prediction: (members, n, outputs).

        The network takes (n, p) or (members, n, p). Override this to add an offset or to differentiate it.
        """
        return network(batch["x"])

    def objective(self, outputs: Tensor, batch: Batch) -> Tensor:
        """What training minimises for each member and row, before row weights: (members, n)."""
        y = batch["y"].expand(*outputs.shape[:-1], -1)
        return self.pointwise(outputs, y).reshape(*outputs.shape[:-1], -1).sum(-1)

    def criterion(self, outputs: Tensor, batch: Batch) -> Tensor:
        """What validation judges, shaped like `objective`."""
        return self.objective(outputs, batch)

    def finish(self, outputs: Tensor, batch: Batch) -> None:
        """Fit what needs the trained network's outputs on the training rows, such as a dispersion."""

    def predict(self, outputs: Tensor) -> Prediction:
        """Pool the members' outputs, (members, n, outputs), into one prediction in training units."""
        return Point(outputs.mean(0))


class Likelihood(Loss):
    """The loss -log p(target), for a subclass that defines `distribution` and `n_outputs`."""

    def distribution(self, outputs: Tensor) -> Distribution:
        """Each target's own distribution, with a `cdf`: batch shape (..., n, d) from (..., n, outputs)."""
        raise NotImplementedError

    def pointwise(self, y_pred: Any, target: Tensor) -> Tensor:
        law = self.distribution(y_pred)
        same_shape(law.batch_shape, target)
        return -law.log_prob(target)

    def predict(self, outputs: Tensor) -> Prediction:
        return Ensemble(self.distribution, outputs)


def same_shape(predicted: torch.Size, target: Tensor) -> None:
    """Refuse shapes that would broadcast, since (n,) against (n, 1) silently compares all pairs of rows."""
    if predicted != target.shape:
        raise InputError(
            f"The prediction has shape {tuple(predicted)} but the target {tuple(target.shape)}. "
            "Reshape one of them so that they agree."
        )
