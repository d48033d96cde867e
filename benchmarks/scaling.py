"""A sweep on two cores beside one, and the time and memory of ten times the rows. Needs Linux and joblib.

Everything runs through the command line, so start-up, checkpoints and reports all count.
"""

import json
import math
import os
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd

from torchregress.tables import write_batches

TRAIN = Path(__file__).parents[1] / "train.py"
FEATURES = 20
QUICK = {"jobs": 2, "job_seconds": 1, "sizes": (20_000,)}

# With no validation there is no early stopping, so that every job does the same work.
JOB = ["method=mdn", "method.K=4", "trainer.validation_fraction=0"]


def command(overrides: list[str], cores: int = 1) -> tuple[float, float]:
    """The seconds and peak gigabytes of a command that may use this many cores."""
    allowed, started = sorted(os.sched_getaffinity(0))[:cores], time.perf_counter()
    # The child reports its own peak. Seen from here it would include that of this process before the exec.
    code = (
        f"import os, runpy; os.sched_setaffinity(0, {allowed});"
        f"runpy.run_path({str(TRAIN)!r}, run_name='__main__');"
        "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
    )
    printed = subprocess.check_output([sys.executable, "-c", code, *overrides, "trainer.progress=false"])
    return time.perf_counter() - started, int(printed.split()[-1]) * 1024 / 1e9


def epoch_seconds(folder: Path) -> float:
    return float(pd.read_csv(folder / "logs.csv").query("stage == 'network'")["seconds"].median())


def sweep(root: Path, jobs: int, job_seconds: float) -> list[dict]:
    command([*JOB, "trainer.max_epochs=20", f"output_dir={root / 'trial'}"])
    epochs = math.ceil(1.15 * job_seconds / epoch_seconds(root / "trial"))
    rows: list[dict] = []
    for cores in (1, 2):
        folder = root / f"cores{cores}"
        launcher = ["hydra/launcher=joblib", f"hydra.launcher.n_jobs={cores}"] * (cores > 1)
        overrides = [*JOB, f"trainer.max_epochs={epochs}", f"seed=range({jobs})", f"output_dir={folder}"]
        seconds, _ = command(["-m", *launcher, *overrides], cores)
        fits = [json.loads(path.read_text())["fit_seconds"] for path in folder.glob("*/metrics.json")]
        speed_up = rows[0]["seconds"] / seconds if rows else 1.0
        figures = {"jobs": len(fits), "shortest_job": min(fits), "seconds": seconds, "speed_up": speed_up}
        rows.append({"benchmark": "sweep", "cores": cores} | figures)
    return rows


def draw(n: int, rng: np.random.Generator) -> pd.DataFrame:
    x = rng.normal(size=(n, FEATURES))
    y = np.sin(2 * x[:, 0]) + x[:, 1] * x[:, 2] + (0.2 + 0.2 * np.abs(x[:, 3])) * rng.normal(size=n)
    return pd.DataFrame(x).add_prefix("x").assign(y=y)


def growth(root: Path, sizes: tuple[int, ...]) -> list[dict]:
    rows: list[dict] = []
    for n in sizes:
        # A little more than n, since some rows calibrate and test.
        path, rng = root / f"{n}.parquet", np.random.default_rng(0)
        write_batches(path, [*(draw(n // 10, rng) for _ in range(10)), draw(5000 + n // 99, rng)])
        data = ["dataset=table", f"dataset.path={path}", "dataset.target=y", "trainer.test_fraction=0.01"]
        for reading, limit in (("in memory", "null"), ("streamed", sizes[0] // 2)):
            folder = root / f"{n}-{limit}"
            settings = ["trainer.max_epochs=3", "trainer.batch_size=256", f"trainer.rows_in_memory={limit}"]
            _, peak = command([*data, *settings, f"output_dir={folder}"])
            seconds = epoch_seconds(folder)
            first = next((row["epoch_seconds"] for row in rows if row["reading"] == reading), seconds)
            trained = json.loads((folder / "metrics.json").read_text())["n_train"]
            figures = {"epoch_seconds": seconds, "epoch_ratio": seconds / first, "peak_gb": peak}
            rows.append({"benchmark": "rows", "reading": reading, "rows": trained} | figures)
    return rows


def run(jobs: int = 8, job_seconds: float = 30, sizes: tuple[int, ...] = (100_000, 1_000_000)) -> list[dict]:
    """One row for each number of cores, then one for each size of table and way of reading it."""
    with TemporaryDirectory() as root:
        return sweep(Path(root), jobs, job_seconds) + growth(Path(root), sizes)
