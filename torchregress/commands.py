"""Predicting from a file, and recalibrating on one, with a saved model."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from torchregress.distributions import Law
from torchregress.errors import InputError
from torchregress.model import Model
from torchregress.regions import Region
from torchregress.spec import checked
from torchregress.storage import load_model, save_model
from torchregress.tables import Roles, Rows, read_batches, write_batches
from torchregress.tables.columns import is_empty
from torchregress.tables.names import Header
from torchregress.tables.reading import column_names
from torchregress.tables.rows import numbers

_ROWS_AT_ONCE = 20_000
_CELLS_AT_ONCE = 2_000_000


def prediction_table(
    model: Model,
    rows: Rows,
    quantiles: Sequence[float] = (),
    log_volume: bool = False,
    pieces: int = 0,
    survival: Sequence[float] = (),
) -> pd.DataFrame:
    """The ids, each target's prediction and interval, what was asked for, and then the flags.

    Args:
        rows: Where they have uncensored targets, `in_region` says whether the region holds them.
        pieces: For how many of the region's pieces to give the centre and bounds.
        survival: The times t at which to give P(Y > t).
    """
    points = model.point(rows)
    lower, upper = model.interval(rows) if model.has_intervals else (points * torch.nan, points * torch.nan)
    ends = {"prediction": points, "lower": lower, "upper": upper}
    columns = _by_target(model, ends)
    if levels := sorted(set(quantiles)):
        values = model.quantiles(rows, levels).unbind(1)
        columns |= _by_target(model, dict(zip((f"q{level}" for level in levels), values, strict=True)))
    if times := sorted(set(survival)):
        names = (f"survival{time}".removesuffix(".0") for time in times)
        columns |= _by_target(model, dict(zip(names, model.survival(rows, times).unbind(1), strict=True)))
    if model.censored and model.calibrated and isinstance(model.predict(rows[:1]), Law):
        # Censoring can leave the calibrated interval open at one end, where the model still has a view.
        tail = (1 - model.coverage) / 2
        names = (f"uncalibrated_{end}" for end in ("lower", "median", "upper"))
        own = model.quantiles(rows, [tail, 0.5, 1 - tail]).unbind(1)
        columns |= _by_target(model, dict(zip(names, own, strict=True)))
    y = rows.y if model.calibrated and "lower" not in rows.extras else None
    if log_volume or pieces or y is not None:
        region = model.region(rows)
        if log_volume:
            columns["log_volume"] = region.log_volume().numpy(force=True)
        if pieces:
            columns |= _pieces(model, region, pieces)
        if y is not None:
            gaps = ~np.isfinite(y)
            inside = region.contains(torch.tensor(np.where(gaps, ends["lower"].numpy(force=True), y)))
            columns["in_region"] = pd.arrays.BooleanArray(inside.numpy(force=True), gaps.any(1))
    columns["far_outside"] = model.encoder.far_outside(rows.features)
    if clashes := sorted(columns.keys() & set(rows.ids.columns)):
        raise InputError(f"The id column {clashes[0]!r} has the name of an output column. Rename it.")
    return pd.concat([rows.ids, pd.DataFrame(columns, rows.ids.index)], axis=1)


def _by_target(model: Model, values: dict[str, Tensor]) -> dict[str, Any]:
    return {
        f"{target}_{kind}": value[:, j].numpy(force=True)
        for j, target in enumerate(model.targets)
        for kind, value in values.items()
    }


def _pieces(model: Model, region: Region, count: int) -> dict[str, Any]:
    """The same columns for every batch. The last piece grows to enclose any beyond it."""
    centre, lower, upper = (
        torch.nn.functional.pad(part, (0, 0, 0, count), value=torch.nan) for part in region.pieces()
    )
    found = (~lower[..., 0].isnan()).sum(1)
    over, last = found > count, count - 1
    lower[over, last] = lower[over, last:].nan_to_num(torch.inf, torch.inf, -torch.inf).amin(1)
    upper[over, last] = upper[over, last:].nan_to_num(-torch.inf, torch.inf, -torch.inf).amax(1)
    centre[over, last] = (lower[over, last] + upper[over, last]) / 2
    columns = {"n_pieces": found.numpy(force=True)}
    for k in range(count):
        parts = {"centre": centre, "lower": lower, "upper": upper}
        columns |= _by_target(model, {f"piece{k + 1}_{kind}": part[:, k] for kind, part in parts.items()})
    return columns


def predict_file(
    model_path: str,
    source: str,
    output: str,
    *,
    point: str | None = None,
    quantiles: Sequence[float] = (),
    log_volume: bool = False,
    region: bool = False,
    pieces: int = 4,
    survival: Sequence[float] = (),
    **columns: Any,
) -> list[str]:
    """Stream a file's predictions into another, and return the lines that sum them up."""
    _refuse_overwrite(output, source, model_path)
    if not 1 <= pieces <= 100:
        raise InputError(f"pieces must be from 1 to 100, not {pieces}.")
    model = load_model(model_path)
    model.spec = checked(model.spec | {"point": point or model.spec["point"]})
    roles = _roles(model, columns)
    header = Header(column_names(source))
    tally = Counter[str]()
    fixed = _fixed_exposure(roles, header)
    header.require(model.encoder.columns + columns.get("id", []) + columns.get("target", []))
    scored = all(name in header for name in roles.target) and not (roles.event or roles.lower)

    empty = header.require(model.encoder.columns)

    def tables() -> Iterator[pd.DataFrame]:
        for batch in _batches(model, roles, source, header, roles.target * scored):
            empty[:] = [name for name in empty if is_empty(batch[name])]
            rows = roles.select_inputs(batch.assign(**fixed))
            rows.y = numbers(batch[header.require(roles.target)]) if scored else None
            table = prediction_table(model, rows, quantiles, log_volume, pieces if region else 0, survival)
            tally.update(rows=len(table), far=int(table["far_outside"].sum()))
            tally.update(open=table.columns.str.endswith("_uncalibrated_upper").any())
            if "in_region" in table:
                tally.update(scored=int(table["in_region"].count()), inside=int(table["in_region"].sum()))
            yield table

    write_batches(output, tables())
    absent = [f"The input has no id column {name!r}." for name in roles.id if name not in header]
    absent += [f"Column {name!r} is empty in every row, so the predictions do without it." for name in empty]
    return [f"Wrote {tally['rows']:,} rows to {output}.", *absent, *_findings(model, tally)]


