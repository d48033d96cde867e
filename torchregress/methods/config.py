"""Settings: composed by Hydra from the YAML configs, checked, and typed. Importing this needs no torch."""

import os
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass, field, fields
from functools import cache
from numbers import Integral, Real
from typing import Any, Self

from torchregress._utils import configs
from torchregress._utils.errors import InputError, check_coverage, require_known, unknown
from torchregress._utils.internals import compose_config
from torchregress.methods.effort import EFFORTS, Effort

Spec = dict[str, Any]
"""Settings as Hydra composes them and a run's folder records them, before `Config.parse`."""

GROUPS = ("dataset", "method", "backbone", "constraint", "calibration", "trainer", "suite")


@dataclass(frozen=True)
class PartConfig:
    """One part of a model.

    Attributes:
        name: A registered name, an import path, or in Python a class or a module.
        arguments: Those of its constructor.
    """

    name: Any
    arguments: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def parse(cls, value: Any, key: str) -> Self:
        """From a name, an object, or a mapping with `name` or `_target_` beside the arguments."""
        if not isinstance(value, Mapping):
            return cls(value)
        arguments = dict(value)
        name = arguments.pop("name", None)
        if (name := arguments.pop("_target_", name)) is None:
            raise InputError(f"{key} needs a name, or a _target_ with the import path of your own class.")
        return cls(name, arguments)


@dataclass(frozen=True)
class TrainerConfig:
    """How to train. `configs/train.yaml` explains each setting, and gives its default.

    Attributes:
        effort: What the top-level key of that name chooses.
        extra: Further arguments of Lightning's Trainer.
    """

    accelerator: str
    devices: int
    precision: str
    threads: int | None
    max_epochs: int | None
    batch_size: int | None
    learning_rate: float | None
    weight_decay: float | None
    optimizer: Any
    scheduler: Any
    validation_fraction: float | None
    folds: int | None
    test_fraction: float
    cv: int | None
    progress: bool
    logger: Any
    checkpoint_seconds: float
    rows_in_memory: int | None
    effort: Effort = EFFORTS["default"]
    extra: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        _require_flag("trainer.progress", self.progress)
        for key in ("folds", "threads", "batch_size"):
            _require(f"trainer.{key}", getattr(self, key), Integral, 1, optional=True)
        _require("trainer.cv", self.cv, Integral, 2, 101, optional=True)
        _require("trainer.max_epochs", self.max_epochs, Integral, 0, optional=True)
        for key in ("validation_fraction", "test_fraction"):
            _require(f"trainer.{key}", getattr(self, key), Real, 0, 1, optional=key == "validation_fraction")
        for key in ("learning_rate", "weight_decay"):
            _require(f"trainer.{key}", getattr(self, key), Real, 0, optional=True)
            if self.optimizer is not None and getattr(self, key) is not None:
                raise InputError(f"trainer.optimizer would ignore trainer.{key}. Give it to the optimiser.")

    @classmethod
    def parse(cls, settings: Mapping[str, Any], effort: Any = "default") -> Self:
        if not isinstance(effort, str) or effort not in EFFORTS:
            raise unknown("effort", effort, EFFORTS)
        own = {each.name for each in fields(cls)} - {"effort", "extra"}
        extra = {key: value for key, value in settings.items() if key not in own}
        return cls(**{key: settings[key] for key in own}, effort=EFFORTS[effort], extra=extra)


