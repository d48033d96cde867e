"""The user's own backbone, data, loss and calibrator, from configs in their own folder."""

import json
import shlex
import shutil
import sys
from importlib import import_module
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import yaml
from sklearn.base import clone

from torchregress import load
from torchregress.cli import main, run
from torchregress.cli.folders import read_config
from torchregress.methods import RegressionModule
from torchregress.methods.config import names_class
from torchregress.model import Model

CONFIGS = {
    "backbone/net": {"_target_": "lab.Net", "width": 16},
    "dataset/spectra": {"_target_": "lab.Spectra"},
    "dataset/line": {"_target_": "lab.Line", "n_fit": 300, "n_test": 40},
    "method/mine": {"loss": {"_target_": "lab.Power", "power": 3}},
    "method/soft": {"name": "soft", "loss": "WeightedHuberLoss", "delta": 0.3, "region": "SplitConformal"},
    "calibration/mine": {"_target_": "lab.Plain", "normalize": False},
}
CONF = ["--config-dir", "conf", "trainer.progress=false"]
OWN = [*CONF, "method=gaussian", "backbone=net", "dataset=spectra", "trainer.max_epochs=4"]
UNTESTED = [*OWN, "trainer.test_fraction=0"]


@pytest.fixture(autouse=True)
def project(elsewhere, monkeypatch):
    monkeypatch.setattr(sys, "path", [place for place in sys.path if place])
    shutil.copy(Path(__file__).with_name("lab.py"), "lab.py")
    for name, config in CONFIGS.items():
        (path := Path("conf", f"{name}.yaml")).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(yaml.safe_dump(config))
    yield
    sys.modules.pop("lab", None)


@pytest.fixture
def no_report(monkeypatch):
    monkeypatch.setattr(run, "report_model", lambda path, *_: (path.touch(), ({}, None))[1])


@pytest.fixture
def trained_targets(monkeypatch):
    """Each batch of targets that reaches `training_step`, in training units."""
    seen, step = [], RegressionModule.training_step

    def watched(module, batch, batch_idx):
        seen.append(batch["y"].clone())
        return step(module, batch, batch_idx)

    monkeypatch.setattr(RegressionModule, "training_step", watched)
    return seen


def rows_among(batches, y, model):
    """The positions of those rows of y that the batches hold. Every row of theirs must be one."""
    exact = {"compute_mode": "donot_use_mm_for_euclid_dist"}
    distances = torch.cdist(torch.cat(batches).unique(dim=0).double(), model.scaler.encode(y), **exact)
    assert distances.amin(1).max() < 1e-5
    return set(distances.argmin(1).tolist())


def test_no_held_out_row_of_a_table_trains(train, tested, table, trained_targets, no_report):
    assert train("method=sls", *tested, "output_dir=run") is None
    assert set(pd.read_csv("run/logs.csv")["stage"]) == {"trial", "network", "mean", "window"}
    y = torch.tensor(pd.read_csv(table)[["a", "b"]].to_numpy())
    seen = rows_among(trained_targets, y, load("run/model.pt").model_)
    assert len(seen) > 300 and max(seen) < 400


def test_no_row_that_is_carved_from_a_data_module_trains(train, trained_targets, no_report, monkeypatch):
    calibrating, calibrate = [], Model.calibrate
    monkeypatch.setattr(
        Model, "calibrate", lambda *given: (calibrating.append(given[1]["y"]), calibrate(*given))
    )
    assert train(*OWN, "method=sls", "output_dir=run") is None
    lab = import_module("lab")
    model, y = load("run/model.pt", backbone=lab.Net).model_, lab.draw(400)[1][:, None].double()
    test = pd.read_csv("run/predictions.csv")
    np.testing.assert_allclose(test["y"], y[test["row"], 0], rtol=1e-6)
    seen = rows_among(trained_targets, y, model)
    calibration = rows_among([model.scaler.encode(each) for each in calibrating], y, model)
    assert len(seen) > 200 and len(calibration) > 30 and len(test) == 80
    assert not seen & {*calibration, *test["row"]} and not calibration & set(test["row"])


