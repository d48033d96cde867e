"""The posteriors of a batch of observations."""

import math
import warnings
from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor
from torch.distributions import Distribution

from torchregress._utils.batches import chunks
from torchregress._utils.errors import InputError
from torchregress.distributions.law import Law
from torchregress.distributions.priors import Prior, on_cpu
from torchregress.inference.samplers import LogLikelihood, Sampler
from torchregress.inference.scans import Scan

PARTICLES_AT_ONCE = 2**16
LEAST_ACCEPTANCE = 0.01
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
        """That of the sampler's particles, (n, d), which do not depend on torch's generator."""
        return self._like_prior(self.prior.decode(self._anneal(self.rows)).mean(0))

    @property
    def variance(self) -> Tensor:
        return self._like_prior(self.prior.decode(self._anneal(self.rows)).var(0))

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
    """

    def __init__(self, prior: Prior, law: Law, particles: int | None = None) -> None:
        super().__init__(prior, self._log_ratio, law.batch_shape[0], particles)
        self.law = law

    def _log_ratio(self, z: Tensor, rows: Tensor) -> Tensor:
        log_prior = self.prior.working_log_prob(z)
        values = self.law[rows].log_prob(z.expand(-1, len(rows), -1)).to(z)
        return (values - log_prior).where(log_prior.isfinite(), -math.inf)

    def _inside(self, z: Tensor) -> Tensor:
        return self.prior.working_log_prob(z.to(self.start)).isfinite()

    @cached_property
    def log_normaliser(self) -> Tensor:
        log_mass, todo = self.start.new_empty(len(self.rows)), self.rows
        for count, least in POINTS.items():
            inside = [self._inside(self.law[rows].points(count)).sum(0) for rows in self._blocks(todo, count)]
            mass = torch.cat(inside).double() / count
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
            inside = self._inside(z)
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
