"""The recipe: from data to a calibrated model, by a linear start, a trial, the network and `finish`."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from threading import RLock
from typing import Any

import torch
from lightning.pytorch import LightningDataModule
from threadpoolctl import threadpool_limits
from torch import nn

from torchregress.data import RegressionDataModule
from torchregress.data.loaders import LoaderSplits
from torchregress.data.series import SeriesDataModule
from torchregress.data.splits import Splits
from torchregress.data.streaming import Remainder
from torchregress.methods import devices
from torchregress.methods.building import build_method
from torchregress.methods.config import Config, TrainerConfig
from torchregress.methods.cross import CrossDataModule, crosses, fit_cross
from torchregress.methods.effort import budget
from torchregress.methods.finishing import finish
from torchregress.methods.network import choose, train_network
from torchregress.methods.rolling import fit_rolling, rolls
from torchregress.methods.setup import Setup, placed
from torchregress.methods.stacking import stack, stacks
from torchregress.methods.training import Stages
from torchregress.model import Method
from torchregress.model.model import seeded
from torchregress.model.table import with_signs
from torchregress.tables import Rows

ROWS_IN_A_FOLD = 400
ROWS_FOR_THREADS, MOST_THREADS = 10_000, 8
"""On a smaller table, or beyond this many, threads cost more than they give."""

_TURN = RLock()
"""Threads share torch's generator, so their fits take turns to stay reproducible."""

_CALLER_THREADS: ContextVar[int] = ContextVar("caller_threads")


@dataclass
class Fit:
    """A fitted model, the data as it was split, what training found, such as K, and notes for the user.

    Attributes:
        tested: The model that stands in for it on the test rows, if it has trained on those.
    """

    model: Any
    data: Any
    facts: dict[str, Any]
    notes: list[str]
    tested: Any = None


def fit(config: Config, data: Rows | LightningDataModule, stages: Stages | None = None) -> Fit:
    """Split the data, train the config's method and calibrate it. The global random state is left alone.

    With `trainer.devices` above 1, every process calls this with the same data, and gets the same model.

    Args:
        config: The result of `compose`.
        data: A table's rows, a data module of the user's own, or the result of `split_data`.
        stages: What runs each stage, by default `Stages`.

    Examples:
        >>> from torchregress.methods.config import compose
        >>> x = torch.randn(200, 2)
        >>> config = compose({"method": "gaussian", "backbone": "linear"})
        >>> fit(config, Rows.from_arrays(x, x[:, 0] + torch.randn(200))).model.calibrated
        True
    """
    stages = stages or Stages(config.trainer, config.seed)
    stages.check()
    with reproducible(config.seed, config.trainer.threads):
        method = build_method(config)
        return fit_method(
            method, data if isinstance(data, Splits) else split_data(data, method, config.trainer), stages
        )


def split_data(
    data: Rows | LightningDataModule, method: Method, settings: TrainerConfig, rest: Remainder | None = None
) -> Splits:
    """Rows or a user's data module, with the parts that a method needs kept apart.

    Args:
        rest: The other rows of a table too large for memory.
    """
    split = split_settings(method, settings, len(data) if isinstance(data, Rows) else None)
    if isinstance(data, Rows) and not data.complete.all():
        split["complete"] = not method.build_loss(1, len(data.targets)).objective_type.masks
    crossed = crosses(method, data, rest is not None, settings.effort, split)
    if isinstance(data, Rows):
        split["base"] = method.backbone.arguments.get("base") if method.linear else None
        module = (
            CrossDataModule if crossed else SeriesDataModule if rolls(method, data) else RegressionDataModule
        )
        return module(data, rest, by_group=method.by_group, linear=method.linear, **split)
    if devices.rank() % settings.devices == 0:
        data.prepare_data()
    # The other processes wait for any download.
    devices.from_first(None)
    return LoaderSplits.of(data, settings.batch_size, **split)


