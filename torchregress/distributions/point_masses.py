"""Point masses: values of a target, such as zero claims or a rating, that have a probability of their own.

A density cannot put probability on one value, so the model is a density on a latent line, in which each such
value is opened into an interval. The value's probability is that of its interval, as in Tobit and ordered
probit models.
"""

import math
from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.special import ndtri

from torchregress._utils.layers import Float64Buffers
from torchregress.distributions.scaling import TargetScaler

MIN_ROWS = 5
COMMON = 0.05
"""A value that this proportion of the rows share is a point mass, whatever its neighbours."""

SPIKE, SPIKE_RATIO = 0.015, 2
"""So is a rarer one that is this many times as frequent as its neighbours, which rounding cannot explain."""

MIN_STEP = 0.01
"""The least width that a point mass counts for in a volume, as a proportion of the values' spread."""


def find_point_masses(y: Tensor, blocks: Tensor | None = None) -> Tensor:
    """The values on which a density would collapse.

    Once the commonest values are point masses, the density is fitted to the other rows, so the search is
    repeated among those.

    Args:
        y: One target, (n,).
        blocks: For rows that are not independent, each one's group or period, (n,). A value that only one
            block has says nothing of new blocks.

    Returns:
        The values in ascending order, (m,).

    Examples:
        >>> find_point_masses(torch.randn(1000).clamp(0, 1.5))
        tensor([0.0000, 1.5000])
    """
    values, index, counts = y.unique(return_inverse=True, return_counts=True)
    recurs = torch.ones_like(counts, dtype=torch.bool)
    if blocks is not None:
        recurs = torch.stack([index, blocks]).unique(dim=1)[0].bincount() > 1
    eligible = recurs & (counts >= MIN_ROWS)
    neighbours = pad(counts[1:], (0, 1)).maximum(pad(counts[:-1], (1, 0)))
    found = eligible & (counts >= SPIKE * len(y)) & (counts > SPIKE_RATIO * neighbours)
    while (more := eligible & ~found & (counts >= COMMON * counts[~found].sum())).any():
        found |= more
    # A rare event's few rows share one value, and leave a density nothing else.
    if (~found).sum() == 1:
        found |= recurs & (counts > 1)
    return values[found]


class OpenedLine(Float64Buffers):
    """A line for each target, in which each of its `m` point masses is opened into an interval.

    Stretch j is the part of the line between intervals j - 1 and j. There a value is only shifted. A stretch
    in which no target was seen has no length.

    Attributes:
        values, lower, upper: The point masses and the ends of their intervals, (d, m + 1), padded with ∞.
        shifts: What is added to a value in each stretch, (d, m + 1).
    """

    values: Tensor
    lower: Tensor
    upper: Tensor
    shifts: Tensor

    def __init__(self, d: int, m: int) -> None:
        super().__init__()
        for name in ("values", "lower", "upper"):
            self.register_buffer(name, torch.full((d, m + 1), torch.inf, dtype=torch.float64))
        self.register_buffer("shifts", torch.zeros(d, m + 1, dtype=torch.float64))

    def place(self, target: int, values: Tensor, positions: Tensor, ends: Tensor, seen: Tensor) -> None:
        """Lay out one target's intervals.

        Args:
            values: Its point masses, (m,).
            positions: Where they lie on the line before it is opened, (m,).
            ends: Intervals of the right widths, (2, m). The first stays in place, and the others follow it.
            seen: Whether any target was seen in each stretch, (m + 1,).
        """
        m = len(values)
        moves = ends[1, :-1] + seen[1:-1] * positions.diff() - ends[0, 1:]
        lower, upper = ends + pad(moves.cumsum(0), (1, 0))
        # Rounding must not leave a sliver where there is no stretch.
        lower[1:] = lower[1:].where(seen[1:-1], upper[:-1])
        self.values[target, :m], self.lower[target, :m], self.upper[target, :m] = values, lower, upper
        shifts = torch.cat([lower[:1] - positions[:1], upper - positions])
        self.shifts[target, : m + 1] = shifts.nan_to_num(0, 0, 0)

    def open(self, y: Tensor, position: Tensor) -> tuple[Tensor, Tensor]:
        """The interval of each target, (..., d), which is a single point unless it is a point mass."""
        j = search(self.values, y)
        tied = at(self.values, j) == y
        point = (position + at(self.shifts, j)).clamp(before(self.upper, j), at(self.lower, j))
        return at(self.lower, j).where(tied, point), at(self.upper, j).where(tied, point)

    def locate(self, t: Tensor) -> tuple[Tensor, Tensor]:
        """The interval or stretch j in which each point of the line lies, and whether it is the interval."""
        j = search(self.upper, t)
        return j, (t >= at(self.lower, j)) & at(self.values, j).isfinite()

    def close(self, t: Tensor, scaler: TargetScaler | None = None) -> Tensor:
        """The inverse of `open`, where `scaler` gave the positions."""
        j, tied = self.locate(t)
        y = t - at(self.shifts, j)
        y = (y if scaler is None else scaler.decode(y)).clamp(before(self.values, j), at(self.values, j))
        return at(self.values, j).where(tied, y)


