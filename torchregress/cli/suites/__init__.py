"""Suites: many fits, compared in one table.

A suite is a config and the module of the same name here, which defines `KEYS` (the columns that name a row),
`jobs(spec)` (a list of plain dicts) and `run_job(spec, job)` (a list of flat rows). It may define `COLUMNS`,
the figures to show, and its docstring is the note on its page. Jobs may run in other processes.
"""

import sys
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

from torchregress._utils.errors import InputError
from torchregress.cli.compare import present, shown, suite_name
from torchregress.cli.folders import REPORT, RESULTS, RunFolder, read_json, write_json
from torchregress.cli.jobs import account
from torchregress.cli.provenance import code_digest
from torchregress.cli.train import launch
from torchregress.methods.config import Spec, compose
from torchregress.methods.devices import accelerator, shared
from torchregress.methods.fitting import reproducible
from torchregress.methods.options import lightning_options
from torchregress.report import write_suite_report


def run_suite(spec: Spec, folder: RunFolder, in_sweep: bool = False) -> None:
    """Run the jobs that have no results in `folder` yet, then write results.json and report.html."""
    accelerator(spec["trainer"])
    lightning_options(spec["trainer"])
    if shared(spec["trainer"]):
        raise InputError(
            "A suite is many small fits, which trainer=ddp would only slow down. "
            "Spread them over processes with hydra/launcher=joblib."
        )
    suite = _module(spec)
    jobs = suite.jobs(spec)
    # What other code computed is not reused.
    code = folder.config["provenance"]["code_sha256"] = code_digest(spec)
    paths = [folder.jobs / f"{index}-{code[:10]}.json" for index in range(len(jobs))]
    waiting = [index for index, path in enumerate(paths) if not path.exists()]
    if len(waiting) < len(jobs):
        print(f"Skipped {len(jobs) - len(waiting)} of {len(jobs)} jobs, which had finished.")
    work = partial(_run_job, spec, jobs, paths)
    if in_sweep:
        for index in waiting:
            work(index)
    else:
        launch(work, waiting, folder.jobs)
    if results := [row for path in paths if path.exists() for row in read_json(path)]:
        with folder.writing(RESULTS) as draft:
            write_json(draft, results)
        columns, notes = shown(results, getattr(suite, "COLUMNS", None)), " ".join(suite.__doc__.split())
        with folder.writing(REPORT) as draft:
            write_suite_report(draft, results, suite.KEYS, columns, spec["suite"]["name"], notes)
        present(results, suite.KEYS, columns)
        print(f"The table and its plot are in {folder.path / REPORT}")
    if failed := sum(not path.exists() for path in paths):
        raise InputError(
            f"{failed} of {len(jobs)} jobs failed. Any others have their results in {folder.path}."
        )


def variant(spec: Spec, options: Spec) -> Spec:
    """A job's spec: its own `options`, over the coverage and trainer settings of the suite's run."""
    return compose(trainer_options(spec) | {"coverage": spec["coverage"]} | options)


def trainer_options(spec: Spec) -> Spec:
    """The trainer settings of a suite's run, as options for each of its fits."""
    return {f"trainer.{key}": value for key, value in (spec["trainer"] | {"progress": False}).items()}


def _module(spec: Spec) -> Any:
    return import_module(f"{__name__}.{suite_name(spec)}")


def _run_job(spec: Spec, jobs: list[Spec], paths: list[Path], index: int) -> None:
    label = f"[{index + 1}/{len(jobs)}] " + " ".join(f"{key}={value}" for key, value in jobs[index].items())
    try:
        with reproducible(spec):
            rows = _module(spec).run_job(spec, jobs[index])
    except Exception as error:
        print(f"{label} failed: {account(error)}", file=sys.stderr, flush=True)
        return
    write_json(paths[index], rows)
    if spec["trainer"]["progress"]:
        print(label, flush=True)
