"""Points and quantiles of any kind of prediction."""

import torch
from torch import Tensor

from torchregress.distributions import Law
from torchregress.predictions import Prediction, require_levels


def point(prediction: Prediction, kind: str = "mean") -> Tensor:
    """One value for each row and target, (n, d): a law's "mean", "median" or "mode", or the middle level."""
    if not isinstance(prediction, Law):
        return prediction.point(kind)
    if kind == "median":
        return quantiles(prediction, [0.5])[:, 0]
    if kind == "mode":
        return prediction.mode
    # Tails as heavy as Cauchy's have no mean.
    undefined = (mean := prediction.mean).isnan()
    return point(prediction, "median").where(undefined, mean) if undefined.any() else mean


def quantiles(prediction: Prediction, levels: list[float]) -> Tensor:
    """Each target's quantiles, (n, levels, d). Between fitted levels they are interpolated."""
    if not isinstance(prediction, Law):
        return prediction.quantile(levels)
    require_levels(levels)
    return prediction.icdf(torch.tensor(levels, dtype=torch.float64)[:, None, None]).transpose(0, 1)
