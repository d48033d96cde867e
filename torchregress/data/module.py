"""The data module: it keeps training, validation, calibration and test rows apart."""

from dataclasses import replace

import torch
from lightning.pytorch import LightningDataModule
from torch import Tensor

from torchregress._utils.batches import Batch, take
from torchregress._utils.errors import InputError
from torchregress.data.batches import Batches, Epochs
from torchregress.data.disk_cache import CachedBatches, DiskCache
from torchregress.data.streaming import Remainder
from torchregress.losses import Loss
from torchregress.model import build_loss, check_rows, check_targets, describe, encode, fit_scaler
from torchregress.model.config import Spec
from torchregress.tables import Encoder, Rows, split_rows


class RegressionDataModule(LightningDataModule):
    """Splits rows, and fits the encoder and the units on the training rows alone.

    Args:
        rest: The other rows of a table too large for memory, of which `rows` are a sample. They only train.

    Attributes:
        training, validation: Rows in training units. Their `share`, (n, members), is each row's weight for
            each member: zero in training where the member validates on the row, and the reverse.
        seen: All of those rows together, without shares.
        calibration, test: Rows that nothing is fitted to.
    """

    def __init__(self, rows: Rows, spec: Spec, rest: Remainder | None = None) -> None:
        super().__init__()
        self.spec, settings, members = spec, spec["trainer"], spec["method"]["members"]
        linear = spec["backbone"]["name"] == "Linear"
        if linear and rest is not None:
            raise InputError(
                "backbone=linear solves on all rows at once, but this table is read in batches. "
                "Raise trainer.rows_in_memory, or use backbone=mlp."
            )
        # A threshold for each group needs every group in every part, so then groups are not kept whole.
        apart = replace(rows, group=None) if spec["calibration"]["mondrian"] else rows
        self.split = split_rows(
            apart,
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
        self.encoder = Encoder.fit(seen.features, y=seen.y, linear=linear)
        self.description = describe(seen, self.encoder)
        loss = build_loss(spec, self.encoder.n_outputs, len(rows.targets))
        check_rows(spec, loss, rows, seen, self.calibration)
        self.scaler, self.masses = fit_scaler(spec, loss, self.encoder, seen)
        if self.masses is not None:
            self.description["point_masses"] = self.masses.latent.values.shape[1] - 1
            self.split.notes += self.masses.describe(rows.targets)

        self.seen = encode(seen, self.encoder, self.scaler, self.masses)
        fold = torch.tensor(self.split.fold)
        held_out = self._held_out(fold)
        self.training, self.validation = _shared(self.seen, ~held_out), _shared(self.seen, held_out)
        self.spill = None if rest is None else self._spill(rest, apart, loss, held_out)
        if rest is not None:
            self.description["fingerprints"]["rows"] = self.n_training

    @property
    def n_training(self) -> int:
        """How many rows train or validate."""
        return len(self.split.train) if self.spill is None else max(self.spill.n, len(self.split.train))

    def train_dataloader(self, batch_size: int = 256) -> Epochs:
        """Batches of all training rows, of this size unless `trainer.batch_size` is set."""
        batch_size, seed = self.spec["trainer"]["batch_size"] or batch_size, self.spec["seed"]
        if self.spill is None:
            return Batches(self.training, batch_size, seed)
        return CachedBatches(self.spill, batch_size, seed)

    def val_dataloader(self) -> list[Batch]:
        return [self.validation]

    def _spill(self, rest: Remainder, sample: Rows, loss: Loss, held_out: Tensor) -> DiskCache:
        spill = DiskCache(rest.scratch)
        spill.append(_weighted(self.seen, ~held_out))
        for rows, folds in rest.trainable(sample, self.split):
            check_targets(self.spec, loss, rows)
            used = ~self._held_out(torch.tensor(folds))
            spill.append(_weighted(encode(rows, self.encoder, self.scaler, self.masses), used))
        return spill

    def _held_out(self, fold: Tensor) -> Tensor:
        """Whether each member validates on each row, (n, members)."""
        return fold[:, None] == torch.arange(self.spec["method"]["members"]) % max(self.split.n_folds, 1)


_PARTS = ("train", "calibration", "test")


def _weighted(batch: Batch, used: Tensor) -> Batch:
    batch = batch | {"member_weight": used * batch.get("weight", torch.ones(len(used)))[:, None]}
    return batch if used.any(1).all() else take(batch, used.any(1))


def _shared(batch: Batch, used: Tensor) -> Batch:
    batch = _weighted(batch, used)
    return batch | {"member_weight": batch["member_weight"] / batch["member_weight"].mean(0).clamp(min=1e-30)}
