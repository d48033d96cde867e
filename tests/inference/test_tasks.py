"""The benchmark's simulators, and the suite that runs them."""

import json

import numpy as np
import pytest
import torch
from scipy.integrate import solve_ivp

from torchregress.cli import main
from torchregress.cli.suites.simulators import exact_posterior
from torchregress.data.synthetic.simulators import TASKS


def test_the_differential_equations_are_solved():
    def solved(slope, start, interval):
        times = interval * np.arange(10)
        return solve_ivp(slope, (0, times[-1]), start, t_eval=times, rtol=1e-10, atol=1e-14).y

    infected = solved(lambda t, y: [-0.6 * y[0] * y[1], (0.6 * y[0] - 0.2) * y[1]], [1 - 1e-6, 1e-6], 17)[1]
    found = TASKS["sir"].likelihood(torch.tensor([[0.6, 0.2]]).double()).mean[0]
    assert found.numpy() == pytest.approx(1000 * infected, rel=1e-3)
    sizes = solved(lambda t, y: [(0.7 - 0.1 * y[1]) * y[0], (0.05 * y[0] - 0.9) * y[1]], [30, 1], 2.1)
    found = (
        TASKS["lotka_volterra"].likelihood(torch.tensor([[0.7, 0.1, 0.9, 0.05]]).double()).base_dist.loc[0]
    )
    assert found.exp().numpy() == pytest.approx(sizes.ravel(), rel=1e-3)


@pytest.mark.parametrize("name", TASKS)
def test_a_tasks_likelihood_prefers_the_parameters_that_were_simulated(name):
    torch.manual_seed(0)
    task = TASKS[name]
    theta = task.prior.sample((100,))
    x, likelihood = task.simulate(theta).double(), task.likelihood(theta.double())
    assert (likelihood.log_prob(x) > likelihood.log_prob(x.roll(1, 0))).double().mean() > 0.9


def test_the_reference_is_the_exact_posterior():
    posterior = exact_posterior(TASKS["gaussian_linear"], torch.full((1, 10), 0.4), particles=2000)
    assert posterior.mean.numpy() == pytest.approx(0.2, abs=0.03)
    assert posterior.variance.numpy() == pytest.approx(0.05, rel=0.15)


def test_the_suite_scores_each_method_with_and_without_rounds(tmp_path):
    settings = ["tasks=[gaussian_mixture]", "methods=[npe]", "simulations=[200]", "seeds=[0]", "draws=100"]
    quick = ["trainer.max_epochs=0", f"output_dir={tmp_path}"]
    main(["train", "suite=sbi_benchmark", *(f"suite.{each}" for each in settings), *quick])
    rows = json.loads((tmp_path / "results.json").read_text())
    assert [row["rounds"] for row in rows] == ["amortised", "sequential"]
    assert all(row["mean_error"] < 0.6 and 0.5 < row["spread_ratio"] < 2 for row in rows)
