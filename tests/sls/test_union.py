import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats

from torchregress._utils.errors import InputError
from torchregress._utils.linalg import PrecisionFactor, chi2_quantile, log_det, mahalanobis, transform
from torchregress.distributions.scaling import TargetScaler
from torchregress.regions.union import Union


def discs(*centres, radius=1.0):
    centres = torch.tensor([centres])
    K, d = centres.shape[1:]
    return Union(centres, torch.eye(d).expand(1, K, d, d), torch.full((1, K), radius))


def random_union(n, K, d):
    factors = PrecisionFactor(d)(0.4 * torch.randn(n, K, d * (d + 1) // 2))
    return Union(torch.randn(n, K, d), factors, 0.5 + torch.rand(n, K))


def counted_volume(region, points=2**15):
    lower, upper = region.bounds()
    side = upper - lower
    unit = torch.tensor(stats.qmc.Sobol(lower.shape[1], rng=0).random(points))[:, None]
    probes = lower + side * (1.2 * unit - 0.1)
    inside = region.contains(probes)
    assert not (inside & ((probes < lower) | (probes > upper)).any(-1)).any()
    return inside.double().mean(0) * (1.2 * side).prod(1)


@pytest.mark.parametrize("d", [1, 2, 5, 40])
@pytest.mark.parametrize("level", [0.01, 0.5, 0.9, 0.9999])
def test_chi2_quantile_is_scipys(d, level):
    assert chi2_quantile(d, level) == pytest.approx(stats.chi2.ppf(level, d), rel=1e-6)


@pytest.mark.parametrize("mode", ["full", "low_rank", "diagonal"])
@pytest.mark.parametrize("d", [1, 2, 6])
def test_measure_agrees_with_the_factor_it_never_forms(mode, d):
    precision = PrecisionFactor(d, mode)
    raw, vectors = torch.randn(3, 7, precision.size), torch.randn(3, 7, d)
    factors = precision(raw)
    distances, log_dets = precision.measure(raw.mT, vectors.mT)
    assert factors.equal(factors.tril())
    torch.testing.assert_close(distances, transform(factors, vectors).square().sum(-1), rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(log_dets, log_det(factors))


def test_low_rank_precision_is_a_diagonal_plus_outer_products():
    precision = PrecisionFactor(5, "low_rank", rank=2)
    raw = torch.randn(precision.size)
    loadings = raw[5:].view(5, 2) + precision.basis
    factor = precision(raw)
    torch.testing.assert_close(factor.T @ factor, (-2 * raw[:5]).exp().diag() + loadings @ loadings.T)


def test_distances_are_the_same_for_few_points_and_for_many():
    region, y = random_union(4, 3, 2), torch.randn(50, 4, 2)
    each = torch.stack([mahalanobis(point, region.centres, region.factors) for point in y])
    torch.testing.assert_close(mahalanobis(y, region.centres, region.factors), each, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("d", [1, 2, 3, 10])
def test_one_ellipsoid_has_the_closed_form_volume(d):
    region = random_union(5, 1, d)
    ball = np.pi ** (d / 2) / special.gamma(d / 2 + 1)
    expected = ball * region.radii[:, 0] ** d / region.factors[:, 0].det()
    np.testing.assert_allclose(region.log_volume().exp(), expected, rtol=1e-4)


def test_two_discs_lose_their_lens():
    lens = 2 * math.pi / 3 - math.sqrt(3) / 2
    assert discs([0.0, 0.0], [1.0, 0.0]).log_volume().exp() == pytest.approx(2 * math.pi - lens, rel=0.01)


@given(st.integers(1, 5), st.integers(1, 3), st.integers(0, 1000))
def test_volume_is_what_membership_counts(K, d, seed):
    torch.manual_seed(seed)
    region = random_union(2, K, d)
    np.testing.assert_allclose(region.log_volume().exp(), counted_volume(region), rtol=0.08)


def test_draws_are_not_denser_where_discs_overlap():
    draws = discs([0.0, 0.0], [1.0, 0.0]).sample(20_000)
    in_both = discs([0.0, 0.0]).contains(draws) & discs([1.0, 0.0]).contains(draws)
    lens = 2 * math.pi / 3 - math.sqrt(3) / 2
    assert in_both.float().mean() == pytest.approx(lens / (2 * math.pi - lens), abs=0.01)


def test_volume_and_draws_follow_a_bent_target():
    scaler = TargetScaler(2)
    scaler.knee[0], scaler.spread[1] = 1.0, 30.0
    region = random_union(3, 3, 2).in_units(scaler)
    np.testing.assert_allclose(region.log_volume().exp(), counted_volume(region), rtol=0.04)
    interval = discs([2.0]).in_units(bent := TargetScaler(1))
    bent.knee[0] = 1.0
    uniform = stats.uniform(math.sinh(1), math.sinh(3) - math.sinh(1))
    assert stats.kstest(interval.sample(3000).flatten(), uniform.cdf).pvalue > 0.01


def test_pieces_join_what_overlaps():
    centres, lower, upper = discs([5.0], [0.0], [1.5]).pieces()
    assert lower.flatten().tolist() == [-1, 4]
    assert upper.flatten().tolist() == [2.5, 6]
    assert centres.flatten().tolist() == [0.75, 5]


def test_a_row_does_not_depend_on_its_batch_or_touch_the_generator():
    region = random_union(300, 4, 2)
    alone = Union(region.centres[-1:], region.factors[-1:], region.radii[-1:])
    state = torch.get_rng_state()
    torch.testing.assert_close(region.log_volume()[-1:], alone.log_volume())
    assert torch.get_rng_state().equal(state)


def test_an_infinite_radius_is_the_whole_space():
    region = discs([0.0, 0.0], radius=math.inf)
    assert region.contains(torch.tensor([[1e30, -1e30]])).all()
    assert region.log_volume().isposinf().all() and region.bounds()[0].isneginf().all()
    with pytest.raises(InputError, match="unbounded"):
        region.sample(1)


def test_points_of_another_shape_are_refused():
    with pytest.raises(InputError, match="shape"):
        random_union(3, 2, 2).contains(torch.zeros(3, 1))
