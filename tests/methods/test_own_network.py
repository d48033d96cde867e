"""A user's own backbone, loss and calibrator, and a user's own loaders, through `Regressor` and `fit`."""

import copy
import pickle
import random

import numpy as np
import pandas as pd
import pytest
import torch
from lightning.pytorch import Callback, LightningDataModule
from sklearn.base import clone
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, TensorDataset, WeightedRandomSampler

from torchregress import InputError, Regressor, load
from torchregress._utils.configs import choices
from torchregress.calibration import Calibrator
from torchregress.data import loaders
from torchregress.losses import Likelihood
from torchregress.methods import RegressionModule, compose, fit
from torchregress.methods.building import build_method, compose_with
from torchregress.metrics import coverage_range
from torchregress.regions import Box

SHORT = {"trainer.max_epochs": 2}
QUIET = {"trainer.progress": False}


class Sequences(nn.Module):
    def __init__(self, width=16):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Conv1d(2, 4, 3), nn.BatchNorm1d(4), nn.Flatten(), nn.Linear(12, width), nn.SiLU()
        )

    def forward(self, x):
        return self.layers(x)


def sequences(n, seed=0, d=1):
    """Inputs (n, 2, 5), and positive whole targets far from 1 in size."""
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(n, 2, 5, generator=generator)
    return x, (500 + 100 * x[:, :d, 2] + 10 * torch.randn(n, d, generator=generator)).round()


def reads_errors(method):
    return "x_error" in build_method(compose({"method": method})).build_loss(1, 1).roles


@pytest.mark.parametrize("method", choices("method"))
def test_every_method_trains_calibrates_and_reloads(method, tmp_path):
    x, y = sequences(200)
    model = Regressor(method, options=SHORT | {"method.members": 2}, backbone=Sequences())
    if reads_errors(method):
        with pytest.raises(InputError, match="cannot take a backbone of your own"):
            model.fit(x, y)
        return
    model.fit(x, y, propensity=0.5 if "propensity" in method else None).save(tmp_path / "model.pt")
    x, y = sequences(200, 1)
    lower, upper = model.predict_interval(x)
    least, most = coverage_range(30, 200, 0.9)
    assert least <= ((lower <= y.numpy()) & (y.numpy() <= upper)).mean() <= most
    np.testing.assert_array_equal(
        load(tmp_path / "model.pt", backbone=Sequences()).predict_interval(x), (lower, upper)
    )


@pytest.mark.parametrize("method", ["mdn", "quantile", "huber", "poisson"])
def test_the_network_is_learned_in_the_targets_units(method):
    model = Regressor(method, options={"trainer.max_epochs": 25}, backbone=Sequences).fit(*sequences(1500))
    x, y = sequences(500, 1)
    assert np.sqrt(np.mean((model.predict(x) - y.numpy()) ** 2)) < 15


def test_the_users_instance_is_left_alone_and_a_pretrained_one_is_the_start():
    x, y = sequences(300)
    network = Sequences()
    before = copy.deepcopy(network.state_dict())
    tuned = Regressor("mse", options=SHORT | {"trainer.learning_rate": 1e-6}, backbone=network).fit(x, y)
    frozen = Regressor("mse", options=SHORT | {"backbone.frozen": True}, backbone=network).fit(x, y)
    torch.testing.assert_close(network.state_dict(), before, atol=0, rtol=0)
    torch.testing.assert_close(frozen.model_.embedding.networks[0].state_dict(), before, atol=0, rtol=0)
    found = tuned.model_.embedding.networks[0].layers[0].weight
    torch.testing.assert_close(found, before["layers.0.weight"], atol=1e-3, rtol=0)


def test_a_frozen_network_gets_the_linear_fit_of_its_features():
    x, y = sequences(600)
    model = Regressor("gaussian", options={"trainer.max_epochs": 0}, backbone=nn.Flatten()).fit(x, y)
    assert np.abs(model.predict(x)[:, 0] - (500 + 100 * x[:, 0, 2].numpy())).mean() < 2.5


