"""Metrics as functions of tensors, distributions and regions, and as torchmetrics classes."""

from typing import TYPE_CHECKING

from torchregress._utils.exports import lazy
from torchregress.metrics.calibration import calibration_curve, calibration_error, pit
from torchregress.metrics.conditional import (
    coverage_by_group,
    coverage_by_size,
    error_by_frequency,
    worst_slab_coverage,
)
from torchregress.metrics.coverage import (
    binomial_interval,
    censored_coverage,
    coverage_range,
    interval_width,
    joint_coverage,
    log_volume,
    marginal_coverage,
)
from torchregress.metrics.errors import bias, nmad, outlier_rate
from torchregress.metrics.posteriors import (
    c2st,
    sbc_uniformity_pvalue,
    simulation_based_calibration_ranks,
    tarp_coverage,
    typicality_pvalue,
)
from torchregress.metrics.scores import (
    cde_loss,
    censored_nll,
    crps,
    energy_score,
    interval_score,
    nll,
    pinball_score,
    rmse,
)
from torchregress.metrics.survival import brier_score, concordance, integrated_brier_score, kaplan_meier
from torchregress.metrics.tariff import actual_vs_expected, gini, lift, lorenz_curve

if TYPE_CHECKING:
    from torchregress.metrics.modules import (
        CRPS,
        NLL,
        RMSE,
        CalibrationError,
        CDELoss,
        CensoredCoverage,
        CensoredNLL,
        CoverageByGroup,
        CoverageBySize,
        EnergyScore,
        ErrorByFrequency,
        Gini,
        IntervalScore,
        IntervalWidth,
        JointCoverage,
        Lift,
        LogVolume,
        MarginalCoverage,
        PinballScore,
        PITHistogram,
        WorstSlabCoverage,
    )

__all__ = [
    "CRPS",
    "NLL",
    "RMSE",
    "CDELoss",
    "CalibrationError",
    "CensoredCoverage",
    "CensoredNLL",
    "CoverageByGroup",
    "CoverageBySize",
    "EnergyScore",
    "ErrorByFrequency",
    "Gini",
    "IntervalScore",
    "IntervalWidth",
    "JointCoverage",
    "Lift",
    "LogVolume",
    "MarginalCoverage",
    "PITHistogram",
    "PinballScore",
    "WorstSlabCoverage",
    "actual_vs_expected",
    "bias",
    "binomial_interval",
    "brier_score",
    "c2st",
    "calibration_curve",
    "calibration_error",
    "cde_loss",
    "censored_coverage",
    "censored_nll",
    "concordance",
    "coverage_by_group",
    "coverage_by_size",
    "coverage_range",
    "crps",
    "energy_score",
    "error_by_frequency",
    "gini",
    "integrated_brier_score",
    "interval_score",
    "interval_width",
    "joint_coverage",
    "kaplan_meier",
    "lift",
    "log_volume",
    "lorenz_curve",
    "marginal_coverage",
    "nll",
    "nmad",
    "outlier_rate",
    "pinball_score",
    "pit",
    "rmse",
    "sbc_uniformity_pvalue",
    "simulation_based_calibration_ranks",
    "tarp_coverage",
    "typicality_pvalue",
    "worst_slab_coverage",
]

# Only the classes are lazy, so that the functions do not pay for importing torchmetrics.
__getattr__ = lazy(__name__, {"modules": __all__})
