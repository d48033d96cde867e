"""Calibrated intervals for your own LightningModule: a small CNN that measures discs in noisy images."""

import tempfile

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from torch import nn
from torch.distributions import Normal
from torch.utils.data import DataLoader, TensorDataset

from torchregress.calibration import SplitConformal
from torchregress.callbacks import ConformalCalibration, CoverageMonitor, VarianceCollapse


def discs(n: int) -> DataLoader:
    """Images of 12 by 12 pixels, each with its own noise level, and the radius of the disc in each."""
    radius, centre = 1.5 + 3 * torch.rand(n), 4.5 + 2 * torch.rand(2, n, 1, 1)
    pixels = torch.arange(12.0)
    distance = torch.hypot(pixels - centre[0], pixels[:, None] - centre[1])
    images = (3 * (radius[:, None, None] - distance)).sigmoid() + torch.rand(n, 1, 1) * torch.randn(n, 12, 12)
    return DataLoader(TensorDataset(images[:, None], radius), batch_size=64)


class Radius(LightningModule):
    """It knows nothing of torchregress."""

    def __init__(self) -> None:
        super().__init__()
        features = nn.Conv2d(1, 8, 3), nn.ReLU(), nn.Conv2d(8, 8, 3, stride=2), nn.ReLU()
        self.layers = nn.Sequential(*features, nn.Flatten(), nn.Linear(128, 2))

    def forward(self, images: torch.Tensor) -> Normal:
        mean, raw_scale = self.layers(images).unbind(-1)
        return Normal(3 + mean, nn.functional.softplus(raw_scale) + 1e-3)

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        return -self(batch[0]).log_prob(batch[1]).mean()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), 3e-3)


def main() -> None:
    torch.manual_seed(0)
    train, validation, calibration, test = discs(1500), discs(400), discs(1000), discs(2000)
    with tempfile.TemporaryDirectory() as folder:
        best = ModelCheckpoint(folder, monitor="val_size")
        callbacks = [
            ConformalCalibration(SplitConformal(alpha=0.1), calibration),
            CoverageMonitor(SplitConformal(alpha=0.1), validation),
            VarianceCollapse(validation),
            EarlyStopping("val_size"),
            best,
        ]
        trainer = Trainer(
            max_epochs=10, devices=1, callbacks=callbacks, logger=False, enable_progress_bar=False
        )
        trainer.fit(Radius(), train)

        module = Radius.load_from_checkpoint(
            best.best_model_path, map_location="cpu", weights_only=True
        ).eval()
        calibrator = ConformalCalibration.load(best.best_model_path)

    images, radius = test.dataset.tensors
    lower, upper = calibrator.predict_interval(module(images))
    coverage = ((lower <= radius) & (radius <= upper)).double().mean()
    print(f"coverage {coverage:.3f}, mean width {(upper - lower).mean():.2f} pixels")


if __name__ == "__main__":
    main()
