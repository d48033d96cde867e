"""Fitting simulations with the package's one trainer: its options, the choice of a density, an embedding."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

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
from torchregress.inference.files import Priors
from torchregress.inference.fitted import Fitted
from torchregress.inference.likelihoods import Success
from torchregress.inference.simulations import screen
from torchregress.inference.summaries import (
    InputScaler,
    Resemblance,
    Summaries,
    continuous_columns,
    summaries_for,
)
from torchregress.methods.building import build_method
from torchregress.methods.config import Config, Spec, TrainerConfig, compose, compose_spec
from torchregress.methods.effort import budget
from torchregress.methods.fitting import Fit, fit_method, reproducible, split_settings
from torchregress.methods.start import component_counts
from torchregress.methods.training import Stages
from torchregress.model import Method, Part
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

MANY_INPUTS, SMOOTH_LENGTH = 16, 2
SMOOTH = {"backbone.waves": 0, "trainer.weight_decay": 0.0}
"""With many inputs, their periodic features add more noise than detail. A network without them is quicker,
and trains `SMOOTH_LENGTH` times as long."""

_GENERAL = ("seed", "effort", "trainer", "config_dir")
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

INDEPENDENT: Spec = {"method": "gaussian"}
"""A likelihood may be this simple too. Learning that entries are uncorrelated takes many simulations."""

GAINS = {"mdn": 0.015, "flow": 0.075}
"""The rise in held-out log-density, in nats for each target, for which a costlier density is worth having.
A flow must gain more, since it forgoes the ensemble and is far slower to draw from."""

COARSE = 0.1
"""Counts whose commonest value is rarer than this are fine enough for a density, which is far cheaper."""

SPIKE_RATIO = 3

TRIAL_WIDTH, TRIAL_SPEEDUP = 64, 6
"""One network this narrow, trained for this many times fewer epochs, is enough to rank densities."""

QUICK_COMPONENTS, QUICK_ROWS_EACH = 4, 12
"""A quick fit's posterior always has enough components for several modes. Its likelihood has as many of those
as leave this many rows for each of their parameters."""

HEAD_WIDTH = 64
"""Of the hidden layer between an embedding and the flow that trains it."""

EMBEDDING_RATE = 0.005
PADDING = 2.0**100

MOST_OUTCOMES = 1.1
"""Equal simulations are copies if each distinct θ has, on average, fewer outcomes than this."""


class Purpose(NamedTuple):
    """How much care a fit is worth.

    Attributes:
        quick: Whether it makes do with a small mixture, in the prior's plain coordinates.
        length: Its steps, as a multiple of the usual number.
        least_steps: The fewest that it takes, however few the simulations.
        thrift: The multiple of `GAINS` that a costlier density must gain.
        dequantise: Whether a likelihood spreads tied counts out, which is far cheaper than point masses.
    """

    quick: bool = False
    length: float = 1.0
    least_steps: int = 0
    thrift: float = 1.0
    dequantise: bool = False


AMORTISED = Purpose()
GUIDING = Purpose(quick=True, length=0.5)
"""For a fit that only places the next round of simulations."""

CONCLUDING = Purpose(least_steps=1200, thrift=0.3)
"""For the fit after the last round, whose simulations are few and were costly."""


def with_defaults(options: Spec, ties: bool = False, smooth: bool = False) -> Spec:
    """The options, after those defaults for simulations that the chosen method and backbone take."""
    # Hydra composes each choice of groups only once, so this is the choice that the fit will make.
    spec = compose_spec({key: value for key, value in (DEFAULTS | options).items() if "." not in key})
    # A method with a family of its own, such as the Gaussian, stays what was asked for.
    defaults = DEFAULTS | (FOR_TIES if ties and spec["method"]["point_masses"] else {})
    defaults |= SMOOTH if smooth and "trainer.optimizer" not in options else {}
    known = {*spec, *(f"{group}.{key}" for group in ("method", "backbone", "trainer") for key in spec[group])}
    return {key: value for key, value in defaults.items() if key in known and key not in options} | options


def check_options(approach: Approach, options: Spec, embedded: bool) -> None:
    """Refuse, before any training, an option that is unknown or that this method could not honour."""
    spec, default = compose_spec(with_defaults(options)), compose_spec(with_defaults({}))
    config = Config.parse(spec)
    used = {*_GENERAL, "method", "backbone"}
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


def names_density(options: Spec) -> bool:
    """Whether the options settle the density or its range, so that validation has nothing to choose."""
    keys = {key for key in options if key.partition(".")[0] == "method"}
    return bool(keys - {"method.members", *FOR_TIES})


def learn(
    approach: Approach,
    priors: Priors,
    theta: Tensor,
    x: Tensor,
    options: Spec,
    embedding: nn.Module | None,
    purpose: Purpose = AMORTISED,
) -> Fitted:
    """Fit an approach to parameters (n, d) and their simulations (n, ...), of which some may have failed."""
    prior, summaries = Prior(priors), summaries_for(embedding).of(x, embedding)
    inside, usable = screen(prior, theta, summaries.succeeded(x))
    success = None if approach.learns_prior else Success.fit(prior.encode(theta[inside]), usable[inside])
    theta, x = theta[usable], x[usable]

    recipe = Recipe.of(theta, x, approach.options | options, embedded=embedding is not None, purpose=purpose)
    raw = x
    if purpose.dequantise and approach.predicts_simulations and has_ties(x.reshape(len(x), -1)):
        x = summaries.power.fit(x, prior.encode(theta)).dequantise(x)
        summaries.fit_scale(x, None)
    else:
        summaries.fit_scale(
            x, prior.encode(theta) if _may_transform(approach, x, options, embedding) else None
        )
    if embedding is not None:
        summaries.embedding = recipe.train_embedding(summaries, x, prior.encode(theta))
    vectors = summaries.select(x)
    if approach.learns_prior and prior.boxed and not purpose.quick:
        prior = recipe.choose_coordinates([prior, Prior(priors, stretch=True)], vectors, theta)
    fit = recipe.fit(*approach.arrange(vectors, prior.encode(theta)), approach.predicts_simulations)

    counts = {"n_simulations": len(x), "n_dropped": len(usable) - len(x)}
    facts = {"method": approach.name, "density": fit.model.method.name} | counts | fit.facts
    resemblance = None if purpose.quick else Resemblance.fit(summaries.entries(raw))
    return Fitted(approach, prior, summaries, fit.data.inputs, fit.model, resemblance, success, facts)


def _may_transform(approach: Approach, x: Tensor, options: Spec, embedding: nn.Module | None) -> bool:
    """Whether no part of the fit expects x in the user's own units."""
    if embedding is not None:
        # Frozen or fixed layers were made for the scale that the user knows.
        trained = [parameter.requires_grad for parameter in embedding.parameters()]
        return bool(trained) and all(trained)
    if not approach.predicts_simulations:
        return True
    # So do a family, a declared range and point masses.
    declared = "method" in options or any(key.startswith("constraint") for key in options)
    return not declared and not has_ties(x.reshape(len(x), -1))


