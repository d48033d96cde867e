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

from torchregress.errors import InputError
from torchregress.harness.comparison import present
from torchregress.harness.folders import read_json, write_json
from torchregress.harness.jobs import account
from torchregress.harness.launching import launch
from torchregress.methods.devices import accelerator, shared
from torchregress.methods.fitting import reproducible
from torchregress.spec import Spec, compose


def run_suite(spec: Spec, folder: Path, in_sweep: bool = False) -> None:
    """Run the jobs that have no results in `folder` yet, then write results.json and report.html."""
    accelerator(spec["trainer"])
    if shared(spec["trainer"]):
        raise InputError(
            "A suite is many small fits, which trainer=ddp would only slow down. "
            "Spread them over processes with hydra/launcher=joblib."
        )
    suite = _module(spec)
    jobs = suite.jobs(spec)
    paths = [folder / "jobs" / f"{index}.json" for index in range(len(jobs))]
    waiting = [index for index, path in enumerate(paths) if not path.exists()]
    if len(waiting) < len(jobs):
        print(f"Skipped {len(jobs) - len(waiting)} of {len(jobs)} jobs, which had finished.")
    work = partial(_run_job, spec, jobs, paths)
    if in_sweep:
        for index in waiting:
            work(index)
    else:
        launch(work, waiting, folder)
    if results := [row for path in paths if path.exists() for row in read_json(path)]:
        write_json(folder / "results.json", results)
        columns = getattr(suite, "COLUMNS", None)
        present(folder / "report.html", results, suite.KEYS, columns, spec["suite"]["name"], suite.__doc__)
    if failed := sum(not path.exists() for path in paths):
        raise InputError(f"{failed} of {len(jobs)} jobs failed. Any others have their results in {folder}.")


def variant(spec: Spec, options: Spec) -> Spec:
    """A job's spec: its own `options`, over the coverage and trainer settings of the suite's run."""
    trainer = {f"trainer.{key}": value for key, value in spec["trainer"].items()}
    return compose(trainer | {"trainer.progress": False, "coverage": spec["coverage"]} | options)


def _module(spec: Spec) -> Any:
    return import_module(f"{__name__}.{spec['suite']['name']}")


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
