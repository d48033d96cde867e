"""Checks of the simulations that a posterior is learned from, and of whether θ follows the prior."""

import warnings
from typing import NamedTuple

import torch
from scipy.stats import hypergeom
from torch import Tensor

from torchregress._utils.errors import InputError
from torchregress.distributions.priors import Prior
from torchregress.distributions.ratio import whiten

LEAST_SIMULATIONS = 20
MOST_ON_BOUNDS = 0.01
"""Rounding can put a rare draw on a bound of the prior, but no larger proportion than this."""

MOST_UNCOVERED = 0.1

FALSE_ALARMS = 1e-6
MOST_ROWS, MOST_NUMBERS = 20_000, 1_000_000
"""A random subset of this size shows any plain difference, and bounds the cost."""

PILOT_DRAWS = 8000
DRAWS_PER_ROW = 5
LEAST_DISTINCT = 20
TAILS = (0.001, 0.003, 0.01, 0.03, 0.1, 0.2, 0.35)
LEVELS = (*TAILS, 0.5, *(1 - tail for tail in reversed(TAILS)))
CORNERS = (0.0, 0.6, 1.2)
"""How far out, in standard deviations, two coordinates must both lie to count as moving together."""


def screen(prior: Prior, theta: Tensor, succeeded: Tensor) -> tuple[Tensor, Tensor]:
    """Which rows have parameters inside the prior, and which of those also `succeeded`: each (n,)."""
    n = len(succeeded)
    if theta.shape != (n, prior.d):
        raise InputError(
            f"For this x and prior, theta must have shape {(n, prior.d)}, not {tuple(theta.shape)}."
        )
    finite = theta.isfinite().all(1) & succeeded
    inside = prior.log_prob(theta).isfinite() & prior.interior(theta) & prior.encode(theta).isfinite().all(1)
    if (outside := int((finite & ~inside).sum())) > MOST_ON_BOUNDS * n:
        raise InputError(f"{outside} of {n} parameters lie outside the prior's support. Draw them from it.")
    usable = finite & inside
    if (count := int(usable.sum())) < LEAST_SIMULATIONS:
        raise InputError(
            f"Only {count} of {n} simulations are finite, and fitting needs {LEAST_SIMULATIONS}."
        )
    return inside, usable


def require_prior(prior: Prior, theta: Tensor, seed: int) -> None:
    """Refuse parameters that plainly are not draws of the prior. Give those of failed simulations too."""
    if difference := find_difference(prior, theta[theta.isfinite().all(1)], seed):
        raise InputError(
            f"theta does not follow the prior: {difference.aspect} differs, with {difference.found:.1%} of "
            f"the rows where the prior has {difference.expected:.1%}. npe would learn the posterior of "
            "another prior. Draw theta from this one, or use method='nle' or 'nre'. If you did draw it so, "
            "and then dropped the simulations that failed, call fit(theta, x, failures_dropped=True)."
        )


def warn_if_uncovered(prior: Prior, theta: Tensor) -> None:
    """Point out a parameter whose simulated values leave out more of its prior than chance would."""
    draws, (low, high) = prior.points(4096), theta.aminmax(dim=0)
    uncovered, parameter = ((draws < low) | (draws > high)).double().mean(0).max(0)
    n = len(theta)
    chance = prior.d * n * torch.pow(1 - uncovered, n - 1)
    if uncovered > MOST_UNCOVERED and chance < FALSE_ALARMS:
        warnings.warn(
            f"{uncovered:.0%} of the prior of parameter {parameter} lies beyond the simulated values, where "
            "the likelihood is a guess. Simulate there too, or narrow the prior.",
            stacklevel=3,
        )


class Difference(NamedTuple):
    """What differs, with the proportions of the parameters and of the prior that lie in one set."""

    aspect: str
    found: float
    expected: float


def find_difference(prior: Prior, theta: Tensor, seed: int = 0) -> Difference | None:
    """The plainest difference of parameters, (n, d), from independent draws of the prior, if there is one.

    Each check counts the parameters and the draws that fall in one set. If both follow the prior then, given
    their total, the first count is hypergeometric, whatever the prior and the set. The sets are fixed by a
    separate pilot sample, and Bonferroni's bound over all of them limits the chance of a false alarm.

    It finds one in at most a millionth of the samples that do follow the prior, and leaves torch's
    generator alone.

    Examples:
        >>> prior = Prior(torch.distributions.Normal(0.0, 1.0))
        >>> find_difference(prior, torch.randn(500, 1)) is None
        True
        >>> find_difference(prior, 1 + torch.randn(500, 1)).aspect
        'the distribution of parameter 0'
    """
    difference = _compare(prior, theta, seed)
    if difference is None:
        return None
    # Simulating each draw several times is sound, but its copies are not independent evidence.
    distinct = theta.unique(dim=0)
    return _compare(prior, distinct, seed) if LEAST_DISTINCT <= len(distinct) < len(theta) else difference


