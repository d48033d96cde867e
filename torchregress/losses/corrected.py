"""Regression calibration and SIMEX as methods, which read each row's errors from `x_error`."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from torchregress._utils.batches import Batch
from torchregress._utils.precision import constant
from torchregress._utils.registry import register
from torchregress.losses.attenuation import RegressionCalibration, extrapolation, shrunk
from torchregress.losses.base import average, least_squares
from torchregress.losses.noisy_inputs import FunctionalEIVLoss, Network, require_errors
from torchregress.losses.point import MSELoss
from torchregress.predictions import Prediction

__all__ = ["RegressionCalibrationLoss", "SIMEXLoss"]


@register
class RegressionCalibrationLoss(FunctionalEIVLoss):
    """`FunctionalEIVLoss` at E[X | W] and Cov[X | W], where W are the noisy inputs and X the true ones.

    As a method it fits a Gaussian to X, so f is the relation to the true inputs, while a noisy row still
    gets the prediction that suits it. Called directly, its `x` and `sigma_x` are the results of
    `RegressionCalibration.posterior`.

    Examples:
        >>> W, loss = torch.randn(5, 1), RegressionCalibrationLoss(lambda x: 2 * x)
        >>> x, covariance = RegressionCalibration(0.1).fit(W).posterior(W)
        >>> loss(x, 2 * W, sigma_x=covariance[None], sigma_y=1.0).shape
        torch.Size([])
    """

    x_mean: Tensor
    x_covariance: Tensor

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        for name in ("x_mean", "x_covariance"):
            self.register_buffer(name, torch.zeros(0))

    def start(self, batch: Batch) -> tuple[Tensor, Tensor]:
        x, variance = batch["x"], average(require_errors(batch).square(), batch)
        fitted = RegressionCalibration(variance.sqrt()).fit(x)
        self.x_mean, self.x_covariance = fitted.mean_.to(x), fitted.covariance_.to(x)
        return super().start(batch)

    def inputs(self, network: Network, batch: Batch) -> tuple[Tensor, int, Tensor, Tensor]:
        copies, d, x_noise, y_noise = super().inputs(network, batch)
        x, covariance = shrunk(batch["x"], x_noise, self.x_mean, self.x_covariance)
        return x.expand_as(copies), d, covariance, y_noise


@register
class SIMEXLoss(MSELoss):
    """Squared error, which as a method makes one network play all the models of `SIMEX`.

    The network has an output for each λ, trained on inputs with λ times their own error variance added.
    The prediction is the outputs' extrapolation to λ = -1: the mean at inputs that are taken as exact.

    Args:
        lambdas, extrapolation_order: As for `SIMEX`.

    Examples:
        >>> [round(weight) for weight in SIMEXLoss(lambdas=[1, 2]).weights]
        [3, -3, 1]
    """

    roles = frozenset({"x_error"})

    def __init__(
        self, lambdas: Sequence[float] = (1.0, 2.0), extrapolation_order: int = 2, reduction: str = "mean"
    ) -> None:
        super().__init__(reduction)
        self.lambdas, self.weights = extrapolation(lambdas, extrapolation_order)

    def n_outputs(self, d: int) -> int:
        return len(self.lambdas) * d

    def n_locations(self, d: int) -> int:
        return self.n_outputs(d)

    def start(self, batch: Batch) -> tuple[Tensor, Tensor]:
        require_errors(batch)
        slopes, intercepts, _ = least_squares(batch, batch["y"])
        return slopes.repeat(1, len(self.lambdas)), intercepts.repeat(len(self.lambdas))

    def outputs(self, network: Network, batch: Batch) -> Tensor:
        """The extrapolated means, and last the row's loss, which is 0 without targets."""
        clean = network(batch["x"])
        means = self._extrapolate(clean)
        losses = self._losses(network, clean, batch) if "y" in batch else 0 * means[..., 0]
        return torch.cat([means if self.head is None else self.head(means), losses[..., None]], -1)

    def objective(self, outputs: Tensor, batch: Batch) -> Tensor:
        return outputs[..., -1]

    def finish(self, outputs: Tensor, batch: Batch) -> None:
        super().finish(outputs[..., :-1], batch)

    def predict(self, outputs: Tensor) -> Prediction:
        return super().predict(outputs[..., :-1])

    def interpret(self, y_pred: Tensor) -> Tensor:
        return y_pred

    def effects(self, slopes: Tensor, intercepts: Tensor) -> tuple[Tensor, Tensor]:
        return self._extrapolate(slopes), self._extrapolate(intercepts)

    def _extrapolate(self, outputs: Tensor) -> Tensor:
        return constant(tuple(self.weights), outputs) @ outputs.unflatten(-1, (len(self.lambdas), -1))

    def _losses(self, network: Network, clean: Tensor, batch: Batch) -> Tensor:
        x, y, count = batch["x"], batch["y"], len(self.lambdas)
        noise = _fixed_noise(x.shape, x.dtype, x.device) * batch["x_error"]
        total = (clean.chunk(count, -1)[0] - y).square()
        for index, level in list(enumerate(self.lambdas))[1:]:
            # Opposite draws cancel most of the simulation's own error.
            both = network(torch.cat([x + level**0.5 * noise, x - level**0.5 * noise])).chunk(count, -1)[
                index
            ]
            total = total + (both.unflatten(-2, (2, -1)) - y).square().mean(-3)
        return total.sum(-1) / count


@lru_cache(maxsize=4)
def _fixed_noise(shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A line search needs the same noise at every call, and shuffling still gives a row new noise."""
    with torch.inference_mode(False):
        return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(device, dtype)
