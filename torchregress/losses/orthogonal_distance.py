"""Orthogonal distance regression, which fits each row's true input along with the model."""

import torch
from torch import Tensor

from torchregress._utils.batches import Batch
from torchregress._utils.registry import register
from torchregress.distributions.location import Gaussian
from torchregress.losses.base import positive
from torchregress.losses.measurement_error import NoisyInputLoss, NoisyInputObjective
from torchregress.losses.noise import (
    Sigma,
    constrained,
    linearise,
    marginals,
    pack,
    product,
    solve,
    times,
    unpack,
)
from torchregress.losses.objective import Network


class OrthogonalDistanceObjective(NoisyInputObjective):
    """Its outputs are two packed Gaussians: from the tangent at x, and from that at the true input ξ.

    The first is the prediction. The second gives the distance, or repeats the first if there are no targets.
    """

    loss: "OrthogonalDistanceRegressionLoss"

    def outputs(self, network: Network, batch: Batch, head: Network | None = None) -> Tensor:
        x, d, x_noise, y_noise = self.inputs(network, batch)
        network = constrained(network, head)
        mean, jacobian = linearise(network, x, d, graph=False)
        at_x = pack(mean, self.loss.covariance(jacobian, x_noise, y_noise))
        nearest = pack(*self.loss.tangent(network, x, batch["y"], x_noise, y_noise)) if "y" in batch else at_x
        return torch.cat([at_x, nearest], -1)

    def training_loss(self, outputs: Tensor, batch: Batch) -> Tensor:
        return squared_distance(batch["y"], *unpack(outputs.chunk(2, -1)[1]))

    def validation_loss(self, outputs: Tensor, batch: Batch) -> Tensor:
        # A curve that zigzags passes close to every point, held out or not, so distance cannot judge it.
        return -self.loss.distribution(outputs).log_prob(batch["y"]).sum(-1)


@register
class OrthogonalDistanceRegressionLoss(NoisyInputLoss):
    """The least (x - ξ)ᵀ Σx⁻¹ (x - ξ) + (y - f(ξ))ᵀ Σy⁻¹ (y - f(ξ)) over the true input ξ.

    It removes attenuation, and for a line it is York's fit. See `NoisyInputLoss` for the call and the sigmas.
    Σy must hold all of the scatter in y: as a method without `y_error`, it is estimated from a linear fit.

    Args:
        max_iterations: How many Gauss-Newton steps find ξ. One is exact for a linear f.

    Examples:
        >>> loss = OrthogonalDistanceRegressionLoss(lambda x: x, sigma_x=1.0, sigma_y=1.0)
        >>> round(loss(torch.zeros(3, 1), torch.ones(3, 1)).item(), 3)
        0.5
    """

    objective_type = OrthogonalDistanceObjective

    def __init__(
        self,
        model: Network | None = None,
        sigma_x: Sigma | None = None,
        sigma_y: Sigma | None = None,
        max_iterations: int = 5,
        jitter: float = 1e-6,
        reduction: str = "mean",
    ) -> None:
        super().__init__(model, sigma_x, sigma_y, jitter, reduction)
        self.max_iterations = int(positive("max_iterations", max_iterations))

    def rows(self, model: Network, x: Tensor, y: Tensor, x_noise: Tensor, y_noise: Tensor) -> Tensor:
        return squared_distance(y, *self.tangent(model, x, y, x_noise, y_noise))

    def tangent(
        self, model: Network, x: Tensor, y: Tensor, x_noise: Tensor, y_noise: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The mean (..., n, d) and covariance (..., n, d, d) of y, if f were its tangent at the best ξ."""
        y_covariance = self.floored(y_noise)

        def linearised(shift: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            value, jacobian = linearise(model, x + shift, y.shape[-1], graph=False)
            reach = times(x_noise, jacobian.mT)
            mean = value - product(jacobian, shift[..., None])[..., 0]
            return mean, product(jacobian, reach) + y_covariance, reach

        shift = last = torch.zeros_like(x)
        rate = torch.ones_like(x[..., :1])
        # At the best ξ the loss is flat in ξ, so only the final f(ξ) needs a gradient.
        with torch.no_grad():
            for _ in range(self.max_iterations):
                mean, covariance, reach = linearised(shift)
                move = product(reach, solve(covariance, (y - mean)[..., None]))[..., 0] - shift
                # A row that turns back has overshot, as it does at a kink, and takes shorter steps.
                rate = rate.where((move * last).sum(-1, keepdim=True) >= 0, rate / 2)
                shift, last = shift + rate * move, move
        return linearised(shift)[:2]

    def distribution(self, outputs: Tensor) -> Gaussian:
        return marginals(outputs.chunk(2, -1)[0])


def squared_distance(y: Tensor, mean: Tensor, covariance: Tensor) -> Tensor:
    """(y - μ)ᵀ Σ⁻¹ (y - μ), (...,)."""
    error = (y - mean)[..., None]
    return (error * solve(covariance, error)).sum((-2, -1))
