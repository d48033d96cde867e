"""Starting the processes of `trainer=ddp`.

Lightning's own launcher replays the command line in each, once for every stage's Trainer, and kills them all
with no checkpoint when one stops. Here the first process keeps the folder and the signals, and the others
only compute.
"""

import multiprocessing
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from pathlib import Path
from tempfile import TemporaryDirectory

import torch.distributed as dist

from torchregress._utils.errors import InputError
from torchregress.methods.config import TrainerConfig
from torchregress.methods.devices import accelerator, joined, shared


@contextmanager
def leading(settings: TrainerConfig, follow: Callable[[], None]) -> Iterator[None]:
    """Be the first of the processes that share a fit, while the others call `follow`."""
    backend, devices = _backend(settings), settings.devices
    if launched():
        with torchrun_group(settings):
            yield
        return
    if not shared(settings):
        yield
        return
    # These processes share a machine, so nothing needs to listen beyond its loopback interface.
    if sys.platform != "win32":
        for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ.setdefault(variable, socket.if_nameindex()[0][1])
    context, others = multiprocessing.get_context("spawn"), []
    with TemporaryDirectory() as scratch:
        meeting = str(Path(scratch) / "store")
        try:
            for rank in range(1, devices):
                ready, sender = context.Pipe(duplex=False)
                arguments = (follow, sender, backend, meeting, rank, devices)
                # Not a daemon, which could not start a DataLoader's workers.
                process = context.Process(target=_follow, args=arguments)
                process.start()
                sender.close()
                others.append((process, ready))
            for _, ready in others:
                ready.recv()
            _meet(backend, meeting, 0, devices)
            yield
        except (EOFError, RuntimeError):
            for process, _ in others:
                process.join(1)
                if process.exitcode:
                    raise ChildProcessError(f"another process ended with status {process.exitcode}") from None
            raise
        finally:
            for process, _ in others:
                process.kill()
                process.join()
            if joined():
                dist.destroy_process_group()


def allow_workers() -> None:
    """Let a DataLoader start its workers in the platform's own way, and not as this process was started."""
    if multiprocessing.parent_process() is not None:
        multiprocessing.set_start_method(None, force=True)


def launched() -> bool:
    """Whether torchrun started this process as one of several."""
    return dist.is_torchelastic_launched() and int(os.environ["WORLD_SIZE"]) > 1


@contextmanager
def torchrun_group(settings: TrainerConfig) -> Iterator[None]:
    """Join the processes that torchrun started."""
    if not shared(settings) or settings.devices != int(os.environ["LOCAL_WORLD_SIZE"]):
        raise InputError("Under torchrun, use trainer=ddp with trainer.devices equal to --nproc-per-node.")
    dist.init_process_group(_backend(settings))
    try:
        yield
    finally:
        dist.destroy_process_group()


def _backend(settings: TrainerConfig) -> str:
    return "gloo" if accelerator(settings) == "cpu" else "cpu:gloo,cuda:nccl"


def _meet(backend: str, path: str, rank: int, size: int) -> None:
    # Given a file:// address instead, torch would not decode the spaces and accents in it.
    dist.init_process_group(backend, store=dist.FileStore(path, size), rank=rank, world_size=size)


def _follow(
    follow: Callable[[], None], ready: Connection, backend: str, meeting: str, rank: int, size: int
) -> None:
    # The first process needs the others to finish the step that it will save.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    ready.send(None)
    _meet(backend, meeting, rank, size)
    # The first process meets the same bad input, and reports it.
    with suppress(InputError):
        follow()
    dist.destroy_process_group()


def _end_with_parent() -> None:
    if (parent := multiprocessing.parent_process()) is not None:
        parent.join()
        os._exit(1)