def test_rows_of_a_test_loader_keep_their_positions(train, no_report):
    assert train(*OWN, "dataset._target_=lab.Weighted", "output_dir=run") is None
    test = pd.read_csv("run/predictions.csv")
    assert test["row"].tolist() == [row for row in range(60) if row % 3]
    np.testing.assert_allclose(test["y"], import_module("lab").draw(60, 1)[1][test["row"]], rtol=1e-6)


def test_the_hint_of_a_stopped_run_ends_it_as_an_unbroken_one(train, weights, stop_after, capsys):
    schedule = "trainer.scheduler={_target_: torch.optim.lr_scheduler.StepLR, step_size: 1, gamma: 0.5}"
    optimizer = "trainer.optimizer={_target_: torch.optim.SGD, lr: 0.08, momentum: 0.9}"
    command = [*UNTESTED, "method=mine", "calibration=mine", schedule, optimizer]
    command += ["+trainer.callbacks=[{_target_: lab.Watch}]"]
    assert train(*command, "output_dir=whole") is None
    assert import_module("lab").Watch.seen == [(torch.optim.SGD, 0.08 / 2**epoch) for epoch in range(4)]

    command += ["output_dir=my run"]
    for epoch in (0, 1):
        with stop_after("network", epoch):
            assert train(*command) == 143
        program, verb, *command = shlex.split(capsys.readouterr().err.partition("Go on with: ")[2])
        assert (program, verb) == ("torchregress", "train")
    Path("seed.txt").write_text("1")
    assert "calibration rows have changed" in train(*command)
    Path("seed.txt").unlink()
    assert train(*command) is None
    torch.testing.assert_close(weights("my run"), weights("whole"), rtol=0, atol=0)


def test_nothing_is_imported_on_the_word_of_a_runs_config(train, stop_after):
    with stop_after("network", 0):
        assert train(*UNTESTED, "output_dir=run") == 143
    del sys.modules["lab"]
    assert "--config-dir conf" in train("resume=run")
    assert "Give backbone again" in train(*CONF, "dataset=spectra", "resume=run")
    assert "saved file" in train("-cp", Path("run").absolute(), "-cn", "config", "hydra.run.dir=.")
    saved = read_config(Path("run"))
    changes = [
        ("backbone", "_target_", "other.Net"),
        ("backbone", "more", 1),
        ("method", "loss", "other.Loss"),
    ]
    for group, key, value in [*changes, ("method", "more", {"_target_": "other"})]:
        Path("run/config.yaml").write_text(yaml.safe_dump(saved | {group: saved[group] | {key: value}}))
        message = train(*UNTESTED, "resume=run")
        assert "keeps its settings" in message or "saved file" in message
    assert "lab" not in sys.modules


def test_a_sweep_does_again_what_other_code_or_configs_computed(train, capsys):
    def verb():
        assert train("-m", *UNTESTED, "trainer.max_epochs=1", "hydra.job.chdir=true") is None
        return capsys.readouterr().out.split()[0]

    with Path("lab.py").open("a") as file:
        file.write("\n\ndef later():\n    import lab_helpers\n")
    Path("lab_helpers.py").write_text("SCALE = 1")
    assert verb() == "Finished"
    Path("unrelated.py").write_text("SCALE = 1")
    assert verb() == "Skipped"
    Path("lab_helpers.py").write_text("SCALE = 2")
    assert verb() == "Finished"
    Path("conf/backbone/net.yaml").write_text("_target_: lab.Net\nwidth: 4")
    assert verb() == "Finished"
    main(["compare", "multirun", "output=table.csv"])
    table = pd.read_csv("table.csv")
    assert table["dataset"].tolist() == ["Spectra"] * 3 and sorted(table["backbone.width"]) == [4, 16, 16]


def test_other_processes_import_the_parts_and_start_their_loaders_workers(train, no_report, launcher):
    quick = ["+dataset.workers=1", "trainer.max_epochs=2"]
    assert train(*OWN, *quick, "trainer=ddp", "output_dir=ddp") is None
    lab, test = import_module("lab"), pd.read_csv("ddp/predictions.csv")
    assert test["row"].is_unique and len(test) == 80
    alone = load("ddp/model.pt", backbone=lab.Net).predict(lab.draw(400)[0][test["row"]])
    np.testing.assert_allclose(test["y_prediction"], alone, rtol=1e-5)

    assert train(*launcher, *UNTESTED, *quick, "seed=0,1", "output_dir=sweep") is None
    assert len(list(Path("sweep").glob("*/model.pt"))) == 2


