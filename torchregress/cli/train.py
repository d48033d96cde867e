"""Hydra's side of `torchregress train`: the entry point, the sweeps' callbacks and the suites' launcher."""

import re
import signal
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import hydra
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.plugins import Plugins
from hydra.core.utils import env_override
from hydra.errors import (
    ConfigCompositionException,
    HydraException,
    MissingConfigException,
    OverrideParseException,
)
from hydra.experimental.callback import Callback
from hydra.types import HydraContext, RunMode
from omegaconf import DictConfig, OmegaConf, read_write
from omegaconf.errors import OmegaConfBaseException

from torchregress._utils.configs import CONFIGS
from torchregress._utils.errors import InputError, unknown
from torchregress._utils.internals import hydra_callbacks
from torchregress.cli.folders import fresh_name
from torchregress.cli.jobs import AGAIN, SIGNALS, Interrupted, single, swept
from torchregress.cli.provenance import forget_sources
from torchregress.cli.settings import SUITE_SWEEP, Command, config_flags, key_of, located, quoted, resolved
from torchregress.methods.config import GROUPS, compose_spec, names_class

_SWEEPS = "sweeps"
_REQUEUES = 24
"""How often SLURM may stop a job at its time limit. With submitit's limit of an hour, that makes a day."""

_EXTRAS = {"joblib": "joblib", "submitit_local": "slurm", "submitit_slurm": "slurm"}


def train(arguments: list[str]) -> None:
    """Run what the command line's overrides describe. Signal n ends it with status 128 + n."""
    forget_sources()
    try:
        # Without this variable Hydra prints each error itself, with its own advice.
        with SIGNALS.caught(), env_override({"HYDRA_FULL_ERROR": "1"}):
            _start(Command.parse(arguments))
    except (HydraException, OmegaConfBaseException) as error:
        raise _explained(error, arguments) from None
    except Interrupted as stop:
        remedy = getattr(stop, "__notes__", [AGAIN])
        print(f"Stopped by {signal.Signals(stop.number).name}.", *remedy, file=sys.stderr)
        sys.exit(128 + stop.number)


def _start(command: Command) -> None:
    if not command.implies_table:
        return _call_hydra(command.for_hydra())
    if command.has_own_configs:
        # Those may choose a table, with settings that dataset=table would discard.
        try:
            return _call_hydra(command.for_hydra())
        except ConfigCompositionException as error:
            if not str(error).startswith("Could not override 'dataset."):
                raise
    _call_hydra(command.for_hydra("dataset=table"))


def _call_hydra(arguments: list[str]) -> None:
    before, sys.argv[1:] = sys.argv[1:], arguments
    try:
        job()
    finally:
        sys.argv[1:] = before


@hydra.main(config_path=str(CONFIGS), config_name="train", version_base="1.3")
def job(config: DictConfig) -> float:
    """One run or suite. Returns the metric that `objective` names, for a sweeper to optimise."""
    own: Any = HydraConfig.get()
    overrides: Any = OmegaConf.to_container(own.overrides.task, resolve=False)
    flags = config_flags(own)
    _make_importable(own.runtime.cwd)
    if own.mode is RunMode.MULTIRUN:
        spec = resolved(config, own)
        root = sweep_root(own) if spec.get("output_dir") is None else located(spec["output_dir"], own)
        return swept(spec, overrides, root, _direction(own.sweeper), flags)
    try:
        spec = resolved(config, own)
        if spec.get("output_dir") is None and own.run.dir != ".":
            spec["output_dir"] = str(located(own.run.dir, own))
        root = located(own.sweep.dir, own)
        return single(spec, overrides, flags, root if own.job.name == SUITE_SWEEP else None)
    except InputError as error:
        # Hydra would put a line of its own before any `Exception`.
        sys.exit(f"Error: {error}")


def _make_importable(folder: str) -> None:
    """The user's modules lie where the command began, which a launcher or `hydra.job.chdir` may have left."""
    if folder not in sys.path:
        sys.path.append(folder)


def _direction(sweeper: DictConfig) -> str | None:
    """Which way a sweeper optimises, if it does. Optuna's, Nevergrad's and Ax's each say so differently."""
    if sweeper["_target_"].endswith(".BasicSweeper"):
        return None
    maximises = (
        "maximize" in str(sweeper.get("direction"))
        or OmegaConf.select(sweeper, "optim.maximize")
        or OmegaConf.select(sweeper, "ax_config.experiment.minimize") is False
    )
    return "maximize" if maximises else "minimize"


