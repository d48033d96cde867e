"""The checklist for a model's uncertainty. Each check maps `Evidence` to a `Finding`."""

import math
from dataclasses import replace

import torch
from scipy import special, stats
from torch import Tensor

from torchregress import metrics
from torchregress.metrics.conditional import equal_bins
from torchregress.predictions import Point, Quantiles
from torchregress.report.baseline import baseline_scores, model_scores
from torchregress.report.evidence import Evidence
from torchregress.report.findings import (
    LEVEL,
    Finding,
    Verdict,
    above_zero,
    failed,
    number,
    passed,
    skipped,
    too_few,
    too_many,
)
from torchregress.report.slices import slices

SCORES = {"mse": "RMSE", "mae": "MAE", "pinball": "Pinball", "nll": "NLL", "crps": "CRPS"}
NO_REGION = "Without calibration this method has no intervals."
NO_SPREAD = "This method predicts a single value, with no spread of its own to check."


def coverage(evidence: Evidence) -> Finding:
    """Test coverage against the range that chance allows, given the calibration and test rows."""
    if evidence.region is None:
        return skipped(NO_REGION)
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


def scores(evidence: Evidence) -> Finding:
    """Paired tests of every score against the stronger baseline, and against ignoring the features."""
    if not (own := model_scores(evidence)):
        return skipped("Censored targets can be scored only by the likelihood of one target.")
    rivals = baseline_scores(evidence)
    table = [["", *(SCORES[name] for name in own)]]
    for label, rows in ({"This model": own} | rivals).items():
        means = {name: each.mean() ** (0.5 if name == "mse" else 1) for name, each in rows.items()}
        table.append([label, *(number(means.get(name, math.nan)) for name in own)])
    strongest = list(rivals)[-1]
    worse, better = _losses(own, rivals[strongest]), _losses(rivals["Constant"], own)
    rival = f"the {strongest.lower()} baseline"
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
    return replace(finding, table=table)


def reliability(evidence: Evidence) -> Finding:
    """Whether the model's own intervals or quantiles, before calibration, hold what they claim."""
    if (curve := reliability_curve(evidence)) is None:
        return skipped(
            NO_SPREAD if isinstance(evidence.prediction, Point) else "It needs a law or plain quantiles."
        )
    (levels, shares), n = curve, len(evidence.y)
    hits, rates = (shares * n).round(), levels[:, None]
    chance = 2 * torch.minimum(too_few(hits, n, rates), too_many(hits, n, rates)) * shares.numel()
    gaps = (shares - rates).abs()
    real = (chance < LEVEL) & (gaps > 0.2 * (rates * (1 - rates)).sqrt().clamp(min=0.2))
    at, target = divmod(int((gaps + real).argmax()), shares.shape[1])
    claim = "intervals hold" if evidence.law is not None else "quantiles lie above"
    text = (
        f"its {levels[at]:.0%} {claim} {shares[at, target]:.1%} of the values of {evidence.targets[target]}"
    )
    if real.any():
        return failed(f"The model's own uncertainty is off: {text}.", *_flexible(evidence))
    return passed(f"The model's own uncertainty is about right. At the widest gap, {text}.")


