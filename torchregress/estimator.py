"""The scikit-learn estimator."""

import os
import warnings
from collections.abc import Mapping
from numbers import Number
from pathlib import Path
from textwrap import shorten
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.utils import Tags, check_random_state
from sklearn.utils.validation import check_is_fitted
from torch import Tensor, nn
from torch.distributions import Distribution

from torchregress._utils.batches import Batch
from torchregress._utils.errors import InputError
from torchregress.calibration import Alarm, DriftWarning
from torchregress.distributions import Scalar
from torchregress.model import Model
from torchregress.model.forecast import ForecastModel, require_forecast, with_timing
from torchregress.model.storage import load_model, save_model, saved_options
from torchregress.model.table import TableModel, row_checksums
from torchregress.regions import Region
from torchregress.tables import (
    RENAMED,
    Parts,
    Rows,
    as_frame,
    as_parts,
    declared_codes,
    has_names,
    input_rows,
    labelled_rows,
    parse_outcomes,
    weighted,
    with_series,
)

if TYPE_CHECKING:
    from torchregress.methods import Config

_DEFAULTS = {"dataset": "table", "trainer.test_fraction": 0, "trainer.progress": False}
"""Where an estimator's defaults differ from the command line's."""

_FILES = "It writes no files and runs one fit: see save and report, or use torchregress train."
_RUN_ONLY = dict.fromkeys(("output_dir", "resume", "suite", "objective"), _FILES) | {
    "dataset": "It takes its data, and each column's role, as arguments of fit.",
    "trainer.logger": _FILES,
    "trainer.cv": "Use scikit-learn's cross_validate, or torchregress train.",
    "trainer.checkpoint_seconds": _FILES,
    "trainer.rows_in_memory": "Only torchregress train reads files in batches.",
}
_INPUT_ROLES = ("exposure", "groups", "x_error", "entry", "time")
_CENSORING = ("event", "lower", "upper")
_LONGEST_LIST = 300
_ROUTING = "In a search or cross-validation, call sklearn.set_config(enable_metadata_routing=True) first."


