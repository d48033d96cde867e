"""Settling how each column of a table is spelled, from its cells and from what training remembers."""

import json
from collections.abc import Collection, Iterable
from datetime import timedelta, timezone
from typing import TypedDict

import numpy as np
import pandas as pd
import pyarrow.compute as pc

from torchregress._utils.errors import InputError
from torchregress.tables.census import NO_SIZES, SpellingCounts
from torchregress.tables.columns import is_numeric
from torchregress.tables.names import Header, key
from torchregress.tables.spelling import PARSERS, RIVALS, as_text, clean, keeping_numbers, zone_offsets

_ATTRIBUTE = "torchregress.spellings"
_AMOUNTS = ("target", "lower", "upper", "exposure", "x_error", "y_error")
_COLUMNS_NAMED = 10
_WORDS: dict[str | None, str] = {
    "point": "a decimal point",
    "comma": "a decimal comma",
    "day first": "the day first",
    "month first": "the month first",
}


class Habit(TypedDict):
    """How a column of text was read.

    Attributes:
        spelling: None if nothing in the table told the spellings apart.
        least, greatest: The sizes of its numbers.
    """

    spelling: str | None
    least: float
    greatest: float


Memory = dict[str, Habit]


def memory_of(table: pd.DataFrame) -> Memory:
    """How the file that these rows come from was spelled. Empty for a table from elsewhere."""
    return json.loads(table.attrs.get(_ATTRIBUTE, "{}"))


def remembering(table: pd.DataFrame, memory: Memory) -> pd.DataFrame:
    """The same rows, of which `memory_of` gives this."""
    table = table.copy(deep=False)
    # As text, since pandas copies whatever else a table's attrs hold for each column that is taken.
    table.attrs = table.attrs | {_ATTRIBUTE: json.dumps(memory)} if memory else table.attrs
    return table


def respellings(before: Memory, now: Memory) -> list[str]:
    """Notes that name the columns which are read otherwise than in training."""
    spellings = {key(name): habit["spelling"] for name, habit in before.items()}
    changed: dict[str, list[str]] = {}
    for name, habit in now.items():
        if habit["spelling"] in _WORDS and spellings.get(key(name)) not in (None, habit["spelling"]):
            changed.setdefault(_WORDS[habit["spelling"]], []).append(repr(name))
    return [
        f"Unlike in training, these columns are read with {words}: {', '.join(names[:_COLUMNS_NAMED])}"
        + (", ..." if len(names) > _COLUMNS_NAMED else ".")
        for words, names in changed.items()
    ]


class _Column:
    """What one pass learns about a column of text."""

    def __init__(self, habit: Habit | None) -> None:
        self.census = SpellingCounts(
            expected=NO_SIZES if habit is None else (habit["least"], habit["greatest"])
        )
        self.whole, self.gaps, self.inexact, self.dotted = True, False, False, True
        self.offsets = np.zeros(0)

    def update(self, column: pd.Series) -> None:
        if self.census.kind is None:
            return
        self.census.update(text := clean(column))
        self.gaps |= text.null_count > 0
        self.whole = self.whole and pc.all(pc.match_substring_regex(text, r"^-?\d+$"), min_count=0).as_py()
        if self.whole:
            self.inexact |= bool(pc.any(pc.match_substring_regex(text, r"^-?0\d|\d{16}")).as_py())
        if self.census.kind == "date":
            self.offsets = np.union1d(self.offsets, zone_offsets(text.drop_null()))
            self.dotted = (
                self.dotted and pc.all(pc.match_substring_regex(text, r"^\d+\."), min_count=0).as_py()
            )

    def parse(self, cells: pd.Series, spelling: str) -> object:
        values = PARSERS[spelling](text := clean(cells))
        if spelling in RIVALS["number"]:
            return values.astype(int if self.whole and not self.gaps else float)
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


class Survey:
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
        >>> german = Survey([pd.DataFrame({"km": ["1.500.000", "2.000"]})]).memory
        >>> new = pd.DataFrame({"km": ["150.000"]})
        >>> Survey([new], remembered=german).parse(new)["km"].tolist()
        [150000.0]
    """

    def __init__(
        self,
        batches: Iterable[pd.DataFrame],
        verbatim: Collection[str] = (),
        remembered: Memory | None = None,
    ) -> None:
        self._remembered = {key(name): habit for name, habit in (remembered or {}).items()}
        self._columns: dict[str, _Column] = {}
        skipped = set(map(key, verbatim))
        for batch in batches:
            for name, column in batch.items():
                if isinstance(column.dtype, pd.StringDtype) and key(name) not in skipped:
                    if name not in self._columns:
                        self._columns[name] = _Column(self._remembered.get(key(name)))
                    self._columns[name].update(column)
        self._spellings: dict[str, str] = {}
        self.memory: Memory = {}
        self._settle()

    def _settle(self) -> None:
        customs = {habit["spelling"] for habit in self._remembered.values()}
        usual = {
            name: {self._remembered[key(name)]["spelling"]} if key(name) in self._remembered else customs
            for name in self._columns
        }
        proofs = {name: column.census.favoured() for name, column in self._columns.items()}
        proven = set(proofs.values())
        changed = {proof for name, proof in proofs.items() if proof not in usual[name]}
        for name, column in self._columns.items():
            census = column.census
            if census.kind and not census.fitting:
                # Left as text, each batch of it could look sound and be read in its own way.
                raise InputError(census.complaint(name))
            hints = changed, usual[name] & proven, census.in_scale, usual[name], proven
            spelling = census.settle(*hints)
            if spelling is None or (column.whole and column.inexact):
                continue
            if census.kind == "duration" and census.expected != NO_SIZES:
                raise InputError(
                    f"Column {name!r} holds durations, but plain numbers in training. Write it as those."
                )
            self._spellings[name] = spelling
            shown = spelling if census.doubt else census.favoured(*hints)
            # That 31.01.2024 has the day first says nothing of 01/02/2024.
            shown = None if census.kind == "date" and column.dotted else shown
            least, greatest = census.sizes.get(spelling, NO_SIZES)
            self.memory[name] = Habit(spelling=shown, least=least, greatest=greatest)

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
    table: pd.DataFrame, names: Collection[str], remembered: Memory
) -> tuple[pd.DataFrame, Memory]:
    """A table in memory with the text of the named columns parsed, and how that was spelled."""
    dtypes = dict(zip(table.columns, table.dtypes, strict=True))
    unread = [name for name in names if not is_numeric(dtypes[name]) and dtypes[name].kind not in "mM"]
    if not unread:
        return table, {}
    cells = {name: keeping_numbers(table[name].reset_index(drop=True)) for name in unread}
    text = pd.DataFrame(
        {name: part if is_numeric(part.dtype) else as_text(part) for name, part in cells.items()}
    )
    survey, table = Survey([text], remembered=remembered), table.copy(deep=False)
    for name, column in survey.parse(text).items():
        table[name] = column.array
    return table, survey.memory


def parse_outcomes(
    parts: dict[str, pd.DataFrame], remembered: Memory | None = None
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
        if parts[role].columns.has_duplicates:
            Header(parts[role].columns)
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
