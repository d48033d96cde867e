"""What is refused before training: rows that a method cannot take, and parts that do not go together."""

import numpy as np
import torch
from torch.distributions import constraints

from torchregress._utils.errors import InputError, unknown
from torchregress._utils.registry import registered
from torchregress.calibration import Calibrator, rows_needed
from torchregress.calibration.boxes import BoxCalibrator
from torchregress.losses import Loss, MultiQuantileLoss, SIMEXLoss
from torchregress.model.config import Spec, choices, compose
from torchregress.model.encoding import roles
from torchregress.model.heads import declared_range
from torchregress.model.parts import has_law, region_config
from torchregress.tables import Rows

ROWS_TO_RECALIBRATE = 20

_ROLE_NAMES = {"lower": "censoring (event, or lower and upper)", "upper": "censoring"}
_SUM_TOLERANCE = 0.02
"""Shares that were rounded to two digits add up to within this."""


def check_rows(spec: Spec, loss: Loss, rows: Rows, seen: Rows, calibration: Rows) -> None:
    """Refuse what would fail or mislead later, given all rows, those that train and those that calibrate."""
    assert seen.y is not None
    check_roles(spec, loss, rows)
    _check_constraint(spec, loss, len(rows.targets))
    _check_backbone(spec, loss, len(rows.targets))
    check_targets(spec, loss, rows)
    if spec["calibration"]["name"] != "none":
        _check_calibrator(spec, loss, rows)
        _check_recalibration(spec, loss, calibration)
        check_calibration_rows(spec, calibration, spec["coverage"])
    varies = np.ptp(seen.y, axis=0) > 0
    if not varies.all():
        name = rows.targets[varies.argmin()]
        raise InputError(f"Target {name!r} is the same in all training rows: nothing to predict.")
    if "lower" in seen.extras:
        _check_censoring(loss, seen)


def check_roles(spec: Spec, loss: Loss, rows: Rows) -> None:
    """Refuse a role that the method would ignore."""
    if ignored := roles(rows) - loss.roles:
        role = min(ignored)
        others = ", ".join(methods_reading({role}))
        other_cure = " Or give the errors as ordinary features." if role == "x_error" else ""
        raise InputError(
            f"{_method(spec)} would ignore the {_ROLE_NAMES.get(role, role)} that you gave. "
            f"Use one of: {others}.{other_cure}"
        )


def methods_reading(wanted: set[str]) -> list[str]:
    """The names of the methods that read all of these roles."""
    losses = {name: compose({"method": name})["method"]["loss"] for name in choices("method")}
    return [name for name, loss in losses.items() if wanted <= registered(Loss)[loss].roles]


def check_targets(spec: Spec, loss: Loss, rows: Rows) -> None:
    """Refuse targets outside the law's support or the declared range, naming the first."""
    y = torch.tensor(rows.y)
    # A censored row only has to overlap the support.
    lower, upper = (torch.tensor(rows.extras[end]) if end in rows.extras else y for end in ("lower", "upper"))
    low, high = declared_range(spec["constraint"], y.shape[1])
    support, cure = _support(loss)
    _refuse(~loss.support.check(upper), rows, f"{_method(spec)} needs {support}. Correct it, or use {cure}")
    for outside, side, end in ((upper < low, "below", "low"), (lower > high, "above", "high")):
        _refuse(outside, rows, f"that is {side} the declared range. Correct it, or change constraint.{end}")
    if spec["constraint"]["name"] == "simplex":
        _check_sums(rows, y.sum(1), high[0].item())


def _check_sums(rows: Rows, sums: torch.Tensor, total: float) -> None:
    if (wrong := (sums / total - 1).abs() > _SUM_TOLERANCE).any():
        row = int(wrong.nonzero()[0])
        raise InputError(
            f"The targets {rows.targets} add up to {sums[row]:g} in row "
            f"{rows.features.index[row] + 1}, not to {total:g}. Correct them, or set constraint.total."
        )


def check_calibration_rows(spec: Spec, rows: Rows, coverage: float) -> None:
    """Refuse rows too few to bound any region."""
    needed = rows_needed(1 - coverage)
    most, whose = len(rows), "got"
    if spec["calibration"]["mondrian"] and most:
        names, sizes = np.unique(require_groups(rows), return_counts=True)
        most = sizes.max()
        whose = f"even the largest group, {names[sizes.argmax()]!r}, has"
    if most < needed:
        raise InputError(
            f"Calibration at coverage {coverage} needs {needed} rows, but {whose} {most}. Add rows."
        )


def require_groups(rows: Rows) -> np.ndarray:
    if rows.group is None:
        raise InputError("calibration.mondrian needs each row's group. Give dataset.group, or groups=.")
    return rows.group


