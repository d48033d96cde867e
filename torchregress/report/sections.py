"""The parts of a report that describe a model rather than judge it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Section:
    """A titled card of the page.

    Attributes:
        text: What the reader should know to read it.
        table: A header and its rows, as text.
        plots: What draws each of its figures, when a page is written.
    """

    title: str
    text: str
    table: Sequence[Sequence[str]] = ()
    plots: Sequence[Callable[[], Any]] = ()
