"""Losses for quantiles and expectiles."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from torchregress._utils.batches import Batch
from torchregress._utils.errors import InputError
from torchregress._utils.precision import constant
from torchregress._utils.registry import register
from torchregress.losses.objective import Objective, least_squares
from torchregress.losses.point import PointLoss, PointObjective
from torchregress.predictions import Prediction, Quantiles


def pinball(residuals: Tensor, level: Tensor | float) -> Tensor:
    """max(q r, (q - 1) r)."""
    return residuals * (level - (residuals < 0).to(residuals))


def asymmetric_square(residuals: Tensor, level: Tensor | float) -> Tensor:
    """2 r² times τ where r ≥ 0, and times 1 - τ elsewhere."""
    return residuals.square() * (2 * (level - (residuals < 0).to(residuals)).abs())


def ascending(levels: Sequence[float] | Tensor) -> tuple[float, ...]:
    """The levels as floats, if they rise strictly inside (0, 1)."""
    given = tuple(torch.as_tensor(levels, dtype=torch.float64).flatten().tolist())
    if not given or not all(a < b for a, b in pairwise((0, *given, 1))):
        raise InputError(f"Levels must lie strictly between 0 and 1, in ascending order, not {list(given)}.")
    return given


class QuantileObjective(PointObjective):
    """Starts from parallel lines through the quantiles of a ridge regression's residuals."""

    loss: Any

    def start(self, batch: Batch) -> tuple[Tensor, Tensor]:
        levels = self.loss.levels if self.loss.predicts != "point" else [self.loss.level]
        slopes, intercepts, residuals = least_squares(batch, batch["y"])
        shifts = residuals.sort(0).values[[int(level * len(residuals)) for level in levels]]
        return slopes.repeat(1, len(levels)), (intercepts + shifts).flatten()


@register
class QuantileLoss(PointLoss):
    """The pinball loss max(q r, (q - 1) r) of r = y - ŷ, whose minimum is the quantile q.

    Examples:
        >>> QuantileLoss(quantile=0.9)(torch.zeros(1), torch.ones(1))
        tensor(0.9000)
    """

    robust = True
    objective_type: type[Objective] = QuantileObjective

    def __init__(self, quantile: float = 0.5, reduction: str = "mean") -> None:
        super().__init__(reduction)
        (self.level,) = ascending([quantile])

    def penalty(self, y_pred: Tensor, target: Tensor) -> Tensor:
        return pinball(target - y_pred, self.level)


@register
class ExpectileLoss(QuantileLoss):
    """2 r² times τ where r ≥ 0, and times 1 - τ elsewhere. At τ = ½ it is the squared error.

    Examples:
        >>> ExpectileLoss(expectile=0.9)(torch.zeros(1), torch.ones(1))
        tensor(1.8000)
    """

    robust = False

    def __init__(self, expectile: float = 0.5, reduction: str = "mean") -> None:
        super().__init__(expectile, reduction)

    def penalty(self, y_pred: Tensor, target: Tensor) -> Tensor:
        return asymmetric_square(target - y_pred, self.level)


