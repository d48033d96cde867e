"""The default backbone: a batch of perceptrons on periodic embeddings."""

import math
from collections.abc import Sequence
from itertools import chain, pairwise, repeat

import torch
from torch import Tensor, nn

from torchregress.backbones.base import Backbone, BatchedLinear
from torchregress.errors import InputError

_MOST_WAVES = 384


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


class MLP(Backbone):
    """A perceptron with SiLU activations for each member.

    Args:
        continuous: The columns that hold numbers with more than two values.
        width, depth: The size and number of the hidden layers.
        waves: Periodic features for each continuous column. Wide tables get fewer.
        frequency: The spread of their first frequencies, in cycles per standard deviation.
        dropout: The share of hidden units dropped in training. Like `frequency`, it can differ by member.

    Examples:
        >>> MLP(p=3, outputs=2, locations=1, members=4)(torch.randn(10, 3)).shape
        torch.Size([4, 10, 2])
    """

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
    ) -> None:
        super().__init__(p, outputs, locations, members)
        frequencies, rates = (
            torch.tensor(each).float().expand(members).reshape(-1, 1, 1) for each in (frequency, dropout)
        )
        if min(width, depth) < 1 or waves < 0 or not ((rates >= 0) & (rates < 1)).all():
            raise InputError("The backbone needs width ≥ 1, depth ≥ 1, waves ≥ 0 and 0 ≤ dropout < 1.")
        self.drops = bool(rates.any())
        self.register_buffer("dropout", rates.clone(), persistent=False)
        waves = min(waves, _MOST_WAVES // len(continuous)) if continuous else 0
        self.embedding = PeriodicEmbedding(continuous, waves, frequencies) if waves else None
        sizes = chain([p + waves * len(continuous)], repeat(width, depth))
        # One weight for each feature lets training mute a useless one in a single place.
        self.relevance = nn.Parameter(torch.ones(members, 1, p))
        self.hidden = nn.ModuleList(BatchedLinear(members, a, b) for a, b in pairwise(sizes))
        self.last = BatchedLinear(members, width, outputs, zero=True)

    def body(self, x: Tensor) -> Tensor:
        x = torch.cat([x * self.relevance, *([self.embedding(x)] if self.embedding else [])], -1)
        for layer in self.hidden:
            x = nn.functional.silu(layer(x))
            if self.training and self.drops:
                # The members share the random numbers, which would otherwise cost as much as the layer.
                x = x * ((torch.rand_like(x[0]) >= self.dropout) / (1 - self.dropout))
        return self.last(x)
