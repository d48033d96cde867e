"""Rows that lack some of their targets: the stand-ins that a fit starts from, and what the user is told."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torchregress._utils.batches import Batch
from torchregress._utils.linalg import ridge

_BY_TARGET = frozenset({"y", "lower", "upper", "y_error"})
_ROWS_FOR_A_FIT, _DONORS = 2000, 5

ASSUMPTION = (
    "Only rows that have all the targets can calibrate. So the coverage holds for rows like those, and for "
    "every row if targets are missing completely at random."
)


def imputed(rows: Batch) -> Batch:
    """The rows with a stand-in for each missing target, and the mask `observed`, if any is missing.

    By predictive mean matching, each is the value of another row that a line in `x`, (n, p), and in the other
    targets predicts alike. So the stand-ins keep the target's support, shape and correlations, which a scale
    and a start need. No loss reads them.

    Examples:
        >>> y = torch.tensor([[1.0, 5.0], [2.0, torch.nan], [3.0, 5.0]])
        >>> imputed({"x": torch.zeros(3, 1), "y": y})["y"][1].tolist()
        [2.0, 5.0]
    """
    observed = ~rows["y"].isnan()
    if observed.all():
        return rows
    generator = torch.Generator().manual_seed(0)
    ranks = torch.stack([_centred_ranks(column) for column in rows["y"].T], 1)
    donors = torch.arange(len(ranks))[:, None].repeat(1, ranks.shape[1])
    for j in (~observed).any(0).nonzero()[:, 0].tolist():
        predictors = torch.cat([rows["x"].float(), ranks[:, :j], ranks[:, j + 1 :]], 1)
        donors[~observed[:, j], j] = _matches(predictors, ranks[:, j], observed[:, j], generator)
        ranks[:, j] = ranks[donors[:, j], j]
    filled = {name: rows[name].gather(0, donors) for name in rows.keys() & _BY_TARGET}
    return rows | filled | {"observed": observed}


def with_placeholders(batch: Batch, y: Tensor) -> Batch:
    """Rows in training units, with the mask `observed` and finite values where their `y` was missing.

    The number 1 lies in the support of every loss, so that the terms which are masked have finite gradients.
    """
    if y.shape[1] == 1 or (observed := ~y.isnan()).all():
        return batch
    filled = {name: batch[name].where(observed, 1) for name in batch.keys() & _BY_TARGET}
    return batch | filled | {"observed": observed.float()}


def describe(rows: Batch, targets: Sequence[str]) -> list[str]:
    """Notes on the targets that some training rows lack."""
    if "observed" not in rows:
        return []
    missing = (1 - rows["observed"].mean(0)).tolist()
    listed = ", ".join(f"{name!r} in {100 * p:.3g}%" for name, p in zip(targets, missing, strict=True) if p)
    return [f"Rows train on the targets that they have. Missing: {listed} of them.", ASSUMPTION]


def _centred_ranks(values: Tensor) -> Tensor:
    """Of about unit variance, and 0 for a missing value. Ranks keep a long tail from ruling a line."""
    known = values[~values.isnan()].sort().values
    ends = (torch.searchsorted(known, values.contiguous(), right=right) for right in (False, True))
    return (3**0.5 * (sum(ends) / len(known) - 1)).masked_fill(values.isnan(), 0)  # type: ignore[union-attr]


def _matches(predictors: Tensor, values: Tensor, observed: Tensor, generator: torch.Generator) -> Tensor:
    """For each row that is not `observed`, one of the nearest that are."""
    known = observed.nonzero()[:, 0]
    known = known[torch.randperm(len(known), generator=generator)]
    some = known[:_ROWS_FOR_A_FIT]
    predicted = (predictors @ ridge(predictors[some], values[some, None])[0])[:, 0]
    ordered, order = predicted[known].sort(stable=True)
    first = (torch.searchsorted(ordered, predicted[~observed]) - _DONORS // 2).clamp(0, len(known) - 1)
    last = (torch.searchsorted(ordered, predicted[~observed], right=True) + _DONORS // 2).clamp(
        max=len(known)
    )
    return known[order[first + (torch.rand(len(first), generator=generator) * (last - first)).long()]]
