"""Modules whose buffers take their size from the data."""

from typing import Any, Self

from torch import nn

from torchregress._utils.precision import Conversion, keeping_float64


class Resizable(nn.Module):
    """A module whose saved buffers load into a fresh instance, whatever their size and precision.

    They follow `.to()`, except to half precision, and they stay on the CPU if the device has no float64.
    """

    def _apply(self, fn: Conversion, recurse: bool = True) -> Self:
        if recurse:
            for child in self.children():
                child._apply(fn)
        return super()._apply(keeping_float64(fn), recurse=False)

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        for name, buffer in list(self.named_buffers(recurse=False)):
            if (saved := state_dict.get(prefix + name)) is not None:
                setattr(self, name, saved.new_empty(saved.shape, device=buffer.device))
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
