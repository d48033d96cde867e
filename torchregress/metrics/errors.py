"""Robust summaries of a point prediction's errors, as photometric redshifts are judged.

The error is Δ = ŷ - y, or with `scaled` (ŷ - y) / (1 + y). Each result has one value for each target, (d,).
"""

import torch
from torch import Tensor

from torchregress._utils.errors import InputError
from torchregress._utils.precision import on_any_device
from torchregress.metrics.inputs import Forecast, as_point, matched

MAD_TO_SIGMA = 1.4826
SCALED_THRESHOLD, OUTLYING_NMADS = 0.15, 3


@on_any_device
def bias(prediction: Forecast, target: Tensor, *, scaled: bool = False) -> Tensor:
    """The mean of Δ.

    Examples:
        >>> bias(torch.tensor([2.0, 5.0]), torch.tensor([1.0, 3.0]), scaled=True).item()
        0.5
    """
    return _errors(prediction, target, scaled).mean(0)


@on_any_device
def nmad(prediction: Forecast, target: Tensor, *, scaled: bool = False) -> Tensor:
    """1.4826 × the median of |Δ - median Δ|, which for Gaussian errors is their standard deviation.

    Examples:
        >>> nmad(torch.tensor([1.0, 2.0, 90.0]), torch.zeros(3)).item()
        1.4826
    """
    errors = _errors(prediction, target, scaled)
    return MAD_TO_SIGMA * _median((errors - _median(errors)).abs())


@on_any_device
def outlier_rate(
    prediction: Forecast, target: Tensor, threshold: float | None = None, *, scaled: bool = False
) -> Tensor:
    """The proportion of rows whose |Δ| exceeds a threshold: by default 0.15 if `scaled`, or else 3 `nmad`.

    Examples:
        >>> outlier_rate(torch.tensor([1.2, 1.4]), torch.ones(2), scaled=True).item()
        0.5
    """
    if threshold is not None and not threshold > 0:
        raise InputError(f"The threshold must be positive, not {threshold}.")
    limit = threshold or (SCALED_THRESHOLD if scaled else OUTLYING_NMADS * nmad(prediction, target))
    errors = _errors(prediction, target, scaled)
    return (errors.abs() > limit).double().where(~errors.isnan(), torch.nan).mean(0)


def _errors(prediction: Forecast, target: Tensor, scaled: bool) -> Tensor:
    point, target = matched(as_point(prediction), target)
    if not len(target) or (scaled and (target <= -1).any()):
        raise InputError("These metrics need some rows, and to scale by 1 + y, targets above -1.")
    return (point - target) / (1 + target) if scaled else point - target


def _median(values: Tensor) -> Tensor:
    """Halfway between the middle two of an even number, where torch's own takes the lower."""
    return (values.median(0).values - (-values).median(0).values) / 2
