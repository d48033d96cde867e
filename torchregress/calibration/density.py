"""Regions that follow a law: level sets of its density, and ellipsoids."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchregress._utils.errors import InputError
from torchregress._utils.linalg import invert, mahalanobis
from torchregress._utils.registry import register
from torchregress.calibration import inputs
from torchregress.calibration.base import Calibrator
from torchregress.distributions.law import Law
from torchregress.regions.base import Region
from torchregress.regions.cross import Scorer
from torchregress.regions.level_set import LevelSet
from torchregress.regions.union import Union

_TIE = 1e-5
"""Equal densities may round differently from one batch to the next, and a tie must stay inside."""

_GLIMPSE = 32


@register
class CTI(Calibrator):
    """{y : -log p(y) ≤ q̂}, which falls into several pieces where the distribution has several modes.

    One threshold for all rows gives the least mean volume, by covering easy rows more often than hard ones.
    A row keeps the neighbourhood of its mode even where its whole density lies below the threshold.

    The prediction is a distribution. Calibration also accepts the log-densities of the targets, (n,).

    Args:
        grid_size: The resolution of `predict_intervals_from_density`.
        per_row: Measure -log p from the boundary of each row's own highest-density region, so that every
            row has the nominal coverage if the distribution is right.

    Examples:
        >>> law = torch.distributions.Normal(torch.zeros(2000), 1)
        >>> region = CTI(alpha=0.1, per_row=True).calibrate(law, law.sample()).predict_region(law)
        >>> region.contains(law.sample()).double().mean().round(decimals=1).item()
        0.9
    """

    accepts = frozenset({"distribution"})
    cross = True

    _saved = (*Calibrator._saved, "grid_size", "per_row")

    def __init__(self, alpha: float = 0.1, grid_size: int = 500, per_row: bool = False) -> None:
        super().__init__(alpha)
        self.grid_size, self.per_row = grid_size, per_row

    def score(self, y_pred: Any, target: Tensor, x: Tensor | None) -> Tensor:
        if isinstance(y_pred, Tensor) and not self.per_row:
            inputs.require_shape("log-densities", inputs.columns(y_pred), (len(target), 1))
            return -y_pred.flatten()
        law = inputs.require_law(y_pred, target, self)
        scorer = self.score_function(law)
        return torch.cat([scorer(target[rows], rows) for rows, _ in law.blocks(1)])

    def score_function(self, y_pred: Any) -> Scorer:
        law = inputs.require_law(y_pred, None, self)
        origin, top = self._levels(law)
        origin = origin.minimum(self._ceiling(law))

        def score(target: Tensor, rows: slice) -> Tensor:
            log_p = (law if rows == slice(None) else law[rows]).log_prob(target)
            return (origin[rows] - log_p).masked_fill(log_p >= top[rows], -math.inf)

        return score

    def region(self, y_pred: Any, threshold: Tensor, x: Tensor | None) -> Region:
        law = inputs.require_law(y_pred, None, self)
        ceiling = self._ceiling(law)
        threshold = threshold.to(ceiling.device, torch.float64)

        def refine(part: Law, rows: Any) -> Tensor:
            origin, top = self._levels(part)
            return (origin - threshold[rows]).minimum(top) - _TIE

        return LevelSet(law, ceiling - threshold - _TIE, refine)

    def predict_intervals_from_density(
        self,
        density_fn: Callable[[Tensor, Tensor], Tensor],
        x: Tensor,
        y_min: float,
        y_max: float,
        **rows: Any,
    ) -> tuple[Tensor, Tensor]:
        """The hull of each row's set on a grid, or its mode if the set is empty, as two (n, 1) tensors.

        Args:
            density_fn: Maps the grid (G,) and features (n, p) to log-densities (n, G).
            rows: The `groups` and `weights` of these rows, if calibration had them.
        """
        if self.per_row:
            raise InputError("With per_row=True, pass a distribution to predict_region instead.")
        threshold = self.thresholds(len(x), x=x, **rows)[:, None]
        grid = torch.linspace(y_min, y_max, self.grid_size, dtype=torch.result_type(x, 1.0), device=x.device)
        log_p = density_fn(grid, x).detach()
        inputs.require_shape("log-densities", log_p, (len(x), len(grid)))
        inside = log_p >= (-threshold).to(log_p).minimum(log_p.amax(1, keepdim=True))
        lower = grid.where(inside, math.inf).amin(1, True)
        upper = grid.where(inside, -math.inf).amax(1, True)
        return lower.masked_fill(threshold.isposinf(), -math.inf), upper.masked_fill(
            threshold.isposinf(), math.inf
        )

    def _ceiling(self, law: Law) -> Tensor:
        """A cap on each row's origin, from few points. It seldom binds, yet settles most rows' membership."""
        errors = (1.5 if law.stratified else 3) * math.sqrt(self.aim * (1 - self.aim) / _GLIMPSE)
        rank = math.ceil((self.aim + errors) * _GLIMPSE)
        # On point masses a cap would bind often, and make scores tie.
        if not self.per_row or _stepped(law) or rank >= _GLIMPSE:
            return torch.full_like(_heights(law, 1)[:, 0], 1e31)
        return torch.cat([_heights(part, _GLIMPSE)[:, rank] for _, part in law.blocks(_GLIMPSE)])

    def _levels(self, law: Law) -> tuple[Tensor, Tensor]:
        """The log-density from which each row's score is measured, and one that its set always includes."""
        count = 256 if self.per_row else 16
        rarer = min(self.aim, 1 - self.aim) if self.per_row else 1 - self.aim
        count = max(count, min(4096, 2 ** math.ceil(math.log2(4 / rarer))))
        count = count if law.stratified or not self.per_row else max(count, law.resolution)
        # A little of the mean parts the rows whose quantile falls on the very same point mass.
        weights = _kernel(count, self.aim).lerp(torch.tensor(1 / count).double(), 0.05 * _stepped(law))
        origins, tops = [], []
        for _, part in law.blocks(count):
            log_p = _heights(part, count)
            origins.append(log_p @ weights.to(log_p) if self.per_row else 0 * log_p[:, 0])
            # Not the very highest, which may leave a set with no volume.
            tops.append(log_p[:, -1 - max(1, int(count * min(0.02, (1 - self.aim) / 4)))])
        return torch.cat(origins), torch.cat(tops)


