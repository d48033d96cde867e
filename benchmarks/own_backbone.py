"""A fit with a small CNN by each of the three routes, over a plain Lightning loop. Ratios are of CPU times.

The plain loop has the same network, loss, batch size and fused AdamW, and takes as many steps as the route
did. It neither validates nor calibrates, and writes no files. `from_method` adds the targets' scaling,
validation, SLS's window and calibration, in a user's own Trainer. `regressor` does the same from arrays, and
keeps the best weights. `command` adds Hydra, checkpoints, predictions and the report, but not the imports.
"""

import copy
import io
from collections.abc import Callable, Iterator, Mapping
from contextlib import redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp

import torch
from lightning.pytorch import LightningDataModule, LightningModule
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.overhead import train
from benchmarks.timing import seconds
from torchregress import Regressor
from torchregress.cli import main
from torchregress.losses import Loss, Objective
from torchregress.methods import RegressionModule
from torchregress.methods.module import ADAMW

BATCH, FEATURES, SIDE = 64, 64, 16
METHODS = {"gaussian": {}, "sls": {"method.K": 2}}
QUICK = {"methods": {"gaussian": {}}, "rows": 400, "epochs": 1, "rounds": 1}


class CNN(nn.Sequential):
    """Every instance adds its training steps to `steps`, since a route may train a copy, or stop early."""

    steps = 0

    def __init__(self) -> None:
        layers = nn.Conv2d(1, 16, 3, 2, 1), nn.SiLU(), nn.Conv2d(16, 32, 3, 2, 1), nn.SiLU(), nn.Flatten()
        super().__init__(*layers, nn.Linear(32 * (SIDE // 4) ** 2, FEATURES), nn.SiLU())

    def forward(self, x: Tensor) -> Tensor:
        CNN.steps += self.training
        return super().forward(x)


class Spots(LightningDataModule):
    """Noisy images of a spot, whose two coordinates, with noise of their own, are the targets."""

    def __init__(self, rows: int) -> None:
        super().__init__()
        generator, held = torch.Generator().manual_seed(0), rows // 8
        n, axis = rows + 3 * held, torch.linspace(-2, 2, SIDE)
        centre = 3 * torch.rand(2, n, 1, 1, 1, generator=generator) - 1.5
        spots = (-4 * ((axis[:, None] - centre[0]) ** 2 + (axis - centre[1]) ** 2)).exp()
        self.x = spots + 0.1 * torch.randn(spots.shape, generator=generator)
        self.y = centre.flatten(1).T + 0.1 * torch.randn(n, 2, generator=generator)
        sizes = [rows, held, held, held]
        self.parts = [
            TensorDataset(*part) for part in zip(self.x.split(sizes), self.y.split(sizes), strict=True)
        ]

    def train_dataloader(self) -> DataLoader:
        return DataLoader(self.parts[0], BATCH, shuffle=True)

    def val_dataloader(self) -> DataLoader:
        return DataLoader(self.parts[1], BATCH)

    def calibration_dataloader(self) -> DataLoader:
        return DataLoader(self.parts[2], BATCH)

    def test_dataloader(self) -> DataLoader:
        return DataLoader(self.parts[3], BATCH)


class Plain(LightningModule):
    def __init__(self, loss: Loss) -> None:
        super().__init__()
        self.loss = copy.deepcopy(loss)
        self.network = nn.Sequential(CNN(), nn.Linear(FEATURES, loss.n_outputs(2)))

    def training_step(self, batch: list[Tensor], batch_idx: int) -> Tensor:
        x, y = batch
        return Objective.of(self.loss).training_loss(self.network(x)[None], {"x": x, "y": y}).mean()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return ADAMW(self.parameters())


def routes(method: str, options: Mapping, rows: int, epochs: int, folder: Path) -> dict[str, Callable]:
    data = Spots(rows)
    settings = {**options, "trainer.max_epochs": epochs, "trainer.progress": False}
    configs = {
        "backbone": f"_target_: {__name__}.CNN",
        "dataset": f"_target_: {__name__}.Spots\nrows: {rows}",
    }
    for group, text in configs.items():
        (folder / group).mkdir(exist_ok=True)
        (folder / group / "own.yaml").write_text(text, "utf-8")

    def from_method() -> None:
        train(RegressionModule.from_method(method, backbone=CNN(), options=options), data, max_epochs=epochs)

    def regressor() -> Regressor:
        fitted = slice(-len(data.parts[3]))
        model = Regressor(method, backbone=CNN(), options=settings | {"trainer.batch_size": BATCH})
        return model.fit(data.x[fitted], data.y[fitted])

    def command() -> None:
        words = [f"method={method}", "backbone=own", "dataset=own", f"output_dir={mkdtemp(dir=folder)}"]
        words += [f"{key}={value}" for key, value in settings.items()]
        with redirect_stdout(io.StringIO()):
            main(["train", "--config-dir", str(folder), *words])

    return {"from_method": from_method, "regressor": regressor, "command": command}


def compare(method: str, fits: dict[str, Callable], loader: DataLoader, rounds: int) -> Iterator[dict]:
    loss = fits["regressor"]().model_.loss
    for route, fit in fits.items():
        # This first fit also pays for the route's imports.
        CNN.steps = 0
        fit()
        steps = CNN.steps
        ours, plain = seconds(fit, lambda n=steps: train(Plain(loss), loader, max_steps=n), rounds=rounds)
        yield {"method": method, "route": route, "steps": steps, "seconds": ours, "ratio": ours / plain}


def run(
    methods: Mapping[str, Mapping] = METHODS, rows: int = 4096, epochs: int = 15, rounds: int = 2
) -> list[dict]:
    """One row for each method, which comes with its options, and each route."""
    loader, found = Spots(rows).train_dataloader(), []
    with TemporaryDirectory() as folder:
        for method, options in methods.items():
            found += compare(method, routes(method, options, rows, epochs, Path(folder)), loader, rounds)
    return found