class PointMasses(Float64Buffers):
    """The point masses of `d` targets, at most `m` of each.

    Attributes:
        latent: The line on which the network's density lies. Each interval is as wide as the normal scores
            of its rows, so one at an end of the training range runs to infinity, and bounds the target.
        cells: The line on which regions are measured. Each interval is one `step` wide.
        levels: The proportion of the training rows below each point mass, and up to it, (2, d, m + 1).
        noise: The factor on the noise that `dequantise` gives each, (d, m + 1).
        step: The usual distance between a target's neighbouring values, (d,).
        ends: The least and the greatest value that a region may hold, (2, d).
        line: The intercept and the slope of each target's regression on its latent value, (2, d).

    Examples:
        >>> y, scaler = torch.tensor([0.0, 0.0, 1.0, 2.0]).double()[:, None], TargetScaler(1)
        >>> masses = PointMasses.fit(y, [y.new_zeros(1)], scaler)
        >>> masses.latent.close(torch.tensor([[-3.0], [-0.1]]).double(), scaler).flatten()
        tensor([0., 0.], dtype=torch.float64)
    """

    levels: Tensor
    noise: Tensor
    step: Tensor
    ends: Tensor
    line: Tensor

    def __init__(self, d: int, m: int) -> None:
        super().__init__()
        self.latent, self.cells = OpenedLine(d, m), OpenedLine(d, m)
        self.register_buffer("levels", torch.ones(2, d, m + 1, dtype=torch.float64))
        self.register_buffer("noise", torch.ones(d, m + 1, dtype=torch.float64))
        self.register_buffer("step", torch.ones(d, dtype=torch.float64))
        self.register_buffer("ends", torch.tensor([[-torch.inf], [torch.inf]]).double().repeat(1, d))
        self.register_buffer("line", torch.zeros(2, d, dtype=torch.float64))

    @classmethod
    def fit(cls, y: Tensor, values: Sequence[Tensor], scaler: TargetScaler) -> Self:
        """Lay out each target's `values` from the training targets, (n, d), and rescale `scaler` to match."""
        masses = cls(len(values), max(map(len, values)))
        masses.line = torch.stack([scaler.centre, scaler.spread])
        for target, own in enumerate(values):
            if len(own):
                masses._fit_target(target, y, own, scaler)
        masses.ends = masses.latent.close(masses.ends, scaler)
        return masses

    def describe(self, targets: Sequence[str]) -> list[str]:
        """A line for each target that has point masses."""
        lines = []
        for name, row in zip(targets, self.latent.values, strict=True):
            values = [f"{value:.12g}" for value in row[row.isfinite()].tolist()]
            shown = values if len(values) <= 8 else [*values[:3], "...", values[-1]]
            if values:
                lines.append(f"Target {name!r} has a point mass at {', '.join(shown)}.")
        return lines

    def tied(self, y: Tensor) -> Tensor:
        """Whether each target, (..., d), is a point mass."""
        return (at(self.latent.values, search(self.latent.values, y)) == y) & y.isfinite()

    def possible(self, y: Tensor) -> Tensor:
        """Whether each target, (..., d), is a point mass or lies in a stretch that has some length."""
        j = search(self.latent.values, y)
        return self.tied(y) | (before(self.latent.upper, j) < at(self.latent.lower, j))

    def interval(self, y: Tensor, scaler: TargetScaler) -> tuple[Tensor, Tensor]:
        """The latent values that give each target: their least and their greatest, (..., d)."""
        return self.latent.open(y, scaler.encode(y))

    def dequantise(self, y: Tensor, level: Tensor, scaler: TargetScaler) -> tuple[Tensor, Tensor]:
        """Spread each point mass over its latent interval, as a piece of a standard normal.

        Args:
            y: Targets, (..., d).
            level: Uniform numbers that broadcast with them.

        Returns:
            The latent values, and the log-density of the noise, which is 0 for other targets.
        """
        lower, upper = self.interval(y, scaler)
        j, tied = search(self.latent.values, y), self.tied(y)
        below, above = (at(each, j) for each in self.levels)
        score, scale = ndtri(below + (above - below) * level.clamp(1e-6, 1 - 1e-6)), at(self.noise, j)
        offset = (lower - scale * ndtri(below)).where(lower.isfinite(), upper - scale * ndtri(above))
        log_density = -(score.square() + math.log(2 * math.pi)) / 2 - (scale * (above - below)).log()
        return (offset + scale * score).where(tied, lower), log_density.where(tied, 0)

    def in_cells(self, y: Tensor, level: Tensor | float = 0.5) -> Tensor:
        """Targets, (..., d), on the line of `cells`, each point mass `level` of the way along its own."""
        return self.cells.open(y, y)[0] + self.tied(y) * self.step * level

    def admit(self, y: Tensor, declared: Tensor) -> None:
        """Move each of `ends` that some target, (n, d), lies beyond out to the declared one, (2, d)."""
        broken = torch.stack([(y < self.ends[0]).any(0), (y > self.ends[1]).any(0)])
        self.ends = declared.to(self.ends).where(broken, self.ends)

    def _fit_target(self, target: int, y: Tensor, values: Tensor, scaler: TargetScaler) -> None:
        def positions(column: Tensor) -> Tensor:
            return scaler.encode(column[:, None].expand(-1, y.shape[1]))[:, target]

        column = y[:, target].sort().values
        n, m = len(column), len(values)
        ranks = torch.stack([torch.searchsorted(column, values, right=side) for side in (False, True)])
        self.levels[:, target, :m] = ranks.double() / n
        ends = ndtri(self.levels[:, target, :m])
        scores = ndtri((torch.arange(n).to(column) + 0.5) / n)
        seen = pad(ranks[0], (0, 1), value=n) > pad(ranks[1], (1, 0))

        others = ~torch.isin(column, values)
        if others.any():
            # The other targets lie as far from the point mass below them as their normal scores do.
            j = torch.searchsorted(values, column[others])
            anchors = positions(values)[(j - 1).clamp(min=0)]
            edges = torch.cat([ends[0, :1], ends[1]])[j]
            distance = (positions(column[others]) - anchors).abs().median()
            scaler.spread[target] *= distance / (scores[others] - edges).abs().median()
            # Noise that is wider than the neighbouring values would start components with far too long a
            # tail among them. An interval at an end has room for narrower noise.
            for outer, inner, own in ((0, 1, 0), (m, m - 1, m - 1)):
                beside = positions(column[others][j == inner])
                if not seen[outer] and len(beside.unique()) > 1:
                    ratio = beside.std() / scores[column == values[own]].std()
                    self.noise[target, own] = ratio.clamp(0.01, 1)
        self.latent.place(target, values, positions(values), ends, seen)

        distinct = column.unique()
        spread = distinct[3 * len(distinct) // 4] - distinct[len(distinct) // 4]
        step = self.step[target] = distinct.diff().median().maximum(MIN_STEP * spread)
        self.cells.place(target, values, values, torch.stack([values - step / 2, values + step / 2]), seen)

        level = torch.rand(n, 1, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
        latent = self.dequantise(y, level, scaler)[0][:, target]
        covariance = torch.stack([latent, y[:, target]]).cov()
        slope = covariance[0, 1] / covariance[0, 0]
        self.line[:, target] = torch.stack([column.mean() - slope * latent.mean(), slope])


def search(table: Tensor, x: Tensor) -> Tensor:
    """For each entry of `x`, (..., d), the first index at which its target's row of `table` is not below."""
    flat = x.reshape(-1, len(table)).T.contiguous()
    return torch.searchsorted(table, flat.to(table)).clamp(max=table.shape[1] - 1).T.reshape(x.shape)


def at(table: Tensor, index: Tensor) -> Tensor:
    """The entries of `table`, (d, m + 1), at each target's index, (..., d)."""
    return table[torch.arange(len(table), device=table.device), index]


def before(table: Tensor, index: Tensor) -> Tensor:
    """The entries before those, or -∞ before the first."""
    return at(pad(table, (1, 0), value=-torch.inf), index)
