"""How well predicted counts or amounts rank and price risks.

A prediction is each row's expected total, for its own exposure. Rows are ranked by their predicted rate,
which is that total over the exposure. Without an `exposure` every row has 1, and a row of weight 2 counts as
two rows. All take one target, which is never negative.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from torchregress._utils.errors import InputError
from torchregress._utils.precision import on_any_device
from torchregress.metrics.inputs import Forecast, as_point, matched

_RATE_PRECISION = 1e-5
"""Rates this close are tied: dividing by the exposure does not give back a tariff cell's rate exactly."""


class Bands(NamedTuple):
    """Totals in each band of rows, and the greatest value that sorted a row into it: each (bands,)."""

    upper: Tensor
    exposure: Tensor
    actual: Tensor
    expected: Tensor

    @property
    def ratio(self) -> Tensor:
        """Actual over expected."""
        return self.actual / self.expected


@on_any_device
def lorenz_curve(
    prediction: Forecast, target: Tensor, exposure: Tensor | None = None, *, weights: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The cumulative proportions of the exposure and of the actual total, from the lowest predicted rate up.

    Both run from 0 to 1, with one step for each distinct rate.

    Examples:
        >>> [each.tolist() for each in lorenz_curve(torch.tensor([2.0, 1.0]), torch.tensor([3.0, 1.0]))]
        [[0.0, 0.5, 1.0], [0.0, 0.25, 1.0]]
    """
    cells = _cells(prediction, target, exposure, weights)
    across, up = (
        torch.nn.functional.pad(each.cumsum(0) / each.sum(), (1, 0))
        for each in (cells.exposure, cells.actual)
    )
    return across, up


@on_any_device
def gini(
    prediction: Forecast,
    target: Tensor,
    exposure: Tensor | None = None,
    *,
    weights: Tensor | None = None,
    normalized: bool = False,
) -> Tensor:
    """1 - 2 × the area under `lorenz_curve`: 0 for a flat rate, and higher for a better ranking.

    Args:
        normalized: Whether to divide by the index of a prediction that knew the targets.

    Examples:
        >>> gini(torch.tensor([2.0, 1.0]), torch.tensor([3.0, 1.0])).item()
        0.25
    """
    across, up = lorenz_curve(prediction, target, exposure, weights=weights)
    index = 1 - 2 * torch.trapezoid(up, across)
    return index / gini(target, target, exposure, weights=weights) if normalized else index


@on_any_device
def actual_vs_expected(
    prediction: Forecast,
    target: Tensor,
    exposure: Tensor | None = None,
    *,
    weights: Tensor | None = None,
    bands: int = 10,
    by: Tensor | None = None,
) -> Bands:
    """Actual and expected totals in bands of about equal exposure, from the lowest predicted rate up.

    Rows of one rate share a band, so there may be fewer than `bands`.

    Args:
        by: A number for each row, such as a feature, to sort by in place of the rate.

    Examples:
        >>> expected, actual = torch.tensor([1.0, 1.0, 4.0, 4.0]), torch.tensor([0.0, 1.0, 9.0, 3.0])
        >>> actual_vs_expected(expected, actual, bands=2).ratio.tolist()
        [0.5, 1.5]
    """
    if bands < 1:
        raise InputError(f"bands must be at least 1, not {bands}.")
    cells = _cells(prediction, target, exposure, weights, by)
    middles = (cells.exposure.cumsum(0) - cells.exposure / 2) / cells.exposure.sum()
    _, index, sizes = (middles * bands).long().unique(return_inverse=True, return_counts=True)
    return Bands(cells.upper[sizes.cumsum(0) - 1], *(index.bincount(each) for each in cells[1:]))


@on_any_device
def lift(
    prediction: Forecast,
    target: Tensor,
    exposure: Tensor | None = None,
    *,
    weights: Tensor | None = None,
    bands: int = 10,
) -> Tensor:
    """The actual rate in the highest band of `actual_vs_expected`, over the actual rate of all rows.

    Examples:
        >>> lift(torch.tensor([2.0, 1.0]), torch.tensor([3.0, 1.0]), bands=2).item()
        1.5
    """
    found = actual_vs_expected(prediction, target, exposure, weights=weights, bands=bands)
    return (found.actual[-1] / found.exposure[-1]) / (found.actual.sum() / found.exposure.sum())


def _cells(
    prediction: Forecast,
    target: Tensor,
    exposure: Tensor | None,
    weights: Tensor | None,
    by: Tensor | None = None,
) -> Bands:
    """A band for each distinct rate, or for each distinct value of `by`."""
    expected, actual = matched(as_point(prediction), target)
    if actual.shape[1] != 1:
        raise InputError(f"This metric takes one target, not {actual.shape[1]}. Pass one column at a time.")
    years, counts = (
        matched(actual, torch.ones_like(actual) if e is None else e)[1] for e in (exposure, weights)
    )
    rates = expected / years
    if exposure is not None:
        rates = rates.sign() * ((rates.abs().log() / _RATE_PRECISION).round() * _RATE_PRECISION).exp()
    keys = rates if by is None else matched(actual, by)[1]
    if not torch.cat([keys, expected, actual, years, counts]).isfinite().all() or not (
        (actual >= 0).all() and (years > 0).all() and (counts >= 0).all() and counts.any()
    ):
        raise InputError(
            "Tariff metrics need finite values, positive exposures, and targets and weights of at least 0. "
            "Leave out the other rows."
        )
    kept = counts > 0
    values, index = keys[kept].unique(return_inverse=True)
    return Bands(values, *(index.bincount((each * counts)[kept]) for each in (years, actual, expected)))
