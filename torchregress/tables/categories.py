"""What the encoder learns of labels: their one-hot levels, and which cells are one label.

The targets help to settle whether two spellings mean the same, and whether whole numbers are labels.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pandas as pd
from pandas.api.types import is_integer_dtype

from torchregress._utils.errors import InputError
from torchregress.tables.columns import FEW_VALUES, MISSING, as_labels, as_numbers, as_spellings
from torchregress.tables.numeric import SAMPLE_ROWS

MAX_CATEGORIES = 20_000
MAX_LEVELS = 500
UNSEEN, _NO_OUTPUT = -1, -2

_TRUTH = dict.fromkeys(("1", "yes", "y", "t"), "true") | dict.fromkeys(("0", "no", "n", "f"), "false")

SIGNIFICANCE = 1e-3
FEWEST_ROWS = 3

_MOST_CONTROLS = 100
_ROWS_PER_CONTROL = 10

_BINS = 12
_NEARLY_AS_WELL = 0.9


@dataclass
class Categories:
    """An output for each level, and one that the rare labels share. "Missing" is a label like any other.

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
            first = int(labels[0] == MISSING)
            return cls(
                labels[:first] + labels[first + 1 :], [], labels[first], np.delete(shares, first).tolist()
            )
        own = counts >= np.clip(counts.sum() // 100, 1, 5)
        own[np.argsort(-counts, kind="stable")[MAX_LEVELS:]] = False
        levels, rare = (np.array(labels, dtype=object)[mask].tolist() for mask in (own, ~own))
        pooled = [float(shares[~own].sum())] if rare else []
        return cls(levels, rare, None, shares[own].tolist() + pooled)

    @cached_property
    def boolean(self) -> bool:
        return {*self.levels, *self.rare, self.reference} - {MISSING, None} == {"false", "true"}

    def names(self, column: str) -> list[str]:
        levels = [*self.levels, "(rare)"] if self.rare else self.levels
        return [f"{column}={level or '(gap)'}" for level in levels]

    @cached_property
    def _outputs(self) -> dict[str | None, int]:
        outputs: dict[str | None, int] = {label: position for position, label in enumerate(self.levels)}
        return {self.reference: _NO_OUTPUT, **dict.fromkeys(self.rare, len(self.levels)), **outputs}

    def positions(self, column: pd.Series) -> np.ndarray:
        """Each row's output, (n,). It is `UNSEEN` for a new label, and negative for the reference too."""
        codes, labels = as_labels(column, self.apart)
        if self.boolean:
            labels = [_TRUTH.get(label, label) for label in labels]
        return np.array([self._outputs.get(label, UNSEEN) for label in labels], dtype=int)[codes]

    def transform(self, column: pd.Series) -> np.ndarray:
        positions = self.positions(column)
        encoded = (positions[:, None] == np.arange(len(self.shares))).astype(np.float32)
        encoded[positions == UNSEEN] = self.shares
        return encoded

    def describe(self) -> str:
        labels = [label for label in (self.reference, *self.levels, *self.rare) if label is not None]
        count = len(labels) - (MISSING in labels)
        words = ["true or false" if self.boolean else f"{count} {'category' if count == 1 else 'categories'}"]
        if self.rare:
            words.append(f"{len(self.rare)} rare pooled")
        if self.apart:
            words.append(f"spellings of {', '.join(map(repr, self.apart[:3]))} kept apart")
        if MISSING in labels:
            words.append("with gaps")
        if self.reference is not None:
            words.append(f"relative to {self.reference!r}")
        return ", ".join(words)


class TargetSample:
    """A sample of the targets, and what is left of them once the other features have had their say.

    Args:
        y: The targets, (n, d).
        context: From rows' positions to their encoded features. It is called only if a question is asked.

    Attributes:
        rows: The positions of the sample.
    """

    def __init__(self, y: np.ndarray, context: Callable[[np.ndarray], np.ndarray]) -> None:
        self.rows = np.sort(np.random.default_rng(0).choice(len(y), min(len(y), SAMPLE_ROWS), replace=False))
        self._y, self._context = y, context

    @cached_property
    def targets(self) -> np.ndarray:
        y = np.asarray(self._y, np.float64).reshape(len(self._y), -1)[self.rows]
        return np.where(np.isnan(y), np.nanmedian(y, axis=0), y)

    @cached_property
    def residuals(self) -> np.ndarray:
        """Those of the winsorised targets, from a line in the features that are most correlated with them."""
        y = _standardised(self.targets.clip(*np.quantile(self.targets, [0.001, 0.999], axis=0)))
        x = _standardised(self._context(self.rows))
        count = min(_MOST_CONTROLS, len(y) // _ROWS_PER_CONTROL)
        x = x[:, np.argsort(-np.abs(x.T @ y.astype(x.dtype)).max(1))[:count]].astype(np.float64)
        # Rounding keeps an exact fit's noise from passing for a pattern.
        return (y - x @ np.linalg.lstsq(x, y, rcond=1e-6)[0]).round(5)


def _standardised(x: np.ndarray) -> np.ndarray:
    x = x - x.mean(0)
    x /= np.maximum(np.abs(x).max(0), np.finfo(x.dtype).tiny)
    return x / np.maximum(x.std(0), np.finfo(x.dtype).tiny)


def _ranks(values: np.ndarray) -> np.ndarray:
    return _standardised(pd.DataFrame(values).rank().to_numpy())


def _sums(groups: np.ndarray, values: np.ndarray) -> np.ndarray:
    return np.column_stack([np.bincount(groups, column) for column in values.T])


def groups_differ(groups: np.ndarray, values: np.ndarray, questions: int = 1) -> bool:
    """Whether any column of `values`, (n, d), differs between the groups in location or in spread.

    It is the Kruskal–Wallis test, of the values and of their distances from the median, with Bonferroni's
    correction for those and for the number of `questions` like this one.
    """
    from scipy.special import chdtrc

    _, groups, counts = np.unique(groups, return_inverse=True, return_counts=True)
    if len(counts) < 2:
        return False
    ranks = _ranks(np.hstack([values, np.abs(values - np.median(values, axis=0))]))
    statistics = (_sums(groups, ranks) ** 2 / counts[:, None]).sum(0) * (1 - 1 / len(groups))
    return bool(chdtrc(len(counts) - 1, statistics.max()) * len(statistics) * questions < SIGNIFICANCE)


def explained(groups: np.ndarray, values: np.ndarray) -> float:
    """How much of the variance of a column's ranks the rest of each row's group predicts, at best."""
    groups, ranks = np.unique(groups, return_inverse=True)[1], _ranks(values)
    # Dividing by the whole group's size shrinks a small group towards the overall mean.
    predicted = (_sums(groups, ranks)[groups] - ranks) / np.bincount(groups)[groups, None]
    return float(np.mean(ranks**2 - (ranks - predicted) ** 2, axis=0).max())


def nearly_unique(counts: np.ndarray) -> bool:
    """Whether labels with these counts differ in nearly every row."""
    return bool(len(counts) > max(0.8 * counts.sum(), 4))


def distinct_spellings(column: pd.Series, sample: TargetSample) -> list[str]:
    """The labels whose spellings mean different things, as AA and Aa do if their rows' targets differ."""
    codes, spellings, labels = as_spellings(column.iloc[sample.rows])
    if len(set(spellings)) == len(set(labels)):
        return []
    rows = pd.DataFrame({"spelling": spellings, "label": labels}).iloc[codes].reset_index(drop=True)
    rows = rows[rows.groupby("spelling")["label"].transform("size") >= FEWEST_ROWS]
    doubtful = rows[rows.groupby("label")["spelling"].transform("nunique") > 1].groupby("label")["spelling"]
    return [
        label
        for label, spelled in doubtful
        if groups_differ(pd.factorize(spelled)[0], sample.residuals[spelled.index], doubtful.ngroups)
    ]


def is_amount(column: pd.Series, sample: TargetSample | None) -> bool:
    """Whether whole numbers that are named like codes are amounts after all.

    They are if the targets follow their order, and that tells nearly as much as each value does as a label.
    Serial numbers never are: their order shows only how the table was once sorted.
    """
    values = as_numbers(column)
    in_file_order = values[np.argsort(column.index.to_numpy())] if is_integer_dtype(column.index) else values
    seen = in_file_order[~np.isnan(in_file_order)]
    counts = np.unique(seen, return_counts=True)[1]
    if len(counts) <= FEW_VALUES or _serial(seen):
        return False
    if sample is None:
        return nearly_unique(counts)
    values = values[sample.rows]
    known = ~np.isnan(values)
    values, outcomes = values[known], np.hstack([sample.targets, sample.residuals])[known]
    bins = np.searchsorted(np.quantile(seen, np.arange(1, _BINS) / _BINS), values)
    return groups_differ(bins, outcomes) and explained(bins, outcomes) >= _NEARLY_AS_WELL * explained(
        values, outcomes
    )


def _serial(values: np.ndarray) -> bool:
    """Whether numbers were handed out, not measured: they follow the rows' order, or repeat too seldom.

    Of n independent draws from R possible values, at least n (n - 1) / 2R pairs are expected to be equal.
    """
    from scipy.special import pdtr

    steps = np.diff(values)
    if (steps >= 0).all() or (steps <= 0).all():
        return True
    low, high = np.quantile(values, [0.05, 0.95], method="nearest")
    distinct, counts = np.unique(values[(low <= values) & (values <= high)], return_counts=True)
    if len(distinct) < 2 or high - low >= 2**53:
        return False
    possible = 1 + (high - low) / np.gcd.reduce(np.diff(distinct).astype(np.int64))
    n, pairs = counts.sum(), np.sum(counts * (counts - 1) // 2)
    return bool(pdtr(pairs, n * (n - 1) / (2 * possible)) < SIGNIFICANCE)
