"""`dataset=simulator`, and `predict` for a posterior."""

import json
import signal
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from joblib.externals.loky import get_reusable_executor

from torchregress.cli import main

SIMULATOR = """
import signal
import numpy as np
import torch

calls, stop_at = [], None


def measure(theta, noise):
    if len(calls) == stop_at:
        signal.raise_signal(signal.SIGTERM)
    calls.append(len(theta))
    return theta.numpy() + noise * np.random.standard_normal(theta.shape)


def count(theta):
    return theta[:, None, :1] + torch.randn(len(theta), 20, 1)


class Mean(torch.nn.Module):
    def __init__(self, size):
        super().__init__()
        self.layer = torch.nn.Linear(1, size)

    def forward(self, x):
        return self.layer(x.mean(1))
"""
CONFIG = """
defaults: [simulator]
prior:
  mass: {_target_: torch.distributions.Uniform, low: 100, high: 200}
  shift: {_target_: torch.distributions.Normal, loc: [0], scale: 10}
simulator: {_target_: experiment.measure, noise: 2}
labels: ['$m$', '$\\\\delta$']
simulations: 400
n_test: 0
batch_size: 50
"""
TRAIN = [
    "train",
    "--config-dir",
    "conf",
    "dataset=mine",
    "trainer.max_epochs=0",
    "method.members=1",
    "method.K=1",
]
TRAIN += ["trainer.progress=false"]


@pytest.fixture(autouse=True)
def project(elsewhere, monkeypatch):
    Path("conf/dataset").mkdir(parents=True)
    Path("conf/dataset/mine.yaml").write_text(CONFIG.replace("\\\\", "\\"))
    Path("experiment.py").write_text(SIMULATOR)
    Path("observed.csv").write_text("a;b\n150,0;5,2\n")
    monkeypatch.syspath_prepend(Path.cwd())
    yield __import__("experiment")
    del sys.modules["experiment"]


def metrics(folder="run"):
    return json.loads(Path(folder, "metrics.json").read_text())


def test_a_sequential_run_checks_its_posterior_and_predicts_in_the_users_units(capsys):
    main([*TRAIN, "dataset.observed=observed.csv", "dataset.n_test=200", "output_dir=run"])
    found, page = metrics(), Path("run/report.html").read_text("utf-8")
    assert sum(found["rounds"]) == len(np.load("run/simulations.npz")["x"]) == 400
    assert min(found["sbc_p"], found["resemblance_p"], found["predictive_p"]) > 0.01
    assert found["tarp_error"] < found["tarp_error_bound"] and "None of 4 checks" in page
    assert {path.suffix for path in Path("run").iterdir()} == {
        ".yaml",
        ".pt",
        ".npz",
        ".csv",
        ".html",
        ".json",
    }
    row = pd.read_csv("run/predictions.csv").iloc[0]
    exact = {"mass_prediction": 150, "mass_mode": 150, "mass_sd": 2, "mass_lower": 146.7, "shift_median": 5}
    assert row[list(exact)].to_dict() == pytest.approx(exact, abs=0.5)

    Path("new.csv").write_text("name,b,a\n007,5.2,150\n008,5,151\n")
    main(["predict", "model=run/model.pt", "input=new.csv", "output=draws.csv", "draws=500", "id=name"])
    draws = pd.read_csv("draws.csv", dtype={"name": str}).groupby("name").mean()
    assert draws["mass"].to_dict() == pytest.approx({"007": 150, "008": 151}, abs=0.5)
    assert draws["other_observation"].tolist() == [0, 1] and "were not run for" in capsys.readouterr().out
    with pytest.raises(SystemExit, match="no use for point="):
        main(["predict", "model=run/model.pt", "input=new.csv", "output=draws.csv", "point=mean"])


