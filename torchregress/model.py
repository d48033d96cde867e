"""The fitted model: from rows in the user's units to predictions and calibrated regions."""

import inspect
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torchregress.anchored import WindowLoss
from torchregress.backbones import Backbone
from torchregress.calibration import Calibrator, JointBox, SLSConformal, rows_needed
from torchregress.distributions import Law
from torchregress.errors import InputError, unknown
from torchregress.losses import Loss
from torchregress.losses.base import Batch
from torchregress.predictions import Point, Prediction, Quantiles, in_units
from torchregress.regions import Region
from torchregress.spec import Spec, check_coverage
from torchregress.tables import Encoder, Rows
from torchregress.units import Units

_METHOD_KEYS = ("name", "loss", "region", "members", "bend")
"""The keys of a method's config that are not arguments of its loss."""

_ROWS_AT_ONCE = 2048


class Model(nn.Module):
    """encoder → backbone → loss → prediction → calibrator → region, all in the user's units.

    Args:
        spec: A composed config, and under "data" the encoder's state and the targets' names.
    """

    typical_error: Tensor

    def __init__(self, spec: Spec) -> None:
        super().__init__()
        self.spec, method = spec, spec["method"]
        self.encoder, self.targets = Encoder.from_state(spec["data"]["encoder"]), spec["data"]["targets"]
        p, d = self.encoder.n_outputs, len(self.targets)
        self.units = Units(d)
        self.loss = build_loss(spec, p, d)
        sizes = {"outputs": self.loss.n_outputs(d), "locations": self.loss.n_locations(d)}
        self.backbone = construct(
            "backbone",
            Backbone.registry,
            spec["backbone"],
            {"p": p, "members": method["members"], "continuous": self.encoder.continuous, **sizes},
        )
        self.register_buffer("typical_error", torch.ones(d))

        region = method["region"] if spec["calibration"]["name"] in ("auto", "none") else spec["calibration"]
        region = {key: value for key, value in region.items() if key != "mondrian"}
        self.window: WindowLoss | None = None
        if region["name"] == "SLSConformal":
            if "K" not in method:
                raise InputError("SLS regions need a mixture to start from. Use method=sls.")
            self.window = WindowLoss(d, method["members"] * method["K"], p, spec["coverage"], self.units)
        known = {"alpha": 1 - spec["coverage"], "sls_loss": self.window}
        self.region_calibrator = construct("calibration", Calibrator.registry, region, known)
        self.box_calibrator = JointBox(1 - spec["coverage"])

    @property
    def coverage(self) -> float:
        return self.spec["coverage"]

    @property
    def calibrated(self) -> bool:
        return self.box_calibrator.calibrated

    def batch(self, rows: Rows) -> Batch:
        """Rows in training units, on the model's device."""
        return {
            name: value.to(self.typical_error)
            for name, value in encode(rows, self.encoder, self.units).items()
        }

    @torch.no_grad()
    def outputs(self, batch: Batch) -> Tensor:
        """Each member's raw outputs, (members, n, outputs)."""
        pieces = zip(*(value.split(_ROWS_AT_ONCE) for value in batch.values()), strict=True)
        each = [self.loss.outputs(self.backbone, dict(zip(batch, piece, strict=True))) for piece in pieces]
        outputs = torch.cat(each, 1).detach()
        if broken := int(outputs.isnan().any(-1).any(0).sum()):
            raise InputError(f"The network gives NaN for {broken} rows. Check them for extreme values.")
        return outputs

    def predict(self, rows: Rows) -> Prediction:
        """The members' pooled law, quantiles or point."""
        return self._prediction(self.outputs(self.batch(rows)))

    def law(self, rows: Rows) -> Law:
        """The predictive distribution, uncalibrated."""
        if isinstance(prediction := self.predict(rows), Law):
            return prediction
        raise InputError(
            f"method={self.spec['method']['name']} predicts no distribution. Use method=mdn or method=gaussian."
        )

    def point(self, rows: Rows) -> Tensor:
        """The mean, or what the spec's `point` names: (n, d)."""
        return point(self.predict(rows), self.spec["point"])

    def quantiles(self, rows: Rows, levels: list[float]) -> Tensor:
        """The model's own quantiles of each target, uncalibrated: (n, levels, d)."""
        if not all(0 < level < 1 for level in levels):
            raise InputError(f"Quantile levels must lie strictly between 0 and 1, not {levels}.")
        return quantiles(self.predict(rows), levels)

    @torch.no_grad()
    def uncertainty(self, rows: Rows) -> tuple[Tensor, Tensor]:
        """The aleatoric and epistemic variance, each (n, d). For a law they add up to its variance.

        The first is the mean of the members' variances, NaN for a method with no law. The second is the
        variance of their means.
        """
        members = [self._prediction(outputs) for outputs in self.outputs(self.batch(rows)).split(1)]
        means = torch.stack([point(member, "mean") for member in members])
        variances = [
            member.variance if isinstance(member, Law) else means[0] * torch.nan for member in members
        ]
        return torch.stack(variances).mean(0), means.var(0, correction=0)

    def calibrate(self, rows: Rows, coverage: float | None = None) -> None:
        """Set the conformal thresholds from rows that training never saw. If that fails nothing changes."""
        coverage = self.coverage if coverage is None else coverage
        check_coverage(coverage)
        assert rows.y is not None
        require_calibration_rows(len(rows), coverage)
        batch = self.batch(rows)
        outputs, y = self.outputs(batch), torch.tensor(rows.y, device=self.typical_error.device)
        prediction, groups = self._prediction(outputs), self._groups(rows)
        ends = {name: y.new_tensor(rows.extras[name]) for name in ("lower", "upper") if name in rows.extras}
        before = {name: value.clone() for name, value in self.state_dict().items()}
        try:
            self.box_calibrator.alpha = self.region_calibrator.alpha = 1 - coverage
            self.box_calibrator.calibrate(prediction, y, groups=groups, **ends)
            if self.window is None:
                self.region_calibrator.calibrate(prediction, y, groups=groups, **ends)
            else:
                self.region_calibrator.calibrate(self.context(batch, outputs), batch["y"], groups=groups)
        except Exception:
            self.load_state_dict(before)
            raise
        self.spec = self.spec | {"coverage": float(coverage)}

    def region(self, rows: Rows) -> Region:
        """Each row's calibrated region."""
        if not self.calibrated:
            raise InputError(
                "This model has no calibration, so no regions. Calibrate it on held-out rows first."
            )
        if not isinstance(self.region_calibrator, SLSConformal):
            return self.region_calibrator.predict_region(self.predict(rows), groups=self._groups(rows))
        batch = self.batch(rows)
        context = self.context(batch, self.outputs(batch))
        return self.region_calibrator.predict_region(context, groups=self._groups(rows)).in_units(self.units)

    def interval(self, rows: Rows) -> tuple[Tensor, Tensor]:
        """The corners, each (n, d), of a box with joint coverage. Without calibration, the model's own."""
        if self.calibrated:
            return self.box_calibrator.predict_interval(self.predict(rows), groups=self._groups(rows))
        tail = (1 - self.coverage ** (1 / len(self.targets))) / 2
        lower, upper = self.quantiles(rows, [tail, 1 - tail]).unbind(1)
        return lower, upper

    @torch.no_grad()
    def context(self, batch: Batch, outputs: Tensor) -> Tensor:
        """What the SLS frontier reads, (n, context_dim)."""
        assert self.window is not None
        pieces = zip(outputs.split(_ROWS_AT_ONCE, 1), batch["x"].split(_ROWS_AT_ONCE), strict=True)
        return torch.cat([self.window.context(self.loss.predict(part), x) for part, x in pieces])

    @torch.no_grad()
    def _prediction(self, outputs: Tensor) -> Prediction:
        prediction = self.loss.predict(outputs)
        if not isinstance(prediction, Law):
            prediction = replace(prediction, scale=prediction.scale * self.typical_error)
        return in_units(prediction, self.units)

    def _groups(self, rows: Rows) -> np.ndarray | None:
        if not self.spec["calibration"]["mondrian"]:
            return None
        if rows.group is None:
            raise InputError("calibration.mondrian needs each row's group. Give dataset.group, or groups=.")
        return rows.group


