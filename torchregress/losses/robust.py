"""Losses that limit the influence of outliers, and the least trimmed squares that they start from."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from torchregress._utils.batches import Batch
from torchregress._utils.errors import InputError
from torchregress._utils.linalg import ridge
from torchregress._utils.registry import register
from torchregress.distributions.location import StudentT
from torchregress.losses.base import Likelihood, common_dtype, parts, positive
from torchregress.losses.objective import Objective, average
from torchregress.losses.point import PointLoss, PointObjective, robust_scale

SEARCH_ROWS = 1500
CUTOFF = 2.5
GROSS = 4.0


class RobustObjective(PointObjective):
    """Starts from least trimmed squares, and divides residuals by that fit's robust scale."""

    loss: "RobustLoss"
    masks = True

    def screen(self, batch: Batch) -> Batch:
        return without_levers(batch)

    def start(self, batch: Batch) -> tuple[Tensor, Tensor]:
        slopes, intercepts, self.loss.residual_scale = robust_start(batch)
        return slopes, intercepts

    def training_loss(self, outputs: Tensor, batch: Batch) -> Tensor:
        return super().training_loss(
            outputs / self.loss.residual_scale, batch | {"y": batch["y"] / self.loss.residual_scale}
        )


class RobustLoss(PointLoss):
    """A loss ρ(r) of the residual r = y - ŷ, whose constants presume residuals of unit scale."""

    robust = True
    objective_type = RobustObjective
    residual_scale: Tensor

    def __init__(self, reduction: str = "mean") -> None:
        super().__init__(reduction)
        self.register_buffer("residual_scale", torch.ones(1))


@register
class WeightedHuberLoss(RobustLoss):
    """r²/2 where |r| ≤ δ, and δ (|r| - δ/2) beyond. It is convex, so points of high leverage can still win.

    Examples:
        >>> WeightedHuberLoss(delta=1.0)(torch.zeros(1), torch.tensor([3.0]))
        tensor(2.5000)
    """

    def __init__(self, delta: float = 1.0, reduction: str = "mean") -> None:
        super().__init__(reduction)
        self.delta = positive("delta", delta)

    def penalty(self, y_pred: Tensor, target: Tensor) -> Tensor:
        return nn.functional.huber_loss(*common_dtype(y_pred, target), reduction="none", delta=self.delta)


@register
class CauchyLoss(RobustLoss):
    """log(1 + r²/c²), whose influence is 2r / (c² + r²).

    Examples:
        >>> CauchyLoss(c=1.0)(torch.zeros(1), torch.tensor([2.0]))
        tensor(1.6094)
    """

    def __init__(self, c: float = 1.0, reduction: str = "mean") -> None:
        super().__init__(reduction)
        self.c = positive("c", c)

    def penalty(self, y_pred: Tensor, target: Tensor) -> Tensor:
        return ((target - y_pred) / self.c).square().log1p()


@register
class TukeyBiweightLoss(RobustLoss):
    """(c²/6) [1 - (1 - r²/c²)³] where |r| ≤ c. Beyond c it is flat, so it needs a good start.

    Examples:
        >>> TukeyBiweightLoss()(torch.zeros(1), torch.tensor([2.0]))
        tensor(1.6577)
    """

    def __init__(self, c: float = 4.685, reduction: str = "mean") -> None:
        super().__init__(reduction)
        self.c = positive("c", c)

    def penalty(self, y_pred: Tensor, target: Tensor) -> Tensor:
        inside = (1 - ((target - y_pred) / self.c).square()).relu()
        return self.c**2 / 6 * (1 - inside**3)


@register
class BarronLoss(RobustLoss):
    """(b/α) [(x²/b + 1)^(α/2) - 1], with x = r / scale and b = |α - 2| (Barron, 2019).

    α = 2 is x²/2, α = 1 a smooth absolute error, α = 0 is log(1 + x²/2), and α = -∞ is 1 - exp(-x²/2).

    Examples:
        >>> BarronLoss(alpha=1.0)(torch.zeros(1), torch.tensor([2.0]))
        tensor(1.2361)
    """

    def __init__(self, alpha: float = 1.0, scale: float = 1.0, reduction: str = "mean") -> None:
        super().__init__(reduction)
        self.alpha, self.scale = alpha, positive("scale", scale)
        # Above 1, a residual's influence grows without bound.
        self.robust = alpha <= 1

    def penalty(self, y_pred: Tensor, target: Tensor) -> Tensor:
        square = ((target - y_pred) / self.scale).square()
        if self.alpha == 2:
            return square / 2
        if self.alpha == -math.inf:
            return -(square / -2).expm1()
        return barron(square, self.alpha) if self.alpha else (square / 2).log1p()


