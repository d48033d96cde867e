"""Likelihoods of the targets given inputs that were measured with a known error."""

from typing import Any

import torch
from torch import Tensor, nn

from torchregress._utils.batches import Batch
from torchregress._utils.errors import InputError, unknown
from torchregress._utils.linalg import decoupled
from torchregress._utils.precision import HALF, promoted
from torchregress._utils.registry import register
from torchregress.distributions.ensemble import Ensemble
from torchregress.distributions.location import Gaussian
from torchregress.losses.attenuation import RegressionCalibration
from torchregress.losses.base import Call, Likelihood, same_shape
from torchregress.losses.gaussian import MAX_LOG_VARIANCE, joint_nll
from torchregress.losses.noise import (
    Sigma,
    constrained,
    dense,
    deviations,
    linearise,
    marginals,
    noise,
    pack,
    perturbed,
    product,
    require_errors,
    shrunk,
    times,
    unpack,
)
from torchregress.losses.objective import Network, Objective, average, least_squares, masked


class NoisyInputObjective(Objective):
    """Starts from regression calibration. Its outputs are the packed Gaussian of y given a noisy x."""

    loss: "NoisyInputLoss"
    masks = True

    def start(self, batch: Batch) -> tuple[Tensor, Tensor]:
        if self.loss.sigma_x is not None or self.loss.sigma_y is not None:
            raise InputError("This method takes its errors from the rows: set dataset.x_error, and no sigma.")
        x = batch["x"]
        y = batch["y"]
        x_variance = average(require_errors(batch).square(), batch)
        calibrated = RegressionCalibration(x_variance.sqrt()).fit_transform(x)
        slopes, intercepts, residuals = least_squares(batch | {"x": calibrated}, y)
        # What the inputs' errors leave unexplained of the scatter, though never next to none of it.
        scatter = average((y - x @ slopes - intercepts).square(), batch) - x_variance @ slopes.square()
        scatter = scatter.maximum(0.05 * average(residuals.square(), batch)).clamp(min=1e-6)
        measured = average(batch.get("y_error", torch.zeros_like(y)).square(), batch)
        if self.loss.n_outputs(1) == 1:
            self.loss.y_variance = measured if "y_error" in batch else scatter
            return slopes, intercepts
        self.loss.y_variance = measured
        return slopes, torch.cat([intercepts, (scatter - measured).maximum(0.05 * scatter).log()])

    def inputs(self, network: Network, batch: Batch) -> tuple[Tensor, int, Tensor, Tensor]:
        """A copy of x for each member, the number of targets, and the two measurement noises."""
        x = batch["x"]
        with torch.no_grad():
            members, _, width = network(x[:1]).shape
        d = width // self.loss.n_outputs(1)
        typical = self.loss.y_variance if len(self.loss.y_variance) else x.new_zeros(d)
        y_variance = batch["y_error"].square() if "y_error" in batch else typical
        x_variance = batch["x_error"].square() if "x_error" in batch else torch.zeros_like(x)
        return x.expand(members, -1, -1), d, x_variance[..., None], y_variance[..., None]

    def outputs(self, network: Network, batch: Batch, head: Network | None = None) -> Tensor:
        x, d, x_noise, y_noise = self.inputs(network, batch)
        outputs, covariance = self.loss.propagate(constrained(network, head), x, d, x_noise, y_noise)
        mean, log_scatter = outputs.chunk(2, -1)
        scatter = log_scatter.clamp(max=MAX_LOG_VARIANCE).exp().diag_embed()
        return pack(mean, covariance + scatter)

    def training_loss(self, outputs: Tensor, batch: Batch) -> Tensor:
        mean, covariance = unpack(outputs)
        if "observed" in batch:
            covariance = decoupled(covariance, batch["observed"] > 0)
        return joint_nll(masked(batch["y"] - mean, batch), covariance)


