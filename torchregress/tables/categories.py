"""One-hot encoding of a column's labels."""

from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from torchregress._utils.errors import InputError
from torchregress.tables.columns import GAP, as_labels

MAX_CATEGORIES = 20_000
MAX_LEVELS = 500

_TRUTH = dict.fromkeys(("1", "yes", "y", "t"), "true") | dict.fromkeys(("0", "no", "n", "f"), "false")


@dataclass
class Categories:
    """An output for each level, and one that the rare labels share. A gap is a label like any other.

    Attributes:
        levels: The labels with an output of their own.
        rare: The other labels seen in training.
        reference: The label that has no output, in a linear model.
        shares: Each output's mean in training, which encodes an unseen label as the average row.
        apart: Labels whose spellings mean different things, and so are labels of their own.
    """

    levels: list[str]
    rare: list[str]
    reference: str | None
    shares: list[float]
    apart: list[str] = field(default_factory=list)

    @classmethod
    def fit(cls, name: str, labels: list[str], counts: np.ndarray, linear: bool) -> "Categories":
        if len(labels) > MAX_CATEGORIES:
            raise InputError(
                f"Column {name!r} has {len(labels):,} categories, and the limit is {MAX_CATEGORIES:,}. "
                "Merge them, or drop the column."
            )
        shares = counts / counts.sum()
        if linear:
            first = int(labels[0] == GAP)
            return cls(
                labels[:first] + labels[first + 1 :], [], labels[first], np.delete(shares, first).tolist()
            )
        own = counts >= np.clip(counts.sum() // 100, 1, 5)
        own[np.argsort(-counts, kind="stable")[MAX_LEVELS:]] = False
        levels, rare = (np.array(labels, dtype=object)[mask].tolist() for mask in (own, ~own))
        pooled = [float(shares[~own].sum())] if rare else []
        return cls(levels, rare, None, shares[own].tolist() + pooled)

    @property
    def boolean(self) -> bool:
        return {*self.levels, *self.rare, self.reference} - {GAP, None} == {"false", "true"}

    def names(self, column: str) -> list[str]:
        levels = [*self.levels, "(rare)"] if self.rare else self.levels
        return [f"{column}={level or '(gap)'}" for level in levels]

    def positions(self, column: pd.Series) -> np.ndarray:
        """Each row's output: -1 for an unseen label, and -2 for the reference."""
        known: dict[str | None, int] = {self.reference: -2, **dict.fromkeys(self.rare, len(self.levels))}
        known.update(zip(self.levels, range(len(self.levels)), strict=True))
        codes, labels = as_labels(column, self.apart)
        if self.boolean:
            labels = [_TRUTH.get(label, label) for label in labels]
        return np.array([known.get(label, -1) for label in labels], dtype=int)[codes]

    def transform(self, column: pd.Series) -> np.ndarray:
        positions = self.positions(column)
        encoded = (positions[:, None] == np.arange(len(self.shares))).astype(np.float32)
        encoded[positions == -1] = self.shares
        return encoded

    def describe(self) -> str:
        labels = [label for label in (self.reference, *self.levels, *self.rare) if label is not None]
        count = len(labels) - (GAP in labels)
        words = ["true or false" if self.boolean else f"{count} {'category' if count == 1 else 'categories'}"]
        if self.rare:
            words.append(f"{len(self.rare)} rare pooled")
        if self.apart:
            words.append(f"spellings of {', '.join(map(repr, self.apart[:3]))} kept apart")
        if GAP in labels:
            words.append("with gaps")
        if self.reference is not None:
            words.append(f"relative to {self.reference!r}")
        return ", ".join(words)
