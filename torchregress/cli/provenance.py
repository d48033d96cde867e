"""What identifies a run, which is its settings, its data and its code, and what a resumed run must keep."""

import ast
import glob
import hashlib
import json
import platform
import re
import site
import sys
import sysconfig
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from torchregress._utils.configs import PACKAGE, choices, class_names, imports
from torchregress._utils.errors import InputError, shell_word
from torchregress._utils.registry import registered
from torchregress.cli.settings import for_shell, key_of
from torchregress.methods.config import Spec, compose_spec

_HARDWARE = ("accelerator", "devices", "threads")
_PACKAGES = ("torchregress", "torch", "lightning", "torchmetrics", "zuko", "hydra-core", "numpy", "pandas")
_LIBRARIES = {*_PACKAGES, *sys.stdlib_module_names}
_INSTALLED = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())


INCIDENTAL = {
    "": ("output_dir", "resume", "objective", "provenance"),
    "trainer": (*_HARDWARE, "progress", "logger", "checkpoint_seconds"),
}
"""The settings that say where and how a run happens, but not what it computes."""

_FREE = {"resume", "objective", "dataset.path", *(f"trainer.{key}" for key in INCIDENTAL["trainer"])}


def essence(spec: Spec) -> Spec:
    """A spec without its incidental settings, and with a table's digest in place of its path."""
    dataset = {key: value for key, value in spec["dataset"].items() if key != "path" or not table_of(spec)}
    trainer = {key: value for key, value in spec["trainer"].items() if key not in INCIDENTAL["trainer"]}
    kept = {key: value for key, value in spec.items() if key not in INCIDENTAL[""]} | {"trainer": trainer}
    record = spec.get("provenance", {})
    kept |= {key: record[key] for key in record.keys() & {"observed_sha256"}}
    return kept | {"dataset": dataset, "data_sha256": record.get("data_sha256")}


def hardware(spec: Spec) -> Spec:
    """The incidental settings that one might still want to sweep over and compare."""
    return {key: spec["trainer"][key] for key in _HARDWARE}


def table_of(spec: Spec) -> Path | None:
    """The path of the run's table. A data set of the user's own reads its files itself."""
    path = None if "_target_" in spec["dataset"] else spec["dataset"].get("path")
    return None if path is None else Path(str(path))


def infers(spec: Spec) -> bool:
    """Whether the run fits a posterior to simulations."""
    return "prior" in spec["dataset"] and "_target_" not in spec["dataset"]


def choice_name(settings: Spec) -> str:
    """What to call a group's choice: its name, or else that of its class.

    Examples:
        >>> choice_name({"name": "sls"}), choice_name({"loss": {"_target_": "project.LogCosh"}})
        ('sls', 'LogCosh')
    """
    source = settings.get("_target_", settings.get("loss"))
    if "name" in settings or source is None:
        return str(settings.get("name"))
    return choice_name(source) if isinstance(source, dict) else str(source).rpartition(".")[2]


def provenance(spec: Spec, overrides: Sequence[str], flags: Sequence[str] = ()) -> Spec:
    """What it takes to repeat a run, besides its settings."""
    versions = {"python": platform.python_version()}
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    record: Spec = {"flags": list(flags), "overrides": list(overrides), "versions": versions}
    record["code_sha256"] = code_digest(spec)
    if (digest := data_digest(spec)) is not None:
        record |= {"data_path": str(Path(str(spec["dataset"]["path"])).absolute()), "data_sha256": digest}
    if infers(spec) and (observed := Path(str(spec["dataset"].get("observed")))).is_file():
        record["observed_sha256"] = file_digest(observed)
    return record


def job_name(spec: Spec) -> str:
    """A folder name that is the same whenever a sweep asks the same code for the same work and data."""
    work = essence(spec) | {"code": spec["provenance"]["code_sha256"], "hardware": hardware(spec)}
    digest = hashlib.sha256(json.dumps(work, sort_keys=True).encode()).hexdigest()[:10]
    groups = ("suite",) if spec.get("suite") else ("method", "dataset")
    names = [choice_name(spec[group]) for group in groups]
    return re.sub(r"[^\w-]", "_", "-".join([*names, f"seed{spec['seed']}", digest]))


def file_digest(path: Path) -> str:
    """The SHA-256 of a file's content."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def data_digest(spec: Spec) -> str | None:
    """The SHA-256 of the table, a file or a partitioned folder, or None if there is no table."""
    if (path := table_of(spec)) is None:
        return None
    if not path.is_dir():
        return file_digest(path) if path.is_file() else None
    # The names hold the partitions' values. Arrow does not read markers such as _SUCCESS or hidden files.
    names = sorted(Path(name).as_posix() for name in glob.glob("**", root_dir=path, recursive=True))
    read = [name for name in names if (path / name).is_file() and not re.search(r"(^|/)[._]", name)]
    return _combined(f"{name} {file_digest(path / name)}" for name in read)


def code_digest(spec: Spec) -> str:
    """The SHA-256 of this package's source, and of the user's that a spec leads to. Nothing is imported.

    That is each module or package that holds one of the parts, and those that it imports in turn, other than
    installed libraries.
    """
    settings = {key: value for key, value in spec.items() if key != "provenance"}
    names = {name for name, _ in class_names("", settings)}
    modules = {name for name in names if "." in name}
    modules |= {cls.__module__ for name, cls in registered(object).items() if name in names}
    waiting = {name.partition(".")[0] for name in modules} - _LIBRARIES
    digests = {"torchregress": _package_digest()}
    while waiting:
        name = waiting.pop()
        digests[name], imported = _source(name)
        waiting |= {each for each in imported - digests.keys() - _LIBRARIES if not _is_installed(each)}
    return _combined(sorted(digests.values()))


def forget_sources() -> None:
    """Read the user's code anew. Within one command an edit does not change the code that runs."""
    _source.cache_clear()


