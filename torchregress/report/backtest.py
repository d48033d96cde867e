"""How a forecasting model's intervals fare over the test period, left alone and updated."""

import copy
import math
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter
from torch import Tensor

from torchregress._utils.batches import Batch, subsample, take
from torchregress.model import Model
from torchregress.model.forecast import ForecastModel
from torchregress.report.figures import BLUE, GREY, HEIGHT, INK, WIDTH, label, panels
from torchregress.report.findings import number
from torchregress.report.sections import Section
from torchregress.tables import Rows

MOST_ROWS, MOST_UPDATES = 10_000, 50
MOST_PERIODS, ROWS_IN_A_PERIOD = 10, 40


@dataclass(frozen=True)
class Backtest:
    """The intervals of rows in time order, without updates and then with them.

    Attributes:
        time: Each row's, (n,), as a date or a number.
        held, width: Whether each target's interval held it, and its width: (2, n, d).
        updates: How many the test period was cut into.
        alarm: The row at which the drift alarm was raised, if it was.
    """

    time: pd.Index
    held: np.ndarray
    width: np.ndarray
    targets: list[str]
    coverage: float
    updates: int
    alarm: int | None

    @classmethod
    def of(cls, model: Model, test: Rows | Batch) -> Self | None:
        """Replay the test rows on a copy of the model. None for a model that takes no updates.

        Several targets may be horizons. So a row's outcomes arrive only after as many times as there are
        targets, when the furthest would be known.
        """
        if not isinstance(model, ForecastModel) or model.tracker.alarm is None:
            return None
        rows, model = model.outcomes(subsample(model.batch(test), MOST_ROWS)), copy.deepcopy(model)
        times, ranks = rows["time"].unique(return_inverse=True)
        length = math.ceil(len(times) / MOST_UPDATES)
        steps = [take(rows, ranks // length == step) for step in range(math.ceil(len(times) / length))]
        delay, seen = math.ceil((len(model.targets) - 1) / length), model.tracker.alarm
        assert seen is not None
        fixed, updated = torch.stack(model.interval(rows)), []
        for step, batch in enumerate(steps):
            updated.append(torch.stack(model.interval(batch)))
            if step >= delay:
                model.learn(steps[step - delay], delay)
        lower, upper = torch.stack([fixed, torch.cat(updated, 1)], 1).cpu()
        held, alarm = (lower <= rows["y"]) & (rows["y"] <= upper), model.tracker.alarm
        raised = alarm.raised_at - seen.rows - 1 if alarm and alarm.raised and not seen.raised else None
        time, width = _shown(model, rows["time"]), (upper - lower).numpy()
        return cls(time, held.numpy(), width, model.targets, model.coverage, len(steps), raised)

    @property
    def periods(self) -> list[np.ndarray]:
        """The rows of each stretch of the test period."""
        n = len(self.time)
        return np.array_split(np.arange(n), min(max(n // ROWS_IN_A_PERIOD, 1), MOST_PERIODS))

    def figures(self) -> dict[str, Any]:
        """The entries of metrics.json. All are of the intervals with updates."""
        covered, width = self.held[1].all(1), float(self.width[1].mean())
        return {
            "updated_coverage": float(covered.mean()),
            "updated_worst_coverage": min(float(covered[rows].mean()) for rows in self.periods),
            "updated_width": width if math.isfinite(width) else None,
        }

    def section(self) -> Section:
        """A plot over time, and for several targets a table with a line for each."""
        fixed, updated = self.held.all(2).mean(1)
        text = (
            f"The intervals held {fixed:.1%} of the test rows with no updates, and {updated:.1%} when the "
            f"model was given their outcomes in {self.updates} steps. The rest of this page is of the model "
            "with no updates."
        )
        if self.alarm is not None:
            text += (
                f" The drift alarm was raised at {self.time[self.alarm]}, when it was time to train again."
            )
        table = []
        if len(self.targets) > 1:
            text += (
                " In case the targets are horizons, each outcome arrived only once the furthest was known."
            )
            table = [["horizon or target", "coverage", "coverage, updated", "width", "width, updated"]]
            for j, target in enumerate(self.targets):
                coverages = (f"{each:.1%}" for each in self.held[..., j].mean(1))
                table.append([target, *coverages, *map(number, self.width[..., j].mean(1))])
        return Section("Backtest", text, table, [partial(plot_backtest, self)])


def plot_backtest(backtest: Backtest) -> Figure:
    """The intervals' joint coverage and mean width in each stretch of the test period."""
    figure, (left, right) = panels(2, width=WIDTH, height=HEIGHT)
    periods = backtest.periods
    middles = backtest.time[[rows[len(rows) // 2] for rows in periods]]
    left.axhline(backtest.coverage, color=INK, linewidth=0.8, linestyle=":")
    for axis, values, name in (
        (left, backtest.held.min(2), "coverage"),
        (right, backtest.width.mean(2), "width"),
    ):
        for each, colour, kind in zip(values, (GREY, BLUE), ("no updates", "updated"), strict=True):
            means = [each[rows].mean() for rows in periods]
            axis.plot(means, "o-", color=colour, markersize=3, linewidth=1.2, label=kind)
        ticks = sorted({0, len(periods) // 2, len(periods) - 1})
        axis.set_xticks(ticks, [_tick(middles[tick], backtest.time) for tick in ticks])
        label(axis, "time", name)
    left.yaxis.set_major_formatter(PercentFormatter(1, 0))
    right.set_ylim(bottom=0)
    right.legend(frameon=False, fontsize=8)
    return figure


def _shown(model: ForecastModel, time: Tensor) -> pd.Index:
    """Times as dates, in UTC if they had a zone, or else as the numbers that they are."""
    encoder, values = model.encoder, time.numpy(force=True)
    dated = encoder is not None and encoder.time in encoder.clocks
    return pd.DatetimeIndex(values.round().astype("datetime64[s]")) if dated else pd.Index(values)


def _tick(time: Any, period: pd.Index) -> str:
    if not isinstance(time, pd.Timestamp):
        return f"{time:.10g}"
    return str(time.date()) if period[-1] - period[0] > pd.Timedelta(days=5) else f"{time:%m-%d %H:%M}"