class AdaptiveRobustObjective(RobustObjective):
    """Also starts α and c at their optimum, since they would move too slowly at a network's rate."""

    loss: "AdaptiveRobustLoss"

    def start(self, batch: Batch) -> tuple[Tensor, Tensor]:
        slopes, intercepts = super().start(batch)
        fitted = (batch["x"] @ slopes + intercepts)[None]
        optimiser = torch.optim.LBFGS(self.loss.parameters(), max_iter=30, line_search_fn="strong_wolfe")

        def closure() -> Tensor:
            optimiser.zero_grad()
            value = average(self.training_loss(fitted, batch).T, batch).sum()
            # A weak prior keeps both finite, and able to move, when the noise is Gaussian or absent.
            raw_alpha, log_scale = self.loss.raw_alpha, self.loss.log_scale
            value = value + 1e-3 * (raw_alpha**2 / 10 + log_scale**2 + (-log_scale).exp()).sum()
            value.backward()
            return value.detach()

        optimiser.step(closure)
        optimiser.zero_grad()
        return slopes, intercepts


@register
class AdaptiveRobustLoss(RobustLoss):
    """Barron's loss as a likelihood, ρ(r/c; α) + log c + log Z(α), which learns α in (0, 2) and c.

    Without the last two terms the loss would fall for ever as c grew. Give `parameters()` to the optimiser.

    Examples:
        >>> AdaptiveRobustLoss()(torch.zeros(1), torch.zeros(1)).detach()
        tensor(1.1855)
    """

    objective_type = AdaptiveRobustObjective
    nodes: Tensor
    widths: Tensor

    def __init__(self, alpha_init: float = 1.0, scale_init: float = 1.0, reduction: str = "mean") -> None:
        super().__init__(reduction)
        if not 0 < alpha_init < 2:
            raise InputError(f"alpha_init must lie strictly between 0 and 2, not {alpha_init}.")
        self.raw_alpha = nn.Parameter(torch.tensor([alpha_init / 2]).logit())
        self.log_scale = nn.Parameter(torch.tensor([math.log(positive("scale_init", scale_init))]))
        # Z by the midpoint rule in t, with x = sinh t, which reaches the far tail that α = 0 has.
        t = (torch.arange(128) + 0.5) / 8
        self.register_buffer("nodes", t.sinh().square(), persistent=False)
        self.register_buffer("widths", t.cosh() / 4, persistent=False)

    @property
    def alpha(self) -> Tensor:
        # The formula is 0/0 at both ends.
        return 1 + (1 - 1e-5) * (self.raw_alpha[0] / 2).tanh()

    @property
    def scale(self) -> Tensor:
        return self.log_scale[0].exp()

    def penalty(self, y_pred: Tensor, target: Tensor) -> Tensor:
        alpha = self.alpha
        constant = self.log_scale[0] + (barron(self.nodes, alpha).neg().exp() @ self.widths).log()
        return barron(((target - y_pred) / self.scale).square(), alpha) + constant


class StudentTObjective(Objective):
    """Starts from least trimmed squares and its robust scale."""

    loss: "StudentTLoss"

    def screen(self, batch: Batch) -> Batch:
        return without_levers(batch)

    def start(self, batch: Batch) -> tuple[Tensor, Tensor]:
        slopes, intercepts, scale = robust_start(batch)
        excess = [] if self.loss.df else [torch.ones_like(scale)]
        return slopes, torch.cat([intercepts, scale.log().clamp(min=-14), *excess])


@register
class StudentTLoss(Likelihood):
    """-log p(y) under Student's t: a distribution with heavy tails, whose scale can change from row to row.

    `y_pred` is (loc, log scale, log(ν - 2)), as a tuple or one tensor (n, 3d). A learned ν stays above 2,
    so that the variance exists.

    Args:
        df: A known ν > 0. Then `y_pred` has only its first two parts.

    Examples:
        >>> StudentTLoss(df=1)(torch.zeros(1, 2), torch.ones(1, 1))
        tensor(1.8379)
    """

    robust = True
    objective_type = StudentTObjective

    def __init__(self, df: float | None = None, reduction: str = "mean") -> None:
        super().__init__(reduction)
        self.df = df if df is None else positive("df", df)

    def distribution(self, outputs: Any) -> StudentT:
        loc, log_scale, *excess = parts(outputs, self.n_outputs(1))
        df = loc.new_full((), self.df) if self.df else 2 + excess[0].clamp(-5, 6).exp()
        return StudentT(loc, log_scale.clamp(-15, 30), df)

    def n_outputs(self, d: int) -> int:
        return 2 * d if self.df else 3 * d


def barron(square: Tensor, alpha: Tensor | float) -> Tensor:
    """Barron's ρ from x², for α other than 0 and 2. A tensor α must be below 2."""
    b = 2 - alpha if isinstance(alpha, Tensor) else abs(2 - alpha)
    return b / alpha * (alpha / 2 * (square / b).log1p()).expm1()


