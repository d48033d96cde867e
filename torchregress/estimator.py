"""The scikit-learn estimator."""

import os
from collections.abc import Mapping
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.utils.validation import check_is_fitted
from torch import Tensor
from torch.distributions import Distribution

from torchregress.distributions import Scalar
from torchregress.regions import Region
from torchregress.spec import compose
from torchregress.storage import load_model, save_model
from torchregress.tables import Rows


class Regressor(RegressorMixin, BaseEstimator):
    """Fits a method, and calibrates its regions and intervals on rows that it holds out.

    Args:
        method: A name from `torchregress --help`.
        coverage: The share of new targets that regions and intervals hold.
        random_state: The seed of the splits and the training.
        options: The command line's dotted keys, such as {"method.members": 8}.
    """

    def __init__(
        self,
        method: str = "mdn",
        coverage: float = 0.9,
        random_state: int = 0,
        options: Mapping[str, Any] | None = None,
    ) -> None:
        self.method, self.coverage, self.random_state, self.options = method, coverage, random_state, options

    def fit(self, X: Any, y: Any, sample_weight: Any = None, **roles: Any) -> Self:
        from torchregress.methods import fit

        own = {"method": self.method, "coverage": self.coverage, "seed": self.random_state}
        spec = compose(
            {"trainer.test_fraction": 0, "trainer.progress": False} | own | dict(self.options or {})
        )
        fitted = fit(spec, Rows.from_arrays(X, y, sample_weight=sample_weight, **roles))
        self.model_, self.facts_ = fitted.model, fitted.facts
        self.model_.spec["data"]["flat"] = np.ndim(y) == 1
        return self

    def predict(self, X: Any, **roles: Any) -> np.ndarray:
        rows = self._rows(X, **roles)
        return self._shaped(self.model_.point(rows))

    def predict_interval(self, X: Any, **roles: Any) -> tuple[np.ndarray, np.ndarray]:
        rows = self._rows(X, **roles)
        lower, upper = self.model_.interval(rows)
        return self._shaped(lower), self._shaped(upper)

    def predict_quantiles(self, X: Any, levels: Any, **roles: Any) -> np.ndarray:
        rows = self._rows(X, **roles)
        return self._shaped(self.model_.quantiles(rows, np.atleast_1d(levels).tolist()))

    def predict_distribution(self, X: Any, **roles: Any) -> Distribution:
        rows = self._rows(X, **roles)
        law = self.model_.law(rows)
        return Scalar(law) if self._flat else law

    def predict_region(self, X: Any, **roles: Any) -> Region:
        rows = self._rows(X, **roles)
        return self.model_.region(rows)

    def calibrate(self, X: Any, y: Any, coverage: float | None = None, **roles: Any) -> Self:
        rows = self._rows(X, y, **roles)
        self.model_.calibrate(rows, coverage)
        return self

    def save(self, path: str | os.PathLike[str]) -> None:
        check_is_fitted(self)
        save_model(self.model_, path)

    @property
    def _flat(self) -> bool:
        return self.model_.spec["data"].get("flat", len(self.model_.targets) == 1)

    def _rows(self, X: Any, y: Any = None, **roles: Any) -> Rows:
        check_is_fitted(self)
        return Rows.from_arrays(X, y, **roles)

    def _shaped(self, values: Tensor) -> np.ndarray:
        return (values[..., 0] if self._flat else values).numpy(force=True)


def load(path: str | os.PathLike[str]) -> Regressor:
    """The estimator that `Regressor.save` or a training run wrote."""
    model = load_model(path)
    estimator = Regressor(model.spec["method"]["name"], model.coverage, model.spec["seed"])
    estimator.model_ = model
    return estimator
