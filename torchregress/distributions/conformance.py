"""The test that any predictive distribution must pass."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.distributions import Distribution, MultivariateNormal

from torchregress._utils import sampling
from torchregress.distributions.adapter import as_law
from torchregress.distributions.ensemble import defines
from torchregress.distributions.law import Law

ROWS, DRAWS = 4, 4000
LEVELS = (0.02, 0.1, 0.3, 0.5, 0.7, 0.9, 0.98)

STANDARD_ERRORS = 5.5
"""A correct part strays this far in about one comparison in thirty million."""

_APPROXIMATION = 0.07
"""The error allowed in a probability that is counted from points."""

_ROUNDING = 2e-3
"""The error allowed in a probability that has a formula."""

_POINT_MASS = 0.03
"""The proportion of the draws that makes a repeated value a point mass."""


def check_distribution(distribution: Distribution) -> None:
    """Test that calibrators, regions and metrics can rely on a distribution.

    It checks shapes, that rows are independent of their batch, the support and point masses, and that the
    density, the CDF, the quantiles, the moments and the draws all describe one distribution of unit mass.
    Draws are compared on the first four rows, with a fixed seed. The caller's random state is left alone.

    Args:
        distribution: A `Law`, or a torch distribution whose draws have shape (n,) or (n, d). Give it several
            rows with different parameters.

    Raises:
        AssertionError: At the first failure, with what was expected and how to mend it.

    Examples:
        >>> check_distribution(torch.distributions.Gamma(torch.tensor([0.5, 2.0]), 1.0))
    """
    with seeded(), explained(type(distribution).__name__, "Mend the method that raised it."):
        law = as_law(distribution)
        _check_shapes(law)
        _check_rows(law)
        law = law[:ROWS] if law.sliceable else law
        draws = law.sample((DRAWS,)).double()
        _check_support(law, draws)
        _check_point_masses(law, draws)
        _check_cdf(law, draws)
        _check_density(law, draws)
        _check_moments(law, draws)


@contextmanager
def seeded() -> Iterator[None]:
    """No gradients, and the same random numbers at every run of a check."""
    # Not 0, from which `Adapted` draws the points that fresh draws are compared with.
    with sampling.fixed_seed(1), torch.no_grad():
        yield


@contextmanager
def explained(subject: str, remedy: str) -> Iterator[None]:
    """Name the subject in any failure, and make a failure with this remedy out of any other exception."""
    try:
        yield
    except AssertionError as failure:
        raise AssertionError(f"{subject}: {failure}") from failure
    except Exception as error:
        raise AssertionError(f"{subject} raised {error!r}. {remedy}") from error


def require(condition: Tensor | bool, message: str) -> None:
    """Fail unless the condition holds everywhere. Unlike `assert`, this survives `python -O`."""
    if not torch.as_tensor(condition).all():
        raise AssertionError(message)


def require_shape(name: str, value: object, shape: tuple[int, ...]) -> None:
    """Fail unless the value is a tensor of this shape."""
    found = tuple(value.shape) if isinstance(value, Tensor) else type(value).__name__
    require(found == shape, f"{name} must be a tensor of shape {shape}, not {found}. Check its axes.")


def agree(first: Tensor, second: Tensor) -> bool:
    """Whether two results are the same, up to rounding in single precision."""
    first, second = first.double(), second.double()
    return first.shape == second.shape and first.allclose(second, rtol=1e-3, atol=1e-3, equal_nan=True)


def _check_shapes(law: Law) -> None:
    n, d = *law.batch_shape, *law.event_shape
    for method, what in (("sample", "random draws"), ("log_prob", "the joint log-density")):
        require(
            defines(law, method) or (method == "sample" and law.has_rsample), f"Define {method}, for {what}."
        )
    require(type(law).points is not Law.points, "Define points(count), for draws that never change.")
    require_shape("sample()", law.sample(), (n, d))
    y = law.sample((2, 3))
    require_shape("sample((2, 3))", y, (2, 3, n, d))
    require_shape("points(5)", law.points(5), (5, n, d))
    for value in (y.float(), y[0, 0].double()):
        shape = tuple(value.shape)
        require_shape(f"log_prob of {shape}, joint over the targets,", law.log_prob(value), shape[:-1])
        require_shape(f"cdf of {shape}", law.cdf(value), shape)
        require_shape(f"cdf_below of {shape}", law.cdf_below(value), shape)
    require_shape("icdf of levels (7, 1, 1)", law.icdf(_levels(y)), (len(LEVELS), n, d))
    require_shape("mean", law.mean, (n, d))
    require_shape("variance", law.variance, (n, d))
    require_shape("covariance", law.covariance, (n, d, d))


def _check_rows(law: Law) -> None:
    n, y = law.batch_shape[0], law.sample((8,))
    require(agree(law.points(16), law.points(16)), "points must never change. Make them from fixed numbers.")
    others = torch.cat([y[:, :1], law.sample((8,))[:, 1:]], 1)
    require(
        agree(law.log_prob(y)[:, 0], law.log_prob(others)[:, 0]),
        "a row's log_prob must not depend on the other rows' values. Take no sum or mean over rows.",
    )
    if not law.sliceable:
        return
    require(
        type(law).__getitem__ is not Law.__getitem__,
        "Define __getitem__, for the distribution of some rows, or set sliceable = False.",
    )
    for rows in (slice(n - 1, n), torch.arange(n, device=y.device).flip(0)[:ROWS]):
        part = law[rows]
        pairs = {"log_prob": (part.log_prob(y[:, rows]), law.log_prob(y)[:, rows])}
        # Points that are not stratified are seeded draws, which are as good as any others.
        if law.stratified:
            pairs["points"] = part.points(16), law.points(16)[:, rows]
            pairs["cdf"] = part.cdf(y[:, rows]), law.cdf(y)[:, rows]
        for name, (alone, together) in pairs.items():
            require(
                agree(alone, together),
                f"a row's {name} must not depend on its batch, but distribution[rows] gives another. "
                "Index every parameter in __getitem__, and use the same fixed numbers in every row.",
            )


def _check_support(law: Law, draws: Tensor) -> None:
    low, high = law.ends(draws)
    require(
        draws.isfinite() & (low <= draws) & (draws <= high),
        f"draws must be finite and lie from low to high, but span {draws.min():.4g} to {draws.max():.4g}. "
        "Mend sample, or declare the true support.",
    )
    if law.discrete:
        require(draws == draws.round(), "draws must be whole numbers. Round them, or set discrete = False.")
    require(law.log_prob(draws[:256]).isfinite(), "log_prob must be finite at every draw. Mend either one.")
    for name, end, outward, probability in (("below low", low, -1, 0), ("above high", high, 1, 1)):
        ends = end.expand_as(draws[0])
        if ends.isfinite().any():
            beyond = (ends + outward * (1 + ends.abs())).where(ends.isfinite(), draws[0])
            require(law.log_prob(beyond).isneginf(), f"log_prob must be -inf {name}. Mask those values.")
            error = (law.cdf(beyond) - probability).abs()[ends.isfinite()]
            require(error < _ROUNDING, f"cdf must be {probability} {name}. Mask those values.")


def _check_point_masses(law: Law, draws: Tensor) -> None:
    value = draws.mode(0).values
    frequency = (draws == value).double().mean(0)
    common = frequency > _POINT_MASS
    if not law.discrete and not law.has_point_masses:
        require(
            ~common | (value == law.low),
            f"{frequency.max():.0%} of a row's draws are one value, which only `low` may be undeclared. "
            "Set discrete = True for whole numbers, or else has_point_masses = True.",
        )
    found = {"cdf - cdf_below": law.cdf(value) - law.cdf_below(value)}
    if law.event_shape[0] == 1:
        found["exp(log_prob)"] = law.log_prob(value).exp()[:, None]
    for name, probability in found.items():
        _compare(law, f"{name} at a point mass", probability[common], frequency[common])


def _check_cdf(law: Law, draws: Tensor) -> None:
    levels = _levels(draws)
    y = draws.quantile(levels.flatten(), dim=0, interpolation="lower")
    _compare(law, "cdf", law.cdf(y), _proportion(draws, y))
    quantiles, slack = law.icdf(levels).double(), _slack(law)
    require(
        (law.cdf(quantiles) >= levels - slack) & (law.cdf_below(quantiles) <= levels + slack),
        "icdf(p) must be the least value at which cdf reaches p. Mend icdf, or remove it to have it found.",
    )
    require(
        (_proportion(law.points(law.resolution), y) - law.cdf(y)).abs() < 1.5 * _APPROXIMATION,
        "points must be spread as draws are. Put fixed uniform numbers through the sampler's own map.",
    )


def _check_density(law: Law, draws: Tensor) -> None:
    """For any density g and set A, E_p[g / (p + g); A] = E_g[p / (p + g); A] (Meng and Wong, 1996).

    Both terms lie in [0, 1], so the test is sound whatever the tails. Here g is a Gaussian like the draws.
    """
    if law.discrete:
        own, counted = draws + torch.rand_like(draws) - 0.5, torch.ones_like(draws[..., 0], dtype=torch.bool)
    else:
        own, counted = draws, (law.cdf(draws) - law.cdf_below(draws) < _ROUNDING / 10).all(-1)
    typical = _winsorised(own)
    centred = (typical - typical.mean(0)).transpose(0, 1)
    matrix = centred.mT @ centred / DRAWS
    matrix = matrix + (1e-4 * matrix.diagonal(dim1=-2, dim2=-1) + 1e-20).diag_embed()
    gaussian = MultivariateNormal(typical.mean(0), matrix)
    other = gaussian.sample((DRAWS,))

    def log_odds(y: Tensor) -> Tensor:
        return law.log_prob(y.round() if law.discrete else y).double() - gaussian.log_prob(y)

    def sets(y: Tensor) -> Tensor:
        z = (y - gaussian.mean) / gaussian.stddev
        return torch.cat([z[..., :1].isfinite(), z > 0, z.abs() < 0.7, z * z.roll(1, -1) > 0], -1)

    drawn = ((-log_odds(own)).sigmoid() * counted)[..., None] * sets(own)
    stated = log_odds(other).sigmoid()[..., None] * sets(other)
    require(~stated.isnan(), "log_prob must never be NaN. Declare the support, and give -inf outside it.")
    allowed = STANDARD_ERRORS * ((drawn.var(0) + stated.var(0)) / DRAWS).sqrt() + _slack(law) / 4
    excess = (stated.mean(0) - drawn.mean(0)).abs() - allowed
    ratio = (stated.mean(0) / drawn.mean(0)).flatten()[excess.argmax()]
    require(
        excess <= 0,
        f"log_prob must be the log-density of the draws, with unit mass, but in places it gives {ratio:.2g} "
        "times their probability. Check its normalising constant, any Jacobian, and its parameters.",
    )


def _check_moments(law: Law, draws: Tensor) -> None:
    # Values too rare to be drawn can make a variance as large as they like, so it has only a lower bound.
    mean, variance = law.mean.double(), law.variance.double()
    require(
        ~(variance < 0.75 * _winsorised(draws).var(0)),
        "variance must be that of the draws, but it is far smaller. Square a standard deviation.",
    )
    error = (mean - draws.mean(0)).abs() / variance.maximum(draws.var(0)).sqrt()
    require(
        ~(error > STANDARD_ERRORS / math.sqrt(DRAWS) + 2 * _slack(law)),
        "mean must be that of the draws. Mend it, or remove it to have it estimated.",
    )


def _compare(law: Law, name: str, stated: Tensor, observed: Tensor) -> None:
    """Fail unless probabilities match the proportions among the draws."""
    chance = STANDARD_ERRORS * ((observed * (1 - observed) + 1 / DRAWS) / DRAWS).sqrt()
    wrong = ~((stated - observed).abs() <= chance + _slack(law))
    if wrong.any():
        raise AssertionError(
            f"{name} must match the draws, but it is {stated[wrong][0]:.3f} where their proportion is "
            f"{observed[wrong][0]:.3f}. Make it and sample describe the same distribution."
        )


def _slack(law: Law) -> float:
    return _ROUNDING if law.exact_cdf else _APPROXIMATION


def _levels(like: Tensor) -> Tensor:
    return torch.tensor(LEVELS, dtype=torch.float64, device=like.device)[:, None, None]


def _proportion(draws: Tensor, y: Tensor) -> Tensor:
    """The proportion of draws, (count, n, d), that are at most each of some values, (k, n, d)."""
    return torch.stack([(draws <= value).double().mean(0) for value in y])


def _winsorised(draws: Tensor) -> Tensor:
    return draws.clamp(*draws.quantile(draws.new_tensor([0.02, 0.98]), dim=0))
