"""The stages of a fit, each one run of Lightning's Trainer."""

import logging
import signal
import sys
import warnings
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from tqdm import tqdm

from torchregress._utils.errors import InputError
from torchregress.data.batches import Epochs, ShardedLoader
from torchregress.methods.devices import placement
from torchregress.methods.options import lightning_options
from torchregress.model.config import Spec

Train = Callable[[str, LightningModule, Epochs, int, list[Callback]], None]
"""Runs one named stage of a fit for a number of epochs."""


class Stages:
    """Trains on the devices that a spec names, and ends on the CPU, in evaluation mode.

    It writes no file and handles no signal. A subclass that does so overrides `run`.
    """

    def __init__(self, spec: Spec) -> None:
        self.seed = spec["seed"]
        self.settings = spec["trainer"]
        self.count = 0

    def __call__(
        self, stage: str, module: LightningModule, batches: Epochs, epochs: int, callbacks: list[Callback]
    ) -> None:
        # What follows a stage must not depend on whether it was trained or read from a checkpoint.
        with torch.random.fork_rng(devices=[]), _quiet():
            self.run(stage, module.train(), batches, epochs, callbacks)
        module.eval()
        self.count += 1

    def run(
        self, stage: str, module: LightningModule, batches: Epochs, epochs: int, callbacks: list[Callback]
    ) -> None:
        self.fit(self.trainer(stage, epochs, callbacks), module, batches)

    def extras(self) -> dict[str, Any]:
        """The user's own arguments for the Trainer of one stage."""
        return lightning_options(self.settings)

    def check(self, keys: Sequence[str]) -> None:
        """Refuse now, and not after the data is read, any added keys that Lightning cannot take."""
        if keys:
            with _quiet():
                self.trainer("check", 1, [])

    def refuse_idle(self, keys: Sequence[str]) -> None:
        """After a fit, refuse added keys if it had no stage to use them."""
        if keys and not self.count:
            raise InputError(
                f"trainer.{keys[0]} would be ignored, since this fit ends with its linear start and runs no "
                "Trainer. Leave it out, or train a network."
            )

    def trainer(self, stage: str, epochs: int, callbacks: list[Callback]) -> Trainer:
        own: list[Callback] = [_InStep(f"{self.seed} {self.count}")]
        own += [_Bar(stage)] if self.settings["progress"] else []
        extras, where = self.extras(), placement(self.settings)
        callbacks = [*callbacks, *own, *extras.pop("callbacks", [])]
        try:
            trainer = Trainer(
                max_epochs=epochs,
                callbacks=callbacks,
                enable_progress_bar=False,
                limit_val_batches=0,
                logger=False,
                enable_model_summary=False,
                use_distributed_sampler=False,
                enable_checkpointing=any(isinstance(callback, Checkpoint) for callback in callbacks),
                **where | extras,
            )
        except (MisconfigurationException, TypeError, ValueError) as error:
            raise _refused(error) from error
        # Lightning has no option for this. Its handler would turn SIGTERM into an exit with status 0.
        trainer._signal_connector.register_signal_handlers = lambda: None  # type: ignore[method-assign]
        # Under DDP it would also ask after that handler in every step, and so wait for the GPU.
        trainer.fit_loop.epoch_loop._broadcast_sigterm_tensor = lambda: None  # type: ignore[method-assign]
        return trainer

    def fit(
        self, trainer: Trainer, module: LightningModule, batches: Epochs, skip: int = 0, **options: Any
    ) -> None:
        device = trainer.strategy.root_device
        feed = ShardedLoader(batches.to(device), trainer.global_rank, trainer.world_size, skip)
        with torch.random.fork_rng([device] if device.type == "cuda" else []), _interruptible():
            try:
                trainer.fit(module, feed, **options)
            except MisconfigurationException as error:
                raise _refused(error) from error


def _refused(error: Exception) -> InputError:
    return InputError(f"Lightning cannot use the settings added to trainer: {error}")


class _InStep(Callback):
    """Seeds each step by its number, so that a resumed fit draws the same noise. Stops all ranks at once."""

    def __init__(self, key: str) -> None:
        self.seed = zlib.crc32(key.encode())

    def on_train_batch_start(self, trainer: Trainer, module: LightningModule, batch: Any, index: int) -> None:
        # Batches that accumulate into one step each need their own noise.
        every = trainer.accumulate_grad_batches
        count = trainer.global_step * every + index % every
        seed = self.seed + count * trainer.world_size + trainer.global_rank
        torch.default_generator.manual_seed(seed)
        if module.device.type == "cuda":
            torch.cuda.manual_seed(seed)

    def on_train_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        trainer.should_stop = trainer.strategy.reduce_boolean_decision(trainer.should_stop, all=False)


class _Bar(Callback):
    """One bar over all the steps of a stage."""

    def __init__(self, stage: str) -> None:
        self.stage = stage
        self.bar: Any = None

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        self.bar = tqdm(
            desc=self.stage,
            total=trainer.estimated_stepping_batches,
            initial=trainer.global_step,
            unit="step",
            # Each redrawing is a line in a log file.
            mininterval=0.1 if sys.stderr.isatty() else 30,
            maxinterval=30,
            disable=not trainer.is_global_zero,
            leave=not sys.stderr.isatty(),
        )

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:  # type: ignore[override]
        self.bar.update(trainer.global_step - self.bar.n)

    def on_train_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        figures = {name: float(value) for name, value in trainer.callback_metrics.items()}
        self.bar.set_postfix(figures, refresh=False)

    def on_train_end(self, *_: Any) -> None:
        self.bar.close()

    def on_exception(self, *_: Any) -> None:
        if self.bar is not None:
            self.bar.close()


@contextmanager
def _interruptible() -> Iterator[None]:
    """Lightning answers Ctrl-C by ignoring it from then on, and exiting. A caller expects the exception."""
    handler = signal.getsignal(signal.SIGINT)
    try:
        yield
    except SystemExit as stop:
        if not isinstance(stop.__context__, KeyboardInterrupt):
            raise
        signal.signal(signal.SIGINT, handler)
        raise stop.__context__ from None


@contextmanager
def _quiet() -> Iterator[None]:
    """Lightning's notes on devices and loaders are about choices that the user did not make."""
    # A profiler's summary is asked for.
    wanted = {"pytorch": logging.WARNING, "fabric": logging.WARNING, "pytorch.profilers": logging.INFO}
    loggers = [logging.getLogger(f"lightning.{name}") for name in wanted]
    levels = [logger.level for logger in loggers]
    try:
        for logger, level in zip(loggers, wanted.values(), strict=True):
            logger.setLevel(level)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module=r"lightning\.")
            yield
    finally:
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)
