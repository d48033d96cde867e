"""Each row's scores, for the model and for the plain baselines that it should beat."""

import torch
from torch import Tensor
from torch.distributions import Normal

from torchregress import metrics
from torchregress._utils.linalg import ridge
from torchregress.report.evidence import Evidence
from torchregress.report.scoring import gaussian_nll

FOLDS = 5


def model_scores(evidence: Evidence, unit: Tensor | float = 1.0) -> dict[str, Tensor]:
    """The scores that suit the kind of prediction, each (n,). `mse` is the squared error.

    All but the likelihood measure each target in its `unit`.
    """
    law, y = evidence.law, evidence.y
    if evidence.upper is not None:
        if law is None or y.shape[1] > 1:
            return {}
        return {"nll": metrics.censored_nll(law, y, evidence.upper, reduction="none")}
    scores = _errors(evidence.point / unit, y / unit)
    if (quantiles := evidence.quantiles) is not None:
        values = quantiles.values / unit
        scores["pinball"] = metrics.pinball_score(values, y / unit, quantiles.levels, reduction="none")
    if law is not None:
        scores["nll"] = metrics.nll(law, y, reduction="none")
        scores["crps"] = metrics.crps(evidence.draws / unit, y / unit, fair=False, reduction="none")
    return scores


def baseline_scores(evidence: Evidence, unit: Tensor | float = 1.0) -> dict[str, dict[str, Tensor]]:
    """The scores of Gaussians with a constant and with a linear mean, cross-fitted on the same rows.

    Censored or delayed rows get only a constant, by maximum likelihood: log-normal if they are positive.
    """
    x, y = evidence.x, evidence.y
    if evidence.upper is not None or evidence.entry is not None:
        upper = y if evidence.upper is None else evidence.upper
        return {"Constant": {"nll": _censored_constant(y[:, 0], upper[:, 0], evidence.entry)}}
    x, fold = (x - x.mean(0)) / x.std(0).clamp(min=1e-300), torch.arange(len(y)) % FOLDS
    constant, linear = torch.empty_like(y), torch.empty_like(y)
    for held in (fold == index for index in range(FOLDS)):
        slopes, intercepts, _ = ridge(x[~held], y[~held])
        constant[held], linear[held] = y[~held].mean(0), x[held] @ slopes + intercepts
    return {
        "Constant": _gaussian_scores(evidence, constant, unit),
        "Linear": _gaussian_scores(evidence, linear, unit),
    }


def _errors(point: Tensor, y: Tensor) -> dict[str, Tensor]:
    return {"mse": (point - y).square().mean(1), "mae": (point - y).abs().mean(1)}


def _gaussian_scores(evidence: Evidence, mean: Tensor, unit: Tensor | float) -> dict[str, Tensor]:
    y = evidence.y
    law = Normal(mean, (y - mean).square().mean(0).sqrt().clamp(min=1e-150))
    scores = _errors(mean / unit, y / unit)
    scores["crps"] = metrics.crps(Normal(mean / unit, law.scale / unit), y / unit, reduction="none")
    if evidence.quantiles is not None:
        levels = evidence.quantiles.levels
        values = law.icdf(y.new_tensor(levels)[:, None, None]).transpose(0, 1)
        scores["pinball"] = metrics.pinball_score(values / unit, y / unit, levels, reduction="none")
    # A probability can be compared only with a probability, and a density with a density.
    if evidence.law is not None and evidence.law.discrete:
        mass = law.cdf(y + 0.5) - law.cdf(y - 0.5).where(y > 0, 0)
        scores["nll"] = -mass.clamp(min=1e-16).log().sum(1)
    elif not evidence.has_atoms:
        scores["nll"] = metrics.nll(law, y, reduction="none")
    return scores


def _censored_constant(lower: Tensor, upper: Tensor, entry: Tensor | None = None) -> Tensor:
    positive = ((lower >= 0) | lower.isneginf()).all() and (upper > 0).all()
    if not positive:
        return gaussian_nll(lower, upper, fit_mean=True, entry=entry)
    # The logarithm turns a lower bound of 0 into an open end, and changes only the densities.
    log_lower, log_upper = lower.relu().log(), upper.log()
    entry = None if entry is None else entry.relu().log()
    return gaussian_nll(log_lower, log_upper, fit_mean=True, entry=entry) + log_upper.where(lower == upper, 0)
