"""Networks from features to a loss's outputs, with an ensemble's members on the first axis."""

import math
from collections.abc import Iterable, Sequence
from itertools import chain, pairwise, repeat
from typing import ClassVar, Self

import torch
from torch import Tensor, nn

from torchregress._utils.errors import InputError
from torchregress._utils.precision import Conversion, unrounded
from torchregress._utils.registry import register
from torchregress.constraints import capped

__all__ = ["MLP", "Backbone", "BatchedLinear", "Linear", "Monotone"]


class BatchedLinear(nn.Module):
    """One affine layer for each member, as a single product: (members, n, a) or (n, a) to (members, n, b).

    Args:
        zero: Whether to start at zero.

    Attributes:
        cap: If set, each member's matrix W acts as W / max(1, ‖W‖₂ / cap).
    """

    cap: float | None = None

    def __init__(self, members: int, a: int, b: int, zero: bool = False) -> None:
        super().__init__()
        bound = 0.0 if zero else max(a, 1) ** -0.5
        self.weight = nn.Parameter(torch.empty(members, a, b).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.empty(members, 1, b).uniform_(-bound, bound))

    def forward(self, x: Tensor) -> Tensor:
        weight = self.weight if self.cap is None else capped(self.weight, self.cap)
        return torch.baddbmm(self.bias, x.expand(len(weight), -1, -1), weight)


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
        linear: Whether the start is the whole model, so that it is fitted exactly and nothing trains.
        monotone: Whether it keeps the locations monotone in some features.
        candidates: For arguments that a config leaves open, the values that a short trial compares. The
            first stands unless another is surely better. The constructor takes one for each member.
    """

    linear: ClassVar[bool] = False
    monotone: ClassVar[bool] = False
    candidates: ClassVar[dict[str, tuple]] = {}
    penalty: float = 0.0

    slopes: Tensor
    intercepts: Tensor
    gain: Tensor
    limits: Tensor

    def __init__(self, p: int, outputs: int, locations: int, members: int = 1) -> None:
        super().__init__()
        self.members = members
        self.register_buffer("slopes", torch.zeros(members, p, locations))
        self.register_buffer("intercepts", torch.zeros(members, 1, outputs))
        self.register_buffer("gain", torch.ones(outputs))
        self.register_buffer("limits", torch.tensor([[-torch.inf], [torch.inf]]).repeat(1, outputs))

    def body(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def adapt(self, x: Tensor) -> None:
        """Fit what the body takes from the training rows' features alone, (n, p), before training."""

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
        self.unbound()
        least, most = self.limits.flip(0)
        for x, trained in batches:
            outputs, others = self(x), ~trained[..., None]
            least = least.minimum(outputs.masked_fill(others, torch.inf).amin((0, 1)))
            most = most.maximum(outputs.masked_fill(others, -torch.inf).amax((0, 1)))
        margin = self.margin(most - least, widest)
        self.limits = torch.stack([least - margin, most + margin])

    def unbound(self) -> None:
        """Lift the limits, which belong to the weights that they were found for."""
        self.limits = torch.stack([torch.full_like(self.gain, end) for end in (-math.inf, math.inf)])

    def margin(self, length: Tensor, widest: Tensor) -> Tensor:
        return (length / 4).minimum(widest)

    def forward(self, x: Tensor) -> Tensor:
        body = self.body(x)
        # Mixed precision is for the body alone: locations need all of float32's digits.
        with torch.autocast(x.device.type, enabled=False):
            outputs = self.start(x).addcmul(self.gain, body.to(x.dtype))
        return outputs if self.training else outputs.clamp(*self.limits)

    def _apply(self, fn: Conversion, recurse: bool = True) -> Self:
        return super()._apply(unrounded(fn), recurse)


@register
class Linear(Backbone):
    """The linear model alone, fitted to convergence.

    Args:
        penalty: The ridge penalty λ, relative to the loss's curvature. A standardised feature's slope shrinks
            by about 1 / (1 + λ). A config may say "cv", to have it chosen.
        base: The factors' base levels, which the table's encoder reads.

    Examples:
        >>> Linear(p=3, outputs=2, locations=1, members=4)(torch.randn(10, 3)).shape
        torch.Size([4, 10, 2])
    """

    linear = True

    def __init__(
        self,
        p: int,
        outputs: int,
        locations: int,
        members: int = 1,
        penalty: float = 0.0,
        base: object = None,
    ) -> None:
        super().__init__(p, outputs, locations, members)
        if isinstance(penalty, bool) or not isinstance(penalty, int | float) or not 0 <= penalty < math.inf:
            raise InputError(f"backbone.penalty must be a number of at least 0, or cv, not {penalty!r}.")
        self.penalty = penalty

    def body(self, x: Tensor) -> Tensor:
        return x.new_zeros(())

    def margin(self, length: Tensor, widest: Tensor) -> Tensor:
        """A straight line is asked for because it carries on. A logarithm only stops short of overflow."""
        return 30 * widest


