"""Predicting from a file, and recalibrating on one, with a saved model."""

import zipfile
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from torchregress._utils.batches import Batch
from torchregress._utils.errors import InputError, require_known
from torchregress.model import Model
from torchregress.model.storage import load_model, read_tensors, save_model
from torchregress.model.table import TableModel
from torchregress.regions import Region
from torchregress.tables import (
    Encoder,
    Header,
    Layout,
    Roles,
    Rows,
    column_names,
    is_empty,
    locate,
    memory_of,
    read_batches,
    respellings,
    sheet_notes,
    write_batches,
)

_ROWS_AT_ONCE = 20_000
_CELLS_AT_ONCE = 2_000_000
_PIECES, _MOST_PIECES = 4, 100
_ARRAYS = ("x", "y", "exposure", "groups", "event", "lower", "upper")
"""The names that an .npz file may hold."""


def prediction_table(
    model: Model,
    rows: Rows | Batch,
    quantiles: Sequence[float] = (),
    log_volume: bool = False,
    pieces: int = 0,
    survival: Sequence[float] = (),
    ids: pd.DataFrame | None = None,
) -> pd.DataFrame:
    """The ids, each target's prediction and interval, what was asked for, and then the flags.

    Args:
        rows: A table's, or a batch of features. Where they have uncensored targets, `in_region` says whether
            the region holds them.
        pieces: For how many of the region's pieces to give the centre and bounds.
        survival: The times t at which to give P(Y > t).
        ids: The first columns, for a batch. A table's rows have their own.
    """
    batch = model.batch(rows)
    points = model.point(batch)
    lower, upper = model.interval(batch) if model.has_intervals else (points * torch.nan, points * torch.nan)
    ends = {"prediction": points, "lower": lower, "upper": upper}
    columns = _by_target(model, ends)
    if levels := sorted(set(quantiles)):
        values = model.quantiles(batch, levels).unbind(1)
        columns |= _by_target(model, dict(zip((f"q{level}" for level in levels), values, strict=True)))
    if times := sorted(set(survival)):
        names = (f"survival{time}".removesuffix(".0") for time in times)
        columns |= _by_target(model, dict(zip(names, model.survival(batch, times).unbind(1), strict=True)))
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
    device: str = "cpu",
    layout: Layout | None = None,
    own: Mapping[str, Any] | None = None,
    **columns: Any,
) -> list[str]:
    """Stream a file's predictions into another, and return the lines that sum them up.

    Args:
        layout: How to read a table. By default as in training, where that fits.
        own: The classes of the user's own backbone, loss or calibrator.
        columns: The names of the id, target, exposure and group columns, where they differ from training.
    """
    require_known("option", columns, ("id", "target", "exposure", "group"))
    _refuse_overwrite(output, [source, model_path], _holds_predictions)
    pieces = _count_pieces(region, pieces)
    model = _load(model_path, device, own)
    _choose_point(model, point)
    layout, notes, tally = layout or Layout(), list[str](), Counter[str]()
    if model.encoder is None:
        _refuse_table_options(columns | layout.given)
        batches = _array_batches(source, model)
    else:
        batches = _table_batches(source, model, model.encoder, columns, layout, notes)

    def predictions() -> Iterator[pd.DataFrame]:
        for rows in batches:
            frame = prediction_table(model, rows, quantiles, log_volume, pieces, survival)
            tally.update(rows=len(frame), far=int(frame["far_outside"].sum()))
            tally.update(open=frame.columns.str.endswith("_uncalibrated_upper").any())
            if "in_region" in frame:
                tally.update(scored=int(frame["in_region"].count()), inside=int(frame["in_region"].sum()))
            yield frame

    write_batches(output, predictions())
    return [f"Wrote {tally['rows']:,} rows to {output}.", *notes, *_findings(model, tally)]


