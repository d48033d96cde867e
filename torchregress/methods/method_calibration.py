"""The callback that keeps a method's module calibrated under a Trainer of the user's own."""

import copy
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.trainer.states import RunningStage
from torch import Tensor

from torchregress._utils.errors import InputError
from torchregress._utils.internals import attached_trainer, loader_of, transfer_batch
from torchregress._utils.layers import as_json_tensor, from_json_tensor
from torchregress._utils.precision import full_precision
from torchregress.callbacks import ConformalCalibration
from torchregress.callbacks.checkpoints import digest
from torchregress.data.loaders import LoaderSplits, has_loader, is_several
from torchregress.methods import devices
from torchregress.methods.finishing import finish
from torchregress.methods.fitting import reproducible
from torchregress.methods.training import Stages
from torchregress.model import Model

if TYPE_CHECKING:
    from torchregress.methods.method_module import MethodModule


class MethodCalibration(ConformalCalibration):
    """Keeps a `MethodModule` finished and calibrated, as `torchregress train` leaves its model.

    Each checkpoint gets the calibration of its own weights. SLS's window is trained only once training has
    ended, so earlier checkpoints have the mixture's own ellipsoids, calibrated.

    Args:
        dataloader: The calibration rows, unless the data module has a `calibration_dataloader`.
    """

    def __init__(self, dataloader: Iterable | None = None) -> None:
        self.dataloader, self.name = dataloader, "method"  # type: ignore[assignment]
        self.data: LoaderSplits | None = None
        self._last: tuple[tuple[str, bool], dict[str, Tensor]] | None = None

    def attach(self, trainer: Trainer, module: "MethodModule") -> LoaderSplits:
        """Find the loaders of a fit. Nothing is carved from them."""
        calibration, datamodule = self.dataloader, trainer.datamodule  # type: ignore[attr-defined]
        if calibration is None and has_loader(datamodule, "calibration_dataloader"):
            calibration = datamodule.calibration_dataloader()
        if calibration is None and module.method.calibrate:
            raise InputError(
                "Calibration needs rows that training never sees. Give the data module a "
                "calibration_dataloader, or pass calibration_dataloader= to from_method. To do without "
                "regions, pass options={'calibration': 'none'}."
            )
        validation = loader_of(trainer, "val")
        loaders = {
            "training": loader_of(trainer, "train"),
            "validation": validation[0] if is_several(validation) else validation,
            "calibration": calibration,
        }
        self.data = LoaderSplits(loaders, module.method.seed, partial(_as_in_a_step, module))
        self._last = None
        return self.data

    def calibrate(self, module: Any) -> Any:
        """Finish and calibrate the module for its present weights. Under DDP, every process must call it."""
        module.fitted.load_state_dict(self._finished(module, module.fitted.state_dict(), final=True))
        module._calibrated_for = weights_digest(module.fitted.state_dict(), module.fitted)
        self.calibrator = module.fitted.region_calibrator
        return self.calibrator

    def on_save_checkpoint(self, trainer: Trainer, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        saved, prefix = checkpoint["state_dict"], "model."
        state = {name.removeprefix(prefix): value for name, value in saved.items() if name.startswith(prefix)}
        extra, weights = from_json_tensor(saved["_extra_state"]), weights_digest(state, pl_module.fitted)
        if extra["calibrated_for"] == weights or self.data is None:
            return
        last = trainer.max_epochs is not None and 0 < trainer.max_epochs <= trainer.current_epoch + 1
        final = (
            last or trainer.should_stop or trainer.state.finished or trainer.global_step == trainer.max_steps
        )
        try:
            state = self._finished(pl_module, state, final)
        except InputError as error:
            # Diverged weights must not prevent a save.
            warnings.warn(f"This checkpoint carries no calibration. {error}", stacklevel=1)
            return
        saved.update({prefix + name: value for name, value in state.items()})
        saved["_extra_state"] = as_json_tensor(extra | {"calibrated_for": weights})

    def _follow(self, module: Any) -> None:
        if module.calibrated:
            self.calibrator = module.fitted.region_calibrator
        elif self.data is not None:
            self.calibrate(module)
        elif module.fitted.method.calibrate:
            raise InputError(
                "These weights have no calibration. Load a checkpoint that was not saved with "
                "save_weights_only, or fit the module."
            )

    def _finished(
        self, module: "MethodModule", state: Mapping[str, Tensor], final: bool
    ) -> dict[str, Tensor]:
        """The state after `finish`. The first process works it out on a copy, and sends it to the others."""
        key = weights_digest(state, module.fitted), final
        result: Any = None
        if devices.rank() == 0 and self._last is not None and self._last[0] == key:
            result = self._last[1]
        elif devices.rank() == 0:
            try:
                result = self._finish_copy(module, state, final)
            except InputError as error:
                result = error
        result = devices.from_first(result)
        if isinstance(result, InputError):
            raise result
        self._last = key, result
        return result

    def _finish_copy(
        self, module: "MethodModule", state: Mapping[str, Tensor], final: bool
    ) -> dict[str, Tensor]:
        assert self.data is not None
        with reproducible(module.method.seed, torch.get_num_threads()), full_precision():
            model = copy.deepcopy(module.fitted).eval()
            model.load_state_dict(state)
            for name, part in model.named_children():
                if name != "embedding":
                    part.cpu()
            trainer = attached_trainer(module)
            if model.embedding is not None and trainer is not None:
                model.embedding.to(trainer.strategy.root_device)
            stages = Stages(replace(module.config.trainer, progress=False), module.method.seed)
            finish(model, self.data, stages if final else None)
        return {name: value.cpu() for name, value in model.state_dict().items()}

    def __getstate__(self) -> dict[str, Any]:
        # A copy of the module, as weight averaging makes, needs neither the loaders nor a second state.
        return vars(self) | {"data": None, "_last": None}


def _as_in_a_step(module: LightningModule, batch: Any) -> Any:
    """A batch after the transfer hooks, which must not take it for one of training and augment it."""
    state = module.trainer.state
    stage, state.stage = state.stage, RunningStage.VALIDATING
    try:
        return transfer_batch(module, batch)
    finally:
        state.stage = stage


def weights_digest(state: Mapping[str, Tensor], model: Model) -> str:
    """Identifies what training changes in a state of the model: its parameters and its batch statistics."""
    names = {name for name, _ in model.named_parameters() if not name.startswith("window.")}
    return digest(
        {
            name: value
            for name, value in state.items()
            if name in names or name.startswith("embedding.networks.")
        }
    )
