"""Whether targets fall through a distribution's quantiles at the stated rates."""

import math

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Distribution

from torchregress._utils.errors import InputError
from torchregress._utils.precision import on_any_device
from torchregress.distributions.adapter import Adapted
from torchregress.metrics.inputs import Forecast, as_distribution, as_draws, columns, matched, shaped_for

LEVELS = torch.arange(1, 100, dtype=torch.float64) / 100


@on_any_device
def pit(
    prediction: Forecast,
    target: Tensor,
    upper: Tensor | None = None,
    *,
    generator: torch.Generator | None = None,
) -> Tensor:
    """The probability integral transform of each target, which is uniform if its marginal is right.

    It is F(y⁻) + U (F(y) - F(y⁻)), with U uniform: plain F(y) for a density, and randomised wherever F
    jumps, without which it could not be uniform. Draws give the randomised rank of y among them.

    Args:
        prediction: A distribution, draws of shape (m, n) or (m, n, d), or what else `crps` takes.
        target: Shape (n,) or (n, d). For censored rows, their lower ends.
        upper: The upper ends of censored rows, whose value is then drawn between F(lower⁻) and F(upper).
        generator: The CPU generator of U. By default torch's own.

    Returns:
        Values in [0, 1], shaped like `target`.

    Examples:
        >>> pit(torch.distributions.Normal(torch.zeros(1), 1.0), torch.zeros(1)).item()
        0.5
    """
    lower, upper = matched(target, target if upper is None else upper)
    law = as_distribution(prediction) if isinstance(prediction, Distribution) else None
    # The rank among fresh draws is exactly uniform, which a CDF counted from a fixed sample is not.
    if law is not None and (law.exact_cdf or not isinstance(law, Adapted)):
        start, end = cdf_up_to(law, lower, inclusive=False), cdf_up_to(law, upper)
    else:
        draws, lower = as_draws(prediction, lower)
        start = (draws < lower).sum(0).double() / (len(draws) + 1)
        end = ((draws <= upper.to(draws)).sum(0).double() + 1) / (len(draws) + 1)
    share = torch.rand(start.shape, dtype=torch.float64, generator=generator).to(start)
    return start.lerp(end, share).reshape(np.shape(target))


@on_any_device
def calibration_curve(pit_values: Tensor, levels: Tensor = LEVELS) -> Tensor:
    """The proportion of rows at or below each predicted quantile: (levels,) or (levels, d).

    Examples:
        >>> calibration_curve(torch.tensor([0.1, 0.2, 0.3, 0.9]), torch.tensor([0.5])).item()
        0.75
    """
    values = columns(pit_values).T.contiguous().sort().values
    if not ((values >= 0) & (values <= 1)).all():
        raise InputError("PIT values must lie between 0 and 1. Get them from `pit`.")
    grid = torch.as_tensor(levels).to(values).repeat(len(values), 1)
    shares = torch.searchsorted(values, grid, right=True).T.double() / values.shape[1]
    return shares.reshape(len(shares), *np.shape(pit_values)[1:])


@on_any_device
def calibration_error(prediction: Forecast, target: Tensor) -> Tensor:
    """The mean distance between `calibration_curve` and its levels 0.01, ..., 0.99, over all targets.

    Even the true distribution scores about 0.3 / √n.

    Examples:
        >>> law = torch.distributions.Normal(torch.zeros(1000), 1.0)
        >>> bool(calibration_error(law, torch.randn(1000)) < 0.03)
        True
    """
    return curve_error(calibration_curve(columns(pit(prediction, target))))


def curve_error(curve: Tensor) -> Tensor:
    """The mean distance of a curve, (levels, d), from the diagonal."""
    return (curve - LEVELS.to(curve)[:, None]).abs().mean()


def cdf_up_to(distribution: Distribution, y: Tensor, *, inclusive: bool = True) -> Tensor:
    """P(Y ≤ y) for each target, or P(Y < y) unless `inclusive`: (n, d). y may lie outside the support."""
    law = as_distribution(distribution)
    probability = law.cdf if inclusive else law.cdf_below
    y = shaped_for(law, y)
    low = law.ends(y)[0]
    outside = y.isinf() | (y < low)
    stand_in = (low + 1).nan_to_num(neginf=0)
    values = columns(probability(stand_in.where(outside, y))).clamp(0, 1)
    return (
        (y > low)
        .to(values)
        .where(outside.to(values.device), values)
        .masked_fill(y.isnan().to(values.device), math.nan)
    )
