"""How far a model has seen each series, so that no outcome is learned twice, and what an update did."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd

from torchregress._utils.batches import Batch, size
from torchregress.calibration.alarm import FALSE_ALARM, Alarm
from torchregress.model.table import row_checksums


@dataclass(frozen=True)
class Timeline:
    """The last time of each series, and none of their rows.

    Attributes:
        panel: Whether each group is a series. Otherwise there is one, with the empty label.
        unique: Whether training had one row for each series and time, so that a second is a copy.
        recurring: Whether training had rows that agree in everything, so that those are no copies.
        last: By label.
        floor: A time up to which every series counts as seen.

    Examples:
        >>> rows = {"x": torch.zeros(3, 1), "y": torch.zeros(3, 1), "time": torch.tensor([1.0, 2.0, 3.0])}
        >>> early, repeated = Timeline.of(rows).stale(rows | {"time": torch.tensor([3.0, 4.0, 4.0])})
        >>> early.tolist(), repeated.tolist()
        ([True, False, False], [False, False, True])
    """

    panel: bool
    unique: bool
    recurring: bool
    last: dict[str, float]
    floor: float = -np.inf

    @classmethod
    def of(cls, rows: Batch) -> Self:
        """That of the training rows."""
        blank = cls("group" in rows, False, False, {})
        unique = not blank._keys(rows).duplicated().any()
        recurring = not unique and bool(blank._copies(rows).any())
        return replace(blank, unique=unique, recurring=recurring).after(rows)

    def after(self, rows: Batch) -> Self:
        """The timeline that has seen these rows too."""
        latest = self._keys(rows).groupby("series")["time"].max()
        later = {label: max(time, self.last.get(label, time)) for label, time in latest.to_dict().items()}
        return replace(self, last=self.last | later)

    def stale(self, rows: Batch) -> tuple[np.ndarray, np.ndarray]:
        """Which rows are no later than their series' last time, and which others copy an earlier one."""
        keys = self._keys(rows)
        seen = np.maximum([self.last.get(label, -np.inf) for label in keys["series"]], self.floor)
        early = keys["time"].to_numpy() <= seen
        if self.recurring:
            return early, np.zeros_like(early)
        return early, ~early & (keys.duplicated().to_numpy() if self.unique else self._copies(rows))

    def _keys(self, rows: Batch) -> pd.DataFrame:
        series = rows["group"] if self.panel else np.full(size(rows), "")
        return pd.DataFrame({"series": series, "time": rows["time"].numpy(force=True)})

    def _copies(self, rows: Batch) -> np.ndarray:
        sums = {name: row_checksums(rows[name].numpy(force=True)) for name in ("x", "y")}
        return self._keys(rows).assign(**sums).duplicated().to_numpy()


@dataclass(frozen=True)
class Update:
    """What an update did.

    Attributes:
        learned, covered: How many rows it learned from, and how many of those their intervals held.
        early: How many it skipped as no later than the last time of their series.
        repeated: How many it skipped as copies of another of the rows given.
        alarm: The drift alarm afterwards.
    """

    learned: int
    covered: int
    early: int
    repeated: int
    alarm: Alarm

    @property
    def skipped(self) -> list[str]:
        """A sentence for each reason to skip rows."""
        reasons = {
            "are no later than the last time that the model has seen of their series": self.early,
            "were given twice": self.repeated,
        }
        return [f"Skipped {count:,} rows, which {why}." for why, count in reasons.items() if count]

    @property
    def warning(self) -> str | None:
        """What to do, if the alarm has been raised."""
        if not self.alarm.raised:
            return None
        return (
            f"Drift alarm, raised at outcome {self.alarm.raised_at:,} of {self.alarm.rows:,}: the model's "
            f"own errors are larger than in calibration (false alarms: {FALSE_ALARM:.0%}). Updates keep the "
            "coverage, but train again on the latest rows for narrower intervals."
        )
