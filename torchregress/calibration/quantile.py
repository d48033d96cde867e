"""The one conformal quantile."""

import math

import torch
from torch import Tensor

from torchregress._utils.conformal import conformal_rank, exact
from torchregress._utils.errors import InputError
from torchregress._utils.precision import on_any_device


@on_any_device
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
