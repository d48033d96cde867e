"""Where the next round simulates, and how much more often than the prior all rounds have simulated there."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from torchregress._utils.errors import InputError
from torchregress._utils.linalg import invert
from torchregress.distributions.flow import covariance_root
from torchregress.distributions.mixture import GaussianMixture, mixture_log_prob
from torchregress.distributions.priors import Prior
from torchregress.inference.samplers import LogLikelihood

COMPONENTS = (1, 2, 4, 8, 16)
WIDENING = 2.0
"""How many times wider than the posterior a proposal is, where the prior leaves room."""

PLATEAU = 0.8
"""The proportion of the posterior over which a proposal keeps the prior's shape."""

DRAWS_AT_ONCE = 2**14

ROOM, FALL = 1.1, 0.1
"""A vicinity's radius over that of its points, and the width of the likelihood's fall outside, in radii."""

TRUSTED, HEADROOM = 0.95, 2.5
"""A correction is at most `HEADROOM` times that which suffices for the proportion `TRUSTED` of a density."""


@dataclass(frozen=True)
class Proposal:
    """g(z) = min(m(z), c p(z)) / Z, for a Gaussian mixture m that covers a posterior, and the prior p.

    The cut at c makes g proportional to the prior over most of the posterior. Without it a narrow mode would
    take the simulations from a broad one, and the correction for g would magnify the network's errors.

    Attributes:
        log_weights, centres, factors: Those of m, as in `GaussianMixture`: (K,), (K, d) and (K, d, d).
        log_level, log_mass: log c and log Z.
    """

    log_weights: Tensor
    centres: Tensor
    factors: Tensor
    log_level: Tensor
    log_mass: Tensor

    @classmethod
    def around(cls, z: Tensor, prior: Prior) -> "Proposal":
        """For draws of a posterior in the prior's working coordinates, (count, d)."""
        weights, centres, covariances = _fit_mixture(z)
        factors = invert(torch.linalg.cholesky(_widened(covariances, prior)))
        # A faint mode may be one that the network has yet to learn, so it gets more than its weight.
        log_weights = (weights.log() / 2).log_softmax(0)
        uncut = cls(log_weights, centres, factors, z.new_tensor(math.inf), z.new_zeros(()))
        cut = replace(uncut, log_level=uncut.log_ratio(z, prior).quantile(1 - PLATEAU))
        mass = cut._acceptance(cut._mixture().points(DRAWS_AT_ONCE)[:, 0], prior).mean()
        if not mass > 1 / DRAWS_AT_ONCE:
            raise InputError(
                "The posterior lies on the edge of the prior. Is the observation within its reach?"
            )
        return replace(cut, log_mass=mass.log())

    def log_ratio(self, z: Tensor, prior: Prior) -> Tensor:
        """log g / p, inside the prior's support: (..., d) to (...)."""
        return self._uncut_log_ratio(z, prior).minimum(self.log_level) - self.log_mass

    def sample(self, count: int, prior: Prior) -> Tensor:
        """Draws in working coordinates, (count, d)."""
        draws = self.centres[:0]
        while len(draws) < count:
            z = self._mixture().sample((DRAWS_AT_ONCE,))[:, 0]
            draws = torch.cat([draws, z[torch.rand(len(z)) < self._acceptance(z, prior)]])
        return draws[:count]

    def shapes(self, d: int) -> list[tuple[int, ...]]:
        """The shapes that the attributes must have, for `d` working coordinates."""
        K = min(len(self.centres), max(COMPONENTS))
        return [(K,), (K, d), (K, d, d), (), ()]

    def _mixture(self) -> GaussianMixture:
        return GaussianMixture(self.log_weights[None], self.centres[None], self.factors[None])

    def _uncut_log_ratio(self, z: Tensor, prior: Prior) -> Tensor:
        return mixture_log_prob(z, self.log_weights, self.centres, self.factors) - prior.working_log_prob(z)

    def _acceptance(self, z: Tensor, prior: Prior) -> Tensor:
        return (self.log_level - self._uncut_log_ratio(z, prior)).clamp(max=0).exp().nan_to_num(0)


