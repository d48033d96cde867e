"""Early stopping that ends on the best weights."""

from typing import Any

import torch
from lightning.pytorch import Callback, Trainer
from torch import Tensor

from torchregress.losses.base import Batch
from torchregress.methods.module import RegressionModule


class BestWeights(Callback):
    """Validates after each epoch, and leaves each member with the weights of its own best epoch.

    The starting weights are kept unless an epoch beats them by more than the standard error of the
    difference, since the best of many epochs is otherwise often just the luckiest.

    Args:
        rows: The validation rows. Every process judges all of them, so all agree.
        patience: Training stops after this many epochs in which no member improved.
        separately: Whether all parameters have the members on their first axis.

    Attributes:
        best, best_epoch: Each member's lowest validation loss, and its epoch (-1 for the start).
    """

    def __init__(self, rows: Batch, patience: int, separately: bool) -> None:
        self.rows, self.patience, self.separately = rows, patience, separately
        self.weights: list[Tensor] = []
        self.start = self.best = self.best_epoch = torch.empty(0)

    def on_train_start(self, trainer: Trainer, module: RegressionModule) -> None:  # type: ignore[override]
        self.rows = {name: value.to(module.device) for name, value in self.rows.items()}
        if not self.weights:
            self.weights = [parameter.detach().clone() for parameter in module.parameters()]
            self.start = self._losses(module)
            self.best = self.start.mean(1)
            self.best_epoch = torch.full_like(self.best, -1, dtype=torch.long)

    def on_train_epoch_end(self, trainer: Trainer, module: RegressionModule) -> None:  # type: ignore[override]
        losses = self._losses(module)
        gains = self.start - losses
        sure = gains.mean(1) > gains.std(1).nan_to_num(0) / gains.shape[1] ** 0.5
        better = sure & (losses.mean(1) < self.best)
        self.best = losses.mean(1).where(better, self.best)
        self.best_epoch = self.best_epoch.masked_fill(better, trainer.current_epoch)
        for kept, parameter in zip(self.weights, module.parameters(), strict=True):
            kept.copy_(parameter.detach().where(better.reshape((-1,) + (1,) * (parameter.ndim - 1)), kept))
        module.log("val_loss", losses.mean(), prog_bar=True)
        trainer.should_stop |= trainer.current_epoch - int(self.best_epoch.max()) >= self.patience

    def on_train_end(self, trainer: Trainer, module: RegressionModule) -> None:  # type: ignore[override]
        for kept, parameter in zip(self.weights, module.parameters(), strict=True):
            parameter.data.copy_(kept)

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("weights", "start", "best", "best_epoch")}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        vars(self).update(state_dict)

    @torch.no_grad()
    def _losses(self, module: RegressionModule) -> Tensor:
        module.eval()
        losses = module.row_losses(self.rows, "criterion")
        module.train()
        return losses if self.separately else losses.mean(0, keepdim=True)
