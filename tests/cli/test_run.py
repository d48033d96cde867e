import json
import math
from pathlib import Path

import pandas as pd
import pytest
import torch
import yaml

from torchregress.cli.folders import claim, read_config, write_json


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def test_a_run_leaves_its_results_and_its_record(unbroken):
    folder, overrides = unbroken
    files = {"config.yaml", "metrics.json", "model.pt", "predictions.csv", "report.html", "logs.csv"}
    assert set(contents(folder)) == files
    config, metrics = read_config(folder), json.loads((folder / "metrics.json").read_text())
    assert (config["seed"], config["method"]["name"]) == (0, "sls")
    assert config["provenance"]["versions"]["torch"].startswith(torch.__version__.partition("+")[0])
    assert config["provenance"]["overrides"][: len(overrides)] == overrides
    assert (metrics["n_calibration"], metrics["n_test"]) == (101, 75)
    assert not any(isinstance(value, dict | list) for value in metrics.values())
    assert {"network", "window"} <= set(pd.read_csv(folder / "logs.csv")["stage"])


def test_the_predictions_hold_the_reported_share_of_test_rows(unbroken, table):
    predictions = pd.read_csv(unbroken[0] / "predictions.csv")
    assert predictions["id"].tolist() == list(range(501, 576))
    both = predictions.merge(pd.read_csv(table), on="id")
    inside = both.eval("a_lower <= a <= a_upper and b_lower <= b <= b_upper").mean()
    assert inside == pytest.approx(json.loads((unbroken[0] / "metrics.json").read_text())["box_coverage"])


def test_a_used_folder_is_refused_and_left_alone(unbroken, train):
    folder, overrides = unbroken
    before = contents(folder)
    assert "earlier run" in train(*overrides, f"output_dir={folder}")
    assert train(f"resume={folder}") is None
    assert contents(folder) == before


def test_a_folder_in_use_is_refused(unbroken, train):
    with claim(Path("busy"), read_config(unbroken[0]), may_continue=False):
        assert "Another run" in train("resume=busy")


def test_runs_get_their_own_folders_and_follow_their_seed(train, untested, weights):
    for seed in (1, 1, 2):
        assert train("method=gaussian", *untested, f"seed={seed}") is None
    first, again, other = sorted(Path("outputs").iterdir(), key=lambda folder: read_config(folder)["seed"])
    torch.testing.assert_close(weights(first), weights(again), rtol=0, atol=0)
    assert not torch.equal(weights(first)["scaler.centre"], weights(other)["scaler.centre"])


