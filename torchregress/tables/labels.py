"""Which spellings are one label, and which numbers are labels. The targets help to settle both."""

import numpy as np
import pandas as pd
from pandas.api.types import is_integer_dtype

from torchregress.tables.columns import FEW_VALUES, as_numbers, as_spellings
from torchregress.tables.evidence import FEWEST_ROWS, SIGNIFICANCE, Evidence, explained, groups_differ

_BINS = 12
_NEARLY_AS_WELL = 0.9


def nearly_unique(counts: np.ndarray) -> bool:
    """Whether labels with these counts differ in nearly every row."""
    return bool(len(counts) > max(0.8 * counts.sum(), 4))


def distinct_spellings(column: pd.Series, evidence: Evidence) -> list[str]:
    """The labels whose spellings mean different things, as AA and Aa do if their rows' targets differ."""
    codes, spellings, labels = as_spellings(column.iloc[evidence.rows])
    if len(set(spellings)) == len(set(labels)):
        return []
    rows = pd.DataFrame({"spelling": spellings, "label": labels}).iloc[codes].reset_index(drop=True)
    rows = rows[rows.groupby("spelling")["label"].transform("size") >= FEWEST_ROWS]
    doubtful = rows[rows.groupby("label")["spelling"].transform("nunique") > 1].groupby("label")["spelling"]
    return [
        label
        for label, spelled in doubtful
        if groups_differ(pd.factorize(spelled)[0], evidence.residuals[spelled.index], doubtful.ngroups)
    ]


def is_amount(column: pd.Series, evidence: Evidence | None) -> bool:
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
    if evidence is None:
        return nearly_unique(counts)
    values = values[evidence.rows]
    known = ~np.isnan(values)
    values, outcomes = values[known], np.hstack([evidence.targets, evidence.residuals])[known]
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
