"""Compare two methods on three seeds, and write a paper's table with their paired differences."""

import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

from torchregress.cli import main as torchregress


def main(folder: Path) -> str:
    random = np.random.default_rng(0)
    x = random.normal(size=500)
    pd.DataFrame({"x": x, "y": x + random.standard_t(2.5, 500)}).to_csv(
        folder / "heavy_tails.csv", index=False
    )

    data = ["dataset=table", f"dataset.path={folder / 'heavy_tails.csv'}", "dataset.target=y"]
    sweep = ["-m", "method=gaussian,student_t", "seed=0,1,2", "backbone=linear"]
    torchregress(["train", *sweep, *data, f"output_dir={folder / 'runs'}"])
    table = ["columns=[coverage,nll]", "baseline=gaussian", f"output={folder / 'table.tex'}"]
    torchregress(["compare", str(folder / "runs"), *table])
    return (folder / "table.tex").read_text("utf-8")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.stdout.write(main(Path(scratch)))