def build(spec: Spec) -> Model:
    """The untrained model that a spec describes. It leaves the global random state alone."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(spec["seed"])
        return Model(spec).eval()


def build_loss(spec: Spec, p: int, d: int) -> Loss:
    """The loss of a spec's method, for `p` encoded features and `d` targets."""
    arguments = {key: value for key, value in spec["method"].items() if key not in _METHOD_KEYS}
    known = {"p": p, "d": d, "members": spec["method"]["members"], "coverage": spec["coverage"]}
    return construct("loss", Loss.registry, arguments | {"name": spec["method"]["loss"]}, known)


def construct(kind: str, registry: Mapping[str, Any], config: Spec, known: Spec) -> Any:
    """Call the class that `config` names with its other entries, and with those of `known` that it takes."""
    arguments = dict(config)
    if (name := arguments.pop("name")) not in registry:
        raise unknown(kind, name, registry)
    accepted = inspect.signature(registry[name]).parameters
    arguments = {key: value for key, value in arguments.items() if value is not None}
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in accepted.values()):
        for key in arguments.keys() - accepted.keys():
            raise unknown(f"argument of {name}", key, accepted)
    return registry[name](**{key: known[key] for key in known.keys() & accepted.keys()} | arguments)


def encode(rows: Rows, encoder: Encoder, units: Units) -> Batch:
    """Rows in training units, as float32."""
    batch = {name: torch.tensor(value) for name, value in rows.extras.items()}
    batch["x"] = torch.from_numpy(encoder.transform(rows.features))
    if rows.x_error is not None:
        batch["x_error"] = torch.tensor(encoder.transform_error(rows.features, rows.x_error))
    if rows.y is not None:
        batch["y"] = torch.tensor(rows.y)
    if "y_error" in batch:
        batch["y_error"] = batch["y_error"] / units.spread.cpu()
    batch |= {name: units.encode(batch[name]) for name in batch.keys() & {"y", "lower", "upper"}}
    return {name: value.float() for name, value in batch.items()}