def _compare(prior: Prior, theta: Tensor, seed: int) -> Difference | None:
    order = torch.randperm(len(theta), generator=torch.Generator().manual_seed(seed))
    theta = theta[order[: min(MOST_ROWS, MOST_NUMBERS // prior.d)]]
    n, m = len(theta), DRAWS_PER_ROW * len(theta)
    # The user may have drawn theta with this very seed.
    pilot, draws = prior.points(PILOT_DRAWS + m, seed ^ 0x9E3779B9).split([PILOT_DRAWS, m])
    sets = _Sets(prior, pilot)
    found, reference = sets.count(theta.to(pilot)), sets.count(draws)

    # Testing only the set with the largest likelihood ratio can only lower the chance of an alarm.
    pooled = (found + reference) / (n + m)
    worst = int((_deviance(found, n, pooled) + _deviance(reference, m, pooled)).argmax())
    count, total = int(found[worst]), int(found[worst] + reference[worst])
    null = hypergeom(n + m, total, n)
    if 2 * min(null.cdf(count), null.sf(count - 1)) * len(found) > FALSE_ALARMS:
        return None
    return Difference(sets.aspect(worst), count / n, (total - count) / m)


def _deviance(count: Tensor, n: int, proportion: Tensor) -> Tensor:
    """The log-likelihood ratio of a binomial count, at its own proportion against the given one."""
    terms = count.xlogy(count / (n * proportion)) + (n - count).xlogy((n - count) / (n - n * proportion))
    return terms.nan_to_num(0)


class _Sets:
    """The sets in which rows are counted: intervals of some statistics, and corners of pairs of coordinates.

    Dependence is judged on normal scores, whitened by the prior's own correlation. They need no distribution
    function, and show a small change of a strong correlation.
    """

    def __init__(self, prior: Prior, pilot: Tensor) -> None:
        self.prior, self.ordered = prior, pilot.T.contiguous().sort().values
        scores = self._normal_scores(pilot)
        # The ridge serves a simplex, whose coordinates determine one another.
        self.root = torch.linalg.cholesky(scores.T @ scores / len(pilot) + 1e-3 * torch.eye(prior.d))
        ranks = (torch.tensor(LEVELS) * len(pilot)).long()
        self.edges = self._statistics(pilot, self._white(pilot)).sort().values[:, ranks]
        self.intervals = torch.triu_indices(len(LEVELS) + 2, len(LEVELS) + 2, 1)
        self.pairs = torch.triu_indices(prior.d, prior.d, 1)

    def count(self, theta: Tensor) -> Tensor:
        """How many rows lie in each set, (sets,)."""
        # Samplers differ in how they round their most extreme draws.
        theta = theta.clamp(self.ordered[:, 0], self.ordered[:, -1])
        white = self._white(theta)
        below = torch.searchsorted(self._statistics(theta, white).sort().values, self.edges)
        below = torch.cat([0 * below[:, :1], below, torch.full_like(below[:, :1], len(theta))], 1)
        counts = [(below[:, self.intervals[1]] - below[:, self.intervals[0]]).flatten().double()]
        for corner in CORNERS:
            high, low = (white > corner).double(), (white < -corner).double()
            for both in (high.T @ high + low.T @ low, high.T @ low + low.T @ high):
                counts.append(both[self.pairs[0], self.pairs[1]])
        return torch.cat(counts)

    def aspect(self, index: int) -> str:
        """What the set with this index measures."""
        statistic = index // self.intervals.shape[1]
        if statistic < self.prior.d or self.prior.d == 1:
            return f"the distribution of parameter {min(statistic, self.prior.d - 1)}"
        return "the joint distribution of the parameters"

    def _normal_scores(self, theta: Tensor) -> Tensor:
        ranks = torch.searchsorted(self.ordered, theta.T.contiguous()).T
        return torch.special.ndtri((ranks.double() + 0.5) / (self.ordered.shape[1] + 1))

    def _white(self, theta: Tensor) -> Tensor:
        return whiten(self.root, self._normal_scores(theta).contiguous())

    def _statistics(self, theta: Tensor, white: Tensor) -> Tensor:
        """(statistics, n). The last three gather small changes of many parameters."""
        # A flat density must not be told apart by its rounding errors.
        log_prob = self.prior.log_prob(theta.double()).round(decimals=2)
        return torch.column_stack(
            [theta.double(), white, white.sum(1), white.norm(dim=1), log_prob]
        ).T.contiguous()
