"""Any method as a LightningModule, under a Trainer of the user's own."""

import copy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from lightning.pytorch import LightningDataModule, Trainer
from lightning.pytorch.callbacks import EMAWeightAveraging, ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from torchregress import InputError, load
from torchregress._utils.configs import choices
from torchregress.callbacks import ConformalCalibration
from torchregress.data import RegressionDataModule
from torchregress.methods import RegressionModule, compose
from torchregress.methods.building import build_method
from torchregress.metrics import coverage_range
from torchregress.tables import Rows

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")


def network():
    return nn.Sequential(nn.Flatten(), nn.Linear(4, 16), nn.BatchNorm1d(16), nn.SiLU(), nn.Dropout(0.05))


def rows(n, seed, d=2):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(n, 2, 2, generator=generator)
    return x, (500 + 100 * x[:, 0, :d] + 10 * torch.randn(n, d, generator=generator)).round()


class Data(LightningDataModule):
    def __init__(self, n=512, d=2):
        super().__init__()
        self.n, self.d = n, d

    def loader(self, n, seed, **options):
        return DataLoader(TensorDataset(*rows(n, seed, self.d)), 64, **options)

    def train_dataloader(self):
        return self.loader(self.n, 0, shuffle=True)

    def val_dataloader(self):
        return self.loader(64, 1)

    def calibration_dataloader(self):
        return self.loader(201, 2)

    def test_dataloader(self):
        return self.loader(256, 3)


def trainer(epochs=2, folder=None, **options):
    quiet = dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary"), False)
    return Trainer(
        max_epochs=epochs,
        accelerator="cpu",
        default_root_dir=folder,
        enable_checkpointing=bool(folder),
        **quiet,
        **options,
    )


def answers(module):
    x = rows(8, 4)[0]
    return module.predict(x), *module.predict_interval(x), module.predict_region(x).log_volume()


@pytest.mark.parametrize("method", choices("method"))
def test_every_method_trains_tests_and_predicts(method):
    roles = build_method(compose({"method": method})).build_loss(1, 1).roles
    if roles & {"x_error", "propensity"}:
        pytest.skip("It needs more than pairs (x, y).")
    module, data = RegressionModule.from_method(method, backbone=network(), n_targets=1), Data(128, d=1)
    (fitter := trainer(1)).fit(module, data)
    assert {"train_loss", "val_loss"} <= fitter.callback_metrics.keys()
    assert any(isinstance(each, ConformalCalibration) for each in fitter.callbacks)
    x, y = rows(100, 3, d=1)
    (predicted,) = fitter.predict(module, DataLoader(x, 100))
    inside = (predicted["lower"] <= y) & (y <= predicted["upper"])
    least, most = coverage_range(201, 100, 0.9)
    assert least <= inside.double().mean() <= most
    torch.testing.assert_close(predicted["prediction"], module.predict(x))


def test_it_learns_in_the_targets_units_and_logs_what_it_predicts():
    own, data = network(), Data(2048)
    module = RegressionModule.from_method("multivariate_gaussian", backbone=own, n_targets=2)
    (fitter := trainer(12)).fit(module, data)
    (logged,) = fitter.test(module, data, verbose=False)
    x, y = rows(256, 3)
    assert logged["test_mse"] == pytest.approx((module.predict(x) - y).square().mean().item(), rel=1e-4)
    assert logged["test_coverage"] == pytest.approx(
        module.predict_region(x).contains(y).double().mean().item()
    )
    assert logged["test_mse"] < 18**2 and module.model.embedding.networks[0] is own


@pytest.mark.parametrize("method", ["sls", "tweedie"])
def test_checkpoints_load_safely_with_their_own_calibration(method, tmp_path):
    module = RegressionModule.from_method(method, backbone=network(), options={"method.members": 2})
    (fitter := trainer(2, tmp_path, callbacks=[ModelCheckpoint(save_top_k=-1)])).fit(module, Data())
    first, last = sorted(tmp_path.rglob("*.ckpt"))
    assert torch.load(last, weights_only=True)
    loaded = RegressionModule.load_from_checkpoint(last, backbone=network())
    torch.testing.assert_close(answers(loaded), answers(module), atol=0, rtol=0)
    with pytest.raises(InputError, match="backbone="):
        RegressionModule.load_from_checkpoint(last)

    module.save(tmp_path / "model.pt")
    found = load(tmp_path / "model.pt", backbone=network()).predict(rows(8, 4)[0])
    torch.testing.assert_close(torch.tensor(found), answers(module)[0])

    fitter.validate(module, Data(), ckpt_path=first, verbose=False)
    x, y = rows(201, 2)
    assert 0.9 <= module.predict_region(x).contains(y).double().mean() < 0.915
    assert not answers(module)[0].equal(answers(loaded)[0])


