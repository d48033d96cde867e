"""CV+ and cross-conformal regions: their formulas, their independence of each fold, and their coverage."""

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import LinearRegression
from torch.distributions import MultivariateNormal

from torchregress import Regressor, load
from torchregress._utils.errors import InputError
from torchregress.distributions import as_law
from torchregress.methods import cross
from torchregress.regions.cross import CrossConformalSet, Fold

LINEAR = {"backbone": "linear"}
START = {"trainer.max_epochs": 0}


def table(n, d=1, seed=0, p=3):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(n, p))
    return x, x[:, :d] + rng.normal(size=(n, d))


@pytest.fixture
def masks(monkeypatch):
    """The folds of the latest fit."""
    found, folds = [], cross.CrossDataModule.folds

    def record(self, *counts):
        found[:] = folds(self, *counts)
        return found

    monkeypatch.setattr(cross.CrossDataModule, "folds", record)
    return found


@pytest.mark.parametrize(("n", "coverage"), [(60, 0.9), (205, 0.8), (600, 0.9)])
def test_intervals_are_those_of_the_papers_formula(n, coverage, masks):
    (x, y), (new, _) = table(n), table(20, seed=1)
    model = Regressor("mse", coverage, options=LINEAR).fit(x, y)
    centres, reaches = [], []
    for fold, own in zip(masks, model.model_.folds, strict=True):
        line = LinearRegression().fit(x[~fold], y[~fold])
        centres += fold.sum() * [line.predict(new)]
        reaches += list(np.abs(y[fold] - line.predict(x[fold]))[:, None])
        assert own.box_calibrator.n_calibration == fold.sum()
    centres, reaches = np.array(centres), np.array(reaches)
    rank = int(np.ceil(round(coverage * (len(reaches) + 1), 9)))
    expected = np.sort(centres - reaches, 0)[-rank], np.sort(centres + reaches, 0)[rank - 1]
    np.testing.assert_allclose(model.predict_interval(new), expected, atol=1e-4)
    np.testing.assert_allclose(model.predict(new), LinearRegression().fit(x, y).predict(new), atol=1e-4)


def test_nothing_in_a_folds_model_depends_on_that_fold(masks):
    x, y = table(160)
    x = pd.DataFrame(x).assign(label=np.arange(160) % 40).astype({"label": "category"})
    options = {"trainer.max_epochs": 1, "effort": "fast"}
    first = Regressor(options=options).fit(x, y).model_.folds[0]
    fold = masks[0]
    x.loc[fold, [0, 1, 2]] *= 50
    y[fold] = np.exp(3 * y[fold])
    second = Regressor(options=options).fit(x, y).model_.folds[0]
    assert first.stack is not None and first.description() == second.description()
    changed = [
        name for name, value in first.state_dict().items() if not value.equal(second.state_dict()[name])
    ]
    assert sorted(changed) == ["joint_box.scores", "region_calibrator.scores"]


def test_coverage_holds_where_every_model_overfits():
    covered = []
    for seed in range(12):
        (x, y), (new, truth) = table(40, seed=seed, p=25), table(300, seed=100 + seed, p=25)
        lower, upper = (
            Regressor("gaussian", random_state=seed, options=LINEAR).fit(x, y).predict_interval(new)
        )
        covered.append(np.mean((lower <= truth) & (truth <= upper)))
    assert 0.87 < np.mean(covered) < 0.98


@pytest.mark.parametrize(
    ("method", "d", "options"),
    [("mdn", 1, {}), ("sls", 2, {}), ("multivariate_gaussian", 2, {}), ("quantile", 2, {})],
)
def test_regions_cover_measure_themselves_and_reload(method, d, options, tmp_path):
    (x, y), (new, truth) = table(700, d), table(3000, d, seed=1)
    Regressor(method, options=START | options).fit(x, y).save(tmp_path / "model.pt")
    model = load(tmp_path / "model.pt")
    assert model.model_.n_folds == 3
    assert model.predict_region(new).contains(truth).double().mean() == pytest.approx(0.9, abs=0.045)

    region = model.predict_region(new[:3])
    lower, upper = region.bounds()
    points = lower + (upper - lower) * (1.2 * torch.rand(20_000, 3, d) - 0.1)
    inside = region.contains(points)
    assert not (inside & ((points < lower) | (points > upper)).any(-1)).any()
    counted = inside.double().mean(0) * (1.2 * (upper - lower)).prod(1)
    torch.testing.assert_close(region.log_volume().exp().double(), counted, rtol=0.04, atol=0)
    assert region.contains(region.sample(50)).all()
    torch.testing.assert_close(model.predict_region(new[1:2]).log_volume(), region.log_volume()[1:2])


