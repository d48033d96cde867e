"""One run: fit, test, write the folder, and say how it went."""

import time
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from torchregress._utils.errors import InputError
from torchregress.cli import folders
from torchregress.cli.checkpoints import SavedStages
from torchregress.cli.folders import RunFolder, write_json
from torchregress.cli.logs import Log, logging_to
from torchregress.cli.objects import without_objects
from torchregress.cli.predict import prediction_table
from torchregress.cli.processes import leading
from torchregress.cli.sources import open_rows
from torchregress.cli.summary import summary
from torchregress.data import RegressionDataModule
from torchregress.methods import Fit, ranks
from torchregress.methods.config import Spec
from torchregress.methods.fitting import fit, reproducible
from torchregress.methods.options import extra_keys
from torchregress.model import Model
from torchregress.model.storage import save_model
from torchregress.report import report_model
from torchregress.tables import write_batches

_COLUMNS_SHOWN = 40
_ROWS_AT_ONCE = 20_000


def run(spec: Spec, folder: RunFolder, brief: bool = False) -> dict[str, Any]:
    """Fill a claimed folder, going on from its checkpoint if it has one, and return the metrics.

    Args:
        brief: Whether to print nothing, as in a sweep.
    """
    with logging_to(folder, spec) as log:
        with leading(spec, follow):
            ranks.from_first((spec, folder.path))
            fitted, notes = _fit(spec, folder.path, brief, folder, log)
            with folder.writing(folders.MODEL) as draft:
                save_model(fitted.model, draft)
            predictions = _predictions(fitted)
        model, test = fitted.model, fitted.data.test
        _write_coefficients(model, folder, brief)
        command = ["torchregress", "train", *spec["provenance"]["overrides"]]
        metrics, findings = {"n_calibration": len(fitted.data.calibration), "n_test": 0}, None
        if len(test):
            with folder.writing(folders.PREDICTIONS) as draft:
                write_batches(draft, predictions)
            with reproducible(spec), folder.writing(folders.REPORT) as draft:
                metrics, findings = report_model(draft, model, test, command, notes)
        metrics = fitted.facts | metrics | {"n_train": fitted.data.n_training}
        log.send(metrics)
        log.save(last=True)
    # Written last, so that it marks a finished run.
    with folder.writing(folders.METRICS) as draft:
        write_json(draft, metrics)
    folder.remove(folders.CHECKPOINT)
    if not brief:
        print(f"\n{summary(metrics, findings, command)}\n{'Results':<11}{folder.path}")
    return metrics


def follow() -> None:
    """The part of a run that falls to each process but the first."""
    spec, path = ranks.from_first((Spec(), Path()))
    _predictions(_fit(spec, path, brief=True)[0])


def _fit(
    spec: Spec, path: Path, brief: bool, folder: RunFolder | None = None, log: Log | None = None
) -> tuple[Fit, list[str]]:
    plain = without_objects(spec["trainer"])
    objects = {key: value for key, value in spec["trainer"].items() if key not in plain}
    settings = {key: value for key, value in spec.items() if key != "provenance"}
    settings["trainer"] = plain | {"progress": plain["progress"] and not brief}
    stages = SavedStages(settings, objects, path, folder, log)
    stages.check(extra_keys(spec["trainer"]))
    rows, rest = open_rows(spec)
    if rest is not None and path.is_dir():
        # The system's temporary folder is often small, or itself in memory.
        rest.scratch = path
    started = time.perf_counter()
    with reproducible(spec):
        data = RegressionDataModule(rows, settings, rest)
    notes = [*rows.notes, *data.split.notes]
    del rows
    if not brief:
        print(*_readings(data), *notes, sep="\n", flush=True)
    fitted = fit(settings, data, stages)
    stages.refuse_idle(extra_keys(spec["trainer"]))
    fitted.facts["fit_seconds"] = time.perf_counter() - started
    return fitted, notes


def _readings(data: RegressionDataModule) -> list[str]:
    """How each column was read. A long list keeps the columns that are not plain numbers."""
    lines = data.encoder.describe()
    if len(lines) > _COLUMNS_SHOWN or "design" in data.spec["dataset"]:
        odd = [line for line in lines if not line.endswith(": number")]
        plain = len(lines) - len(odd)
        lines = [*odd, f"{plain} columns of numbers"] if plain else odd
    return [f"{'' if index else 'Features':<11}{line}" for index, line in enumerate(lines)]


def _predictions(fitted: Fit) -> list[pd.DataFrame]:
    """The test rows' predictions in pieces, each row made by one process."""
    test = fitted.data.test
    own = np.array_split(np.arange(len(test)), ranks.size())[ranks.rank()]
    with reproducible(fitted.model.spec):
        pieces = [own[start : start + _ROWS_AT_ONCE] for start in range(0, len(own), _ROWS_AT_ONCE)]
        frames = [prediction_table(fitted.model, test[piece]) for piece in pieces]
    return [frame for each in ranks.from_all(frames) for frame in each]


def _write_coefficients(model: Model, folder: RunFolder, brief: bool) -> None:
    try:
        table = model.coefficients()
    except InputError:
        # Only a linear model of the targets has any.
        return
    with folder.writing(folders.COEFFICIENTS) as draft:
        write_batches(draft, [table.rename_axis("(term)").reset_index()])
    if not brief:
        title = "Coefficients, on the scale of log y" if model.loss.log_link else "Coefficients"
        print(f"\n{title}", table.to_string(), sep="\n")
