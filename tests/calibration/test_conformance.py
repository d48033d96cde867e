"""Our own parts pass the public checks, and broken parts do not."""

import math
from functools import partial

import pytest
import torch
from torch import distributions as D

from torchregress._utils.registry import registered
from torchregress.calibration import CTI, Calibrator, SLSConformal, SplitConformal, check_calibrator
from torchregress.distributions import Ensemble, GaussianMixture, Law, Scalar, as_law, check_distribution
from torchregress.distributions.family import (
    Gamma,
    InverseGaussian,
    NegativeBinomial,
    Poisson,
    Tweedie,
    ZeroInflatedPoisson,
)
from torchregress.distributions.flow import FlowLaw, create_flow_model
from torchregress.distributions.location import Gaussian, LogNormal, SmallestExtreme, StudentT, Weibull
from torchregress.distributions.mixed import Dequantised, WithPointMasses
from torchregress.distributions.point_masses import PointMasses
from torchregress.distributions.ratio import RatioLaw, Reference
from torchregress.distributions.scaling import TargetScaler
from torchregress.distributions.wrappers import Deferred, Relevelled, Stretched, Transformed
from torchregress.losses import SLSLoss
from torchregress.regions import Box

N = 2
FAMILIES = {
    "gaussian": lambda raw: Gaussian(raw, raw),
    "extreme": lambda raw: SmallestExtreme(raw, raw),
    "student": lambda raw: StudentT(raw, raw, torch.tensor(2.2)),
    "cauchy": lambda raw: StudentT(raw, raw, torch.tensor(1.0)),
    "log-normal": lambda raw: LogNormal(raw, raw - 1),
    "weibull": lambda raw: Weibull(raw, raw),
    "gamma": lambda raw: Gamma(raw, raw),
    "inverse gaussian": lambda raw: InverseGaussian(raw, raw),
    "tweedie": lambda raw: Tweedie(raw, raw, 1.5),
    "poisson": lambda raw: Poisson(raw + 1),
    "negative binomial": lambda raw: NegativeBinomial(raw + 2, raw),
    "zero-inflated": lambda raw: ZeroInflatedPoisson(raw + 2, raw),
}


def ensemble(family, d):
    return Ensemble(FAMILIES[family], 0.5 * torch.randn(2, N, d))


def mixture(d):
    factors = torch.eye(d) + torch.randn(N, 3, d, d).tril(-1)
    return GaussianMixture(torch.randn(N, 3), torch.randn(N, 3, d), factors)


