"""Calibrators that learn from each outcome as it arrives, and so keep covering while the data drift."""

import math
from collections.abc import Callable
from numbers import Integral, Real
from typing import Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor

from torchregress._utils.conformal import rows_needed
from torchregress._utils.errors import InputError
from torchregress._utils.precision import full_precision, origin, portable
from torchregress._utils.registry import register
from torchregress.calibration import inputs
from torchregress.calibration.alarm import Alarm
from torchregress.calibration.base import Calibrator
from torchregress.calibration.boxes import JointBox, SplitConformal
from torchregress.calibration.levels import ACIRule, PIDRule, Rule
from torchregress.calibration.tracker import Scorer, Tracker
from torchregress.predictions import Point
from torchregress.regions.adjusted import Adjustment
from torchregress.regions.base import Region
from torchregress.regions.wrappers import on_device


@register
class OnlineConformal(Calibrator):
    """Regions that follow the bias and the size of recent errors, at a level that is steered by the misses.

    Each region of `score` is stretched about the prediction's centre by the running size of the residuals,
    and moved by their running bias. Around a point, which has no shape, it also follows their skew.
    Its threshold is the 1 - αₜ quantile of the latest scores, where
    αₜ₊₁ = αₜ + (α / 10) (α - missedₜ). Below α / 5 the threshold goes on growing by u (2ᵏ - 1), for
    k = (α / 5 - αₜ) / α and the interquartile range u of the history's scores, so it is always finite.

    For any sequence of scores that lie within a range R, the proportion of T rows that are missed is at most
    α + (8 + 10 log₂(1 + R / u) + b) / T, where b rows are predicted before the first of their outcomes is
    known. Nothing is assumed of how the data arise. Batches of m > 1 / α rows multiply all but b by α m.

    Args:
        score: Any other calibrator, whose score and regions are used. By default `JointBox`, which takes
            tensors (n,) or (n, d), points, quantiles and distributions.

    Attributes:
        corrects: Whether the class follows the bias and the size of the errors.

    Examples:
        >>> calibrator = OnlineConformal(alpha=0.1).calibrate(torch.zeros(200), torch.randn(200))
        >>> for y in 10 + torch.randn(100, 1):
        ...     _ = calibrator.update(torch.zeros(1), y)
        >>> lower, upper = calibrator.predict_interval(torch.zeros(1))
        >>> 5 < lower.item() < 10 < upper.item() < 15, calibrator.alarm.raised
        (True, True)
    """

    accepts = JointBox.accepts
    boxes = True
    corrects: ClassVar[bool] = True

    def __init__(self, alpha: float = 0.1, score: Calibrator | None = None) -> None:
        if not isinstance(score, Calibrator | None) or isinstance(score, OnlineConformal):
            raise InputError(f"score must be a calibrator such as CQR() or CTI(), not {score!r}.")
        super().__init__(alpha)
        self.wrapped = JointBox() if score is None else score
        # An instance declares what its score does.
        vars(self).update({name: getattr(self.wrapped, name) for name in ("accepts", "boxes", "unbounded")})
        self.reset()

    @property
    def rule(self) -> Rule:
        """What steers the threshold."""
        return Rule(self.alpha)

    @property
    def alarm(self) -> Alarm:
        """Whether the predictions' own errors have grown since `calibrate`: see its `raised`."""
        self._require_history()
        assert self.tracker.alarm is not None
        return self.tracker.alarm

    @property
    def q_hat(self) -> Tensor:
        """The present threshold, or one for each group that has been met, in the order of their labels."""
        if not self.tracker.series:
            return super().q_hat
        if not self.tracker.grouped:
            return self.thresholds(1)[0]
        return self.thresholds(len(self.tracker.series), groups=sorted(self.tracker.series))

    def reset(self) -> None:
        super().reset()
        self.tracker = Tracker()
        if wrapped := getattr(self, "wrapped", None):
            wrapped.reset()
            wrapped.alpha = self.alpha

    def score(self, y_pred: Any, target: Tensor, x: Tensor | None) -> Tensor:
        return self.wrapped.score(y_pred, target, x)

    def censored_score(self, y_pred: Any, lower: Tensor, upper: Tensor, x: Tensor | None) -> Tensor:
        return self.wrapped.censored_score(y_pred, lower, upper, x)

    def region(self, y_pred: Any, threshold: Tensor, x: Tensor | None) -> Region:
        return self.wrapped.region(y_pred, threshold, x)

    @torch.no_grad()
    def calibrate(
        self, y_pred: Any, target: Any, *, mask: Any = None, groups: Any = None, x: Any = None, **others: Any
    ) -> Self:
        """Start anew from a history in time order, with the arguments of `Calibrator.calibrate`.

        It takes neither shift weights nor censored rows. If it fails, an earlier state stands.
        """
        if given := [name for name, value in others.items() if value is not None]:
            raise InputError(f"{type(self).__name__} takes no {given[0]}. Use its score's own calibrator.")
        before = self.state_dict()
        try:
            self.reset()
            self._start(y_pred, target, mask, groups, x)
        except Exception:
            self.load_state_dict(before)
            raise
        return self

    def calibrate_scores(self, scores: Tensor, **rows: Any) -> Self:
        """Scores alone show neither bias nor size, so they give a fixed threshold, as for any calibrator."""
        super().calibrate_scores(scores, **rows)
        self.tracker = Tracker()
        return self

    @torch.no_grad()
    def update(
        self, y_pred: Any, target: Any, *, mask: Any = None, groups: Any = None, x: Any = None, delay: int = 0
    ) -> Self:
        """Learn from outcomes, in time order. If that fails, nothing changes.

        The rows of one call count as predicted together, so give them as they were predicted: a day's rows
        at once if the regions were issued daily.

        Args:
            y_pred: The predictions as they were given to `predict_region`, without any correction.
            mask, groups, x: As for `calibrate`. A group may be new.
            delay: How many updates of their group came between these predictions and their outcomes. They
                are scored against the state of that time, or with 0 against the present one.
        """
        self._require_history()
        self._require_groups(groups)
        residuals, score, groups = self._observed(y_pred, target, mask, groups, x)
        if len(residuals):
            self.tracker.update(self.rule, residuals, score, groups, delay)
        return self

    def thresholds(self, n: int, *, groups: Any = None, weights: Any = None, x: Any = None) -> Tensor:
        if not self.tracker.series or weights is not None:
            return super().thresholds(n, groups=groups, weights=weights, x=x)
        self._require_groups(groups)
        return self.tracker.thresholds(self.rule, groups, n)[:, 0].to(self.scores.device)

    @torch.no_grad()
    def predict_region(
        self, y_pred: Any, *, groups: Any = None, weights: Any = None, x: Any = None, threshold: Any = None
    ) -> Region:
        if not self.tracker.series:
            return super().predict_region(y_pred, groups=groups, weights=weights, x=x, threshold=threshold)
        device, (y_pred, x) = origin(y_pred), self._read(y_pred, x)
        region = super().predict_region(
            portable(y_pred), groups=groups, weights=weights, x=x, threshold=threshold
        )
        return on_device(self._corrected(y_pred, groups, x).region(region), device)

    @torch.no_grad()
    def predict_point(self, y_pred: Any, *, groups: Any = None, x: Any = None) -> Tensor:
        """The predictions' centres, moved by the present bias. They are shaped as the intervals' ends are."""
        self._require_history()
        self._require_groups(groups)
        read, x = self._read(y_pred, x)
        moved = self._corrected(read, groups, x, skewed=False)
        centre = moved.centre.clamp(moved.low, moved.high)
        return centre[:, 0] if inputs.is_flat(y_pred) else centre

    def _start(self, y_pred: Any, target: Any, mask: Any, groups: Any, x: Any) -> None:
        self.wrapped.calibrate(y_pred, target, mask=mask, x=x)
        if (count := self.wrapped.n_calibration) < (needed := rows_needed(self.alpha)):
            raise InputError(f"Coverage {1 - self.alpha:g} needs a history of {needed} rows, not {count}.")
        residuals, score, groups = self._observed(y_pred, target, mask, groups, x)
        # A point mass between the ends of the support would be moved off its value.
        movable = self.corrects and not getattr(y_pred, "has_point_masses", False)
        each = torch.full(residuals.shape[1:], movable)
        points = "tensor" in self.accepts and isinstance(self._read(y_pred, x)[0], Tensor | Point)
        scores = self.tracker.start(self.rule, residuals, score, groups, each, points, replay=True)[:, 0]
        self.scores, self._sizes, self._aim = scores.to(self.scores), [len(scores)], self.aim

    def _observed(
        self, y_pred: Any, target: Any, mask: Any, groups: Any, x: Any
    ) -> tuple[Tensor, Scorer, Any]:
        """Of the rows that count: the residuals, what scores them, and the groups."""
        y_pred, x = self._read(y_pred, x)
        target, unmoved = inputs.columns(target), self._unmoved(y_pred, x)
        inputs.require_shape("target", target, unmoved.centre.shape)
        keep, target, _ = inputs.observations(target, mask, None, None)
        residuals = unmoved.residuals(target)[keep]
        if broken := int((~residuals.isfinite()).any(1).sum()):
            raise InputError(f"The predictions of {broken} rows are not finite. Mask those rows.")

        def score(bias: Tensor, stretch: Tensor) -> Tensor:
            every = torch.zeros_like(unmoved.centre), torch.ones_like(unmoved.centre)
            every[0][keep], every[1][keep] = bias, stretch
            with full_precision():
                each = [self.score(y_pred, z, x) for z in unmoved.corrected(*every).sources(target)]
            return torch.stack(each).amin(0)[keep, None].double()

        if groups is not None:
            labels, index = inputs.labelled(groups, len(keep))
            groups = np.array(labels)[index[keep.cpu()].numpy()]
        return residuals, score, groups

    def _corrected(self, y_pred: Any, groups: Any, x: Tensor | None, skewed: bool = True) -> Adjustment:
        unmoved = self._unmoved(y_pred, x)
        return unmoved.corrected(*self.tracker.corrections(groups, unmoved.centre, skewed=skewed))

    def _unmoved(self, y_pred: Any, x: Tensor | None) -> Adjustment:
        if not isinstance(y_pred, Tensor) or "tensor" in self.accepts:
            return unadjusted(portable(y_pred))
        # Only the score knows what such a tensor means, so its own region shows the centre and the scale.
        lower, upper = self.wrapped.predict_region(portable(y_pred), x=x).bounds()
        return Adjustment.none(lower / 2 + upper / 2, (upper - lower).where(upper > lower, 1))

    def _read(self, y_pred: Any, x: Any) -> tuple[Any, Tensor | None]:
        return self.wrapped._read(y_pred, x)

    def _require_history(self) -> None:
        if not self.tracker.series:
            raise RuntimeError(f"{type(self).__name__} has no history. Call calibrate on earlier rows first.")

    def _require_groups(self, groups: Any) -> None:
        if (groups is None) == self.tracker.grouped:
            raise InputError("Pass groups to calibrate, to predict and to update, or to none of them.")


