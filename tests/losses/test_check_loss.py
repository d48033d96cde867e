"""`check_loss` accepts sound losses and names the fault of broken ones, and `as_loss` wraps torch's own."""

import re

import pytest
import torch
from torch import nn
from torch.distributions import Laplace
from torch.testing import assert_close

from torchregress._utils.errors import InputError
from torchregress.losses import Likelihood, Loss, MSELoss, Objective, as_loss, check_loss
from torchregress.losses.base import parts
from torchregress.predictions import Point


class LaplaceLoss(Likelihood):
    def n_outputs(self, d):
        return 2 * d

    def distribution(self, outputs):
        location, log_scale = parts(outputs)
        return Laplace(location, log_scale.clamp(-12, 12).exp(), validate_args=False)


def variant(base=MSELoss, objective=None, **members):
    if objective:
        members["objective_type"] = type("Steps", (Objective,), objective)
    return type("Broken", (base,), members)()


def pointwise(function):
    return variant(pointwise=lambda self, y_pred, y: function(y_pred, y))


def ignoring_weights(self, y_pred, y, mask=None, weights=None):
    return MSELoss.forward(self, y_pred, y, mask)


def masking_late(self, y_pred, y, mask=None, weights=None):
    return self.reduce(self.pointwise(y_pred, y), mask, weights)


def never_summing(self, y_pred, y, mask=None, weights=None):
    how = self.reduction.replace("sum", "mean")
    return self.reduce(self.pointwise(y_pred, self.admit(y, mask)), mask, weights, how)


def accumulating(self, outputs, batch):
    self.loss.typical_error = self.loss.typical_error * batch["y"].std(0)


def setting_an_attribute(self, outputs, batch):
    self.loss.spread = batch["y"].std(0)


def dividing_by_the_spread(self, batch):
    return Objective.start(self, batch)[0] / batch["x"].std(0)[:, None], batch["y"].mean(0)


BROKEN = [
    ("declarations", variant(predicts="density")),
    ("declarations", variant(start=lambda self, batch: None)),
    ("shapes", pointwise(lambda y_pred, y: (y_pred - y).square().mean())),
    ("shapes", pointwise(lambda y_pred, y: (y_pred - y).square() / y.abs().mean())),
    ("reductions", variant(forward=never_summing)),
    ("masks", variant(forward=masking_late)),
    ("weights", variant(forward=ignoring_weights)),
    ("finite_gradients", pointwise(lambda y_pred, y: (y_pred - y).square().sqrt())),
    ("gradients", pointwise(lambda y_pred, y: (y_pred - y) * (y_pred - y).detach())),
    ("half_precision", variant(__call__=nn.Module.__call__, penalty=lambda _, a, b: (a - b.to(a)).square())),
    ("minimum", pointwise(lambda y_pred, y: -(y_pred - y).square())),
    ("minimum", nn.PoissonNLLLoss()),
    ("start", variant(objective={"start": dividing_by_the_spread})),
    ("start", variant(objective={"start": lambda self, batch: (torch.zeros(2), torch.zeros(2))})),
    ("inputs", variant(objective={"outputs": lambda self, network, batch: network(batch["x"].float())})),
    ("training", pointwise(lambda y_pred, y: (y_pred[:, :2] - y).square())),
    ("training", variant(objective={"training_loss": lambda self, outputs, batch: 0 * outputs.sum(-1)})),
    ("finish", variant(objective={"finish": accumulating})),
    ("prediction", variant(predicts="quantiles")),
    ("prediction", variant(LaplaceLoss, predicts="point")),
    ("likelihood", variant(LaplaceLoss, pointwise=lambda self, a, y: (a[..., :2] - y).abs())),
    (
        "state_dict",
        variant(
            objective={"finish": setting_an_attribute},
            spread=1.0,
            predict=lambda self, outputs: Point(outputs.mean(0), self.spread),
        ),
    ),
]


@pytest.mark.parametrize(("check", "loss"), BROKEN, ids=[check for check, _ in BROKEN])
def test_a_broken_loss_fails_the_check_of_its_fault(check, loss):
    with pytest.raises(AssertionError, match=rf"(?m)^{check}: "):
        check_loss(loss, d=2)


def test_a_failure_gives_the_fault_alone_and_its_remedy():
    with pytest.raises(AssertionError) as caught:
        check_loss(variant(forward=ignoring_weights))
    assert re.findall(r"\n\n(\w+): ", str(caught.value)) == ["weights"]
    assert re.search(r"was expected.*self\.reduce\(values, mask, weights\)", str(caught.value), re.DOTALL)


@pytest.mark.parametrize("d", [1, 4])
@pytest.mark.parametrize("loss", [LaplaceLoss(), nn.SmoothL1Loss(), nn.L1Loss(), nn.MSELoss(reduction="sum")])
def test_a_sound_loss_passes(loss, d):
    check_loss(loss, d)


def test_checking_changes_neither_the_loss_nor_the_generator():
    loss, state = MSELoss("sum"), torch.get_rng_state()
    with torch.no_grad():
        check_loss(loss, d=3)
    assert loss.training and loss.reduction == "sum" and loss.typical_error.tolist() == [1]
    assert torch.equal(state, torch.get_rng_state())


def test_as_loss_agrees_with_the_module_and_leaves_it_alone():
    module, (y_pred, y) = nn.SmoothL1Loss(beta=0.3), torch.randn(2, 9, 2)
    loss = as_loss(module)
    assert (
        isinstance(loss, Loss) and as_loss(loss) is loss and loss.robust and not as_loss(nn.MSELoss()).robust
    )
    assert_close(loss(y_pred, y), module(y_pred, y))
    assert_close(loss(y_pred[:, 0], y[:, 0]), module(y_pred[:, 0], y[:, 0]))
    assert_close(as_loss(nn.L1Loss(reduction="sum"))(y_pred, y), (y_pred - y).abs().sum())


def test_as_loss_gives_a_loss_of_rows_each_member_in_turn():
    class Distance(nn.Module):
        def __init__(self):
            super().__init__()
            self.scales = nn.Parameter(torch.tensor([1.0, 2.0, 3.0]))

        def forward(self, y_pred, y):
            return (self.scales * (y_pred - y)).norm(dim=1)

    module, outputs, y = Distance(), torch.randn(2, 5, 3), torch.randn(5, 3)
    found = Objective.of(as_loss(module)).training_loss(outputs, {"y": y})
    assert_close(found, torch.stack([module(member, y) for member in outputs]))
    found.sum().backward()
    assert module.scales.grad.all()


class Averaged(nn.Module):
    def forward(self, y_pred, y):
        return (y_pred - y).abs().mean()


@pytest.mark.parametrize(
    ("module", "message"),
    [
        (Averaged(), "one value for each entry or row"),
        (nn.GaussianNLLLoss(), "Likelihood"),
        (nn.L1Loss, "instance"),
    ],
)
def test_as_loss_refuses_what_it_cannot_wrap(module, message):
    with pytest.raises(InputError, match=message):
        as_loss(module)
