"""Points and quantiles of any kind of prediction."""

import torch
from torch import Tensor

from torchregress.calibration import intervals
from torchregress.distributions import Law
from torchregress.errors import InputError
from torchregress.predictions import Point, Prediction, Quantiles


def point(prediction: Prediction, kind: str = "mean") -> Tensor:
    """One value for each row and target, (n, d): a law's "mean", "median" or "mode", or the middle level."""
    if isinstance(prediction, Point):
        return prediction.value
    if isinstance(prediction, Quantiles):
        return quantiles(prediction, [min(max(0.5, prediction.levels[0]), prediction.levels[-1])])[:, 0]
    if kind == "median":
        return quantiles(prediction, [0.5])[:, 0]
    if kind == "mode":
        return prediction.mode
    # Tails as heavy as Cauchy's have no mean.
    undefined = (mean := prediction.mean).isnan()
    return point(prediction, "median").where(undefined, mean) if undefined.any() else mean


def quantiles(prediction: Prediction, levels: list[float]) -> Tensor:
    """Each target's quantiles, (n, levels, d). Between fitted levels they are interpolated."""
    if not levels or not all(0 < level < 1 for level in levels):
        raise InputError(f"Levels must lie strictly between 0 and 1, not {levels}.")
    if isinstance(prediction, Law):
        wanted = torch.tensor(levels, dtype=torch.float64)[:, None, None]
        return prediction.icdf(wanted).transpose(0, 1)
    if isinstance(prediction, Point):
        raise InputError("This method predicts a point, not quantiles. Use method=quantile or method=mdn.")
    first, last = prediction.levels[0], prediction.levels[-1]
    if min(levels) < first - 1e-7 or max(levels) > last + 1e-7:
        raise InputError(
            f"The fitted levels span {first:g} to {last:g}. Refit with wider ones, as in "
            "'method.quantiles=[0.01,0.5,0.99]'."
        )
    within = [min(max(level, first), last) for level in levels]
    return intervals.quantiles(prediction, *within).transpose(0, 1)
