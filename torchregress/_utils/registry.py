"""The one table of names by which configs and saved models refer to parts."""

from typing import Any, TypeVar

from torchregress._utils.errors import InputError, unknown

T = TypeVar("T", bound=type)

_CLASSES: dict[str, type] = {}


def register(cls: T) -> T:
    """Let configs and saved models refer to a loss, backbone, calibrator or data set by its class's name.

    A saved model can only name registered classes, and a name can never pass to another class, so nothing
    that a program defines changes what a file predicts.

    Examples:
        >>> from torchregress.losses import MSELoss
        >>> @register
        ... class DoubledLoss(MSELoss):
        ...     def pointwise(self, y_pred, target):
        ...         return 2 * super().pointwise(y_pred, target)
    """
    # Running a notebook's cell again defines the same class anew.
    known = _CLASSES.get(cls.__name__, cls)
    if import_path(known) != import_path(cls):
        raise InputError(f"The name {cls.__name__} belongs to {import_path(known)}. Rename your class.")
    _CLASSES[cls.__name__] = cls
    return cls


def registered(base: type[Any]) -> dict[str, type[Any]]:
    """The registered subclasses of `base`, by name."""
    return {name: cls for name, cls in _CLASSES.items() if issubclass(cls, base)}


def lookup(name: str, base: type[Any], noun: str) -> type[Any]:
    """The registered subclass of `base` with this name. An error calls it a `noun`."""
    if name not in registered(base):
        raise unknown(noun, name, registered(base))
    return _CLASSES[name]


def is_registered(cls: object) -> bool:
    return isinstance(cls, type) and _CLASSES.get(cls.__name__) is cls


def import_path(source: Any) -> str:
    return f"{source.__module__}.{source.__qualname__}"
