"""From a table's features to a network's inputs."""

from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from torchregress.errors import InputError
from torchregress.tables.categories import Categories
from torchregress.tables.columns import GAP, as_dates, as_labels, as_numbers, is_numeric, kind_of, refuse
from torchregress.tables.joint import MAX_COLUMNS, Envelope
from torchregress.tables.names import Header, names_a_code
from torchregress.tables.scaling import SAMPLE_ROWS, Scaler, many_valued

MAX_FEATURES = 10_000
MAX_OUTPUTS = 20_000

CYCLES = {"day": 1.0, "week": 7.0, "year": 365.2425}
_SECONDS_A_DAY = 86400


@dataclass
class Encoder:
    """Encodes numbers, dates, booleans and categories, with or without gaps, as roughly standard floats.

    The outputs are the numbers and the dates' trends in the table's order, then indicators of their gaps,
    the dates' cycles and the categories. If no column is of use there is one output, always zero.

    Attributes:
        linear: Keep numbers affine and leave out a reference category, so that `coefficients` holds.
        numbers: The columns that go through the scaler. Dates among them are counted in days.
        gapped: Those of them that had gaps in training.
        cycles: The cycles of each column of dates.
        continuous: The indices of the outputs that are numbers with more than two values.
        readings: How each column was read, those left out included.
        envelope: Where the first continuous columns lay together in training.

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

    @classmethod
    def fit(cls, features: pd.DataFrame, *, linear: bool = False) -> "Encoder":
        """Learn how to encode each column, from the training rows alone."""
        if not 0 < features.shape[1] <= MAX_FEATURES:
            raise InputError(
                f"There are {features.shape[1]:,} features, but a model takes 1 to {MAX_FEATURES:,}."
            )
        features = features.rename(columns=str)
        encoder = cls(linear)
        columns: list[np.ndarray] = []
        for name in Header(features.columns).names:
            if (kind := kind_of(features[name])) == "category" or _codes(features[name], kind):
                encoder.readings[name] = encoder._add_categories(name, features[name])
                continue
            values = _values(features[name], kind == "date")
            encoder.readings[name] = encoder._add_numbers(name, values, kind)
            if len(encoder.numbers) > len(columns):
                columns.append(values)
        encoder.scaler = Scaler.fit(columns, linear)
        encoder.envelope = encoder._fit_envelope(columns)
        for name in np.array(encoder.numbers)[np.isfinite(encoder.scaler.knee)]:
            encoder.readings[name] += ", long tail compressed"
        if encoder.n_outputs > MAX_OUTPUTS:
            raise InputError(
                f"The features and their categories make {encoder.n_outputs:,} inputs, and the limit is "
                f"{MAX_OUTPUTS:,}. Drop the columns with the most categories."
            )
        return encoder

    def _fit_envelope(self, columns: list[np.ndarray]) -> Envelope | None:
        if not (judged := self.continuous[:MAX_COLUMNS]):
            return None
        n = len(columns[0])
        rows = np.random.default_rng(0).choice(n, min(n, SAMPLE_ROWS), replace=False)
        x = np.column_stack([columns[j][rows] for j in judged])
        return Envelope.fit(self.scaler[judged].standardise(x), judged)

    def _add_numbers(self, name: str, values: np.ndarray, kind: str) -> str:
        seen = values[~np.isnan(values)]
        gaps = len(values) - len(seen)
        if not len(seen):
            return "not used, as it is empty"
        if not gaps and np.ptp(seen) <= 1e-15 * np.abs(seen).max():
            return "not used, as it is constant"
        if many_valued(seen, 2):
            self.continuous.append(len(self.numbers))
        self.numbers.append(name)
        words = [kind]
        if kind == "date":
            self.cycles[name] = [cycle for cycle, period in CYCLES.items() if _turns(seen, period)]
            words += ["trend"] + [f"time of {cycle}" for cycle in self.cycles[name]]
        if gaps:
            self.gapped.append(name)
            words.append(f"gaps in {gaps} of {len(values)} rows")
        return ", ".join(words)

    def _add_categories(self, name: str, column: pd.Series) -> str:
        codes, labels = as_labels(column)
        counts = np.bincount(codes)
        if len(labels) < 2:
            return "not used, as it is constant"
        filled = counts[int(labels[0] == GAP) :]
        if len(filled) > max(0.8 * filled.sum(), 4):
            return "not used, as it is a label that differs in nearly every row"
        self.categories[name] = Categories.fit(name, labels, counts, self.linear)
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
        return names or ["(zero)"]

    @property
    def n_outputs(self) -> int:
        return len(self.names)

    def describe(self) -> list[str]:
        """How each column was read, a line each."""
        return [f"{name}: {reading}" for name, reading in self.readings.items()]

    def _read(self, features: pd.DataFrame) -> tuple[pd.DataFrame, np.ndarray]:
        """The columns that matter under their training names, and the numbers among them."""
        if features.columns.tolist() != self.columns:
            features = features.rename(columns=str)
            features = features[Header(features.columns).require(self.columns)].set_axis(self.columns, axis=1)
        block = features.iloc[:, : len(self.numbers)] if self.categories else features
        if not self.cycles and all(map(is_numeric, block.dtypes.tolist())):
            x = block.to_numpy(np.float64)
            if not np.isinf(x).any():
                return features, x
        return features, np.column_stack([_values(block[name], name in self.cycles) for name in self.numbers])

    def _filled(self, x: np.ndarray) -> np.ndarray:
        gaps = np.isnan(x)
        return np.where(gaps, self.scaler.fill, x) if gaps.any() else x

    @cached_property
    def _gapped(self) -> np.ndarray:
        return np.isin(self.numbers, self.gapped)

    def transform(self, features: pd.DataFrame) -> np.ndarray:
        """The network's inputs: float32, (n, n_outputs). Columns are found by name, and others ignored."""
        if not self.columns:
            return np.zeros((len(features), 1), np.float32)
        features, x = self._read(features)
        z = self.scaler.standardise(self._filled(x))
        blocks = [z if self.linear else self.scaler.soften(z), np.isnan(x[:, self._gapped])]
        for name, cycles in self.cycles.items():
            for cycle in cycles:
                angle = 2 * np.pi * (x[:, self.numbers.index(name)] / CYCLES[cycle] % 1)
                blocks.append(np.nan_to_num(np.column_stack([np.sin(angle), np.cos(angle)])))
        blocks += [categories.transform(features[name]) for name, categories in self.categories.items()]
        return np.ascontiguousarray(np.concatenate(blocks, axis=1, dtype=np.float32))

    def transform_error(self, features: pd.DataFrame, x_error: pd.DataFrame) -> np.ndarray:
        """Standard deviations of the outputs, to first order, from those of the features in `x_error`."""
        _, x = self._read(features)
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
        and, among numbers that do not go together, those most responsible.
        """
        features, x = self._read(features)
        z = self.scaler.standardise(x)
        far = self.scaler.outside(z) | (np.isnan(x) & ~self._gapped)
        if self.envelope is not None:
            ordinary = ~far.any(1)
            far[ordinary] = self.envelope.responsible(z[ordinary])
        unseen = [categories.positions(features[name]) == -1 for name, categories in self.categories.items()]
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
        # A gap's coefficient is then the whole contribution of its column, as if the gap were a zero.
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
        return replace(cls(**state), scaler=scaler, categories=categories, envelope=envelope)


def _codes(column: pd.Series, kind: str) -> bool:
    """Whether a column holds ids. Their order means nothing, or only how the table was sorted."""
    return kind == "number" and names_a_code(str(column.name)) and not (as_numbers(column) % 1 > 0).any()


def _values(column: pd.Series, dates: bool) -> np.ndarray:
    values = as_dates(column) / _SECONDS_A_DAY if dates else as_numbers(column)
    refuse(np.isinf(values), column, "but a feature must not be infinite", "Correct or empty that cell.")
    return values


def _turns(days: np.ndarray, period: float) -> bool:
    """Whether the dates go round a cycle, in steps fine enough to see it."""
    distinct = np.unique(days)
    return len(distinct) > 2 and np.ptp(distinct) >= 0.9 * period and np.diff(distinct).min() < 0.6 * period