def pit(evidence: Evidence) -> Finding:
    """Pearson's test that each target's PIT values are uniform."""
    if evidence.law is None:
        return skipped("It needs a method that predicts a whole distribution.")
    n, d = evidence.y.shape
    bins = min(10, n // 5)
    chi2 = torch.stack(
        [(values.histc(bins, 0, 1) - n / bins).square().sum() * bins / n for values in evidence.pit.T]
    )
    if special.chdtrc(bins - 1, chi2.max().item()) * d < LEVEL and (chi2.max() - bins + 1) / n > 0.15**2:
        text = f"The histogram of {evidence.targets[chi2.argmax()]} is not flat, so its distribution has the wrong"
        return failed(
            f"{text} shape. A bowl means too narrow, a hump too wide, and a slope biased.",
            *_flexible(evidence),
        )
    return passed(
        "The targets fall evenly through their predicted distributions. That is necessary, not sufficient."
    )


def variance_collapse(evidence: Evidence) -> Finding:
    """Whether far too many targets miss the model's own interval, in all rows or in its most confident fifth."""
    if evidence.law is not None:
        rate, missed = 0.1, (evidence.pit - 0.5).abs() > 0.45
    elif (
        isinstance(quantiles := evidence.prediction, Quantiles)
        and _plain(evidence)
        and len(quantiles.levels) > 1
    ):
        rate = 1 - quantiles.levels[-1] + quantiles.levels[0]
        missed = (evidence.y < quantiles.values[:, 0]) | (evidence.y > quantiles.values[:, -1])
    else:
        return skipped(
            NO_SPREAD if isinstance(evidence.prediction, Point) else "It needs a law or plain quantiles."
        )
    confident = missed.gather(0, evidence.spread.argsort(0)[: len(missed) // 5])
    for part, rows in (("", missed), (" in its most confident fifth", confident)):
        misses, target = rows.sum(0).max(0)
        if misses / len(rows) > rate + 0.2 and too_many(misses, len(rows), rate) * 2 * rows.shape[1] < LEVEL:
            text = f"The model is far too sure of {evidence.targets[target]}{part}: {misses / len(rows):.0%} of the"
            cures = (
                ("negative_binomial",) if evidence.whole and evidence.has_atoms else ("beta_nll", "student_t")
            )
            return failed(f"{text} targets miss its own {1 - rate:.0%} interval.", *cures)
    return passed(
        f"The spread has not collapsed: {missed.double().mean():.1%} of targets miss its own {1 - rate:.0%} interval."
    )


def residuals(evidence: Evidence) -> Finding:
    """Whether the residuals' level or size changes between fifths of the prediction or of a feature."""
    if evidence.law is not None:
        level, size = evidence.pit, (evidence.pit - 0.5).abs()
    elif evidence.censored:
        return skipped("Censored rows have residuals only under a law.")
    else:
        errors = evidence.residuals
        level = errors.clamp(*errors.quantile(errors.new_tensor([0.02, 0.98]), 0))
        size = torch.as_tensor(stats.rankdata((errors - errors.median(0).values).abs(), axis=0))
    names = [*(f"the predicted {name}" for name in evidence.targets), *evidence.features]
    bins = [equal_bins(column) for column in torch.cat([evidence.point, evidence.x], 1).T]
    for values, text, cures in (
        (level, "The residuals of {} trend with {}, so the fit misses some structure", ("beta_nll", "mdn")),
        (size, "The noise in {} changes with {} more than predicted", ("gaussian", "beta_nll", "quantile")),
    ):
        share, chance = (
            torch.stack(each) for each in zip(*(_explained(values, index) for index in bins), strict=True)
        )
        share = share.where(chance * 2 * chance.numel() < LEVEL, 0)
        if share.max() > 0.04:
            by, target = divmod(int(share.argmax()), share.shape[1])
            cures = (
                ("negative_binomial", "zero_inflated_poisson")
                if evidence.whole and evidence.has_atoms
                else cures
            )
            return failed(text.format(evidence.targets[target], names[by]) + ".", *cures)
    return passed("Neither their level nor their size changes much with the prediction or with any feature.")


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
        Verdict.NOTE, f"{text} The model gives no warning of unfamiliar inputs, so screen for them yourself."
    )


def coverage_by_slice(evidence: Evidence) -> Finding:
    """Whether any slice is covered less than chance allows for so many slices, and by five points or more."""
    if evidence.region is None:
        return skipped(NO_REGION)
    if not (parts := slices(evidence)):
        return skipped("The features offer no slices.")
    usual = min(evidence.coverage, evidence.covered.double().mean().item())
    for part in parts:
        if part.p_value * len(parts) < LEVEL and part.hits / part.rows < usual - 0.05:
            text = f"Coverage is only {part.hits / part.rows:.1%} in the {part.rows:,} rows of this slice: {part.name}."
            if part.name.startswith("group ") and not evidence.by_group:
                text += " calibration.mondrian=true gives each group its own guarantee."
            return failed(text, "quantile", "mdn", "sls")
    return passed(f"None of {len(parts)} slices falls clearly short, allowing for how many were looked at.")


def reliability_curve(evidence: Evidence) -> tuple[Tensor, Tensor] | None:
    """Levels, and for each target the share of rows in a law's central intervals or below predicted quantiles."""
    if evidence.law is not None:
        levels = torch.tensor([0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95], dtype=torch.float64)
        return levels, metrics.calibration_curve((2 * evidence.pit - 1).abs(), levels)
    if not isinstance(evidence.prediction, Quantiles) or not _plain(evidence):
        return None
    levels, values = evidence.y.new_tensor(evidence.prediction.levels), evidence.prediction.values
    y, slack = evidence.y[:, None], 0.5 * evidence.whole
    # A quantile at a tied value is right if its level lies anywhere in the step there.
    below, up_to = (y + slack < values).double().mean(0), (y - slack <= values).double().mean(0)
    return levels, levels[:, None].clamp(below, up_to)


def _plain(evidence: Evidence) -> bool:
    return not evidence.censored and "expectile" not in evidence.method


def _flexible(evidence: Evidence) -> tuple[str, ...]:
    counts = evidence.law is not None and evidence.law.discrete
    return ("negative_binomial", "zero_inflated_poisson") if counts else ("mdn", "flow")


def _losses(one: dict[str, Tensor], other: dict[str, Tensor]) -> list[str]:
    """The scores by which `one` is worse, beyond chance and by 2% (or 0.02 nats) or more."""
    gaps = {
        name: (one[name] - other[name]).clamp(-1e150, 1e150)
        for name in SCORES
        if name in one and name in other
    }
    return [
        SCORES[name]
        for name, gap in gaps.items()
        if above_zero(gap) < LEVEL and gap.mean() > 0.02 * (1 if name == "nll" else other[name].mean())
    ]


def _explained(values: Tensor, bins: Tensor) -> tuple[Tensor, Tensor]:
    """The share of each column's variance that lies between the bins, and the F-test's p-value."""
    rows, values = bins.bincount(), values - values.mean(0)
    sums = values.new_zeros(len(rows), values.shape[1]).index_add(0, bins, values)
    share = ((sums.square() / rows[:, None]).sum(0) / values.square().sum(0)).nan_to_num()
    chance = special.betaincc((len(rows) - 1) / 2, (len(bins) - len(rows)) / 2, share.numpy())
    return share, torch.as_tensor(chance).nan_to_num(1)
