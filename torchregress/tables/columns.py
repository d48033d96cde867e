"""One column of a table: finding it by name, and reading it as numbers, dates or category labels."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from difflib import get_close_matches

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pandas.api import types

from torchregress._utils.errors import InputError, unknown
from torchregress.tables.spelling import (
    PARSERS,
    SPELLINGS_OF,
    SpellingCounts,
    as_text,
    clean,
    keeping_numbers,
    present,
    readable,
    seconds,
    zone_offsets,
)

UNNAMED = "Unnamed: "

MISSING = ""
"""The label of a missing value."""

FEW_VALUES = 12

_NAMES_LISTED = 10
_REMEDIES = {
    "number": "Correct or empty that cell, or leave the column out.",
    "date": "Write it as 2024-01-31, with any time and zone as 10:00+01:00, or leave the column out.",
    "duration": "Write it as 1:30:00 or as 2 days 1:30:00, empty that cell, or leave the column out.",
}
_CENSORED = (
    "A target that is only known to lie beyond a limit needs two columns, dataset.lower and dataset.upper."
)


def key(name: object) -> str:
    """What is left of a name without its letter case, spaces, underscores and a header's leading #.

    Examples:
        >>> key("# Lot area") == key("lot_area")
        True
    """
    return re.sub(r"[\s_]+", "", unicodedata.normalize("NFKC", str(name)).casefold()).lstrip("#")


def listing(names: Sequence[str]) -> str:
    """The first few names, quoted, for a message."""
    return ", ".join(map(repr, names[:_NAMES_LISTED])) + (", ..." if len(names) > _NAMES_LISTED else "")


def require_unique(names: Iterable[str]) -> None:
    """Refuse a name that several columns have."""
    for name, count in Counter(names).items():
        if count > 1:
            raise InputError(f"{count} columns are named {name!r}. Give each its own name.")


class Header:
    """A table's column names, in which a name finds itself or else its only other spelling."""

    def __init__(self, names: Iterable[str]) -> None:
        self.names = list(names)
        require_unique(self.names)
        self.spellings: dict[str, list[str]] = defaultdict(list)
        for name in self.names:
            self.spellings[key(name)].append(name)

    def __contains__(self, name: object) -> bool:
        return key(name) in self.spellings

    def find(self, name: str, kind: str = "column") -> str:
        matches = self.spellings.get(key(name), [])
        if not matches:
            raise unknown(kind, name, self.names)
        if name not in matches and len(matches) > 1:
            raise InputError(f"{name!r} could be any of the columns {matches}. Spell it as the table does.")
        return name if name in matches else matches[0]

    def require(self, names: list[str]) -> list[str]:
        """The table's spelling of each of the columns that a model needs."""
        if missing := [name for name in names if name not in self]:
            spare = [name for name in self.names if name not in names]
            near = get_close_matches(missing[0], spare, n=1)
            hint = f"Is {near[0]!r} meant to be {missing[0]!r}?" if near else "Add them."
            raise InputError(f"The table is missing columns that the model needs: {listing(missing)}. {hint}")
        found = [self.find(name) for name in names]
        if len(set(found)) < len(set(names)):
            shared = Counter(found).most_common(1)[0][0]
            twins = [name for name, match in zip(names, found, strict=True) if match == shared]
            raise InputError(f"The model needs the columns {twins}, but the table has only {shared!r}.")
        return found


def names_a_code(name: str) -> bool:
    """Whether a column's name suggests that its numbers are labels rather than amounts.

    Examples:
        >>> [names_a_code(name) for name in ("ID", "shop_id", "customerId", "acid", "lines of code")]
        [True, True, True, False, False]
    """
    *words, last = (word.lower() for word in re.split(r"[\W_]+|(?<=[a-z])(?=[A-Z])", name.strip()))
    if words[-1:] == ["of"]:
        return False
    return last in ("id", "pid", "objid", "code", "zip", "zipcode", "postcode") or key(name) == "unnamed:0"


def refuse(bad: np.ndarray, column: pd.Series, fault: str, remedy: str) -> None:
    """Raise at the first bad cell. Rows count from 1, below the header."""
    if bad.any():
        at = int(bad.argmax())
        row = column.index[at] if types.is_integer_dtype(column.index) else at
        cell = column.iloc[at]
        shown = "an empty cell (NaN)" if pd.isna(cell) is True else repr(str(cell)[:60])
        raise InputError(f"Column {column.name!r} has {shown} in row {row + 1}, {fault}. {remedy}")


def is_numeric(dtype: object) -> bool:
    return getattr(dtype, "kind", "O") in "fiub"


def is_empty(column: pd.Series) -> bool:
    """Whether every cell is missing."""
    return bool(column.isna().all()) if is_numeric(column.dtype) else clean(column).null_count == len(column)


def _parse(column: pd.Series, text: pa.Array, kind: str) -> np.ndarray:
    counts = SpellingCounts(kinds={kind, "duration"} if kind == "number" else {kind}).update(text)
    if spelling := counts.settle():
        return PARSERS[spelling](text)
    filled = pc.not_equal(text, "none").fill_null(False).to_numpy(zero_copy_only=False)
    if kind == "number" and readable(text, "duration").sum() > readable(text, kind).sum():
        kind = "duration"
    strays = filled & ~readable(text, kind)
    remedy = _REMEDIES[kind]
    if strays.any() and re.match(r"[<>≤≥]=? ?-?[\d.,]", text[int(strays.argmax())].as_py()):
        remedy = f"{_CENSORED} In a feature, write a number instead."
    refuse(strays, column, f"which is not a {kind}", remedy)
    raise InputError(counts.complaint(column.name))


