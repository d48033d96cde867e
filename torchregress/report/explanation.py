"""The report's account of which columns matter, and of the leading ones' effects."""

from functools import partial

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from torchregress._utils.batches import Batch
from torchregress.model import Model
from torchregress.model.table import TableModel
from torchregress.report.figures import BLUE, COLOURS, GREY, INK, LITERAL, WIDTH, label, panels, short
from torchregress.report.importances import Shuffler, leaders, leading_importances, partial_effects
from torchregress.report.sections import Section
from torchregress.tables import Rows

FEWEST_ROWS, MOST_COLUMNS, SHOWN, EFFECTS = 25, 48, 12, 3
PREDICTIONS, SHUFFLED_ROWS, EFFECT_ROWS = 6000, (150, 1000), 40
"""The columns share so many predictions, within these limits on the rows of each."""


def explanation(model: Model, test: Rows | Batch) -> list[Section]:
    """The sections on importances and on partial effects, if the rows have columns and are enough."""
    if not isinstance(model, TableModel) or not isinstance(test, Rows) or test.complete.sum() < FEWEST_ROWS:
        return []
    test = test[test.complete]
    if model.encoder is None or not model.encoder.columns:
        return []
    total = len(model.encoder.columns)
    count = int(np.clip(PREDICTIONS // min(total, MOST_COLUMNS), *SHUFFLED_ROWS))
    found = leading_importances(Shuffler(model, test, count), MOST_COLUMNS)
    found = found.loc[leaders(found, SHOWN)].sort_values("location", ascending=False)
    text = (
        f"Each column was shuffled among {min(count, len(test)):,} test rows. On the left is the R² that the "
        "prediction then loses, and on the right the log-likelihood, in nats, that its spread loses. Columns "
        "that carry the same information share their importance, and neither figure shows a cause."
    )
    if len(found) < total:
        text += f" These are the leading {len(found)} of {total:,}."
    # The column that matters most for the spread is shown even where it hardly moves the prediction.
    spread = found["spread"].nlargest(1)
    names = list(dict.fromkeys([*found.index[: EFFECTS - 1], *spread.index[spread > 0], *found.index]))[
        :EFFECTS
    ]
    effects = list(partial_effects(model, test, names, EFFECT_ROWS))
    several = len(model.targets) > 1
    effects = [each[model.targets[0]] for each in effects] if several else effects
    about = (
        f"The line is the mean prediction of {model.targets[0]} when some test rows are all given one value. "
        "The band spans the means of their intervals' ends, so it shows the spread of the targets, not the "
        "uncertainty of the line."
    )
    return [
        Section("What matters", text, plots=[partial(plot_importances, found)]),
        Section("Partial effects", about, plots=[partial(plot_effects, effects, model.targets[0])]),
    ]


def plot_importances(importances: pd.DataFrame) -> Figure:
    """Bars of the "location" and the "spread" of each row of `feature_importances`, in their order."""
    figure, axes = panels(2, width=WIDTH, height=1.1 + 0.2 * len(importances), left=1.6)
    places = np.arange(len(importances))
    for axis, kind, colour in zip(axes, ("location", "spread"), COLOURS, strict=False):
        axis.barh(places, importances[kind], color=colour, alpha=0.75)
        axis.set_yticks(places, [short(name, 22) for name in importances.index], color=INK, **LITERAL)
        axis.set_ylim(len(places) - 0.4, -0.6)
        # Chance alone must not fill a panel.
        axis.set_xlim(right=max(axis.get_xlim()[1], 0.05))
        axis.axvline(0, color=GREY, linewidth=1)
        label(axis, title=f"for the {kind}")
    return figure


def plot_effects(effects: list[pd.DataFrame], target: str) -> Figure:
    """A panel for each table of `partial_effects`, of one target."""
    figure, axes = panels(len(effects), height=2.7, left=0.8)
    for axis, effect in zip(axes, effects, strict=True):
        _draw_effect(axis, effect)
        label(axis, str(effect.index.name), target)
    return figure


def _draw_effect(axis: Axes, effect: pd.DataFrame) -> None:
    numeric = effect.index.dtype.kind in "iuf"
    across = effect.index.to_numpy(float) if numeric else np.arange(len(effect))
    finite = effect.where(np.isfinite(effect))
    # An open end runs to the edge of what is drawn.
    lower, upper = effect[["lower", "upper"]].clip(finite.min(axis=None), finite.max(axis=None)).to_numpy().T
    if numeric:
        axis.fill_between(across, lower, upper, color=BLUE, alpha=0.2, linewidth=0)
    else:
        axis.vlines(across, lower, upper, BLUE, alpha=0.3, linewidth=6)
        ticks = across[:: 1 + len(across) // 7]
        names = [short(effect.index[tick], max(36 // len(ticks), 5)) for tick in ticks]
        axis.set_xticks(ticks, names, **LITERAL)
    axis.plot(across, effect["prediction"].to_numpy(), "o-" if numeric else "o", color=BLUE, markersize=3)
