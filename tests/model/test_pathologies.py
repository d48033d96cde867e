"""The designs of the pathologies suite, and the suite itself."""

import numpy as np
import pytest

from torchregress._utils.configs import choices, read
from torchregress.cli.sources import design
from torchregress.cli.suites import PathologySuite
from torchregress.data.synthetic.pathologies import signal
from torchregress.methods.config import compose

METHODS = read("suite/pathologies")["methods"]


def test_the_suite_names_only_what_exists():
    assert set(METHODS) <= set(choices("dataset"))
    assert {name for names in METHODS.values() for name in names} <= set(choices("method"))


@pytest.mark.parametrize("name", ["counts", "excess_zeros", "claims", "positive_amounts"])
def test_a_design_has_its_stated_rate(name):
    source = design(compose({"dataset": f"synthetic_{name}"}).dataset)
    rows = source.draw(50_000, np.random.default_rng(0))
    expected = source.truth(rows.features.to_numpy()) * rows.extras["exposure"]
    assert np.mean(rows.y[:, 0] / expected) == pytest.approx(1, abs=0.03)


@pytest.mark.parametrize("name", ["changing_noise", "skewed_noise"])
def test_a_design_has_its_stated_quantiles(name):
    source = design(compose({"dataset": f"synthetic_{name}"}).dataset)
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
    baseline, ours = compared(name, method)
    assert ours["error_over_baseline"] == pytest.approx(ours["error"] / baseline["error"])
    assert ours["error_over_baseline"] < most


def test_the_baseline_errs_as_least_squares_must():
    """Outliers raise its mean by 0.2 * 8, and the best plane misses some of the signal."""
    x = np.random.default_rng(0).normal(size=(100_000, 3))
    unexplained = np.linalg.lstsq(x, signal(x))[1].item() / len(x)
    baseline, _ = compared("outliers", "tukey")
    assert baseline["method"] == "mse"
    assert baseline["error"] == pytest.approx(np.sqrt(1.6**2 + unexplained), rel=0.15)
    assert baseline["coverage"] == pytest.approx(0.9, abs=0.06)


def compared(name, method):
    dataset = f"synthetic_{name}"
    suite = PathologySuite({dataset: [METHODS[dataset][0], method]})
    suite.shared = {"trainer.max_epochs": 0, "trainer.progress": False}
    (job,) = suite.jobs()
    return suite.run(job)