def test_members_disagree_and_absurd_inputs_are_flagged_and_harmless():
    x, y = sequences(400)
    model = Regressor("gaussian", options=SHORT | {"method.members": 3}, backbone=Sequences).fit(x, y)
    assert (model.predict_uncertainty(x)[1] > 0).all() and model.far_outside(x).mean() < 0.01
    with pytest.warns(UserWarning, match="unlike the training rows"):
        assert np.abs(model.predict_interval(1e30 * x[:5])).max() < 2 * y.max()


@pytest.mark.parametrize("method", ["mse", "mdn"])
def test_constraints_bind_an_own_network(method):
    x, y = sequences(300)
    options = {
        "constraint": "bounded",
        "constraint.low": 450,
        "constraint.high": 2000,
        "constraint.spectral_norm": 0.5,
    }
    model = Regressor(method, options=SHORT | options, backbone=Sequences()).fit(x, y.clamp(min=450))
    assert model.predict_interval(x)[0].min() >= 450
    weight = model.model_.embedding.networks[0].module.layers[3].weight
    assert torch.linalg.matrix_norm(weight, 2) <= 0.5 + 1e-5


def test_tokens_and_tables_reach_the_network():
    tokens = torch.randint(5, (300, 3))
    network = nn.Sequential(nn.Embedding(5, 4), nn.Flatten())
    model = Regressor("mse", options={"trainer.max_epochs": 30}, backbone=network).fit(
        tokens, 10.0 * tokens[:, 0]
    )
    assert np.abs(model.predict(tokens) - 10 * tokens[:, 0].numpy()).mean() < 2
    table = pd.DataFrame({"town": np.resize(["Oslo", "Bern"], 300), "area": np.arange(300.0)})
    model = Regressor("mse", options=SHORT, backbone=lambda in_features: nn.Linear(in_features, 4))
    assert model.fit(table, table.area + 0.5).model_.embedding.networks[0].in_features == 3


def test_wrong_shapes_say_what_was_expected(tmp_path):
    x, y = sequences(100)
    with pytest.raises(InputError, match=r"one tensor of features, \(2, features\), but it gave \(2, 4, 3\)"):
        Regressor(backbone=nn.Conv1d(2, 4, 3)).fit(x, y)
    model = Regressor("mse", options=SHORT, backbone=Sequences()).fit(x, y)
    with pytest.raises(InputError, match=r"cannot take a batch of shape \(100, 2, 4\)"):
        model.predict(x[..., :4])
    with pytest.raises(InputError, match="trained the model"):
        model.calibrate(x, y)
    model.save(tmp_path / "model.pt")
    with pytest.raises(InputError, match="Pass a new one as backbone="):
        load(tmp_path / "model.pt")
    with pytest.raises(InputError, match="do not fit the backbone"):
        load(tmp_path / "model.pt", backbone=Sequences(8))
    np.testing.assert_array_equal(
        pickle.loads(pickle.dumps(model)).predict(x), clone(model).fit(x, y).predict(x)
    )


class LaplaceLoss(Likelihood):
    def n_outputs(self, d):
        return 2 * d

    def distribution(self, outputs):
        location, log_scale = outputs.chunk(2, -1)
        return torch.distributions.Laplace(location, log_scale.exp(), validate_args=False)


class UpperBound(Calibrator):
    def score(self, y_pred, target, x):
        return (target - y_pred).amax(1)

    def region(self, y_pred, threshold, x):
        return Box(torch.full_like(y_pred, -torch.inf), y_pred + threshold[:, None])


def test_an_own_loss_and_calibrator_need_no_edit_to_the_package(tmp_path):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(6000, 2))
    y = x[:, 0] + rng.laplace(0, 3, 6000)
    options = {"trainer.max_epochs": 0}
    model = Regressor(options=options, loss=LaplaceLoss()).fit(x, y)
    assert model.predict_distribution(x).stddev.mean() == pytest.approx(3 * 2**0.5, rel=0.05)
    own = {"loss": nn.L1Loss(), "calibrator": UpperBound()}
    Regressor(options=options, **own).fit(x, y).save(tmp_path / "model.pt")
    lower, upper = load(tmp_path / "model.pt", **own).predict_region(x).bounds()
    assert lower.isneginf().all() and (upper[:, 0] - x[:, 0]).mean() == pytest.approx(3 * np.log(5), abs=0.6)


