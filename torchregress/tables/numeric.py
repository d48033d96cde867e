"""What the encoder learns of numbers and dates: their scale, their joint range and their time zone."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from torchregress.tables.columns import FEW_VALUES, as_times, refuse
from torchregress.tables.spelling import SECONDS_A_DAY, seconds

SAMPLE_ROWS = 20_000
MAX_DEVIATIONS = 10
MARGIN = 0.25

ENVELOPE_COLUMNS = 64
ROWS_PER_COLUMN = 10
_RADIUS_FACTOR = 2

_NEARLY_AS_RESPONSIBLE = 0.9
_RIDGE = 1e-4
"""Without it, a column that is the sum of others would make any rounding look absurd."""


_DAYLIGHT_SAVING = 3600


def _moment(x: np.ndarray, order: int) -> float:
    """The skewness, of order 3, or the kurtosis, of order 4."""
    x = x - x.mean()
    x = x / np.abs(x).max()
    # NumPy takes a square quickly, but any other power by way of a logarithm.
    squares = x**2
    return float(np.mean(squares * x ** (order - 2)) / np.mean(squares) ** (order / 2))


def _warp(x: np.ndarray) -> tuple[float, float]:
    """The anchor and knee of asinh((x - anchor) / knee). The knee is infinite for an ordinary column."""
    low, q10, median, q90, high = np.quantile(x, [0, 0.1, 0.5, 0.9, 1])
    # An exponential distribution has skewness 2 and kurtosis 9, and a network copes with it as it is.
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
        fill: The median, which stands in for a missing value.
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
    """Whether there are more than `few` distinct values. The first rows mostly show it, and spare a sort."""
    return any(len(np.unique(part)) > few for part in (x[:200], x))


@dataclass
class Envelope:
    """The ellipsoid |W (z - centre)| ≤ radius around standardised rows, as built-in values only.

    The radius is twice the Mahalanobis distance that 99.9% of the training rows keep within. The largest
    distance would not do, since one corrupt training row would hide all others like it.

    Attributes:
        columns: The indices of the columns that it judges.
        whitener: W, the inverse of the covariance's Cholesky factor.

    Examples:
        >>> z = np.linspace(-1, 1, 100)[:, None].repeat(2, 1)
        >>> Envelope.fit(z, [0, 1]).outside(np.array([[0.5, 0.5], [0.5, -0.5]]))
        array([False,  True])
    """

    columns: list[int]
    centre: list[float]
    whitener: list[list[float]]
    radius: float

    @classmethod
    def fit(cls, z: np.ndarray, columns: list[int]) -> "Envelope | None":
        """From rows (n, len(columns)) with NaN where missing. None if too little is known to judge by."""
        filled = np.flatnonzero(np.isnan(z).mean(0) <= 0.1)[: len(z) // ROWS_PER_COLUMN]
        z = z[:, filled]
        z = z[~np.isnan(z).any(1)]
        if len(filled) < 2 or len(z) < ROWS_PER_COLUMN * len(filled):
            return None
        centre = z.mean(0)
        whitener = np.linalg.inv(np.linalg.cholesky(np.cov(z.T) + _RIDGE * np.eye(len(filled))))
        distances = np.linalg.norm((z - centre) @ whitener.T, axis=1)
        radius = _RADIUS_FACTOR * float(np.quantile(distances, 0.999))
        return cls([columns[j] for j in filled], centre.tolist(), whitener.tolist(), radius)

    def outside(self, z: np.ndarray) -> np.ndarray:
        """From all the standardised columns, (n, p), to bool (n,). A row with NaN here is not judged."""
        white = (z[:, self.columns] - self.centre) @ np.transpose(self.whitener)
        return np.linalg.norm(white, axis=1) > self.radius

    def responsible(self, z: np.ndarray) -> np.ndarray:
        """The cells that put their row outside, as bool (n, p).

        Each number is compared with what the row's others predict of it, in standard deviations. The worst
        is marked, with any that are nearly as bad: of two columns that disagree, either may be wrong.
        """
        marked = np.zeros(z.shape, bool)
        if (outside := self.outside(z)).any():
            cells = np.ix_(outside, np.array(self.columns))
            precision = np.transpose(self.whitener) @ self.whitener
            surprise = np.abs((z[cells] - self.centre) @ precision) / np.sqrt(np.diag(precision))
            marked[cells] = surprise >= _NEARLY_AS_RESPONSIBLE * surprise.max(1, keepdims=True)
        return marked


@dataclass
class TimeZone:
    """How a column told the time in training, which gives any later time its instant and its local time.

    Attributes:
        zone: The zone's name, if the column's type had one.
        offsets: The offsets from UTC that it had, in seconds and ascending. Empty if it had no zone.
        strict: Whether to refuse a time that cannot be placed in this zone. Dates alone need no zone.

    Examples:
        >>> zone = TimeZone.fit(pd.Series(pd.to_datetime(["1970-01-01 09:00"]).tz_localize("Asia/Tokyo")))
        >>> [hours.item() / 3600 for hours in zone.read(pd.Series(["1970-01-01 01:00Z"]))]
        [1.0, 10.0]
    """

    zone: str | None
    offsets: list[float]
    strict: bool

    @classmethod
    def fit(cls, column: pd.Series) -> "TimeZone":
        written, offsets = as_times(column)
        zone = pd.DatetimeIndex(column[:1]).tz if column.dtype.kind == "M" else None
        name = getattr(zone, "key", getattr(zone, "zone", None))
        return cls(
            name, np.unique(offsets[~np.isnan(offsets)]).tolist(), bool((written % SECONDS_A_DAY > 0).any())
        )

    def describe(self) -> str:
        if self.zone is None and self.offsets in ([], [0]):
            return "date in UTC" if self.offsets else "date"
        return f"date in {self.zone or 'local'} time"

    def read(self, column: pd.Series) -> tuple[np.ndarray, np.ndarray]:
        """Seconds since 1970, in UTC and in local time. With no zone in training the two are the same."""
        written, offsets = as_times(column)
        zoned = ~np.isnan(offsets)
        if not self.offsets:
            fault = "but the model was trained on times without a zone"
            self._refuse(zoned, column, fault, "Give them on the clock of training, without their zone.")
            return written, written
        if self.offsets != [0]:
            fault = f"which has no time zone, unlike the model's training rows ({self.describe()})"
            self._refuse(~zoned & ~np.isnan(written), column, fault, "Add it, as in 10:00+01:00.")
        instants = written - np.where(zoned, offsets, self.offsets[0])
        return instants, np.where(zoned, instants + self._local_offsets(instants, offsets, column), written)

    def _local_offsets(self, instants: np.ndarray, given: np.ndarray, column: pd.Series) -> np.ndarray:
        if self.zone is not None:
            whole = np.floor(instants)
            times = pd.DatetimeIndex(whole.astype("datetime64[s]"), tz="UTC")
            return seconds(times.tz_convert(self.zone).tz_localize(None)) - whole
        first, last = self.offsets[0], self.offsets[-1]
        if last - first > _DAYLIGHT_SAVING:
            # The rows come from several places, each with its own local time.
            return given
        if first == last:
            # Training may have seen only one side of daylight saving, which UTC does not have.
            other_season = (np.abs(given - first) == _DAYLIGHT_SAVING) & (given != 0) & (first != 0)
            return np.where(other_season, given, first)
        fault = "whose zone is not that of the training rows, so its local time is unknown"
        self._refuse(
            ~np.isnan(given) & ~np.isin(given, self.offsets), column, fault, "Write it in local time."
        )
        return given

    def _refuse(self, bad: np.ndarray, column: pd.Series, fault: str, remedy: str) -> None:
        if self.strict:
            refuse(bad, column, fault, remedy)
