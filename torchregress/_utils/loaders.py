"""Sharing out the rows of a user's data loader among processes."""

from collections.abc import Iterable, Sequence
from itertools import islice
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset, RandomSampler

from torchregress._utils.errors import InputError


def shard(loader: Iterable, rank: int, ranks: int) -> Iterable:
    """One process's part of a loader's rows, so that all processes together see each row exactly once.

    The loader's own sampler will not do, since it may pad with repeats, shuffle, or drop the last rows.
    """
    batches = getattr(loader, "batch_sampler", None)
    if (
        type(loader) is not DataLoader
        or isinstance(loader.dataset, IterableDataset)
        or type(batches) is not BatchSampler
    ):
        samplers = (getattr(each, "sampler", None) for each in (loader, batches))
        if ranks > 1 and any(isinstance(each, DistributedSampler | RandomSampler) for each in samplers):
            raise InputError(
                "A loader of held-out rows must yield the same rows, in order, on every process."
            )
        return islice(loader, rank, None, ranks)
    return DataLoader(
        loader.dataset,
        batches.batch_size,
        sampler=sampled_rows(batches.sampler, ranks)[rank::ranks],
        num_workers=loader.num_workers,
        collate_fn=loader.collate_fn,
        pin_memory=loader.pin_memory,
        worker_init_fn=loader.worker_init_fn,
        multiprocessing_context=loader.multiprocessing_context,
    )


def sampled_rows(sampler: Iterable[int], ranks: int) -> Sequence[int]:
    """The rows that a sampler draws from, once each and in order. They may be a part of the data set."""
    if type(sampler) is RandomSampler:
        return range(len(sampler.data_source))
    if type(sampler) is DistributedSampler:
        return range(len(sampler.dataset))  # type: ignore[arg-type]
    own = {int(row) if isinstance(row, Tensor) else row for row in sampler}
    drawn: list[Any] = [own] * ranks
    if ranks > 1:
        dist.all_gather_object(drawn, own)
    return sorted(set().union(*drawn))
