"""The suite that compares the posterior methods on simulators whose likelihood is known."""

import time
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

from torch import Tensor

from torchregress._utils.errors import InputError, require_known
from torchregress._utils.registry import register
from torchregress.cli.suites.base import Job, Suite, listed
from torchregress.data.synthetic.simulators import TASKS, Task
from torchregress.distributions.priors import Prior
from torchregress.inference import Posterior, PosteriorEstimator
from torchregress.inference.approaches import APPROACHES, AUTO
from torchregress.metrics import c2st
from torchregress.model.model import seeded

REFERENCE_PARTICLES = 6000


def exact_posterior(task: Task, x: Tensor, particles: int = REFERENCE_PARTICLES) -> Posterior:
    """The posterior of one observation, (1, p), from the task's own likelihood."""
    prior = Prior(task.prior)

    def log_likelihood(z: Tensor, rows: Tensor) -> Tensor:
        return task.likelihood(prior.decode(z[:, 0])).log_prob(x.double())[:, None]

    return Posterior(prior, log_likelihood, 1, particles)


@register
@dataclass
class SimulatorSuite(Suite):
    """Each method on each task and budget. `configs/suite/sbi_benchmark.yaml` gives the arguments."""

    tasks: Sequence[str]
    methods: Sequence[str]
    sequential: Sequence[bool]
    simulations: Sequence[int]
    seeds: Sequence[int]
    draws: int

    keys = ("task", "simulations", "method", "rounds")
    columns = ("c2st", "mean_error", "spread_ratio", "seconds")
    notes = (
        "Each seed has its own observation, whose exact posterior is drawn from the simulator's likelihood. "
        "c2st is the accuracy of a classifier at telling a method's draws from those, so 0.5 is perfect. "
        "mean_error is that of the posterior mean, in exact standard deviations, and spread_ratio is the "
        "method's standard deviation over the exact one. seconds are those of fitting and drawing."
    )

    def jobs(self) -> list[Job]:
        require_known("task", listed(self, "tasks"), TASKS)
        require_known("method", listed(self, "methods"), [AUTO, *APPROACHES])
        if not all(isinstance(each, bool) for each in listed(self, "sequential")):
            raise InputError(f"suite.sequential must list true, false or both, not {self.sequential}.")
        if self.shared.keys() & {"coverage", "trainer.test_fraction"}:
            raise InputError(
                "This suite makes no regions and has no test rows, so it would ignore coverage and "
                "trainer.test_fraction. Leave them out."
            )
        jobs = product(self.tasks, listed(self, "simulations"), listed(self, "seeds"))
        return [dict(zip(("task", "simulations", "seed"), job, strict=True)) for job in jobs]

    def run(self, job: Job) -> list[dict[str, Any]]:
        task = TASKS[job["task"]]
        with seeded(2 * job["seed"]):
            observed = task.simulate(task.prior.sample((1,)))
            reference = exact_posterior(task, observed).sample((self.draws,))[:, 0]
        # Without rounds, "auto" is only another name for a method that the table may have.
        entrants = [pair for pair in product(self.methods, self.sequential) if pair != (AUTO, False)]
        return [self._measure(job, observed, reference, *entrant) for entrant in entrants or [(AUTO, False)]]

    def _measure(self, job: Job, observed: Tensor, reference: Tensor, method: str, sequential: bool) -> Job:
        task, started = TASKS[job["task"]], time.perf_counter()
        estimator = PosteriorEstimator(task.prior, method, random_state=job["seed"], options=self.shared)
        with seeded(2 * job["seed"] + 1), warnings.catch_warnings(action="ignore", category=UserWarning):
            if sequential:
                estimator.fit_sequential(task.simulate, observed, job["simulations"])
            else:
                theta = task.prior.sample((job["simulations"],))
                estimator.fit(theta, task.simulate(theta))
            draws = estimator.posterior(observed).sample((self.draws,))[:, 0]
        seconds, spread = time.perf_counter() - started, reference.std(0)
        return {
            "method": method,
            "rounds": "sequential" if sequential else "amortised",
            "c2st": c2st(reference, draws),
            "mean_error": ((draws.mean(0) - reference.mean(0)) / spread).square().mean().sqrt().item(),
            "spread_ratio": (draws.std(0) / spread).log().mean().exp().item(),
            "seconds": seconds,
        }
