"""One command, or one job of a sweep: its folder, signals and failure, and the number that it returns."""

import gc
import math
import os
import signal
import sys
import threading
import traceback
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from importlib import import_module
from numbers import Real
from pathlib import Path
from types import FrameType, ModuleType
from typing import Any

from torchregress._utils.errors import InputError, unknown
from torchregress.cli import folders
from torchregress.cli.provenance import (
    infers,
    job_name,
    provenance,
    require_given_again,
    resumed,
    resuming_command,
)
from torchregress.cli.settings import checked, key_of
from torchregress.methods.config import Config, Spec

AGAIN = "Run the same command again to go on."


class Interrupted(BaseException):
    """The process was asked to stop. It is no `Exception`, so that a sweep does not go on to its next job."""

    def __init__(self, number: int) -> None:
        super().__init__(number)
        self.number = number


class Signals:
    """Raises `Interrupted` on a signal: at once, or while `deferred` at the next `check` or second signal."""

    def __init__(self) -> None:
        self.pending: int | None = None
        self.waiting = False

    def __call__(self, number: int, frame: FrameType | None) -> None:
        again, self.pending = self.pending is not None, number
        if again or not self.waiting:
            self.check()

    def check(self) -> None:
        if (number := self.pending) is not None:
            self.pending = None
            raise Interrupted(number)

    @contextmanager
    def deferred(self) -> Iterator[None]:
        self.waiting = True
        try:
            yield
        finally:
            self.waiting = False
        self.check()

    @contextmanager
    def caught(self) -> Iterator[None]:
        """Handle those signals that nothing else does. submitit needs its own handler to requeue a job."""
        defaults: dict[int, Any] = {signal.SIGTERM: signal.SIG_DFL, signal.SIGINT: signal.default_int_handler}
        main = threading.current_thread() is threading.main_thread()
        free = [
            number for number, default in defaults.items() if main and signal.getsignal(number) is default
        ]
        try:
            for number in free:
                signal.signal(number, self)
            yield
        finally:
            for number in free:
                signal.signal(number, defaults[number])


SIGNALS = Signals()


def single(
    spec: Spec, overrides: Sequence[str], flags: Sequence[str] = (), root: Path | None = None
) -> float:
    """A run or suite of its own. It takes over no folder, unless it resumes or is the same suite again.

    Args:
        flags: The words that told Hydra where the user's own configs are.
        root: Where to make a folder named by the settings, in place of a new one.
    """
    if resuming := spec.get("resume") is not None:
        folder = Path(str(spec["resume"]))
        spec = resumed(folders.read_config(folder), spec, overrides)
        config = checked(spec)
    else:
        spec, config = _recorded(spec, overrides, flags)
        folder = Path("outputs", folders.fresh_name()) if root is None else root / job_name(spec)
        folder = folder if spec["output_dir"] is None else Path(str(spec["output_dir"]))
    if config.trainer.devices != 1:
        # Read as torch loads. DDP would warn, from C++, about an option that the user did not choose.
        os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    if "TORCHELASTIC_RUN_ID" in os.environ and int(os.environ["RANK"]):
        follow = _imported("run").follow
        with _imported("processes").torchrun_group(config.trainer):
            follow()
        return math.nan
    remedy = f"Go on with: {resuming_command(folder, spec, overrides, flags)}"
    may_continue = resuming or bool(spec.get("suite"))
    with _advising(folder, remedy), folders.claim(folder, spec, may_continue) as claimed:
        if claimed.finished:
            print(f"The run in {folder} has finished already.")
        return objective(spec["objective"], _work(spec, config, claimed, in_sweep=False))


def swept(
    spec: Spec, overrides: Sequence[str], root: Path, direction: str | None = None, flags: Sequence[str] = ()
) -> float:
    """A job of a sweep, in a folder named by its settings: skipped if finished, and resumed if begun.

    Args:
        direction: "minimize" or "maximize", if the sweeper optimises.
    """
    label = " ".join(word for word in overrides if not word.startswith("output_dir="))
    try:
        spec, config = _recorded(spec, overrides, flags)
        if spec["resume"] is not None:
            raise InputError("A sweep resumes its jobs by itself. Leave out resume.")
        if config.trainer.devices != 1:
            raise InputError(
                "trainer=ddp cannot be part of a sweep, whose launcher allots one process to each job. "
                "Spread the jobs with hydra/launcher=joblib, or run each one without -m."
            )
        folder = root / job_name(spec)
        with SIGNALS.caught(), _advising(folder, AGAIN), folders.claim(folder, spec, True) as claimed:
            verb = "Skipped" if claimed.finished else "Finished"
            try:
                metrics = _work(spec, config, claimed, in_sweep=True)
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
    """The message of an error that the user can remedy, and the traceback of any other."""
    remediable = isinstance(error, InputError | OSError)
    return str(error) if remediable else "".join(traceback.format_exception(error))


def _recorded(spec: Spec, overrides: Sequence[str], flags: Sequence[str]) -> tuple[Spec, Config]:
    given = {key_of(word) for word in overrides}
    if "provenance" in spec:
        # A run's config.yaml was given to Hydra as the config.
        require_given_again(spec, given)
    config = checked(spec, given)
    return spec | {"provenance": provenance(spec, overrides, flags)}, config


def _work(spec: Spec, config: Config, folder: folders.RunFolder, in_sweep: bool) -> dict[str, Any]:
    if spec.get("suite"):
        _imported("suites").run_suite(spec, folder, in_sweep)
        return {}
    if folder.finished:
        return folders.read_json(folder.path / folders.METRICS)
    return _imported("infer" if infers(spec) else "run").run(spec, config, folder, brief=in_sweep)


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


def objective_name(asked: str | None, metrics: Mapping[str, Any]) -> str:
    """The key of metrics.json that was asked for, or else the one that suits the data."""
    if asked is not None:
        return asked
    # Censoring can leave regions unbounded, whichever the method, and a posterior has none.
    return "nll" if metrics.keys() & {"coverage_at_least", "n_simulations"} else "log_volume"


def objective(asked: str | None, metrics: Mapping[str, Any], direction: str | None = None) -> float:
    """A run's figure. It is never NaN, which would end a search.

    Args:
        direction: "minimize" or "maximize" if a sweeper optimises the figure. One that is infinite or
            undefined counts as the worst.
    """
    name = objective_name(asked, metrics)
    finite = [
        key for key, value in metrics.items() if isinstance(value, int | float) and math.isfinite(value)
    ]
    if name in finite:
        return float(metrics[name])
    if name not in metrics and (asked or direction):
        if not finite:
            raise InputError("A suite has no single figure for a sweeper to optimise. Use the basic sweeper.")
        raise InputError(
            f"The run has finished, but lacks its objective. {unknown('objective', name, finite)}"
        )
    if direction:
        print(f"{name} is not finite, so this job counts as the worst.", file=sys.stderr, flush=True)
    return -math.inf if direction == "maximize" else math.inf
