"""The checklist: checks of a model's regions, and of its own predictions before calibration.

Each check maps `Evidence` to a `Finding`.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import torch
from scipy import special, stats
from torch import Tensor

from torchregress import metrics
from torchregress.metrics.conditional import Slices, equal_bins
from torchregress.predictions import Point
from torchregress.report.baseline import baseline_scores, model_scores
from torchregress.report.evidence import Evidence
from torchregress.report.findings import (
    LEVEL,
    Finding,
    Verdict,
    above_zero,
    failed,
    largest,
    number,
    passed,
    skipped,
    too_few,
    too_many,
)
from torchregress.report.pathologies import FOR_COUNTS, FOR_POINT_MASSES, counts, dependence, modes, tails

NO_REGION = "Without calibration this method has no intervals."

SCORES = {"mse": "RMSE", "mae": "MAE", "pinball": "Pinball", "nll": "NLL", "crps": "CRPS"}

FEWEST_ROWS = 25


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
    whole = f"the test {evidence.covers}, worth {n:,} rows" if evidence.covers else f"{n:,} test targets"
    text = f"The regions hold {held} of {whole}. Chance alone allows {low:.1%} to {high:.1%}."
    if possibly < low:
        if evidence.n_calibration is None:
            return failed(f"{text} They are not calibrated: train with calibration=auto.")
        if evidence.updatable:
            return failed(f"{text} The data have drifted, so the model needs its updates: see the backtest.")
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
            if part.is_group and not evidence.by_group:
                text += " calibration.mondrian=true gives each group its own guarantee."
            return failed(text, "quantile", "mdn", "sls")
    return passed(f"None of {len(parts)} slices falls clearly short, allowing for how many were looked at.")


def out_of_distribution(evidence: Evidence) -> Finding:
    """Whether regions grow when the features are moved away from the data. Nothing promises that they do."""
    if evidence.learned:
        return skipped(
            "The backbone reads the inputs itself, so there are no columns to move. "
            "far_outside flags the rows whose learned features are unfamiliar."
        )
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


class Slice(NamedTuple):
    """`p_value` is the chance of so few hits at the level promised, or at that of all rows if it is lower.

    `is_group` says whether the slice is one of the rows' declared groups, which can be calibrated apart.
    """

    name: str
    hits: int
    rows: int
    p_value: float
    is_group: bool


def slices(evidence: Evidence) -> list[Slice]:
    """Groups, fifths by region size and by each feature, and the worst slab: the least likely first."""
    covered, groups, found = evidence.covered, [], []
    if evidence.groups is not None:
        codes = {label: code for code, label in enumerate(dict.fromkeys(evidence.groups))}
        parts = metrics.coverage_by_group(covered, torch.tensor([codes[label] for label in evidence.groups]))
        groups = _named([f"group {label}" for label in codes], parts)
    if len((parts := metrics.coverage_by_size(covered, evidence.log_volume)).labels) > 1:
        found += _numbered("region size", parts)
    for name, column in zip(evidence.features, evidence.x.T, strict=True):
        if len(values := column.unique()) == 2:
            flag = values.tolist() == [0, 1]
            names = [f"not {name}", name] if flag else [f"{name} = {number(value)}" for value in values]
            found += _named(names, metrics.coverage_by_group(covered, column))
        elif len((parts := metrics.coverage_by_size(covered, column)).labels) > 1:
            # A learned feature has no units in which its values would mean anything.
            found += _numbered(name, parts) if evidence.learned else _bounded(name, parts)
    if (slab := metrics.worst_slab_coverage(covered, evidence.x)).rows:
        features = "learned features" if evidence.learned else "the features"
        found.append((f"worst slab of {features}", slab.hits, slab.rows))

    rate = min(evidence.coverage, covered.double().mean().item())
    tested = [
        Slice(name, hits, rows, too_few(hits, rows, rate).item(), is_group)
        for is_group, counted in ((True, groups), (False, found))
        for name, hits, rows in counted
    ]
    return sorted(tested, key=lambda each: each.p_value)


def _numbered(name: str, parts: Slices) -> list[tuple[str, int, int]]:
    return _named([f"{name}, part {i + 1} of {len(parts.rows)}" for i in range(len(parts.rows))], parts)


def _bounded(name: str, parts: Slices) -> list[tuple[str, int, int]]:
    ends = [number(end) for end in parts.labels[:-1]]
    middle = [f"{low} < {name} ≤ {high}" for low, high in pairwise(ends)]
    return _named([f"{name} ≤ {ends[0]}", *middle, f"{name} > {ends[-1]}"], parts)


def _named(names: list[str], parts: Slices) -> list[tuple[str, int, int]]:
    return list(zip(names, parts.hits.tolist(), parts.rows.tolist(), strict=True))


def scores(evidence: Evidence) -> Finding:
    """Paired tests of every score against the stronger baseline, and against ignoring the features."""
    # Unscaled, the target with the largest units would decide alone.
    several = len(evidence.targets) > 1
    unit = evidence.y.std(0).clamp(min=1e-50) if several else 1.0
    if not (own := model_scores(evidence, unit)):
        return skipped("Censored targets can be scored only by the likelihood of one target.")
    rivals = baseline_scores(evidence, unit)
    table = [["Targets standardised" if several else "", *(SCORES[name] for name in own)]]
    for label, rows in ({"This model": own} | rivals).items():
        means = {name: each.mean() ** (0.5 if name == "mse" else 1) for name, each in rows.items()}
        table.append([label, *(number(means.get(name, math.nan)) for name in own)])
    strongest = list(rivals)[-1]
    worse, better = _losses(own, rivals[strongest]), _losses(rivals["Constant"], own)
    rival = f"the {strongest.lower()} baseline"
    if evidence.learned and "Linear" in rivals:
        rival = "a linear fit to its learned features"
    if len(worse) == len(own.keys() & rivals[strongest].keys()):
        finding = failed(f"Every score is worse than that of {rival}.", "gaussian", "mdn")
    elif worse:
        finding = Finding(Verdict.NOTE, f"The model is worse than {rival} by {' and '.join(worse)}.")
    elif not better:
        finding = Finding(Verdict.NOTE, "No score is clearly better than if the features were ignored.")
    else:
        ahead = _losses(rivals[strongest], own)
        lead = f"It clearly beats it by {', '.join(ahead)}." if ahead else "None is clearly better, either."
        finding = passed(f"No score is worse than that of {rival}. {lead}")
    ruled_out = int(own["nll"].isposinf().sum()) if "nll" in own else 0
    if ruled_out:
        text = (
            f"The NLL is infinite, since the model rules out the targets of {ruled_out:,} of "
            f"{len(evidence.y):,} rows. Correct those if they are errors, or else train on rows like them."
        )
        verdict = Verdict.NOTE if finding.verdict is Verdict.PASS else finding.verdict
        finding = replace(finding, verdict=verdict, text=f"{text} {finding.text}")
    return replace(finding, table=table)


def reliability(evidence: Evidence) -> Finding:
    """Whether the model's own intervals or quantiles, before calibration, hold what they claim."""
    if (curve := reliability_curve(evidence)) is None:
        return _no_spread(evidence)
    levels, proportions = curve
    n = len(evidence.y)
    hits, rates = (proportions * n).round(), levels[:, None]
    chance = 2 * torch.minimum(too_few(hits, n, rates), too_many(hits, n, rates)) * proportions.numel()
    differences = (proportions - rates).abs()
    real = (chance < LEVEL) & (differences > 0.2 * (rates * (1 - rates)).sqrt().clamp(min=0.2))
    at, target = divmod(int((differences + real).argmax()), proportions.shape[1])
    held = proportions[at, target]
    claim = "intervals hold" if evidence.law is not None else "quantiles lie above"
    text = f"its {levels[at]:.0%} {claim} {held:.1%} of the values of {evidence.targets[target]}"
    if real.any():
        return failed(f"The model's own uncertainty is off: {text}.", "mdn", "flow")
    return passed(f"The model's own uncertainty is about right. At the widest gap, {text}.")