def robust_start(batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
    """Reweighted least trimmed squares for each target: slopes (p, d), intercepts (d,) and scales (d,).

    The search follows Rousseeuw and Van Driessen (2006). It draws from a generator of its own.

    Examples:
        >>> x = torch.linspace(-1, 1, 100)[:, None]
        >>> y = 2 * x + 0.01 * torch.randn(100, 1)
        >>> x[:30] += 10
        >>> round(robust_start({"x": x, "y": y})[0].item(), 1)
        2.0
    """
    weights = batch.get("weight", torch.ones_like(batch["y"][:, 0]))
    x, y, weights = (column[weights > 0] for column in (batch["x"], batch["y"], weights))
    fits = []
    for target in y.split(1, 1):
        kept = inliers(x, target[:, 0])
        fits.append(ridge(x[kept], target[kept], weights[kept])[:2])
    slopes, intercepts = (torch.cat(part, -1) for part in zip(*fits, strict=True))
    return slopes, intercepts, fitted_scale(y - x @ slopes - intercepts, x.shape[1])


def without_levers(batch: Batch) -> Batch:
    """The rows, less those that are 4 robust deviations out both in a feature and from the trimmed fit.

    A loss that only bounds a residual's influence still lets such a row pull a line as far as it likes.

    Examples:
        >>> x, y = torch.randn(2, 100, 1)
        >>> y += 5 * x
        >>> x[:3] = 20
        >>> len(without_levers({"x": x, "y": y})["x"])
        97
    """
    offsets = (batch["x"] - batch["x"].median(0).values).abs()
    spread = 1.4826 * offsets.median(0).values
    # An indicator has no spread, and its rare value is no outlier.
    if not (far := ((offsets > GROSS * spread) & (spread > 0)).any(1)).any():
        return batch
    slopes, intercepts, scale = robust_start(batch)
    wrong = ((batch["y"] - batch["x"] @ slopes - intercepts).abs() > GROSS * scale).any(1)
    return {name: column[~(far & wrong)] for name, column in batch.items()}


def fitted_scale(residuals: Tensor, p: int) -> Tensor:
    """The robust scale without the p smallest residuals, which p slopes can remove whatever the noise."""
    return robust_scale(residuals.abs().sort(0).values[min(p, len(residuals) // 2) :])


def inliers(x: Tensor, y: Tensor) -> Tensor:
    """Which rows lie near the trimmed fit of y (n,) on x (n, p)."""
    generator = torch.Generator().manual_seed(0)
    rows = torch.randperm(len(x), generator=generator)[: max(SEARCH_ROWS, 5 * x.shape[1])].to(x.device)
    design, y = nn.functional.pad(x, (0, 1), value=1.0).double(), y.double()
    if len(x) < 2 * design.shape[1]:
        # Any half of so few rows can be fitted exactly.
        return torch.ones_like(y, dtype=torch.bool)
    residuals = y - design @ search(design[rows], y[rows], generator)
    limit = CUTOFF * fitted_scale(residuals[:, None], x.shape[1])
    kept = residuals.abs() <= limit
    # Trimming may drop a rare category whole, and its effect would then pass for a cluster of outliers.
    for column in x.T:
        rare = column != column.median()
        if column[rare].unique().numel() == 1 and kept[rare].float().mean() < 0.5:
            kept |= rare & ((residuals - residuals[rare].median()).abs() <= limit)
    return kept


def search(design: Tensor, y: Tensor, generator: torch.Generator) -> Tensor:
    """The coefficients whose smaller half of squared residuals has the least sum, among many starts."""
    n, p = design.shape
    half, count = (n + p + 1) // 2, max(2, min(200, int(2e7 / (n * p**2))))
    # A few random rows are likely to be clean only if p is small, so all rows and the central ones start too.
    both = torch.cat([design, y[:, None]], 1)
    both = both - both.median(0).values
    central = smallest((both / robust_scale(both)).square().sum(1), half)
    random = smallest(torch.rand(count, n, generator=generator).to(y), p)
    subsets = torch.cat([torch.ones_like(central)[None], central[None], random])
    for steps, survivors in ((3, 3), (12, 1)):
        for _ in range(steps):
            squares = (y - solve(design, y, subsets) @ design.T).square()
            subsets = smallest(squares, half)
        subsets = subsets[(squares * subsets).sum(1).argsort()[:survivors]]
    return solve(design, y, subsets)[0]


def smallest(values: Tensor, count: int) -> Tensor:
    """1 at the `count` smallest values along the last axis, and 0 elsewhere."""
    return torch.zeros_like(values).scatter(-1, values.topk(count, largest=False, sorted=False).indices, 1)


def solve(design: Tensor, y: Tensor, subsets: Tensor) -> Tensor:
    """Least squares on each subset of the rows, (subsets, p)."""
    chosen = subsets[:, None] * design.T
    gram = chosen @ design
    diagonal = gram.diagonal(dim1=1, dim2=2)
    diagonal += 1e-10 * diagonal + 1e-20
    return torch.linalg.solve(gram, (chosen @ y)[..., None])[..., 0]
