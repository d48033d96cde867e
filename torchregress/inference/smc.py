"""Sequential Monte Carlo with adaptive tempering, for many observations at once."""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from torchregress._utils.errors import InputError
from torchregress._utils.sampling import resample
from torchregress.inference.proposals import Noise, Population

LogLikelihood = Callable[[Tensor, Tensor], Tensor]
"""Maps parameters (k, r or 1, d) and the indices of r observations to log-likelihoods (k, r)."""

MAX_STAGES = 100
MAX_SWEEPS = 20
BRIDGE_ITERATIONS = 20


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
        """Sweep each row until no more than the share `stale` of its particles have yet to jump."""
        population = Population.fit(halves(guides).flip(0))
        z = halves(z).clone()
        values = halves(values).clone()
        waiting, todo = torch.ones_like(values), torch.arange(len(rows), device=z.device)
        accepted, tried = torch.zeros_like(beta), torch.zeros_like(beta)
        for _ in range(MAX_SWEEPS):
            guide = population[todo]
            for propose in (guide.jump, guide.walk):
                old = z[:, todo]
                new, hastings = propose(z[:, todo], noise)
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

    low, high = left.log() - 60, left.log()
    for _ in range(14):
        middle = (low + high) / 2
        fine = enough(middle.exp())
        low, high = middle.where(fine, low), high.where(fine, middle)
    return left.where(enough(left), low.exp())
