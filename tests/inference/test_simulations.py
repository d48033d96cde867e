"""Simulations that fail, that come from another design or that hold counts, and options that do not apply."""

import math

import pandas as pd
import pytest
import scipy.stats
import torch
from torch import nn
from torch.distributions import Normal, Poisson

from torchregress._utils.errors import InputError
from torchregress.inference import PosteriorEstimator
from torchregress.inference.likelihoods import Success
from torchregress.inference.training import Recipe, has_ties
from torchregress.losses import GaussianNLLLoss

PRIOR = Normal(0.0, 1.0)
UNTRAINED = {"trainer.max_epochs": 0, "method.members": 1}
LIKELIHOODS = ["nle", "nre", "contrastive"]


def test_npe_refuses_parameters_of_another_prior():
    theta = 1 + 0.7 * torch.randn(300)
    with pytest.raises(InputError, match=r"not follow the prior.*parameter 0.*failures_dropped"):
        PosteriorEstimator(PRIOR).fit(theta, theta + torch.randn(300))


@pytest.mark.parametrize("method", LIKELIHOODS)
def test_the_other_methods_are_right_for_another_design(method):
    theta = 1 + 1.5 * torch.randn(4000)
    estimator = PosteriorEstimator(PRIOR, method, options=UNTRAINED).fit(theta, theta + torch.randn(4000))
    posterior = estimator.posterior([2.0])
    assert (posterior.mean.item(), posterior.variance.item()) == pytest.approx((1, 0.5), abs=0.1)


def test_a_design_that_leaves_out_much_of_the_prior_is_pointed_out():
    theta = torch.randn(300).abs()
    with pytest.warns(UserWarning, match=r"(49|50|51)% of the prior of parameter 0"):
        PosteriorEstimator(PRIOR, "nle", options=UNTRAINED).fit(theta, theta + torch.randn(300))


def test_parameters_are_tested_before_failures_are_dropped():
    theta, estimator = torch.randn(1000), PosteriorEstimator(PRIOR, options=UNTRAINED)
    x, kept = theta + torch.randn(1000), theta < 0.5
    with pytest.warns(UserWarning, match="Left out"):
        told_by_nan = estimator.fit(theta, x.where(kept, math.nan)).posterior([0.0]).mean
    with pytest.raises(InputError, match="failures_dropped"):
        estimator.fit(theta[kept], x[kept])
    told_in_words = estimator.fit(theta[kept], x[kept], failures_dropped=True).posterior([0.0]).mean
    assert told_in_words.item() == pytest.approx(told_by_nan.item(), abs=0.02)
    with pytest.raises(InputError, match="NaN for x"):
        PosteriorEstimator(PRIOR, "nle").fit(theta[kept], x[kept], failures_dropped=True)


@pytest.mark.parametrize("method", ["npe", *LIKELIHOODS])
def test_failures_that_depend_on_the_parameter_bias_no_method(method, tmp_path):
    theta = torch.randn(4000)
    x = (theta + torch.randn(4000)).where(torch.rand(4000) < (-2 * theta).sigmoid(), math.nan)
    with pytest.warns(UserWarning, match="Left out"):
        PosteriorEstimator(PRIOR, method, options=UNTRAINED).fit(theta, x).save(tmp_path / "posterior.pt")
    grid = torch.linspace(-5, 5, 501)
    exact = (Normal(0.0, 0.5**0.5).log_prob(grid).exp() * (-2 * grid).sigmoid()).log().softmax(0) @ grid
    mean = PosteriorEstimator.load(tmp_path / "posterior.pt").posterior([0.0]).mean
    assert exact < -0.3 and mean.item() == pytest.approx(exact.item(), abs=0.08)


def test_the_chance_of_success_is_flat_or_sharp_as_the_failures_are():
    z, new = torch.randn(6000, 2).double(), torch.randn(500, 2).double()
    flat = Success.fit(z, torch.rand(6000) < 0.8).log_prob(new)
    assert (flat - math.log(0.8)).abs().max() < 0.08
    sharp, radius = Success.fit(z, z.norm(dim=1) < 1.5).log_prob(new), new.norm(dim=1)
    assert sharp[radius < 1.3].min() > -0.05 and sharp[radius > 1.7].max() < -3


def test_npe_makes_no_point_mass_of_a_parameter_that_was_simulated_often():
    theta = torch.cat([torch.randn(470), torch.zeros(30)])
    estimator = PosteriorEstimator(PRIOR, options=UNTRAINED).fit(theta, theta + torch.randn(500))
    assert len(estimator.posterior([0.0]).sample((200,)).unique()) == 200


def test_only_coarse_counts_and_spikes_pay_for_point_masses():
    small, large, plain = torch.full((2000, 1), 3.0), torch.full((2000, 1), 200.0), torch.randn(2000, 1)
    assert has_ties(torch.poisson(small)) and has_ties(plain.clamp(max=1.9))
    assert not has_ties(torch.poisson(large)) and not has_ties(plain)


def test_nle_does_not_collapse_on_counts():
    theta = torch.randn(2000, 1)
    options = {"method.K": 8, "method.members": 1}
    estimator = PosteriorEstimator(PRIOR, "nle", random_state=0, options=options)
    estimator.fit(theta, torch.poisson(theta.exp().expand(-1, 2)))
    x, grid = torch.poisson(torch.randn(40, 1).exp().expand(-1, 2)), torch.linspace(-4, 4, 161).view(-1, 1, 1)
    exact = (Poisson(grid.exp()).log_prob(x).sum(-1) + PRIOR.log_prob(grid[:, 0])).softmax(0)
    found = (estimator.posterior(x).log_likelihood(grid) + PRIOR.log_prob(grid[:, 0])).softmax(0)
    assert scipy.stats.entropy(exact, found).mean() < 0.07


