"""Price motor policies as frequency times severity, and say how bad a large claim can be."""

import numpy as np
import pandas as pd

from torchregress import Regressor, metrics

RELATIVITIES = {"city": 1.5, "town": 1.0, "village": 0.8}


def policies(n: int, random: np.random.Generator) -> pd.DataFrame:
    """Claims are likelier in cities and for young drivers. Their sizes have a Pareto tail."""
    area = random.choice(list(RELATIVITIES), n, p=[0.3, 0.5, 0.2])
    table = pd.DataFrame({"area": area, "band": random.integers(1, 4, n), "years": random.uniform(0.1, 1, n)})
    rate = 0.4 * table["area"].map(RELATIVITIES) * np.where(table["band"] == 1, 2, 1)
    return table.assign(claims=random.poisson(rate * table["years"]), size=2000 * random.pareto(3, n))


def main() -> dict[str, float]:
    random, factors = np.random.default_rng(0), ["area", "band"]
    past, new = policies(8000, random), policies(8000, random)
    # Naming `band` makes its numbers the levels of a factor.
    options = {"backbone": "linear", "backbone.base": {"area": "commonest", "band": 2}, "calibration": "none"}
    frequency = Regressor("poisson", options=options).fit(
        past[factors], past["claims"], exposure=past["years"]
    )
    claimed = past[past["claims"] > 0]
    severity = Regressor("burr", options=options).fit(claimed[factors], claimed["size"])

    table = frequency.coefficient_table()
    print(table[["relativity", "relativity_lower", "relativity_upper", "p_value"]].round(3))
    ranked = frequency.predict(new[factors], exposure=new["years"]), new["claims"], new["years"]
    print("actual / expected by band:", metrics.actual_vs_expected(*ranked).ratio.numpy().round(2))
    premiums = frequency.predict(new[factors], exposure=1) * severity.predict(new[factors])
    figures = {
        "city relativity": table.loc["area=city", "relativity"],
        "gini": metrics.gini(*ranked).item(),
        "lift": metrics.lift(*ranked).item(),
        "mean premium": premiums.mean(),
        "beyond 99.5%": np.mean(new["size"] > severity.predict_quantiles(new[factors], 0.995)[:, 0]),
        "tail mean": severity.predict_tail_means(new[factors], 0.995).mean(),
    }
    print(*(f"{name}: {value:.4g}" for name, value in figures.items()), sep="\n")
    return figures


if __name__ == "__main__":
    main()
