import json
import math
import shutil
import sys
from importlib import import_module
from pathlib import Path

import pandas as pd
import pytest
import yaml
from hydra import compose, initialize_config_dir
from scipy import stats

from torchregress._utils.configs import CONFIGS
from torchregress._utils.errors import InputError
from torchregress._utils.internals import hydra_callbacks
from torchregress._utils.registry import register
from torchregress.cli import jobs
from torchregress.cli.compare import compare
from torchregress.cli.folders import read_config, write_json
from torchregress.cli.jobs import objective
from torchregress.cli.provenance import code_digest, job_name
from torchregress.cli.suites import MultivariateSuite

SUITE = [
    "suite=multivariate_intervals",
    "suite.datasets=[synthetic_mv_gaussian]",
    "suite.methods=[gaussian]",
    "suite.seeds=[0,1]",
    "trainer.max_epochs=0",
]


def stamps(root):
    return {path: path.stat().st_mtime_ns for path in Path(root).glob("*/model.pt")}


def test_a_failing_job_costs_no_other_and_finished_jobs_are_skipped(train, untested, capsys):
    sweep = ["-m", "method=poisson,gaussian", *untested, "output_dir=sweep"]
    assert "Not every job" in train(*sweep, "seed=0")
    assert "method=poisson needs" in next(Path("sweep").glob("poisson*/error.txt")).read_text()
    assert len(before := stamps("sweep")) == 1
    assert "Traceback" not in capsys.readouterr().err
    train(*sweep, "seed=1,0")
    assert len(after := stamps("sweep")) == 2 and before.items() <= after.items()
    assert capsys.readouterr().out.count("Skipped") == 1


def test_a_job_returns_its_objective_even_when_skipped(unbroken):
    spec = read_config(unbroken[0])
    spec["provenance"]["code_sha256"] = code_digest(spec)
    Path(job_name(spec)).symlink_to(unbroken[0])
    metrics = json.loads((unbroken[0] / "metrics.json").read_text())
    for name in ("log_volume", "rmse"):
        assert jobs.swept(spec | {"objective": name}, [], Path()) == metrics[name]
    with pytest.raises(InputError, match="Did you mean 'rmse'"):
        jobs.swept(spec | {"objective": "rsme"}, [], Path())


def test_an_objective_is_never_nan():
    open_ended = {"log_volume": None, "crps": math.nan, "nll": 1.5}
    assert objective(None, open_ended | {"coverage_at_least": 0.9}, "minimize") == 1.5
    assert objective(None, open_ended, "minimize") == math.inf
    assert objective("crps", open_ended, "maximize") == -math.inf
    with pytest.raises(InputError, match="lacks its objective"):
        objective(None, {"n_test": 0}, "minimize")


def test_a_sweep_does_again_what_an_edited_loss_computed(train, quick, monkeypatch, capsys):
    source = "from torchregress.losses import MSELoss\n\nclass EditedLoss(MSELoss):\n    scale = {}\n"
    Path("edited_loss.py").write_text(source.format(1))
    monkeypatch.syspath_prepend(Path.cwd())
    register(import_module("edited_loss").EditedLoss)
    sweep, verbs = ["-m", *quick, "method.loss=EditedLoss", "output_dir=sweep"], []
    try:
        for scale in (1, 1, 2):
            Path("edited_loss.py").write_text(source.format(scale))
            assert train(*sweep) is None
            verbs.append(capsys.readouterr().out.split()[0])
    finally:
        del sys.modules["edited_loss"]
    assert verbs == ["Finished", "Skipped", "Finished"]


def test_a_slurm_job_is_requeued_at_its_time_limit_unless_the_user_objects():
    pytest.importorskip("hydra_plugins.hydra_submitit_launcher")
    for overrides, requeued in (([], True), (["hydra.launcher.max_num_timeout=0"], False)):
        with initialize_config_dir(str(CONFIGS), version_base="1.3"):
            config = compose("train", ["hydra/launcher=submitit_slurm", *overrides], return_hydra_config=True)
        hydra_callbacks(config).on_multirun_start(config)
        assert (config.hydra.launcher.max_num_timeout > 0) == requeued


