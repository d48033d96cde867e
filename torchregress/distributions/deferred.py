"""The law of more rows than memory should hold at once."""

from collections.abc import Callable, Iterator
from typing import Any, cast

import torch
from torch import Tensor

from torchregress.distributions.law import Law
from torchregress.distributions.wrapped import WrappedLaw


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
