"""What is refused before training: rows that a method cannot take, and parts that do not go together."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.distributions import constraints

from torchregress._utils import configs
from torchregress._utils.batches import Batch, complete, is_complete, size, target_ends
from torchregress._utils.conformal import rows_needed
from torchregress._utils.errors import InputError
from torchregress._utils.registry import lookup
from torchregress.losses import Loss
from torchregress.model.method import Method

ROLES = frozenset({"exposure", "entry", "lower", "upper", "propensity", "x_error", "y_error"})
ROWS_TO_RECALIBRATE = 20
ENTRY_NOTE = "The calibrated intervals cover those who lived to enter, and not everyone who was born."

_ROLE_NAMES = {"lower": "censoring (event, or lower and upper)", "upper": "censoring"}
_SUM_TOLERANCE = 0.02
"""Proportions that were rounded to two digits add up to within this."""


def roles(batch: Batch) -> set[str]:
    """The entries of a batch that only some methods read."""
    return batch.keys() & ROLES


def check_training(method: Method, loss: Loss, rows: Batch, targets: Sequence[str]) -> None:
    """Refuse a method whose parts do not go together, or with these training rows."""
    check_roles(method, loss, rows)
    _check_constraint(method, loss, len(targets))
    _check_backbone(method, loss, len(targets))
    check_targets(method, loss, rows, targets)
    check_calibrator(method, loss, "lower" in rows)
    _check_recalibration(method, loss, rows)
    coverage_weights(method, rows)
    y = rows["y"]
    require_observed(y, targets)
    if (constant := ((y == y.nanmedian(0).values) | y.isnan()).all(0)).any():
        name = targets[int(constant.nonzero()[0])]
        raise InputError(f"Target {name!r} is the same in all training rows: nothing to predict.")
    if "entry" in rows and len(targets) > 1:
        raise InputError("Delayed entry serves one target. Fit a model for each.")
    if "lower" in rows:
        _check_censoring(loss, rows, targets)


def require_observed(y: Tensor, targets: Sequence[str]) -> None:
    """Refuse a target that every training row lacks."""
    if (absent := y.isnan().all(0)).any():
        name = targets[int(absent.nonzero()[0])]
        raise InputError(f"Target {name!r} is missing in all training rows. Add rows, or leave it out.")


def check_roles(method: Method, loss: Loss, rows: Batch) -> None:
    """Refuse a role that the method would ignore."""
    if ignored := roles(rows) - loss.roles:
        role = min(ignored)
        others = ", ".join(methods_reading({role}))
        alternative = " Or give the errors as ordinary features." if role == "x_error" else ""
        raise InputError(
            f"{method} would ignore the {_ROLE_NAMES.get(role, role)} that you gave. "
            f"Use one of: {others}.{alternative}"
        )


def methods_reading(wanted: set[str]) -> list[str]:
    """The names of our methods that read all of these roles."""
    losses = {name: configs.read(f"method/{name}")["loss"] for name in configs.choices("method")}
    return [name for name, loss in losses.items() if wanted <= lookup(loss, Loss, "loss").roles]


def check_targets(method: Method, loss: Loss, rows: Batch, targets: Sequence[str]) -> None:
    """Refuse targets outside the loss's support or the declared range, naming the first."""
    y = rows["y"]
    # A censored row only has to overlap the support.
    lower, upper = target_ends(rows)
    low, high = method.constraint.range(y.shape[1]).to(y)
    support, remedy = _support(loss)
    missing = y.isnan() & ~(y.isnan().all(1, True) | lower.isfinite() | upper.isfinite())
    faults = {
        "a target must be finite. Leave that row out": ~y.isfinite() & ~missing,
        f"{method} needs all of a row's targets. Leave that row out, or use method=mdn": (
            missing & (not loss.objective_type.masks)
        ),
        f"{method} needs {support}. Correct it, or use {remedy}": ~loss.support.check(upper) & ~missing,
        "that is below the declared range. Correct it, or change constraint.low": upper < low,
        "that is above the declared range. Correct it, or change constraint.high": lower > high,
    }
    for fault, bad in faults.items():
        if bad.any():
            row, column = bad.nonzero()[0].tolist()
            raise InputError(
                f"Target {targets[column]!r} is {y[row, column]:.12g}{_place(rows, row)}, but {fault}."
            )
    total = method.constraint.total
    if total is not None and (wrong := (y.sum(1) / total - 1).abs() > _SUM_TOLERANCE).any():
        row = int(wrong.nonzero()[0])
        raise InputError(
            f"The targets {list(targets)} add up to {y[row].sum():g}{_place(rows, row)}, not to {total:g}. "
            "Correct them, or set constraint.total."
        )


def check_calibration_rows(method: Method, rows: Batch, coverage: float) -> None:
    """Refuse rows too few to bound any region."""
    needed = rows_needed(1 - coverage)
    most, whose = size(rows), "got"
    if most and not is_complete(rows).all():
        rows = complete(rows)
        most, whose = size(rows), "the number that have all the targets is"
    if method.by_group and most:
        names, sizes = np.unique(require_groups(rows), return_counts=True)
        most = sizes.max()
        whose = f"even the largest group, {names.tolist()[sizes.argmax()]!r}, has"
    if most < needed:
        raise InputError(
            f"Calibration at coverage {coverage} needs {needed} rows, but {whose} {most}. Add rows."
        )


