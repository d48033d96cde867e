"""Minibatches sliced from whole tensors, which is several times quicker than collating rows."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from torchregress.losses.base import Batch

_LEAST_STEPS = 20


def take(batch: Batch, rows: Tensor | slice) -> Batch:
    """Some rows of a batch."""
    return {name: value[rows] for name, value in batch.items()}


def capped(batch: Batch, limit: int) -> Batch:
    """At most `limit` rows of a batch, the same ones at every call."""
    n = len(batch["x"])
    return (
        batch
        if n <= limit
        else take(batch, torch.randperm(n, generator=torch.Generator().manual_seed(0))[:limit])
    )


class Batches:
    """Shuffled minibatches that depend on nothing but the seed and the epoch.

    An epoch is one pass over the rows, or on a small table as many passes as make 20 steps.

    Example:
        >>> [len(batch["x"]) for batch in Batches({"x": torch.zeros(2100, 3)}, batch_size=100)][:3]
        [100, 100, 100]
    """

    def __init__(self, rows: Batch, batch_size: int, seed: int = 0) -> None:
        self.rows, self.seed, self.epoch = rows, seed, 0
        self.steps = math.ceil(len(rows["x"]) / batch_size)
        self.passes = math.ceil(_LEAST_STEPS / self.steps)

    @property
    def sampler(self) -> "Batches":
        """Lightning announces each epoch to a loader's sampler."""
        return self

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __len__(self) -> int:
        return self.passes * self.steps

    def __iter__(self) -> Iterator[Batch]:
        x, generator = self.rows["x"], torch.Generator().manual_seed(self.seed * 1_000_003 + self.epoch)
        for _ in range(self.passes):
            for rows in torch.randperm(len(x), generator=generator).to(x.device).tensor_split(self.steps):
                yield {name: value.index_select(0, rows) for name, value in self.rows.items()}