def require_calibration_rows(n: int, coverage: float) -> None:
    """Refuse fewer rows than can bound a region."""
    if n < (needed := rows_needed(1 - coverage)):
        raise InputError(f"Calibration at coverage {coverage} needs {needed} rows, but got {n}. Add rows.")


def point(prediction: Prediction, kind: str = "mean") -> Tensor:
    """One value for each row and target, (n, d): a law's "mean", "median" or "mode", or the median quantile."""
    if isinstance(prediction, Point):
        return prediction.value
    if isinstance(prediction, Quantiles) or kind == "median":
        return quantiles(prediction, [0.5])[:, 0]
    return prediction.mean if kind == "mean" else prediction.mode


def quantiles(prediction: Prediction, levels: list[float]) -> Tensor:
    """Each target's quantiles, (n, levels, d). Between fitted levels they are interpolated."""
    if isinstance(prediction, Law):
        wanted = torch.tensor(levels, dtype=torch.float64)[:, None, None]
        return prediction.icdf(wanted).transpose(0, 1)
    if isinstance(prediction, Point):
        raise InputError("This method predicts a point, not quantiles. Use method=quantile or method=mdn.")
    fitted = prediction.levels
    if min(levels) < fitted[0] - 1e-9 or max(levels) > fitted[-1] + 1e-9:
        raise InputError(f"The fitted levels span {fitted[0]:g} to {fitted[-1]:g}. Refit with wider ones.")
    mixing = np.stack([np.interp(levels, fitted, unit) for unit in np.eye(len(fitted))], 1)
    return prediction.values.new_tensor(mixing) @ prediction.values
