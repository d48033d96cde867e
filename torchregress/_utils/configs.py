"""The package's own YAML configs, as files, and the classes that a setting names."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml

PACKAGE = Path(__file__).parents[1]
# A wheel holds the configs inside the package, and a checkout beside it.
CONFIGS = PACKAGE / "configs" if (PACKAGE / "configs").is_dir() else PACKAGE.parent / "configs"

_NAMING = ("name", "loss", "region", "law", "design", "optimizer", "scheduler", "callbacks", "profiler")
"""The keys whose value may be the name or the import path of a class."""

_YAML_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


def choices(group: str) -> dict[str, str]:
    """The names in a config group, each with the description on its file's first line.

    Examples:
        >>> "sls" in choices("method")
        True
    """
    files = sorted((CONFIGS / group).glob("*.yaml"))
    return {file.stem: file.read_text("utf-8").partition("\n")[0].removeprefix("# ") for file in files}


def read(name: str) -> dict[str, Any]:
    """The contents of one file, such as "method/sls"."""
    return yaml.load((CONFIGS / f"{name}.yaml").read_text("utf-8"), _YAML_LOADER)


def class_names(key: str, value: Any) -> Iterator[tuple[str, bool]]:
    """The registered names and import paths in a setting, each with whether it would be imported.

    Examples:
        >>> list(class_names("method", {"loss": "my.Loss", "region": {"name": "JointBox"}, "K": 2}))
        [('my.Loss', True), ('JointBox', False)]
    """
    last = str(key).rpartition(".")[2]
    if isinstance(value, Mapping):
        for name, item in value.items():
            yield from class_names(name, item)
    elif isinstance(value, list | tuple):
        for item in value:
            yield from class_names(key, item)
    elif isinstance(value, str) and (last == "_target_" or last in _NAMING):
        yield value, last == "_target_" or "." in value


def imports(key: str, value: Any) -> bool:
    """Whether a setting names something to import."""
    return any(imported for _, imported in class_names(key, value))
