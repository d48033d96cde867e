"""Whether targets fall through a law's quantiles at the stated rates."""

import math

import torch
from torch import Tensor
from torch.distributions import Distribution, Independent

from torchregress.distributions.law import Law
from torchregress.errors import InputError
from torchregress.metrics.inputs import as_draws, columns, matched, shaped_for

LEVELS = torch.arange(1, 100, dtype=torch.float64) / 100


def pit(
    prediction: Tensor | Distribution,
    target: Tensor,
    upper: Tensor | None = None,
    *,
    generator: torch.Generator | None = None,
) -> Tensor:
    """The probability integral transform of each target, which is uniform if its marginal law is right.

    It is F(y⁻) + U (F(y) - F(y⁻)), with U uniform: plain F(y) for a density, and randomised for counts and
    atoms, without which it could not be uniform. Draws give the randomised rank of y among them.

    Args:
        prediction: A distribution, or draws of shape (m, n) or (m, n, d).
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
    while isinstance(prediction, Independent):
        prediction = prediction.base_dist
    if isinstance(prediction, Distribution) and type(prediction).cdf is not Distribution.cdf:
        start, end = cdf_below(prediction, lower), cdf_up_to(prediction, upper)
    else:
        draws, lower = as_draws(prediction, lower)
        start = (draws < lower).sum(0).double() / (len(draws) + 1)
        end = ((draws <= upper.to(draws)).sum(0).double() + 1) / (len(draws) + 1)
    share = torch.rand(start.shape, dtype=torch.float64, generator=generator).to(start)
    return start.lerp(end, share).reshape(torch.as_tensor(target).shape)


def calibration_curve(pit_values: Tensor, levels: Tensor = LEVELS) -> Tensor:
    """The share of rows at or below each predicted quantile: (levels,), or (levels, d) for PIT values (n, d).

    Examples:
        >>> calibration_curve(torch.tensor([0.1, 0.2, 0.3, 0.9]), torch.tensor([0.5])).item()
        0.75
    """
    values = columns(pit_values).T.contiguous().sort().values
    if not ((values >= 0) & (values <= 1)).all():
        raise InputError("PIT values must lie between 0 and 1. Get them from `pit`.")
    grid = torch.as_tensor(levels).to(values).repeat(len(values), 1)
    shares = torch.searchsorted(values, grid, right=True).T.double() / values.shape[1]
    return shares.reshape(len(shares), *pit_values.shape[1:])


def calibration_error(prediction: Tensor | Distribution, target: Tensor) -> Tensor:
    """The mean gap between `calibration_curve` and its levels 0.01, ..., 0.99, over all targets.

    Even the true law scores about 0.3 / √n.

    Examples:
        >>> law = torch.distributions.Normal(torch.zeros(1000), 1.0)
        >>> bool(calibration_error(law, torch.randn(1000)) < 0.03)
        True
    """
    return curve_error(calibration_curve(columns(pit(prediction, target))))


def curve_error(curve: Tensor) -> Tensor:
    """The mean gap of a curve, (levels, d), from the diagonal."""
    return (curve - LEVELS.to(curve)[:, None]).abs().mean()


def cdf_up_to(law: Distribution, y: Tensor) -> Tensor:
    """P(Y ≤ y) for each target, (n, d). y may be infinite."""
    low, _ = _support(law, y)
    inside = y.isfinite() & (y >= low)
    stand_in = (low + 1).nan_to_num(neginf=0)
    values = columns(law.cdf(shaped_for(law, y.where(inside | y.isnan(), stand_in)))).clamp(0, 1)
    return values.where((inside | y.isnan()).to(values.device), (y > low).to(values))


def cdf_below(law: Distribution, y: Tensor) -> Tensor:
    """P(Y < y) for each target, (n, d), which leaves out any atom at y."""
    _, discrete = _support(law, y)
    return cdf_up_to(
        law, y.ceil() - 1 if discrete else y.nextafter(y.new_tensor(-math.inf)).where(y.isfinite(), y)
    )


def _support(law: Distribution, like: Tensor) -> tuple[Tensor, bool]:
    if isinstance(law, Law):
        return torch.as_tensor(law.low).to(like), law.discrete
    support = law.support
    return torch.as_tensor(getattr(support, "lower_bound", -math.inf)).to(like), getattr(
        support, "is_discrete", False
    )