def linear_outputs(x: Tensor, slopes: Tensor, intercepts: Tensor) -> Tensor:
    """Outputs (members, n, outputs) whose leading ones have `slopes` (members, p, locations)."""
    return intercepts + nn.functional.pad(x @ slopes, (0, intercepts.shape[-1] - slopes.shape[-1]))


_MOST_WAVES, _MOST_CURVES = 384, 192
_CURVES = 4


class PeriodicEmbedding(nn.Module):
    """a sin(2π f x + φ), with learned a, f and φ, for some columns (Gorishniy et al., 2022).

    It lets a small network follow sharp changes along one feature, such as a map coordinate.

    Args:
        waves: How many to make for each column.
        frequency: The spread of each member's first frequencies, (members, 1, 1).
    """

    columns: Tensor

    def __init__(self, columns: Sequence[int], waves: int, frequency: Tensor) -> None:
        super().__init__()
        self.register_buffer("columns", torch.tensor(columns).long().repeat_interleave(waves), False)
        shape = len(frequency), 1, len(self.columns)
        self.frequencies = nn.Parameter(2 * math.pi * frequency * torch.randn(shape))
        self.phases = nn.Parameter(2 * math.pi * torch.rand(shape))
        self.amplitudes = nn.Parameter((0.3 * frequency).clamp(max=0.3).expand(shape).clone())

    def forward(self, x: Tensor) -> Tensor:
        return self.phases.addcmul(self.frequencies, x.index_select(-1, self.columns)).sin() * self.amplitudes


class PiecewiseLinearEmbedding(nn.Module):
    """Learned piecewise-linear functions of some columns, with knots at quantiles (Gorishniy et al., 2022).

    They start at zero, and let a network follow steps and bends wherever the rows are dense.

    Args:
        bins: The number of pieces of each function.
        curves: How many functions to make for each column.
    """

    columns: Tensor
    starts: Tensor
    slopes: Tensor

    def __init__(self, columns: Sequence[int], bins: int, curves: int, members: int) -> None:
        super().__init__()
        self.register_buffer("columns", torch.tensor(columns).long(), False)
        for name in ("starts", "slopes"):
            self.register_buffer(name, torch.zeros(len(columns), bins))
        self.rises = nn.Parameter(torch.zeros(members, len(columns), bins, curves))

    def adapt(self, x: Tensor) -> None:
        """Put the knots at the quantiles of the training rows, (n, p). A bin between ties stays unused."""
        knots = x[:, self.columns].quantile(torch.linspace(0, 1, self.starts.shape[1] + 1).to(x), 0).T
        widths = knots.diff()
        self.starts.copy_(knots[:, :-1])
        self.slopes.copy_(widths.reciprocal().where(widths > 1e-5, 0))

    def forward(self, x: Tensor) -> Tensor:
        filled = ((x.index_select(-1, self.columns)[..., None] - self.starts) * self.slopes).clamp(0, 1)
        rows = "ncb" if x.ndim == 2 else "mncb"
        return torch.einsum(f"{rows},mcbk->mnck", filled - 0.5, self.rises).flatten(2)


