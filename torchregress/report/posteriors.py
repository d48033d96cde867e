"""Plots of likelihood scans, posteriors and their calibration. Each returns a figure to `savefig`."""

from collections.abc import Mapping, Sequence
from itertools import combinations
from typing import Any

import numpy as np
import scipy.stats
import torch
from matplotlib.figure import Figure
from torch import Tensor

from torchregress._utils.errors import InputError
from torchregress.inference.scans import ONE_SIGMA, Scan, wilks_threshold

LEVELS = (ONE_SIGMA, 0.95)
TRUTH = {"color": "tab:red", "linewidth": 1}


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


def plot_posterior(draws: Tensor, truth: Tensor | None = None, names: Sequence[str] | None = None) -> Figure:
    """The histograms of each parameter and each pair, from one observation's draws, (k, d)."""
    if draws.ndim != 2:
        raise InputError(
            f"Give one observation's draws, (k, d), such as draws[:, 0], not {tuple(draws.shape)}."
        )
    figure, panels = _corner(draws.shape[1], truth, names)
    columns = draws.numpy(force=True).T
    for i, column in enumerate(columns):
        panels[i, i].hist(column, 40, density=True)
        panels[i, i].set(yticks=[])
    for i, j in combinations(range(len(columns)), 2):
        panels[j, i].hist2d(columns[i], columns[j], 40, cmap="Blues", rasterized=True)
    return figure


def plot_ranks(
    ranks: Mapping[str, Tensor], n_posterior_samples: int, names: Sequence[str] | None = None
) -> Figure:
    """Histograms of each method's SBC ranks, (N, d), with the 99% band of an exact posterior.

    A ∪ means posteriors that are too narrow, a ∩ too wide, and a slope a bias.
    """
    n, d = next(iter(ranks.values())).shape
    count = n_posterior_samples + 1
    edges = np.linspace(0, count, min(max(n // 20, 2), 10, count) + 1).astype(int)
    share = np.diff(edges) / count
    low, high = scipy.stats.binom.interval(0.99, n, share) / (n * share)
    figure = Figure((3.4 * d, 3), layout="constrained")
    for i, (panel, name) in enumerate(
        zip(figure.subplots(1, d, squeeze=False)[0], _labels(names, d), strict=True)
    ):
        panel.stairs(high, edges, baseline=low, fill=True, color="0.9")
        for method, values in ranks.items():
            heights = np.histogram(values[:, i].numpy(force=True), edges)[0] / (n * share)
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


def _corner(d: int, truth: Tensor | None, names: Sequence[str] | None) -> tuple[Figure, np.ndarray]:
    figure = Figure((1 + 2.4 * d, 0.6 + 2.4 * d), layout="constrained")
    panels, labels = figure.subplots(d, d, sharex="col", squeeze=False), _labels(names, d)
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


def _labels(names: Sequence[str] | None, d: int) -> list[str]:
    if names is not None and len(names) != d:
        raise InputError(f"Give {d} names, one for each parameter, not {len(names)}.")
    return [_text(name) for name in names or [f"θ[{i}]" for i in range(d)]]


def _text(name: str) -> str:
    # Matplotlib would read what lies between dollar signs as a formula.
    return name.replace("$", r"\$")
