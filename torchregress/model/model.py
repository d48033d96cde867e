"""The whole model: a predictor, and the calibrators that turn its predictions into regions."""

import copy
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from typing import Any, Self, cast

import numpy as np
import torch
from torch import Tensor

from torchregress._utils import sampling
from torchregress._utils.batches import Batch, chunks, complete, is_complete, size, take
from torchregress._utils.errors import InputError, check_coverage
from torchregress.calibration import CTI, Calibrator, JointBox
from torchregress.calibration.base import UnboundedWarning
from torchregress.distributions import GaussianMixture, Law
from torchregress.distributions.mixed import Dequantised, WithPointMasses
from torchregress.model.checks import check_calibration_rows, check_targets, coverage_weights, require_groups
from torchregress.model.embedding import Embedding
from torchregress.model.method import Method, box_levels
from torchregress.model.predictor import ROWS_AT_ONCE, Predictor, Schema
from torchregress.model.sls import WindowLoss
from torchregress.regions import Box, Region, Union
from torchregress.regions.wrappers import Collapsed, closed


class Model(Predictor):
    """embedding → backbone → head → loss → prediction → calibrator → region, all in the user's units.

    It works on tensors alone. Its arguments are those of `Predictor`.

    Attributes:
        metadata: Built-in values that a front keeps with the model, such as the options of its estimator.
    """

    def __init__(self, method: Method, schema: Schema, embedding: Embedding | None = None) -> None:
        super().__init__(method, schema, embedding)
        self.metadata: dict[str, Any] = {}
        alpha = 1 - method.coverage
        self.window: WindowLoss | None = None
        self.region_calibrator: Calibrator
        if method.trains_frontier and self.masses is not None:
            # Ellipsoids cannot hold a point mass alone, so the super-level set comes from the density itself.
            self.region_calibrator = CTI(alpha, per_row=True)
        else:
            if method.trains_frontier:
                # Frozen but for its own stage, so that no other optimiser, nor DDP, waits for its gradients.
                self.window = WindowLoss(
                    len(self.targets), cast(Any, self.loss).K, method.coverage, self.scaler
                ).requires_grad_(False)
            self.region_calibrator = method.calibrator.build(alpha=alpha, sls_loss=self.window)
            self.region_calibrator.alpha = alpha
            self.region_calibrator.reset()
        self.joint_box = None if self.region_calibrator.boxes else JointBox(alpha)

    @classmethod
    def build(cls, method: Method, schema: Schema, embedding: Embedding | None = None) -> Self:
        """The untrained model, in evaluation mode. It leaves the global random state alone."""
        with seeded(method.seed):
            return cls(method, schema, embedding).eval()

    def description(self) -> dict[str, Any]:
        """Built-in values from which the model can be made again, to take its `state_dict`."""
        return {"method": self.method.state(), "schema": asdict(self.schema), "metadata": self.metadata}

    @property
    def box_calibrator(self) -> Calibrator:
        """What makes the intervals: the regions' own calibrator, if those are boxes."""
        return self.joint_box or self.region_calibrator

    @property
    def coverage(self) -> float:
        """That of the latest calibration."""
        return round(1 - self.box_calibrator.alpha, 12)

    @property
    def calibrated(self) -> bool:
        return self.box_calibrator.calibrated

    @property
    def n_folds(self) -> int:
        """How many folds calibrated it by CV+, or 0 if rows that it never saw did."""
        return 0

    @property
    def has_intervals(self) -> bool:
        """Whether it is calibrated, or predicts a distribution or quantiles around its coverage."""
        if self.calibrated or self.loss.predicts == "distribution":
            return True
        levels, (first, last) = (
            getattr(self.loss, "levels", [0.5]),
            box_levels(self.coverage, len(self.targets)),
        )
        return self.loss.predicts == "quantiles" and levels[0] <= first and last <= levels[-1]

    @property
    def effective_sample_size(self) -> float:
        """How many rows the calibration is worth, after any shift weights."""
        return self.box_calibrator.effective_sample_size

    def calibrate(
        self, rows: Any, coverage: float | None = None, *, shift_weights: Any = None, unlabelled: Any = None
    ) -> None:
        """Set the conformal thresholds from complete rows that training never saw. A failure changes nothing.

        Args:
            shift_weights: p_new(x) / p_calibration(x) for each row, up to a factor. Regions and intervals
                then need those of their own rows.
            unlabelled: Rows like those to be predicted, from which such weights are estimated instead.
        """
        batch, coverage = self.batch(rows), self.coverage if coverage is None else coverage
        check_coverage(coverage)
        if "y" not in batch or batch["y"].shape[1] != len(self.targets):
            raise InputError(f"Calibration needs rows with the model's {len(self.targets)} targets.")
        if self.censored and "lower" not in batch:
            raise InputError(
                "The model was trained on censored targets, so say which of these are: give event, or lower "
                "and upper. If all were seen, event is 1."
            )
        check_targets(
            self.method, self.loss, batch if len(self.targets) == 1 else complete(batch), self.targets
        )
        check_calibration_rows(self.method, batch, coverage)
        if shift_weights is not None and not is_complete(batch).all():
            raise InputError("With shift_weights, every row needs all its targets. Leave out the others.")
        batch = complete(batch)
        shift = {"weights": shift_weights}
        if self.method.covers and (shift_weights is not None or unlabelled is not None):
            raise InputError(
                "A model with calibration.by cannot also be weighted for a shift. Leave that out."
            )
        if unlabelled is not None:
            shift["unlabelled"] = self.batch(unlabelled)["x"]
        changed = [self.recalibration, self.masses, self.joint_box, self.region_calibrator]
        before = [(part, copy.deepcopy(part.state_dict())) for part in changed if part is not None]
        try:
            self._calibrate(self._correct_law(batch), float(coverage), shift)
        except Exception:
            for part, state in before:
                part.load_state_dict(state)
            raise
        self.limits.admit(batch["y"])

    def score_fold(self, rows: Any) -> None:
        """Keep the scores of one of a `CrossModel`'s folds, which may be too few to calibrate alone."""
        with warnings.catch_warnings(action="ignore", category=UnboundedWarning):
            self._calibrate(complete(self.batch(rows)), self.method.coverage, {})

    def reset(self) -> None:
        """Forget all that was fitted to the present weights, so that training can go on."""
        self.backbone.unbound()
        self.limits.widest.fill_(torch.inf)
        for calibrator in filter(None, (self.joint_box, self.region_calibrator)):
            calibrator.reset()
        if self.recalibration is not None:
            self.recalibration.fitted = self.recalibration.fitted.new_empty(0)
        if self.masses is not None:
            self.masses.ends = self.masses.latent.close(
                self.masses.ends.new_tensor([[-torch.inf], [torch.inf]]).expand_as(self.masses.ends),
                self.scaler,
            )

    def region(self, rows: Any, shift_weights: Any = None) -> Region:
        """Each row's calibrated region."""
        if not self.calibrated:
            raise InputError(
                "This model has no calibration, so no regions. Calibrate it on held-out rows first."
            )
        return closed(
            self._region(self.region_calibrator, self.batch(rows), shift_weights), self.scaler.range
        )

    def interval(self, rows: Any, shift_weights: Any = None) -> tuple[Tensor, Tensor]:
        """The corners, each (n, d), of a box with joint coverage. Without calibration, the model's own."""
        if not self.has_intervals:
            raise InputError(
                f"{self.method} has no intervals at coverage {self.coverage} without "
                "calibration. Calibrate it on held-out rows, or fit it with calibration=auto."
            )
        if self.calibrated:
            lower, upper = self._region(self.box_calibrator, self.batch(rows), shift_weights).bounds()
        else:
            lower, upper = self.quantiles(rows, box_levels(self.coverage, len(self.targets))).unbind(1)
        return self.limits.interval(*self.scaler.range.close(lower, upper))

    def unbounded_share(self, rows: Any, shift_weights: Any = None) -> float:
        """The proportion of these rows that are unbounded, because of their group or their shift weight."""
        batch = self.batch(rows)
        return self.box_calibrator.unbounded_share(
            size(batch), weights=self._new_weights(batch, shift_weights), **self._facts(batch)
        )

    @torch.no_grad()
    def context(self, outputs: Tensor) -> Tensor:
        """What the SLS frontier reads, (n, context_dim)."""
        assert self.window is not None
        mixtures = (self.loss.predict(outputs[:, rows]) for rows in chunks(outputs.shape[1], ROWS_AT_ONCE))
        return torch.cat([self.window.context(cast(GaussianMixture, each)) for each in mixtures])

    def _region(self, calibrator: Calibrator, batch: Batch, shift_weights: Any) -> Region:
        region = self._conformal_set(calibrator, batch, shift_weights)
        if "entry" in batch and isinstance(region, Box):
            # The scores ignore the entry, so that the guarantee holds whether or not a row brings one.
            entry = batch["entry"][:, None].to(region.lower)
            return Box(region.lower.maximum(entry), region.upper.maximum(entry), region.discrete)
        return region

    def _conformal_set(self, calibrator: Calibrator, batch: Batch, shift_weights: Any) -> Region:
        scored = self._scored(calibrator, self.inputs(batch))
        region = calibrator.predict_region(
            scored, weights=self._new_weights(batch, shift_weights), **self._facts(batch)
        )
        if self.masses is not None:
            return Collapsed(region, self.masses, size(batch))
        return cast(Union, region).in_units(self.scaler) if self._in_training_units(calibrator) else region

    def _correct_law(self, batch: Batch) -> Batch:
        """Recalibrate, once, on half of the rows. The others are returned, still fit for a guarantee."""
        if self.recalibration is None or len(self.recalibration.fitted):
            return batch
        order = torch.from_numpy(np.random.default_rng(0).permutation(size(batch)))
        spent, kept = (take(batch, half) for half in order.tensor_split(2))
        law, y = self.loss.predict(self.outputs(self.inputs(spent))), spent["y"].to(self.scaler.centre)
        if self.masses is None:
            self.recalibration.fit(law, self.scaler.encode(y))
        else:
            mixed = WithPointMasses(cast(Law, law), self.scaler, self.masses)
            level = sampling.uniform(*y.shape).to(y)
            self.recalibration.fit(law, mixed.impute(y.clamp(mixed.low, mixed.high), level))
        return kept

    def _calibrate(self, batch: Batch, coverage: float, shift: dict[str, Any]) -> None:
        inputs, given = self.inputs(batch), self._facts(batch) | shift
        if self.method.covers:
            given["weights"] = coverage_weights(self.method, batch)
        y = self.scaler.range.stand_in(batch["y"].to(self.scaler.centre))
        if "lower" in batch:
            lower, upper = (batch[end].to(y) for end in ("lower", "upper"))
            given |= {"lower": y.where(lower == upper, lower), "upper": y.where(lower == upper, upper)}
        if self.masses is not None:
            self.masses.admit(y, self.method.constraint.range(y.shape[1]))
        for calibrator in filter(None, (self.joint_box, self.region_calibrator)):
            calibrator.alpha, target = 1 - coverage, self._scored_target(calibrator, y, inputs)
            calibrator.calibrate(self._scored(calibrator, inputs), target, **given)

    def _scored_target(self, calibrator: Calibrator, y: Tensor, inputs: Batch) -> Tensor:
        """Targets on the scale of `_scored`."""
        if self.masses is not None:
            return Collapsed.stand_in(self.masses, y, calibrator.boxes)
        return self.scaler.encode(y).to(inputs["x"]) if self._in_training_units(calibrator) else y

    def _in_training_units(self, calibrator: Calibrator) -> bool:
        """A region that ignores the support stays in a declared range only if it is drawn before the map."""
        return "context" in calibrator.accepts or (calibrator.unbounded and bool(self.scaler.range.opened))

    def _scored(self, calibrator: Calibrator, inputs: Batch) -> Any:
        """The rows' prediction, in the form that a calibrator accepts."""
        if "context" in calibrator.accepts:
            return torch.cat([self.context(self.outputs(piece)) for piece in self._pieces(inputs)])
        if self.masses is not None:
            prediction = self._prediction(inputs, partial(Dequantised, bounded=calibrator.boxes))
        elif self._in_training_units(calibrator):
            prediction = self._pooled(self.outputs(inputs))
        else:
            prediction = self._prediction(inputs)
        return prediction if prediction.kind in calibrator.accepts else prediction.point()

    def _new_weights(self, batch: Batch, shift_weights: Any) -> Any:
        """Under coverage by weight a new row counts as the heaviest so far, and so needs no weight."""
        if self.method.covers is None:
            return shift_weights
        if shift_weights is not None:
            raise InputError("A model with calibration.by takes no shift_weights. Leave them out.")
        return self.box_calibrator.weights.max().expand(size(batch))

    def _facts(self, batch: Batch) -> dict[str, Any]:
        groups = require_groups(batch) if self.method.by_group else None
        return {"x": batch["x"].to(self.device).to(self.backbone.gain), "groups": groups}


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Work from a seed and in float32, and put the caller's random state and default type back afterwards."""
    before = torch.get_default_dtype()
    with torch.random.fork_rng(devices=[]):
        try:
            torch.set_default_dtype(torch.float32)
            torch.default_generator.manual_seed(seed)
            yield
        finally:
            torch.set_default_dtype(before)
