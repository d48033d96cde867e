"""The map between the user's units and those in which a network trains."""

import torch
from torch import Tensor, nn
from torch.distributions import constraints

from torchregress.regression import ridge

_WORTH_A_BEND = 0.15
"""The gain in log-likelihood, for each row, below which a mixture does as well without one."""


class Units(nn.Module):
    """An increasing map for each target, worked in float64: z = (g(y) - centre) / spread.

    g(y) = asinh((y - origin) / knee) where the knee is finite, which acts as a logarithm on a skewed target
    yet accepts every real value. Elsewhere g(y) = y.

    Example:
        >>> units = Units(1)
        >>> _ = units.centre.fill_(10), units.spread.fill_(2)
        >>> units.encode(torch.tensor([[14.0]])).item(), units.decode(torch.tensor([[2.0]])).item()
        (2.0, 14.0)
    """

    centre: Tensor
    spread: Tensor
    origin: Tensor
    knee: Tensor

    def __init__(self, d: int) -> None:
        super().__init__()
        for name, value in (("centre", 0.0), ("spread", 1.0), ("origin", 0.0), ("knee", torch.inf)):
            self.register_buffer(name, torch.full((d,), value, dtype=torch.float64))

    def fit(self, y: Tensor, support: constraints.Constraint = constraints.real) -> None:
        """Centre and scale targets (n, d), as far as that keeps them inside `support`."""
        if support.is_discrete:
            return
        self.centre.zero_(), self.spread.fill_(1)
        g = self.encode(y)
        if support is not constraints.real:
            self.spread.copy_(g.abs().sum(0) / (g != 0).sum(0))
            return
        self.centre.copy_(g.median(0).values)
        # A few wild values must not squeeze all the others into float32's last digits.
        ceiling = 5 * (g - self.centre).abs().median(0).values
        self.spread.copy_(g.std(0).minimum(ceiling.where(ceiling > 0, torch.inf)))

    def fit_knees(self, x: Tensor, y: Tensor) -> None:
        """Bend each target that is then clearly more likely under a linear Gaussian model of x."""
        for j, column in enumerate(y.double().T):
            ends = torch.stack([column.min(), column.median(), column.max()])
            gaps = (column[:, None] - ends).abs()
            knees = gaps.where(gaps > 0, torch.nan).nanquantile(column.new_tensor([0.03, 0.2, 0.7]), 0)
            origins, knees = ends.repeat(3), knees.flatten()
            bent = torch.asinh((column[:, None] - origins) / knees)
            candidates = torch.cat([column[:, None] - ends[1], bent], 1)
            slopes, intercepts, _ = ridge(x.double(), candidates)
            losses = (candidates - x.double() @ slopes - intercepts).std(0).log()
            losses[1:] += (knees * bent.cosh()).log().mean(0) + _WORTH_A_BEND
            if best := int(losses.argmin()):
                self.origin[j], self.knee[j] = origins[best - 1], knees[best - 1]

    @property
    def affine(self) -> bool:
        return bool(self.knee.isinf().all())

    def encode(self, y: Tensor) -> Tensor:
        """From the user's units to training units, (..., d)."""
        y = y.to(self.centre)
        if not self.affine:
            y = y.where(self.knee.isinf(), torch.asinh((y - self.origin) / self.knee))
        return (y - self.centre) / self.spread

    def decode(self, z: Tensor) -> Tensor:
        """From training units to the user's, (..., d)."""
        g = self.centre + self.spread * z
        return g if self.affine else g.where(self.knee.isinf(), self.origin + self.knee * torch.sinh(g))

    def log_slope(self, z: Tensor) -> Tensor:
        """log dy/dz for each target, (..., d)."""
        if self.affine:
            return self.spread.log().expand(z.shape)
        g = self.centre + self.spread * z
        bend = (self.knee / 2).log() + torch.logaddexp(g, -g)
        return self.spread.log() + bend.where(self.knee.isfinite(), 0)
