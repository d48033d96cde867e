"""Standard errors, base levels, penalties, ranking metrics, heavy tails and coverage by weight."""

import json

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import integrate, stats
from sklearn.linear_model import Ridge
from sklearn.metrics import roc_auc_score

from examples import tariff
from torchregress import Regressor, load, metrics
from torchregress._utils.errors import InputError
from torchregress.cli import main
from torchregress.distributions import Ensemble, GaussianMixture, as_law, check_distribution, family, location

EXACT = {"backbone": "linear", "calibration": "none", "method.members": 1}


def linear(method, **options):
    return Regressor(
        method, options=EXACT | {key.replace("__", "."): value for key, value in options.items()}
    )


@pytest.fixture
def table():
    """Features, their design matrix, a linear predictor and a generator."""
    rng, n = np.random.default_rng(0), 300
    X = pd.DataFrame({"year": rng.normal(2000, 10, n), "area": rng.choice(list("abc"), n, p=[0.2, 0.5, 0.3])})
    design = sm.add_constant(pd.get_dummies(X, drop_first=True, dtype=float))
    return X, design, (0.03 * (X["year"] - 2000) + 0.4 * (X["area"] == "b")).to_numpy(), rng


def assert_matches(model, peer, terms=slice(None)):
    found, count = model.coefficient_table(0.9), len(model.coefficients_)
    np.testing.assert_allclose(found["std_error"], np.asarray(peer.bse)[:count], rtol=2e-3)
    ends = (found[["lower", "upper"]] - np.asarray(peer.conf_int(0.1))[:count]).div(
        found["std_error"], axis=0
    )
    assert ends.iloc[terms].abs().max(axis=None) < 0.01
    np.testing.assert_allclose(found["p_value"][terms], np.asarray(peer.pvalues)[:count][terms], atol=2e-3)


@pytest.mark.parametrize("method", ["mse", "gaussian", "multivariate_gaussian"])
def test_least_squares_has_the_errors_of_statsmodels(table, method):
    X, design, mean, rng = table
    y, weights = 1e4 * rng.normal(mean), rng.uniform(0.2, 3, len(X))
    assert_matches(linear(method).fit(X[:25], y[:25]), sm.OLS(y[:25], design[:25]).fit())
    assert_matches(linear(method).fit(X, y, weights), sm.WLS(y, design, weights).fit())


@pytest.mark.parametrize(("method", "power"), [("poisson", 1), ("tweedie", 1.5), ("gamma", 2), ("burr", 2)])
def test_a_glm_has_the_errors_of_statsmodels(table, method, power):
    X, design, mean, rng = table
    years, weights = rng.uniform(0.5, 2, (2, len(X)))
    y = rng.poisson(years * np.exp(mean)) if power < 2 else 0
    y = y if power == 1 else 500 * rng.gamma(y if power < 2 else 2, np.exp(mean))
    distribution = sm.families.Poisson() if power == 1 else sm.families.Tweedie(var_power=power)
    peer = sm.GLM(y, design, distribution, exposure=years, var_weights=weights).fit()
    # Balancing the total moves the intercept, except the Poisson's.
    assert_matches(linear(method).fit(X, y, weights, exposure=years), peer, slice(int(power > 1), None))


def test_a_likelihood_has_the_errors_of_its_observed_information(table):
    X, design, mean, rng = table
    y = rng.poisson(np.exp(1 + mean) * rng.gamma(2, 0.5, len(X)))
    X, design = X.assign(year=X["year"] - 2000), design.assign(year=design["year"] - 2000)
    peer = sm.NegativeBinomial(y, design).fit(method="newton", disp=False)
    assert_matches(linear("negative_binomial").fit(X, y), peer)


def test_groups_get_clustered_errors(table):
    X, design, mean, rng = table
    groups = np.arange(len(X)) % 30
    y = rng.normal(mean) + rng.normal(size=30)[groups]
    peer = sm.OLS(y, design).fit(cov_type="cluster", cov_kwds={"groups": groups}, use_t=True)
    assert_matches(linear("mse").fit(X, y, groups=groups), peer)


@pytest.mark.parametrize(
    ("method", "column", "variance"),
    [("mae", "y", np.pi / 2), ("quantile", "y at 0.75", 0.1875 / stats.norm.pdf(stats.norm.ppf(0.75)) ** 2)],
)
def test_a_loss_with_a_kink_has_its_asymptotic_errors(method, column, variance):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(3000, 1))
    found = linear(method).fit(X, rng.normal(X[:, 0], 3)).model_.coefficient_table()
    np.testing.assert_allclose(found.loc[column, "std_error"], 3 * np.sqrt(variance / 3000), rtol=0.15)


