"""A model of rows in time order. It carries a trend on, and learns from outcomes without training."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from torchregress._utils.batches import Batch, complete, size, subsample, take
from torchregress._utils.errors import InputError
from torchregress.calibration import Calibrator, OnlineConformal
from torchregress.calibration.levels import Rule
from torchregress.calibration.online import unadjusted
from torchregress.calibration.tracker import Scorer, Tracker
from torchregress.distributions import Law
from torchregress.distributions.shifted import Shifted, ShiftedCounts
from torchregress.model.checks import check_targets
from torchregress.model.supports import counted_targets, movable_targets, trend_forms
from torchregress.model.table import TableModel
from torchregress.model.timeline import Timeline, Update
from torchregress.model.trend import Trend
from torchregress.predictions import Point, Prediction
from torchregress.regions import Region
from torchregress.regions.adjusted import Adjustment
from torchregress.regions.wrappers import closed
from torchregress.tables import Rows, completed

_ROWS_FOR_TREND = 100_000
_CENSORED = "This model takes no censored rows. Give the rows whose targets were seen."


class ForecastModel(TableModel):
    """A `TableModel` whose rows have a time, and in a panel a group.

    Beyond the training period its network sees the last time of training, and the `trend` takes over. Its
    regions are those of `OnlineConformal`, or of the online calibrator that its method names. Distributions
    and quantiles follow the trend, but not the updates.

    Attributes:
        trend: None if there is none.
        timeline: The last time that it has seen of each series.
        tracker: What it has learned from outcomes.
    """

    trend: Trend | None
    timeline: Timeline
    tracker: Tracker

    @classmethod
    def following(cls, model: TableModel, timeline: Timeline, trend: Trend | None = None) -> Self:
        """A model that shares all of another's parts."""
        forecast = cls.of(model, model.encoder, model.fingerprints)
        # The tracker must not become a part of the other model too.
        forecast._modules = dict(model._modules)
        forecast.timeline, forecast.trend, forecast.tracker = timeline, trend, Tracker()
        return forecast

    @classmethod
    def from_description(cls, model: TableModel, saved: dict[str, Any]) -> Self:
        return cls.following(model, Timeline(**saved["timeline"]), saved["trend"] and Trend(**saved["trend"]))

    def description(self) -> dict[str, Any]:
        own = {"timeline": asdict(self.timeline), "trend": self.trend and asdict(self.trend)}
        return super().description() | {"forecast": own}

    def fit_trend(self, rows: Batch) -> None:
        """Find the trend of the training rows. A linear model needs none, since its own line carries on."""
        self.trend = None
        if (
            self.encoder is None
            or self.encoder.time is None
            or self.method.linear
            or not size(complete(rows))
        ):
            return
        end, rows = rows["time"].max().item(), subsample(complete(rows), _ROWS_FOR_TREND)
        frozen = self.embed(rows | {"x": torch.from_numpy(self.encoder.at_the_end(rows["x"].numpy()))})
        prediction = self.predict(frozen)
        time, y, centres = (each.numpy(force=True) for each in (rows["time"], rows["y"], prediction.point()))
        trend = Trend.fit(time, y, centres, rows.get("group"), trend_forms(self, prediction))
        self.trend = replace(trend, end=end) if trend.moves.any() else None

    def start(self, history: Sequence[tuple["ForecastModel", Rows | Batch]]) -> None:
        """Calibrate on how models of this method predicted rows that were later than their own.

        Args:
            history: Each model, which may be this one, with those rows. The earliest come first.
        """
        batches, seen = [], []
        for model, rows in history:
            batches.append(model.outcomes(rows))
            scale = None
            if model is not self and self.loss.predicts != "distribution":
                # The scale of a point or of quantiles is the spread of whichever targets trained the model.
                scale = self._trended(self.outcomes(rows)).scale
            seen.append(model._observed(batches[-1], scale))
        counts = list(map(size, batches))

        def score(bias: Tensor, stretch: Tensor) -> Tensor:
            parts = zip(seen, bias.split(counts), stretch.split(counts), strict=True)
            return torch.cat([scorer(*corrections) for (_, scorer), *corrections in parts])

        groups = np.concatenate([batch["group"] for batch in batches]) if self.timeline.panel else None
        movable = movable_targets(self, self._prediction(self.inputs(self.batch(history[-1][1]))))
        residuals = torch.cat([each for each, _ in seen])
        points = self.loss.predicts == "point"
        scores = self.tracker.start(self._rule, residuals, score, groups, movable, points, replay=False)
        for calibrator, column in zip(self._calibrators, scores.T, strict=True):
            calibrator.calibrate_scores(column)

    def open_limits(self) -> None:
        """Let the targets that have a trend leave the range that training saw."""
        if self.trend is not None:
            ends = self.limits.seen.new_tensor([[-torch.inf], [torch.inf]])
            self.limits.seen = ends.where(
                torch.from_numpy(self.trend.moves).to(self.device), self.limits.seen
            )

    def calibrate(
        self, rows: Any, coverage: float | None = None, *, shift_weights: Any = None, unlabelled: Any = None
    ) -> None:
        """As `Model.calibrate`. It starts the updates anew, and resets the alarm."""
        batch = self._timed(rows)
        if "lower" in batch:
            raise InputError(_CENSORED)
        super().calibrate(
            self._without_trend(batch), coverage, shift_weights=shift_weights, unlabelled=unlabelled
        )
        self.tracker = Tracker()
        if shift_weights is None and unlabelled is None:
            self.start([(self, batch)])
        self.limits.admit(complete(batch)["y"])
        self.timeline = self.timeline.after(batch)

    def correct_distribution(self, rows: Rows) -> Rows:
        """Fit the method's recalibration to half of some later rows, and return the others."""
        batch = self._without_trend(self.batch(rows)) | {"row": torch.arange(len(rows))}
        return rows[self._correct_law(complete(batch))["row"].sort().values.numpy()]

    def update(self, rows: Rows | Batch, delay: int = 0) -> Update:
        """Learn from outcomes that are later than any seen of their series. If that fails, nothing changes.

        Args:
            delay: As for `OnlineConformal.update`.
        """
        if self.tracker.alarm is None:
            why = "is weighted for a shift" if self.calibrated else "is not calibrated"
            raise InputError(f"This model {why}, so it takes no updates. Calibrate it on recent rows first.")
        batch = self.outcomes(rows)
        early, repeated = self.timeline.stale(batch)
        batch, covered = take(batch, torch.from_numpy(~early & ~repeated)), 0
        if size(batch):
            lower, upper = (end.to(batch["y"]) for end in self.interval(batch))
            covered = int(((lower <= batch["y"]) & (batch["y"] <= upper)).all(1).sum())
            self.learn(batch, delay)
            self.timeline = self.timeline.after(batch)
        return Update(size(batch), covered, int(early.sum()), int(repeated.sum()), self.tracker.alarm)

    def outcomes(self, rows: Rows | Batch) -> Batch:
        """The rows that have all their targets, checked, and in time order."""
        batch = complete(self._timed(rows))
        if "lower" in batch:
            raise InputError(_CENSORED)
        check_targets(self.method, self.loss, batch, self.targets)
        return take(batch, batch["time"].argsort(stable=True))

    def learn(self, batch: Batch, delay: int = 0) -> None:
        """`update`, for the result of `outcomes`, whatever their times."""
        self.tracker.update(self._rule, *self._observed(batch), self._groups(batch), delay)
        self.limits.admit(batch["y"])

    def inputs(self, rows: Any) -> Batch:
        batch = self.batch(rows)
        if "entry" in batch:
            raise InputError(
                "This model was trained with a time and no entry, so it takes none. Leave it out."
            )
        inputs = super().inputs(batch)
        if self.trend is None or not self.loss.support.is_discrete:
            return inputs
        # Counts stay whole if the trend multiplies their exposure.
        factor = self._trend(batch)[1].log().mean(1).exp().to(inputs["x"])
        return inputs | {"exposure": factor * inputs.get("exposure", 1)}

    def predict(self, rows: Any) -> Prediction:
        batch = self.batch(rows)
        prediction = super().predict(batch)
        if self.trend is None or self.loss.support.is_discrete:
            return prediction
        shift, factor = self._line(batch)
        if isinstance(prediction, Law):
            if len(self.targets) == 1 and counted_targets(self).item():
                return ShiftedCounts(prediction, shift, factor, 0 if self.limits.non_negative else -torch.inf)
            return Shifted(prediction, shift, factor)
        if isinstance(prediction, Point):
            return replace(
                prediction, value=shift + factor * prediction.value, scale=factor * prediction.scale
            )
        values = shift[:, None] + factor[:, None] * prediction.values
        return replace(prediction, values=values, scale=factor * prediction.scale)

    def point(self, rows: Any) -> Tensor:
        """The mean, or what the method's `point` names, moved by the bias that updates have found: (n, d)."""
        batch = self.batch(rows)
        point = self.predict(batch).point(self.method.point)
        if self.tracker.alarm is not None and self.tracker.alarm.rows:
            trended = self._trended(batch)
            moved = point + self._corrected(trended, batch, skewed=False).centre - trended.centre
            point = moved.clamp(trended.low, trended.high)
        return self.limits.point(point)

    def uncertainty(self, rows: Any) -> tuple[Tensor, Tensor]:
        batch = self.batch(rows)
        (aleatoric, epistemic), factor = super().uncertainty(batch), self._line(batch)[1]
        return factor.square() * aleatoric, factor.square() * epistemic

    def unbounded_share(self, rows: Any, shift_weights: Any = None) -> float:
        if self.tracker.alarm is None:
            return super().unbounded_share(rows, shift_weights)
        return self._thresholds(self.box_calibrator, self.batch(rows)).isposinf().double().mean().item()

    @property
    def _calibrators(self) -> list[Calibrator]:
        return [each for each in (self.joint_box, self.region_calibrator) if each is not None]

    @property
    def _rule(self) -> Rule:
        chosen = self.region_calibrator
        return chosen.rule if isinstance(chosen, OnlineConformal) else Rule(chosen.alpha)

    def _region(self, calibrator: Calibrator, batch: Batch, shift_weights: Any) -> Region:
        adjustment = self._trended(batch)
        if self.tracker.alarm is not None:
            if shift_weights is not None:
                raise InputError("Pass shift weights both to calibrate and to predict, or to neither.")
            adjustment = self._corrected(adjustment, batch)
            batch = batch | {"threshold": self._thresholds(calibrator, batch)}
        return adjustment.region(closed(super()._region(calibrator, batch, shift_weights), self.scaler.range))

    def _facts(self, batch: Batch) -> dict[str, Any]:
        return super()._facts(batch) | {name: batch[name] for name in batch.keys() & {"threshold"}}

    def _thresholds(self, calibrator: Calibrator, batch: Batch) -> Tensor:
        each = self.tracker.thresholds(self._rule, self._groups(batch), size(batch))
        return each[:, self._calibrators.index(calibrator)].to(self.device)

    def _corrected(self, trended: Adjustment, batch: Batch, skewed: bool = True) -> Adjustment:
        return trended.corrected(
            *self.tracker.corrections(self._groups(batch), trended.centre, skewed=skewed)
        )

    def _observed(self, batch: Batch, scale: Tensor | None = None) -> tuple[Tensor, Scorer]:
        """The rows' residuals, and what scores them. A `scale` replaces that of points or quantiles."""
        y, inputs = batch["y"].to(self.scaler.centre), self.inputs(batch)
        if self.masses is not None:
            self.masses.admit(y, self.method.constraint.range(y.shape[1]))
        trended, x = self._trended(batch), self._facts(batch)["x"]
        predictions = [self._scored(calibrator, inputs) for calibrator in self._calibrators]
        if scale is not None:
            trended = replace(trended, scale=scale)
            predictions = [
                each if isinstance(each, Tensor) else replace(each, scale=scale) for each in predictions
            ]

        def score(bias: Tensor, stretch: Tensor) -> Tensor:
            sources = [self.scaler.range.stand_in(z) for z in trended.corrected(bias, stretch).sources(y)]
            columns = []
            for calibrator, prediction in zip(self._calibrators, predictions, strict=True):
                targets = (self._scored_target(calibrator, z, inputs) for z in sources)
                each = [calibrator.row_scores(prediction, target, x=x)[0].double() for target in targets]
                columns.append(torch.stack(each).amin(0))
            return torch.stack(columns, 1)

        return trended.residuals(y), score

    def _trended(self, batch: Batch) -> Adjustment:
        """The map from the network's own targets to those that follow the trend."""
        own, (shift, factor) = unadjusted(self._prediction(self.inputs(batch))), self._line(batch)
        own = replace(own, whole=own.whole | counted_targets(self))
        if not self.method.own_backbone and self.method.backbone.kind.monotone:
            # A bias in units of each row's own spread could reverse the order of two rows.
            own = replace(own, scale=torch.ones_like(own.scale))
        return replace(own, centre=shift + factor * own.origin, factor=factor)

    def _line(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """What is left of the trend, as a shift and a factor (n, d), once `inputs` has done its part."""
        if self.trend is not None and not self.loss.support.is_discrete:
            return self._trend(batch)
        zeros = self.scaler.centre.new_zeros(size(batch), len(self.targets))
        return zeros, zeros + 1

    def _without_trend(self, batch: Batch) -> Batch:
        if "y" not in batch or batch["y"].shape[1] != len(self.targets):
            return batch
        return batch | {"y": self._trended(batch).sources(batch["y"])[0].to(batch["y"])}

    def _trend(self, batch: Batch) -> tuple[Tensor, Tensor]:
        assert self.trend is not None
        line = self.trend.line(self._timed(batch)["time"].numpy(force=True), self._groups(batch))
        shift, factor = (torch.from_numpy(each).to(self.scaler.centre) for each in line)
        return shift, factor

    def _timed(self, rows: Any) -> Batch:
        if "time" not in (batch := self.batch(rows)):
            raise InputError("This model was trained with a time, so it needs each row's. Give time=.")
        return batch

    def _groups(self, batch: Batch) -> np.ndarray | None:
        if self.timeline.panel and "group" not in batch:
            raise InputError(
                "This model has a series for each group, so it needs each row's. Give the groups."
            )
        return batch["group"] if self.timeline.panel else None


def require_forecast(model: TableModel) -> ForecastModel:
    """The model, once it is known to take updates."""
    if not isinstance(model, ForecastModel):
        raise InputError(
            "Only a model that was trained with a time takes updates, and not one of lifetimes or "
            "with calibration.by. Train with dataset.time, or time= in fit, or calibrate on recent rows."
        )
    return model


def with_timing(
    model: TableModel, features: pd.DataFrame, roles: dict[str, Any]
) -> tuple[pd.DataFrame, dict[str, Any]]:
    """New rows' features and arguments, each with the time and the group that the model reads from it."""
    dataset, encoder = model.metadata.get("dataset", {}), model.encoder
    read = encoder is not None and encoder.time is not None
    if not read and not isinstance(model, ForecastModel):
        if roles.get("time") is not None and not dataset.get("time"):
            raise InputError("This model was trained without a time. Leave out time=.")
        return features, roles
    columns = {role: str(dataset[role]) for role in ("time", "group") if dataset.get(role)}
    features, roles = completed(features, columns, roles, [] if encoder is None else encoder.columns)
    # The encoder knows how training spelled its dates.
    return features, roles | {"time": None} if read else roles
