"""Running a user's module over held-out rows, each exactly once, without disturbing training."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
import torch.distributed as dist
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.plugins import Precision
from lightning_utilities.core.apply_func import apply_to_collection
from torch import Tensor

from torchregress._utils.errors import InputError, require_known
from torchregress._utils.internals import attached_trainer, transfer_batch
from torchregress._utils.loaders import shard
from torchregress._utils.precision import HALF, portable
from torchregress.calibration import Calibrator

Predict = Callable[[Any, Any], tuple]
"""(module, batch) to (prediction, target), and optionally a dict of `mask`, `groups`, `weights` and `x`."""


@dataclass
class Predicted:
    """One batch's prediction, target and further arguments of `calibrate`."""

    y_pred: Any
    target: Tensor
    extras: dict[str, Any]

    def pick(self, *names: str) -> dict[str, Any]:
        return {name: self.extras[name] for name in names if name in self.extras}

    def scored(self, calibrator: Calibrator) -> dict[str, np.ndarray]:
        """The arguments of `calibrate_scores`, on the CPU."""
        scores, mask = calibrator.row_scores(self.y_pred, self.target, **self.pick("mask", "x"))
        columns = {"scores": scores.double(), "mask": mask} | self.pick("groups", "weights")
        return {
            name: np.asarray(portable(v).cpu() if isinstance(v, Tensor) else v) for name, v in columns.items()
        }


class HeldOut(Callback):
    """A callback that predicts the rows of its own data loader, which several processes share out.

    Attributes:
        order: Whether its hooks run before (-1) or after (1) those of other callbacks. Checkpoints stay last.
    """

    order: ClassVar[int] = 0

    def __init__(self, dataloader: Iterable, predict: Predict | None = None) -> None:
        if isinstance(dataloader, Iterator):
            raise InputError(
                "The held-out rows are read many times, so pass a DataLoader or a list of batches."
            )
        self.dataloader, self.predict = dataloader, predict or _default

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        trainer.callbacks = sorted(trainer.callbacks, key=_turn)  # type: ignore[attr-defined]

    def predictions(self, module: LightningModule) -> Iterator[Predicted]:
        """This process's batches. Call it under `evaluating`."""
        for batch in shard(self.dataloader, *_position(module)):
            y_pred, target, *rest = self._step(module, batch)
            extras = rest[0] if rest else {}
            require_known("entry from predict", extras, ("mask", "groups", "weights", "x"))
            yield Predicted(y_pred, _as_loaded(target, batch), extras)

    def _step(self, module: LightningModule, batch: Any) -> tuple:
        """`predict`, on the device and in the precision of the Trainer's own steps."""
        trainer = attached_trainer(module)
        precision = Precision() if trainer is None else trainer.precision_plugin
        batch = transfer_batch(module, precision.convert_input(batch))
        with precision.forward_context():
            return self.predict(module, batch)


@contextmanager
def evaluating(module: LightningModule) -> Iterator[None]:
    """Evaluation mode without gradients. Every layer's mode and the random state are put back afterwards."""
    modes = {layer: layer.training for layer in module.modules()}
    devices = [module.device] if module.device.type == "cuda" else []
    with torch.random.fork_rng(devices), torch.inference_mode(False), torch.no_grad():
        try:
            module.eval()
            yield
        finally:
            for layer, training in modes.items():
                layer.training = training


def gathered(module: LightningModule, batches: list[dict[str, np.ndarray]]) -> dict[str, np.ndarray]:
    """The columns of every process's batches, joined. All processes must call it."""
    by_process: list[Any] = [batches] * _position(module)[1]
    if len(by_process) > 1:
        dist.all_gather_object(by_process, batches)
    batches = [batch for own in by_process for batch in own]
    if not batches:
        raise InputError("The held-out data loader gave no rows.")
    return {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}


def fit(calibrator: Calibrator, columns: dict[str, Any]) -> None:
    """Calibrate on what `Predicted.scored` gave."""
    tensors = {
        name: torch.as_tensor(columns[name], device=calibrator.scores.device) for name in ("scores", "mask")
    }
    calibrator.calibrate_scores(**columns | tensors)


def _turn(callback: Callback) -> tuple[bool, int]:
    return isinstance(callback, Checkpoint), callback.order if isinstance(callback, HeldOut) else 0


def _default(module: Any, batch: Any) -> tuple:
    if hasattr(module, "prediction_and_target"):
        return module.prediction_and_target(batch)
    if isinstance(batch, Mapping) and {"x", "y"} <= batch.keys():
        return module(batch["x"]), batch["y"]
    if isinstance(batch, Sequence) and len(batch) >= 2:
        return module(batch[0]), batch[1]
    found = f"has the keys {list(batch)}" if isinstance(batch, Mapping) else f"is a {type(batch).__name__}"
    raise InputError(
        f"A held-out batch must be a pair (x, y), or a dict with 'x' and 'y', but this one {found}. "
        "Give the callback predict=, a function from (module, batch) to the prediction and the target."
    )


def _as_loaded(target: Any, batch: Any) -> Any:
    """The loader's own target, if "bf16-true" or "16-true" rounded it along with the rest of the batch."""
    if not isinstance(target, Tensor) or target.dtype not in HALF:
        return target
    loaded: list[Tensor] = []
    apply_to_collection(batch, Tensor, loaded.append, allow_frozen=True)
    for each in loaded:
        if each.numel() == target.numel() and each.is_floating_point():
            candidate = each.reshape(target.shape)
            if candidate.to(target).allclose(target, rtol=0, atol=0, equal_nan=True):
                return candidate.float().to(target.device)
    return target


def _position(module: LightningModule) -> tuple[int, int]:
    """This process's rank, and how many processes there are."""
    if attached_trainer(module) is None or not (dist.is_available() and dist.is_initialized()):
        return 0, 1
    return module.trainer.global_rank, module.trainer.world_size
