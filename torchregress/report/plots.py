"""The report's plots, as figures that owe nothing to pyplot's global state.

Those of the checklist map `Evidence` to a figure, and show at most three targets.
"""

import base64
import io
import math
import warnings
from collections.abc import Sequence
from typing import Any

import matplotlib
import numpy as np
import pandas as pd
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter
from numpy.typing import ArrayLike
from scipy import stats
from scipy.ndimage import gaussian_filter
from torch import Tensor

from torchregress import metrics
from torchregress._utils.errors import InputError
from torchregress.regions.base import Region
from torchregress.report.checks import reliability_curve, slices
from torchregress.report.evidence import Evidence
from torchregress.report.findings import LEVEL
from torchregress.report.pathologies import deepest_valley

INK, GREY, BLUE, RED = "#1f2937", "#9aa3af", "#2563c9", "#c8372d"
COLOURS = (BLUE, "#d97b06", "#0f8f78", "#8b4bbf", "#c2417a", "#5b6675")
LITERAL: dict[str, Any] = {"parse_math": False, "usetex": False}
"""Text properties under which a user's `$x$` is shown as typed."""

WIDTH, HEIGHT, DOTS = 4.6, 2.7, 400
BAND: dict[str, Any] = {"color": GREY, "alpha": 0.25, "linewidth": 0}

GRID, REGION_DRAWS = 64, 2500
PLOTTED = 6
BAND_WIDTH = 0.08
"""How wide a single value is drawn in a panel, as a proportion of it."""


def panels(
    count: int = 1, *, width: float = 3.2, height: float = 2.5, left: float = 0.65
) -> tuple[Figure, list[Axes]]:
    """A figure of `count` axes, three to a row. Each takes `width` by `height` inches with its margins.

    The margins are fixed, since a layout engine would draw everything twice.

    Examples:
        >>> figure, axes = panels(4)
        >>> len(axes)
        4
    """
    across = min(count, 3)
    wide, tall = across * width, math.ceil(count / across) * height
    figure, axes = Figure((wide, tall)), []
    for row, column in (divmod(index, across) for index in range(count)):
        corner = (column * width + left) / wide, 1 - ((row + 1) * height - 0.5) / tall
        axis = figure.add_axes((*corner, (width - left - 0.15) / wide, (height - 0.8) / tall))
        axis.spines[["top", "right"]].set_visible(False)
        axis.spines[["left", "bottom"]].set_color(GREY)
        axis.tick_params(color=GREY, labelcolor=INK, labelsize=8, length=3)
        for scale in (axis.xaxis, axis.yaxis):
            scale.set_major_locator(MaxNLocator(4, steps=[1, 2, 2.5, 5, 10]))
            scale.get_offset_text().set_fontsize(8)
        axes.append(axis)
    return figure, axes


def label(axis: Axes, x: str = "", y: str = "", title: str = "") -> None:
    """Name the axes, with any text shown as typed."""
    axis.set_xlabel(short(x), color=INK, size=9, **LITERAL)
    axis.set_ylabel(short(y, 28), color=INK, size=9, **LITERAL)
    # A fixed height spares matplotlib from measuring every tick to place the title.
    axis.set_title(short(title), color=INK, size=9, y=1, **LITERAL)


def short(text: object, limit: int = 40) -> str:
    """One line of at most `limit` printable characters, which keeps both ends.

    Examples:
        >>> short("a very long name", 9)
        'a ve…name'
    """
    line = "".join(char if char.isprintable() else " " for char in str(text))
    return line if len(line) <= limit else f"{line[: (limit - 1) // 2]}…{line[-((limit - 1) // 2) :]}"


def embed(figure: Figure) -> str:
    """The figure as an SVG data URI, for the `src` of an image, where no script can run."""
    buffer = io.BytesIO()
    with (
        matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "torchregress"}),
        warnings.catch_warnings(),
    ):
        # The browser draws the text, with fonts that matplotlib may lack.
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(buffer, format="svg", metadata={"Date": None, "Creator": None})
    return "data:image/svg+xml;base64," + base64.b64encode(buffer.getvalue()).decode()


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


