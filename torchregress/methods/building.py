"""From a config to objects. Below this, nothing reads a config or imports a class by its name."""

import os
import pkgutil
import sys
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from torchregress._utils.errors import InputError
from torchregress._utils.registry import lookup
from torchregress.methods.config import Config, PartConfig, compose_spec, defaults, names_class
from torchregress.model import Constraint, Method, Part
from torchregress.model.method import BASES


def build_method(config: Config) -> Method:
    """The method that a config describes.

    Examples:
        >>> from torchregress.methods.config import compose
        >>> build_method(compose({"method": "huber"})).loss.name
        'WeightedHuberLoss'
    """
    parts = {role: build_part(each, BASES[role], role) for role in BASES if (each := getattr(config, role))}
    settings = (
        "name",
        "coverage",
        "point",
        "bend",
        "point_masses",
        "stack",
        "calibrate",
        "strategy",
        "by_group",
        "covers",
        "frozen",
        "seed",
    )
    constraint = {key: config.constraint.get(key) for key in ("low", "high", "total")}
    method = Method(
        **parts,  # type: ignore[arg-type]
        **{key: getattr(config, key) for key in settings},
        constraint=Constraint(
            **constraint,
            spectral_norm=None if (cap := config.constraint.get("spectral_norm")) is False else cap,
            inferred=config.constraint["name"] == "none",
        ),
    )
    # Our backbones train all members at little more than the cost of one, but a user's cannot.
    usual = 1 if method.own_backbone else config.trainer.effort.members
    return replace(method, members=config.members or usual)


def build_part(config: PartConfig, base: type = object, noun: str = "class") -> Part:
    """The part of a registered name, an import path or an object."""
    name, arguments = config.name, config.arguments
    if not isinstance(name, str):
        if not callable(name):
            raise InputError(f"A {noun} must be a name, a class or a module, not {name!r}.")
        return Part(name, arguments)
    if "." not in name:
        return Part(lookup(name, base, noun), arguments)
    # Every part is made later, as a partial is.
    arguments = {key: value for key, value in arguments.items() if key not in ("_partial_", "_convert_")}
    return Part(import_object(name), {key: _deferred(value) for key, value in arguments.items()})


def import_object(path: str) -> Any:
    """The class or function at a dotted path. Modules in the current folder are found too."""
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        found = pkgutil.resolve_name(path)
    except (AttributeError, ImportError, ValueError) as error:
        raise InputError(f"Cannot import {path}: {error}. Correct its _target_.") from None
    if not callable(found):
        raise InputError(f"_target_ must name a class or a function, which {path} is not.")
    return found


def compose_with(
    options: Mapping[str, Any], backbone: Any = None, loss: Any = None, calibrator: Any = None
) -> Config:
    """The config of some options, with objects of the user's own in place of its parts.

    A loss replaces a named method's own, with its arguments and its region, which becomes a box.
    """
    options = dict(options)
    for group, argument, part in (
        ("backbone", "backbone", backbone),
        ("calibration", "calibrator", calibrator),
    ):
        if part is not None and group in options:
            raise InputError(
                f"The option {group!r} would override the argument {argument}. Give one of them."
            )
        if part is not None:
            options[group] = part if isinstance(part, str) else {"_target_": part}
    if loss is not None:
        given = options["method"] if isinstance(options.get("method"), Mapping) else {}
        kept = {key: given[key] for key in given.keys() & {"name", "region", *defaults()["method"]}}
        options["method"] = kept | {"loss": {"_target_": loss}}
    return Config.parse(compose_spec(options))


def _deferred(value: Any) -> Any:
    """An argument that names a class is made anew for each member, by Hydra."""
    return Part(partial(_instantiate, value)) if names_class(value) else value


def _instantiate(config: Any) -> Any:
    from hydra.errors import InstantiationException
    from hydra.utils import instantiate

    try:
        return instantiate(_escaped(config), _convert_="all")
    except InstantiationException as error:
        raise InputError(f"Cannot make {config}: {error.__cause__ or error}") from None


def _escaped(value: Any) -> Any:
    """Text is already interpolated, and Hydra would do so again."""
    if isinstance(value, Mapping):
        return {key: _escaped(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_escaped(item) for item in value]
    return value.replace("${", r"\${") if isinstance(value, str) else value