@dataclass(frozen=True)
class Config:
    """What to fit, and how. `build_method` turns it into objects.

    Attributes:
        name: The method's.
        constraint: The constraint's name and settings.
        dataset: The settings of the data set, which only the fronts read.

    The other attributes are those of `Method`, before anything is imported or made.
    """

    name: str
    loss: PartConfig
    backbone: PartConfig
    calibrator: PartConfig
    recalibration: PartConfig | None
    constraint: Mapping[str, Any]
    coverage: float
    point: str
    members: int | None
    bend: bool
    point_masses: bool
    stack: bool
    calibrate: bool
    strategy: str
    by_group: bool
    covers: str | None
    frozen: bool
    seed: int
    trainer: TrainerConfig
    dataset: Mapping[str, Any]

    def __post_init__(self) -> None:
        check_coverage(self.coverage)
        if self.point not in (points := ("mean", "median", "mode")):
            raise unknown("point", self.point, points)
        _require("seed", self.seed, Integral, 0, 2**32)
        _require("method.members", self.members, Integral, 1, 257, optional=True)
        flags = {
            "method.bend": self.bend,
            "method.point_masses": self.point_masses,
            "backbone.stack": self.stack,
        }
        for key, flag in (
            flags | {"calibration.mondrian": self.by_group, "backbone.frozen": self.frozen}
        ).items():
            _require_flag(key, flag)

    @classmethod
    def parse(cls, spec: Spec) -> Self:
        """Refuse settings that are missing, senseless or read by nothing.

        The arguments of a loss, backbone, calibrator, data set or Trainer are checked where those are made.
        """
        _check_keys(spec)
        method, backbone, calibration = (dict(spec[group]) for group in ("method", "backbone", "calibration"))
        flags = {key: method.pop(key) for key in ("members", "bend", "point_masses")}
        flags |= {"by_group": calibration.pop("mondrian"), "frozen": backbone.pop("frozen", False)}
        flags["covers"] = calibration.pop("by")
        flags["strategy"] = calibration.pop("strategy") or "auto"
        flags["stack"] = "_target_" not in backbone and backbone.pop("stack", False)
        name, region = method.pop("name", None), method.pop("region", "JointBox")
        if "loss" not in method and "_target_" not in method:
            raise InputError("A method needs a loss: a registered name, or {_target_: your class}.")
        loss = PartConfig.parse(method.pop("loss" if "loss" in method else "_target_"), "method.loss")
        law = calibration.pop("law", None)
        own_region = "_target_" not in calibration and calibration["name"] in ("auto", "none")
        return cls(
            name=name or _short_name(loss.name),
            loss=PartConfig(loss.name, {**loss.arguments, **method}),
            backbone=PartConfig.parse(backbone, "backbone"),
            calibrator=PartConfig.parse(region if own_region else calibration, "calibration"),
            recalibration=None if law is None else PartConfig.parse(law, "calibration.law"),
            constraint=spec["constraint"],
            calibrate=calibration.get("name") != "none",
            trainer=TrainerConfig.parse(spec["trainer"], spec["effort"]),
            dataset=spec["dataset"],
            **flags,
            **{key: spec[key] for key in ("coverage", "point", "seed")},
        )


def compose(options: Mapping[str, Any]) -> Config:
    """The default settings, changed by the command line's dotted keys.

    Examples:
        >>> config = compose({"method": "gaussian", "method.members": 8})
        >>> config.loss.name, config.members
        ('GaussianNLLLoss', 8)
    """
    return Config.parse(compose_spec(options))


def compose_spec(options: Mapping[str, Any]) -> Spec:
    """The settings of `compose`, untyped and unchecked.

    Args:
        options: A group takes the name of a config, or a mapping in place of its file. "config_dir" is a
            folder of the user's own configs. A new key under `trainer` is for Lightning's Trainer, and one
            under a part of the user's own is for its constructor.
    """
    options = {key: _plain(value) for key, value in options.items()}
    folder = options.pop("config_dir", None)
    chosen = {group: options.pop(group) for group in GROUPS if group in options}
    names = {group: name for group, name in chosen.items() if name is not None and not isinstance(name, dict)}
    for group, name in names.items():
        own = folder is not None and os.path.isfile(os.path.join(folder, group, f"{name}.yaml"))
        if not isinstance(name, str) or not (own or name in configs.choices(group)):
            raise unknown(group, name, configs.choices(group))
    overrides = tuple(f"{group}={name}" for group, name in names.items())
    if folder is None:
        spec = deepcopy(_packaged(overrides))
    else:
        spec = compose_config([str(configs.CONFIGS), os.path.abspath(folder)], "train", overrides)
    spec |= {
        group: defaults().get(group, {}) | value for group, value in chosen.items() if isinstance(value, dict)
    }
    for key, value in options.items():
        _assign(spec, key, value)
    return spec


def defaults() -> Spec:
    """The settings of train.yaml, without those that the groups add."""
    return {key: deepcopy(value) for key, value in _primary().items() if key not in ("hydra", "defaults")}


