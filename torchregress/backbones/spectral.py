"""Spectral normalisation for each member of a batched network."""

from numbers import Real

import torch
from torch import Tensor, nn

from torchregress.backbones.base import BatchedLinear
from torchregress.errors import InputError


class CappedLinear(BatchedLinear):
    """A layer whose matrices W act as W / max(1, ‖W‖₂ / cap), so that one may start at zero."""

    def __init__(self, layer: BatchedLinear, cap: float) -> None:
        super().__init__(*layer.weight.shape)
        self.weight, self.bias, self.cap = layer.weight, layer.bias, cap

    def forward(self, x: Tensor) -> Tensor:
        excess = (torch.linalg.matrix_norm(self.weight, 2, keepdim=True) / self.cap).clamp(min=1)
        return torch.baddbmm(self.bias, x.expand(len(self.weight), -1, -1), self.weight / excess)


def cap_spectral_norms(network: nn.Module, cap: float) -> None:
    """Limit how far each `BatchedLinear` in the network, however deeply nested, can stretch its input.

    Examples:
        >>> network = torch.nn.Sequential(BatchedLinear(members=2, a=1, b=400))
        >>> cap_spectral_norms(network, 3.0)
        >>> (network(torch.ones(1, 1)) - network(torch.zeros(1, 1))).norm(dim=-1).round().tolist()
        [[3.0], [3.0]]
    """
    if not (isinstance(cap, Real) and cap > 0):
        raise InputError(f"constraint.spectral_norm must be a positive number or null, not {cap!r}.")
    for name, child in network.named_children():
        if isinstance(child, BatchedLinear):
            setattr(network, name, CappedLinear(child, cap))
        else:
            cap_spectral_norms(child, cap)
