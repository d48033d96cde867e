"""From inputs of any shape to features: a user's own network, and the output layer that is added to it."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Self

import torch
from torch import Tensor, nn

from torchregress._utils.batches import chunks
from torchregress._utils.errors import InputError
from torchregress._utils.precision import Conversion, full_precision, promoted, unrounded
from torchregress.backbones import Backbone, BatchedLinear
from torchregress.constraints import SpectralNormWrapper
from torchregress.model.method import Method

MAX_FEATURE = 1e6
"""Larger features are clipped, so that an absurd input still has finite outputs."""

INPUTS_AT_ONCE, ROWS_AT_ONCE = 2**21, 1024
"""The most numbers, and the most rows, that a network is given at once in prediction."""

FAMILIAR, MARGIN = 0.999, 2
"""A row is unfamiliar beyond `MARGIN` times the distance within which this share of training rows lie."""


class Embedding(nn.Module):
    """Each member's features, side by side: from inputs (n, ...) to (n, networks · h).

    Args:
        networks: One for each member, or one that all members share. Each maps inputs to features (n, h).

    Attributes:
        scale: The centre and the spread of each feature, (2, h), if the networks are frozen.
        typical, radius: The features' mean and spread after training, and the distance that is familiar.

    Examples:
        >>> embedding = Embedding([torch.nn.Flatten()]).resize(6)
        >>> embedding(torch.zeros(5, 2, 3)).shape
        torch.Size([5, 6])
    """

    scale: Tensor
    typical: Tensor
    radius: Tensor

    def __init__(self, networks: Sequence[nn.Module]) -> None:
        super().__init__()
        self.networks = nn.ModuleList(networks)

    @classmethod
    def of(cls, method: Method, first: nn.Module | None = None, **facts: Any) -> Self:
        """The method's own networks, or else one that flattens the inputs for one of our backbones.

        Args:
            first: The first member's network, if it is to be trained itself and not as a copy.
            facts: What a network's constructor may ask for.
        """
        if not method.own_backbone:
            return cls([_Flatten()])
        first = method.backbone.build(**facts) if first is None else first
        if not isinstance(first, nn.Module):
            raise InputError(f"A backbone must be a torch.nn.Module, but {method.backbone.name} is not.")
        networks = [first.requires_grad_(False) if method.frozen else first]
        if _trainable(first):
            networks += [method.backbone.build(**facts) for _ in range(method.members - 1)]
        if method.constraint.spectral_norm is not None:
            networks = [SpectralNormWrapper(each, cap=method.constraint.spectral_norm) for each in networks]
        return cls(networks)

    @property
    def frozen(self) -> bool:
        """Whether training leaves the features as they are, so that a linear start can be fitted to them."""
        return not _trainable(self)

    def resize(self, h: int) -> Self:
        """Make room for `h` features of each network."""
        unit = torch.tensor([[0.0], [1.0]], dtype=torch.float32)
        self.register_buffer("scale", unit.repeat(1, h))
        self.register_buffer("typical", unit.repeat(1, h * len(self.networks)))
        self.register_buffer("radius", torch.tensor(torch.inf, dtype=torch.float32))
        return self

    @torch.no_grad()
    def probe(self, x: Tensor) -> Self:
        """`resize` to the features that some inputs give, which also completes any lazy layers."""
        with evaluation_mode(self):
            widths = [self._features(network, x).shape[1] for network in self.networks]
        return self.resize(widths[0])

    def forward(self, x: Tensor) -> Tensor:
        features = torch.stack([self._features(network, x) for network in self.networks], 1)
        centre, spread = self.scale.to(features.device)
        return ((features - centre) / spread).flatten(1)

    @torch.no_grad()
    def features(self, x: Tensor) -> Tensor:
        """`forward` for prediction: in evaluation mode, in the networks' own precision, and finite."""
        if x.is_floating_point() and not x.isfinite().all():
            raise InputError("The inputs hold NaN or infinite values. Fill them in, or leave those rows out.")
        step = min(INPUTS_AT_ONCE // max(x.shape[1:].numel(), 1), ROWS_AT_ONCE)
        with evaluation_mode(self), full_precision():
            features = torch.cat([self(x[rows]).to(x.device) for rows in chunks(len(x), step)])
        return features.nan_to_num(0).clamp(-MAX_FEATURE, MAX_FEATURE)

    def train(self, mode: bool = True) -> Self:
        """Frozen layers stay in evaluation mode, or else their batch statistics would still change."""
        super().train(mode)
        for layer in self.networks.modules():
            if any(True for _ in layer.parameters()) and not _trainable(layer):
                layer.eval()
        return self

    def standardise(self, features: Tensor) -> Tensor:
        """Fit `scale` to the training rows' features, (n, h), and return them on that scale."""
        centre, spread = features.mean(0), features.std(0, correction=0)
        self.scale = torch.stack([centre, spread.where(spread > 1e-6 * centre.abs(), 1)]).to(self.scale)
        return (features - centre) / self.scale[1].to(features)

    def remember(self, features: Tensor) -> None:
        """Learn where the training rows' features lie."""
        spread = features.std(0, correction=0)
        # A unit that is nearly always off must not make every row that turns it on unfamiliar.
        self.typical = torch.stack([features.mean(0), spread + spread.mean() / 10 + 1e-12]).to(self.typical)
        distances = self._distances(features).sort().values
        self.radius = MARGIN * distances[int(FAMILIAR * len(distances))].to(self.radius)

    def far_outside(self, features: Tensor) -> Tensor:
        """Whether each row's features, (n, networks · h), are unlike those of training: bool, (n,)."""
        return self._distances(features) > self.radius.to(features)

    def _distances(self, features: Tensor) -> Tensor:
        centre, spread = self.typical.to(features)
        return ((features - centre) / spread).norm(dim=1)

    def _place(self, x: Tensor) -> Tensor:
        """Inputs on the networks' device, and in their type unless they are whole numbers such as tokens."""
        default = torch.empty(0, dtype=torch.float32, device=x.device)
        like = next((each for each in self.parameters() if each.is_floating_point()), default)
        return x.to(like) if x.is_floating_point() else x.to(like.device)

    def _features(self, network: nn.Module, x: Tensor) -> Tensor:
        try:
            features = network(self._place(x))
        except (IndexError, RuntimeError, ValueError) as error:
            if self.training or isinstance(error, torch.OutOfMemoryError):
                raise
            raise InputError(
                f"The backbone cannot take a batch of shape {tuple(x.shape)} and type {x.dtype}: {error}"
            ) from error
        expected = self.scale.shape[1] if hasattr(self, "scale") else "features"
        found = tuple(features.shape) if isinstance(features, Tensor) else type(features).__name__
        if not isinstance(features, Tensor) or features.ndim != 2 or len(features) != len(x):
            raise InputError(
                f"A backbone must map inputs of shape {tuple(x.shape)} to one tensor of features, "
                f"({len(x)}, {expected}), but it gave {found}. Flatten or pool its output."
            )
        if expected not in ("features", features.shape[1]):
            raise InputError(
                f"Inputs of shape {tuple(x.shape)} give {features.shape[1]} features, but the model was "
                f"trained on {expected}. Give inputs shaped like those of training."
            )
        return promoted(features)

    def _apply(self, fn: Conversion, recurse: bool = True) -> Self:
        for network in self.networks:
            network._apply(fn)
        return super()._apply(unrounded(fn), recurse=False)


class Readout(Backbone):
    """The output layer on an `Embedding`: each member's outputs are linear in its own `p` features."""

    def __init__(self, p: int, outputs: int, locations: int, members: int = 1) -> None:
        super().__init__(p, outputs, locations, members)
        self.last = BatchedLinear(members, p, outputs)
        # Small, so as to begin near the start, but not zero, or members that are copies would stay alike.
        self.last.weight.data.mul_(0.1)
        self.last.bias.data.zero_()

    def body(self, x: Tensor) -> Tensor:
        return self.last(x)

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.unflatten(-1, (-1, self.slopes.shape[1])).transpose(0, 1))


@contextmanager
def evaluation_mode(module: nn.Module) -> Iterator[None]:
    """Put a module in evaluation mode, and each of its layers back in its own mode afterwards."""
    training = [layer for layer in module.modules() if layer.training]
    try:
        for layer in training:
            layer.training = False
        yield
    finally:
        for layer in training:
            layer.training = True


def input_facts(shape: Sequence[int]) -> dict[str, Any]:
    """What a user's network is told of one row's inputs, if its constructor has these arguments."""
    return {"input_shape": tuple(shape), "in_features": math.prod(shape)}


class _Flatten(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.reshape(len(x), -1).float()


def _trainable(module: nn.Module) -> bool:
    return any(parameter.requires_grad for parameter in module.parameters())
