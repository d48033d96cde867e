"""The recipe: from data to a calibrated model, by a linear start, a trial, the network and `finish`."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from threading import RLock
from typing import Any, NamedTuple

import torch
from lightning.pytorch import LightningDataModule
from threadpoolctl import threadpool_limits
from torch import nn

from torchregress._utils.batches import Batch, subsample
from torchregress.data import Batches, RegressionDataModule
from torchregress.data.batches import Epochs
from torchregress.data.loaders import LoaderSplits
from torchregress.data.splits import Splits
from torchregress.data.streaming import Remainder
from torchregress.methods import devices
from torchregress.methods.building import build_method, build_part
from torchregress.methods.config import Config, PartConfig, TrainerConfig
from torchregress.methods.finishing import finish
from torchregress.methods.module import ADAMW, RegressionModule, Scheduler
from torchregress.methods.setup import Setup, placed
from torchregress.methods.soap import SOAP
from torchregress.methods.stopping import BestWeights, surely_lower
from torchregress.methods.training import Stages
from torchregress.model import Method, Model
from torchregress.model.model import seeded
from torchregress.model.table import with_signs
from torchregress.tables import Rows

LEARNING_RATE, WEIGHT_DECAY = 0.01, 0.8
OWN_LEARNING_RATE = 0.003
"""For a user's own backbone, whose weights are not decayed, since they may be pretrained."""

_TRIAL_ROWS, _TRIAL_STEPS = 30_000, 500
_FEWEST_STEPS_TO_TRY = 60

_TURN = RLock()
"""Threads share torch's generator, so their fits take turns to stay reproducible."""


@dataclass
class Fit:
    """A fitted model, the data as it was split, what training found, such as K, and notes for the user."""

    model: Any
    data: Any
    facts: dict[str, Any]
    notes: list[str]


class Budget(NamedTuple):
    steps: int
    batch_size: int
    width: int


def budget(n: int, own_backbone: bool = False) -> Budget:
    """How long to train, and how wide a network, for `n` training rows."""
    steps, width = max(500, round(14 * n**0.5)), 64 if n < 10_000 else 128 if n < 25_000 else 192
    if own_backbone:
        # It has no linear start, and its optimiser is of the first order.
        return Budget(2 * steps, 64 if n < 200_000 else 256, width)
    return Budget(steps, 128 if n < 2000 else 256 if n < 200_000 else 1024, width)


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
    split = split_settings(method, settings)
    if isinstance(data, Rows):
        split["base"] = method.backbone.arguments.get("base") if method.linear else None
        return RegressionDataModule(data, rest, by_group=method.by_group, linear=method.linear, **split)
    if devices.rank() % settings.devices == 0:
        data.prepare_data()
    # The other processes wait for any download.
    devices.from_first(None)
    return LoaderSplits.of(data, settings.batch_size, **split)


def split_settings(method: Method, settings: TrainerConfig) -> dict[str, Any]:
    """The arguments of `split_rows` that a method needs."""
    # Members that are judged together need rows that none of them has seen.
    together = method.trains_frontier or method.own_backbone
    return {
        "coverage": method.coverage,
        "test_fraction": settings.test_fraction,
        "validation_fraction": 0 if method.linear else settings.validation_fraction,
        "folds": 1 if together else min(settings.folds, method.members),
        "calibrate": method.calibrate,
        "seed": method.seed,
    }


def fit_method(method: Method, data: Splits, stages: Stages) -> Fit:
    """`fit`, from objects alone."""
    settings = stages.settings
    if (encoder := getattr(data, "encoder", None)) is not None:
        method = with_signs(method, encoder)
    with reproducible(method.seed, settings.threads):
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
        plan = budget(data.n_training, method.own_backbone)
        epochs = math.ceil(plan.steps / len(batches)) if settings.max_epochs is None else settings.max_epochs
        epochs = 0 if method.linear else epochs

        method, facts = _choose(setup, stages, plan._replace(steps=epochs * len(batches)))
        model = setup.start(method)
        if epochs:
            network = model.backbone if cached else nn.Sequential(model.embedding, model.backbone)  # type: ignore[arg-type]
            best = _train("network", model, network, batches, epochs, validation, stages)
            if best.weights:
                facts["validation_loss"] = best.losses.mean().item()
                facts["best_epoch"] = int(best.best_epoch.max()) + 1
        with placed(model.embedding, stages.device):
            known = (setup.sample, batches.to(model.device)) if cached else ()
            facts |= finish(model, data, stages, *known)
        stages.refuse_idle()
        if devices.shared(settings):
            # Each process has scored every row once, but unlike processors may round differently.
            state, facts = devices.from_first((model.state_dict(), facts))
            model.load_state_dict(state)
    return Fit(data.wrap(model), data, facts, [*data.notes, *setup.notes])


@contextmanager
def reproducible(seed: int, threads: int = 1) -> Iterator[None]:
    """Work with a seed and a number of threads, and put the caller's back afterwards."""
    with _TURN, seeded(seed), torch.inference_mode(False), torch.enable_grad():
        before = torch.get_num_threads()
        try:
            with threadpool_limits(threads):
                torch.set_num_threads(threads)
                yield
        finally:
            torch.set_num_threads(before)