def split_settings(method: Method, settings: TrainerConfig, n: int | None = None) -> dict[str, Any]:
    """The arguments of `split_rows` that a method needs, for a table of `n` rows or for other data."""
    fraction = settings.validation_fraction
    if fraction is None:
        # A stack is fitted to the rows that the folds hold out, and on a small table needs most of them.
        fraction = min(max(ROWS_IN_A_FOLD / max(n, 1), 0.1), 0.2) if n is not None and method.stack else 0.1
    return {
        "coverage": method.coverage,
        "test_fraction": settings.test_fraction,
        "validation_fraction": 0 if method.linear else fraction,
        # Members that stop together need rows that none of them has seen.
        "folds": 1 if method.own_backbone else min(settings.folds or method.members, method.members),
        "calibrate": method.calibrate,
        "seed": method.seed,
    }


def fit_method(method: Method, data: Splits, stages: Stages) -> Fit:
    """`fit`, from objects alone."""
    if isinstance(data, SeriesDataModule):
        return fit_rolling(method, data, stages, fit_method)
    if isinstance(data, CrossDataModule) and method.calibrate:
        return fit_cross(method, data, stages, fit_method)
    settings = stages.settings
    if (encoder := getattr(data, "encoder", None)) is not None:
        method = with_signs(method, encoder)
    with reproducible(method.seed, settings.threads or _threads(data.n_training, settings)):
        setup = Setup(method, data, device=stages.device)
        # Features that never change are computed once, if the rows are in memory.
        cached = setup.fixed and data.in_memory
        with placed(setup.embedding if cached else None, stages.device):
            batches, validation = data.batches(
                setup.sample if cached else None,
                (lambda batch: setup.scaled(setup.features(batch))) if cached else setup.scaled,
                method.members,
                lambda n: settings.batch_size or budget(n, method.own_backbone).batch_size,
            )
        plan = budget(data.n_training, method.own_backbone, settings.effort)
        epochs = math.ceil(plan.steps / len(batches)) if settings.max_epochs is None else settings.max_epochs
        epochs = 0 if method.linear else epochs

        method, facts, useful = choose(setup, stages, plan._replace(steps=epochs * len(batches)))
        if epochs and settings.max_epochs is None:
            epochs = math.ceil(min(plan.steps, useful) / len(batches))
        model = setup.start(method)
        if epochs:
            network = model.backbone if cached else nn.Sequential(model.embedding, model.backbone)  # type: ignore[arg-type]
            best = train_network(
                "network", method, (network, model.loss, model.head), batches, epochs, validation, stages
            )
            if best.weights:
                facts["validation_loss"] = best.losses.mean().item()
                facts["best_epoch"] = int(best.best_epoch.max()) + 1
        with placed(model.embedding, stages.device):
            sample, rows = (setup.sample, batches.to(model.device)) if cached else (None, None)
            stacking = partial(stack, useful=useful) if epochs and stacks(model, setup.sample) else None
            facts |= finish(model, data, stages, sample, rows, stacking)
        stages.refuse_idle()
        if devices.shared(settings):
            # Each process has scored every row once, but unlike processors may round differently.
            state, facts = devices.from_first((model.state_dict(), facts))
            model.load_state_dict(state)
    return Fit(data.wrap(model), data, facts, [*data.notes, *setup.notes])


@contextmanager
def reproducible(seed: int, threads: int | None = None) -> Iterator[None]:
    """Work with a seed and a number of threads, by default one, and put the caller's back afterwards."""
    with _TURN, seeded(seed), torch.inference_mode(False), torch.enable_grad():
        before = torch.get_num_threads()
        token = _CALLER_THREADS.set(_CALLER_THREADS.get(before))
        try:
            with threadpool_limits(threads or 1):
                torch.set_num_threads(threads or 1)
                yield
        finally:
            _CALLER_THREADS.reset(token)
            torch.set_num_threads(before)


def _threads(n: int, settings: TrainerConfig) -> int:
    """As many as the caller gave torch, which a sweep's launcher has already shared out among its jobs."""
    if n < ROWS_FOR_THREADS or devices.shared(settings):
        return 1
    return min(_CALLER_THREADS.get(torch.get_num_threads()), MOST_THREADS)
