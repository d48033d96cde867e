"""Recalibrating a saved model on a file of new rows."""

from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import pandas as pd

from torchregress._utils.errors import InputError, require_known
from torchregress.cli.inputs import (
    InputTable,
    array_rows,
    load_on,
    read_arrays,
    refuse_overwrite,
    refuse_table_options,
    roles_of,
)
from torchregress.model import Model
from torchregress.model.storage import read_tensors, save_model
from torchregress.tables import (
    Encoder,
    Layout,
    Roles,
    Rows,
)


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
    refuse_overwrite(output, [source, model_path, unlabelled or source], _holds_model)
    model, layout = load_on(model_path, device, own), layout or Layout()
    if model.encoder is None:
        refuse_table_options(columns | layout.given)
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
    roles = roles_of(model, columns)
    outcomes = roles.target + roles.event + roles.lower + roles.upper
    roles.id = []
    table = InputTable.open(source, model, encoder, roles, outcomes, layout)
    roles.features = table.header.require(encoder.columns)
    rows = roles.select(pd.concat(table.batches(outcomes)))
    if model.method.covers != "weight":
        rows.extras.pop("weight", None)
    rows.notes[:0] = table.notes
    if unlabelled is None:
        return rows, None
    new = pd.concat(InputTable.open(unlabelled, model, encoder, Roles(), [], Layout(), layout).batches([]))
    return rows, Roles(missing=roles.missing).select_inputs(new)


def _calibration_arrays(source: str, unlabelled: str | None, model: Model) -> tuple[Rows, Rows | None]:
    arrays = read_arrays(source, model)
    if "y" not in arrays:
        raise InputError(f"Calibration needs targets, which {source} lacks. Give an .npz file with x and y.")
    rows = array_rows(arrays.pop("x"), arrays.pop("y"), arrays)
    return rows, None if unlabelled is None else array_rows(read_arrays(unlabelled, model)["x"], None, {})


def _holds_model(path: Path) -> bool:
    with suppress(InputError):
        return "state" in read_tensors(path, "model")
    return False
