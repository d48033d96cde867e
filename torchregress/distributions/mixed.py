"""Distributions that are partly discrete and partly continuous."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchregress._utils import sampling
from torchregress.distributions.law import INTERVAL_POINTS, Law
from torchregress.distributions.point_masses import PointMasses, at
from torchregress.distributions.scaling import TargetScaler
from torchregress.distributions.wrappers import Transformed, WrappedLaw


class WithPointMasses(Transformed):
    """The distribution of targets whose latent values follow `base`, in the user's units.

    `log_prob` is the log of a probability at a point mass, and the log-density elsewhere. With several
    targets it is the probability of those that lie on point masses times the density of the others.

    Args:
        base: The distribution of the latent values.
        scaler: The map from those to the targets, between the point masses.
        masses: The point masses.

    Examples:
        >>> from torchregress.distributions import as_law
        >>> y, scaler = torch.tensor([0.0, 0.0, 1.0, 2.0]).double()[:, None], TargetScaler(1)
        >>> masses = PointMasses.fit(y, [y.new_zeros(1)], scaler)
        >>> law = WithPointMasses(as_law(torch.distributions.Normal(torch.zeros(1), 1)), scaler, masses)
        >>> round(law.log_prob(y[:1]).exp().item(), 3), law.icdf(torch.tensor(0.3)).item()
        (0.5, 0.0)
    """

    affine = False
    has_point_masses = True

    def __init__(self, base: Law, scaler: TargetScaler, masses: PointMasses) -> None:
        self.masses = masses
        super().__init__(base, scaler)
        self.arguments = scaler, masses

    def forward(self, y: Tensor) -> Tensor:
        y = y.to(self.scaler.centre)
        return self.masses.latent.close(y.expand(*y.shape[:-1], len(self.scaler.centre)), self.scaler)

    @property
    def mode(self) -> Tensor:
        """The most probable value, where a point mass competes with intervals one step wide."""
        return self.masses.cells.close(Dequantised(self).mode)

    def expect(self, function: Callable[[Tensor], Tensor]) -> Tensor:
        if not self.exact_cdf:
            return super().expect(function)
        line, typical = self.masses.latent, function(self._typical)
        # Measured from a typical value, so that the parts' probabilities need not add up to the last digit.
        values = (function(line.values.T) - typical).where(line.values.T.isfinite(), 0)
        ends = torch.stack([line.lower.T, line.upper.T])[:, :, None]
        below, above = self._latent_cdf(ends)
        total = typical + (values[:, None] * (above - below)).sum(0)
        starts = pad(line.upper[:, :-1], (1, 0), value=-math.inf)
        for start, end in zip(starts.T, line.lower.T, strict=True):
            if (start < end).any():
                part = self.base.expect_between(lambda z: function(self.forward(z)) - typical, start, end)
                total = total + part.where(start < end, 0)
        return total

    def log_prob(self, value: Tensor) -> Tensor:
        value = self.broadcast(value).to(self.scaler.centre)
        tied = self.masses.tied(value)
        slope = self.scaler.log_slope(self.scaler.encode(value)).nan_to_num(posinf=0).masked_fill(tied, 0)
        latent = self._by_blocks(value, 1, WithPointMasses._latent_log_prob)[..., 0]
        ruled_out = ~self.masses.possible(value) | ~value.isfinite()
        return (latent - slope.sum(-1)).masked_fill(ruled_out.any(-1), -math.inf)

    def cdf(self, value: Tensor) -> Tensor:
        value = self.broadcast(value).to(self.scaler.centre)
        return self._within_range(value, self._latent_cdf(self.masses.interval(value, self.scaler)[1]))

    def cdf_below(self, value: Tensor) -> Tensor:
        value = self.broadcast(value).to(self.scaler.centre)
        return self._within_range(value, self._latent_cdf(self.masses.interval(value, self.scaler)[0]))

    def impute(self, y: Tensor, level: Tensor) -> Tensor:
        """Latent values for the targets, (n, d), at the quantile `level` of those that could give each."""
        lower, upper = self.masses.interval(y, self.scaler)
        below, above = self._latent_cdf(torch.stack([lower, upper]))
        return self.base.icdf(below.lerp(above, level).clamp(1e-6, 1 - 1e-6)).double().clamp(lower, upper)

    def _latent_cdf(self, z: Tensor) -> Tensor:
        z = self.broadcast(z)
        return self.base.cdf(z).double().masked_fill(z.isposinf(), 1).masked_fill(z.isneginf(), 0)

    def _latent_log_prob(self, value: Tensor) -> Tensor:
        if self.base.exact_intervals:
            lower, upper = self.masses.interval(value, self.scaler)
            # Beyond float32's range a point would look like an open end.
            point = lower.clamp(-1e15, 1e15)
            return self.base.log_prob_between(
                lower.where(lower < upper, point), upper.where(lower < upper, point)
            )[..., None]
        # Without formulas the density was fitted to dequantised targets, whose noise then integrates it well.
        levels = sampling.latin(INTERVAL_POINTS, value.shape[-1]).to(value)
        levels = levels.view(INTERVAL_POINTS, *(value.ndim - 1) * [1], -1)
        z, log_noise = self.masses.dequantise(value, levels, self.scaler)
        each = self.base.log_prob(z) - log_noise.sum(-1)
        return (each.logsumexp(0) - math.log(INTERVAL_POINTS))[..., None]


class Dequantised(WrappedLaw):
    """A distribution with each point mass spread evenly over its cell, so that it has a density everywhere.

    Regions are made and measured on this line, and then closed again by `regions.wrappers.Collapsed`.

    Args:
        base: The distribution with its point masses.
        bounded: Whether the support stops at `masses.ends`.
    """

    base: WithPointMasses

    def __init__(self, base: WithPointMasses, bounded: bool = False) -> None:
        self.masses = base.masses
        super().__init__(base, bounded)
        self.low, self.high = -math.inf, math.inf
        if bounded:
            self.low, self.high = (self.masses.in_cells(self.masses.ends[end], end) for end in (0, 1))
        if self.event_shape[0] > 1:
            self.costly, self.bulk = True, self.bulk * INTERVAL_POINTS

    def forward(self, y: Tensor) -> Tensor:
        return self.masses.in_cells(y)

    def log_prob(self, value: Tensor) -> Tensor:
        y = self.masses.cells.close(self.broadcast(value).to(self.masses.step))
        return self.base.log_prob(y) - (self.masses.tied(y) * self.masses.step.log()).sum(-1)

    def cdf(self, value: Tensor) -> Tensor:
        value, cells = self.broadcast(value).to(self.masses.step), self.masses.cells
        j, tied = cells.locate(value)
        along = ((value - at(cells.lower, j)) / self.masses.step).where(tied, 1)
        y = cells.close(value)
        return self.base.cdf_below(y).lerp(self.base.cdf(y), along)

    def icdf(self, value: Tensor) -> Tensor:
        y = self.base.icdf(value)
        below, above = self.base.cdf_below(y), self.base.cdf(y)
        return self.masses.in_cells(y, ((value.to(y) - below) / (above - below)).nan_to_num(0.5).clamp(0, 1))

    def sample(self, sample_shape: Any = ()) -> Tensor:
        y = self.base.sample(sample_shape)
        return self.masses.in_cells(y, torch.rand_like(y))

    def points(self, count: int) -> Tensor:
        y, d = self.base.points(count), self.event_shape[0]
        # The base's points use the sequence's first d + 2 coordinates.
        return self.masses.in_cells(y, sampling.uniform(count, 2 * d + 2)[:, None, -d:].to(y))

    def peaks(self) -> Tensor | None:
        peaks = super().peaks()
        if self.event_shape[0] > 1:
            return peaks
        centres = self.broadcast(self.forward(self.masses.cells.values.T[:-1])[:, None])
        return centres if peaks is None else torch.cat([peaks, centres])