def plot_regions(
    region: Region,
    y: Tensor,
    targets: Sequence[str],
    upper: Tensor | None = None,
    whole: bool = False,
    point_masses: bool = False,
) -> Figure:
    """Each row's region and its observed target, which is red where it lies outside.

    One target gives a bar for each row, in pieces where the region has several. Two give a panel for each
    row. More give the region's shadow on the first two, from uniform draws.

    Args:
        region: The regions of a few rows.
        y: Their targets, (n, d). For censored rows, the lower ends.
        targets: The targets' names.
        upper: The upper ends of censored rows, (n, 1).
        whole: Whether the regions hold only whole numbers.
        point_masses: Whether they may hold single values, which a panel then shows as bands.
    """
    if y.shape[1] == 1:
        return _bars(
            region, y[:, 0].double(), (y if upper is None else upper)[:, 0].double(), targets[0], whole
        )
    figure, axes = panels(len(y), height=2.8, left=0.8)
    inside = region.contains(y)
    low, high = _frame(*region.bounds(), y)
    low, high = low - int(whole), high + int(whole)
    if point_masses:
        low, high = low - BAND_WIDTH * (high - low), high + BAND_WIDTH * (high - low)
    draw = _outlines if y.shape[1] == 2 else _shadows
    draw(axes, region, low, high, whole, point_masses)
    for row, axis in enumerate(axes):
        axis.plot(*y[row, :2], "o" if inside[row] else "X", color=INK if inside[row] else RED, markersize=6)
        across, up = torch.stack([low[row, :2], high[row, :2]], 1).tolist()
        axis.set(xlim=across, ylim=up)
        label(axis, targets[0], targets[1], "covered" if inside[row] else "missed")
    return figure


