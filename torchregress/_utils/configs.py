"""The package's own YAML configs, as files."""

from pathlib import Path
from typing import Any

import yaml

PACKAGE = Path(__file__).parents[1]
# A wheel holds the configs inside the package, and a checkout beside it.
CONFIGS = PACKAGE / "configs" if (PACKAGE / "configs").is_dir() else PACKAGE.parent / "configs"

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
