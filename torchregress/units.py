"""The map between the user's units and those in which a network trains."""

import torch
from torch import Tensor, nn


class Units(nn.Module):
    """An increasing map for each target, worked in float64: z = (g(y) - centre) / spread.

    g(y) = asinh(y / knee) where the knee is finite, which acts as a logarithm on a skewed target yet
    accepts zero and negative values. Elsewhere g(y) = y.

    Example:
        >>> units = Units(1)
        >>> _ = units.centre.fill_(10), units.spread.fill_(2)
        >>> units.encode(torch.tensor([[14.0]])).item(), units.decode(torch.tensor([[2.0]])).item()
        (2.0, 14.0)
    """

    centre: Tensor
    spread: Tensor
    knee: Tensor

    def __init__(self, d: int) -> None:
        super().__init__()
        for name, value in (("centre", 0.0), ("spread", 1.0), ("knee", torch.inf)):
            self.register_buffer(name, torch.full((d,), value, dtype=torch.float64))

    @property
    def affine(self) -> bool:
        return bool(self.knee.isinf().all())

    def encode(self, y: Tensor) -> Tensor:
        """From the user's units to training units, (..., d)."""
        y = y.to(self.centre)
        if not self.affine:
            y = y.where(self.knee.isinf(), torch.asinh(y / self.knee))
        return (y - self.centre) / self.spread

    def decode(self, z: Tensor) -> Tensor:
        """From training units to the user's, (..., d)."""
        g = self.centre + self.spread * z
        return g if self.affine else g.where(self.knee.isinf(), self.knee * torch.sinh(g))

    def log_slope(self, z: Tensor) -> Tensor:
        """log dy/dz for each target, (..., d)."""
        if self.affine:
            return self.spread.log().expand(z.shape)
        g = self.centre + self.spread * z
        bend = (self.knee / 2).log() + torch.logaddexp(g, -g)
        return self.spread.log() + bend.where(self.knee.isfinite(), 0)