@register
class MultiQuantileLoss(PointLoss):
    """The mean pinball loss over Q ascending levels.

    `y_pred` is (n, Q, d), or (n, Q·d) with all targets of the first level first. As a method it sorts its
    predictions, so they never cross.

    Examples:
        >>> MultiQuantileLoss([0.1, 0.9])(torch.tensor([[-1.0, 1.0]]), torch.zeros(1, 1))
        tensor(0.1000)
    """

    predicts = "quantiles"
    robust = True
    objective_type = QuantileObjective
    each = staticmethod(pinball)

    def __init__(self, quantiles: Sequence[float] | Tensor, reduction: str = "mean") -> None:
        super().__init__(reduction)
        self.levels = ascending(quantiles)

    def pointwise(self, y_pred: Tensor, target: Tensor) -> Tensor:
        columns = target[:, None] if target.ndim == 1 else target
        *rows, d = columns.shape
        Q = len(self.levels)
        if y_pred.shape not in ((*rows, Q, d), (*rows, Q * d)):
            raise InputError(
                f"{Q} levels of a target of shape {tuple(target.shape)} need a prediction of shape "
                f"{(*rows, Q, d)} or {(*rows, Q * d)}, not {tuple(y_pred.shape)}."
            )
        return self.penalty(y_pred.reshape(*rows, Q, d), columns.unsqueeze(-2)).reshape(target.shape)

    def penalty(self, y_pred: Tensor, target: Tensor) -> Tensor:
        return self.each(target - y_pred, constant(self.levels, y_pred)[:, None]).mean(-2)

    def n_outputs(self, d: int) -> int:
        return len(self.levels) * d

    def n_locations(self, d: int) -> int:
        return self.n_outputs(d)

    def interpret(self, y_pred: Tensor) -> Prediction:
        return self.predict(y_pred.flatten(1)[None])

    def predict(self, outputs: Tensor) -> Prediction:
        ordered = outputs.unflatten(-1, (len(self.levels), -1)).sort(-2).values
        # Levels may be summed in different orders, and rounding could then make near ties cross.
        return Quantiles(self.levels, ordered.mean(0).sort(-2).values, self.typical_error)


@register
class MultiExpectileLoss(MultiQuantileLoss):
    """The mean expectile loss over Q ascending levels, with the shapes of `MultiQuantileLoss`.

    Examples:
        >>> MultiExpectileLoss([0.1, 0.9])(torch.tensor([[-1.0, 1.0]]), torch.zeros(1, 1))
        tensor(0.2000)
    """

    predicts = "expectiles"
    robust = False
    each = staticmethod(asymmetric_square)

    def __init__(self, expectiles: Sequence[float] | Tensor, reduction: str = "mean") -> None:
        super().__init__(expectiles, reduction)


@register
class QuantileCrossoverLoss(MultiQuantileLoss):
    """base_loss × the mean pinball loss + crossover_penalty × Σᵢ max(ŷᵢ - ŷᵢ₊₁, 0).

    Give it unsorted outputs: after `NonCrossingSort` the penalty is always 0.

    Examples:
        >>> QuantileCrossoverLoss([0.1, 0.9])(torch.tensor([[1.0, -1.0]]), torch.zeros(1, 1))
        tensor(20.9000)
    """

    def __init__(
        self,
        quantiles: Sequence[float] | Tensor,
        base_loss: float = 1.0,
        crossover_penalty: float = 10.0,
        reduction: str = "mean",
    ) -> None:
        super().__init__(quantiles, reduction)
        if not (base_loss >= 0 and crossover_penalty >= 0):
            raise InputError("base_loss and crossover_penalty must not be negative.")
        self.base_loss, self.crossover_penalty = base_loss, crossover_penalty

    def penalty(self, y_pred: Tensor, target: Tensor) -> Tensor:
        crossing = (y_pred[..., :-1, :] - y_pred[..., 1:, :]).relu().sum(-2)
        return self.base_loss * super().penalty(y_pred, target) + self.crossover_penalty * crossing


@register
class ExpectileCrossoverLoss(QuantileCrossoverLoss):
    """`QuantileCrossoverLoss` with the expectile loss in place of the pinball loss.

    Examples:
        >>> ExpectileCrossoverLoss([0.1, 0.9])(torch.tensor([[1.0, -1.0]]), torch.zeros(1, 1))
        tensor(21.8000)
    """

    predicts = "expectiles"
    robust = False
    each = staticmethod(asymmetric_square)

    def __init__(
        self,
        expectiles: Sequence[float] | Tensor,
        base_loss: float = 1.0,
        crossover_penalty: float = 10.0,
        reduction: str = "mean",
    ) -> None:
        super().__init__(expectiles, base_loss, crossover_penalty, reduction)
