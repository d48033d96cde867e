"""Many runs in one table, with means and standard errors."""

import os
import re
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import pandas as pd

from torchregress._utils.errors import InputError
from torchregress._utils.files import atomic
from torchregress.cli.folders import CONFIG, METRICS, RESULTS, read_config, read_json
from torchregress.cli.provenance import choice_name, essence, hardware
from torchregress.methods.config import Spec
from torchregress.report import summarise, write_suite_report
from torchregress.report.findings import with_error
from torchregress.tables import write_batches

Row = dict[str, Any]

_FIGURES = ("coverage", "log_volume", "box_coverage", "box_width", "rmse", "nll", "crps", "fit_seconds")
_CENSORED = ("coverage_at_least", "coverage_at_most")
_SIGNATURE = "<!-- Written by torchregress compare, which may replace it. -->\n"


def compare(folders: Sequence[str | os.PathLike[str]], output: str | os.PathLike[str] | None = None) -> None:
    """Print one table of the finished runs and suites in or under some folders, and write it.

    Runs that differ only in their seed share a line, which is named by the settings that tell it apart.

    Args:
        output: A page with a plot (.html) or the table alone (.csv). It replaces only an earlier comparison.
    """
    path = Path("comparison.html" if output is None else output)
    _check_output(path)
    settings, figures, columns, seen = [], [], list[str](), dict[str, Path]()
    for folder, spec in _finished(folders):
        results, names = _results(folder, spec)
        columns += names
        originals = set()
        for named, seed, own in results:
            # The same seed twice is no second sample, and would shrink the standard errors.
            original = seen.setdefault(str((sorted(named.items()), seed)), folder)
            if original == folder:
                settings.append(named)
                figures.append(own)
            else:
                originals.add(original)
        for original in sorted(originals):
            print(f"Left out what {folder} repeats of {original}: same settings and seed.", file=sys.stderr)
    keys = _distinguishing(settings)
    rows = [
        own | {key: named.get(key, "") for key in keys} for named, own in zip(settings, figures, strict=True)
    ]
    _write(path, rows, keys, shown(rows, columns))


def shown(rows: list[Row], columns: Sequence[str] | None) -> list[str] | None:
    """Those of the columns that have a value in some row."""
    if columns is None:
        return None
    return [name for name in dict.fromkeys(columns) if any(row.get(name) is not None for row in rows)]


def present(rows: list[Row], keys: Sequence[str], columns: Sequence[str] | None) -> None:
    """Print the table of a comparison."""
    summary = summarise(rows, list(keys), columns)
    table = _lines(summary)
    for name in summary.columns.unique(0):
        table[name] = [with_error(mean, error) for mean, error, _ in summary[name].to_numpy()]
    print(table.to_string(index=False))


def _lines(summary: pd.DataFrame) -> pd.DataFrame:
    """The keys of each line of a summary, and its number of runs."""
    runs = summary.xs("count", axis=1, level=1).max(axis=1).to_numpy()
    return summary.index.to_frame(index=False).assign(runs=runs)


def _write(path: Path, rows: list[Row], keys: list[str], columns: list[str] | None) -> None:
    present(rows, keys, columns)
    if path.suffix.lower() == ".csv":
        summary = summarise(rows, keys, columns)
        pairs = [(name, statistic) for name, statistic in summary.columns if statistic != "count"]
        write_batches(
            path, [_lines(summary).assign(**{"_".join(pair): summary[pair].to_numpy() for pair in pairs})]
        )
        print(f"The table is in {path}")
        return
    with atomic(path) as scratch:
        write_suite_report(scratch, rows, keys, columns, "Comparison")
        with scratch.open("a", encoding="utf-8") as file:
            file.write(_SIGNATURE)
    print(f"The table and its plot are in {path}")


def _check_output(path: Path) -> None:
    if path.suffix.lower() not in (".html", ".csv"):
        raise InputError(f"Cannot tell which format output={path} should have. End it in .html or .csv.")
    if os.path.lexists(path) and not (path.is_file() and _is_comparison(path)):
        raise InputError(
            f"{path} exists, and is not an earlier comparison. Choose another name with output=."
        )


def _is_comparison(path: Path) -> bool:
    with path.open(encoding="utf-8", errors="replace") as file:
        if path.suffix.lower() == ".html":
            return file.read().endswith(_SIGNATURE)
        return re.fullmatch(r".+,runs(,([^,]+)_mean,\2_sem)+\n", file.readline()) is not None


def _results(folder: Path, spec: Spec) -> tuple[list[tuple[Row, Any, Row]], list[str]]:
    """The settings, seed and figures of each fit in a folder, and the names of the figures to show."""
    if not spec.get("suite"):
        return [(_settings(spec), spec["seed"], read_json(folder / METRICS))], [*_FIGURES, *_CENSORED]
    rows, shared, record = read_json(folder / RESULTS), _settings(spec, suite=True), spec["provenance"]
    # Earlier releases recorded no keys, which were the columns of text.
    keys = record.get("keys") or [key for key, value in rows[0].items() if isinstance(value, str)]
    columns = record.get("columns") or summarise(rows, keys).columns.unique(0)
    return [({key: row.get(key) for key in keys} | shared, row.get("seed"), row) for row in rows], [*columns]


def _finished(folders: Sequence[str | os.PathLike[str]]) -> list[tuple[Path, Spec]]:
    for folder in folders:
        if not Path(folder).is_dir():
            raise InputError(f"{folder} is not a folder. Give the folders of runs, sweeps or suites.")
    found = {
        path.parent.resolve(): path.parent for each in folders for path in sorted(Path(each).rglob(CONFIG))
    }
    runs = {}
    for run in found.values():
        # Other programs call their files config.yaml too.
        with suppress(InputError):
            runs[run] = read_config(run)
    done = {
        run: spec
        for run, spec in runs.items()
        if (run / (RESULTS if spec.get("suite") else METRICS)).exists()
    }
    if not done:
        raise InputError("Found no finished run. Give the folders of runs, sweeps or suites.")
    for run in sorted(runs.keys() - done.keys()):
        print(f"Left out {run}, which has not finished.", file=sys.stderr)
    return list(done.items())


def _settings(spec: Spec, suite: bool = False) -> Row:
    """A spec as dotted keys, the choices of groups first, and without what repeats of a run may differ in."""
    flat: Row = {}
    # With its path, which names a table better than its digest does.
    kept, code = essence(spec), spec["provenance"].get("code_sha256", "")
    spec = kept | {"dataset": spec["dataset"], "trainer": kept["trainer"] | hardware(spec)}
    if suite:
        spec = {key: spec[key] for key in ("suite", "coverage", "trainer")}
    for key, value in spec.items():
        if isinstance(value, Mapping):
            flat |= {f"{key}.{name}": item for name, item in value.items()}
            if key != "trainer":
                flat[f"{key}.name"] = choice_name(dict(value))
        else:
            flat[key] = value
    names = {key.removesuffix(".name"): flat.pop(key) for key in list(flat) if key.endswith(".name")}
    flat["asked_coverage"] = flat.pop("coverage")
    flat["data_sha256"] = (flat.pop("data_sha256", None) or "")[:8]
    flat["code_sha256"] = code[:8]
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
