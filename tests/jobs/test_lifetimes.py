"""Delayed entry, the censored mixture, remaining life, concordance and the Brier score."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from statsmodels.duration.survfunc import SurvfuncRight

from examples import lifetimes
from torchregress import Regressor, metrics
from torchregress._utils.errors import InputError
from torchregress.cli import main
from torchregress.distributions import Ensemble, Truncated, check_distribution, location
from torchregress.losses import AFTLoss, CensoredMixtureLoss, CensoredQuantileLoss, WeibullAFTLoss, check_loss

LINEAR = {"backbone": "linear", "method.members": 1}
TRUTH = stats.weibull_min(lifetimes.SHAPE, scale=lifetimes.SCALE)


def gaussians(n):
    return Ensemble(lambda loc: location.Gaussian(loc, torch.zeros(())), torch.zeros(1, n, 1))


def test_a_truncated_gaussian_is_scipys_however_far_out():
    start, levels = torch.tensor([-1e6, -5, -1, 0.5, 3, 12]).double(), [0.01, 0.5, 0.99]
    found, peer = Truncated(gaussians(6), start), stats.truncnorm(start.numpy(), np.inf)
    np.testing.assert_allclose(found.mean[:, 0], peer.mean(), atol=1e-5)
    np.testing.assert_allclose(found.variance[:, 0], peer.var(), rtol=1e-3)
    quantiles = found.quantile(levels)[..., 0].T
    np.testing.assert_allclose(quantiles, peer.ppf(np.array(levels)[:, None]), atol=1e-4)
    np.testing.assert_allclose(found.log_prob(quantiles[..., None]), peer.logpdf(quantiles), atol=1e-4)
    check_distribution(found[1:5])


def test_an_exponential_lifetime_forgets_its_entry():
    y_pred, y, entry = (
        torch.zeros(3, 2, requires_grad=True),
        torch.full((3, 1), 5.0),
        torch.tensor([0, 2.0, 5]),
    )
    values = WeibullAFTLoss("none")(y_pred, y, torch.tensor([[0], [0], [1]]), entry=entry)
    torch.testing.assert_close(values.flatten(), 5 - entry)
    assert torch.autograd.grad(values.sum(), y_pred)[0].isfinite().all()
    with pytest.raises(InputError, match="above its target"):
        AFTLoss()(y_pred, y, entry=entry + 1)
    with pytest.raises(InputError, match="no distribution"):
        CensoredQuantileLoss()(y, y, entry=entry)


def test_the_example():
    figures = lifetimes.main()
    assert figures["median"] == pytest.approx(TRUTH.median(), abs=1)
    assert figures["median, ignoring entry"] > TRUTH.median() + 4
    assert figures["years left at 80"] == pytest.approx(TRUTH.isf(TRUTH.sf(80) / 2) - 80, abs=0.6)
    assert figures["chance of 90 at 80"] == pytest.approx(TRUTH.sf(90) / TRUTH.sf(80), abs=0.04)


def test_intervals_cover_those_who_entered_with_or_without_their_entry():
    rng = np.random.default_rng(0)
    X, entry = rng.normal(size=(12_000, 1)), rng.normal(size=12_000)
    y = rng.normal(X[:, 0])
    (X, X_new), (y, y_new), (entry, new) = (np.array_split(each[y > entry], 2) for each in (X, y, entry))
    model = Regressor("censored_gaussian", options=LINEAR).fit(X, y, entry=entry)
    np.testing.assert_allclose(model.coefficients_["y"], [0, 1], atol=0.1)
    assert "lived to enter" in " ".join(model.notes_)
    plain, given_entry = (model.predict_interval(X_new, entry=each) for each in (None, new))
    assert (given_entry[0] >= new).all() and (plain[0] < new).any()
    coverage = metrics.joint_coverage(plain, y_new)
    assert coverage == metrics.joint_coverage(given_entry, y_new) and 0.86 < coverage < 0.94
    truth = stats.truncnorm(new - X_new[:, 0], np.inf, X_new[:, 0])
    assert model.score(X_new, y_new, entry=new) == pytest.approx(truth.logpdf(y_new).mean(), abs=0.01)
    np.testing.assert_allclose(model.predict_remaining(X_new, new).mean(), (truth.mean() - new).mean(), 0.05)


@pytest.mark.parametrize(
    ("method", "entry", "message"),
    [
        ("aft", 1.5, "after that row's target"),
        ("aft", np.nan, "finite"),
        ("gaussian", 0.5, "ignore the entry"),
    ],
)
def test_an_entry_that_cannot_be_used_is_refused(method, entry, message):
    y = np.linspace(1, 2, 60)
    with pytest.raises(InputError, match=message):
        Regressor(method, options=LINEAR).fit(y[:, None] ** 2, y, entry=entry)


@pytest.mark.parametrize("family", ["weibull", "lognormal", "gaussian"])
def test_the_mixture_finds_early_and_late_failures(family):
    rng, times = np.random.default_rng(0), np.array([1, 4, 9, 11])
    early, late = stats.lognorm(0.3), stats.lognorm(0.1, scale=10)
    y = np.where(rng.random(1500) < 0.3, *(each.rvs(1500, random_state=rng) for each in (early, late)))
    X, end = rng.normal(size=(1500, 1)), rng.uniform(0, 20, 1500)
    model = Regressor("censored_mixture", options=LINEAR | {"method.family": family, "calibration": "none"})
    model.fit(X, np.minimum(y, end), event=y <= end)
    expected = 0.3 * early.sf(times) + 0.7 * late.sf(times)
    np.testing.assert_allclose(model.predict_survival([[0.0]], times)[0], expected, atol=0.045)
    check_distribution(model.predict_distribution(X[:2]))
    check_loss(CensoredMixtureLoss(2, family), 2)


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.integers(0, 10_000), st.booleans())
def test_concordance_counts_every_pair(seed, delayed):
    rng = np.random.default_rng(seed)
    time, predicted, died = rng.integers(1, 9, 37), rng.integers(0, 6, 37), rng.random(37) < 0.6
    entry = rng.integers(0, time + 1) if delayed else np.zeros(37)
    outlives = (time > time[:, None]) | ((time == time[:, None]) & ~died)
    pairs = (died & (entry < time))[:, None] & outlives & (entry < time[:, None])
    expected = (np.sign(predicted - predicted[:, None])[pairs].mean() + 1) / 2
    assert metrics.concordance(predicted, time, died, entry if delayed else None).item() == pytest.approx(
        expected
    )


def test_kaplan_meier_is_statsmodels():
    rng = np.random.default_rng(0)
    entry, died = rng.random(200), rng.random(200) < 0.7
    time = entry + rng.exponential(size=200)
    peer = SurvfuncRight(time, died, entry=entry)
    np.testing.assert_allclose(metrics.kaplan_meier(time, died, peer.surv_times, entry), peer.surv_prob)


@pytest.mark.parametrize("kind", ["continuous", "tied", "delayed"])
def test_the_brier_score_of_the_truth_is_its_variance_despite_censoring(kind):
    rng, n, times = np.random.default_rng(0), 40_000, np.array([1.0, 2, 3])
    y, end = rng.exponential(2, n), rng.exponential(3, n)
    y, end = (np.ceil(y), np.ceil(end)) if kind == "tied" else (y, end)
    entry = rng.uniform(0, 5, n) if kind == "delayed" else None
    given = (
        torch.distributions.Exponential(torch.full((n,), 0.5)),
        np.minimum(y, end) + (0 if entry is None else entry),
        y <= end,
    )
    expected = np.exp(-times / 2) * (1 - np.exp(-times / 2))
    np.testing.assert_allclose(metrics.brier_score(*given, times, entry), expected, atol=0.004)
    integral = metrics.integrated_brier_score(*given, times, entry).item()
    assert integral == pytest.approx(expected @ [0.25, 0.5, 0.25], abs=0.003)


def test_the_command_studies_lifetimes(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    table = lifetimes.residents(8000, np.random.default_rng(0))
    table.to_csv("homes.csv", index=False)
    table[["smoker"]].to_csv("people.csv", index=False)
    data = ["dataset=table", "dataset.path=homes.csv", "dataset.target=age", "dataset.event=died"]
    main(["train", *data, "dataset.entry=entry", "method=weibull_aft", "backbone=linear", "output_dir=run"])
    figures = json.loads((tmp_path / "run/metrics.json").read_text())
    assert (
        figures["concordance"] > 0.52 and figures["integrated_brier_score"] < 0.25 and not figures["problems"]
    )
    page = (tmp_path / "run/report.html").read_text("utf-8")
    assert page.count("lived to enter") == 1 and "Survival curves" in page

    def predict(*options):
        main(["predict", "model=run/model.pt", "output=out.csv", *options])
        return pd.read_csv("out.csv")[table["smoker"].to_numpy() == 0]

    capsys.readouterr()
    assert predict("input=people.csv")["age_prediction"].mean() == pytest.approx(TRUTH.mean(), abs=2)
    assert "lived to enter" in capsys.readouterr().out
    left = TRUTH.expect(lb=90, conditional=True) - 90
    assert predict("input=people.csv", "entry=90")["age_remaining"].mean() == pytest.approx(left, abs=1)
    own = predict("input=homes.csv")
    np.testing.assert_allclose(
        own["age_prediction"] - own["age_remaining"], table["entry"][table["smoker"] == 0]
    )
    with pytest.raises(SystemExit, match="no column 'aged'"):
        predict("input=people.csv", "entry=aged")
