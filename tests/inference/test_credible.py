"""A posterior's summaries, its corner plot, and the test of an observation."""

import numpy as np
import pytest
import torch
from scipy import stats
from torch.distributions import Gamma, Normal, Uniform

from torchregress._utils.errors import InputError
from torchregress.distributions import GaussianMixture
from torchregress.distributions.priors import Prior
from torchregress.inference.posterior import DirectPosterior, Posterior
from torchregress.metrics import typicality_pvalue
from torchregress.report.posteriors import plot_posterior, smoothed_histogram


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def test_a_density_that_a_bound_cuts_is_summarised_without_the_sampler(monkeypatch):
    law = GaussianMixture(torch.zeros(2, 1), torch.tensor([[[-0.5]], [[3.0]]]), torch.ones(2, 1, 1, 1))
    posterior = DirectPosterior(Prior(Uniform(0.0, 10.0)), law)
    monkeypatch.delattr(Posterior, "_anneal")
    exact = stats.truncnorm([0.5, -3], [10.5, 7], [-0.5, 3])
    assert posterior.mean[:, 0].numpy() == pytest.approx(exact.mean(), abs=0.01)
    assert posterior.stddev[:, 0].numpy() == pytest.approx(exact.std(), abs=0.01)
    assert posterior.mode[:, 0].tolist() == pytest.approx([0, 3], abs=0.01)
    assert torch.cat(posterior.interval(0.8), 1).T.numpy() == pytest.approx(
        np.array(exact.interval(0.8)), abs=0.02
    )
    lower, upper = posterior.interval(0.8, shortest=True)
    assert [lower[0].item(), upper[0].item()] == pytest.approx([0, exact.ppf(0.8)[0]], abs=0.02)


def test_the_mode_is_that_of_the_users_units_and_not_of_their_logarithm():
    prior, exact = Prior(Gamma(2.0, 1.0)), stats.gamma(5, scale=1 / 2)
    posterior = Posterior(prior, lambda z, rows: (3 * z - z.exp()).sum(-1), 1, particles=8000)
    assert posterior.mode.item() == pytest.approx(2, abs=0.01)
    assert posterior.quantiles([0.1, 0.5]).flatten().numpy() == pytest.approx(exact.ppf([0.1, 0.5]), rel=0.04)
    with pytest.raises(InputError, match="between 0 and 1"):
        posterior.interval(90)


def test_the_mode_is_found_on_a_thin_ridge():
    def log_likelihood(z, rows):
        return -((z[..., 0] - z[..., 1]) / 0.01).square() / 2 - (z.sum(-1) - 2).square() / 2

    posterior = Posterior(Prior(Normal(torch.zeros(2), 1.0)), log_likelihood, 1)
    assert posterior.mode[0].tolist() == pytest.approx([2 / 3, 2 / 3], abs=0.01)


def test_contours_enclose_their_levels_for_each_posterior():
    draws = {"a $b$": torch.randn(20_000, 2), "narrow": torch.randn(20_000, 2) / 3}
    figure = plot_posterior(draws, torch.zeros(2), labels=[r"$\Omega_m$", r"$\sigma_8$"], levels=[0.68, 0.95])
    (panel,) = (axis for axis in figure.axes if axis.get_ylabel())
    radii = [
        np.hypot(*each.get_paths()[0].vertices.T).mean() for each in panel.collections if not each.filled
    ]
    exact = stats.chi(2).ppf([0.95, 0.68])
    assert radii == pytest.approx([*exact, *exact / 3], rel=0.04)
    assert panel.get_xlabel() == r"$\Omega_m$"
    assert figure.legends[0].get_texts()[0].get_text() == r"a \$b\$"


def test_smoothing_keeps_walls_and_thin_modes():
    _, flat = smoothed_histogram(torch.rand(20_000, 1).numpy(), np.array([[-0.1, 1.1]]))
    assert flat[[0, -1]] == pytest.approx(1, abs=0.1)
    modes = torch.randn(20_000, 1) / 50 + torch.randn(20_000, 1).sign()
    assert (
        smoothed_histogram(modes.numpy(), np.array([[-2, 2]]))[1].max()
        > 0.75 * stats.norm(0, 0.02).pdf(0) / 2
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"labels": [r"$\nosuch$", "b"]}, "cannot typeset"),
        ({"limits": [(1, 0), (0, 1)]}, "2 limits"),
        ({"truth": torch.zeros(3)}, "2 true values"),
        ({"draws": {"a": torch.ones(9, 2), "b": torch.ones(9, 3)}}, "one observation's draws"),
    ],
)
def test_mistakes_in_a_corner_plot_are_named(arguments, message):
    with pytest.raises(InputError, match=message):
        plot_posterior(**{"draws": torch.randn(50, 2)} | arguments)


def test_typicality_is_uniform_for_one_more_draw_and_sees_a_broken_relation():
    x = torch.randn(200, 60, 1).exp() + 0.02 * torch.randn(200, 60, 3)
    assert stats.kstest([typicality_pvalue(each[1:], each[0]) for each in x], "uniform").pvalue > 0.01
    assert typicality_pvalue(x.flatten(0, 1)[:299], torch.tensor([0.5, 2.0, 1.0])) == 1 / 300
    assert typicality_pvalue(torch.ones(50, 2), torch.ones(2)) == 1
