"""What follows a network's training: the limits on its outputs, the stack, SLS's window, and calibration."""

import math
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from torchregress._utils.batches import Batch, is_complete, size, split, subsample, take
from torchregress.data import Batches
from torchregress.data.splits import Sample, Splits
from torchregress.losses import Objective
from torchregress.methods.module import ADAMW, RegressionModule
from torchregress.methods.setup import START_ROWS
from torchregress.methods.stopping import BestWeights
from torchregress.methods.training import Stages
from torchregress.model import Model
from torchregress.model.predictor import ROWS_AT_ONCE

_FINISH_OUTPUTS, _STACKED_ROWS = 4_000_000, 100_000

WINDOW_ROWS, WINDOW_BATCH, WINDOW_RATE = 20_000, 384, 7e-3
WINDOW_STEPS, ROWS_FOR_A_STEP = 200, 100
"""The window trains for this many steps, and one more for every so many rows."""

WINDOW_DRAWS, WINDOW_VALIDATION_ROWS = 32, 3000


def finish(
    model: Model,
    data: Splits,
    stages: Stages | None,
    sample: Sample | None = None,
    batches: Iterable[Batch] | None = None,
    stacking: Callable[[Model, Sample, Stages], Sample] | None = None,
) -> dict[str, Any]:
    """Fit all that depends on a model's trained weights, and calibrate it. Returns what that found.

    Args:
        stages: What trains SLS's window. Without it, the window keeps the mixture's own ellipsoids.
        sample, batches: The data's sample and its training batches, as features in training units, if they
            are at hand.
        stacking: What gives the model its stack, and the sample the learners' predictions out of fold.
    """
    model.reset()
    sample = sample or data.sample(model.embed, model.method.members).map(model.scale)
    _bound(model, split(sample.training, ROWS_AT_ONCE) if batches is None else batches)
    rows = subsample(sample.rows, max(START_ROWS, _FINISH_OUTPUTS // model.backbone.intercepts.numel()))
    _bound_widths(model, rows)
    facts: dict[str, Any] = {}
    if stacking is not None and stages is not None:
        sample = stacking(model, sample, stages)
    if model.stack is not None:
        facts |= {f"weight_of_{name}": weight for name, weight in model.stack.weights.items()}
        rows = subsample(rows, _STACKED_ROWS)
    # A stack is costly to run, and most objectives have nothing to finish.
    if type(model.objective).finish is not Objective.finish:
        model.objective.finish(model.outputs(rows), rows)
    if model.embedding is not None:
        model.embedding.remember(rows["x"])
    if model.window is not None and stages is not None:
        facts |= _fit_window(model, sample, stages)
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


def _bound_widths(model: Model, rows: Batch) -> None:
    """No part of a distribution need be wider than the largest error that the training rows show."""
    if not model.method.linear:
        model.limits.widest.copy_(model.objective.widest(model.outputs(rows), rows))


def _fit_window(model: Model, sample: Sample, stages: Stages) -> dict[str, Any]:
    """Train the frontier, and keep the result if it makes the validation rows' regions smaller."""
    whole = is_complete(sample.rows)
    sample = Sample(take(sample.rows, whole), sample.held_out[whole])
    if not whole.any():
        return {}
    window, validated = model.window, bool(sample.held_out.any())
    assert window is not None
    # Trees nearly reproduce their training rows, so there the window learns from the network alone.
    rows = subsample(sample.training, WINDOW_ROWS)
    outputs = model.outputs(rows, stacked=False)
    draws = model.loss.predict(outputs).sample((WINDOW_DRAWS,)).transpose(0, 1)  # type: ignore[union-attr]
    training = _contexts(model, rows, outputs) | {"draws": draws}
    validation = (
        _held_out_contexts(model, subsample(sample.validation, WINDOW_VALIDATION_ROWS)) if validated else {}
    )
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


def _held_out_contexts(model: Model, rows: Batch) -> Batch:
    """Each row's context under the members that never trained on it."""
    outputs, held = model.outputs(rows), rows["member_weight"].T > 0
    if not held.all():
        outputs = outputs.take_along_dim(held.int().argmax(0)[None, :, None], 0)
    return _contexts(model, rows, outputs)


def _contexts(model: Model, rows: Batch, outputs: Tensor) -> Batch:
    weights = rows["member_weight"].amax(1, True)
    return {"x": model.context(outputs), "y": rows["y"], "member_weight": weights / weights.mean()}
