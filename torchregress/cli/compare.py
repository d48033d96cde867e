"""Many runs in one table, with means and standard errors."""

import os
import re
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from torchregress._utils.errors import InputError, require_known
from torchregress._utils.files import atomic
from torchregress.cli.folders import CONFIG, METRICS, RESULTS, read_config, read_json
from torchregress.cli.provenance import choice_name, essence, hardware, table_of
from torchregress.methods.config import Spec
from torchregress.report import summarise, write_suite_report
from torchregress.report.comparison import as_text
from torchregress.report.typesetting import latex, markdown
from torchregress.tables import write_batches

Row = dict[str, Any]

_FIGURES = ("coverage", "log_volume", "box_coverage", "box_width", "rmse", "nll", "crps", "fit_seconds")
_CENSORED = ("coverage_at_least", "coverage_at_most")
_VALIDATED = ("cv_coverage", "cv_rmse", "cv_nll")
_SIGNATURE = "Written by torchregress compare, which may replace it."
_SIGNATURES = {
    ".html": f"<!-- {_SIGNATURE} -->\n",
    ".md": f"<!-- {_SIGNATURE} -->\n",
    ".tex": f"% {_SIGNATURE}\n",
}
_TYPESETTERS = {".md": markdown, ".tex": latex}
_DIFFERENCE = "_diff"
_OF_THE_MODEL = re.compile(
    r"method|backbone|constraint|calibration|effort|point|code_|trainer\.(?!test_fraction|cv)"
)


class Fit(NamedTuple):
    """One run, or one row of a suite."""

    settings: Row
    seed: Any
    figures: Row


def compare(
    folders: Sequence[str | os.PathLike[str]],
    output: str | os.PathLike[str] | None = None,
    columns: Sequence[str] | None = None,
    baseline: str | None = None,
) -> None:
    """Print one table of the finished runs and suites in or under some folders, and write it.

    Runs that differ only in their seed share a line, which is named by the settings that tell it apart.

    Args:
        output: A page with a plot (.html), or the table alone (.csv, .md or .tex). It replaces only an
            earlier comparison.
        columns: The figures to show, in place of the usual ones.
        baseline: A method, or "setting=value". Each figure then gets a column of its differences from the
            baseline's run on the same data with the same seed.
    """
    path = Path("comparison.html" if output is None else output)
    _check_output(path)
    fits, usual, seen = list[Fit](), list[str](), dict[str, Path]()
    for folder, spec in _finished(folders):
        results, names = _results(folder, spec)
        usual += names
        originals = set()
        for fit in results:
            # The same seed twice is no second sample, and would shrink the standard errors.
            original = seen.setdefault(str((sorted(fit.settings.items()), fit.seed)), folder)
            if original == folder:
                fits.append(fit)
            else:
                originals.add(original)
        for original in sorted(originals):
            print(f"Left out what {folder} repeats of {original}: same settings and seed.", file=sys.stderr)
    keys = _distinguishing([fit.settings for fit in fits])
    rows = [fit.figures | {key: fit.settings.get(key, "") for key in keys} for fit in fits]
    if columns:
        known = {name for row in rows for name, value in row.items() if isinstance(value, int | float)}
        require_known("column", columns, known - set(keys))
    names = list(dict.fromkeys(columns)) if columns else shown(rows, usual) or []
    if baseline is not None:
        for row, partner in zip(rows, _partners(fits, keys, baseline), strict=True):
            row |= {name + _DIFFERENCE: _difference(row.get(name), partner.get(name)) for name in names}
        names = [name + suffix for name in names for suffix in ("", _DIFFERENCE)]
    _write(path, rows, keys, names)


def _partners(fits: list[Fit], keys: list[str], baseline: str) -> list[Row]:
    """The figures of the baseline's run that each is paired with. They are empty where there is none."""
    setting, equals, value = baseline.partition("=")
    if not equals:
        setting, value = next((key for key in keys if key.lower() == "method"), "method"), baseline
    require_known("setting that tells these runs apart,", [setting], keys)
    require_known(f"baseline {setting}", [value], {str(fit.settings.get(setting)) for fit in fits})
    others = [key for key in keys if key != setting]

    def differences(one: Fit, other: Fit) -> list[str]:
        return [key for key in others if str(one.settings.get(key)) != str(other.settings.get(key))]

    references = [fit for fit in fits if str(fit.settings.get(setting)) == value]
    partners, unpaired = [], 0
    for fit in fits:
        same_seed = [each for each in references if each.seed == fit.seed]
        # A setting of the model alone, which the baseline may lack, leaves the test rows the same.
        found = [each for each in same_seed if not differences(fit, each)] or [
            each for each in same_seed if all(map(_OF_THE_MODEL.match, differences(fit, each)))
        ]
        unpaired += len(found) != 1
        partners.append(found[0].figures if len(found) == 1 and found[0] is not fit else {})
    if unpaired:
        message = (
            f"{unpaired} runs have no one run of the baseline with their data and seed, so no difference."
        )
        print(message, file=sys.stderr)
    return partners


