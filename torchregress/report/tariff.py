"""What a report says of a model of counts or amounts: how well it ranks the risks, and prices each band."""

from functools import partial
from typing import TYPE_CHECKING

from torch import Tensor

from torchregress import metrics
from torchregress._utils.batches import Batch
from torchregress.metrics.tariff import Bands
from torchregress.report.findings import number
from torchregress.report.sections import Section

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_CURVE_POINTS = 200


def tariff(expected: Tensor, rows: Batch, target: int, name: str) -> tuple[dict[str, Tensor], Section]:
    """The figures and the section of one target, given the rows' expected totals, (n, d)."""
    given = expected[:, target], rows["y"][:, target], rows.get("exposure")
    weights = rows.get("weight")
    bands = metrics.actual_vs_expected(*given, weights=weights)
    figures = {
        "gini": metrics.gini(*given, weights=weights),
        "normalized_gini": metrics.gini(*given, weights=weights, normalized=True),
        "lift": metrics.lift(*given, weights=weights),
    }
    size = "Exposure" if "exposure" in rows else "Rows" if weights is None else "Weight"
    table = [["Band", "Rates up to", size, "Actual", "Expected", "Actual / expected"]]
    table += [
        [str(band + 1), *map(number, totals), f"{ratio:.2f}"]
        for band, (*totals, ratio) in enumerate(zip(*bands, bands.ratio, strict=True))
    ]
    text = (
        f"The test rows are ranked by their predicted rate, and cut into bands of equal {size.lower()}. The "
        f"Gini index is {figures['gini']:.3f}, where a flat rate has 0, and the top band's actual rate is "
        f"{figures['lift']:.2f} times that of all rows."
    )
    curve = metrics.lorenz_curve(*given, weights=weights)
    return figures, Section(f"Actual against expected {name}", text, table, [partial(_plot, bands, *curve)])


def _plot(bands: Bands, across: Tensor, up: Tensor) -> "Figure":
    # Evaluating a model does not pay for matplotlib.
    from torchregress.report.figures import BLUE, GREY, INK, WIDTH, label, panels

    figure, (rates, lorenz) = panels(2, width=WIDTH, height=2.8)
    places = range(1, len(bands.actual) + 1)
    rates.bar(places, (bands.actual / bands.exposure).numpy(), color=BLUE, alpha=0.5, label="actual")
    rates.plot(places, bands.expected / bands.exposure, "o-", color=INK, markersize=3, label="expected")
    rates.set_xticks(places)
    rates.legend(frameon=False, fontsize=8)
    label(rates, "band of the predicted rate", "rate")
    kept = [*range(0, len(across), 1 + len(across) // _CURVE_POINTS), -1]
    lorenz.plot([0, 1], [0, 1], color=GREY, linewidth=1)
    lorenz.plot(across[kept], up[kept], color=BLUE)
    label(lorenz, "proportion of the exposure", "proportion of the actual", "Lorenz curve")
    return figure