def pit(evidence: Evidence) -> Finding:
    """Pearson's test that each target's PIT values are uniform."""
    if evidence.law is None:
        return skipped("It needs a method that predicts a whole distribution.")
    n, d = evidence.y.shape
    bins = min(10, n // 5)
    histograms = torch.stack([values.histc(bins, 0, 1) for values in evidence.pit.T])
    chi2, target = largest((histograms - n / bins).square().sum(1) * bins / n)
    if special.chdtrc(bins - 1, chi2) * d < LEVEL and (chi2 - bins + 1) / n > 0.15**2:
        text = f"The histogram of {evidence.targets[target]} is not flat."
        return failed(f"{text} A bowl means too narrow, a hump too wide, and a slope biased.", "mdn", "flow")
    return passed("The targets fall evenly through their distributions. That is necessary, not sufficient.")


def variance_collapse(evidence: Evidence) -> Finding:
    """Whether far too many targets miss the model's own interval, overall or where it is most confident."""
    prediction, y = evidence.quantiles, evidence.y
    if evidence.law is not None:
        rate, missed = 0.1, (evidence.pit - 0.5).abs() > 0.45
    elif prediction is not None and len(prediction.levels) > 1:
        rate, slack = 1 - prediction.levels[-1] + prediction.levels[0], 0.5 * evidence.whole
        missed = (y + slack < prediction.values[:, 0]) | (y - slack > prediction.values[:, -1])
    else:
        return _no_spread(evidence)
    confident = missed.gather(0, evidence.spread.argsort(0)[: len(y) // 5])
    of_targets = f"of the targets miss its own {1 - rate:.0%} interval."
    for part, rows in (("", missed), (" in its most confident fifth", confident)):
        misses, target = largest(rows.sum(0))
        if misses / len(rows) > rate + 0.2 and too_many(misses, len(rows), rate) * 2 * y.shape[1] < LEVEL:
            text = f"The model is far too sure of {evidence.targets[target]}{part}"
            return failed(f"{text}: {misses / len(rows):.0%} {of_targets}", "beta_nll", "student_t")
    return passed(f"The spread has not collapsed: {missed.double().mean():.1%} {of_targets}")


def residuals(evidence: Evidence) -> Finding:
    """Whether the residuals' level or size changes between fifths of the prediction or of a feature."""
    if evidence.law is not None:
        level = evidence.pit
        size = (evidence.pit - 0.5).abs()
        remedies = ("beta_nll", "mdn", "quantile")
    elif evidence.censored:
        return skipped("Censored rows have residuals only under a distribution.")
    else:
        errors, remedies = evidence.residuals, ("gaussian", "beta_nll", "quantile")
        level = errors.clamp(*errors.quantile(errors.new_tensor([0.02, 0.98]), 0))
        size = torch.as_tensor(stats.rankdata((errors - errors.median(0).values).abs(), axis=0))
    if names := _varies_with(level, evidence):
        text = "The residuals of {} trend with {}, so the fit misses some structure."
        return failed(text.format(*names), "beta_nll", "mdn")
    if names := _varies_with(size, evidence):
        return failed("The noise in {} changes with {} more than predicted.".format(*names), *remedies)
    return passed("Neither their level nor their size changes much with the prediction or with any feature.")


def reliability_curve(evidence: Evidence) -> tuple[Tensor, Tensor] | None:
    """Levels, and each target's proportion of rows in the central intervals, or below the quantiles."""
    if evidence.law is not None:
        levels = torch.tensor([0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95], dtype=torch.float64)
        return levels, metrics.calibration_curve((2 * evidence.pit - 1).abs(), levels)
    if evidence.quantiles is None:
        return None
    levels = evidence.y.new_tensor(evidence.quantiles.levels)
    values = evidence.quantiles.values
    y, slack = evidence.y[:, None], 0.5 * evidence.whole
    # A quantile at a tied value is right if its level lies anywhere in the step there.
    below, up_to = (y + slack < values).double().mean(0), (y - slack <= values).double().mean(0)
    return levels, levels[:, None].clamp(below, up_to)


def _losses(one: dict[str, Tensor], other: dict[str, Tensor]) -> list[str]:
    """The scores by which `one` is worse, beyond chance and by 2% (or 0.02 nats) or more."""
    differences = {
        name: (one[name] - other[name]).clamp(-1e150, 1e150)
        for name in SCORES
        if name in one and name in other
    }
    return [
        SCORES[name]
        for name, gap in differences.items()
        if above_zero(gap) < LEVEL and gap.mean() > 0.02 * (1 if name == "nll" else other[name].mean())
    ]


def _no_spread(evidence: Evidence) -> Finding:
    if isinstance(evidence.prediction, Point):
        return skipped("This method predicts a single value, with no spread of its own to check.")
    return skipped("It needs a distribution, or quantiles of targets that are fully seen.")


def _varies_with(values: Tensor, evidence: Evidence) -> tuple[str, str] | None:
    """A target, and a column whose fifths explain over 4% of the variance of its values, beyond chance."""
    tests = [
        _explained(values, equal_bins(column)) for column in torch.cat([evidence.point, evidence.x], 1).T
    ]
    proportions, chances = (torch.stack(each) for each in zip(*tests, strict=True))
    explained, at = largest(proportions.where(chances * 2 * chances.numel() < LEVEL, 0))
    column, target = divmod(at, len(evidence.targets))
    names = [*(f"the predicted {name}" for name in evidence.targets), *evidence.features]
    return (evidence.targets[target], names[column]) if explained > 0.04 else None


def _explained(values: Tensor, bins: Tensor) -> tuple[Tensor, Tensor]:
    """The proportion of each column's variance that lies between the bins, and the F-test's p-value."""
    rows, values = bins.bincount(), values - values.mean(0)
    sums = values.new_zeros(len(rows), values.shape[1]).index_add(0, bins, values)
    explained = ((sums.square() / rows[:, None]).sum(0) / values.square().sum(0)).nan_to_num()
    chance = special.betaincc((len(rows) - 1) / 2, (len(bins) - len(rows)) / 2, explained.numpy())
    return explained, torch.as_tensor(chance).nan_to_num(1)


class Check(NamedTuple):
    """A check of the list, with its title and the number of test rows below which it is skipped."""

    title: str
    run: Callable[[Evidence], Finding]
    fewest_rows: int = FEWEST_ROWS


CHECKS = {
    "coverage": Check("Coverage", coverage, fewest_rows=0),
    "slices": Check("Coverage by slice", coverage_by_slice),
    "scores": Check("Scores against a baseline", scores),
    "reliability": Check("Reliability", reliability),
    "pit": Check("PIT histogram", pit),
    "residuals": Check("Residuals", residuals),
    "collapse": Check("Variance collapse", variance_collapse),
    "ood": Check("Out of distribution", out_of_distribution),
    "modes": Check("Several modes", modes),
    "tails": Check("Tails and skew", tails),
    "counts": Check("Counts and zeros", counts),
    "dependence": Check("Dependence between targets", dependence),
}


def checklist(evidence: Evidence) -> dict[str, Finding]:
    """The finding of each check, under its key in `CHECKS`."""
    findings = {}
    for key, check in CHECKS.items():
        enough = len(evidence.y) >= check.fewest_rows
        finding = (
            check.run(evidence) if enough else skipped(f"It needs {check.fewest_rows} test rows or more.")
        )
        findings[key] = replace(finding, methods=_suited(finding.methods, evidence))
    return findings


def _suited(methods: Sequence[str], evidence: Evidence) -> list[str]:
    """The remedies that fit these data. A method is never its own remedy."""
    if not set(methods) <= set(FOR_COUNTS) and evidence.law is not None and evidence.law.discrete:
        methods = FOR_COUNTS
    if methods and evidence.has_point_masses:
        methods = FOR_POINT_MASSES
    if methods and (usable := evidence.usable) is not None:
        methods = [name for name in methods if name in usable] or (usable if evidence.censored else [])
    return [name for name in methods if name != evidence.method]
