"""A run's folder and its small files."""

import json
from datetime import datetime
from pathlib import Path
from typing import Any
from uuid import uuid4

import yaml

from torchregress.errors import InputError
from torchregress.files import atomic
from torchregress.spec import Spec


def run_folder(spec: Spec) -> Path:
    """Where a run writes. A folder that holds another run's results is refused."""
    if spec["output_dir"] is None:
        return Path("outputs") / f"{datetime.now():%Y-%m-%d_%H-%M-%S}_{uuid4().hex[:4]}"
    folder = Path(str(spec["output_dir"]))
    if any((folder / name).exists() for name in ("model.pt", "metrics.json", "results.json")):
        raise InputError(f"{folder} holds the results of an earlier run. Choose another output_dir.")
    return folder


def write_json(path: Path, data: Any) -> None:
    with atomic(path) as scratch:
        scratch.write_text(json.dumps(data, indent=2) + "\n", "utf-8")


def write_config(folder: Path, spec: Spec) -> None:
    with atomic(folder / "config.yaml") as scratch:
        scratch.write_text(yaml.safe_dump(spec, sort_keys=False, allow_unicode=True), "utf-8")
