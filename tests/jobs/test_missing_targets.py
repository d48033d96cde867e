"""Rows that lack some of several targets."""

import json

import lightning
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from torch.utils.data import DataLoader, TensorDataset

from torchregress import Regressor, load
from torchregress._utils.errors import InputError
from torchregress.cli import main
from torchregress.losses import AnchoredMixtureLoss, MSELoss, Objective
from torchregress.methods import RegressionModule
from torchregress.metrics import coverage_range
from torchregress.model.imputation import ASSUMPTION, imputed
from torchregress.tables import Rows, split_rows

LINEAR = {"backbone": "linear", "method.members": 1, "calibration.strategy": "split"}
UNCALIBRATED = {"backbone": "linear", "method.members": 1, "calibration": "none"}


def simulate(n, missing=0.8, seed=0, p=3):
    """The features, both targets, and those with a proportion of the second missing."""
    random = np.random.default_rng(seed)
    X = random.normal(size=(n, p))
    y = X[:, :2] + random.multivariate_normal([0, 0], [[1, 0.7], [0.7, 1]], n)
    seen = y.copy()
    seen[random.random(n) < missing, 1] = np.nan
    return X, y, seen


@settings(max_examples=15, derandomize=True, deadline=None)
@given(st.lists(st.booleans(), min_size=2, max_size=5).filter(any), st.integers(1, 3))
def test_a_mixture_scores_a_row_by_scipys_marginal_density(observed, K):
    d, kept = len(observed), np.array(observed)
    generator = torch.Generator().manual_seed(d)
    loss = AnchoredMixtureLoss(d, K).double()
    outputs = 0.5 * torch.randn(1, 1, loss.n_outputs(d), generator=generator).double()
    y, mixture = torch.randn(1, d, generator=generator).double(), loss.predict(outputs)
    covariances = (mixture.roots @ mixture.roots.mT)[0].numpy()
    density = sum(
        weight * stats.multivariate_normal(centre[kept], covariance[kept][:, kept]).pdf(y[0, kept])
        for weight, centre, covariance in zip(
            mixture.weights[0], mixture.centres[0], covariances, strict=True
        )
    )
    found = Objective.of(loss).training_loss(outputs, {"y": y, "observed": torch.tensor([observed]).float()})
    assert found.item() == pytest.approx(-np.log(density.item()))


@pytest.mark.parametrize(
    "method",
    [
        "mse",
        "huber",
        "quantile",
        "beta_nll",
        "student_t",
        "mdn",
        "flow",
        "poisson",
        "tweedie",
        "aft",
        "censored_quantile",
        "simex",
        "functional_eiv",
        "propensity_weighted",
    ],
)
def test_no_loss_reads_a_stand_in_and_every_loss_reads_the_rest(method):
    X, _, seen = simulate(150, 0.5)
    y = np.ceil(np.exp(seen / 2)) if method == "poisson" else np.exp(seen / 2)
    roles = {
        "simex": {"x_error": 0.1},
        "functional_eiv": {"x_error": 0.1},
        "aft": {"event": np.where(np.isnan(y), np.nan, X[:, :2] < 1)},
        "propensity_weighted": {"propensity": 0.5},
    }.get(method, {})
    options = {"method.members": 1, "calibration": "none", "trainer.max_epochs": 0}
    model = Regressor(method, options=options).fit(X, y, **roles).model_
    batch = model.scale(model.batch(Rows.from_arrays(X, y, **roles)))

    def losses(change):
        moved = {name: batch[name] + change for name in batch.keys() & {"y", "lower", "upper"}}
        return model.objective.training_loss(model.outputs(batch), batch | moved)

    assert losses(0).isfinite().all() and (model.masses is None)
    torch.testing.assert_close(losses(1 - batch["observed"]), losses(0))
    assert (losses(batch["observed"]) != losses(0))[:, batch["observed"][:, 1] == 0].float().mean() > 0.8


def test_least_squares_and_a_gamma_model_are_statsmodels_on_each_targets_own_rows():
    X, _, seen = simulate(600)
    family = sm.families.Gamma(sm.families.links.Log())
    for method, y, model in (("mse", seen, sm.OLS), ("gamma", np.exp(seen / 3), sm.GLM)):
        found = Regressor(method, options=UNCALIBRATED).fit(X, y)
        for j, own in enumerate(~np.isnan(y.T)):
            arguments = {"family": family} if method == "gamma" else {}
            expected = model(y[own, j], sm.add_constant(X[own]), **arguments).fit()
            table = found.coefficient_table().loc[f"y{j}"].iloc[1:]
            np.testing.assert_allclose(table["coefficient"], expected.params[1:], atol=1e-4)
            np.testing.assert_allclose(table["std_error"], expected.bse[1:], rtol=1e-3)
            assert found.predict(X[own])[:, j].sum() == pytest.approx(y[own, j].sum(), abs=0.01)


def test_a_joint_gaussian_is_andersons_estimate_where_the_other_target_decides_what_is_missing():
    X, y, _ = simulate(1500)
    own, design = y[:, 0] > 0.5, sm.add_constant(X)
    seen = np.column_stack([y[:, 0], np.where(own, y[:, 1], np.nan)])
    first = sm.OLS(y[:, 0], design).fit().fittedvalues
    second = sm.OLS(y[own, 1], np.column_stack([design, y[:, 0]])[own]).fit()
    expected = np.column_stack([first, second.predict(np.column_stack([design, first]))])
    found = Regressor("multivariate_gaussian", options=UNCALIBRATED).fit(X, seen).predict(X)
    np.testing.assert_allclose(found, expected, atol=0.01)


