"""Every loss computes in at least float32, and rounds no target."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from tests.losses.test_conformance import CLASSES, bare
from torchregress import losses
from torchregress.losses import Objective
from torchregress.losses.point import PointLoss


@pytest.mark.parametrize("cls", CLASSES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("autocast", [False, True])
def test_half_precision_outputs_give_the_float32_loss(cls, dtype, autocast):
    call, y_pred, y = bare(cls)
    # No half-precision type holds these targets.
    y = y + 2049 if cls.support.is_discrete else y
    half = y_pred.to(dtype).requires_grad_()
    single = half.detach().float().requires_grad_()
    with torch.autocast("cpu", dtype, enabled=autocast):
        found = call(half, y)
    expected = call(single, y)
    assert_close(found, expected, rtol=0, atol=0)
    assert_close(torch.autograd.grad(found, half)[0], torch.autograd.grad(expected, single)[0].to(dtype))


@pytest.mark.parametrize(
    "cls", [each for each in CLASSES if issubclass(each, PointLoss | losses.TweedieLoss)]
)
def test_a_float64_target_is_not_rounded(cls):
    call, y_pred, y = bare(cls)
    y = y.double() + 1e-9
    found = call(y_pred.requires_grad_(), y)
    found.backward()
    assert found.dtype == torch.float64
    assert_close(found, call(y_pred.double(), y), rtol=1e-5, atol=1e-6)


def test_a_pair_of_outputs_and_weights_are_promoted():
    mean, log_variance, weights = torch.rand(3, 300).bfloat16()
    loss, y = losses.GaussianNLLLoss(), 300 + torch.rand(300)
    expected = loss((mean.float(), log_variance.float()), y, weights=weights.float())
    assert loss((mean, log_variance), y, weights=weights) == expected


def test_casting_a_module_to_half_precision_spares_its_loss():
    module = nn.ModuleList([nn.Linear(3, 4), losses.SLSLoss(2, 4, hidden_dim=8)]).to(torch.bfloat16)
    assert {each.dtype for each in module[1].parameters()} == {torch.float32}
    assert module[1](module[0](torch.randn(5, 3).bfloat16()), torch.randn(5, 2)).isfinite()
    assert {each.dtype for each in module.double().parameters()} == {torch.float64}


def test_a_noisy_input_loss_runs_a_half_precision_model():
    model, (x, y) = nn.Linear(1, 1), torch.randn(2, 50, 1)
    loss = losses.FunctionalEIVLoss(model, 0.3, 0.5)
    expected = loss(x, y)
    model.bfloat16()
    assert_close(loss(x.bfloat16(), y), expected, rtol=0.02, atol=0)


@pytest.mark.parametrize("loss", [losses.MultiQuantileLoss([0.2, 0.5, 0.8]), losses.SIMEXLoss()])
def test_only_the_first_step_copies_from_the_host(loss, monkeypatch):
    network = nn.Linear(2, 3, device="meta")
    batch = {
        name: torch.ones(5, width, device="meta") for name, width in (("x", 2), ("x_error", 2), ("y", 1))
    }

    objective = Objective.of(loss)

    def value():
        return objective.training_loss(objective.outputs(lambda x: network(x)[None], batch), batch)

    with torch.inference_mode():
        value()
    for owner, name in ((torch, "tensor"), (torch, "randn"), (torch.Tensor, "new_tensor")):
        monkeypatch.setattr(owner, name, lambda *_, **__: pytest.fail("A step made a tensor on the host."))
    value().sum().backward()
    assert network.weight.grad.shape == (3, 2)
