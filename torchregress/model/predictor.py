"""The model before calibration: its predictions, in the user's units."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import pandas as pd
import torch
from torch import Tensor, nn

from torchregress._utils.batches import Batch
from torchregress._utils.errors import InputError
from torchregress.calibration import PITRecalibration, VarianceScaling
from torchregress.distributions import Law
from torchregress.distributions.mixed import WithPointMasses
from torchregress.distributions.point_masses import PointMasses
from torchregress.distributions.scaling import TargetScaler
from torchregress.distributions.wrappers import Deferred
from torchregress.losses import Objective
from torchregress.model.checks import check_roles
from torchregress.model.coefficients import coefficients
from torchregress.model.config import Spec
from torchregress.model.encoding import encode, roles
from torchregress.model.heads import build_head
from torchregress.model.parts import build_backbone, build_loss, construct, has_law
from torchregress.model.targets import within_reach
from torchregress.predictions import Point, Prediction, in_units
from torchregress.tables import Encoder, Rows

ROWS_AT_ONCE = 2048

_OUTPUTS_AT_ONCE = 2**20
_OUTPUTS_HELD = 2**25
"""Beyond this many outputs in all, a law keeps its rows' inputs and predicts in pieces."""

_INPUTS = ("x", "exposure", "x_error")
"""What a prediction may depend on. Anything else is known for calibration rows but not for new ones."""

_RECALIBRATIONS = {kind.__name__: kind for kind in (PITRecalibration, VarianceScaling)}