def _method(spec: Spec) -> str:
    return f"method={spec['method']['name']}"


def _support(loss: Loss) -> tuple[str, str]:
    """The targets that a loss takes, in words, and a method that takes more."""
    if loss.support.is_discrete:
        return "whole numbers of at least 0", "method=tweedie or method=mdn"
    if loss.support is constraints.positive:
        return "values above 0", "method=censored_gaussian" if "lower" in loss.roles else "method=tweedie"
    return "values of at least 0", "method=mdn"


def _refuse(bad: torch.Tensor, rows: Rows, fault: str) -> None:
    assert rows.y is not None
    if bad.any():
        row, column = bad.nonzero()[0].tolist()
        place = f"{rows.y[row, column]:.12g} in row {rows.features.index[row] + 1}"
        raise InputError(f"Target {rows.targets[column]!r} is {place}, but {fault}.")


def _check_censoring(loss: Loss, rows: Rows) -> None:
    lowest = getattr(loss.support, "lower_bound", -np.inf)
    open_ends = {"right": rows.extras["upper"] == np.inf, "left": rows.extras["lower"] <= lowest}
    for side, is_open in open_ends.items():
        if (never_seen := is_open.all(0)).any():
            name = rows.targets[never_seen.argmax()]
            raise InputError(
                f"Target {name!r} is {side}-censored in every training row, so nothing fixes "
                "its size. An event is 1 where the target was seen."
            )


def _check_constraint(spec: Spec, loss: Loss, d: int) -> None:
    low, high = declared_range(spec["constraint"], d)
    if spec["constraint"]["name"] == "simplex":
        if d < 2:
            raise InputError(
                "constraint=simplex needs several targets. For one share, use constraint=bounded."
            )
        if has_law(loss) or isinstance(loss, MultiQuantileLoss):
            raise InputError(
                f"constraint=simplex needs a point prediction, since neither the quantiles nor the draws of "
                f"{_method(spec)} would add up. Use method=mse, or constraint=bounded."
            )
    if loss.support is not constraints.real and ((low > 0) | high.isfinite()).any():
        raise InputError(
            f"The law of {_method(spec)} has its own range, from 0 upwards. For another, use method=mdn or "
            "method=quantile."
        )


def _check_backbone(spec: Spec, loss: Loss, d: int) -> None:
    name, constraint = spec["backbone"]["name"], spec["constraint"]
    if name == "Linear" and constraint.get("spectral_norm"):
        raise InputError("backbone=linear has no layers for a spectral norm. Use backbone=mlp.")
    if name == "Monotone" and constraint["name"] == "simplex":
        raise InputError("Shares of a fixed total cannot all rise. Use backbone=mlp with constraint=simplex.")
    if name == "Monotone" and (isinstance(loss, SIMEXLoss) or not loss.n_locations(d)):
        raise InputError(
            f"No backbone can make {_method(spec)} monotone. Use method=gaussian or backbone=mlp."
        )


def _check_calibrator(spec: Spec, loss: Loss, rows: Rows) -> None:
    if (name := region_config(spec)["name"]) not in registered(Calibrator):
        raise unknown("calibration", name, registered(Calibrator))
    box = issubclass(registered(Calibrator)[name], BoxCalibrator)
    law = has_law(loss)
    faults = {
        "is not trained for SLS regions, as method=sls is": name == "SLSConformal"
        and spec["method"]["region"]["name"] != name,
        "predicts no distribution": not box and not law,
        "predicts no quantiles": name == "CQR" and not law and not isinstance(loss, MultiQuantileLoss),
        "has censored rows, which only intervals and boxes can score": not box and "lower" in rows.extras,
        "has a range that an ellipsoid would leave": name == "EllipsoidConformal"
        and loss.support is not constraints.real,
    }
    for fault, found in faults.items():
        if found:
            raise InputError(f"{name} does not suit {_method(spec)}, which {fault}. Use calibration=auto.")


def _check_recalibration(spec: Spec, loss: Loss, rows: Rows) -> None:
    if (name := spec["calibration"].get("law")) is None:
        return
    if not has_law(loss) or "lower" in rows.extras:
        raise InputError(f"{name} needs a distribution and uncensored targets. Use calibration=auto.")
    if name == "VarianceScaling" and loss.support is not constraints.real:
        raise InputError(f"Stretching would move the law of {_method(spec)} below 0. Use calibration=pit.")
    if name == "PITRecalibration" and len(rows.targets) > 1:
        raise InputError("calibration=pit serves one target. Use calibration=variance_scaling for several.")
    if len(rows) < (needed := 2 * max(ROWS_TO_RECALIBRATE, rows_needed(1 - spec["coverage"]))):
        raise InputError(f"{name} needs {needed} calibration rows, but got {len(rows)}. Add rows.")
