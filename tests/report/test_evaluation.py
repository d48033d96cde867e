import json

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats

from torchregress._utils.errors import InputError
from torchregress.methods import fit
from torchregress.methods.config import compose
from torchregress.report import Verdict, evaluation, report_model
from torchregress.report.evaluation import evaluate
from torchregress.tables import Rows

QUICK = {"trainer.max_epochs": 0, "method.members": 1, "trainer.progress": False, "trainer.test_fraction": 0}


def table(n, d=1, seed=0):
    random = np.random.default_rng(seed)
    x = pd.DataFrame({"size": 100 + 10 * random.normal(size=n), "town": random.choice(["Oslo", "Bern"], n)})
    y = 0.3 * x[["size"]].to_numpy() + random.normal(size=(n, d))
    return x.assign(age=np.where(random.random(n) < 0.1, np.nan, random.random(n))), y


def fitted(d=1, **options):
    return fit(compose(QUICK | {"method": "gaussian"} | options), Rows.from_arrays(*table(1500, d))).model


@pytest.fixture(scope="module")
def model():
    return fitted()


@pytest.mark.parametrize(
    ("method", "facts"),
    [
        ("mse", []),
        ("huber", ["robust"]),
        ("expectile", ["expectiles"]),
        ("tweedie", ["mass_at_zero"]),
        ("gamma", []),
    ],
)
def test_the_evidence_has_the_facts_that_the_loss_declares(method, facts):
    evidence = evaluation.gather(fitted(method=method), Rows.from_arrays(*table(30, seed=1)))
    assert [name for name in ("robust", "expectiles", "mass_at_zero") if getattr(evidence, name)] == facts


def test_a_well_specified_fit_passes_and_scores_as_the_truth_does(model, tmp_path):
    x, y = table(800, seed=1)
    figures, findings = report_model(tmp_path / "report.html", model, Rows.from_arrays(x, y))
    assert figures["problems"] == ""
    assert findings["ood"].verdict is not Verdict.SKIPPED
    errors = y[:, 0] - 0.3 * x["size"]
    assert figures["rmse"] == pytest.approx(np.sqrt(np.mean(errors**2)), abs=0.03)
    assert figures["nll"] == pytest.approx(-stats.norm.logpdf(errors).mean(), abs=0.03)
    assert figures["crps"] == pytest.approx(np.pi**-0.5, abs=0.04)
    assert figures["coverage_expected_low"] < figures["coverage"] < figures["coverage_expected_high"]
    assert json.loads(json.dumps(figures, allow_nan=False)) == figures


def test_several_targets_have_joint_and_marginal_figures():
    model, rows = fitted(2), Rows.from_arrays(*table(300, 2, seed=1))
    figures, y, (lower, upper) = evaluate(model, rows), torch.tensor(rows.y), model.interval(rows)
    inside = (lower <= y) & (y <= upper)
    assert figures["coverage"] == pytest.approx(model.region(rows).contains(y).double().mean())
    assert figures["box_coverage"] == pytest.approx(inside.all(1).double().mean())
    assert figures["marginal_coverage/y1"] == pytest.approx(inside[:, 1].double().mean())
    assert figures["log_volume"] == pytest.approx(model.region(rows).log_volume().mean())
    assert figures["energy_score"] == pytest.approx(np.pi**0.5 / 2, abs=0.06)


def test_large_test_sets_are_counted_whole_but_examined_in_part(model, monkeypatch):
    monkeypatch.setattr(evaluation, "MOST_EXAMINED", 100)
    rows = Rows.from_arrays(*table(5000, seed=1))
    figures = evaluate(model, rows)
    assert (figures["n_test"], figures["n_examined"]) == (5000, 100)
    assert figures["coverage"] == pytest.approx(
        model.region(rows).contains(torch.tensor(rows.y)).double().mean()
    )


def test_censored_test_rows_give_bounds_on_coverage(tmp_path):
    model, (x, y) = fitted(method="censored_gaussian"), table(400, seed=1)
    censored = Rows.from_arrays(x, y.clip(max=32), event=y < 32)
    figures, findings = report_model(tmp_path / "report.html", model, censored)
    truth = evaluate(model, Rows.from_arrays(x, y))["coverage"]
    assert figures["coverage_at_least"] < truth <= figures["coverage_at_most"]
    assert not {"coverage", "rmse"} & set(figures)
    assert findings["pit"].verdict is findings["scores"].verdict is Verdict.PASS


def test_an_uncalibrated_model_is_promised_nothing(tmp_path):
    figures, _ = report_model(
        tmp_path / "r.html", fitted(calibration="none"), Rows.from_arrays(*table(1, seed=1))
    )
    assert figures["n_calibration"] == 0
    assert "<b>Nothing.</b>" in (tmp_path / "r.html").read_text("utf-8")


def test_the_wrong_number_of_targets_is_refused(model):
    with pytest.raises(InputError, match="model's 1 targets"):
        evaluate(model, Rows.from_arrays(*table(30, 2)))


def test_intervals_of_a_single_value_are_counted_and_not_called_empty(tmp_path):
    x, y = table(2000)
    rows = Rows.from_arrays(x, y * (np.random.default_rng(1).random(y.shape) < 0.03))
    model = fit(compose(QUICK | {"method": "tweedie"}), rows[:1500]).model
    figures = report_model(tmp_path / "report.html", model, rows[1500:])[0]
    assert (figures["single_value_share"], figures["empty_share"], figures["log_volume"]) == (1, 0, None)
    assert figures["coverage"] == pytest.approx((rows[1500:].y == 0).mean())
    assert "100.0% allow a single value" in (tmp_path / "report.html").read_text()
