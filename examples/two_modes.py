"""Draws the README's picture: one row's calibrated region around two modes, beside a Gaussian's."""

import sys

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from torchregress import Regressor


def simulate(x: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """An arc or a blob, by a coin's toss."""
    along, across = rng.normal(size=(2, len(x)))
    arc = np.column_stack([along - 3, 0.2 * across + 0.35 * along**2 - 0.6])
    blob = np.column_stack([3 + 0.7 * along, 0.3 * (across + along) + 0.3])
    return x + np.where(rng.random((len(x), 1)) < 0.5, arc, blob)


def main(path: str = "two_modes.png", rows: int = 6000) -> dict[str, float]:
    rng, row = np.random.default_rng(0), np.zeros((1, 2))
    x = rng.normal(size=(rows, 2))
    y, grid = (
        simulate(x, rng),
        np.stack(np.meshgrid(np.linspace(-7.5, 7.5, 600), np.linspace(-1.7, 2, 200)), -1),
    )

    figure, areas, keys = Figure(figsize=(8, 2.6), layout="constrained"), {}, []
    axes = figure.subplots()
    axes.scatter(*simulate(row.repeat(1500, 0), rng).T, s=3, color="0.35", linewidths=0, zorder=3)
    for method, colour in (("multivariate_gaussian", "#d9822b"), ("sls", "#1f6fb2")):
        region = Regressor(method).fit(x, y).predict_region(row)
        inside, areas[method] = region.contains(grid[:, :, None])[..., 0], region.log_volume().exp().item()
        axes.contourf(*grid.transpose(2, 0, 1), inside, [0.5, 1.5], colors=colour, alpha=0.15)
        axes.contour(*grid.transpose(2, 0, 1), inside, [0.5], colors=colour)
        keys.append(Line2D([], [], color=colour, label=f"{method}: area {areas[method]:.1f}"))
    axes.set(xlabel="target 1", ylabel="target 2", xlim=(-7.5, 7.5), ylim=(-1.7, 2))
    figure.legend(
        handles=keys,
        loc="outside upper center",
        ncols=2,
        frameon=False,
        title="Calibrated 90% regions of one row",
    )
    figure.savefig(path, dpi=120)
    return areas


if __name__ == "__main__":
    print(main(*sys.argv[1:2]))
