"""Pictures of a few rows' prediction regions, with their observed targets."""

from collections.abc import Sequence

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy.typing import ArrayLike
from scipy.ndimage import gaussian_filter
from torch import Tensor

from torchregress._utils.sampling import fixed_seed
from torchregress.regions.base import Region
from torchregress.report.figures import BLUE, INK, RED, label, panels

GRID, REGION_DRAWS = 64, 2500
BAND_WIDTH = 0.08
"""How wide a single value is drawn in a panel, as a proportion of it."""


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
    with fixed_seed(0, accelerators=False):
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
