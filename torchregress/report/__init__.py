"""Whether to trust a model: a checklist with verdicts, its plots, and pages that hold them."""

from typing import TYPE_CHECKING

from torchregress._utils.exports import lazy

if TYPE_CHECKING:
    from torchregress.report.checks import checklist
    from torchregress.report.comparison import plot_summary, summarise, write_suite_report
    from torchregress.report.evidence import Evidence
    from torchregress.report.findings import Finding, Verdict
    from torchregress.report.page import report_model, write_report
    from torchregress.report.plots import (
        plot_modes,
        plot_out_of_distribution,
        plot_pit,
        plot_reliability,
        plot_residuals,
        plot_slices,
        plot_spread,
    )
    from torchregress.report.region_plots import plot_regions

__all__ = [
    "Evidence",
    "Finding",
    "Verdict",
    "checklist",
    "plot_modes",
    "plot_out_of_distribution",
    "plot_pit",
    "plot_regions",
    "plot_reliability",
    "plot_residuals",
    "plot_slices",
    "plot_spread",
    "plot_summary",
    "report_model",
    "summarise",
    "write_report",
    "write_suite_report",
]


# Evaluating a model does not pay for matplotlib.
__getattr__ = lazy(
    __name__,
    {
        "checks": ["checklist"],
        "evidence": ["Evidence"],
        "findings": ["Finding", "Verdict"],
        "page": ["report_model", "write_report"],
        "comparison": ["plot_summary", "summarise", "write_suite_report"],
        "region_plots": ["plot_regions"],
        "plots": [
            "plot_modes",
            "plot_out_of_distribution",
            "plot_pit",
            "plot_reliability",
            "plot_residuals",
            "plot_slices",
            "plot_spread",
        ],
    },
)
