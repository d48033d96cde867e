"""CPU time and peak memory. Other work on the machine disturbs these far less than it does the clock."""

import os
import subprocess
import sys
import time
import timeit
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

COMMAND = "from torchregress.cli import main; main()"
"""The code of the `torchregress` command, for `process`."""

# A small go-between measures the process, since a child's peak memory starts from its parent's.
_MEASURE = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
print(usage.ru_utime + usage.ru_stime, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9)
"""


def timed(work: Callable[..., T], *arguments: object) -> tuple[T, float]:
    """The result and the seconds of one call."""
    started = time.process_time()
    return work(*arguments), time.process_time() - started


def seconds(*works: Callable[[], object], rounds: int = 3, calls: int = 1) -> list[float]:
    """The least time that a call of each takes. They take turns, so that a change in load meets them all."""
    timers = [timeit.Timer(work, timer=time.process_time) for work in works]
    times = [[timer.timeit(calls) / calls for timer in timers] for _ in range(rounds)]
    return [min(each) for each in zip(*times, strict=True)]


def process(code: str, *arguments: object) -> tuple[float, float]:
    """The seconds and peak gigabytes of a new Python process on one thread."""
    command = [sys.executable, "-c", _MEASURE, sys.executable, "-c", code, *map(str, arguments)]
    taken, gigabytes = subprocess.check_output(command, env=os.environ | {"OMP_NUM_THREADS": "1"}).split()
    return float(taken), float(gigabytes)
