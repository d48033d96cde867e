"""The data module: it keeps training, validation, calibration and test rows apart."""

import numpy as np
import torch
from lightning.pytorch import LightningDataModule
from torch import Tensor

from torchregress.data.batches import Batches, Epochs, capped, take
from torchregress.data.spill import Spill, SpilledBatches
from torchregress.data.streaming import Remainder
from torchregress.errors import InputError
from torchregress.losses import Loss
from torchregress.losses.base import Batch
from torchregress.model import build_loss, encode
from torchregress.spec import Spec
from torchregress.tables import Encoder, Rows, split_rows
from torchregress.units import Units


class RegressionDataModule(LightningDataModule):
    """Splits rows, and fits the encoder and the units on the training rows alone.

    Args:
        rest: The other rows of a table too large for memory, of which `rows` are a sample. They only train.

    Attributes:
        training, validation: Rows in training units. Their `share`, (n, members), is each row's weight for
            each member: zero in training where the member validates on the row, and the reverse.
        unvalidated: The training rows outside the first validation set, for choices judged on that set.
        calibration, test: Rows that nothing is fitted to.
    """

    def __init__(self, rows: Rows, spec: Spec, rest: Remainder | None = None) -> None:
        super().__init__()
        self.spec, settings, members = spec, spec["trainer"], spec["method"]["members"]
        linear = spec["backbone"]["name"] == "Linear"
        self.split = split_rows(
            rows,
            coverage=spec["coverage"],
            test_fraction=settings["test_fraction"],
            validation_fraction=0 if linear else settings["validation_fraction"],
            # SLS judges the members pooled, so it needs rows that none of them has seen.
            folds=1
            if spec["method"]["region"]["name"] == "SLSConformal"
            else min(settings["folds"], members),
            calibrate=spec["calibration"]["name"] != "none",
            seed=spec["seed"],
        )
        seen, self.calibration, self.test = (rows[getattr(self.split, part)] for part in _PARTS)
        self.encoder = Encoder.fit(seen.features, linear=linear)
        self.description = {"encoder": self.encoder.state(), "targets": rows.targets}
        loss = build_loss(spec, self.encoder.n_outputs, len(rows.targets))
        _check_rows(rows, seen, loss, spec["method"]["name"])

        self.units, y = Units(len(rows.targets)), torch.tensor(seen.y)
        if spec["method"]["bend"] and not linear:
            sample = capped({"x": torch.from_numpy(self.encoder.transform(seen.features)), "y": y}, 5000)
            self.units.fit_knees(sample["x"], sample["y"])
        self.units.fit(y, loss.support)

        self.seen, fold = encode(seen, self.encoder, self.units), torch.tensor(self.split.fold)
        held_out = self._held_out(fold)
        self.training, self.validation = _shared(self.seen, ~held_out), _shared(self.seen, held_out)
        self.unvalidated, self.first_fold = take(self.seen, fold != 0), take(self.seen, fold == 0)
        self.spill: Spill | None = None
        if rest is not None:
            if linear:
                raise InputError(
                    "backbone=linear solves on all rows at once, but this table is read in batches. "
                    "Raise trainer.rows_in_memory, or use backbone=mlp."
                )
            self.spill = Spill(rest.scratch)
            self.spill.append(_weighted(self.seen, ~held_out))
            for more, folds in rest.trainable(rows, self.split):
                _check_support(more, loss, spec["method"]["name"])
                used = ~self._held_out(torch.tensor(folds))
                self.spill.append(_weighted(encode(more, self.encoder, self.units), used))

    @property
    def n_training(self) -> int:
        """How many rows train or validate."""
        return len(self.split.train) if self.spill is None else max(self.spill.n, len(self.split.train))

    def train_dataloader(self, batch_size: int = 256) -> Epochs:
        """Batches of all training rows, of this size unless `trainer.batch_size` is set."""
        batch_size, seed = self.spec["trainer"]["batch_size"] or batch_size, self.spec["seed"]
        if self.spill is None:
            return Batches(self.training, batch_size, seed)
        return SpilledBatches(self.spill, batch_size, seed)

    def val_dataloader(self) -> list[Batch]:
        return [self.validation]

    def _held_out(self, fold: Tensor) -> Tensor:
        """Whether each member validates on each row, (n, members)."""
        return fold[:, None] == torch.arange(self.spec["method"]["members"]) % max(self.split.n_folds, 1)


_PARTS = ("train", "calibration", "test")


def _weighted(batch: Batch, used: Tensor) -> Batch:
    batch = batch | {"share": used * batch.get("weight", torch.ones(len(used)))[:, None]}
    return batch if used.any(1).all() else take(batch, used.any(1))


def _shared(batch: Batch, used: Tensor) -> Batch:
    batch = _weighted(batch, used)
    return batch | {"share": batch["share"] / batch["share"].mean(0).clamp(min=1e-30)}


def _check_rows(rows: Rows, seen: Rows, loss: Loss, method: str) -> None:
    assert seen.y is not None
    given = set(rows.extras) | ({"x_error"} if rows.x_error is not None else set())
    for role in sorted(given - loss.roles - {"weight"}):
        raise InputError(
            f"method={method} would ignore the {role} that you gave. Drop it, or change the method."
        )
    _check_support(rows, loss, method)
    for column in np.flatnonzero(np.ptp(seen.y, axis=0) == 0):
        raise InputError(
            f"Target {rows.targets[column]!r} is the same in all training rows: nothing to predict."
        )


def _check_support(rows: Rows, loss: Loss, method: str) -> None:
    assert rows.y is not None
    for row, column in np.argwhere(~loss.support.check(torch.tensor(rows.y)).numpy())[:1]:
        raise InputError(
            f"Target {rows.targets[column]!r} is {rows.y[row, column]:g} in row "
            f"{rows.features.index[row] + 1}, but method={method} needs {loss.support}. "
            "Correct the value, or use method=mdn."
        )
