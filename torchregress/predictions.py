"""What a loss makes of a network's outputs: a law, quantiles or a point."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from torchregress.distributions.law import Law
from torchregress.distributions.transformed import Transformed
from torchregress.errors import InputError
from torchregress.units import Units


@dataclass(frozen=True)
class Point:
    """One value for each row and target.

    Attributes:
        value: Shape (n, d).
        scale: A typical error, which makes the targets' residuals comparable. It broadcasts to (n, d).
        low, high: The ends of each target's support, as floats or (d,).
    """

    value: Tensor
    scale: Tensor | float = 1.0
    low: Tensor | float = -math.inf
    high: Tensor | float = math.inf


@dataclass(frozen=True)
class Quantiles:
    """Quantiles (or expectiles) that never cross.

    Attributes:
        levels: Ascending, in (0, 1).
        values: Shape (n, levels, d).
        scale, low, high: As for `Point`.
    """

    levels: tuple[float, ...]
    values: Tensor
    scale: Tensor | float = 1.0
    low: Tensor | float = -math.inf
    high: Tensor | float = math.inf


Prediction = Law | Quantiles | Point


def in_units(prediction: Prediction, units: Units) -> Prediction:
    """A prediction in the user's units and float64. A scale is stretched by the map's local slope.

    Examples:
        >>> units = Units(1)
        >>> _ = units.centre.fill_(10), units.spread.fill_(2)
        >>> point = in_units(Point(torch.ones(1, 1), low=0), units)
        >>> point.value.item(), point.scale.item(), point.low.item()
        (12.0, 2.0, 10.0)
    """
    if isinstance(prediction, Law):
        return Transformed(prediction, units)
    low, high = (
        units.decode(torch.as_tensor(end).to(units.centre)) for end in (prediction.low, prediction.high)
    )
    if isinstance(prediction, Point):
        middle = prediction.value
        prediction = replace(prediction, value=units.decode(prediction.value))
    else:
        middle = prediction.values.mean(1)
        prediction = replace(prediction, values=units.decode(prediction.values))
    return replace(prediction, scale=prediction.scale * units.log_slope(middle).exp(), low=low, high=high)


def as_columns(values: Tensor) -> Tensor:
    """Rows of targets as (n, d), from (n,) or (n, d)."""
    if values.ndim not in (1, 2):
        raise InputError(f"Expected the shape (rows,) or (rows, targets), not {tuple(values.shape)}.")
    return values[:, None] if values.ndim == 1 else values
