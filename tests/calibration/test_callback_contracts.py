"""The callbacks under Lightning's precisions, weight averaging, samplers and checkpoints."""

import json
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch import LightningModule
from lightning.pytorch.callbacks import EMAWeightAveraging, ModelCheckpoint
from omegaconf import OmegaConf
from torch import nn
from torch.distributions import Normal
from torch.testing import assert_close
from torch.utils import data

from tests.calibration.user_module import Net, rows, threshold, trainer
from tests.fixtures.make_checkpoint import CHECKPOINT, Frontier, X
from torchregress._utils.errors import InputError
from torchregress.calibration import CQR, CTI, EllipsoidConformal, JointBox, SLSConformal, SplitConformal
from torchregress.callbacks import ConformalCalibration, CoverageMonitor
from torchregress.losses import SLSLoss

pytestmark = pytest.mark.filterwarnings("ignore:::lightning", "ignore::UserWarning")


class Offset(LightningModule):
    """Its outputs lie near 300, where bfloat16 holds only even numbers."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(1, 1)
        self.layer.load_state_dict({"weight": torch.full((1, 1), 2.0), "bias": torch.full((1,), 300.0)})

    def forward(self, x):
        return self.layer(x)

    def predict_step(self, batch):
        return self(batch[0])


def test_a_calibration_follows_the_trainers_precision(tmp_path):
    x = torch.randn(999, 1)
    y = 300 + 2 * x + 0.5 * torch.randn_like(x)
    loader = data.DataLoader(data.TensorDataset(x, y), 333)
    callback, module = ConformalCalibration(SplitConformal(), loader), Offset()
    for precision in ("32-true", "bf16-mixed", "64-true", "bf16-true"):
        outputs = torch.cat(trainer(tmp_path, callback, precision=precision).predict(module, loader))
        lower, upper = callback.calibrator.predict_interval(outputs)
        assert ((lower <= y) & (y <= upper)).sum() == 900, precision


@pytest.mark.parametrize("kind", [SplitConformal, CQR, JointBox, CTI, EllipsoidConformal])
def test_a_calibrator_ignores_half_precision(kind):
    mean, scale, y = (
        (300 + torch.randn(50, 2)).bfloat16(),
        torch.ones(50, 2).bfloat16(),
        300 + torch.randn(50, 2),
    )
    single, half = Normal(mean.float(), scale.float()), Normal(mean, scale)
    expected = kind().calibrate(single, y).predict_interval(single)
    with torch.autocast("cpu", torch.bfloat16):
        found = kind().calibrate(half, y).bfloat16().predict_interval(half)
    assert_close(found, expected, rtol=0, atol=0)


class EveryEpoch(EMAWeightAveraging):
    def should_update(self, step_idx=None, epoch_idx=None):
        return epoch_idx is not None


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize(
    ("averaging", "validation"),
    [(EMAWeightAveraging, rows(16, 1)), (EMAWeightAveraging, None), (EveryEpoch, None)],
)
def test_a_monitor_judges_the_weights_that_checkpoints_hold(order, averaging, validation, tmp_path):
    monitor, saving = (
        CoverageMonitor(SplitConformal(), rows(51, 1)),
        ModelCheckpoint(tmp_path, monitor="val_size", save_top_k=-1),
    )
    callbacks = [averaging(decay=0.9, use_buffers=False), monitor][::order]
    trainer(tmp_path, *callbacks, saving, max_epochs=2).fit(Net(), rows(64, 0), validation)
    assert len(saving.best_k_models) == 2
    for path, size in saving.best_k_models.items():
        assert size.item() == pytest.approx(
            monitor.measure(None, Net.load_from_checkpoint(path).eval())["val_size"]
        )


@pytest.mark.parametrize("order", [1, -1])
def test_validating_the_best_checkpoint_calibrates_its_averaged_weights(order, tmp_path):
    class Watched(Net):
        def validation_step(self, batch):
            super().validation_step(batch)
            if self.trainer.state.fn == "validate":
                with torch.random.fork_rng():
                    seen.append((callback.calibrator.q_hat.item(), threshold(self.state_dict())))

    seen, net, callback = [], Watched(), ConformalCalibration(SplitConformal(), rows(101, 2))
    callbacks = [EMAWeightAveraging(decay=0.9, use_buffers=False), callback][::order]
    run = trainer(tmp_path, *callbacks, ModelCheckpoint(tmp_path, monitor="distance"))
    run.fit(net, rows(64, 0), rows(16, 1))
    run.validate(net, rows(16, 1), ckpt_path="best", verbose=False)
    ((used, right),) = seen
    assert used == pytest.approx(right)
    assert callback.calibrator.q_hat == pytest.approx(threshold(net.state_dict()))
    assert callback.calibrator.q_hat != pytest.approx(right)


class Shifted(data.RandomSampler):
    def __iter__(self):
        return (row + 50 for row in super().__iter__())


@pytest.mark.parametrize(
    ("options", "first"),
    [
        ({"sampler": data.RandomSampler(range(20)), "batch_size": 8, "drop_last": True}, 0),
        ({"sampler": data.RandomSampler(range(20), replacement=True), "batch_size": 8}, 0),
        ({"sampler": data.DistributedSampler(range(20), num_replicas=3, rank=1), "batch_size": 8}, 0),
        ({"sampler": data.SubsetRandomSampler(torch.arange(30, 50)), "batch_size": 8}, 30),
        ({"sampler": Shifted(range(20)), "batch_size": 8}, 50),
        ({"batch_sampler": data.BatchSampler(data.RandomSampler(range(20)), 8, drop_last=True)}, 0),
    ],
)
def test_a_sampler_over_part_of_a_data_set_calibrates_on_that_part(options, first):
    loader = data.DataLoader(data.TensorDataset(torch.zeros(100), torch.arange(100.0)), **options)
    callback = ConformalCalibration(SplitConformal(), loader, lambda module, batch: batch)
    assert callback.calibrate(LightningModule()).scores.tolist() == list(range(first, first + 20))


def test_dict_batches_are_read_or_refused():
    net, (x, y) = Net(), rows(101, 2).dataset.tensors
    found = ConformalCalibration(SplitConformal(), [{"y": y, "x": x}]).calibrate(net)
    assert found.q_hat == pytest.approx(threshold(net.state_dict()))
    for batch, message in (({"image": x, "age": y}, r"\['image', 'age'\].*predict="), (x, "is a Tensor")):
        with pytest.raises(InputError, match=message):
            ConformalCalibration(SplitConformal(), [batch]).calibrate(net)


class Marker:
    """Unpickling it writes a file."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


