"""Running a user's module over held-out rows, each exactly once, without disturbing training."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from lightning.pytorch import Callback, LightningModule
from torch import Tensor
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, RandomSampler

from torchregress.calibration import Calibrator
from torchregress.errors import InputError, require_known

Predict = Callable[[Any, Any], tuple]
"""(module, batch) to (prediction, target), and optionally a dict of `mask`, `groups`, `weights` and `x`."""


@dataclass
class Predicted:
    """One batch's prediction, target and further arguments of `calibrate`."""

    y_pred: Any
    target: Tensor
    extras: dict[str, Any]

    def pick(self, *names: str) -> dict[str, Any]:
        return {name: self.extras[name] for name in names if name in self.extras}

    def scored(self, calibrator: Calibrator) -> dict[str, np.ndarray]:
        """The arguments of `calibrate_scores`, on the CPU."""
        scores, mask = calibrator.row_scores(self.y_pred, self.target, **self.pick("mask", "x"))
        columns = {"scores": scores.double(), "mask": mask} | self.pick("groups", "weights")
        return {name: np.asarray(v.cpu() if isinstance(v, Tensor) else v) for name, v in columns.items()}


class HeldOut(Callback):
    """A callback that predicts the rows of its own data loader, which several processes share out."""

    def __init__(self, dataloader: Iterable, predict: Predict | None = None) -> None:
        if isinstance(dataloader, Iterator):
            raise InputError(
                "The held-out rows are read many times, so pass a DataLoader or a list of batches."
            )
        self.dataloader, self.predict = dataloader, predict or _default

    def predictions(self, module: LightningModule) -> Iterator[Predicted]:
        """This process's batches. Call it under `evaluating`."""
        for batch in _shard(self.dataloader, *_position(module)):
            if module._trainer is not None:
                batch = module.trainer.precision_plugin.convert_input(batch)
            batch = module._apply_batch_transfer_handler(module._on_before_batch_transfer(batch))
            y_pred, target, *rest = self.predict(module, batch)
            extras = rest[0] if rest else {}
            require_known("entry from predict", extras, ("mask", "groups", "weights", "x"))
            yield Predicted(y_pred, target, extras)


@contextmanager
def evaluating(module: LightningModule) -> Iterator[None]:
    """Evaluation mode without gradients. Every layer's mode and the random state are put back afterwards."""
    modes = {layer: layer.training for layer in module.modules()}
    devices = [module.device] if module.device.type == "cuda" else []
    with torch.random.fork_rng(devices), torch.inference_mode(False), torch.no_grad():
        try:
            module.eval()
            yield
        finally:
            for layer, training in modes.items():
                layer.training = training


def gathered(module: LightningModule, batches: list[dict[str, np.ndarray]]) -> dict[str, np.ndarray]:
    """The columns of every process's batches, joined. All processes must call it."""
    shares: list[Any] = [batches] * _position(module)[1]
    if len(shares) > 1:
        dist.all_gather_object(shares, batches)
    batches = [batch for share in shares for batch in share]
    if not batches:
        raise InputError("The held-out data loader gave no rows.")
    return {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}


def fit(calibrator: Calibrator, columns: dict[str, Any]) -> None:
    """Calibrate on what `Predicted.scored` gave."""
    tensors = {
        name: torch.as_tensor(columns[name], device=calibrator.scores.device) for name in ("scores", "mask")
    }
    calibrator.calibrate_scores(**columns | tensors)


def _default(module: Any, batch: Any) -> tuple:
    return module(batch[0]), batch[1]


def _position(module: LightningModule) -> tuple[int, int]:
    """This process's rank, and how many processes there are."""
    if module._trainer is None or not (dist.is_available() and dist.is_initialized()):
        return 0, 1
    return module.trainer.global_rank, module.trainer.world_size


def _shard(loader: Iterable, rank: int, ranks: int) -> Iterable:
    """A share of the rows. A loader's own sampler may pad with repeats, shuffle, or drop the last rows."""
    if type(loader) is not DataLoader or isinstance(loader.dataset, IterableDataset) or not loader.batch_size:
        if ranks > 1 and isinstance(getattr(loader, "sampler", None), DistributedSampler | RandomSampler):
            raise InputError(
                "Give the callback a loader that yields the same rows, in order, on every process."
            )
        return islice(loader, rank, None, ranks)
    everything = isinstance(loader.sampler, DistributedSampler | RandomSampler)
    rows = range(len(loader.dataset)) if everything else sorted(set(loader.sampler))  # type: ignore[arg-type]
    return DataLoader(
        loader.dataset,
        loader.batch_size,
        sampler=rows[rank::ranks],
        num_workers=loader.num_workers,
        collate_fn=loader.collate_fn,
        pin_memory=loader.pin_memory,
        worker_init_fn=loader.worker_init_fn,
        multiprocessing_context=loader.multiprocessing_context,
    )
