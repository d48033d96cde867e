"""What a fit needs of its data: rows that train, validate, calibrate and test, kept apart."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Self

import torch
from lightning.pytorch import LightningDataModule
from torch import Tensor

from torchregress._utils.batches import Batch, size, split, take
from torchregress.data.batches import Batches, Epochs
from torchregress.data.disk_cache import CachedBatches, DiskCache
from torchregress.model import Model
from torchregress.tables import Split

Prepare = Callable[[Batch], Batch]
"""Maps rows in the user's units to what some step of a fit works on."""

BATCH_SIZE = 64
"""Of the loaders, for a Trainer of the user's own."""


@dataclass(frozen=True)
class Sample:
    """The rows that train or validate, or as many of them as a fit holds in memory.

    Attributes:
        rows: All of them.
        held_out: Whether each member validates on each row, (n, members) or (n, 1).
    """

    rows: Batch
    held_out: Tensor

    def map(self, prepare: Prepare) -> Self:
        return replace(self, rows=prepare(self.rows))

    @cached_property
    def training(self) -> Batch:
        """The rows that some member trains on, with a `member_weight` that averages 1 for each."""
        return _normalised(weighted(self.rows, ~self.held_out))

    @cached_property
    def validation(self) -> Batch:
        """Likewise, the rows that some member validates on."""
        return _normalised(weighted(self.rows, self.held_out))


class Splits(LightningDataModule):
    """The data of a fit. Every batch that it gives is in the user's units, until `prepare` maps it.

    Attributes:
        targets: The targets' names.
        notes: What the user should know of how the rows were split.
        n_training: How many rows train or validate.
        encoded: Whether `x` holds standardised features already, so that our backbones can take it.
        continuous: The indices of such features that are numbers with more than two values.
        in_memory: Whether `sample` holds all rows that are not in a cache on disk.
    """

    targets: list[str]
    notes: list[str]
    n_training: int
    encoded: bool = False
    continuous: Sequence[int] = ()
    in_memory: bool = False

    def example(self) -> Batch:
        """A few training rows."""
        raise NotImplementedError

    def sample(self, prepare: Prepare, members: int) -> Sample:
        """The rows that a model is scaled to, started on and finished on."""
        raise NotImplementedError

    def batches(
        self, sample: Sample | None, prepare: Prepare, members: int, batch_size: Callable[[int], int]
    ) -> tuple[Epochs, Iterable[Batch]]:
        """Batches of all training rows, and of the validation rows in a fixed order, with `member_weight`.

        Args:
            sample: The result of `sample` for the same `prepare`, if it is at hand.
            batch_size: For a number of training rows, unless the data have a loader with its own.
        """
        raise NotImplementedError

    def held_out(self, part: str, prepare: Prepare) -> Batch | None:
        """All the rows of the "calibration" or the "test" part, or None if it has none."""
        raise NotImplementedError

    def wrap(self, model: Model) -> Model:
        """The fitted model, in the form that reads new data of this kind."""
        return model


class TensorSplits(Splits):
    """Rows that are in memory, and perhaps more training rows that are not.

    Args:
        rows: All rows, in the user's units.
        split: Which of them go in each part.
        targets: The targets' names.
        seed: That of the batches' order.

    Attributes:
        seen: The rows that train or validate.
        scratch: The folder that holds the other training rows, by default the system's temporary one.
    """

    in_memory = True
    scratch: Path | None = None

    def __init__(self, rows: Batch, split: Split, targets: Sequence[str], seed: int = 0) -> None:
        super().__init__()
        self.split, self.targets, self.seed = split, list(targets), seed
        self.notes, self.n_training = split.notes, len(split.train)
        self.seen = take(rows, torch.from_numpy(split.train))
        self._parts = {
            part: take(rows, torch.from_numpy(getattr(split, part))) for part in ("calibration", "test")
        }

    def example(self) -> Batch:
        return take(self.seen, slice(2))

    def remainder(self) -> Iterator[tuple[Batch, Tensor]] | None:
        """The training rows that are not in memory, each batch with its rows' folds."""
        return None

    def sample(self, prepare: Prepare, members: int) -> Sample:
        return Sample(prepare(self.seen), self._held_out(torch.tensor(self.split.fold), members))

    def batches(
        self, sample: Sample | None, prepare: Prepare, members: int, batch_size: Callable[[int], int]
    ) -> tuple[Epochs, Iterable[Batch]]:
        # Inputs that are not features yet may be large, so their validation goes in batches too.
        step = batch_size(self.n_training) if sample is None else size(sample.rows)
        sample = sample or self.sample(prepare, members)
        validation = list(split(sample.validation, step)) if sample.held_out.any() else []
        if (remainder := self.remainder()) is None:
            return Batches(sample.training, batch_size(self.n_training), self.seed), validation
        cache = DiskCache(self.scratch)
        cache.append(weighted(sample.rows, ~sample.held_out))
        for rows, folds in remainder:
            cache.append(weighted(prepare(rows), ~self._held_out(folds, members)))
        self.n_training = max(cache.n, self.n_training)
        return CachedBatches(cache, batch_size(self.n_training), self.seed), validation

    def held_out(self, part: str, prepare: Prepare) -> Batch | None:
        return prepare(self._parts[part]) if size(self._parts[part]) else None

    def train_dataloader(self) -> Batches:
        rows = take(self.seen, torch.tensor(self.split.fold != 0))
        return Batches(
            {name: value for name, value in rows.items() if name != "group"}, BATCH_SIZE, self.seed
        )

    def val_dataloader(self) -> "_InOrder":
        return _InOrder(take(self.seen, torch.tensor(self.split.fold == 0)))

    def calibration_dataloader(self) -> "_InOrder":
        return _InOrder(self._parts["calibration"])

    def test_dataloader(self) -> "_InOrder":
        return _InOrder(self._parts["test"])

    def _held_out(self, fold: Tensor, members: int) -> Tensor:
        return fold[:, None] == torch.arange(members) % max(self.split.n_folds, 1)


class _InOrder:
    """Not a list, which Lightning would take for several loaders."""

    def __init__(self, rows: Batch) -> None:
        self.batches = list(split(rows, BATCH_SIZE)) if size(rows) else []

    def __len__(self) -> int:
        return len(self.batches)

    def __iter__(self) -> Iterator[Batch]:
        return iter(self.batches)


def weighted(batch: Batch, used: Tensor) -> Batch:
    """The rows that some member uses, (n, members), with their `member_weight`."""
    batch = batch | {"member_weight": used * batch.get("weight", torch.ones(len(used)))[:, None].float()}
    return batch if used.any(1).all() else take(batch, used.any(1))


def _normalised(batch: Batch) -> Batch:
    weights = batch["member_weight"]
    return batch | {"member_weight": weights / weights.mean(0).clamp(min=1e-30)}
