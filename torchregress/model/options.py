"""The options of an estimator: those that it takes, and those that a saved model was fitted with."""

from collections.abc import Mapping
from copy import deepcopy
from typing import Any

from torchregress._utils.errors import InputError
from torchregress.model.config import Spec, choices, compose

FIXED = {"dataset": "table", "trainer.test_fraction": 0, "trainer.progress": False}
"""Where an estimator's defaults differ from the command line's."""

_GROUPS = ("backbone", "constraint", "calibration")
_FILES = "It writes no files and runs one fit: see save and report, or use torchregress train."
_RUN_ONLY = {
    "dataset": "It takes its data, and each column's role, as arguments of fit.",
    "output_dir": _FILES,
    "resume": _FILES,
    "suite": _FILES,
    "objective": _FILES,
    "trainer.logger": _FILES,
    "trainer.checkpoint_seconds": _FILES,
    "trainer.rows_in_memory": "Only torchregress train reads files in batches.",
}
_INCIDENTAL = ("trainer.accelerator", "trainer.devices", *FIXED)
"""Settings of a run that say nothing of its model."""


def refuse_unused(options: Mapping[str, Any]) -> None:
    """Refuse the options that only the command line acts on."""
    for key, value in options.items():
        harmless = value is None or (key == "dataset" and value == FIXED[key])
        if (reason := _why_unused(key)) and not harmless:
            raise InputError(f"Regressor would ignore the option {key!r}. {reason}")


def as_composed(options: Mapping[str, Any], spec: Spec) -> Spec:
    """The options with the built-in values that composing gave them, which a model file can hold."""
    composed = {}
    for key, value in options.items():
        setting: Any = spec
        for part in key.split("."):
            setting = setting.get(part)
        # A group's name stands for all of its settings.
        composed[key] = str(value) if isinstance(value, str) else deepcopy(setting)
    return composed


def recover(spec: Spec) -> Spec | None:
    """The options that a model was fitted with, or None for the defaults.

    Where they were not recorded, they are the settings that differ from the defaults. Those include what
    training chose, such as the number of components.
    """
    if "options" in spec["data"]:
        return spec["data"]["options"]
    method = spec["method"]["name"]
    base = {"method": method} if method in choices("method") else {}
    defaults = compose(base)
    groups = {group: _nearest(group, spec[group]) for group in _GROUPS if spec[group] != defaults[group]}
    chosen, settings = _flat(compose(base | groups)), _flat(spec)
    # The trainer alone takes keys that the defaults lack, which are Lightning's own.
    changes = {
        key: value
        for key, value in settings.items()
        if (value != chosen[key] if key in chosen else key.startswith("trainer."))
        and key not in ("seed", "coverage", *_INCIDENTAL)
        and not _why_unused(key)
    }
    if spec["dataset"].get("missing") is not None:
        changes["dataset.missing"] = spec["dataset"]["missing"]
    return groups | changes or None


def _why_unused(key: str) -> str | None:
    if key == "dataset.missing":
        return None
    return next((why for name, why in _RUN_ONLY.items() if f"{key}.".startswith(f"{name}.")), None)


def _flat(spec: Spec) -> Spec:
    """Each setting under its dotted key."""
    flat = {key: value for key, value in spec.items() if not isinstance(value, dict)}
    for name in spec.keys() - flat.keys():
        flat |= {f"{name}.{key}": value for key, value in spec[name].items()}
    return dict(sorted(flat.items()))


def _nearest(group: str, config: Spec) -> str:
    """The choice in a group that names the same part as `config`, and needs the fewest changes."""

    def distance(name: str) -> tuple[bool, int, int]:
        own = compose({group: name})[group]
        changes = sum(own[key] != config.get(key) for key in own)
        return own["name"] != config["name"], len(own.keys() ^ config.keys()), changes

    return min(choices(group), key=distance)
