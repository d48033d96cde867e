"""Losses for counts and amounts, which have a log link and take exposure as an offset."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.distributions import constraints

from torchregress._utils.batches import Batch
from torchregress._utils.errors import InputError
from torchregress._utils.precision import delivered, has_float64, origin, portable, portable_module
from torchregress._utils.registry import register
from torchregress.distributions.family import (
    LOG_LIMIT,
    Burr,
    Count,
    Family,
    Gamma,
    InverseGaussian,
    NegativeBinomial,
    Poisson,
    Tweedie,
    ZeroInflatedPoisson,
    clip,
)
from torchregress.losses.base import Likelihood, common_dtype, parts, same_shape, spread
from torchregress.losses.objective import Network, Objective, average, least_squares, masked

DISPERSION_ROWS = 20_000

_SHAPES, _TAILS = (-3.0, 12.0), (-3.0, 14.0)
"""The limits of a Burr distribution's log c and log(α - 2)."""


class RateObjective(Objective):
    """Starts from a regression of log rates, and adds log(exposure) to the network's log rates."""

    def start(self, batch: Batch) -> tuple[Tensor, Tensor]:
        y = batch["y"]
        exposure = batch.get("exposure", torch.ones_like(y[:, 0]))[:, None]
        rate = (average(y, batch) / average(exposure, batch)).clamp(min=1e-10)
        # Drawing each row towards the overall rate gives zeros a logarithm, and tames short exposures.
        slopes, _, _ = least_squares(batch, ((y + 0.1 * rate * exposure) / exposure).log())
        intercepts = (average(y, batch) / average(exposure * (batch["x"] @ slopes).exp(), batch)).log()
        return slopes, self.padded(intercepts.clamp(min=-23), y.shape[1])

    def outputs(self, network: Network, batch: Batch, head: Network | None = None) -> Tensor:
        outputs = super().outputs(network, batch, head)
        if "exposure" not in batch:
            return outputs
        d = outputs.shape[-1] // self.loss.n_outputs(1)
        offset = batch["exposure"].log()[..., None].to(outputs)
        return torch.cat([outputs[..., :d] + offset, outputs[..., d:]], -1)


class RateLoss(Likelihood):
    """A loss whose first d outputs are log rates.

    As a method it adds log(exposure) to them, so a row observed for twice as long expects twice as much.
    A weight says something else: that the row counts twice.
    """

    support: Any = constraints.nonnegative_integer
    roles = frozenset({"exposure"})
    log_link = True
    mass_at_zero = True
    objective_type = RateObjective


class DevianceObjective(RateObjective):
    """Completes a fitted mean to a distribution, by a factor that corrects the total and a dispersion."""

    loss: "TweedieLoss"

    def start(self, batch: Batch) -> tuple[Tensor, Tensor]:
        # A power without a distribution is refused before training, not after it.
        self.loss.family(self.loss.log_factor, self.loss.log_dispersion)
        return super().start(batch)

    @torch.no_grad()
    def finish(self, outputs: Tensor, batch: Batch) -> None:
        means = clip(outputs).double().exp().mean(0)
        actual, expected = (average(masked(each, batch), batch) for each in (batch["y"].double(), means))
        factor = (actual / expected).nan_to_num(1).clamp(min=1e-10)
        self.loss.log_factor = factor.log().to(outputs)
        if self.loss.p != 1:
            stride = math.ceil(len(means) / DISPERSION_ROWS)
            some = {name: column[::stride] for name, column in batch.items()}
            self.loss.log_dispersion = self.fit_dispersion((means * factor).log()[::stride], some).to(outputs)

    def effects(self, slopes: Tensor, intercepts: Tensor) -> tuple[Tensor, Tensor]:
        return slopes, intercepts + self.loss.log_factor

    def fit_dispersion(self, log_mean: Tensor, batch: Batch) -> Tensor:
        """Each target's most likely log φ, (d,), given the log means, (n, d)."""
        from scipy.optimize import minimize_scalar

        observed = masked(torch.ones_like(log_mean), batch) > 0

        def cost(log_dispersion: float, j: int) -> float:
            distribution = self.loss.family(log_mean[:, j], log_mean.new_tensor(log_dispersion))
            values = distribution.log_density(batch["y"][:, j].double())
            return -average(values.where(observed[:, j], 0), batch).item()

        # The mean deviance is the estimate for small φ, and has the right units for any.
        deviance = 2 * average(masked(self.loss.pointwise(log_mean, batch["y"]), batch), batch)
        rough = (
            (deviance / average(observed.to(log_mean), batch)).nan_to_num(1).clamp(min=1e-8).log().tolist()
        )
        fits = (minimize_scalar(cost, bounds=(r - 3, r + 8), args=(j,)) for j, r in enumerate(rough))
        return log_mean.new_tensor([fit.x for fit in fits])


