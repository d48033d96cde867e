"""Stages that leave a log and a checkpoint, from which a run goes on as if it had never stopped."""

import inspect
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from lightning.fabric.utilities import move_data_to_device
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.loggers import Logger
from lightning.pytorch.plugins.io import TorchCheckpointIO
from lightning_utilities import apply_to_collection

from torchregress._utils.errors import InputError
from torchregress._utils.internals import dump_checkpoint
from torchregress.cli.folders import CHECKPOINT, LOGS, NameTaken, RunFolder
from torchregress.cli.jobs import SIGNALS
from torchregress.data.batches import Epochs
from torchregress.methods import devices
from torchregress.methods.building import import_object
from torchregress.methods.config import Config, Spec
from torchregress.methods.training import Stages, make
from torchregress.model.storage import read_tensors, write_tensors
from torchregress.tables import write_batches

_WORK_FOR_A_SAVE = 10
"""A run works for at least this many times as long as its last checkpoint took to write."""


class Log:
    """One row for each epoch of each stage.

    Lightning's `CSVLogger` appends, so a killed run could leave half a line and a resumed one repeat epochs.
    These rows are kept in the checkpoint, and the file is written whole.
    """

    def __init__(self, folder: RunFolder | None, logger: Logger | None = None) -> None:
        self.folder, self.logger = folder, logger
        self.rows: list[dict[str, Any]] = []
        self.written = 0

    def add(self, stage: str, epoch: int, figures: Mapping[str, float]) -> None:
        self.send({f"{stage}/{name}": value for name, value in figures.items()})
        self.rows.append({"stage": stage, "epoch": epoch, **figures})

    def send(self, figures: Mapping[str, Any]) -> None:
        """Give numbers to the logger, whose step counts the epochs of all stages."""
        if self.logger is not None:
            numbers = {
                name: float(value) for name, value in figures.items() if isinstance(value, int | float)
            }
            self.logger.log_metrics(numbers, step=len(self.rows))

    def save(self, last: bool = False) -> None:
        """Bring the file up to date, unless it is open in a viewer that forbids that, or has been edited."""
        if self.folder is None or len(self.rows) == self.written:
            return
        try:
            with self.folder.writing(LOGS) as draft:
                write_batches(draft, [pd.DataFrame(self.rows)])
        except (PermissionError, NameTaken):
            if last:
                print(f"{LOGS} is in use or was changed, so it lacks the last epochs.", file=sys.stderr)
        else:
            self.written = len(self.rows)


@contextmanager
def logging_to(folder: RunFolder, spec: Spec) -> Iterator[Log]:
    """The log that `trainer.logger` asks for: csv, null, or csv and a logger given by `_target_`."""
    config = spec["trainer"]["logger"]
    logger = None if config in ("csv", None) else _logger(config, folder)
    status = "failed"
    try:
        if logger is not None:
            logger.log_hyperparams(spec)
        yield Log(None if config is None else folder, logger)
        status = "success"
    finally:
        if logger is not None:
            logger.finalize(status)


def _logger(config: Any, folder: RunFolder) -> Logger:
    if not isinstance(config, dict) or "_target_" not in config:
        raise InputError(
            f"trainer.logger must be csv, null, or a Lightning logger's class and arguments, not {config!r}. "
            "For example: 'trainer.logger={_target_: lightning.pytorch.loggers.TensorBoardLogger}'."
        )
    takes_folder = "save_dir" in inspect.signature(import_object(str(config["_target_"]))).parameters
    return make(config, Logger, **({"save_dir": str(folder.path)} if takes_folder else {}))


