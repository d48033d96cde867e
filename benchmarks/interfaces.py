"""Every method through each interface, and every operation at small and large sizes.

The first table takes the same 100 steps on the same 1000 rows. `loss_s` is a plain loop on the bare loss, and
the other times are multiples of it. `trainer` is our module in a user's Trainer, with the same network and
optimiser. `regressor` adds the linear start, SOAP, validation and calibration, and `command` adds Hydra,
checkpoints, predictions and the report. It runs in this process: `overhead` times the imports.

The second fits for about 400 steps at either size, and gives each operation's microseconds for a row, and its
time in forward passes of the network. Where all rows would take more than about a second, `timed` says how
many were. `sample` draws 10 points a row. The third is the peak memory of a new process that loads the model
and predicts intervals and membership for all the rows.
"""

import io
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import redirect_stdout
from itertools import islice, product
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd

from benchmarks.overhead import forward_pass, train
from benchmarks.peers import Array, warm_up
from benchmarks.timing import process, timed
from torchregress import Regressor, load
from torchregress._utils.configs import choices
from torchregress.cli import main
from torchregress.data import Batches
from torchregress.losses import Loss, Objective
from torchregress.methods import RegressionModule
from torchregress.methods.building import build_method
from torchregress.methods.config import compose
from torchregress.methods.module import ADAMW
from torchregress.model import Model
from torchregress.tables import Rows

FEATURES, BATCH, STEPS, PATIENCE = 8, 128, 100, 1.0
OPTIONS = {"trainer.max_epochs": STEPS // 20, "backbone.frequency": 0.3, "backbone.dropout": 0}
QUICK = {"methods": ("mdn", "poisson"), "sizes": (1000,), "targets": (2,)}

PREDICT = """
import sys, numpy as np, torchregress
model, (x, y) = torchregress.load(sys.argv[1]), np.load(sys.argv[2]).values()
model.predict_interval(x), model.predict_region(x).contains(y)
"""


def draw(n: int, d: int, seed: int = 0) -> tuple[Array, Array]:
    """Positive, correlated targets whose place and spread follow the features."""
    rng = np.random.default_rng(seed)
    x, noise = rng.normal(size=(n, FEATURES)), rng.normal(size=(n, d)) + rng.exponential(size=(n, 1))
    return x, 20 + 3 * np.sin(x[:, np.arange(d) % FEATURES]) + (1 + 0.5 * np.tanh(x[:, -1:])) * noise


def loss_of(method: str) -> Loss:
    return build_method(compose({"method": method})).build_loss(1, 1)


def plain_loop(model: Model, batches: Batches) -> None:
    objective, optimizer = Objective.of(model.loss), ADAMW(model.parameters())
    for batch in islice((batch for _ in range(STEPS) for batch in batches), STEPS):
        optimizer.zero_grad()
        objective.training_loss(objective.outputs(model.backbone, batch), batch).mean().backward()
        optimizer.step()


def through_interfaces(method: str, folder: Path) -> dict:
    (x, y), loss = draw(1000, 1), loss_of(method)
    y = y.round() if loss.support.is_discrete else y
    table = pd.DataFrame(x).add_prefix("x").assign(y=y)
    roles, settings = {}, [f"{key}={value}" for key, value in OPTIONS.items()]
    if "x_error" in loss.roles:
        roles["x_error"], table["error"] = np.eye(FEATURES)[[0] * len(x)] / 10, 0.1
        settings.append("dataset.x_error={x0:error}")
    if "propensity" in loss.roles:
        roles["propensity"] = table["chance"] = 0.6 + 0.3 * np.tanh(x[:, 0])
        settings.append("dataset.propensity=chance")
    table.to_csv(folder / "rows.csv", index=False)
    settings += ["dataset=table", f"dataset.path={folder}/rows.csv", "dataset.target=y", f"method={method}"]

    fitted, regressor = timed(lambda: Regressor(method, options=OPTIONS).fit(x, y, **roles))
    with redirect_stdout(io.StringIO()):
        _, command = timed(
            main, ["train", *settings, "trainer.progress=false", f"output_dir={folder / method}"]
        )
    model = fitted.model_.train()
    rows = model.scale(model.batch(Rows.from_arrays(x, y, **roles)))
    batches = Batches(rows | {"member_weight": rows["x"].new_ones(len(x), 1)}, BATCH)
    _, trainer = timed(lambda: train(RegressionModule(model.backbone, model.loss), batches, max_steps=STEPS))
    _, bare = timed(plain_loop, model, batches)
    times = {"trainer": trainer, "regressor": regressor, "command": command}
    return {"method": method, "loss_s": bare} | {name: taken / bare for name, taken in times.items()}


def operations(model: Regressor, x: Array, y: Array) -> dict[str, Callable[[int], object]]:
    """Each takes the number of rows to work on."""
    return {
        "calibrate": lambda n: model.calibrate(x[:n], y[:n]),
        "predict": lambda n: model.predict(x[:n]),
        "interval": lambda n: model.predict_interval(x[:n]),
        "contains": lambda n: model.predict_region(x[:n]).contains(y[:n]),
        "volume": lambda n: model.predict_region(x[:n]).log_volume(),
        "bounds": lambda n: model.predict_region(x[:n]).bounds(),
        "sample": lambda n: model.predict_region(x[:n]).sample(10),
    }


def patiently(work: Callable[[int], object], n: int) -> tuple[int, float]:
    """The number of rows, up to n, that about fills `PATIENCE` seconds, and their time."""
    count = min(n, 50)
    while (taken := timed(work, count)[1]) < PATIENCE / 2 and count < n:
        count = min(n, 20 * count, int(count * PATIENCE / taken))
    return count, taken


def at_size(method: str, n: int, d: int, folder: Path) -> Iterator[dict]:
    options = OPTIONS | {"trainer.max_epochs": math.ceil(400 / max(20, n / 250))}
    model, fitting = timed(Regressor(method, options=options).fit, *draw(n, d))
    (x, y), path = draw(n, d, seed=1), folder / "model.pt"
    _, passing = timed(forward_pass(model, x))
    times = {"fit": (n, fitting), "save": (n, timed(model.save, path)[1]), "load": (n, timed(load, path)[1])}
    times |= {name: patiently(work, n) for name, work in operations(model, x, y).items()}
    case = {"method": method, "rows": n, "targets": d, "K": model.facts_["K"]}
    for name, (count, taken) in times.items():
        figures = {"us_a_row": 1e6 * taken / count, "passes": taken / count / (passing / n)}
        yield {"operation": name} | case | {"timed": count, "seconds": taken} | figures
    if n >= 100_000:
        np.savez(folder / "new.npz", x, y)
        yield {"peak_gb": process(PREDICT, path, folder / "new.npz")[1]} | case


def run(
    methods: Sequence[str] = tuple(choices("method")),
    sizes: Sequence[int] = (1000, 100_000),
    targets: Sequence[int] = (2, 16),
) -> list[dict]:
    warm_up()
    with TemporaryDirectory() as name, TemporaryDirectory() as spare:
        # The first command imports Hydra and matplotlib.
        through_interfaces("mse", Path(spare))
        rows = [through_interfaces(method, Path(name)) for method in methods]
        cases = product(("mdn", "sls"), sizes, targets)
        sized = [row for case in cases for row in at_size(*case, Path(name))]
    return rows + sorted(sized, key=lambda row: "peak_gb" in row)
