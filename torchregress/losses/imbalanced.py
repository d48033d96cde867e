"""Losses that give more weight to rare targets, to hard rows, or to rows that were unlikely to be seen."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from torchregress._utils.batches import Batch
from torchregress._utils.errors import InputError, unknown
from torchregress._utils.registry import register
from torchregress.losses.base import Call, common_dtype, positive, same_shape, spread
from torchregress.losses.objective import average, least_squares
from torchregress.losses.point import PointLoss, PointObjective
from torchregress.predictions import as_columns

BASES: dict[str, Callable[..., Tensor]] = {
    "mse": nn.functional.mse_loss,
    "mae": nn.functional.l1_loss,
    "huber": nn.functional.huber_loss,
}
KERNELS: dict[str, Callable[[Tensor], Tensor]] = {
    "gaussian": lambda u: (-u.square() / 2).exp(),
    "triang": lambda u: (1 - u.abs()).relu(),
    "laplace": lambda u: (-u.abs()).exp(),
}


class ReweightedLoss(PointLoss):
    """A weight times a `base_loss`: "mse", "mae", or "huber" with δ = 1."""

    def __init__(self, base_loss: str, reduction: str) -> None:
        super().__init__(reduction)
        if base_loss not in BASES:
            raise unknown("base_loss", base_loss, BASES)
        self.base = partial(BASES[base_loss], reduction="none")

    def penalty(self, y_pred: Tensor, target: Tensor) -> Tensor:
        return self.base(*common_dtype(y_pred, target))


class RarityObjective(PointObjective):
    """Fits the weights to the training targets."""

    loss: "RarityLoss"

    def start(self, batch: Batch) -> tuple[Tensor, Tensor]:
        self.loss.fit(batch["y"])
        return super().start(batch)


class RarityLoss(ReweightedLoss):
    """Weights 1 + f (u/ū - 1), where 1/u is a target's smoothed count and ū the training mean of u.

    Each target has its own table of weights, so fitting is linear in the rows. No new value weighs more
    than the rarest training value. Weighting by y moves the fit from the conditional mean towards the tails.
    """

    objective_type = RarityObjective
    origin: Tensor
    step: Tensor
    table: Tensor

    def __init__(self, kernel_width: float, base_loss: str, reweight_factor: float, reduction: str) -> None:
        super().__init__(base_loss, reduction)
        if not 0 <= reweight_factor <= 1:
            raise InputError(f"reweight_factor must lie in [0, 1], not {reweight_factor}.")
        self.kernel_width = positive("kernel_width", kernel_width)
        self.reweight_factor = reweight_factor
        for name in ("origin", "step", "table"):
            self.register_buffer(name, torch.empty(0))

    def fit(self, train_targets: Tensor) -> None:
        """Fit the weights to targets (n,) or (n, d)."""
        raise NotImplementedError

    def tabulate(self, y: Tensor, step: Tensor, n_bins: int, kernel: Tensor) -> None:
        """Fill the table from targets (n, d), with bins of width `step` and a kernel of odd length."""
        self.origin, self.step = y.amin(0), step.where(step > 0, 1)
        bins, size = self.bins(y, n_bins), n_bins + len(kernel)
        counts = y.new_zeros(n_bins, y.shape[1], dtype=torch.float64)
        counts.scatter_add_(0, bins, counts.new_ones(bins.shape))
        spectrum = (
            torch.fft.rfft(counts, size, 0) * torch.fft.rfft(kernel.to(counts) / kernel.sum(), size)[:, None]
        )
        rarity = 1 / torch.fft.irfft(spectrum, size, 0)[len(kernel) // 2 :][:n_bins].clamp(min=1e-9)
        seen = rarity.gather(0, bins)
        self.table = (1 + self.reweight_factor * (rarity.minimum(seen.amax(0)) / seen.mean(0) - 1)).to(y)

    def bins(self, y: Tensor, n_bins: int) -> Tensor:
        return ((y - self.origin) / self.step).clamp(max=n_bins - 1).long().clamp(min=0)

    def weight(self, target: Tensor) -> Tensor:
        """The weight of each entry."""
        if not len(self.table):
            raise InputError(f"Fit this {type(self).__name__} to the training targets before using it.")
        columns = target.reshape(-1, target.shape[-1] if target.ndim > 1 else 1)
        if columns.shape[1] != len(self.step):
            raise InputError(f"The weights were fitted to {len(self.step)} targets, not {columns.shape[1]}.")
        return self.table.gather(0, self.bins(columns, len(self.table))).reshape(target.shape)

    def penalty(self, y_pred: Tensor, target: Tensor) -> Tensor:
        return self.weight(target) * super().penalty(y_pred, target)


@register
class DensityWeightedLoss(RarityLoss):
    """The base loss, weighted by the inverse of a Gaussian kernel density estimate of the targets.

    Args:
        kernel_width: The bandwidth, in the target's units; as a method, in those of training.
        reweight_factor: From 0, for equal weights, to 1.

    Examples:
        >>> loss = DensityWeightedLoss()
        >>> loss.fit_density(torch.tensor([0.0, 0.0, 0.0, 10.0]))
        >>> loss.weight(torch.tensor([0.0, 10.0]))
        tensor([0.6667, 2.0000])
    """

    def __init__(
        self,
        kernel_width: float = 0.5,
        base_loss: str = "mse",
        reweight_factor: float = 1.0,
        reduction: str = "mean",
    ) -> None:
        super().__init__(kernel_width, base_loss, reweight_factor, reduction)

    def fit(self, train_targets: Tensor) -> None:
        """Fit the weights to targets (n,) or (n, d)."""
        y = finite_targets(train_targets)
        span = (y.amax(0) - y.amin(0)).max().item()
        step = max(self.kernel_width / 128, span / 2**16)
        kernel = sampled("gaussian", self.kernel_width / step, reach=6)
        self.tabulate(y, torch.full_like(y[0], step), int(span / step) + 1, kernel)

    fit_density = fit


@register
class LDSLoss(RarityLoss):
    """Label distribution smoothing (Yang et al., 2021): weights from a smoothed histogram of the targets.

    Args:
        kernel: "gaussian", "triang" or "laplace".
        kernel_width: In bins.
        reweight_factor: From 0, for equal weights, to 1.

    Examples:
        >>> loss = LDSLoss()
        >>> loss.fit(torch.tensor([0.0, 0.0, 0.0, 10.0]))
        >>> loss.weight(torch.tensor([0.0, 10.0]))
        tensor([0.6667, 2.0000])
    """

    def __init__(
        self,
        kernel: str = "gaussian",
        kernel_width: float = 2.0,
        reweight_factor: float = 1.0,
        base_loss: str = "mse",
        reduction: str = "mean",
    ) -> None:
        super().__init__(kernel_width, base_loss, reweight_factor, reduction)
        if kernel not in KERNELS:
            raise unknown("kernel", kernel, KERNELS)
        self.kernel = kernel

    def fit(self, train_targets: Tensor, n_bins: int = 100) -> None:
        """Fit the weights to targets (n,) or (n, d)."""
        y = finite_targets(train_targets)
        step = (y.amax(0) - y.amin(0)) / positive("n_bins", n_bins)
        self.tabulate(y, step, n_bins, sampled(self.kernel, self.kernel_width, reach=3))


@register
class FocalRLoss(ReweightedLoss):
    """sigmoid(β |r|)^γ times the base loss, which stresses rows with large errors (Yang et al., 2021).

    Examples:
        >>> FocalRLoss(beta=0.2, gamma=1.0)(torch.zeros(1), torch.tensor([2.0]))
        tensor(2.3948)
    """

    def __init__(
        self, beta: float = 0.2, gamma: float = 1.0, base_loss: str = "mse", reduction: str = "mean"
    ) -> None:
        super().__init__(base_loss, reduction)
        if not (beta >= 0 and gamma >= 0):
            raise InputError("beta and gamma must not be negative.")
        self.beta, self.gamma = beta, gamma

    def penalty(self, y_pred: Tensor, target: Tensor) -> Tensor:
        return (self.beta * (target - y_pred).abs()).sigmoid() ** self.gamma * super().penalty(y_pred, target)


class PropensityObjective(PointObjective):
    """Weights each row by the inverse of its `propensity`."""

    loss: "PropensityWeightedLoss"
    masks = True

    def start(self, batch: Batch) -> tuple[Tensor, Tensor]:
        if "propensity" not in batch:
            raise InputError("This method needs each row's chance of being seen. Set dataset.propensity.")
        inverse = self.loss.inverse(batch["propensity"])
        if self.loss.normalize_weights:
            self.loss.mean_weight = average(inverse, batch)
        return least_squares(batch | {"weight": inverse * batch.get("weight", 1)}, batch["y"])[:2]

    def training_loss(self, outputs: Tensor, batch: Batch) -> Tensor:
        weights = self.loss.inverse(batch["propensity"]) / self.loss.mean_weight
        return super().training_loss(outputs, batch) * weights


@register
class PropensityWeightedLoss(ReweightedLoss):
    """The base loss times o/p, where p is the chance that a target is seen and o whether it was.

    This undoes selection. It is called as `loss(y_pred, target, propensity, observed=None)`, with the extras
    given for each row or for each entry. Targets that were not observed may be NaN.

    Args:
        clip_min, clip_max: The limits of p.
        normalize_weights: Whether to divide the weights by their mean.

    Examples:
        >>> PropensityWeightedLoss()(torch.zeros(2), torch.tensor([0.0, 2.0]), torch.tensor([0.6, 0.2]))
        tensor(3.)
    """

    roles = frozenset({"propensity"})
    objective_type = PropensityObjective
    mean_weight: Tensor

    def __init__(
        self,
        base_loss: str = "mse",
        clip_min: float = 0.01,
        clip_max: float = 0.99,
        normalize_weights: bool = True,
        reduction: str = "mean",
    ) -> None:
        super().__init__(base_loss, reduction)
        if not 0 < clip_min <= clip_max <= 1:
            raise InputError(f"0 < clip_min <= clip_max <= 1 must hold, but they are {clip_min}, {clip_max}.")
        self.clip_min, self.clip_max, self.normalize_weights = clip_min, clip_max, normalize_weights
        self.register_buffer("mean_weight", torch.ones(()))

    def inverse(self, propensity: Tensor) -> Tensor:
        return propensity.clamp(self.clip_min, self.clip_max).reciprocal()

    def forward(  # type: ignore[override]
        self,
        y_pred: Tensor,
        target: Tensor,
        propensity: Tensor,
        observed: Tensor | None = None,
        mask: Tensor | None = None,
        weights: Tensor | None = None,
    ) -> Tensor:
        same_shape(y_pred.shape, target)
        target, propensity = (
            self.admit(target, mask),
            self.admit(spread(propensity, target, "Propensities"), mask),
        )
        least, most = propensity.aminmax()
        if not 0 <= least.item() <= most.item() <= 1:
            raise InputError("Propensities are probabilities, so they must lie in [0, 1].")
        factor = self.inverse(propensity)
        if observed is not None:
            seen = spread(observed, target, "Observed flags").bool()
            target, factor = self.admit(target, seen), factor * seen
        if self.normalize_weights:
            mean = self.reduce(factor, mask, weights, "mean")
            factor = factor / mean.where(mean > 0, 1)
        return self.reduce(factor * self.penalty(y_pred, target), mask, weights)

    def example_call(self, target: Tensor) -> Call:
        return Call(torch.randn_like(target), target, {"propensity": torch.full_like(target, 0.5)})


def finite_targets(targets: Tensor) -> Tensor:
    """Training targets as floats, (n, d)."""
    y = as_columns(torch.as_tensor(targets).detach() * 1.0)
    if not y.numel() or not y.isfinite().all():
        raise InputError("Weights are fitted to finite targets of shape (n,) or (n, d). Drop missing rows.")
    return y


def sampled(kernel: str, width: float, reach: float) -> Tensor:
    """A kernel at whole offsets, up to `reach` widths on each side."""
    radius = math.ceil(reach * width)
    return KERNELS[kernel](torch.arange(-radius, radius + 1, dtype=torch.float64) / width)