def test_point_masses_and_counts_keep_their_values():
    (x, y), (new, truth) = table(700), table(2000, seed=1)
    model = Regressor(options=START).fit(x, y.clip(min=0))
    lower, upper = model.predict_interval(new)
    assert lower.min() == 0 and np.mean((lower <= truth.clip(min=0)) & (truth.clip(min=0) <= upper)) > 0.86
    assert model.predict_region(new).contains(truth.clip(min=0)).double().mean() > 0.86
    counts = np.random.default_rng(0).poisson(np.exp(x[:, 0]))
    ends = np.array(Regressor("poisson", options=LINEAR).fit(x, counts).predict_interval(new))
    assert (ends == ends.round()).all() and ends.min() == 0


@given(st.integers(1, 5), st.integers(0, 1000))
def test_membership_is_the_count_of_larger_scores(votes, seed):
    generator = torch.Generator().manual_seed(seed)
    centres, scores = torch.randn(3, 2, generator=generator), 3 * torch.rand(3, 6, generator=generator)
    folds = [Fold(lambda y, _, c=c: (y - c).norm(dim=-1), s) for c, s in zip(centres, scores, strict=True)]
    law = as_law(MultivariateNormal(torch.full((1, 2), 50.0), 1e4 * torch.eye(2)))
    y = 2 * torch.randn(200, 1, 2, generator=generator)
    expected = (scores[:, :, None] >= torch.cdist(centres, y[:, 0])[:, None]).sum((0, 1)) >= votes
    assert CrossConformalSet(law, folds, votes).contains(y)[:, 0].tolist() == expected.tolist()


def test_the_strategy_follows_the_rows_unless_it_is_chosen():
    def folds(n, **options):
        return Regressor("mse", options=LINEAR | options).fit(*table(n)).model_.n_folds

    assert [folds(n) for n in (60, 300, 1000, 1400)] == [10, 4, 2, 0]
    assert folds(60, **{"calibration.strategy": "split"}) == 0
    assert folds(3000, **{"calibration.strategy": "cross"}) == 8
    with pytest.raises(InputError, match="cross"):
        folds(60, **{"calibration.strategy": "cros"})


@pytest.mark.parametrize(
    ("options", "roles", "cause"),
    [
        ({}, {"time": np.arange(300)}, "time order"),
        ({"calibration.mondrian": True}, {"groups": np.arange(300) % 2}, "mondrian"),
        ({"calibration": "pit"}, {}, "recalibration"),
    ],
)
def test_folds_step_aside_or_say_why_they_cannot_serve(options, roles, cause):
    assert Regressor("gaussian", options=LINEAR | options).fit(*table(300), **roles).model_.n_folds == 0
    with pytest.raises(InputError, match=cause):
        Regressor("gaussian", options=LINEAR | options | {"calibration.strategy": "cross"}).fit(
            *table(300), **roles
        )


def test_groups_stay_whole_and_make_the_guarantee_approximate(masks):
    groups = np.arange(300) // 5
    model = Regressor("mse", options=LINEAR).fit(*table(300), groups=groups)
    assert all(not set(groups[fold]) & set(groups[~fold]) for fold in masks)
    assert any("approximate" in note for note in model.notes_)


def test_new_rows_replace_the_folds_and_the_report_says_which_guarantee_holds(tmp_path):
    (x, y), (new, truth) = table(100), table(199, seed=1)
    model = Regressor("mse", options=LINEAR).fit(x, y)
    model.report(new, truth, tmp_path / "cross.html")
    assert "provably at least 80%" in (tmp_path / "cross.html").read_text("utf-8")

    model.calibrate(new, truth).save(tmp_path / "model.pt")
    model = load(tmp_path / "model.pt")
    reach = np.sort(np.abs(truth - model.predict(new)).ravel())[179]
    np.testing.assert_allclose(model.predict_interval(x)[1] - model.predict(x), reach, atol=1e-5)
    model.report(*table(100, seed=2), tmp_path / "split.html")
    assert "provably" not in (tmp_path / "split.html").read_text("utf-8")


def test_a_network_of_ones_own_is_refitted_only_if_asked(tmp_path):
    (x, y), (new, truth) = table(120), table(500, seed=1)
    options = {"trainer.max_epochs": 1}
    assert Regressor("gaussian", options=options, backbone=torch.nn.Identity()).fit(x, y).model_.n_folds == 0
    options["calibration.strategy"] = "cross"
    Regressor("gaussian", options=options, backbone=torch.nn.Linear(3, 4)).fit(x, y).save(
        tmp_path / "model.pt"
    )
    lower, upper = load(tmp_path / "model.pt", backbone=torch.nn.Linear(3, 4)).predict_interval(new)
    assert np.mean((lower <= truth) & (truth <= upper)) == pytest.approx(0.9, abs=0.07)
