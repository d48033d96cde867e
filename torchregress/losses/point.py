"""Losses of the residual alone, which predict a point."""

import torch
from torch import Tensor, nn

from torchregress._utils.batches import Batch
from torchregress._utils.registry import register
from torchregress.losses.base import Loss, common_dtype, same_shape
from torchregress.predictions import Point, Prediction

__all__ = ["MAELoss", "MSELoss"]


class PointLoss(Loss):
    """A loss without a law. It keeps each target's typical error, which makes several targets comparable."""

    typical_error: Tensor

    def __init__(self, reduction: str = "mean") -> None:
        super().__init__(reduction)
        self.register_buffer("typical_error", torch.ones(1))

    def penalty(self, y_pred: Tensor, target: Tensor) -> Tensor:
        """`pointwise` for shapes that are known to agree."""
        raise NotImplementedError

    def pointwise(self, y_pred: Tensor, target: Tensor) -> Tensor:
        same_shape(y_pred.shape, target)
        return self.penalty(y_pred, target)

    def finish(self, outputs: Tensor, batch: Batch) -> None:
        self.typical_error = robust_scale(batch["y"] - outputs.detach().mean(0))

    def predict(self, outputs: Tensor) -> Prediction:
        return Point(outputs.mean(0), self.typical_error)


@register
class MSELoss(PointLoss):
    """(y - ŷ)², whose minimum is the mean.

    Examples:
        >>> MSELoss()(torch.zeros(2), torch.tensor([1.0, 3.0]), weights=torch.tensor([3.0, 1.0]))
        tensor(3.)
    """

    def penalty(self, y_pred: Tensor, target: Tensor) -> Tensor:
        return nn.functional.mse_loss(*common_dtype(y_pred, target), reduction="none")


@register
class MAELoss(PointLoss):
    """|y - ŷ|, whose minimum is the median.

    Examples:
        >>> MAELoss()(torch.zeros(2), torch.tensor([1.0, torch.nan]), mask=torch.tensor([True, False]))
        tensor(1.)
    """

    def penalty(self, y_pred: Tensor, target: Tensor) -> Tensor:
        return (target - y_pred).abs()


def robust_scale(residuals: Tensor) -> Tensor:
    """Each column's median absolute residual, scaled to estimate a Gaussian σ: (d,) from (n, d).

    It is always positive. If most residuals vanish, the mean absolute residual stands in.
    """
    size = residuals.abs()
    median, mean = 1.4826 * size.median(0).values, size.mean(0)
    return median.where(median > 1e-7 * mean, mean.where(mean > 0, 1))
