"""The model before calibration: its predictions, in the user's units."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from torchregress._utils.batches import Batch, split
from torchregress._utils.errors import InputError
from torchregress.backbones import Backbone
from torchregress.constraints import ProportionsHead, RangeHead, SpectralNormWrapper
from torchregress.distributions import Law, Truncated
from torchregress.distributions.mixed import WithPointMasses
from torchregress.distributions.point_masses import PointMasses
from torchregress.distributions.scaling import TargetScaler
from torchregress.distributions.truncated import non_negative
from torchregress.distributions.wrappers import Deferred
from torchregress.losses import Objective
from torchregress.model.checks import check_roles, roles
from torchregress.model.embedding import Embedding, Readout, evaluation_mode
from torchregress.model.method import Method
from torchregress.model.stack import Stack
from torchregress.model.targets import Limits, scale
from torchregress.predictions import Point, Prediction

ROWS_AT_ONCE = 2048

_OUTPUTS_AT_ONCE = 2**20
_OUTPUTS_HELD = 2**25
"""Beyond this many outputs in all, a distribution keeps its rows' inputs and predicts in pieces."""

_INPUTS = ("x", "learned", "exposure", "x_error")
"""What a prediction may depend on. Anything else is known for calibration rows but not for new ones."""


@dataclass(frozen=True)
class Schema:
    """What a model's size depends on, besides its method.

    Attributes:
        targets: The targets' names.
        n_features: The number of features of each member.
        continuous: The features that are numbers with more than two values.
        roles: The optional entries of a `Batch` that training had, such as "exposure".
        point_masses: The most point masses of any target.
        input_shape: The shape of one row's inputs, if an `Embedding` turns those into the features.
        learners: The arguments of each learner that is stacked with the network, by its name.
    """

    targets: Sequence[str]
    n_features: int
    continuous: Sequence[int] = field(default_factory=list)
    roles: Sequence[str] = field(default_factory=list)
    point_masses: int = 0
    input_shape: Sequence[int] | None = None
    learners: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)


