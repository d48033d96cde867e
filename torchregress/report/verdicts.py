"""Every check, in the order of the page."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from torchregress.report import checks, coverage, pathologies
from torchregress.report.evidence import Evidence
from torchregress.report.findings import Finding, skipped

FEWEST_ROWS = 25

CHECKS: dict[str, tuple[str, Callable[[Evidence], Finding]]] = {
    "coverage": ("Coverage", coverage.coverage),
    "slices": ("Coverage by slice", coverage.coverage_by_slice),
    "scores": ("Scores against a baseline", checks.scores),
    "reliability": ("Reliability", checks.reliability),
    "pit": ("PIT histogram", checks.pit),
    "residuals": ("Residuals", checks.residuals),
    "collapse": ("Variance collapse", checks.variance_collapse),
    "ood": ("Out of distribution", coverage.out_of_distribution),
    "modes": ("Several modes", pathologies.modes),
    "tails": ("Tails and skew", pathologies.tails),
    "counts": ("Counts and zeros", pathologies.counts),
    "dependence": ("Dependence between targets", pathologies.dependence),
}


def checklist(evidence: Evidence) -> dict[str, Finding]:
    """The finding of each check, under its key in `CHECKS`."""
    findings = {}
    for key, (_, check) in CHECKS.items():
        enough = key == "coverage" or len(evidence.y) >= FEWEST_ROWS
        finding = check(evidence) if enough else skipped(f"It needs {FEWEST_ROWS} test rows or more.")
        findings[key] = replace(finding, methods=_suited(key, finding.methods, evidence))
    return findings


def _suited(key: str, methods: Sequence[str], evidence: Evidence) -> list[str]:
    """The cures that fit these data. A method is never its own cure."""
    if methods and key != "counts" and evidence.law is not None and evidence.law.discrete:
        methods = pathologies.FOR_COUNTS
    if methods and (usable := evidence.usable) is not None:
        methods = [name for name in methods if name in usable] or (usable if evidence.censored else [])
    return [name for name in methods if name != evidence.method]
