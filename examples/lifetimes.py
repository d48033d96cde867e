"""Estimate ages at death from residents who moved in late in life, and many of whom are still alive."""

import numpy as np
import pandas as pd

from torchregress import Regressor, metrics

SHAPE, SCALE, SMOKING = 7.0, 85.0, 0.9


def residents(n: int, random: np.random.Generator) -> pd.DataFrame:
    """Only those who live until they move in are recorded, and each is then followed for up to 20 years."""
    smoker = random.integers(0, 2, n)
    death, entry = SCALE * SMOKING**smoker * random.weibull(SHAPE, n), random.uniform(60, 85, n)
    last_seen = np.minimum(death, entry + random.uniform(0, 20, n))
    table = pd.DataFrame({"smoker": smoker, "entry": entry, "age": last_seen, "died": death == last_seen})
    return table[death > entry]


def main() -> dict[str, float]:
    random, people = np.random.default_rng(0), pd.DataFrame({"smoker": [0, 1]})
    past, new = residents(30_000, random), residents(3000, random)
    X, y, options = past[["smoker"]], past["age"], {"backbone": "linear", "point": "median"}
    naive = Regressor("weibull_aft", options=options).fit(X, y, event=past["died"])
    model = Regressor("weibull_aft", options=options).fit(X, y, event=past["died"], entry=past["entry"])

    lifetimes, outcomes = model.predict_distribution(new[["smoker"]]), (new["age"], new["died"])
    figures = {
        "median": model.predict(people)[0],
        "median, ignoring entry": naive.predict(people)[0],
        "years left at 80": model.predict_remaining(people, age=80)[0],
        "chance of 90 at 80": model.predict_survival(people, [90], entry=80)[0, 0],
        "concordance": metrics.concordance(lifetimes, *outcomes, entry=new["entry"]).item(),
        "Brier score": metrics.integrated_brier_score(lifetimes, *outcomes, entry=new["entry"]).item(),
    }
    print(*(f"{name}: {value:.3f}" for name, value in figures.items()), sep="\n")
    return figures


if __name__ == "__main__":
    main()
