import numpy as np
import pandas as pd
import pytest
import torch

from torchregress._utils.errors import InputError
from torchregress.data import RegressionDataModule, streaming
from torchregress.methods import fit
from torchregress.methods.building import build_method
from torchregress.methods.config import compose
from torchregress.methods.fitting import split_data
from torchregress.tables import Roles, Rows

N = 12_000


@pytest.fixture
def frame():
    rng = np.random.default_rng(0)
    x, row = np.sort(rng.uniform(-3, 3, N)), np.arange(N)
    labels = {"site": rng.integers(200, size=N), "part": rng.choice(["train", "train", "test"], N)}
    return pd.DataFrame({"x": x, "y": np.sin(2 * x) + 0.1 * rng.normal(size=N), "row": row + 1.0} | labels)


@pytest.fixture
def streamed(tmp_path, monkeypatch):
    monkeypatch.setattr(streaming, "_CELLS_AT_ONCE", 5000)

    def streamed(frame, options=(), **roles):
        frame.to_parquet(path := tmp_path / "rows.parquet")
        rows, rest = streaming.read_rows(path, Roles(target="y", features="x", **roles), limit=1500)
        assert len(rows) <= 1500
        config = compose({"method": "gaussian", "trainer.progress": False} | dict(options))
        data = split_data(rows, build_method(config), config.trainer, rest)
        data.config = config
        return data

    return streamed


def numbers_only(batch):
    return {name: batch[name].float() for name in batch.keys() & {"x", "y", "weight"}}


def trained(data):
    """The rows that train, known by their weight, which is their number."""
    batches = list(data.batches(None, numbers_only, 4, lambda n: 256)[0])
    return (torch.cat([batch["weight"] for batch in batches]).long() - 1).tolist()


def held_out(data):
    return [*data.calibration.features.index, *data.test.features.index]


def test_each_row_either_trains_or_is_held_out(frame, streamed):
    data = streamed(frame, weight="row")
    assert sorted(trained(data) + held_out(data)) == list(range(N))
    assert data.n_training == N - len(held_out(data))


def test_groups_times_and_labels_hold_for_the_whole_file(frame, streamed):
    data = streamed(frame, weight="row", group="site")
    apart = frame["site"].isin(frame["site"][held_out(data)])
    assert sorted(trained(data)) == frame.index[~apart].tolist()
    data = streamed(frame, weight="row", time="row")
    assert N / 2 < len(trained(data)) <= max(trained(data)) + 1 <= min(held_out(data))
    data = streamed(frame, weight="row", split="part")
    assert sorted([*trained(data), *data.calibration.features.index]) == list(
        frame.query("part == 'train'").index
    )


def test_rows_without_targets_are_skipped_and_bad_ones_named(frame, streamed):
    frame.loc[:2999, "y"] = None
    assert min(trained(streamed(frame, weight="row"))) >= 3000
    frame["y"] = np.where(frame.index == 7776, -1, frame["site"])
    with pytest.raises(InputError, match="row 7777"):
        fit((data := streamed(frame, {"method": "poisson"})).config, data)
    with pytest.raises(InputError, match="rows_in_memory"):
        streamed(frame, {"backbone": "linear"})


def test_a_streamed_fit_learns_a_sorted_file_and_covers(frame, streamed):
    data = streamed(frame, {"trainer.max_epochs": 8, "method.members": 1})
    model, rng = fit(data.config, data).model, np.random.default_rng(1)
    new = pd.DataFrame({"x": rng.uniform(-3, 3, 4000)})
    truth, rows = torch.tensor(np.sin(2 * new.to_numpy())), Rows.from_arrays(new)
    assert (model.point(rows) - truth).square().mean().sqrt() < 0.1
    inside = model.region(rows).contains(truth + 0.1 * torch.randn_like(truth))
    assert inside.double().mean() == pytest.approx(0.9, abs=0.07)


def test_a_partitioned_folder_is_streamed(frame, tmp_path):
    frame.to_parquet(path := tmp_path / "rows", partition_cols=["part"])
    rows, rest = streaming.read_rows(
        path, Roles(target="y", features="x", weight="row", split="part"), limit=1500
    )
    data = RegressionDataModule(rows, rest, folds=4)
    used = [*trained(data), *(data.calibration.extras["weight"] - 1)]
    assert len(rows) == 1500 and sorted(used) == list(frame.query("part == 'train'").index)


def test_a_small_file_is_read_whole(frame, tmp_path):
    frame.to_parquet(path := tmp_path / "rows.parquet")
    rows, rest = streaming.read_rows(path, Roles(target="y"))
    assert len(rows) == N and rest is None


def test_codes_for_missing_targets_are_judged_on_the_whole_file(frame, streamed):
    frame["y"] = frame["y"].abs()
    frame.loc[[10, 11_000], "y"] = -200
    with pytest.raises(InputError, match="-200"):
        streamed(frame)
    assert not {10, 11_000} & set(trained(streamed(frame, weight="row", missing=[-200])))
    frame.loc[[11, 5000, 5001], "y"] = [-200, -150.5, -90.5]
    assert len(trained(streamed(frame, weight="row"))) > N / 2
