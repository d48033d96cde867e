"""The estimator, on tensors. It splits the rows, trains and calibrates."""

from spots import CNN, draw

from torchregress import Regressor


def fit(method: str = "sls") -> Regressor:
    return Regressor(method, backbone=CNN()).fit(*draw(3200, seed=0))


if __name__ == "__main__":
    model = fit()
    model.save("regressor.pt")
    images, sources = draw(1000, seed=3)
    regions = model.predict_region(images)
    print(f"Coverage {regions.contains(sources).float().mean():.1%}")
    print(f"Mean area {regions.log_volume().exp().mean():.0f} mm²")
