"""Predicted densities on a grid, as columns of each row and stacked over all rows."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd

from torchregress._utils.errors import InputError
from torchregress.cli.inputs import refuse_overwrite
from torchregress.model import Model
from torchregress.tables import column_names

MOST_COLUMNS = 2001
_SPANNED = 0.99
_FORMATS = (".csv", ".tsv", ".parquet")


def grid_points(settings: Sequence[float], model: Model) -> list[float]:
    """The points that `grid=[first,last,count]` asks for, rounded so that they make tidy column names."""
    if not settings:
        return []
    most = MOST_COLUMNS // len(model.targets)
    first, last, count = settings if len(settings) == 3 else (0, 0, 0)
    if not (-np.inf < first < last < np.inf and count in range(2, most + 1)):
        raise InputError(
            f"grid takes the first point, the last, and from 2 to {most:,} as the number of points, as in "
            f"'grid=[0,1,101]', not {list(settings)}."
        )
    decimals = 6 - int(np.floor(np.log10((last - first) / (count - 1))))
    return [round(point, decimals) + 0.0 for point in np.linspace(first, last, int(count)).tolist()]


class Stack:
    """The mean of the rows' densities, which estimates how their targets are distributed."""

    def __init__(self, model: Model, grid: Sequence[float]) -> None:
        self.grid, self.rows = grid, 0
        self.totals = {target: np.zeros(len(grid)) for target in model.targets}

    def add(self, predictions: pd.DataFrame) -> None:
        """Take in some rows of `prediction_table`."""
        self.rows += len(predictions)
        for target, total in self.totals.items():
            total += (
                predictions[[f"{target}_density{place_name(each)}" for each in self.grid]].to_numpy().sum(0)
            )

    def table(self) -> pd.DataFrame:
        """Each grid point, with each target's density and expected number of rows per unit there."""
        columns = {"grid": np.array(self.grid)}
        for target, total in self.totals.items():
            columns |= {f"{target}_density": total / max(self.rows, 1), f"{target}_rows_per_unit": total}
        return pd.DataFrame(columns)

    def notes(self, path: str | None) -> list[str]:
        """Where the stack was written, and of any target that the grid does not span, how much it misses."""
        lines = [] if path is None else [f"Wrote their stacked density to {path}."]
        for target, total in self.totals.items() if self.grid and self.rows else ():
            inside = np.sum((total[1:] + total[:-1]) * np.diff(self.grid)) / (2 * self.rows)
            if inside < _SPANNED:
                lines.append(f"The grid holds only {inside:.1%} of the probability of {target}. Widen it.")
        return lines


def check_stacked(path: str, stack: Stack, output: str, inputs: list[str]) -> None:
    """Refuse a file for the stacked density, before any work, if it cannot or must not be written."""
    if not stack.grid:
        raise InputError("stacked= adds up the densities on a grid, so it needs one, as in 'grid=[0,1,101]'.")
    if Path(path).resolve() == Path(output).resolve() or Path(path).suffix.lower() not in _FORMATS:
        raise InputError(f"stacked={path} needs a name of its own, which ends in {' or '.join(_FORMATS)}.")
    refuse_overwrite(path, inputs, _holds_a_stack, "stacked")


def place_name(place: float) -> str:
    """A level, a time or a grid point as the end of a column's name."""
    return str(place).removesuffix(".0")


def _holds_a_stack(path: Path) -> bool:
    with suppress(InputError):
        names = column_names(path)
        return names[:1] == ["grid"] and names[-1].endswith("_rows_per_unit")
    return False
