"""Suites of the user's own, through the command line."""

import json
import shlex
import sys
from pathlib import Path

import pandas as pd
import pytest
from scipy import stats

from torchregress._utils.configs import choices
from torchregress._utils.errors import InputError
from torchregress.cli.compare import compare
from torchregress.cli.suites import Suite
from torchregress.cli.train import train
from torchregress.methods.config import compose_spec

PROJECT = """
import torch
from lightning.pytorch import LightningDataModule
from torch.utils.data import DataLoader, TensorDataset

from torchregress.cli.suites import Suite
from torchregress.data.synthetic import SyntheticData
from torchregress.tables import Rows


class Line(SyntheticData):
    def __init__(self, noise):
        super().__init__(n_fit=600, n_test=600)
        self.noise = noise

    def draw(self, n, rng):
        x = rng.normal(size=(n, 1))
        return Rows.from_arrays(x, 3 * x[:, 0] + self.noise * rng.normal(size=n))


class Images(LightningDataModule):
    def __init__(self, gap=0):
        super().__init__()
        self.gap = gap

    def train_dataloader(self):
        generator = torch.Generator().manual_seed(0)
        x = torch.randn(2000, 2, 2, generator=generator)
        noise, side = torch.randn(2, 2000, generator=generator)
        return DataLoader(TensorDataset(x, x.sum((1, 2)) + 2 * (noise + self.gap * side.sign())), 100)


class Noises(Suite):
    keys, columns, notes = ("noise",), ("rmse",), "More noise, more error."

    def __init__(self, noises):
        self.noises = noises

    def jobs(self):
        return [{"noise": noise} for noise in self.noises]

    def run(self, job):
        options = {"dataset": "line", "dataset.noise": job["noise"], "method": "plain"}
        return [self.evaluate(self.fit(options))]


class Careless(Noises):
    def run(self, job):
        return {"rmse": 1.0}
"""
CONFIGS = {
    "dataset/line": "{_target_: suite_project.Line, noise: '${oc.decode:${oc.env:LINE_NOISE,0.5}}'}",
    "dataset/images": "{_target_: suite_project.Images}",
    "backbone/flat": "{_target_: torch.nn.Flatten}",
    "method/plain": "{name: plain, loss: GaussianNLLLoss, members: 1}",
    "suite/noises": "{_target_: suite_project.Noises, noises: [1, 4]}",
    "suite/grid": """
        _target_: torchregress.cli.suites.GridSuite
        datasets: [line, flat_images]
        methods: [plain, mse]
        variants: {flat_images: {dataset: images, backbone: flat}}
    """,
}


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    Path("suite_project.py").write_text(PROJECT)
    for name, text in CONFIGS.items():
        Path("conf", name).parent.mkdir(parents=True, exist_ok=True)
        Path("conf", f"{name}.yaml").write_text(text)
    yield
    sys.modules.pop("suite_project", None)


def run(*overrides):
    train(["--config-dir", "conf", "trainer.max_epochs=0", "output_dir=out", *overrides])
    return json.loads(Path("out/results.json").read_text())


def test_a_grid_needs_only_a_config_and_reaches_the_users_own_parts():
    rows = {(row["dataset"], row["method"]): row for row in run("suite=grid", "coverage=0.8")}
    assert list(rows) == [(data, method) for data in ("line", "flat_images") for method in ("plain", "mse")]
    for (dataset, method), row in rows.items():
        noise = 0.5 if dataset == "line" else 2
        assert row["rmse"] == pytest.approx(noise, rel=0.12)
        assert row["box_width"] == pytest.approx(2 * stats.norm.ppf(0.9) * noise, rel=0.25)
        assert ("nll" in row) == (method == "plain")


