"""Networks from encoded features to a loss's outputs, with an ensemble's members on the first axis."""

from torchregress.backbones.base import Backbone, BatchedLinear, Linear
from torchregress.backbones.mlp import MLP

__all__ = ["MLP", "Backbone", "BatchedLinear", "Linear"]
