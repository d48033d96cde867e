"""Turn a network that a loss owns into one independent copy for each member of an ensemble."""

from copy import deepcopy
from typing import TypeVar

import torch
from torch import Tensor, nn

Network = TypeVar("Network", bound=nn.Module)


class MemberLinear(nn.Module):
    """Copies of a linear layer, from (..., members or 1, n, a) to (..., members, n, b).

    Each copy holds the layer's weights in another order, which is a fresh draw of its initialisation.
    """

    mask: Tensor

    def __init__(self, layer: nn.Module, members: int) -> None:
        super().__init__()
        weight, bias = layer.get_parameter("weight").T, layer.get_parameter("bias")[None]
        self.weight, self.bias = (
            nn.Parameter(
                torch.stack(
                    [each.flatten()[torch.randperm(each.numel())].view(each.shape) for _ in range(members)]
                )
            )
            for each in (weight, bias)
        )
        self.register_buffer(
            "mask", getattr(layer, "mask", torch.ones(1, 1, dtype=torch.bool)).T.contiguous()
        )

    def forward(self, x: Tensor) -> Tensor:
        x = x.expand(*x.shape[:-3], max(len(self.weight), x.shape[-3]), -1, -1).movedim(-3, 0)
        flat = x.reshape(len(x), -1, x.shape[-1])
        product = torch.baddbmm(self.bias, flat, (self.mask * self.weight).expand(len(x), -1, -1))
        return product.view(*x.shape[:-1], -1).movedim(0, -3)


def for_members(network: nn.Module, members: int | None) -> nn.Module:
    """Give every parameter of a network of linear layers a first axis of members, in place.

    Members that shared weights would train on each other's validation rows, and could not stop separately.
    """
    if members is None:
        return network
    if isinstance(getattr(network, "weight", None), Tensor):
        return MemberLinear(network, members)
    for name, child in network.named_children():
        setattr(network, name, for_members(child, members))
    return network


def one_member(network: Network, index: int) -> Network:
    """A copy of a network that keeps only one member's weights."""
    network = deepcopy(network)
    for layer in network.modules():
        if isinstance(layer, MemberLinear) and len(layer.weight) > 1:
            layer.weight, layer.bias = (
                nn.Parameter(each[index, None]) for each in (layer.weight, layer.bias)
            )
    return network
