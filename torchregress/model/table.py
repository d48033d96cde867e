"""A model at the edge of the package: it reads the rows of a table, and knows the ones that trained it."""

import zlib
from dataclasses import replace
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from torchregress._utils.batches import Batch
from torchregress._utils.errors import InputError
from torchregress.model.coefficients import coefficient_table, coefficients
from torchregress.model.method import Method
from torchregress.model.model import Model
from torchregress.tables import Encoder, Header, Rows, originals, require_distinct_groups

_KEPT, _FEWEST_MATCHES = 256, 10
_MOST_TRAINED = 0.3
_FALSE_ALARM = 1e-6


class TableModel(Model):
    """A `Model` whose methods also take `Rows`.

    Attributes:
        encoder: What turns a table's features into inputs. Without one, the rows bring their `inputs`.
        fingerprints: The result of `fingerprints` for the training rows.
    """

    encoder: Encoder | None = None
    fingerprints: dict[str, Any] | None = None

    @classmethod
    def of(cls, model: Model, encoder: Encoder | None = None, fingerprints: Any = None) -> Self:
        """A model that shares all of another's parts."""
        table = cls.__new__(cls)
        vars(table).update(vars(model), encoder=encoder, fingerprints=fingerprints)
        return table

    def description(self) -> dict[str, Any]:
        encoder = None if self.encoder is None else self.encoder.state()
        return super().description() | {"table": {"encoder": encoder, "fingerprints": self.fingerprints}}

    def batch(self, rows: Rows | Batch) -> Batch:
        """Rows, encoded and embedded. Make it once to ask several things of the same rows."""
        return self.embed(as_batch(rows, self.encoder)) if isinstance(rows, Rows) else rows

    def far_outside(self, rows: Rows | Batch) -> Tensor:
        if self.encoder is None or not isinstance(rows, Rows):
            return super().far_outside(rows)
        return torch.from_numpy(self.encoder.far_outside(rows.features))

    def recalibrate(self, rows: Rows, coverage: float | None = None, **shift: Any) -> None:
        """`calibrate`, on rows that the user brings after training."""
        if self.method.by_group:
            require_distinct_groups(rows)
        if self.fingerprints and rows.y is not None:
            _require_unseen(self.fingerprints, _checksums(rows, self.encoder))
        self.calibrate(rows, coverage, **shift)

    def coefficients(self) -> pd.DataFrame:
        """A linear model in the user's units, with a row for each term and a column for each target.

        Methods for counts, amounts and times give them on the scale of log y. Quantiles have a column for
        each target and level. For a target with point masses they approximate the average partial effects.
        """
        return coefficients(self, self._linear_encoder())

    def coefficient_table(self, level: float = 0.95) -> pd.DataFrame:
        """The `coefficients` with standard errors, intervals at a `level` and p-values."""
        return coefficient_table(self, self._linear_encoder(), level)

    def _linear_encoder(self) -> Encoder:
        if not self.method.linear or self.encoder is None:
            raise InputError("Only a linear model of a table has coefficients. Use backbone=linear.")
        return self.encoder


def as_batch(rows: Rows, encoder: Encoder | None) -> Batch:
    """Rows as tensors in the user's units, with the encoded features or the rows' own inputs as `x`."""
    batch: Batch = {name: torch.tensor(value) for name, value in rows.extras.items()}
    batch["x"] = torch.from_numpy(_inputs(rows, encoder))
    if rows.x_error is not None and encoder is not None:
        batch["x_error"] = torch.tensor(encoder.transform_error(rows.features, rows.x_error))
    batch |= {
        name: torch.tensor(value) for name in ("y", "time") if (value := getattr(rows, name)) is not None
    }
    if encoder is not None and encoder.time is not None:
        batch["time"] = torch.tensor(encoder.times(rows.features))
    if rows.y is not None:
        batch["row"] = torch.tensor(rows.features.index.to_numpy())
    return batch if rows.group is None else batch | {"group": rows.group}