class Predictor(nn.Module):
    """embedding → backbone → stack → head → loss → prediction.

    Its methods take rows in the user's units, as `batch` reads them.

    Args:
        method: Its parts, with every setting that training chooses filled in.
        schema: The sizes of the data.
        embedding: What turns inputs into features, unless they are features already.
    """

    def __init__(self, method: Method, schema: Schema, embedding: Embedding | None = None) -> None:
        super().__init__()
        self.method, self.schema, self.embedding = method, schema, embedding
        self.targets = list(schema.targets)
        p, d = schema.n_features, len(self.targets)
        self.scaler, self.limits = TargetScaler(d), Limits(d)
        self.masses = PointMasses(d, schema.point_masses) if schema.point_masses else None
        self.loss = method.build_loss(p, d)
        sizes = {"p": p, "outputs": self.loss.n_outputs(d), "locations": self.loss.n_locations(d)}
        sizes["members"] = method.members
        self.backbone: Backbone = (
            Readout(**sizes)
            if method.own_backbone
            else method.backbone.build(**sizes, continuous=schema.continuous)
        )
        if method.constraint.spectral_norm is not None:
            SpectralNormWrapper(self.backbone, cap=method.constraint.spectral_norm)
        self.stack = Stack.of(schema.learners, d, sizes["outputs"]) if schema.learners else None
        self.recalibration = None if method.recalibration is None else method.recalibration.build()

    @property
    def device(self) -> torch.device:
        return self.backbone.gain.device

    @property
    def censored(self) -> bool:
        """Whether the training rows said which targets were censored."""
        return "lower" in self.schema.roles

    @property
    def objective(self) -> Objective:
        return Objective.of(self.loss)

    @property
    def head(self) -> RangeHead | None:
        """What keeps a point or quantiles within the constraint, in training units.

        A distribution needs none, since `scaler` maps it into the range.
        """
        constraint, scaler, ends = self.method.constraint, self.scaler, self.scaler.range
        if self.loss.predicts == "distribution" or constraint.range(len(self.targets)).isinf().all():
            return None
        units = {"centre": scaler.centre, "spread": scaler.spread}
        if constraint.total is not None:
            return ProportionsHead(nn.Identity(), constraint.total, ends.softness, **units)
        return RangeHead(nn.Identity(), ends.low, ends.high, ends.softness, **units)

    def embed(self, batch: Batch) -> Batch:
        """The rows with features in place of their inputs `x`, and what the stacked learners make of them."""
        if self.stack is not None:
            return batch | {"learned": self.stack.predict(batch["x"]).to(batch["x"].device)}
        return batch if self.embedding is None else batch | {"x": self.embedding.features(batch["x"])}

    def batch(self, rows: Any) -> Batch:
        """Rows as a `Batch` whose `x` holds features. Here they must be so already: see `embed`."""
        return rows

    def scale(self, batch: Batch) -> Batch:
        """Rows with their targets in training units."""
        return scale(batch, self.scaler, self.masses)

    def inputs(self, rows: Any) -> Batch:
        """What predictions depend on, on the model's device."""
        batch = self.batch(rows)
        # Any distribution can be conditioned on an entry afterwards.
        check_roles(self.method, self.loss, {name: batch[name] for name in batch.keys() - {"entry"}})
        if missing := set(self.schema.roles).intersection(_INPUTS) - roles(batch):
            role = min(missing)
            neutral = "1 for a rate" if role == "exposure" else "0 for exact features"
            raise InputError(f"The model was trained with {role}, so it needs it here too. Give {neutral}.")
        return {name: batch[name].to(self.backbone.gain) for name in _INPUTS if name in batch}

    @torch.no_grad()
    def outputs(self, inputs: Batch, stacked: bool = True) -> Tensor:
        """Each member's raw outputs, (members, n, outputs), with or without the stack's correction."""
        objective, head = self.objective, self.head
        with evaluation_mode(self.backbone):
            each = [
                objective.outputs(partial(self._network, piece if stacked else None), piece, head)
                for piece in self._pieces(inputs)
            ]
        outputs = torch.cat(each, 1).detach()
        if outputs.sum().isnan() and (broken := int(outputs.isnan().any(-1).any(0).sum())):
            raise InputError(f"The network gives NaN for {broken} rows. Check them for extreme values.")
        return outputs

    def predict(self, rows: Any) -> Prediction:
        """The members' pooled distribution, quantiles or point. A distribution is given any `entry`."""
        batch = self.batch(rows)
        prediction = self._prediction(self.inputs(batch))
        if "entry" not in batch:
            return prediction
        if not isinstance(prediction, Law):
            raise InputError(
                f"{self.method} has no distribution to condition on an entry or age. Use method=aft."
            )
        return Truncated(prediction, batch["entry"].to(self.device))

    def law(self, rows: Any) -> Law:
        """The distribution as it was fitted, which carries no guarantee."""
        if isinstance(prediction := self.predict(rows), Law):
            return prediction
        raise InputError(f"{self.method} predicts no distribution. Use method=mdn or method=gaussian.")

    def distribution(self, rows: Any) -> Law:
        """`law`, with no probability below 0 for a target that has never been negative."""
        return non_negative(self.law(rows), self.limits.non_negative & self.limits.confines)

    def density(self, rows: Any, grid: list[float]) -> Tensor:
        """Each target's marginal density, averaged over the cell of each grid point: (n, points, d)."""
        return self.distribution(rows).density(grid)

    def point(self, rows: Any) -> Tensor:
        """The mean, or what the method's `point` names: (n, d)."""
        return self.limits.point(self.predict(rows).point(self.method.point))

    def quantiles(self, rows: Any, levels: list[float]) -> Tensor:
        """The model's own quantiles of each target, uncalibrated: (n, levels, d)."""
        if self.loss.predicts == "expectiles":
            raise InputError("This method predicts expectiles, which are not quantiles. Use method=quantile.")
        if self.loss.predicts == "distribution":
            return self.distribution(rows).quantile(levels)
        quantiles = self.predict(rows).quantile(levels)
        return quantiles.relu().where(self.limits.non_negative & self.limits.confines, quantiles)

    def expectiles(self, rows: Any, levels: list[float]) -> Tensor:
        """Each target's expectiles, (n, levels, d)."""
        if self.loss.predicts != "expectiles":
            raise InputError("This method predicts no expectiles. Use method=expectile.")
        return self.predict(rows).quantile(levels)

    def tail_means(self, rows: Any, levels: list[float]) -> Tensor:
        """Each target's mean beyond its quantile at each level, uncalibrated: (n, levels, d)."""
        return self.distribution(rows).tail_mean(levels)

    def survival(self, rows: Any, times: list[float]) -> Tensor:
        """P(Y > t) under the model's own distribution, uncalibrated: (n, times, d)."""
        at = torch.tensor(times, dtype=torch.float64, device=self.device)
        if at.ndim != 1 or at.isnan().any():
            raise InputError(f"The times must be a list of numbers, not {times}.")
        return self.distribution(rows).log_survival(at[:, None, None]).exp().transpose(0, 1)

    @torch.no_grad()
    def uncertainty(self, rows: Any) -> tuple[Tensor, Tensor]:
        """The aleatoric and epistemic variance, each (n, d). For a distribution they add up to its variance.

        The first is the mean of the members' variances, NaN for a method with no distribution. The second is
        the variance of their means.
        """
        inputs = self.inputs(rows)
        # A stack draws the members towards the same learners, which would hide how much they disagree.
        members = [self._in_units(each) for each in self.loss.predict_members(self.outputs(inputs, False))]
        epistemic = torch.stack([member.point() for member in members]).var(0, correction=0)
        if not isinstance(pooled := self._in_units(self._pooled(self.outputs(inputs))), Law):
            return epistemic * torch.nan, epistemic
        aleatoric = torch.stack([member.variance for member in members if isinstance(member, Law)]).mean(0)
        # A stack or a recalibration changes the total, and moments from points only nearly add up to it.
        factor = (pooled.variance / (aleatoric + epistemic)).nan_to_num(1, 1)
        return factor * aleatoric, factor * epistemic

    def far_outside(self, rows: Any) -> Tensor:
        """Whether each row is unlike the training rows, so that its prediction may fail: bool, (n,)."""
        x = self.batch(rows)["x"]
        if self.embedding is None:
            return torch.zeros(len(x), dtype=torch.bool, device=x.device)
        return self.embedding.far_outside(x)

    def _network(self, stacked: Batch | None, x: Tensor) -> Tensor:
        objective = self.objective
        outputs = objective.narrowed(self.backbone(x), self.limits.widest)
        if self.stack is None or stacked is None:
            return outputs
        return self.stack(
            outputs, stacked["learned"] if "learned" in stacked else self.stack.predict(x), objective
        )

    def _pieces(self, inputs: Batch) -> Iterator[Batch]:
        return split(inputs, min(ROWS_AT_ONCE, 1 + _OUTPUTS_AT_ONCE // self.backbone.intercepts.numel()))

    def _prediction(self, inputs: Batch, view: Callable[[Any], Any] = lambda same: same) -> Prediction:
        width = self.backbone.intercepts.numel()
        if self.loss.predicts == "distribution" and (len(inputs["x"]) - 1) * width > _OUTPUTS_HELD:
            return Deferred(partial(self._prediction, view=view), inputs, 1 + _OUTPUTS_AT_ONCE // width)
        return view(self._in_units(self._pooled(self.outputs(inputs))))

    @torch.no_grad()
    def _pooled(self, outputs: Tensor) -> Prediction:
        """The prediction in training units."""
        prediction = self.loss.predict(outputs)
        if self.recalibration is None or not len(self.recalibration.fitted):
            return prediction
        return self.recalibration(prediction)

    def _in_units(self, prediction: Any) -> Prediction:
        if self.masses is not None:
            return WithPointMasses(prediction, self.scaler, self.masses)
        prediction = prediction.transformed(self.scaler)
        if (head := self.head) is None:
            return prediction
        name = "value" if isinstance(prediction, Point) else "values"
        exact = {name: head.exact(getattr(prediction, name))}
        return replace(prediction, low=self.scaler.range.low, high=self.scaler.range.high, **exact)
