"""The whole model: a predictor, and the calibrators that turn its predictions into regions."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from torchregress._utils import sampling
from torchregress._utils.batches import Batch
from torchregress._utils.errors import InputError
from torchregress._utils.registry import registered
from torchregress.calibration import Calibrator, EllipsoidConformal, JointBox
from torchregress.calibration.boxes import BoxCalibrator
from torchregress.distributions import GaussianMixture, Law
from torchregress.distributions.mixed import Dequantised, WithPointMasses
from torchregress.model.checks import check_calibration_rows, check_targets, require_groups
from torchregress.model.config import Spec, check_coverage
from torchregress.model.fingerprints import require_unseen
from torchregress.model.heads import declared_range
from torchregress.model.parts import box_levels, construct, has_law, region_config
from torchregress.model.predictor import ROWS_AT_ONCE, Predictor
from torchregress.model.sls import WindowLoss
from torchregress.model.targets import limits, within
from torchregress.regions import Region, Union
from torchregress.regions.wrappers import Collapsed, closed
from torchregress.tables import Rows


class Model(Predictor):
    """encoder → backbone → head → loss → prediction → calibrator → region, all in the user's units.

    Args:
        spec: A composed config, with the result of `describe` under "data". Its coverage is the one that
            training aimed at, which fixes quantile levels and SLS's frontier.
    """

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        method = spec["method"]
        region = region_config(spec)
        alpha = 1 - spec["coverage"]
        self.window: WindowLoss | None = None
        if region["name"] == "SLSConformal":
            self.window = WindowLoss(len(self.targets), method["K"], spec["coverage"], self.scaler)
        known = {"alpha": alpha, "sls_loss": self.window}
        self.region_calibrator = construct("calibration", registered(Calibrator), region, known)
        self.joint_box = None if isinstance(self.region_calibrator, BoxCalibrator) else JointBox(alpha)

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
    def has_intervals(self) -> bool:
        """False for an uncalibrated model that predicts neither a law nor quantiles around its coverage."""
        levels = getattr(self.loss, "levels", [0.5])
        first, last = box_levels(self.coverage, len(self.targets))
        spanned = "quantiles" in self.spec["method"] and levels[0] <= first and last <= levels[-1]
        return self.calibrated or has_law(self.loss) or spanned

    @property
    def effective_sample_size(self) -> float:
        """How many rows the calibration is worth, after any shift weights."""
        return self.box_calibrator.effective_sample_size

    def calibrate(
        self,
        rows: Rows,
        coverage: float | None = None,
        *,
        shift_weights: Any = None,
        unlabelled: Rows | None = None,
    ) -> None:
        """Set the conformal thresholds from rows that training never saw. If that fails nothing changes.

        Args:
            shift_weights: p_new(x) / p_calibration(x) for each row, up to a factor. Regions and intervals
                then need those of their own rows.
            unlabelled: Rows like those to be predicted, from which such weights are estimated instead.
        """
        coverage = self.coverage if coverage is None else coverage
        check_coverage(coverage)
        if rows.y is None or rows.y.shape[1] != len(self.targets):
            raise InputError(f"Calibration needs rows with the model's {len(self.targets)} targets.")
        check_targets(self.spec, self.loss, rows)
        check_calibration_rows(self.spec, rows, coverage)
        shift = {"weights": shift_weights}
        if unlabelled is not None:
            shift["unlabelled"] = torch.from_numpy(self.encoder.transform(unlabelled.features))
        before = copy.deepcopy(self.state_dict())
        try:
            self._calibrate(self._correct_law(rows), float(coverage), shift)
        except Exception:
            self.load_state_dict(before)
            raise
        if kept := self.spec["data"].get("limits"):
            kept = {key: np.logical_and(kept[key], held).tolist() for key, held in limits(rows.y).items()}
            self.spec["data"]["limits"] = kept
        if seen := self.spec["data"].get("range"):
            both = np.concatenate([seen, rows.y])
            self.spec["data"]["range"] = [both.min(0).tolist(), both.max(0).tolist()]

    def recalibrate(self, rows: Rows, coverage: float | None = None, **shift: Any) -> None:
        """`calibrate`, on rows that the user brings after training."""
        if self.censored and "lower" not in rows.extras:
            raise InputError(
                "The model was trained on censored targets, so say which of these are: give event, or lower "
                "and upper. If all were seen, event is 1."
            )
        require_unseen(self.spec, self.encoder, rows)
        self.calibrate(rows, coverage, **shift)

    def region(self, rows: Rows, shift_weights: Any = None) -> Region:
        """Each row's calibrated region."""
        if not self.calibrated:
            raise InputError(
                "This model has no calibration, so no regions. Calibrate it on held-out rows first."
            )
        return closed(self._region(self.region_calibrator, rows, shift_weights), self.scaler.range)

    def interval(self, rows: Rows, shift_weights: Any = None) -> tuple[Tensor, Tensor]:
        """The corners, each (n, d), of a box with joint coverage. Without calibration, the model's own."""
        if not self.has_intervals:
            raise InputError(
                f"method={self.spec['method']['name']} has no intervals at coverage {self.coverage} without "
                "calibration. Calibrate it on held-out rows, or fit it with calibration=auto."
            )
        if not self.calibrated:
            own = self.quantiles(rows, box_levels(self.coverage, len(self.targets)))
            return self._tidied(own[:, 0], own[:, 1])
        return self._tidied(*self._region(self.box_calibrator, rows, shift_weights).bounds())

    def unbounded_share(self, rows: Rows, shift_weights: Any = None) -> float:
        """The share of these rows that are unbounded, because of their group or their shift weight."""
        context = self._row_facts(rows, self.inputs(rows))
        return self.box_calibrator.unbounded_share(len(rows), weights=shift_weights, **context)

    @torch.no_grad()
    def context(self, outputs: Tensor) -> Tensor:
        """What the SLS frontier reads, (n, context_dim)."""
        assert self.window is not None
        laws = (cast(GaussianMixture, self.loss.predict(part)) for part in outputs.split(ROWS_AT_ONCE, 1))
        return torch.cat([self.window.context(law) for law in laws])

    def _region(self, calibrator: Calibrator, rows: Rows, shift_weights: Any) -> Region:
        batch = self.inputs(rows)
        basis = self._basis(calibrator, batch)
        region = calibrator.predict_region(basis, weights=shift_weights, **self._row_facts(rows, batch))
        if self.masses is not None:
            return Collapsed(region, self.masses, len(rows))
        if self._scores_in_training_units(calibrator):
            return cast(Union, region).in_units(self.scaler)
        return region

    def _tidied(self, lower: Tensor, upper: Tensor) -> tuple[Tensor, Tensor]:
        lower, upper = map(self._within_reach, self.scaler.range.close(lower, upper))
        return within(self.limits, lower, upper) if self.limits else (lower, upper)

    def _correct_law(self, rows: Rows) -> Rows:
        """Correct the law, once, on half of the rows. The others are returned, still fit for a guarantee."""
        if self.recalibration is None or len(self.recalibration.fitted):
            return rows
        spent, kept = np.array_split(np.random.default_rng(0).permutation(len(rows)), 2)
        law = self.loss.predict(self.outputs(self.inputs(rows[spent])))
        y = torch.tensor(rows[spent].y, device=self.device)
        if self.masses is None:
            self.recalibration.fit(law, self.scaler.encode(y))
        else:
            mixed = WithPointMasses(cast(Law, law), self.scaler, self.masses)
            level = sampling.uniform(*y.shape).to(y)
            self.recalibration.fit(law, mixed.impute(y.clamp(mixed.low, mixed.high), level))
        return rows[kept]

    def _calibrate(self, rows: Rows, coverage: float, shift: Spec) -> None:
        batch = self.inputs(rows)
        y = torch.tensor(rows.y, device=self.device)
        given = self._row_facts(rows, batch) | shift
        y = self.scaler.range.stand_in(y)
        if "lower" in rows.extras:
            lower, upper = (y.new_tensor(rows.extras[end]) for end in ("lower", "upper"))
            given |= {"lower": y.where(lower == upper, lower), "upper": y.where(lower == upper, upper)}
        if self.masses is not None:
            self.masses.admit(y, torch.stack(declared_range(self.spec["constraint"], y.shape[1])))
        for calibrator in filter(None, (self.joint_box, self.region_calibrator)):
            calibrator.alpha = 1 - coverage
            target = self.scaler.encode(y).to(batch["x"]) if self._scores_in_training_units(calibrator) else y
            if self.masses is not None:
                target = Collapsed.stand_in(self.masses, y, isinstance(calibrator, BoxCalibrator))
            calibrator.calibrate(self._basis(calibrator, batch), target, **given)

    def _scores_in_training_units(self, calibrator: Calibrator) -> bool:
        """Ellipsoids stay inside a declared range only if they are drawn before the map into it."""
        if isinstance(calibrator, EllipsoidConformal):
            return bool(self.scaler.range.opened) and self.masses is None
        return self.window is not None and calibrator is self.region_calibrator

    def _basis(self, calibrator: Calibrator, batch: Batch) -> Any:
        """What a calibrator takes as its prediction."""
        if self.masses is not None:
            return self._prediction(
                batch, partial(Dequantised, bounded=isinstance(calibrator, BoxCalibrator))
            )
        if not self._scores_in_training_units(calibrator):
            return self._prediction(batch)
        if self.window is None:
            return self._pooled(self.outputs(batch))
        return torch.cat([self.context(self.outputs(piece)) for piece in self._pieces(batch)])

    def _row_facts(self, rows: Rows, batch: Batch) -> dict[str, Any]:
        return {
            "x": batch["x"],
            "groups": require_groups(rows) if self.spec["calibration"]["mondrian"] else None,
        }


def build(spec: Spec) -> Model:
    """The untrained model that a spec describes. It leaves the global random state alone."""
    with torch.random.fork_rng(devices=[]), single_precision():
        torch.default_generator.manual_seed(spec["seed"])
        return Model(spec).eval()


@contextmanager
def single_precision() -> Iterator[None]:
    """Networks are made and trained in float32, whatever the caller's default type."""
    before = torch.get_default_dtype()
    try:
        torch.set_default_dtype(torch.float32)
        yield
    finally:
        torch.set_default_dtype(before)