@pytest.mark.parametrize(
    "value",
    [
        OmegaConf.create({"widths": [8, 8], "optimizer": {"lr": 0.1}}),
        partial(torch.optim.Adam, lr=0.1),
        Path("data"),
        np.float64(0.1),
        np.arange(3),
        nn.Linear(1, 1),
    ],
)
def test_load_skips_the_objects_among_the_hyperparameters(value, tmp_path):
    checkpoint = torch.load(CHECKPOINT, weights_only=True)
    expected = ConformalCalibration.load(checkpoint).q_hat
    torch.save(checkpoint | {"hyper_parameters": {"value": value}}, tmp_path / "with.ckpt")
    for weights_only in (True, False):
        assert ConformalCalibration.load(tmp_path / "with.ckpt", weights_only=weights_only).q_hat == expected


def test_load_runs_nothing_from_the_file_and_names_a_wrong_one(tmp_path):
    checkpoint = torch.load(CHECKPOINT, weights_only=True) | {"extra": Marker(tmp_path / "marker")}
    torch.save(checkpoint, tmp_path / "with.ckpt")
    assert ConformalCalibration.load(tmp_path / "with.ckpt").calibrated
    assert not (tmp_path / "marker").exists()
    (tmp_path / "notes.txt").write_text("Not a checkpoint.")
    with pytest.raises(InputError, match="no checkpoint"):
        ConformalCalibration.load(tmp_path / "notes.txt")


@pytest.mark.parametrize("name", ["conformal", "sls"])
def test_a_checkpoint_of_the_first_release_gives_its_intervals(name):
    calibrator = ConformalCalibration.load(
        CHECKPOINT, SLSConformal(Frontier().loss) if name == "sls" else None, name
    )
    module = Frontier.load_from_checkpoint(CHECKPOINT, weights_only=True)
    expected = json.loads(CHECKPOINT.with_suffix(".json").read_text())[name]
    assert_close(
        torch.stack(calibrator.predict_interval(module(X))), torch.tensor(expected), check_dtype=False
    )


def test_load_restores_the_frontier_and_leaves_the_given_loss_alone(tmp_path):
    module, fresh = Frontier(), Frontier().loss
    callback = ConformalCalibration(SLSConformal(module.loss), rows(101, 2))
    run = trainer(tmp_path, callback, EMAWeightAveraging(decay=0.5, use_buffers=False), max_epochs=1)
    run.fit(module, rows(64, 0))
    path = run.checkpoint_callback.best_model_path
    loaded = ConformalCalibration.load(path, SLSConformal(fresh))
    assert_close(loaded.predict_interval(module(X)), callback.calibrator.predict_interval(module(X)))
    assert fresh.step == 0
    with pytest.raises(InputError, match="another shape"):
        ConformalCalibration.load(path, SLSConformal(SLSLoss(1, 1, hidden_dim=8)))