def as_numbers(column: pd.Series) -> np.ndarray:
    """The column as float64, NaN for a missing value. Durations are in seconds.

    Examples:
        >>> as_numbers(pd.Series(["1,5", "n/a", "1.200,25"])).tolist()
        [1.5, nan, 1200.25]
    """
    cells = keeping_numbers(column)
    if is_numeric(cells.dtype):
        return cells.to_numpy(np.float64, na_value=np.nan)
    if column.dtype.kind == "m":
        return column.dt.total_seconds().to_numpy(np.float64, na_value=np.nan)
    truth = pc.index_in(text := clean(cells), value_set=pc.cast(["false", "true"], text.type))
    if truth.null_count == text.null_count:
        return truth.to_numpy(zero_copy_only=False).astype(np.float64)
    return _parse(column, text, "number")


def as_times(column: pd.Series) -> tuple[np.ndarray, np.ndarray]:
    """Seconds since 1970 on each cell's own clock, and that clock's offset from UTC. NaN if not given."""
    if column.dtype.kind != "M":
        text = clean(column)
        return _parse(column, text, "date"), zone_offsets(text)
    times = pd.DatetimeIndex(column)
    clock = seconds(times.tz_localize(None))
    return clock, np.full(len(clock), np.nan) if times.tz is None else np.round(clock - seconds(times))


def as_dates(column: pd.Series) -> np.ndarray:
    """The column as seconds since 1970, in UTC if it has a zone. NaN for a missing value."""
    clock, offsets = as_times(column)
    if np.nan_to_num(offsets).any():
        fault = "which has no time zone, though other rows have one"
        refuse(np.isnan(offsets) & ~np.isnan(clock), column, fault, "Add it, as in 10:00+01:00.")
    return clock - np.nan_to_num(offsets)


def _label(text: str) -> str:
    # 3, 03 and 3.0 are one label, since a reader picks among them by what else the column holds.
    if whole := re.fullmatch(r"(-?)0*(\d+)(?:[.,]0*)?", text):
        return whole[1] + whole[2]
    return re.sub(r"^(-?\d+),(\d+)$", r"\1.\2", " ".join(text.split())).removesuffix(".")


def _distinct(column: pd.Series) -> tuple[np.ndarray, pd.Series, list[str]]:
    """Each row's index into the column's distinct cells, those as text, and the label of each."""
    cells = as_text(column) if column.dtype == object or isinstance(column.dtype, pd.ArrowDtype) else column
    codes, distinct = pd.factorize(cells, use_na_sentinel=False)
    text = as_text(pd.Series(distinct))
    return codes, text, [MISSING if cell is None else _label(cell) for cell in clean(text).to_pylist()]


def _spellings(text: pd.Series) -> list[str]:
    return [unicodedata.normalize("NFC", " ".join(cell.split())) for cell in text.fillna(MISSING).tolist()]


def as_spellings(column: pd.Series) -> tuple[np.ndarray, list[str], list[str]]:
    """Each row's index into the column's distinct cells, how those are spelled, and the labels they spell."""
    codes, text, labels = _distinct(column)
    return codes, _spellings(text), labels


def as_labels(column: pd.Series, apart: Collection[str] = ()) -> tuple[np.ndarray, list[str]]:
    """Each row's index into the column's sorted labels, which ignore letter case and extra spaces.

    Args:
        apart: Labels each of whose spellings is a label of its own.

    Examples:
        >>> codes, labels = as_labels(pd.Series(["Oslo ", "NA", "OSLO", "Aa", "AA"]), apart=["aa"])
        >>> codes.tolist(), labels
        ([3, 0, 3, 2, 1], ['', 'AA', 'Aa', 'oslo'])
    """
    codes, text, labels = _distinct(column)
    if apart:
        pairs = zip(_spellings(text), labels, strict=True)
        labels = [spelling if label in apart else label for spelling, label in pairs]
    merged, distinct = pd.factorize(np.array(labels, dtype=object), sort=True)
    return merged[codes], distinct.tolist()


def kind_of(column: pd.Series) -> str:
    """Whether a column holds a "number", which may be a duration, a "date" or a "category".

    Numbers or dates with some stray cells are still numbers or dates, so that reading them names the
    stray cell. Only a few values beside a common word, such as 1, 2 and "3+", are categories.
    """
    if column.dtype.kind == "c":
        raise InputError(f"Complex data not supported: split column {column.name!r} into its two parts.")
    if isinstance(column.dtype, pd.CategoricalDtype) or column.dtype.kind == "b":
        return "category"
    if is_numeric(column.dtype) or column.dtype.kind in "mM":
        return "date" if column.dtype.kind == "M" else "number"
    tally = pc.value_counts(present(clean(column)))
    text, counts = tally.field("values"), tally.field("counts").to_numpy()
    for kind in SPELLINGS_OF:
        fits = readable(text, kind)
        strays, total = counts[~fits].sum(), counts.sum()
        many = fits.sum() > FEW_VALUES and fits.mean() >= 0.5
        if many or (strays <= max(1, total // 100) and 2 * strays <= total):
            return "date" if kind == "date" else "number"
    if len(text) > 2 * FEW_VALUES:
        units = pc.replace_substring_regex(text, r"^[+-]?\d[\d.,]* ?(\D{1,8})$", r"\1")
        if pc.count_distinct(units).as_py() == 1:
            return "number"
        # An abbreviation such as CST names several zones. Reading such a cell as a date says what to write.
        if readable(
            pc.replace_substring_regex(text[:FEW_VALUES], r"(:\d\d( ?[ap]m)?) [a-z]{2,4}t$", r"\1"), "date"
        ).all():
            return "date"
    return "category"
