"""What follows a network's training: the limits on its outputs, SLS's window, and calibration."""

import math
from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import nn

from torchregress._utils.batches import Batch, size, split, subsample
from torchregress.data import Batches
from torchregress.data.splits import Sample, Splits
from torchregress.methods.module import ADAMW, RegressionModule
from torchregress.methods.setup import START_ROWS
from torchregress.methods.stopping import BestWeights
from torchregress.methods.training import Stages
from torchregress.model import Model
from torchregress.model.predictor import ROWS_AT_ONCE

_FINISH_OUTPUTS = 4_000_000

WINDOW_ROWS, WINDOW_BATCH, WINDOW_RATE = 20_000, 384, 7e-3
WINDOW_STEPS, ROWS_FOR_A_STEP = 200, 100
"""The window trains for this many steps, and one more for every so many rows."""

WINDOW_DRAWS = 32


def finish(
    model: Model,
    data: Splits,
    stages: Stages | None,
    sample: Sample | None = None,
    batches: Iterable[Batch] | None = None,
) -> dict[str, Any]:
    """Fit all that depends on a model's trained weights, and calibrate it. Returns what that found.

    Args:
        stages: What trains SLS's window. Without it, the window keeps the mixture's own ellipsoids.
        sample, batches: The data's sample and its training batches, as features in training units, if they
            are at hand.
    """
    model.reset()
    sample = sample or data.sample(lambda batch: model.scale(model.embed(batch)), model.method.members)
    _bound(model, split(sample.training, ROWS_AT_ONCE) if batches is None else batches)
    rows = subsample(sample.rows, max(START_ROWS, _FINISH_OUTPUTS // model.backbone.intercepts.numel()))
    model.objective.finish(model.outputs(rows), rows)
    if model.embedding is not None:
        model.embedding.remember(rows["x"])
    facts = {} if model.window is None or stages is None else _fit_window(model, sample, stages)
    if model.method.calibrate:
        model.calibrate(data.held_out("calibration", model.embed))
    return facts


def _bound(model: Model, batches: Iterable[Batch]) -> None:
    """Only locations may pass their training range, and one that is a logarithm may at most double."""
    widest, scaler = torch.zeros_like(model.backbone.gain), model.scaler
    locations = model.loss.n_locations(len(model.targets))
    each = (math.log(2) / scaler.spread).where(scaler.knee.isfinite(), math.inf)
    widest[:locations] = math.log(2) if model.loss.log_link else each.repeat(locations // len(each))
    model.backbone.bound(((batch["x"], batch["member_weight"].T > 0) for batch in batches), widest)


def _fit_window(model: Model, sample: Sample, stages: Stages) -> dict[str, Any]:
    """Train the frontier, and keep the result if it makes the validation rows' regions smaller."""
    window, validated = model.window, bool(sample.held_out.any())
    assert window is not None
    training = _contexts(model, subsample(sample.training, WINDOW_ROWS))
    validation = _contexts(model, sample.validation) if validated else {}
    batches = Batches(training, WINDOW_BATCH, model.method.seed)
    epochs = math.ceil((WINDOW_STEPS + size(training) / ROWS_FOR_A_STEP) / len(batches))
    if stages.settings.max_epochs is not None:
        epochs = min(epochs, max(stages.settings.max_epochs, 1))
    steps = epochs * len(batches)
    window.warmup_steps, window.t0, window.k = steps // 10, steps / 4, 15 / steps

    # Only the end is judged: volumes are so noisy that the best of several epochs would be the luckiest.
    best = BestWeights(validation, epochs, separately=False, errors=0, first=epochs - 1)
    module = RegressionModule(
        nn.Identity(), window.requires_grad_(), optimizer=partial(ADAMW, lr=WINDOW_RATE)
    )
    stages("window", module, batches, epochs, [best] if validated else [])
    window.requires_grad_(False)
    return {"window_kept": not best.weights or int(best.best_epoch) >= 0}


def _contexts(model: Model, rows: Batch) -> Batch:
    outputs = model.outputs(rows)
    draws = model.loss.predict(outputs).sample((WINDOW_DRAWS,)).transpose(0, 1)  # type: ignore[union-attr]
    return {
        "x": model.context(outputs),
        "y": rows["y"],
        "draws": draws,
        "member_weight": rows["member_weight"][:, :1],
    }
