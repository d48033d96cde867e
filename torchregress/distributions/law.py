"""The predictive distribution that scores, calibrators and metrics see."""

import math
from typing import Self

import torch
from torch import Tensor
from torch.distributions import Distribution


class Law(Distribution):
    """The distributions of `d` targets in `n` rows: batch shape (n,), event shape (d,).

    `log_prob` is joint and maps (..., n, d) to (..., n). `cdf` and `icdf` act on each target's marginal,
    and map (..., n, d), or what broadcasts to it, to (..., n, d). `mean` and `variance` are (n, d).
    Values of any float dtype are accepted.

    Attributes:
        low, high: The ends of each target's support, as floats or (d,).
        discrete: Whether the targets are whole numbers.
    """

    low: Tensor | float = -math.inf
    high: Tensor | float = math.inf
    discrete: bool = False

    def __init__(self, n: int, d: int) -> None:
        super().__init__(torch.Size([n]), torch.Size([d]), validate_args=False)

    @property
    def arg_constraints(self) -> dict:
        return {}

    def __getitem__(self, rows: slice | Tensor) -> Self:
        """The law of some rows, so that costly work can go in pieces."""
        raise NotImplementedError

    def points(self, count: int) -> Tensor:
        """Equally weighted quasi-random draws, (count, n, d), that depend on nothing but the row's law."""
        raise NotImplementedError
