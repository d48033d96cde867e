"""Modules whose buffers take their size from the data."""

from typing import Any

from torch import nn


class Resizable(nn.Module):
    """A module whose saved buffers load into a fresh instance, whatever their size and precision."""

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        for name, buffer in list(self.named_buffers(recurse=False)):
            if (saved := state_dict.get(prefix + name)) is not None:
                setattr(self, name, saved.new_empty(saved.shape, device=buffer.device))
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
