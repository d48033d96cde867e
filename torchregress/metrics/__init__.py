"""Metrics as functions of plain tensors."""

from torchregress.metrics.posteriors import (
    c2st,
    sbc_uniformity_pvalue,
    simulation_based_calibration_ranks,
    tarp_coverage,
)

__all__ = ["c2st", "sbc_uniformity_pvalue", "simulation_based_calibration_ranks", "tarp_coverage"]
