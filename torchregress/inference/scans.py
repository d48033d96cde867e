"""Likelihood scans on a grid of parameters: best fits, profiles, intervals and the grid's posterior."""

import math
import warnings
from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import combinations
from statistics import NormalDist

import torch
from torch import Tensor

from torchregress._utils import sampling
from torchregress._utils.batches import chunks
from torchregress._utils.errors import InputError, check_coverage, require_known
from torchregress._utils.numerics import bisect, pattern_search
from torchregress.calibration.base import conformal_quantile
from torchregress.distributions.priors import Prior, on_cpu

ONE_SIGMA = math.erf(0.5**0.5)
MOST_POINTS = 10**6
PAIRS_AT_ONCE = 2**16
NODES = 64
HALVINGS, ROUNDS = 8, 10
"""How far an interval's end, and a maximum, are refined off the grid."""


def wilks_threshold(coverage: float) -> float:
    """The quantile of χ² with one degree of freedom: 1 for one sigma, 3.84 for 95%."""
    check_coverage(coverage)
    return NormalDist().inv_cdf((1 + coverage) / 2) ** 2


def posterior_log_weights(
    log_ratio: Tensor, *, log_prior: Tensor | None = None, log_reference: Tensor | None = None, dim: int = -1
) -> Tensor:
    """log softmax(log_ratio + log_prior - log_reference) along `dim`: the posterior of some candidates.

    Args:
        log_ratio: Each candidate's log-likelihood up to a constant, (K,) or (N, K). Divide contrastive scores
            by their temperature first.
        log_prior: The candidates' prior log-density, which broadcasts to `log_ratio`.
        log_reference: Likewise, the log-density from which the candidates were drawn.

    Examples:
        >>> posterior_log_weights(torch.tensor([1.0, 3.0]).log()).exp()
        tensor([0.2500, 0.7500])
    """
    total = torch.zeros_like(log_ratio)
    terms = {"log_ratio": (1, log_ratio), "log_prior": (1, log_prior), "log_reference": (-1, log_reference)}
    for name, (sign, term) in terms.items():
        if term is None:
            continue
        if not term.isfinite().all():
            raise InputError(f"{name} has values that are not finite. Leave those candidates out.")
        if term.ndim > total.ndim or any(
            a not in (1, b) for a, b in zip(term.shape[::-1], total.shape[::-1], strict=False)
        ):
            raise InputError(
                f"{name} of shape {tuple(term.shape)} does not broadcast to {tuple(total.shape)}."
            )
        total = total + sign * term
    return total.log_softmax(dim)


def product(axes: Sequence[Tensor]) -> Tensor:
    """Every combination of the axes' values, the first the slowest: (points, d)."""
    return torch.cartesian_prod(*axes).view(-1, len(axes))


class Grid:
    """Points with a cell around each. Cells meet halfway between points, so those at the ends are halved.

    Args:
        axes: Ascending values of each parameter. The default spans the prior with up to 31 on each axis.

    Attributes:
        points, corners, widths: Each point, and its cell's lower corner and size, (points, d).
        low, high, steps: The grid's corners and mean spacings, (d,).
    """

    def __init__(self, prior: Prior, axes: Sequence[Tensor] | None = None) -> None:
        if prior.working_d != prior.d:
            raise InputError("A grid cannot cover a simplex. Summarise the posterior's draws instead.")
        draws = prior.points(2**15).double()
        if axes is None:
            ends = draws.quantile(draws.new_tensor([1e-4, 1 - 1e-4]), 0)
            count = min(max(int(20_000 ** (1 / prior.d)), 2), 31)
            axes = [torch.linspace(low, high, count, dtype=torch.float64) for low, high in ends.T]
        self.axes = [on_cpu(axis) for axis in axes]
        if len(axes) != prior.d or any(
            a.ndim != 1 or len(a) < 2 or not (a.diff() > 0).all() for a in self.axes
        ):
            raise InputError(
                f"Give {prior.d} axes, one for each parameter, of at least two ascending values."
            )
        self.shape = torch.Size(map(len, self.axes))
        if self.shape.numel() > MOST_POINTS:
            raise InputError(
                f"A grid of {self.shape.numel():,} points is too large. Give the nuisance parameters two or "
                "three values each, since profiling refines them, or summarise the posterior's draws."
            )
        edges = [torch.cat([axis[:1], (axis[1:] + axis[:-1]) / 2, axis[-1:]]) for axis in self.axes]
        self.points, self.corners = product(self.axes), product([edge[:-1] for edge in edges])
        self.widths = product([edge.diff() for edge in edges])
        self.low, self.high = self.points[0], self.points[-1]
        self.steps = (self.high - self.low) / (draws.new_tensor(self.shape) - 1)
        # At its centre a cell is inside the support even where the grid ends on an open bound.
        self.log_prior = prior.log_prob(self.corners + self.widths / 2)
        if not self.log_prior.isfinite().all():
            raise InputError("The grid leaves the prior's support, where nothing was simulated. Narrow it.")
        self.log_mass = self.log_prior + self.widths.log().sum(-1)

    def along(self, values: Tensor, parameter: int) -> Tensor:
        """Values of the points, (points, ...), as (the parameter's axis, all other axes, ...)."""
        shaped = values.unflatten(0, self.shape).movedim(parameter, 0)
        return shaped.reshape(self.shape[parameter], -1, *values.shape[1:])

    def median(self, mass: Tensor, parameter: int) -> Tensor:
        """A parameter's median, (n,), if each cell's mass, (points, n), is spread evenly within it."""
        mass = self.along(mass, parameter).sum(1)
        widths = self.along(self.widths, parameter)[:, 0, parameter]
        below = ((0.5 - mass.cumsum(0) + mass) / mass.clamp(min=1e-300)).clamp(0, 1)
        return self.low[parameter] + widths @ below


