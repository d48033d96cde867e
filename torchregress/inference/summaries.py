"""From a simulator's output, of any shape, to the vector that a model sees."""

from copy import deepcopy
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from torchregress._utils.errors import InputError
from torchregress.distributions.priors import on_cpu


def as_numbers(name: str, values: Any) -> Tensor:
    """A tensor, array or table as float64 on the CPU, with rows on the first axis."""
    try:
        values = (
            values if isinstance(values, Tensor) else torch.from_numpy(np.array(values, dtype=np.float64))
        )
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be an array of numbers: {error}") from None
    if not values.ndim or not values.numel():
        raise InputError(f"{name} has shape {tuple(values.shape)}. Give at least one row.")
    return on_cpu(values.detach())


class Summaries(nn.Module):
    """Flattens each simulation, or embeds it, and drops the entries that never varied.

    An embedding is given float32 less one overall mean, over one overall deviation, which keeps any
    symmetry among the entries. An observation is first clamped to the simulations' range, widened by its own
    length at each end: each entry's range, or for an embedding the overall one. Further out the networks know
    nothing, and their arithmetic would overflow.

    Args:
        shape: The shape of one simulation.
        size: The size of its flattened or embedded form.
    """

    centre: Tensor
    spread: Tensor
    varies: Tensor
    low: Tensor
    high: Tensor

    def __init__(self, shape: list[int], size: int, embedding: nn.Module | None) -> None:
        super().__init__()
        self.shape, self.embedding = shape, deepcopy(embedding)
        for end in ("low", "high"):
            self.register_buffer(end, torch.zeros(shape if embedding is None else (), dtype=torch.float64))
        self.register_buffer("centre", torch.zeros((), dtype=torch.float64))
        self.register_buffer("spread", torch.ones((), dtype=torch.float64))
        self.register_buffer("varies", torch.ones(size, dtype=torch.bool))
        if self.embedding is not None:
            self.embedding.cpu().float()
        self.eval()

    @classmethod
    def of(cls, x: Tensor, embedding: nn.Module | None) -> "Summaries":
        """Summaries for simulations like `x`, whose embedding is yet to be trained."""
        summaries = cls(list(x.shape[1:]), 0, embedding)
        summaries.centre, summaries.spread = x.mean(), x.std().clamp(min=1e-300)
        least, most = x.aminmax(dim=0 if embedding is None else None)
        summaries.low, summaries.high = 2 * least - most, 2 * most - least
        return summaries

    def scaled(self, x: Tensor) -> Tensor:
        return ((x - self.centre) / self.spread).float()

    @torch.no_grad()
    def vectors(self, x: Tensor) -> Tensor:
        if self.embedding is None:
            return x.reshape(len(x), -1)
        vectors = torch.cat([self.embedding(part) for part in self.scaled(x).split(1024)])
        if vectors.ndim != 2 or len(vectors) != len(x):
            raise InputError(
                f"An embedding must map {tuple(x.shape)} to (rows, size), not {tuple(vectors.shape)}."
            )
        return vectors.double()

    def select(self, x: Tensor) -> Tensor:
        """Note which entries vary among the simulations, and return those."""
        vectors = self.vectors(x)
        self.varies = (vectors != vectors[0]).any(0)
        if not self.varies.any():
            raise InputError(
                "x, or its embedding, is the same in every simulation, so it says nothing of theta."
            )
        return vectors[:, self.varies]

    def observations(self, x_observed: Any) -> Tensor:
        """Finite observations (n, *shape) or (n, m, *shape), as (n, m, *shape)."""
        x = as_numbers("x_observed", x_observed)
        shape = list(x.shape)
        if shape[1:] == self.shape:
            x = x[:, None]
        elif len(shape) < 2 or shape[2:] != self.shape:
            entry = "".join(f", {size}" for size in self.shape)
            raise InputError(
                f"The observations have shape {tuple(shape)}. Give (n{entry}), or (n, m{entry}) for m "
                "observations of each parameter. A single one is x[None]."
            )
        if not (finite := x.isfinite().flatten(1).all(1)).all():
            raise InputError(
                f"Observations {(~finite).nonzero()[:10, 0].tolist()} hold NaN or infinity. Leave them out."
            )
        return x

    def forward(self, x: Tensor) -> Tensor:
        """From observations (n, m, *shape) to (n, m, size)."""
        return self.vectors(x.flatten(0, 1).clamp(self.low, self.high))[:, self.varies].unflatten(
            0, x.shape[:2]
        )
