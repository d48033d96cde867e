"""Torch's own distributions, seen as a `Law`, and a `Law` of one target seen as one of theirs."""

from contextlib import suppress
from functools import cached_property
from typing import Any, Self, cast

import torch
from torch import Tensor
from torch.distributions import Distribution, Independent, MixtureSameFamily, Normal, constraints

from torchregress._utils import sampling
from torchregress._utils.errors import InputError
from torchregress._utils.linalg import invert
from torchregress.distributions.ensemble import cdf_anywhere, log_prob_anywhere, log_prob_in, support_of
from torchregress.distributions.law import Expanded, Law
from torchregress.distributions.mixture import GaussianMixture


def as_law(distribution: Distribution) -> Law:
    """The `Law` of a distribution whose draws have shape (n,) or (n, d).

    Examples:
        >>> law = as_law(torch.distributions.Exponential(torch.ones(5)))
        >>> law.batch_shape, law.event_shape, law.low
        (torch.Size([5]), torch.Size([1]), 0.0)
    """
    if isinstance(distribution, Law):
        return distribution
    if isinstance(distribution, Scalar):
        return distribution.law
    shape = distribution.batch_shape + distribution.event_shape
    if not distribution.batch_shape or len(shape) > 2:
        raise InputError(
            "Give a distribution for each row, with draws of shape (n,) or (n, d). This one has "
            f"batch shape {tuple(distribution.batch_shape)} and events {tuple(distribution.event_shape)}."
        )
    if isinstance(distribution, Independent):
        return as_law(distribution.base_dist)
    return _gaussian_mixture(distribution) or Adapted(distribution)


class Adapted(Law):
    """Any distribution with `log_prob` and `sample`. What else it offers is used, and the rest is estimated.

    Without a CDF, its points are draws from a fixed seed, which vary with the other rows of the batch.
    """

    def __init__(self, distribution: Distribution) -> None:
        self.distribution = distribution
        self.shape = distribution.batch_shape + distribution.event_shape
        self.low, self.high, self.discrete = support_of(distribution)
        self.sliceable = _take(distribution, slice(1)) is not None
        super().__init__(self.shape[0], self.shape[1:].numel())
        self.stratified = self.exact_cdf

    def __getitem__(self, rows: slice | Tensor) -> Self:
        if (taken := _take(self.distribution, rows)) is None:
            raise InputError(f"A {type(self.distribution).__name__} cannot be indexed. Index its parameters.")
        return type(self)(taken)

    @cached_property
    def like(self) -> Tensor:
        return self._seeded(1)[0]

    @cached_property
    def exact_cdf(self) -> bool:
        with suppress(NotImplementedError):
            return not self.distribution.event_shape and self._cdf(self.like) is not None
        return False

    @property
    def mean(self) -> Tensor:
        with suppress(NotImplementedError):
            return self._widen(self.distribution.mean)
        return self._seeded(self.resolution).mean(0)

    @property
    def variance(self) -> Tensor:
        with suppress(NotImplementedError):
            return self._widen(self.distribution.variance)
        return self._seeded(self.resolution).var(0)

    def log_prob(self, value: Tensor) -> Tensor:
        log_prob = log_prob_anywhere(self.distribution, self._narrow(value))
        return log_prob.sum(-1) if len(self.distribution.batch_shape) == 2 else log_prob

    def log_prob_between(self, lower: Tensor, upper: Tensor) -> Tensor:
        if not self.exact_cdf:
            return super().log_prob_between(lower, upper)
        return self._widen(log_prob_in(self.distribution, self._narrow(lower), self._narrow(upper))).sum(-1)

    def cdf(self, value: Tensor) -> Tensor:
        return self._cdf(value) if self.exact_cdf else super().cdf(value)

    def icdf(self, value: Tensor) -> Tensor:
        if self.exact_cdf:
            with suppress(NotImplementedError):
                return self._widen(self.distribution.icdf(self._narrow(value)))
        return super().icdf(value)

    def sample(self, sample_shape: Any = ()) -> Tensor:
        return self._widen(self.distribution.sample(sample_shape))

    def points(self, count: int) -> Tensor:
        if not self.exact_cdf:
            return self._seeded(count)
        return self.icdf(sampling.uniform(count, self.event_shape[0])[:, None].to(self.like))

    def _seeded(self, count: int) -> Tensor:
        with sampling.fixed_seed(0):
            return self.sample((count,))

    def _cdf(self, value: Tensor) -> Tensor:
        return self._widen(cdf_anywhere(self.distribution, self._narrow(value)))

    def _narrow(self, value: Tensor) -> Tensor:
        value = self.broadcast(value).to(self.like)
        return value if len(self.shape) == 2 else value[..., 0]

    def _widen(self, value: Tensor) -> Tensor:
        return value if len(self.shape) == 2 else value[..., None]


