"""What a report says of a model of right-censored lifetimes: its ranking, and its survival curves."""

from functools import partial
from typing import TYPE_CHECKING

from torch import Tensor

from torchregress import metrics
from torchregress._utils.batches import Batch, target_ends
from torchregress.distributions import Law
from torchregress.metrics.conditional import equal_bins
from torchregress.metrics.survival import follow_up_times, survival_curves
from torchregress.predictions import Prediction
from torchregress.report.sections import Section

if TYPE_CHECKING:
    from matplotlib.figure import Figure

RISK_GROUPS = 3


def has_lifetimes(rows: Batch) -> bool:
    """Whether the rows have one target, which has an entry or may be right-censored, but no other way."""
    if rows["y"].shape[1] != 1 or not rows.keys() & {"lower", "entry"}:
        return False
    lower, upper = target_ends(rows)
    return bool((lower.isfinite() & ((lower == upper) | upper.isposinf())).all())


def lifetimes(prediction: Prediction, rows: Batch, name: str) -> tuple[dict[str, Tensor], list[Section]]:
    """The figures and any section, given a prediction that is not conditional on the rows' entry."""
    lower, upper = target_ends(rows)
    time, event = lower[:, 0].double(), upper[:, 0].isfinite()
    entry = rows["entry"].double() if "entry" in rows else None
    figures = {"concordance": metrics.concordance(prediction, time, event, entry)}
    times = follow_up_times(time, entry)
    if not isinstance(prediction, Law) or not (times.diff() > 0).all():
        return figures, []
    curves, follow_up = (
        survival_curves(prediction, time, times, entry),
        time if entry is None else time - entry,
    )
    figures["integrated_brier_score"] = metrics.integrated_brier_score(curves, follow_up, event, times)
    groups = equal_bins(curves.mean(1), RISK_GROUPS)
    members = [groups == group for group in groups.unique()]
    pairs = [
        (curves[each].mean(0), metrics.kaplan_meier(follow_up[each], event[each], times)) for each in members
    ]
    text = (
        "The test rows are grouped by their predicted survival. Each line is a group's mean predicted curve, "
        f"and the steps are its Kaplan-Meier estimate. The concordance is {figures['concordance']:.3f}, "
        f"where chance has 0.5, and the integrated Brier score is {figures['integrated_brier_score']:.3f}."
    )
    across = name if entry is None else f"{name} since entry"
    return figures, [Section("Survival curves", text, plots=[partial(_plot, times, pairs, across)])]


def _plot(times: Tensor, pairs: list[tuple[Tensor, Tensor]], across: str) -> "Figure":
    # Evaluating a model does not pay for matplotlib.
    from torchregress.report.figures import COLOURS, label, panels

    figure, (axis,) = panels(width=9.6, height=3, left=0.8)
    for (predicted, observed), colour in zip(pairs, COLOURS, strict=False):
        axis.plot(times, predicted, color=colour)
        axis.step(times, observed, where="post", color=colour, linewidth=1, alpha=0.6)
    axis.set_ylim(0, 1.02)
    label(axis, across, "proportion surviving")
    return figure
