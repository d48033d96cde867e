"""Estimate each galaxy's redshift as a density, and a survey's redshifts as the stack of those."""

import numpy as np

from torchregress import Regressor, metrics

GRID = np.linspace(0, 2, 201)


def galaxies(n: int, random: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """A sharp colour, which repeats with the redshift and so leaves several peaks, and a vague magnitude."""
    z = random.gamma(1.5, 0.25, n)
    return np.column_stack([random.normal(np.sin(6 * z), 0.1), random.normal(z, 0.3)]), z


def main() -> dict[str, float]:
    random = np.random.default_rng(0)
    (X, z), (survey, truth) = galaxies(2000, random), galaxies(2000, random)
    model = Regressor(options={"point": "median", "method.members": 1}).fit(X, z)

    densities, points = model.predict_density(survey, GRID), model.predict(survey)
    stacked = densities.mean(0)
    figures = {
        "mean redshift of the stack": stacked @ GRID / stacked.sum(),
        "true mean redshift": truth.mean(),
        "probability below 0": model.predict_distribution(survey).cdf(0.0).max().item(),
        "CDE loss": metrics.cde_loss(densities, truth, GRID).item(),
        "bias": metrics.bias(points, truth, scaled=True).item(),
        "NMAD": metrics.nmad(points, truth, scaled=True).item(),
        "outlier rate": metrics.outlier_rate(points, truth, scaled=True).item(),
    }
    print(*(f"{name}: {value:.3f}" for name, value in figures.items()), sep="\n")
    return figures


if __name__ == "__main__":
    main()
