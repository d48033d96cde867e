"""A suite's jobs, handed to the launcher that the command line chose."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from hydra import compose
from hydra._internal.callbacks import Callbacks
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.plugins import Plugins
from hydra.types import HydraContext
from omegaconf import OmegaConf

from torchregress.cli.arguments import quoted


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
    config = compose(own.job.config_name, overrides, return_hydra_config=True)
    context = HydraContext(GlobalHydra.instance().config_loader(), Callbacks(config))
    launcher = Plugins.instance().instantiate_launcher(context, lambda job: work(job.index), config)
    for result in launcher.launch([[f"+index={index}"] for index in indices], initial_job_idx=0):
        # Reading it raises what the job raised.
        _ = result.return_value
