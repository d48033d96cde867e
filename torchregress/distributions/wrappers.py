"""Distributions that are made from another: in the user's units, deferred, or recalibrated."""

from collections.abc import Callable, Iterator
from typing import Any, Self, cast

import torch
from torch import Tensor
from torch.special import ndtr, ndtri

from torchregress._utils import sampling
from torchregress._utils.batches import chunks
from torchregress._utils.linalg import total
from torchregress.distributions.law import Law
from torchregress.distributions.scaling import TargetScaler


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


class Transformed(WrappedLaw):
    """The distribution of y = scaler.decode(z), in float64: log p(y) = log p(z) - Σⱼ log dyⱼ/dzⱼ.

    A point mass at the lower end of the base's support keeps its probability, which has no units. At an end
    of a declared range, `log_prob` is that of the value just inside which stood for the end in training.

    Examples:
        >>> from torchregress.distributions import as_law
        >>> scaler = TargetScaler(1)
        >>> _ = scaler.centre.fill_(10), scaler.spread.fill_(2)
        >>> law = Transformed(as_law(torch.distributions.Normal(torch.zeros(1), 1)), scaler)
        >>> law.mean.item(), law.variance.item()
        (10.0, 4.0)
    """

    low: Tensor
    high: Tensor

    def __init__(self, base: Law, scaler: TargetScaler) -> None:
        self.scaler = scaler
        super().__init__(base, scaler)

    def forward(self, y: Tensor) -> Tensor:
        return self.scaler.decode(y)

    def map_end(self, end: Tensor | float) -> Tensor:
        return self.forward(torch.as_tensor(end, dtype=torch.float64).to(self.scaler.centre))

    def expect(self, function: Callable[[Tensor], Tensor]) -> Tensor:
        return self.base.expect(lambda z: function(self.forward(z)))

    @property
    def affine(self) -> bool:
        """Whether the map is a straight line, so that moments carry over."""
        return self.scaler.affine

    @property
    def mean(self) -> Tensor:
        if self.affine:
            return self.forward(self.base.mean)
        return (self._typical + self._moment(1)).clamp(self.low, self.high)

    @property
    def variance(self) -> Tensor:
        if self.affine:
            return self.scaler.spread.square() * self.base.variance
        return (self._moment(2) - self._moment(1).square()).clamp(min=0)

    @property
    def covariance(self) -> Tensor:
        if not self.affine:
            return super().covariance
        return self.base.covariance * self.scaler.spread.outer(self.scaler.spread)

    @property
    def mode(self) -> Tensor:
        return self.forward(self.base.mode) if self.affine else super().mode

    def log_prob(self, value: Tensor) -> Tensor:
        z = self.scaler.encode(self.broadcast(value))
        log_prob = self.base.log_prob(z).double()
        if self.discrete:
            return log_prob
        ends = self.base.ends(z)[0]
        if self.scaler.affine and ends.isinf().all():
            return log_prob - self.scaler.spread.log().sum()
        slope = self.scaler.log_slope(z).nan_to_num(posinf=0)
        if ends.isfinite().any() and (edge := (z == ends) & z.isfinite()).any():
            slope = slope.masked_fill(edge & (self.base.cdf(ends.nan_to_num(neginf=0)) > 0), 0)
        return log_prob - total(slope)

    def cdf(self, value: Tensor) -> Tensor:
        value = self.broadcast(value).to(self.scaler.centre)
        return self._within_range(value, self.base.cdf(self.scaler.encode(value)))

    def log_survival(self, value: Tensor) -> Tensor:
        if self.has_point_masses or self.scaler.range.opened:
            return super().log_survival(value)
        return self.base.log_survival(self.scaler.encode(self.broadcast(value)))

    def icdf(self, value: Tensor) -> Tensor:
        return super().icdf(self.broadcast(value).to(self.scaler.centre))

    def rsample(self, sample_shape: Any = ()) -> Tensor:
        """The same as `sample`: a fitted model's predictions are constants, which carry no gradient."""
        return self.sample(sample_shape)

    def _within_range(self, value: Tensor, probability: Tensor) -> Tensor:
        """A declared range has no probability on its ends, whatever stands in for them."""
        ends, probability = self.scaler.range, probability.double()
        if not ends.opened:
            return probability
        return probability.masked_fill(value <= ends.low, 0).masked_fill(value >= ends.high, 1)

    @property
    def _typical(self) -> Tensor:
        return self.forward(0 * self.scaler.centre)

    def _moment(self, order: int) -> Tensor:
        """About a typical target, since moments about zero lose their digits far from it."""
        typical = self._typical
        return self.expect(lambda y: (y - typical) ** order)


class Deferred(WrappedLaw):
    """Keeps only the rows' inputs, and predicts their distribution piece by piece at each question.

    Args:
        predict: Maps some rows' inputs to their distribution.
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

    def log_survival(self, value: Tensor) -> Tensor:
        return self._by_blocks(value, 1, lambda law, y: law.log_survival(y))

    def cdf_below(self, value: Tensor) -> Tensor:
        return self._by_blocks(value, 1, lambda law, y: law.cdf_below(y))

    def icdf(self, value: Tensor) -> Tensor:
        return self._by_blocks(value, 1, lambda law, level: law.icdf(level))

    def _pieces(self) -> Iterator[tuple[slice, Law]]:
        return ((rows, self[rows]) for rows in chunks(self.batch_shape[0], self.size))

    def _joined(self, work: Callable[[Law], Tensor], axis: int = 0) -> Tensor:
        return torch.cat([work(piece) for _, piece in self._pieces()], axis)


class Stretched(WrappedLaw):
    """The distribution of μ + s (Y - μ), where Y follows `base` and μ is its mean.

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

    @property
    def exact_intervals(self) -> bool:
        return self.base.exact_intervals

    def log_prob_between(self, lower: Tensor, upper: Tensor) -> Tensor:
        change = (self.factor.log() * (lower == upper)).sum(-1)
        return self.base.log_prob_between(self._shrink(lower), self._shrink(upper)) - change

    def cdf(self, value: Tensor) -> Tensor:
        return self.base.cdf(self._shrink(value))

    def _shrink(self, y: Tensor) -> Tensor:
        return self.centre + (y.to(self.centre) - self.centre) / self.factor


class Relevelled(WrappedLaw):
    """The distribution of one target with CDF Φ(h(Φ⁻¹(F(y)))), where F is the CDF of `base`.

    Args:
        old, new: The ascending knots of the piecewise linear h, (knots,). Their first and their last
            entries agree, and h is the identity beyond them.
    """

    def __init__(self, base: Law, old: Tensor, new: Tensor) -> None:
        self.old, self.new = old.double(), new.double()
        super().__init__(base, old, new)
        self.stratified = True

    def log_prob(self, value: Tensor) -> Tensor:
        value = value.double()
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
