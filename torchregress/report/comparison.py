"""Many runs side by side: their means with standard errors, as a table, a plot and a page."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from torchregress._utils.errors import InputError, unknown
from torchregress.report.figures import COLOURS, GREY, INK, LITERAL, embed, label, panels, short
from torchregress.report.findings import number, with_error
from torchregress.report.page import write_page

Runs = Sequence[Mapping[str, Any]]

PLOTTED = 6


def summarise(rows: Runs, keys: Sequence[str], columns: Sequence[str] | None = None) -> pd.DataFrame:
    """The `mean`, `sem` and `count` of each column over rows that share their `keys`, in order of appearance.

    By default the columns are all the numeric ones but `seed`. Missing values are left out.

    Examples:
        >>> summary = summarise([{"method": "a", "rmse": 1.0}, {"method": "a", "rmse": 3.0}], ["method"])
        >>> summary.loc["a", "rmse"].tolist()
        [2.0, 1.0, 2.0]
    """
    if not rows or not keys:
        raise InputError("A comparison needs at least one row of results and one key column.")
    frame = pd.DataFrame(rows)
    if columns is None:
        columns = [name for name in frame.select_dtypes(["number", "bool"]) if name not in (*keys, "seed")]
    for name in (*keys, *columns):
        if name not in frame:
            raise unknown("column", name, frame.columns)
    if not columns:
        raise InputError("The rows hold no numeric column to compare.")
    labels = [pd.Series([str(row.get(key, "")) for row in rows], name=key) for key in keys]
    return frame[list(columns)].astype(float).groupby(labels, sort=False).agg(["mean", "sem", "count"])


def as_text(summary: pd.DataFrame) -> list[list[str]]:
    """The header and the lines of `summarise`: their keys, number of runs, and means ± standard errors."""
    names = summary.columns.unique(0)
    table = [[*summary.index.names, "runs", *names]]
    for labels, (_, line) in zip(summary.index.to_frame().to_numpy(), summary.iterrows(), strict=True):
        cells = [with_error(line[name, "mean"], line[name, "sem"]) for name in names]
        table.append([*labels, number(line[:, "count"].max()), *cells])
    return table


def write_suite_report(
    path: str | os.PathLike[str],
    rows: Runs,
    keys: Sequence[str],
    columns: Sequence[str] | None = None,
    title: str = "Comparison",
    notes: str = "",
) -> None:
    """Write one self-contained page with the table of `summarise` and its plot.

    Args:
        rows: One flat dict for each run.
        keys: The columns that name a line of the table, such as the data set and the method.
        columns: The figures to show, the six to plot first.
        notes: A paragraph of plain text under the title.
    """
    summary = summarise(rows, keys, columns)
    table = as_text(summary)
    plot = embed(plot_summary(summary))
    write_page(path, "suite.html", title=title, notes=notes, rows=table, keys=len(keys), plot=plot)


def plot_summary(summary: pd.DataFrame) -> Figure:
    """A panel for each of the first six columns of `summarise`, with bars of one standard error."""
    names, index = summary.columns.unique(0)[:PLOTTED], summary.index.to_frame()
    figure, axes = panels(len(names), width=2.6, height=1 + 0.19 * len(summary), left=0.15)
    # Only the first panel of each row carries the labels, in a margin added on the left.
    wide, tall = figure.get_size_inches()
    margin = 2.8
    figure.set_size_inches(wide + margin, tall)
    colours = [COLOURS[code % len(COLOURS)] for code in index.iloc[:, 0].factorize()[0]]
    for panel, (axis, name) in enumerate(zip(axes, names, strict=True)):
        left, bottom, width, height = axis.get_position().bounds
        axis.set_position(
            ((left * wide + margin) / (wide + margin), bottom, width * wide / (wide + margin), height)
        )
        mean, error, places = summary[name]["mean"], summary[name]["sem"], range(len(summary))
        axis.hlines(places, 0, 1, color=GREY, alpha=0.25, linewidth=0.6, transform=axis.get_yaxis_transform())
        axis.hlines(places, mean - error, mean + error, colors=colours)
        axis.scatter(mean, places, s=16, c=colours)
        axis.set_ylim(len(summary) - 0.4, -0.6)
        axis.set_yticks([])
        if panel % 3 == 0:
            axis.set_yticks(
                places, [short(" · ".join(row), 44) for row in index.to_numpy()], color=INK, **LITERAL
            )
        label(axis, title=name)
    return figure
