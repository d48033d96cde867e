"""Predicting from a file with a saved model."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from torchregress._utils.batches import Batch, chunks
from torchregress._utils.errors import InputError, require_known
from torchregress.cli.densities import Stack, check_stacked, grid_points, place_name
from torchregress.cli.inputs import (
    InputTable,
    array_rows,
    load_on,
    read_arrays,
    refuse_overwrite,
    refuse_table_options,
    roles_of,
    rows_at_once,
)
from torchregress.model import Model
from torchregress.model.checks import ENTRY_NOTE
from torchregress.model.table import TableModel
from torchregress.regions import Region
from torchregress.tables import (
    Encoder,
    Header,
    Layout,
    Rows,
    column_names,
    is_empty,
    write_batches,
)

_PIECES, _MOST_PIECES = 4, 100


def prediction_table(
    model: Model,
    rows: Rows | Batch,
    quantiles: Sequence[float] = (),
    log_volume: bool = False,
    pieces: int = 0,
    survival: Sequence[float] = (),
    ids: pd.DataFrame | None = None,
    tail_means: Sequence[float] = (),
    grid: Sequence[float] = (),
) -> pd.DataFrame:
    """The ids, each target's prediction and interval, what was asked for, and then the flags.

    Args:
        rows: A table's, or a batch of features. Where they have uncensored targets, `in_region` says whether
            the region holds them.
        pieces: For how many of the region's pieces to give the centre and bounds.
        survival: The times t at which to give P(Y > t).
        ids: The first columns, for a batch. A table's rows have their own.
        tail_means: The levels at which to give the mean beyond the quantile.
        grid: The points at which to give the density.
    """
    batch = model.batch(rows)
    points = model.point(batch)
    lower, upper = model.interval(batch) if model.has_intervals else (points * torch.nan, points * torch.nan)
    ends = {"prediction": points, "lower": lower, "upper": upper}
    if "entry" in batch:
        ends["remaining"] = points - batch["entry"][:, None].to(points)
    columns = _by_target(model, ends)
    columns |= _at_each(model, batch, "q", model.quantiles, quantiles)
    columns |= _at_each(model, batch, "tail_mean", model.tail_means, tail_means)
    columns |= _at_each(model, batch, "survival", model.survival, survival)
    columns |= _at_each(model, batch, "density", model.density, grid)
    if model.censored and model.calibrated and model.loss.predicts == "distribution":
        # Censoring can leave the calibrated interval open at one end, where the model still has a view.
        tail = (1 - model.coverage) / 2
        names = (f"uncalibrated_{end}" for end in ("lower", "median", "upper"))
        own = model.quantiles(batch, [tail, 0.5, 1 - tail]).unbind(1)
        columns |= _by_target(model, dict(zip(names, own, strict=True)))
    y = batch.get("y") if model.calibrated and "lower" not in batch else None
    if log_volume or pieces or y is not None:
        region = model.region(batch)
        if log_volume:
            columns["log_volume"] = region.log_volume().numpy(force=True)
        if pieces:
            columns |= _pieces(model, region, pieces)
        if y is not None:
            y = y.to(model.device)
            inside = region.contains(y.where(y.isfinite(), lower)).numpy(force=True)
            columns["in_region"] = pd.arrays.BooleanArray(inside, ~y.isfinite().all(1).numpy(force=True))
    # A table's encoder knows its columns, and without one the features are all that there is to go by.
    columns["far_outside"] = model.far_outside(batch if _encoder(model) is None else rows).numpy(force=True)
    if ids is None:
        ids = rows.ids if isinstance(rows, Rows) else pd.DataFrame(index=range(len(points)))
    if clashes := sorted(columns.keys() & set(ids.columns)):
        raise InputError(f"The id column {clashes[0]!r} has the name of an output column. Rename it.")
    return pd.concat([ids, pd.DataFrame(columns, ids.index)], axis=1)


def _encoder(model: Model) -> Encoder | None:
    return model.encoder if isinstance(model, TableModel) else None


def _by_target(model: Model, values: dict[str, Tensor]) -> dict[str, Any]:
    return {
        f"{target}_{kind}": value[:, j].numpy(force=True)
        for j, target in enumerate(model.targets)
        for kind, value in values.items()
    }


def _at_each(
    model: Model, batch: Batch, kind: str, function: Callable[..., Tensor], places: Sequence[float]
) -> dict[str, Any]:
    """Each target's column for each level or time, from a function that gives (n, places, d)."""
    if not (places := sorted(set(places))):
        return {}
    names = (kind + place_name(place) for place in places)
    return _by_target(model, dict(zip(names, function(batch, places).unbind(1), strict=True)))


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
    pieces: int | None = None,
    survival: Sequence[float] = (),
    tail_means: Sequence[float] = (),
    grid: Sequence[float] = (),
    stacked: str | None = None,
    device: str = "cpu",
    layout: Layout | None = None,
    own: Mapping[str, Any] | None = None,
    **columns: Any,
) -> list[str]:
    """Stream a file's predictions into another, and return the lines that sum them up.

    Args:
        grid: The first and the last point at which to give densities, and the number of points.
        stacked: A file for the mean of the rows' densities.
        layout: How to read a table. By default as in training, where that fits.
        own: The classes of the user's own backbone, loss or calibrator.
        columns: The id, target, exposure, entry and group columns, where they differ from training.
    """
    require_known("option", columns, ("id", "target", "exposure", "entry", "group"))
    refuse_overwrite(output, [source, model_path], holds_predictions)
    pieces = _count_pieces(region, pieces)
    model = load_on(model_path, device, own)
    _choose_point(model, point)
    stack = Stack(model, grid_points(grid, model))
    if stacked is not None:
        check_stacked(stacked, stack, output, [source, model_path])
    layout, notes, tally = layout or Layout(), list[str](), Counter[str]()
    if model.encoder is None:
        refuse_table_options(columns | layout.given)
        batches = _array_batches(source, model)
    else:
        batches = _table_batches(source, model, model.encoder, columns, layout, notes)

    def predictions() -> Iterator[pd.DataFrame]:
        for rows in batches:
            frame = prediction_table(
                model, rows, quantiles, log_volume, pieces, survival, None, tail_means, stack.grid
            )
            stack.add(frame)
            tally.update(rows=len(frame), far=int(frame["far_outside"].sum()))
            tally.update(open=frame.columns.str.endswith("_uncalibrated_upper").any())
            if "in_region" in frame:
                tally.update(scored=int(frame["in_region"].count()), inside=int(frame["in_region"].sum()))
            yield frame

    write_batches(output, predictions())
    if stacked is not None:
        write_batches(stacked, [stack.table()])
    return [
        f"Wrote {tally['rows']:,} rows to {output}.",
        *stack.notes(stacked),
        *notes,
        *_findings(model, tally),
    ]


