"""The settings under `trainer` that name a class with `_target_`: loggers, callbacks and profilers.

They come from the command line or the user's configs, and never from a file that a run saved.
"""

import os
import pkgutil
import sys
from collections.abc import Iterator
from typing import Any

from hydra.errors import InstantiationException
from hydra.utils import instantiate

from torchregress._utils.errors import InputError
from torchregress.methods.config import Spec, names_class


def build(config: Any, base: type, **defaults: Any) -> Any:
    """The object that a config describes, once its class is known to be a subclass of `base`."""
    noun = base.__name__.lower()
    if not isinstance(config, dict) or "_target_" not in config:
        raise InputError(f"Give each {noun} as {{_target_: its class, and its arguments}}, not {config!r}.")
    problem = f"Cannot make the {noun} {config['_target_']}"
    if not issubclass(find_class(config["_target_"]), base):
        raise InputError(f"{problem}: it is not a Lightning {noun}.")
    try:
        return instantiate(_escaped(defaults | config), _convert_="all")
    except InstantiationException as error:
        raise InputError(f"{problem}: {error.__cause__ or error}") from None


def find_class(target: Any) -> type:
    """The class at a dotted path. Modules in the current folder are found too."""
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        found = pkgutil.resolve_name(str(target))
    except (AttributeError, ImportError, ValueError) as error:
        raise InputError(f"Cannot import {target}: {error}. Correct its _target_.") from None
    if not isinstance(found, type):
        raise InputError(f"_target_ must name a class, which {target} is not.")
    return found


def classes(spec: Spec) -> Iterator[type]:
    """The classes of a spec's callbacks."""
    for config in listed(spec["trainer"].get("callbacks")):
        if isinstance(config, dict) and "_target_" in config:
            yield find_class(config["_target_"])


def listed(callbacks: Any) -> list[Any]:
    """The configs of `trainer.callbacks`, which is one config, a list of them, or a mapping from names."""
    if isinstance(callbacks, dict) and "_target_" not in callbacks:
        callbacks = list(callbacks.values())
    configs = callbacks if isinstance(callbacks, list) else [callbacks]
    return [config for config in configs if config is not None]


def without_objects(trainer: Spec) -> Spec:
    """The settings that a fit takes and a model's file keeps. A logger's arguments may hold a password."""
    plain = {key: value for key, value in trainer.items() if key != "callbacks" and not names_class(value)}
    return {"logger": "csv"} | plain


def _escaped(value: Any) -> Any:
    """Text is already interpolated, and Hydra would do so again."""
    if isinstance(value, dict):
        return {key: _escaped(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_escaped(item) for item in value]
    return value.replace("${", r"\${") if isinstance(value, str) else value
