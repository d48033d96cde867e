"""A summary of an experiment's independent events, which depends on neither their order nor any padding."""

import math
from collections.abc import Mapping
from typing import Self

import torch
from torch import Tensor, nn

from torchregress._utils.errors import InputError

FREQUENCY = 3.0
"""The spread of the first layer's frequencies, in radians for each standard deviation."""


class _Sine(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.sin()


class _Standardise(nn.BatchNorm1d):
    def forward(self, x: Tensor) -> Tensor:
        if len(x) > 1:
            return super().forward(x)
        # An epoch may end in a batch of one, which has no spread of its own.
        return nn.functional.batch_norm(x, self.running_mean, self.running_var, self.weight, self.bias)


class SetEncoder(nn.Module):
    """s(x₁, ..., xₘ) = (meanⱼ φ(xⱼ), meanⱼ xⱼ, log m), for a perceptron φ (Zaheer et al., 2017).

    The log-likelihood of independent events is a sum over them, so such a mean can be a sufficient statistic.
    It maps experiments (n, events, features) to (n, size + features + 1). An event of NaN is padding.

    Args:
        features: How many numbers describe one event.
        size: How many means to learn.
        width: That of φ's two hidden layers. The cost of training grows with its square.

    Attributes:
        takes_sets: Tells `PosteriorEstimator` to scale each feature, and to allow any number of events.
            An embedding of your own may declare it too.

    Examples:
        >>> encoder, events = SetEncoder(features=2), torch.randn(1, 50, 2)
        >>> padded = torch.cat([events.flip(1), torch.full((1, 7, 2), torch.nan)], 1)
        >>> torch.allclose(encoder(events), encoder(padded), atol=1e-5)
        True
    """

    takes_sets = True

    def __init__(self, features: int, size: int = 8, width: int = 24) -> None:
        super().__init__()
        if min(features, size, width) < 1:
            raise InputError("A SetEncoder needs features ≥ 1, size ≥ 1 and width ≥ 1.")
        self.features = features
        first = nn.Linear(features, width)
        # The means of waves are the events' characteristic function. They resolve a narrow peak from the
        # start, and are far less collinear than the means of ramps.
        nn.init.normal_(first.weight, std=FREQUENCY * features**-0.5)
        nn.init.uniform_(first.bias, -math.pi, math.pi)
        self.event = nn.Sequential(first, _Sine(), nn.Linear(width, width), nn.SiLU())
        # Means differ between experiments far less than events do, so they need a scale of their own.
        self.pooled = nn.Sequential(_Standardise(width), nn.Linear(width, size))

    @classmethod
    def from_state(cls, state: Mapping[str, Tensor]) -> Self:
        """The encoder of a `state_dict`. Its sizes are read from the weights, so it takes no more memory."""
        width = math.isqrt(state["event.2.weight"].numel())
        features, size = (state[name].numel() // width for name in ("event.0.weight", "pooled.1.weight"))
        with torch.random.fork_rng(devices=[]):
            encoder = cls(features, size, width)
        encoder.load_state_dict(state)
        return encoder

    def forward(self, x: Tensor) -> Tensor:
        if x.ndim != 3 or x.shape[2] != self.features:
            raise InputError(f"This SetEncoder takes (n, events, {self.features}), not {tuple(x.shape)}.")
        present = (~x[..., 0].isnan()).to(x)
        count = present.sum(1, keepdim=True).clamp(min=1)
        weights, x = (present / count)[:, None], x.nan_to_num(0)
        return torch.cat([self.pooled((weights @ self.event(x))[:, 0]), (weights @ x)[:, 0], count.log()], 1)
