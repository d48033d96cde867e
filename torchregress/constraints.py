"""Layers whose outputs obey a constraint at every input."""

import math
from collections.abc import Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrizations, parametrize

from torchregress._utils.errors import InputError
from torchregress._utils.precision import constant
from torchregress.distributions.scaling import soft_clip

__all__ = [
    "BoundedHead",
    "NonCrossingSort",
    "NonNegativeHead",
    "ProportionsHead",
    "RangeHead",
    "SimplexHead",
    "SpectralNormWrapper",
]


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


class RangeHead(Head):
    """y = low + k softplus((u - low) / k) - k softplus((u - high) / k), where u = centre + spread · h.

    Unlike `BoundedHead` it is the identity away from the ends, either of which may be infinite. So a distant
    bound changes nothing, and a linear model's coefficients keep their meaning. It is the head of
    `constraint=bounded` and `constraint=non_negative`.

    Args:
        low, high: The ends, in the units of y: numbers, or one for each of d targets. The outputs are read
            as (..., levels · d).
        softness: k, the distance from an end within which the map bends.
        centre, spread: The scale of the module's outputs, on which the head returns (y - centre) / spread.

    Examples:
        >>> RangeHead(torch.nn.Identity(), low=0)(torch.tensor([[-50.0], [50.0]])).round().flatten()
        tensor([ 0., 50.])
    """

    def __init__(
        self,
        module: nn.Module,
        low: float | Tensor = -math.inf,
        high: float | Tensor = math.inf,
        softness: float | Tensor = 1.0,
        centre: float | Tensor = 0.0,
        spread: float | Tensor = 1.0,
    ) -> None:
        super().__init__(module)
        given = (
            torch.as_tensor(each, dtype=torch.float64).cpu() for each in (low, high, softness, centre, spread)
        )
        a, b, k, location, unit = torch.broadcast_tensors(*map(torch.atleast_1d, given))
        if not ((a < b) & (k > 0) & (unit > 0)).all():
            raise InputError("A range needs low < high, and a positive softness and spread.")
        # Not buffers: casting the module would round them.
        self.ends = tuple(a.tolist()), tuple(b.tolist())
        scaled = (a - location) / unit, (b - location) / unit, k / unit, unit
        self.scaled = tuple(tuple(each.tolist()) for each in scaled)

    def constrain(self, h: Tensor) -> Tensor:
        low, high, softness = (constant(each, h) for each in self.scaled[:3])
        return soft_clip(h.unflatten(-1, (-1, len(low))), low, high, softness).flatten(-2)

    def exact(self, y: Tensor) -> Tensor:
        """Undo the rounding that a change to the units of y may have caused, (..., d)."""
        return y.clamp(*(constant(end, y) for end in self.ends))


class ProportionsHead(RangeHead):
    """yⱼ = total · vⱼ / Σ v, where v = k softplus(u / k): the head of `constraint=simplex`.

    Unlike `SimplexHead` it is the identity well inside the simplex. The other arguments are those of
    `RangeHead`.

    Examples:
        >>> ProportionsHead(torch.nn.Identity(), 100, softness=0.1)(torch.tensor([30.0, 70.0, -5.0])).round()
        tensor([30., 70.,  0.])
    """

    def __init__(
        self,
        module: nn.Module,
        total: float = 1.0,
        softness: float | Tensor = 1.0,
        centre: float | Tensor = 0.0,
        spread: float | Tensor = 1.0,
    ) -> None:
        super().__init__(module, 0, total, softness, centre, spread)
        self.total = total

    def constrain(self, h: Tensor) -> Tensor:
        zero, _, softness, spread = (constant(each, h) for each in self.scaled)
        parts = spread * softness * nn.functional.softplus(((h - zero) / softness).clamp(min=-30))
        return zero + self.total * parts / parts.sum(-1, keepdim=True) / spread

    def exact(self, y: Tensor) -> Tensor:
        y = super().exact(y)
        return self.total * (y / y.sum(-1, keepdim=True))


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
        cap: If given, only a matrix whose exact norm is above this is scaled, down to it. This is
            `constraint.spectral_norm`. A layer with an attribute `cap` is left to do so itself.

    Examples:
        >>> model = SpectralNormWrapper(torch.nn.Sequential(torch.nn.Linear(8, 1), torch.nn.ReLU()))
        >>> round(model.module[0].weight.norm().item(), 4)
        1.0
    """

    def __init__(self, module: nn.Module, name: str = "weight", cap: float | None = None) -> None:
        super().__init__(module)
        if cap is not None and not (isinstance(cap, Real) and cap > 0):
            raise InputError(f"constraint.spectral_norm must be a positive number or null, not {cap!r}.")
        layers = [layer for layer in module.modules() if getattr(getattr(layer, name, None), "ndim", 0) > 1]
        if not layers:
            raise InputError(f"No layer of this {type(module).__name__} has a matrix called {name!r}.")
        for layer in layers:
            if cap is not None and hasattr(layer, "cap"):
                vars(layer)["cap"] = cap
            elif cap is not None:
                parametrize.register_parametrization(layer, name, _Capped(cap))
            elif getattr(layer, name).any():
                parametrizations.spectral_norm(layer, name)
            else:
                raise InputError("A matrix of zeros cannot be normalised. Initialise that layer at random.")

    def constrain(self, h: Tensor) -> Tensor:
        return h


class _Capped(nn.Module):
    def __init__(self, cap: float) -> None:
        super().__init__()
        self.cap = cap

    def forward(self, weight: Tensor) -> Tensor:
        return capped(weight.flatten(1), self.cap).view_as(weight)


def capped(matrices: Tensor, cap: float) -> Tensor:
    """W / max(1, ‖W‖₂ / cap) for matrices (..., a, b), so that one may start at zero."""
    return matrices / (torch.linalg.matrix_norm(matrices, 2, keepdim=True) / cap).clamp(min=1)


def inwards(end: Tensor, like: Tensor, direction: int) -> Tensor:
    """A float64 bound in the type of `like`, rounded up (direction 1) or down (-1) if it must be rounded."""
    near = end.to(like.dtype)
    moved = near.nextafter(torch.full_like(near, direction * math.inf))
    return near.where(direction * (near.double() - end) >= 0, moved).to(like.device)
