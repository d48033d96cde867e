"""Every registered loss passes `check_loss`, and some stricter rules. A new one is found by itself."""

import inspect

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.distributions import constraints
from torch.testing import assert_close

from torchregress import losses
from torchregress._utils.errors import InputError
from torchregress._utils.registry import registered
from torchregress.losses import Loss, Objective, check_loss
from torchregress.losses.flow import NetworkLoss
from torchregress.losses.imbalanced import RarityLoss
from torchregress.losses.measurement_error import NoisyInputLoss

CLASSES = [cls for _, cls in sorted(registered(Loss).items()) if cls.__module__.startswith("torchregress.")]
# Those that a plain loop can pair with any network of the right width.
METHODS = [
    cls
    for cls in CLASSES
    if not issubclass(cls, NetworkLoss | losses.SLSLoss | losses.MultivariateGaussianLoss)
]
every_loss = pytest.mark.parametrize("cls", CLASSES)
every_method = pytest.mark.parametrize(
    "cls", [c for c in CLASSES if c is not losses.MultivariateGaussianLoss]
)


def build(cls, d, **options):
    known = {
        "d": d,
        "n_features": d,
        "n_components": 2,
        "context_dim": 4,
        "hidden_dim": 8,
        "hidden_features": 8,
    }
    known |= {"quantiles": [0.1, 0.5, 0.9], "expectiles": [0.1, 0.5, 0.9]}
    accepted = inspect.signature(cls).parameters
    loss = cls(**{name: value for name, value in known.items() if name in accepted} | options)
    # A new flow or frontier ignores its context, which would leave its gradients untested.
    with torch.no_grad():
        for parameter in loss.parameters():
            parameter += 0.05 * torch.randn_like(parameter)
    return loss


def targets(loss, log_mean):
    if loss.support.is_discrete:
        return torch.poisson(log_mean.exp())
    noisy = log_mean + 0.3 * torch.randn_like(log_mean)
    return noisy if loss.support is constraints.real else noisy.exp()


def bare(cls, n=6, d=2, reduction="mean"):
    """A call that takes (y_pred, y, mask=, weights=), with a prediction and a target that suit it."""
    torch.manual_seed(0)
    model = {"model": nn.Linear(3, d)} if issubclass(cls, NoisyInputLoss) else {}
    loss = build(cls, d, reduction=reduction, **model).eval()
    example = loss.example_call(targets(loss, torch.ones(n, d)))
    if isinstance(loss, RarityLoss):
        loss.fit(example.target)
    return (lambda *pair, **rest: loss(*pair, **example.extras, **rest)), example.y_pred, example.target


def test_every_exported_loss_is_registered():
    exported = [getattr(losses, name) for name in losses.__all__]
    kinds = {each for each in exported if isinstance(each, type) and issubclass(each, Loss)}
    assert kinds - set(CLASSES) == {Loss, losses.Likelihood}


@every_loss
@pytest.mark.parametrize("d", [1, 2])
def test_it_passes_check_loss(cls, d):
    check_loss(build(cls, d), d, train=cls is not losses.MultivariateGaussianLoss)


@pytest.mark.parametrize("cls", [cls for cls in CLASSES if issubclass(cls, NoisyInputLoss)])
def test_a_loss_that_holds_its_model_passes_check_loss(cls):
    check_loss(cls(nn.Linear(3, 2), 0.3, 0.5), 2, train=False)


@pytest.mark.parametrize("cls", [cls for cls in CLASSES if issubclass(cls, NetworkLoss)])
def test_a_loss_with_a_network_for_each_member_passes_check_loss(cls):
    check_loss(build(cls, 1, members=3))


@given(st.sampled_from(METHODS), st.lists(st.integers(0, 3), min_size=6, max_size=6).filter(any))
def test_the_mean_is_weighted_by_any_whole_weights(cls, counts):
    (call, y_pred, y), weights = bare(cls), torch.tensor(counts) / 7
    rows = bare(cls, reduction="none")[0](y_pred, y).reshape(6, -1).mean(1)
    assert_close(call(y_pred, y, weights=weights), rows @ weights / weights.sum())


@every_loss
@pytest.mark.parametrize("n", [2, 5])
def test_a_flat_target_never_broadcasts_against_a_column(cls, n):
    call, y_pred, y = bare(cls, n, 1)
    if issubclass(cls, losses.MultiQuantileLoss):
        assert_close(call(y_pred, y[:, 0]), call(y_pred, y))
    else:
        with pytest.raises(InputError):
            call(y_pred, y[:, 0])


@every_loss
def test_bad_calls_are_refused(cls):
    call, y_pred, y = bare(cls)
    for weights in (-torch.ones(6), torch.ones(5), torch.full((6,), torch.nan)):
        with pytest.raises(InputError, match="Weights"):
            call(y_pred, y, weights=weights)
    for mask in (torch.ones(6, 1, dtype=torch.bool), torch.ones(6, 2)):
        with pytest.raises(InputError, match="mask"):
            call(y_pred, y, mask=mask)
    with pytest.raises(InputError):
        call(y_pred, y[:1])
    with pytest.raises(InputError, match="reduction"):
        bare(cls, reduction="average")
    if cls.support is not constraints.real:
        with pytest.raises(InputError, match="needs targets"):
            call(y_pred, y - 100)


@every_loss
def test_extreme_outputs_keep_values_and_gradients_finite(cls):
    call, y_pred, y = bare(cls, n=64)
    y_pred = (100 * y_pred.sign()).requires_grad_()
    value = call(y_pred, y)
    assert value.isfinite()
    assert torch.autograd.grad(value, y_pred)[0].isfinite().all()


@every_loss
def test_a_nan_output_is_not_hidden(cls):
    call, y_pred, y = bare(cls)
    assert call(y_pred.index_fill(0, torch.tensor(0), torch.nan), y).isnan()


@every_method
def test_a_constant_target_and_feature_give_a_finite_fit_without_random_draws(cls, fit):
    loss, x, ones = build(cls, 1), torch.randn(60, 3) * torch.tensor([1, 0, 1]), torch.ones(60, 1)
    roles = {"propensity": ones[:, 0] / 2, "x_error": 0.2 * torch.rand(60, 3)}
    batch = {"x": x, "y": ones} | {role: roles[role] for role in loss.roles & roles.keys()}
    state = torch.get_rng_state()
    outputs = fit(loss, batch, iterations=3).outputs
    assert torch.equal(state, torch.get_rng_state())
    with torch.inference_mode():
        prediction = loss.predict(outputs[:, :4])
        assert (
            (prediction.log_prob(ones[:4]) if loss.predicts == "distribution" else prediction.point())
            .isfinite()
            .all()
        )


@every_method
def test_a_head_acts_on_the_prediction(cls):
    loss, x = build(cls, 1), torch.randn(60, 3)
    batch = {
        "x": x,
        "y": targets(loss, x[:, :1]),
        "propensity": torch.rand(60),
        "x_error": torch.full_like(x, 0.1),
    }
    objective, network = Objective.of(loss), nn.Linear(3, loss.n_outputs(1))
    objective.start(batch)
    with torch.inference_mode():
        plain, moved = (
            objective.outputs(lambda x: network(x).view(1, -1, network.out_features), batch, head)
            for head in (None, lambda outputs: outputs + 1)
        )
    assert_close(moved[..., 0], plain[..., 0] + 1)
