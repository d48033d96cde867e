"""How numbers, dates and durations are spelled in text, and which spelling a whole column uses.

Every parser takes cleaned text and returns floats, NaN where a cell is not in its spelling. Durations are
seconds, and dates are seconds since 1970 in the time zone that they were written in.
"""

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pandas.api.types import infer_dtype

SECONDS_A_DAY = 86400
MISSING_CELLS = ("", "na", "n/a", "n.a.", "#n/a", "<na>", "nan", "nat", "null", "?", "-", "--", "–", "—", ".")
SPELLINGS_OF = {"number": ("point", "comma"), "date": ("day first", "month first"), "duration": ("duration",)}

FIRST_CELLS = 16
"""So many cells rule out most spellings, and spare them the whole column."""

_MISSING_CELLS = pa.array(MISSING_CELLS, pa.large_string())
_NAMED_DAYS = ("%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y", "%d %b %y", "%Y %b %d", "%b %Y", "%B %Y")
_TIMES_OF_DAY = ("%H:%M", "%H:%M:%S", "%H:%M:%S.%f", "%I:%M%p", "%I:%M:%S%p")
_ZONED = (
    r"^(?P<clock>.{6,}[t ]\d[\d:.]*(?: ?[ap]m)?) ?"
    r"(?:z|utc|gmt|(?:utc|gmt)?(?P<sign>[+-])(?P<hours>[01]?\d):?(?P<minutes>[0-5]\d)?)$"
)
_ELAPSED = r"\d+:[0-5]\d:[0-5]\d(\.\d+)?"
_DURATION = rf"^-?(\d+ days?(,? \+?{_ELAPSED})?|{_ELAPSED}|p(\d+d)?t([\d.]+[hms])+)$"
_REAL = ("floating", "integer", "mixed-integer-float", "decimal")

Sizes = tuple[float, float]
"""The least and the greatest absolute value, other than zero."""

NO_SIZES = (np.inf, 0.0)

_OUT_OF_SCALE = 10
"""Two readings of a number differ by a factor of 1000, so this leaves room for new extremes."""

_GROUPED = {r"^-?\d{3}$", r"\.\d\d0$"}
"""950 beside 1.250. Whatever writes decimals either pads them all with zeros or pads none."""


def is_opaque(dtype: pa.DataType) -> bool:
    """Whether Arrow cannot write the type as text: bytes, UUIDs, lists and records."""
    tests = pa.types.is_binary, pa.types.is_large_binary, pa.types.is_fixed_size_binary, pa.types.is_nested
    return isinstance(dtype, pa.BaseExtensionType) or any(test(dtype) for test in tests)


def as_text(cells: pd.Series) -> pd.Series:
    """Cells of any type as text. Bytes that are not text themselves are written in hexadecimal."""
    if isinstance(cells.dtype, pd.ArrowDtype) and is_opaque(cells.dtype.pyarrow_dtype):
        cells = pd.Series(pa.array(cells).to_pylist(), cells.index, object)
    if cells.dtype == object and infer_dtype(cells) == "bytes":
        cells = cells.map(_bytes_as_text, na_action="ignore")
    return cells.astype("str")


def _bytes_as_text(cell: bytes) -> str:
    text = cell.decode(errors="surrogateescape")
    return text if text.isprintable() else cell.hex()


def keeping_numbers(cells: pd.Series) -> pd.Series:
    """A column of objects as floats, or else as text in which its real numbers have only one reading.

    Examples:
        >>> keeping_numbers(pd.Series([1.234, "1.234"])).tolist()
        ['1.2340', '1.234']
    """
    if cells.dtype != object:
        return cells
    if infer_dtype(cells) in _REAL:
        return cells.where(cells.notna(), np.nan).astype(float)
    written = cells.map(lambda cell: isinstance(cell, str | bytes)).astype(bool)
    text = as_text(cells)
    return (
        text
        if written.all()
        else text.where(written, text.str.replace(r"^-?\d+\.\d{3}$", r"\g<0>0", regex=True))
    )


def clean(cells: pd.Series) -> pa.Array:
    """Cells as lower-case text in one Unicode form, without spaces around them, and null where missing."""
    text = pa.array(as_text(cells), pa.large_string(), from_pandas=True)
    if isinstance(text, pa.ChunkedArray):
        text = text.combine_chunks()
    if pc.all(pc.string_is_ascii(text)).as_py() is False:
        # Arrow's own normalisation does not compose accents, so they would differ from typed ones.
        text = pa.array(text.to_pandas().str.normalize("NFKC").str.casefold(), pa.large_string())
        text = pc.utf8_trim_whitespace(text)
    text = pc.ascii_lower(pc.ascii_trim_whitespace(text))
    missing = pc.is_in(text, _MISSING_CELLS)
    return pc.if_else(missing, None, text) if missing.true_count else text


