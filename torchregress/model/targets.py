"""Undeclared limits that the targets keep to: never negative, always whole, or near their range."""

import numpy as np
from torch import Tensor

from torchregress.model.config import Spec

ROWS_FOR_LIMITS = 100
"""A limit that n rows have kept to costs at most 1 / (e n) of coverage, on average."""


def limits(y: np.ndarray) -> Spec:
    """Whether each target, (n, d), is never negative, and always whole."""
    return {"non_negative": (y >= 0).all(0).tolist(), "whole": (y == y.round()).all(0).tolist()}


def within(kept: Spec, lower: Tensor, upper: Tensor) -> tuple[Tensor, Tensor]:
    """Intervals, (n, d), without the values that `limits` rule out.

    Examples:
        >>> within(limits(np.array([[0.0], [4.0]])), torch.tensor([[-1.3]]), torch.tensor([[2.8]]))
        (tensor([[0.]]), tensor([[2.]]))
    """
    non_negative, whole = (lower.new_tensor(kept[key]).bool() for key in ("non_negative", "whole"))
    rounded = whole & (lower.ceil() <= upper)
    # Adding zero turns the -0.0 of rounding up into 0.0.
    lower, upper = (lower.ceil() + 0).where(rounded, lower), upper.floor().where(rounded, upper)
    return lower.clamp(min=0).where(non_negative, lower), upper.clamp(min=0).where(non_negative, upper)


def within_reach(seen: list[list[float]], values: Tensor) -> Tensor:
    """Finite values, (..., d), clipped to the range of the targets `seen`, widened by its length at each end.

    A mean or a bound that lies further out says more of a distribution's assumed tail than of any data. An
    infinite bound stays, since it says that calibration vouches for none.

    Examples:
        >>> within_reach([[0.0], [10.0]], torch.tensor([[-3.0], [1e9], [torch.inf]])).flatten()
        tensor([-3., 20., inf])
    """
    least, most = values.new_tensor(seen)
    return values.clamp(2 * least - most, 2 * most - least).where(values.isfinite(), values)