@pytest.mark.parametrize("method", ["npe", "nle"])
def test_a_simulators_round_number_is_data_and_no_code_for_a_missing_value(method):
    theta = torch.randn(300)
    x = (theta + torch.randn(300)).where(theta < 1, -999)
    estimator = PosteriorEstimator(PRIOR, method, options=UNTRAINED).fit(theta, x)
    assert estimator.facts_["n_simulations"] == 300 and not estimator.far_outside([-999.0])


class Unregistered(GaussianNLLLoss):
    pass


@pytest.mark.parametrize(
    ("method", "options", "message"),
    [
        ("npe", {"coverage": 0.5}, "'coverage' has no use"),
        ("npe", {"point": "median"}, "no use"),
        ("npe", {"output_dir": "run"}, "output_dir"),
        ("npe", {"dataset": "synthetic_censored"}, "no use"),
        ("npe", {"constraint": "non_negative"}, "no use"),
        ("npe", {"trainer.test_fraction": 0.2}, "no use"),
        ("nle", {"trainer.checkpoint_seconds": 60}, "no use"),
        ("nle", {"trainer.logger": {"_target_": "my.Logger"}}, "no use"),
        ("nle", {"calibration": "auto"}, "no use"),
        ("nre", {"calibration": "pit"}, "no use"),
        ("npe", {"method": "mse"}, "needs a density"),
        ("npe", {"trainer.max_epoch": 1}, "Did you mean"),
        ("npe", {"trainer.folds": 3}, "embedding"),
        ("npe", {"seed": 1}, "random_state"),
        ("npe", {"trainer.limit_val_batches": 1}, "cannot be set"),
        ("npe", {"backbone": {"_target_": "torch.nn.Identity"}}, "as embedding="),
        ("npe", {"method": {"loss": {"_target_": Unregistered}}}, "torchregress.register"),
    ],
)
def test_an_option_that_would_be_ignored_is_refused(method, options, message):
    estimator = PosteriorEstimator(PRIOR, method, embedding=nn.Linear(1, 1), random_state=0, options=options)
    with pytest.raises(InputError, match=message):
        estimator.fit(torch.randn(50), torch.randn(50, 1))


def test_a_linear_backbone_is_used():
    theta = torch.randn(2000)
    estimator = PosteriorEstimator(PRIOR, options={"backbone": "linear", "method": "gaussian"})
    posterior = estimator.fit(theta, theta + torch.randn(2000)).posterior([2.0])
    assert (posterior.mean.item(), posterior.variance.item()) == pytest.approx((1, 0.5), abs=0.08)


def test_nle_keeps_the_family_that_was_asked_for_on_counts():
    theta, grid = torch.randn(3000), torch.linspace(-1, 1, 5)
    estimator = PosteriorEstimator(PRIOR, "nle", options=UNTRAINED | {"method": "poisson"})
    found = (
        estimator.fit(theta, torch.poisson(theta.exp())).posterior([2.0]).log_likelihood(grid.view(-1, 1, 1))
    )
    torch.testing.assert_close(
        found[:, 0].float(), Poisson(grid.exp()).log_prob(torch.tensor(2.0)), atol=0.1, rtol=0
    )


def test_copies_of_a_simulation_stay_together_but_outcomes_that_recur_do_not():
    theta = torch.randn(100, 1).double().repeat(2, 1)
    copied = Recipe.of(theta, theta.sin(), UNTRAINED | {"method.K": 1}, embedded=False)
    fold = copied.fit(theta.sin(), theta).data.split.fold
    assert (fold[:100] == fold[100:]).all() and (fold == 0).sum() == 20
    design = torch.linspace(-1, 1, 40).double().repeat(20)[:, None]
    recurring = Recipe.of(design, torch.bernoulli(design.sigmoid()), {}, embedded=False)
    assert recurring.originals.tolist() == list(range(800))


@pytest.mark.parametrize("method", ["npe", "nle", "nre"])
def test_no_simulation_enters_a_table(method, monkeypatch):
    cells, make = [], pd.DataFrame.__init__

    def counted(table, *args, **kwargs):
        make(table, *args, **kwargs)
        cells.append(table.size)

    monkeypatch.setattr(pd.DataFrame, "__init__", counted)
    theta, options = torch.randn(200), UNTRAINED | ({} if method == "nre" else {"method.K": 1})
    estimator = PosteriorEstimator(PRIOR, method, embedding=nn.Linear(2, 2), options=options)
    estimator.fit(theta, theta[:, None] + torch.randn(200, 2))
    assert not any(cells)
    cells.clear()
    estimator.posterior([[0.0, 0.0]], particles=64).sample((10,))
    assert not cells


@pytest.mark.parametrize("options", [{}, {"calibration": "pit"}])
def test_an_embedding_trains_on_no_row_that_later_validates_or_calibrates(options, monkeypatch):
    trained, fits, fit = set(), [], Recipe.fit

    class Recording(nn.Linear):
        def forward(self, x):
            if self.training:
                trained.update(x[:, 0].tolist())
            return super().forward(x)

    monkeypatch.setattr(Recipe, "fit", lambda *args: fits.append(fit(*args)) or fits[-1])
    theta, options = torch.randn(300), options | {"trainer.max_epochs": 1, "method.K": 1}
    x = (theta[:, None] + torch.randn(300, 1)).double()
    PosteriorEstimator(PRIOR, embedding=Recording(1, 1), options=options).fit(theta, x)
    split = fits[0].data.split
    assert trained == set(((x - x.mean()) / x.std()).float()[split.train[split.fold < 0], 0].tolist())
