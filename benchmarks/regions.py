"""Several targets: the size of 90% regions from `sls` and `mdn`, beside an ellipsoid and a box.

All get the same rows, in turn, on one thread, and hold out their own calibration rows from them.
  ellipsoid  up to 500 histogram-boosted trees for each mean, one covariance, and a split-conformal radius.
  mapie      such trees in MAPIE's conformalised quantile regression, each target at coverage 0.9^(1/d).
             That box covers more than it must where the targets are dependent.
The code of the SLS paper is not a package that the benchmarks can install, so it is not among the peers.

On a synthetic design, `size` is the geometric mean of the volume over the smallest possible. On a table it is
the mean of volume^(1/d), with each column mapped to a standard normal by the quantiles of the 70% of rows
that are fitted. Sizes are those of the fit's own calibration, so read them with `coverage`.
The data folder holds multi_<name>.csv, with the two targets last. Without it, only the designs run.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import QuantileTransformer

from benchmarks.peers import COVERAGE, Array, Ellipsoid, MapieBox, Ours, installed, skip, warm_up
from benchmarks.timing import timed
from torchregress.cli.sources import design
from torchregress.methods.config import compose

DESIGNS = ("gaussian", "nongaussian", "bimodal", "varying")
TABLES = ("bias", "house", "casp", "taxi")
TESTED = 4000
QUICK = {"designs": ("bimodal",), "tables": ()}


class Problem(NamedTuple):
    name: str
    fitted: Sequence[Array]
    tested: Sequence[Array]
    size: Callable[[Array], float]
    """From the test rows' log-volumes."""


def designed(name: str, seed: int) -> Problem:
    config, rng = compose({"dataset": f"synthetic_mv_{name}"}).dataset, np.random.default_rng(seed)
    source = design(config)
    draws = (source.draw(n, rng) for n in (config["n_fit"], TESTED))
    fitted, tested = ((rows.features.to_numpy(), rows.y) for rows in draws)
    least = source.smallest_log_volume(tested[0], COVERAGE)
    return Problem(name, fitted, tested, lambda log_volume: np.exp((log_volume - least).mean()))


def tabled(data: Path, name: str, seed: int) -> Problem:
    table = pd.read_csv(data / f"multi_{name}.csv").to_numpy(float)
    fitted, tested = train_test_split(table, train_size=0.7, random_state=seed)
    normal = QuantileTransformer(output_distribution="normal", subsample=None).fit(fitted)
    fitted, tested = (np.hsplit(normal.transform(rows), [-2]) for rows in (fitted, tested[:TESTED]))
    return Problem(name, fitted, tested, lambda log_volume: np.exp(log_volume / 2).mean())


def compare(problem: Problem, fits: dict[str, Callable], seed: int) -> Iterator[dict]:
    first = None
    for name, fit in fits.items():
        model, taken = timed(fit, *problem.fitted, seed)
        covered, log_volume = model.judge(*problem.tested)
        row = {"size": problem.size(log_volume), "coverage": covered.mean(), "fit_s": taken}
        first = first or row
        ratios = {"sls_over_size": first["size"] / row["size"], "sls_over_s": first["fit_s"] / taken}
        yield {"dataset": problem.name, "model": name} | row | ratios


def run(
    data: Path | None = None, designs: Sequence[str] = DESIGNS, tables: Sequence[str] = TABLES, seed: int = 0
) -> list[dict]:
    """One row for each data set and model."""
    if tables and data is None:
        tables = skip("the tables", "they need --data FOLDER")
    problems = [designed(name, seed) for name in designs] + [tabled(data, name, seed) for name in tables]
    fits = {method: partial(Ours, method=method) for method in ("sls", "mdn")}
    fits |= installed({"ellipsoid": Ellipsoid, "mapie": MapieBox})
    warm_up()
    return [row for problem in problems for row in compare(problem, fits, seed)]
