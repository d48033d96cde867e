"""A run's folder: its name, the claim to it, and its small files."""

import hashlib
import json
import math
import platform
import re
import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from importlib import metadata
from pathlib import Path
from typing import Any
from uuid import uuid4

import yaml
from filelock import FileLock, Timeout

from torchregress.errors import InputError
from torchregress.files import atomic
from torchregress.spec import Spec

CONFIG, CHECKPOINT, ERROR = "config.yaml", "checkpoint.pt", "error.txt"

_OURS = (CONFIG, CHECKPOINT, "model.pt", "metrics.json", "results.json", "predictions.csv", "report.html")
_WORTH_KEEPING = ("model.pt", "results.json", ERROR)
_HARDWARE = ("accelerator", "devices", "threads")
_PACKAGES = ("torchregress", "torch", "lightning", "torchmetrics", "zuko", "hydra-core", "numpy", "pandas")

INCIDENTAL = {
    "": ("output_dir", "resume", "objective", "provenance"),
    "trainer": (*_HARDWARE, "progress", "logger", "checkpoint_seconds"),
}
"""The settings that say where and how a run happens, but not what it computes."""


def essence(spec: Spec) -> Spec:
    """A spec without its incidental settings, and with a table's digest in place of its path."""
    dataset = {key: value for key, value in spec["dataset"].items() if key != "path"}
    trainer = {key: value for key, value in spec["trainer"].items() if key not in INCIDENTAL["trainer"]}
    kept = {key: value for key, value in spec.items() if key not in INCIDENTAL[""]} | {"trainer": trainer}
    return kept | {"dataset": dataset, "data_sha256": spec.get("provenance", {}).get("data_sha256")}


def hardware(spec: Spec) -> Spec:
    """The incidental settings that one might still want to sweep over and compare."""
    return {key: spec["trainer"][key] for key in _HARDWARE}


def provenance(spec: Spec, overrides: Sequence[str]) -> Spec:
    """What it takes to repeat a run, besides its settings."""
    versions = {"python": platform.python_version()}
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    record: Spec = {"overrides": list(overrides), "versions": versions}
    if (path := spec["dataset"].get("path")) is not None and Path(str(path)).is_file():
        with open(str(path), "rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        record |= {"data_path": str(Path(str(path)).absolute()), "data_sha256": digest}
    return record


def fresh_folder() -> Path:
    return Path("outputs") / f"{datetime.now():%Y-%m-%d_%H-%M-%S}_{uuid4().hex[:4]}"


def job_name(spec: Spec) -> str:
    """A folder name that is the same whenever a sweep asks for the same work on the same data."""
    version = spec["provenance"]["versions"].get("torchregress")
    work = essence(spec) | {"version": version, "hardware": hardware(spec)}
    digest = hashlib.sha256(json.dumps(work, sort_keys=True).encode()).hexdigest()[:10]
    words = (
        [spec["suite"]["name"]] if spec.get("suite") else [spec[key]["name"] for key in ("method", "dataset")]
    )
    return re.sub(r"[^\w-]", "_", "-".join([*words, f"seed{spec['seed']}", digest]))


@dataclass
class Claim:
    """A folder that this process alone writes to.

    Attributes:
        continued: Whether an earlier run with the same settings began here.
    """

    folder: Path
    continued: bool


@contextmanager
def claim(folder: Path, spec: Spec, may_continue: bool) -> Iterator[Claim]:
    """Lock a folder and write its config. Bad input that stops a new run leaves the folder as it was."""
    made = [parent for parent in (folder, *folder.parents) if not parent.exists()]
    try:
        with _locked(folder):
            if continued := any((folder / name).exists() for name in _OURS):
                _check_continuation(folder, spec, may_continue)
                for leftover in [*folder.glob(".*.part"), folder / ERROR]:
                    leftover.unlink(missing_ok=True)
            else:
                write_text(folder / CONFIG, yaml.safe_dump(spec, sort_keys=False, allow_unicode=True))
            try:
                yield Claim(folder, continued)
            except InputError:
                if not continued and not any((folder / name).exists() for name in _WORTH_KEEPING):
                    for name in (CONFIG, CHECKPOINT, "logs.csv"):
                        (folder / name).unlink(missing_ok=True)
                raise
    finally:
        with suppress(OSError):
            for empty in made:
                empty.rmdir()


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    lock = FileLock(folder / ".lock", timeout=0)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        raise InputError(f"Another run is writing to {folder}. Wait, or choose another output_dir.") from None
    except OSError as error:
        raise InputError(f"Cannot write to {folder}: {error.strerror}. Choose another output_dir.") from None
    try:
        yield
    finally:
        with suppress(OSError):
            (folder / ".lock").unlink()
        lock.release()


def _check_continuation(folder: Path, spec: Spec, allowed: bool) -> None:
    if allowed and (folder / CONFIG).exists() and essence(read_config(folder)) == essence(spec):
        return
    unfinished = (folder / CHECKPOINT).exists()
    cure = f", or continue that run with {resumption(folder)}" if unfinished else ""
    raise InputError(f"{folder} holds the files of an earlier run. Choose another output_dir{cure}.")


def resumption(folder: Path) -> str:
    """The override that continues a run, quoted for both Hydra and the shell."""
    plain = re.fullmatch(r"[\w./-]+", str(folder), re.ASCII) and re.search(r"[a-z/]", str(folder))
    quoted = str(folder).replace("'", r"\'")
    return f"resume={folder}" if plain else shlex.quote(f"resume='{quoted}'")


def read_config(folder: Path) -> Spec:
    """A run's settings, as plain data. Nothing in them is interpolated."""
    try:
        spec = yaml.safe_load((folder / CONFIG).read_bytes())
    except (OSError, yaml.YAMLError):
        spec = None
    if (
        not isinstance(spec, dict)
        or not {"seed", "dataset", "method", "trainer", "provenance"} <= spec.keys()
    ):
        raise InputError(f"{folder} is not the folder of a run: it has no {CONFIG} that torchregress wrote.")
    return spec


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError:
        raise InputError(f"{path} is damaged. Delete it, and run its command again.") from None


def write_json(path: Path, data: Any) -> None:
    """JSON has no infinite or undefined numbers, so they are written as null."""
    write_text(path, json.dumps(_finite(data), indent=2, allow_nan=False) + "\n")


def write_text(path: Path, text: str) -> None:
    with atomic(path) as scratch:
        scratch.write_text(text, "utf-8")


def _finite(data: Any) -> Any:
    data = data.tolist() if hasattr(data, "tolist") else data
    if isinstance(data, dict):
        return {key: _finite(value) for key, value in data.items()}
    if isinstance(data, list | tuple):
        return [_finite(value) for value in data]
    return None if isinstance(data, float) and not math.isfinite(data) else data
