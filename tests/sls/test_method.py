import numpy as np
import pytest
import torch
from scipy import stats

from torchregress import Regressor
from torchregress._utils.linalg import PrecisionFactor, log_det
from torchregress.data.synthetic.multivariate import CorrelatedGaussian, NonGaussian, TurningArc, TwoModes
from torchregress.distributions import GaussianMixture
from torchregress.distributions.scaling import TargetScaler
from torchregress.frontiers import Components
from torchregress.model.sls import WindowLoss, equal_density_radii, merge_members
from torchregress.regions.union import Union


def arrays(design, n, seed):
    rows = design.draw(n, np.random.default_rng(seed))
    return rows.features.to_numpy(), rows.y


def random_mixture(n, K, d, spread):
    factors = PrecisionFactor(d)(0.3 * torch.randn(n, K, d * (d + 1) // 2))
    return GaussianMixture(torch.randn(n, K), spread * torch.randn(n, K, d), factors)


@pytest.mark.parametrize("d", [1, 2, 6])
@pytest.mark.parametrize("coverage", [0.5, 0.9])
def test_equal_density_radii_hold_the_coverage_of_separate_components(d, coverage):
    law = random_mixture(20, 4, d, spread=1000)
    squared = equal_density_radii(law.log_weights, law.log_weights + log_det(law.factors), d, coverage)
    np.testing.assert_allclose((law.weights.numpy() * stats.chi2.cdf(squared, d)).sum(1), coverage, atol=0.01)


def test_merging_members_keeps_the_mean_and_covariance():
    law = random_mixture(5, 12, 3, spread=1)
    merged = merge_members(law, 4)
    assert merged.centres.shape == (5, 4, 3)
    torch.testing.assert_close(
        (merged.mean, merged.covariance), (law.mean, law.covariance), atol=1e-4, rtol=0
    )


def test_the_window_objective_has_the_gradient_of_the_true_volume():
    def centres(gap, n):
        return torch.stack([torch.zeros(2), torch.stack([gap, 0 * gap])]).expand(n, 2, 2)

    def volume(gap):
        return Union(centres(torch.tensor(gap), 1), factors[:1], torch.ones(1, 2)).log_volume(2**16).exp()

    n, gap = 40_000, torch.tensor(1.2, requires_grad=True)
    factors = torch.eye(2).expand(n, 2, 2, 2)
    parts = Components(torch.zeros(n, 2), centres(gap, n), factors)
    WindowLoss(2, 2, 0.9, TargetScaler(2)).window_objective(torch.ones(n, 2), parts, None).mean().backward()
    assert gap.grad == pytest.approx((volume(1.3) - volume(1.1)).item() / 0.2 / (2 * np.pi), rel=0.05)


def test_a_designs_smallest_volume_matches_the_closed_form():
    design = CorrelatedGaussian()
    ellipsoid = 4 / 3 * np.pi * stats.chi2.ppf(0.9, 3) ** 1.5 * np.linalg.det(design.modes[0].cov) ** 0.5
    assert design.smallest_log_volume(np.zeros((1, 8)), 0.9)[0] == pytest.approx(np.log(ellipsoid), abs=0.01)


@pytest.mark.parametrize(
    ("design", "rows", "limit"),
    [
        (CorrelatedGaussian(), 1400, 1.1),
        (TwoModes(), 1400, 1.15),
        (NonGaussian(), 1400, 1.35),
        (TurningArc(), 3000, 1.35),
    ],
    ids=lambda value: type(value).__name__ if hasattr(value, "draw") else "",
)
def test_default_regions_cover_and_are_nearly_the_smallest(design, rows, limit):
    model = Regressor("sls").fit(*arrays(design, rows, 1))
    x, y = arrays(design, 4000, 2)
    assert model.predict_region(x).contains(y).float().mean() == pytest.approx(0.9, abs=0.06)
    assert isinstance(model.facts_["window_kept"], bool)
    assert (model.facts_["K"] == 1) == (type(design) is CorrelatedGaussian)

    log_volume = model.calibrate(x, y).predict_region(x[:200]).log_volume().mean().item()
    assert 0.95 < np.exp(log_volume - design.smallest_log_volume(x[:200], 0.9).mean()) < limit


def test_validation_keeps_the_window_where_one_ellipsoid_is_too_simple():
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(8000, 1)), rng.exponential(size=8000)
    options = {
        "method.K": 1,
        "method.bend": False,
        "method.members": 1,
        "backbone.frequency": 0.3,
        "backbone.dropout": 0,
    }
    model = Regressor("sls", options=options).fit(x[:4000], y[:4000]).calibrate(x[4000:], y[4000:])
    assert model.facts_["window_kept"]
    # Centred on the mean, as the likelihood has it, the interval would be 2.6 wide.
    assert model.predict_region(x[:50]).log_volume().exp().mean() < 2.56
