"""Gaussian likelihoods, for noise that changes from row to row."""

import math
from typing import Any

import torch
from torch import Tensor

from torchregress._utils.batches import Batch
from torchregress._utils.errors import InputError
from torchregress._utils.linalg import decoupled
from torchregress._utils.registry import register
from torchregress.distributions.location import LOG_2PI, Gaussian
from torchregress.losses.base import Call, Likelihood, Loss, parts, same_shape
from torchregress.losses.objective import Objective, average, least_squares, masked

MAX_LOG_VARIANCE = 30.0


class GaussianObjective(Objective):
    """Starts from a ridge regression and the variance of its residuals."""

    loss: "GaussianNLLLoss"

    def start(self, batch: Batch) -> tuple[Tensor, Tensor]:
        slopes, intercepts, residuals = least_squares(batch, batch["y"])
        if self.loss.fixed_variance is not None:
            return slopes, intercepts
        # A start on the floor itself would leave the variance without a gradient.
        variance = average(residuals.square(), batch).clamp(min=2 * self.loss.min_variance)
        return slopes, torch.cat([intercepts, variance.log()])


@register
class GaussianNLLLoss(Likelihood):
    """½ [log 2π + log v + (y - μ)² / v], with log v clipped to [log min_variance, 30].

    `y_pred` is a pair (μ, log v), or one tensor (n, 2d) with the means first.

    Args:
        fixed_variance: A known v. Then `y_pred` holds the means alone.
        min_variance: The floor that stops the variance from collapsing on to single rows.

    Examples:
        >>> mean, log_variance = torch.tensor([2.0]), torch.tensor([4.0]).log()
        >>> GaussianNLLLoss()((mean, log_variance), torch.tensor([3.0]))
        tensor(1.7371)
    """

    objective_type = GaussianObjective

    def __init__(
        self, fixed_variance: float | None = None, min_variance: float = 1e-6, reduction: str = "mean"
    ) -> None:
        super().__init__(reduction)
        if not min_variance > 0 or not (fixed_variance is None or fixed_variance > 0):
            raise InputError("fixed_variance and min_variance must be positive.")
        self.fixed_variance, self.min_variance = fixed_variance, min_variance
        self.variance_power = 0 if fixed_variance is None else None

    def distribution(self, outputs: Any) -> Gaussian:
        if self.fixed_variance is not None:
            return Gaussian(outputs, outputs.new_full((), math.log(self.fixed_variance)))
        mean, log_variance = parts(outputs)
        return Gaussian(mean, log_variance.clamp(math.log(self.min_variance), MAX_LOG_VARIANCE))

    def n_outputs(self, d: int) -> int:
        return 2 * d if self.fixed_variance is None else d


class BetaNLLObjective(GaussianObjective):
    """Trains on the reweighted loss, and validates on the plain likelihood, which is a proper score."""

    loss: "BetaNLLLoss"
    masks = True

    def training_loss(self, outputs: Tensor, batch: Batch) -> Tensor:
        plain, factor = self.loss.terms(outputs, batch["y"].expand(*outputs.shape[:-1], -1))
        # A line search needs values that agree with gradients. With a mean factor of 1 they do wherever
        # the variance is the same in all rows, as it is in a linear model.
        return masked(plain * factor / factor.mean(-2, keepdim=True), batch).sum(-1)

    def validation_loss(self, outputs: Tensor, batch: Batch) -> Tensor:
        return -masked(self.loss.distribution(outputs).log_prob(batch["y"]), batch).sum(-1)