def names_class(value: Any) -> bool:
    """Whether a setting has a `_target_` anywhere in it."""
    if isinstance(value, Mapping):
        return "_target_" in value or names_class(list(value.values()))
    return isinstance(value, list) and any(map(names_class, value))


@cache
def _primary() -> Spec:
    return configs.read("train")


@cache
def _packaged(overrides: tuple[str, ...]) -> Spec:
    return compose_config([str(configs.CONFIGS)], "train", overrides)


def _check_keys(spec: Spec) -> None:
    own = defaults()
    groups = [group for group in GROUPS if group != "suite" or spec.get(group) is not None]
    require_known("option", spec, {*own, *GROUPS, "provenance"})
    for group in groups:
        settings = spec.get(group)
        named = isinstance(settings, dict) and settings.keys() & {"name", "_target_", "loss"}
        if not named and not (group == "trainer" and isinstance(settings, dict)):
            raise InputError(f"Choose a {group} by its name: one of {', '.join(configs.choices(group))}.")
    if missing := [key for key in _keys(own) if key not in _keys(spec)]:
        raise InputError(f"{missing[0]} cannot be left out. A config of your own needs: defaults: [train].")
    _refuse_others(spec, "constraint", {"spectral_norm"})
    if "suite" in groups and "_target_" not in spec["suite"]:
        _refuse_others(spec, "suite", set())
    calibration = spec["calibration"]
    name = None if "_target_" in calibration else calibration["name"]
    if name == "auto":
        _refuse_others(spec, "calibration", {"mondrian", "strategy", "law", "by"})
    elif name != "none":
        _refuse_own_region(spec["method"])
    given = [key for key, value in calibration.items() if key != "name" and value not in (None, False)]
    if name == "none" and given:
        raise InputError(f"calibration=none would ignore calibration.{given[0]}. Leave one of them out.")


def _require(
    key: str, value: Any, kind: type, low: float, high: float = float("inf"), optional: bool = False
) -> None:
    fits = isinstance(value, kind)
    if not (optional and value is None) and not (fits and low <= value < high):
        noun = "a whole number" if kind is Integral else "a number"
        limit = f" and below {high}" if high < float("inf") else ""
        raise InputError(f"{key} must be {noun} of at least {low}{limit}, not {value!r}.")


def _require_flag(key: str, value: Any) -> None:
    if value not in (True, False):
        raise InputError(f"{key} must be true or false, not {value!r}.")


def _refuse_others(spec: Spec, group: str, also: set[str]) -> None:
    """Refuse keys that the file of a group's choice lacks, or for a user's choice, that all its files do."""
    name, names = spec[group].get("name"), list(configs.choices(group))
    files = [configs.read(f"{group}/{each}") for each in ([name] if name in names else names)]
    known = {f"{group}.{key}" for key in also.union(*files)}
    require_known(f"option of {group}={name}", (f"{group}.{key}" for key in spec[group]), known)


def _refuse_own_region(method: Spec) -> None:
    """Refuse a change to a method's region, where another calibration takes its place."""
    if method.get("name") not in configs.choices("method"):
        return
    if method.get("region") != configs.read(f"method/{method['name']}")["region"]:
        raise InputError("This calibration would ignore method.region. Set calibration's own keys instead.")


def _short_name(source: Any) -> str:
    name = source if isinstance(source, str) else getattr(source, "__name__", type(source).__name__)
    return name.rpartition(".")[2]


def _assign(spec: Spec, key: str, value: Any) -> None:
    *parents, last = key.split(".")
    node: Any = spec
    for part in parents:
        node = node.get(part) if isinstance(node, dict) else None
    if not isinstance(node, dict) or not (last in node or parents == ["trainer"] or "_target_" in node):
        raise unknown("option", key, _keys(spec))
    node[last] = value


def _keys(spec: Spec) -> list[str]:
    nested = [f"{name}.{key}" for name, group in spec.items() if isinstance(group, dict) for key in group]
    return [*spec, *nested]


def _plain(value: Any) -> Any:
    """NumPy's numbers and OmegaConf's containers as built-in ones, which a model's file can hold."""
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value.tolist() if hasattr(value, "tolist") else value
