"""SLS in a plain torch loop: a calibrated region around two modes that move apart."""

import torch
from torch import Tensor, nn

from torchregress.calibration import SLSConformal
from torchregress.losses import SLSLoss


def simulate(n: int) -> tuple[Tensor, Tensor]:
    x, side = torch.rand(n, 1), 2 * torch.randint(2, (n, 1)) - 1
    return x, side * (1 + x) + 0.3 * torch.randn(n, 2)


def main(steps: int = 1000) -> dict[str, float]:
    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(1, 32), nn.SiLU(), nn.Linear(32, 16))
    loss = SLSLoss(
        d=2, context_dim=16, K=2, n_transforms=0, warmup_steps=steps // 2, k=50 / steps, t0=steps / 8
    )
    optimizer = torch.optim.Adam([*network.parameters(), *loss.parameters()], lr=5e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for _ in range(steps):
        x, y = simulate(256)
        optimizer.zero_grad()
        loss(network(x), y).backward()
        optimizer.step()
        schedule.step()

    (x_calibration, y_calibration), (x_test, y_test) = simulate(2000), simulate(2000)
    conformal = SLSConformal(loss, alpha=0.1).calibrate(network(x_calibration), y_calibration)
    region = conformal.predict_region(network(x_test))
    return {
        "coverage": region.contains(y_test).float().mean().item(),
        "area": region.log_volume().exp().mean().item(),
        "draws_inside": region.contains(region.sample(10)).float().mean().item(),
    }


if __name__ == "__main__":
    print(main())