@cache
def _package_digest() -> str:
    """Taken once, since an edit does not change the code of a sweep that is running."""
    return _combined(sorted(map(file_digest, PACKAGE.rglob("*.py"))))


@cache
def _source(module: str) -> tuple[str, set[str]]:
    """The digest of a top-level module or package, and unless it is installed, the ones that it imports."""
    places = _places(module)
    files = [file for place in places for file in (place.rglob("*.py") if place.is_dir() else [place])]
    imported = set[str]()
    for file in [] if _is_installed(module) else files:
        # Whatever is wrong with a file, importing it will say so.
        with suppress(SyntaxError, ValueError):
            for node in ast.walk(ast.parse(file.read_bytes())):
                if isinstance(node, ast.Import):
                    imported.update(alias.name for alias in node.names)
                elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                    imported.add(node.module)
    return _combined(sorted(map(file_digest, files))), {name.partition(".")[0] for name in imported}


def _places(module: str) -> list[Path]:
    """The file or the folders of a top-level module. One that was typed at a prompt has none."""
    places: Sequence[str | None]
    try:
        found = find_spec(module)
        places = [] if found is None else found.submodule_search_locations or [found.origin]
    except (ImportError, ValueError):
        places = [getattr(sys.modules.get(module), "__file__", None)]
    return [Path(place) for place in places if place and Path(place).exists()]


def _is_installed(module: str) -> bool:
    return all(any(map(place.is_relative_to, _INSTALLED)) for place in _places(module))


def _importing(spec: Spec) -> list[str]:
    """The dotted keys of the settings that name something to import."""
    groups = {group: each for group, each in spec.items() if isinstance(each, dict) and group != "provenance"}
    return [
        f"{group}.{key}"
        for group, settings in groups.items()
        for key, value in settings.items()
        if imports(key, value)
    ]


def _combined(digests: Iterable[str]) -> str:
    return hashlib.sha256("\n".join(digests).encode(errors="surrogateescape")).hexdigest()


def resumed(spec: Spec, given: Spec, overrides: Sequence[str]) -> Spec:
    """A saved spec, to go on with. The command line may repeat its settings, but change only incidental ones.

    Args:
        given: The settings of the command line, which must hold each of the user's own parts again.
    """
    record, keys = spec["provenance"], set()
    named = [*map(key_of, overrides), *_from_own_configs(given, overrides)]
    freed = _FREE if table_of(spec) else _FREE - {"dataset.path"}
    for key in named:
        if key == "trainer":
            keys |= {"trainer.devices"}
        elif free := next((name for name in freed if f"{key}.".startswith(f"{name}.")), None):
            keys.add(free)
        else:
            _require_kept(key, given, spec)
    require_given_again(spec, {*keys, *_importing(given)}, Path(str(given["resume"])))
    for key in set(_importing(spec)) - keys:
        # A part's arguments are no more to be taken from a file than its class is.
        group = key.partition(".")[0]
        for each in [key] if group == "trainer" else [f"{group}.{name}" for name in spec[group]]:
            _require_kept(each, given, spec)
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


def resuming_command(folder: Path, spec: Spec, overrides: Sequence[str], flags: Sequence[str]) -> str:
    """The command that continues a run. One with parts of the user's own repeats what chose them."""
    words = [*flags, *(word for word in overrides if key_of(word) not in ("output_dir", "resume"))]
    again = map(shell_word, words if _importing(spec) else [])
    return " ".join(["torchregress train", *again, for_shell("resume", folder.as_posix())])


def require_given_again(saved: Spec, given: Collection[str], folder: Path | None = None) -> None:
    """Refuse the saved settings that name something to import, unless their dotted keys are `given`."""
    for key in _importing(saved):
        if key in given:
            continue
        remedy = f"Give {key.removesuffix('._target_') if folder else key} again"
        remedy += ", or trainer.logger=csv." if key == "trainer.logger" else "."
        if folder is not None:
            words = (map(str, saved["provenance"].get(name, ())) for name in ("overrides", "flags"))
            remedy += f" By its record, the command is: {resuming_command(folder, saved, *map(list, words))}"
        raise InputError(f"No class is ever imported on the word of a saved file. {remedy}")


def _require_kept(key: str, given: Spec, saved: Spec) -> None:
    if _setting(given, key) != _setting(saved, key):
        raise InputError(
            f"A resumed run keeps its settings, so it cannot take {key}={_setting(given, key)}. "
            "Drop it, or start anew."
        )


def _from_own_configs(given: Spec, overrides: Sequence[str]) -> Iterator[str]:
    """The dotted keys at which the settings differ from those of the package's own configs."""
    pairs = (word.partition("=")[::2] for word in overrides)
    stock = compose_spec({group: name for group, name in pairs if group in given and name in choices(group)})
    for name in given.keys() - INCIDENTAL[""]:
        keys = [f"{name}.{key}" for key in given[name]] if isinstance(given[name], dict) else [name]
        yield from (key for key in keys if _setting(given, key) != _setting(stock, key))


def _setting(spec: Any, key: str) -> Any:
    """The value at a dotted key, or the name of a group's choice."""
    for part in key.split("."):
        spec = spec.get(part) if isinstance(spec, dict) else None
    return choice_name(spec) if isinstance(spec, dict) and "." not in key else spec
