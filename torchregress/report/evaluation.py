"""A model on test rows: the evidence that the report weighs, and the content of metrics.json."""

import copy
import math
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchregress import metrics
from torchregress._utils.errors import InputError
from torchregress.metrics.calibration import curve_error
from torchregress.model import Model
from torchregress.model.checks import methods_reading
from torchregress.model.encoding import roles
from torchregress.regions import Box, Region
from torchregress.report.baseline import model_scores
from torchregress.report.evidence import Evidence, coverage_bounds
from torchregress.report.scoring import in_pieces
from torchregress.tables import Rows, as_numbers, kind_of

MOST_COUNTED = 100_000
"""Coverage, widths and errors use at most this many test rows."""

MOST_EXAMINED = 2000
"""Volumes, scores and diagnostics use at most this many, and fewer beyond three targets."""

MOST_FEATURES = 200
DISTANT_ROWS, DISTANCES = 32, (2.0, 4.0)


def evaluate(model: Model, test: Rows, evidence: Evidence | None = None) -> dict[str, Any]:
    """The flat content of metrics.json. A figure that the method or the rows cannot give is left out.

    One that is infinite or undefined is None, since JSON has no such numbers.

    Args:
        evidence: The result of `gather` on the same rows, if it is already at hand.
    """
    model, counted = _on_cpu(model), _sample(test, MOST_COUNTED)
    evidence = evidence or gather(model, test)
    figures: dict[str, Any] = {} if evidence.region is None else _region_figures(model, counted, evidence)
    figures |= _scores(model, counted, evidence)
    counts = {
        "n_calibration": model.box_calibrator.n_calibration,
        "n_test": len(test),
        "n_examined": len(evidence.y),
    }
    return {name: float(value) if math.isfinite(value) else None for name, value in figures.items()} | counts


