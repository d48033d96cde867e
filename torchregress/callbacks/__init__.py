"""Callbacks for any LightningModule."""

from torchregress.callbacks.conformal import ConformalCalibration
from torchregress.callbacks.monitors import CoverageMonitor, VarianceCollapse

__all__ = ["ConformalCalibration", "CoverageMonitor", "VarianceCollapse"]