@register
class TweedieLoss(RateLoss):
    """Half the deviance for a variance φ μᵖ: y²⁻ᵖ/((1-p)(2-p)) - y μ¹⁻ᵖ/(1-p) + μ²⁻ᵖ/(2-p).

    `y_pred` is log μ. Amounts with exact zeros need 1 < p < 2. The limits p = 1 and 2 are the Poisson and
    Gamma deviances, and p = 0 is (y - μ)²/2, where `y_pred` is μ itself. 0 < p < 1 is not possible.

    A deviance fits the mean alone. As a method it then scales the means by one factor, so that their
    total on the training rows is the actual one, and fits φ by maximum likelihood.

    Examples:
        >>> TweedieLoss(p=1.5)(torch.tensor([2.0]).log(), torch.tensor([0.0]))
        tensor(2.8284)
    """

    objective_type = DevianceObjective
    log_factor: Tensor
    log_dispersion: Tensor

    def __init__(self, p: float = 1.5, reduction: str = "mean") -> None:
        super().__init__(reduction)
        if not (p == 0 or p >= 1):
            raise InputError(f"p must be 0 or at least 1, not {p}. Amounts with zeros need 1 < p < 2.")
        self.p = p
        self.mass_at_zero = 1 <= p < 2
        if p != 1:
            self.variance_power = p
            self.support = (
                constraints.positive if p >= 2 else constraints.nonnegative if p else constraints.real
            )
        self.register_buffer("log_factor", torch.zeros(1))
        self.register_buffer("log_dispersion", torch.zeros(1))

    def pointwise(self, y_pred: Tensor, target: Tensor) -> Tensor:
        same_shape(y_pred.shape, target)
        p = self.p
        y_pred, y = common_dtype(y_pred, target)
        if p == 0:
            return (y - y_pred).square() / 2
        if p == 1:
            return clip(y_pred, low=None).exp() - y * y_pred + (y.xlogy(y) - y)
        if p == 2:
            excess = clip(y.log() - y_pred, low=None)
            return excess.expm1() - excess
        if p == 3:
            return clip(y.log() - y_pred, None, LOG_LIMIT / 2).expm1().square() / (2 * y)
        log_mean = clip(y_pred, -LOG_LIMIT / (p - 1), LOG_LIMIT / (2 - p) if p < 2 else None)
        fitted = ((2 - p) * log_mean).exp() / (2 - p) + y / (p - 1) * ((1 - p) * log_mean).exp()
        return fitted + y ** (2 - p) / ((1 - p) * (2 - p))

    def family(self, log_mean: Tensor, log_dispersion: Tensor) -> Family:
        """The distribution with these parameters."""
        if self.p == 1:
            return Poisson(log_mean)
        if 1 < self.p < 2:
            return Tweedie(log_mean, log_dispersion, self.p)
        if self.p in (2, 3):
            return (Gamma if self.p == 2 else InverseGaussian)(log_mean, log_dispersion)
        raise InputError(f"To predict a distribution, p must lie in [1, 2] or be 3, not {self.p}.")

    def distribution(self, outputs: Tensor) -> Family:
        return self.family(clip(outputs + self.log_factor), self.log_dispersion)

    def interpret(self, y_pred: Tensor) -> Any:
        if 1 <= self.p <= 2 or self.p == 3:
            # These families are built in float64, which the outputs' device may lack.
            distribution = RateLoss.interpret(portable_module(self), portable(y_pred))
            return delivered(distribution, origin(y_pred))
        return clip(y_pred).exp() if self.p else y_pred


@register
class PoissonDevianceLoss(TweedieLoss):
    """Half the Poisson deviance, λ - y + y log(y/λ). `y_pred` is log λ.

    Examples:
        >>> PoissonDevianceLoss()(torch.tensor([2.0]).log(), torch.tensor([3.0]))
        tensor(0.2164)
    """

    def __init__(self, reduction: str = "mean") -> None:
        super().__init__(1, reduction)


@register
class GammaLoss(TweedieLoss):
    """Half the Gamma deviance, log(μ/y) + y/μ - 1, for y > 0. `y_pred` is log μ.

    Examples:
        >>> GammaLoss()(torch.tensor([2.0]).log(), torch.tensor([3.0]))
        tensor(0.0945)
    """

    def __init__(self, reduction: str = "mean") -> None:
        super().__init__(2, reduction)


@register
class InverseGaussianLoss(TweedieLoss):
    """Half the inverse Gaussian deviance, (y - μ)² / (2 y μ²), for y > 0. `y_pred` is log μ.

    Examples:
        >>> InverseGaussianLoss()(torch.tensor([2.0]).log(), torch.tensor([3.0]))
        tensor(0.0417)
    """

    def __init__(self, reduction: str = "mean") -> None:
        super().__init__(3, reduction)


