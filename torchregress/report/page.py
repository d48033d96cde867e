"""Self-contained pages: one that says whether to trust a model, and one that compares many runs."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd
from jinja2 import Environment, PackageLoader, StrictUndefined

from torchregress._utils.batches import Batch
from torchregress._utils.errors import InputError, unknown
from torchregress._utils.files import atomic
from torchregress.model import Model
from torchregress.report.checks import CHECKS, checklist
from torchregress.report.evaluation import assess
from torchregress.report.evidence import Evidence
from torchregress.report.findings import Finding, Verdict, best_cure, number, suggestion, with_error
from torchregress.report.plots import (
    embed,
    plot_modes,
    plot_out_of_distribution,
    plot_pit,
    plot_regions,
    plot_reliability,
    plot_residuals,
    plot_slices,
    plot_spread,
    plot_summary,
)
from torchregress.tables import Rows

PLOTS = {
    "slices": plot_slices,
    "reliability": plot_reliability,
    "pit": plot_pit,
    "residuals": plot_residuals,
    "collapse": plot_spread,
    "ood": plot_out_of_distribution,
    "modes": plot_modes,
}

Runs = Sequence[Mapping[str, Any]]

_TEMPLATES = Environment(
    loader=PackageLoader("torchregress.report"), autoescape=True, undefined=StrictUndefined, trim_blocks=True
)


def report_model(
    path: str | os.PathLike[str],
    model: Model,
    test: Rows | Batch,
    command: Sequence[str] | None = None,
    notes: Sequence[str] = (),
) -> tuple[dict[str, Any], dict[str, Finding]]:
    """Evaluate a fitted model and `write_report`, sharing the work.

    Args:
        test: `Rows`, for a `TableModel`, or a batch of features from `Model.embed`.

    Returns:
        The metrics, with the keys of the failed checks under "problems", and the findings.
    """
    evidence, metrics = assess(model, test)
    findings = write_report(path, evidence, metrics, command, notes)
    problems = [key for key, finding in findings.items() if finding.verdict is Verdict.FAIL]
    return metrics | {"problems": ",".join(problems)}, findings


def write_report(
    path: str | os.PathLike[str],
    evidence: Evidence,
    metrics: Mapping[str, Any] | None = None,
    command: Sequence[str] | None = None,
    notes: Sequence[str] = (),
) -> dict[str, Finding]:
    """Work through the checklist, write it as one self-contained page, and return the findings.

    Args:
        metrics: Figures to list at the end.
        command: The words of the command that trained the model, from which remedies are made. Without it
            they are written as calls of `Regressor`.
        notes: Anything else that the reader should know, as plain text.
    """
    findings = checklist(evidence)
    cards = [_card(key, finding, evidence, command) for key, finding in findings.items()]
    targets = evidence.targets if len(evidence.targets) <= 4 else [*evidence.targets[:4], "…"]
    write_page(
        path,
        "model.html",
        title=f"{evidence.method or 'Model'} for {', '.join(targets)}",
        evidence=evidence,
        cards=cards,
        failures=[card for card in cards if card["finding"].verdict is Verdict.FAIL],
        remedy=(remedy := best_cure(findings)) and suggestion(remedy, command, evidence.own_backbone),
        tiles=_tiles(evidence, metrics or {}),
        regions=_regions(evidence),
        figures=[(name, _text(value)) for name, value in (metrics or {}).items()],
        notes=notes,
    )
    return findings


def _card(key: str, finding: Finding, evidence: Evidence, command: Sequence[str] | None) -> dict[str, Any]:
    drawn = key in PLOTS and finding.verdict is not Verdict.SKIPPED
    if key in ("collapse", "residuals"):
        drawn &= not evidence.censored and (key == "residuals" or evidence.law is not None)
    return {
        "key": key,
        "title": CHECKS[key][0],
        "finding": finding,
        "plot": embed(PLOTS[key](evidence)) if drawn else None,
        "command": suggestion(finding.methods[0], command, evidence.own_backbone)
        if finding.methods
        else None,
    }


def _regions(evidence: Evidence) -> str | None:
    n, d = evidence.y.shape
    if evidence.examples is None or (d > 1 and evidence.censored):
        return None
    rows = slice(count := min(n, 40 if d == 1 else 3))
    upper = None if evidence.upper is None else evidence.upper[rows]
    whole = evidence.law is not None and evidence.law.discrete
    region, y = evidence.examples(count), evidence.y[rows]
    return embed(plot_regions(region, y, evidence.targets, upper, whole, evidence.has_point_masses))


def _tiles(evidence: Evidence, metrics: Mapping[str, Any]) -> list[tuple[str, str, str]]:
    """The headline figures, each with its name and a remark."""
    tiles, several = [], len(evidence.targets) > 1
    if evidence.region is not None:
        surely, possibly, n = evidence.tally
        held = f"{surely / n:.1%}" if surely == possibly else f"{surely / n:.0%}–{possibly / n:.0%}"
        tiles.append(
            ("Joint coverage" if several else "Coverage", held, f"{100 * evidence.coverage:g}% asked")
        )
        size = number(evidence.log_volume.median().exp())
        remark = "the median, in the data's units"
        if single := evidence.single_valued.double().mean().item():
            remark = f"the median; {single:.1%} allow a single value"
        if evidence.has_point_masses:
            remark += "; a point mass counts as one step"
        tiles.append(("Region volume" if several else "Region length", size, remark))
    if several and "box_coverage" in metrics:
        tiles.append(("Box coverage", f"{metrics['box_coverage']:.1%}", "all the intervals at once"))
    if not several and metrics.get("rmse") is not None:
        tiles.append(("RMSE", number(metrics["rmse"]), "of the point prediction"))
    calibration = "no calibration"
    if evidence.n_calibration:
        calibration = f"{evidence.n_calibration:,} others calibrated"
        calibration += ", in effect" if evidence.shifted else ""
    return [*tiles, ("Test rows", f"{metrics.get('n_test', len(evidence.y)):,}", calibration)]


def _text(value: Any) -> str:
    return "–" if value is None else number(value) if isinstance(value, float) else str(value)


def summarise(rows: Runs, keys: Sequence[str], columns: Sequence[str] | None = None) -> pd.DataFrame:
    """The `mean`, `sem` and `count` of each column over rows that share their `keys`, in order of appearance.

    By default the columns are all the numeric ones but `seed`. Missing values are left out.

    Examples:
        >>> summary = summarise([{"method": "a", "rmse": 1.0}, {"method": "a", "rmse": 3.0}], ["method"])
        >>> summary.loc["a", "rmse"].tolist()
        [2.0, 1.0, 2.0]
    """
    if not rows or not keys:
        raise InputError("A comparison needs at least one row of results and one key column.")
    frame = pd.DataFrame(rows)
    if columns is None:
        columns = [name for name in frame.select_dtypes(["number", "bool"]) if name not in (*keys, "seed")]
    for name in (*keys, *columns):
        if name not in frame:
            raise unknown("column", name, frame.columns)
    if not columns:
        raise InputError("The rows hold no numeric column to compare.")
    labels = [pd.Series([str(row.get(key, "")) for row in rows], name=key) for key in keys]
    return frame[list(columns)].astype(float).groupby(labels, sort=False).agg(["mean", "sem", "count"])


def write_suite_report(
    path: str | os.PathLike[str],
    rows: Runs,
    keys: Sequence[str],
    columns: Sequence[str] | None = None,
    title: str = "Comparison",
    notes: str = "",
) -> None:
    """Write one self-contained page with the table of `summarise` and its plot.

    Args:
        rows: One flat dict for each run.
        keys: The columns that name a line of the table, such as the data set and the method.
        columns: The figures to show, the six to plot first.
        notes: A paragraph of plain text under the title.
    """
    summary = summarise(rows, keys, columns)
    names = summary.columns.unique(0)
    table = [[*keys, "runs", *names]]
    for labels, (_, line) in zip(summary.index.to_frame().to_numpy(), summary.iterrows(), strict=True):
        cells = [with_error(line[name, "mean"], line[name, "sem"]) for name in names]
        table.append([*labels, number(line[:, "count"].max()), *cells])
    plot = embed(plot_summary(summary))
    write_page(path, "suite.html", title=title, notes=notes, rows=table, keys=len(keys), plot=plot)


def write_page(path: str | os.PathLike[str], template: str, **values: Any) -> None:
    with atomic(path) as scratch:
        scratch.write_text(_TEMPLATES.get_template(template).render(values), "utf-8")
