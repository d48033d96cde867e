"""Many runs in one table, with means and standard errors."""

import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any

from torchregress.errors import InputError, unknown
from torchregress.harness.folders import CONFIG, essence, hardware, read_config, read_json
from torchregress.report import summarise, write_suite_report
from torchregress.report.findings import with_error
from torchregress.spec import Spec, choices

Row = dict[str, Any]

_FIGURES = ("coverage", "log_volume", "box_coverage", "box_width", "rmse", "nll", "crps", "fit_seconds")
_CENSORED = ("coverage_at_least", "coverage_at_most")


def compare(folders: Sequence[str | os.PathLike[str]], output: str | os.PathLike[str] | None = None) -> None:
    """Print one table of the finished runs and suites in or under some folders, and write it with its plot.

    Runs that differ only in their seed share a line, which is named by the settings that tell it apart.
    """
    settings, figures, columns = [], [], list[str]()
    for folder in _finished(folders):
        spec = read_config(folder)
        if spec.get("suite"):
            suite = import_module(f"torchregress.harness.suites.{_suite_name(spec)}")
            rows, shared = read_json(folder / "results.json"), _settings(spec, suite=True)
            settings += [{key: row.get(key) for key in suite.KEYS} | shared for row in rows]
            figures += rows
            columns += (
                getattr(suite, "COLUMNS", None) or summarise(rows, suite.KEYS).columns.unique(0).tolist()
            )
        else:
            settings.append(_settings(spec))
            figures.append(read_json(folder / "metrics.json"))
            columns += [*_FIGURES, *_CENSORED]
    keys = _distinguishing(settings)
    rows = [
        own | {key: named.get(key, "") for key in keys} for named, own in zip(settings, figures, strict=True)
    ]
    present(Path(output or "comparison.html"), rows, keys, list(dict.fromkeys(columns)), "Comparison")


def present(
    path: Path,
    rows: list[Row],
    keys: Sequence[str],
    columns: Sequence[str] | None,
    title: str,
    notes: str = "",
) -> None:
    """Write the page of a comparison, and print its table."""
    if columns is not None:
        columns = [name for name in columns if any(row.get(name) is not None for row in rows)]
    write_suite_report(path, rows, list(keys), columns, title, " ".join((notes or "").split()))
    summary = summarise(rows, list(keys), columns)
    table = summary.index.to_frame(index=False)
    table["runs"] = summary.xs("count", axis=1, level=1).max(axis=1).to_numpy()
    for name in summary.columns.unique(0):
        table[name] = [with_error(mean, error) for mean, error, _ in summary[name].to_numpy()]
    print(table.to_string(index=False), f"The table and its plot are in {path}", sep="\n")


def _finished(folders: Sequence[str | os.PathLike[str]]) -> Iterator[Path]:
    for folder in folders:
        if not Path(folder).is_dir():
            raise InputError(f"{folder} is not a folder. Give the folders of runs, sweeps or suites.")
    found = {
        path.parent.resolve(): path.parent for each in folders for path in sorted(Path(each).rglob(CONFIG))
    }
    runs = [folder for folder in found.values() if folder.name != ".hydra"]
    done = [run for run in runs if (run / "metrics.json").exists() or (run / "results.json").exists()]
    if not done:
        raise InputError("Found no finished run. Give the folders of runs, sweeps or suites.")
    for folder in sorted(set(runs) - set(done)):
        print(f"Left out {folder}, which has not finished.", file=sys.stderr)
    yield from done


def _suite_name(spec: Spec) -> str:
    if (name := spec["suite"]["name"]) not in choices("suite"):
        raise unknown("suite", name, choices("suite"))
    return name


def _settings(spec: Spec, suite: bool = False) -> Row:
    """A spec as dotted keys, the choices of groups first, and without what repeats of a run may differ in."""
    flat: Row = {}
    # With its path, which names a table better than its digest does.
    kept = essence(spec)
    spec = kept | {"dataset": spec["dataset"], "trainer": kept["trainer"] | hardware(spec)}
    if suite:
        spec = {key: spec[key] for key in ("suite", "coverage", "trainer")}
    for key, value in spec.items():
        if isinstance(value, Mapping):
            flat |= {f"{key}.{name}": item for name, item in value.items()}
        else:
            flat[key] = value
    names = {key.removesuffix(".name"): flat.pop(key) for key in list(flat) if key.endswith(".name")}
    flat["asked_coverage"] = flat.pop("coverage")
    flat["data_sha256"] = (flat.pop("data_sha256", None) or "")[:8]
    # A suite's lists say which rows it has, and each row names its own.
    return names | {
        key: value
        for key, value in flat.items()
        if key != "seed" and not (suite and key.startswith("suite.") and isinstance(value, list))
    }


def _distinguishing(settings: list[Row]) -> list[str]:
    """Each setting in turn, if it separates runs that those before it do not."""

    def groups(keys: list[str]) -> int:
        return len({tuple(str(each.get(key)) for key in keys) for each in settings})

    keys = [key for key in ("dataset", "method") if any(key in each for each in settings)]
    for key in dict.fromkeys(key for each in settings for key in each):
        if not keys or groups([*keys, key]) > groups(keys):
            keys.append(key)
    return keys