def with_signs(method: Method, encoder: Encoder) -> Method:
    """The method, with a monotone backbone's `signs` in place of the names of its features."""
    arguments = dict(method.backbone.arguments)
    if method.own_backbone or not arguments.keys() & {"increasing", "decreasing"}:
        return method
    signs = directions(encoder, arguments.pop("increasing", None), arguments.pop("decreasing", None))
    return replace(method, backbone=replace(method.backbone, arguments=arguments | {"signs": signs}))


def directions(encoder: Encoder, increasing: list | str | None, decreasing: list | str | None) -> list[int]:
    """For each of an encoder's outputs, 1 if its feature is named as increasing, -1 if decreasing, or 0."""
    signs, header = encoder.n_outputs * [0], Header(encoder.readings)
    for sign, names in ((1, increasing), (-1, decreasing)):
        for given in names if isinstance(names, list) else [] if names is None else [names]:
            name = header.find(str(given), "feature")
            if name not in encoder.numbers or encoder.cycles.get(name):
                raise InputError(
                    f"A monotone feature must be a number, but {name!r} is: {encoder.readings[name]}."
                )
            if signs[column := encoder.numbers.index(name)] == -sign:
                raise InputError(f"Feature {name!r} is both increasing and decreasing. Name it once.")
            signs[column] = sign
    if not any(signs):
        raise InputError(
            "Name the monotone features, as in 'backbone.increasing=[area]' or backbone.decreasing."
        )
    return signs


def fingerprints(rows: Rows, encoder: Encoder | None) -> dict[str, Any]:
    """A sample of the training rows that are unlike all others, copies aside, and how often such rows recur.

    Returns:
        "least", their least checksums; "rows", the number of training rows without copies; and "recurrence",
        how many times each would turn up by chance among as many new rows. With N₁ rows seen once and N₂
        seen twice, that is Good and Turing's 2 N₂ / N₁, raised by two standard errors.
    """
    checksums = _checksums(rows, encoder)
    distinct, counts = np.unique(checksums, return_counts=True)
    once, twice = distinct[counts == 1], np.sum(counts == 2) + 1
    recurrence = 2 * (twice + 2 * np.sqrt(twice)) / max(len(once), 1) if counts.max() > 1 else 0
    return {"rows": len(checksums), "least": once[:_KEPT].tolist(), "recurrence": float(recurrence)}


def row_checksums(table: np.ndarray) -> np.ndarray:
    """A checksum of each row of an array of any shape, (n,)."""
    rows: Any = np.ascontiguousarray(table).reshape(len(table), -1)
    return np.fromiter(map(zlib.crc32, rows), np.int64)


def _inputs(rows: Rows, encoder: Encoder | None) -> np.ndarray:
    if encoder is not None:
        return encoder.transform(rows.features)
    if rows.inputs is None:
        raise InputError("This model was trained on arrays, not on a table. Give it an array or a tensor.")
    return np.require(rows.inputs, requirements=["C", "W"])


def _checksums(rows: Rows, encoder: Encoder | None) -> np.ndarray:
    """One for each row that is not a copy of another."""
    assert rows.y is not None
    inputs = _inputs(rows, encoder).reshape(len(rows), -1)
    checksums = row_checksums(np.concatenate([inputs, rows.y], axis=1, dtype=np.float32))
    return checksums if pd.Index(checksums).is_unique else checksums[np.unique(originals(rows))]


def _require_unseen(known: dict[str, Any], checksums: np.ndarray) -> None:
    """Refuse rows of which a large proportion trained the model, beyond those that match by chance."""
    from scipy.special import bdtrc

    matches = np.isin(known["least"], checksums)
    if matches.sum() < _FEWEST_MATCHES:
        return
    relative_size = len(checksums) / known["rows"]
    chance = -np.expm1(-known["recurrence"] * relative_size)
    if bdtrc(matches.sum() - 1, len(matches), chance) > _FALSE_ALARM:
        return
    proportion = (matches.mean() - chance) / (1 - chance) / relative_size
    if proportion > _MOST_TRAINED:
        raise InputError(
            f"About {min(proportion, 1):.0%} of these rows trained the model, so they would give intervals "
            "that are too narrow. Calibrate on new rows, or train again with the coverage that you want."
        )
