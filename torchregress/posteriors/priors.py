"""Any torch prior as one vector of parameters, with its support and a form that can be saved."""

import math
from collections.abc import Iterable, Sequence
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, distributions
from torch.distributions import Distribution, Transform, constraints, transforms

from torchregress.errors import InputError, unknown

ARGUMENTS = {
    name: arguments.split()
    for names, arguments in {
        "Normal LogNormal Cauchy Laplace Gumbel": "loc scale",
        "HalfNormal HalfCauchy": "scale",
        "Uniform": "low high",
        "Beta Kumaraswamy": "concentration1 concentration0",
        "Gamma InverseGamma": "concentration rate",
        "Exponential": "rate",
        "Chi2": "df",
        "StudentT": "df loc scale",
        "Weibull": "scale concentration",
        "Pareto": "scale alpha",
        "Dirichlet": "concentration",
        "MultivariateNormal": "loc covariance_matrix",
        "Categorical": "probs",
        "Independent": "base_dist reinterpreted_batch_ndims",
        "MixtureSameFamily": "mixture_distribution component_distribution",
        "TransformedDistribution": "base_dist transforms",
        "AffineTransform": "loc scale event_dim",
        "PowerTransform": "exponent",
        "ExpTransform SigmoidTransform SoftplusTransform TanhTransform": "",
    }.items()
    for name in names.split()
}
"""The classes that a saved prior may name, and the attributes that their constructors take in order."""


def describe(part: Any) -> Any:
    """A distribution as plain data. Raises `LookupError` for a class that is not among `ARGUMENTS`."""
    if isinstance(part, list):
        return [describe(each) for each in part]
    if not isinstance(part, Distribution | Transform):
        return part
    name = type(part).__name__
    if type(part) is not getattr(distributions, name, None):
        raise LookupError(name)
    return {"name": name, "arguments": [describe(getattr(part, key)) for key in ARGUMENTS[name]]}


def rebuild(data: Any) -> Any:
    """The inverse of `describe`."""
    if isinstance(data, list):
        return [rebuild(each) for each in data]
    if not isinstance(data, dict):
        return data
    if data["name"] not in ARGUMENTS:
        raise unknown("prior", data["name"], ARGUMENTS)
    return getattr(distributions, data["name"])(*rebuild(data["arguments"]))


def lenient(distribution: Distribution) -> Distribution:
    """Stop a distribution, and those inside it, from raising at values outside the support."""
    distribution._validate_args = False
    for part in vars(distribution).values():
        if isinstance(part, Distribution):
            lenient(part)
    return distribution


class Factor:
    """One independent factor of a prior, and the bijection from its working coordinates."""

    def __init__(self, distribution: object, stretch: bool) -> None:
        if not isinstance(distribution, Distribution):
            raise InputError(
                f"A prior is a torch distribution or a list of them, not {type(distribution).__name__}."
            )
        shape = distribution.batch_shape + distribution.event_shape
        try:
            self.support = distribution.support or constraints.real
        except NotImplementedError:
            self.support = constraints.real
        if len(shape) > 1 or self.support.is_discrete:
            raise InputError(
                f"A prior must be continuous, over a number or a vector, but {distribution} is not."
            )
        self.distribution, self.size = lenient(deepcopy(distribution)), shape.numel()
        self.bijection = self._bijection(stretch)
        self.working_size = self.bijection.inverse_shape((self.size,))[0]
        with torch.random.fork_rng():
            self.like = distribution.sample()

    def _bijection(self, stretch: bool) -> Transform:
        core = self.support
        while isinstance(core, constraints.independent):
            core = core.base_constraint
        half_line = hasattr(core, "lower_bound") != hasattr(core, "upper_bound")
        self.boxed = hasattr(core, "lower_bound") and not half_line
        if core is constraints.simplex or half_line:
            return distributions.biject_to(core)
        if stretch and self.boxed:
            normal = distributions.Normal(0.0, 1.0, validate_args=False)
            low, high = (
                torch.as_tensor(getattr(core, end)).double() for end in ("lower_bound", "upper_bound")
            )
            steps = [
                transforms.CumulativeDistributionTransform(normal),
                transforms.AffineTransform(low, high - low),
            ]
            return transforms.ComposeTransform(steps)
        return transforms.identity_transform

    def log_prob(self, theta: Tensor) -> Tensor:
        value, shape = theta.to(self.like), (*theta.shape[:-1], -1)
        inside = self.support.check(value).reshape(shape).all(-1)
        log_prob = self.distribution.log_prob(value).reshape(shape).sum(-1)
        return log_prob.where(inside & log_prob.isfinite(), -math.inf).to(theta)


class Prior:
    """A prior over vectors θ of size `d`, and working coordinates z in which it has a density.

    z is θ itself on a line or in a box, log θ on a half-line, and the broken stick of a simplex.

    Args:
        prior: A distribution over a number or a vector, or a list of independent ones.
        stretch: Whether a box too is mapped onto the line, so that a uniform prior becomes standard normal.

    Examples:
        >>> from torch.distributions import Exponential, Uniform
        >>> prior = Prior([Uniform(0.0, 2.0), Exponential(1.0)])
        >>> prior.log_prob(torch.tensor([[1.0, 0.0], [3.0, 1.0]])).exp()
        tensor([0.5000, 0.0000])
    """

    def __init__(self, prior: Distribution | Sequence[Distribution], stretch: bool = False) -> None:
        self.factors = [
            Factor(each, stretch) for each in (prior if isinstance(prior, Sequence) and prior else [prior])
        ]
        self.stretch, self.boxed = stretch, any(factor.boxed for factor in self.factors)
        self.d = sum(factor.size for factor in self.factors)
        self.working_d = sum(factor.working_size for factor in self.factors)

    def _parts(self, values: Tensor, working: bool = False) -> Iterable[tuple[Factor, Tensor]]:
        sizes = [factor.working_size if working else factor.size for factor in self.factors]
        return zip(self.factors, values.split(sizes, -1), strict=True)

    def sample(self, count: int) -> Tensor:
        """Draws of θ, (count, d)."""
        return torch.cat(
            [factor.distribution.sample((count,)).reshape(count, -1) for factor in self.factors], -1
        )

    def points(self, count: int) -> Tensor:
        """The same draws at every call, leaving torch's generator alone."""
        with torch.random.fork_rng():
            torch.manual_seed(0)
            return self.sample(count)

    def log_prob(self, theta: Tensor) -> Tensor:
        """The log-density of θ, which is -inf outside the support: (..., d) to (...)."""
        return torch.stack([factor.log_prob(part) for factor, part in self._parts(theta)]).sum(0)

    def encode(self, theta: Tensor) -> Tensor:
        """From θ to z, in float64."""
        return torch.cat(
            [
                factor.bijection.inv(part)
                for factor, part in self._parts(theta.to(self.factors[0].like.device, torch.float64))
            ],
            -1,
        )

    def decode(self, z: Tensor) -> Tensor:
        """From z to θ."""
        return torch.cat([factor.bijection(part) for factor, part in self._parts(z, working=True)], -1)

    def log_slope(self, z: Tensor) -> Tensor:
        """log |det dθ/dz|, (...)."""
        slopes = [
            factor.bijection.log_abs_det_jacobian(part, factor.bijection(part))
            .reshape(*z.shape[:-1], -1)
            .sum(-1)
            for factor, part in self._parts(z, working=True)
        ]
        return torch.stack(slopes).sum(0)

    def working_log_prob(self, z: Tensor) -> Tensor:
        """The log-density of z."""
        return self.log_prob(self.decode(z)) + self.log_slope(z)
