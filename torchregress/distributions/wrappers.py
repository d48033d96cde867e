"""Distributions that are made from another: deferred, stretched, or with corrected levels."""

from collections.abc import Callable, Iterator
from typing import Any, Self, cast

import torch
from torch import Tensor
from torch.special import ndtr, ndtri

from torchregress._utils import sampling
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


class Deferred(WrappedLaw):
    """Keeps only the rows' inputs, and predicts their law piece by piece whenever it is asked something.

    Args:
        predict: Maps some rows' inputs to their law.
        inputs: Tensors with the rows on their first axis.
        size: The number of rows in a piece.

    Examples:
        >>> from torchregress.distributions import as_law
        >>> def predict(rows):
        ...     return as_law(torch.distributions.Normal(rows["x"], 1))
        >>> Deferred(predict, {"x": torch.arange(3.0)}, size=2).mean.flatten()
        tensor([0., 1., 2.])
    """

    def __init__(
        self, predict: Callable[[dict[str, Tensor]], Any], inputs: dict[str, Tensor], size: int
    ) -> None:
        self.predict, self.inputs, self.size = predict, inputs, size
        # The first row stands for all in what they share.
        super().__init__(self[:1])
        self._batch_shape = next(iter(inputs.values())).shape[:1]

    def __getitem__(self, rows: slice | Tensor) -> Any:
        return self.predict({name: value[rows] for name, value in self.inputs.items()})

    def blocks(self, per_row: int) -> Iterator[tuple[slice, Any]]:
        for rows, piece in self._pieces():
            for within, part in piece.blocks(per_row):
                start = rows.start + (within.start or 0)
                yield slice(start, start + part.batch_shape[0]), part

    @property
    def mean(self) -> Tensor:
        return self._joined(lambda law: law.mean)

    @property
    def variance(self) -> Tensor:
        return self._joined(lambda law: law.variance)

    @property
    def covariance(self) -> Tensor:
        return self._joined(lambda law: law.covariance)

    @property
    def mode(self) -> Tensor:
        return self._joined(lambda law: law.mode)

    def expect(self, function: Callable[[Tensor], Tensor]) -> Tensor:
        return self._joined(lambda law: law.expect(function))

    def points(self, count: int) -> Tensor:
        return self._joined(lambda law: law.points(count), 1)

    def peaks(self) -> Tensor | None:
        return None if self.base.peaks() is None else self._joined(lambda law: cast(Tensor, law.peaks()), 1)

    def rsample(self, sample_shape: Any = ()) -> Tensor:
        return self._joined(lambda law: law.rsample(sample_shape), -2)

    def sample(self, sample_shape: Any = ()) -> Tensor:
        return self._joined(lambda law: law.sample(sample_shape), -2)

    def log_prob(self, value: Tensor) -> Tensor:
        return self._by_blocks(value, 1, lambda law, y: law.log_prob(y)[..., None])[..., 0]

    def cdf(self, value: Tensor) -> Tensor:
        return self._by_blocks(value, 1, lambda law, y: law.cdf(y))

    def cdf_below(self, value: Tensor) -> Tensor:
        return self._by_blocks(value, 1, lambda law, y: law.cdf_below(y))

    def icdf(self, value: Tensor) -> Tensor:
        return self._by_blocks(value, 1, lambda law, level: law.icdf(level))

    def _pieces(self) -> Iterator[tuple[slice, Law]]:
        runs = (slice(start, start + self.size) for start in range(0, self.batch_shape[0], self.size))
        return ((rows, self[rows]) for rows in runs)

    def _joined(self, work: Callable[[Law], Tensor], axis: int = 0) -> Tensor:
        return torch.cat([work(piece) for _, piece in self._pieces()], axis)


class Stretched(WrappedLaw):
    """The law of μ + s (Y - μ), where Y follows `base` and μ is its mean.

    Args:
        factor: s for each target, (d,).
    """

    def __init__(self, base: Law, factor: Tensor) -> None:
        self.centre = base.mean
        self.factor = factor.to(self.centre)
        super().__init__(base, factor)

    def forward(self, y: Tensor) -> Tensor:
        return self.centre + self.factor * (y - self.centre)

    @property
    def mean(self) -> Tensor:
        return self.centre

    @property
    def variance(self) -> Tensor:
        return self.base.variance * self.factor.square()

    @property
    def covariance(self) -> Tensor:
        return self.base.covariance * self.factor.outer(self.factor)

    def log_prob(self, value: Tensor) -> Tensor:
        return self.base.log_prob(self._shrink(value)) - self.factor.log().sum()

    def log_prob_between(self, lower: Tensor, upper: Tensor) -> Tensor:
        change = (self.factor.log() * (lower == upper)).sum(-1)
        return self.base.log_prob_between(self._shrink(lower), self._shrink(upper)) - change

    def cdf(self, value: Tensor) -> Tensor:
        return self.base.cdf(self._shrink(value))

    def _shrink(self, y: Tensor) -> Tensor:
        return self.centre + (y.to(self.centre) - self.centre) / self.factor


class Relevelled(WrappedLaw):
    """The law of one target with CDF Φ(h(Φ⁻¹(F(y)))), where F is the CDF of `base`.

    Args:
        old, new: The ascending knots of the piecewise linear h, (knots,). Their first and their last
            entries agree, and h is the identity beyond them.
    """

    def __init__(self, base: Law, old: Tensor, new: Tensor) -> None:
        self.old, self.new = old.double(), new.double()
        super().__init__(base, old, new)
        self.stratified = True

    def log_prob(self, value: Tensor) -> Tensor:
        before, after = self.base.cdf_below(value).double(), self.base.cdf(value).double()
        z = ndtri(after).clamp(-8, 8)
        moved, slope = _broken_line(z, self.old, self.new)
        ratio = slope * ((z.square() - moved.square()) / 2).exp()
        # A mass is scaled by the mean slope over its step, which for a tiny step is the slope at its end.
        ratio = ratio.where(
            after - before < 1e-6, (self._moved(after) - self._moved(before)) / (after - before)
        )
        return self.base.log_prob(value) + ratio[..., 0].log()

    def cdf(self, value: Tensor) -> Tensor:
        return self._moved(self.base.cdf(value).double())

    def cdf_below(self, value: Tensor) -> Tensor:
        return self._moved(self.base.cdf_below(value).double())

    def icdf(self, value: Tensor) -> Tensor:
        return self.base.icdf(
            ndtr(_broken_line(ndtri(self.broadcast(value).to(self.new)), self.new, self.old)[0])
        )

    def sample(self, sample_shape: Any = ()) -> Tensor:
        return self.icdf(self.new.new_empty(self._extended_shape(sample_shape)).uniform_(1e-7, 1 - 1e-7))

    def points(self, count: int) -> Tensor:
        return self.icdf(sampling.uniform(count, 1)[:, None])

    def _moved(self, level: Tensor) -> Tensor:
        return ndtr(_broken_line(ndtri(level), self.old, self.new)[0])


def _broken_line(z: Tensor, knots: Tensor, heights: Tensor) -> tuple[Tensor, Tensor]:
    """Its value and its slope."""
    i = torch.bucketize(z.contiguous(), knots[1:-1].to(z))
    knots, heights, within = knots.to(z), heights.to(z), z.abs() < knots[-1].to(z)
    slope = (heights.diff() / knots.diff())[i]
    return (heights[i] + slope * (z - knots[i])).where(within, z), slope.where(within, 1)
