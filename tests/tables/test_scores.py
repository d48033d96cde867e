"""`Regressor.score` with exposure and censoring, and scikit-learn's routing of those roles."""

import numpy as np
import pytest
import sklearn
from scipy import stats
from sklearn.model_selection import GridSearchCV, GroupKFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from torchregress import InputError, Regressor
from torchregress.model.checks import methods_reading

LINEAR = {"backbone": "linear", "method.members": 1}
N = 500


@pytest.fixture(scope="module")
def claims():
    rng = np.random.default_rng(0)
    X, years = rng.normal(size=(N, 1)), rng.uniform(0.2, 2, N)
    return X, rng.poisson(3 * years * np.exp(0.5 * X[:, 0]) * rng.gamma(1, 1, N)), years


@pytest.fixture(scope="module")
def lives():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(N, 1))
    life, end = np.exp(1 + X) * rng.weibull(2, (N, 2)), rng.exponential(4, (N, 2))
    return X, np.minimum(life, end), life <= end


def test_with_exposure_it_is_the_crps(claims):
    X, y, years = claims
    model, weights = Regressor("poisson", options=LINEAR).fit(X, y, exposure=years), 1 + np.arange(N) % 3
    grid = np.arange(200)[:, None]
    crps = np.square(stats.poisson.cdf(grid, model.predict(X, exposure=years)) - (y <= grid)).sum(0)
    assert model.score(X, y, weights, exposure=years) == pytest.approx(
        -np.average(crps, weights=weights), 0.01
    )
    with pytest.raises(InputError, match="enable_metadata_routing"):
        model.score(X, y)


@pytest.mark.parametrize("method", methods_reading({"exposure"}))
def test_every_method_with_exposure_prefers_the_true_exposures(claims, method):
    X, y, years = claims
    model = Regressor(method, options=LINEAR).fit(X, y + 1, exposure=years + 0.3)
    assert 0 > model.score(X, y + 1, exposure=years + 0.3) > model.score(X, y + 1, exposure=years[::-1]) > -9


def test_roles_are_routed_through_searches_and_pipelines(claims):
    X, y, years = claims
    pipeline = make_pipeline(StandardScaler(), Regressor("poisson", options=LINEAR))
    with sklearn.config_context(enable_metadata_routing=True):
        search = GridSearchCV(pipeline, {"regressor__method": ["poisson", "negative_binomial"]}, cv=2)
        best = search.fit(X, y, exposure=years).best_estimator_
        assert best[-1].method == "negative_binomial"
        np.testing.assert_allclose(best.predict(X, exposure=2), 2 * best.predict(X, exposure=1), 1e-5)
        roles = {"exposure": years, "groups": np.arange(N) // 5}
        scores = cross_val_score(best[-1], X, y, cv=GroupKFold(2), params=roles)
    assert scores.mean() == pytest.approx(search.best_score_, rel=0.1)


@pytest.mark.parametrize("d", [1, 2])
def test_with_censoring_it_is_the_log_likelihood(lives, d):
    X, y, event = lives[0], lives[1][:, :d], lives[2][:, :d]
    model = Regressor("censored_gaussian", options=LINEAR).fit(X, y, event=event)
    law = model.predict_distribution(X)
    peer = stats.norm(law.mean.numpy(), law.stddev.numpy())
    expected = np.where(event, peer.logpdf(y), peer.logsf(y)).sum(1).mean()
    assert model.score(X, y, event=event) == pytest.approx(expected, 1e-4)
    with pytest.warns(UserWarning, match="Give event"):
        model.score(X, y)


def test_a_point_gets_the_gaussian_that_fits_best(lives):
    X, y, event = lives[0], lives[1][:, 0], lives[2][:, 0]
    model = Regressor("censored_quantile", options=LINEAR).fit(X, y, event=event)
    residuals = y - model.predict(X)
    peer = stats.norm(*stats.norm.fit(stats.CensoredData.right_censored(residuals, ~event), floc=0))
    expected = np.where(event, peer.logpdf(residuals), peer.logsf(residuals)).mean()
    assert model.score(X, y, event=event) == pytest.approx(expected, 1e-4)


@pytest.mark.parametrize("d", [1, 2])
def test_the_true_family_beats_every_other_and_ignoring_the_censoring(lives, d):
    X, y, event = lives[0], lives[1][:, :d], lives[2][:, :d]
    models = {
        name: Regressor(name, options=LINEAR).fit(X, y, event=event) for name in methods_reading({"lower"})
    }
    # The mixture holds the true family, and so scores at least as well on its own rows.
    del models["censored_mixture"]
    models["naive"] = Regressor("weibull_aft", options=LINEAR).fit(X, y)
    scores = {name: model.score(X, y, event=event) for name, model in models.items()}
    assert np.isfinite(list(scores.values())).all() and max(scores, key=scores.get) == "weibull_aft"
