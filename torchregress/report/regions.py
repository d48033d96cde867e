"""Drawing prediction regions."""

from collections.abc import Sequence

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import ArrayLike
from scipy.ndimage import gaussian_filter
from torch import Tensor

from torchregress.regions.base import Region
from torchregress.report.figures import BLUE, INK, RED, label, panels

GRID, DRAWS = 64, 2500


def plot_regions(
    region: Region, y: Tensor, targets: Sequence[str], upper: Tensor | None = None, whole: bool = False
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
    """
    if y.shape[1] == 1:
        return _bars(
            region, y[:, 0].double(), (y if upper is None else upper)[:, 0].double(), targets[0], whole
        )
    figure, axes = panels(len(y), height=2.8, left=0.8)
    inside = region.contains(y)
    low, high = _frame(*region.bounds(), y)
    low, high = low - int(whole), high + int(whole)
    if y.shape[1] == 2:
        _outlines(axes, region, low, high, whole)
    else:
        _shadows(axes, region, low, high, whole)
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


def _outlines(axes: list[Axes], region: Region, low: Tensor, high: Tensor, whole: bool) -> None:
    steps = torch.linspace(0, 1, GRID).to(low)
    points = low + torch.cartesian_prod(steps, steps)[:, None] * (high - low)
    inside = region.contains(points.round() if whole else points).view(GRID, GRID, -1)
    points = points.view(GRID, GRID, -1, 2)
    for row, axis in enumerate(axes):
        _fill(axis, points[:, :, row].unbind(-1), gaussian_filter(inside[..., row].double(), 0.8), 0.5)


def _shadows(axes: list[Axes], region: Region, low: Tensor, high: Tensor, whole: bool) -> None:
    if not region.log_volume().isfinite().all():
        return
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        draws = region.sample(DRAWS)
        draws = draws + whole * (torch.rand_like(draws) - 0.5)
    for row, axis in enumerate(axes):
        limits = torch.stack([low[row, :2], high[row, :2]], 1).tolist()
        counts, edges = np.histogramdd(draws[:, row, :2].numpy(), GRID, limits)
        density = gaussian_filter(counts, 2)
        centres = np.meshgrid(*((each[1:] + each[:-1]) / 2 for each in edges), indexing="ij")
        _fill(axis, centres, density, 0.25 * (density * counts).sum() / DRAWS)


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
    place = (starts[:, 0].clamp(low, high) + ends[:, 0].clamp(low, high)).argsort().argsort() + 1
    across, bottoms, tops = (each.flatten() for each in (place[:, None].expand_as(starts), starts, ends))
    axis.vlines(
        across,
        bottoms.clamp(low, high),
        tops.clamp(low, high),
        color=BLUE,
        alpha=0.35,
        linewidth=min(14, 400 / len(seen)),
    )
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
