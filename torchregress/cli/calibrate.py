"""Recalibrating a saved model on a file of new rows."""

from collections.abc import Mapping
from typing import Any

import pandas as pd

from torchregress._utils.errors import require_known
from torchregress.cli.inputs import (
    InputTable,
    array_rows,
    holds_model,
    load_on,
    read_arrays,
    read_outcomes,
    refuse_overwrite,
    roles_of,
)
from torchregress.model.storage import save_model
from torchregress.model.table import TableModel
from torchregress.tables import (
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
    refuse_overwrite(output, [source, model_path, unlabelled or source], holds_model)
    model, layout = load_on(model_path, device, own), layout or Layout()
    rows = read_outcomes(source, model, columns, layout)
    new = None if unlabelled is None else _unlabelled(unlabelled, model, layout)
    model.recalibrate(rows, coverage, unlabelled=new)
    if new is not None:
        rows.notes.append(f"Weighted for the shift, the rows are worth {model.effective_sample_size:,.0f}.")
    save_model(model, output)
    return [*rows.notes, f"Calibrated to coverage {model.coverage} on {len(rows):,} rows. Saved {output}."]


def _unlabelled(source: str, model: TableModel, layout: Layout) -> Rows:
    if model.encoder is None:
        return array_rows(read_arrays(source, model)["x"], None, {})
    table = InputTable.open(source, model, model.encoder, Roles(), [], Layout(), layout)
    return Roles(missing=roles_of(model, {}).missing).select_inputs(pd.concat(table.batches([])))
