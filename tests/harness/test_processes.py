import json
import os
from pathlib import Path

import pandas as pd
import pytest
import torch

from torchregress.harness import processes
from torchregress.harness.folders import read_config
from torchregress.harness.sources import load_rows
from torchregress.methods import fit, ranks
from torchregress.metrics import NLL, JointCoverage, WorstSlabCoverage


def test_two_processes_stop_resume_and_match_one(unbroken, start, wait_for_training, train, weights):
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
    ours, theirs = (json.loads(Path(each, "metrics.json").read_text()) for each in ("run", folder))
    assert (ours["n_calibration"], ours["n_test"], ours["K"]) == (101, 75, theirs["K"])
    assert ours["log_volume"] == pytest.approx(theirs["log_volume"], abs=0.02)
    predictions = [pd.read_csv(Path(each, "predictions.csv")) for each in ("run", folder)]
    pd.testing.assert_frame_equal(*predictions, atol=0.02)
    assert not ranks.joined()


def measured(model, rows):
    region, y = model.region(rows), torch.tensor(rows.y)
    pairs = {NLL: model.predict(rows), JointCoverage: region, WorstSlabCoverage: region}
    figures = []
    for kind, prediction in pairs.items():
        features = [torch.tensor(rows.features.to_numpy())] * (kind is WorstSlabCoverage)
        (metric := kind()).update(prediction, y, *features)
        figures.append(metric.compute())
    return figures


def take_part(spec=None):
    """Fit together, and measure on uneven parts of the test rows. Returns each process's state and figures."""
    spec = ranks.from_first(spec)
    fitted = fit(spec, load_rows(spec["dataset"], 0))
    own = fitted.data.test[slice(50, None) if ranks.rank() else slice(50)]
    return fitted, ranks.from_all((fitted.model.state_dict(), measured(fitted.model, own)))


def test_every_process_holds_the_threshold_and_the_metrics_of_one(unbroken, monkeypatch):
    # The other process imports this module by its name.
    monkeypatch.syspath_prepend(Path(__file__).parents[2])
    spec = read_config(unbroken[0])
    spec["trainer"] |= {"devices": 2, "max_epochs": 1}
    with processes.leading(spec, take_part):
        fitted, (first, second) = take_part(spec)
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    model = fitted.model
    assert model.region_calibrator.n_calibration == 101
    model.calibrate(fitted.data.calibration)
    torch.testing.assert_close(first, (model.state_dict(), measured(model, fitted.data.test)))