@register
class MLP(Backbone):
    """A perceptron with SiLU activations for each member.

    Args:
        continuous: The columns that hold numbers with more than two values.
        width, depth: The size and number of the hidden layers.
        waves: Periodic features for each continuous column. Wide tables get fewer.
        bins: The number of pieces in the piecewise-linear features of each such column, or 0 for none.
        frequency: The spread of the waves' first frequencies, in cycles per standard deviation.
        dropout: The share of hidden units dropped in training. Like `frequency`, it can differ by member.

    Examples:
        >>> MLP(p=3, outputs=2, locations=1, members=4)(torch.randn(10, 3)).shape
        torch.Size([4, 10, 2])
    """

    candidates: ClassVar = {"frequency": (1.0, 0.3), "dropout": (0.15, 0.0)}
    dropout: Tensor

    def __init__(
        self,
        p: int,
        outputs: int,
        locations: int,
        members: int = 1,
        continuous: Sequence[int] = (),
        width: int = 64,
        depth: int = 3,
        waves: int = 8,
        frequency: float | Sequence[float] = 0.15,
        dropout: float | Sequence[float] = 0.0,
        bins: int = 0,
    ) -> None:
        super().__init__(p, outputs, locations, members)
        frequencies, rates = (
            torch.tensor(each).float().expand(members).reshape(-1, 1, 1) for each in (frequency, dropout)
        )
        if min(width, depth) < 1 or min(waves, bins) < 0 or not ((rates >= 0) & (rates < 1)).all():
            raise InputError("The backbone needs width, depth ≥ 1, waves, bins ≥ 0 and 0 ≤ dropout < 1.")
        self.drops = bool(rates.any())
        self.register_buffer("dropout", rates.clone(), persistent=False)
        waves = min(waves, _MOST_WAVES // len(continuous)) if continuous else 0
        self.embedding = PeriodicEmbedding(continuous, waves, frequencies) if waves else None
        curves = min(_CURVES, _MOST_CURVES // len(continuous)) if continuous and bins else 0
        self.pieces = PiecewiseLinearEmbedding(continuous, bins, curves, members) if curves else None
        sizes = chain([p + (waves + curves) * len(continuous)], repeat(width, depth))
        # One weight for each feature lets training mute a useless one in a single place.
        self.relevance = nn.Parameter(torch.ones(members, 1, p))
        self.hidden = nn.ModuleList(BatchedLinear(members, a, b) for a, b in pairwise(sizes))
        self.last = BatchedLinear(members, width, outputs, zero=True)

    def adapt(self, x: Tensor) -> None:
        if self.pieces is not None:
            self.pieces.adapt(x)

    def body(self, x: Tensor) -> Tensor:
        embedded = (embed(x) for embed in (self.embedding, self.pieces) if embed is not None)
        x = torch.cat([x * self.relevance, *embedded], -1)
        for layer in self.hidden:
            x = nn.functional.silu(layer(x))
            if self.training and self.drops:
                # The members share the random numbers, which would otherwise cost as much as the layer.
                x = x * ((torch.rand_like(x[0]) >= self.dropout) / (1 - self.dropout))
        return self.last(x)


@register
class Monotone(Backbone):
    """Two networks side by side: a free one of the other features, and an increasing one of the chosen.

    The second has non-negative weights and increasing activations, half of them convex and half concave, and
    the first sets its biases. Only the locations see the chosen features, so a law's every quantile is
    monotone along with its mean.

    Args:
        signs: For each feature, 1 where the locations rise with it, -1 where they fall, and otherwise 0.
        width, depth: The size and number of the hidden layers of each network.

    Examples:
        >>> network = Monotone(p=2, outputs=1, locations=1, signs=[1, 0])
        >>> x = torch.stack([torch.linspace(-3, 3, 10), torch.ones(10)], 1)
        >>> bool((network(x).diff(dim=1) >= 0).all())
        True
    """

    monotone = True
    signs: Tensor
    bends: Tensor

    def __init__(
        self,
        p: int,
        outputs: int,
        locations: int,
        signs: Sequence[int],
        members: int = 1,
        width: int = 64,
        depth: int = 2,
    ) -> None:
        super().__init__(p, outputs, locations, members)
        if min(width, depth) < 1:
            raise InputError("The backbone needs width ≥ 1 and depth ≥ 1.")
        self.register_buffer("signs", torch.tensor(signs).float(), persistent=False)
        self.register_buffer("bends", 1 - 2.0 * (torch.arange(width) % 2), persistent=False)
        sizes = pairwise(chain([p], repeat(width, depth)))
        self.free = nn.ModuleList(BatchedLinear(members, a, 2 * b) for a, b in sizes)
        self.last = BatchedLinear(members, width, outputs, zero=True)
        # The last starts small rather than at zero, where an absolute value has no gradient.
        scales = [2.0] + (depth - 1) * [2 / width] + [0.01 / width]
        self.rising = nn.ParameterList(
            scale * torch.rand(members, *size)
            for scale, size in zip(scales, pairwise([p, *depth * [width], locations]), strict=True)
        )
        self.shrink = nn.Parameter(torch.zeros(members, p, locations))

    def body(self, x: Tensor) -> Tensor:
        free, rising = x * (self.signs == 0), x * self.signs
        for layer, weight in zip(self.free, self.rising, strict=False):
            free, bias = layer(free).chunk(2, -1)
            free = nn.functional.silu(free)
            rising = self.bends * nn.functional.elu(self.bends * (rising @ weight.abs() + 2 * bias))
        outputs, locations = self.last(free), rising @ self.rising[-1].abs()
        return outputs + nn.functional.pad(locations, (0, outputs.shape[-1] - locations.shape[-1]))

    def start(self, x: Tensor) -> Tensor:
        signs = self.signs[:, None]
        # An increasing network can only add to a slope, so the start's must be able to give way.
        allowed = signs * (signs * self.slopes).relu() * (8 * self.shrink).exp()
        return linear_outputs(x, self.slopes.where(signs == 0, allowed), self.intercepts)
