"""Published linear fits, and held-out scores beside statsmodels and lifelines.

The data folder holds the CSV files named below.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy import stats
from sklearn.metrics import mean_tweedie_deviance

from torchregress import Regressor

SPLITS, TEST_SHARE, POWER = 5, 0.2, 1.5

TOBIT = {
    "intercept": 8.1742,
    "age": -0.1793,
    "yearsmarried": 0.5541,
    "religiousness": -1.6862,
    "occupation": 0.3261,
    "rating": -2.2850,
}
ROBUST = ("tukey", "adaptive_robust", "cauchy", "student_t", "barron", "huber")


def linear(method: str, X: pd.DataFrame, y: pd.Series, **roles: Any) -> Regressor:
    return Regressor(method, options={"backbone": "linear", "calibration": "none"}).fit(X, y, **roles)


def term(model: Regressor, name: str) -> float:
    return model.model_.coefficients().loc[name].item()


def log_likelihood(model: Regressor, X: pd.DataFrame, y: pd.Series, side: Any = 0) -> float:
    """The sum over rows, whose `side` is 1 where they are censored from the right, and -1 from the left."""
    law, values = model.predict_distribution(X), torch.tensor(y.to_numpy(float))
    below, density = law.cdf(values).numpy(), law.log_prob(values).numpy()
    side = np.broadcast_to(side, len(y))
    return density[side == 0].sum() + np.log(below[side < 0]).sum() + np.log1p(-below[side > 0]).sum()


def published(data: Path) -> Iterator[tuple[str, str, str, float, float]]:
    """The data set, method and quantity, our value and the published one."""
    table = pd.read_csv(data / "pearson_york.csv")
    errors = {"x_error": {"x": table["w_x"] ** -0.5}, "y_error": table["w_y"] ** -0.5}
    model = linear(method := "orthogonal_distance_regression", table[["x"]], table["y"], **errors)
    for name, value in (("intercept", 5.479910), ("x", -0.480533)):
        yield "pearson_york", method, name, term(model, name), value

    table = pd.read_csv(data / "affairs.csv")
    X, y = table[list(TOBIT)[1:]], table["affairs"]
    model = linear(method := "censored_gaussian", X, y, lower=y.where(y > 0, -np.inf), upper=y)
    for name, value in TOBIT.items():
        yield "affairs", method, name, term(model, name), value
    yield "affairs", method, "log scale", model.predict_distribution(X).stddev[0].log().item(), 2.1099
    yield "affairs", method, "log-likelihood", log_likelihood(model, X, y, np.where(y > 0, 0, -1)), -705.576

    table = pd.read_csv(data / "nmes1988.csv")
    X, y = table[["hospital", "health", "chronic", "gender", "school", "insurance"]], table["visits"]
    for method, value in (("poisson", -17971.6), ("negative_binomial", -12170.6)):
        yield "nmes1988", method, "log-likelihood", log_likelihood(linear(method, X, y), X, y), value

    # The published slope is that of least trimmed squares, which other robust fits only approach.
    table = pd.read_csv(data / "stars_cyg.csv")
    for method in ROBUST:
        model = linear(method, table[["log_Te"]], table["log_light"])
        yield "stars_cyg", method, "log_Te", term(model, "log_Te"), 3.05


@dataclass
class Task:
    """A table with its columns' roles."""

    table: pd.DataFrame
    target: str
    roles: dict[str, str] = field(default_factory=dict)

    def parts(self, rows: np.ndarray) -> tuple[pd.DataFrame, pd.Series, dict[str, pd.Series]]:
        table = self.table[rows]
        roles = {role: table[name] for role, name in self.roles.items()}
        return table.drop(columns=[self.target, *self.roles.values()]), table[self.target], roles

    def design(self, train: np.ndarray) -> pd.DataFrame:
        """Standardised numbers for a peer: dummies for categories, and the median and a flag for gaps."""
        X = self.parts(np.ones_like(train))[0]
        gaps = X.isna().loc[:, X.isna().any()].add_suffix("_missing")
        X = pd.get_dummies(X.join(gaps), drop_first=True).astype(float)
        X = X.fillna(X[train].median())
        return (X - X[train].mean()) / X[train].std()


def counts(task: Task, method: str, train: np.ndarray) -> dict[str, float]:
    import statsmodels.api as sm

    kind = sm.Poisson if method == "poisson" else sm.NegativeBinomial
    design, y = sm.add_constant(task.design(train)), task.table[task.target]
    fitted = kind(y[train], design[train]).fit(disp=0, maxiter=500)
    mean, size = fitted.predict(design[~train]), 1 / fitted.params.get("alpha", np.nan)
    peer = stats.poisson(mean) if method == "poisson" else stats.nbinom(size, size / (size + mean))
    model = Regressor(method).fit(*task.parts(train)[:2])
    return {
        "ours": -log_likelihood(model, *task.parts(~train)[:2]) / np.sum(~train),
        "peer": -peer.logpmf(y[~train]).mean(),
    }


