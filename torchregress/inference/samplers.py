"""Sequential Monte Carlo with adaptive tempering, for many observations at once."""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from torchregress._utils.errors import InputError
from torchregress._utils.numerics import bisect
from torchregress._utils.sampling import choose, resample

LogLikelihood = Callable[[Tensor, Tensor], Tensor]
"""Maps parameters (k, r or 1, d) and the indices of r observations to log-likelihoods (k, r)."""

MAX_STAGES = 100
MAX_SWEEPS = 20
BRIDGE_ITERATIONS = 20
LOG_STEP_RANGE, HALVINGS = 60, 14
"""The logarithm of a rise in β is sought this far below that of what is left, in this many halvings."""


@dataclass(frozen=True)
class Noise:
    """Random numbers for particles of shape (2, rows, count).

    With a generator all rows get the same ones, so that a row's result does not depend on its batch.
    """

    generator: torch.Generator | None = None

    def uniform(self, like: Tensor, size: int) -> Tensor:
        return self._draw(torch.rand, like, size)

    def normal(self, like: Tensor, size: int) -> Tensor:
        return self._draw(torch.randn, like, size)

    def _draw(self, draw: Callable[..., Tensor], like: Tensor, size: int) -> Tensor:
        halves, rows, count = like.shape[:3]
        shape = (halves, rows if self.generator is None else 1, count, size)
        return (
            draw(shape, generator=self.generator, dtype=like.dtype).to(like.device).expand(-1, rows, -1, -1)
        )


