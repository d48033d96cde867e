"""Stages that leave a checkpoint, from which a run goes on as if it had never stopped."""

import time
from pathlib import Path
from typing import Any

import torch
from lightning.fabric.utilities import move_data_to_device
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.plugins.io import TorchCheckpointIO
from lightning.pytorch.profilers import Profiler
from lightning_utilities import apply_to_collection

from torchregress._utils.errors import InputError
from torchregress.cli.folders import CHECKPOINT, RunFolder
from torchregress.cli.logs import Log
from torchregress.cli.objects import build, listed
from torchregress.cli.signals import SIGNALS
from torchregress.data.batches import Epochs
from torchregress.methods import ranks
from torchregress.methods.config import Spec
from torchregress.methods.training import Stages
from torchregress.model.storage import read_tensors, write_tensors


class SavedStages(Stages):
    """Keeps one file: the outcome of each finished stage, Lightning's state in the current one, and the log.

    What lies between the stages is quick and depends only on the seed, so a resumed run repeats it.
    Of several processes only the first has a folder and a log.

    Args:
        objects: The settings of `trainer` that name classes.
        root: Where the user's callbacks write by default.
    """

    def __init__(
        self, spec: Spec, objects: Spec, root: Path, folder: RunFolder | None = None, log: Log | None = None
    ) -> None:
        super().__init__(spec)
        self.objects, self.root, self.folder, self.log = objects, root, folder, log
        state: dict[str, Any] = {"finished": [], "current": None, "log": []}
        if folder is not None and folder.owns(CHECKPOINT):
            state = read_tensors(folder.path / CHECKPOINT, "checkpoint")
        self.state, self.saved_at = ranks.from_first(state), time.monotonic()
        if log is not None:
            log.rows = self.state["log"]
        self.save()

    def save(self) -> None:
        if self.folder is not None and self.log is not None:
            with self.folder.writing(CHECKPOINT) as draft:
                write_tensors(draft, "checkpoint", self.state)
            self.log.save()
        self.saved_at = time.monotonic()

    @property
    def due(self) -> bool:
        late = time.monotonic() - self.saved_at >= self.settings["checkpoint_seconds"]
        return self.folder is not None and (late or SIGNALS.pending is not None)

    def extras(self) -> dict[str, Any]:
        # Each stage has its own callbacks, since one that stopped a stage early would stop the next at once.
        callbacks = [build(config, Callback) for config in listed(self.objects.get("callbacks"))]
        own: dict[str, Any] = {"default_root_dir": self.root, "callbacks": callbacks}
        if "profiler" in self.objects:
            own["profiler"] = build(self.objects["profiler"], Profiler)
        return own | super().extras()

    def run(
        self, stage: str, module: LightningModule, batches: Epochs, epochs: int, callbacks: list[Callback]
    ) -> None:
        if self.count < len(self.state["finished"]):
            return _replay(self.state["finished"][self.count], stage, module, callbacks)
        current = self.state["current"]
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
            # Unlike save_checkpoint, this does not wait for the other processes.
            state = trainer._checkpoint_connector.dump_checkpoint()
            self.stages.state["current"] = _copied(state) | {"served": index + 1}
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
            "The checkpoint does not fit this model. Resume with the versions in config.yaml, or start anew."
        ) from error
