"""The few lines that end a run."""

import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

from torchregress.report.findings import Finding, Verdict, best_cure, number, suggestion

_SCORES = {"log_volume": "log-volume", "rmse": "RMSE", "nll": "NLL", "crps": "CRPS", "pinball": "pinball"}


def summary(
    metrics: Mapping[str, Any],
    findings: Mapping[str, Finding] | None = None,
    command: Sequence[str] | None = None,
) -> str:
    """The headline figures of metrics.json, then each problem in the report's findings and one cure.

    Examples:
        >>> print(summary({"n_test": 600, "n_calibration": 210, "coverage": 0.9, "rmse": 1.25}))
        Rows       600 to test, 210 to calibrate
        Coverage   90.0% in the region
        Scores     RMSE 1.25
    """
    scores = [
        f"{label} {number(metrics[key])}" for key, label in _SCORES.items() if metrics.get(key) is not None
    ]
    lines = [
        ("Rows", f"{metrics.get('n_test', 0):,} to test, {metrics.get('n_calibration', 0):,} to calibrate"),
        ("Coverage", _coverage(metrics, "coverage", "in the region") + _allowed(metrics)),
        ("Intervals", _coverage(metrics, "box_coverage", "within them") + _width(metrics)),
        ("", _single_values(metrics)),
        ("Scores", ", ".join(scores)),
        ("Total", _total(metrics)),
    ]
    made = [finding for finding in (findings or {}).values() if finding.verdict is not Verdict.SKIPPED]
    failures = [finding for finding in made if finding.verdict is Verdict.FAIL]
    if made:
        lines.append(("Checks", f"{len(failures) or 'none'} of {len(made)} found a problem"))
    lines += [
        ("", textwrap.fill(f"- {finding.text}", 88, subsequent_indent=" " * 13)) for finding in failures
    ]
    # These explain a coverage above its range, and name a better method for counts and zeros.
    remarks = [each for key, each in (findings or {}).items() if key in ("coverage", "counts")]
    lines += [("Note", _remark(each)) for each in remarks if each.verdict is Verdict.NOTE]
    if cure := best_cure(findings or {}):
        lines.append(("Try", suggestion(cure, command)))
    return "\n".join(f"{label:<11}{text}" for label, text in lines if text)


def _coverage(metrics: Mapping[str, Any], key: str, where: str) -> str:
    if key in metrics:
        return f"{metrics[key]:.1%} {where}"
    if f"{key}_at_least" in metrics:
        return f"{metrics[f'{key}_at_least']:.1%} to {metrics[f'{key}_at_most']:.1%} {where}, given censoring"
    return ""


def _allowed(metrics: Mapping[str, Any]) -> str:
    if "coverage_expected_low" not in metrics:
        return ""
    return (
        f" (chance allows {metrics['coverage_expected_low']:.1%} to {metrics['coverage_expected_high']:.1%})"
    )


def _single_values(metrics: Mapping[str, Any]) -> str:
    if not (share := metrics.get("single_value_share")):
        return ""
    return f"{share:.1%} allow a single value, such as [0, 0], and have no log-volume"


def _total(metrics: Mapping[str, Any]) -> str:
    ratio = metrics.get("predicted_over_actual")
    return "" if ratio is None else f"the predictions add up to {ratio:.1%} of the targets"


def _remark(finding: Finding) -> str:
    methods = " or ".join(f"method={name}" for name in finding.methods)
    text = f"{finding.text} See {methods}." if methods else finding.text
    return textwrap.fill(text, 88, subsequent_indent=" " * 11)


def _width(metrics: Mapping[str, Any]) -> str:
    return "" if metrics.get("box_width") is None else f", mean width {number(metrics['box_width'])}"
