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
from torchregress.losses.noisy_inputs import FunctionalEIVLoss, NoisyInputObjective, require_errors
from torchregress.losses.objective import Network, average
from torchregress.losses.point import MSELoss, PointObjective
from torchregress.predictions import Prediction

__all__ = ["RegressionCalibrationLoss", "SIMEXLoss"]


class RegressionCalibrationObjective(NoisyInputObjective):
    """Fits a Gaussian to the true inputs, and runs the network at their conditional means."""

    loss: "RegressionCalibrationLoss"

    def start(self, batch: Batch) -> tuple[Tensor, Tensor]:
        x, variance = batch["x"], average(require_errors(batch).square(), batch)
        fitted = RegressionCalibration(variance.sqrt()).fit(x)
        self.loss.x_mean, self.loss.x_covariance = fitted.mean_.to(x), fitted.covariance_.to(x)
        return super().start(batch)

    def inputs(self, network: Network, batch: Batch) -> tuple[Tensor, int, Tensor, Tensor]:
        copies, d, x_noise, y_noise = super().inputs(network, batch)
        x, covariance = shrunk(batch["x"], x_noise, self.loss.x_mean, self.loss.x_covariance)
        return x.expand_as(copies), d, covariance, y_noise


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

    objective_type = RegressionCalibrationObjective
    x_mean: Tensor
    x_covariance: Tensor

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        for name in ("x_mean", "x_covariance"):
            self.register_buffer(name, torch.zeros(0))


class SIMEXObjective(PointObjective):
    """Trains the output for each λ on inputs with that much noise added.

    Its outputs are blocks of d means: the extrapolated ones, those for λ = 0, and for each other λ those at
    two opposite draws of the noise. Rows without targets need only the first block, which fills the others.
    """

    loss: "SIMEXLoss"

    def start(self, batch: Batch) -> tuple[Tensor, Tensor]:
        require_errors(batch)
        return super().start(batch)

    def outputs(self, network: Network, batch: Batch, head: Network | None = None) -> Tensor:
        x, count = batch["x"], len(self.loss.lambdas)
        clean = network(x)
        means = self._extrapolate(clean)
        means = means if head is None else head(means)
        if "y" not in batch:
            return means.tile(2 * count)
        noise = _fixed_noise(x.shape, x.dtype, x.device) * batch["x_error"]
        blocks = [means, clean.chunk(count, -1)[0]]
        for index, level in enumerate(self.loss.lambdas[1:], 1):
            # Opposite draws cancel most of the simulation's own error.
            both = network(torch.cat([x + level**0.5 * noise, x - level**0.5 * noise]))
            blocks += both.chunk(count, -1)[index].chunk(2, -2)
        return torch.cat(blocks, -1)

    def training_loss(self, outputs: Tensor, batch: Batch) -> Tensor:
        y = batch["y"].unsqueeze(-2)
        errors = (outputs.unflatten(-1, (-1, y.shape[-1]))[..., 1:, :] - y).square().sum(-1)
        return (errors[..., 0] + errors[..., 1:].sum(-1) / 2) / len(self.loss.lambdas)

    def finish(self, outputs: Tensor, batch: Batch) -> None:
        super().finish(outputs[..., : batch["y"].shape[-1]], batch)

    def effects(self, slopes: Tensor, intercepts: Tensor) -> tuple[Tensor, Tensor]:
        return self._extrapolate(slopes), self._extrapolate(intercepts)

    def _extrapolate(self, outputs: Tensor) -> Tensor:
        weights = constant(tuple(self.loss.weights), outputs)
        return weights @ outputs.unflatten(-1, (len(weights), -1))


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
    # The extrapolation has negative weights.
    monotone = False
    objective_type = SIMEXObjective

    def __init__(
        self, lambdas: Sequence[float] = (1.0, 2.0), extrapolation_order: int = 2, reduction: str = "mean"
    ) -> None:
        super().__init__(reduction)
        self.lambdas, self.weights = extrapolation(lambdas, extrapolation_order)

    def n_outputs(self, d: int) -> int:
        return len(self.lambdas) * d

    def n_locations(self, d: int) -> int:
        return self.n_outputs(d)

    def predict(self, outputs: Tensor) -> Prediction:
        return super().predict(outputs.chunk(2 * len(self.lambdas), -1)[0])

    def interpret(self, y_pred: Tensor) -> Tensor:
        return y_pred


@lru_cache(maxsize=4)
def _fixed_noise(shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Tensor:
    """A line search needs the same noise at every call, and shuffling still gives a row new noise."""
    with torch.inference_mode(False):
        return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(device, dtype)
