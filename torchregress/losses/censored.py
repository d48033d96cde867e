"""Losses for targets that are known only to lie above, below or between bounds."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.distributions import constraints

from torchregress._utils.batches import Batch, target_ends
from torchregress._utils.errors import InputError, unknown
from torchregress._utils.registry import register
from torchregress.distributions.location import (
    Gaussian,
    LogNormal,
    Mixture,
    Tailed,
    Weibull,
    censored_log_prob,
)
from torchregress.losses.base import Likelihood, Loss, parts, same_shape, spread
from torchregress.losses.objective import Objective, average, least_squares, masked
from torchregress.losses.quantile import QuantileLoss, QuantileObjective

_FAMILIES: dict[str, Any] = {"weibull": Weibull, "lognormal": LogNormal, "gaussian": Gaussian}
_RELATIVE_SCALES = -3.0, 1.0
"""The limits of a component's log scale over the shared one. Tied times would otherwise collapse it."""


class CensoredObjective(Objective):
    """Trains on the rows' intervals. Its other steps see a finite value in each interval's place."""

    loss: "CensoredLoss"
    masks = True

    def start(self, batch: Batch) -> tuple[Tensor, Tensor]:
        return super().start(batch | {"y": imputed(*target_ends(batch))})

    def training_loss(self, outputs: Tensor, batch: Batch) -> Tensor:
        lower, upper = (end.expand(*outputs.shape[:-1], -1) for end in target_ends(batch))
        values = self.loss.between(outputs, lower, upper)
        if "entry" in batch:
            values = values + self.loss.log_reached(outputs, batch["entry"][:, None].expand_as(values))
        return masked(values, batch).sum(-1)

    def finish(self, outputs: Tensor, batch: Batch) -> None:
        super().finish(outputs, batch | {"y": imputed(*target_ends(batch))})


