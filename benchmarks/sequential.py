"""`fit_sequential` beside sbi's sequential NPE and NLE, on tasks of the sbibm benchmark.

All spend 1,000 simulations on the task's first observation, on one thread, and then make 10,000 draws. sbi
has its default settings, and spends them in five equal rounds. Times are CPU seconds of fitting and drawing
together. The data folder holds sbibm/<task>.npz, with `observations` and `reference_samples`.
"""

import time
from collections.abc import Callable
from functools import partial
from importlib import import_module
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from benchmarks.posteriors import DRAWS, out_of_sight
from torchregress.data.synthetic.simulators import TASKS, Task
from torchregress.inference import PosteriorEstimator
from torchregress.metrics import c2st

NAMES = ("two_moons", "lotka_volterra")
ROUNDS = 5


def ours(task: Task, observed: Tensor, simulations: int, draws: int) -> Tensor:
    estimator = PosteriorEstimator(task.prior, random_state=0).fit_sequential(
        task.simulate, observed, simulations
    )
    return estimator.posterior(observed).sample((draws,))[:, 0]


def theirs(method: str, task: Task, observed: Tensor, simulations: int, draws: int) -> Tensor:
    with out_of_sight():
        inference = getattr(import_module("sbi.inference"), method)(task.prior, show_progress_bars=False)
        posterior, size = None, simulations // ROUNDS
        for _ in range(ROUNDS):
            theta = (
                task.prior.sample((size,))
                if posterior is None
                else posterior.sample((size,), show_progress_bars=False)
            )
            correction = {"proposal": posterior} if method == "NPE" else {}
            inference.append_simulations(theta, task.simulate(theta), **correction).train()
            posterior = inference.build_posterior().set_default_x(observed)
        return posterior.sample((draws,), show_progress_bars=False)


ENTRANTS: dict[str, Callable[..., Tensor]] = {
    "ours": ours,
    "sbi NPE": partial(theirs, "NPE"),
    "sbi NLE": partial(theirs, "NLE"),
}


def compare(data: Path, name: str, simulations: int, count: int) -> list[dict]:
    stored, rows = np.load(data / "sbibm" / f"{name}.npz"), []
    observed, reference = torch.from_numpy(stored["observations"][:1]), stored["reference_samples"][0]
    for label, infer in ENTRANTS.items():
        torch.manual_seed(0)
        started = time.process_time()
        draws = infer(TASKS[name], observed, simulations, count)
        seconds = time.process_time() - started
        rows.append({"task": name, "method": label, "c2st": c2st(reference, draws), "seconds": seconds})
    return [row | {"over_ours": row["seconds"] / rows[0]["seconds"]} for row in rows]


def run(data: Path, quick: bool = False) -> list[dict]:
    """For each task and method, the C2ST (0.5 is perfect), the time, and that as a multiple of ours."""
    # Imports are paid once for each process, so neither side is charged for them.
    for module in ("sbi.inference", "torchregress.inference.training"):
        import_module(module)
    if quick:
        return compare(data, NAMES[0], simulations=200, count=200)
    return [row for name in NAMES for row in compare(data, name, simulations=1000, count=DRAWS)]
