"""Which spelling a whole column uses."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from torchregress.tables.spelling import PARSERS, RIVALS, present, readable

Sizes = tuple[float, float]
"""The least and the greatest absolute value, other than zero."""

NO_SIZES = (np.inf, 0.0)

_OUT_OF_SCALE = 10
"""Two readings of a number differ by a factor of 1000, so this leaves room for new extremes."""

_GROUPED = {r"^-?\d{3}$", r"\.\d\d0$"}
"""950 beside 1.250. Whatever writes decimals either pads them all with zeros or pads none."""


@dataclass
class SpellingCounts:
    """The spellings that fit every cell of a column so far.

    Attributes:
        kinds: Those of "number", "date" and "duration" that every cell is, in some spelling or other.
        expected: The sizes of the column's numbers in training.
        spellings: Those that read every cell.
        doubt: A cell that two of the spellings read differently.
        forms: Which of `_GROUPED` the cells have shown, while they are in doubt.
        misfits: For each spelling ruled out, a cell that it cannot read.
        sizes: Those of the numbers, as each spelling reads them.
        count: How many numbers there are, other than zero.
        out_of_scale: How many of them each spelling makes far larger or smaller than expected.
    """

    kinds: set[str] = field(default_factory=lambda: set(RIVALS))
    expected: Sizes = NO_SIZES
    spellings: set[str] = field(default_factory=lambda: set(PARSERS))
    doubt: str | None = None
    forms: set[str] = field(default_factory=set)
    misfits: dict[str, str] = field(default_factory=dict)
    sizes: dict[str, Sizes] = field(default_factory=dict)
    count: int = 0
    out_of_scale: Counter[str] = field(default_factory=Counter)

    def update(self, text: pa.Array) -> "SpellingCounts":
        text = present(text)
        # The first few cells rule out most spellings, and spare them the whole column.
        for part in (text[:16], text[16:]):
            for kind in RIVALS:
                if len(part) and kind in self.kinds:
                    self._examine(part, kind)
        return self

    def _examine(self, text: pa.Array, kind: str) -> None:
        alive = [name for name in RIVALS[kind] if name in self.spellings]
        if kind == "number" and pc.all(pc.ascii_is_decimal(text)).as_py():
            readings = dict.fromkeys(alive, PARSERS["point"](text))
        else:
            readings = {name: PARSERS[name](text) for name in alive}
        for name in alive:
            if np.isnan(readings[name]).any():
                self.spellings.remove(name)
                self.misfits[name] = text[int(np.isnan(readings.pop(name)).argmax())].as_py()
        fitting = list(readings.values())
        if len(fitting) == 2 and (differ := fitting[0] != fitting[1]).any():
            self.doubt = self.doubt or text[int(differ.argmax())].as_py()
        if len(fitting) == 2 and kind == "number":
            self.forms.update(
                form for form in _GROUPED if pc.any(pc.match_substring_regex(text, form)).as_py()
            )
        if fitting and kind == "number":
            self._measure(readings)
        if not fitting and not readable(text, kind).all():
            self.kinds.remove(kind)

    def _measure(self, readings: dict[str, np.ndarray]) -> None:
        low, high = self.expected[0] / _OUT_OF_SCALE, self.expected[1] * _OUT_OF_SCALE
        for name, values in readings.items():
            sizes = np.abs(values[values != 0])
            least, greatest = self.sizes.get(name, NO_SIZES)
            self.sizes[name] = float(sizes.min(initial=least)), float(sizes.max(initial=greatest))
            self.out_of_scale[name] += int(np.sum((sizes < low) | (sizes > high)))
        self.count += len(sizes)

    @property
    def kind(self) -> str | None:
        return next((kind for kind in RIVALS if kind in self.kinds), None)

    @property
    def fitting(self) -> list[str]:
        return [name for name in RIVALS[self.kind] if name in self.spellings] if self.kind else []

    @property
    def in_scale(self) -> list[str]:
        """The spellings that put no number out of scale, if another puts most of them there."""
        if 2 * max(self.out_of_scale.values(), default=0) <= self.count:
            return []
        return [name for name in self.fitting if not self.out_of_scale[name]]

    def favoured(self, *hints: Collection[str | None]) -> str | None:
        """The only spelling that fits, or else the one that is singled out by the earliest hint."""
        for hint in (self.fitting, *hints):
            if len(chosen := [name for name in self.fitting if name in hint]) == 1:
                return chosen[0]
        return None

    def settle(self, *hints: Collection[str | None]) -> str | None:
        """The spelling to read the column in, or None if it has none or is ambiguous."""
        if (favoured := self.favoured(*hints)) or not self.fitting:
            return favoured
        # With nothing to suggest otherwise 1.234 is plain notation, as 1,234 and 01/02/2024 are not.
        plain = self.kind == "number" and "," not in (self.doubt or "") and self.forms != _GROUPED
        return self.fitting[0] if self.doubt is None or plain else None

    def complaint(self, name: object) -> str:
        """Why a column of numbers or dates has no settled spelling."""
        assert self.kind is not None
        if self.kind == "number":
            choice, remedy = "a decimal mark or a thousands separator", "numbers as 1234.5"
        else:
            choice, remedy = "the day or the month first", "dates as 2024-01-31"
        if self.fitting:
            return f"Column {name!r} is ambiguous: {self.doubt!r} could have {choice}. Write its {remedy}."
        first, second = (self.misfits[spelling] for spelling in RIVALS[self.kind])
        return f"Column {name!r} mixes two spellings, as in {first!r} and {second!r}. Write its {remedy}."