def _difference(one: float | None, other: float | None) -> float | None:
    return None if one is None or other is None else one - other


def shown(rows: list[Row], columns: Sequence[str] | None) -> list[str] | None:
    """Those of the columns that have a value in some row."""
    if columns is None:
        return None
    return [name for name in dict.fromkeys(columns) if any(row.get(name) is not None for row in rows)]


def present(rows: list[Row], keys: Sequence[str], columns: Sequence[str] | None) -> None:
    """Print the table of a comparison."""
    header, *lines = as_text(summarise(rows, list(keys), columns))
    print(pd.DataFrame(lines, columns=header).to_string(index=False))


def _lines(summary: pd.DataFrame) -> pd.DataFrame:
    """The keys of each line of a summary, and its number of runs."""
    runs = summary.xs("count", axis=1, level=1).max(axis=1).to_numpy()
    return summary.index.to_frame(index=False).assign(runs=runs)


def _write(path: Path, rows: list[Row], keys: list[str], columns: list[str]) -> None:
    present(rows, keys, columns)
    summary, suffix = summarise(rows, keys, columns), path.suffix.lower()
    if suffix == ".csv":
        pairs = [(name, statistic) for name, statistic in summary.columns if statistic != "count"]
        write_batches(
            path, [_lines(summary).assign(**{"_".join(pair): summary[pair].to_numpy() for pair in pairs})]
        )
    else:
        with atomic(path) as scratch:
            if suffix == ".html":
                write_suite_report(scratch, rows, keys, columns, "Comparison")
            else:
                scratch.write_text(_TYPESETTERS[suffix](as_text(summary), len(keys)) + "\n\n", "utf-8")
            with scratch.open("a", encoding="utf-8") as file:
                file.write(_SIGNATURES[suffix])
    print(f"The table {'and its plot are' if suffix == '.html' else 'is'} in {path}")


def _check_output(path: Path) -> None:
    if path.suffix.lower() not in (*_SIGNATURES, ".csv"):
        raise InputError(
            f"Cannot tell which format output={path} should have. End it in .html, .csv, .md or .tex."
        )
    if os.path.lexists(path) and not (path.is_file() and _is_comparison(path)):
        raise InputError(
            f"{path} exists, and is not an earlier comparison. Choose another name with output=."
        )


def _is_comparison(path: Path) -> bool:
    """Whether the file is a comparison and nothing else. A paper may well end in a pasted table."""
    text, suffix = path.read_text("utf-8", errors="replace"), path.suffix.lower()
    if suffix == ".csv":
        return re.match(r".+,runs(,([^,\n]+)_mean,\2_sem)+\n", text) is not None
    alone = suffix == ".html" or (text.startswith(("| ", r"\begin{tabular}")) and text.count("\n\n") == 1)
    return alone and text.endswith(_SIGNATURES[suffix])


def _results(folder: Path, spec: Spec) -> tuple[list[Fit], list[str]]:
    """Each fit in a folder, and the names of the figures to show."""
    if not spec.get("suite"):
        return [Fit(_settings(spec), spec["seed"], read_json(folder / METRICS))], [
            *_FIGURES,
            *_CENSORED,
            *_VALIDATED,
        ]
    rows, shared, record = read_json(folder / RESULTS), _settings(spec, suite=True), spec["provenance"]
    # Earlier releases recorded no keys, which were the columns of text.
    keys = record.get("keys") or [key for key, value in rows[0].items() if isinstance(value, str)]
    columns = record.get("columns") or summarise(rows, keys).columns.unique(0)
    return [Fit({key: row.get(key) for key in keys} | shared, row.get("seed"), row) for row in rows], [
        *columns
    ]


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
    if not suite and (table := table_of(spec)):
        names["dataset"] = table.stem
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
