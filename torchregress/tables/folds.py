"""Folds for cross-validation, which keep groups and copies whole and never train on the future."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from torchregress._utils.errors import InputError
from torchregress.tables.rows import Rows
from torchregress.tables.splits import _members, _own_parts, _units


def folds(rows: Rows, count: int, seed: int, by_group: bool = False) -> Iterator[Rows]:
    """The rows once for each fold, with a `split` that says which of them train and which test.

    With a time there is one more block than folds, and each fold trains on those before its own. Rows that
    the table's own split keeps for testing are in no fold.

    Args:
        by_group: Whether the groups are calibrated apart, and so run through every fold.

    Examples:
        >>> rows = Rows(Rows.from_arrays(np.zeros((30, 1))).features, time=np.arange(30))
        >>> [(len(each), int(np.sum(each.split == "test"))) for each in folds(rows, 2, seed=0)]
        [(20, 10), (30, 10)]
    """
    rows = rows[np.setdiff1d(np.arange(len(rows)), _own_parts(rows)["test"])]
    first = int(rows.time is not None)
    block = blocks(replace(rows, group=None) if by_group else rows, first + count, seed)
    if block.max() + 1 < first + count:
        raise InputError(
            f"The rows, groups or times are too few or too uneven for {count} folds. Lower trainer.cv."
        )
    for own in range(first, first + count):
        labelled = replace(rows, split=np.where(block == own, "test", "train").astype(object))
        yield labelled[np.flatnonzero(block <= own)] if first else labelled


def blocks(rows: Rows, count: int, seed: int) -> np.ndarray:
    """Each row's block, (n,), of at most `count` that are about equally large, and in the order of any time.

    Examples:
        >>> rows = Rows.from_arrays(np.zeros((6, 1)), np.arange(6), groups=list("aabbcc"))
        >>> len(set(zip(blocks(rows, 3, seed=0).tolist(), rows.group)))
        3
    """
    units = _units(rows, _members(rows)[0], np.random.default_rng(seed))
    _, index, sizes = np.unique(units, return_inverse=True, return_counts=True)
    if len(sizes) < 2:
        raise InputError("Cross-validation needs at least two rows, groups or times to tell apart.")
    middles = (sizes.cumsum() - sizes / 2) / len(rows)
    return np.unique((middles * count).astype(int), return_inverse=True)[1][index]
