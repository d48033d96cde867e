"""Building blocks of networks, their copies for an ensemble, and bases for modules with fitted state."""

import json
from collections.abc import Sequence
from copy import deepcopy
from itertools import pairwise
from typing import Any, Self, TypeVar

import torch
from torch import Tensor, nn

from torchregress._utils.precision import Conversion, keeping_float64

Network = TypeVar("Network", bound=nn.Module)


def perceptron(sizes: Sequence[int], *, zero_output: bool = False) -> nn.Sequential:
    """Linear layers with SiLU between them.

    Args:
        sizes: The widths of the input, of each hidden layer, and of the output.
        zero_output: Whether the last layer starts at zero, so that the network starts by adding nothing.

    Examples:
        >>> import torch
        >>> perceptron([3, 16, 2], zero_output=True)(torch.ones(3)).tolist()
        [0.0, 0.0]
    """
    layers = [layer for pair in pairwise(sizes) for layer in (nn.Linear(*pair), nn.SiLU())][:-1]
    if zero_output:
        for parameter in layers[-1].parameters():
            nn.init.zeros_(parameter)
    return nn.Sequential(*layers)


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


def as_json_tensor(value: Any) -> Tensor:
    """Built-in values as a module's extra state: much code takes every entry of a state dict for a tensor."""
    return torch.tensor(list(json.dumps(value).encode()), dtype=torch.uint8)


def from_json_tensor(state: Tensor) -> Any:
    """The inverse of `as_json_tensor`."""
    return json.loads(bytes(state.tolist()))


class Resizable(nn.Module):
    """A module whose buffers take their shapes from the data, so that a fresh instance loads any shape."""

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        for name, buffer in list(self.named_buffers(recurse=False, remove_duplicate=False)):
            if (saved := state_dict.get(prefix + name)) is not None:
                setattr(self, name, buffer.new_empty(saved.shape))
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


class Float64Buffers(nn.Module):
    """A module whose own buffers follow `.to()`, except to half precision.

    They stay on the CPU in place of a device that has no float64.
    """

    def _apply(self, fn: Conversion, recurse: bool = True) -> Self:
        if recurse:
            for child in self.children():
                child._apply(fn)
        return super()._apply(keeping_float64(fn), recurse=False)
