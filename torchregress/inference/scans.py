"""Likelihood scans: best fits, profiles and intervals."""

import math
import warnings
from collections.abc import Callable, Sequence
from functools import cached_property
from statistics import NormalDist

import torch
from torch import Tensor

from torchregress._utils import sampling
from torchregress._utils.errors import InputError, unknown
from torchregress._utils.sampling import resample
from torchregress.calibration.base import conformal_quantile
from torchregress.distributions.priors import Prior, on_cpu
from torchregress.inference.climbing import climb, curvature
from torchregress.inference.grids import Grid, posterior_log_weights

ONE_SIGMA = math.erf(0.5**0.5)
PAIRS_AT_ONCE = 2**16
NODES = 64


def wilks_threshold(coverage: float) -> float:
    """The quantile of χ² with one degree of freedom: 1 for one sigma, 3.84 for 95%."""
    if not 0 < coverage < 1:
        raise InputError(f"coverage must lie strictly between 0 and 1, not {coverage!r}.")
    return NormalDist().inv_cdf((1 + coverage) / 2) ** 2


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
        for _ in range(8):
            middle = (inner + outer) / 2
            inside = self.statistic(parameter, middle, nuisance) <= threshold
            inner, outer = middle.where(inside, inner), outer.where(inside, middle)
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
        """In a scan of simulations, the share of intervals that hold the true parameters `theta`, (n, d)."""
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
        corners, widths = resample(cells, self.log_weights, torch.rand(self.n, count)).chunk(2, -1)
        return corners + widths * torch.rand_like(widths)

    def _truth(self, theta: Tensor, parameter: int) -> Tensor:
        if (theta := on_cpu(theta)).shape != (shape := (self.n, len(self.axes))):
            raise InputError(f"The true parameters must have shape {shape}, not {tuple(theta.shape)}.")
        return theta[:, parameter]

    def _evaluate(self, theta: Tensor) -> Tensor:
        return torch.cat([self.log_likelihood(part) for part in theta.split(max(1, PAIRS_AT_ONCE // self.n))])

    def _climb(
        self, function: Callable[[Tensor], Tensor], start: Tensor, free: Tensor
    ) -> tuple[Tensor, Tensor]:
        return climb(function, start, free * self.grid.steps / 2, self.grid.low, self.grid.high)

    def _only(self, parameter: int) -> Tensor:
        return torch.arange(len(self.axes)) == parameter

    @cached_property
    def _maximum(self) -> tuple[Tensor, Tensor]:
        return self._climb(
            self._evaluate, self.grid.points[self._flat.argmax(0)], torch.ones_like(self.grid.steps)
        )

    def _peak(self, parameter: int, nuisance: str) -> tuple[Tensor, Tensor]:
        """Where the parameter's reduced log-likelihood is highest, and its value there."""
        if nuisance not in (known := ("profile", "marginal")):
            raise unknown("treatment of nuisance parameters", nuisance, known)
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
        bends, directions = torch.linalg.eigh(-16 * curvature(self._evaluate, centre, axes / 4))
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