def _fixed_exposure(roles: Roles, header: Header) -> dict[str, float]:
    """The column to add where `exposure=` is one number for all rows."""
    if roles.exposure is None or roles.exposure in header:
        return {}
    try:
        return {roles.exposure: float(roles.exposure)}
    except ValueError:
        raise InputError(
            f"The input has no column {roles.exposure!r}. Name its exposures with exposure=COLUMN, "
            "or give exposure=1 for a rate."
        ) from None


def _findings(model: Model, tally: Counter[str]) -> Iterator[str]:
    if not model.calibrated:
        yield "This model is not calibrated, so its intervals have no guarantee. See torchregress calibrate."
    elif tally["open"]:
        yield "Censoring can leave a calibrated interval open (inf). The model's own is in *_uncalibrated_*."
    if tally["scored"]:
        share = tally["inside"] / tally["scored"]
        yield f"Region coverage {share:.3f} on {tally['scored']:,} rows (asked for {model.coverage})."
    if tally["far"]:
        yield f"Rows far outside the training data, where intervals may fail: {tally['far']:,} (far_outside)."


def calibrate_file(
    model_path: str,
    source: str,
    output: str,
    *,
    coverage: float | None = None,
    unlabelled: str | None = None,
    **columns: Any,
) -> list[str]:
    """Save a copy of a model that is calibrated on a file's rows, and return the lines that say so."""
    _refuse_overwrite(output, source, model_path, unlabelled or source)
    model = load_model(model_path)
    roles, header = _roles(model, columns), Header(column_names(source))
    roles.id, roles.features = [], header.require(model.encoder.columns)
    outcomes = roles.target + roles.event + roles.lower + roles.upper
    rows = roles.select(pd.concat(_batches(model, roles, source, header, outcomes)))
    if unlabelled is None:
        model.recalibrate(rows, coverage)
    else:
        new = pd.concat(_batches(model, Roles(), unlabelled, Header(column_names(unlabelled)), []))
        model.recalibrate(rows, coverage, unlabelled=Rows(new))
        rows.notes.append(f"Weighted for the shift, the rows are worth {model.effective_sample_size:,.0f}.")
    save_model(model, output)
    return [*rows.notes, f"Calibrated to coverage {model.coverage} on {len(rows):,} rows. Saved {output}."]


def _roles(model: Model, columns: dict[str, Any]) -> Roles:
    """The roles of training that still matter afterwards, changed by the command's options."""
    dataset = model.spec["dataset"] | model.spec["data"].get("roles", {})
    kept = ["id", "exposure", "x_error", "event", "lower", "upper", "missing"]
    if model.spec["calibration"]["mondrian"]:
        kept.append("group")
    for role in {"exposure", "group"} & set(columns):
        if role not in kept or not dataset.get(role):
            raise InputError(f"This model makes no use of {role}. Leave out {role}=.")
    target = dataset.get("target") if dataset.get("lower") else model.targets
    roles = Roles(**{role: dataset.get(role) for role in kept} | {"target": target} | columns)
    if "target" in columns and len(roles.target) != len(model.targets):
        raise InputError(f"target needs one column for each of {model.targets}.")
    return roles


def _batches(
    model: Model, roles: Roles, path: str, header: Header, more: list[str]
) -> Iterator[pd.DataFrame]:
    others = [name for name in (roles.exposure, roles.group, *roles.x_error.values()) if name]
    wanted = [*model.encoder.columns, *roles.id, *roles.x_error, *others, *more]
    size = min(_ROWS_AT_ONCE, _CELLS_AT_ONCE // max(len(header.names), model.encoder.n_outputs) + 1)
    return read_batches(path, size, text=[*roles.verbatim, *model.encoder.categories], columns=wanted)


def _refuse_overwrite(output: str, *inputs: str) -> None:
    if Path(output).is_dir():
        raise InputError(f"output={output} is a folder. Name a file.")
    for path in inputs:
        if Path(output).exists() and Path(path).exists() and Path(output).samefile(path):
            raise InputError(f"output={output} would overwrite the input {path}. Choose another name.")