@dataclass(frozen=True)
class Design:
    """The distribution of many simulated parameters together: the prior and proposals, by their counts.

    Attributes:
        prior: The prior, in the proposals' working coordinates.
        counts: How many came from the prior, and then from each proposal.
    """

    prior: Prior
    proposals: Sequence[Proposal]
    counts: Sequence[int]

    def sample(self) -> Tensor:
        """The parameters, in the prior's dtype: (sum of the counts, d)."""
        broad = self.prior.sample(max(self.counts[0], 1))[: self.counts[0]]
        pairs = zip(self.proposals, self.counts[1:], strict=True)
        return torch.cat(
            [broad, *(self.prior.decode(each.sample(n, self.prior)).to(broad) for each, n in pairs)]
        )

    def log_ratio(self, theta: Tensor) -> Tensor:
        """The log of its density over the prior's: (..., d) to (...)."""
        z = self.prior.encode(theta)
        ratios = [z.new_zeros(z.shape[:-1]), *(each.log_ratio(z, self.prior) for each in self.proposals)]
        log_weights = (z.new_tensor(self.counts) / sum(self.counts)).log()
        return (torch.stack(ratios, -1) + log_weights).logsumexp(-1)

    def floor(self, theta: Tensor) -> Tensor:
        """The least `log_ratio` to divide by, for draws (count, n, d) of the densities to correct: (n,).

        Far from the proposals a density's tails are guesses, which the exact ratio could raise a millionfold.
        """
        ratios = self.log_ratio(theta).where(self.prior.log_prob(theta).isfinite(), math.nan)
        return ratios.nanquantile(1 - TRUSTED, 0).nan_to_num(0) - math.log(HEADROOM)


@dataclass(frozen=True)
class Vicinity:
    """The ellipsoid |L (z - centre)| ≤ 1 of working coordinates, in which a likelihood is learned.

    Attributes:
        centre, factor: (d,), and L, (d, d).
    """

    centre: Tensor
    factor: Tensor

    @classmethod
    def around(cls, z: Tensor) -> "Vicinity":
        """One that holds all these points, (n, d), with room to spare."""
        centre, factor = z.mean(0), invert(covariance_root(z))
        return cls(centre, factor / (ROOM * cls(centre, factor).distance(z).max()))

    def distance(self, z: Tensor) -> Tensor:
        """From (..., d) to (...), which is 1 on the surface."""
        return ((z - self.centre) @ self.factor.T).norm(dim=-1)

    def confine(self, log_likelihood: LogLikelihood) -> LogLikelihood:
        """Outside, the likelihood falls from its value on the surface, which leads a sampler in."""

        def confined(z: Tensor, rows: Tensor) -> Tensor:
            distance = self.distance(z).clamp(min=1)
            inside = self.centre + (z - self.centre) / distance[..., None]
            return log_likelihood(inside, rows) - ((distance - 1) / FALL).square() / 2

        return confined

    def shapes(self, d: int) -> list[tuple[int, ...]]:
        return [(d,), (d, d)]


def _fit_mixture(z: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The weights, centres and covariances of the Gaussian mixture that BIC prefers."""
    from sklearn import exceptions, mixture

    centre, spread = z.mean(0), z.std(0).clamp(min=1e-300)
    points = ((z - centre) / spread).numpy()
    with warnings.catch_warnings(action="ignore", category=exceptions.ConvergenceWarning):
        fits = [mixture.GaussianMixture(K, random_state=0, max_iter=40).fit(points) for K in COMPONENTS]
    best = min(fits, key=lambda fit: fit.bic(points))
    weights, centres, covariances = map(torch.from_numpy, (best.weights_, best.means_, best.covariances_))
    return weights, centre + spread * centres, spread[:, None] * covariances * spread


def _widened(covariances: Tensor, prior: Prior) -> Tensor:
    """Each Gaussian's covariance, had its likelihood been `WIDENING` times as wide."""
    root = torch.linalg.cholesky(torch.atleast_2d(prior.encode(prior.points(4096)).T.cov()))
    inverse = invert(root)
    variances, axes = torch.linalg.eigh(inverse @ covariances @ inverse.T)
    wider = variances / torch.lerp(variances, torch.ones_like(variances), WIDENING**-2)
    axes = root @ axes
    return axes * wider.maximum(variances)[:, None] @ axes.mT