def settled(method: Method, width: int, chosen: dict[str, Any] | None = None) -> Method:
    """The method, with a value for each of its backbone's open settings: the `chosen`, or else the first."""
    values = {key: options[0] for key, options in _open_settings(method).items()} | (chosen or {})
    if not method.own_backbone and method.backbone.arguments.get("width", 1) is None:
        values["width"] = width
    return replace(method, backbone=method.backbone.with_arguments(**values))


def optimisation(method: Method, settings: TrainerConfig, steps: int, epochs: int) -> tuple[Any, Scheduler]:
    """What makes the optimiser of a stage, and its schedule."""
    scheduler: Any = settings.scheduler
    if scheduler not in (None, "one_cycle"):
        part = build_part(PartConfig.parse(scheduler, "trainer.scheduler"), noun="scheduler")
        scheduler = partial(_schedule, part, steps, epochs)
    if settings.optimizer is not None:
        part = build_part(PartConfig.parse(settings.optimizer, "trainer.optimizer"), noun="optimiser")
        return part.build, scheduler
    rate, decay = (OWN_LEARNING_RATE, 0.0) if method.own_backbone else (LEARNING_RATE, WEIGHT_DECAY)
    rate = rate if settings.learning_rate is None else settings.learning_rate
    decay = decay if settings.weight_decay is None else settings.weight_decay
    # The decay over a whole run is held fixed, so that a long run is not shrunk more than a short one.
    optimizer: Any = ADAMW if method.own_backbone else SOAP
    return partial(optimizer, lr=rate, weight_decay=decay / max(rate * steps, 1)), scheduler


def _schedule(part: Any, steps: int, epochs: int, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    """A scheduler that asks for `total_steps` follows the steps, and any other the epochs."""
    scheduler = part.build(optimizer, total_steps=steps, T_max=epochs)
    if isinstance(scheduler, dict):
        return scheduler
    return {"scheduler": scheduler, "interval": "step" if hasattr(scheduler, "total_steps") else "epoch"}


def _open_settings(method: Method) -> dict[str, tuple]:
    candidates = {} if method.own_backbone else method.backbone.kind.candidates
    return {
        key: values for key, values in candidates.items() if method.backbone.arguments.get(key, 0) is None
    }


def _choose(setup: Setup, stages: Stages, plan: Budget) -> tuple[Method, dict[str, Any]]:
    """The method with all that it left open filled in, and those choices."""
    chosen, nonlinear = _trial(setup, stages, plan)
    method = settled(setup.method, plan.width, chosen)
    method = setup.for_a_network(method) if nonlinear else method
    arguments = {**method.loss.arguments, **method.backbone.arguments}
    names = ("K", "penalty", *({} if method.own_backbone else method.backbone.kind.candidates))
    return method, {key: arguments[key] for key in names if key in arguments}


def _trial(setup: Setup, stages: Stages, plan: Budget) -> tuple[dict[str, Any], bool]:
    """Train each combination of the backbone's open settings briefly, as one member of a batch.

    Returns the best combination, and whether it surely beat the linear start.
    """
    method, open_ = setup.method, _open_settings(setup.method)
    sample = replace(setup.sample, held_out=setup.sample.held_out[:, :1])
    if not open_ or plan.steps < _FEWEST_STEPS_TO_TRY or not sample.held_out.any():
        return {}, plan.steps > 0
    grid = [dict(zip(open_, values, strict=True)) for values in product(*open_.values())]
    backbone = method.backbone.with_arguments(**{key: [choice[key] for choice in grid] for key in open_})
    model = setup.start(replace(method, backbone=backbone, members=len(grid)), sample.training)
    batches = Batches(
        subsample(sample.training, _TRIAL_ROWS), stages.settings.batch_size or plan.batch_size, method.seed
    )
    epochs = math.ceil(min(plan.steps, _TRIAL_STEPS) / len(batches))
    best = _train("trial", model, model.backbone, batches, epochs, [sample.validation], stages)
    winner = int(best.losses.mean(1).argmin())
    nonlinear = bool(surely_lower(best.losses[winner], best.start[winner], 2))
    return grid[winner if surely_lower(best.losses[winner], best.losses[0]) else 0], nonlinear


def _train(
    stage: str,
    model: Model,
    network: nn.Module,
    batches: Epochs,
    epochs: int,
    validation: Iterable[Batch],
    stages: Stages,
) -> BestWeights:
    method = model.method
    optimizer, scheduler = optimisation(method, stages.settings, epochs * len(batches), epochs)
    module = RegressionModule(network, model.loss, model.head, optimizer, scheduler)
    separately = not method.own_backbone and all(
        each.ndim > 1 and len(each) == method.members for each in module.parameters()
    )
    best = BestWeights(validation, max(epochs // 3, 3), separately)
    stages(stage, module, batches, epochs, [best] if validation else [])
    return best