def test_a_job_has_the_figures_of_the_same_run():
    (row,) = run("suite=grid", "suite.datasets=[line]", "suite.methods=[plain]", "+suite.seeds=[3]")
    train(
        [
            "--config-dir",
            "conf",
            "trainer.max_epochs=0",
            "dataset=line",
            "method=plain",
            "seed=3",
            "output_dir=one",
        ]
    )
    alone = json.loads(Path("one/metrics.json").read_text())
    assert [row[name] for name in ("nll", "coverage")] == pytest.approx([alone["nll"], alone["coverage"]])


def test_only_the_jobs_whose_configs_changed_run_again(capsys):
    before = run("suite=grid", "suite.datasets=[line]")
    Path("conf/method/plain.yaml").write_text("{name: plain, loss: MSELoss}")
    after = run("suite=grid", "suite.datasets=[line]")
    assert "Skipped 1 of 2 jobs" in capsys.readouterr().out
    assert "nll" in before[0] and "nll" not in after[0] and after[1] == before[1]


def test_a_class_has_its_own_jobs_keys_and_columns_and_is_compared_without_its_code():
    rows = run("suite=noises", "suite.noises=[1,2]")
    assert [row["rmse"] / row["noise"] for row in rows] == pytest.approx([1, 1], rel=0.1)
    assert "More noise, more error." in Path("out/report.html").read_text("utf-8")
    Path("suite_project.py").unlink()
    del sys.modules["suite_project"]
    compare(["out"], "table.csv")
    assert pd.read_csv("table.csv").columns.tolist() == ["noise", "runs", "rmse_mean", "rmse_sem"]


def test_the_command_that_a_report_suggests_trains_the_same_backbone(capsys):
    own = ["--config-dir", "conf", "dataset=images", "backbone=flat", "trainer.max_epochs=0"]
    train([*own, "method=huber", "+dataset.gap=5", "output_dir=first"])
    (words,) = (shlex.split(line) for line in capsys.readouterr().out.splitlines() if line.startswith("Try"))
    train([*words[3:], "output_dir=second"])
    first, second = (json.loads(Path(name, "metrics.json").read_text()) for name in ("first", "second"))
    assert "modes" in first["problems"] and second["log_volume"] < first["log_volume"] - 0.1
    assert "learned features" in Path("second/report.html").read_text("utf-8")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["suite=noises", "suite._target_=suite_project.Line"], "must be a subclass of Suite"),
        (["suite=noises", "+suite.noise=1"], "Did you mean 'noises'"),
        (["suite=noises", "suite.noises=[]"], "at least one"),
        (["suite=noises", "suite._target_=suite_project.Careless"], "must give a list of dicts"),
        (["suite=grid", "suite.methods=mse"], "suite.methods must be a list"),
        (["suite=grid", "suite.methods=[mdm]"], "Did you mean 'mdn'"),
    ],
)
def test_mistakes_are_named(overrides, message, capsys):
    with pytest.raises((SystemExit, InputError)) as caught:
        run(*overrides)
    assert message in str(caught.value) + capsys.readouterr().err


@pytest.mark.parametrize("name", choices("suite"))
def test_the_fits_of_our_suites_can_be_composed(name):
    suite = Suite.of(compose_spec({"suite": name}))
    assert suite.jobs() and suite.notes
    for options in suite.fits(suite.jobs()[0]):
        assert suite.compose(options)["method"]["name"] == options["method"]


def test_regions_are_measured_against_the_smallest_possible():
    methods = "suite.methods=[multivariate_gaussian,sls_low_rank]"
    rows = run(
        "suite=multivariate_intervals", "suite.datasets=[synthetic_mv_gaussian]", methods, "suite.seeds=[0]"
    )
    calibrated, sigmas, *frontiers = rows
    assert [row["method"] for row in frontiers] == ["sls_low_rank", "sls_low_rank, raw"]
    assert calibrated["volume_ratio"] == pytest.approx(1, abs=0.3)
    assert sigmas["marginal_coverage"] == pytest.approx(0.9, abs=0.03) and sigmas["coverage"] < 0.83
