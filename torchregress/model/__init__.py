"""The fitted model: from rows in the user's units to predictions and calibrated regions."""

from typing import TYPE_CHECKING

from torchregress._utils.exports import lazy

if TYPE_CHECKING:
    from torchregress.model.calibrated import Model, build
    from torchregress.model.checks import check_rows, check_targets
    from torchregress.model.encoding import describe, encode, fit_scaler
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
    "fit_scaler",
]
__getattr__ = lazy(
    __name__,
    {
        "calibrated": ["Model", "build"],
        "checks": ["check_rows", "check_targets"],
        "encoding": ["describe", "encode", "fit_scaler"],
        "parts": ["build_loss", "construct"],
    },
)
