"""Weighted resampling, and fixed points that make a row's result independent of its batch and seed."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache

import torch
from torch import Tensor
from torch.quasirandom import SobolEngine


@contextmanager
def fixed_seed(seed: int, *, accelerators: bool = True) -> Iterator[None]:
    """Draw from a seed, and then put the caller's random state back. Work on the CPU needs no others'."""
    with torch.random.fork_rng(devices=range(torch.accelerator.device_count()) if accelerators else []):
        (torch if accelerators else torch.default_generator).manual_seed(seed)
        yield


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


def choose(weights: Tensor, levels: Tensor) -> Tensor:
    """The index at which each level falls in its row's cumulative weight. Uniform levels give weighted draws.

    Args:
        weights: Not negative, and of any total, (n, K).
        levels: In [0, 1), (k,) or (n, k).

    Returns:
        Shape (k, n).

    Examples:
        >>> choose(torch.tensor([[1.0, 0.0, 3.0]]), torch.tensor([0.2, 0.25, 0.9])).flatten()
        tensor([0, 2, 2])
    """
    cumulative = weights.cumsum(-1)
    # A row of no weight, or of infinite weight, then takes its first entry of that kind.
    edges = (cumulative[:, :-1] / cumulative[:, -1:]).nan_to_num_(1).contiguous()
    return torch.searchsorted(edges, levels.to(edges).expand(len(edges), -1).contiguous(), right=True).T


def resample(values: Tensor, log_weights: Tensor, levels: Tensor) -> Tensor:
    """Each row's values, (count, n, d), as `choose` picks them by log-weights, (count, n): (k, n, d)."""
    weights = log_weights.T.softmax(-1, torch.promote_types(log_weights.dtype, torch.float32))
    return values.take_along_dim(choose(weights, levels)[..., None], 0)
