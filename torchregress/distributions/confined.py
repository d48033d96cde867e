"""A law that has been mapped into a declared range."""

from torch import Tensor

from torchregress.distributions.transformed import Transformed


class Confined(Transformed):
    """The law of units.decode(z), where the units have a range. It has a density, and no mass on either end.

    `log_prob` at an end is that of the value just inside which stood for the end in training.
    """

    @property
    def mean(self) -> Tensor:
        return (self._middle + self._moment(1)).clamp(self.units.range.low, self.units.range.high)

    @property
    def variance(self) -> Tensor:
        return (self._moment(2) - self._moment(1).square()).clamp(min=0)

    def cdf(self, value: Tensor) -> Tensor:
        value = self.broadcast(value).to(self.units.centre)
        return super().cdf(value).masked_fill(value <= self.low, 0).masked_fill(value >= self.high, 1)

    @property
    def _middle(self) -> Tensor:
        return self.units.decode(0 * self.units.centre)

    def _moment(self, order: int) -> Tensor:
        """About a typical target, since moments about zero lose their digits far from it."""
        middle = self._middle
        return self.expect(lambda y: (y - middle) ** order)
