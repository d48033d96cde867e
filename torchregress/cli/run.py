"""One run: fit, test, write the folder, and say how it went."""

import random
import textwrap
import time
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from lightning.pytorch import LightningDataModule
from lightning.pytorch.utilities.seed import isolate_rng

from torchregress._utils import configs
from torchregress._utils.batches import Batch, chunks, complete, size, take
from torchregress._utils.configs import imports
from torchregress._utils.errors import InputError
from torchregress._utils.loaders import shard
from torchregress.cli import cross_validation, folders
from torchregress.cli.checkpoints import Log, SavedStages, logging_to
from torchregress.cli.folders import RunFolder, write_json
from torchregress.cli.inputs import ROWS_AT_ONCE
from torchregress.cli.predict import prediction_table
from torchregress.cli.processes import allow_workers, leading
from torchregress.cli.sources import is_table, open_data
from torchregress.data import RegressionDataModule
from torchregress.data.loaders import LoaderSplits, as_batch, has_loader
from torchregress.data.splits import Splits
from torchregress.methods import Fit, devices
from torchregress.methods.building import build_method
from torchregress.methods.config import Config, Spec, compose_spec, defaults
from torchregress.methods.fitting import fit_method, reproducible, split_data
from torchregress.methods.setup import placed
from torchregress.methods.training import Stages
from torchregress.model import Model
from torchregress.model.storage import save_model, saved_options
from torchregress.model.table import TableModel
from torchregress.report import report_model
from torchregress.report.evaluation import complete_rows
from torchregress.report.findings import Finding, Verdict, first_remedy, number, suggestion
from torchregress.tables import Rows, write_batches

_SCORES = {
    "log_volume": "log-volume",
    "rmse": "RMSE",
    "nll": "NLL",
    "crps": "CRPS",
    "pinball": "pinball",
    "gini": "Gini",
    "concordance": "concordance",
}
_COLUMNS_SHOWN = 40
_OF_THE_RUN = ("accelerator", "devices", "progress", "logger", "checkpoint_seconds", "rows_in_memory", "cv")
"""The settings of `trainer` that are not handed on to a loaded model's estimator."""


def run(spec: Spec, config: Config, folder: RunFolder, brief: bool = False) -> dict[str, Any]:
    """Fill a claimed folder, going on from its checkpoint if it has one, and return the metrics.

    Args:
        brief: Whether to print nothing, as in a sweep.
    """
    with logging_to(folder, spec) as log:
        validated = cross_validation.cross_validate(config, folder, brief)
        with leading(config.trainer, follow):
            devices.from_first((config, folder.path))
            with seeded_run(config):
                fitted, source = _fit(config, folder.path, brief, folder, log)
                fitted.model.metadata |= _metadata(spec)
                with folder.writing(folders.MODEL) as draft:
                    save_model(fitted.model, draft)
                test, predictions = _test(fitted, source, config)
        _write_coefficients(fitted.model, folder, brief)
        record = spec["provenance"]
        command = ["torchregress", "train", *record.get("flags", ()), *record["overrides"]]
        metrics: dict[str, Any] = {"n_test": 0}
        findings = None
        if line := cross_validation.describe(validated):
            fitted.notes.append(f"Cross-validation gives {line}.")
        if test is not None:
            with folder.writing(folders.PREDICTIONS) as draft:
                write_batches(draft, predictions)
        if test is not None and complete_rows(test).any():
            with seeded_run(config), folder.writing(folders.REPORT) as draft:
                tested = fitted.tested or fitted.model
                metrics, findings = report_model(draft, tested, test, command, fitted.notes)
        metrics = fitted.facts | metrics | validated | {"n_train": fitted.data.n_training}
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
    received: Any = devices.from_first(None)
    config, path = received
    with seeded_run(config):
        _test(*_fit(config, path, brief=True), config)


@contextmanager
def seeded_run(config: Config) -> Iterator[None]:
    """A data module may split its rows by any global generator, and must do so alike in every process."""
    with isolate_rng(include_cuda=False), reproducible(config.seed, config.trainer.threads):
        random.seed(config.seed)
        np.random.seed(config.seed)
        yield


