import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from scipy import stats

from torchregress._utils.errors import InputError
from torchregress.metrics import (
    c2st,
    sbc_uniformity_pvalue,
    simulation_based_calibration_ranks,
    tarp_coverage,
)

POSTERIORS = {"exact": (0, 1), "shifted": (1.2, 1), "narrow": (0, 0.4), "wide": (0, 2.5)}
UNITS = {"plain": ([1, 1], [0, 0]), "rescaled": ([1e-6, 1e6], [1, -1e9])}


def in_units(values, scaler):
    scale, shift = torch.tensor(UNITS[scaler], dtype=torch.float64)
    return values.double() * scale + shift


def posterior_noise(kind, *shape):
    """Only the first parameter, which has the small units, is ever wrong."""
    bias, spread = POSTERIORS[kind]
    return torch.randn(*shape, 2) * torch.tensor([spread, 1]) + torch.tensor([bias, 0])


def simulate(kind, scaler, n=1500, draws=99):
    centre = 0.7 * torch.randn(n, 2)
    truth, samples = centre + torch.randn(n, 2), centre[:, None] + posterior_noise(kind, n, draws)
    return in_units(samples, scaler), in_units(truth, scaler)


@pytest.mark.parametrize("scaler", UNITS)
@pytest.mark.parametrize("kind", POSTERIORS)
class TestOnlyTheExactPosteriorIsAccepted:
    def test_sbc(self, kind, scaler):
        ranks = simulation_based_calibration_ranks(*simulate(kind, scaler))
        result = sbc_uniformity_pvalue(ranks, n_bins=10, n_posterior_samples=99)
        assert (result["bonferroni_min_p_value"] > 0.01) == (kind == "exact")

    def test_tarp(self, kind, scaler):
        result = tarp_coverage(*simulate(kind, scaler))
        assert (result["tarp_error"] < result["tarp_error_bound"]) == (kind == "exact")

    def test_c2st(self, kind, scaler):
        reference, draws = in_units(torch.randn(300, 2), scaler), in_units(posterior_noise(kind, 300), scaler)
        assert (c2st(reference, draws, folds=2) < 0.57) == (kind == "exact")


def test_c2st_gains_nothing_from_unequal_sets():
    assert c2st(torch.randn(200), torch.randn(2000), folds=2) == pytest.approx(0.5, abs=0.08)


def test_ranks_follow_the_parameter_axis():
    draws, truth = torch.randn(5, 7, 3), torch.randn(5, 3)
    expected = [[sum(draws[i, :, j] < truth[i, j]) for j in range(3)] for i in range(5)]
    assert simulation_based_calibration_ranks(draws.mT, truth, dim=1).tolist() == expected


def test_sbc_equals_scipy_with_uneven_bins():
    ranks = torch.randint(11, (200, 2))
    result, edges = sbc_uniformity_pvalue(ranks, n_bins=4), np.array([0, 2, 5, 8, 11])
    for column, p_value in zip(ranks.T, result["p_values"], strict=True):
        expected = stats.chisquare(np.histogram(column, edges)[0], 200 * np.diff(edges) / 11)
        assert p_value == pytest.approx(expected.pvalue)
    assert (result["dof"], result["n_posterior_samples"]) == (3, 10)


@given(st.integers(15, 3000), st.integers(1, 2000))
@example(300, 99)
def test_sbc_chooses_bins_that_its_test_can_use(n, draws):
    ranks = torch.randint(draws + 1, (n,))
    result = sbc_uniformity_pvalue(ranks, n_posterior_samples=draws)
    edges = np.arange(result["n_bins"] + 1) * (draws + 1) // result["n_bins"]
    expected = n * np.diff(edges) / (draws + 1)
    assert expected.min() >= 5
    assert result["min_p_value"] == pytest.approx(
        stats.chisquare(np.histogram(ranks, edges)[0], expected).pvalue
    )
    assert result["n_bins"] == draws + 1 or n < 5 * (draws + 1)


@pytest.mark.parametrize("shape", [(3,), (40, 3)])
def test_tarp_equals_its_definition(shape):
    draws, truth, references = (torch.randn(size).double() for size in [(40, 9, 3), (40, 3), shape])
    radii = np.quantile((draws - references[..., None, :]).norm(dim=-1), [0, 0.3, 1], axis=1)
    expected = ((truth - references).norm(dim=-1).numpy() <= radii).mean(1)
    assert tarp_coverage(draws, truth, references, alphas=[0, 0.3, 1])["coverage"].tolist() == list(expected)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: sbc_uniformity_pvalue(torch.arange(100), n_bins=21), "Lower n_bins"),
        (lambda: sbc_uniformity_pvalue(torch.arange(9)), "Simulate more"),
        (lambda: sbc_uniformity_pvalue(torch.arange(100), n_posterior_samples=50), "between 0 and"),
        (lambda: tarp_coverage(torch.zeros(9, 4, 2), torch.zeros(4, 2)), "transpose"),
        (lambda: tarp_coverage(torch.zeros(4, 9, 2), torch.zeros(4, 2), torch.zeros(4)), "reference_values"),
        (lambda: simulation_based_calibration_ranks(torch.zeros(1, 9, 1), [[torch.nan]]), "1 NaN"),
        (lambda: c2st(torch.zeros(9, 2), torch.zeros(9, 3)), "two sets"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(InputError, match=message):
        call()
