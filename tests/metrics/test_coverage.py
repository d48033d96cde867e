import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from torch.distributions import Normal, Poisson

from torchregress import metrics
from torchregress._utils.errors import InputError
from torchregress.distributions.law import Law
from torchregress.predictions import Quantiles


class Counts(Law):
    low, discrete = 0.0, True

    def cdf(self, value):
        return torch.as_tensor(stats.poisson(1.5).cdf(value))


class Clipped(Law):
    """A standard normal with atoms at 0 and 1."""

    low, high = 0.0, 1.0

    def cdf(self, value):
        return torch.special.ndtr(value).where(value < 1, 1)


def uniform(values):
    return stats.kstest(values.flatten(), "uniform").pvalue > 0.01


def test_pit_is_uniform_for_counts_atoms_and_draws():
    n = 3000
    counts = Poisson(torch.full((n,), 1.5))
    assert uniform(metrics.pit(Counts(n, 1), counts.sample()))
    assert uniform(metrics.pit(counts, counts.sample()))
    assert uniform(metrics.pit(counts.sample((3,)), counts.sample()))
    assert uniform(metrics.pit(Clipped(n, 1), torch.randn(n).clamp(0, 1)))
    assert not uniform(metrics.pit(Counts(n, 1), torch.poisson(torch.full((n,), 1.8))))


def test_pit_is_uniform_under_censoring():
    law, y, cut = Normal(torch.zeros(3000), 1), torch.randn(3000), torch.randn(3000)
    assert uniform(metrics.pit(law, y.minimum(cut), y.where(y < cut, torch.inf)))
    assert not uniform(metrics.pit(law, y.minimum(cut)))


def test_calibration_error_of_a_narrow_law_matches_its_closed_form():
    levels = np.arange(1, 100) / 100
    expected = np.abs(stats.norm.cdf(0.5 * stats.norm.ppf(levels)) - levels).mean()
    error = metrics.calibration_error(Normal(torch.zeros(50_000), 0.5), torch.randn(50_000))
    assert error == pytest.approx(expected, abs=0.003)


def test_joint_coverage_is_the_product_of_independent_marginals():
    law, y = Normal(torch.zeros(20_000, 3), 1), torch.randn(20_000, 3)
    np.testing.assert_allclose(metrics.marginal_coverage(law, y, 0.9), [0.9] * 3, atol=0.01)
    assert metrics.joint_coverage(law, y, 0.9) == pytest.approx(0.9**3, abs=0.01)
    assert metrics.log_volume(law, 0.9) == pytest.approx(3 * math.log(2 * stats.norm.ppf(0.95)))


def test_quantiles_are_interpolated_but_never_extrapolated():
    quantiles = Quantiles((0.05, 0.5, 0.95), torch.tensor([[[-9.0], [0.0], [9.0]]]))
    assert metrics.interval_width(quantiles, 0.9) == 18
    assert metrics.interval_width(quantiles, 0.5).item() == pytest.approx(
        18 * stats.norm.ppf(0.75) / stats.norm.ppf(0.95)
    )
    with pytest.raises(InputError, match="reach outside"):
        metrics.interval_width(quantiles, 0.99)


@given(st.integers(1, 500), st.floats(0, 1))
def test_binomial_interval_equals_scipy(rows, share):
    hits = round(share * rows)
    assert metrics.binomial_interval(hits, rows) == pytest.approx(stats.binomtest(hits, rows).proportion_ci())


def test_coverage_range_holds_99_percent_of_conformal_runs():
    thresholds = torch.rand(4000, 49).sort().values[:, 44:45]
    coverages = (torch.rand(4000, 300) <= thresholds).double().mean(1)
    low, high = metrics.coverage_range(49, 300, 0.9)
    assert 0.985 < ((low <= coverages) & (coverages <= high)).double().mean() < 0.997
    assert metrics.coverage_range(5, 300, 0.9) == (1, 1)
    assert metrics.coverage_range(9, 300, 0.3) == tuple(stats.betabinom(300, 3, 7).ppf([0.005, 0.995]) / 300)


@given(st.floats(-2, 2), st.floats(0, 3))
def test_censored_coverage_brackets_the_truth(start, width):
    y, cut, intervals = (
        torch.randn(50),
        torch.randn(50),
        (torch.full((50,), start), torch.full((50,), start + width)),
    )
    truth = metrics.joint_coverage(intervals, y)
    surely, possibly = metrics.censored_coverage(intervals, y.minimum(cut), y.where(y < cut, torch.inf))
    assert surely <= truth <= possibly
    assert metrics.censored_coverage(intervals, y, y).tolist() == [truth, truth]


def test_worst_slab_has_no_selection_bias():
    slabs = [metrics.worst_slab_coverage(torch.rand(300) < 0.9, torch.randn(300, 5)) for _ in range(60)]
    assert np.mean([slab.coverage for slab in slabs]) == pytest.approx(0.9, abs=0.02)


def test_worst_slab_finds_an_oblique_band_in_any_units():
    x = torch.randn(6000, 3).double()
    covered = torch.rand(6000) < torch.where((x[:, 0] + x[:, 1]).abs() < 0.5, 0.5, 0.98)
    x[:, 2] = 1
    assert metrics.worst_slab_coverage(covered, x * torch.tensor([1e-6, 1e6, 1]) + 5).coverage < 0.57


def test_equal_sizes_share_a_bin():
    slices = metrics.coverage_by_size(torch.arange(10) < 7, torch.tensor([1.0] * 8 + [torch.inf] * 2))
    assert (slices.hits.tolist(), slices.rows.tolist()) == ([7, 0], [8, 2])


def test_rare_targets_include_the_gap_between_modes():
    reference = torch.cat([torch.randn(2000) - 8, torch.randn(2000) + 8])
    y = torch.tensor([-8.0, 8.0, 0.0, 30.0])
    errors = metrics.error_by_frequency(y + torch.tensor([1, 1, 5, 7]), y, reference)
    assert (errors["common"], errors["rare"]) == (1, 6)
    assert errors["medium"].isnan()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda y: metrics.joint_coverage(Normal(y, 1), y), "Pass a level"),
        (lambda y: metrics.joint_coverage(y, y), "no interval"),
        (lambda y: metrics.joint_coverage((y, y), y / 0), "NaN"),
        (lambda y: metrics.censored_coverage((y, y), y + 1, y), "lower at most upper"),
        (lambda y: metrics.coverage_by_group(y, y), "one boolean"),
        (lambda y: metrics.crps(y, y), "two or more draws"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(InputError, match=message):
        call(torch.zeros(2))