def flow(d):
    network = create_flow_model(d, 2, n_transforms=1, hidden_features=8)
    for parameter in network.parameters():
        torch.nn.init.normal_(parameter, std=0.2)
    return FlowLaw(network, 0.3 * torch.randn(2, N, d * (d + 3) // 2 + 2), d)


def ratio(d):
    y, reference = torch.randn(500, d), Reference(d, d)
    reference.fit(y + torch.randn(500, d), y)
    return RatioLaw(lambda outputs, y: -(y - outputs).square().sum(-1) / 2, reference, torch.randn(1, N, d))


def adapted(d):
    return as_law(D.Laplace(torch.randn(N, d), 1.0))


def bent(d):
    scaler = TargetScaler(d)
    scaler.knee.fill_(2), scaler.centre.fill_(1), scaler.spread.fill_(0.5), scaler.power.fill_(0.5)
    return scaler


def in_range(law):
    scaler = TargetScaler(law.event_shape[0])
    scaler.range.low.fill_(-2), scaler.range.high.fill_(3), scaler.range.opened.fill_(True)
    return Transformed(law, scaler)


def with_masses(law):
    d = law.event_shape[0]
    y, scaler = torch.randn(500, d).double().clamp(min=-0.5), TargetScaler(d)
    y[(y > 0.5) & (y < 1)] = 0.75
    return WithPointMasses(law, scaler, PointMasses.fit(y, d * [y.new_tensor([-0.5, 0.75])], scaler))


WRAPPERS = {
    "plain": lambda law: law,
    "deferred": lambda law: Deferred(lambda rows: law[rows["index"]], {"index": torch.arange(N)}, 1),
    "transformed": lambda law: Transformed(law, TargetScaler(law.event_shape[0])),
    "relevelled": lambda law: Relevelled(law, torch.tensor([-5, 0.0, 5]), torch.tensor([-5, 0.5, 5])),
    "bent": lambda law: Transformed(law, bent(law.event_shape[0])),
    "in a range": in_range,
    "stretched": lambda law: Stretched(law, torch.full(law.event_shape, 1.7)),
    "with masses": with_masses,
    "dequantised": lambda law: Dequantised(with_masses(law)),
}
REAL = {"mixture": mixture, "flow": flow, "ratio": ratio, "adapted": adapted}
REAL["ensemble"] = partial(ensemble, "gaussian")
BOUNDED = {name: partial(ensemble, name) for name in ("gamma", "tweedie", "poisson")}
BOUNDED["masses"] = lambda d: with_masses(mixture(d))
# The other wrappers move values on the whole real line.
PAIRS = [(w, b) for w in WRAPPERS for b in REAL] + [(w, b) for w in list(WRAPPERS)[:4] for b in BOUNDED]


@pytest.mark.parametrize(
    ("wrapper", "base", "d"), [(w, b, d) for w, b in PAIRS for d in (1, 2) if (w, d) != ("relevelled", 2)]
)
def test_every_wrapper_over_every_base_conforms(wrapper, base, d):
    check_distribution(WRAPPERS[wrapper]((REAL | BOUNDED)[base](d)))


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family_conforms(family):
    check_distribution(Scalar(ensemble(family, 1)))
    check_distribution(FAMILIES[family](0.5 * torch.randn(N, 2)))


@pytest.mark.parametrize(
    "build",
    [
        lambda: D.Normal(torch.randn(50), 2.0),
        lambda: D.StudentT(3.0, torch.randn(3)),
        lambda: D.Beta(torch.tensor([0.5, 3.0]), 2.0),
        lambda: D.Uniform(torch.zeros(2), torch.tensor([1.0, 5.0])),
        lambda: D.Poisson(torch.tensor([0.5, 30.0])),
        lambda: D.MultivariateNormal(torch.randn(3, 6), torch.eye(6) + 2),
    ],
)
def test_torchs_distributions_conform_and_the_random_state_is_left_alone(build):
    distribution = build()
    state = torch.get_rng_state()
    check_distribution(distribution)
    assert torch.get_rng_state().equal(state)


class Logistic(Law):
    def __init__(self, loc):
        self.loc = loc
        super().__init__(*loc.shape)

    def __getitem__(self, rows):
        return type(self)(self.loc[rows])

    def log_prob(self, value):
        z = value - self.loc
        return (-z - 2 * torch.nn.functional.softplus(-z)).sum(-1)

    def cdf(self, value):
        return (value - self.loc).sigmoid()

    def sample(self, sample_shape=()):
        return self.loc + torch.rand(*sample_shape, *self.loc.shape).logit(1e-7)

    def points(self, count):
        levels = torch.quasirandom.SobolEngine(self.loc.shape[1], scramble=True, seed=0).draw(count)
        return self.loc + levels[:, None].logit(1e-7)


def same_noise(self, shape=()):
    return self.loc + torch.rand(*shape, len(self.loc), 1).logit(1e-7)


def narrow(self, y):
    return Logistic.log_prob(self, self.loc + 1.5 * (y - self.loc)) + 2 * math.log(1.5)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"points": Law.points}, "Define points"),
        ({"__getitem__": Law.__getitem__}, "Define __getitem__"),
        ({"log_prob": lambda self, y: -(y - self.loc).abs()}, "log_prob of .* shape"),
        ({"log_prob": lambda self, y: Logistic.log_prob(self, y - y.mean(-2, True))}, "other rows"),
        ({"__getitem__": lambda self, rows: type(self)(self.loc[rows] * 0)}, "depend on its batch"),
        ({"points": lambda self, count: self.sample((count,))}, "never change"),
        ({"points": lambda self, count: Logistic.points(self, count) + 1}, "points must be spread"),
        ({"low": 0.0}, "true support"),
        ({"low": -50.0}, "-inf below low"),
        ({"discrete": True}, "whole numbers"),
        ({"sample": lambda self, shape=(): Logistic.sample(self, shape).clamp(max=1)}, "has_point_masses"),
        ({"cdf": lambda self, y: (1.3 * (y - self.loc)).sigmoid()}, "cdf must match the draws"),
        ({"icdf": lambda self, p: self.loc + torch.special.ndtri(p)}, "icdf"),
        ({"log_prob": lambda self, y: Logistic.log_prob(self, y) + 0.15}, "unit mass"),
        ({"log_prob": narrow}, "log-density of the draws"),
        ({"sample": same_noise}, "log-density of the draws"),
        ({"mean": property(lambda self: self.loc + 0.5)}, "mean must"),
        ({"variance": property(lambda self: torch.full_like(self.loc, math.pi / 3**0.5))}, "variance must"),
        ({"cdf": lambda self, y: self.missing}, "raised AttributeError"),
    ],
)
def test_a_broken_distribution_is_caught(fault, message):
    with pytest.raises(AssertionError, match=f"Broken.*{message}"):
        check_distribution(type("Broken", (Logistic,), fault)(torch.randn(3, 2)))