class CensoredLoss(Loss):
    """A loss of intervals, called as `loss(y_pred, target, censoring, lower_bound, upper_bound)`.

    All three extras are optional and shaped like the target. `censoring` is 0 where the target was seen,
    +1 where the truth is at least the target (right censoring), and -1 where it is at most the target.
    Where lower_bound < upper_bound and either is finite, that interval replaces both target and code.

    A likelihood also takes `entry=`, one for each row: the value that its target is known to exceed, because
    the row would not be in the data otherwise. It then adds log P(Y > entry), for delayed entry.
    """

    roles = frozenset({"lower", "upper"})
    objective_type: type[Objective] = CensoredObjective

    def between(self, y_pred: Any, lower: Tensor, upper: Tensor) -> Tensor:
        """Each entry's loss, given ends that are equal where it was seen, and may be infinite."""
        raise NotImplementedError

    def beyond(self, y_pred: Any, target: Tensor, censoring: Tensor) -> Tensor:
        """Each entry's loss given codes alone, which takes half the work of `between`."""
        raise NotImplementedError

    def log_reached(self, y_pred: Any, entry: Tensor) -> Tensor:
        """log P(Y > entry) for each entry."""
        raise InputError(f"{type(self).__name__} has no distribution to condition on entry. Use AFTLoss.")

    def forward(  # type: ignore[override]
        self,
        y_pred: Any,
        target: Tensor,
        censoring: Tensor | None = None,
        lower_bound: Tensor | None = None,
        upper_bound: Tensor | None = None,
        mask: Tensor | None = None,
        weights: Tensor | None = None,
        *,
        entry: Tensor | None = None,
    ) -> Tensor:
        if any(
            e is not None and e.shape != target.shape for e in (censoring, lower_bound, upper_bound, mask)
        ):
            raise InputError(f"Codes, bounds and masks must have the target's shape, {tuple(target.shape)}.")
        if censoring is not None:
            censoring = censoring if mask is None else censoring.masked_fill(~mask, 0)
            if not torch.equal(censoring, censoring.sign()):
                raise InputError("censoring must be 0 (seen), 1 (right-censored) or -1 (left-censored).")
        if entry is not None:
            entry = spread(entry, target, "Entries")
            entry = entry if mask is None else entry.where(mask, -math.inf)
            lower, upper = self.intervals(target, censoring, lower_bound, upper_bound, mask)
            if not (entry <= upper).all():
                raise InputError("An entry is NaN, or lies above its target. Correct it, or mask that row.")
            values = self.between(y_pred, lower.maximum(entry), upper) + self.log_reached(y_pred, entry)
        elif lower_bound is not None or upper_bound is not None:
            values = self.between(y_pred, *self.intervals(target, censoring, lower_bound, upper_bound, mask))
        elif censoring is not None:
            values = self.beyond(y_pred, self.admit(target, mask), censoring)
        else:
            values = self.pointwise(y_pred, self.admit(target, mask))
        return self.reduce(values, mask, weights)

    def intervals(
        self,
        target: Tensor,
        codes: Tensor | None,
        low: Tensor | None,
        high: Tensor | None,
        mask: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        """Merge targets, codes and bounds into checked ends."""
        low = target.new_full((), -math.inf) if low is None else low
        high = target.new_full((), math.inf) if high is None else high
        if mask is not None:
            target, low = target.where(mask, 1), low.where(mask, math.nan)
        if (low > high).any():
            raise InputError("A lower bound lies above its upper bound. Swap them, or mask the entry.")
        bounded = (low < high) & ((low > -math.inf) | (high < math.inf))
        self.admit(high.where(bounded, target))
        lower, upper = (target, target) if codes is None else ends(target, codes)
        return low.where(bounded, lower), high.where(bounded, upper)


class LocationScaleObjective(CensoredObjective):
    """Starts from a Gaussian fit: a log variance of y, or under a log link a log scale of log y."""

    def start(self, batch: Batch) -> tuple[Tensor, Tensor]:
        slopes, intercepts, residuals = least_squares(batch, self.stand_ins(batch))
        log_variance = average(residuals.square(), batch).clamp(min=1e-5).log()
        return slopes, torch.cat([intercepts, log_variance / 2 if self.loss.log_link else log_variance])

    def stand_ins(self, batch: Batch) -> Tensor:
        """A finite value for each target, (n, d), on the scale of the locations."""
        return imputed(*(end.clamp(min=0).log() if self.loss.log_link else end for end in target_ends(batch)))


class CensoredLikelihood(CensoredLoss, Likelihood):
    """-log of the density where a target was seen, and of its interval's probability elsewhere.

    A subclass defines `distribution`, which may return any `Tailed` family.
    """

    roles = CensoredLoss.roles | {"entry"}

    def distribution(self, outputs: Any) -> Tailed:
        raise NotImplementedError

    def between(self, y_pred: Any, lower: Tensor, upper: Tensor) -> Tensor:
        distribution = self.distribution(y_pred)
        same_shape(distribution.batch_shape, lower)
        return -censored_log_prob(distribution, lower, upper)

    def beyond(self, y_pred: Any, target: Tensor, censoring: Tensor) -> Tensor:
        distribution = self.distribution(y_pred)
        same_shape(distribution.batch_shape, target)
        return -distribution.log_density(target).where(
            censoring == 0, distribution.log_tail(target, censoring > 0)
        )

    def log_reached(self, y_pred: Any, entry: Tensor) -> Tensor:
        distribution = self.distribution(y_pred)
        # At or below the support there is nothing to condition on, and the gradient would not be finite.
        delayed = entry > getattr(distribution.support, "lower_bound", -math.inf)
        return distribution.log_survival(entry.where(delayed, 1)).where(delayed, 0)

    def n_outputs(self, d: int) -> int:
        return 2 * d


@register
class CensoredGaussianNLLLoss(CensoredLikelihood):
    """The Tobit likelihood. `y_pred` is (μ, log v), as a pair or one tensor (n, 2d).

    With z = (y - μ)/σ, a right-censored entry costs -log Φ(-z), a left-censored one -log Φ(z), and an
    interval -log[Φ(z_upper) - Φ(z_lower)]. See `CensoredLoss` for the call.

    Examples:
        >>> y_pred = torch.full((3,), 2.0), torch.full((3,), 4.0).log()
        >>> CensoredGaussianNLLLoss("none")(y_pred, torch.full((3,), 3.0), torch.tensor([0, 1, -1]))
        tensor([1.7371, 1.1759, 0.3689])
    """

    objective_type = LocationScaleObjective

    def distribution(self, outputs: Any) -> Gaussian:
        mean, log_variance = parts(outputs)
        return Gaussian(mean, log_variance.clamp(-14, 30))


@register
class AFTLoss(CensoredLikelihood):
    """The log-normal accelerated failure time model: log y ~ N(loc, scale²), for y > 0.

    `y_pred` is (loc, log scale), as a pair or one tensor (n, 2d). See `CensoredLoss` for the call.

    Examples:
        >>> AFTLoss()(torch.zeros(1, 2), torch.ones(1, 1), censoring=torch.ones(1, 1))
        tensor(0.6931)
    """

    support = constraints.positive
    log_link = True
    objective_type = LocationScaleObjective
    family: type[LogNormal | Weibull] = LogNormal

    def distribution(self, outputs: Any) -> Tailed:
        loc, log_scale = parts(outputs)
        return self.family(loc, log_scale.clamp(-7, 15))


@register
class WeibullAFTLoss(AFTLoss):
    """The Weibull model P(Y > y) = exp(-(y / exp(loc))^(1/scale)), called like `AFTLoss`.

    Examples:
        >>> WeibullAFTLoss()(torch.zeros(1, 2), torch.full((1, 1), 2.0), censoring=torch.ones(1, 1))
        tensor(2.)
    """

    family = Weibull


class CensoredMixtureObjective(LocationScaleObjective):
    """Starts the components apart, across the spread of a single Gaussian."""

    loss: "CensoredMixtureLoss"

    def start(self, batch: Batch) -> tuple[Tensor, Tensor]:
        slopes, shared = super().start(batch)
        d, count = slopes.shape[1], self.loss.components
        offsets = torch.special.ndtri((torch.arange(count).to(shared) + 0.5) / count)
        own = torch.zeros_like(offsets), offsets, torch.full_like(offsets, -math.log(count) / 2)
        return slopes, torch.cat([shared, *(each.repeat(d) for each in own)])

    def widest(self, outputs: Tensor, batch: Batch) -> Tensor:
        """The largest error of the members' median location."""
        y = self.stand_ins(batch).to(outputs)
        return (y - outputs[..., : y.shape[1]].median(0).values).abs().amax(0)

    def narrowed(self, outputs: Tensor, widest: Tensor) -> Tensor:
        """A faint component that is absurdly wide would rule the mean of a lifetime."""
        d, count = len(widest), self.loss.components
        log_scale = outputs[..., d : 2 * d] / (1 if self.loss.log_link else 2)
        most = (widest.to(outputs).log() - log_scale).repeat_interleave(count, -1)
        return torch.cat([outputs[..., : -count * d], outputs[..., -count * d :].minimum(most)], -1)


@register
class CensoredMixtureLoss(CensoredLikelihood):
    """A mixture for censored targets of any shape, such as lifetimes with both early and late failures.

    Component k has the location m + s oₖ and the scale s sₖ, so m and s are learned from all rows. For times
    these are of log y. `y_pred` is (n, (2 + 3K) d): m, then log s (or log s² for Gaussians), and then each
    target's K logits, K offsets and K values of log sₖ. The offsets are centred on their weighted mean. See
    `CensoredLoss` for the call.

    Args:
        components: K.
        family: "weibull" or "lognormal" for times, or "gaussian" for targets of any sign.

    Examples:
        >>> CensoredMixtureLoss(2)(torch.zeros(1, 8), torch.full((1, 1), 2.0), censoring=torch.ones(1, 1))
        tensor(2.)
    """

    objective_type = CensoredMixtureObjective

    def __init__(self, components: int = 3, family: str = "weibull", reduction: str = "mean") -> None:
        super().__init__(reduction)
        if family not in _FAMILIES:
            raise unknown("family", family, _FAMILIES)
        if not isinstance(components, int) or components < 1:
            raise InputError(f"components must be a whole number of at least 1, not {components!r}.")
        self.components, self.family = components, _FAMILIES[family]
        self.log_link = self.family.support is constraints.positive
        self.support = self.family.support

    def n_outputs(self, d: int) -> int:
        return (2 + 3 * self.components) * d

    def distribution(self, outputs: Tensor) -> Mixture:
        loc, log_spread = (each[..., None] for each in parts(outputs, self.n_outputs(1))[:2])
        logits, offsets, own = (
            outputs[..., 2 * loc.shape[-2] :].unflatten(-1, (3, -1, self.components)).unbind(-3)
        )
        # A Gaussian takes its log variance, and the others their log scale.
        power = 1 if self.log_link else 2
        log_scale = (log_spread / power).clamp(-7, 15)
        offsets = offsets - (logits.softmax(-1) * offsets).sum(-1, keepdim=True)
        scales = (log_scale + own.clamp(*_RELATIVE_SCALES)).clamp(-7, 15)
        return Mixture(logits, self.family(loc + log_scale.exp() * offsets, power * scales))


class CensoredQuantileObjective(CensoredObjective, QuantileObjective):
    """The steps of a quantile, on intervals."""

    loss: "CensoredQuantileLoss"


@register
class CensoredQuantileLoss(CensoredLoss, QuantileLoss):
    """q max(lower - ŷ, 0) + (1 - q) max(ŷ - upper, 0): the least pinball loss that an interval allows.

    A prediction inside an interval costs nothing, so the fit is the true quantile only where that lies
    outside the censored rows' intervals. See `CensoredLoss` for the call.

    Examples:
        >>> CensoredQuantileLoss(0.9, "none")(torch.zeros(2), torch.ones(2), torch.tensor([1, -1]))
        tensor([0.9000, 0.0000])
    """

    objective_type = CensoredQuantileObjective

    def between(self, y_pred: Tensor, lower: Tensor, upper: Tensor) -> Tensor:
        same_shape(y_pred.shape, lower)
        return self.level * (lower - y_pred).relu() + (1 - self.level) * (y_pred - upper).relu()

    def beyond(self, y_pred: Tensor, target: Tensor, censoring: Tensor) -> Tensor:
        return self.pointwise(y_pred, target) * (censoring * (target - y_pred.detach()) >= 0)


def ends(target: Tensor, censoring: Tensor) -> tuple[Tensor, Tensor]:
    """The intervals that the codes stand for."""
    return target.masked_fill(censoring < 0, -math.inf), target.masked_fill(censoring > 0, math.inf)


def imputed(lower: Tensor, upper: Tensor) -> Tensor:
    """A finite value for each interval: the mean of its finite ends, or 0 if it has none."""
    return torch.stack([lower, upper]).nan_to_num(math.nan, math.nan, math.nan).nanmean(0).nan_to_num(0)
