"""One run of Lightning's Trainer."""

import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import TQDMProgressBar

from torchregress.data import Batches
from torchregress.methods.module import RegressionModule
from torchregress.spec import Spec


Train = Callable[[str, RegressionModule, Batches, int, list[Callback]], None]
"""Runs one named stage of a fit for a number of epochs."""


def train(
    stage: str,
    module: RegressionModule,
    batches: Batches,
    epochs: int,
    callbacks: list[Callback],
    settings: Spec,
) -> None:
    """Train on the devices that the spec's `trainer` settings name, and end on the CPU, in evaluation mode."""
    with _quiet():
        trainer = Trainer(
            accelerator=settings["accelerator"],
            devices=settings["devices"],
            precision=settings["precision"],
            max_epochs=epochs,
            callbacks=callbacks + ([TQDMProgressBar(refresh_rate=20)] if settings["progress"] else []),
            enable_progress_bar=settings["progress"],
            limit_val_batches=0,
            logger=False,
            enable_checkpointing=False,
            enable_model_summary=False,
        )
        batches.rows = {name: value.to(trainer.strategy.root_device) for name, value in batches.rows.items()}
        trainer.fit(module.train(), batches)
    module.eval()


@contextmanager
def _quiet() -> Iterator[None]:
    """Lightning's notes on devices and loaders are about choices that the user did not make."""
    logger = logging.getLogger("lightning.pytorch")
    level = logger.level
    logger.setLevel(logging.WARNING)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module=r"lightning\.")
            yield
    finally:
        logger.setLevel(level)
