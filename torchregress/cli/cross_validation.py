"""`trainer.cv`: the whole recipe, fitted and tested on each of several folds of a table."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import pandas as pd

from torchregress._utils.errors import InputError
from torchregress.cli.folders import FOLDS, RunFolder, read_json, write_json
from torchregress.cli.sources import open_data
from torchregress.methods import Config, fit
from torchregress.report.evaluation import evaluate
from torchregress.report.findings import with_error
from torchregress.tables import Rows, folds

_SHOWN = {"coverage": "coverage", "log_volume": "log-volume", "rmse": "RMSE", "nll": "NLL", "crps": "CRPS"}
_NOT_AVERAGED = ("n_", "coverage_ci_", "coverage_expected_")
_OF_THE_LAST_FIT = ("callbacks", "profiler")
"""Arguments of Lightning's Trainer that may write files."""


def cross_validate(config: Config, folder: RunFolder, brief: bool) -> dict[str, Any]:
    """Each figure's mean over the folds, as cv_NAME, and its standard error, as cv_NAME_sem.

    Each fold's own figures are saved as it finishes, so that a resumed run goes on with the next.
    """
    if (count := config.trainer.cv) is None:
        return {}
    rows, rest = open_data(config)
    if not isinstance(rows, Rows) or rest is not None:
        raise InputError("trainer.cv needs a table that fits in memory. Leave it out.")
    extra = {key: value for key, value in config.trainer.extra.items() if key not in _OF_THE_LAST_FIT}
    config = replace(config, trainer=replace(config.trainer, devices=1, progress=False, extra=extra))
    saved = folder.path / FOLDS
    results = read_json(saved) if FOLDS in folder.files and saved.exists() else []
    for index, part in enumerate(folds(rows, count, config.seed, config.by_group)):
        if index < len(results):
            continue
        if not brief:
            print(f"Fold {index + 1} of {count}", flush=True)
        try:
            fitted = fit(config, part)
        except InputError as error:
            raise InputError(f"In fold {index + 1} of trainer.cv={count}: {error}") from None
        results.append(evaluate(fitted.model, fitted.data.test) | {"n_train": fitted.data.n_training})
        with folder.writing(FOLDS) as draft:
            write_json(draft, results)
    table, figures = pd.DataFrame(results, dtype=float), {"cv_folds": len(results)}
    for name, values in table.items():
        if not str(name).startswith(_NOT_AVERAGED):
            # A fold whose figure is infinite must not just drop out of the mean.
            figures |= {f"cv_{name}": values.mean(skipna=False), f"cv_{name}_sem": values.sem(skipna=False)}
    return {name: value if math.isfinite(value) else None for name, value in figures.items()}


def describe(figures: Mapping[str, Any]) -> str:
    """The main figures with their standard errors, or nothing if there were no folds.

    Examples:
        >>> describe({"cv_folds": 5, "cv_rmse": 1.25, "cv_rmse_sem": 0.031})
        'RMSE 1.250 ± 0.031 over 5 folds'
    """
    shown = [
        f"{label} {with_error(figures[f'cv_{key}'], figures[f'cv_{key}_sem'])}"
        for key, label in _SHOWN.items()
        if figures.get(f"cv_{key}") is not None
    ]
    return f"{', '.join(shown)} over {figures['cv_folds']} folds" if shown else ""
