"""A run with a time, its backtest, and `torchregress update`."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from torchregress import load
from torchregress.cli import main
from torchregress.cli.checkpoints import SavedStages

DAYS, LATER = 200, 60


def sales():
    """Two shops and two horizons. The noise triples in the test period."""
    rng, day = np.random.default_rng(0), np.repeat(np.arange(DAYS + LATER), 2)
    noise = rng.normal(size=(len(day), 2)) * [1, 2] * np.where(day < 160, 1, 3)[:, None]
    shop = np.tile(["north", "south"], DAYS + LATER)
    level = 0.1 * day + 20 * (shop == "south")
    dates = pd.Timestamp("2023-01-01") + pd.to_timedelta(day, "D")
    return pd.DataFrame({"date": dates, "shop": shop, "h1": level + noise[:, 0], "h2": level + noise[:, 1]})


def train(folder, table, *more):
    table.to_csv(folder / "sales.csv", index=False)
    roles = ["dataset.target=[h1,h2]", "dataset.time=date", "dataset.group=shop"]
    quick = ["method=gaussian", "trainer.max_epochs=0", "method.members=1"]
    main(
        [
            "train",
            f"dataset.path={folder / 'sales.csv'}",
            *roles,
            *quick,
            f"output_dir={folder / 'run'}",
            *more,
        ]
    )
    return folder / "run"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return train(tmp_path_factory.mktemp("sales"), sales()[: 2 * DAYS])


@pytest.fixture
def model(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sales()[2 * DAYS - 4 :].to_csv("new.csv", index=False)
    return Path(shutil.copy(run / "model.pt", "model.pt"))


def test_the_report_has_a_backtest_over_time_and_by_horizon(run):
    metrics, page = json.loads((run / "metrics.json").read_text()), (run / "report.html").read_text("utf-8")
    assert metrics["n_test"] == 80 and metrics["box_coverage"] < 0.5 < 0.7 < metrics["updated_coverage"]
    assert metrics["updated_width"] > 2 * metrics["box_width"]
    for words in (
        "Plot: Backtest",
        "needs its updates",
        "horizon or target",
        "drift alarm was raised at 2023-0",
    ):
        assert words in page


def test_the_saved_model_has_seen_the_test_rows_but_their_predictions_have_not(run):
    model, table = load(run / "model.pt"), sales()[2 * 160 : 2 * DAYS]
    assert set(model.model_.timeline.last.values()) == {table.date.max().timestamp()}
    assert json.loads((run / "metrics.json").read_text())["n_train"] == 2 * DAYS
    tested = pd.read_csv(run / "predictions.csv")
    assert not tested.far_outside.any() and (tested.h1_upper - tested.h1_lower).mean() < 5
    assert np.ptp(model.predict_interval(table), axis=0)[:, 0].mean() > 6


def test_test_rows_that_the_user_names_never_train(tmp_path, monkeypatch):
    monkeypatch.setattr("torchregress.cli.run.report_model", lambda path, *_: (path.touch() or {}, None))
    table = sales()[: 2 * DAYS].assign(part=np.repeat(["train", "test"], [300, 100]))
    model = load(train(tmp_path, table, "dataset.split=part") / "model.pt")
    assert set(model.model_.timeline.last.values()) == {table.date[299].timestamp()}


def test_the_command_updates_in_place_as_python_does_and_learns_nothing_twice(model, capsys):
    expected, rows = load(model), sales()[2 * DAYS :]
    expected.update(rows, rows[["h1", "h2"]])
    for skipped, learned in ((4, 120), (124, 0)):
        main(["update", "model=model.pt", "input=new.csv", "output=model.pt"])
        printed = capsys.readouterr().out
        assert f"Skipped {skipped} rows" in printed and f"Learned from {learned} rows" in printed
        main(["predict", "model=model.pt", "input=new.csv", "output=out.csv"])
        upper = pd.read_csv("out.csv")[["h1_upper", "h2_upper"]][4:]
        np.testing.assert_allclose(upper, expected.predict_interval(rows)[1], rtol=1e-6)


@pytest.mark.parametrize(
    ("damage", "output", "message"),
    [
        (lambda table: table.drop(columns="date"), "model.pt", "'date'"),
        (lambda table: table.assign(h1=np.inf), "model.pt", "infinite"),
        (lambda table: table, "new.csv", "would overwrite"),
    ],
)
def test_a_failed_update_leaves_the_files_as_they_were(model, damage, output, message):
    damage(pd.read_csv("new.csv")).to_csv("new.csv", index=False)
    before = {path: path.read_bytes() for path in Path().iterdir()}
    with pytest.raises(SystemExit, match=message):
        main(["update", "model=model.pt", "input=new.csv", f"output={output}"])
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_a_full_disk_leaves_the_old_model(model, monkeypatch):
    def full(path, data):
        with path.open("wb") as file:
            file.write(data[:100])
        raise OSError("No space left on device")

    before = model.read_bytes()
    monkeypatch.setattr(Path, "write_bytes", full)
    with pytest.raises(SystemExit, match="No space"):
        main(["update", "model=model.pt", "input=new.csv", "output=model.pt"])
    assert model.read_bytes() == before and len(list(Path().iterdir())) == 2


def test_a_run_that_stops_between_origins_goes_on_as_an_unbroken_one(tmp_path, monkeypatch):
    def stopping(stages, *arguments):
        if stages.count == 2:
            raise KeyboardInterrupt
        return unbroken(stages, *arguments)

    unbroken, table = SavedStages.run, sales()[:80]
    options = ["trainer.max_epochs=1", "trainer.test_fraction=0", "effort=fast"]
    for name in ("whole", "stopped"):
        (tmp_path / name).mkdir()
    whole = train(tmp_path / "whole", table, *options)
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(SavedStages, "run", stopping)
        train(tmp_path / "stopped", table, *options)
    main(["train", f"resume={tmp_path / 'stopped' / 'run'}"])
    models = (load(run / "model.pt") for run in (whole, tmp_path / "stopped" / "run"))
    np.testing.assert_array_equal(*(model.predict_interval(sales()[-4:]) for model in models))