def _table_batches(
    source: str, model: Model, encoder: Encoder, columns: dict[str, Any], layout: Layout, notes: list[str]
) -> Iterator[Rows]:
    """A table's rows. What the user should know of them is in `notes` once all are read."""
    roles = _roles(model, columns)
    scorable = model.calibrated and not (roles.event or roles.lower)
    if "target" in columns and not scorable:
        why = "was trained on censored targets" if model.calibrated else "is not calibrated"
        raise InputError(f"This model {why}, so predict cannot measure its coverage. Leave out target=.")
    named = [name for role in ("id", "target") if role in columns for name in getattr(roles, role)]
    table = _Input.open(source, model, encoder, roles, named, layout)
    fixed = _fixed_exposure(roles, table.header)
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
    arrays = _read_arrays(source, model)
    x, y = arrays["x"], arrays.get("y")
    rows = _array_rows(x, None, {role: arrays[role] for role in arrays.keys() & {"exposure", "groups"}})
    rows.ids = pd.DataFrame({"row": rows.features.index})
    if y is not None and not model.censored:
        rows.y = y.astype(float)
    step = min(_ROWS_AT_ONCE, _CELLS_AT_ONCE // max(x[0].size, 1) + 1)
    return (rows[start : start + step] for start in range(0, len(rows), step))


def _read_arrays(source: str, model: Model) -> dict[str, np.ndarray]:
    """The arrays of an .npz file by name, or as "x" that of a .npy file, which stays on the disk."""
    try:
        loaded = np.load(source, mmap_mode="r", allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            arrays = {"x": loaded}
        else:
            with loaded:
                arrays = dict(loaded)
    except (EOFError, ValueError, zipfile.BadZipFile):
        raise InputError(
            f"This model was trained on arrays, but {source} holds no array of numbers. "
            "Give a .npy file, or an .npz file with x and y."
        ) from None
    require_known(f"array in {source},", arrays, _ARRAYS)
    x, d = arrays.get("x"), len(model.targets)
    if x is None or x.dtype.kind not in "biuf" or not x.ndim or not len(x):
        raise InputError(f"{source} needs an array x of numbers, with some rows on its first axis.")
    if (y := arrays.get("y")) is not None:
        arrays["y"] = y[:, None] if y.ndim == 1 else y
        if arrays["y"].shape != (len(x), d) or y.dtype.kind not in "biuf":
            raise InputError(f"y in {source} must be numbers of shape {len(x), d}, not {y.dtype} {y.shape}.")
    return arrays


def _array_rows(x: np.ndarray, y: np.ndarray | None, roles: dict[str, np.ndarray]) -> Rows:
    rows = Rows.from_arrays(np.arange(len(x), dtype=float)[:, None], y, **roles)
    rows.inputs = x if len(rows) == len(x) else x[rows.features.index]
    return rows


def _refuse_table_options(given: Mapping[str, Any]) -> None:
    if given:
        raise InputError(f"This model reads arrays, which have no {min(given)}= to give. Leave it out.")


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
        proportion = tally["inside"] / tally["scored"]
        yield f"Region coverage {proportion:.3f} on {tally['scored']:,} rows (asked for {model.coverage})."
    if tally["far"]:
        yield f"Rows far outside the training data, where intervals may fail: {tally['far']:,} (far_outside)."


def calibrate_file(
    model_path: str,
    source: str,
    output: str,
    *,
    coverage: float | None = None,
    unlabelled: str | None = None,
    device: str = "cpu",
    layout: Layout | None = None,
    own: Mapping[str, Any] | None = None,
    **columns: Any,
) -> list[str]:
    """Save a copy of a model that is calibrated on a file's rows, and return the lines that say so.

    Args:
        layout: As for `predict_file`. `unlabelled` follows it where it fits.
        own: The classes of the user's own backbone, loss or calibrator.
        columns: The names of the target, exposure and group columns, where they differ from training.
    """
    require_known("option", columns, ("target", "exposure", "group"))
    _refuse_overwrite(output, [source, model_path, unlabelled or source], _holds_model)
    model, layout = _load(model_path, device, own), layout or Layout()
    if model.encoder is None:
        _refuse_table_options(columns | layout.given)
        rows, new = _calibration_arrays(source, unlabelled, model)
    else:
        rows, new = _calibration_table(source, unlabelled, model, model.encoder, columns, layout)
    model.recalibrate(rows, coverage, unlabelled=new)
    if new is not None:
        rows.notes.append(f"Weighted for the shift, the rows are worth {model.effective_sample_size:,.0f}.")
    save_model(model, output)
    return [*rows.notes, f"Calibrated to coverage {model.coverage} on {len(rows):,} rows. Saved {output}."]


def _calibration_table(
    source: str,
    unlabelled: str | None,
    model: Model,
    encoder: Encoder,
    columns: dict[str, Any],
    layout: Layout,
) -> tuple[Rows, Rows | None]:
    roles = _roles(model, columns)
    outcomes = roles.target + roles.event + roles.lower + roles.upper
    roles.id = []
    table = _Input.open(source, model, encoder, roles, outcomes, layout)
    roles.features = table.header.require(encoder.columns)
    rows = roles.select(pd.concat(table.batches(outcomes)))
    rows.extras.pop("weight", None)
    rows.notes[:0] = table.notes
    if unlabelled is None:
        return rows, None
    new = pd.concat(_Input.open(unlabelled, model, encoder, Roles(), [], Layout(), layout).batches([]))
    return rows, Roles(missing=roles.missing).select_inputs(new)


def _calibration_arrays(source: str, unlabelled: str | None, model: Model) -> tuple[Rows, Rows | None]:
    arrays = _read_arrays(source, model)
    if "y" not in arrays:
        raise InputError(f"Calibration needs targets, which {source} lacks. Give an .npz file with x and y.")
    rows = _array_rows(arrays.pop("x"), arrays.pop("y"), arrays)
    return rows, None if unlabelled is None else _array_rows(_read_arrays(unlabelled, model)["x"], None, {})


def _load(path: str, device: str, own: Mapping[str, Any] | None) -> TableModel:
    place = _device(device)
    model = load_model(path, **own or {})
    if model.metadata.get("posterior"):
        raise InputError(f"{path} holds a posterior. Open it in Python with PosteriorEstimator.load.")
    return (model if isinstance(model, TableModel) else TableModel.of(model)).to(place)


def _device(name: str) -> torch.device:
    try:
        device = torch.device("cuda" if name == "gpu" else name)
    except RuntimeError:
        raise InputError(f"Unknown device {name!r}. Give cpu, cuda or one such as cuda:1.") from None
    try:
        torch.zeros(1, dtype=torch.float64, device=device).cpu()
    except (AssertionError, ImportError, RuntimeError, TypeError):
        # Which of them PyTorch raises depends on the kind of device and on how it was built.
        raise InputError(
            f"device={name} is not available here, or lacks the double precision that calibrated predictions "
            "need. Use device=cpu."
        ) from None
    return device


def _roles(model: Model, columns: dict[str, Any]) -> Roles:
    """The roles of training that still matter afterwards, changed by the command's options."""
    dataset: Any = model.metadata.get("dataset", {})
    kept = ["id", "weight", "exposure", "x_error", "event", "lower", "upper", "missing"]
    if model.method.by_group:
        kept.append("group")
    for role in {"exposure", "group"} & set(columns):
        if role not in kept or not dataset.get(role):
            raise InputError(f"This model makes no use of {role}. Leave out {role}=.")
    target: Any = dataset.get("target") if dataset.get("lower") else model.targets
    roles = Roles(**{role: dataset.get(role) for role in kept} | {"target": target} | columns)
    if "target" in columns and len(roles.target) != len(model.targets):
        raise InputError(f"target needs one column for each of {model.targets}.")
    return roles


@dataclass
class _Input:
    """A file of new rows, which is read as the model's training table was unless it plainly differs."""

    path: str
    encoder: Encoder
    roles: Roles
    layout: Layout
    header: Header
    notes: list[str]

    @classmethod
    def open(
        cls,
        path: str,
        model: Model,
        encoder: Encoder,
        roles: Roles,
        named: list[str],
        given: Layout,
        like: Layout | None = None,
    ) -> "_Input":
        """A file that must have the model's features and the `named` columns."""
        needed = encoder.columns + named
        usual = Layout(**Layout.of(model.metadata.get("dataset", {})).given | (like or Layout()).given)
        layout, names = locate(path, needed, given, usual, [*roles.verbatim, *encoder.categories])
        header = Header(names)
        header.require(needed)
        # Weights only serve to leave rows out, so new rows need none.
        roles.weight = roles.weight if roles.weight and roles.weight in header else None
        return cls(path, encoder, roles, layout, header, sheet_notes(path, layout, "sheet"))

    def batches(self, more: list[str]) -> Iterator[pd.DataFrame]:
        """The columns that the model and the roles use, and `more`."""
        encoder, roles = self.encoder, self.roles
        others = [
            name for name in (roles.weight, roles.exposure, roles.group, *roles.x_error.values()) if name
        ]
        size = min(_ROWS_AT_ONCE, _CELLS_AT_ONCE // max(len(self.header.names), encoder.n_outputs) + 1)
        batches = read_batches(
            self.path,
            size,
            text=[*roles.verbatim, *encoder.categories],
            columns=[*encoder.columns, *roles.id, *roles.x_error, *others, *more],
            layout=self.layout,
            remembered=encoder.spellings,
        )
        first = next(batches)
        self.notes += respellings(encoder.spellings, memory_of(first))
        return chain([first], batches)


def _refuse_overwrite(output: str, inputs: list[str], replaceable: Callable[[Path], bool]) -> None:
    """Refuse an output that is an input, lies in one, or is a file that the command did not write."""
    path = Path(output)
    if path.is_dir():
        raise InputError(f"output={output} is a folder. Name a file.")
    for source in filter(Path.exists, map(Path, inputs)):
        # The folder that the new file would appear in, whether or not its name is now a link.
        home = path.parent.resolve()
        if source.is_dir() and any(
            folder.exists() and folder.samefile(source) for folder in (home, *home.parents)
        ):
            raise InputError(f"output={output} is inside the input {source}. Choose a place outside it.")
        files = source.rglob("*") if source.is_dir() else [source]
        if path.exists() and any(file.exists() and path.samefile(file) for file in files):
            raise InputError(f"output={output} would overwrite the input {source}. Choose another name.")
    if path.exists() and not (path.is_file() and (not path.stat().st_size or replaceable(path))):
        raise InputError(
            f"output={output} would overwrite a file that is not an earlier result of this command. "
            "Choose another name, or delete it first."
        )


def _holds_predictions(path: Path) -> bool:
    with suppress(InputError):
        return "far_outside" in column_names(path)
    return False


def _holds_model(path: Path) -> bool:
    with suppress(InputError):
        return "state" in read_tensors(path, "model")
    return False
