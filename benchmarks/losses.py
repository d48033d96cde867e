"""Time each loss against its formula written inline, forward and backward.

A loss passes if it takes at most 1.5 times the formula's CPU time, plus a fixed 100 microseconds
for the module call and the checks, which matters only for small batches.
"""

import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor
from torch.nn.functional import huber_loss, softplus
from torch.special import log_ndtr

from benchmarks.timing import seconds
from torchregress import losses as L

LIMIT = 1.5
FIXED_MICROSECONDS = 100
QUICK = {"sizes": (256,), "rounds": 1}
LOG_2PI = math.log(2 * math.pi)

Case = tuple[L.Loss, tuple, Callable[[], Tensor]]
"""A loss, its arguments, and its formula for each entry."""


def real_cases(a: Tensor, b: Tensor, c: Tensor, y: Tensor) -> Iterator[Case]:
    def gaussian(beta: float = 0) -> Tensor:
        log_variance = b.clamp(math.log(1e-6), 30)
        plain = 0.5 * (LOG_2PI + log_variance + (y - a) ** 2 / log_variance.exp())
        return plain * (beta * log_variance.detach()).exp() if beta else plain

    def student() -> Tensor:
        df = 2 + c.exp()
        constant = ((df + 1) / 2).lgamma() - (df / 2).lgamma() - (math.pi * df).log() / 2
        return b - constant + (df + 1) / 2 * (((y - a) / b.exp()) ** 2 / df).log1p()

    adaptive = L.AdaptiveRobustLoss()

    def barron_likelihood() -> Tensor:
        alpha, scale = 2 * adaptive.raw_alpha.sigmoid(), adaptive.log_scale.exp()

        def rho(square: Tensor) -> Tensor:
            return (2 - alpha) / alpha * ((square / (2 - alpha) + 1) ** (alpha / 2) - 1)

        return rho(((y - a) / scale) ** 2) + ((-rho(adaptive.nodes)).exp() @ adaptive.widths * scale).log()

    yield L.GaussianNLLLoss(), ((a, b), y), gaussian
    yield L.BetaNLLLoss(), ((a, b), y), lambda: gaussian(0.5)
    yield L.StudentTLoss(), ((a, b, c), y), student
    yield adaptive, (a, y), barron_likelihood
    yield L.MSELoss(), (a, y), lambda: (y - a) ** 2
    yield L.MAELoss(), (a, y), lambda: (y - a).abs()
    yield L.WeightedHuberLoss(), (a, y), lambda: huber_loss(a, y, reduction="none")
    yield L.CauchyLoss(2), (a, y), lambda: (((y - a) / 2) ** 2).log1p()
    yield L.TukeyBiweightLoss(3), (a, y), lambda: 1.5 * (1 - (1 - ((y - a) / 3) ** 2).clamp(min=0) ** 3)
    yield L.BarronLoss(0.5, 2), (a, y), lambda: 3 * ((((y - a) / 2) ** 2 / 1.5 + 1) ** 0.25 - 1)


def rate_cases(a: Tensor, b: Tensor, y: Tensor) -> Iterator[Case]:
    k, z = torch.poisson(y.exp()), y.exp()

    def negative_binomial() -> Tensor:
        mu, theta = a.exp(), b.exp()
        total = (mu + theta).log()
        return (
            theta.lgamma() + (k + 1).lgamma() - (k + theta).lgamma() - theta * (b - total) - k * (a - total)
        )

    def inflated() -> Tensor:
        rate = a.exp()
        return softplus(b) - torch.where(k == 0, b.logaddexp(-rate), k * a - rate - (k + 1).lgamma())

    yield L.PoissonDevianceLoss(), (a, k), lambda: a.exp() - k + k.xlogy(k) - k * a
    yield L.TweedieLoss(1.5), (a, z), lambda: -4 * z**0.5 + 2 * z * (-a / 2).exp() + 2 * (a / 2).exp()
    yield L.GammaLoss(), (a, z), lambda: a - z.log() + z / a.exp() - 1
    yield L.InverseGaussianLoss(), (a, z), lambda: (z / a.exp() - 1) ** 2 / (2 * z)
    yield L.NegativeBinomialNLLLoss(), ((a, b), k), negative_binomial
    yield L.ZeroInflatedPoissonNLLLoss(), ((a, b), k), inflated


def censored_cases(a: Tensor, b: Tensor, y: Tensor) -> Iterator[Case]:
    codes, times = torch.randint_like(y, -1, 2), y.exp()

    def normal(value: Tensor, log_scale: Tensor, jacobian: Tensor | float) -> Tensor:
        z = (value - a) / log_scale.exp()
        return torch.where(codes == 0, (z**2 + LOG_2PI) / 2 + log_scale + jacobian, -log_ndtr(-codes * z))

    def weibull() -> Tensor:
        log_times = times.log()
        hazard = (z := (log_times - a) / b.exp()).exp()
        censored = torch.where(codes > 0, hazard, -(-(-hazard).expm1()).log())
        return torch.where(codes == 0, hazard - z + b + log_times, censored)

    def pinball() -> Tensor:
        return 0.3 * (y - a).relu() * (codes >= 0) + 0.7 * (a - y).relu() * (codes <= 0)

    yield L.CensoredGaussianNLLLoss(), ((a, b), y, codes), lambda: normal(y, b / 2, 0)
    yield L.AFTLoss(), ((a, b), times, codes), lambda: normal(log_times := times.log(), b, log_times)
    yield L.WeibullAFTLoss(), ((a, b), times, codes), weibull
    yield L.CensoredQuantileLoss(0.3), (a, y, codes), pinball


