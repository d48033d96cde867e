"""Folds for cross-validation, which keep groups and copies whole and never train on the future."""

import numpy as np

from torchregress._utils.errors import InputError
from torchregress.tables.rows import Rows
from torchregress.tables.splits import _members, _units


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
