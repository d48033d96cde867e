"""Checks of a model's own predictions, before calibration. Each check maps `Evidence` to a `Finding`."""

import math
from dataclasses import replace

import torch
from scipy import special, stats
from torch import Tensor

from torchregress import metrics
from torchregress.metrics.conditional import equal_bins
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

SCORES = {"mse": "RMSE", "mae": "MAE", "pinball": "Pinball", "nll": "NLL", "crps": "CRPS"}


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
        return _no_spread(evidence)
    levels, shares = curve
    n = len(evidence.y)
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
        return failed(f"The model's own uncertainty is off: {text}.", "mdn", "flow")
    return passed(f"The model's own uncertainty is about right. At the widest gap, {text}.")


def pit(evidence: Evidence) -> Finding:
    """Pearson's test that each target's PIT values are uniform."""
    if evidence.law is None:
        return skipped("It needs a method that predicts a whole distribution.")
    n, d = evidence.y.shape
    bins = min(10, n // 5)
    counts = torch.stack([values.histc(bins, 0, 1) for values in evidence.pit.T])
    chi2, target = largest((counts - n / bins).square().sum(1) * bins / n)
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
        cures = ("beta_nll", "mdn", "quantile")
    elif evidence.censored:
        return skipped("Censored rows have residuals only under a law.")
    else:
        errors, cures = evidence.residuals, ("gaussian", "beta_nll", "quantile")
        level = errors.clamp(*errors.quantile(errors.new_tensor([0.02, 0.98]), 0))
        size = torch.as_tensor(stats.rankdata((errors - errors.median(0).values).abs(), axis=0))
    if names := _varies_with(level, evidence):
        text = "The residuals of {} trend with {}, so the fit misses some structure."
        return failed(text.format(*names), "beta_nll", "mdn")
    if names := _varies_with(size, evidence):
        return failed("The noise in {} changes with {} more than predicted.".format(*names), *cures)
    return passed("Neither their level nor their size changes much with the prediction or with any feature.")


def reliability_curve(evidence: Evidence) -> tuple[Tensor, Tensor] | None:
    """Levels, and each target's share of rows in a law's central intervals, or below the quantiles."""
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


def _no_spread(evidence: Evidence) -> Finding:
    if isinstance(evidence.prediction, Point):
        return skipped("This method predicts a single value, with no spread of its own to check.")
    return skipped("It needs a distribution, or quantiles of targets that are fully seen.")


def _varies_with(values: Tensor, evidence: Evidence) -> tuple[str, str] | None:
    """A target, and a column whose fifths explain over 4% of the variance of its values, beyond chance."""
    tests = [
        _explained(values, equal_bins(column)) for column in torch.cat([evidence.point, evidence.x], 1).T
    ]
    shares, chances = (torch.stack(each) for each in zip(*tests, strict=True))
    share, at = largest(shares.where(chances * 2 * chances.numel() < LEVEL, 0))
    column, target = divmod(at, len(evidence.targets))
    names = [*(f"the predicted {name}" for name in evidence.targets), *evidence.features]
    return (evidence.targets[target], names[column]) if share > 0.04 else None


def _explained(values: Tensor, bins: Tensor) -> tuple[Tensor, Tensor]:
    """The share of each column's variance that lies between the bins, and the F-test's p-value."""
    rows, values = bins.bincount(), values - values.mean(0)
    sums = values.new_zeros(len(rows), values.shape[1]).index_add(0, bins, values)
    share = ((sums.square() / rows[:, None]).sum(0) / values.square().sum(0)).nan_to_num()
    chance = special.betaincc((len(rows) - 1) / 2, (len(bins) - len(rows)) / 2, share.numpy())
    return share, torch.as_tensor(chance).nan_to_num(1)
