"""Calibrated intervals for a percentage: a bounded head, sorted quantiles, and CQR."""

import torch
from torch import nn

from torchregress.calibration import CQR
from torchregress.constraints import BoundedHead, NonCrossingSort
from torchregress.predictions import Quantiles

LEVELS = (0.05, 0.5, 0.95)


def draw(n: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Percentages that crowd against both ends of their range."""
    x = torch.randn(n, 2)
    return x, 100 * (2 * x[:, :1] + x[:, 1:].sigmoid() * torch.randn(n, 1)).sigmoid()


def main() -> None:
    torch.manual_seed(0)
    body = nn.Sequential(nn.Linear(2, 32), nn.SiLU(), nn.Linear(32, len(LEVELS)))
    network = nn.Sequential(BoundedHead(body, low=0.0, high=100.0), NonCrossingSort())
    optimizer, levels = torch.optim.Adam(network.parameters(), 1e-2), torch.tensor(LEVELS)
    x, y = draw(1000)
    for _ in range(300):
        residual = y - network(x)
        optimizer.zero_grad()
        torch.maximum(levels * residual, (levels - 1) * residual).mean().backward()
        optimizer.step()

    def predict(x: torch.Tensor) -> Quantiles:
        # Declaring the range keeps the calibrated bounds inside it too.
        return Quantiles(LEVELS, network(x)[..., None], low=0.0, high=100.0)

    x, y = draw(1000)
    calibrator = CQR(alpha=0.1).calibrate(predict(x), y)
    x, y = draw(5000)
    lower, upper = calibrator.predict_interval(predict(x))
    coverage = ((lower <= y) & (y <= upper)).double().mean()
    print(f"coverage {coverage:.3f}, bounds from {lower.min():.1f} to {upper.max():.1f}")


if __name__ == "__main__":
    main()
