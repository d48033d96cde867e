"""Bringing numeric columns to a common scale."""

from dataclasses import dataclass

import numpy as np

from torchregress.tables.columns import FEW_VALUES

SAMPLE_ROWS = 20_000
MAX_DEVIATIONS = 10
MARGIN = 0.25


def _moment(x: np.ndarray, order: int) -> float:
    x = x - x.mean()
    x = x / np.abs(x).max()
    return float(np.mean(x**order) / np.mean(x**2) ** (order / 2))


def _warp(x: np.ndarray) -> tuple[float, float]:
    """The anchor and knee of asinh((x - anchor) / knee). The knee is infinite for an ordinary column."""
    low, q10, median, q90, high = np.quantile(x, [0, 0.1, 0.5, 0.9, 1])
    # An exponential law has skewness 2 and kurtosis 9, and a network copes with it as it is.
    if abs(_moment(x, 3)) < 2.5 and _moment(x, 4) < 15:
        return median, np.inf
    for end, near, far in ((low, q10, q90), (high, q90, q10)):
        if abs(far - median) > max(2.5 * abs(median - near), abs(median - end)):
            # The bulk itself leans on one end, as a log-normal's does: take a logarithm from that end.
            knees = np.quantile(np.abs(x[x != end] - end), [0.75, 0.5, 0.25, 0.1, 0.03])
            return end, min(knees, key=lambda knee: abs(_moment(np.arcsinh((x - end) / knee), 3)))
    return median, 3 * np.median(np.abs(x[x != median] - median))


@dataclass
class Scaler:
    """z = (g(x - anchor) - centre) / spread for each column, where g(u) = asinh(u / knee) or u itself.

    Attributes:
        fill: The median, which stands in for a gap.
        low, high: The range of z in training, widened by a quarter of its length at each end.
    """

    anchor: np.ndarray
    knee: np.ndarray
    centre: np.ndarray
    spread: np.ndarray
    fill: np.ndarray
    low: np.ndarray
    high: np.ndarray

    @classmethod
    def fit(cls, columns: list[np.ndarray], linear: bool) -> "Scaler":
        return cls(*np.array([cls._fit(x[~np.isnan(x)], linear) for x in columns]).reshape(-1, 7).T.copy())

    @staticmethod
    def _fit(x: np.ndarray, linear: bool) -> tuple[float, ...]:
        # Evenly spaced order statistics keep both extremes, and do not depend on the order of the rows.
        sample = np.sort(x)[np.linspace(0, len(x) - 1, min(len(x), SAMPLE_ROWS)).round().astype(int)]
        median = float(np.median(sample))
        anchor, knee = _warp(sample) if many_valued(sample) and not linear else (median, np.inf)
        g = np.arcsinh((x - anchor) / knee) if np.isfinite(knee) else x - anchor
        centre = g.mean()
        reach = np.abs(g - centre).max()
        spread = reach * max(np.std(g / reach), 0 if linear else 1 / MAX_DEVIATIONS) if reach else 1.0
        low, high = (g.min() - centre) / spread, (g.max() - centre) / spread
        return anchor, knee, centre, spread, median, low - MARGIN * (high - low), high + MARGIN * (high - low)

    def __getitem__(self, columns: list[int]) -> "Scaler":
        return Scaler(*(values[columns] for values in vars(self).values()))

    def standardise(self, x: np.ndarray) -> np.ndarray:
        z = x - self.anchor
        if (warped := np.isfinite(self.knee)).any():
            z[:, warped] = np.arcsinh(z[:, warped] / self.knee[warped])
        z -= self.centre
        z /= self.spread
        return z

    def outside(self, z: np.ndarray) -> np.ndarray:
        return (z < self.low) | (z > self.high)

    def clip(self, z: np.ndarray, linear: bool) -> np.ndarray:
        """Clip z to the widened range, or for a linear model only so far that its square fits in float32."""
        return z.clip(-1e12, 1e12) if linear else z.clip(self.low, self.high)

    def slope(self, x: np.ndarray) -> np.ndarray:
        """dz/dx."""
        warped = np.isfinite(self.knee)
        return 1 / (self.spread * np.where(warped, np.hypot(self.knee, x - self.anchor), 1))


def many_valued(x: np.ndarray, few: int = FEW_VALUES) -> bool:
    return any(len(np.unique(part)) > few for part in (x[:200], x))
