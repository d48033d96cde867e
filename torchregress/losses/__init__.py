"""Losses. This package exports the `__all__` of each of its modules."""

from importlib import import_module
from pkgutil import iter_modules
from typing import Any

from torchregress.losses.base import Likelihood, Loss
from torchregress.losses.objective import Objective

__all__ = ["Likelihood", "Loss", "Objective"]

# A new loss then takes one file, with no list to extend.
for _found in iter_modules(__path__):
    _module = import_module(f"{__name__}.{_found.name}")
    _names = getattr(_module, "__all__", [])
    globals().update({name: getattr(_module, name) for name in _names})
    __all__.extend(_names)


def __getattr__(name: str) -> Any:
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
