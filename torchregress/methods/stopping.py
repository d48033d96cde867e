"""Early stopping that ends on the best weights."""

from collections.abc import Iterable
from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.utilities import move_data_to_device
from torch import Tensor

from torchregress._utils.batches import Batch
from torchregress.methods.module import RegressionModule


class BestWeights(Callback):
    """Validates after each epoch, and leaves each member with the weights of its own best epoch.

    What it judges and keeps is a running average of the weights over the last twentieth of the steps, which
    is steadier than the weights themselves.

    Args:
        rows: The validation rows, or batches of them in a fixed order. Every process judges all of them, so
            all agree.
        patience: Training stops after this many epochs in which no member improved.
        separately: Whether all parameters have the members on their first axis.
        errors: By how many standard errors an epoch must beat the starting weights, since the best of many
            epochs is often just the luckiest.
        first: The first epoch that is judged.

    Attributes:
        losses, best_epoch: Each member's row losses at its best epoch, and that epoch (-1 for the start).
    """

    def __init__(
        self,
        rows: Batch | Iterable[Batch],
        patience: int,
        separately: bool,
        errors: float = 1.0,
        first: int = 0,
    ) -> None:
        self.rows = [rows] if isinstance(rows, dict) else rows
        self.patience, self.separately = patience, separately
        self.errors, self.first = errors, first
        self.weights: list[Tensor] = []
        self.average: list[Tensor] = []
        self.start = self.losses = self.best_epoch = torch.empty(0)

    def on_train_start(self, trainer: Trainer, module: RegressionModule) -> None:  # type: ignore[override]
        if isinstance(self.rows, list) and len(self.rows) == 1:
            self.rows = move_data_to_device(self.rows, module.device)
        self._live = [parameter.data for parameter in module.parameters() if parameter.requires_grad]
        # Batch statistics belong to the weights that they were taken with.
        for layer in module.modules():
            if layer.training and getattr(layer, "track_running_stats", False):
                self._live += [layer.get_buffer("running_mean"), layer.get_buffer("running_var")]
        self._rate = min(20 / trainer.estimated_stepping_batches, 1)
        if not self.weights:
            self.weights, self.average = ([live.clone() for live in self._live] for _ in range(2))
            self.start = self.losses = self._judge(module)
            self.best_epoch = torch.full((len(self.start),), -1)
        self.load_state_dict(move_data_to_device(self.state_dict(), module.device))

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:  # type: ignore[override]
        torch._foreach_lerp_(self.average, self._live, max(self._rate, 4 / (trainer.global_step + 3)))

    def on_train_epoch_end(self, trainer: Trainer, module: RegressionModule) -> None:  # type: ignore[override]
        if trainer.current_epoch < self.first:
            return
        losses = self._judge(module)
        better = surely_lower(losses, self.start, self.errors) & (losses.mean(1) < self.losses.mean(1))
        self.losses = losses.where(better[:, None], self.losses)
        self.best_epoch = self.best_epoch.masked_fill(better, trainer.current_epoch)
        for kept, average in zip(self.weights, self.average, strict=True):
            kept.copy_(average.where(better.reshape((-1,) + (1,) * (kept.ndim - 1)), kept))
        module.log("val_loss", losses.mean(), prog_bar=True)
        trainer.should_stop |= trainer.current_epoch - int(self.best_epoch.max()) >= self.patience

    def on_train_end(self, trainer: Trainer, module: RegressionModule) -> None:  # type: ignore[override]
        torch._foreach_copy_(self._live, self.weights)

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("weights", "average", "start", "losses", "best_epoch")}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        vars(self).update(state_dict)

    @torch.no_grad()
    def _judge(self, module: RegressionModule) -> Tensor:
        current = [live.clone() for live in self._live]
        torch._foreach_copy_(self._live, self.average)
        batches = (move_data_to_device(batch, module.device) for batch in self.rows)
        module.eval()
        losses = torch.cat([module.row_losses(batch, "validation_loss") for batch in batches], 1)
        module.train()
        torch._foreach_copy_(self._live, current)
        return losses if self.separately else losses.mean(0, keepdim=True)


def surely_lower(losses: Tensor, others: Tensor, errors: float = 1.0) -> Tensor:
    """Whether the mean of `losses`, (..., n), is below that of `others` by that many standard errors."""
    gains = others - losses
    return gains.mean(-1) > errors * gains.std(-1, correction=0) / gains.shape[-1] ** 0.5
