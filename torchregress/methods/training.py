"""The stages of a fit, each one run of Lightning's Trainer."""

import inspect
import logging
import signal
import sys
import warnings
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.profilers import Profiler
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from tqdm import tqdm

from torchregress._utils.errors import InputError, require_known
from torchregress._utils.internals import leave_signals_alone
from torchregress.data.batches import Epochs, ShardedLoader
from torchregress.methods import devices
from torchregress.methods.building import build_part
from torchregress.methods.config import PartConfig, TrainerConfig, defaults
from torchregress.methods.effort import Effort

_REFUSED = {
    "Each stage validates on all of its rows after every epoch. See trainer.validation_fraction": (
        "check_val_every_n_epoch",
        "limit_val_batches",
        "num_sanity_val_steps",
        "val_check_interval",
    ),
    "Testing and prediction do not go through a Trainer. See trainer.test_fraction": (
        "inference_mode",
        "limit_predict_batches",
        "limit_test_batches",
    ),
    "The run starts its own processes and shares out each batch. See trainer=ddp": (
        "num_nodes",
        "plugins",
        "strategy",
        "use_distributed_sampler",
    ),
    "The run has its own progress bar and log. See trainer.progress and trainer.logger": (
        "enable_autolog_hparams",
        "enable_model_summary",
        "enable_progress_bar",
        "log_every_n_steps",
    ),
    "The run keeps its own checkpoint. See trainer.checkpoint_seconds": (
        "enable_checkpointing",
        "model_registry",
    ),
    "It would switch off parts that the stages need. For a short run, set trainer.max_epochs": (
        "barebones",
        "fast_dev_run",
    ),
    "The stages draw their own batches. See trainer.batch_size": (
        "overfit_batches",
        "reload_dataloaders_every_n_epochs",
    ),
}


class Stages:
    """Runs each stage of a fit on the chosen devices, and leaves its module on the CPU, in evaluation mode.

    It writes no file and handles no signal. A subclass that does so overrides `run`.

    Args:
        settings: How to train. Extra arguments that Lightning's Trainer could not use are refused at once.
        seed: That of each step's noise.
    """

    def __init__(self, settings: TrainerConfig, seed: int = 0) -> None:
        self.settings, self.seed, self.count, self.part = settings, seed, 0, ""
        known = {*inspect.signature(Trainer).parameters, *defaults()["trainer"]}
        require_known(
            "option", (f"trainer.{key}" for key in settings.extra), {f"trainer.{key}" for key in known}
        )
        for reason, keys in _REFUSED.items():
            if refused := [key for key in keys if key in settings.extra]:
                raise InputError(f"trainer.{refused[0]} cannot be set. {reason}.")

    def __call__(
        self, stage: str, module: LightningModule, batches: Epochs, epochs: int, callbacks: list[Callback]
    ) -> None:
        # What follows a stage must not depend on whether it was trained or read from a checkpoint.
        with torch.random.fork_rng(devices=[]), _quiet():
            self.run(f"{self.part}{stage}", module.train(), batches, epochs, callbacks)
        module.eval()
        self.count += 1

    @contextmanager
    def within(self, part: str, effort: Effort) -> Iterator[None]:
        """Run the stages of one of several fits, which bear its name and have an effort of their own."""
        before = self.part, self.settings
        self.part, self.settings = f"{part}: ", replace(self.settings, effort=effort)
        try:
            yield
        finally:
            self.part, self.settings = before

    @property
    def device(self) -> torch.device:
        """The one that this process trains on."""
        if devices.accelerator(self.settings) == "cpu":
            return torch.device("cpu")
        return torch.device("cuda", devices.rank() % self.settings.devices)

    def run(
        self, stage: str, module: LightningModule, batches: Epochs, epochs: int, callbacks: list[Callback]
    ) -> None:
        self.fit(self.trainer(stage, epochs, callbacks), module, batches)

    def extras(self) -> dict[str, Any]:
        """The user's own arguments for the Trainer of one stage.

        Those given as configs are made anew, since a callback that stopped one stage would stop the next.
        """
        extras = dict(self.settings.extra)
        callbacks = extras.get("callbacks")
        if isinstance(callbacks, Mapping) and "_target_" not in callbacks:
            callbacks = list(callbacks.values())
        listed = callbacks if isinstance(callbacks, list) else [callbacks]
        extras["callbacks"] = [make(each, Callback) for each in listed if each is not None]
        if isinstance(extras.get("profiler"), Mapping):
            extras["profiler"] = make(extras["profiler"], Profiler)
        return extras

    def check(self) -> None:
        """Refuse now, and not after the data is read, devices and settings that Lightning cannot take."""
        devices.placement(self.settings)
        if self.settings.extra:
            with _quiet():
                self.trainer("check", 1, [])

    def refuse_idle(self) -> None:
        """After a fit, refuse added keys if it had no stage to use them."""
        if self.settings.extra and not self.count:
            raise InputError(
                f"trainer.{min(self.settings.extra)} would be ignored, since this fit ends with its linear "
                "start and runs no Trainer. Leave it out, or train a network."
            )

    def trainer(self, stage: str, epochs: int, callbacks: list[Callback]) -> Trainer:
        own: list[Callback] = [_InStep(f"{self.seed} {self.count}")]
        own += [_Bar(stage)] if self.settings.progress else []
        extras, where = self.extras(), devices.placement(self.settings)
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
        leave_signals_alone(trainer)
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


def make(config: Any, base: type, **defaults: Any) -> Any:
    """A Lightning callback, logger or profiler: itself, or made from its config if that names a `base`."""
    noun = base.__name__.lower()
    if isinstance(config, base):
        return config
    if not isinstance(config, Mapping) or "_target_" not in config:
        raise InputError(f"Give each {noun} as {{_target_: its class, and its arguments}}, not {config!r}.")
    arguments = defaults | {key: value for key, value in config.items() if key != "_target_"}
    part = build_part(PartConfig(config["_target_"], arguments), base, noun)
    problem = f"Cannot make the {noun} {config['_target_']}"
    if not issubclass(part.kind, base):
        raise InputError(f"{problem}: it is not a Lightning {noun}.")
    try:
        return part.build()
    except (ImportError, MisconfigurationException, TypeError, ValueError) as error:
        raise InputError(f"{problem}: {error}") from None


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
