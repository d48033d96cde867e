"""One number that ranks models on the same rows, whatever their methods. Higher is better."""

import numpy as np
import torch
from scipy.optimize import minimize
from sklearn.metrics import r2_score
from torch import Tensor

from torchregress import metrics
from torchregress._utils.batches import Batch, split, target_ends
from torchregress.distributions import Law
from torchregress.distributions.location import Gaussian, censored_log_prob
from torchregress.model import Model
from torchregress.tables import Rows

ROWS_AT_ONCE = 4096

_LOG_RANGE = 10
"""A fitted Gaussian stays within this many e-folds of the data's spread, even where no maximum exists."""


def score(model: Model, test: Rows | Batch) -> float:
    """R², or with exposure minus the mean CRPS, or with censoring or entry the mean log-likelihood."""
    rows = model.batch(test)
    if rows.keys() & {"lower", "entry"}:
        losses = _censored_nll(model, rows)
    elif "exposure" in rows:
        losses = torch.cat([_crps(model, part) for part in split(rows, ROWS_AT_ONCE)])
    else:
        return float(r2_score(rows["y"], model.point(rows).cpu(), sample_weight=rows.get("weight")))
    return -float(np.average(losses.numpy(force=True), weights=rows.get("weight")))


def gaussian_nll(
    lower: Tensor, upper: Tensor, fit_mean: bool, weights: Tensor | None = None, entry: Tensor | None = None
) -> Tensor:
    """-log likelihood of each censored value, (n,), under the Gaussian that fits them all best.

    Args:
        fit_mean: Whether to fit the mean as well as the variance. Otherwise it is 0.
        entry: What each value is known to exceed, (n,).

    Examples:
        >>> seen = torch.tensor([-1.0, 1.0], dtype=torch.float64)
        >>> gaussian_nll(seen, seen, fit_mean=False).round(decimals=3).tolist()
        [1.419, 1.419]
    """
    ends = torch.cat([lower, upper])
    ends = ends[ends.isfinite()]
    centre = ends.mean().nan_to_num(0) if fit_mean else ends.new_zeros(())
    spread = (ends - centre).square().mean().sqrt()
    spread = spread.where(spread > 0, 1)

    def each(parameters: np.ndarray) -> Tensor:
        log_scale = spread.log() + parameters[0]
        mean = centre + spread * parameters[1] if fit_mean else centre
        gaussian = Gaussian(mean, 2 * log_scale)
        return (0 if entry is None else gaussian.log_survival(entry)) - censored_log_prob(
            gaussian, lower, upper
        )

    start = np.zeros(2 if fit_mean else 1)
    best = minimize(
        lambda parameters: np.average(each(parameters).numpy(force=True), weights=weights),
        start,
        bounds=[(-_LOG_RANGE, _LOG_RANGE)] * len(start),
    )
    return each(best.x)


def _crps(model: Model, rows: Batch) -> Tensor:
    """Unlike a likelihood, it compares distributions of counts with those of amounts."""
    return metrics.crps(model.law(rows), rows["y"], reduction="none")


def _censored_nll(model: Model, rows: Batch) -> Tensor:
    lower, upper = target_ends(rows)
    # Without its bounds a row suits any method, so one that ignores censoring can be compared too.
    inputs = {name: rows[name] for name in ("x", "exposure", "x_error", "entry") if name in rows}
    if not isinstance(prediction := model.predict(inputs), Law):
        point = model.point(inputs)
        residuals = zip((lower - point).T, (upper - point).T, strict=True)
        return torch.stack([gaussian_nll(*ends, False, rows.get("weight")) for ends in residuals]).sum(0)
    if len(model.targets) == 1:
        return metrics.censored_nll(prediction, lower, upper, reduction="none")
    # A joint probability of intervals is known only to the loss that trains on it.
    members = model.objective.training_loss(model.outputs(model.inputs(rows)), model.scale(rows)).double()
    log_slopes = model.scaler.log_slope(model.scaler.encode(rows["y"])).where(lower == upper, 0)
    return np.log(len(members)) - (-members).logsumexp(0) + log_slopes.sum(1)