def _table_batches(
    source: str, model: Model, encoder: Encoder, columns: dict[str, Any], layout: Layout, notes: list[str]
) -> Iterator[Rows]:
    """A table's rows. What the user should know of them is in `notes` once all are read."""
    roles = roles_of(model, columns)
    scorable = model.calibrated and not (roles.event or roles.lower)
    if "target" in columns and not scorable:
        why = "was trained on censored targets" if model.calibrated else "is not calibrated"
        raise InputError(f"This model {why}, so predict cannot measure its coverage. Leave out target=.")
    named = [name for role in ("id", "target") if role in columns for name in getattr(roles, role)]
    table = InputTable.open(source, model, encoder, roles, named, layout)
    roles.entry = columns.get("entry", roles.entry)
    fixed = _fixed("exposure", roles.exposure, table.header, "exposure=1 for a rate")
    fixed |= _fixed("entry", roles.entry, table.header, "one number for all rows")
    scored = scorable and all(name in table.header for name in roles.target)
    empty = table.header.require(encoder.columns)
    for batch in table.batches(roles.target if scored else []):
        empty = [name for name in empty if is_empty(batch[name])]
        rows = roles.select_inputs(batch.assign(**fixed))
        rows.y = roles.select_targets(batch) if scored else None
        yield rows
    notes += table.notes
    notes += [f"The input has no id column {name!r}." for name in roles.id if name not in table.header]
    notes += [f"Column {name!r} is empty in every row, so the predictions do without it." for name in empty]


def _array_batches(source: str, model: Model) -> Iterator[Rows]:
    arrays = read_arrays(source, model)
    x, y = arrays["x"], arrays.get("y")
    rows = array_rows(
        x, None, {role: arrays[role] for role in arrays.keys() & {"exposure", "groups", "entry"}}
    )
    rows.ids = pd.DataFrame({"row": rows.features.index})
    if y is not None and not model.censored:
        rows.y = y.astype(float)
    return (rows[piece] for piece in chunks(len(rows), rows_at_once(x[0].size)))


def _count_pieces(region: bool, pieces: int | None) -> int:
    if pieces is None:
        return _PIECES if region else 0
    if not region:
        raise InputError("pieces says how many of the region's pieces to write, so it needs region=true.")
    if not 1 <= pieces <= _MOST_PIECES:
        raise InputError(f"pieces must be from 1 to {_MOST_PIECES}, not {pieces}.")
    return pieces


def _choose_point(model: Model, point: str | None) -> None:
    if point is None:
        return
    own = "median" if model.loss.predicts == "quantiles" else model.method.point
    model.method = replace(model.method, point=point)
    if point != own and model.loss.predicts != "distribution":
        raise InputError(
            f"{model.method} predicts no distribution to take the {point} of. "
            "Leave out point=, or train with method=mdn."
        )


def _fixed(role: str, name: str | None, header: Header, example: str) -> dict[str, float]:
    """The column to add where an option such as `exposure=` is one number for all rows."""
    if name is None or name in header:
        return {}
    try:
        return {name: float(name)}
    except ValueError:
        raise InputError(
            f"The input has no column {name!r}. Name another with {role}=COLUMN, or give {example}."
        ) from None


def _findings(model: Model, tally: Counter[str]) -> Iterator[str]:
    if not model.calibrated:
        yield "This model is not calibrated, so its intervals have no guarantee. See torchregress calibrate."
    elif tally["open"]:
        yield "Censoring can leave a calibrated interval open (inf). The model's own is in *_uncalibrated_*."
    if model.calibrated and "entry" in model.schema.roles:
        yield ENTRY_NOTE
    if tally["scored"]:
        proportion = tally["inside"] / tally["scored"]
        yield f"Region coverage {proportion:.3f} on {tally['scored']:,} rows (asked for {model.coverage})."
    if tally["far"]:
        yield f"Rows far outside the training data, where intervals may fail: {tally['far']:,} (far_outside)."


def holds_predictions(path: Path) -> bool:
    with suppress(InputError):
        return "far_outside" in column_names(path)
    return False
