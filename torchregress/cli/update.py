"""Feeding a saved forecasting model the outcomes that have arrived."""

from collections.abc import Mapping
from typing import Any

from torchregress._utils.errors import require_known
from torchregress.cli.inputs import holds_model, load_on, read_outcomes, refuse_overwrite
from torchregress.model.forecast import require_forecast
from torchregress.model.storage import save_model
from torchregress.tables import Layout


def update_file(
    model_path: str,
    source: str,
    output: str,
    *,
    delay: int = 0,
    device: str = "cpu",
    layout: Layout | None = None,
    own: Mapping[str, Any] | None = None,
    **columns: Any,
) -> list[str]:
    """Save a model that has learned from a file's rows, and return the lines that say how that went.

    Args:
        output: It may be the model's own file, which is replaced whole or not at all.
        delay: As for `OnlineConformal.update`.
        layout, own: As for `predict_file`.
        columns: The names of the target and exposure columns, where they differ from training.
    """
    require_known("option", columns, ("target", "exposure"))
    refuse_overwrite(output, [source], holds_model)
    model = require_forecast(load_on(model_path, device, own))
    rows = read_outcomes(source, model, columns, layout or Layout())
    update = model.update(rows, delay)
    save_model(model, output)
    lines = [*rows.notes, *update.skipped, f"Learned from {update.learned:,} rows. Saved {output}."]
    if update.learned:
        held = update.covered / update.learned
        lines.append(f"Before that, its intervals held {held:.3f} of them (asked for {model.coverage}).")
    return [*lines, update.warning or f"No drift alarm after {update.alarm.rows:,} outcomes."]
