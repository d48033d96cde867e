"""Reading any kind of prediction in the form that a metric needs, without accidental broadcasting."""

from contextlib import suppress
from typing import Any, Literal

import torch
from torch import Tensor
from torch.distributions import Distribution

from torchregress._utils.errors import InputError, unknown
from torchregress._utils.precision import converted, portable
from torchregress.distributions.adapter import Scalar, as_law
from torchregress.distributions.law import Law
from torchregress.predictions import Point, Quantiles, as_columns, as_tensor
from torchregress.regions.base import Region

Reduction = Literal["mean", "none"]
Forecast = Tensor | Distribution | Quantiles | Point
Intervals = tuple[Tensor, Tensor] | Region | Distribution | Quantiles

DRAWS = 256


def reduce(rows: Tensor, reduction: Reduction, weights: Any = None) -> Tensor:
    if reduction not in ("mean", "none"):
        raise unknown("reduction", reduction, ["mean", "none"])
    rows = portable(rows)
    if reduction == "none" or weights is None:
        return rows if reduction == "none" else rows.double().mean(0)
    weights = matched(rows.reshape(len(rows), -1)[:, 0], weights)[1][:, 0]
    if not (weights.isfinite().all() and (weights >= 0).all() and weights.any()):
        raise InputError("Weights must be finite and not negative, and some must be positive.")
    return (weights / weights.sum()) @ rows.double()


def columns(values: Any) -> Tensor:
    """(n,) or (n, d) as float64 (n, d)."""
    return as_columns(_float64(values))


def _float64(values: Any) -> Tensor:
    return portable(as_tensor(values)).double()


def matched(*values: Any) -> list[Tensor]:
    """Each as float64 (n, d), on the first one's device. They must agree on n and d."""
    tables = [columns(each) for each in values]
    if any(table.shape != tables[0].shape for table in tables):
        shapes = " and ".join(str(tuple(table.shape)) for table in tables)
        raise InputError(f"Predictions and targets must agree on rows and targets, but have shapes {shapes}.")
    return [table.to(tables[0].device) for table in tables]


def as_distribution(prediction: Any) -> Law:
    """Any distribution as a `Law`. Torch's scalar families are evaluated in float64."""
    if not isinstance(prediction, Distribution):
        raise InputError(
            f"This metric needs a distribution, but got a {type(prediction).__name__}. Use crps or rmse."
        )
    if not isinstance(prediction, Law | Scalar) and not prediction.event_shape:
        prediction = converted(prediction, lambda each: each.double() if each.is_floating_point() else each)
    return as_law(prediction)


def shaped_for(law: Distribution, target: Any) -> Tensor:
    """The target in the shape of one draw from `law`."""
    shape = law.batch_shape + law.event_shape
    return matched(target, torch.zeros(()).expand(shape))[0].reshape(shape)


def check_level(level: float | None) -> float:
    if level is None or not 0 < level < 1:
        raise InputError(f"Pass a level between 0 and 1, such as 0.9, not {level}.")
    return level


def as_point(prediction: Forecast) -> Tensor:
    """A distribution's mean, or its median if it has none; the median of quantiles; or the values."""
    if isinstance(prediction, Distribution):
        with suppress(NotImplementedError):
            if not (mean := prediction.mean).isnan().any():
                return mean
        return as_distribution(prediction).point()
    return prediction.point() if isinstance(prediction, Point | Quantiles) else prediction


def as_draws(prediction: Forecast, target: Any) -> tuple[Tensor, Tensor]:
    """Draws (m, n, d) and the target (n, d), both float64. The global random state is left alone."""
    if isinstance(prediction, Point):
        prediction = prediction.value.expand(DRAWS, -1, -1)
    elif isinstance(prediction, Quantiles):
        values = prediction.quantile([(i + 0.5) / DRAWS for i in range(DRAWS)], extrapolate=True)
        prediction = values.transpose(0, 1).clamp(
            *(_float64(end).to(values) for end in (prediction.low, prediction.high))
        )
    elif isinstance(prediction, Law | Scalar):
        prediction = as_law(prediction).points(DRAWS)
    elif isinstance(prediction, Distribution):
        with torch.random.fork_rng():
            prediction = prediction.sample((DRAWS,))
    draws = _float64(prediction)
    if draws.ndim not in (2, 3) or len(draws) < 2:
        raise InputError(f"Expected two or more draws, (draws, rows[, targets]), not {tuple(draws.shape)}.")
    _, target = matched(draws[0], target)
    return draws.reshape(len(draws), *target.shape), target


def quantile(prediction: Distribution | Quantiles, level: float) -> Tensor:
    """Each target's quantile, (n, d). Between the levels of `Quantiles` it is interpolated."""
    if isinstance(prediction, Distribution):
        return as_distribution(prediction).quantile([level])[:, 0].double()
    return prediction.quantile([level])[:, 0]


def is_quasi_random(prediction: Forecast) -> bool:
    """Whether `as_draws` gives points that stand for the whole distribution, rather than random draws."""
    return isinstance(prediction, Law | Scalar | Quantiles)


def as_bounds(prediction: Intervals, level: float | None) -> list[Tensor]:
    """Lower and upper ends, each (n, d). A distribution or quantiles give the central `level`."""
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
