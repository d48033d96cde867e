"""A Parquet file or folder too large for memory: a random sample of its rows, and the rest in batches.

The sample is split as any table is, and gives the encoder, the linear start and the rows that validate,
calibrate and test. The rest only train.
"""

import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pandas as pd

from torchregress._utils.errors import InputError
from torchregress.tables import (
    Dataset,
    Header,
    Layout,
    Roles,
    Rows,
    Split,
    column_names,
    is_parquet,
    locate,
    read_batches,
    read_table,
    sheet_notes,
)

CELLS_IN_MEMORY = 25_000_000
"""By default a file with more cells is streamed."""

_MOST_SAMPLED = 200_000
_CELLS_AT_ONCE = 1_000_000


@dataclass
class Remainder:
    """The rows of a file that are not in its sample.

    Attributes:
        sampled: The positions of the sample's rows in the file.
        example: One row of the file that has its targets.
        scratch: The folder that holds the encoded rows, by default the system's temporary one.
    """

    path: Path
    roles: Roles
    sampled: np.ndarray
    example: pd.DataFrame
    scratch: Path | None = None

    def trainable(self, sample: Rows, split: Split) -> Iterator[tuple[Rows, np.ndarray]]:
        """The rows that may train, and their folds, so that the sample's split holds for the whole file.

        A row is not later than the sample's training rows, or without a time stays with its group. It has
        one of their labels in the split column. It may lack some targets if any of them does.
        """
        fold = np.full(len(sample), -2)
        fold[split.train] = split.fold
        plain = sample[fold == -1] if (fold == -1).any() else sample[split.train]
        whole = sample.group is not None and sample.time is None
        groups = pd.Series(fold).groupby(sample.group).first() if whole else None
        partial = not sample.complete[split.train].all()
        for rows in self._rows():
            folds = np.full(len(rows), -1)
            if groups is not None:
                folds = groups.reindex(rows.group, fill_value=-1).to_numpy()
            allowed = (folds != -2) & (rows.complete | partial)
            if rows.time is not None and plain.time is not None:
                allowed &= rows.time <= plain.time.max()
            if rows.split is not None and plain.split is not None:
                allowed &= pd.Series(rows.split).isin(pd.unique(plain.split)).to_numpy()
            if allowed.any():
                yield rows[allowed], folds[allowed]

    def _rows(self) -> Iterator[Rows]:
        for frame in _frames(self.path, self.roles):
            frame = frame[~_among(frame, self.sampled)]
            # With the example in front, a stretch of the file that has no targets is not an error.
            yield self.roles.select(pd.concat([self.example, frame]))[1:]


def read_rows(
    path: str | os.PathLike[str],
    roles: Roles,
    limit: int | None = None,
    seed: int = 0,
    layout: Layout | None = None,
) -> tuple[Rows, Remainder | None]:
    """All of a table's rows, or a sample and the remainder if it is Parquet of more than `limit` rows."""
    path = Path(path)
    if limit is not None and (type(limit) is not int or limit < 1):
        raise InputError(f"trainer.rows_in_memory must be a whole number of at least 1, not {limit!r}.")
    if not is_parquet(path):
        if limit is not None:
            raise InputError(
                f"Only Parquet is read in batches, so trainer.rows_in_memory has no effect on {path}. "
                "Leave it out, or convert the file to Parquet."
            )
        return read_whole(path, roles, layout), None
    _, names = locate(path, [], layout or Layout(), text=roles.verbatim)
    n, limit = Dataset.open(path).n_rows, limit or CELLS_IN_MEMORY // len(names)
    if n <= limit:
        return read_whole(path, roles), None
    sampled = np.sort(np.random.default_rng(seed).choice(n, min(limit, _MOST_SAMPLED), replace=False))
    pieces = []

    def frames() -> Iterator[pd.DataFrame]:
        for frame in _frames(path, roles):
            pieces.append(frame[_among(frame, sampled)])
            yield frame

    # Only the whole file shows whether a value is a code for a missing one, so no part is judged again.
    suspicions = roles.screen(frames())
    roles, table = replace(roles, missing=roles.missing or []), pd.concat(pieces)
    rows = _selected(table, roles)
    rows.notes += [note for note in suspicions if note not in rows.notes]
    rows.notes.append(
        f"The file's {n:,} rows are read in batches. The rows that validate, calibrate and test come from a "
        f"random {len(sampled):,} of them."
    )
    return rows, Remainder(path, roles, sampled, table.loc[rows.features.index[:1]])


def read_whole(path: str | os.PathLike[str], roles: Roles, layout: Layout | None = None) -> Rows:
    """All of a table's rows, to train on."""
    layout, _ = locate(path, roles.target or roles.lower, layout or Layout(), text=roles.verbatim)
    rows = _selected(read_table(path, text=roles.verbatim, layout=layout), roles)
    rows.notes[:0] = sheet_notes(path, layout, "dataset.sheet")
    return rows


def _selected(table: pd.DataFrame, roles: Roles) -> Rows:
    rows = roles.select(table)
    for name in Header(table.columns).require(roles.target + roles.lower):
        if table[name].dtype.kind == "m":
            rows.notes.append(f"Column {name!r} holds durations, which are predicted in seconds.")
    return rows


def _frames(path: Path, roles: Roles) -> Iterator[pd.DataFrame]:
    width = len(column_names(path, text=roles.verbatim))
    return read_batches(path, max(_CELLS_AT_ONCE // width, 1), text=roles.verbatim)


def _among(frame: pd.DataFrame, sampled: np.ndarray) -> np.ndarray:
    first, last = np.searchsorted(sampled, [frame.index[0], frame.index[-1] + 1])
    return np.isin(frame.index, sampled[first:last])
