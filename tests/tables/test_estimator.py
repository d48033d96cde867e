import pickle
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from scipy.stats import expectile
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from torchregress import InputError, Regressor, load
from torchregress.cli import main

QUICK = {"trainer.max_epochs": 0, "method.members": 1}
FIXTURES = Path(__file__).parents[1] / "fixtures"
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


@pytest.mark.parametrize("name", [name for name in dir(Regressor) if name.startswith("predict")])
def test_each_kind_of_prediction_warns_once_of_unfamiliar_rows(data, name):
    X, y = data
    model = Regressor("expectile" if "expectile" in name else "gaussian", options=QUICK).fit(X, y)
    levels = [[0.5]] if name.endswith(("iles", "survival", "tail_means")) else []
    levels = {"predict_remaining": [0.0], "predict_density": [[0, 1]]}.get(name, levels)
    new = pd.DataFrame({"size": [0, 90, 0], "town": ["a", "a", "c"]})
    with warnings.catch_warnings(action="error"):
        assert model.far_outside(new).tolist() == [False, True, True]
        getattr(model, name)(new[:1], *levels)
    with pytest.warns(UserWarning, match="1 of 2 rows .* in 'size', so") as caught:
        getattr(model, name)(new[:2], *levels)
    assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.parametrize("convert", [pd.DataFrame, pl.from_pandas, pa.table, lambda t: t.to_dict("list")])
def test_every_kind_of_table_is_matched_by_name(data, convert):
    X, y = data
    Y = pd.DataFrame({"small": y, "large": 100 * y + X.index % 7})
    seen = pd.DataFrame({"small": X.index % 5 > 0, "large": X.index % 11 > 0})
    model = Regressor("censored_gaussian", options=QUICK)
    model.fit(convert(X[:200]), convert(Y[:200]), event=convert(seen.iloc[:200, ::-1]))
    expected = clone(model).fit(X[:200], Y[:200].to_numpy(), event=seen[:200].to_numpy())
    expected.calibrate(X[200:], Y[200:].to_numpy(), event=seen[200:].to_numpy())
    new_x, new_y = convert(X.iloc[200:, ::-1]), convert(Y.iloc[200:, ::-1])
    for event in (convert(seen[200:]), seen.iloc[200:, ::-1].to_numpy()):
        model.calibrate(new_x, new_y, event=event)
        np.testing.assert_array_equal(model.predict_interval(new_x), expected.predict_interval(X[200:]))
    with pytest.raises(InputError, match="'small'"):
        model.score(X, convert(Y[["large", "small"]].set_axis(["large", "tiny"], axis=1)))
    with pytest.raises(InputError, match="both y and a feature"):
        model.fit(convert(X.join(Y)), convert(Y))


@pytest.mark.parametrize("convert", [pl.from_pandas, pa.table])
def test_errors_are_matched_by_name_in_every_kind_of_table(line, convert):
    X = pd.DataFrame(line[0][:400].reshape(-1, 2), columns=["a", "b"])
    errors = pd.DataFrame({"b": [0.0] * 200, "a": 0.3})
    model = Regressor("functional_eiv", options=QUICK).fit(X, X.a + line[1][:200] / 10, x_error=errors)
    np.testing.assert_array_equal(
        model.predict_interval(X, x_error=convert(errors)), model.predict_interval(X, x_error=errors)
    )


@pytest.mark.parametrize(
    "key",
    [
        "dataset",
        "dataset.path",
        "dataset.weight",
        "output_dir",
        "resume",
        "suite",
        "objective",
        "trainer.logger",
    ],
)
def test_options_that_would_be_ignored_are_refused(data, key):
    with pytest.raises(InputError, match=f"ignore the option '{key}'"):
        Regressor(options={key: "csv"}).fit(*data)


def test_an_option_cannot_override_an_argument(data):
    with pytest.raises(InputError, match="argument coverage"):
        Regressor(coverage=0.8, options={"coverage": 0.5}).fit(*data)


