"""What real targets do that a density does not expect: ties, wild values, and limits that nobody declared."""

from dataclasses import replace

import numpy as np
from torch import Tensor

from torchregress.spec import Spec
from torchregress.tables import Rows

ROWS_FOR_LIMITS = 100
"""A limit that n rows have kept to costs at most 1 / (e n) of coverage, on average."""

_ATOM_SHARE, _ATOM_ROWS = 0.05, 10
_WILD_SHARE, _WILD_GAP = 0.01, 100


class Taming:
    """Shows a mixture its training targets with wild values drawn in, and heavy ties spread out.

    Attributes:
        notes: What the user should know of that.
    """

    def __init__(self, spec: Spec, rows: Rows) -> None:
        assert rows.y is not None
        self.generator = np.random.default_rng(spec["seed"])
        self.notes = []
        self.ends: dict[int, tuple[float, float]] = {}
        self.atoms: dict[int, dict[float, float]] = {}
        if not spec["method"]["bend"] or "lower" in rows.extras:
            return
        for j, (name, y) in enumerate(zip(rows.targets, rows.y.T, strict=True)):
            if (wild := _wild(y)).any():
                self.ends[j] = y[~wild].min(), y[~wild].max()
                self.notes.append(
                    f"Target {name!r} is wildly out in {wild.sum()} of the training rows, first in row "
                    f"{rows.features.index[wild].min() + 1}. They train with the nearest ordinary value."
                )
            # The noise would leave a declared range.
            if spec["constraint"].get("low") is None and spec["constraint"].get("high") is None:
                self.atoms[j] = _atoms(y)

    def __call__(self, rows: Rows) -> Rows:
        y = np.array(rows.y)
        for j, ends in self.ends.items():
            y[:, j] = y[:, j].clip(*ends)
        for j, atoms in self.atoms.items():
            for value, gap in atoms.items():
                tied = y[:, j] == value
                y[tied, j] += self.generator.uniform(-gap / 2, gap / 2, tied.sum())
        return replace(rows, y=y)


def _wild(y: np.ndarray) -> np.ndarray:
    """The few values, such as -9999, that lie a hundred times as far out as all others, and rule a mean."""
    distances = np.abs(y - np.median(y))
    farthest = np.sort(distances)[-2 - int(_WILD_SHARE * len(y)) :]
    below_gap = farthest[:-1][(farthest[1:] > _WILD_GAP * farthest[:-1]) & (farthest[:-1] > 0)]
    return distances > below_gap.min(initial=np.inf)


def _atoms(y: np.ndarray) -> dict[float, float]:
    """Each value that many rows share, with its distance to the nearest other.

    A density gains without limit by narrowing on to such a value, and neglects all else to do so. Noise of
    this width stops that, and leaves the mean as it is.
    """
    values, counts = np.unique(y, return_counts=True)
    gaps = np.diff(values, prepend=-np.inf, append=np.inf)
    shared = counts >= max(_ATOM_SHARE * len(y), _ATOM_ROWS)
    return dict(zip(values[shared], np.minimum(gaps[:-1], gaps[1:])[shared], strict=True))


def limits(y: np.ndarray) -> Spec:
    """Whether each target, (n, d), is never negative, and always whole."""
    return {"non_negative": (y >= 0).all(0).tolist(), "whole": (y == y.round()).all(0).tolist()}


def within(kept: Spec, lower: Tensor, upper: Tensor) -> tuple[Tensor, Tensor]:
    """Intervals, (n, d), without the values that `limits` rule out.

    Examples:
        >>> within(limits(np.array([[0.0], [4.0]])), torch.tensor([[-1.3]]), torch.tensor([[2.8]]))
        (tensor([[0.]]), tensor([[2.]]))
    """
    non_negative, whole = (lower.new_tensor(kept[key]).bool() for key in ("non_negative", "whole"))
    rounded = whole & (lower.ceil() <= upper)
    # Adding zero turns the -0.0 of rounding up into 0.0.
    lower, upper = (lower.ceil() + 0).where(rounded, lower), upper.floor().where(rounded, upper)
    return lower.clamp(min=0).where(non_negative, lower), upper.clamp(min=0).where(non_negative, upper)
