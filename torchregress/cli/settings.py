"""From Hydra's config to a spec in which every setting will be used."""

import re
from collections.abc import Collection, Iterator
from numbers import Real
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from torchregress._utils.errors import InputError
from torchregress.methods.config import Spec, check_keys, checked, compose, names_class

COLUMN_KEYS = (
    *("target", "id", "features", "drop", "weight", "group", "time", "split", "header"),
    *("exposure", "event", "lower", "upper", "propensity", "x_error", "y_error"),
)
"""The settings of `dataset` that name columns."""

_USED_BY_SUITES = ("suite", "coverage", "trainer", "output_dir", "resume", "provenance")


def resolved(config: DictConfig, own: Any) -> Spec:
    """The settings as plain data. All are interpolated but the names of columns, which may look like ${a}.

    Args:
        own: Hydra's own part of the config.
    """
    raw: Any = OmegaConf.to_container(config, resolve=False)
    spec = {key: _value(config, key) for key in raw if key != "dataset"}
    if isinstance(raw.get("dataset"), dict):
        spec["dataset"] = {
            key: value if key in COLUMN_KEYS else _value(config.dataset, key)
            for key, value in raw["dataset"].items()
        }
    # A key such as +root=/data has done its work once ${root} is replaced.
    texts = str([raw, *(OmegaConf.to_container(node, resolve=False) for node in (own.run, own.sweep))])
    variables = set(re.findall(r"\$\{\s*(?:oc\.select:\s*)?\.*(\w+)", texts)) - {"suite", *compose({})}
    spec = {key: spec[key] for key in raw if key in spec and key not in variables}
    if own.job.chdir:
        for node, key in ((spec, "output_dir"), (spec, "resume"), (spec.get("dataset", {}), "path")):
            if node.get(key) is not None:
                node[key] = str(located(node[key], own))
    return spec


def located(path: Any, own: Any) -> Path:
    """A path as it was meant where the command began, although `hydra.job.chdir` may have left there."""
    return Path(own.runtime.cwd, str(path)) if own.job.chdir else Path(str(path))


def usable(spec: Spec, given: Collection[str] = ()) -> Spec:
    """The spec itself, once nothing in it is wrong or would be ignored.

    Args:
        given: The command line's dotted keys.
    """
    trainer = checked(check_keys(spec))["trainer"]
    if not isinstance(trainer["checkpoint_seconds"], Real):
        raise InputError(
            f"trainer.checkpoint_seconds must be a number, not {trainer['checkpoint_seconds']!r}."
        )
    if not isinstance(spec["objective"], str | None):
        raise InputError(f"objective must be one key of metrics.json, not {spec['objective']!r}.")
    if spec.get("suite") and (key := next(_ignored_by_suites(spec, given), None)):
        raise InputError(
            f"A suite would ignore {key}. Leave it out: the suite's own settings are {', '.join(_own(spec))}."
        )
    return spec


def _value(node: DictConfig, key: str) -> Any:
    try:
        value = node[key]
        if not OmegaConf.is_config(value):
            return value
        return OmegaConf.to_container(value, resolve=True, throw_on_missing=True)
    except OmegaConfBaseException as error:
        raise InputError(
            f"Cannot work out {error.full_key}: {str(error).splitlines()[0]}. "
            "Give that value, or write \\${ for the characters themselves."
        ) from None


def _own(spec: Spec) -> list[str]:
    return [f"suite.{key}" for key in spec["suite"] if key != "name"]


def _ignored_by_suites(spec: Spec, given: Collection[str]) -> Iterator[str]:
    default = compose({})
    named = {key.partition(".")[0] for key in given}
    for key in spec:
        if key not in _USED_BY_SUITES and (key in named or spec[key] != default[key]):
            yield key
    for key, value in spec["trainer"].items():
        # A suite's fits are neither logged nor checkpointed.
        changed = key in ("checkpoint_seconds", "rows_in_memory") and value != default["trainer"][key]
        if changed or names_class(value):
            yield f"trainer.{key}"
