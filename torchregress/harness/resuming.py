"""`resume=FOLDER`: the settings of an earlier run, with which it goes on."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torchregress.errors import InputError
from torchregress.harness.folders import INCIDENTAL, provenance, read_config
from torchregress.spec import Spec, checked

_FREE = {"resume", "objective", "dataset.path", *(f"trainer.{key}" for key in INCIDENTAL["trainer"])}


def resumed(given: Spec, overrides: Sequence[str]) -> Spec:
    """The saved spec. The command line may repeat its settings, but change only the incidental ones."""
    folder = Path(str(given["resume"]))
    spec = read_config(folder)
    record, keys = spec["provenance"], set()
    for override in overrides:
        key = override.partition("=")[0].lstrip("+~")
        if key == "trainer":
            keys |= {"trainer.devices"}
        elif free := next((name for name in _FREE if f"{key}.".startswith(f"{name}.")), None):
            keys.add(free)
        elif _setting(given, key) != _setting(spec, key):
            raise InputError(
                f"A resumed run keeps its settings, so it cannot take {override}. Drop it, or start anew."
            )
    if isinstance(spec["trainer"]["logger"], dict) and "trainer.logger" not in keys:
        raise InputError(
            "This run had its own logger, and no class is ever imported on the word of a saved file. "
            "Give trainer.logger again, or trainer.logger=csv."
        )
    if "data_path" in record and not Path(str(spec["dataset"]["path"])).is_file():
        spec["dataset"]["path"] = record["data_path"]
    for group, _, key in (name.rpartition(".") for name in keys):
        (spec[group] if group else spec)[key] = (given[group] if group else given)[key]
    if provenance(spec, ()).get("data_sha256") != record.get("data_sha256"):
        # On other rows the split would differ, and rows that trained could then calibrate.
        raise InputError(
            f"{spec['dataset']['path']} is missing or has changed since the run began. "
            "Give the original file as dataset.path, or start anew."
        )
    return checked(spec)


def _setting(spec: Any, key: str) -> Any:
    """The value at a dotted key, or the name of a group's choice."""
    for part in key.split("."):
        spec = spec.get(part) if isinstance(spec, dict) else None
    return spec.get("name") if isinstance(spec, dict) and "." not in key else spec
