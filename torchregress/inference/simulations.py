"""Checks of the simulations that a posterior is learned from."""

import warnings

import torch
from torch import Tensor

from torchregress._utils.errors import InputError
from torchregress.distributions.priors import Prior
from torchregress.inference.agreement import FALSE_ALARMS, find_difference

LEAST_SIMULATIONS = 20
MOST_ON_BOUNDS = 0.01
"""Rounding can put a rare draw on a bound of the prior, but no larger proportion than this."""

MOST_UNCOVERED = 0.1


def screen(prior: Prior, theta: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    """Which rows have parameters inside the prior, and which of those have a finite simulation: each (n,)."""
    n = len(x)
    if theta.shape != (n, prior.d):
        raise InputError(
            f"For this x and prior, theta must have shape {(n, prior.d)}, not {tuple(theta.shape)}."
        )
    finite = theta.isfinite().all(1) & x.reshape(n, -1).isfinite().all(1)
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
