"""A user's own parts. The tests copy this file into the current folder."""

from pathlib import Path

import torch
from lightning.pytorch import Callback, LightningDataModule
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from torchregress.calibration import SplitConformal
from torchregress.data.synthetic import SyntheticData
from torchregress.losses import Loss
from torchregress.tables import Rows


def draw(n, seed=0):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(n, 2, 3, generator=generator)
    return x, 50 + 10 * x[:, 0, 0] + torch.randn(n, generator=generator)


class Net(nn.Sequential):
    def __init__(self, in_features, width=8):
        layers = nn.Linear(in_features, width), nn.BatchNorm1d(width), nn.Tanh(), nn.Dropout(0.1)
        super().__init__(nn.Flatten(), *layers)


class Spectra(LightningDataModule):
    def __init__(self, n=400, workers=0):
        super().__init__()
        self.n, self.workers = n, workers

    def train_dataloader(self):
        seed = int(Path("seed.txt").read_text()) if Path("seed.txt").exists() else 0
        return DataLoader(TensorDataset(*draw(self.n, seed)), 32, shuffle=True, num_workers=self.workers)


class Weighted(Spectra):
    """Every third test row has no weight."""

    def test_dataloader(self):
        rows = [
            {"x": x, "y": y, "weight": float(i % 3)}
            for i, (x, y) in enumerate(zip(*draw(60, 1), strict=True))
        ]
        return DataLoader(rows, 16, shuffle=True)


class Line(SyntheticData):
    def draw(self, n, rng):
        x = rng.normal(size=(n, 1))
        return Rows.from_arrays(x, 3 * x[:, 0] + rng.normal(size=n))


class Power(Loss):
    def __init__(self, power):
        super().__init__()
        self.power = power

    def pointwise(self, y_pred, target):
        return (y_pred - target).abs() ** self.power


class Plain(SplitConformal):
    pass


class Watch(Callback):
    """Keeps the optimiser and the learning rate of each epoch."""

    seen = []  # noqa: RUF012

    def on_train_epoch_start(self, trainer, module):
        self.seen.append((type(trainer.optimizers[0]), trainer.optimizers[0].param_groups[0]["lr"]))
