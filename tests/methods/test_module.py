"""`RegressionModule` under a user's own Trainer."""

from functools import partial
from itertools import count

import pytest
import torch
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import Timer
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, IterableDataset

from tests.losses.test_conformance import METHODS, build, targets
from tests.methods.test_training import trainer
from torchregress import losses
from torchregress._utils.errors import InputError
from torchregress.backbones import MLP
from torchregress.calibration import CQR, CTI, JointBox, SLSConformal
from torchregress.callbacks import ConformalCalibration, VarianceCollapse
from torchregress.losses.measurement_error import NoisyInputLoss
from torchregress.methods import RegressionModule

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")


class Stream(IterableDataset):
    def __init__(self, length):
        self.length = length

    def __iter__(self):
        for _ in count() if self.length is None else range(self.length):
            x = torch.randn(32, 3)
            yield x, x.sum(1, keepdim=True)


class Rates(Callback):
    def __init__(self):
        self.seen = []

    def on_train_batch_start(self, trainer, *_):
        self.seen.append(trainer.optimizers[0].param_groups[0]["lr"])


class StepTimer(Timer):
    """A clock on which each step takes a second."""

    def setup(self, trainer, *_, **__):
        self.trainer = trainer

    def time_elapsed(self, stage="train"):
        return float(self.trainer.global_step)


class Stop(Callback):
    def on_train_batch_end(self, trainer, *_):
        trainer.should_stop = trainer.global_step >= 200


