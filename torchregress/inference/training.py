"""Fitting simulations with the package's one trainer: the choice of a density, and an embedding."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from torchregress._utils.batches import take
from torchregress.backbones import MLP
from torchregress.data import Batches, RegressionDataModule
from torchregress.distributions.point_masses import MIN_ROWS, SPIKE
from torchregress.distributions.priors import Prior
from torchregress.inference.options import FOR_TIES, with_defaults
from torchregress.losses import Loss
from torchregress.methods import BestWeights, Fit, RegressionModule, fit
from torchregress.methods.config import Spec, compose
from torchregress.methods.fitting import reproducible
from torchregress.methods.network import budget
from torchregress.methods.training import Stages
from torchregress.model import build_loss
from torchregress.tables import Rows

LADDER: tuple[Spec, ...] = (
    {"method": "mdn", "method.K": 1},
    {"method": "mdn", "method.K": 4},
    {"method": "mdn", "method.K": 12},
    # One flow costs about as much as four mixtures.
    {"method": "flow", "method.members": 1},
)
GAINS = {"mdn": 0.015, "flow": 0.075}
"""The rise in held-out log-density, in nats for each target, for which a costlier density is worth having.
A flow must gain more, since it forgoes the ensemble and is far slower to draw from."""

COARSE = 0.1
"""Counts whose commonest value is rarer than this are fine enough for a density, which is far cheaper."""

SPIKE_RATIO = 3


class Audition(Stages):
    """Trains for a sixth of the usual time."""

    def __call__(self, stage: str, module: Any, batches: Any, epochs: int, callbacks: list) -> None:
        super().__call__(stage, module, batches, math.ceil(epochs / 6), callbacks)


def fit_simulations(features: Tensor, targets: Tensor, options: Spec, ties: bool = False) -> Fit:
    """Fit the method that `options` names, or else the density that validation prefers."""
    rows, options = Rows.from_arrays(features, targets), with_defaults(options, ties)
    own = {key for key in options if key.partition(".")[0] == "method"} - {"method.members", *FOR_TIES}
    return fit(compose(({} if own else choose_density(rows, options)) | options), rows)


def has_ties(values: Tensor) -> bool:
    """Whether some column holds coarse counts, or one value far more often than any other."""
    for column in values.T:
        first, second = column.unique(return_counts=True)[1].topk(2).values.tolist()
        spike = first >= max(MIN_ROWS, SPIKE * len(values), SPIKE_RATIO * second)
        if spike or first >= max(MIN_ROWS, COARSE * len(values)):
            return True
    return False


def audition(rows: Rows, options: Spec) -> Fit:
    """A brief fit of one narrow network, which is enough to rank densities."""
    narrow = {"backbone.width": 64} if options.get("backbone", "mlp") == "mlp" else {}
    spec = compose(narrow | options | {"method.members": 1})
    return fit(spec, rows, Audition(spec))


def choose_coordinates(priors: Sequence[Prior], features: Tensor, theta: Tensor, options: Spec) -> Prior:
    """The prior in whose working coordinates a small mixture predicts θ best.

    Sharp posteriors are simplest in a box's own units. Broad ones lean on walls that stretching removes.
    """

    def loss(prior: Prior) -> float:
        z = prior.encode(theta)
        if not z.isfinite().all():
            return math.inf
        fitted = audition(Rows.from_arrays(features, z), with_defaults(_general(options)) | LADDER[1])
        split = fitted.data.split
        slope = (
            prior.log_slope(z[split.train[split.fold == 0]]).mean() + fitted.model.scaler.spread.log().sum()
        )
        return fitted.facts.get("validation_loss", math.inf) + slope.item()

    return min(priors, key=loss)


def _general(options: Spec) -> Spec:
    return {key: value for key, value in options.items() if key == "seed" or key.startswith("trainer.")}


def choose_density(rows: Rows, options: Spec) -> Spec:
    """Try each density of the ladder briefly, on the same rows, until one gains nothing on the last."""
    chosen, best, d = LADDER[0], math.inf, len(rows.targets)
    for rung in LADDER:
        # Many full covariances need many rows, and in many dimensions cost more than a flow.
        if (K := rung.get("method.K", 1)) > 4 and (K * d * d > 400 or len(rows) < 10 * K):
            continue
        loss = audition(rows, options | rung).facts.get("validation_loss", math.inf)
        if not loss < best - d * GAINS[rung["method"]]:
            break
        chosen, best = rung, loss
    return chosen


def train_embedding(embedding: nn.Module, x: Tensor, theta: Tensor, options: Spec) -> None:
    """Train an embedding in place, so that a flow on its outputs predicts θ well.

    It holds out the rows on which the later fit validates, which would otherwise look too easy.
    """
    spec = compose(with_defaults(_general(options) | {"method": "flow", "method.members": 1}))
    with reproducible(spec):
        data, d = RegressionDataModule(Rows.from_arrays(theta, theta), spec), theta.shape[1]
        rows = {
            "x": x[data.split.train],
            "y": data.seen["y"],
            "member_weight": torch.ones(len(data.split.train), 1),
        }
        held_out, settings = torch.tensor(data.split.fold) == 0, spec["trainer"]
        with torch.no_grad():
            size = embedding.eval()(x[:2]).shape[1]
        loss: Loss = build_loss(spec, size, d)
        network = nn.Sequential(embedding, MLP(size, loss.n_outputs(d), d, depth=1))
        module = RegressionModule(network, loss)
        steps, batch_size, _ = budget(len(x))
        batches = Batches(take(rows, ~held_out), settings["batch_size"] or batch_size, spec["seed"])
        epochs = settings["max_epochs"]
        epochs = math.ceil(steps / len(batches)) if epochs is None else epochs
        stopping = BestWeights(take(rows, held_out), max(epochs // 4, 3), separately=False)
        Stages(spec)("embedding", module, batches, epochs, [stopping] if held_out.any() else [])