def test_the_optimiser_schedule_and_callbacks_can_be_replaced():
    rates = []

    class Rates(Callback):
        def on_train_epoch_start(self, trainer, module):
            rates.append((type(trainer.optimizers[0]), trainer.optimizers[0].param_groups[0]["lr"]))

    options = {
        "trainer.optimizer": {"_target_": "torch.optim.SGD", "lr": 0.1},
        "trainer.scheduler": {"_target_": "torch.optim.lr_scheduler.ExponentialLR", "gamma": 0.5},
        "trainer.callbacks": [Rates()],
    }
    model = Regressor("mse", options=SHORT | options, backbone=Sequences()).fit(*sequences(100))
    assert rates == [(torch.optim.SGD, 0.1), (torch.optim.SGD, 0.05)]
    assert model.model_.metadata["options"] == SHORT


class Numbered(nn.Module):
    """The first input is the row's number, which it notes whenever it trains."""

    seen = set()  # noqa: RUF012

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(1, 4)

    def forward(self, x):
        if self.training:
            self.seen.update(x[:, 0].long().tolist())
        return self.layer(x[:, 1:])


def numbered(start, stop):
    x = torch.stack([torch.arange(start, stop).float(), torch.randn(stop - start)], 1)
    return x, x[:, 1] + 0.1 * torch.randn(stop - start)


def data_module(**hooks):
    return type(
        "Data",
        (LightningDataModule,),
        {f"{part}_dataloader": lambda self, each=each: each for part, each in hooks.items()},
    )()


def fit_loaders(data, method="gaussian", backbone=Numbered, **options):
    Numbered.seen.clear()
    return fit(compose_with({"method": method} | QUIET | SHORT | options, backbone), data)


def test_no_held_out_row_of_an_array_trains():
    Numbered.seen.clear()
    x, y = numbered(0, 400)
    model = Regressor("gaussian", options=SHORT, backbone=Numbered).fit(x, y)
    unseen = sorted(set(range(400)) - Numbered.seen)
    calibrator = model.model_.region_calibrator
    law = model.model_.law(model.model_.embed({"x": x[unseen]}))
    scores = calibrator.score(law, y[unseen, None].double(), None)
    assert (
        len(calibrator.scores) == 60
        and torch.cdist(calibrator.scores[:, None], scores[:, None]).amin(1).max() < 1e-4
    )


def test_no_held_out_row_of_a_table_trains(monkeypatch):
    trained, step = set(), RegressionModule.training_step

    def noted(module, batch, index):
        trained.update(batch["weight"].long().tolist())
        return step(module, batch, index)

    monkeypatch.setattr(RegressionModule, "training_step", noted)
    from torchregress.tables import Rows

    rows = Rows.from_arrays(*numbered(0, 400), sample_weight=np.arange(1, 401))
    data = fit(compose({"method": "gaussian"} | QUIET | SHORT), rows).data
    held_out = {*data.calibration.extras["weight"], *data.test.extras["weight"]}
    assert trained == set(range(1, 401)) - held_out and len(held_out) > 100


def test_parts_that_a_data_module_lacks_are_carved_and_never_train():
    fitted = fit_loaders(data_module(train=DataLoader(TensorDataset(*numbered(0, 500)), 32, shuffle=True)))
    parts = {part: set(loader.dataset.indices) for part, loader in fitted.data.loaders.items()}
    assert (
        Numbered.seen == parts["training"]
        and sum(map(len, parts.values())) == len(set().union(*parts.values())) == 500
    )
    assert fitted.model.box_calibrator.n_calibration == len(parts["calibration"]) == 60


