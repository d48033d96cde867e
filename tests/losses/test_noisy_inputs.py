import pytest
import torch
from scipy import optimize, stats
from torch.testing import assert_close

from torchregress import losses as L
from torchregress._utils.errors import InputError
from torchregress.losses import Objective


def noisy_line(n):
    """Slope 2, which least squares flattens to 1.6."""
    x = torch.randn(n, 1)
    return x + 0.5 * torch.randn(n, 1), 2 * x + 0.3 * torch.randn(n, 1)


def slope(x, y):
    return torch.linalg.lstsq(x, y).solution


def test_propagated_covariances_match_scipy():
    model, x, y = torch.nn.Linear(3, 2).requires_grad_(False), torch.randn(4, 3), torch.randn(4, 2)
    root = torch.randn(5, 5)
    joint, mixing = root @ root.T + torch.eye(5), torch.cat([-model.weight, torch.eye(2)], 1)
    loss = L.StructuralEIVLoss(model, joint[:3, :3], joint[3:, 3:], joint[3:, :3])
    expected = -stats.multivariate_normal.logpdf(y - model(x), cov=mixing @ joint @ mixing.T).mean()
    assert loss(x, y).item() == pytest.approx(expected, rel=1e-4)
    correlation = (joint / torch.outer(joint.diagonal(), joint.diagonal()).sqrt())[3:, :3]
    assert_close(
        L.StructuralEIVLoss(model, joint[:3, :3], joint[3:, 3:], None, correlation)(x, y), loss(x, y)
    )


def test_a_square_sigma_in_the_call_is_for_rows():
    loss = L.FunctionalEIVLoss(torch.nn.Linear(2, 1), sigma_y=0.1)
    x, y, sigma = torch.randn(2, 2), torch.randn(2, 1), torch.rand(2, 2)
    assert_close(loss(x, y, sigma_x=sigma), loss(x, y, sigma_x=sigma.square().diag_embed()))
    with pytest.raises(InputError, match="does not fit"):
        loss(torch.randn(3, 2), torch.randn(3, 1), sigma_x=sigma)


def test_orthogonal_distance_and_its_gradient_match_a_direct_search():
    def distance(a):
        return optimize.minimize_scalar(
            lambda u: ((u - 1) / 0.5) ** 2 + ((2 - a * u**2) / 0.3) ** 2, (1, 2)
        ).fun

    a = torch.tensor(1.0, requires_grad=True)
    loss = L.OrthogonalDistanceRegressionLoss(lambda x: a * x**2, 0.5, 0.3, max_iterations=10)
    value = loss(torch.ones(1, 1), torch.full((1, 1), 2))
    value.backward()
    assert value.item() == pytest.approx(distance(1), rel=1e-3)
    assert a.grad.item() == pytest.approx((distance(1.001) - distance(0.999)) / 0.002, rel=1e-3)


def test_orthogonal_distance_finds_yorks_line(fit):
    """Pearson's ten points with York's weights."""
    x = torch.tensor([0, 0.9, 1.8, 2.6, 3.3, 4.4, 5.2, 6.1, 6.5, 7.4])[:, None]
    y = torch.tensor([5.9, 5.4, 4.4, 4.6, 3.5, 3.7, 2.8, 2.8, 2.4, 1.5])[:, None]
    x_error = torch.tensor([1000, 1000, 500, 800, 200, 80, 60, 20, 1.8, 1])[:, None].rsqrt()
    y_error = torch.tensor([1, 1.8, 4, 8, 20, 20, 70, 70, 100, 500])[:, None].rsqrt()
    fitted = fit(
        L.OrthogonalDistanceRegressionLoss(), {"x": x, "y": y, "x_error": x_error, "y_error": y_error}
    )
    assert (fitted.slopes.item(), fitted.intercepts.item()) == pytest.approx((-0.480533, 5.479910), rel=1e-3)


@pytest.mark.parametrize(
    ("cls", "expected"), [(L.OrthogonalDistanceRegressionLoss, 2), (L.FunctionalEIVLoss, 1.6)]
)
def test_which_methods_remove_attenuation(cls, expected, fit):
    (x, y), loss = noisy_line(4000), cls()
    fitted = fit(loss, {"x": x, "y": y, "x_error": torch.full_like(x, 0.5)})
    assert fitted.slopes.item() == pytest.approx(expected, abs=0.06)
    new = {"x": torch.zeros(2, 1), "x_error": torch.tensor([[0.0], [1.0]])}
    variance = loss.distribution(Objective.of(loss).outputs(fitted.network, new)).variance.flatten()
    assert_close(variance[1] - variance[0], fitted.slopes[0, 0] ** 2)


@pytest.mark.parametrize("unit", [1e-6, 1.0])
def test_regression_calibration_removes_attenuation(unit):
    x, y = noisy_line(20_000)
    calibration = L.RegressionCalibration(0.5 * unit)
    assert slope(calibration.fit_transform(x * unit) / unit, y).item() == pytest.approx(2, abs=0.03)
    assert calibration.posterior(x * unit)[1].item() / unit**2 == pytest.approx(0.2, abs=0.01)
    mean, covariance = calibration.posterior(x[:3] * unit, torch.zeros(3, 1))
    assert_close((mean / unit, covariance / unit**2), (x[:3], torch.zeros(3, 1, 1)))


def test_simex_reaches_the_extrapolation_of_the_exact_slopes():
    simex = L.SIMEX(lambda: None, lambda _, x, y: slope(x, y).mul, 0.5, n_simulations=4)
    with pytest.raises(RuntimeError, match="fit"):
        simex.predict(torch.ones(1, 1))
    assert simex.weights == pytest.approx([3, -0.4, -1.8, -1.2, 1.4])
    expected = sum(w * 2 / (1.25 + 0.25 * at) for w, at in zip(simex.weights, simex.lambdas, strict=True))
    assert simex.fit(*noisy_line(20_000)).predict(torch.ones(1, 1)).item() == pytest.approx(
        expected, abs=0.04
    )


@pytest.mark.parametrize("mode", ["mc", "hybrid"])
@pytest.mark.parametrize("sigma", [0.3, torch.eye(12) + 0.5])
def test_sampling_modes_are_exact_for_a_line(mode, sigma):
    line, x, y = torch.nn.Linear(12, 2), torch.randn(5, 12), torch.randn(5, 2)
    sampled, tangent = (
        L.FunctionalEIVLoss(line, sigma, 0.5, reduction="none", mode=each) for each in (mode, "analytical")
    )
    torch.testing.assert_close(sampled(x, y), tangent(x, y))
    L.check_loss(sampled, 2, train=False)
    L.check_loss(L.FunctionalEIVLoss(mode=mode), 2)


@pytest.mark.parametrize(
    ("mode", "mean", "variance"), [("analytical", 1, 1), ("hybrid", 1.25, 1), ("mc", 1.25, 1.125)]
)
def test_each_mode_has_its_moments_of_a_square(mode, mean, variance):
    # For X ~ N(x, σ²), X² has the mean x² + σ² and the variance 4 x² σ² + 2 σ⁴.
    found = L.FunctionalEIVLoss(torch.square, 0.5, mode=mode, n_samples=512).prediction(torch.ones(1, 1))
    assert (found.mean.item(), found.variance.item()) == pytest.approx((mean, variance), rel=0.01)
