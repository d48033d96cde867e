import json
import math
from pathlib import Path

import pytest
import yaml
from scipy import stats

from torchregress.errors import InputError
from torchregress.harness import jobs
from torchregress.harness.comparison import compare
from torchregress.harness.folders import read_config, write_json
from torchregress.harness.suites import multivariate_intervals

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
    Path(jobs.folders.job_name(spec)).symlink_to(unbroken[0])
    metrics = json.loads((unbroken[0] / "metrics.json").read_text())
    for name in ("log_volume", "rmse"):
        assert jobs.swept(spec | {"objective": name}, [], Path()) == metrics[name]
    assert math.isnan(jobs.swept(spec | {"objective": "absent"}, [], Path()))


def test_ddp_is_refused_in_a_sweep(train, capsys):
    assert train("-m", "trainer=ddp", "seed=0,1")
    assert "cannot be part of a sweep" in capsys.readouterr().err


def test_submitit_runs_a_sweep_locally(train, untested):
    pytest.importorskip("hydra_plugins.hydra_submitit_launcher")
    assert train("-m", "hydra/launcher=submitit_local", "method=gaussian", *untested) is None
    assert len(stamps("multirun")) == 1


def test_joblib_runs_sweeps_and_suites(train, untested):
    pytest.importorskip("hydra_plugins.hydra_joblib_launcher")
    launcher = ["-m", "hydra/launcher=joblib", "hydra.launcher.n_jobs=2"]
    assert "Not every job" in train(*launcher, "method=poisson,gaussian,huber", *untested)
    assert len(stamps("multirun")) == 2
    assert train(*launcher, *SUITE, "output_dir=spread") is None
    assert train(*SUITE, "output_dir=alone") is None
    spread, alone = (json.loads(Path(name, "results.json").read_text()) for name in ("spread", "alone"))
    assert [row["log_volume"] for row in spread] == [row["log_volume"] for row in alone]


def test_a_suite_keeps_what_finished_and_retries_the_rest(train, monkeypatch, capsys):
    seeds = []

    def flaky(spec, job):
        seeds.append(job["seed"])
        return [job | {"coverage": 1 / (len(seeds) - 1), "log_volume": math.inf}]

    monkeypatch.setattr(multivariate_intervals, "run_job", flaky)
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
    compare(["runs", "runs/0.01-0"], "page.html")
    printed = capsys.readouterr()
    header, first, second, _ = printed.out.splitlines()
    assert header.split() == ["dataset", "method", "trainer.learning_rate", "runs", "rmse"]
    assert first.split()[2:] == ["0.01", "3", "3.0", "±", f"{stats.sem(errors[0.01]):.2g}"]
    assert second.split()[2:4] == ["0.02", "2"]
    assert "0.03-0" in printed.err and "data:image" in Path("page.html").read_text()
    with pytest.raises(InputError, match="no finished run"):
        compare(["runs/0.03-0"])
