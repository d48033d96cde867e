"""What comes before training: the checks, the targets' scale, the choice of K, and the linear start."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch
from torch import nn

from torchregress._utils.batches import Batch, complete, size, subsample
from torchregress._utils.errors import InputError
from torchregress.data.splits import Splits
from torchregress.methods.penalty import with_chosen_penalty
from torchregress.methods.start import choose_components, component_counts, fit_start
from torchregress.model import Method, Model, Schema, checks, imputation
from torchregress.model.embedding import Embedding, input_facts
from torchregress.model.targets import Limits, fit_scaler, scale

START_ROWS = 4000
ROWS_FOR_EACH_PARAMETER = 40
"""A network's mixture gets as many components as leave this many rows for each of their parameters."""


class Setup:
    """A method and its data, checked against each other, from which started models can be made.

    Args:
        embedding: The method's networks, if they are made already.
        device: Where to run those if they are frozen.

    Attributes:
        method: The method, with a first choice of K.
        sample: The rows that train or validate, in training units. Their `x` holds features, or zeros if
            training will change those.
        fixed: Whether the features stay as they are.
    """

    def __init__(
        self,
        method: Method,
        data: Splits,
        embedding: Embedding | None = None,
        device: torch.device | None = None,
    ) -> None:
        self.data, self.embedding, shape = data, None, None
        if method.own_backbone or not data.encoded:
            x = data.example()["x"]
            shape = list(x.shape[1:])
            self.embedding = (embedding or Embedding.of(method, **input_facts(shape))).probe(x)
        if method.backbone.arguments.keys() & {"increasing", "decreasing"} and not method.own_backbone:
            raise InputError("backbone=monotone names a table's features, so it needs a table.")
        self.fixed = self.embedding is None or self.embedding.frozen
        with placed(self.embedding if self.fixed else None, device):
            sample = data.sample(self.features, method.members)
        rows, continuous = sample.rows, list(data.continuous)
        if self.embedding is not None and self.fixed:
            rows["x"] = self.embedding.standardise(rows["x"])
            continuous = [j for j, column in enumerate(rows["x"][:START_ROWS].T) if len(column.unique()) > 2]
        p = rows["x"].shape[1] if self.embedding is None else self.embedding.scale.shape[1]

        self.method, self.loss = method, method.build_loss(p, len(data.targets))
        checks.check_training(method, self.loss, rows, data.targets)
        self._check_held_out()
        rows = imputation.imputed(rows)
        self.scaler, self.masses = fit_scaler(method, self.loss, rows)
        self.limits = Limits(len(data.targets))
        self.limits.fit(rows, method.constraint.inferred, extrapolates=method.linear)
        count = 0 if self.masses is None else self.masses.latent.values.shape[1] - 1
        self.schema = Schema(data.targets, p, continuous, sorted(checks.roles(rows)), count, shape)
        self.sample = replace(sample, rows=scale(rows, self.scaler, self.masses))
        self.chooses_components = method.loss.arguments.get("K", 1) is None
        if self.chooses_components:
            K = choose_components(subsample(self.sample.rows, START_ROWS))
            self.method = replace(method, loss=method.loss.with_arguments(K=K))
        if method.linear and method.backbone.arguments.get("penalty") == "cv":
            self.method = with_chosen_penalty(self)

    @property
    def notes(self) -> list[str]:
        notes = [] if self.masses is None else self.masses.describe(self.data.targets)
        notes = notes + imputation.describe(self.sample.rows, self.data.targets)
        return (
            [*notes, checks.ENTRY_NOTE] if self.method.calibrate and "entry" in self.schema.roles else notes
        )

    def features(self, batch: Batch) -> Batch:
        """The rows with what a linear start can know of their inputs."""
        if self.embedding is None:
            return dict(batch)
        return batch | {
            "x": self.embedding.features(batch["x"]) if self.fixed else torch.zeros(size(batch), 1)
        }

    def scaled(self, batch: Batch) -> Batch:
        """More training rows, checked, in training units."""
        checks.check_targets(self.method, self.loss, batch, self.data.targets)
        scaled = scale(batch, self.scaler, self.masses)
        # Batches that are cached together must have the same entries.
        return (
            {"observed": torch.ones_like(scaled["y"])} | scaled if "observed" in self.sample.rows else scaled
        )

    def for_a_network(self, method: Method) -> Method:
        """The method with as many components as the rows allow, if K was left open.

        A linear model's residuals say little of the shapes that a network will find.
        """
        if not self.chooses_components:
            return method
        counts = component_counts(
            self.data.n_training, len(self.data.targets), rows_each=ROWS_FOR_EACH_PARAMETER
        )
        return replace(method, loss=method.loss.with_arguments(K=max(method.loss.arguments["K"], *counts)))

    def start(self, method: Method, rows: Batch | None = None) -> Model:
        """A model of the method that equals its linear start, fitted to `rows` or else to the sample."""
        model = Model.build(method, self.schema, self.embedding)
        for name in ("scaler", "masses", "limits"):
            if (part := getattr(self, name)) is not None:
                getattr(model, name).load_state_dict(part.state_dict())
        rows = self.sample.training if rows is None else rows
        limit = max(START_ROWS, 50_000 // len(model.backbone.gain))
        rows = model.objective.screen(rows if method.linear else subsample(rows, limit))
        model.backbone.adapt(rows["x"])
        fit_start(model.backbone, model.loss, rows, model.objective.start(rows), method.linear, model.head)
        return model

    def _check_held_out(self) -> None:
        """What would make calibration or testing fail is refused before training."""

        def without_inputs(batch: Batch) -> Batch:
            return batch | {"x": torch.zeros(size(batch), 0)}

        parts = ["calibration"] * self.method.calibrate + ["test"] * self.data.in_memory
        found = {part: self.data.held_out(part, without_inputs) for part in parts}
        for rows in filter(None, found.values()):
            checks.check_roles(self.method, self.loss, rows)
            checks.check_targets(self.method, self.loss, rows, self.data.targets)
        if self.method.calibrate:
            rows = found["calibration"] or {"x": torch.zeros(0)}
            checks.check_calibration_rows(self.method, rows, self.method.coverage)
            checks.check_rows_to_recalibrate(self.method, complete(rows))


@contextmanager
def placed(module: nn.Module | None, device: torch.device | None) -> Iterator[None]:
    """Move a module from the CPU to a device for a while, if both are given."""
    if module is None or device is None:
        yield
        return
    try:
        module.to(device)
        yield
    finally:
        module.cpu()
