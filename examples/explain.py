"""Find which columns move a delivery's time, and which only make it less certain."""

import numpy as np
import pandas as pd

from torchregress import Regressor


def deliveries(n: int, random: np.random.Generator) -> tuple[pd.DataFrame, pd.Series]:
    """Distance sets the time, snow triples its noise, and the parcel's weight does nothing."""
    X = pd.DataFrame({"km": random.uniform(1, 30, n), "kg": random.exponential(2, n)})
    X["weather"] = random.choice(["clear", "snow"], n)
    return X, 30 + 2 * X["km"] + np.where(X["weather"] == "snow", 9, 3) * random.normal(size=n)


def main() -> tuple[pd.DataFrame, pd.DataFrame]:
    random = np.random.default_rng(0)
    model = Regressor(options={"effort": "fast"}).fit(*deliveries(1500, random))
    X, minutes = deliveries(1000, random)
    importances, weather = model.feature_importances(X, minutes), model.partial_effect(X, "weather")
    print(importances.round(3), weather.round(1), sep="\n")
    return importances, weather


if __name__ == "__main__":
    main()
