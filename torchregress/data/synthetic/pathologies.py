"""One design for each thing that can be wrong with data, with the truth that a fit should recover."""

import numpy as np
from scipy.special import ndtri

from torchregress._utils.registry import register
from torchregress.data.synthetic.base import SyntheticData
from torchregress.tables import Rows

Generator = np.random.Generator


def signal(x: np.ndarray) -> np.ndarray:
    """The smooth function of three features on which the designs are built."""
    return np.sin(1.5 * x[:, 0]) + 0.5 * x[:, 1] + 0.25 * x[:, 1] * x[:, 2]


class Pathology(SyntheticData):
    """Three standard normal features and one target. A subclass defines `observe`.

    Attributes:
        levels: The quantile levels that `truth` gives, or None if it gives the mean.
        metric: What the distance from the truth measures.
    """

    levels: tuple[float, ...] | None = None
    metric = "RMSE to the true mean"

    def features(self, n: int, rng: Generator) -> np.ndarray:
        return rng.normal(size=(n, 3))

    def observe(self, x: np.ndarray, rng: Generator) -> Rows:
        """What is recorded of rows with these true features."""
        raise NotImplementedError

    def truth(self, x: np.ndarray) -> np.ndarray:
        """The mean, (n,), or the quantiles, (n, levels), at exact features and an exposure of 1."""
        return signal(x)

    def probe(self, n: int, rng: Generator) -> tuple[np.ndarray, np.ndarray]:
        """Exact features on which to judge a fit, and what it should predict there."""
        x = self.features(n, rng)
        return x, self.truth(x)

    def draw(self, n: int, rng: Generator) -> Rows:
        return self.observe(self.features(n, rng), rng)


@register
class ChangingNoise(Pathology):
    """Gaussian noise whose standard deviation grows fifteenfold along one feature."""

    levels, metric = (0.05, 0.95), "RMSE to the true 5% and 95% quantiles"

    def spread(self, x: np.ndarray) -> np.ndarray:
        return 0.1 + 1.4 / (1 + np.exp(-2 * x[:, 2]))

    def noise(self, level: np.ndarray) -> np.ndarray:
        """The quantile function of the noise at unit spread."""
        return ndtri(level)

    def observe(self, x: np.ndarray, rng: Generator) -> Rows:
        return Rows.from_arrays(x, signal(x) + self.spread(x) * self.noise(rng.uniform(size=len(x))))

    def truth(self, x: np.ndarray) -> np.ndarray:
        return signal(x)[:, None] + self.spread(x)[:, None] * self.noise(np.array(self.levels))


@register
class SkewedNoise(ChangingNoise):
    """The same spread, with exponential noise."""

    def noise(self, level: np.ndarray) -> np.ndarray:
        return -np.log1p(-level) - 1


@register
class Outliers(Pathology):
    """A fifth of the targets are far too large."""

    metric = "RMSE to the mean of the clean rows"

    def observe(self, x: np.ndarray, rng: Generator) -> Rows:
        gross = (rng.uniform(size=len(x)) < 0.2) * rng.normal(8, 3, len(x))
        return Rows.from_arrays(x, signal(x) + rng.normal(0, 0.3, len(x)) + gross)


@register
class Counts(Pathology):
    """Negative binomial counts, with θ = 2, over exposures from 0.2 to 2."""

    metric = "RMSE to the true rate"

    def truth(self, x: np.ndarray) -> np.ndarray:
        return np.exp(1 + 0.6 * signal(x))

    def outcome(self, mean: np.ndarray, rng: Generator) -> np.ndarray:
        return rng.poisson(mean * rng.gamma(2, 1 / 2, len(mean)))

    def observe(self, x: np.ndarray, rng: Generator) -> Rows:
        exposure = rng.uniform(0.2, 2, len(x))
        return Rows.from_arrays(x, self.outcome(exposure * self.truth(x), rng), exposure=exposure)


@register
class ExcessZeros(Counts):
    """Poisson counts, of which 40% are replaced by zeros."""

    def outcome(self, mean: np.ndarray, rng: Generator) -> np.ndarray:
        return rng.poisson(mean / 0.6) * (rng.uniform(size=len(mean)) < 0.6)


@register
class Claims(Counts):
    """A Poisson number of exponential amounts: a Tweedie distribution with p = 1.5 and φ = 4."""

    def outcome(self, mean: np.ndarray, rng: Generator) -> np.ndarray:
        return rng.gamma(rng.poisson(np.sqrt(mean) / 2), 2 * np.sqrt(mean))


@register
class PositiveAmounts(Counts):
    """Gamma amounts of shape 2."""

    def outcome(self, mean: np.ndarray, rng: Generator) -> np.ndarray:
        return rng.gamma(2, mean / 2)


@register
class CensoredTimes(Pathology):
    """Weibull times of shape 2, about 40% of them cut short by an independent exponential time."""

    levels, metric = (0.5,), "RMSE to the true median"

    def observe(self, x: np.ndarray, rng: Generator) -> Rows:
        time = np.exp(0.5 * signal(x)) * rng.weibull(2, len(x))
        end = rng.exponential(1.7, len(x))
        return Rows.from_arrays(x, np.minimum(time, end), event=time <= end)

    def truth(self, x: np.ndarray) -> np.ndarray:
        return np.exp(0.5 * signal(x))[:, None] * np.sqrt(np.log(2))


@register
class RareTargets(Pathology):
    """A log-normal target, judged where it is rare. Unlike the others it is judged against noisy targets."""

    metric = "RMSE on the largest 5% of targets"

    def observe(self, x: np.ndarray, rng: Generator) -> Rows:
        return Rows.from_arrays(x, np.exp(0.5 * signal(x) + rng.normal(0, 0.3, len(x))))

    def probe(self, n: int, rng: Generator) -> tuple[np.ndarray, np.ndarray]:
        rows = self.draw(20 * n, rng)
        assert rows.y is not None
        largest = np.argsort(rows.y[:, 0])[-n:]
        return rows.features.to_numpy()[largest], rows.y[largest, 0]


@register
class SelectedRows(Pathology):
    """Rows with large targets are more likely to be recorded, with a known chance."""

    metric = "RMSE to the mean before selection"

    def draw(self, n: int, rng: Generator) -> Rows:
        x = self.features(4 * n + 100, rng)
        y = signal(x) + rng.normal(size=len(x))
        chance = 0.1 + 0.85 / (1 + np.exp(-2 * y))
        kept = np.flatnonzero(rng.uniform(size=len(x)) < chance)[:n]
        return Rows.from_arrays(x[kept], y[kept], propensity=chance[kept])


@register
class NoisyInputs(Pathology):
    """A plane whose first two features are measured with errors of 0.3 to 0.9 standard deviations."""

    metric = "RMSE to the true mean at exact features"

    def truth(self, x: np.ndarray) -> np.ndarray:
        return x @ np.array([2.0, -1.0, 0.5])

    def observe(self, x: np.ndarray, rng: Generator) -> Rows:
        errors = rng.uniform(0.3, 0.9, x.shape) * np.array([1, 1, 0])
        return Rows.from_arrays(rng.normal(x, errors), rng.normal(self.truth(x), 0.5), x_error=errors)
