"""What Hydra does once for a whole sweep, before and after its jobs."""

from pathlib import Path
from typing import Any

from hydra.experimental.callback import Callback
from omegaconf import DictConfig, OmegaConf, read_write

from torchregress.cli.arguments import key_of, quoted
from torchregress.cli.folders import fresh_name
from torchregress.cli.settings import located

_SWEEPS = "sweeps"
_REQUEUES = 24
"""How often SLURM may stop a job at its time limit. With submitit's limit of an hour, that makes a day."""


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
