"""The data module: it keeps training, validation, calibration and test rows apart."""

import numpy as np
import torch
from lightning.pytorch import LightningDataModule
from torch import Tensor

from torchregress.data.batches import Batches, capped, take
from torchregress.errors import InputError
from torchregress.losses import Loss
from torchregress.losses.base import Batch
from torchregress.model import build_loss, encode
from torchregress.spec import Spec
from torchregress.tables import Encoder, Rows, split_rows
from torchregress.units import Units


class RegressionDataModule(LightningDataModule):
    """Splits rows, and fits the encoder and the units on the training rows alone.

    Attributes:
        training, validation: Rows in training units. Their `share`, (n, members), is each row's weight for
            each member: zero in training where the member validates on the row, and the reverse.
        unvalidated: The training rows outside the first validation set, for choices judged on that set.
        calibration, test: Rows that nothing is fitted to.
    """

    def __init__(self, rows: Rows, spec: Spec) -> None:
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
        held_out = fold[:, None] == torch.arange(members) % max(self.split.n_folds, 1)
        self.training, self.validation = _shared(self.seen, ~held_out), _shared(self.seen, held_out)
        self.unvalidated, self.first_fold = take(self.seen, fold != 0), take(self.seen, fold == 0)

    def train_dataloader(self) -> Batches:
        return Batches(self.training, self.spec["trainer"]["batch_size"] or 256, self.spec["seed"])

    def val_dataloader(self) -> list[Batch]:
        return [self.validation]


_PARTS = ("train", "calibration", "test")


def _shared(batch: Batch, used: Tensor) -> Batch:
    share = used * batch.get("weight", torch.ones(len(used)))[:, None]
    batch = take(batch | {"share": share}, used.any(1))
    return batch | {"share": batch["share"] / batch["share"].mean(0).clamp(min=1e-30)}


def _check_rows(rows: Rows, seen: Rows, loss: Loss, method: str) -> None:
    assert rows.y is not None and seen.y is not None
    given = set(rows.extras) | ({"x_error"} if rows.x_error is not None else set())
    for role in sorted(given - loss.roles - {"weight"}):
        raise InputError(
            f"method={method} would ignore the {role} that you gave. Drop it, or change the method."
        )
    for row, column in np.argwhere(~loss.support.check(torch.tensor(rows.y)).numpy())[:1]:
        raise InputError(
            f"Target {rows.targets[column]!r} is {rows.y[row, column]:g} in row {row + 1}, but method={method} "
            f"needs {loss.support}. Correct the value, or use method=mdn."
        )
    for column in np.flatnonzero(np.ptp(seen.y, axis=0) == 0):
        raise InputError(
            f"Target {rows.targets[column]!r} is the same in all training rows: nothing to predict."
        )
