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

from torchregress._utils.errors import InputError
from torchregress.cli import folders
from torchregress.cli.arguments import key_of
from torchregress.cli.objective import objective, objective_name
from torchregress.cli.provenance import job_name, provenance
from torchregress.cli.resuming import require_given_again, resumed
from torchregress.cli.settings import usable
from torchregress.cli.signals import SIGNALS, Interrupted
from torchregress.methods.config import Spec

AGAIN = "Run the same command again to go on."


def single(spec: Spec, overrides: Sequence[str], root: Path | None = None) -> float:
    """A run or suite of its own. It takes over no folder, unless it resumes or is the same suite again.

    Args:
        root: Where to make a folder named by the settings, in place of a new one.
    """
    if resuming := spec.get("resume") is not None:
        folder, spec = Path(str(spec["resume"])), usable(resumed(spec, overrides))
    else:
        spec = _recorded(spec, overrides)
        folder = Path("outputs", folders.fresh_name()) if root is None else root / job_name(spec)
        folder = folder if spec["output_dir"] is None else Path(str(spec["output_dir"]))
    if spec["trainer"]["devices"] != 1:
        # Read as torch loads. DDP would warn, from C++, about an option that the user did not choose.
        os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    if "TORCHELASTIC_RUN_ID" in os.environ and int(os.environ["RANK"]):
        follow = _imported("run").follow
        with _imported("processes").torchrun_group(spec):
            follow()
        return math.nan
    remedy = f"Go on with: torchregress train {folders.resumption(folder)}"
    may_continue = resuming or bool(spec.get("suite"))
    with _advising(folder, remedy), folders.claim(folder, spec, may_continue) as claimed:
        if claimed.finished:
            print(f"The run in {folder} has finished already.")
        return objective(spec["objective"], _work(spec, claimed, in_sweep=False))


def swept(spec: Spec, overrides: Sequence[str], root: Path, direction: str | None = None) -> float:
    """A job of a sweep, in a folder named by its settings: skipped if finished, and resumed if begun.

    Args:
        direction: "minimize" or "maximize", if the sweeper optimises.
    """
    label = " ".join(word for word in overrides if not word.startswith("output_dir="))
    try:
        spec = _recorded(spec, overrides)
        if spec["resume"] is not None:
            raise InputError("A sweep resumes its jobs by itself. Leave out resume.")
        if spec["trainer"]["devices"] != 1:
            raise InputError(
                "trainer=ddp cannot be part of a sweep, whose launcher allots one process to each job. "
                "Spread the jobs with hydra/launcher=joblib, or run each one without -m."
            )
        folder = root / job_name(spec)
        with SIGNALS.caught(), _advising(folder, AGAIN), folders.claim(folder, spec, True) as claimed:
            verb = "Skipped" if claimed.finished else "Finished"
            try:
                metrics = _work(spec, claimed, in_sweep=True)
            except Exception as error:
                with suppress(OSError, InputError), claimed.writing(folders.ERROR) as draft:
                    folders.write_text(draft, account(error))
                raise
        value = objective(spec["objective"], metrics, direction)
    except Exception as error:
        print(f"{'Failed':<9}{label}: {account(error)}", file=sys.stderr, flush=True)
        # Hydra runs the other jobs first, and then raises this. A cluster's jobs print only to their logs.
        raise InputError(
            f"Not every job in {root} finished. Running again retries those that failed, "
            f"such as {label}: {account(error).splitlines()[-1]}"
        ) from None
    names = dict.fromkeys(("coverage", objective_name(spec["objective"], metrics)))
    figures = "".join(
        f"{name} {metrics[name]:.4g}, " for name in names if isinstance(metrics.get(name), Real)
    )
    print(f"{verb:<9}{label}: {figures}in {folder}", flush=True)
    return value


def account(error: Exception) -> str:
    """The message of an error that the user can cure, and the traceback of any other."""
    curable = isinstance(error, InputError | OSError)
    return str(error) if curable else "".join(traceback.format_exception(error))


def _recorded(spec: Spec, overrides: Sequence[str]) -> Spec:
    given = {key_of(word) for word in overrides}
    if "provenance" in spec:
        # A run's config.yaml was given to Hydra as the config.
        require_given_again(spec["trainer"], given)
    return usable(spec, given) | {"provenance": provenance(spec, overrides)}


def _work(spec: Spec, folder: folders.RunFolder, in_sweep: bool) -> dict[str, Any]:
    if spec.get("suite"):
        _imported("suites").run_suite(spec, folder, in_sweep)
        return {}
    if folder.finished:
        return folders.read_json(folder.path / folders.METRICS)
    return _imported("run").run(spec, folder, brief=in_sweep)


def _imported(name: str) -> ModuleType:
    """A module of the harness, imported late so that bad settings and finished jobs do not wait for torch."""
    path = f"torchregress.cli.{name}"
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


@contextmanager
def _advising(folder: Path, remedy: str) -> Iterator[None]:
    """Say how to go on after a signal or a failure of the machine."""
    try:
        yield
    except Interrupted as stop:
        if (folder / folders.CONFIG).exists():
            stop.add_note(remedy)
        raise
    except OSError as error:
        kept = f" The files written so far are whole. {remedy}" if (folder / folders.CONFIG).exists() else ""
        where = f" ({error.filename})" if error.filename else ""
        raise InputError(f"The run in {folder} stopped: {error.strerror or error}{where}.{kept}") from None