def _fit(
    config: Config, path: Path, brief: bool, folder: RunFolder | None = None, log: Log | None = None
) -> tuple[Fit, LightningDataModule | None]:
    """The fit, and the user's data module if there is one."""
    allow_workers()
    if brief:
        config = replace(config, trainer=replace(config.trainer, progress=False))
    stages = SavedStages(config, path, folder, log)
    stages.check()
    method = build_method(config)
    source, rest = open_data(config)
    if rest is not None and path.is_dir():
        # The system's temporary folder is often small, or itself in memory.
        rest.scratch = path
    started = time.perf_counter()
    data = split_data(source, method, config.trainer, rest)
    read, module = (source.notes, None) if isinstance(source, Rows) else ([], source)
    del source
    calibrating = data.held_out("calibration", lambda batch: {"y": complete(batch)["y"]})
    targets = np.empty(0) if calibrating is None else calibrating["y"].numpy()
    if not is_table(config.dataset):
        stages.require_same_rows(zlib.crc32(np.sort(targets, axis=None).tobytes()))
    shown = [*read, *data.notes]
    if not brief:
        _print([*_readings(data, is_table(config.dataset)), *shown])
    fitted = fit_method(method, data, stages)
    fitted.facts["fit_seconds"] = time.perf_counter() - started
    fitted.facts.setdefault("n_calibration", len(targets))
    fitted.notes[:0] = read
    if not brief:
        _print([note for note in fitted.notes if note not in shown])
    return fitted, module


def _print(lines: list[str]) -> None:
    for line in lines:
        print(line, flush=True)


def _metadata(spec: Spec) -> dict[str, Any]:
    """What reads new rows as these were read, and the options with which `Regressor` fits the same model."""
    options, table = estimator_options(spec), spec["dataset"] if is_table(spec["dataset"]) else {}
    if table.get("missing") is not None:
        options["dataset.missing"] = table["missing"]
    return {"options": saved_options(options), "dataset": dict(table), "named": bool(table)}


def estimator_options(spec: Spec) -> Spec:
    """A run's settings as an estimator's options, without those that are its defaults."""
    usual, stock = defaults(), compose_spec({})
    options = {key: spec[key] for key in ("point", "effort") if spec[key] != usual[key]}
    for group in ("method", "backbone", "constraint", "calibration"):
        if spec[group] != stock[group]:
            options |= _group_options(group, spec[group], usual.get(group, {}))
    # An estimator holds out no test rows unless it is told to.
    usual["trainer"]["test_fraction"] = 0
    for key, value in spec["trainer"].items():
        if key not in _OF_THE_RUN and (key, value) not in usual["trainer"].items():
            options[f"trainer.{key}"] = value
    return options


def _group_options(group: str, settings: Spec, usual: Spec) -> Spec:
    """A packaged choice and the changes to it, or else the settings, less those of the user's own class."""
    if "_target_" in settings and group != "method":
        kept = ("frozen", "strategy", "mondrian", "law", "by")
        return {f"{group}.{key}": settings[key] for key in kept if settings.get(key)}
    for name in configs.choices(group):
        packaged = usual | configs.read(f"{group}/{name}")
        if packaged.keys() == settings.keys() and packaged["name"] == settings["name"]:
            changed = {f"{group}.{key}": value for key, value in settings.items() if value != packaged[key]}
            # The method's name is an argument of the estimator.
            return changed if group == "method" else {group: name} | changed
    return {group: {key: value for key, value in settings.items() if not imports(key, value)}}


def _readings(data: Splits, in_full: bool) -> list[str]:
    """How each column was read. A long list keeps the columns that are not plain numbers."""
    if not isinstance(data, RegressionDataModule) or data.encoder is None:
        return [f"{'Inputs':<11}of shape {tuple(data.example()['x'].shape[1:])}"]
    lines = data.encoder.describe()
    if len(lines) > _COLUMNS_SHOWN or not in_full:
        odd = [line for line in lines if not line.endswith(": number")]
        plain = len(lines) - len(odd)
        lines = [*odd, f"{plain} columns of numbers"] if plain else odd
    return [f"{'' if index else 'Features':<11}{line}" for index, line in enumerate(lines)]


def _test(
    fitted: Fit, module: LightningDataModule | None, config: Config
) -> tuple[Rows | Batch | None, list[pd.DataFrame]]:
    """The test rows, if there are any, and their predictions in pieces, each row made by one process."""
    model, data = fitted.tested or fitted.model, fitted.data
    with placed(model.embedding, Stages(config.trainer).device):
        test = data.test if module is None else data.held_out("test", model.embed)
    if not test:
        return None, []
    ids = None if module is None else _ids(test, data, carved=not has_loader(module, "test_dataloader"))
    own = np.array_split(np.arange(len(test if ids is None else ids)), devices.size())[devices.rank()]

    def predicted(piece: np.ndarray) -> pd.DataFrame:
        if ids is None:
            return prediction_table(model, test[piece])
        return prediction_table(model, take(test, torch.from_numpy(piece)), ids=ids.iloc[piece])

    # With more processes than rows, some have none.
    frames = [predicted(own[rows]) for rows in chunks(len(own), ROWS_AT_ONCE) if len(own)]
    return test, [frame for each in devices.from_all(frames) for frame in each]


