"""A module that knows nothing of torchregress. As a script, it trains on two processes."""

import sys
from pathlib import Path

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from torchregress.calibration import SplitConformal
from torchregress.callbacks import ConformalCalibration, CoverageMonitor


class Net(LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(2, 8), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, 1))

    def forward(self, x):
        return self.layers(x)

    def training_step(self, batch):
        return (self(batch[0]) - batch[1]).square().mean()

    def validation_step(self, batch):
        self.log("distance", abs(self.current_epoch - 1.0))

    def test_step(self, batch):
        pass

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.02)


def rows(n, seed, **options):
    x, noise = torch.randn(n, 3, generator=torch.Generator().manual_seed(seed)).split(2, 1)
    return DataLoader(TensorDataset(x, x.sum(1, keepdim=True) + 0.3 * noise), batch_size=16, **options)


def trainer(folder, *callbacks, **options):
    quiet = {
        "logger": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "accelerator": "cpu",
    }
    return Trainer(default_root_dir=folder, callbacks=list(callbacks), **quiet | {"max_epochs": 3} | options)


def threshold(state):
    """The 90% threshold of `rows(101, 2)` under some weights, worked by hand."""
    net, (x, y) = Net().eval(), rows(101, 2).dataset.tensors
    net.load_state_dict(state)
    return (net(x) - y).abs().flatten().sort().values[91].item()


if __name__ == "__main__":
    folder, seen = Path(sys.argv[1]), []

    def predict(module, batch):
        seen.extend(batch[0][:, 0].tolist())
        return module(batch[0]), batch[1]

    net, callback = Net(), ConformalCalibration(SplitConformal(), rows(101, 2, shuffle=True), predict)
    best = ModelCheckpoint(folder, "best", monitor="val_size")
    run = trainer(
        folder, callback, CoverageMonitor(SplitConformal(), rows(51, 1)), best, devices=2, strategy="ddp"
    )
    run.fit(net, rows(64, 0), rows(51, 1))
    result = {"q_hat": callback.calibrator.q_hat.item(), "n": callback.calibrator.n_calibration}
    seen.clear()
    callback.calibrate(net)
    torch.save(result | {"seen": seen, "state": net.state_dict()}, folder / f"rank{run.global_rank}.pt")
