"""Minibatches sliced from whole tensors, which is several times quicker than collating rows."""

import math
from collections.abc import Iterator
from itertools import islice
from typing import Self

import torch

from torchregress._utils.batches import Batch, take
from torchregress._utils.errors import InputError

_LEAST_STEPS = 20


class Epochs:
    """Minibatches that depend on nothing but the seed and the epoch, so that all processes see the same."""

    def __init__(self, n: int, batch_size: int, seed: int) -> None:
        self.n, self.seed, self.epoch = n, seed, 0
        self.steps = math.ceil(n / batch_size)

    @property
    def sampler(self) -> Self:
        """Lightning announces each epoch to a loader's sampler."""
        return self

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def generator(self) -> torch.Generator:
        return torch.Generator().manual_seed(self.seed * 1_000_003 + self.epoch)

    def to(self, device: torch.device) -> Self:
        """Have batches made on a device, where that is quicker than sending each one there."""
        raise NotImplementedError

    def __len__(self) -> int:
        return self.steps

    def __iter__(self) -> Iterator[Batch]:
        raise NotImplementedError


class Batches(Epochs):
    """Shuffled minibatches of rows that are in memory.

    An epoch is one pass over the rows, or on a small table as many passes as make 20 steps.

    Examples:
        >>> [len(batch["x"]) for batch in Batches({"x": torch.zeros(2100, 3)}, batch_size=100)][:3]
        [100, 100, 100]
    """

    def __init__(self, rows: Batch, batch_size: int, seed: int = 0) -> None:
        super().__init__(len(rows["x"]), batch_size, seed)
        self.rows, self.passes = rows, math.ceil(_LEAST_STEPS / self.steps)

    def to(self, device: torch.device) -> Self:
        """Keep the rows on the device, if they take less than half of its free memory."""
        size = sum(value.nbytes for value in self.rows.values())
        if device.type != "cuda" or 2 * size < torch.cuda.mem_get_info(device)[0]:
            self.rows = {name: value.to(device) for name, value in self.rows.items()}
        return self

    def __len__(self) -> int:
        return self.passes * self.steps

    def __iter__(self) -> Iterator[Batch]:
        device, generator = self.rows["x"].device, self.generator()
        for _ in range(self.passes):
            order = torch.randperm(self.n, generator=generator).to(device, non_blocking=True)
            for rows in order.tensor_split(self.steps):
                yield {name: value.index_select(0, rows) for name, value in self.rows.items()}


class ShardedLoader:
    """One process's slice of each batch. The first epoch leaves out the `skip` that a checkpoint has done.

    No row is repeated to even out the slices. Their shares are scaled instead, so that the mean of the
    processes' gradients is the gradient of the whole batch.
    """

    def __init__(self, batches: Epochs, rank: int = 0, size: int = 1, skip: int = 0) -> None:
        if size > 1 and (rows := batches.n // batches.steps) < 2 * size:
            raise InputError(
                f"A batch of {rows} rows is too small to share among {size} processes. "
                "Raise trainer.batch_size, or lower trainer.devices."
            )
        self.sampler, self.rank, self.size, self.skip = batches, rank, size, skip

    def __len__(self) -> int:
        return len(self.sampler)

    def __iter__(self) -> Iterator[Batch]:
        skip, self.skip = self.skip, 0
        for batch in islice(self.sampler, skip, None):
            yield batch if self.size == 1 else self._slice(batch)

    def _slice(self, batch: Batch) -> Batch:
        own = take(batch, slice(self.rank, None, self.size))
        if not len(own["x"]):
            # A loader's last batch may leave this process no row, but it must still take the step.
            return take(batch, slice(1)) | {"member_weight": 0 * batch["member_weight"][:1]}
        return own | {"member_weight": own["member_weight"] * (self.size * len(own["x"]) / len(batch["x"]))}
