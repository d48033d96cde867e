"""The first stage of a fit: a linear start, and the network on top of it."""

import math
from typing import Any

import torch

from torchregress.backbones import Linear
from torchregress.data import RegressionDataModule
from torchregress.data.batches import capped
from torchregress.losses.base import Batch
from torchregress.methods.module import RegressionModule
from torchregress.methods.start import choose_components, fit_start
from torchregress.methods.stopping import BestWeights
from torchregress.methods.training import Train
from torchregress.model import Model, build, point
from torchregress.spec import Spec

_START_ROWS = 4000


def step_budget(n: int) -> int:
    """How many steps to train on `n` rows."""
    return int(1500 * max(n / 5000, 1) ** 0.5)


def fit_network(spec: Spec, data: RegressionDataModule, train: Train) -> tuple[Model, dict[str, Any]]:
    """The trained, uncalibrated model, and what training found."""
    facts: dict[str, Any] = {}
    if "K" in (method := spec["method"]):
        facts["K"] = method["K"] or choose_components(capped(data.unvalidated, _START_ROWS), data.first_fold)
    model = build(spec | {"method": method | facts, "data": data.description})
    model.units.load_state_dict(data.units.state_dict())

    settings, exact = spec["trainer"], isinstance(model.backbone, Linear)
    start_rows = data.training if exact else capped(data.training, _START_ROWS)
    fit_start(model.backbone, model.loss, start_rows, model.loss.start(start_rows), exact)
    batches = data.train_dataloader()
    epochs = settings["max_epochs"]
    epochs = math.ceil(step_budget(len(data.split.train)) / len(batches)) if epochs is None else epochs
    if epochs and not exact:
        module = RegressionModule(
            model.backbone, model.loss, None, settings["learning_rate"], settings["weight_decay"]
        )
        separately = all(p.ndim > 1 and len(p) == model.backbone.members for p in module.parameters())
        stopping = BestWeights(data.validation, max(epochs // 4, 3), separately)
        train("network", module, batches, epochs, [stopping] if len(data.validation["x"]) else [])
        if stopping.weights:
            facts |= {
                "validation_loss": stopping.best.mean().item(),
                "best_epoch": int(stopping.best_epoch.max()) + 1,
            }
    _finish(model, data.seen)
    return model, facts


def _finish(model: Model, seen: Batch) -> None:
    model.loss.finish(model.outputs(seen), seen)
    sample = capped(seen, _START_ROWS)
    with torch.no_grad():
        prediction = model.loss.predict(model.outputs(sample))
    if not hasattr(prediction, "log_prob"):
        model.typical_error.copy_((sample["y"] - point(prediction)).abs().median(0).values.clamp(min=1e-6))
