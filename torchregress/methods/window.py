"""SLS's second stage: thresholds for the mixture's ellipsoids, and then the window objective."""

from functools import partial
from typing import Any

from torch import nn

from torchregress.data import Batches, RegressionDataModule
from torchregress.data.batches import capped
from torchregress.methods.module import ADAMW, RegressionModule
from torchregress.methods.stopping import BestWeights
from torchregress.methods.training import Train
from torchregress.model import Model


def fit_window(model: Model, data: RegressionDataModule, train: Train) -> dict[str, Any]:
    """Train the model's frontier, and say whether validation kept what the window objective did to it."""
    assert model.window is not None
    training, validation = (
        {"x": model.context(rows, model.outputs(rows)), "y": rows["y"], "share": rows["share"][:, :1]}
        for rows in (capped(data.training, 20_000), capped(data.validation, 2500))
    )
    batches, epochs, warmup = Batches(training, 256, model.spec["seed"]), 6, 3
    window = model.window
    window.warmup_steps = steps = warmup * len(batches)
    window.t0, window.k = steps / 3, 15 / steps
    stopping = BestWeights(validation, epochs, separately=False)
    module = RegressionModule(nn.Identity(), window, optimizer=partial(ADAMW, lr=3e-3))
    train("window", module, batches, epochs, [stopping] if len(validation["x"]) else [])
    return {"window_kept": not stopping.weights or int(stopping.best_epoch) >= warmup}
