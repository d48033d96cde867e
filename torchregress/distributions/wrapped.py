"""The base of every distribution that is made from another."""

from typing import Any, Self

import torch
from torch import Tensor

from torchregress.distributions.law import Law


class WrappedLaw(Law):
    """The distribution of f(Y), where Y follows `base` and f never decreases in any target.

    Everything that describes how the base is evaluated, such as `costly` and `exact_cdf`, carries over. Its
    support, quantiles, draws and peaks go through f. A subclass defines `forward`, `log_prob` and `cdf`.

    Args:
        base: The distribution of Y.
        arguments: The subclass's other arguments, with which `law[rows]` makes it again.
    """

    def __init__(self, base: Law, *arguments: Any) -> None:
        self.base, self.arguments = base, arguments
        for trait in ("discrete", "sliceable", "stratified", "costly", "bulk", "resolution"):
            setattr(self, trait, getattr(base, trait))
        self.low, self.high = self.map_end(base.low), self.map_end(base.high)
        super().__init__(base.batch_shape[0], base.event_shape[0])

    def __getitem__(self, rows: slice | Tensor) -> Self:
        return type(self)(self.base[rows], *self.arguments)

    def forward(self, y: Tensor) -> Tensor:
        """f, from (..., n, d) to the same shape."""
        return y

    def map_end(self, end: Tensor | float) -> Tensor | float:
        """Where f takes an end of the base's support."""
        return end

    @property
    def exact_cdf(self) -> bool:
        return self.base.exact_cdf

    @property
    def has_point_masses(self) -> bool:
        return self.base.has_point_masses

    def icdf(self, value: Tensor) -> Tensor:
        return self.forward(self.base.icdf(value))

    def sample(self, sample_shape: Any = ()) -> Tensor:
        return self.forward(self.base.sample(torch.Size(sample_shape)))

    def points(self, count: int) -> Tensor:
        return self.forward(self.base.points(count))

    def peaks(self) -> Tensor | None:
        peaks = self.base.peaks()
        return None if peaks is None else self.forward(peaks)
