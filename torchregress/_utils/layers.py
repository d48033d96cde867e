"""Small building blocks of networks, and bases for modules that hold fitted state."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, Self

from torch import nn

from torchregress._utils.precision import Conversion, keeping_float64


def perceptron(sizes: Sequence[int], *, zero_output: bool = False) -> nn.Sequential:
    """Linear layers with SiLU between them.

    Args:
        sizes: The widths of the input, of each hidden layer, and of the output.
        zero_output: Whether the last layer starts at zero, so that the network starts by adding nothing.

    Examples:
        >>> import torch
        >>> perceptron([3, 16, 2], zero_output=True)(torch.ones(3)).tolist()
        [0.0, 0.0]
    """
    layers = [layer for pair in pairwise(sizes) for layer in (nn.Linear(*pair), nn.SiLU())][:-1]
    if zero_output:
        for parameter in layers[-1].parameters():
            nn.init.zeros_(parameter)
    return nn.Sequential(*layers)


class Resizable(nn.Module):
    """A module whose buffers take their shapes from the data, so that a fresh instance loads any shape."""

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        for name, buffer in list(self.named_buffers(recurse=False, remove_duplicate=False)):
            if (saved := state_dict.get(prefix + name)) is not None:
                setattr(self, name, buffer.new_empty(saved.shape))
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


class Float64Buffers(nn.Module):
    """A module whose own buffers follow `.to()`, except to half precision.

    They stay on the CPU in place of a device that has no float64.
    """

    def _apply(self, fn: Conversion, recurse: bool = True) -> Self:
        if recurse:
            for child in self.children():
                child._apply(fn)
        return super()._apply(keeping_float64(fn), recurse=False)
