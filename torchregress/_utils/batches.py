"""Batches: the tensors of some rows, by name."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

Batch = dict[str, Any]
"""Rows on the first axis of each entry: the inputs `x` and the targets `y`, (n, d).

Where given, there are also `weight`, `exposure`, `entry` and `propensity`, (n,); the standard deviations
`x_error`, shaped like `x`, and `y_error`; and `lower` and `upper`, (n, d), which are equal where y was seen.

In the user's units a batch may hold `group`, a NumPy array of labels, `time`, and `row`, each row's position
in its table. In training units it holds `member_weight`, (n, members): the row's weight for each member of
the ensemble, which is zero where that member validates on the row.

A row may lack some of several targets. In the user's units those are NaN. In training units they hold
stand-ins, and `observed`, (n, d), is 0 there and 1 elsewhere.
"""


def size(batch: Batch) -> int:
    """The number of rows."""
    return len(batch["x"])


def target_ends(batch: Batch) -> tuple[Tensor, Tensor]:
    """The least and the greatest value of each target, (n, d). They are equal where it was seen."""
    return (batch["lower"], batch["upper"]) if "lower" in batch else (batch["y"], batch["y"])


def take(batch: Batch, rows: Tensor | slice) -> Batch:
    """Some rows of a batch."""
    return {
        name: value[rows if isinstance(value, Tensor) or isinstance(rows, slice) else rows.cpu().numpy()]
        for name, value in batch.items()
    }


def is_complete(batch: Batch) -> Tensor:
    """Whether each row has all its targets, (n,)."""
    return (batch["observed"] > 0 if "observed" in batch else ~batch["y"].isnan()).all(1)


def complete(batch: Batch) -> Batch:
    """The rows that have all their targets."""
    kept = is_complete(batch)
    return batch if kept.all() else take(batch, kept)


def subsample(batch: Batch, limit: int) -> Batch:
    """At most `limit` rows of a batch, the same ones at every call."""
    if size(batch) <= limit:
        return batch
    return take(batch, torch.randperm(size(batch), generator=torch.Generator().manual_seed(0))[:limit])


def chunks(n: int, step: int) -> Iterator[slice]:
    """Consecutive runs of at most `step` of `n` rows. There is one even if there are no rows.

    Examples:
        >>> list(chunks(5, 3))
        [slice(0, 3, None), slice(3, 6, None)]
    """
    step = max(step, 1)
    return (slice(start, start + step) for start in range(0, max(n, 1), step))


def split(batch: Batch, step: int) -> Iterator[Batch]:
    """A batch in pieces of at most `step` rows."""
    return (take(batch, rows) for rows in chunks(size(batch), step))


def join(batches: Iterable[Batch]) -> Batch:
    """The rows of several batches, in order."""
    parts = list(batches)
    return {
        name: (torch.cat if isinstance(first, Tensor) else np.concatenate)([part[name] for part in parts])
        for name, first in parts[0].items()
    }
