"""The designs of the pathologies suite, and the suite itself."""

import numpy as np
import pytest

from torchregress.cli.sources import design
from torchregress.cli.suites import pathologies
from torchregress.methods.config import choices, compose

METHODS = compose({"suite": "pathologies"})["suite"]["methods"]


def test_the_suite_names_only_what_exists():
    assert set(METHODS) <= set(choices("dataset"))
    assert {name for names in METHODS.values() for name in names} <= set(choices("method"))


@pytest.mark.parametrize("name", ["counts", "excess_zeros", "claims", "positive_amounts"])
def test_a_design_has_its_stated_rate(name):
    source = design(compose({"dataset": f"synthetic_{name}"})["dataset"])
    rows = source.draw(50_000, np.random.default_rng(0))
    expected = source.truth(rows.features.to_numpy()) * rows.extras["exposure"]
    assert np.mean(rows.y[:, 0] / expected) == pytest.approx(1, abs=0.03)


@pytest.mark.parametrize("name", ["changing_noise", "skewed_noise"])
def test_a_design_has_its_stated_quantiles(name):
    source = design(compose({"dataset": f"synthetic_{name}"})["dataset"])
    rows = source.draw(50_000, np.random.default_rng(0))
    below = rows.y <= source.truth(rows.features.to_numpy())
    np.testing.assert_allclose(below.mean(0), source.levels, atol=0.005)


@pytest.mark.parametrize(
    ("name", "method", "most"),
    [
        ("outliers", "tukey", 0.5),
        ("censored", "weibull_aft", 0.95),
        ("rare_targets", "lds", 0.8),
        ("selected", "propensity_weighted", 0.9),
        ("noisy_inputs", "regression_calibration", 0.3),
    ],
)
def test_a_method_beats_its_baseline_even_without_a_network(name, method, most):
    dataset = f"synthetic_{name}"
    spec = compose({"suite": "pathologies", "trainer.max_epochs": 0})
    spec["suite"] |= {
        "datasets": [dataset],
        "seeds": [0],
        "methods": {dataset: [METHODS[dataset][0], method]},
    }
    (job,) = pathologies.jobs(spec)
    baseline, ours = pathologies.run_job(spec, job)
    assert baseline["error_over_baseline"] == 1 and ours["error_over_baseline"] < most