def test_only_collinear_terms_lack_errors_and_a_file_keeps_the_rest(table, tmp_path):
    X, design, mean, rng = table
    y = rng.normal(mean)
    linear("mse").fit(X.assign(months=12 * X["year"]), y).save(tmp_path / "model.pt")
    errors = load(tmp_path / "model.pt").coefficient_table()["std_error"]
    assert errors.index[errors.isna()].tolist() == ["year", "months"]
    assert errors["area=b"] == pytest.approx(sm.OLS(y, design).fit().bse["area_b"], rel=1e-3)


def test_a_base_level_changes_the_terms_and_not_the_predictions(table):
    X, _, mean, rng = table
    X, y = X.assign(band=rng.integers(1, 4, len(X))), rng.normal(mean)
    first = linear("mse").fit(X.astype({"band": "category"}), y)
    chosen = linear("mse", backbone__base={"Band": 3, "(others)": "commonest"}).fit(X, y)
    assert chosen.coefficients_.index.tolist()[2:] == ["area=a", "area=c", "band=1", "band=2"]
    assert chosen.coefficients_.loc["area=a"].item() == pytest.approx(
        -first.coefficients_.loc["area=b"].item(), 1e-4
    )
    np.testing.assert_allclose(chosen.predict(X), first.predict(X), atol=1e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"backbone__base": {"area": "z"}}, "Choose from: a, b, c"),
        ({"backbone__base": {"aera": "a"}}, "area"),
        ({"backbone__base": "last"}, "first, commonest"),
        ({"backbone__penalty": -1}, "at least 0, or cv"),
        ({"calibration": "auto", "calibration__by": "weight"}, "needs each row's weight"),
        ({"calibration": "auto", "calibration__by": "size"}, "exposure, weight"),
    ],
)
def test_senseless_settings_are_refused(table, options, message):
    with pytest.raises(InputError, match=message):
        linear("mse", **options).fit(table[0], table[2])


def test_the_penalty_is_ridge_regressions_and_cross_validation_finds_a_good_one():
    rng = np.random.default_rng(0)
    X, slopes = rng.normal(size=(100, 60)), rng.normal(0, 0.15, 60)
    X = (X - X.mean(0)) / X.std(0)
    y = rng.normal(X @ slopes)
    fixed, chosen, plain = (linear("mse", backbone__penalty=each).fit(X, y) for each in (0.5, "cv", 0))
    np.testing.assert_allclose(fixed.coefficients_["y"][1:], Ridge(0.5 * 100).fit(X, y).coef_, atol=2e-3)
    errors = [np.square(each.coefficients_["y"][1:] - slopes).sum() for each in (chosen, plain)]
    # The best penalty is the noise's variance over the slopes' and the rows, 0.44.
    assert 0.1 <= chosen.facts_["penalty"] <= 3.2 and errors[0] < 0.6 * errors[1]
    with pytest.raises(InputError, match="penalty biases"):
        chosen.coefficient_table()


@settings(max_examples=20, derandomize=True, deadline=None)
@given(st.integers(0, 10_000))
def test_gini_is_twice_a_weighted_auc_less_one(seed):
    rng = np.random.default_rng(seed)
    rate, years, weights = rng.choice([0.5, 1.1, 2.3, 3], 40), rng.uniform(0.1, 1, 40), rng.integers(1, 4, 40)
    y = rng.poisson(rate * years) + 0.1
    auc = roc_auc_score(
        np.repeat([1, 0], 40), np.tile(rate, 2), sample_weight=np.r_[y * weights, years * weights]
    )
    found = metrics.gini((rate * years).astype(np.float32), y, years, weights=weights)
    assert found.item() == pytest.approx(2 * auc - 1)
    assert metrics.gini(y, y, years, normalized=True).item() == pytest.approx(1)


def test_bands_hold_equal_exposure_and_whole_cells():
    years, rate = torch.tensor([3.0, 1, 1, 1]), torch.tensor([1.0, 2, 4, 4])
    given = rate * years, torch.tensor([3.0, 0, 9, 0]), years
    bands = metrics.actual_vs_expected(*given, bands=2)
    assert [each.tolist() for each in bands[1:]] == [[3, 3], [3, 9], [3, 10]]
    assert metrics.lift(*given, bands=2) == 1.5
    assert len(metrics.actual_vs_expected(*given, bands=50).actual) == 3
    assert metrics.actual_vs_expected(*given, bands=2, by=torch.tensor([1, 0, 0, 0])).actual.tolist() == [
        9,
        3,
    ]
    for metric, whole in ((metrics.Gini(), metrics.gini(*given)), (metrics.Lift(2), 1.5)):
        for rows in (slice(1), slice(1, 4)):
            metric.update(*(each[rows] for each in given))
        assert metric.compute() == whole
    with pytest.raises(InputError, match="positive exposures"):
        metrics.gini(given[0], given[1], 0 * years)


def one(build):
    return Ensemble(build, torch.zeros(1, 1, 1))


BURR = stats.burr12(1.5, 1.6, scale=1 / stats.burr12(1.5, 1.6).mean())


def burr(log_mean):
    return family.Burr(log_mean, torch.tensor(1.5).log(), torch.tensor(2.4))