def _ids(test: Batch, data: LoaderSplits, carved: bool) -> pd.DataFrame:
    """Each test row's position, in its loader or the data set that it was carved from, and its targets."""
    loader, positions = data.loaders["test"], np.arange(size(test))
    if "weight" in test:
        # Rows of weight 0 were left out.
        weights = [as_batch(data.hooks(batch))["weight"] for batch in shard(loader, 0, 1)]
        positions = np.flatnonzero(torch.cat(weights))
    if carved:
        positions = np.asarray(loader.dataset.indices)[positions]
    return pd.DataFrame({"row": positions} | dict(zip(data.targets, test["y"].numpy().T, strict=True)))


def _write_coefficients(model: Model, folder: RunFolder, brief: bool) -> None:
    if not isinstance(model, TableModel):
        return
    try:
        table = model.coefficients()
    except InputError:
        # Only a linear model of the targets has any.
        return
    shown = table
    with suppress(InputError):
        details = model.coefficient_table()
        shown = details[["coefficient", "std_error", "lower", "upper", "p_value"]]
        more = (details.loc[name].drop(columns="coefficient").add_prefix(f"{name}_") for name in table)
        table = pd.concat([table, *more], axis=1)
    with folder.writing(folders.COEFFICIENTS) as draft:
        write_batches(draft, [table.rename_axis("(term)").reset_index()])
    if not brief:
        title = "Coefficients, on the scale of log y" if model.loss.log_link else "Coefficients"
        print(f"\n{title}", shown.to_string(float_format=number), sep="\n")


def summary(
    metrics: Mapping[str, Any],
    findings: Mapping[str, Finding] | None = None,
    command: Sequence[str] | None = None,
) -> str:
    """The headline figures of metrics.json, then each problem in the report's findings and one remedy.

    Examples:
        >>> print(summary({"n_test": 600, "n_calibration": 210, "coverage": 0.9, "rmse": 1.25}))
        Rows       600 to test, 210 to calibrate
        Coverage   90.0% in the region
        Scores     RMSE 1.25
    """
    scores = [
        f"{label} {number(metrics[key])}" for key, label in _SCORES.items() if metrics.get(key) is not None
    ]
    lines = [
        ("Rows", f"{metrics.get('n_test', 0):,} to test, {metrics.get('n_calibration', 0):,} to calibrate"),
        ("Coverage", _coverage(metrics, "coverage", "in the region") + _allowed(metrics)),
        ("Intervals", _coverage(metrics, "box_coverage", "within them") + _width(metrics)),
        ("", _single_values(metrics)),
        ("Updated", _coverage(metrics, "updated_coverage", "within them, if given each outcome in turn")),
        ("Scores", ", ".join(scores)),
        ("Folds", cross_validation.describe(metrics)),
        ("Total", _total(metrics)),
    ]
    made = [finding for finding in (findings or {}).values() if finding.verdict is not Verdict.SKIPPED]
    failures = [finding for finding in made if finding.verdict is Verdict.FAIL]
    if made:
        lines.append(("Checks", f"{len(failures) or 'none'} of {len(made)} found a problem"))
    lines += [
        ("", textwrap.fill(f"- {finding.text}", 88, subsequent_indent=" " * 13)) for finding in failures
    ]
    # These explain a coverage above its range, and name a better method for counts and zeros.
    remarks = [each for key, each in (findings or {}).items() if key in ("coverage", "counts")]
    lines += [("Note", _remark(each)) for each in remarks if each.verdict is Verdict.NOTE]
    if remedy := first_remedy(findings or {}):
        lines.append(("Try", suggestion(remedy, command)))
    return "\n".join(f"{label:<11}{text}" for label, text in lines if text)


def _coverage(metrics: Mapping[str, Any], key: str, where: str) -> str:
    if key in metrics:
        return f"{metrics[key]:.1%} {where}"
    if f"{key}_at_least" in metrics:
        return f"{metrics[f'{key}_at_least']:.1%} to {metrics[f'{key}_at_most']:.1%} {where}, given censoring"
    return ""


def _allowed(metrics: Mapping[str, Any]) -> str:
    if "coverage_expected_low" not in metrics:
        return ""
    return (
        f" (chance allows {metrics['coverage_expected_low']:.1%} to {metrics['coverage_expected_high']:.1%})"
    )


def _single_values(metrics: Mapping[str, Any]) -> str:
    if not (share := metrics.get("single_value_share")):
        return ""
    return f"{share:.1%} allow a single value, such as [0, 0], and have no log-volume"


def _total(metrics: Mapping[str, Any]) -> str:
    ratio = metrics.get("predicted_over_actual")
    return "" if ratio is None else f"the predictions add up to {ratio:.1%} of the targets"


def _remark(finding: Finding) -> str:
    methods = " or ".join(f"method={name}" for name in finding.methods)
    text = f"{finding.text} See {methods}." if methods else finding.text
    return textwrap.fill(text, 88, subsequent_indent=" " * 11)


def _width(metrics: Mapping[str, Any]) -> str:
    return "" if metrics.get("box_width") is None else f", mean width {number(metrics['box_width'])}"
