"""Corrections of a whole distribution, fitted on held-out rows. They carry no guarantee."""

from typing import Any, ClassVar, Self

import torch
from torch import Tensor
from torch.distributions import Distribution
from torch.special import ndtr, ndtri

from torchregress._utils import sampling
from torchregress._utils.errors import InputError
from torchregress._utils.layers import Float64Buffers, Resizable
from torchregress._utils.precision import full_precision, portable
from torchregress._utils.registry import register
from torchregress.calibration import inputs
from torchregress.distributions.law import Law
from torchregress.distributions.wrappers import Relevelled, Stretched

_REACH = 5.0
"""How far out on the normal scale a single-precision CDF still resolves a tail."""


class Recalibration(Resizable, Float64Buffers):
    """Fit on held-out rows, then call on a distribution for the corrected `Law`.

    Attributes:
        keeps_support: Whether the correction leaves a bounded support as it is.
        multivariate: Whether it serves several targets.
    """

    keeps_support: ClassVar[bool] = True
    multivariate: ClassVar[bool] = True
    fitted: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("fitted", torch.empty(0, dtype=torch.float64))

    @torch.no_grad()
    def fit(self, y_pred: Distribution, target: Any) -> Self:
        """Fit to a distribution for n rows and their targets, (n,) or (n, d)."""
        target = inputs.columns(target)
        law = inputs.require_law(inputs.prediction(portable(y_pred)), target, self)
        if len(target) < 20 or not target.isfinite().all():
            raise InputError(
                f"Recalibration needs at least 20 rows, all with finite targets; got {len(target)}."
            )
        with full_precision():
            fitted = self.estimate(law, target)
        if not fitted.isfinite().all():
            raise InputError(
                f"{type(self).__name__} found no finite correction. Check the predicted spreads."
            )
        self.fitted = fitted
        return self

    def forward(self, y_pred: Distribution) -> Law:
        if not len(self.fitted):
            raise RuntimeError(f"{type(self).__name__} is not fitted. Call fit on held-out rows first.")
        return self.correct(inputs.require_law(inputs.prediction(portable(y_pred)), None, self))

    def estimate(self, law: Law, target: Tensor) -> Tensor:
        raise NotImplementedError

    def correct(self, law: Law) -> Law:
        raise NotImplementedError


@register
class VarianceScaling(Recalibration):
    """Stretch each target's distribution about its mean by s, where s² is the mean of (y - μ)² / σ².

    Examples:
        >>> law = torch.distributions.Normal(torch.zeros(4000), 1)
        >>> round(VarianceScaling().fit(law, 3 * torch.randn(4000))(law).stddev[0].item())
        3
    """

    keeps_support = False

    def estimate(self, law: Law, target: Tensor) -> Tensor:
        bounded = any(torch.as_tensor(end).isfinite().any() for end in (law.low, law.high))
        if bounded or law.discrete or law.has_point_masses:
            raise InputError(
                "Stretching would move this distribution off its support or its point masses. "
                "Use PITRecalibration."
            )
        return ((target.double() - law.mean) / law.stddev).square().mean(0).sqrt()

    def correct(self, law: Law) -> Law:
        if law.event_shape != self.fitted.shape:
            raise InputError(
                f"The scaling was fitted to {len(self.fitted)} targets, not {law.event_shape[0]}."
            )
        return Stretched(law, self.fitted)


@register
class PITRecalibration(Recalibration):
    """Move one target's quantile levels so that held-out values of F(y) become uniform.

    The map is piecewise linear on the normal scale, so it corrects bias, spread and skew, and keeps the
    support. It cannot carry mass beyond the 5σ quantiles: scale a variance that is far too small first.

    Examples:
        >>> law = torch.distributions.Normal(torch.zeros(4000), 1)
        >>> round(PITRecalibration().fit(law, 1 + torch.randn(4000))(law).icdf(torch.tensor(0.5))[0].item())
        1
    """

    multivariate = False

    def estimate(self, law: Law, target: Tensor) -> Tensor:
        before, after = self._single(law).cdf_below(target).double(), law.cdf(target.double()).double()
        n = len(target)
        z = ndtri(before.lerp(after, sampling.uniform(n, 1).to(after))).clamp(0.2 - _REACH, _REACH - 0.2)
        # About five rows lie beyond each outer knot.
        new = torch.linspace(-1, 1, round(n**0.25) + 1).to(z) * -ndtri(z.new_tensor(5 / n)).clamp(min=-4)
        ranks = (ndtr(new) * n).long()
        # A little of the identity keeps the knots apart.
        old = z[:, 0].sort().values[ranks].lerp(new, 0.01)
        ends = z.new_full((2, 1), _REACH)
        return torch.cat([-ends, torch.stack([old, new]), ends], 1)

    def correct(self, law: Law) -> Law:
        return Relevelled(self._single(law), self.fitted[0], self.fitted[1])

    def _single(self, law: Law) -> Law:
        if law.event_shape[0] != 1:
            raise InputError("PITRecalibration serves one target. Use VarianceScaling for several.")
        return law
