"""How numbers and dates are spelled in text, and which spelling a whole column or file uses.

Every parser takes cleaned text and returns floats, NaN where a cell is not in its spelling. Dates are
seconds since 1970 in UTC.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

GAPS = ("", "na", "n/a", "n.a.", "#n/a", "<na>", "nan", "nat", "null", "?", "-", "--", "–", "—", ".")
RIVALS = {"number": ("point", "comma"), "date": ("day first", "month first")}

_NAMED_DAYS = ("%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y", "%d %b %y", "%Y %b %d", "%b %Y", "%B %Y")
_CLOCKS = ("%H:%M", "%H:%M:%S", "%H:%M:%S.%f", "%I:%M%p", "%I:%M:%S%p")


def clean(cells: pd.Series) -> pa.Array:
    """Cells as lower-case text in one Unicode form, without spaces around them, and null for a gap."""
    text = pa.array(cells.astype("str"), pa.large_string(), from_pandas=True)
    if isinstance(text, pa.ChunkedArray):
        text = text.combine_chunks()
    if pc.all(pc.string_is_ascii(text)).as_py() is False:
        # Arrow's own normalisation does not compose accents, so they would differ from typed ones.
        text = pa.array(text.to_pandas().str.normalize("NFKC").str.casefold(), pa.large_string())
        text = pc.utf8_trim_whitespace(text)
    text = pc.ascii_lower(pc.ascii_trim_whitespace(text))
    return pc.if_else(pc.is_in(text, pa.array(GAPS, text.type)), None, text)


def _floats(text: pa.Array) -> np.ndarray:
    return pc.cast(text, pa.float64()).to_numpy(zero_copy_only=False)


def _numbers(text: pa.Array, decimal: str, thousands: str) -> np.ndarray:
    if decimal == ".":
        try:
            return _floats(text)
        except pa.ArrowInvalid:
            pass
    text = pc.replace_substring_regex(pc.replace_substring(text, "−", "-"), r" ?[$€£¥₹] ?", "")
    text = pc.replace_substring_regex(text, r"^\((.*)\)$|^(.*)-$", r"-\1\2")
    whole = rf"(\d+|[1-9]\d{{0,2}}([{thousands} '’]\d{{3}})+)"
    pattern = rf"^[+-]?(({whole}([{decimal}]\d*)?|[{decimal}]\d+)(e[+-]?\d+)?( ?%)?|inf|infinity)$"
    text = pc.if_else(pc.match_substring_regex(text, pattern), text, None)
    text = pc.replace_substring(pc.replace_substring_regex(text, rf"[{thousands} '’]", ""), decimal, ".")
    percent = pc.ends_with(text, "%").fill_null(False).to_numpy(zero_copy_only=False)
    return _floats(pc.utf8_rtrim(text, "%")) / np.where(percent, 100, 1)


def seconds(times: pd.Series | pd.Index) -> np.ndarray:
    """Seconds since 1970 in UTC, NaN for a gap."""
    stamps = pd.DatetimeIndex(pd.to_datetime(times, utc=True)).tz_localize(None).as_unit("us").to_numpy()
    return (stamps - np.datetime64(0, "us")) / np.timedelta64(1, "s")


def _strptime(text: pd.Series, formats: Sequence[str]) -> np.ndarray:
    codes, distinct = pd.factorize(text)
    values = np.full(len(distinct) + 1, np.nan)
    for form in formats:
        if len(left := np.flatnonzero(np.isnan(values[:-1]))):
            values[left] = seconds(pd.to_datetime(distinct[left], format=form, errors="coerce", utc=True))
    return values[codes]


def _dates(text: pa.Array, days: tuple[str, ...]) -> np.ndarray:
    values = np.full(len(text), np.nan)
    dated = pc.match_substring_regex(text, r"^(\d+[-/.]\d+[-/.]\d|\d{4}-\d\d$|[\d ./-]*[a-z]{3,9}[ .,/-]+\d)")
    if not pc.any(dated).as_py():
        return values
    cells = pc.ascii_upper(pc.if_else(dated, text, None)).to_pandas()
    values = _strptime(cells.where(cells.str.match(r"\d{4}[-/.]\d")), ["ISO8601"])
    rest = cells[np.isnan(values)].dropna()
    if len(rest):
        parts = rest.str.extract(r"^(.*?)(?:[ ,T]+(\d{1,2}:\d\d.*))?$")
        day = parts[0].str.replace(r"[-/, ]+|(?<=[A-Z])\. ?|\. ?(?=[A-Z])", " ", regex=True)
        clock = _strptime(parts[1].fillna("0:00").str.replace(" ", ""), _CLOCKS) % 86400
        values[rest.index] = _strptime(day, days + _NAMED_DAYS) + clock
    return values


PARSERS: dict[str, Callable[[pa.Array], np.ndarray]] = {
    "point": partial(_numbers, decimal=".", thousands=","),
    "comma": partial(_numbers, decimal=",", thousands="."),
    "day first": partial(_dates, days=("%d %m %Y", "%d %m %y", "%d.%m.%Y", "%d.%m.%y")),
    "month first": partial(_dates, days=("%m %d %Y", "%m %d %y")),
}


def present(text: pa.Array) -> pa.Array:
    """The cells that should hold a number or a date. "None" is a gap here, though it can be a category."""
    return text.filter(pc.not_equal(text, "none"))


def readable(text: pa.Array, kind: str) -> np.ndarray:
    """Whether each cell is a number, or a date, in any spelling."""
    first, second = RIVALS[kind]
    found = ~np.isnan(PARSERS[first](text))
    return found if found.all() else found | ~np.isnan(PARSERS[second](text))


@dataclass
class Census:
    """The spellings that fit every cell of a column so far.

    Attributes:
        spellings: Those that read every cell.
        kinds: "number" or "date", if every cell is one in some spelling or other.
        doubt: A cell that two of the spellings read differently.
        misfits: For each spelling ruled out, a cell that it cannot read.
    """

    spellings: set[str] = field(default_factory=lambda: set(PARSERS))
    kinds: set[str] = field(default_factory=lambda: set(RIVALS))
    doubt: str | None = None
    misfits: dict[str, str] = field(default_factory=dict)

    def update(self, text: pa.Array) -> "Census":
        text = present(text)
        # The first few cells rule out most spellings, and spare them the whole column.
        for part in (text[:16], text[16:]):
            for kind in RIVALS:
                if len(part) and kind in self.kinds:
                    self._examine(part, kind)
        return self

    def _examine(self, text: pa.Array, kind: str) -> None:
        if kind == "number" and pc.all(pc.ascii_is_decimal(text)).as_py():
            return
        readings = {name: PARSERS[name](text) for name in RIVALS[kind] if name in self.spellings}
        for name, values in readings.items():
            if np.isnan(values).any():
                self.spellings.remove(name)
                self.misfits[name] = text[int(np.isnan(values).argmax())].as_py()
        fitting = [values for name, values in readings.items() if name in self.spellings]
        if len(fitting) == 2 and (differ := fitting[0] != fitting[1]).any():
            self.doubt = self.doubt or text[int(differ.argmax())].as_py()
        if not fitting and not readable(text, kind).all():
            self.kinds.remove(kind)

    @property
    def kind(self) -> str | None:
        return next((kind for kind in RIVALS if kind in self.kinds), None)

    @property
    def fitting(self) -> list[str]:
        return [name for name in RIVALS[self.kind] if name in self.spellings] if self.kind else []

    def settle(self, habits: Collection[str] = ()) -> str | None:
        """The column's spelling, or None. `habits`, those that other columns prove, decide a doubt."""
        fitting = self.fitting
        if len(fitting) < 2 or self.doubt is None:
            return fitting[0] if fitting else None
        if len(usual := [name for name in fitting if name in habits]) == 1:
            return usual[0]
        # With nothing to suggest otherwise 1.234 is plain notation, as 1,234 and 01/02/2024 are not.
        return "point" if self.kind == "number" and "," not in self.doubt else None

    def complaint(self, name: object) -> str:
        """Why a column of numbers or dates has no settled spelling."""
        assert self.kind is not None
        if self.kind == "number":
            choice, cure = "a decimal comma or a thousands separator", "numbers as 1234.5"
        else:
            choice, cure = "the day or the month first", "dates as 2024-01-31"
        if self.fitting:
            return f"Column {name!r} is ambiguous: {self.doubt!r} could have {choice}. Write its {cure}."
        first, second = (self.misfits[spelling] for spelling in RIVALS[self.kind])
        return f"Column {name!r} mixes two spellings, as in {first!r} and {second!r}. Write its {cure}."
