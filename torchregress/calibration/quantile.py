"""The one conformal quantile."""

import math
from fractions import Fraction

import torch
from torch import Tensor

from torchregress.errors import InputError


def exact(alpha: float) -> Fraction:
    """The simple fraction that `alpha` stands for, so that 1 - 0.9 is a tenth."""
    if not 0 < alpha < 1:
        raise InputError(f"alpha is the share of rows missed, so it must lie between 0 and 1, not {alpha}.")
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


def conformal_quantile(
    scores: Tensor, alpha: float, weights: Tensor | None = None, new_weights: Tensor | None = None
) -> Tensor:
    """The score of rank ⌈(n + 1)(1 - alpha)⌉, or +∞ if there is none.

    With weights it is the 1 - alpha quantile of Σ wᵢ δ(sᵢ) + w δ(+∞), normalised, for a new row's weight w.

    Args:
        scores: Shape (n,), in any order.
        weights: Covariate-shift weights of those rows, (n,).
        new_weights: The weights of the rows to predict, (m,).

    Returns:
        A scalar, or (m,) with weights.

    Examples:
        >>> conformal_quantile(torch.arange(1.0, 20.0), 0.1), conformal_quantile(torch.ones(8), 0.1)
        (tensor(18.), tensor(inf))
    """
    if scores.ndim != 1:
        raise InputError(f"Scores must have shape (n,), not {tuple(scores.shape)}.")
    if (weights is None) != (new_weights is None):
        raise InputError("Shift weights are needed both for the calibration rows and for the new rows.")
    rank = conformal_rank(len(scores), alpha)
    padded = torch.cat([scores, scores.new_full((1,), math.inf)])
    if weights is None or new_weights is None:
        return padded.kthvalue(rank).values
    padded, order = padded.sort(stable=True)
    mass = weights.double()[order[:-1]].cumsum(0)
    # The slack absorbs the rounding of the sum, so that equal weights give the exact rank.
    wanted = (mass[-1:].sum() + new_weights.double()) * (float(1 - exact(alpha)) * (1 - 1e-12))
    return padded[torch.searchsorted(mass, wanted)]
