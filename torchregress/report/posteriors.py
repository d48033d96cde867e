"""Plots of likelihood scans, posteriors and their calibration. Each returns a figure to `savefig`."""

from collections.abc import Mapping, Sequence
from itertools import combinations, cycle
from typing import Any

import numpy as np
import scipy.stats
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.mathtext import MathTextParser
from matplotlib.patches import Patch
from scipy.interpolate import interpn
from scipy.ndimage import gaussian_filter
from torch import Tensor

from torchregress._utils.conformal import require_levels
from torchregress._utils.errors import InputError
from torchregress.distributions.priors import on_cpu
from torchregress.inference.scans import ONE_SIGMA, Scan, wilks_threshold
from torchregress.report.figures import COLOURS, INK

LEVELS = (ONE_SIGMA, 0.95)
TRUTH = {"color": INK, "linewidth": 0.8, "linestyle": "--"}

BINS, KERNEL_WIDTHS = 120, (0.7, 1, 1.4, 2, 2.8, 4, 5.6, 8)
"""The widths are in bins."""

EXTREME = 0.001


def plot_scan(
    scan: Scan, row: int = 0, truth: Tensor | None = None, names: Sequence[str] | None = None
) -> Figure:
    """One observation's profile of each parameter, and the 68% and 95% contours of each pair on the grid."""
    figure, panels = _corner(len(scan.axes), truth, names)
    axes, values = [axis.cpu() for axis in scan.axes], scan.values[row].cpu()
    for i, axis in enumerate(axes):
        panels[i, i].plot(axis, scan.curve(i)[row].cpu())
        panels[i, i].hlines([wilks_threshold(level) for level in LEVELS], axis[0], axis[-1], "grey", ":")
        panels[i, i].set(ylim=(0, 10), ylabel="-2 Δ log L")
    for i, j in combinations(range(len(axes)), 2):
        profiled = values.movedim((j, i), (0, 1)).reshape(len(axes[j]), len(axes[i]), -1).amax(-1)
        rise = (2 * (values.max() - profiled)).clamp(max=1e3)
        contours = scipy.stats.chi2.ppf(LEVELS, 2)
        panels[j, i].contourf(axes[i], axes[j], rise, [0, *contours], cmap="Blues_r")
    return figure


def plot_posterior(
    draws: Tensor | Mapping[str, Tensor],
    truth: Tensor | None = None,
    names: Sequence[str] | None = None,
    *,
    labels: Sequence[str] | None = None,
    levels: Sequence[float] = LEVELS,
    limits: Sequence[tuple[float, float]] | None = None,
) -> Figure:
    r"""A corner plot: each parameter's density, and the highest-density contours of each pair.

    Args:
        draws: One observation's, (k, d), or several such sets by the names that the legend shows.
        truth: Values to mark, (d,).
        names: The parameters' names, shown as typed.
        labels: In their place, text whose dollar signs enclose mathematics, such as r"$\Omega_m$".
        levels: The proportions of the draws that the contours enclose, by default 68% and 95%.
        limits: Each parameter's range. By default it holds all but the most extreme draws.

    Examples:
        >>> draws = {"wide": torch.randn(1000, 2), "narrow": torch.randn(1000, 2) / 2}
        >>> len(plot_posterior(draws, labels=[r"$\mu$", r"$\sigma^2$"]).axes)
        3
    """
    sets = _draw_sets(draws if isinstance(draws, Mapping) else {"": draws})
    d = next(iter(sets.values())).shape[1]
    require_levels(levels)
    figure, panels = _corner(d, truth, names, labels)
    ranges = _ranges(list(sets.values()), truth) if limits is None else np.asarray(limits, float)
    if ranges.shape != (d, 2) or not (ranges[:, 0] < ranges[:, 1]).all():
        raise InputError(f"Give {d} limits, one (low, high) for each parameter, not {limits}.")
    for values, colour in zip(sets.values(), cycle(COLOURS), strict=False):
        for i in range(d):
            (axis,), density = smoothed_histogram(values[:, [i]], ranges[[i]])
            panels[i, i].plot(axis, density, color=colour, linewidth=1.4)
            panels[i, i].fill_between(axis, density, color=colour, alpha=0.12, linewidth=0)
        for i, j in combinations(range(d), 2):
            _contours(panels[j, i], values[:, [i, j]], ranges[[i, j]], levels, colour)
    for i in range(d):
        panels[i, i].set(xlim=ranges[i], ylim=(0, None), yticks=[])
        for j, panel in enumerate(panels[i, :i]):
            panel.set(ylim=ranges[i])
            panel.tick_params(labelleft=j == 0)
    if isinstance(draws, Mapping):
        handles = [Patch(color=colour, alpha=0.6) for _, colour in zip(sets, cycle(COLOURS), strict=False)]
        figure.legend(handles, [_text(name) for name in sets], loc="upper right", frameon=False)
    return figure