def amounts(task: Task, method: str, train: np.ndarray) -> dict[str, float]:
    import statsmodels.api as sm

    (X, y, roles), (X_test, y_test, test_roles) = task.parts(train), task.parts(~train)
    design, family = sm.add_constant(task.design(train)), sm.families.Tweedie(var_power=POWER)
    fitted = sm.GLM(y, design[train], family, **roles).fit()
    peer = fitted.predict(design[~train], **test_roles)
    model = Regressor(method, options={"method.p": POWER}).fit(X, y, **roles)
    ours = model.predict(X_test, **test_roles)
    return {
        "ours": mean_tweedie_deviance(y_test, ours, power=POWER),
        "peer": mean_tweedie_deviance(y_test, peer, power=POWER),
        # Matching the total costs deviance, which this charges the peer too.
        "peer_matching_total": mean_tweedie_deviance(y_test, peer * y.sum() / fitted.mu.sum(), power=POWER),
        "total_ratio": ours.sum() / y_test.sum(),
        "peer_total_ratio": peer.sum() / y_test.sum(),
    }


def times(task: Task, method: str, train: np.ndarray) -> dict[str, float]:
    import lifelines

    peer = lifelines.LogNormalAFTFitter() if method == "aft" else lifelines.WeibullAFTFitter()
    design = task.design(train).join(task.table[[task.target, task.roles["event"]]])
    (X, y, roles), (X_test, y_test, test_roles) = task.parts(train), task.parts(~train)
    model = Regressor(method).fit(X, y, **roles)
    return {
        "ours": -log_likelihood(model, X_test, y_test, 1 - test_roles["event"]) / len(y_test),
        "peer": -peer.fit(design[train], task.target, task.roles["event"]).score(design[~train]),
    }


def compare(task: Task, method: str, score: Callable[..., dict[str, float]]) -> dict[str, Any]:
    """Means over random splits. The peer trains on the rows that we hold out for calibration too."""
    n = len(task.table)
    splits = (np.random.default_rng(seed).permutation(n) >= TEST_SHARE * n for seed in range(SPLITS))
    scores = pd.DataFrame([score(task, method, train) for train in splits])
    excess = scores["ours"] - scores["peer"]
    verdict = {"standard_error": excess.sem(), "no_worse": bool(excess.mean() <= 2 * excess.sem())}
    return scores.mean().to_dict() | verdict


def training_total(task: Task) -> float:
    """The predicted total over the actual one, for a model that trains on every row."""
    X, y, roles = task.parts(np.ones(len(task.table), bool))
    return (
        Regressor("tweedie", options={"calibration": "none"}).fit(X, y, **roles).predict(X, **roles).sum()
        / y.sum()
    )


def held_out(data: Path) -> Iterator[dict]:
    other_counts = ["nvisits", "ovisits", "novisits", "emergency", "hospital"]
    nmes = Task(pd.read_csv(data / "nmes1988.csv").drop(columns=other_counts), "visits")
    cars = pd.read_csv(data / "datacar.csv").drop(columns=["clm", "numclaims"])
    claims = Task(cars, "claimcst0", {"exposure": "exposure"})
    gbsg2 = Task(pd.read_csv(data / "gbsg2.csv"), "time", {"event": "cens"})
    serum = pd.read_csv(data / "flchain.csv").drop(columns="chapter").query("futime > 0")
    flchain = Task(serum, "futime", {"event": "death"})
    for name, task, methods, score, quantity in (
        ("nmes1988", nmes, ("poisson", "negative_binomial"), counts, "held-out NLL"),
        ("gbsg2", gbsg2, ("aft", "weibull_aft"), times, "held-out NLL"),
        ("flchain", flchain, ("aft", "weibull_aft"), times, "held-out NLL"),
        ("datacar", claims, ("tweedie",), amounts, "held-out deviance"),
    ):
        for method in methods:
            yield {"dataset": name, "method": method, "quantity": quantity} | compare(task, method, score)
    yield {
        "dataset": "datacar",
        "method": "tweedie",
        "quantity": "training total",
        "ours": training_total(claims),
    }


def run(data: Path) -> list[dict]:
    names = ("dataset", "method", "quantity", "ours", "published")
    return [*(dict(zip(names, row, strict=True)) for row in published(data)), *held_out(data)]
