"""Unions of ellipsoids."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Self

import torch
from torch import Tensor

from torchregress._utils import sampling
from torchregress._utils.batches import chunks
from torchregress._utils.errors import InputError
from torchregress._utils.linalg import (
    invert,
    log_ball_volume,
    log_det,
    mahalanobis,
    over_components,
    place,
    total,
    transform,
)
from torchregress.distributions.scaling import TargetScaler
from torchregress.regions.base import Region, as_points

_ENTRIES = 2**20
"""How many numbers a step may hold. Rows go in pieces of that size, which also keeps the work in cache."""


class Union(Region):
    """The points y with |Lₖ (y - μₖ)| ≤ rₖ for some k.

    One ellipsoid's volume is V_d rᵈ / det L. A union's counts overlaps once: fixed points spread evenly over
    the ellipsoids each weigh one over the number of ellipsoids that hold them. For one target it is exact.

    Args:
        centres: μ, (n, K, d).
        factors: L, lower triangular with a positive diagonal, (n, K, d, d).
        radii: r, (n, K). An infinite one makes the row's region the whole space.

    Examples:
        >>> twice = Union(torch.zeros(1, 2, 2), torch.eye(2).expand(1, 2, 2, 2), torch.ones(1, 2))
        >>> round(twice.log_volume().exp().item(), 3)
        3.142
    """

    _by_row: tuple[str, ...] = ("centres", "factors", "radii", "unbounded")

    def __init__(self, centres: Tensor, factors: Tensor, radii: Tensor) -> None:
        self.unbounded = radii.isposinf().any(-1)
        self.centres, self.factors = centres.detach(), factors.detach()
        self.radii = radii.detach().to(centres).clamp(min=1e-15).masked_fill(self.unbounded[:, None], 1)
        self.K, self.d = centres.shape[-2:]
        self.scaler = TargetScaler(self.d).to(centres.device)

    def in_units(self, scaler: TargetScaler) -> Self:
        """The same sets, taken to be in training units and shown in the user's."""
        region = copy.copy(self)
        region.scaler = scaler
        return region

    def contains(self, y: Tensor) -> Tensor:
        y = as_points(y, (len(self.centres), self.d), self.centres.device)
        pieces = self._split(y.shape[:-2].numel())
        inside = [
            part._count(self.scaler.encode(y[..., rows, :]).to(self.centres)) > 0 for rows, part in pieces
        ]
        return torch.cat(inside, -1) | (self.unbounded & ~y.isnan().any(-1))

    def log_volume(self, points: int = 2048) -> Tensor:
        if self.d == 1:
            _, lower, upper = self.pieces()
            return (upper - lower).nansum((1, 2)).log()
        points = 1 if self.K == 1 and self.scaler.affine else points
        shares = torch.cat([part._fixed(points)[1].logsumexp(0) for _, part in self._split(points)])
        volume = self._log_volumes().logsumexp(-1) + shares - torch.tensor(points).log()
        return volume.masked_fill(self.unbounded, torch.inf)

    def bounds(self) -> tuple[Tensor, Tensor]:
        lower, upper = self._corners()
        return lower.amin(1), upper.amax(1)

    def sample(self, k: int) -> Tensor:
        if self.unbounded.any():
            raise InputError("An unbounded region has no uniform draws. Calibrate on more rows.")
        return self.scaler.decode(torch.cat([part._sample(k) for _, part in self._split(max(k, 256))], 1))

    def pieces(self) -> tuple[Tensor, Tensor, Tensor]:
        each = [part._pieces() for _, part in self._split(self.K)]
        centres, lower, upper = (torch.cat(parts) for parts in zip(*each, strict=True))
        width = int((~lower[..., 0].isnan()).any(0).sum())
        return centres[:, :width], lower[:, :width], upper[:, :width]

    def _split(self, points: int) -> list[tuple[slice, Self]]:
        pieces = []
        for rows in chunks(len(self.centres), _ENTRIES // max(points * self.K * self.d, 1)):
            part = copy.copy(self)
            vars(part).update({name: getattr(self, name)[rows] for name in self._by_row})
            pieces.append((rows, part))
        return pieces

    def _log_volumes(self) -> Tensor:
        return log_ball_volume(self.d) + self.d * self.radii.log() - log_det(self.factors)

    def _distances(self, z: Tensor) -> Tensor:
        return mahalanobis(z, self.centres, self.factors)

    def _count(self, z: Tensor) -> Tensor:
        inside = self._distances(z).le_(self.radii.square())
        return over_components(partial(torch.sum, keepdim=True), inside)

    def _roots(self) -> Tensor:
        return invert(self.factors) * self.radii[..., None, None]

    def _place(self, chosen: Tensor, ball: Tensor) -> Tensor:
        return place(self.centres, self._roots(), chosen, ball)

    def _weighted(self, unit: Tensor) -> tuple[Tensor, Tensor]:
        """From (points, n or 1, d + 2) in the unit cube to points in the ellipsoids and their log weights."""
        chosen = sampling.choose(self._log_volumes().softmax(-1), unit[..., 0].T)
        direction = torch.nn.functional.normalize(torch.special.ndtri(unit[..., 2:]), dim=-1)
        z = self._place(chosen, direction * unit[..., 1:2] ** (1 / self.d))
        return z, total(self.scaler.log_slope(z)) - self._count(z).clamp(min=1).log()

    def _fixed(self, points: int) -> tuple[Tensor, Tensor]:
        return self._weighted(sampling.uniform(points, self.d + 2).to(self.centres)[:, None])

    def _sample(self, k: int) -> Tensor:
        ceiling = self._fixed(256)[1].amax(0)
        draws = self.centres.new_zeros(k + 1, len(self.centres), self.d)
        filled = torch.zeros_like(ceiling, dtype=torch.long)
        while (filled < k).any():
            unit = torch.rand(max(k, 256), len(filled), self.d + 3).to(draws).clamp(1e-7, 1 - 1e-7)
            z, log_weights = self._weighted(unit[..., 1:])
            # Written as a rejection, so that a row whose weights are NaN ends the loop too.
            accepted = ~(unit[..., 0].log() > log_weights - ceiling)
            slots = (filled + accepted.cumsum(0) - 1).clamp(max=k).masked_fill(~accepted, k)
            draws.scatter_(0, slots.unsqueeze(-1).expand_as(z), z)
            filled += accepted.sum(0)
        return draws[:k]

    def _extents(self) -> tuple[Tensor, Tensor]:
        reach = self._roots().norm(dim=-1)
        return self.centres - reach, self.centres + reach

    def _corners(self) -> tuple[Tensor, Tensor]:
        lower, upper = map(self.scaler.decode, self._extents())
        unbounded = self.unbounded[:, None, None]
        return lower.masked_fill(unbounded, -torch.inf), upper.masked_fill(unbounded, torch.inf)

    def _middles(self) -> Tensor:
        return self.centres

    def _pieces(self) -> tuple[Tensor, Tensor, Tensor]:
        """Ellipsoids are joined where they cover the segment between their centres."""
        middles = self._middles()
        reach = self.radii / self._distances(middles.transpose(0, 1)).sqrt()
        reach = reach.transpose(0, 1)
        joined = ((reach + reach.mT >= 1) | self.unbounded[:, None, None]).float()
        for _ in range(self.K.bit_length()):
            joined = (joined @ joined).clamp(max=1)
        apart = joined.unsqueeze(-1) == 0
        lower, upper = self._corners()
        lower = lower[:, None].masked_fill(apart, torch.inf).amin(2)
        upper = upper[:, None].masked_fill(apart, -torch.inf).amax(2)
        centres = self.scaler.decode((self._log_volumes()[:, None] + joined.log()).softmax(-1) @ middles)
        repeated = joined.argmax(-1) != torch.arange(self.K, device=joined.device)
        order = lower[..., 0].masked_fill(repeated, torch.inf).argsort(1).unsqueeze(-1)
        first, second, third = (
            part.masked_fill(repeated.unsqueeze(-1), torch.nan).take_along_dim(order, 1)
            for part in (centres, lower, upper)
        )
        return first, second, third


class WarpedUnion(Union):
    """The points y with |Lₖ (φₖ(y) - μₖ)| ≤ rₖ for some k, where each φₖ preserves volume.

    Args:
        context: What the warps depend on, (n, C).
        warp, unwarp: φ and its inverse, from points (..., n, K, d) and the context to the same shape.
    """

    _by_row = (*Union._by_row, "context")

    def __init__(
        self,
        centres: Tensor,
        factors: Tensor,
        radii: Tensor,
        context: Tensor,
        warp: Callable[[Tensor, Tensor], Tensor],
        unwarp: Callable[[Tensor, Tensor], Tensor],
    ) -> None:
        super().__init__(centres, factors, radii)
        self.context = context.detach()
        self.warp = torch.no_grad()(warp)
        self.unwarp = torch.no_grad()(unwarp)

    def _split(self, points: int) -> list[tuple[slice, Self]]:
        # The flows' hidden layers are far wider than the targets.
        return super()._split(8 * points)

    def _distances(self, z: Tensor) -> Tensor:
        return (
            transform(self.factors, self.warp(z.unsqueeze(-2), self.context) - self.centres).square().sum(-1)
        )

    def _place(self, chosen: Tensor, ball: Tensor) -> Tensor:
        each = self.unwarp(super()._place(chosen, ball).unsqueeze(-2), self.context)
        return each.take_along_dim(chosen.clamp(max=each.shape[-2] - 1)[..., None, None], -2).squeeze(-2)

    def _middles(self) -> Tensor:
        return self.unwarp(self.centres, self.context)

    def _extents(self) -> tuple[Tensor, Tensor]:
        lower, upper = (
            torch.cat(ends) for ends in zip(*(p._shell() for _, p in self._split(512)), strict=True)
        )
        # The extremes of finitely many boundary points fall a little short.
        margin = 0.05 * (upper - lower)
        return lower - margin, upper + margin

    def _shell(self) -> tuple[Tensor, Tensor]:
        roots = self._roots()
        spread = sampling.normal(512, self.d).to(roots)[:, None, None].expand(-1, *self.centres.shape)
        farthest = roots.movedim(-2, 0)
        directions = torch.nn.functional.normalize(torch.cat([spread, farthest, -farthest]), dim=-1)
        return self.unwarp(self.centres + transform(roots, directions), self.context).aminmax(dim=0)
