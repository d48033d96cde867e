"""What the framework itself costs. Each ratio is of CPU times, and is met if it is at most its limit.

The stock Lightning set-up has a shuffling DataLoader and calls `self.log` in every step. It has the same
network, loss, batch size, fused AdamW, schedule and clipping as ours. Neither has a logger or checkpoints.
A forward pass is the ensemble's outputs for rows that are already encoded. Intervals and membership start
from NumPy arrays, and being two calls they make two such passes themselves.
"""

import logging
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from benchmarks.peers import warm_up
from benchmarks.timing import COMMAND, process, seconds
from torchregress import Regressor
from torchregress.backbones import MLP
from torchregress.data import Batches
from torchregress.data.synthetic.multivariate import TurningArc
from torchregress.losses import GaussianNLLLoss, SLSLoss
from torchregress.methods import RegressionModule
from torchregress.methods.module import ADAMW, one_cycle
from torchregress.tables import Rows, write_batches

BATCH = 256
DEPENDENCIES = "import torch, lightning.pytorch, hydra, pandas, sklearn.mixture, matplotlib.figure, jinja2"
QUICK = {"rows": 5000, "steps": 50, "rounds": 1, "options": {"trainer.max_epochs": 2}}

Claim = tuple[str, float, float, float]
"""A name, our seconds, those of the yardstick, and the limit on their ratio."""


class Stock(LightningModule):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network, self.loss = network, GaussianNLLLoss()

    def training_step(self, batch: list[Tensor], batch_idx: int) -> Tensor:
        x, y = batch
        self.log("train_loss", loss := self.loss(self.network(x)[0], y))
        return loss

    def configure_optimizers(self) -> dict:
        optimizer, steps = ADAMW(self.parameters()), self.trainer.estimated_stepping_batches
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: one_cycle(step / steps))
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}


def train(module: LightningModule, batches: object, **options: object) -> None:
    """Fit in a user's own Trainer, with its displays and files turned off."""
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    off = dict.fromkeys(
        ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False
    )
    with warnings.catch_warnings(action="ignore"):
        Trainer(accelerator="cpu", **off, **options).fit(module, batches)


def stepping(steps: int, rounds: int) -> Claim:
    x, y = torch.randn(50 * BATCH, 8), torch.randn(50 * BATCH, 1)

    def network() -> MLP:
        return MLP(8, outputs=2, locations=1, depth=2)

    def ours() -> None:
        batches = Batches({"x": x, "y": y, "member_weight": torch.ones_like(y)}, BATCH)
        train(RegressionModule(network(), GaussianNLLLoss()), batches, max_steps=steps)

    def stock() -> None:
        loader = DataLoader(TensorDataset(x, y), BATCH, shuffle=True)
        train(Stock(network()), loader, max_steps=steps, gradient_clip_val=1.0)

    return "training steps / stock Lightning", *seconds(ours, stock, rounds=rounds), 1 / 1.7


def components(steps: int, rounds: int) -> Claim:
    context, y = torch.randn(BATCH, 64, requires_grad=True), torch.randn(BATCH, 3)
    losses = [SLSLoss(3, 64, K, n_transforms=0) for K in (8, 1)]
    works = (lambda loss=loss: loss(context, y, step=1000).backward() for loss in losses)
    return "SLS step, K = 8 / K = 1", *seconds(*works, rounds=rounds, calls=steps // 5), 2.5


def forward_pass(model: Regressor, x: np.ndarray) -> Callable[[], None]:
    """The network alone. Keeping its outputs would slow it, and so flatter what is measured against it."""
    parts = model.model_.inputs(Rows.from_arrays(x))["x"].split(1024)

    @torch.no_grad()
    def work() -> None:
        for part in parts:
            model.model_.backbone(part)

    return work


def predicting(model: Regressor, name: str, x: np.ndarray, y: np.ndarray, rounds: int) -> Claim:
    times = seconds(
        lambda: (model.predict_interval(x), model.predict_region(x).contains(y)),
        forward_pass(model, x),
        rounds=rounds,
    )
    return f"intervals and membership, {name}, K = {model.model_.loss.K} / forward pass", *times, 3


def commands(model: Regressor, rows: Rows, rounds: int) -> Iterator[Claim]:
    def least(code: str, *arguments: str) -> float:
        return min(process(code, *(each.format(turn) for each in arguments))[0] for turn in range(rounds))

    with TemporaryDirectory() as folder:
        model.save(f"{folder}/model.pt")
        write_batches(Path(folder, "new.csv"), [rows.features[:100]])
        files = f"model={folder}/model.pt", f"input={folder}/new.csv", f"output={folder}/out.csv"
        yield "predict 100 rows / import torch", least(COMMAND, "predict", *files), least("import torch"), 2.5
        main = "train", "method=sls", "dataset=synthetic_mv_bimodal", "trainer.progress=false"
        taken = least(COMMAND, *main, f"output_dir={folder}/run{{}}")
        yield "train method=sls / import its dependencies", taken, least(DEPENDENCIES), 4


def run(rows: int = 100_000, steps: int = 500, rounds: int = 2, options: dict | None = None) -> list[dict]:
    """One row for each claim. The models are fitted to 4000 rows of the design `synthetic_mv_varying`."""
    warm_up()
    claims, rng = [stepping(steps, rounds), components(steps, rounds)], np.random.default_rng(0)
    fitted, new = (TurningArc().draw(n, rng) for n in (4000, rows))
    for method in ("sls", "mdn"):
        for d in (1, 2):
            model = Regressor(method, options=options).fit(fitted.features, fitted.y[:, :d])
            name = f"{method}, d = {d}"
            claims.append(predicting(model, name, new.features.to_numpy(), new.y[:, :d].copy(), rounds))
    claims += commands(model, new, rounds)
    return [
        {"claim": name, "seconds": ours, "ratio": ours / other, "limit": limit, "met": ours <= limit * other}
        for name, ours, other, limit in claims
    ]
