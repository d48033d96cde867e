"""The suite that compares ways to recover parameters from pseudo-experiments."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchregress._utils.errors import InputError, require_known
from torchregress._utils.registry import register
from torchregress.cli.suites.base import Job, Options, Suite, listed
from torchregress.data.synthetic import pseudo_experiments
from torchregress.data.synthetic.pseudo_experiments import HIGH, LOW
from torchregress.inference import Posterior, PosteriorEstimator
from torchregress.metrics import sbc_uniformity_pvalue, simulation_based_calibration_ranks, tarp_coverage

_NEAR = 0.15
"""The distance to a near alternative, as a proportion of the prior's range."""


class _Entrant(NamedTuple):
    """A method of `PosteriorEstimator`, its options, and whether its draws come from a scan of the grid."""

    method: str
    options: Options
    scanned: bool = True


@register
@dataclass
class ContrastiveSuite(Suite):
    """Five estimators on one budget. `configs/suite/contrastive_compare.yaml` gives the arguments."""

    seeds: Sequence[int]
    methods: Sequence[str]
    n_train: int
    n_test: int
    events: int
    leaky: bool
    grid: Sequence[int]
    n_posterior_samples: int
    members: int
    hidden: int
    context_dim: int
    flow_type: str
    n_transforms: int
    n_negatives: int
    temperature: float

    keys = ("Method",)
    notes = (
        "Every method trains on the same simulations, and its point estimate is the posterior median. "
        "Columns ending in _se are standard errors over the test cases. Rank_acc is how often the true "
        "parameters score above a near alternative, where chance is 0.5. An exact posterior has a TARP_err "
        "below TARP_bound 99 times in 100, and an SBC_min_p below 0.05 one time in ten."
    )

    def jobs(self) -> list[Job]:
        require_known("method", listed(self, "methods"), self._entrants())
        if self.shared.keys() & {"coverage", "trainer.test_fraction"}:
            raise InputError(
                "This suite makes no regions and draws suite.n_test cases of its own, so it would ignore "
                "coverage and trainer.test_fraction. Leave them out."
            )
        return [{"Method": name, "seed": seed} for name in self.methods for seed in listed(self, "seeds")]

    def run(self, job: Job) -> list[dict[str, Any]]:
        started = time.perf_counter()
        estimator, trained = self.train(job), time.perf_counter()
        theta, x = self.held_out(job["seed"])
        with torch.random.fork_rng():
            torch.manual_seed(job["seed"])
            alternatives = _alternatives(theta)
            posterior = estimator.posterior(x)
            if self._entrants()[job["Method"]].scanned:
                draws = posterior.scan(self.axes()).sample(self.n_posterior_samples)
            else:
                draws = posterior.sample((self.n_posterior_samples,))
        seconds = {"train_s": trained - started, "eval_s": time.perf_counter() - trained}
        return [_measure(posterior, draws, theta, alternatives) | seconds]

    def train(self, job: Job) -> PosteriorEstimator:
        """A job's method, fitted to its seed's training simulations."""
        entrant = self._entrants()[job["Method"]]
        sizes = {"backbone.width": self.hidden, "method.members": self.members}
        options = {**self.shared, **sizes, **entrant.options}
        estimator = PosteriorEstimator(
            pseudo_experiments.prior(), entrant.method, random_state=job["seed"], options=options
        )
        return estimator.fit(*pseudo_experiments.draw(self.n_train, 2 * job["seed"], self.events, self.leaky))

    def held_out(self, seed: int) -> tuple[Tensor, Tensor]:
        """Parameters and summaries that no seed trains on."""
        return pseudo_experiments.draw(self.n_test, 2 * seed + 1, self.events, self.leaky)

    def axes(self) -> list[Tensor]:
        """The values of each parameter that a scan tries."""
        return [torch.linspace(*each) for each in zip(LOW, HIGH, self.grid, strict=True)]

    def _entrants(self) -> dict[str, _Entrant]:
        context, negatives = (
            {"method.context_dim": self.context_dim},
            {"method.n_negatives": self.n_negatives},
        )
        flow = context | {
            "method.flow_type": self.flow_type,
            "method.n_transforms": self.n_transforms,
            "method.hidden_features": self.hidden,
        }
        return {
            "GaussianSummary": _Entrant("nle", {"method": "gaussian"}),
            "NormalizingFlow": _Entrant("nle", flow | {"method": "flow"}),
            "ContrastiveFlow": _Entrant(
                "contrastive", flow | negatives | {"method.temperature": self.temperature}
            ),
            "NeuralRatio": _Entrant("nre", context | negatives | {"method.hidden_dims": 2 * [self.hidden]}),
            "NormalizingFlowPosterior": _Entrant("npe", flow | {"method": "flow"}, scanned=False),
        }


def _alternatives(theta: Tensor, count: int = 8) -> Tensor:
    """Points at one distance from the truth, reflected at the prior's bounds to favour no direction."""
    low, high = torch.tensor(LOW), torch.tensor(HIGH)
    direction = torch.nn.functional.normalize(torch.randn(count, *theta.shape), dim=-1)
    unit = (theta - low) / (high - low) + _NEAR * direction
    return low + (high - low) * (1 - (1 - unit.abs()).abs())


def _measure(posterior: Posterior, draws: Tensor, theta: Tensor, alternatives: Tensor) -> dict[str, float]:
    errors = (draws.median(0).values - theta).abs()
    wins = posterior.log_likelihood(theta) > posterior.log_likelihood(alternatives)
    cases = {
        "ParamMAE": errors.mean(1),
        "Dim0_MAE": errors[:, 0],
        "Dim1_MAE": errors[:, 1],
        "Rank_acc": wins.double().mean(0),
    }
    ranks = simulation_based_calibration_ranks(draws.transpose(0, 1), theta)
    sbc = sbc_uniformity_pvalue(
        ranks, n_bins=max(2, min(10, len(theta) // 10)), n_posterior_samples=len(draws)
    )
    tarp = tarp_coverage(draws.transpose(0, 1), theta)
    return (
        {name: values.mean().item() for name, values in cases.items()}
        | {
            "SBC_min_p": sbc["min_p_value"],
            "TARP_err": tarp["tarp_error"],
            "TARP_bound": tarp["tarp_error_bound"],
        }
        | {f"{name}_se": values.std().item() / len(values) ** 0.5 for name, values in cases.items()}
    )
