"""What a level of coverage asks of the calibration rows, in exact fractions."""

import math
from collections.abc import Sequence
from fractions import Fraction

from torchregress._utils.errors import InputError


def exact(alpha: float) -> Fraction:
    """The simple fraction that `alpha` stands for, so that 1 - 0.9 is a tenth."""
    if not 0 < alpha < 1:
        raise InputError(
            f"alpha is the proportion of rows missed, so it must lie between 0 and 1, not {alpha}."
        )
    fraction = Fraction(float(alpha)).limit_denominator(10**7)
    return fraction if abs(fraction - alpha) < 1e-15 and 0 < fraction < 1 else Fraction(float(alpha))


def conformal_rank(n: int, alpha: float) -> int:
    """⌈(n + 1)(1 - alpha)⌉, free of rounding error.

    Examples:
        >>> conformal_rank(9, 0.7), conformal_rank(9, 1 - 0.9)
        (3, 9)
    """
    return math.ceil((n + 1) * (1 - exact(alpha)))


def rows_needed(alpha: float) -> int:
    """The fewest calibration rows that give a bounded region: ⌈1 / alpha⌉ - 1.

    Examples:
        >>> rows_needed(1 - 0.9)
        9
    """
    return math.ceil(1 / exact(alpha)) - 1


def require_levels(levels: Sequence[float]) -> None:
    """Raise `InputError` unless there are levels, and all lie strictly between 0 and 1."""
    if not len(levels) or not all(0 < level < 1 for level in levels):
        raise InputError(f"Levels must lie strictly between 0 and 1, not {list(levels)}.")
