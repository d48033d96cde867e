"""What every prediction region can do."""

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor

from torchregress._utils.errors import InputError
from torchregress.predictions import as_tensor


class Region(ABC):
    """One set of `d`-dimensional targets for each of `n` rows."""

    @abstractmethod
    def contains(self, y: Tensor) -> Tensor:
        """Whether each point lies in its row's set: (..., n, d) of any float dtype to bool (..., n)."""

    @abstractmethod
    def log_volume(self) -> Tensor:
        """The log of each set's volume, with overlaps counted once: (n,)."""

    @abstractmethod
    def bounds(self) -> tuple[Tensor, Tensor]:
        """The lower and upper corner, each (n, d), of a box that encloses the whole set."""

    @abstractmethod
    def sample(self, k: int) -> Tensor:
        """Uniform draws from each set, following torch's generator: (k, n, d)."""

    def pieces(self) -> tuple[Tensor, Tensor, Tensor]:
        """The centre, lower corner and upper corner of each separate part, each (n, pieces, d).

        For one target the parts are disjoint intervals in ascending order. Rows with fewer parts than
        others are padded with NaN.
        """
        lower, upper = self.bounds()
        return ((lower + upper) / 2)[:, None], lower[:, None], upper[:, None]


def as_points(y: Any, shape: tuple[int, ...], device: torch.device | None = None) -> Tensor:
    """Points as (..., n, d), for regions of shape (n, d). One target's may come as (n,)."""
    y = as_tensor(y).to(device)
    n, d = shape
    y = y[:, None] if y.ndim == 1 and d == 1 else y
    if y.ndim < 2 or y.shape[-1] != d or (y.shape[-2] != n and (y.ndim == 2 or y.shape[-2] != 1)):
        raise InputError(f"These regions take points of shape (..., {n}, {d}), not {tuple(y.shape)}.")
    return y.expand(*y.shape[:-2], n, d)