def has_ties(values: Tensor) -> bool:
    """Whether some column holds coarse counts, or one value far more often than any other."""
    for column in values.T:
        if len(counts := column.unique(return_counts=True)[1]) < 2:
            continue
        first, second = counts.topk(2).values.tolist()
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


class Padded(nn.Module):
    """Gives an embedding its NaN back, which the trainer would refuse among its inputs."""

    def forward(self, x: Tensor) -> Tensor:
        return x.masked_fill(x >= PADDING, math.nan)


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
    purpose: Purpose = AMORTISED

    @classmethod
    def of(
        cls, theta: Tensor, x: Tensor, options: Spec, embedded: bool, purpose: Purpose = AMORTISED
    ) -> Self:
        """For parameters (n, d) and their simulations (n, ...)."""
        # Rows that an embedding trained on would look too easy to a member that validated on them.
        return cls(options | {"trainer.folds": 1} if embedded else options, _originals(theta, x), purpose)

    def fit(self, x: Tensor, y: Tensor, simulated: bool = False) -> Fit:
        """Fit the method that the options name, or else the density of y given x that validation prefers.

        Args:
            simulated: Whether y holds simulations, which may have ties, and not parameters.
        """
        ties, smooth = simulated and has_ties(y), x.shape[1] >= MANY_INPUTS
        options = with_defaults(self.options, ties, smooth)
        if not names_density(options):
            plain = simulated and not ties and y.shape[1] > 1
            options = self._choose_density(x, y, options, self._candidates(y, simulated), plain) | options
        length = self.purpose.length * (SMOOTH_LENGTH if smooth and not self.purpose.quick else 1)
        return replace(self, purpose=self.purpose._replace(length=length))._fit(x, y, options)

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
            network = nn.Sequential(Padded(), embedding, nn.Linear(size, HEAD_WIDTH), nn.SiLU())
        if not any(parameter.requires_grad for parameter in embedding.parameters()):
            return embedding
        method = replace(build_method(config), backbone=Part(network))
        # It must not see the rows that the later fit calibrates on.
        later = replace(method, calibrate=compose(with_defaults(self.options)).calibrate)
        split = self._split(later, config.trainer)
        data = TensorSplits(
            {"x": summaries.scaled(x).nan_to_num(PADDING), "y": z}, split, _names(z), config.seed
        )
        stages = Stages(self._embedding_settings(config.trainer, split), config.seed)
        return fit_method(method, data, stages).model.embedding.networks[0][1]

    def _candidates(self, y: Tensor, simulated: bool) -> list[Spec]:
        n, d = y.shape
        if self.purpose.quick:
            most = max(component_counts(n, d, rows_each=QUICK_ROWS_EACH)) if simulated else math.inf
            return [{"method": "mdn", "method.K": min(most, QUICK_COMPONENTS)}]
        # Many full covariances need many rows, and in many dimensions cost more than a flow.
        counts = (candidate.get("method.K", 1) for candidate in CANDIDATES)
        return [
            each
            for each, K in zip(CANDIDATES, counts, strict=True)
            if K <= 4 or (K * d * d <= 400 and n >= 10 * K)
        ]

    def _choose_density(
        self, x: Tensor, y: Tensor, options: Spec, candidates: list[Spec], plain: bool
    ) -> Spec:
        """Try each candidate briefly, until one gains too little on the last.

        Args:
            plain: Whether the winner must also beat the `INDEPENDENT` one.
        """
        if len(candidates) == 1 and not plain:
            return candidates[0]

        def loss(candidate: Spec) -> float:
            return self._trial(x, y, options | candidate).facts.get("validation_loss", math.inf)

        def gain(candidate: Spec) -> float:
            return y.shape[1] * self.purpose.thrift * GAINS[candidate["method"]]

        chosen, best = candidates[0], math.inf
        for candidate in candidates:
            if not (found := loss(candidate)) < best - gain(candidate):
                break
            chosen, best = candidate, found
        return INDEPENDENT if plain and loss(INDEPENDENT) < best else chosen

    def _trial(self, x: Tensor, y: Tensor, options: Spec) -> Fit:
        narrow = {"backbone.width": TRIAL_WIDTH} if options.get("backbone", "mlp") == "mlp" else {}
        return self._fit(x, y, narrow | options | {"method.members": 1}, trial=True)

    def _fit(self, x: Tensor, y: Tensor, options: Spec, trial: bool = False) -> Fit:
        config = compose(options)
        with reproducible(config.seed, config.trainer.threads):
            method = build_method(config)
            split, settings = self._split(method, config.trainer), config.trainer
            if not trial and self.purpose != AMORTISED:
                settings = self._lengthened(settings, split, len(split.train))
            stages = (TrialStages if trial else Stages)(settings, config.seed)
            return fit_method(method, VectorSplits(x, y, split, method), stages)

    def _lengthened(self, settings: TrainerConfig, split: Split, rows: int) -> TrainerConfig:
        """The settings with a batch size, and the epochs over `rows` rows that the purpose calls for."""
        plan, epochs = budget(len(split.train), effort=settings.effort), settings.max_epochs
        batch_size = settings.batch_size or plan.batch_size
        if epochs is None:
            steps = max(self.purpose.length * plan.steps, settings.effort.length * self.purpose.least_steps)
            epochs = math.ceil(steps / len(Batches({"x": torch.empty(rows, 0)}, batch_size)))
        return replace(settings, batch_size=batch_size, max_epochs=epochs)

    def _embedding_settings(self, settings: TrainerConfig, split: Split) -> TrainerConfig:
        """Fewer, larger and bolder steps than a backbone's usual ones: each pays for a pass of the flow."""
        if settings.learning_rate is None and settings.optimizer is None:
            settings = replace(settings, learning_rate=EMBEDDING_RATE)
        return self._lengthened(settings, split, int((split.fold != 0).sum()))

    def _split(self, method: Method, settings: TrainerConfig) -> Split:
        positions = Rows(pd.DataFrame(index=range(len(self.originals))), group=self.originals)
        return split_rows(positions, **split_settings(method, settings))

    def _general(self) -> Spec:
        """The options that do not depend on the method."""
        return {key: value for key, value in self.options.items() if key.partition(".")[0] in _GENERAL}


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
