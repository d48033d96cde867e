"""How a loss is trained as a method: its warm start, what is minimised, and what is fitted afterwards."""

from collections.abc import Callable
from typing import TYPE_CHECKING, ClassVar

import torch
from torch import Tensor, nn

from torchregress._utils.batches import Batch, is_complete
from torchregress._utils.linalg import ridge

if TYPE_CHECKING:
    from torchregress.losses.base import Loss

Network = Callable[[Tensor], Tensor]


class Objective:
    """The steps by which a loss trains a network, which it names in its attribute `objective_type`.

    An objective has no state: what it fits goes into the loss's buffers, and is saved with them. A trainer
    calls `screen` and `start` once, `outputs` and `training_loss` at each step, and `finish` whenever the
    model must be ready to predict. The defaults minimise the loss's `pointwise` from a ridge regression.

    Batches are in training units, and hold `x`, `y` of shape (n, d), and the loss's `roles`.

    Args:
        loss: The loss to train.

    Attributes:
        stackable: Whether other learners may correct its locations, through `location` and `relocated`.
        is_mixture: Whether `location` is a mixture's mean, which `relocated` can also move by `reweighting`.
        masks: Whether `training_loss` ignores the targets that a batch marks as not `observed`. If not, only
            complete rows train. A subclass that overrides that method has to declare this anew.

    Examples:
        >>> import torch
        >>> from torchregress.losses import MSELoss
        >>> objective, batch = Objective.of(MSELoss()), {"x": torch.ones(2, 1), "y": torch.zeros(2, 1)}
        >>> objective.training_loss(objective.outputs(lambda x: 3 * x[None], batch), batch)
        tensor([[9., 9.]])
    """

    stackable: ClassVar[bool] = True
    is_mixture: ClassVar[bool] = False
    masks: ClassVar[bool] = True

    def __init_subclass__(cls) -> None:
        if "training_loss" in vars(cls) and "masks" not in vars(cls):
            cls.masks = False

    def __init__(self, loss: "Loss") -> None:
        self.loss = loss

    @staticmethod
    def of(loss: "Loss") -> "Objective":
        """The objective that `loss` offers."""
        return loss.objective_type(loss)

    def screen(self, batch: Batch) -> Batch:
        """The rows that the linear model is fitted to. A network still trains on all of them."""
        return batch

    def start(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Fit a first linear model, and what the loss needs before training, such as a robust scale.

        Args:
            batch: The training rows. `x` is (n, p), or one column of zeros if the inputs are not a table.

        Returns:
            The slopes, (p, n_locations), and the intercepts, (n_outputs,).
        """
        slopes, intercepts, _ = least_squares(batch, batch["y"])
        d = len(intercepts)
        repeats = self.loss.n_locations(d) // d
        return slopes.repeat(1, repeats), self.padded(intercepts.repeat(repeats), d)

    def outputs(self, network: Network, batch: Batch, head: Network | None = None) -> Tensor:
        """Run the network, in training and in prediction. Override this to add an offset, for example.

        Args:
            network: Maps `batch["x"]`, which may be images or tokens, to (members, n, n_outputs).
            batch: The rows, which have no targets in prediction.
            head: A constraint on the network's outputs.

        Returns:
            What the other steps and the loss's `predict` take, (members, n, outputs).
        """
        outputs = network(batch["x"])
        return outputs if head is None else head(outputs)

    def training_loss(self, outputs: Tensor, batch: Batch) -> Tensor:
        """What training minimises for each member and row, before the rows' weights: (members, n)."""
        y = batch["y"].expand(*outputs.shape[:-1], -1)
        values = self.loss.pointwise(outputs, y)
        if "observed" in batch and values.shape != y.shape:
            # A loss of all targets together can score complete rows only.
            return values.reshape(*outputs.shape[:-1], -1).sum(-1).where(is_complete(batch), 0)
        return masked(values, batch).reshape(*outputs.shape[:-1], -1).sum(-1)

    def validation_loss(self, outputs: Tensor, batch: Batch) -> Tensor:
        """What chooses the best epoch, (members, n)."""
        return self.training_loss(outputs, batch)

    def finish(self, outputs: Tensor, batch: Batch) -> None:
        """Fit what only prediction needs, such as a dispersion, to the outputs on the training rows.

        It is also called at checkpoints. So its result must not depend on an earlier call, and must change
        neither `training_loss` nor `validation_loss`.
        """

    def widest(self, outputs: Tensor, batch: Batch) -> Tensor:
        """The limits for `narrowed`, (d,), from the outputs on the training rows."""
        return torch.full_like(batch["y"][0], torch.inf)

    def narrowed(self, outputs: Tensor, widest: Tensor) -> Tensor:
        """The outputs of a new row, whose widths may multiply to far more than any training row's did."""
        return outputs

    def location(self, outputs: Tensor, ends: Tensor) -> Tensor:
        """The mean of each target's locations, (members, n, d), within `ends`, (2, d)."""
        d = ends.shape[1]
        return outputs[..., : self.loss.n_locations(d)].unflatten(-1, (-1, d)).mean(-2).clamp(*ends)

    def centred(self, outputs: Tensor, location: Tensor) -> Tensor:
        """The outputs, with `location`, (members, n, d), taken from each target's locations."""
        d = location.shape[-1]
        repeated = location.repeat(1, 1, self.loss.n_locations(d) // d)
        return outputs - nn.functional.pad(repeated, (0, outputs.shape[-1] - repeated.shape[-1]))

    def relocated(
        self, outputs: Tensor, location: Tensor, ends: Tensor, reweighting: Tensor | float = 0.0
    ) -> Tensor:
        """Outputs like these whose `location` is the given one.

        Args:
            reweighting: From 0 to 1, how far a mixture gets there by changing its components' weights.
        """
        return self.centred(outputs, self.location(outputs, ends) - location)

    def effects(self, slopes: Tensor, intercepts: Tensor) -> tuple[Tensor, Tensor]:
        """The coefficients of a linear model's prediction, from those of its locations."""
        return slopes, intercepts

    def padded(self, intercepts: Tensor, d: int) -> Tensor:
        """The leading intercepts for `d` targets, followed by zeros for the other outputs."""
        return nn.functional.pad(intercepts, (0, self.loss.n_outputs(d) - len(intercepts)))


def average(values: Tensor, batch: Batch) -> Tensor:
    """The mean over the rows of `values`, (n, d), under the batch's weights."""
    if "weight" not in batch:
        return values.mean(0)
    return (batch["weight"] / batch["weight"].sum()).to(values) @ values


def masked(values: Tensor, batch: Batch, fill: float = 0.0) -> Tensor:
    """Values for each target, (..., n, d), with `fill` where the batch lacks that target."""
    return values.where(batch["observed"] > 0, fill) if "observed" in batch else values


def least_squares(batch: Batch, y: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The slopes (p, d), intercepts (d,) and residuals (n, d) of a ridge regression of `y` on the batch."""
    slopes, intercepts, _ = ridge(batch["x"], y, batch.get("weight"))
    return slopes, intercepts, y - batch["x"] @ slopes - intercepts
