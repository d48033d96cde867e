"""Suites: many fits, compared in one table. `Suite` is the base of ours and of a user's own."""

import hashlib
import json
import sys
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig

from torchregress._utils.configs import CONFIGS
from torchregress._utils.errors import InputError
from torchregress.cli.compare import present, shown
from torchregress.cli.folders import REPORT, RESULTS, RunFolder, read_json, write_json
from torchregress.cli.jobs import account
from torchregress.cli.processes import allow_workers
from torchregress.cli.provenance import choice_name, code_digest, job_name, provenance
from torchregress.cli.suites.base import GridSuite, Job, Suite
from torchregress.cli.suites.contrastive import ContrastiveSuite
from torchregress.cli.suites.known_truth import MultivariateSuite, PathologySuite
from torchregress.cli.suites.simulators import SimulatorSuite
from torchregress.cli.train import launch
from torchregress.methods.config import Spec, TrainerConfig
from torchregress.methods.devices import shared
from torchregress.methods.fitting import reproducible
from torchregress.methods.training import Stages
from torchregress.report import write_suite_report

__all__ = [
    "ContrastiveSuite",
    "GridSuite",
    "MultivariateSuite",
    "PathologySuite",
    "SimulatorSuite",
    "Suite",
    "run_suite",
]


def run_suite(spec: Spec, folder: RunFolder, in_sweep: bool = False) -> None:
    """Run the jobs that have no results in `folder` yet, then write results.json and report.html.

    The suite's `keys` and `columns` go into the folder's provenance, so that `compare` imports nothing.
    """
    settings = TrainerConfig.parse(spec["trainer"])
    if shared(settings):
        raise InputError(
            "A suite is many small fits, which trainer=ddp would only slow down. "
            "Spread them over processes with hydra/launcher=joblib."
        )
    Stages(settings).check()
    suite = Suite.of(spec, _config_dir())
    if not (jobs := list(suite.jobs())) or not all(isinstance(job, dict) for job in jobs):
        raise InputError(
            f"{type(suite).__name__}.jobs must give a list of dicts, at least one, not {jobs!r:.80}."
        )
    record = folder.config["provenance"]
    code = record["code_sha256"] = code_digest(spec)
    paths = [folder.jobs / f"{index}-{_digest(suite, job, code)}.json" for index, job in enumerate(jobs)]
    waiting = [index for index, path in enumerate(paths) if not path.exists()]
    if len(waiting) < len(jobs):
        print(f"Skipped {len(jobs) - len(waiting)} of {len(jobs)} jobs, which had finished.")
    work = partial(_run_job, spec, suite.config_dir, jobs, paths)
    if in_sweep:
        for index in waiting:
            work(index)
    else:
        launch(work, waiting, folder.jobs)
    if results := [row for path in paths if path.exists() for row in read_json(path)]:
        keys, columns = list(suite.keys), shown(results, suite.columns)
        record |= {"keys": keys, "columns": columns}
        folder.save_config()
        with folder.writing(RESULTS) as draft:
            write_json(draft, results)
        with folder.writing(REPORT) as draft:
            write_suite_report(draft, results, keys, columns, choice_name(spec["suite"]), suite.notes)
        present(results, keys, columns)
        print(f"The table and its plot are in {folder.path / REPORT}")
    if failed := sum(not path.exists() for path in paths):
        raise InputError(
            f"{failed} of {len(jobs)} jobs failed. Any others have their results in {folder.path}."
        )


def _config_dir() -> str | None:
    """The folder in which Hydra looks for the user's own configs."""
    own: Any = HydraConfig.get() if HydraConfig.initialized() else None
    folders = [each.path for each in own.runtime.config_sources if each.schema == "file"] if own else []
    return next((each for each in folders if Path(each).resolve() != CONFIGS.resolve()), None)


def _digest(suite: Suite, job: Job, code: str) -> str:
    """What other code, configs or data computed is not reused."""
    names = []
    # A job with bad settings says so when it runs, and leaves the others to finish.
    with suppress(InputError):
        for spec in map(suite.compose, suite.fits(job)):
            names.append(job_name(spec | {"provenance": provenance(spec, [])}))
    return hashlib.sha256(json.dumps([code, job, names], default=str).encode()).hexdigest()[:10]


def _run_job(spec: Spec, config_dir: str | None, jobs: list[Job], paths: list[Path], index: int) -> None:
    allow_workers()
    job = jobs[index]
    label = f"[{index + 1}/{len(jobs)}] " + " ".join(f"{key}={value}" for key, value in job.items())
    try:
        with reproducible(spec["seed"], spec["trainer"]["threads"]):
            rows = Suite.of(spec, config_dir).run(job)
        if not isinstance(rows, list) or not all(isinstance(row, Mapping) for row in rows):
            raise InputError(f"A suite's run must give a list of dicts, not {rows!r:.80}.")
        write_json(paths[index], [{**job, **row} for row in rows])
    except Exception as error:
        print(f"{label} failed: {account(error)}", file=sys.stderr, flush=True)
        return
    if spec["trainer"]["progress"]:
        print(label, flush=True)