def test_ddp_is_refused_in_a_sweep(train, capsys):
    assert train("-m", "trainer=ddp", "seed=0,1")
    assert "cannot be part of a sweep" in capsys.readouterr().err


def test_submitit_runs_a_sweep_locally(train, untested, capsys):
    pytest.importorskip("hydra_plugins.hydra_submitit_launcher")
    assert train("-m", "hydra/launcher=submitit_local", "method=gaussian", *untested) is None
    assert len(stamps("multirun")) == 1
    printed = capsys.readouterr().out
    assert "multirun" in printed and "method=gaussian" in printed


def test_joblib_runs_sweeps_and_suites(train, untested, launcher):
    assert "Not every job" in train(*launcher, "method=poisson,gaussian,huber", *untested)
    assert len(stamps("multirun")) == 2
    assert train(*launcher, *SUITE, "output_dir=spread") is None
    assert train(*SUITE, "output_dir=alone") is None
    spread, alone = (json.loads(Path(name, "results.json").read_text()) for name in ("spread", "alone"))
    assert [row["log_volume"] for row in spread] == [row["log_volume"] for row in alone]


def test_a_suite_keeps_what_finished_and_retries_the_rest(train, monkeypatch, capsys):
    seeds = []

    def flaky(suite, job):
        seeds.append(job["seed"])
        return [job | {"coverage": 1 / (len(seeds) - 1), "log_volume": math.inf}]

    monkeypatch.setattr(MultivariateSuite, "run", flaky)
    assert "1 of 2 jobs failed" in train("-m", *SUITE)
    (folder,) = Path("multirun").iterdir()
    assert [row["seed"] for row in json.loads((folder / "results.json").read_text())] == [1]
    assert "ZeroDivisionError" in capsys.readouterr().err
    assert train("-m", *SUITE) is None
    assert seeds == [0, 1, 0] and "0.75 ± 0.25" in capsys.readouterr().out
    assert "earlier run" in train(*SUITE, "coverage=0.5", f"output_dir={folder}")
    compare([folder])
    assert "0.75 ± 0.25" in capsys.readouterr().out


def test_compare_groups_seeds_and_names_what_differs(unbroken, capsys):
    spec, errors = read_config(unbroken[0]), {0.01: [1.0, 2.0, 6.0], 0.02: [3.0, 5.0], 0.03: [None]}
    for rate, values in errors.items():
        for seed, value in enumerate(values):
            (folder := Path("runs", f"{rate}-{seed}")).mkdir(parents=True)
            own = spec | {"seed": seed, "trainer": spec["trainer"] | {"learning_rate": rate}}
            (folder / "config.yaml").write_text(yaml.safe_dump(own))
            if value is not None:
                write_json(folder / "metrics.json", {"rmse": value})
    shutil.copytree("runs/0.01-2", "runs/copy")
    compare(["runs", "runs/0.01-0"], "page.html")
    printed = capsys.readouterr()
    header, first, second, _ = printed.out.splitlines()
    assert header.split() == ["dataset", "method", "trainer.learning_rate", "runs", "rmse"]
    assert first.split()[2:] == ["0.01", "3", "3.0", "±", f"{stats.sem(errors[0.01]):.2g}"]
    assert second.split()[2:4] == ["0.02", "2"]
    assert "0.03-0" in printed.err and "data:image" in Path("page.html").read_text()
    assert "copy repeats" in printed.err
    compare(["runs"], "table.csv")
    table = pd.read_csv("table.csv")
    assert table["runs"].tolist() == [3, 2] and table["rmse_mean"].tolist() == [3, 4]
    assert table["rmse_sem"].tolist() == pytest.approx([stats.sem(errors[rate]) for rate in (0.01, 0.02)])
    with pytest.raises(InputError, match=r"\.md or \.tex"):
        compare(["runs"], "table.xlsx")
    with pytest.raises(InputError, match="no finished run"):
        compare(["runs/0.03-0"])
