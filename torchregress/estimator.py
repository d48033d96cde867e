"""The scikit-learn estimator."""

import os
from collections.abc import Mapping
from numbers import Number
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.utils import Tags, check_random_state
from sklearn.utils.validation import check_is_fitted
from torch import Tensor
from torch.distributions import Distribution

from torchregress.distributions import Scalar
from torchregress.errors import InputError
from torchregress.model import Model
from torchregress.regions import Region
from torchregress.spec import compose
from torchregress.storage import load_model, save_model
from torchregress.tables import Rows
from torchregress.tables.names import Header
from torchregress.tables.rows import as_frame


class Regressor(RegressorMixin, BaseEstimator):
    """Fits a method, and calibrates its regions and intervals on rows that it holds out.

    X is an array, a tensor or a DataFrame, which may hold text, booleans, dates and gaps. A DataFrame's
    columns are matched by name, an array's by position. Predictions take `exposure=`, `groups=` and
    `x_error=` as `fit` does, and are NumPy arrays shaped like y.

    Args:
        method: A name from `torchregress --help`.
        coverage: The share of new targets that regions and intervals hold.
        random_state: The seed of the splits and the training, or a NumPy RandomState, or None for any.
        options: The command line's dotted keys, such as {"method.members": 8}.

    Attributes:
        model_: The fitted `torchregress.model.Model`.
        facts_: What training found, such as the number of components.
        notes_: How each column was read, and how the rows were split.

    Examples:
        >>> X = torch.randn(200, 2)
        >>> model = Regressor("gaussian", options={"trainer.max_epochs": 0})
        >>> lower, upper = model.fit(X, X[:, 0] + torch.randn(200)).predict_interval(X[:3])
        >>> lower.shape, bool((lower < upper).all())
        ((3,), True)
    """

    def __init__(
        self,
        method: str = "mdn",
        coverage: float = 0.9,
        random_state: int | np.random.RandomState | None = 0,
        options: Mapping[str, Any] | None = None,
    ) -> None:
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
    ) -> Self:
        """Split the rows, train and calibrate. It writes no files and prints nothing.

        Args:
            y: Targets, (n,) or (n, d).
            sample_weight: Each row's weight in the loss.
            groups: Rows of one group never straddle two splits.
            exposure: What a count or an amount is proportional to. One number serves all rows.
            event: 1 where y was seen, 0 where it is only known to be larger.
            lower, upper: Bounds on a censored y, equal where it was seen, and infinite where open.
            x_error, y_error: Standard deviations of the measurements.
            propensity: Each row's chance of being in the data.
        """
        from torchregress.methods import fit

        if y is None and lower is None:
            raise InputError("Regressor requires y to be passed, but the target y is None.")
        rows = Rows.from_arrays(
            X, y, sample_weight=sample_weight, groups=groups, exposure=exposure, event=event,
            lower=lower, upper=upper, x_error=x_error, y_error=y_error, propensity=propensity,
        )  # fmt: skip
        if not (shape := rows.features.shape)[1]:
            raise InputError(f"X has 0 feature(s) (shape={shape}) while a minimum of 1 is required.")
        _refuse_leaks(rows.features, y=y, event=event, lower=lower, upper=upper)
        # A Series computed from a feature keeps its name, and a file could then not hold them both.
        rows.targets = [f"{name}_target" if name in rows.features else name for name in rows.targets]
        own = {"method": self.method, "coverage": self.coverage, "seed": self._seed()}
        quiet = {"trainer.test_fraction": 0, "trainer.progress": False}
        fitted = fit(compose(quiet | own | dict(self.options or {})), rows)
        flat = _is_flat(lower if y is None else y)
        fitted.model.spec["data"].update(flat=flat, named=_has_names(X), roles=_column_names(rows))
        self.facts_ = fitted.facts
        self.notes_ = fitted.model.encoder.describe() + fitted.data.split.notes
        return self._adopt(fitted.model)

    def predict(self, X: Any, **roles: Any) -> np.ndarray:
        """The mean, or what the option `point` names."""
        rows = self._rows(X, **roles)
        return self._shaped(self.model_.point(rows))

    def predict_interval(
        self, X: Any, *, shift_weights: Any = None, **roles: Any
    ) -> tuple[np.ndarray, np.ndarray]:
        """The calibrated lower and upper ends. For several targets, a box with that joint coverage."""
        rows = self._rows(X, **roles)
        lower, upper = self.model_.interval(rows, shift_weights)
        return self._shaped(lower), self._shaped(upper)

    def predict_quantiles(self, X: Any, levels: Any, **roles: Any) -> np.ndarray:
        """The model's own quantiles, uncalibrated: (n, levels), or (n, levels, d)."""
        rows = self._rows(X, **roles)
        return self._shaped(self.model_.quantiles(rows, np.atleast_1d(levels).tolist()))

    def predict_expectiles(self, X: Any, levels: Any, **roles: Any) -> np.ndarray:
        """The expectiles of method="expectile", shaped like quantiles."""
        rows = self._rows(X, **roles)
        return self._shaped(self.model_.expectiles(rows, np.atleast_1d(levels).tolist()))

    def predict_survival(self, X: Any, times: Any, **roles: Any) -> np.ndarray:
        """P(Y > t) at each time, uncalibrated, shaped like quantiles."""
        rows = self._rows(X, **roles)
        return self._shaped(self.model_.survival(rows, np.atleast_1d(times).tolist()))

    def predict_distribution(self, X: Any, **roles: Any) -> Distribution:
        """The law, uncalibrated, with batch shape (n,) and the event shape of a row of y."""
        rows = self._rows(X, **roles)
        law = self.model_.law(rows)
        return Scalar(law) if self._flat else law

    def predict_region(self, X: Any, *, shift_weights: Any = None, **roles: Any) -> Region:
        """The calibrated regions."""
        rows = self._rows(X, **roles)
        return self.model_.region(rows, shift_weights)

    def predict_uncertainty(self, X: Any, **roles: Any) -> tuple[np.ndarray, np.ndarray]:
        """The aleatoric and the epistemic variance, which add up to that of the law."""
        rows = self._rows(X, **roles)
        aleatoric, epistemic = self.model_.uncertainty(rows)
        return self._shaped(aleatoric), self._shaped(epistemic)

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
            shift_weights: p_new(x) / p_calibration(x) for each row, under covariate shift. Regions and
                intervals then need those of their own rows.
            unlabelled: Features like those to be predicted, from which such weights are estimated instead.
        """
        if roles.get("sample_weight") is not None:
            raise InputError("sample_weight only weighs the loss. For covariate shift give shift_weights.")
        rows = self._labelled(X, y, **roles)
        new = None if unlabelled is None else self._rows(unlabelled)
        self.model_.recalibrate(rows, coverage, shift_weights=shift_weights, unlabelled=new)
        return self

    def report(self, X: Any, y: Any, path: str | os.PathLike[str] = "report.html", **roles: Any) -> dict:
        """Write the report of a run for these test rows, and return its metrics."""
        from torchregress.report import report_model

        rows = self._labelled(X, y, **roles)
        return report_model(path, self.model_, rows)[0]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the one file that `load` and `torchregress predict` need."""
        check_is_fitted(self)
        save_model(self.model_, path)

    @property
    def coefficients_(self) -> pd.DataFrame:
        """With the option backbone="linear", the intercept and slopes in the user's units."""
        try:
            return self.model_.coefficients()
        except InputError as error:
            raise AttributeError(str(error)) from None

    @property
    def effective_sample_size_(self) -> float:
        """How many rows the calibration is worth, after any shift weights."""
        if not self.model_.calibrated:
            raise AttributeError("effective_sample_size_ needs a calibrated model.")
        return self.model_.effective_sample_size

    def _seed(self) -> Any:
        if isinstance(self.random_state, Number):
            return self.random_state
        return check_random_state(self.random_state).randint(2**31 - 1)

    def _adopt(self, model: Model) -> Self:
        self.model_ = model
        self.n_features_in_ = len(model.encoder.readings)
        if model.spec["data"].get("named", "design" not in model.spec["dataset"]):
            self.feature_names_in_ = np.array(list(model.encoder.readings), dtype=object)
        elif hasattr(self, "feature_names_in_"):
            del self.feature_names_in_
        return self

    @property
    def _flat(self) -> bool:
        return self.model_.spec["data"].get("flat", len(self.model_.targets) == 1)

    def _rows(self, X: Any, y: Any = None, **roles: Any) -> Rows:
        check_is_fitted(self)
        features = as_frame(X, "X", matrix=True)
        names = list(self.model_.encoder.readings)
        if not len(features):
            raise InputError("X has no rows. Give at least one.")
        by_name = _has_names(X) and (hasattr(self, "feature_names_in_") or set(names) <= set(features))
        if not by_name:
            if features.shape[1] != len(names):
                raise InputError(
                    f"X has {features.shape[1]} features, but Regressor is expecting {len(names)} features "
                    "as input. Give the columns of training, in the same order."
                )
            features = features.set_axis(names, axis=1)
        return Rows.from_arrays(features, y, **roles)

    def _labelled(self, X: Any, y: Any, **roles: Any) -> Rows:
        check_is_fitted(self)
        targets = self.model_.targets
        if isinstance(y, pd.DataFrame) and all(name in Header(y.columns) for name in targets):
            y = y[Header(y.columns).require(targets)]
        rows = self._rows(X, y, **roles)
        if len(rows.targets) != len(targets):
            raise InputError(f"y has {len(rows.targets)} targets, but the model predicts {targets}.")
        rows.targets = list(targets)
        return rows

    def _shaped(self, values: Tensor) -> np.ndarray:
        return (values[..., 0] if self._flat else values).numpy(force=True)