def test_a_wrong_probability_at_a_point_mass_is_caught():
    class Halved(Tweedie):
        def log_density(self, value):
            return super().log_density(value) - math.log(2) * (value == 0)

    with pytest.raises(AssertionError, match=r"log_prob\) at a point mass"):
        check_distribution(Halved(torch.zeros(2), torch.zeros(2), 1.5))


OURS = {
    name: cls for name, cls in registered(Calibrator).items() if cls.__module__.startswith("torchregress")
}
OURS |= {
    "SLSConformal": lambda: SLSConformal(SLSLoss(d=2, context_dim=4, K=2, hidden_dim=8)),
    "per row": partial(CTI, per_row=True),
    "normalised": partial(SplitConformal, normalize_fn=lambda y_pred, x: x[:, 1].exp()),
}


@pytest.mark.parametrize("name", OURS)
def test_every_calibrator_conforms_and_is_left_alone(name):
    calibrator = OURS[name]()
    check_calibrator(calibrator)
    assert not calibrator.calibrated and calibrator.alpha == 0.1


class Cube(Calibrator):
    accepts = frozenset({"tensor"})

    def score(self, y_pred, target, x):
        return (target - y_pred).abs().amax(1)

    def region(self, y_pred, threshold, x):
        return Box(y_pred - threshold[:, None], y_pred + threshold[:, None])


class Forgetful(Cube):
    unit = 1.0

    def score(self, y_pred, target, x):
        self.unit = self.unit if self.calibrated else target.std().item()
        return super().score(y_pred, target, x) / self.unit

    def region(self, y_pred, threshold, x):
        return super().region(y_pred, threshold * self.unit, x)


class Cramped(Box):
    def bounds(self):
        return self.lower + 0.5, self.upper


def pooled(self, n, **_):
    return self.scores.quantile(1 - self.alpha).expand(n)


def test_the_unbroken_parts_conform():
    check_distribution(Logistic(torch.randn(3, 2)))
    check_calibrator(Cube())


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"accepts": "tensor"}, "accepts must be a set"),
        ({"accepts": Calibrator.accepts}, "leave 'quantiles' out"),
        ({"region": Calibrator.region}, "define region"),
        ({"score": lambda self, p, y, x: (y - p).abs()}, "one number for each row"),
        ({"score": lambda self, p, y, x: (y - p).log().amax(1)}, "NaN"),
        ({"score": lambda self, p, y, x: Cube.score(self, p, y, x) / y.std()}, "on its batch"),
        ({"score": lambda self, p, y, x: (y - p).norm(dim=1)}, "rows disagree"),
        ({"region": lambda self, p, t, x: Cube.region(self, p, t.mean().expand_as(t), x)}, "rows disagree"),
        ({"region": lambda self, p, t, x: (p - t[:, None], p + t[:, None])}, "return a Region"),
        ({"region": lambda self, p, t, x: Cube.region(self, p, t + 0 * t, x)}, "infinite threshold"),
        ({"region": lambda self, p, t, x: Cramped(*Cube.region(self, p, t, x).bounds())}, "enclose"),
        ({"thresholds": lambda self, n, **_: self.scores.median().expand(n)}, "coverage of all rows"),
        ({"thresholds": pooled}, "coverage of each group"),
        ({"boxes": True}, "Define censored_score"),
    ],
)
def test_a_broken_calibrator_is_caught(fault, message):
    with pytest.raises(AssertionError, match=f"Broken.*{message}"):
        check_calibrator(type("Broken", (Cube,), fault)())


def test_unsaved_state_and_false_boxes_are_caught():
    with pytest.raises(AssertionError, match="same regions from its state_dict"):
        check_calibrator(Forgetful())
    with pytest.raises(AssertionError, match="fill its bounds"):
        check_calibrator(type("Broken", (CTI,), {"boxes": True})(), n_targets=[2])
