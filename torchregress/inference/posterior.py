"""The posteriors of a batch of observations."""

import math
import warnings
from collections.abc import Callable, Sequence
from functools import cached_property

import torch
from torch import Tensor
from torch.distributions import Distribution

from torchregress._utils.batches import chunks
from torchregress._utils.conformal import require_levels
from torchregress._utils.errors import InputError, check_coverage
from torchregress._utils.numerics import pattern_search
from torchregress._utils.sampling import choose, resample
from torchregress.distributions.law import Law
from torchregress.distributions.priors import Prior, on_cpu
from torchregress.inference.proposals import Design
from torchregress.inference.samplers import LogLikelihood, Sampler
from torchregress.inference.scans import Scan

PARTICLES_AT_ONCE = 2**16
LEAST_ACCEPTANCE = 0.01
FLOOR_POINTS = 1024
SUMMARY_POINTS, LEAST_EFFECTIVE = 2**12, 500
"""A density is summarised by this many quasi-random points, if their weights leave them worth this many."""

TAIL_STEPS = 50
MODE_STARTS, MODE_ROUNDS = 1024, 40
POINTS = {2**12: 0.4, 2**15: 0.08}
"""Numbers of points, each with the least mass that counting them measures to about 1%."""


class Posterior(Distribution):
    """p(θ | x) = p(θ) L(θ; x) / Z(x) for n observations: batch shape (n,), event shape (d,).

    Z and the draws come from tempered sequential Monte Carlo, which runs once, when first needed. It
    works on the CPU. Draws, densities and moments are returned on the prior's device, in its dtype.

    Args:
        prior: The prior.
        log_likelihood: log L up to a function of x, in the prior's working coordinates.
        n: The number of observations.
        particles: The sampler's particles for each observation. The default is 2000, and grows
            beyond five parameters. A mode far narrower than the others may need more.

    Attributes:
        acceptance: The proportion of each observation's proposals that the last `sample` accepted, (n,).

    Examples:
        >>> prior = Prior(torch.distributions.Uniform(0.0, 1.0))
        >>> posterior = Posterior(prior, lambda theta, rows: theta.log().sum(-1), n=1, particles=10_000)
        >>> round(posterior.log_prob(torch.tensor([[0.8]])).exp().item(), 1)
        1.6
    """

    def __init__(
        self, prior: Prior, log_likelihood: LogLikelihood, n: int, particles: int | None = None
    ) -> None:
        super().__init__(torch.Size([n]), torch.Size([prior.d]), validate_args=False)
        particles = min(400 * max(prior.d, 5), 6000) if particles is None else particles
        if particles < 16:
            raise InputError(f"The sampler needs at least 16 particles, not {particles}.")
        start = prior.points(particles + particles % 2)
        self.prior, self.start, self.dtype = prior, prior.encode(start), start.dtype
        self.sampler = Sampler(prior.working_log_prob, log_likelihood)
        self.rows = torch.arange(n)
        self.acceptance = self.start.new_full((n,), math.nan)
        self._annealed: dict[int, Tensor] = {}

    @property
    def arg_constraints(self) -> dict:
        return {}

    @torch.no_grad()
    def log_likelihood(self, theta: Tensor, rows: Tensor | None = None) -> Tensor:
        """log L up to a function of x: (..., n or 1, d) to (..., n), or the same for some `rows`."""
        theta, rows = on_cpu(theta), self.rows if rows is None else rows
        theta = theta[None] if theta.ndim == 1 else theta
        if theta.ndim < 2 or theta.shape[-1] != self.prior.d or theta.shape[-2] not in (1, len(rows)):
            raise InputError(
                f"Parameters of shape {tuple(theta.shape)} do not fit (..., {len(rows)}, {self.prior.d})."
            )
        z = self.prior.encode(theta.reshape(-1, *theta.shape[-2:]))
        values = (
            self.sampler.log_likelihood(z.nan_to_num(0, 0, 0), rows)
            .to(z)
            .where(z.isfinite().all(-1), -math.inf)
        )
        return values.view(*theta.shape[:-2], len(rows))

    def log_prob(self, value: Tensor) -> Tensor:
        """The normalised log-density, -inf outside the prior's support: (..., n, d) to (..., n)."""
        values = self.log_likelihood(value) - self.log_normaliser
        log_prior = self.prior.log_prob(on_cpu(value))
        return self._like_prior((values + log_prior).nan_to_num(-math.inf, -math.inf, -math.inf))

    @property
    def mean(self) -> Tensor:
        """(n, d). Like the other summaries, it depends on neither the batch nor torch's generator."""
        return self._summarise(lambda theta, weights: (weights * theta).sum(0))

    @property
    def variance(self) -> Tensor:
        return self._summarise(
            lambda theta, weights: (weights * (theta - (weights * theta).sum(0)).square()).sum(0)
        )

    @property
    def mode(self) -> Tensor:
        """The parameters of highest joint density, (n, d), by climbing from the best of many points."""
        modes = [self._climb(rows) for rows in self._blocks(self.rows, SUMMARY_POINTS)]
        return self._like_prior(self.prior.decode(torch.cat(modes)))

    def quantiles(self, levels: Sequence[float]) -> Tensor:
        """Each parameter's marginal quantiles, (n, levels, d)."""
        require_levels(levels)
        return self._summarise(lambda theta, weights: _quantiles(theta, weights, on_cpu(levels)))

    def interval(self, coverage: float = 0.9, shortest: bool = False) -> tuple[Tensor, Tensor]:
        """The ends, each (n, d), of each parameter's own credible interval.

        Args:
            shortest: Whether it is the shortest that holds `coverage`, and not the one with equal tails.
                That suits a posterior which leans on a bound.
        """
        check_coverage(coverage)
        below = (1 - coverage) * (torch.linspace(0, 1, TAIL_STEPS + 1) if shortest else torch.tensor([0.5]))
        levels = on_cpu(torch.cat([below, below + coverage]))
        lower, upper = self._summarise(lambda theta, weights: _quantiles(theta, weights, levels)).chunk(2, 1)
        best = (upper - lower).argmin(1, keepdim=True)
        return lower.take_along_dim(best, 1)[:, 0], upper.take_along_dim(best, 1)[:, 0]

    @cached_property
    def log_normaliser(self) -> Tensor:
        """The estimate of log Z, (n,)."""
        return self._log_evidence(self.rows)

    @torch.no_grad()
    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        """Draws inside the prior's support, (*sample_shape, n, d)."""
        count = math.prod(sample_shape)
        if not count:
            return self._like_prior(torch.empty(self._extended_shape(torch.Size(sample_shape))))
        draws = [self._draw(rows, count) for rows in self._blocks(self.rows, count)]
        return self._like_prior(self.prior.decode(torch.cat(draws, 1))).view(
            *sample_shape, len(self.rows), -1
        )

    def scan(self, axes: Sequence[Tensor] | None = None) -> Scan:
        """The likelihood on a grid: by default, one that spans the prior."""
        return Scan(self.log_likelihood, self.prior, len(self.rows), axes)

    def _like_prior(self, values: Tensor) -> Tensor:
        return values.to(self.dtype).to(self.prior.device)

    def _blocks(self, rows: Tensor, count: int = 0) -> Sequence[Tensor]:
        return [rows[part] for part in chunks(len(rows), PARTICLES_AT_ONCE // max(count, len(self.start)))]

    def _points(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Fixed points in working coordinates, (k, r, d), and their weights up to a factor, (k, r)."""
        z = self._anneal(rows)
        return z, torch.ones_like(z[..., 0])

    def _summarise(self, summary: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        """Apply a function of parameters (k, r, d) and normalised weights (k, r, 1), which gives (r, ...)."""
        blocks = map(self._points, self._blocks(self.rows, SUMMARY_POINTS))
        parts = [
            summary(self.prior.decode(z), (weights / weights.sum(0))[..., None]) for z, weights in blocks
        ]
        return self._like_prior(torch.cat(parts))

    @torch.no_grad()
    def _climb(self, rows: Tensor) -> Tensor:
        def height(z: Tensor) -> Tensor:
            log_prior = self.prior.working_log_prob(z) - self.prior.log_slope(z)
            return (self.sampler.log_likelihood(z, rows).to(z) + log_prior).nan_to_num(-math.inf)

        z, weights = self._points(rows)
        z = resample(z, weights.log(), (torch.arange(MODE_STARTS) + 0.5) / MODE_STARTS)
        best = z.take_along_dim(height(z).argmax(0)[None, :, None], 0)[0]
        # The principal axes follow a ridge, and the coordinates' own follow a wall of the prior.
        offsets = (z - z.mean(0)).transpose(0, 1)
        variances, axes = torch.linalg.eigh(offsets.mT @ offsets / len(z))
        moves = torch.cat([axes.mT * variances.abs().sqrt()[..., None], z.std(0).diag_embed()], 1).transpose(
            0, 1
        )
        far = z.new_tensor(math.inf)
        return pattern_search(height, best, torch.cat([moves, -moves]) / 4, -far, far, MODE_ROUNDS)[0]

    @torch.no_grad()
    def _anneal(self, rows: Tensor) -> Tensor:
        if missing := [row for row in rows.tolist() if row not in self._annealed]:
            for block in self._blocks(rows.new_tensor(missing)):
                particles = self.sampler.anneal(self.start, block)
                self._annealed.update(zip(block.tolist(), particles.unbind(1), strict=True))
        return torch.stack([self._annealed[row] for row in rows.tolist()], 1)

    @torch.no_grad()
    def _log_evidence(self, rows: Tensor) -> Tensor:
        return torch.cat(
            [self.sampler.log_evidence(self._anneal(block), block) for block in self._blocks(rows)]
        )

    def _draw(self, rows: Tensor, count: int) -> Tensor:
        draws, self.acceptance[rows] = self.sampler.draw(self._anneal(rows), rows, count)
        if (least := self.acceptance[rows].min()) < LEAST_ACCEPTANCE and count > 10:
            warnings.warn(
                f"The sampler accepted only {least:.2%} of its moves. Use more particles.", stacklevel=3
            )
        return draws


class DirectPosterior(Posterior):
    """A distribution of the parameters, cut to the prior's support and renormalised.

    Draws come by rejection. An observation that would accept under 1% goes to the tempered sampler.

    Args:
        prior: The prior.
        law: The distribution of the prior's working coordinates, for n observations.
        design: What `law` has in place of the prior. Rejection divides it out.
    """

    def __init__(
        self, prior: Prior, law: Law, particles: int | None = None, design: Design | None = None
    ) -> None:
        super().__init__(prior, self._log_ratio, law.batch_shape[0], particles)
        self.law, self.design = law, design
        if design is not None:
            points = (law[rows].points(FLOOR_POINTS).to(self.start) for rows in self._blocks(self.rows))
            self._floors = torch.cat([design.floor(prior.decode(z)) for z in points])

    def _log_ratio(self, z: Tensor, rows: Tensor) -> Tensor:
        log_prior = self.prior.working_log_prob(z)
        values = self.law[rows].log_prob(z.expand(-1, len(rows), -1)).to(z)
        values = values + self._log_correction(z, rows)
        return (values - log_prior).where(log_prior.isfinite(), -math.inf)

    def _log_correction(self, z: Tensor, rows: Tensor) -> Tensor:
        """log prior / design, less a constant that keeps it from being positive: (k, r) or ()."""
        if self.design is None:
            return z.new_zeros(())
        return (self._floors[rows] - self.design.log_ratio(self.prior.decode(z))).clamp(max=0)

    def _chance(self, z: Tensor, rows: Tensor) -> Tensor:
        """The probability with which each draw of the law is kept, (k, r)."""
        z = z.to(self.start)
        return self._log_correction(z, rows).exp().where(self.prior.working_log_prob(z).isfinite(), 0)

    def _points(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        z = self.law[rows].points(SUMMARY_POINTS).to(self.start, copy=True)
        weights = self._chance(z, rows)
        if (scarce := weights.sum(0).square() <= LEAST_EFFECTIVE * weights.square().sum(0)).any():
            particles = self._anneal(rows[scarce])
            z[:, scarce], weights[:, scarce] = particles[torch.arange(len(z)) % len(particles)], 1
        # A point that has no weight may have no finite parameters either.
        return z.where(weights[..., None] > 0, self.start[0]), weights

    @cached_property
    def log_normaliser(self) -> Tensor:
        log_mass, todo = self.start.new_empty(len(self.rows)), self.rows
        for count, least in POINTS.items():
            blocks = self._blocks(todo, count)
            mass = torch.cat([self._chance(self.law[rows].points(count), rows).mean(0) for rows in blocks])
            log_mass[todo] = mass.log()
            todo = todo[mass < least]
            if not len(todo):
                return log_mass
        log_mass[todo] = self._log_evidence(todo)
        return log_mass

    def _draw(self, rows: Tensor, count: int) -> Tensor:
        draws = self.start.new_empty(count, len(rows), self.prior.working_d)
        found = torch.zeros_like(rows)
        tried = torch.zeros_like(rows)
        todo = torch.arange(len(rows))
        size = count
        while len(todo):
            z = self.law[rows[todo]].sample(torch.Size([size])).to(draws)
            chance = self._chance(z, rows[todo])
            inside = chance > (0 if self.design is None else torch.rand_like(chance))
            place = found[todo] + inside.cumsum(0) - 1
            draw, row = (inside & (place < count)).nonzero().T
            draws[place[draw, row], todo[row]] = z[draw, row]
            found[todo] += inside.sum(0)
            tried[todo] += size
            # The budget: a row stops once it has clearly accepted less than the least proportion.
            todo = ((found < count) & (found + 10 > LEAST_ACCEPTANCE * tried)).nonzero()[:, 0]
            needed = ((count - found) * tried / (found + 1))[todo].tolist()
            size = min(int(1.2 * max(needed, default=0)) + 16, 4 * PARTICLES_AT_ONCE // max(1, len(todo)))
        rates, short = found / tried, found < count
        if short.any():
            warnings.warn(
                f"Rejection accepted only {rates.min():.2%} of the draws for observations "
                f"{rows[short].tolist()}, so they were drawn by tempering. The network puts them outside the "
                "prior: are they like the simulations?",
                stacklevel=3,
            )
            draws[:, short] = super()._draw(rows[short], count)
        self.acceptance[rows] = rates.to(self.acceptance)
        return draws


def _quantiles(theta: Tensor, weights: Tensor, levels: Tensor) -> Tensor:
    """From points (k, r, d) and their weights (k, r, 1) to (r, levels, d)."""
    ordered, order = theta.flatten(1).sort(0)
    chosen = choose(weights.expand_as(theta).flatten(1).gather(0, order).T, levels.clamp(max=1 - 1e-9))
    return ordered.gather(0, chosen).unflatten(1, theta.shape[1:]).transpose(0, 1)
