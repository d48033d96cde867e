"""The laws that every loss obeys. A new loss is found by itself, and needs a row below only for arguments."""

import io

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.distributions import constraints
from torch.testing import assert_close

from torchregress import losses
from torchregress._utils.errors import InputError
from torchregress._utils.registry import registered
from torchregress.distributions.law import Law
from torchregress.losses import Likelihood, Loss, Objective
from torchregress.losses.noisy_inputs import NoisyInputLoss
from torchregress.predictions import Point

LEVELS = [0.1, 0.5, 0.9]
ARGUMENTS = {
    "MultiQuantileLoss": lambda d: [LEVELS],
    "MultiExpectileLoss": lambda d: [LEVELS],
    "QuantileCrossoverLoss": lambda d: [LEVELS],
    "ExpectileCrossoverLoss": lambda d: [LEVELS],
    "MixtureDensityLoss": lambda d: [2, d],
    "AnchoredMixtureLoss": lambda d: [d],
}
TESTED_APART = ("sls", "flow", "contrastive", "ratio")
CLASSES = [
    cls
    for name, cls in sorted(registered(Loss).items())
    if cls.__module__.startswith("torchregress.losses.")
    and not cls.__module__.split(".")[2].startswith(TESTED_APART)
    and cls is not Likelihood
    and (name in losses.__all__ or not cls.__subclasses__())
]
METHODS = [cls for cls in CLASSES if cls is not losses.MultivariateGaussianLoss]
every_loss = pytest.mark.parametrize("cls", CLASSES)
every_method = pytest.mark.parametrize("cls", METHODS)


def build(cls, d, **options):
    return cls(*ARGUMENTS.get(cls.__name__, lambda d: [])(d), **options)


def targets(loss, log_mean):
    if loss.support.is_discrete:
        return torch.poisson(log_mean.exp())
    noisy = log_mean + 0.3 * torch.randn_like(log_mean)
    return noisy if loss.support is constraints.real else noisy.exp()


def bare(cls, n=6, d=2, reduction="mean"):
    """A call that takes (y_pred, y, mask=, weights=), with a prediction and a target that suit it."""
    torch.manual_seed(0)
    if issubclass(cls, NoisyInputLoss):
        return cls(torch.nn.Linear(3, d), 0.3, 0.5, reduction=reduction), torch.randn(n, 3), torch.randn(n, d)
    call = loss = build(cls, d, reduction=reduction)
    y_pred, y = torch.randn(n, loss.n_outputs(d)), targets(loss, torch.ones(n, d))
    if isinstance(loss, losses.LDSLoss | losses.DensityWeightedLoss):
        Objective.of(loss).start({"x": torch.randn(n, 1), "y": y})
    if cls is losses.SIMEXLoss:
        y_pred = y_pred[:, :d].contiguous()
    if cls is losses.MultivariateGaussianLoss:
        call = lambda y_pred, y, **rest: loss(y_pred, y, torch.eye(d) + 0.5, **rest)  # noqa: E731
    if cls is losses.PropensityWeightedLoss:
        call = lambda y_pred, y, **rest: loss(y_pred, y, torch.full((len(y),), 0.5), **rest)  # noqa: E731
    return call, y_pred, y


def rows(loss, n=60, d=2):
    x = torch.randn(n, 3)
    y = targets(loss, 1 + 0.3 * x[:, :d])
    batch = {"x": x, "y": y, "weight": torch.rand(n) + 0.5}
    roles = {
        "exposure": torch.rand(n) + 0.5,
        "propensity": torch.rand(n),
        "x_error": 0.2 * torch.rand(n, 3),
        "y_error": 0.2 + 0.1 * torch.rand(n, d),
        "lower": y.masked_fill(torch.rand(n, d) < 0.1, -torch.inf),
        "upper": y.masked_fill(torch.rand(n, d) < 0.2, torch.inf),
    }
    return batch | {role: roles[role] for role in loss.roles}


@every_loss
@pytest.mark.parametrize(("n", "d"), [(6, 2), (1, 1), (2, 2), (3, 1), (3, 3)])
def test_reductions_agree_and_rows_are_independent(cls, n, d):
    call, y_pred, y = bare(cls, n, d, "none")
    each = call(y_pred, y)
    assert each.shape in ((n, d), (n,))
    assert_close(bare(cls, n, d, "mean")[0](y_pred, y), each.mean())
    assert_close(bare(cls, n, d, "sum")[0](y_pred, y), each.sum())
    assert_close(torch.cat([call(y_pred[[i]], y[[i]]) for i in range(n)]), each)


