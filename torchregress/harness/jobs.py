"""One command, or one job of a sweep: its folder, its failure, and the number that it returns."""

import gc
import math
import os
import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib import import_module
from numbers import Real
from pathlib import Path
from types import ModuleType
from typing import Any

from torchregress.errors import InputError
from torchregress.harness import folders
from torchregress.harness.resuming import resumed
from torchregress.harness.signals import SIGNALS, Interrupted
from torchregress.spec import Spec, checked

AGAIN = "Run the same command again to go on."


def single(spec: Spec, overrides: Sequence[str], root: Path | None = None) -> float:
    """A run or suite of its own. It takes over no folder, unless it resumes or is the same suite again.

    Args:
        root: Where to make a folder named by the settings, in place of a new one.
    """
    if resuming := spec["resume"] is not None:
        folder, spec = Path(str(spec["resume"])), resumed(spec, overrides)
    else:
        spec = _recorded(spec, overrides)
        folder = folders.fresh_folder() if root is None else root / folders.job_name(spec)
        folder = folder if spec["output_dir"] is None else Path(str(spec["output_dir"]))
    if spec["trainer"]["devices"] != 1:
        # Read as torch loads. DDP would warn, from C++, about an option that the user did not choose.
        os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    if "TORCHELASTIC_RUN_ID" in os.environ and int(os.environ["RANK"]):
        follow = _imported("run").follow
        with _imported("processes").torchrun_group(spec):
            follow()
        return math.nan
    cure = f"Go on with: torchregress train {folders.resumption(folder)}"
    with _advising(folder, cure), folders.claim(folder, spec, resuming or bool(spec.get("suite"))):
        if (folder / "metrics.json").exists():
            print(f"The run in {folder} has finished already.")
        return _objective(spec, _work(spec, folder, in_sweep=False))


def swept(spec: Spec, overrides: Sequence[str], root: Path) -> float:
    """A job of a sweep, in a folder named by its settings: skipped if finished, and resumed if begun."""
    label = " ".join(word for word in overrides if not word.startswith("output_dir="))
    try:
        spec = _recorded(spec, overrides)
        if spec["trainer"]["devices"] != 1:
            raise InputError(
                "trainer=ddp cannot be part of a sweep, whose launcher allots one process to each job. "
                "Spread the jobs with hydra/launcher=joblib, or run each one without -m."
            )
        folder = root / folders.job_name(spec)
        with SIGNALS.caught(), _advising(folder, AGAIN), folders.claim(folder, spec, may_continue=True):
            verb = "Skipped" if (folder / "metrics.json").exists() else "Finished"
            try:
                metrics = _work(spec, folder, in_sweep=True)
            except Exception as error:
                with suppress(OSError):
                    folders.write_text(folder / folders.ERROR, account(error))
                raise
    except Exception as error:
        print(f"{'Failed':<9}{label}: {account(error)}", file=sys.stderr, flush=True)
        # Hydra runs the other jobs first, and then raises this.
        raise InputError(
            f"Not every job in {root} finished. Running again retries those that failed."
        ) from None
    shown = [name for name in ("coverage", spec["objective"]) if isinstance(metrics.get(name), Real)]
    figures = "".join(f"{name} {metrics[name]:.4g}, " for name in dict.fromkeys(shown))
    print(f"{verb:<9}{label}: {figures}in {folder}", flush=True)
    return _objective(spec, metrics)


def account(error: Exception) -> str:
    """The message of an error that the user can cure, and the traceback of any other."""
    curable = isinstance(error, InputError | OSError)
    return str(error) if curable else "".join(traceback.format_exception(error))


def _recorded(spec: Spec, overrides: Sequence[str]) -> Spec:
    seconds = checked(spec)["trainer"]["checkpoint_seconds"]
    if not isinstance(seconds, Real):
        raise InputError(f"trainer.checkpoint_seconds must be a number, not {seconds!r}.")
    return spec | {"provenance": folders.provenance(spec, overrides)}


def _work(spec: Spec, folder: Path, in_sweep: bool) -> dict[str, Any]:
    if spec.get("suite"):
        _imported("suites").run_suite(spec, folder, in_sweep)
        return {}
    if (folder / "metrics.json").exists():
        return folders.read_json(folder / "metrics.json")
    return _imported("run").run(spec, folder, brief=in_sweep)


def _imported(name: str) -> ModuleType:
    """A module of the harness, imported late so that bad settings and finished jobs do not wait for torch."""
    path = f"torchregress.harness.{name}"
    if "torch" in sys.modules:
        return import_module(path)
    # Importing torch and Lightning makes very many objects that all live on. Looking among them for garbage
    # would nearly double the time that it takes.
    gc.disable()
    try:
        return import_module(path)
    finally:
        gc.freeze()
        gc.enable()


def _objective(spec: Spec, metrics: dict[str, Any]) -> float:
    if metrics and spec["objective"] not in metrics and spec["objective"] != "log_volume":
        print(
            f"This run has no {spec['objective']!r} to return. It has: {', '.join(metrics)}.", file=sys.stderr
        )
    return math.nan if (value := metrics.get(spec["objective"])) is None else float(value)


@contextmanager
def _advising(folder: Path, cure: str) -> Iterator[None]:
    """Say how to go on after a signal or a failure of the machine."""
    try:
        yield
    except Interrupted as stop:
        if (folder / folders.CONFIG).exists():
            stop.add_note(cure)
        raise
    except OSError as error:
        kept = f" The files written so far are whole. {cure}" if (folder / folders.CONFIG).exists() else ""
        where = f" ({error.filename})" if error.filename else ""
        raise InputError(f"The run in {folder} stopped: {error.strerror or error}{where}.{kept}") from None
