"""Stacking: which learners stand beside the network, and what they are fitted to."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from torchregress._utils.batches import split, subsample, take
from torchregress.backbones import MLP
from torchregress.data import Batches
from torchregress.data.splits import Sample
from torchregress.losses import MSELoss, Objective
from torchregress.methods import devices
from torchregress.methods.blending import fit_stack
from torchregress.methods.effort import Effort, budget
from torchregress.methods.learners import Learned, Problem, fit_kernel, fit_lasso, fit_ridge, fit_trees
from torchregress.methods.network import train_network
from torchregress.methods.setup import START_ROWS
from torchregress.methods.start import fit_start
from torchregress.methods.training import Stages
from torchregress.model import Model
from torchregress.model.learners import MeanNetwork
from torchregress.model.predictor import ROWS_AT_ONCE

FEWEST_ROWS, NETWORK_ROWS = 25, 150
"""The fewest rows for any learner, and for a second network."""

MOST_TARGETS = 4
"""Trees and the lasso are fitted target by target, so they step aside for more than this."""

TREE_ROWS, DEEP_TREE_ROWS, KERNEL_ROWS = 200_000, 2000, 2500
"""The most rows that trees are grown on, the fewest for deep ones, and the most for a kernel."""

ROWS_FOR_A_SLOPE = 50
"""With more rows than this for each feature, the network's linear start is as good as any penalised line."""

_UNSUITED_ROLES = {"lower", "entry", "x_error", "y_error"}


def stacks(model: Model, sample: Sample) -> bool:
    """Whether other learners may correct this model.

    They would break a monotone or a Lipschitz network, and know nothing of censoring or measurement errors.
    """
    method, locations = model.method, model.loss.n_locations(len(model.targets))
    return (
        method.stack
        and model.embedding is None
        and model.objective.stackable
        and locations > 0
        and locations % len(model.targets) == 0
        and not (model.backbone.monotone or method.constraint.spectral_norm is not None)
        and not _UNSUITED_ROLES.intersection(model.schema.roles)
        and len(sample.held_out) >= FEWEST_ROWS
        and bool(sample.held_out.any())
    )


def stack(model: Model, sample: Sample, stages: Stages, useful: float = math.inf) -> Sample:
    """Give a trained model the stack of those learners that help it, if any do.

    Args:
        useful: The most steps that a network could put to use.

    Returns:
        The sample, whose held-out rows have the predictions of learners that were fitted without them.
    """
    problem, arguments = least_squares_problem(model, sample), {}
    learned = fit_learners(problem, model.loss.log_link, stages.settings.effort, model.method.seed)
    # A point or a rate is itself trained for its location, and a likelihood neglects the noisiest rows.
    trains_location = model.loss.predicts == "point" or model.loss.log_link
    if isinstance(model.backbone, MLP) and not trains_location and len(problem.y) >= NETWORK_ROWS:
        arguments["mean_network"] = _network_arguments(model, len(problem.y), stages.settings.effort)
        network = MeanNetwork(**arguments["mean_network"])
        targets = replace(sample, rows=sample.rows | {"y": problem.y})
        learned["mean_network"] = _fit_network(network, model, targets, stages, useful)
    if not learned:
        return sample
    predictions = torch.stack([each.held_out for each in learned.values()], 1)
    rows = replace(sample, rows=sample.rows | {"learned": predictions, "mean": problem.y}).validation
    model.stack = fit_stack(model, rows, {name: each.learner for name, each in learned.items()})
    if devices.shared(stages.settings):
        # Processors that round differently might keep different learners.
        model.stack = devices.from_first(model.stack)
    if model.stack is None:
        return sample
    model.schema = replace(
        model.schema, learners={name: arguments.get(name, {}) for name in model.stack.learners}
    )
    kept = [name in model.stack.learners for name in learned]
    return replace(sample, rows=sample.rows | {"learned": predictions[:, kept]})


def least_squares_problem(model: Model, sample: Sample) -> Problem:
    """What the learners fit: the targets' expected values, in training units."""
    rows, y = sample.rows, sample.rows["y"].clone()
    weight = rows.get("weight", torch.ones(len(y)))
    if "exposure" in rows:
        y, weight = y / rows["exposure"][:, None], weight * rows["exposure"]
    if "lower" in rows:
        # Rows on one point mass have random latent values, whose noise there is no need to learn.
        for column, lower, upper in zip(y.T, rows["lower"].T, rows["upper"].T, strict=True):
            which = lower[tied := lower < upper].unique(return_inverse=True)[1]
            column[tied] = (which.bincount(column[tied]) / which.bincount())[which].to(y)
    if model.loss.robust:
        pilot = model.objective.location(model.outputs(rows), torch.stack(y.aminmax(dim=0))).mean(0)
        reach = 4 * (y - pilot).abs().median(0).values
        y = y.clamp(pilot - reach, pilot + reach)
    # Members beyond the number of folds hold out the same rows again.
    firsts = sample.held_out[sample.held_out.any(1)].int().argmax(1).unique()
    observed = rows.get("observed", torch.ones_like(y))
    return Problem(rows["x"], y, weight / weight.mean(), sample.held_out[:, firsts], observed)