def smoothed_histogram(values: np.ndarray, limits: np.ndarray) -> tuple[list[np.ndarray], np.ndarray]:
    """The bins' centres along each axis, and the density of draws (k, 1 or 2) within `limits`, (1 or 2, 2).

    The kernel's width is that with which half of the draws best predict the others, so that thin modes stay
    thin. It is reflected at the draws' extremes, so that a density does not fade towards a prior's wall.
    """
    spans = np.stack([values.min(0), values.max(0)], 1).clip(limits[:, :1], limits[:, 1:])
    spans = np.where(spans[:, :1] < spans[:, 1:], spans, limits)
    (first, edges), (second, _) = (np.histogramdd(values[half::2], BINS, spans.tolist()) for half in (0, 1))

    def held_out(width: float) -> float:
        return (second * np.log(gaussian_filter(first, width) + 0.1 / first.size)).sum()

    counts = gaussian_filter(first + second, max(KERNEL_WIDTHS, key=held_out))
    cell = np.prod([edge[1] - edge[0] for edge in edges])
    return [(edge[1:] + edge[:-1]) / 2 for edge in edges], counts / (len(values) * cell)


def _contours(
    panel: Axes, values: np.ndarray, limits: np.ndarray, levels: Sequence[float], colour: str
) -> None:
    axes, density = smoothed_histogram(values, limits)
    # The draws set the heights, since smoothing spreads the density's own mass.
    at_draws = interpn(axes, density, values, bounds_error=False, fill_value=None)
    heights = np.unique(np.quantile(at_draws, 1 - np.array(levels)).clip(min=1e-6 * density.max()))
    for height in heights[heights < density.max()]:
        panel.contourf(*axes, density.T, [height, np.inf], colors=colour, alpha=0.22)
        panel.contour(*axes, density.T, [height], colors=colour, linewidths=1)


def _draw_sets(draws: Mapping[str, Tensor]) -> dict[str, np.ndarray]:
    sets = {str(name): on_cpu(values).numpy(force=True) for name, values in draws.items()}
    shapes = [values.shape for values in sets.values()]
    if len({shape[1:] for shape in shapes}) != 1 or len(shapes[0]) != 2 or min(shapes)[0] < 2:
        raise InputError(
            f"Give one observation's draws, (k, d), such as draws[:, 0], not {', '.join(map(str, shapes))}."
        )
    if not all(np.isfinite(values).all() for values in sets.values()):
        raise InputError("Some draws are NaN or infinite. Leave them out.")
    return sets


def _ranges(sets: list[np.ndarray], truth: Tensor | None) -> np.ndarray:
    ends = [np.quantile(values, [EXTREME, 1 - EXTREME], axis=0) for values in sets]
    shown = np.vstack([*ends, *([] if truth is None else [on_cpu(truth).numpy(force=True).ravel()])])
    low, high = shown.min(0), shown.max(0)
    margin = np.where(high > low, 0.08 * (high - low), 1)
    return np.stack([low - margin, high + margin], 1)


