"""Reading one column, of any dtype, as numbers, dates or category labels."""

import re

import numpy as np
import pandas as pd
import pyarrow.compute as pc
from pandas.api import types

from torchregress.errors import InputError
from torchregress.tables.spelling import PARSERS, RIVALS, Census, clean, present, readable, seconds

GAP = ""
FEW_VALUES = 12


def refuse(bad: np.ndarray, column: pd.Series, fault: str, cure: str) -> None:
    """Raise at the first bad cell. Rows count from 1, below the header."""
    if bad.any():
        at = int(bad.argmax())
        row = column.index[at] if types.is_integer_dtype(column.index) else at
        cell = column.iloc[at]
        shown = "an empty cell (NaN)" if pd.isna(cell) is True else repr(str(cell)[:60])
        raise InputError(f"Column {column.name!r} has {shown} in row {row + 1}, {fault}. {cure}")


def is_numeric(dtype: object) -> bool:
    return getattr(dtype, "kind", "O") in "fiub"


def is_empty(column: pd.Series) -> bool:
    """Whether every cell is a gap."""
    return bool(column.isna().all()) if is_numeric(column.dtype) else clean(column).null_count == len(column)


def _parse(column: pd.Series, kind: str) -> np.ndarray:
    text = clean(column)
    census = Census(kinds={kind}).update(text)
    if spelling := census.settle():
        return PARSERS[spelling](text)
    filled = pc.not_equal(text, "none").fill_null(False).to_numpy(zero_copy_only=False)
    refuse(filled & ~readable(text, kind), column, f"which is not a {kind}", _CURES[kind])
    raise InputError(census.complaint(column.name))


_CURES = {
    "number": "Correct or empty that cell, or leave the column out.",
    "date": "Write it as 2024-01-31, empty that cell, or leave the column out.",
}


def as_numbers(column: pd.Series) -> np.ndarray:
    """The column as float64, NaN for a gap.

    Examples:
        >>> as_numbers(pd.Series(["1,5", "n/a", "1.200,25"])).tolist()
        [1.5, nan, 1200.25]
    """
    if is_numeric(column.dtype):
        return column.to_numpy(np.float64, na_value=np.nan)
    if column.dtype.kind == "m":
        return column.dt.total_seconds().to_numpy(np.float64, na_value=np.nan)
    truth = pc.index_in(text := clean(column), value_set=pc.cast(["false", "true"], text.type))
    if truth.null_count == text.null_count:
        return truth.to_numpy(zero_copy_only=False).astype(np.float64)
    return _parse(column, "number")


def as_dates(column: pd.Series) -> np.ndarray:
    """The column as seconds since 1970 in UTC, NaN for a gap."""
    return seconds(column) if column.dtype.kind == "M" else _parse(column, "date")


def _label(text: str) -> str:
    # 3, 03 and 3.0 are one label, since a reader picks among them by what else the column holds.
    if whole := re.fullmatch(r"(-?)0*(\d+)(?:[.,]0*)?", text):
        return whole[1] + whole[2]
    return re.sub(r"^(-?\d+),(\d+)$", r"\1.\2", " ".join(text.split())).removesuffix(".")


def as_labels(column: pd.Series) -> tuple[np.ndarray, list[str]]:
    """Each row's index into the column's sorted labels, which ignore letter case and extra spaces.

    Examples:
        >>> codes, labels = as_labels(pd.Series(["Oslo ", "NA", "OSLO"]))
        >>> codes.tolist(), labels
        ([1, 0, 1], ['', 'oslo'])
    """
    cells = column.astype("str") if column.dtype == object else column
    codes, distinct = pd.factorize(cells, use_na_sentinel=False)
    spelled = [GAP if text is None else _label(text) for text in clean(pd.Series(distinct)).to_pylist()]
    merged, labels = pd.factorize(np.array(spelled, dtype=object), sort=True)
    return merged[codes], labels.tolist()


def kind_of(column: pd.Series) -> str:
    """Whether a column holds a "number", a "date" or a "category".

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
    for kind in RIVALS:
        fits = readable(text, kind)
        strays, total = counts[~fits].sum(), counts.sum()
        many = fits.sum() > FEW_VALUES and fits.mean() >= 0.5
        if many or (strays <= max(1, total // 100) and 2 * strays <= total):
            return kind
    if len(text) > 2 * FEW_VALUES:
        units = pc.replace_substring_regex(text, r"^[+-]?\d[\d.,]* ?(\D{1,8})$", r"\1")
        if pc.count_distinct(units).as_py() == 1:
            return "number"
    return "category"
