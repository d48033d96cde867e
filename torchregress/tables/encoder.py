"""From a table's features to a network's inputs."""

from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from torchregress._utils.errors import InputError
from torchregress.tables.calendar import CYCLES, cycles_of
from torchregress.tables.categories import (
    MAX_CATEGORIES,
    UNSEEN,
    Categories,
    TargetSample,
    distinct_spellings,
    is_amount,
    nearly_unique,
)
from torchregress.tables.columns import (
    MISSING,
    Header,
    as_labels,
    as_numbers,
    as_spellings,
    is_numeric,
    kind_of,
    listing,
    names_a_code,
    refuse,
)
from torchregress.tables.effects import Effects
from torchregress.tables.numeric import (
    ENVELOPE_COLUMNS,
    SAMPLE_ROWS,
    Envelope,
    Scaler,
    TimeZone,
    many_valued,
)
from torchregress.tables.parsing import Spellings, memory_of, parse_text
from torchregress.tables.rows import Rows
from torchregress.tables.spelling import SECONDS_A_DAY

MAX_FEATURES = 10_000
MAX_OUTPUTS = 20_000


@dataclass
class Encoder:
    """Encodes numbers, dates, booleans and categories, which may be missing, as roughly standard floats.

    The outputs are the numbers and the dates' trends in the table's order, then indicators of missing ones,
    the dates' cycles and the categories. If no column is of use there is one output, always zero.

    Attributes:
        linear: Keep numbers affine and leave out a reference category, so that `coefficients` holds.
        numbers: The columns that go through the scaler. Dates among them are counted in days.
        gapped: Those of them that had missing values in training.
        cycles: The cycles of each column of dates.
        continuous: The indices of the outputs that are numbers with more than two values.
        readings: How each column was read, those left out included.
        envelope: Where the first continuous columns lay together in training.
        spellings: How the training table spelled the numbers and dates of each column, targets included.
        clocks: The time zone of each column of dates.
        durations: The numbers that are durations, in seconds.
        time: The column that orders the rows. It has more cycles, and its trend stops where training ended.
        effects: Those of the columns with many labels, which come last. See `with_effects`.

    Examples:
        >>> table = pd.DataFrame({"area": [50, None, 90, 70], "town": ["Oslo", "oslo ", "Bern", "Bern"]})
        >>> encoder = Encoder.fit(table)
        >>> encoder.names, encoder.transform(table).shape
        (['area', 'area is missing', 'town=bern', 'town=oslo'], (4, 4))
    """

    linear: bool = False
    numbers: list[str] = field(default_factory=list)
    scaler: Scaler = field(default_factory=lambda: Scaler.fit([], False))
    gapped: list[str] = field(default_factory=list)
    cycles: dict[str, list[str]] = field(default_factory=dict)
    categories: dict[str, Categories] = field(default_factory=dict)
    continuous: list[int] = field(default_factory=list)
    readings: dict[str, str] = field(default_factory=dict)
    envelope: Envelope | None = None
    spellings: Spellings = field(default_factory=dict)
    clocks: dict[str, TimeZone] = field(default_factory=dict)
    durations: list[str] = field(default_factory=list)
    time: str | None = None
    effects: dict[str, Effects] = field(default_factory=dict)

    @classmethod
    def fit(
        cls,
        features: pd.DataFrame,
        y: np.ndarray | None = None,
        *,
        linear: bool = False,
        time: str | None = None,
        series: str | None = None,
    ) -> "Encoder":
        """Learn how to encode each column, from the training rows alone.

        Args:
            y: The targets, (n, d). They settle whether two spellings of a label mean different things, and
                whether a column that is named like a code holds amounts.
            time: The column that orders the rows, of dates or of numbers.
            series: The column that names each row's series, whose numbers are labels.
        """
        if not 0 < features.shape[1] <= MAX_FEATURES:
            raise InputError(
                f"There are {features.shape[1]:,} features, but a model takes 1 to {MAX_FEATURES:,}."
            )
        features = features.rename(columns=str)
        kinds = {name: kind_of(features[name]) for name in Header(features.columns).names}
        if series is not None:
            kinds[series] = "category"
        if time is not None and kinds[time] == "category":
            kinds[time] = "date"
        spellings = memory_of(features)
        features, learned = parse_text(
            features, [name for name in kinds if kinds[name] != "category"], spellings
        )
        coded = [
            name
            for name, kind in kinds.items()
            if kind == "number" and name != time and _may_be_codes(features[name])
        ]
        sample = None if y is None else TargetSample(y, lambda rows: _context(features.iloc[rows], coded))
        encoder = cls(linear, spellings=spellings | learned, time=time)
        columns: list[np.ndarray] = []
        for name, kind in kinds.items():
            if name == series and features[name].nunique() > MAX_CATEGORIES:
                encoder.readings[name] = "not used, as it names too many series"
            elif kind == "category" or (name in coded and not is_amount(features[name], sample)):
                encoder.readings[name] = encoder._add_categories(name, features[name], sample)
            elif (values := encoder._add_numbers(name, features[name], kind)) is not None:
                columns.append(values)
        encoder.scaler = Scaler.fit(columns, linear)
        encoder._stop_time(columns)
        encoder.envelope = encoder._fit_envelope(columns)
        for name in np.array(encoder.numbers)[np.isfinite(encoder.scaler.knee)]:
            encoder.readings[name] += ", long tail compressed"
        if encoder.n_outputs > MAX_OUTPUTS:
            raise InputError(
                f"The features and their categories make {encoder.n_outputs:,} inputs, and the limit is "
                f"{MAX_OUTPUTS:,}. Drop the columns with the most categories."
            )
        return encoder

    def _stop_time(self, columns: list[np.ndarray]) -> None:
        """Clip later times to the last of training, since no network or tree knows what lies beyond."""
        if self.time not in self.numbers:
            self.time = None
            return
        j = self.numbers.index(self.time)
        self.scaler.high[j] = self.scaler[[j]].standardise(np.nanmax(columns[j]).reshape(1, 1)).item()

    def _fit_envelope(self, columns: list[np.ndarray]) -> Envelope | None:
        if not (judged := [j for j in self.continuous if self.numbers[j] != self.time][:ENVELOPE_COLUMNS]):
            return None
        n = len(columns[0])
        rows = np.random.default_rng(0).choice(n, min(n, SAMPLE_ROWS), replace=False)
        x = np.column_stack([columns[j][rows] for j in judged])
        return Envelope.fit(self.scaler[judged].standardise(x), judged)

    def _add_numbers(self, name: str, column: pd.Series, kind: str) -> np.ndarray | None:
        """Take a column of numbers or dates on, and return its values. None if it is of no use."""
        zone = TimeZone.fit(column) if kind == "date" else None
        values, local = _values(column, zone)
        seen = values[~np.isnan(values)]
        missing = len(values) - len(seen)
        if not len(seen) or (not missing and np.ptp(seen) <= 1e-15 * np.abs(seen).max()):
            self.readings[name] = f"not used, as it is {'constant' if len(seen) else 'empty'}"
            return None
        if many_valued(seen, 2):
            self.continuous.append(len(self.numbers))
        self.numbers.append(name)
        words = [kind]
        if column.dtype.kind == "m":
            self.durations.append(name)
            words = ["duration in seconds"]
        if zone is not None:
            self.clocks[name] = zone
            self.cycles[name] = cycles_of(local, detailed=name == self.time)
            words = [
                zone.describe(),
                "trend",
                *(f"time of {cycle}" for cycle in self.cycles[name] if "/" not in cycle),
            ]
        if missing:
            self.gapped.append(name)
            words.append(f"gaps in {missing} of {len(values)} rows")
        self.readings[name] = ", ".join(words)
        return values

    def _add_categories(self, name: str, column: pd.Series, sample: TargetSample | None) -> str:
        apart = [] if sample is None else distinct_spellings(column, sample)
        codes, labels = as_labels(column, apart)
        counts = np.bincount(codes)
        if len(labels) < 2:
            return "not used, as it is constant"
        if nearly_unique(counts[int(labels[0] == MISSING) :]):
            return _why_unused(column)
        self.categories[name] = replace(Categories.fit(name, labels, counts, self.linear), apart=apart)
        return self.categories[name].describe()

    @cached_property
    def columns(self) -> list[str]:
        """The columns that `transform` needs."""
        return self.numbers + list(self.categories)

    @cached_property
    def names(self) -> list[str]:
        """The outputs' names. A number's is its column's."""
        names = self.numbers + [f"{name} is missing" for name in self.gapped]
        for name, cycles in self.cycles.items():
            names += [f"{name} {wave}({cycle})" for cycle in cycles for wave in ("sin", "cos")]
        for name, categories in self.categories.items():
            names += categories.names(name)
        for name, effects in self.effects.items():
            names += effects.names(name)
        return names or ["(zero)"]

    @property
    def n_outputs(self) -> int:
        return len(self.names)

    def describe(self) -> list[str]:
        """How each column was read, a line each."""
        return [f"{name}: {reading}" for name, reading in self.readings.items()]

    def _read(self, features: pd.DataFrame) -> tuple[pd.DataFrame, np.ndarray, dict[str, np.ndarray]]:
        """The columns that matter under their training names, the numbers among them, and local times."""
        if features.columns.tolist() != self.columns:
            features = features.rename(columns=str)
            features = features[Header(features.columns).require(self.columns)].set_axis(self.columns, axis=1)
        block = features.iloc[:, : len(self.numbers)] if self.categories else features
        if not self.cycles and all(map(is_numeric, block.dtypes.tolist())):
            x = block.to_numpy(np.float64)
            if not np.isinf(x).any():
                return features, x, {}
        block, _ = parse_text(block, self.numbers, self.spellings)
        for name, dtype in block.dtypes.items():
            if dtype.kind in "mM" and name not in (self.durations if dtype.kind == "m" else self.clocks):
                fault = "but it held another kind of value in training"
                refuse(
                    block[name].notna().to_numpy(), features[name], fault, "Write it as it was written then."
                )
        read = {name: _values(column, self.clocks.get(name)) for name, column in block.items()}
        x = np.column_stack([values for values, _ in read.values()])
        return features, x, {name: read[name][1] for name in self.cycles}

    def _filled(self, x: np.ndarray) -> np.ndarray:
        missing = np.isnan(x)
        return np.where(missing, self.scaler.fill, x) if missing.any() else x

    @cached_property
    def _gapped(self) -> np.ndarray:
        return np.isin(self.numbers, self.gapped)

    def transform(self, features: pd.DataFrame) -> np.ndarray:
        """The network's inputs: float32, (n, n_outputs). Columns are found by name, and others ignored."""
        if not self.columns:
            return np.zeros((len(features), 1), np.float32)
        features, x, local = self._read(features)
        z = self.scaler.standardise(self._filled(x))
        blocks = [self.scaler.clip(z, self.linear), np.isnan(x[:, self._gapped])]
        for name, cycles in self.cycles.items():
            for cycle in cycles:
                angle = 2 * np.pi * (local[name] / CYCLES[cycle] % 1)
                blocks.append(np.nan_to_num(np.column_stack([np.sin(angle), np.cos(angle)])))
        blocks += [categories.transform(features[name]) for name, categories in self.categories.items()]
        blocks += [
            each.transform(features[name], self.categories[name].apart) for name, each in self.effects.items()
        ]
        return np.ascontiguousarray(np.concatenate(blocks, axis=1, dtype=np.float32))

    def times(self, features: pd.DataFrame) -> np.ndarray:
        """Each row's `time`, (n,), in the units of `Rows.time`."""
        assert self.time is not None
        features = features.rename(columns=str)
        given = features[Header(features.columns).require([self.time])].set_axis([self.time], axis=1)
        column = parse_text(given, [self.time], self.spellings)[0][self.time]
        times = self.clocks[self.time].read(column)[0] if self.time in self.clocks else as_numbers(column)
        refuse(
            ~np.isfinite(times), column, "but every row needs its time", "Correct it or leave the row out."
        )
        return times

    def at_the_end(self, encoded: np.ndarray) -> np.ndarray:
        """Encoded rows with the trend of the last time of training. Their calendar stays as it is."""
        assert self.time is not None
        j, encoded = self.numbers.index(self.time), encoded.copy()
        encoded[:, j] = self.scaler.high[j]
        return encoded

    def transform_error(self, features: pd.DataFrame, x_error: pd.DataFrame) -> np.ndarray:
        """Standard deviations of the outputs, to first order, from those of the features in `x_error`."""
        _, x, _ = self._read(features)
        slope = np.where(np.isnan(x), 0, self.scaler.slope(self._filled(x)))
        errors, header = np.zeros((len(x), self.n_outputs), np.float32), Header(self.readings)
        for given, error in x_error.loc[:, x_error.any()].items():
            name = header.find(str(given), "feature")
            if name in self.categories:
                raise InputError(f"Column {name!r} holds categories, so it can have no x_error.")
            if name in self.numbers:
                j = self.numbers.index(name)
                errors[:, j] = error.to_numpy() * slope[:, j]
        return errors

    def unfamiliar(self, features: pd.DataFrame) -> pd.DataFrame:
        """Which cells are unlike training's: booleans, with a column for each of `columns`.

        They are numbers far beyond the training range, new labels, missing values in a column that had none,
        and, among numbers that do not go together, those most responsible. A later `time` is none.
        """
        features, x, _ = self._read(features)
        z = self.scaler.standardise(x)
        far = self.scaler.outside(z) | (np.isnan(x) & ~self._gapped)
        if self.time is not None:
            j = self.numbers.index(self.time)
            far[:, j] &= z[:, j] < self.scaler.low[j]
        if self.envelope is not None:
            ordinary = ~far.any(1)
            far[ordinary] = self.envelope.responsible(z[ordinary])
        unseen = [
            categories.positions(features[name]) == UNSEEN for name, categories in self.categories.items()
        ]
        return pd.DataFrame(np.column_stack([far, *unseen]), features.index, self.columns)

    def far_outside(self, features: pd.DataFrame) -> np.ndarray:
        """Whether each row has a cell that is `unfamiliar`: bool, (n,)."""
        return self.unfamiliar(features).to_numpy(bool).any(1)

    def coefficients(self, slopes: Any, intercepts: Any) -> dict[str, np.ndarray]:
        """A linear model of the outputs, (n_outputs, d) and (d,), in the features' own units.

        Returns:
            "intercept", then each output's name, with coefficients of shape (d,). A date's is for one day.
        """
        if not self.linear:
            raise InputError(
                "Coefficients in the features' own units need a linear encoding: backbone=linear."
            )
        slopes, count = np.array(slopes, dtype=np.float64), len(self.numbers)
        slopes[:count] = (slopes[:count].T / self.scaler.spread).T
        intercept = (
            np.asarray(intercepts, np.float64) - (self.scaler.anchor + self.scaler.centre) @ slopes[:count]
        )
        # An indicator's coefficient is then the whole contribution of its column, as if the value were 0.
        slopes[count : count + len(self.gapped)] += (slopes[:count].T * self.scaler.fill).T[self._gapped]
        names = [f"{name} (feature)" if name == "intercept" else name for name in self.names]
        return {"intercept": intercept, **(dict(zip(names, slopes, strict=True)) if self.columns else {})}

    def state(self) -> dict[str, Any]:
        """Everything learned, as built-in values only."""
        return asdict(self) | {"scaler": {name: value.tolist() for name, value in vars(self.scaler).items()}}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "Encoder":
        scaler = Scaler(**{name: np.array(value, np.float64) for name, value in state["scaler"].items()})
        categories = {name: Categories(**value) for name, value in state["categories"].items()}
        envelope = Envelope(**state["envelope"]) if state.get("envelope") else None
        clocks = {name: TimeZone(**value) for name, value in state["clocks"].items()}
        state = state | {
            "effects": {name: Effects(**value) for name, value in state.get("effects", {}).items()}
        }
        return replace(cls(**state), scaler=scaler, categories=categories, envelope=envelope, clocks=clocks)


