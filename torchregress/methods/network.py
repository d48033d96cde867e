"""The first stage of a fit: a linear start, and the network on top of it."""

import math
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import torch

from torchregress._utils.batches import Batch, subsample, take
from torchregress.backbones import Linear
from torchregress.data import RegressionDataModule
from torchregress.data.batches import Batches, Epochs
from torchregress.losses import Objective
from torchregress.methods.module import RegressionModule
from torchregress.methods.soap import SOAP
from torchregress.methods.start import choose_components, component_counts, fit_start
from torchregress.methods.stopping import BestWeights, surely_lower
from torchregress.methods.training import Train
from torchregress.model import Model, build
from torchregress.model.config import Spec

_START_ROWS = 4000
_TRIAL_ROWS, _TRIAL_STEPS = 30_000, 500
_FINISH_OUTPUTS = 4_000_000
_CANDIDATES = {"frequency": (1.0, 0.3), "dropout": (0.15, 0.0)}
"""The backbone's settings that a trial chooses. The first of each stands unless another is surely better."""


class Budget(NamedTuple):
    steps: int
    batch_size: int
    width: int


def budget(n: int) -> Budget:
    """How long to train, and how wide a network, for `n` training rows."""
    batch_size = 128 if n < 2000 else 256 if n < 200_000 else 1024
    return Budget(max(500, round(14 * n**0.5)), batch_size, 64 if n < 10_000 else 128 if n < 25_000 else 192)


def fit_network(spec: Spec, data: RegressionDataModule, train: Train) -> tuple[Model, dict[str, Any]]:
    """The trained, uncalibrated model, and what training chose and found."""
    plan = budget(data.n_training)
    epochs = spec["trainer"]["max_epochs"]
    batches = data.train_dataloader(plan.batch_size)
    epochs = math.ceil(plan.steps / len(batches)) if epochs is None else epochs
    epochs = 0 if spec["backbone"]["name"] == "Linear" else epochs

    spec = _choose(spec | {"data": data.description}, data, train, plan._replace(steps=epochs * len(batches)))
    settled = spec["method"] | spec["backbone"]
    facts = {key: settled[key] for key in ("K", *_CANDIDATES) if key in settled}
    model = _started(spec, data, data.training)
    if epochs:
        best = _train("network", model, batches, epochs, data.validation, train)
        if best.weights:
            facts["validation_loss"] = best.losses.mean().item()
            facts["best_epoch"] = int(best.best_epoch.max()) + 1
    _bound(model, batches)
    seen = subsample(data.seen, max(_START_ROWS, _FINISH_OUTPUTS // model.backbone.intercepts.numel()))
    Objective.of(model.loss).finish(model.outputs(seen), seen)
    return model, facts


def _bound(model: Model, batches: Epochs) -> None:
    """Only locations may pass their training range, and one that is a logarithm may at most double."""
    widest, scaler = torch.zeros_like(model.backbone.gain), model.scaler
    locations = model.loss.n_locations(len(model.targets))
    each = (math.log(2) / scaler.spread).where(scaler.knee.isfinite(), math.inf)
    widest[:locations] = math.log(2) if model.loss.log_link else each.repeat(locations // len(each))
    batches = batches.to(model.device)
    model.backbone.bound(((batch["x"], batch["member_weight"].T > 0) for batch in batches), widest)


def _choose(spec: Spec, data: RegressionDataModule, train: Train, plan: Budget) -> Spec:
    """The spec, with a value for K and for each of the backbone's settings that it leaves open."""
    method, backbone = dict(spec["method"]), spec["backbone"]
    choose_k = "K" in method and method["K"] is None
    if choose_k:
        method["K"] = choose_components(subsample(data.seen, _START_ROWS))
    chosen, nonlinear = _trial(spec | {"method": method}, data, train, plan)
    if choose_k and nonlinear:
        # A linear model's residuals say little of the shapes that a network will find.
        affordable = component_counts(data.n_training, len(spec["data"]["targets"]), rows_each=40)
        method["K"] = max(method["K"], *affordable)
    if backbone.get("width", 1) is None:
        chosen["width"] = plan.width
    return spec | {"method": method, "backbone": backbone | chosen}


def _trial(spec: Spec, data: RegressionDataModule, train: Train, plan: Budget) -> tuple[Spec, bool]:
    """Train each combination of the open settings briefly, as one member of a batch.

    Returns the best combination, and whether it surely beat the linear start.
    """
    open_ = {key: values for key, values in _CANDIDATES.items() if spec["backbone"].get(key, 0) is None}
    grid = [dict(zip(open_, values, strict=True)) for values in product(*open_.values())]
    training, validation = (_first_member(rows) for rows in (data.training, data.validation))
    if not open_ or plan.steps < 60 or not len(validation["x"]):
        return grid[0], plan.steps > 0
    backbone = spec["backbone"] | {key: [choice[key] for choice in grid] for key in open_}
    spec = spec | {"backbone": backbone, "method": spec["method"] | {"members": len(grid)}}
    batches = Batches(
        subsample(training, _TRIAL_ROWS), spec["trainer"]["batch_size"] or plan.batch_size, spec["seed"]
    )
    epochs = math.ceil(min(plan.steps, _TRIAL_STEPS) / len(batches))
    best = _train("trial", _started(spec, data, training), batches, epochs, validation, train)
    winner = int(best.losses.mean(1).argmin())
    nonlinear = bool(surely_lower(best.losses[winner], best.start[winner], 2))
    return grid[winner if surely_lower(best.losses[winner], best.losses[0]) else 0], nonlinear


def _first_member(rows: Batch) -> Batch:
    share = rows["member_weight"][:, :1]
    rows = take(rows | {"member_weight": share}, share[:, 0] > 0)
    return rows | {"member_weight": rows["member_weight"] / rows["member_weight"].mean()}


def _started(spec: Spec, data: RegressionDataModule, rows: Batch) -> Model:
    model = build(spec)
    model.scaler.load_state_dict(data.scaler.state_dict())
    if model.masses is not None and data.masses is not None:
        model.masses.load_state_dict(data.masses.state_dict())
    exact = isinstance(model.backbone, Linear)
    limit = max(_START_ROWS, 50_000 // len(model.backbone.gain))
    rows = Objective.of(model.loss).screen(rows if exact else subsample(rows, limit))
    fit_start(model.backbone, model.loss, rows, Objective.of(model.loss).start(rows), exact, model.head)
    return model


def _train(
    stage: str, model: Model, batches: Epochs, epochs: int, validation: Batch, train: Train
) -> BestWeights:
    settings = model.spec["trainer"]
    # The decay over a whole run is held fixed, so that a long run is not shrunk more than a short one.
    decay = settings["weight_decay"] / max(settings["learning_rate"] * epochs * len(batches), 1)
    optimizer = partial(SOAP, lr=settings["learning_rate"], weight_decay=decay)
    module = RegressionModule(model.backbone, model.loss, optimizer=optimizer)
    module.constraint = model.head
    separately = all(p.ndim > 1 and len(p) == model.backbone.members for p in module.parameters())
    best = BestWeights(validation, max(epochs // 3, 3), separately)
    train(stage, module, batches, epochs, [best] if len(validation["x"]) else [])
    return best