class Stream(IterableDataset):
    def __init__(self, batches):
        self.batches = batches

    def __iter__(self):
        for start in range(0, 20 * self.batches, 20):
            yield dict(zip("xy", numbered(start, start + 20), strict=True))


@pytest.mark.parametrize("batches", [30, 10**9], ids=["finite", "endless"])
def test_a_stream_trains_and_is_never_held_whole(batches, monkeypatch):
    monkeypatch.setattr(loaders, "LONGEST_EPOCH", 40)
    monkeypatch.setattr(loaders, "SAMPLE_ROWS", 400)
    stream = DataLoader(Stream(batches), batch_size=None)
    with pytest.raises(InputError, match="calibration_dataloader"):
        fit_loaders(data_module(train=stream))
    data = data_module(train=stream, calibration=[numbered(-500, 0)])
    model = fit_loaders(data, **{"trainer.max_epochs": 10, "trainer.learning_rate": 0.02}).model
    assert Numbered.seen == set(range(min(20 * batches, 8000)))
    x, y = numbered(0, 2000)
    lower, upper = model.interval(model.embed({"x": x}))
    assert ((lower[:, 0] <= y) & (y <= upper[:, 0])).double().mean() == pytest.approx(0.9, abs=0.05)
    assert (upper - lower).mean() < 0.5


def test_our_backbones_take_a_data_module_of_any_scale():
    x, y = numbered(0, 600)
    data = data_module(train=DataLoader(TensorDataset(1e4 * x + 1e5, y), 64))
    model = fit_loaders(data, "mdn", backbone=None).model
    assert (model.point(model.embed({"x": 1e4 * x + 1e5}))[:, 0] - x[:, 1]).abs().mean() < 0.03


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        ((torch.zeros(4, 2),) * 3, r"a pair \(x, y\).* is a tuple of 3"),
        ({"image": torch.zeros(4, 2)}, r"has the keys \['image'\]"),
        ((torch.zeros(4, 2), torch.zeros(5)), r"y must have shape \(4, targets\), not \(5,\)"),
        ((torch.zeros(4, 2), torch.zeros(4, 2, 2)), r"y must have shape \(4,\) or"),
        (([1, 2], torch.zeros(2)), "x must be one tensor"),
    ],
)
def test_a_wrong_batch_is_explained(batch, message):
    with pytest.raises(InputError, match=message):
        fit_loaders(data_module(train=[batch], calibration=[batch]))


def test_a_sampler_of_the_users_own_is_not_replaced():
    loader = DataLoader(
        TensorDataset(*numbered(0, 200)), 20, sampler=WeightedRandomSampler(torch.ones(200), 200)
    )
    with pytest.raises(InputError, match="its own sampler"):
        fit_loaders(data_module(train=loader))


def test_a_clone_of_a_loaded_model_makes_a_class_as_training_did(tmp_path):
    x, y = sequences(200)
    options = SHORT | {"backbone.width": 5}
    Regressor("gaussian", options=options, backbone=Sequences).fit(x, y).save(tmp_path / "model.pt")
    saved = torch.load(tmp_path / "model.pt")
    saved["metadata"]["options"] = SHORT | {"trainer.callbacks": [{"_target_": "this"}]}
    torch.save(saved, tmp_path / "model.pt")
    loaded = load(tmp_path / "model.pt", backbone=Sequences)
    assert loaded.options == options
    assert clone(loaded).fit(x, y).model_.schema.n_features == 5


def test_augmentation_by_numpy_and_python_follows_the_seed():
    class Jittered(TensorDataset):
        def __getitem__(self, i):
            x, y = super().__getitem__(i)
            return x + np.random.rand() + random.random(), y

    def first_epoch():
        splits = loaders.LoaderSplits({"training": DataLoader(Jittered(*sequences(20)), 5)})
        return torch.cat([batch["x"] for batch in splits.batches(None, dict, 1, int)[0]])

    np.random.seed(0)
    first = first_epoch()
    assert np.random.rand() == np.random.RandomState(0).rand()
    assert first.equal(first_epoch())
