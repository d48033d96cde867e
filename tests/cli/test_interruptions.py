import errno
import json
import os
import shutil
import signal
from pathlib import Path

import pandas as pd
import pytest
import torch

from torchregress.cli.checkpoints import Log
from torchregress.cli.jobs import Interrupted, Signals


@pytest.fixture(autouse=True)
def foreground():
    """A shell starts its background commands with Ctrl-C ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def test_a_run_stopped_in_each_stage_ends_as_an_unbroken_one(unbroken, train, weights, stop_after, capsys):
    folder, overrides = unbroken
    stops = [(signal.SIGTERM, "trial", 0), (signal.SIGINT, "network", 1), (signal.SIGTERM, "window", 1)]
    for count, (number, stage, epoch) in enumerate(stops):
        with stop_after(stage, epoch, number):
            assert train(*(["resume=run"] if count else [*overrides, "output_dir=run"])) == 128 + number
        assert "resume=run" in capsys.readouterr().err
        assert torch.load("run/checkpoint.pt", weights_only=True)["current"]["epoch"] == epoch + 1
        assert not Path("run/model.pt").exists()
    assert "resume=run" in train(*overrides, "output_dir=run")
    assert "keeps its settings" in train("resume=run", "seed=5")
    assert train(*overrides, "resume=run") is None
    torch.testing.assert_close(weights("run"), weights(folder), rtol=0, atol=0)
    columns = ["stage", "epoch", "val_loss"]
    assert pd.read_csv("run/logs.csv")[columns].equals(pd.read_csv(folder / "logs.csv")[columns])
    assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL


@pytest.mark.parametrize("more", [[], ["+trainer.accumulate_grad_batches=3"]])
def test_random_draws_go_on_where_they_stopped(train, untested, weights, stop_after, more):
    overrides = ["method=gaussian", "backbone.dropout=0.2", "backbone.frequency=1", *untested, *more]
    assert train(*overrides, "output_dir=whole") is None
    with stop_after("network", 0):
        assert train(*overrides, "output_dir=run") == 143
    assert train("resume=run") is None
    torch.testing.assert_close(weights("run"), weights("whole"), rtol=0, atol=0)


def test_a_killed_run_resumes_with_the_same_results(unbroken, start, wait_for_training, train):
    folder, overrides = unbroken
    process = start(*overrides, "output_dir=run", "trainer.checkpoint_seconds=0")
    wait_for_training(process, "run")
    process.kill()
    assert process.wait() and not Path("run/metrics.json").exists()
    assert torch.load("run/checkpoint.pt", weights_only=True)["log"]
    assert train("resume=run", "trainer.checkpoint_seconds=60") is None
    ours, theirs = (json.loads(Path(each, "metrics.json").read_text()) for each in ("run", folder))
    assert (ours["coverage"], ours["log_volume"]) == (theirs["coverage"], theirs["log_volume"])
    assert sorted(os.listdir("run")) == sorted(os.listdir(folder))


def test_a_full_disk_leaves_earlier_files_whole(train, untested, monkeypatch):
    write = Path.write_bytes

    def fill_up(path, data):
        if "model.pt" not in path.name:
            return write(path, data)
        write(path, data[:100])
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_bytes", fill_up)
        message = train("method=gaussian", *untested, "output_dir=run")
    assert os.strerror(errno.ENOSPC) in message and "resume=run" in message
    assert sorted(os.listdir("run")) == ["checkpoint.pt", "config.yaml", "logs.csv"]
    monkeypatch.setattr(Log, "add", lambda *_: pytest.fail("A finished stage was trained again."))
    assert train("resume=run") is None


def test_resuming_needs_the_same_data_and_a_whole_checkpoint(train, untested, table, stop_after):
    shutil.copy(table, "own.csv")
    with stop_after("network", 0):
        assert train("method=gaussian", *untested, "dataset.path=own.csv", "output_dir=run") == 143
    pd.read_csv("own.csv")[::-1].to_csv("own.csv", index=False)
    assert "has changed" in train("resume=run")
    whole = (checkpoint := Path("run/checkpoint.pt")).read_bytes()
    checkpoint.write_bytes(whole[:-100])
    assert "truncated or damaged" in train("resume=run", f"dataset.path={table}")
    checkpoint.write_bytes(whole)
    assert train("resume=run", f"dataset.path={table}") is None


def test_a_second_signal_does_not_wait():
    signals, reached = Signals(), []
    with pytest.raises(Interrupted), signals.caught(), signals.deferred():
        for count in range(3):
            signal.raise_signal(signal.SIGTERM)
            reached.append(count)
    assert reached == [0]
