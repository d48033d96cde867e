"""What each epoch achieved: in logs.csv, and in any Lightning logger."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pandas as pd
from hydra.utils import get_class
from lightning.pytorch.loggers import Logger

from torchregress.errors import InputError
from torchregress.spec import Spec
from torchregress.tables import write_batches


class Log:
    """One row for each epoch of each stage.

    Lightning's `CSVLogger` appends, so a killed run could leave half a line and a resumed one repeat epochs.
    These rows are kept in the checkpoint, and the file is written whole.
    """

    def __init__(self, path: Path | None, logger: Logger | None = None) -> None:
        self.path, self.logger = path, logger
        self.rows: list[dict[str, Any]] = []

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

    def save(self) -> None:
        if self.path is not None and self.rows:
            write_batches(self.path, [pd.DataFrame(self.rows)])


@contextmanager
def logging_to(folder: Path, spec: Spec) -> Iterator[Log]:
    """The log that `trainer.logger` asks for: csv, null, or csv and a logger given by `_target_`."""
    config = spec["trainer"]["logger"]
    logger = None if config in ("csv", None) else _logger(config, folder)
    status = "failed"
    try:
        if logger is not None:
            logger.log_hyperparams(spec)
        yield Log(None if config is None else folder / "logs.csv", logger)
        status = "success"
    finally:
        if logger is not None:
            logger.finalize(status)


def _logger(config: Any, folder: Path) -> Logger:
    if not isinstance(config, dict) or "_target_" not in config:
        raise InputError(
            f"trainer.logger must be csv, null, or a Lightning logger's class and arguments, not {config!r}. "
            "For example: 'trainer.logger={_target_: lightning.pytorch.loggers.TensorBoardLogger}'."
        )
    arguments = {key: value for key, value in config.items() if key != "_target_"}
    try:
        kind = get_class(config["_target_"])
        if not issubclass(kind, Logger):
            raise TypeError("it is not a Lightning logger")
        own = {"save_dir": str(folder)} if "save_dir" in inspect.signature(kind).parameters else {}
        return kind(**own | arguments)
    except (ImportError, TypeError, ValueError) as error:
        raise InputError(f"Cannot make the logger {config['_target_']}: {error}") from None
