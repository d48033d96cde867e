import pickle

import numpy as np
import pandas as pd
import pytest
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
