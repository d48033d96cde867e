"""The memory and time of `torchregress predict`: on a million rows, on a tenth of them, and on a few."""

import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd

from torchregress import Regressor
from torchregress.tables import write_batches

FEATURES, ROWS = 20, 1_000_000

# A small go-between measures the command, since a child's peak memory starts from its parent's.
MEASURE = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
print(usage.ru_utime + usage.ru_stime, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9)
"""


def tables(rows: int) -> Iterator[pd.DataFrame]:
    generator, size = np.random.default_rng(0), min(rows, 50_000)
    for _ in range(rows // size):
        table = pd.DataFrame(generator.normal(size=(size, FEATURES)).round(4)).add_prefix("x")
        yield table.assign(town=generator.choice(["Oslo", "Bern", "Lima"], size))


def cost(code: str, *arguments: str) -> tuple[float, float]:
    """The CPU seconds and peak gigabytes of a new Python process."""
    command = [sys.executable, "-c", MEASURE, sys.executable, "-c", code, *arguments]
    seconds, gigabytes = map(float, subprocess.check_output(command).split())
    return seconds, gigabytes


def predicting(folder: Path, rows: int) -> tuple[float, float]:
    write_batches(folder / "new.csv", tables(rows))
    options = [f"model={folder}/model.pt", f"input={folder}/new.csv", f"output={folder}/out.csv"]
    return cost("from torchregress.cli import main; main()", "predict", *options)


def run() -> list[dict]:
    X = next(tables(2000))
    y = X["x0"] + np.random.default_rng(1).exponential(size=len(X))
    with tempfile.TemporaryDirectory() as name:
        Regressor(options={"trainer.max_epochs": 5}).fit(X, y).save(Path(name) / "model.pt")
        small, tenth, whole = (predicting(Path(name), rows) for rows in (100, ROWS // 10, ROWS))
    figures = {
        "predict a million rows, peak GB": (whole[1], 1.5),
        "predict a million rows / 100,000, time": (whole[0] / tenth[0], 12),
        "predict 100 rows / import torch, time": (small[0] / cost("import torch")[0], 2.5),
    }
    return [{"name": name, "value": value, "limit": limit} for name, (value, limit) in figures.items()]


if __name__ == "__main__":
    print(*run(), sep="\n")
