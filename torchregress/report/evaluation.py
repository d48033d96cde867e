"""A model on test rows: the evidence that the report weighs, and the content of metrics.json."""

import copy
import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from torchregress import metrics
from torchregress._utils import configs
from torchregress._utils.batches import Batch, is_complete, size, split, subsample, take, target_ends
from torchregress._utils.errors import InputError
from torchregress.methods.building import build_method
from torchregress.methods.config import compose
from torchregress.metrics.calibration import curve_error
from torchregress.metrics.inputs import reduce
from torchregress.metrics.scores import cde_from_draws
from torchregress.model import Model
from torchregress.model.checks import check_training, coverage_weights
from torchregress.model.model import seeded
from torchregress.model.table import TableModel, as_batch
from torchregress.regions import Box, Region
from torchregress.report.baseline import model_scores
from torchregress.report.evidence import Evidence, coverage_bounds
from torchregress.report.lifetimes import has_lifetimes, lifetimes
from torchregress.report.scoring import ROWS_AT_ONCE
from torchregress.report.tariff import tariff
from torchregress.tables import Encoder, Rows, as_numbers, kind_of

MOST_COUNTED = 100_000
"""Coverage, widths and errors use at most this many test rows."""

MOST_EXAMINED = 2000
"""Volumes, scores and diagnostics use at most this many, and fewer beyond three targets."""

MOST_FEATURES, MOST_PLOTTED = 200, 3
DISTANT_ROWS, DISTANCES = 32, (2.0, 4.0)


def evaluate(model: Model, test: Rows | Batch) -> dict[str, Any]:
    """The flat content of metrics.json. A figure that the method or the rows cannot give is left out.

    One that is infinite or undefined is None, since JSON has no such numbers.

    Args:
        test: `Rows`, for a `TableModel`, or a batch of features from `Model.embed`.
    """
    return assess(model, test)[1]


def gather(model: Model, test: Rows | Batch) -> Evidence:
    """What the model says of the test rows, or of a fixed random sample of them if they are many."""
    return _evidence(_Sample.of(model, test))


def assess(model: Model, test: Rows | Batch) -> tuple[Evidence, dict[str, Any]]:
    """The results of `gather` and of `evaluate`, which share their work."""
    sample, given = _Sample.of(model, test), model
    evidence, model, rows = _evidence(sample), sample.model, sample.counted
    figures: dict[str, Any] = {} if evidence.region is None else _region_figures(model, rows, evidence)
    figures |= _scores(model, rows, evidence)
    if "rmse" in figures and sample.n_test < len(test if isinstance(test, Rows) else test["y"]):
        figures |= _observed_rmse(given, test)
    if has_lifetimes(sample.examined):
        unconditional = model.predict(
            {name: each for name, each in sample.examined.items() if name != "entry"}
        )
        own, sections = lifetimes(unconditional, sample.examined, model.targets[0])
        figures, evidence.sections = figures | own, [*evidence.sections, *sections]
    finite = {name: float(value) if math.isfinite(value) else None for name, value in figures.items()}
    counts = {
        "n_calibration": model.box_calibrator.n_calibration,
        "n_test": sample.n_test,
        "n_examined": len(evidence.y),
    }
    return evidence, finite | counts


def complete_rows(test: Rows | Batch) -> np.ndarray:
    """Which rows have all their targets, (n,). Every figure but each target's own RMSE is of those."""
    return test.complete if isinstance(test, Rows) else is_complete(test).numpy(force=True)


