"""The default backbone: a batch of perceptrons on periodic embeddings."""

import math
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from torchregress.backbones.base import Backbone, BatchedLinear


class PeriodicEmbedding(nn.Module):
    """Appends sin(2π f x + φ), with learned f and φ, for some columns (Gorishniy et al., 2022).

    It lets a small network follow sharp changes along one feature, such as a map coordinate.
    """

    columns: Tensor

    def __init__(self, members: int, columns: Sequence[int], waves: int, frequency: float) -> None:
        super().__init__()
        self.register_buffer("columns", torch.tensor(columns).long().repeat_interleave(waves), False)
        shape = members, 1, len(self.columns)
        self.frequencies = nn.Parameter(2 * math.pi * frequency * torch.randn(shape))
        self.phases = nn.Parameter(2 * math.pi * torch.rand(shape))

    def forward(self, x: Tensor) -> Tensor:
        waves = self.phases.addcmul(self.frequencies, x.index_select(-1, self.columns)).sin()
        return torch.cat([x.expand(len(waves), -1, -1), waves], -1)


class MLP(Backbone):
    """A perceptron with SiLU activations for each member.

    Args:
        continuous: The columns that hold many-valued numbers.
        width, depth: The size and number of the hidden layers.
        waves: Periodic features for each continuous column.
        frequency: The spread of their first frequencies, in cycles per standard deviation.

    Example:
        >>> MLP(p=3, outputs=2, locations=1, members=4)(torch.randn(10, 3)).shape
        torch.Size([4, 10, 2])
    """

    def __init__(
        self,
        p: int,
        outputs: int,
        locations: int,
        members: int = 1,
        continuous: Sequence[int] = (),
        width: int = 64,
        depth: int = 3,
        waves: int = 0,
        frequency: float = 0.3,
    ) -> None:
        super().__init__(p, outputs, locations, members)
        layers: list[nn.Module] = []
        if waves and continuous:
            layers.append(PeriodicEmbedding(members, continuous, waves, frequency))
        sizes = [p + waves * len(continuous)] + depth * [width]
        for a, b in pairwise(sizes):
            layers += [BatchedLinear(members, a, b), nn.SiLU()]
        self.layers = nn.Sequential(*layers, BatchedLinear(members, sizes[-1], outputs, zero=True))

    def body(self, x: Tensor) -> Tensor:
        return self.layers(x)
