"""A user's own data module, whose rows stream through its loaders and need never fit in memory."""

import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial
from itertools import count, islice
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from lightning.pytorch import LightningDataModule
from lightning.pytorch.utilities.model_helpers import is_overridden
from torch import Tensor
from torch.utils import data as torch_data
from torch.utils.data import DataLoader

from torchregress._utils.batches import Batch, join, size
from torchregress._utils.errors import InputError
from torchregress._utils.loaders import sampled_rows, shard
from torchregress.data.batches import Epochs
from torchregress.data.splits import Prepare, Sample, Splits, weighted
from torchregress.tables import Rows, split_rows

SAMPLE_ROWS = 20_000
"""How many training rows a model is scaled to, started on and finished on. Only their features are kept."""

LONGEST_EPOCH = 2000
"""A longer stream of unknown length, which may never end, is cut into epochs of this many batches."""

HOOKS = {"training": "train_dataloader", "validation": "val_dataloader"} | {
    part: f"{part}_dataloader" for part in ("calibration", "test")
}
_BY_ROW = ("weight", "exposure", "entry", "propensity")
_BY_TARGET = ("lower", "upper", "event", "y_error")
_PLAIN_SAMPLERS = (
    torch_data.SequentialSampler,
    torch_data.RandomSampler,
    torch_data.SubsetRandomSampler,
    torch_data.DistributedSampler,
    list,
    range,
)


def as_batch(batch: Any, d: int | None = None, labelled: bool = True) -> Batch:
    """A loader's batch by name, with targets (n, d) in float64, once its shapes are known to be right.

    Args:
        batch: A pair (x, y), or a dict of "x", "y" and optionally "weight", "group", "exposure",
            "propensity", "y_error", and "event" or "lower" and "upper". Its other keys are left out.
        d: The number of targets, if it is known.
        labelled: Whether it needs targets. If not, it may be x alone.

    Examples:
        >>> as_batch((torch.zeros(4, 1, 8, 8), torch.arange(4)))["y"].shape
        torch.Size([4, 1])
    """
    given = _named(batch, labelled)
    x, n = given["x"], len(given["x"])
    if "x_error" in given:
        raise InputError("x_error needs a table: give it to Regressor.fit, or as dataset.x_error.")
    rows: Batch = {"x": x}
    if labelled:
        y = _numbers("y", given["y"], n)
        if y.ndim != 2 or y.shape[1] != (d or y.shape[1]):
            wanted = f"({n}, {d})" if d else f"({n},) or ({n}, targets)"
            raise InputError(
                f"For x of shape {tuple(x.shape)}, y must have shape {wanted}, not {tuple(given['y'].shape)}."
            )
        rows["y"] = y
        rows |= {name: _numbers(name, given[name], n, y.shape[1]) for name in given.keys() & _BY_TARGET}
    rows |= {name: _numbers(name, given[name], n, 1)[:, 0] for name in given.keys() & _BY_ROW}
    if "event" in rows:
        rows |= {"lower": rows["y"], "upper": rows["y"].masked_fill(rows.pop("event") == 0, torch.inf)}
    if ("lower" in rows) != ("upper" in rows):
        raise InputError("Describe censoring either by event, or by both lower and upper.")
    if "group" in given:
        labels = given["group"]
        rows["group"] = np.asarray(labels.cpu() if isinstance(labels, Tensor) else labels)
    return rows