def test_a_fit_resumes_in_a_fresh_module(tmp_path):
    options = {"optimizer": lambda parameters: torch.optim.SGD(parameters, 0.05), "scheduler": None}

    class InOrder(Data):
        def train_dataloader(self):
            return self.loader(self.n, 0)

    plain = nn.Sequential(nn.Flatten(), nn.Linear(4, 8))
    whole, first, second = (
        RegressionModule.from_method("mdn", backbone=copy.deepcopy(plain), **options) for _ in range(3)
    )
    trainer(3).fit(whole, InOrder())
    trainer(2, tmp_path).fit(first, InOrder())
    trainer(3).fit(second, InOrder(), ckpt_path=next(tmp_path.rglob("*.ckpt")))
    torch.testing.assert_close(answers(second), answers(whole))


@pytest.mark.parametrize(
    "options",
    [
        {"precision": "bf16-mixed"},
        {"precision": "bf16-true"},
        {"precision": "64-true"},
        {"callbacks": [EMAWeightAveraging(decay=0.9)]},
    ],
    ids=["bf16-mixed", "bf16-true", "64-true", "averaged"],
)
def test_the_calibration_belongs_to_what_the_module_predicts(options, tmp_path):
    module = RegressionModule.from_method("gaussian", backbone=network())
    trainer(2, tmp_path, **options).fit(module, Data())
    x, y = rows(201, 2)
    assert module.predict_region(x).contains(y).double().mean() == pytest.approx(0.905, abs=0.011)


def test_the_model_starts_on_the_cpu_whichever_device_lightning_makes_the_default(monkeypatch):
    module, fitter = RegressionModule.from_method("gaussian", backbone=network()), trainer(1)
    monkeypatch.setattr(fitter.strategy, "tensor_init_context", lambda: torch.device("meta"))
    fitter.fit(module, Data())
    assert module.calibrated


def test_nothing_is_carved_and_no_held_out_row_trains():
    own, trained = network(), []
    own.register_forward_pre_hook(lambda layer, x: trained.append(x[0]) if layer.training else None)
    module = RegressionModule.from_method("sls", backbone=own)
    with pytest.raises(InputError, match="calibration_dataloader"):
        trainer().fit(module, Data().train_dataloader())
    assert not trained
    trainer(1).fit(module, Data())
    assert torch.cat(trained).flatten(1).unique(dim=0).equal(rows(512, 0)[0].flatten(1).unique(dim=0))


def test_a_data_modules_hooks_apply_to_calibration_as_to_a_test_step():
    class Hooked(Data):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            return 7 * batch[0] + self.trainer.training * torch.randn_like(batch[0]), batch[1]

    module = RegressionModule.from_method("gaussian", backbone=network())
    trainer().fit(module, Hooked())
    x, y = rows(201, 2)
    assert module.predict_region(7 * x).contains(y).double().mean() == pytest.approx(0.905, abs=0.006)


def test_wrong_settings_are_explained():
    with pytest.raises(InputError, match=r"n_targets is 3.* has 2 columns"):
        trainer().fit(RegressionModule.from_method(backbone=network(), n_targets=3), Data())
    with pytest.raises(InputError, match=r"would ignore the option 'trainer\.max_epochs'"):
        RegressionModule.from_method(options={"trainer.max_epochs": 3})
    with pytest.raises(InputError, match="no model yet"):
        RegressionModule.from_method().predict_region(torch.zeros(1, 2))


def test_a_table_with_censoring_trains_our_backbone():
    x = torch.randn(1500, 2)
    life = (2 + x[:, 0] + 0.2 * torch.randn(1500)).exp()
    data = RegressionDataModule(Rows.from_arrays(x, life.clamp(max=10), event=life < 10))
    module = RegressionModule.from_method("aft")
    trainer().fit(module, data)
    (batch, *_) = data.test_dataloader()
    median = module.predict_distribution(batch).quantile([0.5]).flatten()
    torch.testing.assert_close(median.log().float(), 2 + x[batch["row"], 0], atol=0.25, rtol=0)


def test_two_processes_hold_one_calibration_of_all_rows(tmp_path):
    subprocess.run(
        [sys.executable, __file__, tmp_path], check=True, timeout=200, cwd=Path(__file__).parents[2]
    )
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    torch.testing.assert_close(first, second, atol=0, rtol=0)
    loaded = RegressionModule.load_from_checkpoint(next(tmp_path.rglob("*.ckpt")), backbone=network())
    torch.testing.assert_close(answers(loaded), first)
    assert loaded.model.region_calibrator.n_calibration == 201


if __name__ == "__main__":
    fitter, module = (
        trainer(2, sys.argv[1], devices=2, strategy="ddp"),
        RegressionModule.from_method("sls", backbone=network()),
    )
    fitter.fit(module, Data())
    torch.save(answers(module), Path(sys.argv[1]) / f"{fitter.global_rank}.pt")