def all_match(text: pa.Array, pattern: str) -> bool:
    """Whether the pattern is found in every cell that is not missing."""
    parts = text[:FIRST_CELLS], text[FIRST_CELLS:]
    return not any(pc.match_substring_regex(part, pattern).false_count for part in parts)


def any_match(text: pa.Array, pattern: str) -> bool:
    """Whether the pattern is found in some cell."""
    return pc.match_substring_regex(text, pattern).true_count > 0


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
    """Seconds since 1970 in UTC, NaN for a missing value."""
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
    text = pc.if_else(dated, text, None)
    cells = pc.ascii_upper(
        pc.coalesce(pc.struct_field(pc.extract_regex(text, _ZONED), "clock"), text)
    ).to_pandas()
    values = _strptime(cells.where(cells.str.match(r"\d{4}[-/.]\d")), ["ISO8601"])
    rest = cells[np.isnan(values)].dropna()
    if len(rest):
        parts = rest.str.extract(r"^(.*?)(?:[ ,T]+(\d{1,2}:\d\d.*))?$")
        day = parts[0].str.replace(r"[-/, ]+|(?<=[A-Z])\. ?|\. ?(?=[A-Z])", " ", regex=True)
        clock = _strptime(parts[1].fillna("0:00").str.replace(" ", ""), _TIMES_OF_DAY) % SECONDS_A_DAY
        values[rest.index] = _strptime(day, days + _NAMED_DAYS) + clock
    return values


def zone_offsets(text: pa.Array) -> np.ndarray:
    """How many seconds each date's clock is ahead of UTC, NaN where it does not say.

    Examples:
        >>> zone_offsets(pa.array(["2024-01-31 10:00-05:30", "2024-01-31t10:00z", "2024-01-31"])).tolist()
        [-19800.0, 0.0, nan]
    """
    _, sign, hours, minutes = pc.extract_regex(text, _ZONED).flatten()
    size = 3600 * _floats(pc.utf8_lpad(hours, 1, "0")) + 60 * _floats(pc.utf8_lpad(minutes, 1, "0"))
    return np.where(pc.equal(sign, "-").fill_null(False).to_numpy(zero_copy_only=False), 0 - size, size)


def _durations(text: pa.Array) -> np.ndarray:
    timed = pc.match_substring_regex(text, _DURATION)
    if not pc.any(timed).as_py():
        return np.full(len(text), np.nan)
    # Python and pandas both count the clock forwards from a negative number of days, but only pandas says so.
    text = pc.replace_substring_regex(pc.if_else(timed, text, None), r"^(-\d+ days?),? (\d)", r"\1 +\2")
    cells = pc.if_else(pc.match_substring(text, "p"), pc.ascii_upper(text), text).to_pandas()
    return pd.to_timedelta(cells, errors="coerce").dt.total_seconds().to_numpy(np.float64, na_value=np.nan)


PARSERS: dict[str, Callable[[pa.Array], np.ndarray]] = {
    "point": partial(_numbers, decimal=".", thousands=","),
    "comma": partial(_numbers, decimal=",", thousands="."),
    "day first": partial(_dates, days=("%d %m %Y", "%d %m %y", "%d.%m.%Y", "%d.%m.%y")),
    "month first": partial(_dates, days=("%m %d %Y", "%m %d %y")),
    "duration": _durations,
}


def present(text: pa.Array) -> pa.Array:
    """The cells that should hold a number or a date. "None" is missing here, though it can be a category."""
    kept = pc.not_equal(text, "none")
    return text if kept.true_count == len(text) else text.filter(kept)


def readable(text: pa.Array, kind: str) -> np.ndarray:
    """Whether each cell is of a kind, in any spelling."""
    found = np.zeros(len(text), bool)
    for spelling in SPELLINGS_OF[kind]:
        if not found.all():
            found |= ~np.isnan(PARSERS[spelling](text))
    return found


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

    kinds: set[str] = field(default_factory=lambda: set(SPELLINGS_OF))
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
        for part in (text[:FIRST_CELLS], text[FIRST_CELLS:]):
            for kind in SPELLINGS_OF:
                if len(part) and kind in self.kinds:
                    self._examine(part, kind)
        return self

    def _examine(self, text: pa.Array, kind: str) -> None:
        alive = [name for name in SPELLINGS_OF[kind] if name in self.spellings]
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
            self.forms |= {form for form in _GROUPED - self.forms if any_match(text, form)}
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
        return next((kind for kind in SPELLINGS_OF if kind in self.kinds), None)

    @property
    def fitting(self) -> list[str]:
        return [name for name in SPELLINGS_OF[self.kind] if name in self.spellings] if self.kind else []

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
        first, second = (self.misfits[spelling] for spelling in SPELLINGS_OF[self.kind])
        return f"Column {name!r} mixes two spellings, as in {first!r} and {second!r}. Write its {remedy}."