class SavedStages(Stages):
    """Keeps one file: the outcome of each finished stage, Lightning's state in the current one, and the log.

    What lies between the stages is quick and depends only on the seed, so a resumed run repeats it.
    Of several processes only the first has a folder and a log.

    Args:
        root: Where the user's callbacks write by default.
    """

    def __init__(
        self, config: Config, root: Path, folder: RunFolder | None = None, log: Log | None = None
    ) -> None:
        super().__init__(config.trainer, config.seed)
        self.root, self.folder, self.log = root, folder, log
        state: dict[str, Any] = {"finished": [], "current": None, "log": []}
        if folder is not None and folder.owns(CHECKPOINT):
            state = read_tensors(folder.path / CHECKPOINT, "checkpoint")
        self.state = devices.from_first(state)
        if log is not None:
            log.rows = self.state["log"]
        self.save()

    def require_same_rows(self, checksum: int) -> None:
        """Refuse other rows than the checkpoint's or another process's: some of them may have trained."""
        if len(set(devices.from_all(checksum))) > 1:
            raise InputError(
                "The data set gives each process other calibration rows. Seed its generators, as with "
                "an argument seed: ${seed}."
            )
        if self.state.setdefault("rows", checksum) != checksum:
            raise InputError(
                "The calibration rows have changed since the run began. Restore them, or start anew."
            )

    def save(self) -> None:
        started = time.monotonic()
        if self.folder is not None and self.log is not None:
            with self.folder.writing(CHECKPOINT) as draft:
                write_tensors(draft, "checkpoint", self.state)
            self.log.save()
        now = time.monotonic()
        self.next_save = now + max(self.settings.checkpoint_seconds, _WORK_FOR_A_SAVE * (now - started))

    @property
    def due(self) -> bool:
        late = time.monotonic() >= self.next_save
        return self.folder is not None and (late or SIGNALS.pending is not None)

    def extras(self) -> dict[str, Any]:
        return {"default_root_dir": self.root} | super().extras()

    def run(
        self, stage: str, module: LightningModule, batches: Epochs, epochs: int, callbacks: list[Callback]
    ) -> None:
        if self.count < len(self.state["finished"]):
            return _replay(self.state["finished"][self.count], stage, module, callbacks)
        current = self.state["current"]
        if current:
            # Lightning would answer weights that do not fit with a traceback.
            _replay({"stage": stage, "module": current["state_dict"], "callbacks": []}, stage, module, [])
        trainer = self.trainer(stage, epochs, [*callbacks, _Keeper(self, stage)])
        trainer.strategy.checkpoint_io = _InMemoryCheckpoint(current, trainer.strategy.root_device)
        with SIGNALS.deferred():
            self.fit(
                trainer,
                module,
                batches,
                current["served"] if current else 0,
                ckpt_path=current and CHECKPOINT,
            )
            outcome = {"module": module.state_dict(), "callbacks": [each.state_dict() for each in callbacks]}
            self.state["finished"].append(_copied(outcome) | {"stage": stage})
            self.state["current"] = None
            self.save()


class _Keeper(Checkpoint):
    """As a `Checkpoint` it comes after the other callbacks, and so sees what they logged."""

    def __init__(self, stages: SavedStages, stage: str) -> None:
        self.stages, self.stage, self.since = stages, stage, 0.0

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        self.since = time.perf_counter()

    def on_train_batch_end(self, trainer: Trainer, module: Any, outputs: Any, batch: Any, index: int) -> None:
        # After an epoch's last batch its validation is still owed, so the next batch is the place to stop.
        # A checkpoint holds no gradients, so it also waits for those that accumulate to make their step.
        stepped = (index + 1) % trainer.accumulate_grad_batches == 0
        if index + 1 < trainer.num_training_batches and stepped and self.stages.due:
            self.stages.state["current"] = _copied(dump_checkpoint(trainer)) | {"served": index + 1}
            self.stages.save()
            SIGNALS.check()

    def on_train_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        if self.stages.log is not None:
            figures = {name: float(value) for name, value in trainer.callback_metrics.items()}
            before, self.since = self.since, time.perf_counter()
            self.stages.log.add(self.stage, trainer.current_epoch, figures | {"seconds": self.since - before})


class _InMemoryCheckpoint(TorchCheckpointIO):
    """Gives Lightning the state that the first process read, since other machines may not see its file."""

    def __init__(self, state: dict[str, Any], device: torch.device) -> None:
        self.state, self.device = state, device

    def load_checkpoint(self, *_: Any, **__: Any) -> dict[str, Any]:
        # Lightning moves the weights and the optimiser to the device, but not what the callbacks hold.
        state = _copied(self.state)
        return state | {"callbacks": move_data_to_device(state["callbacks"], self.device)}


def _copied(state: Any) -> Any:
    """A snapshot on the CPU, which further training does not change."""
    return apply_to_collection(state, torch.Tensor, lambda tensor: tensor.detach().to("cpu", copy=True))


def _replay(outcome: dict[str, Any], stage: str, module: LightningModule, callbacks: list[Callback]) -> None:
    try:
        if outcome["stage"] != stage:
            raise ValueError(stage)
        module.load_state_dict(outcome["module"])
        for callback, state in zip(callbacks, outcome["callbacks"], strict=True):
            callback.load_state_dict(state)
    except (ValueError, RuntimeError) as error:
        raise InputError(
            "The checkpoint does not fit this model. Resume with the code that began the run and the "
            "versions in config.yaml, or start anew."
        ) from error
