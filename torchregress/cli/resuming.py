"""`resume=FOLDER`: the settings of an earlier run, with which it goes on."""

from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

from torchregress._utils.errors import InputError
from torchregress.cli.arguments import key_of
from torchregress.cli.folders import read_config
from torchregress.cli.provenance import INCIDENTAL, data_digest
from torchregress.methods.config import Spec, choices, compose, names_class

_FREE = {"resume", "objective", "dataset.path", *(f"trainer.{key}" for key in INCIDENTAL["trainer"])}


def resumed(given: Spec, overrides: Sequence[str]) -> Spec:
    """The saved spec. The command line may repeat its settings, but change only the incidental ones."""
    folder = Path(str(given["resume"]))
    spec = read_config(folder)
    record, keys = spec["provenance"], set()
    named = [*map(key_of, overrides), *_from_own_configs(given, overrides)]
    for key in named:
        if key == "trainer":
            keys |= {"trainer.devices"}
        elif free := next((name for name in _FREE if f"{key}.".startswith(f"{name}.")), None):
            keys.add(free)
        elif _setting(given, key) != _setting(spec, key):
            raise InputError(
                f"A resumed run keeps its settings, so it cannot take {key}={_setting(given, key)}. "
                "Drop it, or start anew."
            )
    require_given_again(spec["trainer"], named)
    if "data_path" in record and not Path(str(spec["dataset"]["path"])).exists():
        spec["dataset"]["path"] = record["data_path"]
    for group, _, key in (name.rpartition(".") for name in keys):
        (spec[group] if group else spec)[key] = (given[group] if group else given)[key]
    if data_digest(spec) != record.get("data_sha256"):
        # On other rows the split would differ, and rows that trained could then calibrate.
        raise InputError(
            f"{spec['dataset']['path']} is missing or has changed since the run began. "
            "Give the original file as dataset.path, or start anew."
        )
    if "data_path" in record:
        record["data_path"] = str(Path(str(spec["dataset"]["path"])).absolute())
    return spec


def require_given_again(saved: Spec, given: Collection[str]) -> None:
    """Refuse the saved settings of `trainer` that name a class, unless their dotted keys are `given`."""
    for key, value in saved.items():
        if names_class(value) and f"trainer.{key}" not in given:
            raise InputError(
                f"This run had its own {key}, and no class is ever imported on the word of a saved file. "
                f"Give trainer.{key} again{', or trainer.logger=csv' if key == 'logger' else ''}."
            )


def _from_own_configs(given: Spec, overrides: Sequence[str]) -> Iterator[str]:
    """The dotted keys at which the settings differ from those of the package's own configs."""
    pairs = (word.partition("=")[::2] for word in overrides)
    stock = compose({group: name for group, name in pairs if group in given and name in choices(group)})
    for name in given.keys() - INCIDENTAL[""]:
        keys = [f"{name}.{key}" for key in given[name]] if isinstance(given[name], dict) else [name]
        yield from (key for key in keys if _setting(given, key) != _setting(stock, key))


def _setting(spec: Any, key: str) -> Any:
    """The value at a dotted key, or the name of a group's choice."""
    for part in key.split("."):
        spec = spec.get(part) if isinstance(spec, dict) else None
    return spec.get("name") if isinstance(spec, dict) and "." not in key else spec
