"""The self-contained page that says whether to trust a model."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib.figure import Figure

from torchregress._utils.batches import Batch
from torchregress._utils.files import atomic
from torchregress.model import Model
from torchregress.model.checks import ENTRY_NOTE
from torchregress.report.backtest import Backtest
from torchregress.report.checks import CHECKS, checklist
from torchregress.report.evaluation import assess
from torchregress.report.evidence import Evidence
from torchregress.report.explanation import explanation
from torchregress.report.figures import embed
from torchregress.report.findings import Finding, Verdict, first_remedy, number, suggestion
from torchregress.report.plots import (
    plot_modes,
    plot_out_of_distribution,
    plot_pit,
    plot_reliability,
    plot_residuals,
    plot_slices,
    plot_spread,
)
from torchregress.report.region_plots import plot_regions
from torchregress.tables import Rows


class Plot(NamedTuple):
    """A check's plot, and whether there is anything to draw once the check has been made."""

    draw: Callable[[Evidence], Figure]
    suits: Callable[[Evidence], bool] = lambda evidence: True


PLOTS = {
    "slices": Plot(plot_slices),
    "reliability": Plot(plot_reliability),
    "pit": Plot(plot_pit),
    "residuals": Plot(plot_residuals, lambda evidence: not evidence.censored),
    "collapse": Plot(plot_spread, lambda evidence: not evidence.censored and evidence.law is not None),
    "ood": Plot(plot_out_of_distribution),
    "modes": Plot(plot_modes),
}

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
    if backtest := Backtest.of(model, test):
        evidence.sections, evidence.updatable = [backtest.section(), *evidence.sections], True
        metrics |= backtest.figures()
    evidence.sections = [*evidence.sections, *explanation(model, test)]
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
        remedy=(remedy := first_remedy(findings)) and suggestion(remedy, command, evidence.own_backbone),
        tiles=_tiles(evidence, metrics or {}),
        regions=_regions(evidence),
        sections=[(each, [embed(draw()) for draw in each.plots]) for each in evidence.sections],
        figures=[(name, as_text(value)) for name, value in (metrics or {}).items()],
        notes=list(dict.fromkeys([*notes, *_entry_notes(evidence)])),
    )
    return findings


def _entry_notes(evidence: Evidence) -> list[str]:
    return [ENTRY_NOTE] if evidence.entry is not None and evidence.n_calibration else []


def _card(key: str, finding: Finding, evidence: Evidence, command: Sequence[str] | None) -> dict[str, Any]:
    drawn = key in PLOTS and finding.verdict is not Verdict.SKIPPED and PLOTS[key].suits(evidence)
    return {
        "key": key,
        "title": CHECKS[key].title,
        "finding": finding,
        "plot": embed(PLOTS[key].draw(evidence)) if drawn else None,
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
        calibration += ", in effect" if evidence.shifted or evidence.covers else ""
    return [*tiles, ("Test rows", f"{metrics.get('n_test', len(evidence.y)):,}", calibration)]


def as_text(value: Any) -> str:
    return "–" if value is None else number(value) if isinstance(value, float) else str(value)


def write_page(path: str | os.PathLike[str], template: str, **values: Any) -> None:
    with atomic(path) as scratch:
        scratch.write_text(_TEMPLATES.get_template(template).render(values), "utf-8")
