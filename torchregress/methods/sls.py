"""SLS's second stage: thresholds for the mixture's ellipsoids, and then the window objective."""

import math
from functools import partial
from typing import Any

from torch import nn

from torchregress._utils.batches import Batch, subsample
from torchregress.data import Batches, RegressionDataModule
from torchregress.methods.module import ADAMW, RegressionModule
from torchregress.methods.stopping import BestWeights
from torchregress.methods.training import Train
from torchregress.model import Model


def fit_window(model: Model, data: RegressionDataModule, train: Train) -> dict[str, Any]:
    """Train the model's frontier, and keep the result if it makes the validation rows' regions smaller."""
    assert model.window is not None
    training, validation = (
        _contexts(model, subsample(data.training, 20_000)),
        _contexts(model, data.validation),
    )
    batches = Batches(training, 384, model.spec["seed"])
    window = model.window
    epochs = math.ceil((200 + len(training["x"]) / 100) / len(batches))
    if (asked := model.spec["trainer"]["max_epochs"]) is not None:
        epochs = min(epochs, max(asked, 1))
    steps = epochs * len(batches)
    window.warmup_steps, window.t0, window.k = steps // 10, steps / 4, 15 / steps

    # Only the end is judged: volumes are so noisy that the best of several epochs would be the luckiest.
    best = BestWeights(validation, epochs, separately=False, errors=0, first=epochs - 1)
    module = RegressionModule(nn.Identity(), window, optimizer=partial(ADAMW, lr=7e-3))
    train("window", module, batches, epochs, [best] if len(validation["x"]) else [])
    return {"window_kept": not best.weights or int(best.best_epoch) >= 0}


def _contexts(model: Model, rows: Batch) -> Batch:
    if not len(rows["x"]):
        return rows
    outputs = model.outputs(rows)
    draws = model.loss.predict(outputs).sample((32,)).transpose(0, 1)  # type: ignore[union-attr]
    return {
        "x": model.context(outputs),
        "y": rows["y"],
        "draws": draws,
        "member_weight": rows["member_weight"][:, :1],
    }
