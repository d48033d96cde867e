"""The law of more rows than memory should hold at once."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from torchregress.distributions.law import Law

_TRAITS = ("low", "high", "discrete", "stratified", "costly", "bulk", "resolution")


class Deferred(Law):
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
        self.first = self[:1]
        vars(self).update({name: getattr(self.first, name) for name in _TRAITS})
        super().__init__(len(next(iter(inputs.values()))), self.first.event_shape[0])

    def __getitem__(self, rows: slice | Tensor) -> Any:
        return self.predict({name: value[rows] for name, value in self.inputs.items()})

    def blocks(self, per_row: int) -> Iterator[tuple[slice, Any]]:
        for rows, piece in self._pieces():
            for within, part in piece.blocks(per_row):
                start = rows.start + (within.start or 0)
                yield slice(start, start + part.batch_shape[0]), part

    @property
    def exact_cdf(self) -> bool:
        return self.first.exact_cdf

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

    def sample(self, sample_shape: Any = ()) -> Tensor:
        return self._joined(lambda law: law.sample(sample_shape), -2)

    def log_prob(self, value: Tensor) -> Tensor:
        return self._by_blocks(value, 1, lambda law, y: law.log_prob(y)[..., None])[..., 0]

    def cdf(self, value: Tensor) -> Tensor:
        return self._by_blocks(value, 1, lambda law, y: law.cdf(y))

    def icdf(self, value: Tensor) -> Tensor:
        return self._by_blocks(value, 1, lambda law, level: law.icdf(level))

    def _pieces(self) -> Iterator[tuple[slice, Law]]:
        runs = (slice(start, start + self.size) for start in range(0, self.batch_shape[0], self.size))
        return ((rows, self[rows]) for rows in runs)

    def _joined(self, work: Callable[[Law], Tensor], axis: int = 0) -> Tensor:
        return torch.cat([work(piece) for _, piece in self._pieces()], axis)
