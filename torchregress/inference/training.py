"""Fitting simulations with the package's one trainer: its options, the choice of a density, an embedding."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from torchregress._utils.errors import InputError
from torchregress._utils.registry import is_registered
from torchregress.data import Batches
from torchregress.data.splits import TensorSplits
from torchregress.distributions.point_masses import MIN_ROWS, SPIKE
from torchregress.distributions.priors import Prior
from torchregress.inference.approaches import Approach
from torchregress.inference.summaries import InputScaler, Summaries, continuous_columns
from torchregress.methods.building import build_method
from torchregress.methods.config import Config, Spec, TrainerConfig, compose, compose_spec
from torchregress.methods.fitting import Fit, budget, fit_method, reproducible, split_settings
from torchregress.methods.training import Stages
from torchregress.model import Method, Part
from torchregress.model.storage import saved_options
from torchregress.model.table import row_checksums
from torchregress.tables import Rows, Split, split_rows

DEFAULTS = {
    "calibration": "none",
    "trainer.test_fraction": 0,
    "trainer.progress": False,
    # The prior sets the parameters' scale, and is continuous.
    "method.bend": False,
    "method.point_masses": False,
    # Simulators are smooth, so the trial that chooses these settings for tables is not worth its time.
    "backbone.frequency": 0.3,
    "backbone.dropout": 0.0,
    "backbone.bins": 0,
    "backbone.stack": False,
}
FOR_TIES = {"method.bend": True, "method.point_masses": True}
"""For a density of simulations that many rows share, such as counts, on which a plain one would collapse."""

_GENERAL = ("seed", "trainer", "config_dir")
_UNUSED = (
    "method.region",
    "trainer.test_fraction",
    "trainer.cv",
    "trainer.logger",
    "trainer.checkpoint_seconds",
    "trainer.rows_in_memory",
)

CANDIDATES: tuple[Spec, ...] = (
    {"method": "mdn", "method.K": 1},
    {"method": "mdn", "method.K": 4},
    {"method": "mdn", "method.K": 12},
    # One flow costs about as much as four mixtures.
    {"method": "flow", "method.members": 1},
)
"""The densities among which validation chooses, from the cheapest."""

GAINS = {"mdn": 0.015, "flow": 0.075}
"""The rise in held-out log-density, in nats for each target, for which a costlier density is worth having.
A flow must gain more, since it forgoes the ensemble and is far slower to draw from."""

COARSE = 0.1
"""Counts whose commonest value is rarer than this are fine enough for a density, which is far cheaper."""

SPIKE_RATIO = 3

TRIAL_WIDTH, TRIAL_SPEEDUP = 64, 6
"""One network this narrow, trained for this many times fewer epochs, is enough to rank densities."""

HEAD_WIDTH = 64
"""Of the hidden layer between an embedding and the flow that trains it."""

EMBEDDING_RATE = 0.005

MOST_OUTCOMES = 1.1
"""Equal simulations are copies if each distinct θ has, on average, fewer outcomes than this."""


def with_defaults(options: Spec, ties: bool = False) -> Spec:
    """The options, after those defaults for simulations that the chosen method and backbone take."""
    # Hydra composes each choice of groups only once, so this is the choice that the fit will make.
    spec = compose_spec({key: value for key, value in (DEFAULTS | options).items() if "." not in key})
    # A method with a family of its own, such as the Gaussian, stays what was asked for.
    defaults = DEFAULTS | (FOR_TIES if ties and spec["method"]["point_masses"] else {})
    known = {*spec, *(f"{group}.{key}" for group in ("method", "backbone", "trainer") for key in spec[group])}
    return {key: value for key, value in defaults.items() if key in known and key not in options} | options


def check_options(approach: Approach, options: Spec, embedded: bool) -> None:
    """Refuse, before any training, an option that is unknown or that this method could not honour."""
    spec, default = compose_spec(with_defaults(options)), compose_spec(with_defaults({}))
    config = Config.parse(spec)
    used = {"seed", "method", "backbone", "trainer", "config_dir"}
    # A range would be read in the parameters' working coordinates, and their range is the prior's to set.
    if approach.predicts_simulations or spec["constraint"]["name"] in ("none", "spectral_norm"):
        used.add("constraint")
    if not config.calibrate or (approach.method is None and config.recalibration is not None):
        used.add("calibration")
    for key in options:
        group, _, name = key.partition(".")
        if group in used and key not in _UNUSED:
            continue
        value, usual = ((each[group] or {}).get(name) if name else each[group] for each in (spec, default))
        if value is not None and value != usual:
            raise InputError(
                f"The option {key!r} has no use in PosteriorEstimator's {approach.name}. Leave it out."
            )
    if embedded and "trainer.folds" in options and config.trainer.folds != 1:
        raise InputError(
            "With an embedding, all members validate on the rows that it held out. Leave out 'trainer.folds'."
        )
    Stages(config.trainer).check()
    built = build_method(config)
    if built.own_backbone:
        raise InputError("A posterior takes no backbone of your own. Give that network as embedding=.")
    for part in filter(None, (built.loss, built.backbone, built.calibrator, built.recalibration)):
        if not is_registered(part.source):
            raise InputError(
                f"A posterior's file cannot name {part.name}. Decorate it with torchregress.register."
            )
    if built.build_loss(1, 1).predicts != "distribution":
        raise InputError(f"{approach.name} needs a density, and {built.name} has none. Use mdn or flow.")


def metadata(options: Spec) -> dict[str, Any]:
    """What marks a model as a posterior's, and lets `load` give the estimator its options again."""
    return {"posterior": True, "options": saved_options(options)}


