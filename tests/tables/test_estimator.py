import pickle

import numpy as np
import pandas as pd
import pytest
from scipy.stats import expectile
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from torchregress import Regressor, load
from torchregress.errors import InputError

QUICK = {"trainer.max_epochs": 0, "method.members": 1}
INAPPLICABLE = {
    "check_sample_weight_equivalence_on_dense_data": "Repeating a row changes the random calibration split.",
}


@parametrize_with_checks(
    [Regressor("gaussian", coverage=0.5, options=QUICK)], expected_failed_checks=lambda _: INAPPLICABLE
)
def test_scikit_learn_checks(estimator, check):
    check(estimator)


@pytest.fixture(scope="module")
def data():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"size": rng.normal(size=300), "town": rng.choice(["a", "b"], 300)})
    return X, 2 * X["size"] + 3 * (X["town"] == "b") + 0.1 * rng.normal(size=300)


def test_frames_match_by_name_and_survive_saving(data, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    X, y = data
    model = Regressor(options=QUICK).fit(X, y)
    assert not list(tmp_path.iterdir()) and capfd.readouterr() == ("", "")
    assert model.score(X, y) > 0.99
    model.save("model.pt")
    for copy in (load("model.pt"), pickle.loads(pickle.dumps(model))):
        for other in (X[["town", "size"]].rename(columns=str.upper).assign(extra=1), X.to_numpy()):
            np.testing.assert_array_equal(copy.predict_interval(other), model.predict_interval(X))
    with pytest.raises(InputError, match="'town'"):
        model.predict(X[["size"]])


def test_grid_search_over_a_pipeline(data):
    X, y = data
    pipeline = make_pipeline(StandardScaler(), Regressor("gaussian", options=QUICK))
    search = GridSearchCV(pipeline, {"regressor__coverage": [0.5, 0.8]}, cv=2)
    assert search.fit(pd.get_dummies(X), y).best_score_ > 0.99


@pytest.fixture(scope="module")
def line():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(3000, 1))
    return X, 5 * X[:, 0] + 3 * rng.normal(size=3000)


def test_report_scores_what_the_estimator_predicts(line, tmp_path):
    X, y = line
    model = Regressor("gaussian", options=QUICK).fit(X[:500], y[:500])
    X, y = X[500:700], y[500:700]
    metrics, (lower, upper) = model.report(X, y, tmp_path / "page.html"), model.predict_interval(X)
    assert metrics["box_coverage"] == pytest.approx(np.mean((lower <= y) & (y <= upper)))
    assert metrics["rmse"] == pytest.approx(np.sqrt(np.mean((model.predict(X) - y) ** 2)))
    assert "Coverage" in (tmp_path / "page.html").read_text("utf-8")


def test_uncertainty_is_mostly_noise_and_adds_up(line):
    X, y = line
    model = Regressor("gaussian", options={"trainer.max_epochs": 0}).fit(X, y)
    aleatoric, epistemic = model.predict_uncertainty(X[:20])
    np.testing.assert_allclose(aleatoric, 9, 0.1)
    np.testing.assert_allclose(aleatoric + epistemic, model.predict_distribution(X[:20]).variance, 1e-5)
    assert epistemic.min() >= 0 and 0 < epistemic.max() < 0.1


def test_expectiles_are_those_of_the_noise(line):
    X, y = line
    found = Regressor("expectile", options=QUICK).fit(X, y).predict_expectiles([[0.0]], [0.05, 0.5, 0.95])
    np.testing.assert_allclose(found[0], [expectile(y - 5 * X[:, 0], a) for a in (0.05, 0.5, 0.95)], atol=0.2)


def test_shift_weights_restore_the_coverage(line):
    X, y = line

    def noisy(x):
        return x[:, 0] + np.exp(x[:, 0]) * (y - 5 * X[:, 0])

    def weights(x):
        return np.exp(0.7 * x[:, 0])

    def coverage(**given):
        lower, upper = model.predict_interval(X + 0.7, **given)
        return np.mean((lower <= noisy(X + 0.7)) & (noisy(X + 0.7) <= upper))

    model = Regressor("mse", options=QUICK).fit(X[:1000], noisy(X)[:1000])
    assert coverage() < 0.84
    model.calibrate(X[1000:], noisy(X)[1000:], shift_weights=weights(X[1000:]))
    assert coverage(shift_weights=weights(X + 0.7)) == pytest.approx(0.9, abs=0.03)
    with pytest.raises(InputError, match="weights"):
        coverage()
