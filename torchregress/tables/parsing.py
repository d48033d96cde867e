"""Parsing a table's text, with each column's spelling settled by all the columns and by training's."""

import json
from collections.abc import Collection, Iterable
from datetime import timedelta, timezone
from typing import TypedDict

import numpy as np
import pandas as pd

from torchregress._utils.errors import InputError
from torchregress.tables.columns import is_numeric, key, listing, require_unique
from torchregress.tables.spelling import (
    NO_SIZES,
    PARSERS,
    SPELLINGS_OF,
    SpellingCounts,
    all_match,
    any_match,
    as_text,
    clean,
    keeping_numbers,
    zone_offsets,
)

_ATTRIBUTE = "torchregress.spellings"
_AMOUNTS = ("target", "lower", "upper", "exposure", "entry", "x_error", "y_error")
_WORDS: dict[str | None, str] = {
    "point": "a decimal point",
    "comma": "a decimal comma",
    "day first": "the day first",
    "month first": "the month first",
}


class ColumnSpelling(TypedDict):
    """How a column of text was read.

    Attributes:
        spelling: None if nothing in the table told the spellings apart.
        least, greatest: The sizes of its numbers.
    """

    spelling: str | None
    least: float
    greatest: float


Spellings = dict[str, ColumnSpelling]
"""How a table was read, by column."""


def memory_of(table: pd.DataFrame) -> Spellings:
    """How the file that these rows come from was spelled. Empty for a table from elsewhere."""
    return json.loads(table.attrs.get(_ATTRIBUTE, "{}"))


def remembering(table: pd.DataFrame, memory: Spellings) -> pd.DataFrame:
    """The same rows, of which `memory_of` gives this."""
    table = table.copy(deep=False)
    # As text, since pandas copies whatever else a table's attrs hold for each column that is taken.
    table.attrs = table.attrs | {_ATTRIBUTE: json.dumps(memory)} if memory else table.attrs
    return table


def respellings(before: Spellings, now: Spellings) -> list[str]:
    """Notes that name the columns which are read otherwise than in training."""
    spellings = {key(name): known["spelling"] for name, known in before.items()}
    changed: dict[str, list[str]] = {}
    for name, known in now.items():
        if known["spelling"] in _WORDS and spellings.get(key(name)) not in (None, known["spelling"]):
            changed.setdefault(_WORDS[known["spelling"]], []).append(name)
    return [
        f"Unlike in training, these columns are read with {words}: {listing(names).removesuffix('.')}."
        for words, names in changed.items()
    ]


class _Column:
    """What one pass learns about a column of text.

    Attributes:
        whole: Whether every cell is a whole number.
        incomplete: Whether any is missing.
        inexact: Whether a float would lose something of a whole number: leading zeros, or digits.
        dotted: Whether every date is written as 31.01.2024 is.
        offsets: The dates' distinct offsets from UTC.
    """

    def __init__(self, known: ColumnSpelling | None) -> None:
        self.counts = SpellingCounts(
            expected=NO_SIZES if known is None else (known["least"], known["greatest"])
        )
        self.whole, self.incomplete, self.inexact, self.dotted = True, False, False, True
        self.offsets = np.zeros(0)

    def update(self, column: pd.Series) -> None:
        if self.counts.kind is None:
            return
        self.counts.update(text := clean(column))
        self.incomplete |= text.null_count > 0
        self.whole = self.whole and all_match(text, r"^-?\d+$")
        self.inexact = self.inexact or (self.whole and any_match(text, r"^-?0\d|\d{16}"))
        if self.counts.kind == "date":
            self.offsets = np.union1d(self.offsets, zone_offsets(text.drop_null()))
            self.dotted = self.dotted and all_match(text, r"^\d+\.")

    def parse(self, cells: pd.Series, spelling: str) -> object:
        values = PARSERS[spelling](text := clean(cells))
        if spelling in SPELLINGS_OF["number"]:
            return values.astype(int if self.whole and not self.incomplete else float)
        if spelling == "duration":
            return np.round(values * 1e6).astype("timedelta64[us]")
        times = pd.Series(np.round(values * 1e6).astype("datetime64[us]"), cells.index)
        if np.isnan(self.offsets).all():
            return times
        if len(self.offsets) == 1:
            return times.dt.tz_localize(_zone(self.offsets[0]))
        # No type holds several offsets, and local time needs them.
        names = {offset: _zone(offset).tzname(None) for offset in self.offsets if not np.isnan(offset)}
        zones = pd.Series(zone_offsets(text), cells.index).map(names).fillna("")
        return pd.Series(np.datetime_as_string(times.to_numpy()), cells.index).where(times.notna()) + zones


def _zone(offset: float) -> timezone:
    return timezone(timedelta(seconds=offset))