@dataclass(frozen=True)
class Population:
    """Particles and a Gaussian mixture fitted to them, for each of two halves of each row.

    Attributes:
        particles: (2, rows, count, d).
        log_weights, means, roots: The mixture's, (2, rows, K), (2, rows, K, d) and (2, rows, K, d, d).
    """

    particles: Tensor
    log_weights: Tensor
    means: Tensor
    roots: Tensor

    @classmethod
    def fit(cls, particles: Tensor, iterations: int = 8) -> "Population":
        """Fit by EM, with as many components as leave five particles for each of their parameters."""
        count, d = particles.shape[-2:]
        k = min(max(count // (5 * (d + 1) * (d + 2) // 2), 1), 12)
        spread = particles.std(-2, keepdim=True) + 1e-12 * particles.abs().mean(-2, keepdim=True) + 1e-100
        scaled = particles / spread
        nearest = torch.cdist(scaled, scaled[..., :: count // k, :][..., :k, :]).argmin(-1)
        memberships = torch.nn.functional.one_hot(nearest, k).mT.to(particles)
        for _ in range(iterations if k > 1 else 1):
            memberships = memberships + 1e-9
            mass = memberships.sum(-1, keepdim=True)
            means = memberships @ particles / mass
            offsets = particles.unsqueeze(-3) - means.unsqueeze(-2)
            scatter = (memberships.unsqueeze(-1) * offsets).mT @ offsets
            # A few pseudo-particles with the typical component's spread keep small components regular.
            typical = scatter.sum(-3).diagonal(0, -2, -1).unsqueeze(-2) / count + (1e-5 * spread).square()
            covariance = (scatter + typical.diag_embed()) / (mass.unsqueeze(-1) + 1)
            fitted = cls(
                particles,
                (mass.squeeze(-1) + 1).log().log_softmax(-1),
                means,
                torch.linalg.cholesky(covariance),
            )
            memberships = fitted._components(particles).softmax(-2)
        return fitted

    def __getitem__(self, rows: Tensor) -> "Population":
        return Population(*(value[:, rows] for value in vars(self).values()))

    def _components(self, z: Tensor) -> Tensor:
        white = torch.linalg.solve_triangular(
            self.roots, (z.unsqueeze(-3) - self.means.unsqueeze(-2)).mT, upper=False
        )
        level = self.log_weights - self.roots.diagonal(0, -2, -1).log().sum(-1)
        return level.unsqueeze(-1) - white.square().sum(-2) / 2

    def log_prob(self, z: Tensor) -> Tensor:
        """The mixture's log-density: (2, rows, count, d) to (2, rows, count)."""
        return self._components(z).logsumexp(-2) - z.shape[-1] / 2 * math.log(2 * math.pi)

    def sample(self, like: Tensor, noise: Noise) -> Tensor:
        """Draws from the mixture, in the shape of `like`."""
        levels = noise.uniform(like, 1)
        chosen = choose(self.log_weights.exp().flatten(0, 1), levels[..., 0].flatten(0, 1))
        chosen = chosen.T.reshape(levels.shape)
        roots = self.roots.take_along_dim(chosen.unsqueeze(-1), -3)
        offsets = (roots * noise.normal(like, like.shape[-1]).unsqueeze(-2)).sum(-1)
        return self.means.take_along_dim(chosen, -2) + offsets

    def jump(self, z: Tensor, noise: Noise) -> tuple[Tensor, Tensor]:
        """Fresh draws from the mixture, which cross between modes, and the log of their Hastings factor."""
        new = self.sample(z, noise)
        return new, self.log_prob(z) - self.log_prob(new)

    def walk(self, z: Tensor, noise: Noise) -> tuple[Tensor, Tensor]:
        """A symmetric step along the difference of two particles, which needs no good fit of the mixture."""
        first, second, length = noise.uniform(z, 3).split(1, -1)
        count, d = self.particles.shape[-2:]
        start, end = (self.particles.take_along_dim((u * count).long(), -2) for u in (first, second))
        return z + 2.4 / d**0.5 * 0.1**length * (end - start), torch.zeros_like(z[..., 0])


@dataclass(frozen=True)
class Sampler:
    """Moves particles from the prior to each observation's posterior through prior × likelihood^β.

    Each stage raises β until half the effective sample is left, resamples, and applies Metropolis moves.
    The particles form two halves that each propose from the other, so none meets a fit to itself.

    Examples:
        >>> log_normal = lambda z: -z.square().sum(-1) / 2
        >>> sampler = Sampler(log_normal, lambda z, rows: log_normal(z - 2))
        >>> particles = sampler.anneal(torch.randn(4000, 1, dtype=torch.float64), torch.arange(1))
        >>> round(particles.mean().item(), 1), round(particles.var().item(), 1)
        (1.0, 0.5)
    """

    log_prior: Callable[[Tensor], Tensor]
    log_likelihood: LogLikelihood

    def anneal(self, start: Tensor, rows: Tensor) -> Tensor:
        """Each row's particles, (count, r, d), from an even count of prior draws.

        A row's result is a function of `start` alone: neither its batch nor torch's generator plays a part.
        """
        values = self._evaluate(start[:, None], rows)
        values = values.where(self.log_prior(start)[:, None].isfinite(), -math.inf)
        if values.isinf().all(0).any():
            raise InputError(
                "An observation has no likelihood anywhere in the prior. Is it like the simulations?"
            )
        z = start[:, None].repeat(1, len(rows), 1)
        beta = start.new_zeros(len(rows))
        for stage in range(MAX_STAGES):
            if not len(todo := (beta < 1).nonzero()[:, 0]):
                return z
            left = 1 - beta[todo]
            step = next_step(values[:, todo], left) if stage < MAX_STAGES - 1 else left
            beta[todo] = (beta[todo] + step).where(step < left, 1)
            log_weights = step * values[:, todo]
            levels = (torch.arange(len(z)).to(z) + 0.5) / len(z)
            kept = resample(torch.cat([z[:, todo], values[:, todo, None]], -1), log_weights, levels)
            noise = Noise(torch.Generator().manual_seed(stage))
            z[:, todo], values[:, todo], _ = self._move(
                kept[..., :-1], kept[..., -1], kept[..., :-1], rows[todo], beta[todo], noise, stale=0.25
            )
        warnings.warn(
            f"Tempering used all of its {MAX_STAGES} stages, so the posterior may be poor. "
            "Is the observation like the simulations?",
            stacklevel=2,
        )
        return z

    def log_evidence(self, particles: Tensor, rows: Tensor) -> Tensor:
        """log ∫ prior × likelihood, (r,), by bridge sampling between the particles and a mixture like them.

        The product of tempering's mean weights would gather an error at every stage, and an observation
        far from the prior takes many.
        """
        held = halves(particles)
        population = Population.fit(held.flip(0))
        drawn = population.sample(held, Noise(torch.Generator().manual_seed(MAX_STAGES)))

        def log_ratio(z: Tensor) -> Tensor:
            log_prior = self.log_prior(z)
            values = halves(self._evaluate(joined(z), rows)) + log_prior - population.log_prob(z)
            return joined(values.where(log_prior.isfinite(), -math.inf))

        at_held, at_drawn = log_ratio(held), log_ratio(drawn)
        estimate = at_held.median(0).values
        for _ in range(BRIDGE_ITERATIONS):
            above = logsigmoid(at_drawn - estimate).logsumexp(0)
            below = logsigmoid(estimate - at_held).logsumexp(0)
            estimate = estimate + (above - below).nan_to_num(0, 0, 0)
        return estimate

    def draw(self, particles: Tensor, rows: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """Nearly independent draws, (count, r, d), following torch's generator, and the acceptance rates."""
        each, half = -(-count // 2), len(particles) // 2
        chosen = torch.rand(2, max(each, half), len(rows)).argsort(1)[:, :each] % half
        chosen[1] += half
        z = particles.take_along_dim(chosen.flatten(0, 1)[..., None].to(particles.device), 0)
        beta = particles.new_ones(len(rows))
        z, _, acceptance = self._move(z, self._evaluate(z, rows), particles, rows, beta, Noise(), stale=0.1)
        return z[torch.randperm(len(z))[:count]], acceptance

    def _evaluate(self, z: Tensor, rows: Tensor) -> Tensor:
        return self.log_likelihood(z, rows).to(z).nan_to_num(-math.inf, -math.inf, -math.inf)

    def _move(
        self,
        z: Tensor,
        values: Tensor,
        guides: Tensor,
        rows: Tensor,
        beta: Tensor,
        noise: Noise,
        stale: float,
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Sweep each row until no more than the proportion `stale` of its particles have yet to jump."""
        population = Population.fit(halves(guides).flip(0))
        z = halves(z).clone()
        values = halves(values).clone()
        waiting, todo = torch.ones_like(values), torch.arange(len(rows), device=z.device)
        accepted, tried = torch.zeros_like(beta), torch.zeros_like(beta)
        for _ in range(MAX_SWEEPS):
            guide = population[todo]
            for propose in (guide.jump, guide.walk):
                old = z[:, todo]
                new, hastings = propose(old, noise)
                new_values = halves(self._evaluate(joined(new), rows[todo]))
                gain = (
                    beta[todo, None] * (new_values - values[:, todo])
                    + self.log_prior(new)
                    - self.log_prior(old)
                )
                taken = noise.uniform(old, 1)[..., 0].log() < gain + hastings
                z[:, todo] = new.where(taken[..., None], old)
                values[:, todo] = new_values.where(taken, values[:, todo])
                # A short step renews a particle less than a jump does.
                waiting[:, todo] *= 1 - taken * (1.0 if propose == guide.jump else 0.5 / z.shape[-1])
                accepted[todo] += taken.to(z).mean((0, 2))
                tried[todo] += 1
            if not len(todo := todo[waiting[:, todo].mean((0, 2)) > stale]):
                break
        return joined(z), joined(values), accepted / tried


def halves(values: Tensor) -> Tensor:
    """From (count, rows, ...) to (2, rows, count / 2, ...)."""
    return values.unflatten(0, (2, -1)).transpose(1, 2)


def joined(values: Tensor) -> Tensor:
    """The inverse of `halves`."""
    return values.transpose(1, 2).flatten(0, 1)


def next_step(values: Tensor, left: Tensor) -> Tensor:
    """The largest rise in β, up to `left`, that keeps half the effective sample of the possible particles."""

    def enough(step: Tensor) -> Tensor:
        return 1 / (step * values).softmax(0).square().sum(0) >= values.isfinite().sum(0) / 2

    low, _ = bisect(lambda log: enough(log.exp()), left.log() - LOG_STEP_RANGE, left.log(), HALVINGS)
    return left.where(enough(left), low.exp())
