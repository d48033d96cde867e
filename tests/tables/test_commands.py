import subprocess
import sys
from pathlib import Path
from shutil import copytree

import numpy as np
import pandas as pd
import pytest

from torchregress import Regressor, load
from torchregress.cli import main
from torchregress.model.storage import load_model, save_model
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
        ("predict model=model.pt input=new.csv output=o.csv pieces=2", "region=true"),
        ("predict model=model.pt input=new.csv output=o.csv sheet=2", "no sheet"),
        ("predict model=model.pt input=new.csv output=o.csv device=toaster", "Unknown device"),
        ("predict model=model.pt input=new.csv output=o.csv device=cuda:99", "device=cpu"),
        ("calibrate model=model.pt input=new.csv output=o.csv device=meta", "device=cpu"),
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


@pytest.fixture(scope="module")
def german(folder):
    """A model of price = 30,000 - km / 10, less 1000 in Köln, from a file that needs its settings."""
    rng = np.random.default_rng(0)
    km, towns = rng.integers(1000, 200_000, 400), rng.choice(["Köln", "Bonn"], 400)
    prices = 30_000 - km / 10 - 1000 * (towns == "Köln") + 30 * rng.normal(size=400)
    lines = [f"{a:,}:{town}:{price:,.2f}" for a, town, price in zip(km, towns, prices, strict=True)]
    (folder / "cars.txt").write_text("\n".join(lines).translate(str.maketrans(",.", ".,")), "cp1252")
    dataset = [f"path={folder / 'cars.txt'}", "target=price", "header=[km,town,price]"]
    dataset += ["separator=:", "encoding=cp1252"]
    options = [
        "method=gaussian",
        "backbone=linear",
        "trainer.test_fraction=0",
        f"output_dir={folder / 'german'}",
    ]
    main(["train", *options, f"output_dir={folder / 'german'}", *(f"dataset.{word}" for word in dataset)])
    return "german/model.pt"


@pytest.mark.parametrize(
    ("text", "encoding", "options"),
    [
        ("150.000:Köln:14.000\n80.000:Bonn:22.000\n", "cp1252", []),
        ("nr;km;town\n1;150.000;Köln\n2;80.000;Bonn\n", "cp1252", []),
        ("km,town\n150000.0,Köln\n80000,Bonn\n", "utf-8", ["encoding=utf-8"]),
        ("Köln!150.000\nBonn!80.000\n", "utf-16", ["separator=!", "header=[town,km]", "encoding=utf-16"]),
    ],
)
def test_new_files_are_read_as_the_training_file_was(folder, german, text, encoding, options):
    (folder / "more.txt").write_text(text, encoding)
    out = predict(*options, source="more.txt", model=german)
    assert out.price_prediction.tolist() == pytest.approx([14_000, 22_000], abs=30)
    assert not out.far_outside.eq("true").any()


def test_text_in_python_and_targets_to_calibrate_on_are_read_so_too(folder, german, capsys):
    assert load(german).predict(pd.DataFrame({"km": ["150.000"], "town": ["Bonn"]})) == pytest.approx(
        15_000, abs=30
    )
    lines = [f"{km}.000;Bonn;{30 - km // 10}.000" for km in range(10, 200, 10)]
    (folder / "recent.csv").write_text("\n".join(["km;town;paid", *lines]))
    main(["calibrate", f"model={german}", "input=recent.csv", "output=recent.pt", "target=paid"])
    out = predict(source="recent.csv", model="recent.pt")
    assert (out.price_upper - out.price_lower).max() < 60
    assert "Unlike" not in capsys.readouterr().out
    (folder / "clean.csv").write_text("km,town\n1500.5,Bonn\n")
    predict(source="clean.csv", model=german)
    assert "Unlike in training, these columns are read with a decimal point: 'km'" in capsys.readouterr().out


def test_a_workbook_predicts_like_the_text_file(folder):
    with pd.ExcelWriter("book.xlsx") as book:
        pd.DataFrame({"about": ["houses"]}).to_excel(book, sheet_name="Notes")
        read_table("new.csv").to_excel(book, sheet_name="All", index=False, startrow=2)
        read_table("new.csv")[:7].to_excel(book, sheet_name="Few", index=False)
    pd.testing.assert_frame_equal(predict("id=id", source="book.xlsx"), predict("id=id"))
    assert len(predict("sheet=Few", source="book.xlsx")) == 7


@pytest.mark.parametrize("command", ["predict", "calibrate"])
@pytest.mark.parametrize(
    "output", ["model.pt", "link.csv", "messy.csv", "parts/new.csv", "alias/town=Oslo/a/new.csv", "part"]
)
def test_no_file_is_lost(folder, tmp_path, monkeypatch, command, output):
    copytree(folder, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    read_table("new.csv").to_parquet("parts", partition_cols=["town"])
    Path("link.csv").symlink_to("new.csv")
    Path("alias").symlink_to("parts")
    output = next(Path("parts").rglob("*.parquet")) if output == "part" else output
    before = {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}
    with pytest.raises(SystemExit, match=r"overwrite|inside the input"):
        main([command, "model=model.pt", "input=parts", f"output={output}"])
    assert before == {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}


def test_options_that_would_do_nothing_are_refused():
    new, options = read_table("new.csv"), {"backbone": "linear", "calibration": "none"}
    Regressor("mse", options=options).fit(new[["x"]], new.y).save("point.pt")
    for option, message in [("point=mode", "no distribution"), ("target=y", "not calibrated")]:
        with pytest.raises(SystemExit, match=message):
            predict(option, model="point.pt")


@pytest.mark.parametrize("command", ["predict", "calibrate"])
def test_a_posterior_is_refused(command):
    model = load_model("model.pt")
    model.metadata["posterior"] = True
    save_model(model, "posterior.pt")
    with pytest.raises(SystemExit, match=r"PosteriorEstimator\.load"):
        main([command, "model=posterior.pt", "input=new.csv", "output=o.csv"])


def test_codes_and_rows_of_no_weight_neither_score_nor_calibrate(capsys):
    model = load_model("model.pt")
    model.metadata["dataset"] |= {"missing": [-200], "weight": "w"}
    save_model(model, "coded.pt")
    table = read_table("new.csv").assign(w=1 + np.arange(400) % 3)
    table.loc[:49, "y"], table.loc[50:99, ["y", "w"]] = -200, [1e6, 0]
    table.to_csv("coded.csv", index=False)
    assert predict(source="coded.csv", model="coded.pt", output="out.parquet").in_region.count() == 300
    main(["calibrate", "model=coded.pt", "input=coded.csv", "output=again.pt"])
    assert "on 300 rows. Saved" in capsys.readouterr().out
    assert len(predict(model="again.pt")) == 400