def require_distinct_groups(rows: Rows) -> None:
    """Refuse spellings that are one group, as AA and Aa are, if the targets show that they are two.

    A split needs no such check, since rows that are kept together without need leak nothing. A guarantee for
    each group does: it would hold for the two together, and for neither alone.
    """
    if rows.group_as_written is None or rows.y is None:
        return
    column = pd.Series(rows.group_as_written)
    sample = TargetSample(rows.y, lambda positions: _context(rows.features.iloc[positions], []))
    if merged := distinct_spellings(column, sample):
        _, spellings, labels = as_spellings(column)
        twins = sorted({each for each, label in zip(spellings, labels, strict=True) if label == merged[0]})
        raise InputError(
            f"The groups {listing(twins)} would be calibrated as one, since labels ignore letter case and "
            "leading zeros, but their targets differ. Give them names that differ in more than that."
        )


def _may_be_codes(column: pd.Series) -> bool:
    if column.dtype.kind == "m" or not names_a_code(str(column.name)):
        return False
    return not (_values(column, None)[0] % 1 > 0).any()


def _context(features: pd.DataFrame, coded: list[str]) -> np.ndarray:
    """The features that are not in doubt, encoded without the targets' help."""
    plain = features.drop(columns=coded)
    return Encoder.fit(plain).transform(plain) if plain.shape[1] else np.zeros((len(plain), 0))


def _why_unused(column: pd.Series) -> str:
    cells = column.dropna()
    if not isinstance(cells.iloc[0], list | tuple | dict | np.ndarray):
        return "not used, as it is a label that differs in nearly every row"
    if not isinstance(cells.iloc[0], dict) and cells.str.len().nunique() == 1:
        raise InputError(
            f"Column {column.name!r} holds vectors. Give each element a column, or leave it out."
        )
    return "not used, as it holds records, or lists of several lengths"


def _values(column: pd.Series, zone: TimeZone | None) -> tuple[np.ndarray, np.ndarray]:
    """The numbers twice, or else the days since 1970 in UTC and in local time."""
    if zone is not None:
        instants, local = zone.read(column)
        return instants / SECONDS_A_DAY, local / SECONDS_A_DAY
    values = as_numbers(column)
    refuse(np.isinf(values), column, "but a feature must not be infinite", "Correct or empty that cell.")
    return values, values
