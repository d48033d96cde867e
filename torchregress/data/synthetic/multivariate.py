"""Designs with several targets and an exact density, so that the smallest possible region is known."""

import numpy as np
import pandas as pd
from scipy import special, stats

from torchregress._utils.registry import register
from torchregress.data.synthetic.base import SyntheticData
from torchregress.tables import Rows


class KnownDensity(SyntheticData):
    """y = T(e; x), with noise e that does not depend on x, and a Jacobian that does not depend on e.

    By default T adds a linear function of eight normal features to three-dimensional noise.
    """

    def noise(self, n: int, rng: np.random.Generator) -> np.ndarray:
        raise NotImplementedError

    def noise_log_density(self, noise: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def features(self, n: int, rng: np.random.Generator) -> np.ndarray:
        return rng.normal(size=(n, 8))

    def place(self, noise: np.ndarray, x: np.ndarray) -> np.ndarray:
        return noise + x[:, 0:6:2] * [0.7, 0.4, 0.6] - x[:, 1:6:2] * [0.5, 0.3, 0.2]

    def log_jacobian(self, x: np.ndarray) -> np.ndarray:
        return np.zeros(len(x))

    def draw(self, n: int, rng: np.random.Generator) -> Rows:
        x = self.features(n, rng)
        y = self.place(self.noise(n, rng), x)
        return Rows.from_arrays(pd.DataFrame(x).add_prefix("x"), pd.DataFrame(y).add_prefix("y"))

    def smallest_log_volume(self, x: np.ndarray, coverage: float) -> np.ndarray:
        """Each row's highest-density region has the volume E[1{p(e) ≥ level} / p(e)] times the Jacobian."""
        draws = 200_000
        heights = np.sort(self.noise_log_density(self.noise(draws, np.random.default_rng(0))))
        return special.logsumexp(-heights[-round(coverage * draws) :]) - np.log(draws) + self.log_jacobian(x)


@register
class CorrelatedGaussian(KnownDensity):
    """One correlated Gaussian."""

    modes = (stats.multivariate_normal(cov=[[1.0, 0.6, -0.3], [0.6, 0.8, 0.2], [-0.3, 0.2, 1.2]]),)

    def noise(self, n: int, rng: np.random.Generator) -> np.ndarray:
        each = np.stack([mode.rvs(n, rng).reshape(n, -1) for mode in self.modes])
        return each[rng.integers(len(each), size=n), np.arange(n)]

    def noise_log_density(self, noise: np.ndarray) -> np.ndarray:
        return special.logsumexp([mode.logpdf(noise) for mode in self.modes], 0) - np.log(len(self.modes))


@register
class TwoModes(CorrelatedGaussian):
    """Two equally likely Gaussians, far apart."""

    modes = (  # type: ignore[assignment]
        stats.multivariate_normal(cov=[[1.0, 0.3, 0.0], [0.3, 0.6, 0.0], [0.0, 0.0, 0.8]]),
        stats.multivariate_normal([3.5, -2.5, 2.5], [[0.5, -0.2, 0.1], [-0.2, 0.7, 0.0], [0.1, 0.0, 0.6]]),
    )


@register
class NonGaussian(KnownDensity):
    """Three independent targets: one heavy-tailed, one skewed and one with two modes."""

    def noise(self, n: int, rng: np.random.Generator) -> np.ndarray:
        heavy, skewed = 0.707 * rng.standard_t(4, n), 0.408 * (rng.chisquare(3, n) - 3)
        return np.column_stack([heavy, skewed, rng.normal(2.0 * rng.integers(2, size=n) - 1, 0.3)])

    def noise_log_density(self, noise: np.ndarray) -> np.ndarray:
        heavy, skewed, split = noise.T
        modes = np.logaddexp(stats.norm.logpdf(split, -1, 0.3), stats.norm.logpdf(split, 1, 0.3)) - np.log(2)
        return stats.t.logpdf(heavy, 4, 0, 0.707) + stats.chi2.logpdf(skewed, 3, -1.224, 0.408) + modes


@register
class TurningArc(KnownDensity):
    """An arc in the plane, whose position, size, direction and curvature all follow the features."""

    def noise(self, n: int, rng: np.random.Generator) -> np.ndarray:
        return rng.normal(size=(n, 2))

    def noise_log_density(self, noise: np.ndarray) -> np.ndarray:
        return stats.norm.logpdf(noise).sum(1)

    def features(self, n: int, rng: np.random.Generator) -> np.ndarray:
        return rng.uniform(-1, 1, size=(n, 3))

    def place(self, noise: np.ndarray, x: np.ndarray) -> np.ndarray:
        along, across = noise.T
        arc = along + 1j * (0.3 * across + 0.5 * x[:, 2] * (along**2 - 1))
        y = 2 * np.exp(2j * x[:, 0]) + arc * np.exp(0.6 * x[:, 1] + 1j * x[:, 0])
        return np.column_stack([y.real, y.imag])

    def log_jacobian(self, x: np.ndarray) -> np.ndarray:
        return 1.2 * x[:, 1] + np.log(0.3)
