"""Reading any kind of prediction in the form that a metric needs, without accidental broadcasting."""

from typing import Any, Literal

import torch
from torch import Tensor
from torch.distributions import Distribution

from torchregress.distributions.law import Law
from torchregress.errors import InputError, unknown
from torchregress.predictions import Point, Quantiles, as_columns
from torchregress.regions.base import Region

Reduction = Literal["mean", "none"]
Intervals = tuple[Tensor, Tensor] | Region | Distribution | Quantiles

DRAWS = 256


def reduce(rows: Tensor, reduction: Reduction) -> Tensor:
    if reduction not in ("mean", "none"):
        raise unknown("reduction", reduction, ["mean", "none"])
    return rows if reduction == "none" else rows.double().mean(0)


def columns(values: Any) -> Tensor:
    """(n,) or (n, d) as float64 (n, d)."""
    return as_columns(torch.as_tensor(values, dtype=torch.float64))


def matched(*values: Any) -> list[Tensor]:
    """Each as float64 (n, d), on the first one's device. They must agree on n and d."""
    tables = [columns(each) for each in values]
    if any(table.shape != tables[0].shape for table in tables):
        shapes = " and ".join(str(tuple(table.shape)) for table in tables)
        raise InputError(f"Predictions and targets must agree on rows and targets, but have shapes {shapes}.")
    return [table.to(tables[0].device) for table in tables]


def shaped_for(law: Distribution, target: Any) -> Tensor:
    """The target in the shape of one draw from `law`."""
    shape = law.batch_shape + law.event_shape
    return matched(target, torch.zeros(()).expand(shape))[0].reshape(shape)


def check_level(level: float | None) -> float:
    if level is None or not 0 < level < 1:
        raise InputError(f"Pass a level between 0 and 1, such as 0.9, not {level}.")
    return level


def as_point(prediction: Tensor | Distribution | Quantiles | Point) -> Tensor:
    """A law's mean, the median of quantiles, or the values as they are."""
    if isinstance(prediction, Distribution):
        return prediction.mean
    return prediction.point() if isinstance(prediction, Point | Quantiles) else prediction


def as_draws(prediction: Tensor | Distribution, target: Any) -> tuple[Tensor, Tensor]:
    """Draws (m, n, d) and the target (n, d), both float64. The global random state is left alone."""
    if isinstance(prediction, Law):
        prediction = prediction.points(DRAWS)
    elif isinstance(prediction, Distribution):
        with torch.random.fork_rng():
            prediction = prediction.sample((DRAWS,))
    draws = torch.as_tensor(prediction, dtype=torch.float64)
    if draws.ndim not in (2, 3) or len(draws) < 2:
        raise InputError(f"Expected two or more draws, (draws, rows[, targets]), not {tuple(draws.shape)}.")
    _, target = matched(draws[0], target)
    return draws.reshape(len(draws), *target.shape), target


def quantile(prediction: Distribution | Quantiles, level: float) -> Tensor:
    """Each target's quantile, (n, d). Between the levels of `Quantiles` it is interpolated."""
    if isinstance(prediction, Distribution):
        shape = prediction.batch_shape + prediction.event_shape
        return columns(prediction.icdf(torch.tensor(level, dtype=torch.float64).expand(shape).clone()))
    return prediction.quantile([level])[:, 0]


def as_bounds(prediction: Intervals, level: float | None) -> list[Tensor]:
    """Lower and upper ends, each (n, d). A law or quantiles give their central interval at `level`."""
    if isinstance(prediction, Distribution | Quantiles):
        tail = (1 - check_level(level)) / 2
        return matched(quantile(prediction, tail), quantile(prediction, 1 - tail))
    if isinstance(prediction, Region):
        return matched(*prediction.bounds())
    if not isinstance(prediction, tuple | list) or len(prediction) != 2:
        raise InputError(
            "Pass (lower, upper), a region, a distribution or quantiles: a point has no interval."
        )
    return matched(*prediction)