def _stepped(law: Law) -> bool:
    """Whether many of a row's draws share one density."""
    return law.discrete or law.has_point_masses


def _heights(law: Law, count: int) -> Tensor:
    """The log-densities of each row's own points, ascending: (n, count)."""
    return law.log_prob(law.points(count)).T.contiguous().sort().values.double().clamp(-1e30, 1e30)


def _kernel(count: int, level: float) -> Tensor:
    """Weights on sorted values whose sum is a quantile, smoother than any one of them."""
    position = (torch.arange(count, dtype=torch.float64) + 0.5) / count
    width = max(1 / count, 0.3 * min(level, 1 - level))
    weights = (1 - (position - level).abs() / width).clamp(min=0)
    return weights / weights.sum()


@register
class EllipsoidConformal(Calibrator):
    """{y : (y - μ)ᵀ Σ⁻¹ (y - μ) ≤ q̂²}, with a distribution's mean μ and covariance Σ.

    Examples:
        >>> law = torch.distributions.MultivariateNormal(torch.zeros(4000, 2), torch.eye(2))
        >>> round(EllipsoidConformal(alpha=0.1).calibrate(law, law.sample()).q_hat.item())
        2
    """

    accepts = frozenset({"distribution"})
    unbounded = cross = True

    def score(self, y_pred: Any, target: Tensor, x: Tensor | None) -> Tensor:
        return self.score_function(inputs.require_law(y_pred, target, self))(target, slice(None))

    def score_function(self, y_pred: Any) -> Scorer:
        centres, factors = self._shape(inputs.require_law(y_pred, None, self))
        return lambda y, rows: mahalanobis(y.to(centres), centres[rows], factors[rows])[..., 0].sqrt()

    def region(self, y_pred: Any, threshold: Tensor, x: Tensor | None) -> Region:
        centres, factors = self._shape(inputs.require_law(y_pred, None, self))
        # A few roundings wider, since many targets may tie exactly at the boundary.
        return Union(centres, factors, threshold.to(centres)[:, None] * (1 + 1e-12))

    def _shape(self, law: Law) -> tuple[Tensor, Tensor]:
        matrix = law.covariance.double()
        if not matrix.isfinite().all():
            raise InputError(
                "An ellipsoid needs a finite covariance. For tails this heavy, use CTI or JointBox."
            )
        # A covariance that is singular to single precision still has to factorise.
        matrix = matrix + (1e-6 * matrix.diagonal(dim1=-2, dim2=-1) + 1e-300).diag_embed()
        return law.mean.double()[:, None], invert(torch.linalg.cholesky(matrix))[:, None]