class Scan:
    """The log-likelihoods of n observations on a grid of parameters.

    For one parameter t, q(t) = -2 log [L(t) / max L], where L(t) is the likelihood maximised over the other
    parameters (`nuisance="profile"`) or averaged over their prior (`nuisance="marginal"`).

    Args:
        log_likelihood: Maps parameters (k, n or 1, d) to values (k, n).

    Attributes:
        axes: Each parameter's grid values.
        values: The log-likelihoods, (n, *grid).

    Examples:
        >>> prior = Prior(torch.distributions.Uniform(-3.0, 3.0))
        >>> scan = Scan(lambda theta: -(theta[..., 0] - 0.25).square() / 2, prior, n=1)
        >>> [round(value.item(), 2) for value in (scan.best, *scan.interval(0))]
        [0.25, -0.75, 1.25]
    """

    def __init__(
        self,
        log_likelihood: Callable[[Tensor], Tensor],
        prior: Prior,
        n: int,
        axes: Sequence[Tensor] | None = None,
    ) -> None:
        self.log_likelihood = log_likelihood
        self.prior = prior
        self.n = n
        self.grid = Grid(prior, axes)
        self._flat = self._evaluate(self.grid.points[:, None])
        self.axes, self.values = self.grid.axes, self._flat.T.unflatten(1, self.grid.shape)
        self._peaks: dict[int, tuple[Tensor, Tensor]] = {}
        self._curves: dict[tuple[int, str], Tensor] = {}

    @cached_property
    def best(self) -> Tensor:
        """The maximum-likelihood parameters, refined off the grid, (n, d). Warns of those on its edge."""
        if (edge := self.on_edge).any():
            warnings.warn(
                f"The maximum lies on the grid's edge for {edge.any(1).sum()} of {self.n} observations, in "
                f"parameters {edge.any(0).nonzero()[:, 0].tolist()}. "
                "Widen the grid, and the prior if it ends there.",
                stacklevel=3,
            )
        return self._maximum[0]

    @property
    def on_edge(self) -> Tensor:
        """Whether each coordinate of the maximum lies on the grid's edge, (n, d)."""
        best, slack = self._maximum[0], 0.01 * self.grid.steps
        return (best <= self.grid.low + slack) | (best >= self.grid.high - slack)

    def statistic(self, parameter: int, values: Tensor, nuisance: str = "profile") -> Tensor:
        """q at some values of the parameter, on the grid or off it: (..., n) to (..., n)."""
        top = self._peak(parameter, nuisance)[1]
        values = on_cpu(values)
        values = values.expand(*values.shape[:-1], self.n)
        reduced = [self._reduce(parameter, each, nuisance) for each in values.reshape(-1, self.n)]
        return (2 * (top - torch.stack(reduced))).clamp(min=0).view(values.shape)

    def curve(self, parameter: int, nuisance: str = "profile") -> Tensor:
        """q along the parameter's axis, (n, axis)."""
        return (2 * (self._peak(parameter, nuisance)[1] - self._along(parameter, nuisance))).clamp(min=0).T

    def interval(
        self,
        parameter: int,
        coverage: float = ONE_SIGMA,
        nuisance: str = "profile",
        threshold: float | None = None,
    ) -> tuple[Tensor, Tensor]:
        """The ends, each (n,), of the hull of the values t in the grid's range with q(t) ≤ threshold.

        The threshold is Wilks's for `coverage`, unless you give one from `calibrated_threshold`.
        """
        threshold = wilks_threshold(coverage) if threshold is None else threshold
        peak, axis = self._peak(parameter, nuisance)[0], self.axes[parameter]
        held = axis.where(self.curve(parameter, nuisance) <= threshold, peak[:, None])
        inner = torch.stack([held.amin(1).minimum(peak), held.amax(1).maximum(peak)])
        beyond = torch.stack(
            [torch.searchsorted(axis, inner[0]) - 1, torch.searchsorted(axis, inner[1], right=True)]
        )
        outer = axis[beyond.clamp(0, len(axis) - 1)]
        inner, outer = bisect(
            lambda values: self.statistic(parameter, values, nuisance) <= threshold, inner, outer, HALVINGS
        )
        lower, upper = (inner + outer) / 2
        return lower, upper

    def coverage(
        self,
        theta: Tensor,
        parameter: int,
        coverage: float = ONE_SIGMA,
        nuisance: str = "profile",
        threshold: float | None = None,
    ) -> float:
        """In a scan of simulations, the proportion of intervals that hold the true `theta`, (n, d)."""
        lower, upper = self.interval(parameter, coverage, nuisance, threshold)
        truth = self._truth(theta, parameter)
        return ((lower <= truth) & (truth <= upper)).double().mean().item()

    def calibrated_threshold(
        self, theta: Tensor, parameter: int, coverage: float = ONE_SIGMA, nuisance: str = "profile"
    ) -> float:
        """In a scan of fresh simulations, the threshold that gives `coverage` on average over their `theta`.

        It holds however poor the learned likelihood is, and where Wilks's theorem fails, as near a bound.
        """
        scores = self.statistic(parameter, self._truth(theta, parameter), nuisance)
        return conformal_quantile(scores, 1 - coverage).item()

    @cached_property
    def log_weights(self) -> Tensor:
        """The log of each cell's posterior mass, (points, n)."""
        return posterior_log_weights(
            self._flat.clamp(min=-1e300), log_prior=self.grid.log_mass[:, None], dim=0
        )

    @property
    def median(self) -> Tensor:
        """Each parameter's posterior median on the grid, (n, d)."""
        return torch.stack([self.grid.median(self.log_weights.exp(), i) for i in range(len(self.axes))], 1)

    def sample(self, count: int) -> Tensor:
        """Draws of the posterior on the grid, spread evenly within their cells, (count, n, d)."""
        cells = torch.cat([self.grid.corners, self.grid.widths], -1)[:, None].expand(-1, self.n, -1)
        corners, widths = sampling.resample(cells, self.log_weights, torch.rand(self.n, count)).chunk(2, -1)
        return corners + widths * torch.rand_like(widths)

    def _truth(self, theta: Tensor, parameter: int) -> Tensor:
        if (theta := on_cpu(theta)).shape != (shape := (self.n, len(self.axes))):
            raise InputError(f"The true parameters must have shape {shape}, not {tuple(theta.shape)}.")
        return theta[:, parameter]

    def _evaluate(self, theta: Tensor) -> Tensor:
        return torch.cat(
            [self.log_likelihood(theta[part]) for part in chunks(len(theta), PAIRS_AT_ONCE // self.n)]
        )

    def _climb(
        self, function: Callable[[Tensor], Tensor], start: Tensor, free: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Refine maxima, (n, d), in the `free` coordinates, by a pattern search with a Newton step."""
        if not free.any():
            return start, function(start[None])[0]
        steps = self.grid.steps / 2
        axes = steps.diag()[free]

        def newton(gains: Tensor) -> Tensor:
            gradient, hessian = _quadratic(gains, len(axes))
            return torch.linalg.solve_ex(-hessian, gradient).result.nan_to_num(0, 0, 0) @ axes

        # The stencil shrinks once the maximum lies inside it.
        moves, low, high = _stencil(axes, start), self.grid.low, self.grid.high
        return pattern_search(function, start, moves, low, high, ROUNDS, leap=newton, reach=0.99 * steps)

    def _only(self, parameter: int) -> Tensor:
        return torch.arange(len(self.axes)) == parameter

    @cached_property
    def _maximum(self) -> tuple[Tensor, Tensor]:
        return self._climb(
            self._evaluate, self.grid.points[self._flat.argmax(0)], torch.ones(self.prior.d, dtype=torch.bool)
        )

    def _peak(self, parameter: int, nuisance: str) -> tuple[Tensor, Tensor]:
        """Where the parameter's reduced log-likelihood is highest, and its value there."""
        require_known("treatment of nuisance parameters", [nuisance], ("profile", "marginal"))
        if parameter not in range(len(self.axes)):
            raise InputError(f"parameter must be an index from 0 to {len(self.axes) - 1}, not {parameter!r}.")
        if nuisance == "profile":
            return self._maximum[0][:, parameter], self._maximum[1]
        if parameter not in self._peaks:
            highest = self._along(parameter, nuisance).argmax(0)
            best, top = self._climb(
                lambda points: torch.stack(
                    [self._reduce(parameter, each[:, parameter], nuisance) for each in points]
                ),
                self.grid.along(self.grid.points, parameter)[highest, 0],
                self._only(parameter),
            )
            self._peaks[parameter] = best[:, parameter], top
        return self._peaks[parameter]

    def _along(self, parameter: int, nuisance: str) -> Tensor:
        """log L(t) on the parameter's axis, (axis, n)."""
        if (key := (parameter, nuisance)) not in self._curves:
            pairs = zip(self.axes[parameter], self.grid.along(self._flat, parameter), strict=True)
            self._curves[key] = torch.stack(
                [self._reduce(parameter, t.expand(self.n), nuisance, cut) for t, cut in pairs]
            )
        return self._curves[key]

    def _reduce(self, parameter: int, value: Tensor, nuisance: str, cut: Tensor | None = None) -> Tensor:
        """log L(t) for one t in each row, given or not the `cut` through the other axes at that t."""
        fixed = self._only(parameter)
        points = value[:, None].where(fixed, self.grid.along(self.grid.points, parameter)[0, :, None])
        cut = self._evaluate(points) if cut is None else cut
        best, top = self._climb(
            self._evaluate, points.take_along_dim(cut.argmax(0)[None, :, None], 0)[0], ~fixed
        )
        return top if nuisance == "profile" or fixed.all() else self._average(parameter, points, cut, best)

    def _average(self, parameter: int, points: Tensor, cut: Tensor, best: Tensor) -> Tensor:
        """Integrate over the other axes, adding Gaussian nodes at the peak, which the grid may miss."""
        grid, fixed = self.grid, self._only(parameter)
        steps, free = grid.steps[~fixed], len(fixed) - 1
        axes = grid.steps.diag()[~fixed]
        centre = best.where(fixed, best.clamp(grid.low + grid.steps / 3, grid.high - grid.steps / 3))
        bends, directions = torch.linalg.eigh(-16 * _curvature(self._evaluate, centre, axes / 4))
        widths = 1.3 * bends.clamp(min=0.25).rsqrt()
        noise = sampling.normal(NODES * free, free).to(best)[:, None]
        nodes = best + torch.einsum("nij,knj->kni", directions, noise * widths) @ axes

        def log_crowding(at: Tensor) -> Tensor:
            """How many Gaussian nodes to expect in a mean cell there."""
            white = torch.einsum("nij,kni->knj", directions, (at - best)[..., ~fixed] / steps) / widths
            return math.log(len(noise)) - (white.square() / 2 + (widths * (2 * math.pi) ** 0.5).log()).sum(-1)

        nearest = (best[:, parameter, None] - self.axes[parameter]).abs().argmin(1)
        log_mass = grid.along(grid.log_mass, parameter)[nearest].T
        middle = grid.along(grid.corners + grid.widths / 2, parameter)[nearest, 0]
        # The prior is read in t's own cell, where `log_mass` gives its total over the other axes.
        cell = grid.along(grid.widths, parameter)[nearest, 0, parameter].log() + steps.log().sum()
        inside = nodes.clamp(grid.low, grid.high)
        node_mass = (self.prior.log_prob(middle.where(fixed, nodes)) + cell).where(
            (inside == nodes).all(-1), -math.inf
        )
        terms = torch.cat([cut + log_mass, self._evaluate(inside) + node_mass])
        shared = torch.nn.functional.softplus(log_crowding(torch.cat([points, nodes])))
        return (terms - shared).logsumexp(0) - log_mass.logsumexp(0)


def _curvature(function: Callable[[Tensor], Tensor], centre: Tensor, axes: Tensor) -> Tensor:
    """The Hessian at `centre`, (..., d), by differences along `axes`, (free, d), and in their units."""
    return _quadratic(function(centre + _stencil(axes, centre)) - function(centre[None]), len(axes))[1]


def _stencil(axes: Tensor, centre: Tensor) -> Tensor:
    half = torch.stack([*axes, *(a + b for a, b in combinations(axes, 2))])
    return torch.cat([half, -half]).view(-1, *[1] * (centre.ndim - 1), centre.shape[-1])


def _quadratic(rises: Tensor, free: int) -> tuple[Tensor, Tensor]:
    """The gradient and Hessian of the quadratic through the stencil."""
    forward, backward = rises.nan_to_num(0, 0, 0).movedim(0, -1).chunk(2, -1)
    gradient, bend = (forward - backward)[..., :free] / 2, forward + backward
    rows, columns = torch.triu_indices(free, free, 1, device=rises.device)
    hessian = bend[..., :free].diag_embed()
    hessian[..., rows, columns] = hessian[..., columns, rows] = (
        bend[..., free:] - bend[..., rows] - bend[..., columns]
    ) / 2
    return gradient, hessian