def test_burr_is_scipys():
    y, distribution = torch.logspace(-3, 3, 7).view(-1, 1, 1), one(burr)
    np.testing.assert_allclose(distribution.log_prob(y), BURR.logpdf(y[..., 0]), rtol=1e-5)
    np.testing.assert_allclose(distribution.cdf(y), BURR.cdf(y), rtol=1e-5)
    assert distribution.variance.item() == pytest.approx(BURR.var(), rel=1e-5)
    check_distribution(Ensemble(burr, torch.randn(2, 3, 1)))


@pytest.mark.parametrize(
    ("distribution", "peer"),
    [
        (one(burr), BURR),
        (one(lambda zero: family.Gamma(zero, zero + np.log(2))), stats.gamma(0.5, scale=2)),
        (one(lambda zero: location.LogNormal(zero, zero + np.log(2))), stats.lognorm(2)),
        (one(lambda zero: location.StudentT(zero, zero, zero + 3)), stats.t(3)),
        (GaussianMixture(torch.zeros(1, 2), torch.ones(1, 2, 1), torch.ones(1, 2, 1, 1)), stats.norm(1)),
        (as_law(torch.distributions.Exponential(torch.ones(1).double())), stats.expon()),
    ],
)
def test_tail_means_are_the_integrals(distribution, peer):
    levels = [0.1, 0.9, 0.995]
    expected = [integrate.quad(peer.isf, 0, 1 - level)[0] / (1 - level) for level in levels]
    np.testing.assert_allclose(distribution.tail_mean(levels).flatten(), expected, rtol=2e-4)


@pytest.mark.parametrize("rate", [0.05, 3, 5000])
def test_a_counts_tail_mean_is_that_of_its_quantiles(rate):
    counts = np.arange(8000)
    beyond = np.diff(stats.poisson.cdf(counts, rate).clip(0.9), prepend=0.9) / 0.1
    found = one(lambda zero: family.Poisson(zero + np.log(rate))).tail_mean([0.9])
    assert found.item() == pytest.approx(counts @ beyond, rel=1e-4)


def test_there_is_no_tail_mean_without_a_mean():
    assert one(lambda zero: location.StudentT(zero, zero, zero + 1)).tail_mean([0.9]).isposinf()


def test_coverage_by_weight_holds_where_the_heavy_rows_are_the_noisy_ones(tmp_path):
    rng = np.random.default_rng(0)
    X, weights = rng.normal(size=(9000, 1)), rng.choice([1.0, 9.0], 9000, p=[0.8, 0.2])
    y, (fit, calibrate, test) = rng.normal(X[:, 0], weights**0.5), np.split(np.arange(9000), [500, 4500])
    model = linear("mse", calibration="auto", calibration__by="weight").fit(X[fit], y[fit], weights[fit])
    model.calibrate(X[calibrate], y[calibrate], sample_weight=weights[calibrate]).save(tmp_path / "model.pt")
    intervals = load(tmp_path / "model.pt").predict_interval(X[test])
    by_weight = metrics.joint_coverage(intervals, y[test], weights=weights[test]).item()
    figures = model.report(X[test], y[test], tmp_path / "report.html", sample_weight=weights[test])
    assert by_weight == pytest.approx(0.9, abs=0.025) and figures["coverage_by_row"] > 0.95
    assert figures["coverage"] == pytest.approx(by_weight) and "coverage" not in figures["problems"]


def test_the_command_prices_a_tariff(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tariff.policies(1500, np.random.default_rng(0)).drop(columns="size").to_csv("policies.csv", index=False)
    data = ["dataset=table", "dataset.path=policies.csv", "dataset.target=claims", "dataset.exposure=years"]
    main(["train", *data, "method=poisson", "backbone=linear", "backbone.base={band:2}", "output_dir=run"])
    terms = pd.read_csv("run/coefficients.csv", index_col=0)
    assert terms.loc["band=1", "claims_relativity_lower"] < 2 < terms.loc["band=1", "claims_relativity_upper"]
    assert json.loads((tmp_path / "run/metrics.json").read_text())["gini"] > 0.1
    assert "Actual against expected claims" in (tmp_path / "run/report.html").read_text("utf-8")
    asked = ["quantiles=[0.9]", "tail_means=[0.9]"]
    main(["predict", "model=run/model.pt", "input=policies.csv", "output=out.csv", *asked])
    predicted = pd.read_csv("out.csv")
    assert (predicted["claims_tail_mean0.9"] > predicted["claims_q0.9"]).all()


def test_the_example():
    figures, size = tariff.main(), stats.lomax(3, scale=2000)
    assert figures["city relativity"] == pytest.approx(1.5, rel=0.1)
    assert 0.002 < figures["beyond 99.5%"] < 0.009
    assert figures["tail mean"] == pytest.approx(1.5 * size.ppf(0.995) + 1000, rel=0.3)
