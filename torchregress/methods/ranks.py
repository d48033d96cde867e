"""The processes that share a fit. They are those of torch's default process group, if there is one."""

from typing import Any, TypeVar

import torch.distributed as dist
from lightning.pytorch.plugins.environments import LightningEnvironment

T = TypeVar("T")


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
