"""Conformal calibrators, and recalibration of whole distributions."""

from torchregress._utils.conformal import conformal_rank, rows_needed
from torchregress.calibration.alarm import Alarm, DriftWarning
from torchregress.calibration.base import Calibrator, UnboundedWarning, conformal_quantile
from torchregress.calibration.boxes import CQR, JointBox, SplitConformal
from torchregress.calibration.conformance import check_calibrator
from torchregress.calibration.density import CTI, EllipsoidConformal
from torchregress.calibration.online import ACI, ConformalPID, OnlineConformal
from torchregress.calibration.recalibration import PITRecalibration, VarianceScaling
from torchregress.calibration.shift import DensityRatio, effective_sample_size
from torchregress.calibration.sls import SLSConformal

__all__ = [
    "ACI",
    "CQR",
    "CTI",
    "Alarm",
    "Calibrator",
    "ConformalPID",
    "DensityRatio",
    "DriftWarning",
    "EllipsoidConformal",
    "JointBox",
    "OnlineConformal",
    "PITRecalibration",
    "SLSConformal",
    "SplitConformal",
    "UnboundedWarning",
    "VarianceScaling",
    "check_calibrator",
    "conformal_quantile",
    "conformal_rank",
    "effective_sample_size",
    "rows_needed",
]
