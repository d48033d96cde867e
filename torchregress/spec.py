"""Specs: the plain data, composed from the YAML configs, that says which model to build and how to fit it."""

from collections.abc import Mapping
from numbers import Integral, Real
from pathlib import Path
from typing import Any

import yaml

from torchregress.errors import InputError, unknown

Spec = dict[str, Any]

_PACKAGE = Path(__file__).parent
# A wheel holds the configs inside the package, and a checkout beside it.
CONFIGS = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"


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

    Examples:
        >>> spec = compose({"method": "gaussian", "method.members": 8})
        >>> spec["method"]["loss"], spec["method"]["members"]
        ('GaussianNLLLoss', 8)
    """
    spec, options = _read(CONFIGS / "train.yaml"), dict(options)
    del spec["hydra"]
    defaults = dict(item for entry in spec.pop("defaults") if entry != "_self_" for item in entry.items())
    for group, default in defaults.items():
        if "hydra" not in group and (name := options.pop(group, default)) is not None:
            if not isinstance(name, str) or name not in choices(group):
                raise unknown(group, name, choices(group))
            spec[group] = spec.get(group, {}) | _read(CONFIGS / group / f"{name}.yaml")
    for key, value in options.items():
        _assign(spec, key, _plain(value))
    return checked(spec)


def checked(spec: Spec) -> Spec:
    """The spec itself, once its numbers are known to make sense."""
    check_coverage(spec["coverage"])
    if spec["point"] not in (points := ("mean", "median", "mode")):
        raise unknown("point", spec["point"], points)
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
    value: Any = spec
    for part in key.split("."):
        value = value[part]
    fits = isinstance(value, kind)
    if not (optional and value is None) and not (fits and low <= value < high):
        noun = "a whole number" if kind is Integral else "a number"
        limit = f" and below {high}" if high < float("inf") else ""
        raise InputError(f"{key} must be {noun} of at least {low}{limit}, not {value!r}.")


def _read(path: Path) -> Spec:
    return yaml.load(path.read_text("utf-8"), yaml.CSafeLoader)


def _assign(spec: Spec, key: str, value: Any) -> None:
    *parents, last = key.split(".")
    node: Any = spec
    for part in parents:
        node = node.get(part) if isinstance(node, dict) else None
    if not isinstance(node, dict) or last not in node:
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
