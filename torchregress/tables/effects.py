"""Columns with many labels, as each label's shrunken effect on the targets."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from torchregress.tables.categories import Categories
from torchregress.tables.columns import as_labels
from torchregress.tables.numeric import SAMPLE_ROWS
from torchregress.tables.rows import Rows

if TYPE_CHECKING:
    from torchregress.tables.encoder import Encoder

MANY_LABELS, COMMON_LABEL = 32, 100
"""With more labels than the first, only so many, and those with the second's rows, keep their indicators."""

FOLDS, SWEEPS = 5, 4
MOST_EFFECTS, MOST_CONTROLS = 4, 200


@dataclass
class Effects:
    """For each label, its random effect on each target, and how common it is. An unseen label gets zeros.

    Attributes:
        labels: Those seen in training.
        values: A row for each: its effects, and then the logarithm of one more than its number of rows.
    """

    labels: list[str]
    values: list[list[float]]

    def names(self, column: str) -> list[str]:
        count = len(self.values[0]) - 1
        return [*(f"{column} effect {j + 1}" for j in range(count)), f"{column} frequency"]

    @cached_property
    def _table(self) -> tuple[dict[str, int], np.ndarray]:
        values = np.array(self.values, np.float32)
        return {label: row for row, label in enumerate(self.labels)}, np.vstack([values, 0 * values[:1]])

    def transform(self, column: pd.Series, apart: list[str]) -> np.ndarray:
        (positions, values), (codes, labels) = self._table, as_labels(column, apart)
        return values[np.array([positions.get(label, -1) for label in labels], dtype=int)[codes]]


def with_effects(encoder: "Encoder", rows: Rows) -> tuple["Encoder", np.ndarray]:
    """The encoder with `Effects` for its columns of many labels, and the training rows' values of those.

    A label's effect is its best linear unbiased predictor: the mean of its rows' residuals, shrunk by
    n / (n + σ² / τ²), where τ² is the variance between labels and σ² that within them. Residuals are those
    left by a line in the other features and by the other columns' effects.

    Returns:
        The encoder, and its last outputs for these rows, (n, outputs). Each row's come from the other folds,
        so that a model learns how far to trust the effects of rows that they have not seen.
    """
    many = {
        name: each for name, each in encoder.categories.items() if len(each.levels + each.rare) > MANY_LABELS
    }
    # The value of a censored target says too little of its size.
    if not many or encoder.linear or rows.y is None or "lower" in rows.extras:
        return encoder, np.zeros((len(rows), 0), np.float32)
    features = rows.features.rename(columns=str)
    coded = {name: as_labels(features[name], each.apart) for name, each in many.items()}
    codes = [each for each, _ in coded.values()]
    others = {name: each for name, each in encoder.categories.items() if name not in many}
    weights = rows.extras.get("weight", 1) * rows.extras.get("exposure", np.ones(len(rows)))
    weights = weights / weights.mean()
    residuals = _residuals(replace(encoder, categories=others), rows, weights)

    tables = _effects(codes, residuals, weights)
    units = (
        np.arange(len(rows)) if rows.group is None or rows.time is not None else pd.factorize(rows.group)[0]
    )
    fold = np.random.default_rng(0).permutation(len(rows))[units] % FOLDS
    held_out = [np.empty((len(rows), table.shape[1])) for table in tables]
    for k in np.unique(fold):
        for found, table, own in zip(
            held_out, _effects(codes, residuals, weights * (fold != k)), codes, strict=True
        ):
            found[fold == k] = table[own[fold == k]]
    effects = {}
    for (name, (_, labels)), table, found in zip(coded.items(), tables, held_out, strict=True):
        # An effect that explains little stays small, rather than being blown up to a unit of noise.
        spread = np.append(np.maximum(found[:, :-1].std(0), 0.2), 3)
        effects[name] = Effects(list(labels), (table / spread).tolist())
        found /= spread
    categories = encoder.categories | {name: _pruned(each, len(rows)) for name, each in many.items()}
    readings = encoder.readings | {
        name: f"{categories[name].describe()}, with shrunken effects" for name in many
    }
    return replace(encoder, categories=categories, effects=effects, readings=readings), np.hstack(held_out)


def _pruned(categories: Categories, n: int) -> Categories:
    shares, levels = (
        np.array(categories.shares[: len(categories.levels)]),
        np.array(categories.levels, object),
    )
    own = shares * n >= COMMON_LABEL
    own[np.argsort(-shares, kind="stable")[:MANY_LABELS]] = True
    rare = [*categories.rare, *levels[~own]]
    pooled = [max(1 - float(shares[own].sum()), 0)] if rare else []
    return replace(categories, levels=levels[own].tolist(), rare=rare, shares=shares[own].tolist() + pooled)


def _residuals(controls: "Encoder", rows: Rows, weights: np.ndarray) -> np.ndarray:
    """Those of the targets, or of their leading principal components, with long tails tamed: (n, effects)."""
    assert rows.y is not None
    y = rows.y / rows.extras.get("exposure", np.ones(len(rows)))[:, None]
    y = np.nan_to_num(y - np.nanmedian(y, 0))
    y = np.arcsinh(y / np.maximum(2 * np.abs(y).mean(0), 1e-300))
    y = (y - y.mean(0)) / np.maximum(y.std(0), 1e-300)
    if y.shape[1] > MOST_EFFECTS:
        y = y @ np.linalg.eigh(y.T @ y)[1][:, -MOST_EFFECTS:]
    x = controls.transform(rows.features)[:, : min(MOST_CONTROLS, len(rows) // 10)]
    x, some = np.column_stack([x, np.ones(len(x), x.dtype)]), slice(None, None, 1 + len(x) // SAMPLE_ROWS)
    root = np.sqrt(weights[some, None])
    y = y - x @ np.linalg.lstsq(root * x[some], root * y[some], rcond=1e-6)[0]
    return y / np.maximum(y.std(0), 1e-9)


def _effects(codes: list[np.ndarray], residuals: np.ndarray, weights: np.ndarray) -> list[np.ndarray]:
    """Each column's table of `Effects.values`, by backfitting. Rows of weight zero have no say."""
    tables = [np.zeros((own.max() + 1, residuals.shape[1] + 1)) for own in codes]
    left = residuals.copy()
    for _ in range(SWEEPS if len(codes) > 1 else 1):
        for own, table in zip(codes, tables, strict=True):
            left += table[own, :-1]
            table[:, :-1] = np.column_stack([_shrunken_means(own, column, weights) for column in left.T])
            table[:, -1] = np.log1p(np.bincount(own, weights > 0))
            left -= table[own, :-1]
    return tables


def _shrunken_means(codes: np.ndarray, values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """With the variances of a one-way analysis of variance."""
    sizes, total = np.bincount(codes, weights), weights.sum()
    rows, labels = np.count_nonzero(weights), np.count_nonzero(sizes)
    if labels < 2 or rows <= labels:
        return np.zeros(len(sizes))
    values = values - weights @ values / total
    sums = np.bincount(codes, weights * values)
    between = np.sum(sums[sizes > 0] ** 2 / sizes[sizes > 0])
    within = max(weights @ values**2 - between, 1e-12) / (rows - labels)
    variance = max(between - (labels - 1) * within, 0) / (total - sizes @ sizes / total)
    return variance * sums / (variance * sizes + within)
