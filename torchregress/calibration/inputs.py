"""Checks on what calibrators are given."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Distribution

from torchregress._utils.errors import InputError
from torchregress._utils.precision import portable
from torchregress.distributions import Law, as_law
from torchregress.predictions import Point, Prediction, Quantiles, as_columns, as_tensor


def tensor(values: Any, device: torch.device | None = None) -> Tensor:
    """A detached tensor from a tensor, an array or a table."""
    return as_tensor(values).detach().to(device)


def columns(values: Any) -> Tensor:
    """(n,) or (n, d) as a detached (n, d), in at least float32 and on a device that has float64."""
    return as_columns(portable(tensor(values)))


def prediction(y_pred: Any) -> Prediction | Tensor:
    """One of the library's predictions, or else a tensor."""
    if isinstance(y_pred, Distribution):
        return as_law(y_pred)
    return y_pred if isinstance(y_pred, Point | Quantiles) else tensor(y_pred)


def length(y_pred: Prediction | Tensor) -> int:
    """The number of rows predicted."""
    return len(y_pred) if isinstance(y_pred, Tensor) else y_pred.batch_shape[0]


def require_law(y_pred: object, target: Tensor | None, calibrator: object) -> Law:
    """The prediction, once it is known to be a distribution that fits the target."""
    if not isinstance(y_pred, Law):
        raise InputError(
            f"{type(calibrator).__name__} needs a distribution, but got a {type(y_pred).__name__}. "
            "Use SplitConformal for points, or CQR for quantiles."
        )
    if target is not None:
        require_shape("target", target, y_pred.batch_shape + y_pred.event_shape)
    return y_pred


def require_shape(name: str, values: Tensor | np.ndarray, shape: tuple[int, ...]) -> None:
    if tuple(values.shape) != tuple(shape):
        raise InputError(f"The prediction needs {name} of shape {tuple(shape)}, not {tuple(values.shape)}.")


def shift_weights(weights: Any, n: int, device: torch.device) -> Tensor:
    """Finite, non-negative weights as float64, (n,)."""
    weights = tensor(portable(weights), device).double()
    require_shape("weights", weights, (n,))
    if not (weights.isfinite() & (weights >= 0)).all():
        raise InputError("Shift weights are ratios of densities, so they must be finite and not negative.")
    return weights


def labelled(groups: Any, n: int) -> tuple[list[str], Tensor]:
    """The distinct labels as text, and each row's index among them. The labels 1, 1.0 and "1" agree."""
    groups = np.asarray(groups.cpu() if isinstance(groups, Tensor) else groups)
    require_shape("groups", groups, (n,))
    if groups.dtype == object:
        groups = np.array([_text(label) for label in groups], dtype=str)
    labels, index = np.unique(groups, return_inverse=True)
    return [_text(label) for label in labels.tolist()], torch.from_numpy(index)


def _text(label: object) -> str:
    return str(int(label) if isinstance(label, float) and label.is_integer() else label)


def is_flat(y_pred: Any) -> bool:
    """Whether the prediction has no axis for targets."""
    if isinstance(y_pred, Distribution):
        return len(y_pred.batch_shape + y_pred.event_shape) == 1
    return not isinstance(y_pred, Point | Quantiles) and np.ndim(y_pred) == 1


def observations(target: Tensor, mask: Any, lower: Any, upper: Any) -> tuple[Tensor, Tensor, Tensor]:
    """Which rows count, (n,), and the two ends of each target, (n, d), with zeros in the other rows."""
    lower, upper = (target if end is None else columns(end).to(target.device) for end in (lower, upper))
    require_shape("lower", lower, target.shape)
    require_shape("upper", upper, target.shape)
    keep = torch.ones_like(target[:, 0], dtype=torch.bool)
    if mask is not None:
        mask = columns(mask).to(keep)
        require_shape("a mask", mask, target.shape if mask.shape[1] > 1 else (len(target), 1))
        keep = mask.all(1)
        lower, upper = lower.where(keep[:, None], 0), upper.where(keep[:, None], 0)
    if not ((lower <= upper) & (lower < torch.inf) & (upper > -torch.inf)).all():
        raise InputError(
            "Calibration targets must be finite, with lower ≤ upper if censored. Mask the others."
        )
    return keep, lower, upper
