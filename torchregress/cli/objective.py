"""The number that a job returns, for a sweeper to optimise."""

import math
import sys
from collections.abc import Mapping
from typing import Any

from torchregress._utils.errors import InputError, unknown


def objective_name(asked: str | None, metrics: Mapping[str, Any]) -> str:
    """The key of metrics.json that was asked for, or else the one that suits the data."""
    if asked is not None:
        return asked
    # Censoring can leave regions unbounded, whichever the method.
    return "nll" if "coverage_at_least" in metrics else "log_volume"


def objective(asked: str | None, metrics: Mapping[str, Any], direction: str | None = None) -> float:
    """A run's figure. It is never NaN, which would end a search.

    Args:
        direction: "minimize" or "maximize" if a sweeper optimises the figure. One that is infinite or
            undefined counts as the worst.
    """
    name = objective_name(asked, metrics)
    finite = [
        key for key, value in metrics.items() if isinstance(value, int | float) and math.isfinite(value)
    ]
    if name in finite:
        return float(metrics[name])
    if name not in metrics and (asked or direction):
        if not finite:
            raise InputError("A suite has no single figure for a sweeper to optimise. Use the basic sweeper.")
        raise InputError(
            f"The run has finished, but lacks its objective. {unknown('objective', name, finite)}"
        )
    if direction:
        print(f"{name} is not finite, so this job counts as the worst.", file=sys.stderr, flush=True)
    return -math.inf if direction == "maximize" else math.inf
