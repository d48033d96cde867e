"""Hydra's flags and interpolation, and the settings that go on to Lightning."""

import inspect
import os
import runpy
import shlex
import sys
from dataclasses import fields
from pathlib import Path

import pandas as pd
import pytest
import yaml
from hydra.core.override_parser.overrides_parser import OverridesParser
from hypothesis import given
from hypothesis import strategies as st
from lightning.pytorch import Trainer
from omegaconf import OmegaConf

from torchregress import Regressor, cli
from torchregress._utils import configs
from torchregress._utils.errors import InputError
from torchregress.cli.folders import read_config
from torchregress.cli.settings import COLUMN_KEYS, as_written, for_shell
from torchregress.methods import training
from torchregress.methods.config import compose, names_class
from torchregress.methods.training import Stages
from torchregress.model.storage import load_model
from torchregress.tables import Roles

COUNTER = """
from lightning.pytorch import Callback

class Counter(Callback):
    def __init__(self, path):
        self.path = path

    def on_train_end(self, trainer, module):
        with open(self.path, "a") as file:
            print(trainer.global_step, trainer.num_training_batches, file=file)
"""


def value_of(override):
    return OverridesParser.create().parse_override(override).value()


@pytest.fixture
def conf(table):
    Path("conf/dataset").mkdir(parents=True)
    dataset = {"defaults": ["table"], "target": "a", "features": ["u"]}
    Path("conf/dataset/curve.yaml").write_text(yaml.safe_dump(dataset))
    groups = [{"override dataset": "curve"}, {"override method": "mse"}, {"override backbone": "linear"}]
    mine = {"defaults": ["train", *groups, "_self_"], "trainer": {"test_fraction": 0}}
    Path("conf/mine.yaml").write_text(yaml.safe_dump(mine))
    return ["--config-dir", "conf"]


def test_flags_may_stand_anywhere_among_the_overrides(train, quick, conf):
    assert train(*quick[1:3], *conf, *quick[3:], "output_dir=run") is None
    assert read_config(Path("run"))["dataset"]["name"] == "table"


def test_a_config_of_ones_own_keeps_its_data_set_in_a_sweep(train, table, conf):
    assert (
        train(*conf, "--config-name", "mine", "-m", "seed=0,1", f"dataset.path={table}", "output_dir=sw")
        is None
    )
    configs = [read_config(path.parent) for path in Path("sw").glob("*/model.pt")]
    assert [config["dataset"]["features"] for config in configs] == [["u"], ["u"]]
    assert sorted(os.listdir()) == ["conf", "sw"]


def test_resuming_refuses_a_config_that_has_changed(train, table, conf):
    command = [*conf, "--config-name", "mine", f"dataset.path={table}"]
    assert train(*command, "output_dir=run") is None
    assert train(*command, "resume=run") is None
    with Path("conf/mine.yaml").open("a") as file:
        file.write("coverage: 0.5\n")
    assert "cannot take coverage=0.5" in train(*command, "resume=run")


def test_settings_are_interpolated(train, quick, table, monkeypatch):
    monkeypatch.setenv("STUDY", "study")
    paths = [
        f"+root={table.parent}",
        "dataset.path=${root}/" + table.name,
        "output_dir=${oc.env:STUDY}/s${seed}",
    ]
    assert train(*quick, *paths, "seed=3") is None
    assert read_config(Path("study/s3"))["dataset"]["path"] == str(table)
    assert train("-m", *quick, *paths, "seed=4,5") is None
    assert sorted(path.parts[1] for path in Path("study").glob("*/*/model.pt")) == ["s4", "s5"]


@pytest.mark.parametrize(
    ("overrides", "pattern"),
    [
        (["hydra.run.dir=a/b"], "a/b/model.pt"),
        (["hydra.run.dir=a/b", "output_dir=run"], "run/model.pt"),
        (["-m", "output_dir=sw"], "sw/*/model.pt"),
        (["-m"], "multirun/*/model.pt"),
    ],
)
def test_paths_keep_their_meaning_when_hydra_changes_folder(train, quick, table, overrides, pattern):
    Path("own.csv").write_bytes(table.read_bytes())
    assert train(*quick, "dataset.path=own.csv", "hydra.job.chdir=true", *overrides) is None
    assert len(list(Path().glob(pattern))) == len(list(Path().rglob("model.pt"))) == 1


def test_names_that_look_like_numbers_stay_names(train, quick, table):
    names = {"a": "3.10", "u": "1e3", "v": "1_0"}
    pd.read_csv(table).rename(columns=names).assign(**{"3.1": 0}).to_csv("odd.csv", index=False)
    data = ["dataset.path=odd.csv", "dataset.target=3.10", "dataset.features=[1e3, 1_0]"]
    assert train(*quick, *data, "output_dir=2027_01") is None
    model = load_model("2027_01/model.pt")
    assert (model.targets, model.encoder.columns) == (["3.10"], ["1e3", "1_0"])


@given(st.lists(st.from_regex(r"[+-]?[0-9][0-9_.eE]{0,4}|True|false|inf|NaN|[a-z]{1,3}", fullmatch=True)))
def test_a_list_of_names_is_read_as_it_is_spelt(names):
    assert list(map(str, value_of(as_written(f"dataset.drop=[{','.join(names)}]")))) == names