def _frame(lower: Tensor, upper: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """Limits that show each row's target and whatever is finite of its region."""
    low = lower.where(lower.isfinite(), y).minimum(y)
    high = upper.where(upper.isfinite(), y).maximum(y)
    margin = 0.06 * (high - low).where(high > low, y.abs() + 1)
    return low - margin, high + margin


def _outlines(axes: list[Axes], region: Region, low: Tensor, high: Tensor, whole: bool, masses: bool) -> None:
    steps = torch.linspace(0, 1, GRID).to(low)
    points = low + torch.cartesian_prod(steps, steps)[:, None] * (high - low)
    asked = points.round() if whole else points
    if masses and region.log_volume().isfinite().all():
        asked = _snapped(points, _draws(region)[0], BAND_WIDTH / 2 * (high - low))
    inside = region.contains(asked).view(GRID, GRID, -1)
    points = points.view(GRID, GRID, -1, 2)
    for row, axis in enumerate(axes):
        _fill(axis, points[:, :, row].unbind(-1), gaussian_filter(inside[..., row].double(), 0.8), 0.5)


def _shadows(axes: list[Axes], region: Region, low: Tensor, high: Tensor, whole: bool, masses: bool) -> None:
    if not region.log_volume().isfinite().all():
        return
    draws, noise = _draws(region)
    if whole:
        draws = draws + noise
    elif masses:
        tied = torch.stack([torch.isin(each, _repeated(each)) for each in draws.unbind(-1)], -1)
        draws = draws + (BAND_WIDTH * (high - low) * noise).where(tied, 0)
    for row, axis in enumerate(axes):
        limits = torch.stack([low[row, :2], high[row, :2]], 1).tolist()
        counts, edges = np.histogramdd(draws[:, row, :2].numpy(), GRID, limits)
        density = gaussian_filter(counts, 2)
        centres = np.meshgrid(*((each[1:] + each[:-1]) / 2 for each in edges), indexing="ij")
        _fill(axis, centres, density, 0.25 * (density * counts).sum() / REGION_DRAWS)


def _draws(region: Region) -> tuple[Tensor, Tensor]:
    """Uniform draws from the regions, (m, n, d), and as much noise between -1/2 and 1/2."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        draws = region.sample(REGION_DRAWS)
        return draws, torch.rand_like(draws) - 0.5


def _repeated(draws: Tensor) -> Tensor:
    """The point masses among one target's draws, (m, n)."""
    values, counts = draws.unique(return_counts=True)
    return values[counts > 0.01 * len(draws)]


def _snapped(points: Tensor, draws: Tensor, reach: Tensor) -> Tensor:
    """Points (k, n, d), each moved on to a point mass within `reach`, (n, d), which a grid would miss."""
    points = points.clone()
    for target, column in enumerate(points.unbind(-1)):
        values = _repeated(draws[..., target]).to(points)
        if len(values):
            distance, nearest = (column[..., None] - values).abs().min(-1)
            column.copy_(values[nearest].where(distance <= reach[:, target], column))
    return points


def _fill(axis: Axes, grid: Sequence[ArrayLike], height: np.ndarray, level: float) -> None:
    if height.max() > level:
        filled = axis.contourf(*grid, height, [level, np.inf], colors=[(BLUE, 0.25)])
        filled.set(edgecolor=BLUE, linewidth=1, antialiased=True)


def _bars(region: Region, lower: Tensor, upper: Tensor, name: str, whole: bool) -> Figure:
    figure, (axis,) = panels(width=9.6, height=3, left=0.8)
    starts, ends = (each[..., 0].double() for each in region.pieces()[1:])
    starts, ends = starts - 0.4 * whole, ends + 0.4 * whole
    seen = lower.where(lower.isfinite(), upper)
    known = torch.cat([starts.flatten(), ends.flatten(), seen])
    low, high = _frame(known[known.isfinite()].min(), known[known.isfinite()].max(), seen[0])
    # Sorted by the prediction: sorting by the target would make any model look biased at both ends.
    place = torch.cat(region.bounds(), 1).double().clamp(low, high).sum(1).argsort().argsort() + 1
    across, bottoms, tops = (each.flatten() for each in (place[:, None].expand_as(starts), starts, ends))
    width, single = min(14, 400 / len(seen)), bottoms == tops
    axis.vlines(across, bottoms.clamp(low, high), tops.clamp(low, high), BLUE, alpha=0.35, linewidth=width)
    # A piece that is one value, such as a point mass, has no length to draw.
    axis.plot(across[single], bottoms[single], "_", color=BLUE, markersize=width, markeredgewidth=2)
    inside = ((starts <= upper[:, None]) & (lower[:, None] <= ends)).any(1)
    for marker, kind in (
        ("o", lower == upper),
        ("^", (lower < upper) & lower.isfinite()),
        ("v", lower.isinf()),
    ):
        for colour, rows in ((INK, kind & inside), (RED, kind & ~inside)):
            axis.plot(place[rows], seen[rows], marker, color=colour, markersize=4.5)
    axis.set(xticks=[], ylim=(float(low), float(high)))
    label(axis, "test rows, in the order of their regions", name)
    return figure


def plot_summary(summary: pd.DataFrame) -> Figure:
    """A panel for each of the first six columns of `summarise`, with bars of one standard error."""
    names, index = summary.columns.unique(0)[:PLOTTED], summary.index.to_frame()
    figure, axes = panels(len(names), width=2.6, height=1 + 0.19 * len(summary), left=0.15)
    # Only the first panel of each row carries the labels, in a margin added on the left.
    wide, tall = figure.get_size_inches()
    margin = 2.8
    figure.set_size_inches(wide + margin, tall)
    colours = [COLOURS[code % len(COLOURS)] for code in index.iloc[:, 0].factorize()[0]]
    for panel, (axis, name) in enumerate(zip(axes, names, strict=True)):
        left, bottom, width, height = axis.get_position().bounds
        axis.set_position(
            ((left * wide + margin) / (wide + margin), bottom, width * wide / (wide + margin), height)
        )
        mean, error, places = summary[name]["mean"], summary[name]["sem"], range(len(summary))
        axis.hlines(places, 0, 1, color=GREY, alpha=0.25, linewidth=0.6, transform=axis.get_yaxis_transform())
        axis.hlines(places, mean - error, mean + error, colors=colours)
        axis.scatter(mean, places, s=16, c=colours)
        axis.set_ylim(len(summary) - 0.4, -0.6)
        axis.set_yticks([])
        if panel % 3 == 0:
            axis.set_yticks(
                places, [short(" · ".join(row), 44) for row in index.to_numpy()], color=INK, **LITERAL
            )
        label(axis, title=name)
    return figure