@register
class BetaNLLLoss(GaussianNLLLoss):
    """The Gaussian loss times vᵝ, with no gradient through that factor (Seitzer et al., 2022).

    It keeps rows with a large predicted variance from being neglected by the mean. β = 0 is the plain
    likelihood, and at β = 1 the mean has the gradient of squared error. Its value is no proper score, so
    a method validates on the plain likelihood.

    Examples:
        >>> mean, log_variance = torch.tensor([2.0]), torch.tensor([4.0]).log()
        >>> BetaNLLLoss(beta=0.5)((mean, log_variance), torch.tensor([3.0]))
        tensor(3.4742)
    """

    exact_gradient = False
    objective_type = BetaNLLObjective

    def __init__(self, beta: float = 0.5, *, min_variance: float = 1e-6, reduction: str = "mean") -> None:
        super().__init__(min_variance=min_variance, reduction=reduction)
        if not beta >= 0:
            raise InputError(f"beta must be at least 0, not {beta}.")
        self.beta = beta

    def terms(self, y_pred: Any, target: Tensor) -> tuple[Tensor, Tensor]:
        """Each entry's negative log-likelihood and its factor."""
        distribution = self.distribution(y_pred)
        same_shape(distribution.batch_shape, target)
        return -distribution.log_prob(target), (self.beta * distribution.log_variance.detach()).exp()

    def pointwise(self, y_pred: Any, target: Tensor) -> Tensor:
        return torch.mul(*self.terms(y_pred, target))


class GivenCovarianceObjective(Objective):
    """Refuses to train, since a batch holds no covariances."""

    def start(self, batch: Batch) -> tuple[Tensor, Tensor]:
        raise InputError("This loss is given its covariances. method=multivariate_gaussian learns them.")


@register
class MultivariateGaussianLoss(Loss):
    """½ [d log 2π + log det Σ + (y - μ)ᵀ Σ⁻¹ (y - μ)], one value for each row.

    It is called with the means (n, d), the targets, and covariances (d, d) or (n, d, d). A partly masked
    row is scored by the marginal density of its other targets. A Σ that is not positive definite gives NaN.

    Args:
        jitter: What is added to the diagonal of Σ.

    Examples:
        >>> MultivariateGaussianLoss()(torch.zeros(5, 2), torch.ones(5, 2), torch.eye(2))
        tensor(2.8379)
    """

    objective_type = GivenCovarianceObjective

    def __init__(self, jitter: float = 1e-6, reduction: str = "mean") -> None:
        super().__init__(reduction)
        self.jitter = jitter

    def forward(  # type: ignore[override]
        self,
        y_pred: Tensor,
        target: Tensor,
        covariance_matrices: Tensor,
        mask: Tensor | None = None,
        weights: Tensor | None = None,
    ) -> Tensor:
        same_shape(y_pred.shape, target)
        d, given = target.shape[-1], tuple(covariance_matrices.shape)
        if target.ndim < 2 or given not in ((d, d), (*target.shape, d)):
            raise InputError(f"Targets (n, d) need covariances (d, d) or (n, d, d), not {given}.")
        residuals, eye = (
            self.admit(target, mask) - y_pred,
            torch.eye(d, dtype=y_pred.dtype, device=y_pred.device),
        )
        covariance = covariance_matrices + self.jitter * eye
        if mask is not None and mask.shape == target.shape:
            covariance = decoupled(covariance, mask)
            residuals, mask = residuals.where(mask, 0), mask.any(-1)
        return self.reduce(joint_nll(residuals, covariance), mask, weights)

    def example_call(self, target: Tensor) -> Call:
        n, d = target.shape
        covariances = (torch.eye(d) + 0.5).expand(n, d, d)
        return Call(torch.randn_like(target), target, {"covariance_matrices": covariances})


def joint_nll(residuals: Tensor, covariance: Tensor) -> Tensor:
    """-log N(residuals; 0, covariance), (...,), from (..., d) and a shared (d, d) or (..., d, d)."""
    d = residuals.shape[-1]
    if d == 1:
        variance = covariance.squeeze(-1)
        return 0.5 * (residuals.square() / variance + variance.log() + LOG_2PI).squeeze(-1)
    root, failed = torch.linalg.cholesky_ex(covariance)
    if covariance.ndim == 2:
        white = torch.linalg.solve_triangular(root.mT, residuals.reshape(-1, d), upper=True, left=False)
    else:
        white = torch.linalg.solve_triangular(root, residuals[..., None], upper=False)
    log_root = root.diagonal(dim1=-2, dim2=-1).log().sum(-1).masked_fill(failed > 0, math.nan)
    return 0.5 * (white.reshape(residuals.shape).square().sum(-1) + d * LOG_2PI) + log_root