def test_a_design_of_ones_own(train):
    assert train(*CONF, "dataset=line", "method=gaussian", "backbone=linear", "output_dir=run") is None
    assert json.loads(Path("run/metrics.json").read_text())["n_test"] == 40
    assert load("run/model.pt").coefficients_.loc["x0"].item() == pytest.approx(3, abs=0.2)


@pytest.mark.parametrize(
    ("overrides", "own"),
    [
        (["method=mdn", "method.K=2", "backbone.width=8", "calibration=cqr", "point=median", "seed=3"], {}),
        (["method=soft", "constraint=bounded", "constraint.low=-9", "constraint.high=9"], {}),
        (
            ["method=mine", "backbone=net", "calibration=mine"],
            {"backbone": "Net", "loss": "Power", "calibrator": "Plain"},
        ),
    ],
)
def test_a_clone_of_the_loaded_model_refits_it(train, untested, table, overrides, own, no_report):
    assert train(*CONF, *untested, "trainer.test_fraction=0.1", *overrides, "output_dir=run") is None
    model = load("run/model.pt", **{role: getattr(import_module("lab"), name) for role, name in own.items()})
    assert not names_class(model.model_.description())
    # pandas' own parser may round the last digit otherwise.
    frame = pd.read_csv(table, engine="pyarrow")
    X, y = frame[["u", "v"]], frame[["a", "b"]]
    np.testing.assert_array_equal(clone(model).fit(X, y).predict_interval(X), model.predict_interval(X))


def test_predicting_and_calibrating_on_arrays(train, capsys):
    assert train(*UNTESTED, "method=mine", "calibration=mine", "output_dir=run") is None
    lab = import_module("lab")
    x, y = (each.numpy() for each in lab.draw(199, seed=5))
    np.save("x.npy", x)
    np.savez("new.npz", x=x, y=y)
    np.savez("wide.npz", x=x, y=x[:, 0])
    own = ["backbone=lab.Net", "loss=lab.Power", "calibrator=lab.Plain"]
    main(["predict", "model=run/model.pt", "input=x.npy", "output=out.csv", *own])
    model, out = (
        load("run/model.pt", backbone=lab.Net, loss=lab.Power, calibrator=lab.Plain),
        pd.read_csv("out.csv"),
    )
    assert out["row"].tolist() == list(range(199))
    np.testing.assert_allclose(out[["y_lower", "y_upper"]].T, model.predict_interval(x), rtol=1e-6)

    main(["calibrate", "model=run/model.pt", "input=new.npz", "output=half.pt", "coverage=0.5", *own])
    main(["predict", "model=half.pt", "input=new.npz", "output=out.csv", *own])
    assert pd.read_csv("out.csv")["in_region"].sum() in (99, 100)

    for verb, options, words in [
        ("predict", ["input=x.npy"], "backbone of your own, lab.Net"),
        ("predict", ["input=x.npy", *own, "backbone=lab.Nett"], "Cannot import lab.Nett"),
        ("predict", ["input=out.csv", *own], r"Give a \.npy"),
        ("predict", ["input=x.npy", "separator=;", *own], "no separator="),
        ("calibrate", ["input=x.npy", *own], "needs targets"),
        ("calibrate", ["input=wide.npz", *own], r"shape \(199, 1\)"),
    ]:
        with pytest.raises(SystemExit, match=words):
            main([verb, "model=run/model.pt", "output=none.csv", *options])
    assert not Path("none.csv").exists()


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("backbone=nett", "Did you mean 'net'"),
        ("dataset=spectrum", "Did you mean 'spectra'"),
        ("backbone.widht=3", "Did you mean 'backbone.width'"),
        ("dataset.n=30", "write +dataset.n"),
        ("+dataset.worker=1", "Did you mean 'workers'"),
        ("backbone._target_=lab.Nett", "Cannot import lab.Nett"),
        ("dataset._target_=lab.Watch", "must be a LightningDataModule"),
        ("trainer.rows_in_memory=10", "only on a table in Parquet"),
    ],
)
def test_mistakes_get_one_line_and_leave_nothing(train, override, words):
    message = train(*OWN, override, "output_dir=run")
    assert words in message and "\n" not in message
    assert not Path("run").exists()
