"""One target: the default `Regressor` beside NGBoost and MAPIE, on the standard splits of five UCI sets.

All three get the same training rows, in turn, on one thread, and hold out what they need from them.
  ngboost  its default Normal and trees of depth 3: up to 2000, stopped 50 after the best on a fifth of
           the rows, and cut back to that best. Its interval is the Normal's own, so it need not cover.
  mapie    conformalised quantile regression on up to 500 histogram-boosted trees with early stopping,
           with one correction for both ends from a fifth of the rows. It has no density.
Intervals are for 90%. Each `ours_over` column is our figure over that row's, so below 1 we are ahead.
The data folder holds uci_<name>.csv, with the target last, and the test rows in uci_test_splits.npz.
"""

from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import geometric_mean

import numpy as np
import pandas as pd

from benchmarks.peers import MapieBox, NGBoost, Ours, installed, warm_up
from benchmarks.timing import timed

NAMES = ("concrete", "energy", "kin8nm", "power", "yacht")
QUICK = {"names": ("yacht",), "splits": 1}


def score(fit: Callable, table: np.ndarray, tested: np.ndarray, seed: int) -> dict[str, float]:
    (x, y), (x_test, y_test) = (
        np.hsplit(rows, [-1]) for rows in (np.delete(table, tested, 0), table[tested])
    )
    model, taken = timed(fit, x, y, seed)
    lower, upper = model.predict_interval(x_test)
    return {
        "nll": -model.log_prob(x_test, y_test).mean() if hasattr(model, "log_prob") else np.nan,
        "width": (upper - lower).mean(),
        "coverage": ((lower <= y_test) & (y_test <= upper)).mean(),
        "fit_s": taken,
    }


def compare(data: Path, name: str, fits: dict[str, Callable], splits: int) -> pd.DataFrame:
    table = pd.read_csv(data / f"uci_{name}.csv").to_numpy(float)
    rows = [
        {"dataset": name, "model": model} | score(fit, table, tested, seed)
        for seed, tested in enumerate(np.load(data / "uci_test_splits.npz")[name][:splits])
        for model, fit in fits.items()
    ]
    means = pd.DataFrame(rows).groupby(["dataset", "model"], sort=False, as_index=False).mean()
    return means.assign(
        ours_over_width=means.width[0] / means.width, ours_over_s=means.fit_s[0] / means.fit_s
    )


def run(data: Path, names: Sequence[str] = NAMES, splits: int = 2) -> list[dict]:
    """The mean over splits for each set and model, then each peer over all sets."""
    fits = installed({"ours": Ours, "ngboost": NGBoost, "mapie": MapieBox})
    warm_up()
    each = pd.concat([compare(data, name, fits, splits) for name in names]).assign(splits=splits)
    total = each.groupby("model").fit_s.sum()
    overall = [
        {
            "peer": peer,
            "geometric_mean_ours_over_width": geometric_mean(each.ours_over_width[each.model == peer]),
            "total_ours_over_s": total["ours"] / total[peer],
        }
        for peer in list(fits)[1:]
    ]
    return each.to_dict("records") + overall