@pytest.mark.filterwarnings("ignore:.*unlike the training rows")
def test_the_complete_target_loses_nothing_and_the_regions_cover():
    (X, y, seen), (new, truth, _) = simulate(1000, p=40), simulate(4000, seed=1, p=40)
    model = Regressor("multivariate_gaussian", options=LINEAR).fit(X, seen)
    alone = Regressor("multivariate_gaussian", options=LINEAR).fit(X, y[:, 0]).predict(new)
    errors = [np.std(each - truth[:, 0]) for each in (model.predict(new)[:, 0], alone)]
    assert errors[0] < 1.03 * errors[1]
    low, high = coverage_range(round(model.effective_sample_size_), len(new), 0.9)
    assert low <= model.predict_region(new).contains(torch.tensor(truth)).double().mean() <= high
    assert ASSUMPTION in model.notes_


def test_a_stand_in_is_a_value_of_its_target_and_keeps_the_correlation():
    X, y, seen = simulate(3000)
    rows = imputed({"x": torch.tensor(X), "y": torch.tensor(seen)})
    assert np.isin(rows["y"][:, 1], seen[:, 1]).all() and rows["y"][:, 0].equal(torch.tensor(y[:, 0]))
    assert np.corrcoef(rows["y"].T)[0, 1] == pytest.approx(np.corrcoef(y.T)[0, 1], abs=0.06)


@pytest.mark.parametrize("role", [None, "groups", "time"])
def test_calibration_gets_enough_complete_rows_and_keeps_groups_and_periods_apart(role):
    X, _, seen = simulate(400, 0.9)
    labels = np.arange(400) // 4
    rows = Rows.from_arrays(X, seen, **({role: labels} if role else {}))
    split = split_rows(rows, coverage=0.9, test_fraction=0.1, validation_fraction=0.1, folds=1, seed=0)
    assert sorted([*split.train, *split.calibration, *split.test]) == list(range(400))
    assert rows.complete[split.calibration].sum() >= 9
    assert rows.complete[split.calibration].all() if role is None else len(split.calibration) > 20
    assert role is None or not set(labels[split.train]) & set(labels[split.calibration])
    assert role != "time" or split.train.max() < split.calibration.min()


def test_what_cannot_be_fitted_or_calibrated_is_refused():
    X, y, seen = simulate(200, 0.5)
    apart = np.where(np.isnan(seen[:, 1:]) == [True, False], y, np.nan)
    with pytest.raises(InputError, match=r"Only 0 rows .* have all the targets"):
        Regressor("mse", options=LINEAR).fit(X, apart)
    assert Regressor("mse", options=UNCALIBRATED).fit(X, apart).score(X, y) > 0.3
    with pytest.raises(InputError, match="'y1' is missing in all training rows"):
        Regressor("mse", options=UNCALIBRATED).fit(X, simulate(200, 1)[2])


def test_an_objective_that_does_not_declare_masks_sees_complete_rows_only():
    class Plain(Objective):
        def training_loss(self, outputs, batch):
            assert "observed" not in batch
            return (outputs - batch["y"]).square().sum(-1)

    class Own(MSELoss):
        objective_type = Plain

    X, _, seen = simulate(200, 0.5)
    model = Regressor("mse", options=LINEAR, loss=Own).fit(X, seen)
    assert any("the method needs all" in note for note in model.notes_)


@pytest.mark.parametrize(
    "more",
    [
        ["backbone=linear"],
        ["backbone=linear", "dataset.time=day"],
        ["trainer.rows_in_memory=500", "trainer.max_epochs=1", "backbone.stack=false"],
    ],
    ids=["folds", "time", "stream"],
)
def test_the_command_trains_on_every_row(more, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    X, _, seen = simulate(800, 0.7)
    table = pd.DataFrame(np.column_stack([X, seen, np.arange(800)]), columns=[*"uvwab", "day"])
    table.assign(key=table.index).to_parquet("t.parquet")
    data = ["dataset=table", "dataset.path=t.parquet", "dataset.target=[a,b]", "dataset.id=key"]
    main(["train", *data, "method=mse", "method.members=1", "output_dir=run", *more])
    figures = json.loads((tmp_path / "run/metrics.json").read_text())
    tested = pd.read_csv("run/predictions.csv").join(table[["a", "b"]], on="key")
    assert figures["n_train"] > 600 and figures["n_test"] == tested["b"].count() < len(tested)
    for name in "ab":
        squares = (tested[name] - tested[f"{name}_prediction"]) ** 2
        assert figures[f"rmse/{name}"] == pytest.approx(squares.mean() ** 0.5, rel=1e-3)
    assert "missing completely at random" in (tmp_path / "run/report.html").read_text("utf-8")
    assert np.isfinite(load("run/model.pt").predict_interval(table)).all()


def test_loaders_train_under_a_trainer_of_ones_own():
    def loader(n, batch_size, seed):
        X, _, seen = simulate(n, seed=seed)
        return DataLoader(TensorDataset(torch.tensor(X).float(), torch.tensor(seen)), batch_size)

    class Data(lightning.LightningDataModule):
        def train_dataloader(self):
            return loader(1200, 50, seed=0)

        def calibration_dataloader(self):
            return loader(300, 50, seed=3)

        def val_dataloader(self):
            return loader(40, 4, seed=2)

    torch.manual_seed(0)
    module = RegressionModule.from_method("gaussian", backbone=torch.nn.Linear(3, 16))
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(max_epochs=5, accelerator="cpu", enable_model_summary=False, **quiet)
    trainer.fit(module, Data())
    X, y, _ = simulate(1000, seed=1)
    assert module.calibrated and trainer.callback_metrics["val_mse"].isfinite()
    assert ((module.predict(torch.tensor(X).float()).numpy() - y).std(0) < 1.25).all()