def has_ties(values: Tensor) -> bool:
    """Whether some column holds coarse counts, or one value far more often than any other."""
    for column in values.T:
        first, second = column.unique(return_counts=True)[1].topk(2).values.tolist()
        spike = first >= max(MIN_ROWS, SPIKE * len(values), SPIKE_RATIO * second)
        if spike or first >= max(MIN_ROWS, COARSE * len(values)):
            return True
    return False


class VectorSplits(TensorSplits):
    """Pairs of vectors, (n, p) and (n, d), whose inputs are scaled by a map fitted to the training rows.

    Attributes:
        inputs: That map.
    """

    encoded = True

    def __init__(self, x: Tensor, y: Tensor, split: Split, method: Method) -> None:
        self.inputs = InputScaler.fit(x[split.train], method.linear)
        super().__init__({"x": self.inputs(x), "y": y}, split, _names(y), method.seed)
        self.continuous = continuous_columns(self.seen["x"])


class TrialStages(Stages):
    """Trains for a fraction of the usual time."""

    def __call__(self, stage: str, module: Any, batches: Any, epochs: int, callbacks: list) -> None:
        super().__call__(stage, module, batches, math.ceil(epochs / TRIAL_SPEEDUP), callbacks)


@dataclass(frozen=True)
class Recipe:
    """Fits networks to one set of simulations, all of which validate on the same rows.

    Attributes:
        options: The user's, with a seed.
        originals: The position of the simulation that each is a copy of, or its own, (n,).
    """

    options: Spec
    originals: np.ndarray

    @classmethod
    def of(cls, theta: Tensor, x: Tensor, options: Spec, embedded: bool) -> Self:
        """For parameters (n, d) and their simulations (n, ...)."""
        # Rows that an embedding trained on would look too easy to a member that validated on them.
        return cls(options | {"trainer.folds": 1} if embedded else options, _originals(theta, x))

    def fit(self, x: Tensor, y: Tensor, ties: bool = False) -> Fit:
        """Fit the method that the options name, or else the density of y given x that validation prefers."""
        options = with_defaults(self.options, ties)
        own = {key for key in options if key.partition(".")[0] == "method"} - {"method.members", *FOR_TIES}
        return self._fit(x, y, ({} if own else self._choose_density(x, y, options)) | options, Stages)

    def choose_coordinates(self, priors: Sequence[Prior], x: Tensor, theta: Tensor) -> Prior:
        """The prior in whose working coordinates a small mixture predicts θ best.

        Sharp posteriors are simplest in a box's own units. Broad ones lean on walls that stretching removes.
        """

        def loss(prior: Prior) -> float:
            z = prior.encode(theta)
            if not z.isfinite().all():
                return math.inf
            trial = self._trial(x, z, with_defaults(self._general()) | CANDIDATES[1])
            split = trial.data.split
            slope = prior.log_slope(z[split.train[split.fold == 0]]).mean()
            slope += trial.model.scaler.spread.log().sum()
            return trial.facts.get("validation_loss", math.inf) + slope.item()

        return min(priors, key=loss)

    def train_embedding(self, summaries: Summaries, x: Tensor, z: Tensor) -> nn.Module:
        """The summaries' embedding, trained as the backbone of a flow that predicts z from x."""
        config = compose(with_defaults(self._general() | {"method": "flow", "method.members": 1}))
        with reproducible(config.seed, config.trainer.threads):
            embedding, size = summaries.embedding, summaries.vectors(x[:2]).shape[1]
            assert embedding is not None
            network = nn.Sequential(embedding, nn.Linear(size, HEAD_WIDTH), nn.SiLU())
        if not any(parameter.requires_grad for parameter in embedding.parameters()):
            return embedding
        method = replace(build_method(config), backbone=Part(network))
        # It must not see the rows that the later fit calibrates on.
        later = replace(method, calibrate=compose(with_defaults(self.options)).calibrate)
        split = self._split(later, config.trainer)
        data = TensorSplits({"x": summaries.scaled(x), "y": z}, split, _names(z), config.seed)
        stages = Stages(_embedding_settings(config.trainer, split), config.seed)
        return fit_method(method, data, stages).model.embedding.networks[0][0]

    def _choose_density(self, x: Tensor, y: Tensor, options: Spec) -> Spec:
        """Try each candidate briefly, until one gains too little on the last."""
        chosen, best, (n, d) = CANDIDATES[0], math.inf, y.shape
        for candidate in CANDIDATES:
            # Many full covariances need many rows, and in many dimensions cost more than a flow.
            K = candidate.get("method.K", 1)
            if K > 4 and (K * d * d > 400 or n < 10 * K):
                continue
            loss = self._trial(x, y, options | candidate).facts.get("validation_loss", math.inf)
            if not loss < best - d * GAINS[candidate["method"]]:
                break
            chosen, best = candidate, loss
        return chosen

    def _trial(self, x: Tensor, y: Tensor, options: Spec) -> Fit:
        narrow = {"backbone.width": TRIAL_WIDTH} if options.get("backbone", "mlp") == "mlp" else {}
        return self._fit(x, y, narrow | options | {"method.members": 1}, TrialStages)

    def _fit(self, x: Tensor, y: Tensor, options: Spec, stages: type[Stages]) -> Fit:
        config = compose(options)
        with reproducible(config.seed, config.trainer.threads):
            method = build_method(config)
            data = VectorSplits(x, y, self._split(method, config.trainer), method)
            return fit_method(method, data, stages(config.trainer, config.seed))

    def _split(self, method: Method, settings: TrainerConfig) -> Split:
        positions = Rows(pd.DataFrame(index=range(len(self.originals))), group=self.originals)
        return split_rows(positions, **split_settings(method, settings))

    def _general(self) -> Spec:
        """The options that do not depend on the method."""
        return {key: value for key, value in self.options.items() if key.partition(".")[0] in _GENERAL}


