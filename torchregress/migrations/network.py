"""The weights of a model of format 1."""

import torch
from torch import Tensor


def upgrade_network(state: dict[str, Tensor]) -> None:
    """Add the targets' powers and the outputs' limits, in place. Limits need training rows, so are open."""
    for name in [name for name in state if name.endswith("units.knee")]:
        state[name.replace("knee", "power")] = torch.zeros_like(state[name])
    gain = state["backbone.gain"]
    state["backbone.limits"] = torch.stack([torch.full_like(gain, end) for end in (-torch.inf, torch.inf)])
