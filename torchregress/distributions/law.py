"""The predictive distribution that scores, calibrators and metrics see."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Distribution, constraints

from torchregress._utils.batches import chunks
from torchregress._utils.conformal import require_levels
from torchregress._utils.errors import InputError
from torchregress._utils.numerics import pattern_search
from torchregress.distributions import tails
from torchregress.distributions.roots import invert_cdf

if TYPE_CHECKING:
    from torchregress.distributions.scaling import TargetScaler

EVALUATIONS = 2**15
"""How many points a distribution is asked about at once, where its rows can be taken in blocks."""

INTERVAL_POINTS = 8
"""How many points stand for one target's interval in a joint density."""


class Law(Distribution):
    """The distributions of `d` targets in `n` rows: batch shape (n,), event shape (d,).

    `log_prob` is joint and maps (..., n, d) to (..., n). `cdf` and `icdf` act on each target's marginal,
    and map (..., n, d), or what broadcasts to it, to (..., n, d). `mean` and `variance` are (n, d).
    Values of any float dtype are accepted.

    A subclass defines `log_prob`, `sample`, `points` and `__getitem__`. The rest is then read off its points,
    unless it has a closed form. Given `cdf` alone, `icdf` finds its roots.

    Attributes:
        low, high: The ends of each target's support, as floats or (d,).
        discrete: Whether the targets are whole numbers.
        sliceable: Whether `law[rows]` works.
        stratified: Whether `points` are spread more evenly than random draws, so that fewer suffice.
        costly: Whether each density takes a network's pass, so that sets are measured with fewer points.
        bulk: How many times the usual memory a point takes, so that blocks are that much smaller.
        resolution: How many points stand in for a missing closed form.
    """

    kind: ClassVar[str] = "distribution"

    low: Tensor | float = -math.inf
    high: Tensor | float = math.inf
    discrete: bool = False
    sliceable: bool = True
    stratified: bool = True
    costly: bool = False
    bulk: int = 1
    resolution: int = 1024

    def __init__(self, n: int, d: int) -> None:
        super().__init__(torch.Size([n]), torch.Size([d]), validate_args=False)

    @property
    def arg_constraints(self) -> dict:
        return {}

    @property
    def support(self) -> constraints.Constraint:
        low, high = (torch.as_tensor(end, dtype=torch.float64) for end in (self.low, self.high))
        if self.discrete:
            return constraints.independent(constraints.integer_interval(low, high), 1)
        if high.isfinite().any():
            return constraints.independent(constraints.interval(low, high), 1)
        if low.isfinite().any():
            return constraints.independent(constraints.greater_than_eq(low), 1)
        return constraints.real_vector

    def ends(self, like: Tensor) -> tuple[Tensor, Tensor]:
        """`low` and `high` as tensors, with the type and the device of `like`."""
        low, high = (
            torch.as_tensor(end, dtype=like.dtype, device=like.device) for end in (self.low, self.high)
        )
        return low, high

    @property
    def has_point_masses(self) -> bool:
        """Whether values other than whole numbers and `low` can have a probability of their own."""
        return False

    def expand(self, batch_shape: Any, _instance: Any = None) -> Distribution:
        return Expanded(self, batch_shape)

    def entropy(self) -> Tensor:
        """-E log p(Y), (n,), estimated from quasi-random draws."""
        blocks = self.blocks(self.resolution)
        return torch.cat([-part.log_prob(part.points(self.resolution)).mean(0) for _, part in blocks])

    def __getitem__(self, rows: slice | Tensor) -> Self:
        """The distribution of some rows, so that costly work can go in pieces."""
        raise NotImplementedError

    def point(self, kind: str = "mean") -> Tensor:
        """The "mean", "median" or "mode", (n, d). An undefined mean gives way to the median."""
        if kind == "median":
            return self.quantile([0.5])[:, 0]
        if kind == "mode":
            return self.mode
        mean = self.mean
        return mean if mean.isfinite().all() else mean.where(mean.isfinite(), self.point("median"))

    def quantile(self, levels: Sequence[float]) -> Tensor:
        """Each target's quantiles, (n, levels, d)."""
        require_levels(levels)
        return self.icdf(torch.tensor(levels, dtype=torch.float64)[:, None, None]).transpose(0, 1)

    def tail_mean(self, levels: Sequence[float]) -> Tensor:
        """Each target's mean beyond a quantile: the expected shortfall, or tail value at risk.

        At level α it is Q(α) + E (Y - Q(α))₊ / (1 - α), which is the mean of the quantiles above α. For a
        density that is E[Y | Y > Q(α)]. It is infinite where the distribution has no mean.

        Returns:
            Shape (n, levels, d).

        Examples:
            >>> from torchregress.distributions import as_law
            >>> normal = as_law(torch.distributions.Normal(torch.zeros(1), 1))
            >>> round(normal.tail_mean([0.975]).item(), 3)
            2.338
        """
        require_levels(levels)
        parts = (part for _, part in self.blocks(tails.NODES))
        return torch.cat([torch.stack([tails.tail_mean(part, each) for each in levels], 1) for part in parts])

    def density(self, grid: Sequence[float] | Tensor) -> Tensor:
        """Each target's marginal density on an ascending grid, (n, points, d).

        A point's value is the mean over its cell, which reaches halfway to its neighbours. So no narrow peak
        or point mass slips through, and the trapezoidal rule gives exactly the probability within the grid.

        Examples:
            >>> from torchregress.distributions import as_law
            >>> uniform = as_law(torch.distributions.Uniform(torch.zeros(1), 2.0))
            >>> uniform.density([0, 1, 2, 3]).flatten().tolist()
            [0.5, 0.5, 0.25, 0.0]
        """
        points = torch.as_tensor(grid, dtype=torch.float64)
        if points.ndim != 1 or len(points) < 2 or not (points.isfinite().all() and (points.diff() > 0).all()):
            raise InputError("A grid is two or more finite numbers in ascending order.")
        edges = torch.cat([points[:1], (points[1:] + points[:-1]) / 2, points[-1:]])[:, None, None]
        parts = (
            torch.cat([part.cdf_below(edges[:1]), part.cdf(edges[1:])]) for _, part in self.blocks(len(edges))
        )
        masses = torch.cat([each.double().diff(dim=0) for each in parts], 1).relu()
        return (masses / edges.diff(dim=0).to(masses)).transpose(0, 1)

    def transformed(self, scaler: "TargetScaler") -> "Law":
        """The distribution of `scaler.decode(Y)`: this one in the user's units and float64."""
        # The wrapper is a subclass of this class.
        from torchregress.distributions.wrappers import Transformed

        return Transformed(self, scaler)

    def points(self, count: int) -> Tensor:
        """Equally weighted quasi-random draws, (count, n, d), that depend on neither batch nor seed."""
        raise NotImplementedError

    def blocks(self, per_row: int) -> Iterator[tuple[slice, Self]]:
        """Runs of rows, with their distributions, short enough for `per_row` points of each at once."""
        n, step = self.batch_shape[0], max(1, EVALUATIONS // max(1, per_row * self.bulk))
        if n <= step or not self.sliceable:
            yield slice(None), self
        else:
            yield from ((rows, self[rows]) for rows in chunks(n, step))

    def expect(self, function: Callable[[Tensor], Tensor]) -> Tensor:
        """E f(Yⱼ), (n, d), for a function that acts on each entry of (..., d) and treats all rows alike."""
        return self._from_points(lambda points: function(points).mean(0))

    def expect_between(self, function: Callable[[Tensor], Tensor], lower: Tensor, upper: Tensor) -> Tensor:
        """E f(Yⱼ) 1{lowerⱼ < Yⱼ < upperⱼ}, (n, d), for ends of shape (d,)."""
        # Not through `expect`, since a subclass's quadrature needs a smooth function.
        return self._from_points(lambda y: function(y).where((lower < y) & (y < upper), 0).mean(0))

    def log_prob_between(self, lower: Tensor, upper: Tensor) -> Tensor:
        """log P(lower < Y ≤ upper), (..., n), with the density in place of each interval that is one point.

        This default serves one target.
        """
        if self.event_shape[0] > 1:
            raise NotImplementedError(
                f"{type(self).__name__} needs its own log_prob_between for several targets."
            )
        mass = (self.cdf(upper) - self.cdf(lower)).clamp(min=1e-30).log()[..., 0]
        return mass.where((lower < upper)[..., 0], self.log_prob(lower))

    @property
    def mean(self) -> Tensor:
        return self.expect(lambda y: y)

    @property
    def variance(self) -> Tensor:
        return self._from_points(lambda points: points.var(0))

    @property
    def covariance(self) -> Tensor:
        """Shape (n, d, d)."""
        if self.event_shape[0] == 1:
            return self.variance[..., None]
        return self._from_points(covariance)

    @property
    def mode(self) -> Tensor:
        """The point of highest joint density, (n, d), found by climbing from the best of many points."""
        return torch.cat([_mode(part) for _, part in self.blocks(256)])

    def peaks(self) -> Tensor | None:
        """Points near the local modes, (count, n, d), if known. Searches then overlook no narrow mode."""
        return None

    @property
    def exact_cdf(self) -> bool:
        """Whether `cdf` is a formula, rather than a count of points."""
        return type(self).cdf is not Law.cdf

    @property
    def exact_intervals(self) -> bool:
        """Whether `log_prob_between` has a formula. For several targets the marginal CDFs give none."""
        joint = self.event_shape[0] == 1 or type(self).log_prob_between is not Law.log_prob_between
        return self.exact_cdf and joint

    def cdf(self, value: Tensor) -> Tensor:
        return self._by_blocks(
            value, self.resolution, lambda law, y: _empirical_cdf(law.points(law.resolution), y)
        )

    def log_survival(self, value: Tensor) -> Tensor:
        """log P(Y > value) for each target, in float64. Override it to stay accurate far into the tail."""
        return (-self.cdf(value).double().clamp(max=1)).log1p()

    def cdf_below(self, value: Tensor) -> Tensor:
        """P(Y < value), which falls short of `cdf` by the probability of the value itself."""
        value = self.broadcast(value)
        if self.discrete:
            return self.cdf(value.ceil() - 1)
        # The number just below, so that even a point mass that is not declared is left out.
        value = value.double()
        return self.cdf(value.nextafter(value.new_tensor(-math.inf))).masked_fill(value <= self.low, 0)

    def icdf(self, value: Tensor) -> Tensor:
        if self.exact_cdf:
            return self._by_blocks(value, 1, invert_cdf)
        return self._by_blocks(value, self.resolution, _order_statistic)

    def guess(self, level: Tensor) -> tuple[Tensor, Tensor]:
        """Where the search for quantiles (..., n, d) starts, and roughly their slope against Φ⁻¹(level)."""
        mean, scale = self.mean.nan_to_num(0, 0, 0), self.stddev.nan_to_num(1, 1)
        return mean + scale * torch.special.ndtri(level).to(mean), scale

    def broadcast(self, value: Any) -> Tensor:
        """A value, expanded to (..., n, d)."""
        value = value if isinstance(value, Tensor) else torch.as_tensor(value, dtype=torch.float64)
        shape = self.batch_shape + self.event_shape
        return value if value.shape[-2:] == shape else value.expand(np.broadcast_shapes(value.shape, shape))

    def _from_points(self, summary: Callable[[Tensor], Tensor]) -> Tensor:
        return torch.cat([summary(part.points(self.resolution)) for _, part in self.blocks(self.resolution)])

    def _by_blocks(self, value: Tensor, cost: int, work: Callable[[Self, Tensor], Tensor]) -> Tensor:
        value = self.broadcast(value)
        blocks = self.blocks(max(cost, value.shape[:-2].numel()))
        each = [work(part, value[..., rows, :]) for rows, part in blocks]
        return torch.cat(each, -2) if len(each) > 1 else each[0]


class Expanded(Distribution):
    """Independent copies of the distributions of `n` rows, with a batch shape that (n,) broadcasts to.

    Args:
        base: A distribution with batch shape (n,).
        batch_shape: The new batch shape.

    Examples:
        >>> Expanded(torch.distributions.Normal(torch.zeros(3), 1), (2, 3)).sample((5,)).shape
        torch.Size([5, 2, 3])
    """

    def __init__(self, base: Distribution, batch_shape: Any) -> None:
        batch_shape = torch.Size(batch_shape)
        if not batch_shape or base.batch_shape[0] not in (1, batch_shape[-1]):
            raise InputError(f"Batch shape {tuple(base.batch_shape)} cannot expand to {tuple(batch_shape)}.")
        self.base = base
        self._copies = batch_shape if base.batch_shape[0] == 1 else batch_shape[:-1]
        super().__init__(batch_shape, base.event_shape, validate_args=False)

    @property
    def arg_constraints(self) -> dict:
        return {}

    @property
    def support(self) -> constraints.Constraint | None:
        return self.base.support

    @property
    def mean(self) -> Tensor:
        return self.base.mean.expand(self._extended_shape())

    @property
    def variance(self) -> Tensor:
        return self.base.variance.expand(self._extended_shape())

    def expand(self, batch_shape: Any, _instance: Any = None) -> Distribution:
        return Expanded(self.base, batch_shape)

    def entropy(self) -> Tensor:
        return self.base.entropy().expand(self.batch_shape)

    def sample(self, sample_shape: Any = ()) -> Tensor:
        return self.base.sample((*sample_shape, *self._copies)).reshape(self._extended_shape(sample_shape))

    def rsample(self, sample_shape: Any = ()) -> Tensor:
        return self.base.rsample((*sample_shape, *self._copies)).reshape(self._extended_shape(sample_shape))

    def log_prob(self, value: Tensor) -> Tensor:
        return self._by_copy("log_prob", value)

    def cdf(self, value: Tensor) -> Tensor:
        return self._by_copy("cdf", value)

    def icdf(self, value: Tensor) -> Tensor:
        return self._by_copy("icdf", value)

    def _by_copy(self, method: str, value: Tensor) -> Tensor:
        value = torch.as_tensor(value)
        value = value.expand(torch.broadcast_shapes(value.shape, self._extended_shape()))
        if self.base.batch_shape[0] > 1:
            return getattr(self.base, method)(value)
        rows = value.ndim - len(self.event_shape)
        return getattr(self.base, method)(value.unsqueeze(rows)).squeeze(rows)


@cache
def gauss_hermite() -> tuple[Tensor, Tensor]:
    """Nodes and weights for a standard normal mean. They reach the far tails, which carry that of exp(z)."""
    nodes, weights = np.polynomial.hermite_e.hermegauss(20)
    with torch.inference_mode(False):
        return torch.tensor(nodes), torch.tensor(weights / weights.sum())


@cache
def gauss_legendre() -> tuple[Tensor, Tensor]:
    """Nodes and weights for an integral from 0 to 1."""
    nodes, weights = np.polynomial.legendre.leggauss(32)
    with torch.inference_mode(False):
        return torch.tensor((nodes + 1) / 2), torch.tensor(weights / 2)


def covariance(points: Tensor) -> Tensor:
    """Each row's covariance, (n, d, d), from its points, (count, n, d)."""
    centred = points - points.mean(0)
    return torch.einsum("sni,snj->nij", centred, centred) / (len(points) - 1)


def _empirical_cdf(points: Tensor, value: Tensor) -> Tensor:
    ordered = points.permute(1, 2, 0).contiguous().sort().values
    flat = value.to(points).reshape(value.shape[:-2].numel(), *points.shape[1:]).permute(1, 2, 0)
    below = torch.searchsorted(ordered, flat.contiguous(), right=True)
    return below.permute(2, 0, 1).reshape(value.shape).to(points) / len(points)


def _order_statistic(law: Law, level: Tensor) -> Tensor:
    ordered = law.points(law.resolution).sort(0).values
    rank = level.to(ordered).reshape(level.shape[:-2].numel(), *ordered.shape[1:]) * len(ordered)
    rank = (rank.ceil() - 1 if law.discrete else rank - 0.5).clamp(0, len(ordered) - 1)
    low, high = ordered.gather(0, rank.floor().long()), ordered.gather(0, rank.ceil().long())
    return low.lerp(high, rank.frac()).reshape(level.shape)


def _mode(law: Law) -> Tensor:
    """A pattern search, which needs no gradient and copes with whole numbers and the ends of the support."""
    points, peaks = law.points(256), law.peaks()
    d, rows = points.shape[-1], torch.arange(points.shape[1], device=points.device)
    tried = points if peaks is None else torch.cat([points, peaks.to(points)])
    best = tried[law.log_prob(tried).argmax(0), rows]
    # Differences of points follow the distribution's correlations, which steps along the axes do not.
    moves = torch.cat(
        [points[: 2 * d] - points[2 * d : 4 * d], points.std(0) * torch.eye(d).to(points)[:, None]]
    )
    low, high = law.ends(points)
    moves = torch.cat([moves, -moves]) / 4
    return pattern_search(law.log_prob, best, moves, low, high, 24 + 8 * d, whole=law.discrete)[0]
