"""What a posterior of format 1 did not record of its simulations."""

from typing import Any

_REACH = 1e4
"""In overall standard deviations. No entry among up to 10⁸ can have lain further from their mean."""


def upgrade_posterior(own: dict[str, Any]) -> None:
    """Complete a file's "posterior" entry in place, so that it answers as before."""
    summaries = own["summaries"]
    centre = summaries["centre"] if own["embedded"] else summaries["centre"].expand(own["shape"])
    summaries["low"] = centre - _REACH * summaries["spread"]
    summaries["high"] = centre + _REACH * summaries["spread"]
    own |= {"probe": None, "resemblance": None, "success": None}
