"""The point prediction: each `effort` beside CatBoost, LightGBM and RealMLP, on the same rows.

All run in turn on one thread, and hold out what they need from the training rows. Ours alone also keeps rows
back to calibrate, or pays for CV+.
  catboost  its defaults, stopped on a fifth of the rows
  lightgbm  five of them at a learning rate of 0.05, each stopped on its own fifth, and averaged
  realmlp   pytabkit's RealMLP_TD_Regressor, with its defaults
`over_catboost` is the RMSE over CatBoost's. The data folder holds arena/<name>.csv: TabArena's regression
tables (Erickson et al., 2025), with the columns `target` and `test`, which marks the first split's test rows.
"""

import logging
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from statistics import geometric_mean

import numpy as np
import pandas as pd
from sklearn.model_selection import KFold, train_test_split

from benchmarks.peers import installed, warm_up
from benchmarks.timing import timed
from torchregress import Regressor

NAMES = ("airfoil", "concrete", "fiat500", "fish_toxicity", "insurance", "wine_quality", "miami", "houses")
QUICK = {"names": ("fish_toxicity",), "efforts": ("fast",)}


class CatBoost:
    package = "catboost"

    def __init__(self, x: pd.DataFrame, y: np.ndarray) -> None:
        from catboost import CatBoostRegressor

        x, x_held, y, y_held = train_test_split(x, y, test_size=0.2, random_state=0)
        labels = list(x.select_dtypes("category"))
        model = CatBoostRegressor(cat_features=labels, thread_count=1, verbose=0, allow_writing_files=False)
        self.predict = model.fit(x, y, eval_set=(x_held, y_held), early_stopping_rounds=100).predict


class LightGBM:
    package = "lightgbm"

    def __init__(self, x: pd.DataFrame, y: np.ndarray) -> None:
        import lightgbm

        settings = {"learning_rate": 0.05, "early_stopping_round": 50, "num_threads": 1, "verbose": -1}
        self.models = []
        for parts in KFold(5, shuffle=True, random_state=0).split(x):
            training, held = (lightgbm.Dataset(x.iloc[rows], y[rows]) for rows in parts)
            self.models.append(lightgbm.train(settings, training, 2000, [held]))

    def predict(self, x: pd.DataFrame) -> np.ndarray:
        return np.mean([model.predict(x) for model in self.models], 0)


class RealMLP:
    package = "pytabkit"

    def __init__(self, x: pd.DataFrame, y: np.ndarray) -> None:
        from pytabkit import RealMLP_TD_Regressor

        logging.getLogger("pytorch_lightning").setLevel(logging.ERROR)
        self.predict = RealMLP_TD_Regressor(device="cpu", n_threads=1, random_state=0).fit(x, y).predict


def ours(x: pd.DataFrame, y: np.ndarray, effort: str) -> Regressor:
    return Regressor(options={"effort": effort}).fit(x, y)


def compare(path: Path, fits: dict[str, Callable]) -> list[dict]:
    x = pd.read_csv(path)
    y, tested = x.pop("target").to_numpy(float), x.pop("test").to_numpy(bool)
    # LightGBM refuses some characters in a name.
    x = x.set_axis([f"x{j}" for j in range(x.shape[1])], axis=1)
    x = x.astype(dict.fromkeys(x.select_dtypes(exclude="number"), "category"))
    rows = []
    for name, fit in fits.items():
        model, taken = timed(fit, x[~tested], y[~tested])
        rmse = np.sqrt(np.mean((model.predict(x[tested]) - y[tested]) ** 2))
        rows.append({"dataset": path.stem, "model": name, "rmse": rmse, "fit_s": taken})
    reference = next((row["rmse"] for row in rows if row["model"] == "catboost"), np.nan)
    return [row | {"over_catboost": row["rmse"] / reference} for row in rows]


def run(data: Path, names: Sequence[str] = NAMES, efforts: Sequence[str] = ("fast", "default")) -> list[dict]:
    """Each table and model, then each model over all tables."""
    fits = {effort: partial(ours, effort=effort) for effort in efforts}
    fits |= installed({"catboost": CatBoost, "lightgbm": LightGBM, "realmlp": RealMLP})
    warm_up()
    rows = [row for name in names for row in compare(data / "arena" / f"{name}.csv", fits)]
    overall = [
        {"model": model, "over_catboost": geometric_mean(part.over_catboost), "total_fit_s": part.fit_s.sum()}
        for model, part in pd.DataFrame(rows).groupby("model", sort=False)
    ]
    return rows + overall
