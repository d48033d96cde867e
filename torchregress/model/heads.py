"""The `constraint` config, for methods that predict a point or quantiles."""

import math
from dataclasses import dataclass
from numbers import Real

import torch
from torch import Tensor, nn

from torchregress._utils.errors import InputError
from torchregress.distributions.scaling import TargetScaler, soft_clip
from torchregress.model.config import Spec


def declared_range(constraint: Spec, d: int) -> tuple[Tensor, Tensor]:
    """Each target's least and greatest value, (d,) and infinite where none is declared."""
    if constraint["name"] == "simplex":
        constraint = {"low": 0, "high": constraint["total"]}
    low, high = (_ends(constraint.get(key), d, sign * math.inf) for key, sign in (("low", -1), ("high", 1)))
    if not (low < high).all():
        raise InputError(f"A declared range needs low < high, not {low.tolist()} and {high.tolist()}.")
    return low, high


def _ends(given: object, d: int, absent: float) -> Tensor:
    ends = [absent if end is None else end for end in (given if isinstance(given, list) else d * [given])]
    if len(ends) != d or not all(isinstance(end, Real) for end in ends):
        raise InputError(f"A bound must be a number, null, or a list of {d} of those, not {given!r}.")
    return torch.tensor(ends, dtype=torch.float64)


@dataclass(eq=False)
class WithinRange:
    """Keeps points or quantiles, (..., levels · d), in the declared range.

    Away from the ends it is the identity, so a linear start and its coefficients keep their meaning.
    """

    scaler: TargetScaler

    def __call__(self, h: Tensor) -> Tensor:
        """The head, in training units."""
        centre, spread, bounds = self.scaler.centre, self.scaler.spread, self.scaler.range
        low, high = (((end - centre) / spread).to(h) for end in (bounds.low, bounds.high))
        each = h.unflatten(-1, (-1, len(centre)))
        return soft_clip(each, low, high, (bounds.softness / spread).to(h)).flatten(-2)

    def exact(self, y: Tensor) -> Tensor:
        """Undo the rounding that a change to the user's units may have caused, (..., d)."""
        return y.clamp(self.scaler.range.low, self.scaler.range.high)


class OnSimplex(WithinRange):
    """Makes the targets non-negative shares of their total."""

    def __call__(self, h: Tensor) -> Tensor:
        scaler, bounds = self.scaler, self.scaler.range
        centre, spread, softness, total = (
            part.to(h) for part in (scaler.centre, scaler.spread, bounds.softness, bounds.high)
        )
        parts = softness * nn.functional.softplus(((centre + spread * h) / softness).clamp(min=-30))
        return (total * parts / parts.sum(-1, keepdim=True) - centre) / spread

    def exact(self, y: Tensor) -> Tensor:
        y = super().exact(y)
        return self.scaler.range.high * (y / y.sum(-1, keepdim=True))


def build_head(constraint: Spec, scaler: TargetScaler) -> WithinRange | None:
    """The head that a config asks for. It reads the units as they are when it is called."""
    if constraint["name"] == "simplex":
        return OnSimplex(scaler)
    declared = torch.stack(declared_range(constraint, len(scaler.centre))).isfinite().any()
    return WithinRange(scaler) if declared else None