@every_loss
def test_masked_targets_reach_neither_values_nor_gradients(cls):
    call, y_pred, y = bare(cls)
    keep = torch.tensor([True, False, True, True, False, True])
    mask, y_pred = keep[:, None].expand_as(y), y_pred.requires_grad_()
    masked, dropped = call(y_pred, y.where(mask, torch.nan), mask=mask), call(y_pred[keep], y[keep])
    assert_close(masked, dropped)
    assert_close(torch.autograd.grad(masked, y_pred), torch.autograd.grad(dropped, y_pred))
    assert call(y_pred, y, mask=torch.zeros_like(mask)) == 0
    assert not bare(cls, reduction="none")[0](y_pred, y, mask=mask)[~keep].any()


@given(st.sampled_from(CLASSES), st.lists(st.integers(0, 3), min_size=6, max_size=6).filter(any))
def test_whole_weights_repeat_rows(cls, counts):
    call, y_pred, y = bare(cls)
    repeated = torch.arange(6).repeat_interleave(torch.tensor(counts))
    assert_close(call(y_pred, y, weights=torch.tensor(counts) / 7), call(y_pred[repeated], y[repeated]))


@every_loss
def test_weights_are_for_rows_even_when_as_many_as_the_targets(cls):
    call, y_pred, y = bare(cls, n=2, d=2)
    assert_close(call(y_pred, y, weights=torch.tensor([3.0, 0.0])), call(y_pred[:1], y[:1]))


@every_loss
@pytest.mark.parametrize("n", [1, 2, 3, 5])
def test_a_flat_target_is_right_or_refused(cls, n):
    call, y_pred, y = bare(cls, n, 1)
    for pair in ((y_pred, y[:, 0]), (y_pred.squeeze(1), y)):
        try:
            value = call(*pair)
        except InputError:
            continue
        assert_close(value, call(y_pred, y))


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
def test_gradients_match_finite_differences(cls):
    if cls is losses.BetaNLLLoss:
        pytest.skip("Its factor has no gradient by design.")
    call, y_pred, y = bare(cls, n=2)
    call = call.double() if isinstance(call, Loss) else call
    assert torch.autograd.gradcheck(call, (y_pred.double().requires_grad_(), y.double()), fast_mode=True)


def summary(prediction):
    if isinstance(prediction, Law):
        return prediction.log_prob(torch.ones(prediction.event_shape).expand(*prediction.batch_shape, -1))
    return (prediction.value if isinstance(prediction, Point) else prediction.values) * prediction.scale


@every_method
@pytest.mark.parametrize("d", [1, 2])
def test_a_method_fits_predicts_and_reloads(cls, d, fit):
    loss = build(cls, d)
    batch, state = rows(loss, d=d), torch.get_rng_state()
    fitted = fit(loss, batch, iterations=3)
    assert torch.equal(state, torch.get_rng_state())
    assert fitted.slopes.shape == (3, loss.n_locations(d))
    assert fitted.intercepts.shape == (loss.n_outputs(d),)
    assert fitted.gain >= 0

    def members(x):
        return fitted.network(x) + torch.tensor([0.0, 0.1])[:, None, None]

    file, fresh = io.BytesIO(), build(cls, d)
    torch.save(loss.state_dict(), file)
    fresh.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    new = {name: batch[name] for name in ("x", "exposure", "x_error") if name in batch}
    with torch.inference_mode():
        for hook in ("training_loss", "validation_loss"):
            both = getattr(Objective.of(fresh), hook)(Objective.of(fresh).outputs(members, batch), batch)
            assert both.shape == (2, 60)
            assert_close(both[:1], getattr(Objective.of(loss), hook)(fitted.outputs, batch))
        predicted = summary(fresh.predict(Objective.of(fresh).outputs(members, new)))
        assert len(predicted) == 60
        assert predicted.isfinite().all()
        assert_close(predicted, summary(loss.predict(Objective.of(loss).outputs(members, new))))


@every_method
def test_a_constant_target_and_feature_give_a_finite_fit(cls, fit):
    loss = build(cls, 1)
    batch = rows(loss, d=1)
    batch["x"][:, 1] = 0
    batch |= {name: torch.ones(60, 1) for name in ("y", "lower", "upper") if name in batch}
    assert summary(loss.predict(fit(loss, batch, iterations=3).outputs)).isfinite().all()


@pytest.mark.parametrize(
    "cls", [cls for cls in METHODS if issubclass(cls, Likelihood) and not issubclass(cls, NoisyInputLoss)]
)
def test_a_likelihood_is_judged_by_its_own_law(cls):
    """A deviance differs from it by a term in y alone."""
    loss = build(cls, 2)
    outputs, y = torch.randn(2, 5, loss.n_outputs(2)), targets(loss, torch.ones(5, 2))
    gap = Objective.of(loss).validation_loss(outputs, {"y": y}) + loss.distribution(outputs).log_prob(y).sum(
        -1
    )
    expected = gap[0] if isinstance(loss, losses.TweedieLoss) else torch.zeros(5)
    assert_close(gap[1], expected, atol=1e-4, rtol=1e-4)
