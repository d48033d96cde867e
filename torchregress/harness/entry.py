"""Hydra's entry point: from a command line to runs, sweeps and suites."""

import re
import signal
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.utils import env_override
from hydra.errors import HydraException, OverrideParseException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from torchregress.errors import InputError
from torchregress.harness.jobs import AGAIN, single, swept
from torchregress.harness.signals import SIGNALS, Interrupted
from torchregress.spec import CONFIGS, compose

_MULTIRUN = ("-m", "--multirun")
_EXTRAS = {"joblib": "joblib", "submitit_local": "slurm", "submitit_slurm": "slurm"}


def train(arguments: list[str]) -> None:
    """Run what the command line's overrides describe. Signal n ends it with status 128 + n."""
    before, keys = sys.argv[1:], {word.partition("=")[0] for word in arguments}
    if "dataset.path" in keys and not keys & {"dataset", "resume"}:
        arguments = ["dataset=table", *arguments]
    try:
        sys.argv[1:] = _arranged(arguments)
        # Without this variable Hydra prints each error itself, with its own advice.
        with SIGNALS.caught(), env_override({"HYDRA_FULL_ERROR": "1"}):
            job()
    except (HydraException, OmegaConfBaseException) as error:
        raise _explained(error, arguments) from None
    except Interrupted as stop:
        cure = getattr(stop, "__notes__", [AGAIN])
        print(f"Stopped by {signal.Signals(stop.number).name}.", *cure, file=sys.stderr)
        sys.exit(128 + stop.number)
    finally:
        sys.argv[1:] = before


@hydra.main(config_path=str(CONFIGS), config_name="train", version_base="1.3")
def job(config: DictConfig) -> float:
    """One run or suite. Returns the metric that `objective` names, for a sweeper to optimise."""
    # Unresolved, so that a column named ${a} stays text.
    spec: Any = OmegaConf.to_container(config, resolve=False)
    own: Any = HydraConfig.get()
    overrides: Any = OmegaConf.to_container(own.overrides.task, resolve=False)
    if own.mode is RunMode.MULTIRUN:
        return swept(spec, overrides, Path(str(spec["output_dir"] or own.sweep.dir)))
    if spec["output_dir"] is None and own.run.dir != ".":
        spec["output_dir"] = own.run.dir
    try:
        return single(spec, overrides, Path(own.sweep.dir) if own.job.name == "sweep" else None)
    except InputError as error:
        # Hydra would put a line of its own before any `Exception`.
        sys.exit(f"Error: {error}")


def _arranged(arguments: list[str]) -> list[str]:
    """The arguments for Hydra, whose own files then go where the results do."""
    # argparse takes overrides only in one unbroken stretch.
    flags = [word for word in arguments if word in _MULTIRUN]
    rest = [word for word in arguments if word not in _MULTIRUN]
    if not flags:
        # A resumed run has its data set from its folder, so Hydra does not know that it has a path.
        resuming = any(word.startswith("resume=") for word in rest)
        return [f"++{word}" if resuming and word.startswith("dataset.path=") else word for word in rest]
    overrides = OverridesParser.create().parse_overrides(
        [word for word in rest if re.match(r"[^-].*=", word)]
    )
    given = {each.key_or_group: each for each in overrides if not each.is_sweep_override()}
    if "resume" in {each.key_or_group for each in overrides}:
        raise InputError("A sweep needs no resume=. Run its command again, and it goes on where it stopped.")
    if "suite" in given and len(given) == len(overrides) and "hydra/sweeper" not in given:
        # One suite is a sweep already, and launches its own jobs.
        return ["hydra.job.name=sweep", *rest]
    if "output_dir" in given and given["output_dir"].value() is not None:
        rest.insert(0, f"hydra.sweep.dir={given['output_dir'].get_value_element_as_str()}")
    return ["-m", *rest]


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
                compose({group: name})
        if missing := re.match(r"Could not override '([\w.]+)'", str(error)):
            chosen = {group: names[0] for group, names in groups.items() if names[0] != "null"}
            with suppress(TypeError, KeyError):
                compose(chosen | {missing[1]: None})
    except InputError as clearer:
        return clearer
    if "Ambiguous value" in str(error):
        return InputError(f"{str(error).splitlines()[0]}. Write a list as [a,b], or sweep with -m.")
    return InputError(" ".join(str(error).partition("Config search path")[0].split()))