class Scalar(Distribution):
    """A distribution of one target without its last axis: batch shape (n,), event shape ().

    Examples:
        >>> from torchregress.distributions import as_law
        >>> Scalar(as_law(torch.distributions.Normal(torch.zeros(5, 1), 1))).sample((3,)).shape
        torch.Size([3, 5])
    """

    def __init__(self, law: Law) -> None:
        self.law = law
        super().__init__(law.batch_shape, validate_args=False)

    @property
    def arg_constraints(self) -> dict:
        return {}

    @property
    def support(self) -> constraints.Constraint:
        return cast(constraints.independent, self.law.support).base_constraint

    def __getitem__(self, rows: slice | Tensor) -> Self:
        return type(self)(self.law[rows])

    def expand(self, batch_shape: Any, _instance: Any = None) -> Distribution:
        return Expanded(self, batch_shape)

    def entropy(self) -> Tensor:
        return self.law.entropy()

    def rsample(self, sample_shape: Any = ()) -> Tensor:
        return self.law.rsample(sample_shape)[..., 0]

    @property
    def mean(self) -> Tensor:
        return self.law.mean[..., 0]

    @property
    def variance(self) -> Tensor:
        return self.law.variance[..., 0]

    @property
    def mode(self) -> Tensor:
        return self.law.mode[..., 0]

    def log_prob(self, value: Tensor) -> Tensor:
        return self.law.log_prob(self._column(value))

    def cdf(self, value: Tensor) -> Tensor:
        return self.law.cdf(self._column(value))[..., 0]

    def cdf_below(self, value: Tensor) -> Tensor:
        return self.law.cdf_below(self._column(value))[..., 0]

    def icdf(self, value: Tensor) -> Tensor:
        return self.law.icdf(self._column(value))[..., 0]

    def sample(self, sample_shape: Any = ()) -> Tensor:
        return self.law.sample(sample_shape)[..., 0]

    def _column(self, value: Any) -> Tensor:
        return self.law.broadcast(torch.as_tensor(value, dtype=torch.float64)[..., None])


def _gaussian_mixture(distribution: Any) -> GaussianMixture | None:
    """Multivariate Gaussians, and mixtures of any Gaussians, whose marginals have a closed form."""
    mixed = isinstance(distribution, MixtureSameFamily)
    part = distribution.component_distribution if mixed else distribution
    part = part.base_dist if isinstance(part, Independent) else part
    if len(distribution.batch_shape) != 1:
        return None
    if mixed and isinstance(part, Normal):
        centres, scales = (a.reshape(*a.shape[:2], -1) for a in (part.loc, part.scale))
        roots = scales.diag_embed()
    elif isinstance(
        part, torch.distributions.MultivariateNormal | torch.distributions.LowRankMultivariateNormal
    ):
        centres, roots = (a if mixed else a[:, None] for a in (part.loc, part.scale_tril))
    else:
        return None
    logits = distribution.mixture_distribution.logits if mixed else centres.new_zeros(1)
    return GaussianMixture(logits.expand(centres.shape[:2]), centres, invert(roots))


def _take(distribution: Any, rows: slice | Tensor) -> Distribution | None:
    """Some rows of one of torch's scalar families, rebuilt from the parameters that it declares."""
    if distribution.event_shape or not type(distribution).__module__.startswith("torch.distributions"):
        return None
    names = [name for name in distribution.arg_constraints if name != "probs"]
    with suppress(TypeError):
        return type(distribution)(**{name: getattr(distribution, name)[rows] for name in names})
    return None
