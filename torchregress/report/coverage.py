"""Checks of the regions. Each maps `Evidence` to a `Finding`."""

from dataclasses import replace

from torchregress import metrics
from torchregress.report.evidence import Evidence
from torchregress.report.findings import LEVEL, Finding, Verdict, failed, passed, skipped
from torchregress.report.slices import slices

NO_REGION = "Without calibration this method has no intervals."


def coverage(evidence: Evidence) -> Finding:
    """Test coverage against the range that chance allows, given the calibration and test rows."""
    if evidence.region is None:
        return skipped(NO_REGION)
    surely, possibly, n = evidence.tally
    low, high = metrics.binomial_interval(surely, n)[0], metrics.binomial_interval(possibly, n)[1]
    held = f"{surely:,}" if surely == possibly else f"{surely:,} to {possibly:,}"
    table = [["", "Rows", "Covered", "95% interval"], ["Regions", f"{n:,}", held, f"{low:.1%} to {high:.1%}"]]
    return replace(_judge_coverage(evidence), table=table)


def _judge_coverage(evidence: Evidence) -> Finding:
    n = evidence.tally[2]
    surely, possibly = (count / n for count in evidence.tally[:2])
    low, high = metrics.coverage_range(evidence.n_calibration, n, evidence.coverage)
    held = f"{possibly:.1%}" if surely == possibly else f"between {surely:.1%} and {possibly:.1%}"
    text = f"The regions hold {held} of {n:,} test targets. Chance alone allows {low:.1%} to {high:.1%}."
    if possibly < low:
        if evidence.n_calibration is None:
            return failed(f"{text} They are not calibrated: train with calibration=auto.")
        return failed(
            f"{text} The test rows seem to differ from the calibration rows: calibrate on rows like them."
        )
    if evidence.censored:
        return passed(f"{text} Censoring hides the exact figure, and leaves regions open-ended.")
    if unbounded := int(evidence.log_volume.isposinf().sum()):
        return Finding(
            Verdict.NOTE, f"{text} {unbounded:,} regions are unbounded, for want of calibration rows."
        )
    if surely > high:
        cause = (
            "Tied targets make them cover more than asked." if evidence.whole or evidence.has_atoms else ""
        )
        return Finding(Verdict.NOTE, f"{text} {cause or 'They are safe, but larger than they need to be.'}")
    return passed(text)


def coverage_by_slice(evidence: Evidence) -> Finding:
    """Whether any slice is covered less than chance allows for so many slices, and by five points or more."""
    if evidence.region is None:
        return skipped(NO_REGION)
    if not (parts := slices(evidence)):
        return skipped("The features offer no slices.")
    usual = min(evidence.coverage, evidence.covered.double().mean().item())
    for part in parts:
        if part.p_value * len(parts) < LEVEL and part.hits / part.rows < usual - 0.05:
            text = f"Coverage is only {part.hits / part.rows:.1%} in {part.rows:,} rows: {part.name}."
            if part.name.startswith("group ") and not evidence.by_group:
                text += " calibration.mondrian=true gives each group its own guarantee."
            return failed(text, "quantile", "mdn", "sls")
    return passed(f"None of {len(parts)} slices falls clearly short, allowing for how many were looked at.")


def out_of_distribution(evidence: Evidence) -> Finding:
    """Whether regions grow when the features are moved away from the data. Nothing promises that they do."""
    if not (ratios := evidence.growth):
        return skipped("It needs bounded regions and numeric features to move.")
    factor, ratio = max(ratios.items())
    text = (
        f"With the features {factor:g} times as far from their mean, regions are {ratio:.2f} times as wide."
    )
    if ratio >= 1.2:
        return passed(f"{text} Coverage there is still not guaranteed.")
    return Finding(
        Verdict.NOTE, f"{text} Their size gives no warning of unfamiliar rows, so heed far_outside."
    )
