"""The time zone of a column of dates."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from torchregress.tables.columns import as_times, refuse
from torchregress.tables.spelling import seconds

SECONDS_A_DAY = 86400

_DAYLIGHT_SAVING = 3600


@dataclass
class Clock:
    """How a column told the time in training, which gives any later time its instant and its local time.

    Attributes:
        zone: The zone's name, if the column's type had one.
        offsets: The offsets from UTC that it had, in seconds and ascending. Empty if it had no zone.
        strict: Whether to refuse a time that cannot be placed on this clock. Dates alone need no zone.

    Examples:
        >>> clock = Clock.fit(pd.Series(pd.to_datetime(["1970-01-01 09:00"]).tz_localize("Asia/Tokyo")))
        >>> [hours.item() / 3600 for hours in clock.read(pd.Series(["1970-01-01 01:00Z"]))]
        [1.0, 10.0]
    """

    zone: str | None
    offsets: list[float]
    strict: bool

    @classmethod
    def fit(cls, column: pd.Series) -> "Clock":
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
