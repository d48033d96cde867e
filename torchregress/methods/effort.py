"""How much work a fit does: what `effort` sets, and what follows from the number of rows."""

from dataclasses import dataclass
from typing import NamedTuple


@dataclass(frozen=True)
class Effort:
    """One point on the trade between time and accuracy.

    Attributes:
        length: How long the networks train, relative to the default.
        width: Likewise, how wide they are.
        members: The size of each ensemble, unless `method.members` is given.
        tree_rate: The learning rate of boosting, whose time is inversely proportional to it.
        deep_trees: Whether deep trees are tried beside shallow ones.
        scores: How many rows make a calibration steady. If a split would leave fewer, CV+ takes over.
    """

    length: float
    width: float
    members: int
    tree_rate: float
    deep_trees: bool
    scores: int


EFFORTS = {
    "fast": Effort(length=0.3, width=0.5, members=4, tree_rate=0.1, deep_trees=False, scores=50),
    "default": Effort(length=1.0, width=1.0, members=4, tree_rate=0.05, deep_trees=True, scores=200),
    "best": Effort(length=2.0, width=1.0, members=8, tree_rate=0.03, deep_trees=True, scores=400),
}


class Budget(NamedTuple):
    steps: int
    batch_size: int
    width: int


def budget(n: int, own_backbone: bool = False, effort: Effort = EFFORTS["default"]) -> Budget:
    """How long to train, and how wide a network, for `n` training rows."""
    steps = round(effort.length * max(500, 14 * n**0.5))
    width = max(64, round(effort.width * (64 if n < 10_000 else 128 if n < 25_000 else 192)))
    if own_backbone:
        # It has no linear start, and its optimiser is of the first order.
        return Budget(2 * steps, 64 if n < 200_000 else 256, width)
    return Budget(steps, 128 if n < 2000 else 256 if n < 200_000 else 1024, width)