def test_a_loaded_model_refits_as_it_was_fitted(data, tmp_path):
    X, y = data
    options = {"trainer.max_epochs": np.int64(1), "calibration": "cqr", "dataset.missing": (-9,)}
    model = Regressor("mdn", 0.8, 3, options).fit(X, y)
    model.save(tmp_path / "model.pt")
    refitted = clone(load(tmp_path / "model.pt"))
    assert refitted.get_params() == model.get_params()
    np.testing.assert_array_equal(refitted.fit(X, y).predict_interval(X), model.predict_interval(X))


def test_a_model_of_the_command_line_refits_too(data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    X, y = data
    X.assign(y=y).to_parquet("rows.parquet")
    table = "dataset.path=rows.parquet dataset.target=y dataset.missing=[] trainer.test_fraction=0"
    main(f"train {table} method=student_t backbone=linear calibration=cqr seed=2 output_dir=run".split())
    model = load("run/model.pt")
    assert model.options == {"backbone": "linear", "calibration": "cqr", "dataset.missing": []}
    np.testing.assert_allclose(clone(model).fit(X, y).predict_interval(X), model.predict_interval(X))


@pytest.mark.parametrize(
    ("method", "options"),
    [
        ("tweedie", {"backbone": "linear", "method.members": 2}),
        ("mdn", {"calibration": "pit", "method.K": 2, "backbone.width": 8, "trainer.max_epochs": 10}),
        ("quantile", {"constraint": "bounded", "constraint.high": 1000}),
    ],
)
def test_format_1_files_give_their_options(data, method, options):
    model = clone(load(FIXTURES / f"model_v1_{method}.pt"))
    assert model.options.items() >= options.items()
    assert model.fit(data[0], data[1].abs()).predict(data[0]).min() >= 0


def test_coverage_follows_calibration(line):
    X, y = line
    model = Regressor("gaussian", options=QUICK | {"coverage": 0.8}).fit(X[:200], y[:200])
    assert model.calibrate(X[200:], y[200:], 0.5).coverage == 0.5
    assert clone(model).fit(X, y).model_.coverage == 0.5


@pytest.mark.parametrize("source", [np.r_[:400, :60], np.r_[:200, :200, :200], np.arange(600) ** 2 % 401])
def test_training_rows_cannot_calibrate_however_they_repeat(line, source):
    X, y = line[0].reshape(-1, 2), line[1]
    model = Regressor("gaussian", options=QUICK).fit(X[source], y[source])
    with pytest.raises(InputError, match="trained the model"):
        model.calibrate(X[source], y[source])
    assert model.calibrate(X[500:], y[500:1500]).effective_sample_size_ == pytest.approx(1000)


@pytest.mark.parametrize("levels", [100, 300, 1000, 10_000])
def test_rows_that_recur_by_chance_are_told_from_training_rows(levels):
    rng = np.random.default_rng(0)
    X, y = rng.integers(levels, size=(6000, 1)), rng.poisson(3, 6000)
    model = Regressor("poisson", options=QUICK).fit(X[:600], y[:600])
    for size in (100, 600, 5400):
        assert model.calibrate(X[-size:], y[-size:]).effective_sample_size_ == pytest.approx(size)
    with pytest.raises(InputError, match="trained the model"):
        model.calibrate(X[:600], y[:600])


def test_a_format_1_file_knows_its_training_rows():
    rng = np.random.default_rng(0)
    X = rng.uniform(-2, 2, (605, 2))
    y = np.column_stack([X[:, 0] ** 2, X[:, 1] + rng.choice([-1, 1], 605)]) + 0.2 * rng.normal(size=(605, 2))
    with pytest.raises(InputError, match="trained the model"):
        load(FIXTURES / "model_v1_sls.pt").calibrate(X, y)


def test_a_failed_write_leaves_the_folder_as_it_was(data, tmp_path, monkeypatch):
    X, y = data
    model, path = Regressor("mse", options=QUICK).fit(X, y), tmp_path / "old"
    path.write_text("mine")

    def full(descriptor):
        raise OSError("No space left on device")

    monkeypatch.setattr("os.fsync", full)
    for write in (model.save, lambda path: model.report(X[:10], y[:10], path)):
        with pytest.raises(OSError, match="No space"):
            write(path)
        with pytest.raises(InputError, match="is a folder"):
            write(tmp_path)
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "mine"
