"""The one LightningModule."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.callbacks import Timer
from torch import Tensor, nn

from torchregress._utils.batches import Batch
from torchregress._utils.errors import InputError
from torchregress._utils.precision import autocast_devices, full_precision, promoted
from torchregress.losses import Objective
from torchregress.losses.base import Loss

if TYPE_CHECKING:
    from torchregress.methods.method_module import MethodModule

Scheduler = Callable[[torch.optim.Optimizer], Any] | Literal["one_cycle"] | None

ADAMW = partial(torch.optim.AdamW, lr=5e-3, fused=True)
MAX_GRADIENT_NORM = 1.0

CLIMB = 0.08
"""The part of a cycle over which the learning rate rises to its peak."""

WARMUP_STEPS = 50
PEAK_STEPS = 1000
"""Where the number of steps is unknown: how long the learning rate climbs, and when it starts to fall."""

COOLDOWN = 0.2
"""The last part of `max_time`, over which the learning rate falls to zero."""


class RegressionModule(LightningModule):
    """Trains backbone → head → loss with a one-cycle schedule and clipped gradients.

    A batch is a pair (x, y), or a dict of "x", "y" and optionally "weight", for which it minimises
    `loss(head(backbone(x)), y)`. For a `Batch` from `RegressionDataModule` it minimises the mean of the
    members' `loss.objective`.

    Gradients are clipped at norm 1, unless the Trainer has a `gradient_clip_val`, where 0 means no clipping.
    A stream's cycle is planned from the length of its past epochs. While no end is known, the learning rate
    warms up, holds, and then falls as 1 / √step. It also falls to zero over the last fifth of `max_time`.

    Args:
        optimizer: Makes the optimiser from the parameters. Its learning rate is the schedule's peak.
        scheduler: "one_cycle", None for a constant rate, or a function from the optimiser to a scheduler,
            which steps after each epoch, or to Lightning's dict for one.

    Examples:
        >>> from torchregress.losses import GaussianNLLLoss
        >>> module = RegressionModule(torch.nn.Linear(3, 2), GaussianNLLLoss())
        >>> module.training_step((torch.randn(8, 3), torch.randn(8, 1)), 0).shape
        torch.Size([])
        >>> module.prediction(torch.randn(8, 3)).stddev.shape
        torch.Size([8, 1])
    """

    def __init__(
        self,
        backbone: nn.Module,
        loss: nn.Module,
        head: nn.Module | None = None,
        optimizer: Callable[..., torch.optim.Optimizer] = ADAMW,
        scheduler: Scheduler = "one_cycle",
    ) -> None:
        super().__init__()
        self.backbone, self.head = backbone, head
        self.loss: Any = loss
        self.configure(optimizer, scheduler)

    def configure(self, optimizer: Callable[..., torch.optim.Optimizer], scheduler: Scheduler) -> None:
        """Set what `configure_optimizers` makes."""
        if scheduler not in (None, "one_cycle") and not callable(scheduler):
            raise InputError(f"scheduler must be one_cycle, null, or what makes one, not {scheduler!r}.")
        self.optimizer, self.scheduler = optimizer, scheduler
        self._total: Tensor | float = 0.0
        self._batches = 0
        self._stream_steps = math.inf

    @staticmethod
    def from_method(method: str = "mdn", **arguments: Any) -> "MethodModule":
        """Any method as a LightningModule for a Trainer of your own. The arguments are `MethodModule`'s."""
        from torchregress.methods.method_module import MethodModule

        return MethodModule(method, **arguments)

    @classmethod
    def load_from_checkpoint(cls, checkpoint_path: Any, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        """Lightning's own, which without a `loss` opens the checkpoint of a module made by `from_method`."""
        if cls is RegressionModule and ("loss" not in kwargs or _is_method(checkpoint_path)):
            from torchregress.methods.method_module import MethodModule

            return MethodModule.load_from_checkpoint(checkpoint_path, *args, **kwargs)
        return super().load_from_checkpoint(checkpoint_path, *args, **kwargs)

    def forward(self, x: Tensor) -> Tensor:
        outputs = self.backbone(x)
        return outputs if self.head is None else self.head(outputs)

    def prediction(self, x: Tensor) -> Any:
        """The outputs as the loss's `prediction` reads them, which is what the callbacks calibrate."""
        return self.loss.prediction(self(x)) if isinstance(self.loss, Loss) else self(x)

    def prediction_and_target(self, batch: Batch | Sequence[Tensor]) -> tuple[Any, Tensor]:
        """The default `predict` of the callbacks."""
        if not _has_members(batch):
            x, y, _ = self._unpacked(batch if isinstance(batch, Mapping) else batch[:2])
            return self.prediction(x), y
        assert isinstance(batch, dict)
        if "lower" in batch:
            raise InputError(
                "The callbacks take no censored rows. Call the calibrator with lower= and upper=."
            )
        network = self._network()
        with full_precision():
            return self.loss.predict(Objective.of(self.loss).outputs(network, batch, self.head)), batch["y"]

    def training_step(self, batch: Batch | Sequence[Tensor], batch_idx: int) -> Tensor:
        loss = self._mean_loss(batch, "training_loss")
        # Logging at every step would cost half as much as the step itself.
        self._total = self._total + promoted(loss.detach())
        self._batches += 1
        return loss

    def validation_step(self, batch: Batch | Sequence[Tensor], batch_idx: int) -> None:
        x = batch["x"] if isinstance(batch, Mapping) else batch[0]
        self.log("val_loss", self._mean_loss(batch, "validation_loss"), batch_size=len(x), sync_dist=True)

    def predict_step(self, batch: Batch | Sequence[Tensor] | Tensor, batch_idx: int) -> Tensor:
        if not isinstance(batch, Mapping):
            return self(batch if isinstance(batch, Tensor) else batch[0])
        if not isinstance(self.loss, Loss):
            return self(batch["x"])
        network = self._network()
        with full_precision():
            return Objective.of(self.loss).outputs(network, batch, self.head)

    def row_losses(self, batch: Batch, kind: str) -> Tensor:
        """The loss's "training_loss" or "validation_loss" for each member and row, times the row's share."""
        network = self._network()
        with full_precision():
            return (
                getattr(Objective.of(self.loss), kind)(
                    Objective.of(self.loss).outputs(network, batch, self.head), batch
                )
                * batch["member_weight"].T
            )

    def configure_gradient_clipping(
        self,
        optimizer: torch.optim.Optimizer,
        gradient_clip_val: float | None = None,
        gradient_clip_algorithm: str | None = None,
    ) -> None:
        limit = MAX_GRADIENT_NORM if gradient_clip_val is None else gradient_clip_val
        if limit <= 0:
            return
        scaler = getattr(self.trainer.precision_plugin, "scaler", None)
        # Under "16-mixed", Lightning leaves a fused optimiser's gradients scaled, and will not clip them.
        if scaler is not None and getattr(optimizer, "_step_supports_amp_scaling", False):
            scaler.unscale_(optimizer)
        parameters = [p for group in optimizer.param_groups for p in group["params"]]
        if gradient_clip_algorithm == "value":
            nn.utils.clip_grad_value_(parameters, limit)
        else:
            nn.utils.clip_grad_norm_(parameters, limit)

    def on_train_epoch_start(self) -> None:
        epochs = self.trainer.max_epochs or 0
        if epochs > 0 and self.current_epoch and self.global_step:
            self._stream_steps = epochs * self.global_step / self.current_epoch

    def on_train_epoch_end(self) -> None:
        if not self._batches:
            return
        loss = self.trainer.strategy.reduce(self._total / self._batches)
        self._total, self._batches = 0.0, 0
        if not loss.isfinite():
            raise InputError(
                f"The training loss became {loss.item()} in epoch {self.current_epoch}. Look for extreme "
                "values in the data, or lower trainer.learning_rate."
            )
        self.log("train_loss", loss, prog_bar=True)

    def configure_optimizers(self) -> Any:
        optimizer = self.optimizer([each for each in self.parameters() if each.requires_grad])
        if self.scheduler is None:
            return optimizer
        if callable(self.scheduler):
            made = self.scheduler(optimizer)
            settings = made if isinstance(made, dict) else {"scheduler": made}
            return {"optimizer": optimizer, "lr_scheduler": {"monitor": "val_loss"} | settings}
        self._stream_steps = math.inf
        # Lightning's estimate is -1 for a stream, and infinite for max_epochs=-1.
        estimate = self.trainer.estimated_stepping_batches
        planned = math.inf if estimate < 0 else max(estimate, 1)
        endless = self.trainer.max_epochs == -1
        is_known = math.isfinite(planned) and (endless or math.isfinite(self.trainer.num_training_batches))
        timers = [each for each in self.trainer.callbacks if isinstance(each, Timer)]  # type: ignore[attr-defined]

        def factor(step: int) -> float:
            rate = (
                one_cycle(step / planned) if is_known else open_ended(step, min(planned, self._stream_steps))
            )
            return rate * math.prod(self._cooldown(timer) for timer in timers)

        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, factor)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    def _cooldown(self, timer: Timer) -> float:
        remaining = timer.time_remaining()
        if remaining is None:
            return 1.0
        left = remaining / max(remaining + timer.time_elapsed(), 1e-9)
        # The processes' clocks differ, and their weights must not.
        return self.trainer.strategy.broadcast(min(max(left / COOLDOWN, 0.0), 1.0))

    def _network(self) -> Callable[[Tensor], Tensor]:
        """The backbone in the present precision, for use under `full_precision`, with outputs in float32."""
        forward: Callable = self.backbone
        for device in autocast_devices():
            forward = torch.autocast(device, torch.get_autocast_dtype(device))(forward)
        return lambda x: promoted(forward(x))

    def _unpacked(self, batch: Batch | Sequence[Tensor]) -> tuple[Tensor, Tensor, Tensor | None]:
        """x, y and the rows' weights."""
        if not isinstance(batch, Mapping):
            x, y = batch
            return x, y, None
        unused = batch.keys() & getattr(self.loss, "roles", ())
        if unused or not {"x", "y"} <= batch.keys():
            raise InputError(
                f"A dict batch takes 'x', 'y' and optionally 'weight', but this one has {list(batch)}. "
                "Roles such as exposure need the batches of RegressionDataModule."
            )
        return batch["x"], batch["y"], batch.get("weight")

    def _mean_loss(self, batch: Batch | Sequence[Tensor], kind: str) -> Tensor:
        if _has_members(batch):
            return self.row_losses(batch, kind).mean()  # type: ignore[arg-type]
        x, y, weights = self._unpacked(batch)
        return self.loss(self(x), y) if weights is None else self.loss(self(x), y, weights=weights)


def _is_method(path: Any) -> bool:
    return "_extra_state" in torch.load(path, map_location="meta", weights_only=True)["state_dict"]


def _has_members(batch: Batch | Sequence[Tensor]) -> bool:
    return isinstance(batch, Mapping) and "member_weight" in batch


def one_cycle(progress: float) -> float:
    """The fraction of the peak learning rate: a short climb, then a straight descent to zero."""
    return max(min(0.04 + 12 * progress, (1 - progress) / (1 - CLIMB)), 0)


def open_ended(step: int, steps: float) -> float:
    """The fraction of the peak learning rate, where the number of steps is an estimate, or infinite."""
    if math.isinf(steps):
        return min((step + 1) / WARMUP_STEPS, 1, math.sqrt(PEAK_STEPS / (step + 1)))
    return max(min((step + 1) / min(WARMUP_STEPS, steps * CLIMB), 1, (1 - step / steps) / (1 - CLIMB)), 0)
