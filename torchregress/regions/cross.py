"""Cross-conformal regions and CV+ boxes: what several folds' models, each with its own scores, agree on."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from torchregress.distributions.law import Law
from torchregress.regions.level_set import POINTS, LevelSet
from torchregress.regions.monte_carlo import Test

_TIE = 1e-5
"""Equal scores may round differently from one batch to the next, and a tie must stay inside."""

Scorer = Callable[[Tensor, slice], Tensor]
"""From targets (..., m, d) of some new rows, and the slice that picks those rows, to scores (..., m)."""


class Fold(NamedTuple):
    """A model that never saw one fold.

    Attributes:
        scorer: Its score function for the new rows.
        scores: Those of the fold's own rows.
    """

    scorer: Scorer
    scores: Tensor


def cv_plus(lower: Tensor, upper: Tensor, votes: int) -> tuple[Tensor, Tensor]:
    """The CV+ box (Barber, Candès, Ramdas and Tibshirani, 2021), which holds all that `votes` boxes hold.

    Args:
        lower, upper: The corners, (boxes, n, d), that each calibration row's score gives each new row, under
            the model that never saw that calibration row.
        votes: ⌊α (boxes + 1)⌋. Only each fold's `votes` largest scores can matter.

    Returns:
        The lower and the upper corner, each (n, d).

    Examples:
        >>> reach = torch.arange(1.0, 20.0).view(19, 1, 1)
        >>> [end.item() for end in cv_plus(-reach, reach, votes=2)]
        [-18.0, 18.0]
    """
    low, high = lower.kthvalue(votes, 0).values, -upper.neg().kthvalue(votes, 0).values
    # With more than half of the votes asked for, the boxes may have nothing in common.
    return low.minimum(high), high.maximum(low)


class CrossConformalSet(LevelSet):
    """{y : Σₖ #{i in fold k : sᵢ ≥ sₖ(y)} ≥ votes} (Vovk, 2015), and the neighbourhood of the row's mode.

    Membership is exact. The set is measured as a `LevelSet` is, from the points of a distribution near it.

    Args:
        law: That distribution, for n rows.
        folds: Each fold's score function sₖ and its scores sᵢ.
        votes: ⌊α (scores + 1)⌋.

    Examples:
        >>> from torchregress.distributions import as_law
        >>> law = as_law(torch.distributions.Normal(torch.zeros(1), 1))
        >>> folds = [Fold(lambda y, rows: y[..., 0].abs(), torch.tensor(s)) for s in ([1.0, 3.0], [2.0, 4.0])]
        >>> [round(end.item(), 3) for end in CrossConformalSet(law, folds, votes=2).bounds()]
        [-3.0, 3.0]
    """

    @torch.no_grad()
    def __init__(self, law: Law, folds: Sequence[Fold], votes: int) -> None:
        heights = torch.cat([part.log_prob(part.points(POINTS)).T for _, part in law.blocks(POINTS)])
        least, most = heights.clamp(min=-1e30).aminmax(dim=1)
        # The level only guides the measuring points. The folds may agree on nothing, so the mode is kept.
        super().__init__(law, least)
        self.top = most - _TIE
        self.folds = [Fold(scorer, scores.double().sort().values + _TIE) for scorer, scores in folds]
        self.votes = votes

    def test(self, part: Law, rows: slice) -> Test:
        return partial(self._holds, rows)

    def _holds(self, rows: slice, y: Tensor, log_p: Tensor) -> Tensor:
        count: Tensor | int = 0
        for scorer, scores in self.folds:
            own = scorer(y, rows).double().nan_to_num(math.inf, math.inf, -math.inf)
            count += len(scores) - torch.searchsorted(scores.to(own.device), own.contiguous())
        return (log_p >= self.top[rows]) | ((log_p > -math.inf) & (count >= self.votes))

    def _dense(self, y: Tensor) -> list[Tensor]:
        blocks = ((rows, y[..., rows, :], part) for rows, part in self.law.blocks(y.shape[:-2].numel()))
        return [self._holds(rows, points, part.log_prob(points)) for rows, points, part in blocks]