def test_names_stay_text_and_readings_are_printed(train, table, capsys):
    frame = pd.read_csv(table).rename(columns={"a": "${oc.env:HOME}"})
    frame.loc[0, "${oc.env:HOME}"] = None
    frame.to_csv("odd.csv", index=False)
    data = ["dataset=table", "dataset.path=odd.csv", "dataset.target='${oc.env:HOME}'"]
    assert train(*data, "trainer.max_epochs=0", "trainer.test_fraction=0", "output_dir=run") is None
    assert yaml.safe_load(Path("run/config.yaml").read_text())["dataset"]["target"] == "${oc.env:HOME}"
    printed = capsys.readouterr().out
    assert "part: 3 categories" in printed and "Left out 1 of 576 rows" in printed


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (["method=slss"], "Did you mean 'sls'"),
        (["trainer.max_epoch=1"], "Did you mean 'trainer.max_epochs'"),
        (["coverage=90"], "between 0 and 1"),
        (["seed=1,2"], "sweep with -m"),
        (["dataset.path=é x"], "quote a value"),
        (["dataset=table", "dataset.path=absent.csv", "dataset.target=y"], "absent.csv"),
        (["output_dir=file/run"], "Cannot write to"),
        (["resume=."], "not the folder of a run"),
        (["trainer.precision=16-mixed"], "bf16-mixed"),
        (["trainer.accelerator=gpu", "trainer.devices=99"], "needs 99 CUDA GPUs"),
        (["trainer.logger={_target_: pathlib.Path}"], "not a Lightning logger"),
        (["+sed=1"], "Did you mean 'seed'"),
        (["+method.gamma=1"], "'gamma'"),
        (["+backbone.gamma=1"], "'gamma'"),
        (["+dataset.gamma=1"], "'gamma'"),
        (["+calibration.per_row=false"], "calibration.per_row"),
        (["calibration=cqr", "+calibration.gamma=1"], "'gamma'"),
        (["calibration=none", "calibration.mondrian=true"], "would ignore"),
        (["calibration=cqr", "method.region.per_row=false"], "ignore method.region"),
        (["suite=pathologies", "method=mdn"], "would ignore method"),
        (["constraint=simplex", "+constraint.low=1"], "constraint.low"),
        (["suite=pathologies", "+suite.seed=1"], "Did you mean 'suite.seeds'"),
        (["suite=pathologies", "seed=1"], "would ignore seed"),
        (["suite=pathologies", "backbone=linear"], "would ignore backbone"),
        (["suite=contrastive_compare", "coverage=0.5"], "would ignore coverage"),
        (["~trainer.test_fraction"], "cannot be left out"),
        (["trainer.progress=no"], "true or false"),
        (["trainer.max_steps=1"], "+trainer.max_steps"),
        (["+trainer.max_step=1"], "Did you mean 'trainer.max_steps'"),
        (["+trainer.strategy=ddp"], "trainer=ddp"),
        (["+trainer.gradient_clip_val=much"], "gradient_clip_val"),
        (["+trainer.limit_train_batches=-1"], "limit_train_batches"),
        (["+trainer.callbacks=[{_target_:nowhere.Nothing}]"], "nowhere"),
        (["+trainer.callbacks=[{_target_:pathlib.Path}]"], "not a Lightning callback"),
        (["+trainer.callbacks={_target_:lightning.pytorch.callbacks.EarlyStopping}"], "monitor"),
        (["+trainer.max_steps=1", "method=mse", "backbone=linear"], "would be ignored"),
        (["output_dir=runs/${sed}"], "Cannot work out output_dir"),
        (["--resolve"], "only with --cfg"),
        (["dataset.path=a.csv", "dataset.x_error={3.10:error}"], "in quotes"),
        (["trainer=ddp", "suite=multivariate_intervals"], "hydra/launcher=joblib"),
    ],
)
def test_bad_input_gets_one_line_and_leaves_nothing(train, capsys, overrides, words):
    Path("file").touch()
    message = train(*overrides)
    assert words in message and "\n" not in message
    assert not capsys.readouterr().err
    assert [path.name for path in Path().iterdir()] == ["file"]


def test_a_loss_that_is_not_finite_stops_the_run(train, untested):
    message = train("method=gaussian", *untested, "trainer.learning_rate=1e30", "output_dir=run")
    assert "loss became" in message and "trainer.learning_rate" in message
    assert not Path("run").exists()


def test_any_lightning_logger_gets_the_figures(train, untested):
    logger = "trainer.logger={_target_: lightning.pytorch.loggers.CSVLogger, name: own}"
    assert train("method=gaussian", *untested, logger, "output_dir=run") is None
    theirs, ours = pd.read_csv("run/own/version_0/metrics.csv"), pd.read_csv("run/logs.csv")
    expected = ours.query("stage == 'network'")["train_loss"].tolist()
    assert theirs["network/train_loss"].dropna().tolist() == pytest.approx(expected)
    assert theirs["n_calibration"].notna().any()
    assert "Give trainer.logger again" in train("resume=run")


def test_json_has_no_infinite_numbers():
    write_json(Path("figures.json"), [{"a": math.inf, "b": torch.tensor(math.nan), "c": 1.5}])
    assert json.loads(Path("figures.json").read_text()) == [{"a": None, "b": None, "c": 1.5}]
