"""The memory and time of `torchregress predict` on a million rows, and on a tenth of them."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.timing import COMMAND, process
from torchregress import Regressor
from torchregress.tables import write_batches

FEATURES = 20
QUICK = {"rows": 10_000}


def tables(rows: int) -> Iterator[pd.DataFrame]:
    generator, size = np.random.default_rng(0), min(rows, 50_000)
    for _ in range(rows // size):
        table = pd.DataFrame(generator.normal(size=(size, FEATURES)).round(4)).add_prefix("x")
        yield table.assign(town=generator.choice(["Oslo", "Bern", "Lima"], size))


def predicting(folder: Path, rows: int) -> tuple[float, float]:
    write_batches(folder / "new.csv", tables(rows))
    options = [f"model={folder}/model.pt", f"input={folder}/new.csv", f"output={folder}/out.csv"]
    return process(COMMAND, "predict", *options)


def run(rows: int = 1_000_000) -> list[dict]:
    X = next(tables(2000))
    y = X["x0"] + np.random.default_rng(1).exponential(size=len(X))
    with tempfile.TemporaryDirectory() as name:
        Regressor(options={"trainer.max_epochs": 5}).fit(X, y).save(Path(name) / "model.pt")
        tenth, whole = (predicting(Path(name), count) for count in (rows // 10, rows))
    figures = {
        f"predict {rows:,} rows, peak GB": (whole[1], 1.5),
        f"predict {rows:,} rows / a tenth of them, time": (whole[0] / tenth[0], 12),
    }
    return [{"name": name, "value": value, "limit": limit} for name, (value, limit) in figures.items()]
