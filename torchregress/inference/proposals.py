"""Metropolis proposals that are learned from a population of particles."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor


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
        shares = torch.nn.functional.one_hot(nearest, k).mT.to(particles)
        for _ in range(iterations if k > 1 else 1):
            shares = shares + 1e-9
            mass = shares.sum(-1, keepdim=True)
            means = shares @ particles / mass
            offsets = particles.unsqueeze(-3) - means.unsqueeze(-2)
            scatter = (shares.unsqueeze(-1) * offsets).mT @ offsets
            # A few pseudo-particles with the typical component's spread keep small components regular.
            typical = scatter.sum(-3).diagonal(0, -2, -1).unsqueeze(-2) / count + (1e-5 * spread).square()
            covariance = (scatter + typical.diag_embed()) / (mass.unsqueeze(-1) + 1)
            fitted = cls(
                particles,
                (mass.squeeze(-1) + 1).log().log_softmax(-1),
                means,
                torch.linalg.cholesky(covariance),
            )
            shares = fitted._components(particles).softmax(-2)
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
        bounds = self.log_weights.exp().cumsum(-1)[..., None, :-1]
        chosen = (noise.uniform(like, 1) > bounds).sum(-1, keepdim=True)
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
