"""Every check, in the order of the page."""

from collections.abc import Callable
from dataclasses import replace

from torchregress.report import checks, pathologies
from torchregress.report.evidence import Evidence
from torchregress.report.findings import Finding, skipped

FEWEST_ROWS = 25

CHECKS: dict[str, tuple[str, Callable[[Evidence], Finding]]] = {
    "coverage": ("Coverage", checks.coverage),
    "slices": ("Coverage by slice", checks.coverage_by_slice),
    "scores": ("Scores against a baseline", checks.scores),
    "reliability": ("Reliability", checks.reliability),
    "pit": ("PIT histogram", checks.pit),
    "residuals": ("Residuals", checks.residuals),
    "collapse": ("Variance collapse", checks.variance_collapse),
    "ood": ("Out of distribution", checks.out_of_distribution),
    "modes": ("Several modes", pathologies.modes),
    "tails": ("Tails and skew", pathologies.tails),
    "counts": ("Counts and zeros", pathologies.counts),
    "dependence": ("Dependence between targets", pathologies.dependence),
}


def checklist(evidence: Evidence) -> dict[str, Finding]:
    """The finding of each check, under its key in `CHECKS`. A method is never suggested as its own cure."""
    findings = {}
    for key, (_, check) in CHECKS.items():
        if key != "coverage" and len(evidence.y) < FEWEST_ROWS:
            findings[key] = skipped(f"It needs {FEWEST_ROWS} test rows or more.")
        else:
            finding = check(evidence)
            findings[key] = replace(
                finding, methods=[name for name in finding.methods if name != evidence.method]
            )
    return findings