class LoaderSplits(Splits):
    """The loaders of each part.

    Args:
        loaders: By part: "training", and any of "validation", "calibration" and "test".
        seed: That of the order of the batches, and of any randomness in making them.
        hooks: What a Trainer would do to each batch before a step, such as `on_after_batch_transfer`.
    """

    def __init__(
        self, loaders: Mapping[str, Any], seed: int = 0, hooks: Callable[[Any], Any] = lambda batch: batch
    ) -> None:
        super().__init__()
        self.hooks = hooks
        self.loaders = {part: loader for part, loader in loaders.items() if loader is not None}
        self.seed, self.notes = seed, []
        for part, loader in self.loaders.items():
            if isinstance(loader, Iterator | Mapping) or is_several(loader):
                raise InputError(
                    f"{HOOKS[part]} must give one loader that can be read many times, such as a DataLoader."
                )
        first = next(_seeded(next(iter(self.loaders.values())), seed), None)
        if first is None:
            raise InputError(f"{HOOKS[next(iter(self.loaders))]} gave no batch.")
        self._first = {name: _on_cpu(value) for name, value in as_batch(hooks(first)).items()}
        d = self._first["y"].shape[1]
        self.targets = ["y"] if d == 1 else [f"y{j}" for j in range(d)]

    @classmethod
    def of(cls, module: LightningDataModule, batch_size: int | None = None, **split: Any) -> Self:
        """A data module's loaders. The parts that it lacks are carved from its training data set.

        Args:
            batch_size: In place of the training loader's own.
            split: The arguments of `split_rows`.
        """
        own = [part for part, hook in HOOKS.items() if has_loader(module, hook)]
        if "training" not in own:
            raise InputError(f"{type(module).__name__} needs a train_dataloader.")
        module.setup("fit")
        loaders = {part: getattr(module, HOOKS[part])() for part in own if part != "test"}
        if "test" in own:
            module.setup("test")
            loaders["test"] = module.test_dataloader()
        wanted = {"validation": "validation_fraction", "calibration": "calibrate", "test": "test_fraction"}
        lacking = [part for part, setting in wanted.items() if split[setting] and loaders.get(part) is None]
        if not split["calibrate"]:
            loaders.pop("calibration", None)
        notes: list[str] = []
        if lacking or batch_size is not None:
            split |= {setting: 0 for part, setting in wanted.items() if part not in lacking}
            carved, notes = _carve(loaders["training"], lacking, batch_size, split)
            loaders |= carved
        splits = cls(loaders, split["seed"], partial(_through_hooks, module))
        splits.notes = notes
        return splits

    @cached_property
    def n_training(self) -> int:  # type: ignore[override]
        return self._length[1]

    def example(self) -> Batch:
        return self._first

    def sample(self, prepare: Prepare, members: int) -> Sample:
        parts = [self._rows(_shuffled(self.loaders["training"]), prepare, SAMPLE_ROWS)]
        if "validation" in self.loaders:
            parts += [self._rows(self.loaders["validation"], prepare, SAMPLE_ROWS // 4)]
        rows = join(part for part in parts if part is not None)
        assert parts[0] is not None
        return Sample(rows, (torch.arange(size(rows)) >= size(parts[0]))[:, None])

    def batches(
        self, sample: Sample | None, prepare: Prepare, members: int, batch_size: Callable[[int], int]
    ) -> tuple[Epochs, Iterable[Batch]]:
        mean_weight = float(self._first["weight"].mean()) if "weight" in self._first else 1.0

        def step(batch: Any) -> Batch:
            rows = prepare(as_batch(self.hooks(batch), len(self.targets)))
            rows = weighted(rows, torch.ones(size(rows), 1, dtype=torch.bool))
            return rows | {"member_weight": rows["member_weight"] / (mean_weight or 1)}

        training = _LoaderEpochs(self.loaders["training"], step, *self._length, self.seed)
        if "validation" not in self.loaders:
            return training, []
        return training, _Repeatable(self.loaders["validation"], step, self.seed)

    def held_out(self, part: str, prepare: Prepare) -> Batch | None:
        return self._rows(shard(self.loaders[part], 0, 1), prepare) if part in self.loaders else None

    @cached_property
    def _length(self) -> tuple[int, int, bool]:
        """The batches and the rows of an epoch, and whether that is a whole pass."""
        loader = self.loaders["training"]
        with suppress(TypeError):
            steps = len(loader)
            sized = isinstance(loader, DataLoader) and loader.batch_size and _is_indexed(loader)
            return steps, len(loader.sampler) if sized else steps * size(self._first), True  # type: ignore[arg-type]
        sizes = [
            len(_named(self.hooks(batch), True)["x"])
            for batch in islice(_seeded(loader, self.seed), LONGEST_EPOCH + 1)
        ]
        return min(len(sizes), LONGEST_EPOCH), sum(sizes[:LONGEST_EPOCH]), len(sizes) <= LONGEST_EPOCH

    def _rows(self, loader: Iterable, prepare: Prepare, limit: float = float("inf")) -> Batch | None:
        parts, n = [], 0
        for batch in _seeded(loader, self.seed):
            rows = as_batch(self.hooks(batch), len(self.targets))
            if "weight" in rows:
                rows = {name: value[(rows["weight"] != 0).numpy(force=True)] for name, value in rows.items()}
            if size(rows):
                parts.append(prepare({name: _on_cpu(value) for name, value in rows.items()}))
            n += size(rows)
            if n >= limit:
                break
        return join(parts) if parts else None


class _LoaderEpochs(Epochs):
    """A loader's batches, in an order that depends on nothing but the seed and the epoch."""

    def __init__(
        self, loader: Iterable, prepare: Callable[[Any], Batch], steps: int, n: int, whole: bool, seed: int
    ) -> None:
        super().__init__(n, 1, seed)
        self.loader, self.prepare, self.steps, self.whole = loader, prepare, steps, whole
        self._stream: Iterator | None = None
        self._position = 0

    def to(self, device: torch.device) -> Self:
        return self

    def __iter__(self) -> Iterator[Batch]:
        if self.whole:
            yield from map(self.prepare, _seeded(self.loader, self.generator().initial_seed()))
            return
        start = self.epoch * self.steps
        if self._stream is None or self._position > start:
            passes = (_seeded(self.loader, self.seed * 1_000_003 + turn) for turn in count())
            self._stream, self._position = (batch for each in passes for batch in each), 0
        while self._position < start + self.steps:
            batch, self._position = next(self._stream), self._position + 1
            # A resumed run reads its way back to where it stopped.
            if self._position > start:
                yield self.prepare(batch)


class _Repeatable:
    """The same batches in the same order at every pass, so that epochs can be compared row by row."""

    def __init__(self, loader: Iterable, prepare: Callable[[Any], Batch], seed: int) -> None:
        self.loader, self.prepare, self.seed = loader, prepare, seed

    def __iter__(self) -> Iterator[Batch]:
        return map(self.prepare, islice(_seeded(self.loader, self.seed), LONGEST_EPOCH))


def has_loader(module: Any, hook: str) -> bool:
    """Whether a data module defines a loader's hook. Lightning's own only raise."""
    if hasattr(LightningDataModule, hook) and isinstance(module, LightningDataModule):
        return is_overridden(hook, module)
    return hasattr(module, hook)


def _through_hooks(module: LightningDataModule, batch: Any) -> Any:
    return module.on_after_batch_transfer(module.on_before_batch_transfer(batch, 0), 0)


def _named(batch: Any, labelled: bool) -> Mapping[str, Any]:
    if isinstance(batch, Tensor) and not labelled:
        batch = (batch,)
    if isinstance(batch, Sequence) and len(batch) in ((2,) if labelled else (1, 2)):
        batch = dict(zip("xy", batch, strict=False))
    if not isinstance(batch, Mapping) or not all(name in batch for name in ("x", "y")[: 1 + labelled]):
        found = (
            f"has the keys {list(batch)}" if isinstance(batch, Mapping) else f"is a {type(batch).__name__}"
        )
        found += f" of {len(batch)}" if isinstance(batch, Sequence) else ""
        raise InputError(f"A batch must be a pair (x, y), or a dict with 'x' and 'y', but this one {found}.")
    if not isinstance(batch["x"], Tensor) or not batch["x"].ndim:
        raise InputError(
            f"x must be one tensor with the rows on its first axis, not a {type(batch['x']).__name__}."
        )
    return batch


def _numbers(name: str, values: Any, n: int, d: int | None = None) -> Tensor:
    """Values as float64 with an axis of targets, on the CPU, since some devices have no such type."""
    values = torch.as_tensor(values).detach().cpu().double()
    shape = tuple(values.shape)
    values = values[:, None] if values.ndim == 1 else values
    if not shape or shape[0] != n or (d is not None and values.shape != (n, d)):
        raise InputError(f"x has {n} rows, so {name} must have shape ({n}, {d or 'targets'}), not {shape}.")
    return values


def _on_cpu(value: Any) -> Any:
    return value.cpu() if isinstance(value, Tensor) else value


def _seeded(loader: Iterable, seed: int) -> Iterator:
    """One pass. The generators that shuffle and augment are seeded apart from training's own draws."""
    states = (
        torch.Generator().manual_seed(seed).get_state(),
        np.random.RandomState(seed % 2**32).get_state(),
        random.Random(seed).getstate(),
    )
    if isinstance(own := getattr(loader, "generator", None), torch.Generator):
        own.manual_seed(seed)
    iterator: Iterator | None = None
    while True:
        outer = _exchange(states)
        try:
            iterator = iter(loader) if iterator is None else iterator
            batch = next(iterator, None)
        finally:
            states = _exchange(outer)
        if batch is None:
            return
        yield batch


def _exchange(states: tuple[Any, Any, Any]) -> tuple[Any, Any, Any]:
    """Set the global generators of torch, NumPy and Python, and return the states that they had."""
    before = torch.get_rng_state(), np.random.get_state(), random.getstate()
    torch.set_rng_state(states[0])
    np.random.set_state(states[1])
    random.setstate(states[2])
    return before


def is_several(loader: Any) -> bool:
    """Whether a hook gave a list of loaders, and not a list of batches."""
    return isinstance(loader, list | tuple) and any(isinstance(each, DataLoader) for each in loader)


def _is_indexed(loader: Any) -> bool:
    """Whether the loader only picks rows of a data set by their index, and could as well pick others."""
    return (
        type(loader) is DataLoader
        and not isinstance(loader.dataset, torch_data.IterableDataset)
        and type(loader.batch_sampler) is torch_data.BatchSampler
    )


def _shuffled(loader: Any) -> Iterable:
    """The first rows of a sorted data set would be no sample of it."""
    if not _is_indexed(loader) or type(loader.sampler) is not torch_data.SequentialSampler:
        return loader
    return _over(loader, range(len(loader.sampler)), shuffle=True)


def _over(
    loader: DataLoader, rows: Sequence[int], shuffle: bool, batch_size: int | None = None
) -> DataLoader:
    """A loader like another, over some rows of its data set."""
    names = ("num_workers", "collate_fn", "pin_memory", "worker_init_fn", "multiprocessing_context")
    batches: Any = loader.batch_sampler
    batch_size = batch_size or batches.batch_size
    return DataLoader(
        torch_data.Subset(loader.dataset, rows),
        batch_size,
        shuffle=shuffle,
        # Batch normalisation cannot train on a last batch of one row.
        drop_last=shuffle and len(rows) > batch_size and (batches.drop_last or len(rows) % batch_size == 1),
        **{name: getattr(loader, name) for name in names},
    )


def _carve(
    loader: Any, parts: list[str], batch_size: int | None, split: dict[str, Any]
) -> tuple[dict[str, DataLoader], list[str]]:
    """Loaders of the training rows that are left and of each of `parts`, and notes."""
    if not _is_indexed(loader) or not isinstance(loader.sampler, _PLAIN_SAMPLERS):
        if batch_size is not None:
            raise InputError("This train_dataloader makes its own batches. Leave out trainer.batch_size.")
        if "calibration" in parts:
            raise InputError(
                "No calibration rows can be carved from a train_dataloader that streams, or that has its own "
                "sampler. Give the data module a calibration_dataloader, or use calibration=none."
            )
        return {}, [
            f"The data module has no {HOOKS[part]}, and none can be carved, so the run does without."
            for part in parts
        ]
    rows = np.array(sampled_rows(loader.sampler, 1))
    split = split | {"folds": 1}
    found = split_rows(Rows(pd.DataFrame(index=range(len(rows)))), **split)
    chosen = {
        "training": found.train[found.fold < 0],
        "validation": found.train[found.fold == 0],
        "calibration": found.calibration,
        "test": found.test,
    }
    loaders = {
        part: _over(loader, rows[chosen[part]].tolist(), part == "training", batch_size)
        for part in ("training", *parts)
        if len(chosen[part])
    }
    counts = ", ".join(f"{len(chosen[part]):,} for {part}" for part in parts)
    return loaders, [
        f"Of the training data set's {len(rows):,} rows, these are held out: {counts}."
    ] if parts else []