@dataclass
class _Sample:
    """A model on the CPU, and test rows that are encoded and embedded.

    They are always shuffled, so that the first are typical even of a sorted table.

    Attributes:
        counted: At most `MOST_COUNTED` rows.
        examined: The first of those.
        x, names: What the checks take for the features of the examined rows.
        moved: The first rows with their features farther from the mean by a factor, if any can be moved.
        learned: Whether `x` holds what a backbone has learned.
    """

    model: Model
    n_test: int
    counted: Batch
    examined: Batch
    x: Tensor
    names: list[str]
    moved: Callable[[float], Batch] | None
    learned: bool

    @classmethod
    def of(cls, model: Model, test: Rows | Batch) -> Self:
        d = len(model.targets)
        y = test.y if isinstance(test, Rows) else test.get("y")
        if y is None or not len(y) or y.shape[1:] != (d,):
            raise InputError(f"Testing needs rows with the model's {d} targets.")
        whole = np.flatnonzero(complete_rows(test))
        if not len(whole):
            raise InputError("Testing needs some rows that have all the targets.")
        order = np.random.default_rng(0).permutation(whole)[:MOST_COUNTED]
        first = slice(min(MOST_EXAMINED, max(300, 3 * MOST_EXAMINED // d)))
        encoder = model.encoder if isinstance(model, TableModel) else None
        if isinstance(test, Rows):
            test = test[order]
            counted = model.batch(test)
        else:
            counted = take(test, torch.from_numpy(order))
        counted = {name: each.cpu() if isinstance(each, Tensor) else each for name, each in counted.items()}
        counted |= {name: counted[name].double() for name in counted.keys() & {"y", "lower", "upper"}}
        model = model if model.device.type == "cpu" else copy.deepcopy(model).cpu()
        examined, is_table = take(counted, first), isinstance(test, Rows) and encoder is not None
        if isinstance(test, Rows) and encoder is not None:
            x, names = _columns(encoder, test[first], as_batch(test[first], encoder)["x"])
            moved = _moving_columns(model, encoder, test[:DISTANT_ROWS])
        else:
            x, names = _features(model, examined["x"])
            moved = _moving_features(model, take(examined, slice(DISTANT_ROWS)))
        return cls(
            model, len(whole), counted, examined, x, names, moved, model.method.own_backbone and not is_table
        )


def _evidence(sample: _Sample) -> Evidence:
    model, rows = sample.model, sample.examined
    lower, upper = target_ends(rows)
    evidence = Evidence(
        x=sample.x,
        y=lower,
        upper=upper,
        prediction=model.predict(rows),
        region=_region(model, rows) if model.has_intervals else None,
        coverage=model.coverage,
        n_calibration=round(model.effective_sample_size) if model.calibrated else None,
        features=sample.names,
        targets=model.targets,
        groups=[str(label) for label in rows["group"]] if "group" in rows else None,
        n_folds=model.n_folds,
        by_group=model.calibrated and model.method.by_group,
        shifted=bool(len(model.box_calibrator.weights)) and not model.method.covers,
        method=model.method.name,
        usable=_usable(model, rows),
        expectiles=model.loss.predicts == "expectiles",
        robust=model.loss.robust,
        mass_at_zero=model.loss.mass_at_zero,
        own_backbone=model.method.own_backbone,
        learned=sample.learned,
        entry=rows.get("entry"),
        covers=model.method.covers,
        weights=coverage_weights(model.method, sample.counted),
    )
    if evidence.region is not None:
        evidence.examples = lambda count: _region(model, take(rows, slice(count)))
        evidence.distant = lambda: _distant(model, sample.moved)
        if size(sample.counted) > size(rows):
            parts = split(sample.counted, ROWS_AT_ONCE)
            evidence.all_rows = torch.cat(
                [coverage_bounds(_region(model, part), *target_ends(part)) for part in parts]
            )
    return evidence


def _region_figures(model: Model, rows: Batch, evidence: Evidence) -> dict[str, Any]:
    surely, possibly, n = evidence.tally
    starts, ends = zip(*map(model.interval, split(rows, ROWS_AT_ONCE)), strict=True)
    box = Box(torch.cat(starts), torch.cat(ends))
    lower, upper = target_ends(rows)
    in_box = reduce(coverage_bounds(box, lower, upper), "mean", evidence.weights)
    figures: dict[str, Any]
    if lower.equal(upper):
        covered = (evidence.own_rows if evidence.all_rows is None else evidence.all_rows)[:, 0]
        figures = {"coverage": reduce(covered, "mean", evidence.weights), "box_coverage": in_box[0]}
        for measure in sorted(rows.keys() & {"weight", "exposure"}):
            figures[f"coverage_by_{measure}"] = reduce(covered, "mean", rows[measure])
        if evidence.covers:
            figures["coverage_by_row"] = reduce(covered, "mean")
        figures["coverage_ci_low"], figures["coverage_ci_high"] = metrics.binomial_interval(surely, n)
        figures |= _by_target("marginal_coverage", metrics.marginal_coverage(box, lower), model)
        if len(evidence.y) > 1:
            figures["worst_slab_coverage"] = metrics.worst_slab_coverage(
                evidence.covered, evidence.x
            ).coverage
        if len(model.targets) == 1:
            figures["interval_score"] = metrics.interval_score(box, lower, model.coverage)
    else:
        figures = {"coverage_at_least": surely / n, "coverage_at_most": possibly / n}
        figures |= {"box_coverage_at_least": in_box[0], "box_coverage_at_most": in_box[1]}
        figures["censored_share"] = (lower != upper).any(1).double().mean()
    allowed = metrics.coverage_range(evidence.n_calibration, n, model.coverage)
    figures["coverage_expected_low"], figures["coverage_expected_high"] = allowed
    width = metrics.interval_width(box)
    return figures | _volumes(evidence) | {"box_width": width.mean()} | _by_target("box_width", width, model)


def _volumes(evidence: Evidence) -> dict[str, Tensor]:
    """A region without volume has no logarithm to average, so it is counted instead."""
    volume = evidence.log_volume
    return {
        "log_volume": volume[~volume.isneginf()].mean(),
        "single_value_share": evidence.single_valued.double().mean(),
        "empty_share": (volume.isneginf() & ~evidence.single_valued).double().mean(),
        "unbounded_share": volume.isposinf().double().mean(),
    }


def _scores(model: Model, rows: Batch, evidence: Evidence) -> dict[str, Any]:
    figures = {
        name: each.mean() for name, each in model_scores(evidence).items() if name not in ("mse", "mae")
    }
    if evidence.law is not None:
        figures["calibration_error"] = curve_error(metrics.calibration_curve(evidence.pit))
    y, upper = target_ends(rows)
    if not y.equal(upper):
        return figures
    if evidence.law is not None and len(model.targets) > 1:
        figures["energy_score"] = metrics.energy_score(
            evidence.draws, evidence.y, partners=len(evidence.draws), fair=False
        )
    if evidence.law is not None and len(model.targets) == 1 and not evidence.has_atoms:
        figures["cde_loss"] = cde_from_draws(evidence.law, evidence.draws, evidence.y).mean()
    points = torch.cat([model.point(part) for part in split(rows, ROWS_AT_ONCE)])
    errors = points - y
    figures |= {"rmse": metrics.rmse(points, y), "mae": errors.abs().mean()}
    figures |= _by_target("rmse", errors.square().mean(0).sqrt(), model)
    if len(model.targets) == 1:
        figures |= _robust_errors(points, y, is_rate="exposure" in model.loss.roles)
    if (y >= 0).all() and y.sum() > 0:
        figures["predicted_over_actual"] = points.sum() / y.sum()
    if "exposure" in model.loss.roles and (y >= 0).all():
        for target in y.sum(0).nonzero()[:, 0].tolist():
            name = model.targets[target]
            own, section = tariff(points, rows, target, name)
            figures |= {key + (f"/{name}" if y.shape[1] > 1 else ""): value for key, value in own.items()}
            evidence.sections = [*evidence.sections, section][:MOST_PLOTTED]
    by_frequency = metrics.error_by_frequency(points, y, y)
    return figures | {f"{name}_mae": each.nanmean() for name, each in by_frequency.items()}


def _observed_rmse(model: Model, test: Rows | Batch) -> dict[str, Tensor]:
    """Each target's, on all the rows that have it."""
    rows = subsample(model.batch(test), MOST_COUNTED)
    errors = torch.cat([model.point(part).cpu() - part["y"].cpu() for part in split(rows, ROWS_AT_ONCE)])
    return _by_target("rmse", errors.square().nanmean(0).sqrt(), model)


def _robust_errors(points: Tensor, y: Tensor, is_rate: bool) -> dict[str, Tensor]:
    """Also scaled by 1 + y, for a target that is never negative and is neither a count nor an amount."""
    kinds = {"": False} | ({"scaled_": True} if (y >= 0).all() and not is_rate else {})
    functions = {"bias": metrics.bias, "nmad": metrics.nmad, "outlier_rate": metrics.outlier_rate}
    return {
        prefix + name: function(points, y, scaled=scaled)[0]  # type: ignore[operator]
        for prefix, scaled in kinds.items()
        for name, function in functions.items()
    }


def _by_target(name: str, values: Tensor, model: Model) -> dict[str, Tensor]:
    if len(values) == 1:
        return {}
    return {f"{name}/{target}": value for target, value in zip(model.targets, values, strict=True)}


def _usable(model: Model, rows: Batch) -> list[str]:
    """Our methods that would train on such rows with this model's backbone and constraint."""
    kept = {name: getattr(model.method, name) for name in ("backbone", "constraint", "frozen", "coverage")}
    names = []
    for name in configs.choices("method"):
        # Hydra would take ten times as long to find the file by its name.
        method = replace(build_method(compose({"method": configs.read(f"method/{name}")})), **kept)
        with suppress(InputError), seeded(method.seed):
            loss = method.build_loss(model.schema.n_features, len(model.targets))
            check_training(method, loss, rows, model.targets)
            names.append(name)
    return names


def _region(model: Model, rows: Batch) -> Region:
    return model.region(rows) if model.calibrated else Box(*model.interval(rows))


def _distant(model: Model, moved: Callable[[float], Batch] | None) -> dict[float, Tensor]:
    if moved is None:
        return {}
    volumes = {}
    for factor in DISTANCES:
        # A model may well refuse inputs so far out, which leaves nothing to measure.
        with suppress(InputError):
            volumes[factor] = _region(model, moved(factor)).log_volume()
    return volumes


def _numbers(encoder: Encoder, rows: Rows) -> dict[str, np.ndarray]:
    """The features that are read as plain numbers, in the user's units."""
    columns = {name: rows.features[name] for name in encoder.numbers if name in rows.features}
    return {name: as_numbers(column) for name, column in columns.items() if kind_of(column) == "number"}


def _columns(encoder: Encoder, rows: Rows, encoded: Tensor) -> tuple[Tensor, list[str]]:
    """The encoded features, except that numbers keep their units, so that a slice can be named in them."""
    x = encoded[:, :MOST_FEATURES].numpy().astype(np.float64)
    names, numbers = encoder.names[:MOST_FEATURES], _numbers(encoder, rows)
    for index, name in enumerate(names):
        if name in numbers and not np.isnan(numbers[name]).all():
            x[:, index] = np.nan_to_num(numbers[name], nan=np.nanmedian(numbers[name]))
        elif name in encoder.numbers:
            names[index] = f"{name} (standardised)"
    return torch.from_numpy(x), names


def _moving_columns(model: Model, encoder: Encoder, rows: Rows) -> Callable[[float], Batch] | None:
    numbers = {name: values for name, values in _numbers(encoder, rows).items() if len(np.unique(values)) > 2}

    def moved(factor: float) -> Batch:
        features = rows.features.copy()
        for name, values in numbers.items():
            features[name] = factor * values - (factor - 1) * np.nanmean(values)
        return model.batch(replace(rows, features=features))

    return moved if numbers else None


def _features(model: Model, x: Tensor) -> tuple[Tensor, list[str]]:
    """The features that vary most, of rows that have no table. Flattened inputs get their units back."""
    x, noun = x.double(), "learned feature" if model.method.own_backbone else "feature"
    if model.embedding is not None and not model.method.own_backbone:
        centre, spread = model.embedding.scale
        x, noun = centre + spread * x, "input"
    kept = x.std(0, correction=0).topk(min(x.shape[1], MOST_FEATURES)).indices.sort().values
    return x[:, kept], [f"{noun} {index}" for index in kept.tolist()]


def _moving_features(model: Model, rows: Batch) -> Callable[[float], Batch] | None:
    """None for learned features, since no input need give them once they are moved."""
    if model.method.own_backbone or not model.schema.continuous:
        return None
    x, continuous = rows["x"], list(model.schema.continuous)
    offsets = torch.zeros_like(x)
    offsets[:, continuous] = (x - x.mean(0))[:, continuous]
    return lambda factor: rows | {"x": x + (factor - 1) * offsets}
