"""Coverage and error on parts of the data. Conformal prediction promises only their average.

`covered` is a boolean (n,), such as `joint_coverage(region, y, reduction="none")`.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributions import Distribution

from torchregress._utils.errors import InputError
from torchregress._utils.precision import on_any_device, portable
from torchregress.metrics.inputs import as_point, check_level, columns, matched
from torchregress.predictions import Point, Quantiles

FREQUENCIES = ("common", "medium", "rare")


class Slices(NamedTuple):
    """The covered rows and all rows in each slice, with a label for each."""

    labels: Tensor
    hits: Tensor
    rows: Tensor

    @property
    def coverage(self) -> Tensor:
        return _fraction(self.hits, self.rows)


class Slab(NamedTuple):
    """The inputs with low < x · direction ≤ high, and the counts there among rows that did not choose it."""

    direction: Tensor
    low: float
    high: float
    hits: int
    rows: int

    @property
    def coverage(self) -> float:
        return self.hits / self.rows if self.rows else torch.nan


@on_any_device
def coverage_by_group(covered: Tensor, groups: Tensor) -> Slices:
    """Coverage in each group, labelled by the distinct values of `groups` (n,) in ascending order.

    Examples:
        >>> coverage_by_group(torch.tensor([True, False, True]), torch.tensor([7, 7, 9])).coverage.tolist()
        [0.5, 1.0]
    """
    covered = _flags(covered, groups)
    labels, index = (
        torch.as_tensor(groups, device=covered.device).reshape(len(covered)).unique(return_inverse=True)
    )
    return Slices(labels, index[covered].bincount(minlength=len(labels)), index.bincount())


@on_any_device
def coverage_by_size(covered: Tensor, size: Tensor, bins: int = 5) -> Slices:
    """Coverage in equally full bins of region size (n,), or any other number, labelled by upper ends.

    Equal values share a bin, so there may be fewer than `bins`.

    Examples:
        >>> coverage_by_size(torch.tensor([False, True, True, True]), torch.arange(4.0), 2).coverage.tolist()
        [0.5, 1.0]
    """
    size = torch.as_tensor(size).flatten()
    ends = _bin_ends(size, bins)
    return coverage_by_group(covered, ends[torch.bucketize(size.contiguous(), ends)])


@on_any_device
def worst_slab_coverage(
    covered: Tensor, x: Tensor, *, share: float = 0.2, directions: int = 200, seed: int = 0
) -> Slab:
    """Coverage in the worst slab of inputs that holds at least `share` of the rows (Cauchois et al., 2021).

    Half of the rows choose the slab, and the other half measure it. The least of many coverages would be
    too low if the same rows did both.

    Args:
        covered: Shape (n,).
        x: Finite inputs, (n, p), in any units.
        share: The least proportion of rows in the slab.
        directions: How many random directions to try, besides the axes and the misses' linear trend.
        seed: Fixes the halves and the directions. No global random state is used.

    Examples:
        >>> x = torch.randn(2000, 3)
        >>> worst_slab_coverage(x[:, 1] < 0.7, x).coverage
        0.0
    """
    x, covered = columns(x), _flags(covered, x)
    if len(x) < 2 or not x.isfinite().all():
        raise InputError("The worst slab needs two or more rows of finite inputs.")
    generator = torch.Generator().manual_seed(seed)
    search, measure = torch.randperm(len(x), generator=generator).tensor_split(2)
    spread = x.std(0).where(x.std(0) > 0, torch.inf)
    standard, missed = (x[search] - x[search].mean(0)) / spread, (~covered[search]).to(x)
    random = torch.randn(directions, x.shape[1], generator=generator).to(x)
    candidates = torch.cat([torch.eye(x.shape[1]).to(x), (missed @ standard)[None], random]) / spread

    found = [_worst_window(block @ x[search].T, missed, check_level(share)) for block in candidates.split(32)]
    rates, lows, highs = (torch.cat(part) for part in zip(*found, strict=True))
    best = rates.argmax()
    position = x[measure] @ candidates[best]
    inside = covered[measure][(lows[best] < position) & (position <= highs[best])]
    return Slab(candidates[best], float(lows[best]), float(highs[best]), int(inside.sum()), len(inside))


@on_any_device
def error_by_frequency(
    prediction: Tensor | Distribution | Quantiles | Point, target: Tensor, reference: Tensor
) -> dict[str, Tensor]:
    """The mean absolute error of each target where its value is common, medium and rare: each (d,).

    Common values are as dense as the densest half of `reference`, usually the training targets, and rare
    ones as sparse as its sparsest tenth. A class with no rows gets NaN.

    Examples:
        >>> y = torch.randn(1000)
        >>> errors = error_by_frequency(torch.zeros(1000), y, y)
        >>> bool(errors["common"] < errors["medium"] < errors["rare"])
        True
    """
    total, rows = errors_in_frequency_classes(prediction, target, reference)
    return dict(zip(FREQUENCIES, total / rows, strict=True))


def errors_in_frequency_classes(
    prediction: Tensor | Distribution | Quantiles | Point, target: Tensor, reference: Tensor
) -> tuple[Tensor, Tensor]:
    """The sums of absolute errors and the counts of rows, each (3, d)."""
    point, target = matched(as_point(portable(prediction)), target)
    known = columns(reference).to(target).T.contiguous().sort().values
    matched(known.T[:1], target[:1])
    usual = _sparseness(known, known).sort().values
    limits = usual[:, [(usual.shape[1] - 1) // 2, (usual.shape[1] - 1) * 9 // 10]]
    classes = torch.searchsorted(limits, _sparseness(known, target.T.contiguous())).T
    member = classes == torch.arange(3, device=target.device)[:, None, None]
    return (member * (point - target).abs()).sum(1), member.sum(1)


@on_any_device
def _fraction(hits: Tensor, rows: Tensor) -> Tensor:
    return hits.double() / rows


def _sparseness(known: Tensor, values: Tensor) -> Tensor:
    """The length of a range that holds the value and a tenth of the sorted `known` ones, (d, n)."""
    n = known.shape[1]
    window = n // 10
    middle = (torch.searchsorted(known, values) + torch.searchsorted(known, values, right=True)) // 2
    first = (middle - window // 2).clamp(0, n - 1 - window)
    return known.gather(1, first + window).maximum(values) - known.gather(1, first).minimum(values)


def _worst_window(positions: Tensor, missed: Tensor, share: float) -> tuple[Tensor, Tensor, Tensor]:
    """For each row of `positions`, the highest miss rate in a window, and that window's ends."""
    ends = _bin_ends(positions, 20)[:, :-1].contiguous()
    infinity = positions.new_full((len(positions), 1), torch.inf)
    bins = torch.searchsorted(ends, positions) + 1
    empty = positions.new_zeros(len(positions), 21)
    start, stop = torch.triu_indices(21, 21, 1, device=positions.device)
    rows, misses = (
        empty.scatter_add(1, bins, each.expand_as(bins)).cumsum(1)
        for each in (torch.ones_like(missed), missed)
    )
    rows, misses = rows[:, stop] - rows[:, start], misses[:, stop] - misses[:, start]
    rates, best = (misses / rows).masked_fill(rows < share * len(missed), -1).max(1, keepdim=True)
    edges = torch.cat([-infinity, ends, infinity], 1)
    return rates[:, 0], edges.gather(1, start[best])[:, 0], edges.gather(1, stop[best])[:, 0]


def _bin_ends(values: Tensor, bins: int) -> Tensor:
    if bins < 1 or not values.shape[-1] or values.isnan().any():
        raise InputError("Binning needs at least one bin and one row, and no NaN.")
    ranks = (torch.arange(1, bins + 1) * values.shape[-1] - 1) // bins
    return values.sort().values[..., ranks]


def _flags(covered: Tensor, beside: Tensor) -> Tensor:
    covered = torch.as_tensor(covered)
    if covered.dtype != torch.bool or covered.shape not in ((len(beside),), (len(beside), 1)):
        raise InputError(
            f"covered must hold one boolean for each of the {len(beside)} rows, "
            f"not {covered.dtype} of shape {tuple(covered.shape)}."
        )
    return covered.flatten()


def equal_bins(values: Tensor, bins: int = 5) -> Tensor:
    """The number of each value's bin, (n,), counting up from 0. Equal values share a bin."""
    return torch.bucketize(values.contiguous(), _bin_ends(values, bins)).unique(return_inverse=True)[1]
