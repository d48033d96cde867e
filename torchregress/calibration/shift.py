"""Weights for covariate shift."""

from typing import Any, Self

import torch
from torch import Tensor

from torchregress._utils.errors import InputError
from torchregress._utils.layers import Float64Buffers, Resizable
from torchregress._utils.precision import on_any_device
from torchregress.calibration.inputs import columns


@on_any_device
def effective_sample_size(weights: Tensor) -> float:
    """(Σ w)² / Σ w²: how many equally weighted rows these are worth.

    Examples:
        >>> effective_sample_size(torch.tensor([2.0, 2.0, 0.0]))
        2.0
    """
    weights = weights.double() / weights.max()
    return (weights.sum().square() / weights.square().sum()).item()


class DensityRatio(Resizable, Float64Buffers):
    """w(x) = p_new(x) / p_old(x), as the odds of a logistic regression that tells the two samples apart.

    The log-odds are linear in each feature and in its square, which follows a change of mean or of spread.
    For a subtler shift, or for images, pass a network's embedding as x.

    Examples:
        >>> ratio = DensityRatio().fit(torch.randn(4000, 1), torch.randn(4000, 1) + 1)
        >>> ratio(torch.tensor([[0.5], [1.5]])).log().round().abs().tolist()
        [0.0, 1.0]
    """

    centre: Tensor
    spread: Tensor
    coefficients: Tensor

    def __init__(self) -> None:
        super().__init__()
        for name in ("centre", "spread", "coefficients"):
            self.register_buffer(name, torch.empty(0, dtype=torch.float64))

    @property
    def fitted(self) -> bool:
        return len(self.coefficients) > 0

    def fit(self, x: Any, unlabelled: Any) -> Self:
        """Fit to rows (n, p) like those of calibration, and rows (m, p) like those to be predicted."""
        old, new = columns(x).double(), columns(unlabelled).double()
        if old.shape[1] != new.shape[1] or min(len(old), len(new)) < 2:
            raise InputError(
                f"Shift weights need two samples of the same features, not {tuple(old.shape)} and "
                f"{tuple(new.shape)}."
            )
        both = torch.cat([old, new.to(old)])
        self.centre, spread = both.mean(0), both.std(0)
        self.spread = spread.where(spread > 0, 1)
        is_new = torch.arange(len(both), device=both.device) >= len(old)
        self.coefficients = _logistic(self._features(both), is_new.double())
        self.coefficients[0] -= both.new_tensor(len(new) / len(old)).log()
        return self

    @on_any_device
    def forward(self, x: Any) -> Tensor:
        """The weight of each row, (n,)."""
        if not self.fitted:
            raise RuntimeError("Call fit before asking for weights.")
        return (self._features(columns(x).to(self.centre)) @ self.coefficients).double().clamp(-50, 50).exp()

    def _features(self, x: Tensor) -> Tensor:
        if x.shape[1] != len(self.centre) or not x.isfinite().all():
            raise InputError(f"Shift weights need {len(self.centre)} finite features in every row.")
        z = (x - self.centre) / self.spread
        return torch.cat([torch.ones_like(z[:, :1]), z, (z.square() - 1) / 2], 1)


def _logistic(features: Tensor, label: Tensor) -> Tensor:
    """Damped Newton steps. A standard normal prior keeps the answer finite for separate samples."""
    beta = features.new_zeros(features.shape[1])
    prior = torch.eye(len(beta)).to(beta)
    for _ in range(200):
        p = (features @ beta).sigmoid()
        gradient = features.T @ (p - label) + beta
        step = torch.linalg.solve(features.T @ (features * (p * (1 - p))[:, None]) + prior, gradient)
        beta = beta - step / (features @ step).square().mean().sqrt().clamp(min=1)
        if step @ gradient < 1e-10:
            break
    return beta
