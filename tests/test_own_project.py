"""The example project, copied out of the checkout, by each of the three routes."""

import json
import os
import runpy
import shlex
import shutil
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats

import torchregress
from torchregress.losses import check_loss

EXAMPLE = Path(__file__).parents[1] / "examples" / "own_project"
COMMANDS = """
import json, sys
from torchregress.cli import main

for arguments in json.loads(sys.argv[1]):
    main(arguments)
"""
RELOAD = """
import sys, torch
from spots import CNN, draw
from torchregress import load

model, (x, y) = load(sys.argv[1], backbone=CNN()), draw(1000, seed=3)
region = model.predict_region(x)
torch.save([torch.as_tensor(model.predict(x)), region.log_volume(), region.contains(y)], "reloaded.pt")
"""


def python(*arguments):
    """Run a new process on the same torchregress as this one, whether a checkout or a wheel."""
    environment = os.environ | {"PYTHONPATH": str(Path(torchregress.__file__).parents[1])}
    result = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, env=environment)
    assert result.returncode == 0, result.stderr
    return result.stdout


def reloaded(path):
    python("-c", RELOAD, path)
    return torch.load("reloaded.pt", weights_only=True)


def assert_covers(inside, n_calibration):
    """The number of new rows in split conformal's regions is beta-binomial."""
    rank = np.ceil(0.9 * (n_calibration + 1))
    low, high = stats.betabinom(len(inside), rank, n_calibration + 1 - rank).interval(0.999)
    assert low <= int(inside.sum()) <= high


@pytest.fixture
def spots(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(EXAMPLE, tmp_path / "project"))
    monkeypatch.syspath_prepend(Path.cwd())
    yield import_module("spots")
    for name in [name for name in sys.modules if name.partition(".")[0] == "spots"]:
        del sys.modules[name]


def test_the_command_line(spots):
    commands = [shlex.split(line)[1:] for line in Path("commands.sh").read_text().splitlines()]
    # Like the installed command, -P leaves the current folder off the path.
    printed = python("-P", "-c", COMMANDS, json.dumps(commands))
    assert {"sls", "multivariate_gaussian", "laplace", "Spots"} <= set(
        printed.rpartition(" runs ")[2].split()
    )
    sls, gaussian, laplace = (
        json.loads(next(Path("runs").glob(f"{name}*/metrics.json")).read_text())
        for name in ("sls", "multivariate_gaussian", "laplace")
    )
    assert sls["log_volume"] < gaussian["log_volume"] < laplace["log_volume"]
    assert (sls["n_train"], sls["n_calibration"], sls["n_test"]) == (2400, 500, 1000)
    assert "data:image" in Path("runs/sls/report.html").read_text()

    table = pd.read_csv("runs/sls/predictions.csv")
    assert_covers(table["in_region"], 500)
    np.testing.assert_allclose(table[["y0", "y1"]], spots.draw(1000, seed=3)[1][table["row"]], rtol=1e-6)
    points, log_volume, inside = reloaded("runs/sls/model.pt")
    np.testing.assert_allclose(table[["y0_prediction", "y1_prediction"]], points, rtol=1e-6)
    assert table["in_region"].tolist() == inside.tolist()
    assert sls["log_volume"] == pytest.approx(log_volume.mean().item(), abs=0.02)


@pytest.mark.parametrize("script", ["with_regressor.py", "with_trainer.py"])
def test_in_python(spots, script):
    fit, (x, y) = runpy.run_path(script)["fit"], spots.draw(1000, seed=3)
    sls, gaussian = fit("sls"), fit("multivariate_gaussian")
    region = sls.predict_region(x)
    assert region.log_volume().mean() < gaussian.predict_region(x).log_volume().mean()

    sls.save("sls.pt")
    saved = torchregress.load("sls.pt", backbone=spots.CNN()).model_
    assert_covers(region.contains(y), saved.region_calibrator.n_calibration)
    expected = [torch.as_tensor(sls.predict(x)), region.log_volume(), region.contains(y)]
    torch.testing.assert_close(reloaded("sls.pt"), expected, rtol=0, atol=0)


def test_the_loss_keeps_the_contract(spots):
    check_loss(spots.LaplaceLoss(), d=2)
    outputs, target = torch.tensor([[1.0, 0.0]]), torch.tensor([[3.0]])
    assert spots.LaplaceLoss(0.5)(outputs, target).item() == pytest.approx(-stats.laplace.logpdf(3, 1, 1.5))
