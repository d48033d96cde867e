"""Print each dependency in pyproject.toml, pinned to its lower bound."""

import re
import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text("utf-8"))["project"]
for requirement in project["dependencies"]:
    bounded = re.match(r"([\w.-]+)>=([\w.]+)", requirement)
    if bounded is None:
        raise SystemExit(f"{requirement} needs a lower bound, written first.")
    print(f"{bounded[1]}=={bounded[2]}")