class BurrObjective(DevianceObjective):
    """Fits the shape and the tail index in the dispersion's place."""

    loss: "BurrLoss"

    def fit_dispersion(self, log_mean: Tensor, batch: Batch) -> Tensor:
        """Each target's most likely log c and log(α - 2), (2, d), given the log means, (n, d)."""
        from scipy.optimize import minimize

        def cost(parameters: Any, j: int) -> float:
            distribution = self.loss.family(log_mean[:, j], log_mean.new_tensor(parameters))
            return -average(distribution.log_density(batch["y"][:, j].double()), batch).item()

        # A log-logistic distribution of this shape has the spread of the logarithms.
        shapes = (math.pi / math.sqrt(3) / (batch["y"].log() - log_mean).std(0)).log().clamp(*_SHAPES)
        fits = (
            minimize(cost, [shape, max(shape, 0)], args=(j,), bounds=[_SHAPES, _TAILS])
            for j, shape in enumerate(shapes.tolist())
        )
        return log_mean.new_tensor([fit.x.tolist() for fit in fits]).T


@register
class BurrLoss(GammaLoss):
    """The Gamma deviance for the mean, with Burr's heavy-tailed distribution around it, for claim sizes.

    As a method it has the means of `GammaLoss`, whose total is the actual one. It then fits the shape c and
    the tail index α by maximum likelihood, with α above 2, since a deviance presumes a variance.

    Examples:
        >>> BurrLoss()(torch.tensor([2.0]).log(), torch.tensor([3.0]))
        tensor(0.0945)
    """

    objective_type = BurrObjective

    def __init__(self, reduction: str = "mean") -> None:
        super().__init__(reduction)
        # The exponential distribution, as for a Gamma whose dispersion is not fitted yet.
        self.log_dispersion = torch.tensor([[0.0], [_TAILS[1]]])

    def family(self, log_mean: Tensor, log_dispersion: Tensor) -> Family:
        return Burr(log_mean, log_dispersion[0], 2 + log_dispersion[1].exp())


class CountLoss(RateLoss):
    """-log P(y) under a distribution with a log rate and one more parameter."""

    def distribution(self, outputs: Any) -> Count:
        raise NotImplementedError

    def pointwise(self, y_pred: Any, target: Tensor) -> Tensor:
        if not has_float64(target.device):
            # The terms cancel, so they are summed in float64, on the CPU if need be.
            return delivered(self.pointwise(*portable((y_pred, target))), target.device)
        distribution = self.distribution(y_pred)
        same_shape(distribution.batch_shape, target)
        return -distribution.log_density(target)

    def n_outputs(self, d: int) -> int:
        return 2 * d


@register
class NegativeBinomialNLLLoss(CountLoss):
    """-log P(y) for counts with mean μ and variance μ + μ²/θ.

    `y_pred` is (log μ, log θ), as a pair or one tensor (n, 2d). It may also be log μ alone, with a known
    `theta=` in the call, which defaults to 1.

    Examples:
        >>> NegativeBinomialNLLLoss()(torch.tensor([2.0]).log(), torch.tensor([3.0]), theta=1.5)
        tensor(2.1670)
    """

    def forward(
        self,
        y_pred: Any,
        target: Tensor,
        mask: Tensor | None = None,
        weights: Tensor | None = None,
        *,
        theta: Tensor | float | None = None,
    ) -> Tensor:
        if theta is not None or (isinstance(y_pred, Tensor) and y_pred.shape == target.shape):
            theta = torch.as_tensor(1 if theta is None else theta, dtype=y_pred.dtype, device=y_pred.device)
            if not theta.min() > 0:
                raise InputError("theta must be positive.")
            y_pred = (
                y_pred,
                (spread(theta, y_pred, "Thetas") if theta.numel() > 1 else theta.reshape(())).log(),
            )
        return super().forward(y_pred, target, mask, weights)

    def distribution(self, outputs: Any) -> NegativeBinomial:
        log_mean, log_theta = parts(outputs)
        return NegativeBinomial(clip(log_mean), log_theta.clamp(-14, 20))


@register
class ZeroInflatedPoissonNLLLoss(CountLoss):
    """-log P(y) for a count that is 0 with probability π, and otherwise Poisson with rate λ.

    `y_pred` is (log λ, logit π), as a pair or one tensor (n, 2d), or log λ with `pi_logits=` in the call.

    Examples:
        >>> y_pred = torch.tensor([[2.0, 1 / 3]]).log()
        >>> ZeroInflatedPoissonNLLLoss()(y_pred, torch.zeros(1, 1))
        tensor(1.0455)
    """

    def forward(
        self,
        y_pred: Any,
        target: Tensor,
        mask: Tensor | None = None,
        weights: Tensor | None = None,
        *,
        pi_logits: Tensor | None = None,
    ) -> Tensor:
        return super().forward(y_pred if pi_logits is None else (y_pred, pi_logits), target, mask, weights)

    def distribution(self, outputs: Any) -> ZeroInflatedPoisson:
        log_rate, logits = parts(outputs)
        return ZeroInflatedPoisson(clip(log_rate, low=None), logits)
