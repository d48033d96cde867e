"""Any torch prior as one vector of parameters, with its support."""

import math
from collections.abc import Iterable, Sequence
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, distributions
from torch.distributions import Distribution, Transform, constraints, transforms

from torchregress._utils.errors import InputError


def on_cpu(values: Any) -> Tensor:
    """Numbers as float64 on the CPU. They move before they widen, since some devices have no float64."""
    if isinstance(values, Tensor):
        return values.cpu().double()
    return torch.as_tensor(values, dtype=torch.float64)


def lenient(distribution: Distribution) -> Distribution:
    """Stop a distribution, and those inside it, from raising at values outside the support."""
    distribution._validate_args = False
    for part in vars(distribution).values():
        if isinstance(part, Distribution):
            lenient(part)
    return distribution


class Factor:
    """One independent factor of a prior, and the bijection from its working coordinates.

    The distribution stays on its own device. What goes in and out is on the CPU.
    """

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
        core = self.support
        while isinstance(core, constraints.independent):
            core = core.base_constraint
        self.simplex = core is constraints.simplex
        self.low = on_cpu(getattr(core, "lower_bound", 0 if self.simplex else -math.inf))
        self.high = on_cpu(getattr(core, "upper_bound", math.inf))
        self.boxed = bool(self.low.isfinite().all() and self.high.isfinite().all())
        self.bijection = self._bijection(stretch)
        self.working_size = self.bijection.inverse_shape((self.size,))[0]
        with torch.random.fork_rng():
            self.like = distribution.sample()

    def _bijection(self, stretch: bool) -> Transform:
        if self.simplex:
            return distributions.biject_to(constraints.simplex)
        if self.boxed and stretch:
            normal = distributions.Normal(0.0, 1.0, validate_args=False)
            steps = [
                transforms.CumulativeDistributionTransform(normal),
                transforms.AffineTransform(self.low, self.high - self.low),
            ]
            return transforms.ComposeTransform(steps)
        if self.low.isfinite().all() and not self.boxed:
            return distributions.biject_to(constraints.greater_than(self.low))
        if self.high.isfinite().all() and not self.boxed:
            return distributions.biject_to(constraints.less_than(self.high))
        return transforms.identity_transform

    def log_prob(self, theta: Tensor) -> Tensor:
        value, shape = theta.to(self.like.dtype).to(self.like.device), (*theta.shape[:-1], -1)
        inside = self.support.check(value).reshape(shape).all(-1)
        log_prob = self.distribution.log_prob(value).reshape(shape).sum(-1)
        return log_prob.where(inside & log_prob.isfinite(), -math.inf).cpu().to(theta.dtype)

    def interior(self, theta: Tensor) -> Tensor:
        """Whether θ lies strictly between the bounds, once it is rounded to the distribution's dtype."""
        rounded = theta.to(self.like.dtype).double()
        return ((self.low < rounded) & (rounded < self.high)).all(-1)


class Prior:
    """A prior over vectors θ of size `d`, and working coordinates z in which it has a density.

    z is θ itself on a line or in a box, log θ on a half-line, and the broken stick of a simplex. Results
    are on the CPU, and `device` is where the distribution itself lies.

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
        self.device = self.factors[0].like.device
        self.d = sum(factor.size for factor in self.factors)
        self.working_d = sum(factor.working_size for factor in self.factors)

    def _parts(self, values: Tensor, working: bool = False) -> Iterable[tuple[Factor, Tensor]]:
        sizes = [factor.working_size if working else factor.size for factor in self.factors]
        return zip(self.factors, values.split(sizes, -1), strict=True)

    def sample(self, count: int) -> Tensor:
        """Draws of θ, (count, d)."""
        return torch.cat(
            [factor.distribution.sample((count,)).cpu().reshape(count, -1) for factor in self.factors], -1
        )

    def points(self, count: int, seed: int = 0) -> Tensor:
        """The same draws at every call, leaving torch's generator alone."""
        with torch.random.fork_rng():
            torch.manual_seed(seed)
            return self.sample(count)

    def log_prob(self, theta: Tensor) -> Tensor:
        """The log-density of θ, which is -inf outside the support: (..., d) to (...)."""
        return torch.stack([factor.log_prob(part) for factor, part in self._parts(theta)]).sum(0)

    def encode(self, theta: Tensor) -> Tensor:
        """From θ to z, in float64."""
        return torch.cat(
            [factor.bijection.inv(part) for factor, part in self._parts(on_cpu(theta))],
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
        """The log-density of z. It is -inf where θ rounds on to a bound, which has no z of its own."""
        theta = self.decode(z)
        log_prob = self.log_prob(theta) + self.log_slope(z)
        return log_prob.where(self.interior(theta), -math.inf)

    def interior(self, theta: Tensor) -> Tensor:
        """Whether θ lies strictly between the bounds of the support: (..., d) to (...)."""
        return torch.stack([factor.interior(part) for factor, part in self._parts(theta)]).all(0)
