"""Intervals on series that drift, as each outcome arrives, beside MAPIE's time-series methods.

All methods get the same point forecasts and 100 steps of history, and aim at 90%. The score is the interval
score over ours, so lower is better, and "worst" is the least coverage in any 200 steps. An infinite interval
makes the score infinite, so it is also given with each interval cut to the range of the forecasts' errors.
With --data, the series in FOLDER/series/*.csv are added: a column y, and a column forecast_* for each
forecaster. The last table is the cost of one update after more and more of them.
"""

import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import signal
from sklearn.linear_model import LinearRegression

from benchmarks.peers import COVERAGE, Array, installed
from benchmarks.timing import seconds, timed
from torchregress.calibration import ACI, ConformalPID, OnlineConformal

HISTORY, WINDOW = 100, 200
PLACEHOLDERS = 500
"""So many first rows of a file are left out, since its forecasters may need them to start."""

QUICK = {"steps": 250, "updates": (100, 1000)}


class Ours:
    package = "torchregress"
    kind: Callable[..., OnlineConformal] = OnlineConformal

    def __init__(self, forecast: Array, y: Array) -> None:
        self.calibrator = self.kind(1 - COVERAGE).calibrate(forecast, y)

    def step(self, forecast: Array, y: Array) -> list[float]:
        """One row's interval, after which it learns the row's outcome."""
        ends = [end.item() for end in self.calibrator.predict_interval(forecast)]
        self.calibrator.update(forecast, y)
        return ends


class OurACI(Ours):
    kind = ACI


class OurPID(Ours):
    kind = ConformalPID


class MapieEnbPI:
    """MAPIE's sliding window of signed errors, around a regressor that returns the forecast."""

    package, method = "mapie.regression", "enbpi"

    def __init__(self, forecast: Array, y: Array) -> None:
        from mapie.regression import TimeSeriesRegressor

        same = LinearRegression().fit([[0.0], [1.0]], [0.0, 1.0])
        self.model = TimeSeriesRegressor(same, method=self.method, cv="prefit").fit(forecast[:, None], y)

    def step(self, forecast: Array, y: Array) -> list[float]:
        x = forecast[:, None]
        ends = self.model.predict(x, confidence_level=COVERAGE, allow_infinite_bounds=True)[1]
        self.adapt(x, y)
        self.model.update(x, y)
        return ends.ravel().tolist()

    def adapt(self, x: Array, y: Array) -> None:
        """EnbPI keeps its level."""


class MapieACI(MapieEnbPI):
    """The same window, with an adaptive level whose step is that of our `ACI`."""

    method = "aci"

    def adapt(self, x: Array, y: Array) -> None:
        self.model.adapt_conformal_inference(x, y, gamma=ACI().gamma, confidence_level=COVERAGE)


METHODS = {
    "OnlineConformal": Ours,
    "ACI": OurACI,
    "ConformalPID": OurPID,
    "MAPIE's EnbPI": MapieEnbPI,
    "MAPIE's ACI": MapieACI,
}


def simulated(steps: int) -> Iterator[tuple[str, list[Array], Array]]:
    """Each series' name, its forecasts, which here are zero, and its outcomes."""
    rng, n = np.random.default_rng(0), HISTORY + steps
    regime = np.arange(n) * 5 // n % 2
    errors = {
        "steady": rng.normal(size=n),
        "level shifts": rng.normal(size=n) + 6 * regime,
        "volatility shifts": rng.normal(size=n) * (1 + 3 * regime),
        "persistent": signal.lfilter([1], [1, -0.9], rng.normal(size=n)),
        "heavy tails": rng.standard_t(3, n),
        "skewed": rng.lognormal(0, 0.8, n),
    }
    return ((name, [np.zeros(n)], y) for name, y in errors.items())


def published(data: Path, steps: int) -> Iterator[tuple[str, list[Array], Array]]:
    for path in sorted((data / "series").glob("*.csv")):
        table = pd.read_csv(path)[PLACEHOLDERS:][-HISTORY - steps :]
        yield (
            path.stem,
            list(table.filter(like="forecast").to_numpy(copy=True).T),
            table.y.to_numpy(copy=True),
        )


def judged(method: Callable, forecast: Array, y: Array) -> dict[str, float]:
    def followed() -> Array:
        online = method(forecast[:HISTORY], y[:HISTORY])
        return np.array([online.step(forecast[t, None], y[t, None]) for t in range(HISTORY, len(y))]).T

    with warnings.catch_warnings(action="ignore"):
        ends, taken = timed(followed)
    errors, ends = (y - forecast)[HISTORY:], ends - forecast[HISTORY:]
    held = pd.Series((ends[0] <= errors) & (errors <= ends[1]))
    return {
        "coverage": held.mean(),
        "worst": held.rolling(WINDOW).mean().min(),
        "score": interval_score(*ends, errors),
        "score, cut": interval_score(*ends.clip(errors.min(), errors.max()), errors),
        "ms a step": 1000 * taken / len(errors),
    }


def interval_score(lower: Array, upper: Array, y: Array) -> float:
    beyond = np.maximum(lower - y, 0) + np.maximum(y - upper, 0)
    return float(np.mean(upper - lower + 2 / (1 - COVERAGE) * beyond))


def compared(name: str, forecasts: list[Array], y: Array, methods: dict[str, Callable]) -> list[dict]:
    """Each method's figures, as a mean over the forecasters."""
    results = {label: pd.DataFrame(judged(each, f, y) for f in forecasts) for label, each in methods.items()}
    ours = results["OnlineConformal"].filter(like="score")
    return [
        {"series": name, "method": label} | each.assign(**(each[ours.columns] / ours)).mean().to_dict()
        for label, each in results.items()
    ]


def update_costs(updates: tuple[int, ...]) -> list[dict]:
    """The rows come in batches of a hundred, and the update that is timed is of one row."""
    rng, zeros = np.random.default_rng(0), np.zeros(100)
    calibrators = [OnlineConformal().calibrate(zeros, rng.normal(size=100)) for _ in updates]
    for calibrator, count in zip(calibrators, updates, strict=True):
        for y in rng.normal(size=(count // 100, 100)):
            calibrator.update(zeros, y)
    works = [lambda each=each: each.update(zeros[:1], rng.normal(size=1)) for each in calibrators]
    taken = seconds(*works, calls=100)
    return [
        {"rows seen": count, "ms an update": 1000 * each} for count, each in zip(updates, taken, strict=True)
    ]


def run(data: Path | None = None, steps: int = 1000, updates: tuple[int, ...] = (1000, 10**6)) -> list[dict]:
    methods = installed(METHODS)
    series = [*simulated(steps), *([] if data is None else published(data, steps))]
    return [row for each in series for row in compared(*each, methods)] + update_costs(updates)
