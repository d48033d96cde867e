"""The quick paths give the answers of the plain ones."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.distributions import Categorical, MixtureSameFamily, MultivariateNormal

from torchregress._utils.linalg import PrecisionFactor, invert, mahalanobis, place
from torchregress.calibration import CTI, JointBox
from torchregress.distributions import GaussianMixture, law
from torchregress.distributions.wrappers import Deferred

sizes = st.sampled_from([1, 3, 9, 40, 130])


def mixture(n, K, d, dtype=torch.float64):
    torch.manual_seed(0)
    precision = PrecisionFactor(d)
    factors = precision(0.6 * torch.randn(n, K, precision.size, dtype=dtype))
    return GaussianMixture(torch.randn(n, K, dtype=dtype), 2 * torch.randn(n, K, d, dtype=dtype), factors)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(sizes, sizes, st.integers(1, 3), st.integers(1, 6))
def test_densities_and_points_agree_with_torch_at_every_size(count, n, K, d):
    ours = mixture(n, K, d)
    parts = MultivariateNormal(ours.centres, precision_matrix=ours.factors.mT @ ours.factors)
    y = 3 * torch.randn(count, n, d, dtype=torch.float64)
    torch.testing.assert_close(
        ours.log_prob(y), MixtureSameFamily(Categorical(ours.weights), parts).log_prob(y)
    )
    torch.testing.assert_close(invert(ours.factors), parts.scale_tril)
    chosen = torch.randint(K, (count, n))
    distances = mahalanobis(place(ours.centres, ours.roots, chosen, y), ours.centres, ours.factors)
    torch.testing.assert_close(distances.gather(-1, chosen[..., None])[..., 0], y.square().sum(-1))


@pytest.mark.parametrize(("count", "n", "d"), [(1, 2, 1), (9, 2, 1), (9, 2, 3), (8, 9, 2), (9, 2, 5)])
def test_densities_keep_their_gradients(count, n, d):
    start = mixture(n, 2, d)
    parts = [part.clone().requires_grad_() for part in (start.log_weights, start.centres, start.factors)]
    y = start.sample((count,)).requires_grad_()
    assert torch.autograd.gradcheck(
        lambda y, w, mu, L: GaussianMixture(w, mu, L.tril()).log_prob(y), [y, *parts], fast_mode=True
    )


@pytest.mark.parametrize("d", [1, 2])
@pytest.mark.parametrize("alpha", [0.01, 0.1, 0.5, 0.9])
def test_membership_is_the_same_whether_or_not_the_levels_were_refined(d, alpha, monkeypatch):
    monkeypatch.setattr(law, "EVALUATIONS", 256)
    rows = mixture(300, 4, d, torch.float32)
    y, groups = rows.sample(), torch.arange(300) % 2
    calibrator = CTI(alpha, per_row=True).calibrate(rows, y, groups=groups)
    region = calibrator.predict_region(rows, groups=groups)
    inside = region.contains(y)
    assert torch.equal(inside, rows.log_prob(y) >= region.level)
    assert torch.equal(inside, calibrator.score(rows, y, None) <= calibrator.q_hat[groups])


@pytest.mark.parametrize("d", [1, 2, 8])
def test_each_row_of_a_mixture_has_its_coverage(d):
    rows = mixture(60, 6, d, torch.float32)
    many = rows[torch.arange(6000) % 60]
    region = CTI(per_row=True).calibrate(many, many.sample()).predict_region(rows)
    coverage = region.contains(rows.sample((10_000,))).double().mean(0)
    assert (coverage - 0.9).abs().quantile(0.9) < 0.02


@pytest.mark.parametrize("d", [1, 2])
def test_a_deferred_law_answers_as_the_whole_one(d, monkeypatch):
    monkeypatch.setattr(law, "EVALUATIONS", 1024)
    whole, sizes = mixture(23, 2, d), []

    def predict(inputs):
        sizes.append(len(inputs["row"]))
        return whole[inputs["row"]]

    y = whole.sample()
    box, level_set = (each.calibrate(whole, y) for each in (JointBox(0.2), CTI(0.2, per_row=True)))

    def answers(rows):
        region = level_set.predict_region(rows)
        moments = rows.mean, rows.variance, rows.covariance, rows.mode, rows.expect(torch.cos)
        values = rows.log_prob(y), rows.cdf(y), rows.points(4), torch.tensor(rows.sample((2,)).shape)
        return *moments, *values, *box.predict_interval(rows), region.contains(y), region.log_volume()

    torch.testing.assert_close(answers(Deferred(predict, {"row": torch.arange(23)}, 10)), answers(whole))
    assert max(sizes) == 10
