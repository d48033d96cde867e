import subprocess
import sys

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import EarlyStopping, EMAWeightAveraging, ModelCheckpoint
from torch.distributions import Normal

from tests.calibration import user_module
from tests.calibration.user_module import Net, rows, threshold, trainer
from torchregress._utils.errors import InputError
from torchregress.calibration import CTI, SplitConformal
from torchregress.callbacks import ConformalCalibration, CoverageMonitor, VarianceCollapse

pytestmark = pytest.mark.filterwarnings("ignore::lightning.fabric.utilities.warnings.PossibleUserWarning")


def weights(path):
    return torch.load(path, weights_only=True)["state_dict"]


class Rewind(Callback):
    def on_train_end(self, trainer, module):
        module.load_state_dict(weights(trainer.checkpoint_callback.best_model_path))


@pytest.mark.parametrize(
    "other", [Callback, Rewind, lambda: EMAWeightAveraging(decay=0.9, use_buffers=False)]
)
def test_every_checkpoint_and_the_final_weights_have_their_own_calibration(other, tmp_path):
    net, callback = Net(), ConformalCalibration(SplitConformal(), rows(101, 2, drop_last=True))
    saving = ModelCheckpoint(tmp_path, monitor="distance", save_top_k=-1)
    run = trainer(tmp_path, callback, other(), saving)
    run.fit(net, rows(64, 0), rows(16, 1))
    run.save_checkpoint(tmp_path / "after.ckpt")
    assert callback.calibrator.q_hat == pytest.approx(threshold(net.state_dict()))
    paths = list(tmp_path.glob("*.ckpt"))
    found = [ConformalCalibration.load(path).q_hat.item() for path in paths]
    assert found == pytest.approx([threshold(weights(path)) for path in paths]) and len(set(found)) >= 3
    run.test(net, rows(16, 3), ckpt_path="best", verbose=False)
    assert callback.calibrator.q_hat == pytest.approx(threshold(net.state_dict()))


def test_training_is_undisturbed(tmp_path):
    results = []
    for callbacks in (
        [],
        [
            ConformalCalibration(SplitConformal(), rows(101, 2)),
            CoverageMonitor(SplitConformal(), rows(51, 1)),
        ],
    ):
        torch.manual_seed(0)
        net = Net()
        trainer(tmp_path, *callbacks).fit(net, rows(64, 0, shuffle=True), rows(16, 1))
        results.append(net.state_dict())
    torch.testing.assert_close(*results, atol=0, rtol=0)


def test_groups_and_settings_survive_in_a_checkpoint(tmp_path):
    def predict(module, batch):
        return (
            Normal(module(batch[0]), 1),
            batch[1],
            {"groups": ["up" if x > 0 else "down" for x in batch[0][:, 0]]},
        )

    callback = ConformalCalibration(CTI(0.2, per_row=True), rows(101, 2), predict)
    run = trainer(tmp_path, callback, max_epochs=1)
    run.fit(Net(), rows(64, 0), rows(16, 1))
    loaded = ConformalCalibration.load(run.checkpoint_callback.best_model_path)
    assert (loaded.labels, loaded.per_row, loaded.alpha) == (["down", "up"], True, 0.2)
    assert loaded.q_hat.equal(callback.calibrator.q_hat)


def test_a_checkpoint_without_its_own_calibration_is_refused(tmp_path):
    run = trainer(tmp_path, ConformalCalibration(SplitConformal(), rows(101, 2)), max_epochs=1)
    run.fit(Net(), rows(64, 0), rows(16, 1))
    run.save_checkpoint(tmp_path / "bare.ckpt", weights_only=True)
    with pytest.raises(InputError, match="holds no calibration"):
        ConformalCalibration.load(tmp_path / "bare.ckpt")
    checkpoint = torch.load(run.checkpoint_callback.best_model_path, weights_only=True)
    checkpoint["state_dict"]["layers.0.bias"] += 1
    torch.save(checkpoint, tmp_path / "edited.ckpt")
    with pytest.raises(InputError, match="changed after"):
        ConformalCalibration.load(tmp_path / "edited.ckpt")


@pytest.mark.parametrize("validation", [None, rows(16, 1)])
def test_region_size_stops_training(validation, tmp_path):
    monitor, stopping = (
        CoverageMonitor(SplitConformal(), rows(600, 1)),
        EarlyStopping("val_size", 0.1, patience=1),
    )
    run = trainer(tmp_path, monitor, stopping, max_epochs=30, enable_checkpointing=False)
    run.fit(net := Net(), rows(256, 0), validation)
    assert run.current_epoch < 30 and not monitor.calibrator.calibrated
    assert run.callback_metrics["val_coverage"] == pytest.approx(0.9, abs=0.06)
    x, y = rows(600, 1).dataset.tensors
    width = 2 * (net.eval()(x) - y)[::2].abs().flatten().sort().values[270].item()
    assert run.callback_metrics["val_size"].item() == pytest.approx(width)


def test_calibration_rows_cannot_steer_training(tmp_path):
    shared = rows(101, 2)
    run = trainer(
        tmp_path, ConformalCalibration(SplitConformal(), shared), CoverageMonitor(SplitConformal(), shared)
    )
    with pytest.raises(InputError, match="share their rows"):
        run.fit(Net(), rows(64, 0))


@pytest.mark.parametrize("scale", [0.3, 1e-3])
def test_variance_collapse(scale, tmp_path, recwarn):
    def predict(module, batch):
        return Normal(batch[0].sum(1, keepdim=True), scale), batch[1]

    watch = VarianceCollapse(rows(200, 1), predict, patience=2, stop=True)
    run = trainer(tmp_path, watch, enable_checkpointing=False)
    run.fit(Net(), rows(16, 0))
    assert run.callback_metrics["val_spread_ratio"] == pytest.approx(scale / 0.3, rel=0.15)
    assert watch.collapsed == any("collapsed" in str(each.message) for each in recwarn) == (scale < 0.3)
    assert run.current_epoch == (2 if watch.collapsed else 3)


def test_two_processes_count_each_row_once(tmp_path):
    subprocess.run([sys.executable, user_module.__file__, tmp_path], check=True, timeout=300)
    first, second = (torch.load(tmp_path / f"rank{rank}.pt", weights_only=True) for rank in (0, 1))
    assert first["n"] == second["n"] == 101
    assert first["q_hat"] == second["q_hat"] == pytest.approx(threshold(first["state"]))
    assert sorted(first["seen"] + second["seen"]) == sorted(rows(101, 2).dataset.tensors[0][:, 0].tolist())
    best = tmp_path / "best.ckpt"
    assert ConformalCalibration.load(best).q_hat == pytest.approx(threshold(weights(best)))
