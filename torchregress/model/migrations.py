"""Upgrades of the data in a saved model, from each format version to the next."""

from typing import Any

import torch
from torch import Tensor

from torchregress.model.config import Spec


def upgrade(saved: dict[str, Any]) -> dict[str, Any]:
    """The contents of a model file of any released version, as this release writes them."""
    if saved["version"] < 2:
        upgrade_tables(saved["spec"])
        saved["state"] = {name.replace("units.", "scaler."): value for name, value in saved["state"].items()}
        upgrade_network(saved["state"])
    return saved


def upgrade_network(state: dict[str, Tensor]) -> None:
    """Add the targets' powers and the outputs' limits, in place. Limits need training rows, so are open."""
    for name in [name for name in state if name.endswith("scaler.knee")]:
        state[name.replace("knee", "power")] = torch.zeros_like(state[name])
    gain = state["backbone.gain"]
    state["backbone.limits"] = torch.stack([torch.full_like(gain, end) for end in (-torch.inf, torch.inf)])


_REACH = 1e4
"""In overall standard deviations. No entry among up to 10⁸ can have lain further from their mean."""


def upgrade_posterior(own: dict[str, Any]) -> None:
    """Complete a file's "posterior" entry in place, so that it answers as before."""
    summaries = own["summaries"]
    centre = summaries["centre"] if own["embedded"] else summaries["centre"].expand(own["shape"])
    summaries["low"] = centre - _REACH * summaries["spread"]
    summaries["high"] = centre + _REACH * summaries["spread"]
    own |= {"probe": None, "resemblance": None, "success": None}


def upgrade_tables(spec: Spec) -> None:
    """Add what format 2 remembers of a table, in place, so that new rows are read as before."""
    spec["dataset"].setdefault("missing", None)
    encoder = spec["data"]["encoder"]
    # It took every time for UTC or converted it to that, and any of its numbers may have been a duration.
    encoder["clocks"] = {
        name: {"zone": None, "offsets": [0.0], "strict": False} for name in encoder["cycles"]
    }
    encoder["durations"] = [name for name in encoder["numbers"] if name not in encoder["cycles"]]
    encoder["spellings"] = {}
