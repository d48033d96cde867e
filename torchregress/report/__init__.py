"""Whether to trust a model: a checklist with verdicts, its plots, and pages that hold them."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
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
    from torchregress.report.regions import plot_regions
    from torchregress.report.suite import plot_summary, summarise, write_suite_report
    from torchregress.report.verdicts import checklist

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


def __getattr__(name: str) -> Any:
    # Lazy, and the lightest module first, so that evaluating a model does not pay for matplotlib.
    if name in __all__:
        for module in ("evidence", "findings", "verdicts", "regions", "plots", "suite", "page"):
            if hasattr(found := import_module(f"{__name__}.{module}"), name):
                return getattr(found, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
