"""Regression with small prediction regions that really cover."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from torchregress.errors import InputError

if TYPE_CHECKING:
    from torchregress.estimator import Regressor, load

__all__ = ["InputError", "Regressor", "load"]


def __getattr__(name: str) -> Any:
    # Lazy, so that importing a loss or printing the help pays for neither scikit-learn nor Lightning.
    if name in __all__:
        return getattr(import_module("torchregress.estimator"), name)
    raise AttributeError(f"module 'torchregress' has no attribute {name!r}")
