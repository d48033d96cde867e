import pytest
import torch
from scipy import stats
from torch.distributions import Normal, Poisson, StudentT

from torchregress import calibration
from torchregress.distributions import Ensemble
from torchregress.distributions.mixture import GaussianMixture
from torchregress.predictions import Point, Quantiles
from torchregress.report import Evidence

N, CALIBRATION, LEVELS = 600, 300, (0.05, 0.25, 0.5, 0.75, 0.95)


class Counts(Poisson):
    def cdf(self, value):
        return torch.special.gammaincc(value.floor() + 1, self.rate)


def gaussian(mean, scale=1.0):
    outputs = torch.cat([mean, scale + 0 * mean], -1)[None]
    return Ensemble(lambda both: Normal(*both.chunk(2, -1)), outputs)


def poisson(rate):
    return Ensemble(Counts, rate[None])


def mixture(centres):
    n, count, d = centres.shape
    return GaussianMixture(torch.zeros(n, count), centres, torch.eye(d).expand(n, count, d, d))


def quantiles(mean, scale=1.0):
    return Quantiles(LEVELS, torch.stack([mean + scale * stats.norm.ppf(level) for level in LEVELS], 1))


def mean(x, d=1):
    return 2 * x[:, :d]


def noise(x, d=1):
    return torch.randn(len(x), d)


def scale(x):
    return (0.5 * x[:, 1:2]).exp()


def rate(x):
    return (1 + 0.5 * x[:, :1]).exp()


def side(x):
    return noise(x).sign()


# Each case maps features to the targets and to a prediction of them.
SOUND = {
    "gaussian": (lambda x: mean(x) + scale(x) * noise(x), lambda x: gaussian(mean(x), scale(x))),
    "three targets": (lambda x: mean(x, 3) + noise(x, 3), lambda x: gaussian(mean(x, 3))),
    "two modes": (
        lambda x: mean(x, 2) + 2.5 * side(x) + noise(x, 2),
        lambda x: mixture(torch.stack([mean(x, 2) - 2.5, mean(x, 2) + 2.5], 1)),
    ),
    "counts": (lambda x: torch.poisson(rate(x)), lambda x: poisson(rate(x))),
    "quantiles": (lambda x: mean(x) + scale(x) * noise(x), lambda x: quantiles(mean(x), scale(x))),
    "point": (lambda x: mean(x) + noise(x), lambda x: Point(mean(x))),
}
FAULTY = {
    "collapsed": (lambda x: mean(x) + noise(x), lambda x: gaussian(mean(x), 0.1)),
    "collapsed quantiles": (lambda x: mean(x) + noise(x), lambda x: quantiles(mean(x), 0.1)),
    "partly collapsed": (
        lambda x: mean(x) + noise(x),
        lambda x: gaussian(mean(x), 1 - 0.9 * (x[:, 2:3] > 1)),
    ),
    "noisy slice": (
        lambda x: mean(x) + (1 + 2 * (x[:, 2:3] > 0.85)) * noise(x),
        lambda x: gaussian(mean(x), 1.6),
    ),
    "two modes": (lambda x: mean(x) + 2.5 * side(x) + noise(x), lambda x: gaussian(mean(x), 2.7)),
    "ignored mode": (lambda x: mean(x) + 8 * (noise(x) > 0.85) + noise(x), lambda x: gaussian(mean(x))),
    "two modes, point": (lambda x: mean(x) + 2.5 * side(x) + noise(x), lambda x: Point(mean(x))),
    "diagonal modes": (
        lambda x: mean(x, 3) + 1.3 * side(x) + noise(x, 3),
        lambda x: gaussian(mean(x, 3), 1.64),
    ),
    "overdispersed": (
        lambda x: torch.poisson(rate(x) * (0.6 * noise(x) - 0.18).exp()),
        lambda x: poisson(rate(x)),
    ),
    "zeros": (lambda x: torch.poisson(rate(x)) * (noise(x) < 0.85), lambda x: poisson(0.8 * rate(x))),
    "heavy tails": (lambda x: mean(x) + StudentT(2.5).sample((len(x), 1)), lambda x: gaussian(mean(x), 2.0)),
    "skewed": (lambda x: 20 + mean(x) + noise(x).exp(), lambda x: gaussian(21.65 + mean(x), 2.1)),
    "curved": (lambda x: mean(x) + x[:, 1:2] ** 2 + noise(x), lambda x: gaussian(mean(x) + 1, 1.7)),
    "changing noise": (lambda x: mean(x) + scale(x) * noise(x), lambda x: Point(mean(x))),
    "correlated": (lambda x: mean(x, 2) + noise(x) + noise(x, 2), lambda x: gaussian(mean(x, 2), 1.41)),
    "useless": (lambda x: mean(x) + noise(x), lambda x: gaussian(0 * mean(x), 2.24)),
}


def simulate(case, n=N, drift=0.0, **changes):
    draw, predict = case
    held, x = torch.randn(CALIBRATION, 4), torch.randn(n, 4)
    calibrator, y = calibration.JointBox(0.1).calibrate(predict(held), draw(held)), draw(x) + drift
    fields = {
        "features": ["a", "b", "c", "d"],
        "targets": [f"y{j}" for j in range(y.shape[1])],
        "examples": lambda count: calibrator.predict_region(predict(x[:count])),
    }
    region = calibrator.predict_region(predict(x))
    return Evidence(x, y, predict(x), region, 0.9, CALIBRATION, **fields | changes)


@pytest.fixture
def sound():
    return lambda name, **changes: simulate(SOUND[name], **changes)


@pytest.fixture
def faulty():
    return lambda name, **changes: simulate(FAULTY[name], **changes)