class NoisyInputLoss(Likelihood):
    """A loss that holds the model f, and is called as `loss(x, y)` with x (n, p): one value for each row.

    A sigma that is a number or a vector holds standard deviations, and a square matrix is a covariance.
    The call's `sigma_x=` and `sigma_y=` replace them for one batch, as standard deviations (n, p) or as
    covariances (n, p, p).

    As a method it has no model or sigmas of its own. It reads `x_error` and `y_error` from each batch, and
    predicts N(f(x), J Σx Jᵀ + Σy), where J = ∂f/∂x. Rows without an `x_error` count as exact.

    Args:
        jitter: A variance that is added to Σy, so that it can be inverted.
    """

    roles = frozenset({"x_error", "y_error"})
    objective_type = NoisyInputObjective
    y_variance: Tensor

    def __init__(
        self,
        model: Network | None = None,
        sigma_x: Sigma | None = None,
        sigma_y: Sigma | None = None,
        jitter: float = 1e-6,
        reduction: str = "mean",
    ) -> None:
        super().__init__(reduction)
        self.model, self.sigma_x, self.sigma_y, self.jitter = model, sigma_x, sigma_y, jitter
        self.register_buffer("y_variance", torch.zeros(0))

    def forward(  # type: ignore[override]
        self,
        x: Tensor,
        target: Tensor,
        mask: Tensor | None = None,
        weights: Tensor | None = None,
        *,
        sigma_x: Sigma | None = None,
        sigma_y: Sigma | None = None,
    ) -> Tensor:
        if self.model is None or (sigma_x is None and self.sigma_x is None):
            raise InputError(f"{type(self).__name__} needs a model and sigma_x.")
        if x.ndim != 2 or target.ndim != 2 or len(x) != len(target):
            raise InputError(
                f"x must be (n, p) and y (n, d), not {tuple(x.shape)} and {tuple(target.shape)}."
            )
        y = self.admit(target, mask).to(x)
        if mask is not None:
            x = x.where(mask.reshape(len(x), -1).any(1, keepdim=True), x.nan_to_num(0))

        def checked(x: Tensor) -> Tensor:
            outputs = self._modelled(x)
            same_shape(outputs.shape, y[:1].expand(len(x), -1))
            return outputs

        covariances = [
            noise(given, like, square=False) if given is not None else noise(0 if own is None else own, like)
            for given, own, like in ((sigma_x, self.sigma_x, x), (sigma_y, self.sigma_y, y))
        ]
        return self.reduce(self.rows(checked, x, y, *covariances), mask, weights)

    def example_call(self, target: Tensor) -> Call | None:
        if self.model is None:
            return None
        # A function does not say how many inputs it takes, but a network's first layer does.
        p = next((weight.shape[1] for weight in self.parameters() if weight.ndim == 2), target.shape[1])
        x = torch.randn(len(target), p)
        return Call(x, target, {"sigma_x": torch.full_like(x, 0.3), "sigma_y": torch.full_like(target, 0.5)})

    def interpret(self, x: Tensor) -> Any:
        """Each target's N(f(x), J Σx Jᵀ + Σy), under the loss's own sigmas."""
        if self.model is None or self.sigma_x is None:
            raise InputError(f"{type(self).__name__} needs a model and sigma_x.")
        with torch.no_grad():
            like = self._modelled(x)
        y_noise = noise(0 if self.sigma_y is None else self.sigma_y, like)
        mean, covariance = self.propagate(self._modelled, x, like.shape[-1], noise(self.sigma_x, x), y_noise)
        return Ensemble(marginals, pack(mean, covariance)[None])

    def distribution(self, outputs: Tensor) -> Gaussian:
        return marginals(outputs)

    def _modelled(self, x: Tensor) -> Tensor:
        """f(x) in at least float32, even from a model that is held in half precision."""
        assert self.model is not None
        weight = next(self.model.parameters(), x) if isinstance(self.model, nn.Module) else x
        return promoted(self.model(x.to(weight.dtype) if weight.dtype in HALF else x))

    def rows(self, model: Network, x: Tensor, y: Tensor, x_noise: Tensor, y_noise: Tensor) -> Tensor:
        """Each row's loss."""
        mean, covariance = self.propagate(model, x, y.shape[-1], x_noise, y_noise)
        return joint_nll(y - mean, covariance)

    def propagate(
        self, model: Network, x: Tensor, d: int, x_noise: Tensor, y_noise: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The outputs at noisy inputs, (..., n, outputs), and the covariance of y about the first d."""
        outputs, jacobian = linearise(model, x, d, graph=True)
        return outputs, self.covariance(jacobian, x_noise, y_noise)

    def covariance(self, jacobian: Tensor, x_noise: Tensor, y_noise: Tensor) -> Tensor:
        """The covariance of y - f(x), (..., n, d, d)."""
        return product(jacobian, times(x_noise, jacobian.mT)) + self.floored(y_noise)

    def floored(self, y_noise: Tensor) -> Tensor:
        """Σy + jitter · I, (..., d, d)."""
        eye = torch.eye(y_noise.shape[-2], dtype=y_noise.dtype, device=y_noise.device)
        return dense(y_noise).add(eye, alpha=self.jitter)


@register
class FunctionalEIVLoss(NoisyInputLoss):
    """-log N(y; f(x), J Σx Jᵀ + Σy), with J = ∂f/∂x. See `NoisyInputLoss` for the call and the sigmas.

    It gives noisier rows less weight and wider predictions, but hardly removes the attenuation of slopes.
    As a method, the network also learns a variance to add to Σy.

    Args:
        mode: How the inputs' noise is carried through f. "analytical" takes its tangent at x. "mc" takes the
            mean and the covariance of f over perturbed inputs, which follows a curved f. "hybrid" takes that
            mean, with the tangent's covariance.
        n_samples: How many perturbations: at least twice the number of inputs are used. They are fixed,
            opposite in pairs, and have exactly the noise's covariance, so all modes agree for a linear f.

    Examples:
        >>> loss = FunctionalEIVLoss(lambda x: 2 * x, sigma_x=0.5)
        >>> round(loss(torch.zeros(3, 1), torch.ones(3, 1)).item(), 3)
        1.419
    """

    def __init__(
        self,
        model: Network | None = None,
        sigma_x: Sigma | None = None,
        sigma_y: Sigma | None = None,
        jitter: float = 1e-6,
        reduction: str = "mean",
        *,
        mode: str = "analytical",
        n_samples: int = 20,
    ) -> None:
        super().__init__(model, sigma_x, sigma_y, jitter, reduction)
        if mode not in (known := ("analytical", "mc", "hybrid")):
            raise unknown("mode", mode, known)
        if not isinstance(n_samples, int) or n_samples < 2:
            raise InputError(f"n_samples must be a whole number of at least 2, not {n_samples!r}.")
        self.mode, self.n_samples = mode, n_samples

    def propagate(
        self, model: Network, x: Tensor, d: int, x_noise: Tensor, y_noise: Tensor
    ) -> tuple[Tensor, Tensor]:
        if self.mode == "analytical":
            return super().propagate(model, x, d, x_noise, y_noise)
        inputs = perturbed(x, x_noise, self.n_samples)
        draws = model(inputs.flatten(-3, -2)).unflatten(-2, inputs.shape[-3:-1])
        outputs = draws.mean(-2)
        if self.mode == "hybrid":
            return outputs, super().propagate(model, x, d, x_noise, y_noise)[1]
        offsets = (draws - outputs.unsqueeze(-2))[..., :d]
        return outputs, product(offsets.mT, offsets) / offsets.shape[-2] + self.floored(y_noise)

    def n_outputs(self, d: int) -> int:
        return 2 * d


class StructuralObjective(NoisyInputObjective):
    """Requires the targets' errors, if they are said to be correlated with those of the inputs."""

    loss: "StructuralEIVLoss"

    def start(self, batch: Batch) -> tuple[Tensor, Tensor]:
        if self.loss.correlation is not None and "y_error" not in batch:
            raise InputError("A correlation between errors needs those of the targets. Set dataset.y_error.")
        return super().start(batch)


@register
class StructuralEIVLoss(FunctionalEIVLoss):
    """`FunctionalEIVLoss` for correlated errors: the covariance is J Σx Jᵀ + Σy - J Σxyᵀ - Σxy Jᵀ.

    Args:
        sigma_xy: The covariance Σxy of the errors in y with those in x, (d, p).
        correlation: Their correlation instead, as a number or (d, p). It has no units and follows each row's
            sigmas, so it is the form that a method takes.

    Examples:
        >>> loss = StructuralEIVLoss(lambda x: 2 * x, sigma_x=0.5, sigma_y=1.0, sigma_xy=[[0.25]])
        >>> round(loss(torch.zeros(3, 1), torch.ones(3, 1)).item(), 3)
        1.419
    """

    objective_type = StructuralObjective

    def __init__(
        self,
        model: Network | None = None,
        sigma_x: Sigma | None = None,
        sigma_y: Sigma | None = None,
        sigma_xy: Sigma | None = None,
        correlation: Sigma | None = None,
        jitter: float = 1e-6,
        reduction: str = "mean",
    ) -> None:
        super().__init__(model, sigma_x, sigma_y, jitter, reduction)
        if sigma_xy is not None and (correlation is not None or model is None):
            raise InputError("sigma_xy needs a model and excludes correlation. A method takes correlation.")
        if correlation is not None and not torch.as_tensor(correlation).abs().max() <= 1:
            raise InputError("correlation must lie in [-1, 1].")
        self.sigma_xy, self.correlation = sigma_xy, correlation

    def covariance(self, jacobian: Tensor, x_noise: Tensor, y_noise: Tensor) -> Tensor:
        independent = super().covariance(jacobian, x_noise, y_noise)
        if (given := self.correlation if self.sigma_xy is None else self.sigma_xy) is None:
            return independent
        cross = torch.as_tensor(given, dtype=jacobian.dtype, device=jacobian.device)
        if cross.shape not in ((), shape := jacobian.shape[-2:]):
            raise InputError(
                f"sigma_xy or correlation must have shape {tuple(shape)}, not {tuple(cross.shape)}."
            )
        if self.sigma_xy is None:
            cross = cross * deviations(y_noise) * deviations(x_noise).mT
        shared = product(jacobian, cross.expand_as(jacobian).mT)
        return independent - shared - shared.mT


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
