"""The network's stages: a short trial of its open settings, and its training."""

import math
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import nn

from torchregress._utils.batches import Batch, subsample
from torchregress.data import Batches
from torchregress.data.batches import Epochs
from torchregress.methods.building import build_part
from torchregress.methods.config import PartConfig, TrainerConfig
from torchregress.methods.effort import Budget
from torchregress.methods.module import ADAMW, RegressionModule, Scheduler
from torchregress.methods.setup import Setup
from torchregress.methods.soap import SOAP
from torchregress.methods.stopping import BestWeights, surely_lower
from torchregress.methods.training import Stages
from torchregress.model import Method

LEARNING_RATE, WEIGHT_DECAY = 0.01, 0.8
OWN_LEARNING_RATE = 0.003
"""For a user's own backbone, whose weights are not decayed, since they may be pretrained."""

BINS = 32

_TRIAL_ROWS, _TRIAL_STEPS, _TRIAL_WIDTH = 30_000, 500, 64
_FEWEST_STEPS_TO_TRY, _FEWEST_STEPS = 60, 150


class Trial(NamedTuple):
    """What a short trial found.

    Attributes:
        chosen: The best values of the backbone's open settings.
        nonlinear: Whether they surely beat the linear start.
        steps: The most steps that are of use, which is finite if the trial began to overfit early.
    """

    chosen: dict[str, Any]
    nonlinear: bool
    steps: float = math.inf


def settled(method: Method, width: int, chosen: dict[str, Any] | None = None) -> Method:
    """The method, with a value for each of its backbone's open settings: the `chosen`, or else the first."""
    values = {key: options[0] for key, options in _open_settings(method).items()} | (chosen or {})
    if not method.own_backbone and method.backbone.arguments.get("width", 1) is None:
        values["width"] = width
    if not method.own_backbone and method.backbone.arguments.get("bins", 0) is None:
        # Knots would undo a bound on the slope, and corrections for noisy features need a smooth network.
        smooth = method.constraint.spectral_norm is not None or "x_error" in getattr(
            method.loss.kind, "roles", ()
        )
        values["bins"] = 0 if smooth else BINS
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


def choose(setup: Setup, stages: Stages, plan: Budget) -> tuple[Method, dict[str, Any], float]:
    """The method with all that it left open filled in, those choices, and the most steps that are of use."""
    trial = _trial(setup, stages, plan)
    method = settled(setup.method, plan.width, trial.chosen)
    method = setup.for_a_network(method) if trial.nonlinear else method
    arguments = {**method.loss.arguments, **method.backbone.arguments}
    names = ("K", "penalty", *({} if method.own_backbone else method.backbone.kind.candidates))
    return method, {key: arguments[key] for key in names if key in arguments}, trial.steps


def _trial(setup: Setup, stages: Stages, plan: Budget) -> Trial:
    """Train each combination of the backbone's open settings briefly, as one member of a batch."""
    method, open_ = setup.method, _open_settings(setup.method)
    sample = replace(setup.sample, held_out=setup.sample.held_out[:, :1])
    if not open_ or plan.steps < _FEWEST_STEPS_TO_TRY or not sample.held_out.any():
        return Trial({}, plan.steps > 0)
    grid = [dict(zip(open_, values, strict=True)) for values in product(*open_.values())]
    together = settled(method, _TRIAL_WIDTH, {key: [choice[key] for choice in grid] for key in open_})
    model = setup.start(replace(together, members=len(grid)), sample.training)
    batches = Batches(
        subsample(sample.training, _TRIAL_ROWS), stages.settings.batch_size or plan.batch_size, method.seed
    )
    epochs = math.ceil(min(plan.steps, _TRIAL_STEPS) / len(batches))
    best = train_network(
        "trial",
        model.method,
        (model.backbone, model.loss, model.head),
        batches,
        epochs,
        [sample.validation],
        stages,
    )
    winner = int(best.losses.mean(1).argmin())
    nonlinear = bool(surely_lower(best.losses[winner], best.start[winner], 2))
    chosen = winner if surely_lower(best.losses[winner], best.losses[0]) else 0
    peak = int(best.best_epoch[chosen]) + 1
    if 2 * peak > epochs or setup.data.n_training > _TRIAL_ROWS:
        return Trial(grid[chosen], nonlinear)
    # A schedule that ends soon after the peak has cooled down by then.
    return Trial(grid[chosen], nonlinear, max(3 * peak * len(batches), _FEWEST_STEPS))


def train_network(
    stage: str,
    method: Method,
    parts: tuple[nn.Module, nn.Module, nn.Module | None],
    batches: Epochs,
    epochs: int,
    validation: Iterable[Batch],
    stages: Stages,
) -> BestWeights:
    """Train a network, a loss and a head, and leave each member with the weights of its best epoch."""
    optimizer, scheduler = optimisation(method, stages.settings, epochs * len(batches), epochs)
    module = RegressionModule(*parts, optimizer, scheduler)
    separately = not method.own_backbone and all(
        each.ndim > 1 and len(each) == method.members for each in module.parameters()
    )
    best = BestWeights(validation, max(epochs // 3, 3), separately)
    stages(stage, module, batches, epochs, [best] if validation else [])
    return best
