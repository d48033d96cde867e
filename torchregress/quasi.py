"""Fixed quasi-random points, which make a row's result independent of its batch and of any seed."""

from functools import lru_cache

import torch
from torch import Tensor
from torch.quasirandom import SobolEngine


@lru_cache(maxsize=64)
def uniform(count: int, d: int) -> Tensor:
    """The same `count` scrambled Sobol points of the open unit cube at every call: float64, (count, d)."""
    with torch.inference_mode(False):
        return SobolEngine(d, scramble=True, seed=0).draw(count, dtype=torch.float64).clamp(1e-7, 1 - 1e-7)


def normal(count: int, d: int) -> Tensor:
    """Standard normal points: float64, (count, d)."""
    return torch.special.ndtri(uniform(count, d))
