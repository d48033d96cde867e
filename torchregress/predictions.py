"""What a loss makes of a network's outputs: a distribution, quantiles or a point.

Each has `kind`, `batch_shape`, `event_shape`, `point()`, `quantile(levels)`, `transformed(scaler)`, and
`prediction[rows]` for a slice or a tensor of rows.
"""

import math
from bisect import bisect
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import NormalDist
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor

from torchregress._utils.conformal import require_levels
from torchregress._utils.errors import InputError
from torchregress._utils.precision import portable
from torchregress.distributions.law import Law
from torchregress.distributions.scaling import TargetScaler

_SAME_LEVEL = 1e-7
"""Levels this close differ only by rounding, as 0.05 and (1 - 0.9) / 2 do."""


@dataclass(frozen=True)
class Point:
    """One value for each row and target.

    Attributes:
        value: Shape (n, d).
        scale: A typical error, which makes the targets' residuals comparable. It broadcasts to (n, d).
        low, high: The ends of each target's support, as floats or (d,).
    """

    kind: ClassVar[str] = "point"

    value: Tensor
    scale: Tensor | float = 1.0
    low: Tensor | float = -math.inf
    high: Tensor | float = math.inf

    @property
    def batch_shape(self) -> torch.Size:
        """(n,), as for a distribution."""
        return self.value.shape[:1]

    @property
    def event_shape(self) -> torch.Size:
        """(d,), as for a distribution."""
        return self.value.shape[1:]

    def __getitem__(self, rows: slice | Tensor) -> Self:
        return replace(self, value=self.value[rows], scale=_scale_of(rows, self.scale))

    def point(self, kind: str = "mean") -> Tensor:
        """The value, (n, d). `kind` matters only to a distribution."""
        return self.value

    def quantile(self, levels: Sequence[float]) -> Tensor:
        """Raise `InputError`, since a point has no quantiles."""
        raise InputError("This method predicts a point, not quantiles. Use method=quantile or method=mdn.")

    def transformed(self, scaler: TargetScaler) -> Self:
        """The prediction in the user's units and float64. Its scale is stretched by the map's local slope.

        Examples:
            >>> scaler = TargetScaler(1)
            >>> _ = scaler.centre.fill_(10), scaler.spread.fill_(2)
            >>> point = Point(torch.ones(1, 1), low=0).transformed(scaler)
            >>> point.value.item(), point.scale.item(), point.low.item()
            (12.0, 2.0, 10.0)
        """
        return replace(self, value=scaler.decode(self.value), **_in_units(self, self.value, scaler))


@dataclass(frozen=True)
class Quantiles:
    """Quantiles (or expectiles) that never cross.

    Attributes:
        levels: Ascending, in (0, 1).
        values: Shape (n, levels, d).
        scale, low, high: As for `Point`.
    """

    kind: ClassVar[str] = "quantiles"

    levels: tuple[float, ...]
    values: Tensor
    scale: Tensor | float = 1.0
    low: Tensor | float = -math.inf
    high: Tensor | float = math.inf

    @property
    def batch_shape(self) -> torch.Size:
        """(n,), as for a distribution."""
        return self.values.shape[:1]

    @property
    def event_shape(self) -> torch.Size:
        """(d,), as for a distribution."""
        return self.values.shape[2:]

    def __getitem__(self, rows: slice | Tensor) -> Self:
        return replace(self, values=self.values[rows], scale=_scale_of(rows, self.scale))

    def point(self, kind: str = "mean") -> Tensor:
        """The median, or the fitted level nearest to it: (n, d). `kind` matters only to a distribution."""
        return self._at(min(max(0.5, self.levels[0]), self.levels[-1]))

    def quantile(self, levels: Sequence[float], *, extrapolate: bool = False) -> Tensor:
        """Each target's quantiles, interpolated linearly in Φ⁻¹(level), which is exact for a Gaussian.

        Args:
            levels: Strictly between 0 and 1, in any order.
            extrapolate: Whether to continue the outer segments beyond the fitted levels, or refuse to.

        Returns:
            Shape (n, levels, d).

        Examples:
            >>> fitted = Quantiles((0.5, 0.975), torch.tensor([[[0.0], [1.96]]]))
            >>> fitted.quantile([0.5, 0.9]).flatten()
            tensor([0.0000, 1.2816])
        """
        require_levels(levels)
        first, last = self.levels[0], self.levels[-1]
        if not extrapolate and (min(levels) < first - _SAME_LEVEL or max(levels) > last + _SAME_LEVEL):
            raise InputError(
                f"The fitted levels span {first:g} to {last:g}, and {list(levels)} reach outside them. "
                "Refit with wider ones, as in 'method.quantiles=[0.01,0.5,0.99]'."
            )
        return torch.stack([self._at(level) for level in levels], 1)

    def transformed(self, scaler: TargetScaler) -> Self:
        """The prediction in the user's units and float64, as for a `Point`."""
        return replace(
            self, values=scaler.decode(self.values), **_in_units(self, self.values.mean(1), scaler)
        )

    def _at(self, level: float) -> Tensor:
        distances = [abs(level - fitted) for fitted in self.levels]
        if min(distances) <= _SAME_LEVEL or len(self.levels) == 1:
            return self.values[:, distances.index(min(distances))]
        i = bisect(self.levels[1:-1], level)
        start, end, z = map(NormalDist().inv_cdf, (self.levels[i], self.levels[i + 1], level))
        return self.values[:, i].lerp(self.values[:, i + 1], (z - start) / (end - start))


Prediction = Law | Quantiles | Point


def _scale_of(rows: slice | Tensor, scale: Tensor | float) -> Tensor | float:
    """The scale of some rows. One that all rows share stays as it is."""
    return scale[rows] if isinstance(scale, Tensor) and scale.ndim == 2 and len(scale) > 1 else scale


def _in_units(prediction: Point | Quantiles, centre: Tensor, scaler: TargetScaler) -> dict[str, Any]:
    """The ends of the support in the user's units, and the scale times the map's slope at `centre`."""
    low, high = (
        scaler.decode(torch.as_tensor(end).to(scaler.centre)) for end in (prediction.low, prediction.high)
    )
    scale = torch.as_tensor(portable(prediction.scale), dtype=torch.float64, device=scaler.centre.device)
    return {"scale": scale * scaler.log_slope(centre).exp(), "low": low, "high": high}


def in_units(prediction: Prediction, scaler: TargetScaler) -> Prediction:
    """`prediction.transformed(scaler)`."""
    return prediction.transformed(scaler)


def as_tensor(values: Any) -> Tensor:
    """A tensor as it is, or a copy of an array, a list or a table of numbers."""
    if isinstance(values, Tensor):
        return values
    try:
        array = np.array(values)
        return torch.from_numpy(array if array.dtype.kind in "biuf" else array.astype(np.float64))
    except (TypeError, ValueError) as error:
        raise InputError(f"Expected numbers, but got a {type(values).__name__}.") from error


def as_columns(values: Any) -> Tensor:
    """Rows of targets as a tensor (n, d), from numbers of shape (n,) or (n, d)."""
    values = as_tensor(values)
    if values.ndim not in (1, 2):
        raise InputError(f"Expected the shape (rows,) or (rows, targets), not {tuple(values.shape)}.")
    return values[:, None] if values.ndim == 1 else values
