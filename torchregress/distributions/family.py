"""What the elementwise families of distributions share."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution, constraints

LOG_LIMIT = 40.0
"""The largest exponent that is taken: its exponential can still be squared in float32."""


class Family(Distribution):
    """Independent scalar distributions, one for each entry of the parameters, which broadcast together.

    Every method accepts values outside the support. A subclass defines `log_density`, `cdf`, `mean` and
    `variance`, and `icdf` or `sample`.
    """

    support: Any = constraints.real

    def __init__(self, *parameters: Tensor) -> None:
        self.like = torch.broadcast_tensors(*parameters)[0]
        super().__init__(self.like.shape, validate_args=False)

    @property
    def arg_constraints(self) -> dict:
        return {}

    def log_density(self, value: Tensor) -> Tensor:
        """`log_prob` for values that are known to lie in the support."""
        raise NotImplementedError

    def log_prob(self, value: Tensor) -> Tensor:
        if self.support is constraints.real:
            return self.log_density(value)
        outside = ~(self.support.check(value) | value.isnan()) | value.isinf()
        return self.log_density(value.masked_fill(outside, 1)).masked_fill(outside, -math.inf)

    def sample(self, sample_shape: Any = ()) -> Tensor:
        with torch.no_grad():
            return self.icdf(self.blank(sample_shape).uniform_().clamp(min=1e-16)).to(self.like)

    def blank(self, sample_shape: Any) -> Tensor:
        """Room for draws, in float64 so that they reach far into the tails."""
        return self.like.new_empty(self._extended_shape(sample_shape), dtype=torch.float64)


def clip(x: Tensor, low: float | None = -LOG_LIMIT, high: float | None = LOG_LIMIT) -> Tensor:
    """Clamp `x` but let its gradient through, so that an output that has gone too far can come back.

    Examples:
        >>> x = torch.tensor(100.0, requires_grad=True)
        >>> clip(x).item(), torch.autograd.grad(clip(x), x)[0].item()
        (40.0, 1.0)
    """
    x = x.clone()
    x.detach().clamp_(low, high)
    return x


def special(name: str, *arguments: Tensor) -> Tensor:
    """A function of `scipy.special` that torch lacks, in float64 and without a gradient."""
    import scipy.special

    function: Callable = getattr(scipy.special, name)
    result = function(*(argument.detach().cpu().double().numpy() for argument in arguments))
    return torch.as_tensor(result, device=arguments[0].device)


def rounded(result: Tensor, value: Tensor, like: Tensor) -> Tensor:
    """A float64 result, in the type that arithmetic on a value and a parameter would have given."""
    return result.to(torch.promote_types(value.dtype, like.dtype))