def _embedding_settings(settings: TrainerConfig, split: Split) -> TrainerConfig:
    """Fewer, larger and bolder steps than a backbone's usual ones, since each pays for a pass of the flow."""
    plan, epochs, rate = budget(len(split.train)), settings.max_epochs, settings.learning_rate
    batch_size = settings.batch_size or plan.batch_size
    if epochs is None:
        rows = {"x": torch.from_numpy(split.train[split.fold != 0])}
        epochs = math.ceil(plan.steps / len(Batches(rows, batch_size)))
    if rate is None and settings.optimizer is None:
        rate = EMBEDDING_RATE
    return replace(settings, batch_size=batch_size, max_epochs=epochs, learning_rate=rate)


def _originals(theta: Tensor, x: Tensor) -> np.ndarray:
    """Copies must stay in one split, or else validation would reward a network for memorising them."""
    own, distinct = np.arange(len(x)), len(np.unique(theta.numpy(), axis=0))
    if distinct == len(x):
        return own
    pairs = np.column_stack([theta.numpy(), row_checksums(x.numpy())])
    _, first, index = np.unique(pairs, axis=0, return_index=True, return_inverse=True)
    return first[index.ravel()] if len(first) < MOST_OUTCOMES * distinct else own


def _names(y: Tensor) -> list[str]:
    return [f"y{j}" for j in range(y.shape[1])]