def test_a_file_of_simulations_is_checked_on_its_own_rows_and_a_strange_observation_is_reported():
    theta = np.column_stack(
        [np.random.default_rng(0).uniform(100, 200, 800), np.random.default_rng(1).normal(0, 10, 800)]
    )
    np.savez("pairs.npz", theta=theta, x=theta[:, [0, 0, 1]] + np.random.default_rng(2).normal(size=(800, 3)))
    np.save("odd.npy", [[130.0, 170.0, 0.0]])
    settings = [
        "simulator=null",
        "path=pairs.npz",
        "observed=odd.npy",
        "n_test=200",
        "simulations=1000",
        "batch_size=null",
    ]
    main([*TRAIN, *(f"dataset.{each}" for each in settings), "output_dir=run"])
    found = metrics()
    assert (found["n_simulations"], found["n_test"]) == (600, 200)
    assert found["coverage"] == pytest.approx(0.9, abs=0.06)
    assert found["nll"] == pytest.approx(np.log(2 * np.pi * np.e) - np.log(2) / 2, abs=0.25)
    assert found["resemblance_p"] < 0.003 and "1 of 3 checks found" in Path("run/report.html").read_text(
        "utf-8"
    )


def test_a_stopped_run_repeats_no_simulation_and_ends_the_same(project):
    command = [*TRAIN, "dataset.observed=observed.csv"]
    main([*command, "output_dir=whole"])
    project.calls.clear()
    project.stop_at = 3
    with pytest.raises(SystemExit) as stop:
        main([*command, "output_dir=run"])
    assert stop.value.code == 128 + signal.SIGTERM
    project.stop_at = None
    main([*command, "resume=run"])
    assert sum(project.calls) == 400
    assert Path("run/predictions.csv").read_text() == Path("whole/predictions.csv").read_text()


def test_a_sweep_over_budgets_is_compared_and_processes_change_nothing(capsys):
    main([*TRAIN, "-m", "dataset.simulations=100,200", "output_dir=sweep"])
    main(["compare", "sweep"])
    assert "dataset.simulations" in capsys.readouterr().out.splitlines()[-4]
    try:
        main([*TRAIN, "dataset.simulations=100", "dataset.n_jobs=2", "output_dir=run"])
    finally:
        get_reusable_executor(reuse=True).shutdown()
    alone = min((np.load(path)["x"] for path in Path("sweep").glob("*/simulations.npz")), key=len)
    assert np.array_equal(np.load("run/simulations.npz")["x"], alone)


@pytest.mark.parametrize("own", [False, True])
def test_a_backbone_is_the_embedding(own):
    Path("conf/backbone").mkdir()
    Path("conf/backbone/mean.yaml").write_text("{_target_: experiment.Mean, size: 2}")
    simulator = ["dataset.simulator._target_=experiment.count", "~dataset.simulator.noise"]
    main([*TRAIN, *simulator, f"backbone={'mean' if own else 'events'}", "output_dir=run"])
    np.save("events.npy", 150 + np.random.default_rng(0).normal(size=(1, 20, 1)))
    predict = ["predict", "model=run/model.pt", "input=events.npy", "output=out.csv", "quantiles=[0.5]"]
    main([*predict, *["backbone=experiment.Mean"] * own])
    assert pd.read_csv("out.csv")["mass_q0.5"].item() == pytest.approx(150, abs=1)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("dataset.prior=null", "Give dataset.prior"),
        ("dataset.prior.mass.low=300", "Cannot make torch.distributions.Uniform"),
        ("dataset.simulator=null", "Give either"),
        ("+dataset.simulator.nois=1", "Cannot call experiment.measure"),
        ("dataset.sequential=true", "needs both"),
        ("dataset.inference=npee", "Did you mean 'npe'"),
        ("dataset.names=[a]", "2 parameters"),
        ("dataset.n_test=-1", "at least 0"),
        ("trainer.test_fraction=0.5", "Set dataset.n_test"),
        ("constraint=non_negative", "has no use"),
    ],
)
def test_mistakes_are_named_before_anything_is_simulated(override, message, project):
    with pytest.raises(SystemExit, match=message):
        main([*TRAIN, override, "output_dir=run"])
    assert not project.calls and not Path("run").exists()
