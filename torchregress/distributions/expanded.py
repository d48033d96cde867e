"""What `expand` returns for a predicted distribution."""

from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution, constraints

from torchregress._utils.errors import InputError


class Expanded(Distribution):
    """Independent copies of the distributions of `n` rows, with a batch shape that (n,) broadcasts to.

    Args:
        base: A distribution with batch shape (n,).
        batch_shape: The new batch shape.

    Examples:
        >>> Expanded(torch.distributions.Normal(torch.zeros(3), 1), (2, 3)).sample((5,)).shape
        torch.Size([5, 2, 3])
    """

    def __init__(self, base: Distribution, batch_shape: Any) -> None:
        batch_shape = torch.Size(batch_shape)
        if not batch_shape or base.batch_shape[0] not in (1, batch_shape[-1]):
            raise InputError(f"Batch shape {tuple(base.batch_shape)} cannot expand to {tuple(batch_shape)}.")
        self.base = base
        self._copies = batch_shape if base.batch_shape[0] == 1 else batch_shape[:-1]
        super().__init__(batch_shape, base.event_shape, validate_args=False)

    @property
    def arg_constraints(self) -> dict:
        return {}

    @property
    def support(self) -> constraints.Constraint | None:
        return self.base.support

    @property
    def mean(self) -> Tensor:
        return self.base.mean.expand(self._extended_shape())

    @property
    def variance(self) -> Tensor:
        return self.base.variance.expand(self._extended_shape())

    def expand(self, batch_shape: Any, _instance: Any = None) -> Distribution:
        return Expanded(self.base, batch_shape)

    def entropy(self) -> Tensor:
        return self.base.entropy().expand(self.batch_shape)

    def sample(self, sample_shape: Any = ()) -> Tensor:
        return self.base.sample((*sample_shape, *self._copies)).reshape(self._extended_shape(sample_shape))

    def rsample(self, sample_shape: Any = ()) -> Tensor:
        return self.base.rsample((*sample_shape, *self._copies)).reshape(self._extended_shape(sample_shape))

    def log_prob(self, value: Tensor) -> Tensor:
        return self._by_copy("log_prob", value)

    def cdf(self, value: Tensor) -> Tensor:
        return self._by_copy("cdf", value)

    def icdf(self, value: Tensor) -> Tensor:
        return self._by_copy("icdf", value)

    def _by_copy(self, method: str, value: Tensor) -> Tensor:
        value = torch.as_tensor(value)
        value = value.expand(torch.broadcast_shapes(value.shape, self._extended_shape()))
        if self.base.batch_shape[0] > 1:
            return getattr(self.base, method)(value)
        rows = value.ndim - len(self.event_shape)
        return getattr(self.base, method)(value.unsqueeze(rows)).squeeze(rows)