def _explained(error: Exception, arguments: Sequence[str]) -> InputError:
    """Hydra's complaint in one message, with the nearest name where one was misspelt."""
    if isinstance(error, OverrideParseException):
        key = error.override.partition("=")[0]
        return InputError(
            f"Cannot read {error.override!r}. Write key=value, and quote a value with accents or signs "
            f"for Hydra as well as for the shell: \"{key}='the value'\"."
        )
    pairs = [word.partition("=")[::2] for word in arguments if re.match(r"[\w./]+=", word)]
    for key, name in pairs:
        if key == "hydra/launcher" and name in _EXTRAS and "hydra/launcher" in str(error):
            return InputError(f"The {name} launcher needs: pip install 'torchregress[{_EXTRAS[name]}]'.")
    if isinstance(error, MissingConfigException) and error.missing_cfg_file and error.options:
        group, _, name = error.missing_cfg_file.rpartition("/")
        return unknown(group, name, error.options)
    if missing := re.match(r"Could not override '([\w.]+)'", str(error)):
        with suppress(InputError):
            return _unknown_option(missing[1], dict(pairs), Command.parse(list(arguments)).options.config_dir)
    if "Ambiguous value" in str(error):
        return InputError(f"{str(error).splitlines()[0]}. Write a list as [a,b], or sweep with -m.")
    return InputError(" ".join(str(error).partition("Config search path")[0].split()))


def _unknown_option(key: str, given: dict[str, str], config_dir: str | None) -> InputError:
    chosen = {"dataset": "table"} if "dataset.path" in given else {}
    chosen |= {group: given[group].split(",")[0] for group in GROUPS if given.get(group, "null") != "null"}
    spec = compose_spec({**chosen, "config_dir": config_dir})
    known = [f"{name}.{each}" for name, group in spec.items() if isinstance(group, dict) for each in group]
    group = key.partition(".")[0]
    if group == "trainer" or (isinstance(spec.get(group), dict) and names_class(spec[group])):
        error = unknown("option", key, (name for name in known if name.startswith(f"{group}.")))
        owner = "Lightning's Trainer" if group == "trainer" else "your class"
        return InputError(f"{error} To add an argument of {owner}, write +{key}.")
    return unknown("option", key, [*spec, *known])


class SweepFolder(Callback):
    """Gives each sweep a new folder for Hydra's own files.

    Sweepers and launchers write multirun.yaml and the like into `hydra.sweep.dir`, over whatever is there.
    """

    def on_multirun_start(self, config: DictConfig, **_: Any) -> None:
        own = config.hydra
        # An interpolated output_dir may differ from job to job.
        shared = not OmegaConf.is_interpolation(config, "output_dir") and config.get("output_dir") is not None
        folder = Path(str(config.output_dir if shared else own.sweep.dir), _SWEEPS, fresh_name())
        with read_write(own):
            own.sweep.dir = str(folder).replace("${", r"\${")
            # Each job's config is composed anew from these.
            own.overrides.hydra.append(f"hydra.sweep.dir={quoted(str(folder))}")


class Requeue(Callback):
    """Lets a SLURM job that reaches its time limit go on from its checkpoint. submitit would give it up."""

    def on_multirun_start(self, config: DictConfig, **_: Any) -> None:
        own = config.hydra
        given: Any = OmegaConf.to_container(own.overrides.hydra, resolve=False)
        chosen = "hydra.launcher.max_num_timeout" in map(key_of, given)
        if not chosen and own.launcher.get("max_num_timeout") == 0:
            with read_write(own):
                own.launcher.max_num_timeout = _REQUEUES


def sweep_root(own: Any) -> Path:
    """The folder of a sweep's jobs, where there is no `output_dir`."""
    folder = located(own.sweep.dir, own)
    return folder.parents[1] if "sweep_folder" in own.callbacks else folder


def launch(work: Callable[[int], None], indices: Sequence[int], scratch: Path) -> None:
    """Call `work` on each index: in this process, or through joblib, submitit or any other Hydra launcher.

    Args:
        scratch: Where the launcher keeps its own files.
    """
    own: Any = HydraConfig.get() if HydraConfig.initialized() else None
    if own is None or own.runtime.choices["hydra/launcher"] == "basic" or not indices:
        for index in indices:
            work(index)
        return
    # The user's own configs, which any override may have chosen, can hold the launcher's settings.
    given: Any = OmegaConf.to_container(own.overrides, resolve=False)
    fixed = [f"hydra.sweep.dir={quoted(str(scratch))}", "hydra.job.chdir=false"]
    overrides = [*given["task"], *given["hydra"], *fixed]
    config = hydra.compose(own.job.config_name, overrides, return_hydra_config=True)
    context = HydraContext(GlobalHydra.instance().config_loader(), hydra_callbacks(config))
    launcher = Plugins.instance().instantiate_launcher(context, lambda job: work(job.index), config)
    for result in launcher.launch([[f"+index={index}"] for index in indices], initial_job_idx=0):
        # Reading it raises what the job raised.
        _ = result.return_value
