"""The first stage of a fit: a linear start, and the network on top of it."""

import math
from functools import partial
from itertools import product
from typing import Any

from torchregress.backbones import Linear
from torchregress.data import RegressionDataModule
from torchregress.data.batches import Batches, Epochs, capped, take
from torchregress.losses.base import Batch
from torchregress.methods.module import RegressionModule
from torchregress.methods.soap import SOAP
from torchregress.methods.start import choose_components, component_counts, fit_start
from torchregress.methods.stopping import BestWeights, surely_lower
from torchregress.methods.training import Train
from torchregress.model import Model, build
from torchregress.spec import Spec

_START_ROWS = 4000
_TRIAL_ROWS = 30_000
_CANDIDATES = {"frequency": (1.0, 0.3), "dropout": (0.15, 0.0)}
"""The backbone's settings that a trial chooses. The first of each stands unless another is surely better."""


def budget(n: int) -> tuple[int, int]:
    """The number of steps, and of rows in each, for `n` training rows."""
    steps = int(max(500, 14 * n**0.5))
    return steps, 128 if n < 2000 else 256 if n < 200_000 else 1024


def fit_network(spec: Spec, data: RegressionDataModule, train: Train) -> tuple[Model, dict[str, Any]]:
    """The trained, uncalibrated model, and what training found."""
    spec, facts = spec | {"data": data.description}, {}
    steps, batch_size = budget(data.n_training)
    batches, epochs = data.train_dataloader(batch_size), spec["trainer"]["max_epochs"]
    epochs = math.ceil(steps / len(batches)) if epochs is None else epochs
    epochs = 0 if spec["backbone"]["name"] == "Linear" else epochs

    if free := spec["method"].get("K", 1) is None:
        K = choose_components(capped(data.seen, _START_ROWS))
        spec["method"] = spec["method"] | {"K": K}
    chosen, nonlinear = _trial(spec, data, train, 0.3 * epochs * len(batches), batch_size)
    spec["backbone"] = spec["backbone"] | chosen
    if free and nonlinear:
        # A linear model's residuals say little of the shapes that a network will find.
        spec["method"]["K"] = max(
            K, component_counts(data.n_training, len(data.description["targets"]), 20)[-1]
        )

    model = _started(spec, data, data.training)
    if epochs:
        best = _train("network", model, batches, epochs, data.validation, train)
        facts = chosen | (
            {"validation_loss": best.losses.mean().item(), "best_epoch": int(best.best_epoch.max()) + 1}
            if best.weights
            else {}
        )
    model.loss.finish(model.outputs(data.seen), data.seen)
    return model, ({"K": spec["method"]["K"]} if "K" in spec["method"] else {}) | facts


def _trial(
    spec: Spec, data: RegressionDataModule, train: Train, steps: float, batch_size: int
) -> tuple[Spec, bool]:
    """Train each combination of the open settings briefly, as one member of a batch.

    Returns the best combination, and whether any of them surely beat the linear start.
    """
    open_ = {key: values for key, values in _CANDIDATES.items() if spec["backbone"].get(key, 0) is None}
    grid = [dict(zip(open_, values, strict=True)) for values in product(*open_.values())]
    training, validation = (_first_member(rows) for rows in (data.training, data.validation))
    if not open_ or steps < 20 or not len(validation["x"]):
        return grid[0], steps > 0
    backbone = spec["backbone"] | {key: [choice[key] for choice in grid] for key in open_}
    spec = spec | {"backbone": backbone, "method": spec["method"] | {"members": len(grid)}}
    batches = Batches(
        capped(training, _TRIAL_ROWS), spec["trainer"]["batch_size"] or batch_size, spec["seed"]
    )
    best = _train(
        "trial",
        _started(spec, data, training),
        batches,
        math.ceil(min(steps, 1000) / len(batches)),
        validation,
        train,
    )
    winner = int(best.losses.mean(1).argmin())
    nonlinear = bool(surely_lower(best.losses[winner], best.start[winner], 2))
    return grid[winner if surely_lower(best.losses[winner], best.losses[0], 0.5) else 0], nonlinear


def _first_member(rows: Batch) -> Batch:
    share = rows["share"][:, :1]
    rows = take(rows | {"share": share}, share[:, 0] > 0)
    return rows | {"share": rows["share"] / rows["share"].mean()}


def _started(spec: Spec, data: RegressionDataModule, rows: Batch) -> Model:
    model = build(spec)
    model.units.load_state_dict(data.units.state_dict())
    exact = isinstance(model.backbone, Linear)
    rows = rows if exact else capped(rows, _START_ROWS)
    fit_start(model.backbone, model.loss, rows, model.loss.start(rows), exact)
    return model


def _train(
    stage: str, model: Model, batches: Epochs, epochs: int, validation: Batch, train: Train
) -> BestWeights:
    settings = model.spec["trainer"]
    # The decay over a whole run is held fixed, so that a long run is not shrunk more than a short one.
    decay = settings["weight_decay"] / max(settings["learning_rate"] * epochs * len(batches), 1)
    optimizer = partial(SOAP, lr=settings["learning_rate"], weight_decay=decay)
    module = RegressionModule(model.backbone, model.loss, optimizer=optimizer)
    separately = all(p.ndim > 1 and len(p) == model.backbone.members for p in module.parameters())
    best = BestWeights(validation, max(epochs // 3, 3), separately)
    train(stage, module, batches, epochs, [best] if len(validation["x"]) else [])
    return best
