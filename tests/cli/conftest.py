import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from joblib.externals.loky import get_reusable_executor

from torchregress._utils.errors import InputError
from torchregress.cli import train as entry
from torchregress.cli.checkpoints import Log

ROOT = Path(__file__).parents[2]


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def launcher():
    """The overrides for joblib. It keeps its processes, which would stay in this test's folder."""
    pytest.importorskip("hydra_plugins.hydra_joblib_launcher")
    yield ["-m", "hydra/launcher=joblib", "hydra.launcher.n_jobs=2"]
    get_reusable_executor(reuse=True).shutdown()


@pytest.fixture(scope="session")
def table(tmp_path_factory):
    """A curve that a linear start cannot fit, so that training matters. 101 rows calibrate and 75 test."""
    rng = np.random.default_rng(0)
    x = rng.uniform(-2, 2, (576, 2))
    y = np.column_stack([x[:, 0] ** 2, np.abs(x[:, 1])]) + 0.1 * rng.normal(size=x.shape)
    frame = pd.DataFrame({"id": range(576), "u": x[:, 0], "v": x[:, 1], "a": y[:, 0], "b": y[:, 1]})
    frame["part"] = np.repeat(["train", "calibration", "test"], [400, 101, 75])
    path = tmp_path_factory.mktemp("data") / "curve.csv"
    frame.to_csv(path, index=False)
    return path


@pytest.fixture(scope="session")
def untested(table):
    """The overrides of a quick run with no test rows, and so no report."""
    data = [f"dataset.path={table}", "dataset.target=[a,b]", "dataset.features=[u,v]"]
    quick = ["trainer.max_epochs=4", "method.members=2", "trainer.progress=false", "trainer.test_fraction=0"]
    return ["dataset=table", *data, *quick, "effort=fast"]


@pytest.fixture(scope="session")
def quick(untested):
    """The overrides of a run with no network."""
    return [*untested, "method=mse", "backbone=linear"]


@pytest.fixture
def stop_after():
    """Raise a signal once, after an epoch."""

    @contextmanager
    def stop_after(stage, epoch, number=signal.SIGTERM):
        add = Log.add

        def add_then_signal(log, *row):
            add(log, *row)
            if row[:2] == (stage, epoch):
                signal.raise_signal(number)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Log, "add", add_then_signal)
            yield

    return stop_after


@pytest.fixture(scope="session")
def tested(untested):
    return [*untested, "dataset.split=part", "dataset.id=[id]"]


@pytest.fixture(scope="session")
def train():
    """Run a command in this process. Returns None, its status, or its error message."""

    def train(*arguments):
        try:
            entry.train(list(map(str, arguments)))
        except SystemExit as stop:
            return stop.code
        except InputError as error:
            return f"Error: {error}"

    return train


@pytest.fixture
def start():
    """Start a command in a new process."""
    processes = []

    def start(*arguments):
        command = [sys.executable, ROOT / "train.py", *arguments]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        processes.append(subprocess.Popen(command, env=os.environ | {"PYTHONPATH": str(ROOT)}, **pipes))
        return processes[-1]

    yield start
    for process in processes:
        process.kill()
        process.wait()
        process.stdout.close()


@pytest.fixture(scope="session")
def wait_for_training():
    def wait(process, folder):
        while not (Path(folder) / "logs.csv").exists():
            assert process.poll() is None, process.stdout.read()
            time.sleep(0.01)

    return wait


@pytest.fixture(scope="session")
def weights():
    return lambda folder: torch.load(Path(folder) / "model.pt", weights_only=True)["state"]


@pytest.fixture(scope="session")
def unbroken(train, tested, tmp_path_factory):
    """The folder of an SLS run in one process, and its overrides. Each process would draw its own dropout."""
    folder, overrides = tmp_path_factory.mktemp("unbroken"), ["method=sls", "backbone.dropout=0", *tested]
    assert train(*overrides, f"output_dir={folder}") is None
    return folder, overrides
