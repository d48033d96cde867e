"""Losses of the residual alone, which predict a point."""

from contextlib import suppress
from copy import copy

import torch
from torch import Tensor, nn

from torchregress._utils.batches import Batch
from torchregress._utils.errors import InputError
from torchregress._utils.registry import register
from torchregress.losses.base import Loss, common_dtype, same_shape
from torchregress.losses.objective import Objective, masked
from torchregress.predictions import Point, Prediction


class PointObjective(Objective):
    """Measures each target's typical error, about the mean of the levels if there are several."""

    loss: "PointLoss"

    def finish(self, outputs: Tensor, batch: Batch) -> None:
        centres = outputs.detach().mean(0).unflatten(-1, (-1, batch["y"].shape[-1])).mean(-2)
        self.loss.typical_error = robust_scale(masked(batch["y"] - centres, batch, torch.nan))


class PointLoss(Loss):
    """A loss without a distribution. It keeps each target's typical error, to make targets comparable."""

    objective_type: type[Objective] = PointObjective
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

    def predict(self, outputs: Tensor) -> Prediction:
        return Point(outputs.mean(0), self.typical_error)


@register
class MSELoss(PointLoss):
    """(y - ŷ)², whose minimum is the mean.

    Examples:
        >>> MSELoss()(torch.zeros(2), torch.tensor([1.0, 3.0]), weights=torch.tensor([3.0, 1.0]))
        tensor(3.)
    """

    variance_power = 0

    def penalty(self, y_pred: Tensor, target: Tensor) -> Tensor:
        return nn.functional.mse_loss(*common_dtype(y_pred, target), reduction="none")


@register
class MAELoss(PointLoss):
    """|y - ŷ|, whose minimum is the median.

    Examples:
        >>> MAELoss()(torch.zeros(2), torch.tensor([1.0, torch.nan]), mask=torch.tensor([True, False]))
        tensor(1.)
    """

    robust = True

    def penalty(self, y_pred: Tensor, target: Tensor) -> Tensor:
        return (target - y_pred).abs()


class ModuleLoss(PointLoss):
    """The point loss that `as_loss` makes of a plain torch loss. It shares that module's parameters."""

    def __init__(self, module: nn.Module) -> None:
        reduction = getattr(module, "reduction", None)
        super().__init__(reduction if reduction in ("sum", "none") else "mean")
        self.module = copy(module)
        if reduction is not None:
            self.module.reduction = "none"  # type: ignore[assignment]
        self.robust = getattr(
            module, "robust", isinstance(module, nn.L1Loss | nn.SmoothL1Loss | nn.HuberLoss)
        )

    def penalty(self, y_pred: Tensor, target: Tensor) -> Tensor:
        # The module expects rows on its first axis, and knows nothing of an ensemble's members.
        predicted, rows = (part.flatten(0, max(part.ndim - 2, 0)) for part in common_dtype(y_pred, target))
        values = self.module(predicted, rows)
        if not isinstance(values, Tensor) or values.shape not in (rows.shape, rows.shape[:1]):
            found = f"shape {tuple(values.shape)}" if isinstance(values, Tensor) else type(values).__name__
            raise InputError(
                f"{type(self.module).__name__} must give one value for each entry or row of targets of shape "
                f"{tuple(rows.shape)}, but gave {found}. Return the values without a mean or a sum."
            )
        return values.reshape(target.shape if values.shape == rows.shape else target.shape[:-1])


def as_loss(module: nn.Module) -> Loss:
    """Make a `Loss` of a plain torch loss, so that it takes masks and weights and trains as a method.

    Args:
        module: A `Loss`, which is returned as it is, or a module called as `module(y_pred, target)`, where
            `y_pred` is a point in the target's units. It must give one value for each entry or row, at least
            once its attribute `reduction` is "none". The module itself is not changed.

    Examples:
        >>> as_loss(nn.SmoothL1Loss())(torch.zeros(2), torch.tensor([3.0, 9.0]), weights=torch.tensor([1, 0]))
        tensor(2.5000)
    """
    if isinstance(module, Loss):
        return module
    if not isinstance(module, nn.Module):
        raise InputError(
            f"A loss must be an instance of nn.Module, such as nn.SmoothL1Loss(), not {module!r}."
        )
    loss, probe = ModuleLoss(module), torch.full((3, 2), 0.5)
    try:
        # A module that needs another width or device is checked at its first call instead.
        with torch.no_grad(), suppress(RuntimeError, IndexError):
            loss.pointwise(probe, probe)
    except TypeError as error:
        raise InputError(
            f"{type(module).__name__} cannot be called as loss(y_pred, target): {error}. "
            "Subclass torchregress.losses.Loss, or Likelihood for a distribution."
        ) from error
    return loss


def robust_scale(residuals: Tensor) -> Tensor:
    """Each column's median absolute residual, scaled to estimate a Gaussian σ: (d,) from (n, d).

    It ignores NaN, and is always positive. If most residuals vanish, the mean absolute residual stands in.
    """
    size = residuals.abs()
    median, mean = 1.4826 * size.nanmedian(0).values, size.nanmean(0)
    return median.where(median > 1e-7 * mean, mean.where(mean > 0, 1))
