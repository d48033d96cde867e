"""Hydra's entry point: from a command line to runs, sweeps and suites."""

import re
import signal
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.utils import env_override
from hydra.errors import ConfigCompositionException, HydraException, OverrideParseException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from torchregress._utils.errors import InputError, unknown
from torchregress.cli.arguments import SUITE_SWEEP, Command
from torchregress.cli.jobs import AGAIN, single, swept
from torchregress.cli.settings import located, resolved
from torchregress.cli.signals import SIGNALS, Interrupted
from torchregress.cli.sweeps import sweep_root
from torchregress.methods.config import CONFIGS, choices, compose, defaults

_EXTRAS = {"joblib": "joblib", "submitit_local": "slurm", "submitit_slurm": "slurm"}


def train(arguments: list[str]) -> None:
    """Run what the command line's overrides describe. Signal n ends it with status 128 + n."""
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
    if own.mode is RunMode.MULTIRUN:
        spec = resolved(config, own)
        root = sweep_root(own) if spec.get("output_dir") is None else located(spec["output_dir"], own)
        return swept(spec, overrides, root, _direction(own.sweeper))
    try:
        spec = resolved(config, own)
        if spec.get("output_dir") is None and own.run.dir != ".":
            spec["output_dir"] = str(located(own.run.dir, own))
        return single(spec, overrides, located(own.sweep.dir, own) if own.job.name == SUITE_SWEEP else None)
    except InputError as error:
        # Hydra would put a line of its own before any `Exception`.
        sys.exit(f"Error: {error}")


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
    groups = {
        key: names.split(",") for key, names in pairs if key.isidentifier() and (CONFIGS / key).is_dir()
    }
    try:
        for group, names in groups.items():
            for name in set(names) - {"null"}:
                if f"{group}/{name}" in str(error):
                    compose({group: name})
        if missing := re.match(r"Could not override '([\w.]+)'", str(error)):
            if missing[1].startswith("trainer."):
                own = unknown("option", missing[1], (f"trainer.{key}" for key in defaults()["trainer"]))
                return InputError(f"{own} To add an argument of Lightning's Trainer, write +{missing[1]}.")
            chosen = {"dataset": "table"} if any(key == "dataset.path" for key, _ in pairs) else {}
            chosen |= {group: names[0] for group, names in groups.items() if names[0] in choices(group)}
            with suppress(TypeError, KeyError):
                compose(chosen | {missing[1]: None})
    except InputError as clearer:
        return clearer
    if "Ambiguous value" in str(error):
        return InputError(f"{str(error).splitlines()[0]}. Write a list as [a,b], or sweep with -m.")
    return InputError(" ".join(str(error).partition("Config search path")[0].split()))
