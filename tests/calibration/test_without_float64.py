"""Calibrators, metrics and callbacks on a device that has no float64, as Apple's GPU has none.

The meta device plays that part. Under `SinglePrecisionDevice` its tensors have values, refuse float64, and
do not mix with tensors on the CPU.
"""

import copy
from functools import partial

import pytest
import torch
from lightning.pytorch import LightningModule
from torch import nn
from torch.distributions import LogNormal, MultivariateNormal, Normal
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from tests.metrics.test_modules import CASES
from torchregress import calibration, losses, metrics
from torchregress.callbacks import ConformalCalibration, CoverageMonitor, VarianceCollapse
from torchregress.distributions.point_masses import PointMasses
from torchregress.distributions.scaling import TargetScaler
from torchregress.predictions import Point, Quantiles

DEVICE = torch.device("meta")


class Placed(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        if values.dtype == torch.float64:
            raise TypeError("This device has no float64.")
        placed = cls._make_wrapper_subclass(
            cls, values.shape, values.stride(), dtype=values.dtype, device=DEVICE
        )
        placed.held = values
        return placed

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
        placed = [isinstance(each, cls) for each in tensors]
        if any(placed) and any(each.ndim and not here for each, here in zip(tensors, placed, strict=True)):
            raise RuntimeError(f"{operation} mixes devices.")
        stays = kwargs["device"] == DEVICE if kwargs.get("device") else any(placed)
        args, kwargs = tree_map_only(cls, lambda each: each.held, (args, kwargs))
        result = operation(*args, **kwargs | ({"device": torch.device("cpu")} if "device" in kwargs else {}))
        return tree_map_only(torch.Tensor, cls, result) if stays else result


class SinglePrecisionDevice(TorchDispatchMode):
    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        return Placed.__torch_dispatch__(operation, types, args, kwargs)


@pytest.fixture(autouse=True)
def device():
    with SinglePrecisionDevice():
        yield


def placed(value):
    if isinstance(value, Normal):
        return Normal(value.loc.to(DEVICE), value.scale.to(DEVICE))
    return value.to(DEVICE)


def assert_delivered(found, expected):
    assert all(each.device == DEVICE for each in tree_leaves(found))
    assert_close(tree_map(torch.Tensor.cpu, found), expected, check_dtype=False, rtol=1e-4, atol=1e-4)


def test_the_stand_in_is_strict():
    with pytest.raises(TypeError, match="float64"):
        torch.ones(2).to(DEVICE).double()
    with pytest.raises(RuntimeError, match="mixes"):
        torch.ones(2).to(DEVICE) + torch.ones(2)


def from_loss(loss, outputs):
    return copy.deepcopy(loss).to(outputs.device).prediction(outputs)


POINTS = {
    "tensor": lambda out: out[:, :1],
    "point": lambda out: Point(out[:, :1], out[:, 1:].exp()),
}
QUANTILES = {"quantiles": lambda out: Quantiles((0.1, 0.9), out.sort(1).values[..., None])}
DISTRIBUTIONS = {
    "normal": lambda out: Normal(out[:, :1], out[:, 1:].exp()),
    "transformed": lambda out: LogNormal(out[:, :1], out[:, 1:].sigmoid()),
    "multivariate": lambda out: MultivariateNormal(out[:, :1], scale_tril=out[:, 1:, None].exp()),
    "ensemble": partial(from_loss, losses.GaussianNLLLoss()),
    "with buffers": lambda out: from_loss(losses.GammaLoss(), out[:, :1]),
}
PREDICTIONS = POINTS | QUANTILES | DISTRIBUTIONS
PAIRS = [
    *((calibration.SplitConformal, name) for name in PREDICTIONS),
    *((calibration.CQR, name) for name in QUANTILES | DISTRIBUTIONS),
    *((kind, "normal") for kind in (calibration.JointBox, calibration.CTI, calibration.EllipsoidConformal)),
]


@pytest.mark.parametrize(("kind", "name"), PAIRS)
def test_a_calibrator_gives_the_regions_of_the_cpu(kind, name):
    def answers(outputs, y):
        calibrator = nn.ModuleList([kind()]).to(y.device)[0]
        prediction = PREDICTIONS[name](outputs)
        calibrator.calibrate(prediction, y, mask=y > 0.1, groups=y[:, 0] > -1)
        region = calibrator.to(y.device).predict_region(prediction, groups=y[:, 0] > -1)
        return region.bounds(), region.log_volume(), metrics.joint_coverage(region, 1.01 * y)

    outputs, y = torch.randn(30, 2), torch.rand(30, 1)
    assert_delivered(answers(placed(outputs), placed(y)), answers(outputs, y))


def test_shift_weights_and_a_network_for_the_difficulty():
    def answers(x):
        network = copy.deepcopy(difficulty).to(x.device)
        calibrator = calibration.SplitConformal(0.3, lambda y_pred, x: network(x + y_pred).exp())
        calibrator.calibrate(x, x.square(), x=x, unlabelled=x + 0.1)
        return calibrator.predict_interval(x, x=x)

    difficulty, x = nn.Linear(1, 1), torch.randn(60, 1)
    assert_delivered(answers(placed(x)), answers(x))


def test_a_learned_frontier():
    def answers(loss, context, y):
        calibrator = calibration.SLSConformal(loss).calibrate(context, y)
        return calibrator.predict_interval(context), loss.region(context).log_volume()

    loss, context, y = losses.SLSLoss(1, 2, hidden_dim=4), torch.randn(20, 2), torch.randn(20, 1)
    expected = answers(loss, context, y)
    assert_delivered(answers(loss.to(DEVICE), placed(context), placed(y)), expected)


@pytest.mark.parametrize("kind", [calibration.PITRecalibration, calibration.VarianceScaling])
def test_a_recalibration(kind):
    normal, y = Normal(torch.zeros(50), 1), torch.randn(50)
    assert_close(kind().to(DEVICE).fit(placed(normal), placed(y)).fitted, kind().fit(normal, y).fitted)


@pytest.mark.parametrize("name", CASES)
def test_a_module_that_holds_a_metric_moves_and_measures(name):
    build, arguments, expected = CASES[name]
    metric = nn.ModuleList([build()]).to(DEVICE)[0]
    for rows in torch.arange(101).split(60):
        metric(*map(placed, arguments(rows)))
    assert_delivered(metric.compute(), expected)


@pytest.mark.parametrize("loss", [losses.NegativeBinomialNLLLoss(), losses.ZeroInflatedPoissonNLLLoss()])
def test_a_loss_that_sums_in_float64(loss):
    outputs, y = torch.randn(9, 2), torch.arange(9.0)[:, None]
    assert_delivered(loss(placed(outputs), placed(y)), loss(outputs, y))


class Network(LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(1, 1)

    def forward(self, x):
        return Normal(self.layer(x), 1.0 + 0 * x)


@torch.no_grad()
def test_the_callbacks():
    def answers(module):
        found = CoverageMonitor(calibration.CQR(), batches).measure(None, module)
        found |= VarianceCollapse(batches).measure(None, module)
        return found | {
            "q_hat": ConformalCalibration(calibration.CQR(), batches).calibrate(module).q_hat.item()
        }

    batches, module = [tuple(torch.randn(2, 40, 1))], Network()
    expected = answers(module)
    assert answers(module.to(DEVICE)) == pytest.approx(expected)


def test_the_scaler_and_the_point_masses_stay_exact_on_the_cpu():
    y = 1e9 + torch.randn(200, 1, dtype=torch.float64).clamp(min=0)
    scaler, z = TargetScaler(1), torch.randn(5, 1)
    scaler.fit(y)
    masses = PointMasses.fit(y, [y.min()[None]], scaler)
    expected = Point(z, z.exp()).transformed(scaler)
    nn.ModuleList([scaler, masses]).to(DEVICE)
    found = Point(placed(z), placed(z.exp())).transformed(scaler)
    assert found.value.equal(expected.value) and found.scale.equal(expected.scale)
    assert masses.tied(y).equal(y == 1e9)
