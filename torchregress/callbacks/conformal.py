"""Conformal calibration that follows a module's weights."""

import copy
import hashlib
import os
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint
from torch import Tensor

from torchregress.calibration import Calibrator
from torchregress.callbacks.held_out import HeldOut, Predict, evaluating, fit, gathered
from torchregress.errors import InputError, unknown

_KEY = "torchregress_calibrations"


class ConformalCalibration(HeldOut):
    """Keeps a calibrator fitted to a module's weights, and stores it in every full checkpoint.

    After `fit`, and during and after `validate`, `test` and `predict`, `calibrator` belongs to the weights
    that the module then has. Each checkpoint gets the calibration of its own weights, which `load` returns.

    Args:
        calibrator: For example `SplitConformal(alpha=0.1)`.
        dataloader: Rows used for nothing else: not training, early stopping, or choosing a checkpoint.
        predict: Maps (module, batch) to the prediction and the target, by default
            `(module(batch[0]), batch[1])`. A third item may be a dict of `mask`, `groups`, `weights` and `x`.
        name: Tells several of these callbacks apart in a checkpoint.

    Examples:
        >>> from torchregress.calibration import SplitConformal
        >>> batches = [(torch.zeros(19), torch.arange(1.0, 20.0))]
        >>> callback = ConformalCalibration(SplitConformal(0.1), batches, lambda module, batch: batch)
        >>> callback.calibrate(LightningModule()).q_hat.item()
        18.0
    """

    def __init__(
        self,
        calibrator: Calibrator,
        dataloader: Iterable,
        predict: Predict | None = None,
        name: str = "conformal",
    ) -> None:
        super().__init__(dataloader, predict)
        self.calibrator, self.name = calibrator, name
        self._digest: str | None = None

    @staticmethod
    def load(
        path: str | os.PathLike[str], calibrator: Calibrator | None = None, name: str = "conformal"
    ) -> Calibrator:
        """The calibrator of a checkpoint's weights, on the CPU.

        Args:
            calibrator: An instance to load into, for one that was built with a function or a loss.
        """
        checkpoint = torch.load(path, map_location="cpu", weights_only=True)
        if (saved := checkpoint.get(_KEY, {}).get(name)) is None:
            raise InputError(
                f"{path} holds no calibration named {name!r}; save_weights_only=True saves none. "
                "Load its weights, then call the callback's calibrate(module)."
            )
        if saved["weights"] != _digest(checkpoint["state_dict"]):
            raise InputError(
                f"The weights in {path} were changed after it was calibrated. "
                "Load them, then call the callback's calibrate(module)."
            )
        if calibrator is None:
            if saved["class"] not in Calibrator.registry:
                raise unknown("calibrator", saved["class"], Calibrator.registry)
            try:
                calibrator = Calibrator.registry[saved["class"]]()
            except TypeError as error:
                raise InputError(
                    f"A {saved['class']} takes arguments. Build one and pass it to load."
                ) from error
        if type(calibrator).__name__ != saved["class"]:
            raise InputError(f"{path} holds a {saved['class']}, not a {type(calibrator).__name__}.")
        calibrator.load_state_dict(saved["state"])
        return calibrator

    def calibrate(self, module: LightningModule) -> Calibrator:
        """Fit the calibrator to the module's present weights. Under DDP, every process must call it."""
        _share_buffers(module)
        fit(self.calibrator, self._scores(module))
        self._digest = _digest(module.state_dict())
        return self.calibrator

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        callbacks = trainer.callbacks  # type: ignore[attr-defined]
        if sum(isinstance(each, ConformalCalibration) and each.name == self.name for each in callbacks) > 1:
            raise InputError(
                "Give each ConformalCalibration its own name=, so that checkpoints keep them apart."
            )
        if stage == "fit" and any(getattr(each, "save_weights_only", False) for each in callbacks):
            warnings.warn("Checkpoints saved with save_weights_only=True carry no calibration.", stacklevel=1)
        # Weight averaging rewrites a checkpoint's weights, so calibration has to come after it.
        trainer.callbacks = sorted(  # type: ignore[attr-defined]
            callbacks, key=lambda each: (isinstance(each, Checkpoint), isinstance(each, ConformalCalibration))
        )

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        with _holding(pl_module, checkpoint["state_dict"]), _on_device(trainer, pl_module):
            _share_buffers(pl_module)
            digest = _digest(pl_module.state_dict())
            before, known = copy.deepcopy(self.calibrator.state_dict()), self._digest
            state = before if digest == known and self.calibrator.calibrated else self._attempt(pl_module)
        # After training, a checkpoint's weights may not be the module's, which the calibrator stays with.
        if trainer.state.finished and known is not None:
            self.calibrator.load_state_dict(before)
        else:
            self._digest = digest
        if state is not None:
            saved = {"class": type(self.calibrator).__name__, "state": state, "weights": digest}
            checkpoint.setdefault(_KEY, {})[self.name] = saved

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # Only now have all the hooks that restore or average weights run.
        with _on_device(trainer, pl_module):
            self._follow(pl_module)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn != "fit":
            self._follow(pl_module)

    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._follow(pl_module)

    def on_predict_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._follow(pl_module)

    def _follow(self, module: LightningModule) -> None:
        _share_buffers(module)
        if not self.calibrator.calibrated or self._digest != _digest(module.state_dict()):
            self.calibrate(module)

    def _scores(self, module: LightningModule) -> dict[str, Any]:
        self.calibrator.reset()
        with evaluating(module):
            return gathered(module, [batch.scored(self.calibrator) for batch in self.predictions(module)])

    def _attempt(self, module: LightningModule) -> dict[str, Any] | None:
        """The calibration, unless the scores are unusable: diverged weights must not prevent a save."""
        columns = self._scores(module)
        try:
            fit(self.calibrator, columns)
        except InputError as error:
            warnings.warn(f"This checkpoint carries no calibration. {error}", stacklevel=1)
            return None
        return copy.deepcopy(self.calibrator.state_dict())


def _digest(state: Mapping[str, Any]) -> str:
    digest = hashlib.sha256()
    for name in sorted(state):
        if isinstance(value := state[name], Tensor):
            digest.update(
                value.detach().to_dense().cpu().contiguous().view(-1).view(torch.uint8).numpy().data
            )
    return digest.hexdigest()


def _share_buffers(module: LightningModule) -> None:
    """Batch statistics drift apart between processes, and checkpoints keep those of the first."""
    if module._trainer is not None and module.trainer.world_size > 1 and torch.distributed.is_initialized():
        names = module.state_dict().keys()
        own = {name: buffer for name, buffer in module.named_buffers() if name in names}
        first = module.trainer.strategy.broadcast({name: buffer.cpu() for name, buffer in own.items()})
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