def level_cases(a: Tensor, y: Tensor) -> Iterator[Case]:
    levels = [0.1, 0.5, 0.9]
    several, q = torch.randn(len(y), 3, requires_grad=True), torch.tensor(levels)

    def pinball(r: Tensor, q: Tensor | float) -> Tensor:
        return torch.maximum(q * r, (q - 1) * r)

    def square(r: Tensor, q: Tensor | float) -> Tensor:
        return 2 * r**2 * torch.where(r >= 0, q, 1 - q)

    def crossing() -> Tensor:
        return 10 * (several[:, :-1] - several[:, 1:]).relu().sum(1)

    yield L.QuantileLoss(0.3), (a, y), lambda: pinball(y - a, 0.3)
    yield L.ExpectileLoss(0.3), (a, y), lambda: square(y - a, 0.3)
    yield L.MultiQuantileLoss(levels), (several, y), lambda: pinball(y - several, q)
    yield L.MultiExpectileLoss(levels), (several, y), lambda: square(y - several, q)
    yield L.QuantileCrossoverLoss(levels), (several, y), lambda: pinball(y - several, q).mean(1) + crossing()
    yield L.ExpectileCrossoverLoss(levels), (several, y), lambda: square(y - several, q).mean(1) + crossing()


def weighted_cases(a: Tensor, y: Tensor) -> Iterator[Case]:
    density, lds, chance = L.DensityWeightedLoss(), L.LDSLoss(), torch.rand_like(y)
    density.fit_density(y)
    lds.fit(y)

    def looked_up(loss: L.LDSLoss | L.DensityWeightedLoss) -> Tensor:
        bins = ((y - loss.origin) / loss.step).long().clamp(0, len(loss.table) - 1)
        return loss.table.gather(0, bins) * (y - a) ** 2

    def propensity() -> Tensor:
        weights = 1 / chance.clamp(0.01, 0.99)
        return weights / weights.mean() * (y - a) ** 2

    yield density, (a, y), lambda: looked_up(density)
    yield lds, (a, y), lambda: looked_up(lds)
    yield L.FocalRLoss(), (a, y), lambda: (0.2 * (r := y - a).abs()).sigmoid() * r**2
    yield L.PropensityWeightedLoss(), (a, y, chance), propensity


def joint_cases(y: Tensor) -> Iterator[Case]:
    x, pair = torch.randn(len(y), 2), torch.randn(len(y), 2, requires_grad=True)
    covariance, cross = torch.eye(2) + 0.5, torch.tensor([[0.02, 0.01]])
    model = torch.nn.Sequential(torch.nn.Linear(2, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1))

    def multivariate() -> Tensor:
        root = torch.linalg.cholesky(covariance)
        white = torch.linalg.solve_triangular(root, (x - pair).T, upper=False)
        return (white**2).sum(0) / 2 + root.diagonal().log().sum() + LOG_2PI

    def propagated(correlated: bool) -> Tensor:
        mean = model(at := x.clone().requires_grad_())
        (slopes,) = torch.autograd.grad(mean.sum(), at, create_graph=True)
        variance = 0.09 * (slopes**2).sum(1, keepdim=True) + 0.25
        variance = variance - 2 * slopes @ cross.T if correlated else variance
        return (LOG_2PI + variance.log() + (y - mean) ** 2 / variance) / 2

    def orthogonal() -> Tensor:
        true, last, rate = x, torch.zeros_like(x), torch.ones_like(y)
        for _ in range(5):
            mean = model(at := true.clone().requires_grad_())
            (slopes,) = torch.autograd.grad(mean.sum(), at)
            error = y - mean.detach() + (slopes * (true - x)).sum(1, keepdim=True)
            move = x + 0.09 * slopes * error / (0.09 * (slopes**2).sum(1, keepdim=True) + 0.25) - true
            rate = torch.where((move * last).sum(1, keepdim=True) >= 0, rate, rate / 2)
            true, last = true + rate * move, move
        return ((true - x) ** 2).sum(1, keepdim=True) / 0.09 + (y - model(true)) ** 2 / 0.25

    yield L.MultivariateGaussianLoss(), (pair, x, covariance), multivariate
    yield L.FunctionalEIVLoss(model, 0.3, 0.5), (x, y), lambda: propagated(False)
    yield L.StructuralEIVLoss(model, 0.3, 0.5, cross), (x, y), lambda: propagated(True)
    yield L.OrthogonalDistanceRegressionLoss(model, 0.3, 0.5), (x, y), orthogonal


def cases(n: int) -> Iterator[Case]:
    a, b, c = (torch.randn(n, 1).div(3).requires_grad_() for _ in range(3))
    y = torch.randn(n, 1)
    yield from real_cases(a, b, c, y)
    yield from rate_cases(a, b, y)
    yield from censored_cases(a, b, y)
    yield from level_cases(a, y)
    yield from weighted_cases(a, y)
    yield from joint_cases(y)


def measure(case: Case, n: int, rounds: int) -> dict:
    loss, arguments, formula = case
    steps = (lambda: loss(*arguments)), (lambda: formula().mean())
    torch.testing.assert_close(steps[0](), steps[1](), rtol=1e-3, atol=0)
    passes = (lambda step=step: step().backward() for step in steps)
    ours, inline = (1e6 * each for each in seconds(*passes, rounds=rounds, calls=max(1, 5000 // n)))
    return {
        "loss": type(loss).__name__,
        "rows": n,
        "microseconds": round(ours),
        "inline_microseconds": round(inline),
        "ratio": round(ours / inline, 2),
        "passed": ours <= LIMIT * inline + FIXED_MICROSECONDS,
    }


def run(sizes: tuple[int, ...] = (256, 1_000_000), rounds: int = 5) -> list[dict]:
    """One row for each loss and batch size."""
    return [measure(case, n, rounds) for n in sizes for case in cases(n)]
