"""The plots of the checklist. Each maps `Evidence` to a figure, and shows at most three targets."""

import numpy as np
import torch
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter
from scipy import stats

from torchregress import metrics
from torchregress._utils.errors import InputError
from torchregress.report.checks import reliability_curve, slices
from torchregress.report.evidence import Evidence
from torchregress.report.figures import (
    BAND,
    BLUE,
    COLOURS,
    DOTS,
    GREY,
    HEIGHT,
    INK,
    LITERAL,
    RED,
    WIDTH,
    label,
    panels,
    short,
)
from torchregress.report.findings import LEVEL
from torchregress.report.pathologies import deepest_valley


def plot_reliability(evidence: Evidence) -> Figure:
    """Stated against observed levels, with the band that holds 99% of a correct model's results."""
    if (curve := reliability_curve(evidence)) is None:
        raise InputError("A reliability diagram needs a distribution, or quantiles of uncensored targets.")
    figure, (axis,) = panels(width=WIDTH, height=HEIGHT)
    grid, n = np.linspace(0, 1, 51), len(evidence.y)
    axis.fill_between(grid, *np.divide(stats.binom.interval(0.99, n, grid), n), **BAND)
    for shares, colour in zip(curve[1].T[:3], COLOURS, strict=False):
        axis.plot(curve[0], shares, "o-", color=colour, markersize=3, linewidth=1.2)
    for scale in (axis.xaxis, axis.yaxis):
        scale.set_major_formatter(PercentFormatter(1, 0))
    label(axis, "level of the " + ("quantile" if evidence.law is None else "central interval"), "observed")
    return _with_key(figure, evidence)


def plot_pit(evidence: Evidence) -> Figure:
    """The density of the PIT values, with the band that holds 99% of a correct model's bars."""
    if evidence.law is None:
        raise InputError("A PIT histogram needs a method that predicts a whole distribution.")
    figure, (axis,) = panels(width=WIDTH, height=HEIGHT)
    n, d = evidence.y.shape
    axis.axhspan(*np.multiply(stats.binom.interval(0.99, n, 0.1), 10 / n), **BAND)
    for values, colour in zip(evidence.pit.T[:3], COLOURS, strict=False):
        heights, edges = np.histogram(values, 10, (0, 1), density=True)
        axis.stairs(
            heights,
            edges,
            color=colour,
            fill=d == 1,
            alpha=0.65 if d == 1 else 1,
            linewidth=1.5 * (d > 1),
            baseline=0 if d == 1 else None,
        )
    axis.set_ylim(0, max(2, axis.get_ylim()[1]))
    label(axis, "predicted probability below the target", "density")
    return _with_key(figure, evidence)