def gather(model: Model, test: Rows) -> Evidence:
    """What the model says of the test rows, or of a fixed random sample of them if they are many."""
    if test.y is None or not len(test) or test.y.shape[1] != len(model.targets):
        raise InputError(f"Testing needs rows with the model's {len(model.targets)} targets.")
    model, d = _on_cpu(model), len(model.targets)
    rows = _sample(test, min(MOST_EXAMINED, max(300, 3 * MOST_EXAMINED // d)))
    lower, upper = _ends(rows)
    x, features = _features(model, rows)
    evidence = Evidence(
        x=x,
        y=lower,
        upper=upper,
        prediction=model.predict(rows),
        region=_region(model, rows),
        coverage=model.coverage,
        n_calibration=round(model.box_calibrator.effective_sample_size) if model.calibrated else None,
        features=features,
        targets=model.targets,
        groups=None if rows.group is None else [str(label) for label in rows.group],
        by_group=model.calibrated and model.spec["calibration"]["mondrian"],
        shifted=bool(len(model.box_calibrator.weights)),
        method=model.spec["method"]["name"],
        usable=_usable(rows),
        expectiles=model.loss.predicts == "expectiles",
        robust=model.loss.robust,
        mass_at_zero=model.loss.mass_at_zero,
    )
    if evidence.region is not None:
        evidence.examples = lambda count: _own_region(model, rows[:count])
        evidence.distant = lambda: _distant(model, rows[:DISTANT_ROWS])
        if len(test) > len(rows):
            parts = in_pieces(_sample(test, MOST_COUNTED))
            evidence.all_rows = torch.cat(
                [coverage_bounds(_own_region(model, part), *_ends(part)) for part in parts]
            )
    return evidence


def _region_figures(model: Model, rows: Rows, evidence: Evidence) -> dict[str, Any]:
    surely, possibly, n = evidence.tally
    starts, ends = zip(*map(model.interval, in_pieces(rows)), strict=True)
    box = Box(torch.cat(starts), torch.cat(ends))
    lower, upper = _ends(rows)
    in_box = coverage_bounds(box, lower, upper).double().mean(0)
    if lower.equal(upper):
        figures = {"coverage": surely / n, "box_coverage": in_box[0]}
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


def _scores(model: Model, rows: Rows, evidence: Evidence) -> dict[str, Any]:
    figures = {
        name: each.mean() for name, each in model_scores(evidence).items() if name not in ("mse", "mae")
    }
    if evidence.law is not None:
        figures["calibration_error"] = curve_error(metrics.calibration_curve(evidence.pit))
    y, upper = _ends(rows)
    if not y.equal(upper):
        return figures
    if evidence.law is not None and len(model.targets) > 1:
        figures["energy_score"] = metrics.energy_score(
            evidence.draws, evidence.y, partners=len(evidence.draws), fair=False
        )
    points = torch.cat([model.point(part) for part in in_pieces(rows)])
    errors = points - y
    figures |= {"rmse": metrics.rmse(points, y), "mae": errors.abs().mean()}
    figures |= _by_target("rmse", errors.square().mean(0).sqrt(), model)
    if (y >= 0).all() and y.sum() > 0:
        figures["predicted_over_actual"] = points.sum() / y.sum()
    by_frequency = metrics.error_by_frequency(points, y, y)
    return figures | {f"{name}_mae": each.nanmean() for name, each in by_frequency.items()}


def _by_target(name: str, values: Tensor, model: Model) -> dict[str, Tensor]:
    if len(values) == 1:
        return {}
    return {f"{name}/{target}": value for target, value in zip(model.targets, values, strict=True)}


def _usable(rows: Rows) -> list[str] | None:
    """The methods that read all the roles which these rows have, or None if any will do."""
    if not (given := roles(rows)):
        return None
    return methods_reading(given)


def _on_cpu(model: Model) -> Model:
    return model if model.device.type == "cpu" else copy.deepcopy(model).cpu()


def _sample(rows: Rows, most: int) -> Rows:
    """Always shuffled, so that the first rows are typical even of a sorted table."""
    return rows[np.random.default_rng(0).permutation(len(rows))[:most]]


def _ends(rows: Rows) -> tuple[Tensor, Tensor]:
    return torch.tensor(rows.extras.get("lower", rows.y)), torch.tensor(rows.extras.get("upper", rows.y))


def _own_region(model: Model, rows: Rows) -> Region:
    return model.region(rows) if model.calibrated else Box(*model.interval(rows))


def _region(model: Model, rows: Rows) -> Region | None:
    """None for an uncalibrated model that has no intervals of its own."""
    return _own_region(model, rows) if model.has_intervals else None


def _numbers(model: Model, rows: Rows) -> dict[str, np.ndarray]:
    """The features that the model reads as plain numbers, in the user's units."""
    columns = {name: rows.features[name] for name in model.encoder.numbers if name in rows.features}
    return {name: as_numbers(column) for name, column in columns.items() if kind_of(column) == "number"}


def _features(model: Model, rows: Rows) -> tuple[Tensor, list[str]]:
    """The encoded features, except that numbers keep their units, so that a slice can be named in them."""
    x = model.encoder.transform(rows.features)[:, :MOST_FEATURES].astype(np.float64)
    names, numbers = model.encoder.names[:MOST_FEATURES], _numbers(model, rows)
    for index, name in enumerate(names):
        if name in numbers and not np.isnan(numbers[name]).all():
            x[:, index] = np.nan_to_num(numbers[name], nan=np.nanmedian(numbers[name]))
        elif name in model.encoder.numbers:
            names[index] = f"{name} (standardised)"
    return torch.from_numpy(x), names


def _distant(model: Model, rows: Rows) -> dict[float, Tensor]:
    numbers = {name: values for name, values in _numbers(model, rows).items() if len(np.unique(values)) > 2}
    volumes = {}
    for factor in DISTANCES if numbers else ():
        features = rows.features.copy()
        for name, values in numbers.items():
            features[name] = factor * values - (factor - 1) * np.nanmean(values)
        # A model may well refuse inputs so far out, which leaves nothing to measure.
        with suppress(InputError):
            volumes[factor] = _own_region(model, replace(rows, features=features)).log_volume()
    return volumes
