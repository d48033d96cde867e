"""How often regions hold their targets, how large they are, and how far chance can move a coverage.

A prediction is a `Region`, a pair (lower, upper), or a distribution or `Quantiles` with the `level` of
each target's central interval. `reduction="none"` gives one value for each row, in place of their mean.
"""

import scipy
import torch
from torch import Tensor

from torchregress._utils.conformal import conformal_rank
from torchregress._utils.errors import InputError
from torchregress._utils.precision import on_any_device, portable
from torchregress.metrics.inputs import Intervals, Reduction, as_bounds, check_level, columns, matched, reduce
from torchregress.regions import Box, Region


@on_any_device
def joint_coverage(
    prediction: Intervals,
    target: Tensor,
    level: float | None = None,
    *,
    reduction: Reduction = "mean",
    weights: Tensor | None = None,
) -> Tensor:
    """The proportion of rows whose targets all lie in the region at once, or that of their `weights`, (n,).

    Examples:
        >>> box, y = (torch.zeros(2, 2), torch.ones(2, 2)), torch.tensor([[0.5, 0.5], [0.5, 2.0]])
        >>> joint_coverage(box, y).item(), marginal_coverage(box, y).tolist()
        (0.5, [1.0, 0.5])
    """
    if not isinstance(prediction, Region):
        return reduce(
            marginal_coverage(prediction, target, level, reduction="none").all(1), reduction, weights
        )
    target = _observed(target)
    covered = prediction.contains(target)
    matched(covered, target[:, 0])
    return reduce(covered, reduction, weights)


@on_any_device
def marginal_coverage(
    prediction: Intervals, target: Tensor, level: float | None = None, *, reduction: Reduction = "mean"
) -> Tensor:
    """For each target on its own, the proportion of rows that lie between its bounds: (d,).

    It is at least `joint_coverage`, and with several targets can be far above it.
    """
    lower, upper, target = matched(*as_bounds(prediction, level), _observed(target))
    return reduce((lower <= target) & (target <= upper), reduction)


@on_any_device
def censored_coverage(
    prediction: Intervals,
    lower: Tensor,
    upper: Tensor,
    level: float | None = None,
    *,
    reduction: Reduction = "mean",
) -> Tensor:
    """Bounds on coverage when targets are known only to lie between `lower` and `upper`.

    Returns:
        The proportion of rows that are surely covered, and the proportion that may be: (2,).

    Examples:
        >>> intervals = torch.zeros(2), torch.full((2,), 5.0)
        >>> censored_coverage(intervals, torch.tensor([1.0, 3.0]), torch.tensor([1.0, torch.inf])).tolist()
        [0.5, 1.0]
    """
    if isinstance(prediction, Region):
        _, starts, ends = portable(prediction.pieces())
    else:
        starts, ends = (bound[:, None] for bound in as_bounds(prediction, level))
    _, lower, upper = matched(starts[:, 0], _observed(lower), _observed(upper))
    if (lower > upper).any():
        raise InputError("Censored rows need lower at most upper.")
    if lower.shape[1] > 1 and isinstance(prediction, Region) and not isinstance(prediction, Box):
        raise InputError("With several censored targets, coverage can be bounded only for boxes.")
    lower, upper = lower[:, None], upper[:, None]
    surely, possibly = (starts <= lower) & (upper <= ends), (starts <= upper) & (lower <= ends)
    return reduce(torch.stack([surely.all(2).any(1), possibly.all(2).any(1)], 1), reduction)


@on_any_device
def interval_width(
    prediction: Intervals, level: float | None = None, *, reduction: Reduction = "mean"
) -> Tensor:
    """The mean of upper - lower for each target, (d,). For a region, that of its bounding box.

    Examples:
        >>> interval_width((torch.zeros(2), torch.tensor([1.0, 3.0]))).item()
        2.0
    """
    lower, upper = as_bounds(prediction, level)
    return reduce((upper - lower).relu(), reduction)


@on_any_device
def log_volume(prediction: Intervals, level: float | None = None, *, reduction: Reduction = "mean") -> Tensor:
    """The mean log-volume of the regions, which for one target is the log of their length.

    Examples:
        >>> log_volume((torch.zeros(1, 2), torch.tensor([[2.0, 0.5]]))).item()
        0.0
    """
    if isinstance(prediction, Region):
        return reduce(prediction.log_volume(), reduction)
    return reduce(interval_width(prediction, level, reduction="none").log().sum(1), reduction)


def binomial_interval(hits: int, rows: int, confidence: float = 0.95) -> tuple[float, float]:
    """The exact (Clopper-Pearson) confidence interval of a coverage measured as hits / rows.

    Examples:
        >>> [round(end, 3) for end in binomial_interval(90, 100)]
        [0.824, 0.951]
    """
    if not 0 <= hits <= rows:
        raise InputError(f"hits must lie between 0 and the {rows} rows, not {hits}.")
    tail = (1 - check_level(confidence)) / 2
    low = scipy.special.betaincinv(hits, rows - hits + 1, tail) if hits else 0
    high = scipy.special.betaincinv(hits + 1, rows - hits, 1 - tail) if hits < rows else 1
    return float(low), float(high)


def coverage_range(
    n_calibration: int | None, n_test: int, coverage: float, confidence: float = 0.99
) -> tuple[float, float]:
    """The range in which the test coverage of a sound conformal predictor falls, with that confidence.

    With k = ⌈(n + 1) coverage⌉ for n calibration rows, the number of covered test rows is beta-binomial with
    parameters k and n + 1 - k. Tied scores, as of counts, can only raise it. With `n_calibration=None`
    the threshold is taken to be exact, and the number is binomial.

    Examples:
        >>> [round(end, 3) for end in coverage_range(280, 600, 0.9)]
        [0.838, 0.95]
    """
    if n_test < 1:
        raise InputError(f"n_test must be at least 1, not {n_test}.")
    tail, coverage = (1 - check_level(confidence)) / 2, check_level(coverage)
    if n_calibration is None:
        law = scipy.stats.binom(n_test, coverage)
    elif (rank := conformal_rank(n_calibration, 1 - coverage)) > n_calibration:
        return 1.0, 1.0
    else:
        law = scipy.stats.betabinom(n_test, rank, n_calibration + 1 - rank)
    cumulative = law.pmf(range(n_test + 1)).cumsum()
    low, high = cumulative.searchsorted([tail, 1 - tail]).clip(max=n_test) / n_test
    return float(low), float(high)


def _observed(target: Tensor) -> Tensor:
    target = columns(target)
    if target.isnan().any():
        raise InputError("Some targets are NaN, which no region can hold. Leave those rows out.")
    return target
