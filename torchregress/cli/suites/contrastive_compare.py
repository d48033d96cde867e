"""Every method trains on the same simulations, and its point estimate is the posterior median. Columns ending
in _se are standard errors over the test cases. Rank_acc is how often the true parameters score above a near
alternative, where chance is 0.5. An exact posterior has a TARP_err below TARP_bound 99 times in 100, and an
SBC_min_p below 0.05 one time in ten."""

import time
from typing import Any

import torch
from torch import Tensor

from torchregress._utils.errors import InputError, require_known
from torchregress.cli.suites import trainer_options
from torchregress.data.synthetic import pseudo_experiments
from torchregress.data.synthetic.pseudo_experiments import HIGH, LOW
from torchregress.inference import Posterior, PosteriorEstimator
from torchregress.methods.config import Spec, compose
from torchregress.metrics import sbc_uniformity_pvalue, simulation_based_calibration_ranks, tarp_coverage

KEYS = ("Method",)

_METHODS = {
    "GaussianSummary": ("nle", "gaussian"),
    "NormalizingFlow": ("nle", "flow"),
    "ContrastiveFlow": ("contrastive", None),
    "NeuralRatio": ("nre", None),
    "NormalizingFlowPosterior": ("npe", "flow"),
}
_NEAR = 0.15
"""The distance to a near alternative, as a share of the prior's range."""


def jobs(spec: Spec) -> list[Spec]:
    require_known("method", spec["suite"]["methods"], _METHODS)
    default = compose({})
    fractions = {each["trainer"]["test_fraction"] for each in (spec, default)}
    if spec["coverage"] != default["coverage"] or len(fractions) > 1:
        raise InputError(
            "This suite makes no regions and draws suite.n_test cases of its own, so it would ignore "
            "coverage and trainer.test_fraction. Leave them out."
        )
    return [
        {"Method": name, "seed": seed} for name in spec["suite"]["methods"] for seed in spec["suite"]["seeds"]
    ]


def run_job(spec: Spec, job: Spec) -> list[dict[str, Any]]:
    suite, started = spec["suite"], time.perf_counter()
    estimator, trained = train(spec, job), time.perf_counter()
    theta, x = held_out(suite, job["seed"])
    with torch.random.fork_rng():
        torch.manual_seed(job["seed"])
        alternatives = _alternatives(theta)
        posterior = estimator.posterior(x)
        count = suite["n_posterior_samples"]
        draws = (
            posterior.sample((count,))
            if estimator.method == "npe"
            else posterior.scan(axes(suite)).sample(count)
        )
    seconds = {"train_s": trained - started, "eval_s": time.perf_counter() - trained}
    return [job | _measure(posterior, draws, theta, alternatives) | seconds]


def train(spec: Spec, job: Spec) -> PosteriorEstimator:
    """A job's method, fitted to its seed's training simulations."""
    suite = spec["suite"]
    method, density = _METHODS[job["Method"]]
    own = {"members": suite["members"]}
    if density == "flow" or method == "contrastive":
        own |= {key: suite[key] for key in ("context_dim", "flow_type", "n_transforms")}
        own["hidden_features"] = suite["hidden"]
    if method == "contrastive":
        own |= {key: suite[key] for key in ("n_negatives", "temperature")}
    if method == "nre":
        own |= {key: suite[key] for key in ("n_negatives", "context_dim")} | {
            "hidden_dims": 2 * [suite["hidden"]]
        }
    options = trainer_options(spec)
    options |= {"trainer.test_fraction": 0, "backbone.width": suite["hidden"]}
    options |= {f"method.{key}": value for key, value in own.items()} | (
        {"method": density} if density else {}
    )
    estimator = PosteriorEstimator(
        pseudo_experiments.prior(), method, random_state=job["seed"], options=options
    )
    return estimator.fit(
        *pseudo_experiments.draw(suite["n_train"], 2 * job["seed"], suite["events"], suite["leaky"])
    )


def held_out(suite: Spec, seed: int) -> tuple[Tensor, Tensor]:
    """Parameters and summaries that no seed trains on."""
    return pseudo_experiments.draw(suite["n_test"], 2 * seed + 1, suite["events"], suite["leaky"])


def axes(suite: Spec) -> list[Tensor]:
    return [
        torch.linspace(low, high, count) for low, high, count in zip(LOW, HIGH, suite["grid"], strict=True)
    ]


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
