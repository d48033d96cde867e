"""A model's metrics on test rows."""

from typing import Any

import torch

from torchregress.model import Model
from torchregress.tables import Rows


def evaluate(model: Model, test: Rows) -> dict[str, Any]:
    """The flat content of metrics.json."""
    y, region, (lower, upper) = torch.tensor(test.y), model.region(test), model.interval(test)
    return {
        "coverage": region.contains(y).double().mean().item(),
        "box_coverage": ((lower <= y) & (y <= upper)).all(1).double().mean().item(),
        "log_volume": region.log_volume().mean().item(),
        "n_calibration": model.box_calibrator.n_calibration,
        "n_test": len(test),
    }
