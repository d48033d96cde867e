"""Closed-form linear fits, from which training starts."""

import torch
from torch import Tensor


def ridge(x: Tensor, y: Tensor, weights: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
    """Minimise Σ w |y - xW - b|² + λ |W|², each target's λ chosen by generalised cross-validation.

    Args:
        x: Features, (n, p).
        y: Targets, (n, d).
        weights: Row weights, (n,). Only their ratios matter.

    Returns:
        The slopes W (p, d), the intercepts b (d,) and the penalties λ (d,).

    Examples:
        >>> x = torch.randn(100, 1)
        >>> slopes, intercepts, _ = ridge(x, 2 * x + 1)
        >>> round(slopes.item(), 3), round(intercepts.item(), 3)
        (2.0, 1.0)
    """
    dtype, n = x.dtype, len(x)
    x, y = x.double(), y.double()
    w = x.new_ones(n, 1) if weights is None else (weights / weights.mean()).double()[:, None]
    x_mean, y_mean = (w * x).mean(0), (w * y).mean(0)
    x, y = w.sqrt() * (x - x_mean), w.sqrt() * (y - y_mean)
    spectrum, basis = torch.linalg.eigh(x.T @ x)
    spectrum, projected = spectrum.clamp(min=0), basis.T @ (x.T @ y)

    penalties = n * torch.logspace(-8, 3, 45).to(x)[:, None]
    inverse = 1 / (spectrum + penalties)
    squared_error = y.square().sum(0) - (inverse * (2 - spectrum * inverse)) @ projected.square()
    freedom = n - 1 - (spectrum * inverse).sum(1, keepdim=True)
    # Near interpolation the criterion is 0 / 0, so a fit must leave a tenth of the rows' freedom.
    criterion = (squared_error / freedom.square()).masked_fill(freedom < 0.1 * (n - 1), torch.inf)
    best = criterion.argmin(0)
    slopes = basis @ (inverse[best].T * projected)
    return slopes.to(dtype), (y_mean - x_mean @ slopes).to(dtype), penalties[best, 0].to(dtype)