class Regressor(RegressorMixin, BaseEstimator):
    """Fits a method, and calibrates its regions and intervals on rows that it holds out.

    X is an array, a tensor or a table of pandas, polars or Arrow, which may hold text, booleans, dates and
    missing values. A table's columns are matched by name, an array's by position. Predictions take
    `exposure=`, `groups=`, `x_error=` and `time=` as `fit` does, and are NumPy arrays shaped like y. Each
    call warns once if some rows are `far_outside`. With a `backbone` of your own, an array or a tensor may
    have any shape, and reaches it unchanged.

    Args:
        method: A name from `torchregress --help`.
        coverage: The share of new targets that regions and intervals hold.
        random_state: The seed of the splits and the training, or a NumPy RandomState, or None for any.
        options: The command line's dotted keys, such as {"method.members": 8}. Those about files and runs
            are refused, as is any under `dataset` but "dataset.missing". "config_dir" is a folder of your own
            configs.
        backbone: A network of your own, from a batch of inputs to features (n, h), of which a copy is
            trained. Or a class or function that makes one for each member. A table is encoded first.
        loss: A `Loss` of your own, or an elementwise loss of torch, in place of the method's.
        calibrator: A `Calibrator` of your own, in place of the method's.

    Attributes:
        model_: The fitted `torchregress.model.Model`.
        facts_: What training found, such as the number of components.
        notes_: How each column was read, which rows were left out, and how the rest were split.

    Examples:
        >>> X = torch.randn(200, 2)
        >>> model = Regressor("gaussian", options={"trainer.max_epochs": 0})
        >>> lower, upper = model.fit(X, X[:, 0] + torch.randn(200)).predict_interval(X[:3])
        >>> lower.shape, bool((lower < upper).all())
        ((3,), True)
    """

    # A role that is routed to a search is always meant for the model. Weights may be for the scorer alone.
    __metadata_request__fit: ClassVar = dict.fromkeys(
        (*_INPUT_ROLES, *_CENSORING, "y_error", "propensity"), True
    )
    __metadata_request__predict: ClassVar = dict.fromkeys(_INPUT_ROLES, True)
    __metadata_request__score: ClassVar = dict.fromkeys((*_INPUT_ROLES, *_CENSORING), True)

    def __init__(
        self,
        method: str = "mdn",
        coverage: float = 0.9,
        random_state: int | np.random.RandomState | None = 0,
        options: Mapping[str, Any] | None = None,
        *,
        backbone: Any = None,
        loss: Any = None,
        calibrator: Any = None,
    ) -> None:
        self.backbone, self.loss, self.calibrator = backbone, loss, calibrator
        self.method, self.coverage, self.random_state, self.options = method, coverage, random_state, options

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = tags.input_tags.allow_nan = tags.input_tags.string = True
        return tags

    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        groups: Any = None,
        exposure: Any = None,
        event: Any = None,
        lower: Any = None,
        upper: Any = None,
        x_error: Any = None,
        y_error: Any = None,
        propensity: Any = None,
        entry: Any = None,
        time: Any = None,
    ) -> Self:
        """Split the rows, train and calibrate. It writes no files and prints nothing.

        Args:
            y: Targets, (n,) or (n, d). A row that lacks some of them (NaN) trains on the others.
            sample_weight: Each row's weight in the loss. A row of weight 0 is left out.
            groups: Rows of one group never straddle two splits. With a time, each group is a series instead.
            exposure: What a count or an amount is proportional to. One number serves all rows.
            event: 1 where y was seen, 0 where it is only known to be larger.
            lower, upper: Bounds on a censored y, equal where it was seen, and infinite where open.
            x_error, y_error: Standard deviations of the measurements.
            propensity: Each row's chance of being in the data.
            entry: What y had to exceed for the row to be in the data, such as its age on joining. Given at
                prediction, it makes the distribution conditional on y > entry.
            time: Dates or numbers, which order the rows and are a feature. If it is a Series named like a
                column of X, that column is the time from then on, and likewise for `groups`. Otherwise
                predictions and `update` need it too.
        """
        from torchregress.methods import fit
        from torchregress.methods.building import build_method

        _require_targets(y, lower)
        config = self._compose()
        inputs = _as_inputs(X) if build_method(config).own_backbone and not _is_table(X) else None
        parts = as_parts(
            X if inputs is None else _stand_in(inputs), y, sample_weight=sample_weight, groups=groups,
            exposure=exposure, event=event, lower=lower, upper=upper, x_error=x_error, y_error=y_error,
            propensity=propensity, entry=entry, time=time,
        )  # fmt: skip
        names = {"time": getattr(time, "name", None), "group": getattr(groups, "name", None)}
        parts, added = with_series(parts, names)
        if not (shape := parts["features"].shape)[1]:
            raise InputError(f"X has 0 feature(s) (shape={shape}) while a minimum of 1 is required.")
        _refuse_leaks(parts)
        rows = _with_inputs(_select(parts, declared_codes(config.dataset.get("missing"))), inputs)
        # A Series computed from a feature keeps its name, and a file could then not hold them both.
        rows.targets = [name + RENAMED if name in rows.features else name for name in rows.targets]
        fitted = fit(config, rows)
        fitted.model.metadata |= {
            "options": None if self.options is None else saved_options(self.options),
            "dataset": {"missing": config.dataset.get("missing")} | _column_names(rows),
            "flat": _is_flat(lower if y is None else y),
            "named": has_names(X),
            "added": added,
        }
        self.facts_, encoder = fitted.facts, fitted.model.encoder
        self.notes_ = ([] if encoder is None else encoder.describe()) + rows.notes + fitted.notes
        return self._adopt(fitted.model)

    def predict(
        self,
        X: Any,
        *,
        exposure: Any = None,
        groups: Any = None,
        x_error: Any = None,
        entry: Any = None,
        time: Any = None,
    ) -> np.ndarray:
        """The mean, or what the option `point` names."""
        rows = self._to_predict(X, exposure, groups, x_error, time, entry)
        return self._shaped(self.model_.point(rows))

    def predict_interval(
        self,
        X: Any,
        *,
        exposure: Any = None,
        groups: Any = None,
        x_error: Any = None,
        entry: Any = None,
        time: Any = None,
        shift_weights: Any = None,
    ) -> tuple[np.ndarray, np.ndarray]:
        """The calibrated lower and upper ends. For several targets, a box with that joint coverage."""
        rows = self._to_predict(X, exposure, groups, x_error, time, entry)
        lower, upper = self.model_.interval(rows, shift_weights)
        return self._shaped(lower), self._shaped(upper)

    def predict_quantiles(
        self,
        X: Any,
        levels: Any,
        *,
        exposure: Any = None,
        groups: Any = None,
        x_error: Any = None,
        entry: Any = None,
        time: Any = None,
    ) -> np.ndarray:
        """The model's own quantiles, uncalibrated: (n, levels), or (n, levels, d)."""
        rows = self._to_predict(X, exposure, groups, x_error, time, entry)
        return self._shaped(self.model_.quantiles(rows, np.atleast_1d(levels).tolist()))

    def predict_tail_means(
        self,
        X: Any,
        levels: Any,
        *,
        exposure: Any = None,
        groups: Any = None,
        x_error: Any = None,
        entry: Any = None,
        time: Any = None,
    ) -> np.ndarray:
        """The mean beyond each quantile, or expected shortfall, uncalibrated and shaped like quantiles."""
        rows = self._to_predict(X, exposure, groups, x_error, time, entry)
        return self._shaped(self.model_.tail_means(rows, np.atleast_1d(levels).tolist()))

    def predict_expectiles(
        self,
        X: Any,
        levels: Any,
        *,
        exposure: Any = None,
        groups: Any = None,
        x_error: Any = None,
        time: Any = None,
    ) -> np.ndarray:
        """The expectiles of method="expectile", shaped like quantiles."""
        rows = self._to_predict(X, exposure, groups, x_error, time)
        return self._shaped(self.model_.expectiles(rows, np.atleast_1d(levels).tolist()))

    def predict_survival(
        self,
        X: Any,
        times: Any,
        *,
        exposure: Any = None,
        groups: Any = None,
        x_error: Any = None,
        entry: Any = None,
        time: Any = None,
    ) -> np.ndarray:
        """P(Y > t) at each time, uncalibrated, shaped like quantiles."""
        rows = self._to_predict(X, exposure, groups, x_error, time, entry)
        return self._shaped(self.model_.survival(rows, np.atleast_1d(times).tolist()))

    def predict_density(
        self,
        X: Any,
        grid: Any,
        *,
        exposure: Any = None,
        groups: Any = None,
        x_error: Any = None,
        entry: Any = None,
        time: Any = None,
    ) -> np.ndarray:
        """The density averaged over each grid point's cell, shaped like quantiles, and uncalibrated."""
        rows = self._to_predict(X, exposure, groups, x_error, time, entry)
        return self._shaped(self.model_.density(rows, np.atleast_1d(grid).tolist()))

    def predict_remaining(
        self,
        X: Any,
        age: Any,
        levels: Any = None,
        *,
        exposure: Any = None,
        groups: Any = None,
        x_error: Any = None,
        time: Any = None,
    ) -> np.ndarray:
        """The life that is left to each row at an `age`: `predict`, or the quantiles at `levels`, less it."""
        rows = self._to_predict(X, exposure, groups, x_error, time, np.nan if age is None else age)
        if levels is None:
            return self._shaped(self.model_.point(rows) - rows["entry"][:, None])
        quantiles = self.model_.quantiles(rows, np.atleast_1d(levels).tolist())
        return self._shaped(quantiles - rows["entry"][:, None, None])

    def predict_distribution(
        self,
        X: Any,
        *,
        exposure: Any = None,
        groups: Any = None,
        x_error: Any = None,
        entry: Any = None,
        time: Any = None,
    ) -> Distribution:
        """The distribution, uncalibrated, with batch shape (n,) and the event shape of a row of y."""
        rows = self._to_predict(X, exposure, groups, x_error, time, entry)
        law = self.model_.distribution(rows)
        return Scalar(law) if self._flat else law

    def predict_region(
        self,
        X: Any,
        *,
        exposure: Any = None,
        groups: Any = None,
        x_error: Any = None,
        entry: Any = None,
        time: Any = None,
        shift_weights: Any = None,
    ) -> Region:
        """The calibrated regions."""
        rows = self._to_predict(X, exposure, groups, x_error, time, entry)
        return self.model_.region(rows, shift_weights)

    def predict_uncertainty(
        self, X: Any, *, exposure: Any = None, groups: Any = None, x_error: Any = None, time: Any = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """The aleatoric and the epistemic variance, which add up to that of the distribution."""
        rows = self._to_predict(X, exposure, groups, x_error, time)
        aleatoric, epistemic = self.model_.uncertainty(rows)
        return self._shaped(aleatoric), self._shaped(epistemic)

    def far_outside(self, X: Any, *, groups: Any = None, time: Any = None) -> np.ndarray:
        """Whether each row is unlike the training rows, so that its prediction may fail: bool, (n,).

        It is the column `far_outside` of `torchregress predict`.
        """
        rows = self._inputs(X, groups=groups, time=time)
        return self.model_.far_outside(rows).numpy(force=True)

    def score(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        groups: Any = None,
        exposure: Any = None,
        event: Any = None,
        lower: Any = None,
        upper: Any = None,
        x_error: Any = None,
        entry: Any = None,
        time: Any = None,
    ) -> float:
        """How well the model predicts these rows. Higher is better, and methods can be compared.

        For plain targets it is R². With `exposure` it is minus the mean CRPS, in the target's units. With
        `event`, or `lower` and `upper`, it is the mean censored log-likelihood. There a method that has no
        distribution gets a Gaussian around its prediction, with the variance that fits these rows best.
        """
        from torchregress.report.scoring import score

        # Among the few rows of one fold, ordinary values can look like codes.
        rows = self._labelled(
            X, y, screened=False, sample_weight=sample_weight, groups=groups, exposure=exposure, event=event,
            lower=lower, upper=upper, x_error=x_error, entry=entry, time=time,
        )  # fmt: skip
        if "exposure" in self.model_.schema.roles and exposure is None:
            raise InputError(f"The model was trained with exposure, so score needs it too. {_ROUTING}")
        if self.model_.censored and "lower" not in rows.extras:
            message = "The model was trained on censored targets, but these are scored as if all were seen."
            warnings.warn(f"{message} Give event, or lower and upper. {_ROUTING}", stacklevel=2)
        return score(self.model_, rows)

    def calibrate(
        self,
        X: Any,
        y: Any,
        coverage: float | None = None,
        *,
        shift_weights: Any = None,
        unlabelled: Any = None,
        **roles: Any,
    ) -> Self:
        """Set the conformal thresholds, and nothing else, from rows that training never saw.

        Args:
            coverage: A new coverage, which also becomes the estimator's `coverage`.
            shift_weights: p_new(x) / p_calibration(x) for each row, under covariate shift. Regions and
                intervals then need those of their own rows.
            unlabelled: Features like those to be predicted, from which such weights are estimated instead.
            roles: As for `fit`, except that `sample_weight` can only leave rows out, unless the option
                "calibration.by" is "weight".
        """
        rows = self._labelled(X, y, **roles)
        if np.ptp(rows.extras.get("weight", 0)) and self.model_.method.covers != "weight":
            raise InputError(
                "sample_weight only weighs the loss, so here it must be 0 or one other value. "
                "For covariate shift give shift_weights."
            )
        if shift_weights is not None:
            shift_weights = _of_rows(shift_weights, len(self._features(X)[0]), rows)
        new = None if unlabelled is None else self._inputs(unlabelled)
        self.model_.recalibrate(rows, coverage, shift_weights=shift_weights, unlabelled=new)
        if coverage is not None:
            self.coverage = self.model_.coverage
            self.options = _without_coverage(self.options)
        return self

    def update(self, X: Any, y: Any, *, delay: int = 0, **roles: Any) -> Self:
        """Learn from outcomes that have arrived since, if the model was fitted with a time.

        It moves the intervals and regions, and moves `predict` by the bias that it finds. It never trains.
        Rows that are given twice, or are no later than the last of their series, are skipped with a warning.
        So give all the rows of one time together. A `DriftWarning` says when to train again: see `alarm_`.

        Args:
            delay: How many updates came between these rows' predictions and their outcomes. With 0 they are
                scored against the present state.
            roles: As for `fit`. `sample_weight` can only leave rows out.
        """
        check_is_fitted(self)
        model = require_forecast(self.model_)
        update = model.update(self._labelled(X, y, screened=False, **roles), delay)
        if update.skipped:
            warnings.warn(" ".join(update.skipped), stacklevel=2)
        if update.warning and update.alarm.raised_at > update.alarm.rows - update.learned:
            warnings.warn(update.warning, DriftWarning, stacklevel=2)
        return self

    def report(self, X: Any, y: Any, path: str | os.PathLike[str] = "report.html", **roles: Any) -> dict:
        """Write the report of a run for these test rows, whole or not at all, and return its metrics."""
        from torchregress.report import report_model

        _refuse_folder(path)
        rows = self._labelled(X, y, **roles)
        return report_model(path, self.model_, rows, notes=rows.notes)[0]

    def feature_importances(self, X: Any, y: Any, **roles: Any) -> pd.DataFrame:
        """What shuffling each column costs on rows that training never saw, with the roles of `fit`.

        "location" is the fall in R², and "spread" the log-likelihood, in nats, that the predicted spread
        loses. There is a row for each column of X.
        """
        from torchregress.report.importances import feature_importances

        rows = self._labelled(X, y, **roles)
        return feature_importances(self.model_, rows)

    def partial_effect(self, X: Any, feature: str, **roles: Any) -> pd.DataFrame:
        """The rows' mean "prediction", "lower" and "upper" end, when all are given one value of a feature.

        The index holds those values: a number's quantiles, or the commonest labels. With several targets the
        columns are (target, kind). The roles are those of `predict`.
        """
        from torchregress.report.importances import partial_effects

        rows = self._inputs(X, **roles)
        return next(partial_effects(self.model_, rows, [feature]))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the one file that `load` and `torchregress predict` need, whole or not at all."""
        check_is_fitted(self)
        _refuse_folder(path)
        save_model(self.model_, path)

    def coefficient_table(self, level: float = 0.95) -> pd.DataFrame:
        """With the option backbone="linear", each term's `coefficient`, `std_error` and `p_value`.

        `lower` and `upper` bound its interval at the `level`. Models of log y add the `relativity`, which is
        exp(coefficient), with its interval. With several targets or quantiles, the index is (target, term).
        """
        check_is_fitted(self)
        table = self.model_.coefficient_table(level)
        return table.droplevel("target") if len(table.index.unique("target")) == 1 else table

    @property
    def coefficients_(self) -> pd.DataFrame:
        """With the option backbone="linear", the intercept and slopes in the user's units."""
        try:
            return self.model_.coefficients()
        except InputError as error:
            raise AttributeError(str(error)) from None

    @property
    def alarm_(self) -> Alarm:
        """The drift alarm of a model that takes updates. If it is `raised`, it is time to train again."""
        if not isinstance(self.model_, ForecastModel) or self.model_.tracker.alarm is None:
            raise AttributeError("alarm_ needs a calibrated model that was fitted with a time.")
        return self.model_.tracker.alarm

    @property
    def effective_sample_size_(self) -> float:
        """How many rows the calibration is worth, after any shift weights."""
        if not self.model_.calibrated:
            raise AttributeError("effective_sample_size_ needs a calibrated model.")
        return self.model_.effective_sample_size

    def _compose(self) -> "Config":
        from torchregress.methods.building import compose_with

        options, defaults = dict(self.options or {}), Regressor()
        for key, value in options.items():
            reason = next((why for name, why in _RUN_ONLY.items() if f"{key}.".startswith(f"{name}.")), None)
            if (
                reason
                and key != "dataset.missing"
                and value is not None
                and (key, value) != ("dataset", "table")
            ):
                raise InputError(f"Regressor would ignore the option {key!r}. {reason}")
        for key, name in {"method": "method", "coverage": "coverage", "seed": "random_state"}.items():
            given = options.get(key, {})
            if not isinstance(given, Mapping) and getattr(self, name) not in (given, getattr(defaults, name)):
                raise InputError(f"The option {key!r} would override the argument {name}. Give only {name}.")
        own = {"method": self.method, "coverage": self.coverage, "seed": self._seed()}
        return compose_with(_DEFAULTS | own | options, self.backbone, self.loss, self.calibrator)

    def _seed(self) -> Any:
        if isinstance(self.random_state, Number):
            return self.random_state
        return check_random_state(self.random_state).randint(2**31 - 1)

    def _adopt(self, model: Model) -> Self:
        self.model_ = model if isinstance(model, TableModel) else TableModel.of(model)
        encoder, shape = self.model_.encoder, model.schema.input_shape or [0]
        self.n_features_in_ = shape[0] if encoder is None else len(self._names)
        if encoder is not None and model.metadata.get("named"):
            self.feature_names_in_ = np.array(self._names, dtype=object)
        elif hasattr(self, "feature_names_in_"):
            del self.feature_names_in_
        return self

    @property
    def _names(self) -> list[str]:
        """The columns of X in training."""
        encoder, added = self.model_.encoder, self.model_.metadata.get("added", [])
        return [] if encoder is None else [name for name in encoder.readings if name not in added]

    @property
    def _flat(self) -> bool:
        return self.model_.metadata.get("flat", len(self.model_.targets) == 1)

    @property
    def _codes(self) -> list[float] | None:
        return declared_codes(self.model_.metadata.get("dataset", {}).get("missing"))

    def _features(self, X: Any) -> tuple[pd.DataFrame, np.ndarray | None]:
        """X under the names of training, or for a model of arrays, a table that stands in for X, and X."""
        check_is_fitted(self)
        if self.model_.encoder is None:
            inputs = _as_inputs(X)
            return _stand_in(inputs), inputs
        features = as_frame(X, "X", matrix=True)
        names = self._names
        if not len(features):
            raise InputError("X has no rows. Give at least one.")
        by_name = has_names(X) and (hasattr(self, "feature_names_in_") or set(names) <= set(features))
        if not by_name:
            if features.shape[1] != len(names):
                raise InputError(
                    f"X has {features.shape[1]} features, but Regressor is expecting {len(names)} features "
                    "as input. Give the columns of training, in the same order."
                )
            features = features.set_axis(names, axis=1)
        return features, None

    def _inputs(self, X: Any, **roles: Any) -> Rows:
        features, inputs = self._features(X)
        features, roles = with_timing(self.model_, features, roles)
        return _with_inputs(input_rows(as_parts(features, **roles), self._codes), inputs)

    def _to_predict(
        self, X: Any, exposure: Any, groups: Any, x_error: Any, time: Any, entry: Any = None
    ) -> Batch:
        rows = self._inputs(X, exposure=exposure, groups=groups, x_error=x_error, time=time, entry=entry)
        batch, encoder = self.model_.batch(rows), self.model_.encoder
        if encoder is None:
            far, where = self.model_.far_outside(batch).numpy(), ""
        else:
            unfamiliar = encoder.unfamiliar(rows.features)
            cells = unfamiliar.to_numpy(bool)
            far = cells.any(1)
            where = " in " + shorten(", ".join(map(repr, unfamiliar.columns[cells.any(0)])), _LONGEST_LIST)
        if far.any():
            warnings.warn(
                f"{far.sum():,} of {len(rows):,} rows are unlike the training rows"
                f"{where}, so their predictions and intervals may "
                "fail. far_outside(X) marks them.",
                stacklevel=3,
            )
        return batch

    def _labelled(self, X: Any, y: Any, screened: bool = True, **roles: Any) -> Rows:
        """The rows that count, with the targets in the model's order."""
        (features, inputs), model = self._features(X), self.model_
        _require_targets(y, roles.get("lower"))
        spellings = None if model.encoder is None else model.encoder.spellings
        features, roles = with_timing(model, features, roles)
        parts = as_parts(features, y, model.targets, **roles)
        rows = _select(parts, self._codes, spellings, screened, complete=True)
        if len(rows.targets) != len(model.targets):
            raise InputError(f"y has {len(rows.targets)} targets, but the model predicts {model.targets}.")
        rows.targets = list(model.targets)
        return _with_inputs(rows, inputs)

    def _shaped(self, values: Tensor) -> np.ndarray:
        return (values[..., 0] if self._flat else values).numpy(force=True)


def _select(
    parts: Parts,
    codes: list[float] | None,
    spellings: Any = None,
    screened: bool = True,
    complete: bool = False,
) -> Rows:
    """The rows that count. Unless the user has declared codes, missing targets may come as a surprise."""
    parts = parse_outcomes(parts, spellings)
    rows = labelled_rows(parts, codes, screened, complete)
    if not codes and (count := len(weighted(parts)["features"]) - len(rows)):
        # Rows to train on come straight from `fit`, and the others through one more call.
        stacklevel = 4 if complete else 3
        warnings.warn(f"Left out {count:,} rows in which a target is missing (NaN).", stacklevel=stacklevel)
    return rows


def _is_table(X: Any) -> bool:
    return has_names(X) or isinstance(X, pd.DataFrame)


def _as_inputs(X: Any) -> np.ndarray:
    """Inputs for a user's own network. Whole numbers, such as tokens, keep their type."""
    if isinstance(X, Tensor):
        X = (X.float() if X.is_floating_point() else X).numpy(force=True)
    inputs = np.asarray(X)
    if inputs.dtype.kind not in "biuf" or not inputs.ndim or not len(inputs):
        raise InputError(
            f"X must be numbers, with some rows on its first axis, not {inputs.dtype} {inputs.shape}."
        )
    return inputs.astype(np.float32, copy=False) if inputs.dtype.kind == "f" else inputs


def _stand_in(inputs: np.ndarray) -> pd.DataFrame:
    """A table of the rows' checksums, by which copies of a row are still kept together."""
    return pd.DataFrame({"inputs": row_checksums(inputs) + 0.5})


def _with_inputs(rows: Rows, inputs: np.ndarray | None) -> Rows:
    if inputs is not None:
        rows.inputs = inputs if len(rows) == len(inputs) else inputs[rows.features.index]
    return rows


def _require_targets(y: Any, lower: Any) -> None:
    if y is None and lower is None:
        raise InputError("Regressor requires y to be passed, but the target y is None.")


def _refuse_leaks(parts: Parts) -> None:
    features = parts["features"]
    for role in [role for role in ("target", *_CENSORING) if role in parts]:
        for name, column in parts[role].items():
            if name in features and column.equals(features[name]):
                argument = "y" if role == "target" else role
                raise InputError(f"Column {name!r} is both {argument} and a feature. Drop it from X.")


def _refuse_folder(path: str | os.PathLike[str]) -> None:
    if Path(path).is_dir():
        raise InputError(f"{path} is a folder. Name a file.")


def _of_rows(shift_weights: Any, given: int, rows: Rows) -> np.ndarray:
    """The shift weights of the rows that were kept, out of so many that were given."""
    weights = as_frame(shift_weights, "shift_weights").to_numpy(float)
    if weights.shape != (given, 1):
        raise InputError(f"shift_weights needs one weight for each of the {given} rows.")
    return weights[rows.features.index, 0]


def _without_coverage(options: Mapping[str, Any] | None) -> Mapping[str, Any] | None:
    """The options, leaving the coverage to the estimator's own argument."""
    if not options or "coverage" not in options:
        return options
    return {key: value for key, value in options.items() if key != "coverage"}


def _is_flat(y: Any) -> bool:
    return len(y.shape if hasattr(y, "shape") else np.asarray(y).shape) == 1


def _column_names(rows: Rows) -> dict[str, Any]:
    """The columns in which `torchregress predict` and `calibrate` look for what came as arguments."""
    names: dict[str, Any] = {"group": rows.timing.get("series", "group")}
    if "time" in rows.timing:
        names["time"] = rows.timing["time"]
    names |= {role: role for role in ("exposure", "entry") if role in rows.extras}
    if "lower" in rows.extras:
        names |= {end: [f"{target}_{end}" for target in rows.targets] for end in ("lower", "upper")}
    if rows.x_error is not None:
        names["x_error"] = {name: f"{name}_error" for name, errors in rows.x_error.items() if errors.any()}
    return names


def load(
    path: str | os.PathLike[str], *, backbone: Any = None, loss: Any = None, calibrator: Any = None
) -> Regressor:
    """The estimator that `Regressor.save` or a training run wrote, with its options.

    Nothing in the file is imported or run. So if the model has a `backbone`, `loss` or `calibrator` of your
    own that is not registered, pass a fresh one. A copy of it gets the weights in the file.
    """
    own = {"backbone": backbone, "loss": loss, "calibrator": calibrator}
    model = load_model(path, **own)
    if model.metadata.get("posterior"):
        raise InputError(f"{path} holds a posterior. Open it with PosteriorEstimator.load.")
    options = _without_coverage(model.metadata.get("options"))
    for role, key in {"backbone": "backbone", "loss": "method.loss", "calibrator": "calibration"}.items():
        # A class needs the arguments of training again, for a later fit.
        if own[role] is not None and not isinstance(own[role], nn.Module):
            arguments = getattr(model.method, role).arguments
            options = {**(options or {}), **{f"{key}.{name}": value for name, value in arguments.items()}}
    return Regressor(model.method.name, model.coverage, model.method.seed, options, **own)._adopt(model)
