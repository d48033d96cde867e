"""What every backbone shares: an axis of members, and a linear model that the rest refines."""

from collections.abc import Iterable
from typing import ClassVar

import torch
from torch import Tensor, nn


class BatchedLinear(nn.Module):
    """One affine layer for each member, as a single product: (members, n, a) or (n, a) to (members, n, b).

    Args:
        zero: Whether to start at zero.
    """

    def __init__(self, members: int, a: int, b: int, zero: bool = False) -> None:
        super().__init__()
        bound = 0.0 if zero else max(a, 1) ** -0.5
        self.weight = nn.Parameter(torch.empty(members, a, b).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.empty(members, 1, b).uniform_(-bound, bound))

    def forward(self, x: Tensor) -> Tensor:
        return torch.baddbmm(self.bias, x.expand(len(self.weight), -1, -1), self.weight)


class Backbone(nn.Module):
    """f(x) = start(x) + gain · body(x), from (n, p) or (members, n, p) to (members, n, outputs).

    `start` is a linear model, fitted before training, in which only the locations depend on x. A
    subclass's `body` begins at zero, so training can only add what validation confirms. Every parameter
    has the members on its first axis, which lets each member stop at its own best epoch.

    Outside training, each output is clipped to the limits that `bound` sets.

    Args:
        p: The number of encoded features.
        outputs: The number of outputs.
        locations: How many leading outputs are locations.
        members: The size of the ensemble.

    Attributes:
        registry: Every subclass by name. Configs and saved models can name these and nothing else.
    """

    registry: ClassVar[dict[str, type["Backbone"]]] = {}
    slopes: Tensor
    intercepts: Tensor
    gain: Tensor
    limits: Tensor

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        Backbone.registry[cls.__name__] = cls

    def __init__(self, p: int, outputs: int, locations: int, members: int = 1) -> None:
        super().__init__()
        self.members = members
        self.register_buffer("slopes", torch.zeros(members, p, locations))
        self.register_buffer("intercepts", torch.zeros(members, 1, outputs))
        self.register_buffer("gain", torch.ones(outputs))
        self.register_buffer("limits", torch.tensor([[-torch.inf], [torch.inf]]).repeat(1, outputs))

    def body(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def start(self, x: Tensor) -> Tensor:
        return linear_outputs(x, self.slopes, self.intercepts)

    @torch.no_grad()
    def bound(self, batches: Iterable[tuple[Tensor, Tensor]], widest: Tensor) -> None:
        """Limit each output to its range over the training rows, widened by a quarter at each end.

        Whatever a new row holds, and however its features combine, its prediction then stays near those that
        data have confirmed.

        Args:
            batches: Inputs (n, p), and whether each member trained on each row, (members, n).
            widest: The most by which each output's range is widened, (outputs,).
        """
        least, most = self.limits.flip(0)
        for x, trained in batches:
            outputs, others = self(x), ~trained[..., None]
            least = least.minimum(outputs.masked_fill(others, torch.inf).amin((0, 1)))
            most = most.maximum(outputs.masked_fill(others, -torch.inf).amax((0, 1)))
        margin = self.margin(most - least, widest)
        self.limits = torch.stack([least - margin, most + margin])

    def margin(self, length: Tensor, widest: Tensor) -> Tensor:
        return (length / 4).minimum(widest)

    def forward(self, x: Tensor) -> Tensor:
        body = self.body(x)
        # Mixed precision is for the body alone: locations need all of float32's digits.
        with torch.autocast(x.device.type, enabled=False):
            outputs = self.start(x).addcmul(self.gain, body.to(x.dtype))
        return outputs if self.training else outputs.clamp(*self.limits)


class Linear(Backbone):
    """The linear model alone, fitted to convergence and without a penalty.

    Examples:
        >>> Linear(p=3, outputs=2, locations=1, members=4)(torch.randn(10, 3)).shape
        torch.Size([4, 10, 2])
    """

    def body(self, x: Tensor) -> Tensor:
        return x.new_zeros(())

    def margin(self, length: Tensor, widest: Tensor) -> Tensor:
        """A straight line is asked for because it carries on. A logarithm only stops short of overflow."""
        return 30 * widest


def linear_outputs(x: Tensor, slopes: Tensor, intercepts: Tensor) -> Tensor:
    """Outputs (members, n, outputs) whose leading ones have `slopes` (members, p, locations)."""
    return intercepts + nn.functional.pad(x @ slopes, (0, intercepts.shape[-1] - slopes.shape[-1]))
