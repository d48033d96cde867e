"""Specs: the plain data, composed from the YAML configs, that says which model to build and how to fit it."""

from collections.abc import Mapping
from copy import deepcopy
from functools import cache
from numbers import Integral, Real
from pathlib import Path
from typing import Any

import yaml

from torchregress._utils.errors import InputError, require_known, unknown

Spec = dict[str, Any]

PACKAGE = Path(__file__).parents[1]
# A wheel holds the configs inside the package, and a checkout beside it.
CONFIGS = PACKAGE / "configs" if (PACKAGE / "configs").is_dir() else PACKAGE.parent / "configs"

_YAML_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


def choices(group: str) -> dict[str, str]:
    """The names in a config group, each with the description on its file's first line.

    Examples:
        >>> "sls" in choices("method")
        True
    """
    files = sorted((CONFIGS / group).glob("*.yaml"))
    return {file.stem: file.read_text("utf-8").partition("\n")[0].removeprefix("# ") for file in files}


def compose(options: Mapping[str, Any]) -> Spec:
    """The default spec, changed by the command line's dotted keys.

    A new key under `trainer` is an argument for Lightning's Trainer, and is checked as a fit begins.

    Examples:
        >>> spec = compose({"method": "gaussian", "method.members": 8})
        >>> spec["method"]["loss"], spec["method"]["members"]
        ('GaussianNLLLoss', 8)
    """
    spec, options = defaults(), dict(options)
    for group, default in _groups().items():
        if (name := options.pop(group, default)) is not None:
            if not isinstance(name, str) or name not in choices(group):
                raise unknown(group, name, choices(group))
            spec[group] = spec.get(group, {}) | _read(CONFIGS / group / f"{name}.yaml")
    for key, value in options.items():
        _assign(spec, key, _plain(value))
    return checked(check_keys(spec))


def defaults() -> Spec:
    """The settings of train.yaml, without those that the groups add."""
    return {key: deepcopy(value) for key, value in _primary().items() if key not in ("hydra", "defaults")}


def check_keys(spec: Spec) -> Spec:
    """The spec itself, once it is known to lack no setting, and to hold none that nothing reads.

    The arguments of a loss, backbone, calibrator, data set or Trainer are checked where those are made.
    """
    own = defaults()
    groups = [group for group in _groups() if group != "suite" or spec.get(group) is not None]
    require_known("option", spec, {*own, *_groups(), "provenance"})
    for group in groups:
        if not isinstance(spec.get(group), dict) or (group != "trainer" and "name" not in spec[group]):
            raise InputError(f"Choose a {group} by its name: one of {', '.join(choices(group))}.")
    if missing := [key for key in _keys(own) if key not in _keys(spec)]:
        raise InputError(f"{missing[0]} cannot be left out. A config of your own needs: defaults: [train].")
    _refuse_others(spec, "constraint", {"spectral_norm"})
    if "suite" in groups:
        _refuse_others(spec, "suite", set())
    calibration = spec["calibration"]
    if calibration["name"] == "auto":
        _refuse_others(spec, "calibration", {"mondrian", "law"})
    elif calibration["name"] != "none":
        _refuse_own_region(spec["method"])
    given = [key for key, value in calibration.items() if key != "name" and value not in (None, False)]
    if calibration["name"] == "none" and given:
        raise InputError(f"calibration=none would ignore calibration.{given[0]}. Leave one of them out.")
    return spec


def names_class(value: Any) -> bool:
    """Whether a setting has a `_target_` anywhere in it."""
    if isinstance(value, Mapping):
        return "_target_" in value or names_class(list(value.values()))
    return isinstance(value, list) and any(map(names_class, value))


def checked(spec: Spec) -> Spec:
    """The spec itself, once its numbers are known to make sense."""
    check_coverage(spec["coverage"])
    if spec["point"] not in (points := ("mean", "median", "mode")):
        raise unknown("point", spec["point"], points)
    for key in ("method.bend", "calibration.mondrian", "trainer.progress"):
        if (flag := _at(spec, key)) not in (True, False):
            raise InputError(f"{key} must be true or false, not {flag!r}.")
    _require(spec, "seed", Integral, 0, 2**32)
    _require(spec, "method.members", Integral, 1, 257)
    for key in ("folds", "threads", "batch_size"):
        _require(spec, f"trainer.{key}", Integral, 1, optional=key == "batch_size")
    _require(spec, "trainer.max_epochs", Integral, 0, optional=True)
    for key in ("validation_fraction", "test_fraction"):
        _require(spec, f"trainer.{key}", Real, 0, 1)
    for key in ("learning_rate", "weight_decay"):
        _require(spec, f"trainer.{key}", Real, 0)
    return spec


def check_coverage(coverage: Any) -> None:
    """Refuse a coverage outside (0, 1)."""
    if not isinstance(coverage, Real) or not 0 < float(coverage) < 1:
        raise InputError(
            f"coverage must lie strictly between 0 and 1, such as 0.9 for 90%, not {coverage!r}."
        )


def _require(
    spec: Spec, key: str, kind: type, low: float, high: float = float("inf"), optional: bool = False
) -> None:
    value = _at(spec, key)
    fits = isinstance(value, kind)
    if not (optional and value is None) and not (fits and low <= value < high):
        noun = "a whole number" if kind is Integral else "a number"
        limit = f" and below {high}" if high < float("inf") else ""
        raise InputError(f"{key} must be {noun} of at least {low}{limit}, not {value!r}.")


def _at(spec: Spec, key: str) -> Any:
    value: Any = spec
    for part in key.split("."):
        value = value[part]
    return value


def _refuse_others(spec: Spec, group: str, also: set[str]) -> None:
    """Refuse keys that the file of a group's choice lacks, or for a user's choice, that all its files do."""
    name, names = spec[group]["name"], list(choices(group))
    files = [CONFIGS / group / f"{each}.yaml" for each in ([name] if name in names else names)]
    known = {f"{group}.{key}" for key in also.union(*map(_read, files))}
    require_known(f"option of {group}={name}", (f"{group}.{key}" for key in spec[group]), known)


def _refuse_own_region(method: Spec) -> None:
    """Refuse a change to a method's region, where another calibration takes its place."""
    if method["name"] not in choices("method"):
        return
    if method.get("region") != _read(CONFIGS / "method" / f"{method['name']}.yaml")["region"]:
        raise InputError("This calibration would ignore method.region. Set calibration's own keys instead.")


@cache
def _primary() -> Spec:
    return _read(CONFIGS / "train.yaml")


def _groups() -> dict[str, str | None]:
    """Each config group's default choice."""
    entries = [entry for entry in _primary()["defaults"] if entry != "_self_"]
    return {group: name for entry in entries for group, name in entry.items() if "hydra" not in group}


def _read(path: Path) -> Spec:
    return yaml.load(path.read_text("utf-8"), _YAML_LOADER)


def _assign(spec: Spec, key: str, value: Any) -> None:
    *parents, last = key.split(".")
    node: Any = spec
    for part in parents:
        node = node.get(part) if isinstance(node, dict) else None
    if not isinstance(node, dict) or (last not in node and parents != ["trainer"]):
        raise unknown("option", key, _keys(spec))
    node[last] = value


def _keys(spec: Spec) -> list[str]:
    nested = [f"{name}.{key}" for name, group in spec.items() if isinstance(group, dict) for key in group]
    return [*spec, *nested]


def _plain(value: Any) -> Any:
    """Built-in values only, since a saved model that held a NumPy number could not be loaded safely."""
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value.tolist() if hasattr(value, "tolist") else value
