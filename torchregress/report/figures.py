"""What the report's plots share: colours, panels and labels that owe nothing to pyplot's global state."""

import base64
import io
import math
import warnings
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

INK, GREY, BLUE, RED = "#1f2937", "#9aa3af", "#2563c9", "#c8372d"
COLOURS = (BLUE, "#d97b06", "#0f8f78", "#8b4bbf", "#c2417a", "#5b6675")
LITERAL: dict[str, Any] = {"parse_math": False, "usetex": False}
"""Text properties under which a user's `$x$` is shown as typed."""
WIDTH, HEIGHT, DOTS = 4.6, 2.7, 400
BAND: dict[str, Any] = {"color": GREY, "alpha": 0.25, "linewidth": 0}


def panels(
    count: int = 1, *, width: float = 3.2, height: float = 2.5, left: float = 0.65
) -> tuple[Figure, list[Axes]]:
    """A figure of `count` axes, three to a row. Each takes `width` by `height` inches with its margins.

    The margins are fixed, since a layout engine would draw everything twice.

    Examples:
        >>> figure, axes = panels(4)
        >>> len(axes)
        4
    """
    across = min(count, 3)
    wide, tall = across * width, math.ceil(count / across) * height
    figure, axes = Figure((wide, tall)), []
    for row, column in (divmod(index, across) for index in range(count)):
        corner = (column * width + left) / wide, 1 - ((row + 1) * height - 0.5) / tall
        axis = figure.add_axes((*corner, (width - left - 0.15) / wide, (height - 0.8) / tall))
        axis.spines[["top", "right"]].set_visible(False)
        axis.spines[["left", "bottom"]].set_color(GREY)
        axis.tick_params(color=GREY, labelcolor=INK, labelsize=8, length=3)
        for scale in (axis.xaxis, axis.yaxis):
            scale.set_major_locator(MaxNLocator(4, steps=[1, 2, 2.5, 5, 10]))
            scale.get_offset_text().set_fontsize(8)
        axes.append(axis)
    return figure, axes


def label(axis: Axes, x: str = "", y: str = "", title: str = "") -> None:
    """Name the axes, with any text shown as typed."""
    axis.set_xlabel(short(x), color=INK, size=9, **LITERAL)
    axis.set_ylabel(short(y, 28), color=INK, size=9, **LITERAL)
    # A fixed height spares matplotlib from measuring every tick to place the title.
    axis.set_title(short(title), color=INK, size=9, y=1, **LITERAL)


def short(text: object, limit: int = 40) -> str:
    """One line of at most `limit` printable characters, which keeps both ends.

    Examples:
        >>> short("a very long name", 9)
        'a ve…name'
    """
    line = "".join(char if char.isprintable() else " " for char in str(text))
    return line if len(line) <= limit else f"{line[: (limit - 1) // 2]}…{line[-((limit - 1) // 2) :]}"


def embed(figure: Figure) -> str:
    """The figure as an SVG data URI, for the `src` of an image, where no script can run."""
    buffer = io.BytesIO()
    with (
        matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "torchregress"}),
        warnings.catch_warnings(),
    ):
        # The browser draws the text, with fonts that matplotlib may lack.
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(buffer, format="svg", metadata={"Date": None, "Creator": None})
    return "data:image/svg+xml;base64," + base64.b64encode(buffer.getvalue()).decode()
