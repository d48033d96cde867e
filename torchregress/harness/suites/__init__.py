"""Suites: many fits, compared in one table.

A suite is a config and the module of the same name here, which defines `KEYS` (the columns that name a row),
`jobs(spec)` (a list of plain dicts) and `run_job(spec, job)` (a list of flat rows).
"""

from importlib import import_module

from torchregress.harness.folders import run_folder, write_config, write_json
from torchregress.spec import Spec, compose


def run_suite(spec: Spec) -> None:
    """Run every job, and write results.json and report.html."""
    folder, suite = run_folder(spec), import_module(f"{__name__}.{spec['suite']['name']}")
    results = [row for job in suite.jobs(spec) for row in suite.run_job(spec, job)]
    write_config(folder, spec)
    write_json(folder / "results.json", results)


def variant(spec: Spec, options: Spec) -> Spec:
    """A job's spec: its own `options`, over the coverage and trainer settings of the suite's run."""
    trainer = {f"trainer.{key}": value for key, value in spec["trainer"].items()}
    return compose(trainer | {"trainer.progress": False, "coverage": spec["coverage"]} | options)