class Predictor(nn.Module):
    """encoder → backbone → head → loss → prediction.

    Args:
        spec: A composed config, with the result of `describe` under "data".
    """

    def __init__(self, spec: Spec) -> None:
        super().__init__()
        self.spec = spec
        self.encoder = Encoder.from_state(spec["data"]["encoder"])
        self.targets = spec["data"]["targets"]
        d = len(self.targets)
        self.scaler = TargetScaler(d)
        count = spec["data"].get("point_masses")
        self.masses = PointMasses(d, count) if count else None
        self.loss = build_loss(spec, self.encoder.n_outputs, d)
        self.backbone = build_backbone(spec, self.encoder, self.loss, d)
        self.head = None if has_law(self.loss) else build_head(spec["constraint"], self.scaler)
        name = spec["calibration"].get("law")
        self.recalibration = construct("recalibration", _RECALIBRATIONS, {"name": name}, {}) if name else None

    @property
    def device(self) -> torch.device:
        return self.scaler.centre.device

    @property
    def censored(self) -> bool:
        """Whether the training rows said which targets were censored."""
        return "lower" in self.spec["data"].get("given", ())

    @property
    def limits(self) -> Spec | None:
        """What the targets have kept to, unless a range is declared or the model is a plain line."""
        free = self.spec["constraint"]["name"] == "none" and not self.encoder.linear
        return self.spec["data"].get("limits") if free else None

    def batch(self, rows: Rows) -> Batch:
        """Rows in training units, on the model's device."""
        check_roles(self.spec, self.loss, rows)
        needed = set(self.spec["data"].get("given", ())).intersection(_INPUTS)
        if missing := needed - roles(rows):
            role = min(missing)
            neutral = "1 for a rate" if role == "exposure" else "0 for exact features"
            raise InputError(f"The model was trained with {role}, so it needs it here too. Give {neutral}.")
        batch = encode(rows, self.encoder, self.scaler)
        return {name: value.to(self.backbone.gain) for name, value in batch.items()}

    def inputs(self, rows: Rows) -> Batch:
        """The part of `batch` that predictions depend on."""
        return {name: value for name, value in self.batch(rows).items() if name in _INPUTS}

    @torch.no_grad()
    def outputs(self, batch: Batch) -> Tensor:
        """Each member's raw outputs, (members, n, outputs)."""
        each = [
            Objective.of(self.loss).outputs(self.backbone, piece, self.head) for piece in self._pieces(batch)
        ]
        outputs = torch.cat(each, 1).detach()
        if outputs.sum().isnan() and (broken := int(outputs.isnan().any(-1).any(0).sum())):
            raise InputError(f"The network gives NaN for {broken} rows. Check them for extreme values.")
        return outputs

    def predict(self, rows: Rows) -> Prediction:
        """The members' pooled law, quantiles or point."""
        return self._prediction(self.inputs(rows))

    def law(self, rows: Rows) -> Law:
        """The predictive distribution, which carries no guarantee."""
        if isinstance(prediction := self.predict(rows), Law):
            return prediction
        raise InputError(
            f"method={self.spec['method']['name']} predicts no distribution. "
            "Use method=mdn or method=gaussian."
        )

    def point(self, rows: Rows) -> Tensor:
        """The mean, or what the spec's `point` names: (n, d)."""
        value = self._within_reach(self.predict(rows).point(self.spec["point"]))
        if not self.limits:
            return value
        return value.clamp(min=0).where(value.new_tensor(self.limits["non_negative"]).bool(), value)

    def quantiles(self, rows: Rows, levels: list[float]) -> Tensor:
        """The model's own quantiles of each target, uncalibrated: (n, levels, d)."""
        if "expectiles" in self.spec["method"]:
            raise InputError("This method predicts expectiles, which are not quantiles. Use method=quantile.")
        return self.predict(rows).quantile(levels)

    def expectiles(self, rows: Rows, levels: list[float]) -> Tensor:
        """Each target's expectiles, (n, levels, d)."""
        if "expectiles" not in self.spec["method"]:
            raise InputError("This method predicts no expectiles. Use method=expectile.")
        return self.predict(rows).quantile(levels)

    def survival(self, rows: Rows, times: list[float]) -> Tensor:
        """P(Y > t) under the model's own law, uncalibrated: (n, times, d)."""
        at = torch.tensor(times, dtype=torch.float64, device=self.device)
        if at.ndim != 1 or at.isnan().any():
            raise InputError(f"The times must be a list of numbers, not {times}.")
        return 1 - self.law(rows).cdf(at[:, None, None]).transpose(0, 1)

    @torch.no_grad()
    def uncertainty(self, rows: Rows) -> tuple[Tensor, Tensor]:
        """The aleatoric and epistemic variance, each (n, d). For a law they add up to its variance.

        The first is the mean of the members' variances, NaN for a method with no law. The second is the
        variance of their means.
        """
        outputs = self.outputs(self.inputs(rows))
        members = [self._in_units(member) for member in self.loss.predict_members(outputs)]
        epistemic = torch.stack([member.point() for member in members]).var(0, correction=0)
        if not isinstance(pooled := self._in_units(self._pooled(outputs)), Law):
            return epistemic * torch.nan, epistemic
        aleatoric = torch.stack([member.variance for member in members if isinstance(member, Law)]).mean(0)
        # A recalibration changes the total, and moments that are read off points only nearly add up to it.
        factor = (pooled.variance / (aleatoric + epistemic)).nan_to_num(1, 1)
        return factor * aleatoric, factor * epistemic

    def coefficients(self) -> pd.DataFrame:
        """A linear model in the user's units, with a row for each term and a column for each target.

        Methods for counts, amounts and times give them on the scale of log y. Quantiles have a column for
        each target and level. For a target with point masses they approximate the average partial effects.
        """
        line = (self.scaler.centre, self.scaler.spread) if self.masses is None else self.masses.line.unbind()
        return coefficients(self.backbone, self.loss, self.encoder, line, self.targets)

    def _within_reach(self, values: Tensor) -> Tensor:
        seen = self.spec["data"].get("range")
        return values if seen is None else within_reach(seen, values)

    def _pieces(self, batch: Batch) -> Iterator[Batch]:
        size = min(ROWS_AT_ONCE, 1 + _OUTPUTS_AT_ONCE // self.backbone.intercepts.numel())
        pieces = zip(*(value.split(size) for value in batch.values()), strict=True)
        return (dict(zip(batch, piece, strict=True)) for piece in pieces)

    def _prediction(self, batch: Batch, view: Callable[[Any], Any] = lambda same: same) -> Prediction:
        width = self.backbone.intercepts.numel()
        if has_law(self.loss) and (len(batch["x"]) - 1) * width > _OUTPUTS_HELD:
            return Deferred(partial(self._prediction, view=view), batch, 1 + _OUTPUTS_AT_ONCE // width)
        return view(self._in_units(self._pooled(self.outputs(batch))))

    @torch.no_grad()
    def _pooled(self, outputs: Tensor) -> Prediction:
        """The prediction in training units."""
        prediction = self.loss.predict(outputs)
        if self.recalibration is None or not len(self.recalibration.fitted):
            return prediction
        return self.recalibration(prediction)

    def _in_units(self, prediction: Prediction) -> Prediction:
        if isinstance(prediction, Law) and self.masses is not None:
            return WithPointMasses(prediction, self.scaler, self.masses)
        prediction = in_units(prediction, self.scaler)
        if self.head is None or isinstance(prediction, Law):
            return prediction
        prediction = replace(prediction, low=self.scaler.range.low, high=self.scaler.range.high)
        if isinstance(prediction, Point):
            return replace(prediction, value=self.head.exact(prediction.value))
        return replace(prediction, values=self.head.exact(prediction.values))
