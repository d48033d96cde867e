"""A run's folder: the claim to it, the record of what the run wrote there, and its small files."""

import json
import math
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import Any
from uuid import uuid4

import yaml
from filelock import FileLock, Timeout

from torchregress._utils.errors import InputError
from torchregress._utils.files import atomic
from torchregress.cli.provenance import essence, file_digest, infers
from torchregress.cli.settings import for_shell
from torchregress.methods.config import Spec

CONFIG, CHECKPOINT, ERROR, LOGS = "config.yaml", "checkpoint.pt", "error.txt", "logs.csv"
MODEL, PREDICTIONS, COEFFICIENTS = "model.pt", "predictions.csv", "coefficients.csv"
METRICS, RESULTS, REPORT = "metrics.json", "results.json", "report.html"
FOLDS, LOCK = "folds.json", ".torchregress.lock"
SIMULATIONS = "simulations.npz"


class NameTaken(InputError):
    """A name that the run needs belongs to a file that it did not write."""

    def __init__(self, path: Path) -> None:
        super().__init__(
            f"This run needs the name {path}, but did not write what is there. "
            "Move that away, or choose another output_dir."
        )


class RunFolder:
    """A folder in which a run replaces and deletes only what it wrote itself.

    `provenance.files` in config.yaml holds the SHA-256 of each file that the run wrote. A file is recorded
    before it is moved into place, and beside the version that it replaces, so the record survives a kill.
    Half-written files lie in a subfolder that is named by the run's random `provenance.id`.

    Args:
        config: The content of config.yaml.
    """

    def __init__(self, path: Path, config: Spec) -> None:
        self.path, self.config = path, config
        record = config["provenance"]
        self.files: dict[str, list[str]] = record.setdefault("files", {})
        # It becomes part of a path, and may come from a file.
        identity = re.sub(r"\W", "_", str(record.setdefault("id", uuid4().hex[:12])))
        self.scratch, self.jobs = path / f".torchregress-{identity}", path / f"jobs-{identity}"

    @property
    def finished(self) -> bool:
        return METRICS in self.files and (self.path / METRICS).exists()

    def owns(self, name: str) -> bool:
        """Whether the file exists, and is as this run wrote it."""
        path = self.path / name
        if name not in self.files or path.is_symlink() or not path.is_file():
            return False
        # A checkpoint is often rewritten, and proves to be ours when it is read.
        return name == CHECKPOINT or file_digest(path) in self.files[name]

    def require_free(self, name: str) -> None:
        """Refuse a name that something other than this run's own file has."""
        if os.path.lexists(self.path / name) and not self.owns(name):
            raise NameTaken(self.path / name)

    @contextmanager
    def writing(self, name: str) -> Iterator[Path]:
        """Yield a path at which to write a file, and move that into the folder if the block succeeds."""
        self.scratch.mkdir(exist_ok=True)
        draft, path = self.scratch / name, self.path / name
        yield draft
        self.require_free(name)
        versions = (
            [] if name == CHECKPOINT else [file_digest(each) for each in (path, draft) if each.exists()]
        )
        if self.files.get(name) != versions:
            self.files[name] = versions
            self.save_config()
        draft.replace(path)

    def remove(self, name: str) -> None:
        """Delete a file, if it is this run's."""
        if self.owns(name):
            (self.path / name).unlink()

    def save_config(self) -> None:
        write_text(self.scratch / CONFIG, yaml.safe_dump(self.config, sort_keys=False, allow_unicode=True))
        (self.scratch / CONFIG).replace(self.path / CONFIG)


def outputs(spec: Spec) -> list[str]:
    """The names that a run or suite needs for its results."""
    if spec.get("suite"):
        return [RESULTS, REPORT]
    if infers(spec):
        return [CHECKPOINT, MODEL, SIMULATIONS, PREDICTIONS, REPORT, METRICS]
    logs = [] if spec["trainer"]["logger"] is None else [LOGS]
    return [
        CHECKPOINT,
        MODEL,
        COEFFICIENTS,
        PREDICTIONS,
        REPORT,
        METRICS,
        *logs,
        *([FOLDS] if spec["trainer"].get("cv") else []),
    ]


def fresh_name() -> str:
    """A folder name that sorts by time, and that nothing else has."""
    return f"{datetime.now():%Y-%m-%d_%H-%M-%S}_{uuid4().hex[:4]}"


@contextmanager
def claim(path: Path, spec: Spec, may_continue: bool) -> Iterator[RunFolder]:
    """Lock a folder and write its config. Bad input that stops a new run leaves the folder as it was.

    Args:
        may_continue: Whether to take over from an earlier run with the same settings.
    """
    _refuse_inside_table(path, spec)
    with _locked(path):
        continued = os.path.lexists(path / CONFIG)
        folder = RunFolder(path, _earlier(path, spec, may_continue) if continued else _unrecorded(spec))
        if not folder.finished:
            for name in outputs(spec):
                folder.require_free(name)
        try:
            if not continued:
                folder.save_config()
            folder.remove(ERROR)
            yield folder
        except NameTaken as error:
            # The file appeared while the run worked, and that work is worth keeping.
            raise InputError(f"{error} Then go on with {resumption(path)}.") from None
        except InputError:
            if not continued and folder.files.keys() <= {CHECKPOINT, LOGS} and not folder.jobs.exists():
                folder.remove(CHECKPOINT)
                folder.remove(LOGS)
                (path / CONFIG).unlink(missing_ok=True)
            raise
        finally:
            shutil.rmtree(folder.scratch, ignore_errors=True)


def _unrecorded(spec: Spec) -> Spec:
    record = {key: value for key, value in spec["provenance"].items() if key not in ("files", "id")}
    return spec | {"provenance": record}


def _refuse_inside_table(path: Path, spec: Spec) -> None:
    table = spec["provenance"].get("data_path")
    if table is not None and Path(table).is_dir() and path.resolve().is_relative_to(Path(table).resolve()):
        raise InputError(
            f"Results in {path} would become part of the table {table}. Choose an output_dir outside it."
        )


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    made = [parent for parent in (path, *path.parents) if not parent.exists()]
    try:
        lock = _acquire(path)
        try:
            yield
        finally:
            with suppress(OSError):
                (path / LOCK).unlink()
            lock.release()
    finally:
        with suppress(OSError):
            for empty in made:
                empty.rmdir()


def _acquire(path: Path) -> FileLock:
    file = path / LOCK
    try:
        path.mkdir(parents=True, exist_ok=True)
        # The lock that a killed run leaves is an empty file.
        if file.is_symlink() or (file.exists() and file.stat().st_size):
            raise NameTaken(file)
        lock = FileLock(file, timeout=0)
        lock.acquire()
    except Timeout:
        raise InputError(f"Another run is writing to {path}. Wait, or choose another output_dir.") from None
    except OSError as error:
        raise InputError(f"Cannot write to {path}: {error.strerror}. Choose another output_dir.") from None
    return lock


def _earlier(path: Path, spec: Spec, may_continue: bool) -> Spec:
    """The config of the run that began in a folder, if this run may go on with it."""
    try:
        config = read_config(path)
    except InputError:
        raise NameTaken(path / CONFIG) from None
    if may_continue and essence(config) == essence(spec):
        return config
    remedy = f", or continue that run with {resumption(path)}" if (path / CHECKPOINT).exists() else ""
    raise InputError(f"{path} holds the files of an earlier run. Choose another output_dir{remedy}.")


def resumption(folder: Path) -> str:
    """The override that continues a run, quoted for both Hydra and the shell."""
    return for_shell("resume", folder.as_posix())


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
