"""A backbone whose locations rise or fall with chosen features, whatever its weights."""

from collections.abc import Sequence
from itertools import chain, pairwise, repeat

import torch
from torch import Tensor, nn

from torchregress.backbones.base import Backbone, BatchedLinear, linear_outputs
from torchregress.errors import InputError
from torchregress.tables import Encoder
from torchregress.tables.names import Header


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


def directions(encoder: Encoder, increasing: list | str | None, decreasing: list | str | None) -> list[int]:
    """The `signs` of an encoder's outputs, from the names of a table's features."""
    signs, header = encoder.n_outputs * [0], Header(encoder.readings)
    for sign, names in ((1, increasing), (-1, decreasing)):
        for given in names if isinstance(names, list) else [] if names is None else [names]:
            name = header.find(str(given), "feature")
            if name not in encoder.numbers or encoder.cycles.get(name):
                raise InputError(
                    f"A monotone feature must be a number, but {name!r} is: {encoder.readings[name]}."
                )
            if signs[column := encoder.numbers.index(name)] == -sign:
                raise InputError(f"Feature {name!r} is both increasing and decreasing. Name it once.")
            signs[column] = sign
    if not any(signs):
        raise InputError(
            "Name the monotone features, as in 'backbone.increasing=[area]' or backbone.decreasing."
        )
    return signs
