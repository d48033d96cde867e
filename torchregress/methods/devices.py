"""From the spec's `trainer` settings to Lightning's, refusing those that cannot work."""

from typing import Any

import torch
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy

from torchregress._utils.errors import InputError, unknown
from torchregress.methods import ranks
from torchregress.methods.options import lightning_options
from torchregress.model.config import Spec

_ACCELERATORS = ("cpu", "gpu", "cuda", "auto")

# float16's loss scaling would come before the clipping of gradients, and the other modes recast the weights.
_PRECISIONS = ("32-true", "32", "bf16-mixed")


def accelerator(settings: Spec) -> str:
    """Either "cpu" or "cuda", once the settings are known to suit this machine."""
    name, devices = settings["accelerator"], settings["devices"]
    if name not in _ACCELERATORS:
        raise unknown("trainer.accelerator", name, _ACCELERATORS)
    if str(settings["precision"]) not in _PRECISIONS:
        raise unknown("trainer.precision", settings["precision"], _PRECISIONS)
    if type(devices) is not int or devices < 1:
        raise InputError(
            f"trainer.devices must be a number of processes, not {devices!r}. "
            "To choose among GPUs, set CUDA_VISIBLE_DEVICES."
        )
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return "cpu"
    if (found := torch.cuda.device_count()) < devices:
        raise InputError(
            f"trainer.accelerator={name} needs {devices} CUDA GPU{'s' if devices > 1 else ''}, but PyTorch "
            f"finds {found}. {'Lower trainer.devices' if found else 'Use trainer.accelerator=cpu'}."
        )
    return "cuda"


def placement(settings: Spec) -> dict[str, Any]:
    """The arguments of `Trainer` that say where it trains. Every fit begins by asking for them."""
    lightning_options(settings)
    devices = settings["devices"]
    arguments = {"accelerator": accelerator(settings), "devices": devices, "precision": settings["precision"]}
    if not shared(settings):
        # Left to detect SLURM, Lightning would take the tasks of an allocation for its own ranks.
        return arguments | {"plugins": [LightningEnvironment()]}
    if not ranks.joined() or ranks.size() % devices:
        raise InputError(
            f"trainer.devices={devices} needs that many running processes. Use `torchregress train "
            "trainer=ddp`, or call torch.distributed.init_process_group in each process before fitting."
        )
    # Some parameters, such as the frontier's during its warm-up, get no gradient in some steps.
    strategy = DDPStrategy(find_unused_parameters=True)
    nodes = ranks.size() // devices
    return arguments | {"plugins": [ranks.Joined(devices)], "strategy": strategy, "num_nodes": nodes}


def shared(settings: Spec) -> bool:
    """Whether several processes share the fit."""
    return settings["devices"] > 1