def test_every_role_is_known_to_name_columns():
    assert {*COLUMN_KEYS, "missing"} >= {field.name for field in fields(Roles)}


@pytest.mark.parametrize(
    ("override", "value"),
    [("separator=;", ";"), ("separator=,", ","), ("header=false", False), ("header=[1e3,y]", ["1e3", "y"])],
)
def test_reading_options_need_no_quotes(override, value):
    assert value_of(as_written(f"dataset.{override}")) == value


@pytest.mark.parametrize("folder", ["outputs/a", "2027_01", "null", "my runs/é", "it's", "${seed}", "C:/a b"])
@pytest.mark.parametrize("system", ["linux", "win32"])
def test_the_hint_for_resuming_gets_through_the_shell_and_hydra(folder, system, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", system)
        hint = for_shell("resume", folder)
    (word,) = shlex.split(hint) if system == "linux" else [hint.strip('"')]
    assert '"' not in word
    assert OmegaConf.create({"resume": value_of(as_written(word))}).resume == folder


def test_lightning_gets_the_added_settings_and_callbacks(train, untested, stop_after, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("own_counter.py").write_text(COUNTER)
    fixed = [
        "backbone.stack=false",
        "method=gaussian",
        "backbone.dropout=0",
        "backbone.frequency=1",
        "trainer.max_epochs=2",
    ]
    callbacks = "+trainer.callbacks=[{_target_:own_counter.Counter,path:steps.txt}]"
    added = [callbacks, "+trainer.accumulate_grad_batches=4", "+trainer.limit_train_batches=12"]
    with stop_after("network", 0):
        assert train(*untested, *fixed, *added, "output_dir=run") == 143
    del sys.modules["own_counter"]
    assert "Give trainer.callbacks again" in train("resume=run")
    assert "Give trainer.callbacks again" in train(
        "--config-path", Path("run").absolute(), "-cn", "config", "hydra.run.dir=."
    )
    assert "own_counter" not in sys.modules
    assert train("resume=run", callbacks) is None
    assert Path("steps.txt").read_text().split() == ["6", "12"]
    assert not names_class(load_model("run/model.pt").description())


def test_lightnings_own_callbacks_and_profilers_work_in_every_stage(train, untested):
    callbacks = (
        "+trainer.callbacks={stop:{_target_:lightning.pytorch.callbacks.EarlyStopping,"
        "monitor:train_loss,min_delta:1e9,patience:1},save:{_target_:lightning.pytorch.callbacks.ModelCheckpoint}}"
    )
    profiler = (
        "+trainer.profiler={_target_:lightning.pytorch.profilers.SimpleProfiler,dirpath:run,filename:time}"
    )
    assert train(*untested, "method=gaussian", callbacks, profiler, "output_dir=run") is None
    last = pd.read_csv("run/logs.csv").groupby("stage")["epoch"].max().to_dict()
    assert last == dict.fromkeys(["trial", "network", "mean"], 1)
    assert list(Path("run/checkpoints").glob("*.ckpt")) and list(Path("run").glob("*time*"))
    assert os.listdir() == ["run"]


def test_the_refused_keys_are_lightnings():
    assert {key for keys in training._REFUSED.values() for key in keys} <= {
        *inspect.signature(Trainer).parameters
    }


@pytest.mark.parametrize(
    ("option", "words"),
    [
        ({"trainer.callbacks": [{"_target_": "pathlib.Path"}]}, "not a Lightning callback"),
        ({"trainer.fast_dev_run": True}, "trainer.max_epochs"),
        ({"trainer.max_epoch": 1}, "Did you mean 'trainer.max_epochs'"),
    ],
)
def test_python_refuses_what_it_would_ignore(table, option, words):
    frame = pd.read_csv(table)
    with pytest.raises(InputError, match=words):
        Regressor("mse", options=option).fit(frame[["u"]], frame["a"])


def test_python_hands_plain_settings_to_lightning():
    settings = compose({"trainer.max_steps": 3, "trainer.progress": False})
    assert Stages(settings.trainer).trainer("network", 1, []).max_steps == 3


def test_configs_are_read_without_libyaml(monkeypatch):
    monkeypatch.delattr(yaml, "CSafeLoader", raising=False)
    assert runpy.run_path(configs.__file__)["read"]("train") == configs.read("train")


@pytest.mark.parametrize(
    ("line", "choices"),
    [
        ("torchregress c", ["calibrate", "compare"]),
        ("torchregress predict model=a qu", ["quantiles="]),
        ("torchregress train seed=1 method=sl", ["method=sls"]),
    ],
)
def test_the_shell_can_complete_a_command(line, choices, monkeypatch, capsys):
    monkeypatch.setenv("COMP_LINE", line)
    cli.main(["-sc", "query=bash"])
    assert capsys.readouterr().out.split() == choices


@pytest.mark.parametrize("target", ["a, net", "'a, net'", '["a, net"]'])
def test_predict_can_name_a_column_with_a_comma(train, quick, table, target, capsys):
    assert train(*quick, "dataset.target=a", "output_dir=run") is None
    pd.read_csv(table).rename(columns={"a": "a, net"}).to_csv("new.csv", index=False)
    cli.main(["predict", "model=run/model.pt", "input=new.csv", "output=out.csv", f"target={target}"])
    assert pd.read_csv("out.csv")["in_region"].mean() == pytest.approx(0.9, abs=0.07)
