"""What each epoch achieved: in logs.csv, and in any Lightning logger."""

import inspect
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import pandas as pd
from lightning.pytorch.loggers import Logger

from torchregress._utils.errors import InputError
from torchregress.cli.folders import LOGS, NameTaken, RunFolder
from torchregress.cli.objects import build, find_class
from torchregress.methods.config import Spec
from torchregress.tables import write_batches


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
    takes_folder = "save_dir" in inspect.signature(find_class(config["_target_"])).parameters
    return build(config, Logger, **({"save_dir": str(folder.path)} if takes_folder else {}))
