"""Public names that are imported on first use."""

from collections.abc import Callable, Mapping, Sequence
from importlib import import_module
from typing import Any


def lazy(package: str, names: Mapping[str, Sequence[str]]) -> Callable[[str], Any]:
    """A package's `__getattr__`, so that predicting or printing the help imports only what it needs.

    Args:
        package: The package's name.
        names: For each of its modules, the names that it provides.
    """
    homes = {name: module for module, provided in names.items() for name in provided}

    def attribute(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return getattr(import_module(f"{package}.{homes[name]}"), name)

    return attribute
