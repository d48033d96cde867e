import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

from torchregress import Regressor, load
from torchregress.cli import main
from torchregress.tables import read_table


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("commands"), np.random.default_rng(0)
    table = pd.DataFrame({"id": [f"{i:05}" for i in range(900)], "x": rng.normal(size=900).round(4)})
    table["town"] = rng.choice(["Oslo", "Bern"], 900)
    table["y"] = (table.x + rng.choice([-4, 4], 900) + 0.3 * rng.normal(size=900)).round(4)
    model = Regressor(options={"trainer.max_epochs": 0, "method.members": 1})
    model.fit(table[["x", "town"]][:500], table.y[:500]).save(folder / "model.pt")
    table[500:].to_csv(folder / "new.csv", index=False)
    table[500:].rename(columns=str.upper).to_csv(folder / "messy.csv", index=False, sep=";", decimal=",")
    return folder


@pytest.fixture(autouse=True)
def inside(folder, monkeypatch):
    monkeypatch.chdir(folder)


def predict(*options, source="new.csv", output="out.csv", model="model.pt"):
    main(["predict", f"model={model}", f"input={source}", f"output={output}", *options])
    return read_table(output)


def test_predictions_equal_the_estimators(capsys):
    out, new = predict("id=[id]", "quantiles=[0.99,0.995]"), read_table("new.csv")
    assert list(out)[:6] == ["id", "y_prediction", "y_lower", "y_upper", "y_q0.99", "y_q0.995"]
    assert out.id.equals(new.id)
    np.testing.assert_allclose(out[["y_lower", "y_upper"]].T, load("model.pt").predict_interval(new), 1e-6)
    assert f"coverage {(out.in_region == 'true').mean():.3f} on 400 rows" in capsys.readouterr().out
    pd.testing.assert_frame_equal(predict("id=id", "quantiles=[0.99,0.995]", source="messy.csv"), out)


def test_pieces_are_the_region():
    out, y = (
        predict("region=true", "log_volume=true", output="out.parquet"),
        read_table("new.csv")[["y"]].values,
    )
    lower, upper = (out.filter(regex=rf"piece\d_{end}").to_numpy() for end in ("lower", "upper"))
    assert (out.n_pieces == 2).mean() > 0.9
    np.testing.assert_allclose(np.log(np.nansum(upper - lower, 1)), out.log_volume, atol=1e-4)
    assert ((lower <= y) & (y <= upper)).any(1).tolist() == out.in_region.tolist()
    hull = predict("region=true", "pieces=1")
    np.testing.assert_allclose(hull.y_piece1_upper, np.nanmax(upper, 1), 1e-6)


def test_far_rows_are_flagged_and_gaps_not_scored(folder):
    (folder / "far.csv").write_text("x,town,y\n0,Oslo,\n1e6,Oslo,1\n0,Rome,1\n")
    out = predict(source="far.csv", output="out.parquet")
    assert out.far_outside.tolist() == [False, True, True]
    assert out.in_region.isna().tolist() == [True, False, False]


def test_calibrate_changes_the_coverage_only():
    main(["calibrate", "model=model.pt", "input=messy.csv", "output=half.pt", "coverage=0.5"])
    out = predict(model="half.pt")
    assert (out.in_region == "true").mean() == pytest.approx(0.5, abs=0.01)
    assert out.y_prediction.equals(predict().y_prediction)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("predcit", "Did you mean 'predict'"),
        ("predict model=model.pt input=new.csv", "output="),
        ("predict model=model.pt input=new.csv output=./new.csv", "overwrite"),
        ("predict model=model.pt input=none.csv output=o.csv", "none.csv"),
        ("predict model=model.pt input=new.csv output=o.csv quantile=0.5", "'quantiles'"),
        ("predict model=model.pt input=new.csv output=o.csv quantiles=2", "between 0 and 1"),
        ("predict model=model.pt input=new.csv output=o.csv region=maybe", "region=true"),
        ("calibrate model=model.pt input=new.csv output=o.csv coverage=0.999", "999 rows"),
    ],
)
def test_mistakes_are_named_and_write_nothing(folder, line, message):
    with pytest.raises(SystemExit, match=message):
        main(line.split())
    assert not list(folder.glob("*o.csv*"))


@pytest.mark.parametrize(
    ("line", "shown", "heavy"),
    [
        ("--help", "mdn", {"torch", "pandas"}),
        ("predict model=model.pt input=new.csv output=out.csv", "400", {"lightning", "sklearn", "hydra"}),
    ],
)
def test_commands_import_little(line, shown, heavy):
    code = f"import sys, torchregress.cli as c; c.main({line.split()}); assert not {heavy} & set(sys.modules)"
    assert shown in subprocess.check_output([sys.executable, "-c", code], text=True)


def test_survival_agrees_with_the_median():
    median = predict("point=median").y_prediction[0]
    out = predict(f"survival=[{median}]")
    assert out.filter(like="survival").iloc[0, 0] == pytest.approx(0.5, abs=1e-3)


def test_a_shift_costs_calibration_rows(folder):
    read_table("new.csv").assign(x=lambda table: table.x + 1).to_csv("shifted.csv", index=False)
    main(["calibrate", "model=model.pt", "input=new.csv", "output=shifted.pt", "unlabelled=shifted.csv"])
    assert 20 < load("shifted.pt").effective_sample_size_ < 350


def test_censored_models_add_their_own_quantiles():
    new, options = read_table("new.csv"), {"trainer.max_epochs": 0, "backbone": "linear"}
    y = 2 * new.x.rename("y") + np.random.default_rng(0).normal(size=400)
    model = Regressor("censored_gaussian", options=options).fit(new[["x"]], y.clip(upper=1), event=y < 1)
    model.save("censored.pt")
    assert model.coefficients_.loc["x"].item() == pytest.approx(2, abs=0.3)
    assert np.isfinite(predict(model="censored.pt").y_uncalibrated_upper).all()


def test_a_column_with_no_values_is_pointed_out(folder, capsys):
    (folder / "blank.csv").write_text("x,town\n0,\n1,n/a\n")
    assert len(predict(source="blank.csv")) == 2
    assert [line.split()[1] for line in capsys.readouterr().out.splitlines() if "empty" in line] == ["'town'"]
