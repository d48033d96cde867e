"""Which of a table's columns a model relies on, for its prediction and for its spread, and to what effect."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from torchregress import metrics
from torchregress._utils.batches import Batch, chunks, target_ends
from torchregress._utils.errors import InputError
from torchregress.distributions import Law
from torchregress.model.table import TableModel
from torchregress.predictions import Prediction, Quantiles
from torchregress.tables import Encoder, Header, Rows, as_labels

ROWS, EFFECT_ROWS, EFFECT_VALUES = 5000, 200, 12
"""The most rows that a column is shuffled among, and the rows and values at which its effect is found."""

_CELLS_AT_ONCE, _ROWS_AT_ONCE = 2_000_000, 20_000
_PREDICTIONS, _FEWEST_ROWS = 100_000, 200
"""The columns of a wide table share so many predictions, down to this many rows each."""

_POINTS, _COSTLY_POINTS = 64, 16
"""How many stand for a distribution whose moments are slow, and for one that takes a network's pass."""

_QUARTILES = (0.25, 0.5, 0.75)
_NARROWEST = 0.01
"""A spread counts as at least this proportion of the typical one, so that no single row decides."""


class Shuffler:
    """Measures what a model loses when some columns are shuffled among held-out rows.

    Args:
        rows: Those rows. More than `count` are sampled, and fewer are shuffled several times.

    Attributes:
        used: The columns that the model reads.
    """

    def __init__(self, model: TableModel, rows: Rows, count: int = ROWS, seed: int = 0) -> None:
        if rows.y is None or len(rows) < 2:
            raise InputError("Importances need two or more rows with their targets.")
        self.model, self.used = model, encoder_of(model).columns
        random, n = np.random.default_rng(seed), min(len(rows), count)
        order, repeats = random.permutation(len(rows))[:n], min(count // n, n - 1)
        self.rows = rows[np.tile(order, repeats)]
        # The order is random, so a shift gives each row the cells of another, and never its own.
        self.partners = np.concatenate([np.roll(np.arange(n), shift + 1) for shift in range(repeats)])
        batch = model.batch(self.rows)
        self.weights = batch.get("weight", torch.ones(len(self.rows))).double()[:, None]
        self.weights = self.weights / self.weights.sum()
        prediction = model.predict(batch)
        self.location, spread = self._summary(prediction)
        self.y = self._outcomes(prediction, batch)
        self.errors = (self.y - self.location).abs()
        self.floor = _NARROWEST * self._mean(spread) + 1e-300
        self.unit = self._mean(self.errors / spread.maximum(self.floor)).clamp(min=1e-300)
        self.variance = self._mean((self.y - self._mean(self.y)).square()).clamp(min=1e-300)
        self.before = self._losses(self.location, spread)

    def losses(self, groups: Sequence[Sequence[str]]) -> np.ndarray:
        """For each group of columns, the rise in the location's loss and in the spread's: (groups, 2)."""
        n, found = len(self.rows), [torch.empty(0, 2, dtype=torch.float64)]
        header = Header(self.rows.features.columns)
        for part in chunks(len(groups), _rows_at_once(self.model) // n) if groups else ():
            sources: dict[str, np.ndarray] = {}
            for block, names in enumerate(groups[part]):
                for name in map(header.find, names):
                    own = sources.setdefault(name, np.tile(np.arange(n), len(groups[part])))
                    own[block * n : (block + 1) * n] = self.partners
            shuffled = _with_cells(self.rows, np.tile(np.arange(n), len(groups[part])), sources)
            summaries = self._summary(self.model.predict(shuffled))
            found.append(self._losses(*(each.unflatten(0, (-1, n)) for each in summaries)) - self.before)
        return torch.cat(found).numpy()

    def _losses(self, location: Tensor, spread: Tensor) -> Tensor:
        """The unexplained proportion of the variance, and the errors' Laplace loss: (..., 2)."""
        scale = self.unit * spread.maximum(self.floor)
        each = (
            self._mean((self.y - location).square()) / self.variance,
            self._mean(scale.log() + self.errors / scale),
        )
        return torch.stack(each, -1).mean(-2)

    def _mean(self, values: Tensor) -> Tensor:
        return (self.weights * values).sum(-2)

    def _summary(self, prediction: Prediction) -> tuple[Tensor, Tensor]:
        """Each row's location and spread, (n, d) on the CPU. A point's spread is constant."""
        if not isinstance(prediction, Law):
            location = prediction.point()
            spread = torch.ones_like(location)
            if isinstance(prediction, Quantiles) and len(prediction.levels) > 1:
                spread = prediction.values[:, -1] - prediction.values[:, 0]
        elif prediction.costly or prediction.has_point_masses:
            count = _COSTLY_POINTS if prediction.costly else _POINTS
            spread, location = torch.std_mean(
                torch.cat([part.points(count) for _, part in prediction.blocks(count)], 1), 0
            )
        elif self._censored or self.model.loss.robust:
            # Moments would depend on a tail that no row shows, or that is too heavy to have any.
            lower, location, upper = self._scaled(prediction.quantile(_QUARTILES)).unbind(1)
            spread = upper - lower
        else:
            location, spread = prediction.mean, prediction.stddev
        return location.double().cpu(), spread.double().cpu()

    def _outcomes(self, prediction: Prediction, batch: Batch) -> Tensor:
        """The targets. One that is censored is drawn from its interval, as the model says that it lies."""
        lower, upper = (end.double() for end in target_ends(batch))
        if lower.equal(upper):
            return self._scaled(lower)
        if not isinstance(prediction, Law):
            return self.location.clamp(lower, upper)
        level = metrics.pit(prediction, lower, upper, generator=torch.Generator().manual_seed(0))
        return self._scaled(prediction.icdf(level.clamp(1e-6, 1 - 1e-6)).double().cpu().clamp(lower, upper))

    @property
    def _censored(self) -> bool:
        return "lower" in self.model.loss.roles

    def _scaled(self, values: Tensor) -> Tensor:
        """Lifetimes are judged by their logarithms."""
        return values.log() if self._censored and self.model.loss.log_link else values


def feature_importances(model: TableModel, rows: Rows, seed: int = 0) -> pd.DataFrame:
    """For each input column, what shuffling it among held-out rows costs the "location" and the "spread".

    The first is the fall in R². The second is the rise in log s + |e| / s, in nats, where e is the error of
    the unshuffled prediction and s the shuffled one's spread. Several targets are averaged.
    """
    count = np.clip(_PREDICTIONS // max(len(encoder_of(model).columns), 1), _FEWEST_ROWS, ROWS)
    shuffler = Shuffler(model, rows, int(count), seed)
    found = pd.DataFrame(
        shuffler.losses([[name] for name in shuffler.used]), shuffler.used, ["location", "spread"]
    )
    return found.reindex(list(encoder_of(model).readings), fill_value=0.0).rename_axis("feature")


def leading_importances(shuffler: Shuffler, most: int) -> pd.DataFrame:
    """Those of at most `most` columns. More are shuffled in groups, of which the leading quarter goes on."""
    names = shuffler.used
    while len(names) > most:
        groups = [part.tolist() for part in np.array_split(np.array(names, dtype=object), most)]
        kept = leaders(pd.DataFrame(shuffler.losses(groups)), max(most // 4, 1))
        names = [name for index in kept for name in groups[index]]
    return pd.DataFrame(shuffler.losses([[name] for name in names]), names, ["location", "spread"])


def leaders(importances: pd.DataFrame, count: int) -> pd.Index:
    """The labels of the rows that matter most, for the location or for the spread."""
    return importances.max(axis=1).nlargest(count).index


def partial_effects(
    model: TableModel, rows: Rows, columns: Sequence[str], count: int = EFFECT_ROWS
) -> Iterator[pd.DataFrame]:
    """For each column, the rows' mean "prediction", "lower" and "upper" end when all are given one value.

    The index holds those values: a number's quantiles, or the commonest labels. With several targets the
    columns are (target, kind).
    """
    encoder, header = encoder_of(model), Header(rows.features.columns)
    rows = rows[np.random.default_rng(0).permutation(len(rows))[:ROWS]]
    # An entry would tie each row to its own age, whatever the column is set to.
    rows = replace(rows, extras={role: value for role, value in rows.extras.items() if role != "entry"})
    own = np.arange(min(count, len(rows)))
    for given in columns:
        name = Header(encoder.readings).find(str(given), "feature")
        if name not in encoder.columns:
            raise InputError(f"Column {name!r} has no effect: it is {encoder.readings[name]}.")
        column = rows.features[header.find(name)]
        chosen = _typical(encoder, rows, name, column)
        sources = {header.find(name): np.repeat(chosen, len(own))}
        batch = model.batch(_with_cells(rows, np.tile(own, len(chosen)), sources))
        point = model.point(batch)
        ends = model.interval(batch) if model.has_intervals else (point * torch.nan,) * 2
        means = torch.stack([point, *ends], -1).unflatten(0, (len(chosen), len(own))).mean(1).flatten(1)
        kinds = pd.MultiIndex.from_product([model.targets, ["prediction", "lower", "upper"]])
        kinds = kinds.droplevel(0) if len(model.targets) == 1 else kinds
        yield pd.DataFrame(
            means.numpy(force=True), pd.Index(column.iloc[chosen].to_numpy(), name=name), kinds
        )


def encoder_of(model: TableModel) -> Encoder:
    if model.encoder is None:
        raise InputError(
            "This model was trained on arrays, which have no columns to explain. Give it a table."
        )
    return model.encoder


def _typical(encoder: Encoder, rows: Rows, name: str, column: pd.Series) -> np.ndarray:
    """The positions of rows that hold a column's quantiles in order, or else its commonest labels."""
    if name not in encoder.numbers:
        _, firsts, counts = np.unique(as_labels(column)[0], return_index=True, return_counts=True)
        return firsts[np.sort(np.argsort(-counts, kind="stable")[:EFFECT_VALUES])]
    # The encoded value is in the order of the cells, however those spell their numbers or dates.
    seen = np.flatnonzero(column.notna()) if column.notna().any() else np.arange(1)
    values = encoder.transform(rows.features)[seen, encoder.numbers.index(name)]
    distinct, firsts = np.unique(values, return_index=True)
    if len(distinct) > EFFECT_VALUES:
        wanted = np.quantile(values, np.linspace(0.02, 0.98, EFFECT_VALUES), method="nearest")
        firsts = firsts[np.isin(distinct, wanted)]
    return seen[firsts]


def _with_cells(rows: Rows, own: np.ndarray, sources: dict[str, np.ndarray]) -> Rows:
    """The rows at positions `own`, with some columns' cells, and their errors, from other positions."""
    changed = rows[own]
    for table in ("features", "x_error"):
        if (original := getattr(rows, table)) is not None:
            cells = {name: original[name].array.take(at) for name, at in sources.items() if name in original}
            copy = getattr(changed, table).copy(deep=False)
            for name, values in cells.items():
                copy[name] = values
            setattr(changed, table, copy)
    return changed


def _rows_at_once(model: TableModel) -> int:
    return min(_ROWS_AT_ONCE, _CELLS_AT_ONCE // model.schema.n_features)