@pytest.mark.parametrize(
    ("length", "epochs", "options", "anneals"),
    [
        (20, 10, dict, True),
        (20, 10, lambda: {"max_steps": 10**6}, True),
        (40, 10, lambda: {"accumulate_grad_batches": 2}, True),
        (200, 1, dict, False),
        (None, -1, lambda: {"max_steps": 200}, True),
        (None, -1, lambda: {"callbacks": [Stop()]}, False),
        (None, -1, lambda: {"callbacks": [StepTimer({"seconds": 200})]}, True),
        (20, 1000, lambda: {"callbacks": [StepTimer({"seconds": 200})]}, True),
    ],
)
def test_the_schedule_suits_a_run_of_unknown_length(length, epochs, options, anneals):
    module = RegressionModule(
        nn.Linear(3, 1), losses.MSELoss(), optimizer=partial(torch.optim.AdamW, lr=0.05)
    )
    rates, options = Rates(), options()
    options["callbacks"] = [*options.get("callbacks", []), rates]
    trainer(epochs, **options).fit(module, DataLoader(Stream(length), batch_size=None))
    assert module(torch.ones(1, 3)).item() == pytest.approx(3, abs=0.1)
    assert rates.seen[0] < 0.005 and max(rates.seen) == pytest.approx(0.05, rel=0.05)
    assert (rates.seen[-1] < 0.005) == anneals


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("mixed", [False, True])
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [0.6, 0.8]),
        ({"gradient_clip_val": 2.5}, [1.5, 2.0]),
        ({"gradient_clip_val": 0}, [6.0, 8.0]),
        ({"gradient_clip_val": 7, "gradient_clip_algorithm": "value"}, [6.0, 7.0]),
    ],
)
def test_the_true_gradient_is_clipped_once(fused, mixed, options, expected):
    """The gradient is -(6, 8), and the first step's learning rate is 1."""
    network = nn.Linear(2, 1, bias=False)
    nn.init.zeros_(network.weight)
    module = RegressionModule(
        network, losses.MSELoss(), optimizer=partial(torch.optim.SGD, lr=25, fused=fused)
    )
    plugins = [MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", 64.0))] if mixed else []
    batches = DataLoader([(torch.tensor([3.0, 4.0]), torch.ones(1))])
    trainer(1, plugins=plugins, **options).fit(module, batches)
    assert_close(network.weight[0].detach(), torch.tensor(expected))


def paired(cls):
    """A module with this loss, and a calibrator that suits it."""
    if cls is losses.SLSLoss:
        loss = cls(1, 4)
        return RegressionModule(nn.Linear(3, 4), loss), SLSConformal(loss)
    if cls is losses.NormalizingFlowLoss:
        return RegressionModule(nn.Linear(3, 4), cls(losses.create_flow_model(1, 4))), CTI()
    if issubclass(cls, NoisyInputLoss):
        return RegressionModule(nn.Identity(), cls(nn.Linear(3, 1), 0.3, 0.5)), JointBox()
    loss = build(cls, 1)
    return RegressionModule(
        nn.Linear(3, 1 if cls is losses.SIMEXLoss else loss.n_outputs(1)), loss
    ), JointBox()


@pytest.mark.parametrize("cls", [*METHODS, losses.SLSLoss, losses.NormalizingFlowLoss])
def test_the_callback_calibrates_the_prediction_of_every_loss(cls):
    (module, calibrator), x = paired(cls), torch.randn(99, 3)
    y = targets(module.loss, 2 + 0.3 * x[:, :1])
    ConformalCalibration(calibrator, [(x, y)]).calibrate(module)
    assert 90 <= calibrator.predict_region(module.prediction(x)).contains(y).sum() <= 93


class Outputs(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


@pytest.mark.parametrize(
    ("loss", "outputs"),
    [
        (losses.GaussianNLLLoss(), lambda x: torch.cat([x, 0 * x], 1)),
        (losses.GaussianNLLLoss(), lambda x: (x, 0 * x)),
        (losses.MultiQuantileLoss([0.05, 0.5, 0.95]), lambda x: x + torch.tensor([-1.645, 0, 1.645])),
        (losses.MultiQuantileLoss([0.25, 0.75]), lambda x: (x + torch.tensor([-0.6745, 0.6745]))[..., None]),
    ],
)
def test_true_outputs_need_no_correction(loss, outputs):
    x = torch.randn(4000, 1)
    module, batches = RegressionModule(Outputs(outputs), loss), [{"x": x, "y": x + torch.randn_like(x)}]
    calibrator = ConformalCalibration(CQR(), batches).calibrate(module)
    assert calibrator.q_hat == pytest.approx(0, abs=0.08)
    assert VarianceCollapse(batches).measure(None, module)["val_spread_ratio"] == pytest.approx(1, abs=0.05)
    if isinstance(loss, losses.MultiQuantileLoss):
        assert_close(
            calibrator.predict_interval(module(x)), calibrator.predict_interval(module.prediction(x))
        )
    else:
        with pytest.raises(InputError, match=r"loss\.prediction"):
            calibrator.predict_interval(torch.cat([x, 0 * x], 1))


def test_a_log_link_is_undone_and_members_are_pooled():
    x = torch.randn(50, 1)
    assert_close(RegressionModule(nn.Identity(), losses.PoissonDevianceLoss()).prediction(x).mean, x.exp())
    assert_close(RegressionModule(nn.Identity(), losses.TweedieLoss(4)).prediction(x), x.exp())
    module = RegressionModule(MLP(1, 1, 1, members=2, width=4, depth=1), losses.PoissonDevianceLoss())
    batch = {"x": x, "y": x, "exposure": torch.full((50,), 3.0), "member_weight": torch.ones(50, 2)}
    assert_close(module.prediction_and_target(batch)[0].mean, 3 * module(x).exp().mean(0))


def test_a_plain_dict_is_a_weighted_pair():
    module, (x, y) = RegressionModule(nn.Identity(), losses.PoissonDevianceLoss()), torch.rand(2, 2, 1)
    weighted = {"x": x, "y": y, "weight": torch.tensor([1.0, 0.0])}
    assert_close(module.training_step(weighted, 0), module.training_step((x[:1], y[:1]), 0))
    with pytest.raises(InputError, match="exposure"):
        module.training_step(weighted | {"exposure": torch.ones(2)}, 0)
