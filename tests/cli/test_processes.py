import json
import os
from functools import partial
from pathlib import Path

import pandas as pd
import torch

from torchregress.backbones import MLP
from torchregress.cli import processes
from torchregress.cli.folders import read_config
from torchregress.cli.predict import prediction_table
from torchregress.cli.sources import open_data
from torchregress.data import Batches
from torchregress.losses import GaussianNLLLoss
from torchregress.methods import Config, RegressionModule, devices, fit
from torchregress.methods.training import Stages
from torchregress.metrics import NLL, JointCoverage, WorstSlabCoverage
from torchregress.model.storage import load_model


def test_two_processes_stop_resume_and_predict_each_row_once(unbroken, start, wait_for_training, train):
    folder, overrides = unbroken
    process = start(*overrides, "trainer=ddp", "output_dir=run", "trainer.checkpoint_seconds=0")
    wait_for_training(process, "run")
    process.terminate()
    # The pipe closes only when the second process has gone too.
    printed = process.communicate(timeout=60)[0]
    assert process.returncode == 143 and "Traceback" not in printed
    assert printed.count("Features") == 1

    assert train("resume=run", "trainer.checkpoint_seconds=60") is None
    assert os.listdir() == ["run"] and sorted(os.listdir("run")) == sorted(os.listdir(folder))
    metrics = json.loads(Path("run/metrics.json").read_text())
    assert (metrics["n_calibration"], metrics["n_test"]) == (101, 75)
    model, rows = load_model("run/model.pt"), open_data(Config.parse(read_config(Path("run"))))[0]
    model.calibrate(rows[400:501])
    alone = prediction_table(model, rows[501:]).reset_index(drop=True)
    pd.testing.assert_frame_equal(
        pd.read_csv("run/predictions.csv"), alone.astype({"id": int}), check_dtype=False, atol=1e-4
    )
    assert not devices.joined()


def measured(model, rows):
    region, y = model.region(rows), torch.tensor(rows.y)
    pairs = {NLL: model.predict(rows), JointCoverage: region, WorstSlabCoverage: region}
    figures = []
    for kind, prediction in pairs.items():
        features = [torch.tensor(rows.features.to_numpy())] * (kind is WorstSlabCoverage)
        (metric := kind()).update(prediction, y, *features)
        figures.append(metric.compute())
    return figures


def trained(config):
    """A network's weights after steps on batches of 7 rows, which two processes cannot share evenly."""
    torch.manual_seed(0)
    rows = {"x": torch.randn(70, 2), "y": torch.randn(70, 1), "member_weight": torch.rand(70, 1)}
    module = RegressionModule(
        MLP(2, 2, 1, width=8), GaussianNLLLoss(), optimizer=partial(torch.optim.SGD, lr=0.3)
    )
    Stages(config.trainer)("network", module, Batches(rows, 7), 1, [])
    return module.state_dict()


def take_part(config=None):
    """Fit together, and measure on uneven parts of the test rows. Returns what each process holds."""
    config = devices.from_first(config)
    fitted = fit(config, open_data(config)[0])
    own = fitted.data.test[slice(50, None) if devices.rank() else slice(50)]
    return fitted, devices.from_all((fitted.model.state_dict(), measured(fitted.model, own), trained(config)))


def test_every_process_holds_the_threshold_metrics_and_gradients_of_one(unbroken, monkeypatch):
    # The processes meet in the temporary folder, whatever its name.
    Path("t é").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(Path("t é").absolute()))
    # The other process imports this module by its name.
    monkeypatch.syspath_prepend(Path(__file__).parents[2])
    spec = read_config(unbroken[0])
    spec["trainer"] |= {"devices": 2, "max_epochs": 1}
    config = Config.parse(spec)
    with processes.leading(config.trainer, take_part):
        fitted, (first, second) = take_part(config)
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    model = fitted.model
    assert model.region_calibrator.n_calibration == 101
    model.calibrate(fitted.data.calibration)
    spec["trainer"]["devices"] = 1
    alone = model.state_dict(), measured(model, fitted.data.test), trained(Config.parse(spec))
    torch.testing.assert_close(first, alone)
