"""Other libraries' answers to the same problems. Each is fitted as `peer(x, y, seed)`, with y of (n, d)."""

import io
import logging
import math
import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from importlib import import_module

import numpy as np
from scipy import special
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.model_selection import train_test_split

from torchregress import Regressor

COVERAGE = 0.9
Array = np.ndarray


def skip(what: str, why: str) -> list:
    """Say why there are no rows."""
    print(f"Skipped {what}: {why}.", file=sys.stderr, flush=True)
    return []


def installed(peers: dict[str, type]) -> dict[str, Callable]:
    """The peers whose package is there. It is imported now, so that no fit is charged for that."""
    found = {}
    for name, peer in peers.items():
        try:
            import_module(peer.package)
        except ModuleNotFoundError as error:
            skip(name, f"{error.name} is not installed. It comes with torchregress[benchmarks]")
        else:
            found[name] = peer
    return found


def warm_up() -> None:
    """Pay for our own imports, likewise."""
    x = np.random.default_rng(0).normal(size=(200, 3))
    Regressor(options={"trainer.max_epochs": 1, "method.K": 2}).fit(x[:, :2], x[:, 2])


def _trees(seed: int, **loss: str) -> HistGradientBoostingRegressor:
    return HistGradientBoostingRegressor(max_iter=500, early_stopping=True, random_state=seed, **loss)


def _held_out(x: Array, y: Array, seed: int) -> list[Array]:
    return train_test_split(x, y, test_size=min(len(x) // 5, 5000), random_state=seed)


class NGBoost:
    """A Normal from up to 2000 trees, which stop 50 after the best on a fifth of the rows."""

    package = "ngboost"

    def __init__(self, x: Array, y: Array, seed: int) -> None:
        from ngboost import NGBRegressor

        self.model = NGBRegressor(
            n_estimators=2000, early_stopping_rounds=50, validation_fraction=0.2, random_state=seed
        )
        with redirect_stdout(io.StringIO()):
            self.model.fit(x, y[:, 0])

    def log_prob(self, x: Array, y: Array) -> Array:
        return self._law(x).logpdf(y[:, 0])

    def predict_interval(self, x: Array) -> tuple[Array, Array]:
        lower, upper = self._law(x).dist.interval(COVERAGE)
        return lower[:, None], upper[:, None]

    def _law(self, x: Array):
        return self.model.pred_dist(x, max_iter=self.model.best_val_loss_itr + 1)


class MapieBox:
    """Conformalised quantile regression of each target, at the coverage that suits independent ones."""

    package = "mapie.regression"

    def __init__(self, x: Array, y: Array, seed: int) -> None:
        from mapie.regression import ConformalizedQuantileRegressor

        x, x_held, y, y_held = _held_out(x, y, seed)
        self.models = [
            ConformalizedQuantileRegressor(_trees(seed, loss="quantile"), COVERAGE ** (1 / y.shape[1]))
            .fit(x, column)
            .conformalize(x_held, held)
            for column, held in zip(y.T, y_held.T, strict=True)
        ]

    def predict_interval(self, x: Array) -> tuple[Array, Array]:
        # MAPIE logs a note whenever two of its quantiles cross.
        logging.disable(logging.INFO)
        try:
            ends = [model.predict_interval(x, symmetric_correction=True)[1] for model in self.models]
        finally:
            logging.disable(logging.NOTSET)
        lower, upper = np.sort(np.concatenate(ends, -1), 1).swapaxes(0, 1)
        return lower, upper

    def judge(self, x: Array, y: Array) -> tuple[Array, Array]:
        """Whether each row is covered, and its region's log-volume."""
        lower, upper = self.predict_interval(x)
        return ((lower <= y) & (y <= upper)).all(1), np.log(upper - lower).sum(1)


class Ellipsoid:
    """Boosted trees for the means, one covariance of their held-out residuals, and a conformal radius."""

    package = "sklearn"

    def __init__(self, x: Array, y: Array, seed: int) -> None:
        x, x_held, y, y_held = _held_out(x, y, seed)
        self.models = [_trees(seed).fit(x, column) for column in y.T]
        # The few numbers of a covariance cost these rows next to nothing of their validity.
        self.root = np.linalg.cholesky(np.cov(self._residuals(x_held, y_held).T))
        self.radius = np.sort(self._distances(x_held, y_held))[math.ceil(COVERAGE * (len(x_held) + 1)) - 1]

    def judge(self, x: Array, y: Array) -> tuple[Array, Array]:
        d = y.shape[1]
        ball = d / 2 * math.log(math.pi * self.radius**2) - special.gammaln(d / 2 + 1)
        return self._distances(x, y) <= self.radius, np.full(
            len(x), ball + np.log(self.root.diagonal()).sum()
        )

    def _residuals(self, x: Array, y: Array) -> Array:
        return y - np.column_stack([model.predict(x) for model in self.models])

    def _distances(self, x: Array, y: Array) -> Array:
        return np.linalg.norm(np.linalg.solve(self.root, self._residuals(x, y).T), axis=0)


class Ours:
    """`Regressor` with its defaults, behind the peers' interface."""

    package = "torchregress"

    def __init__(self, x: Array, y: Array, seed: int, method: str = "mdn") -> None:
        self.model = Regressor(method, COVERAGE, seed).fit(x, y)
        self.predict_interval = self.model.predict_interval

    def log_prob(self, x: Array, y: Array) -> Array:
        return self.model.predict_distribution(x).log_prob(y).numpy()

    def judge(self, x: Array, y: Array) -> tuple[Array, Array]:
        region = self.model.predict_region(x)
        return region.contains(y).numpy(), region.log_volume().numpy()
