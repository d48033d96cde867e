"""A run replaces and deletes only what it wrote."""

import os
import shutil
from pathlib import Path

import pandas as pd
import pytest

from torchregress._utils.errors import InputError
from torchregress.cli import folders
from torchregress.cli.compare import compare
from torchregress.cli.provenance import data_digest
from torchregress.cli.suites import MultivariateSuite

OF_A_RUN = [
    *("config.yaml", "checkpoint.pt", "model.pt", "metrics.json", "predictions.csv"),
    *("coefficients.csv", "logs.csv", "report.html", ".torchregress.lock"),
]
OF_A_SUITE = ["config.yaml", "results.json", "report.html"]
BYSTANDERS = [
    *("error.txt", ".lock", ".notes.part", ".logs.csv.0123abcd.part", "jobs/0.json"),
    *("multirun.yaml", "optimization_results.yaml", "sweeps/plan.txt", ".hydra/config.yaml"),
]
SUITE = ["suite=multivariate_intervals", "suite.datasets=[a]", "suite.methods=[b]", "suite.seeds=[0,1]"]


def plant(*names):
    for name in map(Path, names):
        name.parent.mkdir(parents=True, exist_ok=True)
        name.write_text(f"the user's {name}")
    return snapshot()


def snapshot():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.fixture
def suite(monkeypatch):
    monkeypatch.setattr(MultivariateSuite, "run", lambda suite, job: [job | {"rmse": job["seed"]}])
    return SUITE


@pytest.fixture
def stopped(train, untested, stop_after):
    with stop_after("network", 0):
        assert train("method=gaussian", *untested, "output_dir=run") == 143


@pytest.mark.parametrize("name", OF_A_RUN)
def test_a_run_refuses_a_folder_in_which_one_of_its_names_is_taken(train, quick, table, name):
    shutil.copy(table, name)
    before = snapshot()
    assert name in train(*quick, f"dataset.path={name}", "output_dir=.")
    assert snapshot() == before and os.listdir() == [name]


@pytest.mark.parametrize("name", OF_A_SUITE)
def test_so_does_a_suite(train, suite, name):
    before = plant(name)
    assert name in train(*suite, "output_dir=.")
    assert snapshot() == before


def test_a_link_to_nowhere_is_a_file_too(train, quick):
    Path("model.pt").symlink_to("unmounted/model.pt")
    assert "model.pt" in train(*quick, "output_dir=.")
    assert Path("model.pt").is_symlink()


@pytest.mark.parametrize("flags", [[], ["-m"]])
@pytest.mark.parametrize("kind", ["run", "failure", "suite"])
def test_other_files_in_the_folder_stay(train, quick, suite, kind, flags):
    before = plant(*BYSTANDERS, *(OF_A_RUN if flags and kind != "suite" else []))
    overrides = {"run": quick, "failure": [*quick, "dataset.target=mistyped"], "suite": suite}[kind]
    assert (train(*flags, *overrides, "output_dir=.") is None) == (kind != "failure")
    assert before.items() <= snapshot().items()
    if kind == "failure" and not flags:
        assert snapshot() == before
    if kind == "suite":
        assert len(pd.read_json("results.json")) == 2


def test_hydras_own_sweep_folder_is_spared_too(train, quick):
    before = plant("study/multirun.yaml")
    assert train("-m", *quick, "hydra.sweep.dir=study") is None
    assert before.items() <= snapshot().items() and os.listdir() == ["study"]
    assert len(list(Path("study").glob("*/model.pt"))) == 1
    assert len(list(Path("study/sweeps").glob("*/multirun.yaml"))) == 1


def test_resuming_spares_what_the_user_has_put_in_the_folder(train, stopped):
    for name in sorted(set(OF_A_RUN) - {"config.yaml"}):
        path = Path("run", name)
        own = path.read_bytes() if path.exists() else None
        before = plant(path)
        assert name in train("resume=run")
        assert snapshot() == before
        path.unlink()
        if own is not None:
            path.write_bytes(own)
    plant(*(f"run/{name}" for name in BYSTANDERS))
    assert train("resume=run") is None
    assert all(Path("run", name).read_text().startswith("the user's") for name in BYSTANDERS)


@pytest.mark.parametrize("name", ["model.pt", "coefficients.csv", "metrics.json"])
def test_a_file_that_appears_during_the_run_stays(train, quick, monkeypatch, name):
    writing = folders.RunFolder.writing

    def after_the_user(folder, wanted):
        if wanted == name:
            plant(name)
        return writing(folder, wanted)

    with monkeypatch.context() as patch:
        patch.setattr(folders.RunFolder, "writing", after_the_user)
        assert name in train(*quick, "output_dir=.")
    assert Path(name).read_text() == f"the user's {name}"
    Path(name).unlink()
    assert train("resume=.") is None


def test_a_log_that_is_held_open_does_not_stop_the_run(train, untested, monkeypatch, capsys):
    replace = Path.replace

    def as_on_windows(source, target):
        if target == Path("run/logs.csv") and target.exists():
            raise PermissionError(13, "Access is denied")
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", as_on_windows)
    assert train("method=gaussian", *untested, "output_dir=run", "trainer.checkpoint_seconds=0.01") is None
    assert "logs.csv is in use" in capsys.readouterr().err


def test_a_suite_does_not_replace_results_that_were_edited(train, suite):
    assert train(*suite, "output_dir=.") is None
    assert train(*suite, "output_dir=.") is None
    before = plant("results.json")
    assert "results.json" in train(*suite, "output_dir=.")
    assert snapshot() == before


@pytest.mark.parametrize("name", ["comparison.html", "table.csv"])
def test_a_comparison_replaces_only_an_earlier_one(unbroken, name):
    plant("conf/config.yaml", "conf/metrics.json")
    for _ in range(2):
        compare([unbroken[0], "."], name)
    before = plant(name)
    with pytest.raises(InputError, match="not an earlier comparison"):
        compare([unbroken[0]], name)
    assert snapshot() == before


def test_a_folder_of_parts_is_known_by_their_names_and_contents(train, quick):
    def digest(path="parts"):
        return data_digest({"dataset": {"path": path}})

    plant("parts/year=1/0.parquet", "parts/year=2/0.parquet")
    first = digest()
    plant("parts/_SUCCESS", "parts/year=1/.0.parquet.crc")
    assert digest() == digest(shutil.copytree("parts", "moved")) == first
    Path("moved/year=2").rename("moved/year=3")
    Path("parts/year=2/0.parquet").write_text("other rows")
    assert len({first, digest(), digest("moved")}) == 3
    assert "outside it" in train(*quick, "dataset.path=parts", "output_dir=parts/run")