@register
class ACI(OnlineConformal):
    """Adaptive conformal inference: the 1 - αₜ quantile of recent scores, with αₜ₊₁ = αₜ + γ (α - missedₜ).

    The proportion of T rows that are missed is within (max(α, 1 - α) + γ) / (γ T) of α. For that, a region is
    the whole space while αₜ is too small for the scores at hand. It follows neither bias nor size.

    Args:
        gamma: The step γ.

    Examples:
        >>> calibrator = ACI(alpha=0.1, gamma=0.05).calibrate(torch.zeros(99), torch.arange(1.0, 100.0))
        >>> calibrator.q_hat.item(), calibrator.update(torch.zeros(1), torch.tensor([99.5])).q_hat.item()
        (90.0, 96.0)
    """

    corrects = False

    _saved = (*Calibrator._saved, "gamma")

    def __init__(self, alpha: float = 0.1, score: Calibrator | None = None, gamma: float = 0.005) -> None:
        super().__init__(alpha, score)
        self.gamma = _number("gamma", gamma)

    @property
    def rule(self) -> Rule:
        return ACIRule(self.alpha, self.gamma)


@register
class ConformalPID(OnlineConformal):
    """Conformal PID control: qₜ₊₁ = q̂ₜ₊₁ + Σᵢ ηᵢ gᵢ + K tan(log(t) Σᵢ gᵢ / (C t)), for gᵢ = missedᵢ - α.

    q̂ is a forecast of the next score, and by default the history's conformal quantile. The tangent is
    infinite beyond ±π / 2, so the proportion of T rows that are missed is within about π C / (2 log T) of α.
    A batch counts as one step. It follows neither bias nor size.

    Args:
        rate, window: The step ηᵢ is `rate` times the range of the last `window` scores.
        gain: K, by default the range of the history's scores. With 0 this is P control.
        saturation: C.
        scorecaster: Maps the latest scores, oldest first, to q̂. Functions are not saved.

    Examples:
        >>> calibrator = ConformalPID(alpha=0.1).calibrate(torch.zeros(101), torch.arange(101.0))
        >>> calibrator.q_hat.item(), calibrator.update(torch.zeros(1), torch.tensor([95.0])).q_hat.item()
        (91.0, 99.91)
    """

    corrects = False

    _saved = (*Calibrator._saved, "rate", "window", "gain", "saturation")
    rate: float
    window: int
    gain: float | None
    saturation: float
    scorecaster: Callable[[np.ndarray], float] | None

    def __init__(
        self,
        alpha: float = 0.1,
        score: Calibrator | None = None,
        rate: float = 0.1,
        window: int = 100,
        gain: float | None = None,
        saturation: float = 1.0,
        scorecaster: Callable[[np.ndarray], float] | None = None,
    ) -> None:
        super().__init__(alpha, score)
        if not isinstance(window, Integral) or window < 2 or not _number("saturation", saturation):
            raise InputError("window must be a whole number of at least 2, and saturation above 0.")
        self.rate = _number("rate", rate)
        self.window = int(window)
        self.gain = None if gain is None else _number("gain", gain)
        self.saturation = float(saturation)
        self.scorecaster = scorecaster

    @property
    def rule(self) -> Rule:
        return PIDRule(self.alpha, self.rate, self.window, self.gain, self.saturation, self.scorecaster)


def unadjusted(y_pred: Any) -> Adjustment:
    """The identity, with the centre, scale and support of a prediction, or of a tensor of points."""
    faces = SplitConformal().faces(y_pred)
    support = {end: portable(getattr(y_pred, end)) for end in ("low", "high") if hasattr(y_pred, end)}
    return Adjustment.none(faces.lower, faces.down, **support, whole=getattr(y_pred, "discrete", False))


def _number(name: str, value: Any) -> float:
    if not isinstance(value, Real) or not 0 <= float(value) < math.inf:
        raise InputError(f"{name} must be a finite number of at least 0, not {value!r}.")
    return float(value)
