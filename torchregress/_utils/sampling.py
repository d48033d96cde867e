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


@lru_cache(maxsize=64)
def latin(count: int, d: int) -> Tensor:
    """A Latin hypercube whose normal scores have variance 1, however few its points: float64, (count, d)."""
    with torch.inference_mode(False):
        scores = torch.special.ndtri((uniform(count, d).argsort(0).argsort(0).double() + 0.5) / count)
        return torch.special.ndtr(scores / scores.std(0, correction=0))
