"""Synthetic data sets. Every module here is imported, so that its designs register themselves."""

from importlib import import_module
from pkgutil import iter_modules

from torchregress.designs.base import Design

__all__ = ["Design"]

for _found in iter_modules(__path__):
    import_module(f"{__name__}.{_found.name}")
