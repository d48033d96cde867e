"""The fitted model: from rows in the user's units to predictions and calibrated regions."""

from torchregress.model.calibrated import Model, build
from torchregress.model.checks import check_rows, check_targets
from torchregress.model.encoding import describe, encode, fit_units
from torchregress.model.parts import build_loss, construct

__all__ = [
    "Model",
    "build",
    "build_loss",
    "check_rows",
    "check_targets",
    "construct",
    "describe",
    "encode",
    "fit_units",
]