def _refuse_leaks(features: pd.DataFrame, **outcomes: Any) -> None:
    for role, given in outcomes.items():
        if isinstance(given, pd.Series | pd.DataFrame):
            for name, column in as_frame(given, role).items():
                if name in features and column.equals(features[name]):
                    raise InputError(f"Column {name!r} is both {role} and a feature. Drop it from X.")


def _is_flat(y: Any) -> bool:
    return len(y.shape if hasattr(y, "shape") else np.asarray(y).shape) == 1


def _has_names(X: Any) -> bool:
    names = X if isinstance(X, dict) else getattr(X, "column_names", getattr(X, "columns", ()))
    return any(isinstance(name, str) for name in names)


def _column_names(rows: Rows) -> dict[str, Any]:
    """The columns in which `torchregress predict` and `calibrate` look for what came as arguments."""
    names: dict[str, Any] = {"group": "group"}
    if "exposure" in rows.extras:
        names["exposure"] = "exposure"
    if "lower" in rows.extras:
        names |= {end: [f"{target}_{end}" for target in rows.targets] for end in ("lower", "upper")}
    if rows.x_error is not None:
        names["x_error"] = {name: f"{name}_error" for name, errors in rows.x_error.items() if errors.any()}
    return names


def load(path: str | os.PathLike[str]) -> Regressor:
    """The estimator that `Regressor.save` or a training run wrote."""
    model = load_model(path)
    if model.spec["data"].get("posterior"):
        raise InputError(f"{path} holds a posterior. Open it with PosteriorEstimator.load.")
    return Regressor(model.spec["method"]["name"], model.coverage, model.spec["seed"])._adopt(model)