def plot_residuals(evidence: Evidence) -> Figure:
    """Residuals against predictions. Those of a distribution are normal scores: ideally standard normal."""
    values = evidence.y - evidence.point if evidence.law is None else evidence.normal_scores
    figure, (axis,) = panels(width=WIDTH, height=HEIGHT)
    d = min(values.shape[1], 3)
    # Several targets share the axes only once their units are gone.
    point = evidence.point if d == 1 else _standard(evidence.point)
    values = _standard(values) if d > 1 and evidence.law is None else values
    axis.axhline(0, color=GREY, linewidth=1)
    for target in range(d):
        rows = slice(2 * DOTS // (d + 1))
        axis.plot(
            point[rows, target], values[rows, target], ".", color=COLOURS[target], markersize=3.5, alpha=0.55
        )
    across = f"predicted {evidence.targets[0]}" if d == 1 else "prediction, standardised"
    label(axis, across, "residual" if evidence.law is None else "residual as a normal score")
    return _with_key(figure, evidence)


def plot_spread(evidence: Evidence) -> Figure:
    """The size of the errors against that of the model's own, in tenths of the rows by predicted spread."""
    if evidence.law is None or evidence.censored:
        raise InputError("This plot needs a distribution, and targets that are not censored.")
    figure, (axis,) = panels(width=WIDTH, height=HEIGHT)
    seen = (evidence.y - evidence.quartiles[1]).abs()
    stated = (evidence.draws - evidence.quartiles[1]).abs().mean(0)
    unit = 1 if seen.shape[1] == 1 else seen.mean(0)
    both = torch.stack([stated, seen]).div(unit).take_along_dim(stated.argsort(0)[None], 1)
    tenths = torch.stack([part.mean(1) for part in both.tensor_split(10, 1)], -1)[:, :3]
    top = 1.08 * tenths.nan_to_num(0, 0).max().item()
    axis.plot([0, top], [0, top], color=GREY, linewidth=1)
    for across, up, colour in zip(*tenths, COLOURS, strict=False):
        axis.plot(across, up, "o", color=colour, markersize=4)
    relative = ", relative" if seen.shape[1] > 1 else ""
    label(axis, f"expected absolute error{relative}", "observed")
    return _with_key(figure, evidence)


def plot_out_of_distribution(evidence: Evidence) -> Figure:
    """How the regions' median width changes as the features move away from their mean."""
    ratios = {1.0: 1.0} | evidence.growth
    figure, (axis,) = panels(width=WIDTH, height=HEIGHT)
    axis.axhline(1, color=GREY, linewidth=1)
    axis.plot(list(ratios), list(ratios.values()), "o-", color=BLUE, markersize=4)
    axis.set_ylim(0, max(2, axis.get_ylim()[1]))
    label(axis, "distance from the data's mean, relative", "region width, relative")
    return figure


def plot_slices(evidence: Evidence, count: int = 8) -> Figure:
    """The slices that fall most clearly short, with 95% intervals. Red ones do so beyond chance."""
    parts = slices(evidence)
    figure, (axis,) = panels(width=WIDTH, height=HEIGHT, left=2.1)
    axis.axvline(evidence.coverage, color=GREY, linewidth=1)
    for row, part in enumerate(parts[:count]):
        colour = RED if part.p_value * len(parts) < LEVEL else BLUE
        low, high = metrics.binomial_interval(part.hits, part.rows)
        axis.plot(
            [low, part.hits / part.rows, high], [row] * 3, "o-", color=colour, markersize=4, markevery=[1]
        )
        place = axis.get_yaxis_transform()
        axis.text(
            -0.03,
            row,
            short(part.name, 32),
            transform=place,
            ha="right",
            va="center",
            size=8,
            color=INK,
            **LITERAL,
        )
    axis.set(yticks=[], ylim=(min(count, len(parts)) - 0.4, -0.6))
    axis.xaxis.set_major_formatter(PercentFormatter(1, 0))
    axis.locator_params("x", steps=[1, 2, 5, 10])
    label(axis, "coverage")
    return figure


def plot_modes(evidence: Evidence) -> Figure:
    """The residuals in the direction where they look most like two heaps, beside the model's own."""
    seen, drawn = deepest_valley(evidence)
    figure, (axis,) = panels(width=WIDTH, height=HEIGHT)
    edges = np.linspace(-4, 4, 33)
    axis.stairs(
        np.histogram(seen, edges)[0] / len(seen), edges, color=BLUE, fill=True, alpha=0.65, label="test rows"
    )
    if drawn is not None:
        axis.stairs(np.histogram(drawn, edges)[0] / len(drawn), edges, color=INK, label="the model's draws")
    figure.legend(loc="upper right", ncols=2, frameon=False, fontsize=8)
    label(axis, "standardised residual", "proportion of rows")
    return figure


def _standard(values: torch.Tensor) -> torch.Tensor:
    return (values - values.mean(0)) / values.std(0).clamp(min=1e-300)


def _with_key(figure: Figure, evidence: Evidence) -> Figure:
    if len(evidence.targets) > 1:
        for place, name in enumerate(evidence.targets[:3]):
            figure.text(
                0.15 + 0.28 * place, 0.93, f"● {short(name, 16)}", color=COLOURS[place], size=9, **LITERAL
            )
    return figure