def check_rows_to_recalibrate(method: Method, rows: Batch) -> None:
    """Refuse rows too few both to correct the distribution and to calibrate."""
    needed = 2 * max(ROWS_TO_RECALIBRATE, rows_needed(1 - method.coverage))
    if method.recalibration is not None and size(rows) < needed:
        raise InputError(
            f"{method.recalibration.name} needs {needed} calibration rows, but got {size(rows)}. Add rows."
        )


def coverage_weights(method: Method, rows: Batch) -> Tensor | None:
    """What each row counts for in the coverage, (n,), unless all count alike."""
    if method.covers is not None and method.covers not in rows:
        argument = "sample_weight" if method.covers == "weight" else method.covers
        raise InputError(
            f"calibration.by={method.covers} needs each row's {method.covers}. "
            f"Give dataset.{method.covers}, or {argument}=."
        )
    return None if method.covers is None else rows[method.covers]


def require_groups(rows: Batch) -> np.ndarray:
    if "group" not in rows:
        raise InputError("calibration.mondrian needs each row's group. Give dataset.group, or groups=.")
    return rows["group"]


def _place(rows: Batch, row: int) -> str:
    return f" in row {int(rows['row'][row]) + 1}" if "row" in rows else " in some row"


def _support(loss: Loss) -> tuple[str, str]:
    """The targets that a loss takes, in words, and a method that takes more."""
    if loss.support.is_discrete:
        return "whole numbers of at least 0", "method=tweedie or method=mdn"
    if loss.support is constraints.positive:
        return "values above 0", "method=censored_gaussian" if "lower" in loss.roles else "method=tweedie"
    return "values of at least 0", "method=mdn"


def _check_censoring(loss: Loss, rows: Batch, targets: Sequence[str]) -> None:
    lowest = getattr(loss.support, "lower_bound", -torch.inf)
    open_ends: dict[str, Tensor] = {"right": rows["upper"].isposinf(), "left": rows["lower"] <= lowest}
    for side, is_open in open_ends.items():
        if (never_seen := (is_open | rows["y"].isnan()).all(0)).any():
            raise InputError(
                f"Target {targets[int(never_seen.nonzero()[0])]!r} is {side}-censored in every training row, "
                "so nothing fixes its size. An event is 1 where the target was seen."
            )


def _check_constraint(method: Method, loss: Loss, d: int) -> None:
    low, high = method.constraint.range(d)
    if method.constraint.total is not None:
        if d < 2:
            raise InputError(
                "constraint=simplex needs several targets. For one share, use constraint=bounded."
            )
        if loss.predicts != "point":
            raise InputError(
                f"constraint=simplex needs a point prediction, since neither the quantiles nor the draws of "
                f"{method} would add up. Use method=mse, or constraint=bounded."
            )
    if loss.support is not constraints.real and ((low > 0) | high.isfinite()).any():
        raise InputError(
            f"The distribution of {method} has its own range, from 0 upwards. For another, use method=mdn or "
            "method=quantile."
        )


def _check_backbone(method: Method, loss: Loss, d: int) -> None:
    if method.own_backbone:
        if "x_error" in loss.roles:
            raise InputError(
                f"{method} works on the features of a table and their errors, so it cannot take a backbone "
                "of your own. Use method=gaussian, or backbone=mlp."
            )
        return
    if method.linear and method.constraint.spectral_norm is not None:
        raise InputError("backbone=linear has no layers for a spectral norm. Use backbone=mlp.")
    if method.backbone.kind.monotone and method.constraint.total is not None:
        raise InputError("Shares of a fixed total cannot all rise. Use backbone=mlp with constraint=simplex.")
    if method.backbone.kind.monotone and not (loss.monotone and loss.n_locations(d)):
        raise InputError(f"No backbone can make {method} monotone. Use method=gaussian or backbone=mlp.")


def check_calibrator(method: Method, loss: Loss, censored: bool) -> None:
    """Refuse a calibrator that cannot score what the loss predicts."""
    calibrator = method.calibrator.kind
    predicts = "quantiles" if loss.predicts == "expectiles" else loss.predicts
    if method.trains_frontier:
        faults = {"is no mixture of Gaussians, from which SLS regions start": not hasattr(loss, "K")}
    else:
        lacking = "quantiles" if "quantiles" in calibrator.accepts else "distribution"
        faults = {f"predicts no {lacking}": not calibrator.accepts & {predicts, "tensor"}}
    if method.calibrate:
        faults["has censored rows, which only intervals and boxes can score"] = (
            censored and not calibrator.boxes
        )
        faults["has a range that an ellipsoid would leave"] = (
            calibrator.unbounded and loss.support is not constraints.real
        )
    for fault, found in faults.items():
        if found:
            raise InputError(
                f"{method.calibrator.name} does not suit {method}, which {fault}. Use calibration=auto."
            )
    if method.point_masses and (loss.predicts != "distribution" or loss.support is not constraints.real):
        raise InputError(
            f"{method} predicts no distribution on the whole line, so it can have no point masses. "
            "Leave them out, or use method=mdn."
        )


def _check_recalibration(method: Method, loss: Loss, rows: Batch) -> None:
    if method.recalibration is None:
        return
    name, kind = method.recalibration.name, method.recalibration.kind
    if loss.predicts != "distribution" or "lower" in rows:
        raise InputError(f"{name} needs a distribution and uncensored targets. Use calibration=auto.")
    if not kind.keeps_support and loss.support is not constraints.real:
        raise InputError(f"Stretching would move the distribution of {method} below 0. Use calibration=pit.")
    if not kind.multivariate and rows["y"].shape[1] > 1:
        raise InputError("calibration=pit serves one target. Use calibration=variance_scaling for several.")