class TableParser:
    """The spelling of each column of text, from one pass over a table.

    Where a column's own cells can be read in two ways, the first of these decides:

    1. other columns that are plainly spelled otherwise than in training, or than nothing if there was none;
    2. other columns that are plainly spelled as this one was in training;
    3. one reading putting most numbers out of the scale of training's, and the other none;
    4. its spelling in training.

    Args:
        verbatim: Columns to leave as they are written.
        remembered: How the training table was spelled.

    Attributes:
        memory: How this table is spelled.

    Examples:
        >>> german = TableParser([pd.DataFrame({"km": ["1.500.000", "2.000"]})]).memory
        >>> new = pd.DataFrame({"km": ["150.000"]})
        >>> TableParser([new], remembered=german).parse(new)["km"].tolist()
        [150000.0]
    """

    def __init__(
        self,
        batches: Iterable[pd.DataFrame],
        verbatim: Collection[str] = (),
        remembered: Spellings | None = None,
    ) -> None:
        self._remembered = {key(name): known for name, known in (remembered or {}).items()}
        self._columns: dict[str, _Column] = {}
        skipped = set(map(key, verbatim))
        for batch in batches:
            for name, column in batch.items():
                if isinstance(column.dtype, pd.StringDtype) and key(name) not in skipped:
                    if name not in self._columns:
                        self._columns[name] = _Column(self._remembered.get(key(name)))
                    self._columns[name].update(column)
        self._spellings: dict[str, str] = {}
        self.memory: Spellings = {}
        self._settle()

    def _settle(self) -> None:
        customs = {known["spelling"] for known in self._remembered.values()}
        usual = {
            name: {self._remembered[key(name)]["spelling"]} if key(name) in self._remembered else customs
            for name in self._columns
        }
        proofs = {name: column.counts.favoured() for name, column in self._columns.items()}
        proven = set(proofs.values())
        changed = {proof for name, proof in proofs.items() if proof not in usual[name]}
        for name, column in self._columns.items():
            counts = column.counts
            if counts.kind and not counts.fitting:
                # Left as text, each batch of it could look sound and be read in its own way.
                raise InputError(counts.complaint(name))
            hints = changed, usual[name] & proven, counts.in_scale, usual[name], proven
            spelling = counts.settle(*hints)
            if spelling is None or (column.whole and column.inexact):
                continue
            if counts.kind == "duration" and counts.expected != NO_SIZES:
                raise InputError(
                    f"Column {name!r} holds durations, but plain numbers in training. Write it as those."
                )
            self._spellings[name] = spelling
            shown = spelling if counts.doubt else counts.favoured(*hints)
            # That 31.01.2024 has the day first says nothing of 01/02/2024.
            shown = None if counts.kind == "date" and column.dotted else shown
            least, greatest = counts.sizes.get(spelling, NO_SIZES)
            self.memory[name] = ColumnSpelling(spelling=shown, least=least, greatest=greatest)

    def parse(self, batch: pd.DataFrame) -> pd.DataFrame:
        """Rows of the table, with numbers, dates and durations for their text. See also `memory_of`."""
        columns = {
            name: self._columns[name].parse(cells, self._spellings[name])
            if name in self._spellings
            else cells
            for name, cells in batch.items()
        }
        return remembering(pd.DataFrame(columns, index=batch.index), self.memory)


def parse_text(
    table: pd.DataFrame, names: Collection[str], remembered: Spellings
) -> tuple[pd.DataFrame, Spellings]:
    """A table in memory with the text of the named columns parsed, and how that was spelled."""
    dtypes = dict(zip(table.columns, table.dtypes, strict=True))
    unread = [name for name in names if not is_numeric(dtypes[name]) and dtypes[name].kind not in "mM"]
    if not unread:
        return table, {}
    cells = {name: keeping_numbers(table[name].reset_index(drop=True)) for name in unread}
    text = pd.DataFrame(
        {name: part if is_numeric(part.dtype) else as_text(part) for name, part in cells.items()}
    )
    parser, table = TableParser([text], remembered=remembered), table.copy(deep=False)
    for name, column in parser.parse(text).items():
        table[name] = column.array
    return table, parser.memory


def parse_outcomes(
    parts: dict[str, pd.DataFrame], remembered: Spellings | None = None
) -> dict[str, pd.DataFrame]:
    """Columns by role, with the text of targets and other amounts parsed as a file's would be.

    Args:
        remembered: How the training rows were spelled. If these are the training rows, leave it out, and
            their features carry it to the encoder.
    """
    features = parts["features"]
    amounts = [role for role in _AMOUNTS if role in parts]
    roles = ["features", *amounts] if remembered is None else amounts
    for role in roles:
        require_unique(parts[role].columns)
    unread = {(role, name): parts[role][name] for role in roles for name in _unread(parts[role])}
    # A target that is named like a feature leaves the name to the feature.
    names = {
        (role, name): name if role == "features" or name not in features else f"{name} ({role})"
        for role, name in unread
    }
    if not unread:
        return parts
    known = memory_of(features) if remembered is None else remembered
    table = pd.DataFrame({names[source]: cells.array for source, cells in unread.items()})
    table, memory = parse_text(table, list(table), known)
    parsed = {role: parts[role].copy(deep=False) for role in amounts}
    for role, name in unread:
        if role in parsed:
            parsed[role][name] = table[names[role, name]].array
    return parts | parsed | {"features": remembering(features, known | memory)}


def _unread(table: pd.DataFrame) -> list[str]:
    """The columns that may hold text."""
    return [
        name
        for name, dtype in table.dtypes.items()
        if dtype.kind in "OU" and not isinstance(dtype, pd.CategoricalDtype)
    ]
