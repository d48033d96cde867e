"""The posteriors of a batch of observations."""

import math
import warnings
from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor
from torch.distributions import Distribution

from torchregress.distributions.law import Law
from torchregress.errors import InputError
from torchregress.posteriors.priors import Prior
from torchregress.posteriors.scans import Scan
from torchregress.posteriors.smc import LogLikelihood, Sampler

PARTICLES_AT_ONCE = 2**16
POINTS = 4096
LEAST_ACCEPTANCE = 0.01


class Posterior(Distribution):
    """p(θ | x) = p(θ) L(θ; x) / Z(x) for n observations: batch shape (n,), event shape (d,).

    Z and the draws come from tempered sequential Monte Carlo, which runs once, when first needed.

    Args:
        prior: The prior.
        log_likelihood: log L up to a function of x, in the prior's working coordinates.
        n: The number of observations.
        particles: The sampler's particles for each observation. The default is 2000, and grows
            beyond five parameters. A mode far narrower than the others may need more.

    Attributes:
        acceptance: The share of each observation's proposals that the last `sample` accepted, (n,).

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
        self.rows = torch.arange(n, device=start.device)
        self.acceptance = self.start.new_full((n,), math.nan)
        self._annealed: dict[int, tuple[Tensor, Tensor]] = {}

    @property
    def arg_constraints(self) -> dict:
        return {}

    @torch.no_grad()
    def log_likelihood(self, theta: Tensor, rows: Tensor | None = None) -> Tensor:
        """log L up to a function of x: (..., n or 1, d) to (..., n), or the same for some `rows`."""
        theta, rows = torch.as_tensor(theta), self.rows if rows is None else rows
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
        log_prior = self.prior.log_prob(torch.as_tensor(value).to(values))
        return (values + log_prior).where(log_prior.isfinite(), -math.inf).to(self.dtype)

    @property
    def mean(self) -> Tensor:
        """That of the sampler's particles, (n, d), which do not depend on torch's generator."""
        return self.prior.decode(self._anneal(self.rows)[0]).mean(0).to(self.dtype)

    @property
    def variance(self) -> Tensor:
        return self.prior.decode(self._anneal(self.rows)[0]).var(0).to(self.dtype)

    @cached_property
    def log_normaliser(self) -> Tensor:
        """The estimate of log Z, (n,)."""
        return self._anneal(self.rows)[1]

    @torch.no_grad()
    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        """Draws inside the prior's support, (*sample_shape, n, d)."""
        count = math.prod(sample_shape)
        if not count:
            return self.start.new_empty(self._extended_shape(torch.Size(sample_shape)), dtype=self.dtype)
        draws = [self._draw(rows, count) for rows in self._blocks(self.rows, count)]
        return self.prior.decode(torch.cat(draws, 1)).to(self.dtype).view(*sample_shape, len(self.rows), -1)

    def scan(self, axes: Sequence[Tensor] | None = None) -> Scan:
        """The likelihood on a grid: by default, one that spans the prior."""
        return Scan(self.log_likelihood, self.prior, len(self.rows), axes)

    def _blocks(self, rows: Tensor, count: int = 0) -> Sequence[Tensor]:
        return rows.split(max(1, PARTICLES_AT_ONCE // max(count, len(self.start))))

    @torch.no_grad()
    def _anneal(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        if missing := [row for row in rows.tolist() if row not in self._annealed]:
            for block in self._blocks(rows.new_tensor(missing)):
                particles, evidence = self.sampler.anneal(self.start, block)
                self._annealed.update(
                    zip(block.tolist(), zip(particles.unbind(1), evidence, strict=True), strict=True)
                )
        found = [self._annealed[row] for row in rows.tolist()]
        return torch.stack([each[0] for each in found], 1), torch.stack([each[1] for each in found])

    def _draw(self, rows: Tensor, count: int) -> Tensor:
        draws, self.acceptance[rows] = self.sampler.draw(self._anneal(rows)[0], rows, count)
        if (least := self.acceptance[rows].min()) < LEAST_ACCEPTANCE and count > 10:
            warnings.warn(
                f"The sampler accepted only {least:.2%} of its moves. Use more particles.", stacklevel=3
            )
        return draws


class DirectPosterior(Posterior):
    """A law of the parameters, cut to the prior's support and renormalised.

    Draws come by rejection. An observation that would accept under 1% goes to the tempered sampler.

    Args:
        prior: The prior.
        law: The law of the prior's working coordinates, for n observations.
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
        blocks = self._blocks(self.rows, POINTS)
        mass = torch.cat([self._inside(self.law[rows].points(POINTS)).double().mean(0) for rows in blocks])
        log_mass, scarce = mass.log(), mass < LEAST_ACCEPTANCE
        if scarce.any():
            log_mass[scarce] = self._anneal(self.rows[scarce])[1]
        return log_mass

    def _draw(self, rows: Tensor, count: int) -> Tensor:
        draws = self.start.new_empty(count, len(rows), self.prior.working_d)
        found = torch.zeros_like(rows)
        tried = torch.zeros_like(rows)
        todo = torch.arange(len(rows), device=rows.device)
        size = count
        while len(todo):
            z = self.law[rows[todo]].sample(torch.Size([size])).to(draws)
            inside = self._inside(z)
            place = found[todo] + inside.cumsum(0) - 1
            draw, row = (inside & (place < count)).nonzero().T
            draws[place[draw, row], todo[row]] = z[draw, row]
            found[todo] += inside.sum(0)
            tried[todo] += size
            # The budget: a row stops once it has clearly accepted less than the least share.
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
