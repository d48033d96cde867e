"""Where a fit runs: its device, and the processes that share it, which are those of torch's default group."""

from typing import Any, TypeVar

import torch
import torch.distributed as dist
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import DDPStrategy

from torchregress._utils.errors import InputError, unknown
from torchregress.methods.config import TrainerConfig

T = TypeVar("T")

_ACCELERATORS = ("cpu", "gpu", "cuda", "auto")

# float16's loss scaling would come before the clipping of gradients, and the other modes recast the weights.
_PRECISIONS = ("32-true", "32", "bf16-mixed")


def accelerator(settings: TrainerConfig) -> str:
    """Either "cpu" or "cuda", once the settings are known to suit this machine."""
    name, devices = settings.accelerator, settings.devices
    if name not in _ACCELERATORS:
        raise unknown("trainer.accelerator", name, _ACCELERATORS)
    if str(settings.precision) not in _PRECISIONS:
        raise unknown("trainer.precision", settings.precision, _PRECISIONS)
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


def placement(settings: TrainerConfig) -> dict[str, Any]:
    """The arguments of `Trainer` that say where it trains."""
    devices = settings.devices
    arguments = {"accelerator": accelerator(settings), "devices": devices, "precision": settings.precision}
    if not shared(settings):
        # Left to detect SLURM, Lightning would take the tasks of an allocation for its own
        return arguments | {"plugins": [LightningEnvironment()]}
    if not joined() or size() % devices:
        raise InputError(
            f"trainer.devices={devices} needs that many running processes. Use `torchregress train "
            "trainer=ddp`, or call torch.distributed.init_process_group in each process before fitting."
        )
    # Some parameters, such as the frontier's during its warm-up, get no gradient in some steps.
    strategy = DDPStrategy(find_unused_parameters=True)
    nodes = size() // devices
    return arguments | {"plugins": [Joined(devices)], "strategy": strategy, "num_nodes": nodes}


def shared(settings: TrainerConfig) -> bool:
    """Whether several processes share the fit."""
    return settings.devices > 1


def joined() -> bool:
    return dist.is_available() and dist.is_initialized()


def rank() -> int:
    return dist.get_rank() if joined() else 0


def size() -> int:
    return dist.get_world_size() if joined() else 1


def from_first(value: T) -> T:
    """The first process's value, on every process."""
    box = [value]
    if joined():
        dist.broadcast_object_list(box)
    return box[0]


def from_all(value: T) -> list[T]:
    """Every process's value, in the order of their ranks. Sizes may differ."""
    values: list[Any] = [value] * size()
    if joined():
        dist.all_gather_object(values, value)
    return values


class Joined(LightningEnvironment):
    """Tells Lightning that the processes are running already, `devices` of them on each machine."""

    def __init__(self, devices: int) -> None:
        super().__init__()
        self.devices = devices

    @property
    def creates_processes_externally(self) -> bool:
        return True

    def local_rank(self) -> int:
        return rank() % self.devices

    def node_rank(self) -> int:
        return rank() // self.devices

    def teardown(self) -> None:
        """The next stage needs the same processes."""
