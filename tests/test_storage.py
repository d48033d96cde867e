import json
import pickle
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from torchregress import Regressor, load
from torchregress._utils.errors import InputError
from torchregress.model.storage import FORMAT_VERSION, load_model, save_model, write_tensors
from torchregress.tables import Rows

FIXTURES = Path(__file__).parent / "fixtures"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return runpy.run_path(str(FIXTURES / "make_model.py"))["write"](tmp_path_factory.mktemp("saved"))


def expected(path):
    content = json.loads(path.with_suffix(".json").read_text())
    return {
        name: (pd.DataFrame if isinstance(each, dict) else np.array)(each) for name, each in content.items()
    }


def assert_reproduces(path, tolerance):
    model, wanted = load(path), expected(path)
    X = wanted.pop("X")
    found = model.predict(X), *model.predict_interval(X), model.predict_region(X).log_volume()
    for values, target in zip(found, wanted.values(), strict=True):
        np.testing.assert_allclose(values, target, rtol=tolerance, atol=tolerance)


def test_a_loaded_model_is_the_saved_one(saved):
    assert_reproduces(saved, 0)


@pytest.mark.parametrize("path", sorted(FIXTURES.glob("model_v*.pt")), ids=lambda path: path.stem)
def test_models_of_every_format_version_still_predict(path):
    assert_reproduces(path, 1e-3)


def test_a_new_process_needs_only_the_file(saved):
    code = (
        "import json, sys, torchregress; model = torchregress.load(sys.argv[1]);"
        "upper = model.predict_interval(json.loads(sys.argv[2]))[1];"
        "assert 'lightning' not in sys.modules; print(upper.tolist())"
    )
    command = [sys.executable, "-c", code, saved, json.dumps(expected(saved)["X"].tolist())]
    printed = subprocess.check_output(command, cwd=FIXTURES.parents[1])
    np.testing.assert_allclose(json.loads(printed), expected(saved)["upper"], atol=1e-5)


def test_double_precision_carries_the_thresholds(saved, tmp_path):
    model, rows = load_model(saved).double(), Rows.from_arrays(expected(saved)["X"])
    save_model(model, tmp_path / "double.pt")
    for each in (model, load_model(tmp_path / "double.pt")):
        np.testing.assert_allclose(each.interval(rows)[1], expected(saved)["upper"], atol=1e-3)
        np.testing.assert_allclose(each.region(rows).log_volume(), expected(saved)["log_volume"], atol=1e-2)


@given(st.floats(0, 1, exclude_max=True))
def test_a_truncated_file_is_refused(saved, share):
    whole, path = saved.read_bytes(), saved.with_name("cut.pt")
    path.write_bytes(whole[: int(share * len(whole))])
    with pytest.raises(InputError, match="truncated or damaged"):
        load_model(path)


def test_a_changed_weight_is_refused(saved, tmp_path):
    content = bytearray(saved.read_bytes())
    content[content.index(load_model(saved).scaler.centre.numpy().tobytes())] ^= 1
    (tmp_path / "model.pt").write_bytes(content)
    with pytest.raises(InputError, match="truncated or damaged"):
        load_model(tmp_path / "model.pt")


class Touches:
    """Unpickling this makes a file."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_foreign_files_are_refused_and_nothing_in_them_runs(saved, tmp_path):
    path, trace = tmp_path / "model.pt", tmp_path / "trace"
    writers = [
        lambda: path.write_text("a,b\n1,2\n"),
        lambda: path.write_bytes(pickle.dumps(Touches(trace))),
        lambda: torch.save(torch.nn.Linear(1, 1).state_dict(), path),
        lambda: torch.save(torch.ones(3), path),
        lambda: torch.save(torch.load(saved, weights_only=True) | {"method": Touches(trace)}, path),
    ]
    for write in writers:
        write()
        with pytest.raises(InputError, match="not a torchregress model"):
            load_model(path)
    assert not trace.exists()


def test_other_files_of_ours_are_explained(saved, tmp_path):
    path, content = tmp_path / "model.pt", torch.load(saved, weights_only=True)
    changes = {
        "Upgrade torchregress": {"version": FORMAT_VERSION + 1},
        "do not make a model": {"state": {}},
        "Unknown backbone 'torch.nn.Linear'": {
            "method": content["method"]
            | {"backbone": {"name": "torch.nn.Linear", "arguments": {}, "own": False}}
        },
    }
    for words, change in changes.items():
        torch.save(content | change, path)
        with pytest.raises(InputError, match=words):
            load_model(path)
    write_tensors(path, "checkpoint", {})
    with pytest.raises(InputError, match="resume="):
        load_model(path)
    with pytest.raises(InputError, match="is a folder"):
        load_model(tmp_path)


@pytest.mark.parametrize(
    ("group", "key", "size"),
    [
        ("backbone", "width", 11_000),
        ("backbone", "depth", 10**10),
        ("loss", "K", 10**9),
        ("schema", "point_masses", 10**10),
    ],
)
def test_a_file_that_declares_more_than_it_holds_is_refused_before_it_is_built(
    saved, tmp_path, group, key, size
):
    content = torch.load(saved, weights_only=True)
    (content["schema"] if group == "schema" else content["method"][group]["arguments"])[key] = size
    torch.save(content, tmp_path / "model.pt")
    with pytest.raises(InputError, match="do not make a model") as caught:
        load_model(tmp_path / "model.pt")
    assert "larger model than the weights" in str(caught.value.__cause__)


def test_a_default_type_of_float64_changes_nothing(saved):
    X = np.random.default_rng(0).normal(size=(200, 3))
    X, y = X[:, :2], X.sum(1)
    model = Regressor(options={"trainer.max_epochs": 1})
    usual = model.fit(X, y).predict_interval(X)
    torch.set_default_dtype(torch.float64)
    try:
        np.testing.assert_allclose(model.fit(X, y).predict_interval(X), usual, atol=1e-4)
        assert_reproduces(saved, 1e-4)
    finally:
        torch.set_default_dtype(torch.float32)
