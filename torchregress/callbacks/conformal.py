"""Conformal calibration that follows a module's weights."""

import copy
import os
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor

from torchregress._utils.errors import InputError
from torchregress._utils.internals import attached_trainer
from torchregress.calibration import Calibrator
from torchregress.callbacks import checkpoints
from torchregress.callbacks.held_out import HeldOut, Predict, evaluating, fit, gathered


class ConformalCalibration(HeldOut):
    """Keeps a calibrator fitted to a module's weights, and stores it in every full checkpoint.

    After `fit`, and during and after `validate`, `test` and `predict`, `calibrator` belongs to the weights
    that the module then has. Each checkpoint gets the calibration of its own weights, which `load` returns.
    The rows are predicted in the Trainer's precision, and the calibration holds for that precision.

    Args:
        calibrator: For example `SplitConformal(alpha=0.1)`.
        dataloader: Rows used for nothing else: not training, early stopping, or choosing a checkpoint.
        predict: Maps (module, batch) to the prediction and the target, and optionally a dict of `mask`,
            `groups`, `weights` and `x`. The default is the module's own `prediction_and_target(batch)` if it
            has one, and otherwise `(module(x), y)`, from a pair or from a dict with the keys "x" and "y".
        name: Tells several of these callbacks apart in a checkpoint.

    Examples:
        >>> from torchregress.calibration import SplitConformal
        >>> batches = [(torch.zeros(19), torch.arange(1.0, 20.0))]
        >>> callback = ConformalCalibration(SplitConformal(0.1), batches, lambda module, batch: batch)
        >>> callback.calibrate(LightningModule()).q_hat.item()
        18.0
    """

    # Weight averaging swaps the module's weights and rewrites a checkpoint's, so calibration comes after it.
    order = 1

    def __init__(
        self,
        calibrator: Calibrator,
        dataloader: Iterable,
        predict: Predict | None = None,
        name: str = "conformal",
    ) -> None:
        super().__init__(dataloader, predict)
        self.calibrator, self.name = calibrator, name
        self._fitted_to: tuple[str, ...] | None = None

    @staticmethod
    def load(
        path: str | os.PathLike[str] | Mapping[str, Any],
        calibrator: Calibrator | None = None,
        name: str = "conformal",
        *,
        weights_only: bool = True,
    ) -> Calibrator:
        """The calibrator of a checkpoint's weights, on the CPU.

        Args:
            path: A checkpoint's file, or the dict that was loaded from it.
            calibrator: An instance to load into, for one that was built with a function or a loss. If that
                loss has other weights than the checkpoint's, the calibrator gets a copy with the right ones.
            weights_only: Whether to skip the file's Python objects, such as a config among the
                hyperparameters. False unpickles them, which can run code.
        """
        if isinstance(path, Mapping):
            return checkpoints.restore(path, calibrator, name, "the checkpoint")
        return checkpoints.restore(checkpoints.read(path, weights_only), calibrator, name, str(path))

    def calibrate(self, module: LightningModule) -> Calibrator:
        """Fit the calibrator to the module's present weights. Under DDP, every process must call it."""
        _share_buffers(module)
        fit(self.calibrator, self._scores(module))
        self._fitted_to = self._conditions(module)
        return self.calibrator

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        callbacks = trainer.callbacks  # type: ignore[attr-defined]
        if sum(isinstance(each, ConformalCalibration) and each.name == self.name for each in callbacks) > 1:
            raise InputError(
                "Give each ConformalCalibration its own name=, so that checkpoints keep them apart."
            )
        if stage == "fit" and any(getattr(each, "save_weights_only", False) for each in callbacks):
            warnings.warn("Checkpoints saved with save_weights_only=True carry no calibration.", stacklevel=1)
        super().setup(trainer, pl_module, stage)

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        before, known = copy.deepcopy(self.calibrator.state_dict()), self._fitted_to
        with _holding(pl_module, checkpoint["state_dict"]), _on_device(trainer, pl_module):
            _share_buffers(pl_module)
            conditions = self._conditions(pl_module)
            if (conditions == known and self.calibrator.calibrated) or self._attempt(pl_module):
                checkpoints.store(checkpoint, self.calibrator, self.name, weights=conditions[0])
        # After training, a checkpoint's weights may not be the module's, which the calibrator stays with.
        if trainer.state.finished and known is not None:
            self.calibrator.load_state_dict(before)
        else:
            self._fitted_to = conditions

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Only now have all the hooks that restore or average weights run.
        with _on_device(trainer, pl_module):
            self._follow(pl_module)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn != "fit":
            self._follow(pl_module)

    def on_validation_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Averaged weights are in the module from here to the end of the epoch.
        self.on_validation_start(trainer, pl_module)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.on_validation_start(trainer, pl_module)

    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._follow(pl_module)

    def on_predict_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._follow(pl_module)

    def _follow(self, module: LightningModule) -> None:
        _share_buffers(module)
        if not self.calibrator.calibrated or self._fitted_to != self._conditions(module):
            self.calibrate(module)

    def _scores(self, module: LightningModule) -> dict[str, Any]:
        self.calibrator.reset()
        with evaluating(module):
            return gathered(module, [batch.scored(self.calibrator) for batch in self.predictions(module)])

    def _attempt(self, module: LightningModule) -> bool:
        """Calibrate, unless the scores are unusable: diverged weights must not prevent a save."""
        columns = self._scores(module)
        try:
            fit(self.calibrator, columns)
        except InputError as error:
            warnings.warn(f"This checkpoint carries no calibration. {error}", stacklevel=1)
            return False
        return True

    def _conditions(self, module: LightningModule) -> tuple[str, ...]:
        """What the scores depend on: digests of the weights, the module's first, and their arithmetic."""
        networks = [module, *checkpoints.borrowed(self.calibrator).values()]
        trainer = attached_trainer(module)
        precision = "" if trainer is None else str(trainer.precision)
        return *(checkpoints.digest(each.state_dict()) for each in networks), precision, module.device.type


def _share_buffers(module: LightningModule) -> None:
    """Batch statistics drift apart between processes, and checkpoints keep those of the first."""
    trainer = attached_trainer(module)
    if trainer is not None and trainer.world_size > 1 and torch.distributed.is_initialized():
        names = module.state_dict().keys()
        own = {name: buffer for name, buffer in module.named_buffers() if name in names}
        first = trainer.strategy.broadcast({name: buffer.cpu() for name, buffer in own.items()})
        for name, buffer in own.items():
            buffer.data.copy_(first[name])


@contextmanager
def _holding(module: LightningModule, state: Mapping[str, Any]) -> Iterator[None]:
    """Lend the module other weights. Its own come back, and with them any state that shares their memory."""
    own = module.state_dict(keep_vars=True)
    pairs = [
        (value, state[name]) for name, value in own.items() if isinstance(value, Tensor) and name in state
    ]
    memory = [value.data for value, _ in pairs]
    try:
        for value, lent in pairs:
            # Buffers are copied, since sharing them between processes writes to them.
            value.data = lent.detach().to(value, copy=not isinstance(value, torch.nn.Parameter))
        yield
    finally:
        for (value, _), data in zip(pairs, memory, strict=True):
            value.data = data


@contextmanager
def _on_device(trainer: Trainer, module: LightningModule) -> Iterator[None]:
    """Lightning moves the module to the CPU when training ends."""
    home, device = module.device, trainer.strategy.root_device
    try:
        if home != device:
            module.to(device)
        yield
    finally:
        if home != device:
            module.to(home)
