"""`PosteriorEstimator` beside sbi's NPE with a spline flow, on four tasks of the sbibm benchmark.

Both fit the same simulations on one thread, with their default settings, and draw for the same
three observations, since each C2ST takes about as long as a fit. In gaussian_linear's ten dimensions it takes
far longer, and is given 1000 of the 10,000 draws.
The data folder holds sbibm/<task>.npz, with `observations` and, but for gaussian_linear, `reference_samples`.
"""

import io
import math
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import chdir, contextmanager, redirect_stdout
from importlib import import_module
from pathlib import Path
from statistics import fmean

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Distribution, Normal

from torchregress.data.synthetic.simulators import TASKS
from torchregress.metrics import c2st

DRAWS = 10_000
NAMES = ("two_moons", "gaussian_mixture", "gaussian_linear", "slcp")
Draw = Callable[[Tensor], Sequence[Tensor]]


@contextmanager
def out_of_sight() -> Iterator[None]:
    """sbi prints its progress, and writes logs into the working folder."""
    with tempfile.TemporaryDirectory() as folder, chdir(folder), redirect_stdout(io.StringIO()):
        yield


def fit_ours(prior: Distribution, theta: Tensor, x: Tensor) -> Draw:
    from torchregress.inference import PosteriorEstimator

    estimator = PosteriorEstimator(prior, method="npe", random_state=0).fit(theta, x)
    return lambda observed: estimator.posterior(observed).sample((DRAWS,)).unbind(1)


def fit_sbi(prior: Distribution, theta: Tensor, x: Tensor) -> Draw:
    from sbi.inference import NPE

    with out_of_sight():
        inference = NPE(prior, density_estimator="nsf", show_progress_bars=False)
        inference.append_simulations(theta, x).train()
        posterior = inference.build_posterior()
    return lambda observed: [posterior.sample((DRAWS,), x=row, show_progress_bars=False) for row in observed]


def measure(
    fit: Callable[..., Draw], name: str, simulations: int, observed: Tensor
) -> tuple[Sequence[Tensor], float, float]:
    """The draws, and the CPU seconds of fitting and of drawing."""
    torch.manual_seed(0)
    prior, simulate = TASKS[name].prior, TASKS[name].simulate
    theta = prior.sample((simulations,))
    x, started = simulate(theta), time.process_time()
    draw, fitted = fit(prior, theta, x), time.process_time()
    return draw(observed), fitted - started, time.process_time() - fitted


def compare(data: Path, name: str, simulations: int, observations: int) -> dict:
    task = np.load(data / "sbibm" / f"{name}.npz")
    observed = torch.from_numpy(task["observations"][:observations])
    if name == "gaussian_linear":
        references = Normal(observed / 2, math.sqrt(0.05)).sample((DRAWS,)).unbind(1)
    else:
        references = torch.from_numpy(task["reference_samples"][:observations]).unbind()
    row: dict = {"task": name}
    scored = 1000 if name == "gaussian_linear" else DRAWS
    for prefix, fit in (("", fit_ours), ("sbi_", fit_sbi)):
        draws, row[f"{prefix}fit_s"], row[f"{prefix}sample_s"] = measure(fit, name, simulations, observed)
        pairs = zip(references, draws, strict=True)
        row[f"{prefix}c2st"] = fmean(c2st(first[:scored], second[:scored]) for first, second in pairs)
    return row | {f"{step}_speedup": row[f"sbi_{step}_s"] / row[f"{step}_s"] for step in ("fit", "sample")}


def run(data: Path, quick: bool = False) -> list[dict]:
    """One row for each task: both C2STs (0.5 is perfect), both times, and how much faster ours is."""
    torch.set_num_threads(1)
    # Imports are paid once for each process, so neither side is charged for them.
    for module in ("sbi.inference", "torchregress.inference.training"):
        import_module(module)
    if quick:
        return [compare(data, "two_moons", simulations=500, observations=1)]
    return [compare(data, name, simulations=10_000, observations=3) for name in NAMES]
