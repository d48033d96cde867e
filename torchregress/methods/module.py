"""The one LightningModule."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn

from torchregress.errors import InputError
from torchregress.losses.base import Batch

ADAMW = partial(torch.optim.AdamW, lr=5e-3, fused=True)


class RegressionModule(LightningModule):
    """Trains backbone → head → loss with a one-cycle schedule and gradients clipped at norm 1.

    A batch is a pair (x, y), for which it minimises `loss(head(backbone(x)), y)`, or a `Batch` from
    `RegressionDataModule`, for which it minimises the mean of the members' `loss.objective`.

    Args:
        optimizer: Makes the optimiser from the parameters. Its learning rate is the schedule's peak.

    Examples:
        >>> from torchregress.losses import GaussianNLLLoss
        >>> module = RegressionModule(torch.nn.Linear(3, 2), GaussianNLLLoss())
        >>> module.training_step((torch.randn(8, 3), torch.randn(8, 1)), 0).shape
        torch.Size([])
    """

    def __init__(
        self,
        backbone: nn.Module,
        loss: nn.Module,
        head: nn.Module | None = None,
        optimizer: Callable[..., torch.optim.Optimizer] = ADAMW,
    ) -> None:
        super().__init__()
        self.backbone, self.head = backbone, head
        self.loss: Any = loss
        self.optimizer = optimizer
        self._losses: list[Tensor] = []

    def forward(self, x: Tensor) -> Tensor:
        outputs = self.backbone(x)
        return outputs if self.head is None else self.head(outputs)

    def training_step(self, batch: Batch | Sequence[Tensor], batch_idx: int) -> Tensor:
        loss = self._mean_loss(batch, "objective")
        # Logging at every step would cost half as much as the step itself.
        self._losses.append(loss.detach())
        return loss

    def validation_step(self, batch: Batch | Sequence[Tensor], batch_idx: int) -> None:
        x = batch["x"] if isinstance(batch, dict) else batch[0]
        self.log("val_loss", self._mean_loss(batch, "criterion"), batch_size=len(x), sync_dist=True)

    def predict_step(self, batch: Batch | Sequence[Tensor] | Tensor, batch_idx: int) -> Tensor:
        if isinstance(batch, dict):
            return self.loss.outputs(self.forward, batch)
        return self(batch if isinstance(batch, Tensor) else batch[0])

    def row_losses(self, batch: Batch, kind: str) -> Tensor:
        """The loss's "objective" or "criterion" for each member and row, times the row's share."""
        device = self.device.type
        if not torch.amp.is_autocast_available(device) or not torch.is_autocast_enabled(device):
            return self._row_losses(self.forward, batch, kind)
        # Mixed precision is for the network alone: scores and log-determinants stay in float32.
        network = torch.autocast(device, torch.get_autocast_dtype(device))(self.forward)
        with torch.autocast(device, enabled=False):
            return self._row_losses(network, batch, kind)

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        nn.utils.clip_grad_norm_(
            [p for group in optimizer.param_groups for p in group["params"]], 1.0, foreach=True
        )

    def on_train_epoch_end(self) -> None:
        loss = self.trainer.strategy.reduce(torch.stack(self._losses).mean())
        self._losses = []
        if not loss.isfinite():
            raise InputError(
                f"The training loss became {loss.item()} in epoch {self.current_epoch}. Look for extreme "
                "values in the data, or lower trainer.learning_rate."
            )
        self.log("train_loss", loss, prog_bar=True)

    def configure_optimizers(self) -> Any:
        optimizer = self.optimizer(self.parameters())
        steps = max(self.trainer.estimated_stepping_batches, 1)
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: one_cycle(step / steps))
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    def _row_losses(self, network: Callable[[Tensor], Tensor], batch: Batch, kind: str) -> Tensor:
        return getattr(self.loss, kind)(self.loss.outputs(network, batch), batch) * batch["share"].T

    def _mean_loss(self, batch: Batch | Sequence[Tensor], kind: str) -> Tensor:
        if isinstance(batch, dict):
            return self.row_losses(batch, kind).mean()
        x, y = batch
        return self.loss(self(x), y)


def one_cycle(progress: float) -> float:
    """The share of the peak learning rate: a short climb, then a straight descent to zero."""
    return max(min(0.04 + 12 * progress, (1 - progress) / 0.92), 0)
