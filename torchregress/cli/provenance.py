"""What identifies a run: its settings, its data and its code."""

import glob
import hashlib
import inspect
import json
import platform
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path

from torchregress._utils.registry import registered
from torchregress.cli.objects import classes
from torchregress.methods.config import PACKAGE, Spec

_HARDWARE = ("accelerator", "devices", "threads")
_PACKAGES = ("torchregress", "torch", "lightning", "torchmetrics", "zuko", "hydra-core", "numpy", "pandas")
_LIBRARIES = {*_PACKAGES, *sys.stdlib_module_names}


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
    record: Spec = {"overrides": list(overrides), "versions": versions, "code_sha256": code_digest(spec)}
    if (digest := data_digest(spec)) is not None:
        record |= {"data_path": str(Path(str(spec["dataset"]["path"])).absolute()), "data_sha256": digest}
    return record


def job_name(spec: Spec) -> str:
    """A folder name that is the same whenever a sweep asks the same code for the same work and data."""
    work = essence(spec) | {"code": spec["provenance"]["code_sha256"], "hardware": hardware(spec)}
    digest = hashlib.sha256(json.dumps(work, sort_keys=True).encode()).hexdigest()[:10]
    groups = ("suite",) if spec.get("suite") else ("method", "dataset")
    names = [str(spec[group].get("name", group)) for group in groups]
    return re.sub(r"[^\w-]", "_", "-".join([*names, f"seed{spec['seed']}", digest]))


def file_digest(path: Path) -> str:
    """The SHA-256 of a file's content."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def data_digest(spec: Spec) -> str | None:
    """The SHA-256 of the table, a file or a partitioned folder, or None if there is no table."""
    if spec["dataset"].get("path") is None:
        return None
    path = Path(str(spec["dataset"]["path"]))
    if not path.is_dir():
        return file_digest(path) if path.is_file() else None
    # The names hold the partitions' values. Arrow does not read markers such as _SUCCESS or hidden files.
    names = sorted(Path(name).as_posix() for name in glob.glob("**", root_dir=path, recursive=True))
    read = [name for name in names if (path / name).is_file() and not re.search(r"(^|/)[._]", name)]
    return _combined(f"{name} {file_digest(path / name)}" for name in read)


def code_digest(spec: Spec) -> str:
    """The SHA-256 of this package's source, and of the files that define the user's parts in a spec."""
    files = set[Path]()
    ancestors = {each for kind in (*_registered(spec), *classes(spec)) for each in kind.__mro__}
    for ancestor in ancestors:
        if ancestor.__module__.partition(".")[0] not in _LIBRARIES:
            # A class that was typed at a prompt has no file.
            with suppress(TypeError, OSError):
                files.add(Path(inspect.getfile(ancestor)))
    return _combined([_package_digest(), *sorted(file_digest(file) for file in files if file.is_file())])


@cache
def _package_digest() -> str:
    """Taken once, since an edit does not change the code of a sweep that is running."""
    return _combined(sorted(map(file_digest, PACKAGE.rglob("*.py"))))


def _registered(spec: Spec) -> Iterator[type]:
    """The registered classes that a spec names."""
    parts = (
        spec["method"],
        spec["method"].get("region"),
        spec["backbone"],
        spec["calibration"],
        spec["dataset"],
    )
    names = {
        str(part.get(key)) for part in parts if isinstance(part, dict) for key in ("name", "loss", "design")
    }
    return (
        cls
        for name, cls in registered(object).items()
        if name in names and not cls.__module__.startswith("torchregress.")
    )


def _combined(digests: Iterable[str]) -> str:
    return hashlib.sha256("\n".join(digests).encode(errors="surrogateescape")).hexdigest()
