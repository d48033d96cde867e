"""Regression with small prediction regions that really cover."""

from typing import TYPE_CHECKING

from torchregress._utils.errors import InputError
from torchregress._utils.exports import lazy
from torchregress._utils.registry import register

if TYPE_CHECKING:
    from torchregress.estimator import Regressor, load

__all__ = ["InputError", "Regressor", "load", "register"]
__getattr__ = lazy(__name__, {"estimator": ["Regressor", "load"]})