def plot_ranks(
    ranks: Mapping[str, Tensor], n_posterior_samples: int, names: Sequence[str] | None = None
) -> Figure:
    """Histograms of each method's SBC ranks, (N, d), with the 99% band of an exact posterior.

    A ∪ means posteriors that are too narrow, a ∩ too wide, and a slope a bias.
    """
    n, d = next(iter(ranks.values())).shape
    count = n_posterior_samples + 1
    edges = np.linspace(0, count, min(max(n // 20, 2), 10, count) + 1).astype(int)
    widths = np.diff(edges) / count
    low, high = scipy.stats.binom.interval(0.99, n, widths) / (n * widths)
    figure = Figure((3.4 * d, 3), layout="constrained")
    for i, (panel, name) in enumerate(
        zip(figure.subplots(1, d, squeeze=False)[0], axis_labels(names, d), strict=True)
    ):
        panel.stairs(high, edges, baseline=low, fill=True, color="0.9")
        for method, values in ranks.items():
            heights = np.histogram(values[:, i].numpy(force=True), edges)[0] / (n * widths)
            panel.stairs(heights, edges, baseline=None, label=_text(method))
        panel.set(xlabel=f"rank of the true {name}", ylabel="count / expected")
    figure.axes[0].legend(fontsize="x-small")
    return figure


def plot_tarp(results: Mapping[str, Mapping[str, Any]]) -> Figure:
    """Each method's `tarp_coverage` against its level, with the band that holds 99% of exact posteriors."""
    figure = Figure((4, 4), layout="constrained")
    panel, ends = figure.subplots(), np.array([0.0, 1.0])
    bound = max(result["tarp_error_bound"] for result in results.values())
    panel.fill_between(ends, ends - bound, ends + bound, color="0.9")
    for method, result in results.items():
        panel.plot(result["alpha"].cpu(), result["coverage"].cpu(), label=_text(method))
    panel.set(xlim=(0, 1), ylim=(0, 1), xlabel="credibility", ylabel="coverage")
    panel.legend(fontsize="x-small")
    return figure


def _corner(
    d: int, truth: Tensor | None, names: Sequence[str] | None, labels: Sequence[str] | None = None
) -> tuple[Figure, np.ndarray]:
    if truth is not None and on_cpu(truth).numel() != d:
        raise InputError(f"Give {d} true values, one for each parameter, not {on_cpu(truth).numel()}.")
    figure = Figure((1 + 2.4 * d, 0.6 + 2.4 * d), layout="constrained")
    panels, labels = figure.subplots(d, d, sharex="col", squeeze=False), axis_labels(names, d, labels)
    for panel in panels.flat:
        panel.locator_params(nbins=4)
        panel.tick_params(direction="in")
    for i, j in combinations(range(d), 2):
        panels[i, j].remove()
        panels[j, i].set(ylabel=labels[j] if i == 0 else "")
    for i, label in enumerate(labels):
        panels[-1, i].set(xlabel=label)
    for i, value in enumerate([] if truth is None else torch.as_tensor(truth).reshape(d).tolist()):
        for panel in panels[i:, i]:
            panel.axvline(value, **TRUTH)
        for panel in panels[i, :i]:
            panel.axhline(value, **TRUTH)
    return figure, panels


def axis_labels(names: Sequence[str] | None, d: int, labels: Sequence[str] | None = None) -> list[str]:
    """What Matplotlib is to show for `d` parameters: mathematical `labels`, or else the names as typed."""
    for kind, given in (("names", names), ("labels", labels)):
        if given is not None and len(given) != d:
            raise InputError(f"Give {d} {kind}, one for each parameter, not {len(given)}.")
    if labels is None:
        return [_text(name) for name in names or [f"θ[{i}]" for i in range(d)]]
    for label in labels:
        try:
            # Otherwise the error would wait until the figure is drawn.
            MathTextParser("path").parse(label)
        except ValueError as error:
            raise InputError(f"Matplotlib cannot typeset the label {label!r}. {error}") from None
    return list(labels)


def _text(name: str) -> str:
    # Matplotlib would read what lies between dollar signs as a formula.
    return name.replace("$", r"\$")
