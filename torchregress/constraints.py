"""Layers whose outputs obey a constraint at every input."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrizations

from torchregress._utils.errors import InputError

__all__ = ["BoundedHead", "NonCrossingSort", "NonNegativeHead", "SimplexHead", "SpectralNormWrapper"]


class Head(nn.Module):
    """A function of a module's output h. Heads stack, since each is a module. A NaN in h stays NaN."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        if not isinstance(module, nn.Module):
            raise InputError(f"{type(self).__name__} takes the module first, such as nn.Linear(8, 1).")
        self.module = module

    def constrain(self, h: Tensor) -> Tensor:
        raise NotImplementedError

    def forward(self, *args: Any, **kwargs: Any) -> Tensor:
        return self.constrain(self.module(*args, **kwargs))


class NonNegativeHead(Head):
    """log(1 + exp(β h)) / β. It rounds to exactly 0 for very negative h, so a variance also needs a floor.

    Examples:
        >>> NonNegativeHead(torch.nn.Identity())(torch.tensor([-200.0, 0.0]))
        tensor([0.0000, 0.6931])
    """

    def __init__(self, module: nn.Module, beta: float = 1.0) -> None:
        super().__init__(module)
        if not 0 < beta < math.inf:
            raise InputError(f"beta must be positive, not {beta}.")
        self.beta = beta

    def constrain(self, h: Tensor) -> Tensor:
        return nn.functional.softplus(h, self.beta)


class BoundedHead(Head):
    """low + (high - low) sigmoid(h). The ends can be reached, but not passed, even by rounding.

    Args:
        low, high: Finite numbers, or one for each output.

    Examples:
        >>> BoundedHead(torch.nn.Identity(), low=0, high=100)(torch.tensor([-200.0, 0.0, 200.0]))
        tensor([  0.,  50., 100.])
    """

    def __init__(
        self,
        module: nn.Module,
        low: float | Sequence[float] | Tensor = 0.0,
        high: float | Sequence[float] | Tensor = 1.0,
    ) -> None:
        super().__init__(module)
        # Not buffers: casting the module would round them, perhaps outwards.
        self.low, self.high = (torch.as_tensor(end, dtype=torch.float64, device="cpu") for end in (low, high))
        if not ((self.low < self.high) & self.low.isfinite() & self.high.isfinite()).all():
            raise InputError(f"low and high must be finite, with low < high, not {low} and {high}.")

    def constrain(self, h: Tensor) -> Tensor:
        low, high = inwards(self.low, h, 1), inwards(self.high, h, -1)
        # Two sigmoids keep full precision near both ends, and high - low cannot overflow.
        return (low * (-h).sigmoid() + high * h.sigmoid()).clamp(low, high)


class SimplexHead(Head):
    """softmax(h) along `dim`: non-negative outputs that sum to 1.

    Examples:
        >>> SimplexHead(torch.nn.Identity())(torch.tensor([0.0, 0.0, -torch.inf]))
        tensor([0.5000, 0.5000, 0.0000])
    """

    def __init__(self, module: nn.Module, dim: int = -1) -> None:
        super().__init__(module)
        self.dim = dim

    def constrain(self, h: Tensor) -> Tensor:
        largest = torch.finfo(h.dtype).max
        return h.clamp(-largest, largest).softmax(self.dim)


class NonCrossingSort(nn.Module):
    """Sort along `dim`, so that quantiles never cross. It commutes with the increasing heads.

    Examples:
        >>> NonCrossingSort()(torch.tensor([2.0, 1.0, 3.0]))
        tensor([1., 2., 3.])
    """

    def __init__(self, dim: int = -1) -> None:
        super().__init__()
        self.dim = dim

    def forward(self, h: Tensor) -> Tensor:
        return h.sort(self.dim).values


class SpectralNormWrapper(Head):
    """Divide each weight matrix in `module`, however deeply nested, by its largest singular value.

    The module is changed in place. Each pass in training mode makes one power iteration, so the norms are
    estimates. A ReLU network then has a slope of at most about 1, and cannot fit steeper targets.

    Args:
        name: The attribute that holds a layer's weights. Vectors, such as a norm's gains, are left alone.

    Examples:
        >>> model = SpectralNormWrapper(torch.nn.Sequential(torch.nn.Linear(8, 1), torch.nn.ReLU()))
        >>> round(model.module[0].weight.norm().item(), 4)
        1.0
    """

    def __init__(self, module: nn.Module, name: str = "weight") -> None:
        super().__init__(module)
        layers = [layer for layer in module.modules() if getattr(getattr(layer, name, None), "ndim", 0) > 1]
        if not layers:
            raise InputError(f"No layer of this {type(module).__name__} has a matrix called {name!r}.")
        for layer in layers:
            if not getattr(layer, name).any():
                raise InputError("A matrix of zeros cannot be normalised. Initialise that layer at random.")
            parametrizations.spectral_norm(layer, name)

    def constrain(self, h: Tensor) -> Tensor:
        return h


def inwards(end: Tensor, like: Tensor, direction: int) -> Tensor:
    """A float64 bound in the type of `like`, rounded up (direction 1) or down (-1) if it must be rounded."""
    near = end.to(like.dtype)
    moved = near.nextafter(torch.full_like(near, direction * math.inf))
    return near.where(direction * (near.double() - end) >= 0, moved).to(like.device)