def fit_learners(problem: Problem, log_link: bool, effort: Effort, seed: int) -> dict[str, Learned]:
    """Those of the learners that suit the size of the problem."""
    (n, p), d = problem.x.shape, problem.y.shape[1]
    fitters: dict[str, Callable[[Problem], Learned]] = {}
    if not log_link and n < ROWS_FOR_A_SLOPE * p:
        fitters |= {"ridge": fit_ridge} | ({"lasso": fit_lasso} if d <= MOST_TARGETS else {})
    if not log_link and n <= KERNEL_ROWS:
        fitters["kernel"] = fit_kernel
    learned = {name: fit(problem) for name, fit in fitters.items()}

    # Rows that no fold holds out need no prediction, so a long table can spare most of them.
    used = problem.held_out.any(1) | (torch.rand(n) < TREE_ROWS / n)
    grown = problem[used]
    if d > MOST_TARGETS or (log_link and not all(rows.y.any(0).all() for rows, _ in grown.folds())):
        return learned
    for name, settings in _tree_settings(n, effort).items():
        settings |= {"seed": seed % 2**30, "objective": "poisson" if log_link else "l2"}
        forest, found = fit_trees(grown, settings, torch.get_num_threads())
        learned[name] = Learned(forest, torch.zeros_like(problem.y).index_put((used,), found))
    return learned


def _tree_settings(n: int, effort: Effort) -> dict[str, dict[str, Any]]:
    """Shallow trees suit smooth effects and noisy targets, and deep ones tables whose rows have close kin."""
    rate = effort.tree_rate * (1 if n < 10_000 else 1.5)
    leaves = min(max(round(0.6 * n**0.5), 4), 100)

    def pace(rate: float) -> dict[str, Any]:
        return {
            "learning_rate": rate,
            "num_iterations": round(60 / rate),
            "early_stopping_round": round(2 / rate),
        }

    shallow = pace(rate) | {
        "num_leaves": leaves,
        "max_depth": 10,
        "min_data_in_leaf": min(max(n // 30, 3), 10),
        "feature_fraction": 0.6,
        "bagging_fraction": 0.8,
        "bagging_freq": 1,
    }
    deep = {
        "num_leaves": 255,
        "max_depth": 14,
        "min_data_in_leaf": 3,
        "feature_fraction": 0.4,
        "lambda_l2": 5,
    }
    if n < DEEP_TREE_ROWS or not effort.deep_trees:
        return {"trees": shallow}
    return {
        "trees": shallow,
        "deep_trees": shallow | deep | pace(1.5 * rate) | {"num_iterations": round(12 / rate)},
    }


def _network_arguments(model: Model, n: int, effort: Effort) -> dict[str, Any]:
    """Those of the method's own network. On few rows dropout would only slow the fit of a sharp function."""
    d, own = len(model.targets), dict(model.method.backbone.arguments)
    sizes = {"p": model.schema.n_features, "outputs": d, "locations": d, "members": model.method.members}
    own |= {"dropout": 0.0} if n < DEEP_TREE_ROWS else {}
    own["width"] = min(own.get("width", 64), round(128 * effort.width))
    return sizes | {"continuous": list(model.schema.continuous)} | own


def _fit_network(
    network: MeanNetwork, model: Model, sample: Sample, stages: Stages, useful: float
) -> Learned:
    settings, members, loss = stages.settings, network.members, MSELoss()
    first = subsample(sample.training, START_ROWS)
    members.adapt(first["x"])
    fit_start(members, loss, first, Objective.of(loss).start(first), exact=False)
    plan = budget(len(sample.held_out), effort=settings.effort)
    batches = Batches(sample.training, settings.batch_size or plan.batch_size, model.method.seed)
    # Squared error overfits later than a likelihood does.
    steps = min(max(1000 * settings.effort.length, 0.6 * plan.steps), 2 * useful)
    epochs = settings.max_epochs or math.ceil(steps / len(batches))
    train_network("mean", model.method, (members, loss, None), batches, epochs, [sample.validation], stages)
    pieces = ((rows["x"], rows["member_weight"].T > 0) for rows in split(first, ROWS_AT_ONCE))
    members.bound(pieces, torch.full_like(members.gain, math.inf))

    held = sample.held_out.any(1)
    weights = sample.held_out[held].T[..., None].float()
    with torch.no_grad():
        found = (members(take(sample.rows, held)["x"]) * weights).sum(0) / weights.sum(0)
    return Learned(
        network.requires_grad_(False), torch.zeros_like(sample.rows["y"]).index_put((held,), found)
    )
