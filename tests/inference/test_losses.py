import math
import subprocess
import sys

import pytest
import scipy.stats
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.distributions import Independent, Normal

from torchregress._utils.errors import InputError
from torchregress.losses import (
    ContrastiveFlowLoss,
    NeuralRatioLoss,
    NormalizingFlowLoss,
    Objective,
    build_ratio_classifier,
    create_flow_model,
)


def shifted_normal(context):
    return Independent(Normal(context, 1.0), 1)


def shaken(loss):
    """A loss whose flow is far from the identity that it starts as."""
    with torch.no_grad():
        for parameter in loss.parameters():
            parameter += 0.06 * torch.randn_like(parameter)
    return loss


def flow_law(d, flow_type="nsf", n=3):
    loss = shaken(NormalizingFlowLoss(d=d, members=2, flow_type=flow_type, n_transforms=2))
    return loss.predict(0.3 * torch.randn(2, n, loss.n_outputs(d)))


def started(loss, d, n=2000):
    """The outputs of the closed-form start, where y ~ N(0, I) and x ~ N(y, I / 4)."""
    y = torch.randn(n, d)
    batch = {"x": y + 0.5 * torch.randn(n, d), "y": y}
    slopes, intercepts = Objective.of(loss).start(batch)
    outputs = intercepts.repeat(2, n, 1)
    outputs[..., :d] += batch["x"] @ slopes
    Objective.of(loss).finish(outputs, batch)
    return outputs, batch


def test_making_a_flow_leaves_argument_validation_on():
    program = (
        "import sys, torch; from torchregress.losses import create_flow_model; "
        "assert 'zuko' not in sys.modules; create_flow_model(2); torch.distributions.Normal(0.0, -1.0)"
    )
    assert (
        "ValueError" in subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stderr
    )


def test_flow_loss_masks_and_weights_whole_rows():
    context, target, weights = torch.randn(4, 2, requires_grad=True), torch.randn(4, 2), torch.rand(4)
    each = -scipy.stats.norm.logpdf(target, context.detach()).sum(1)
    mask = torch.tensor([True, True, False, True])[:, None].repeat(1, 2)
    target[2] = math.nan
    loss = NormalizingFlowLoss(shifted_normal)
    value = loss(context, target, mask=mask, weights=weights)
    kept = [0, 1, 3]
    assert value.item() == pytest.approx(
        each[kept] @ weights[kept].numpy() / weights[kept].sum().item(), rel=1e-5
    )
    assert torch.autograd.grad(value, context)[0].isfinite().all()
    mask[0, 0] = False
    with pytest.raises(InputError, match="row"):
        loss(context, target, mask=mask)


def test_flow_loss_never_broadcasts_rows():
    with pytest.raises(InputError, match="shape"):
        NormalizingFlowLoss(create_flow_model(1, 2))(torch.randn(3, 2), torch.randn(3))


def test_scalar_flow_quantiles_match_its_draws():
    loss, context = shaken(NormalizingFlowLoss(create_flow_model(1, 2))), torch.randn(2, 2)
    quantiles = loss.quantile(context, [0.1, 0.7]).transpose(0, 1)
    levels = torch.tensor([0.1, 0.7])[:, None, None].expand(2, 2, 1)
    torch.testing.assert_close(loss.cdf(context, quantiles), levels, atol=1e-4, rtol=0)
    below = (loss.sample(context, 10_000)[:, None] < quantiles).float().mean(0)
    torch.testing.assert_close(below, levels, atol=0.02, rtol=0)


@pytest.mark.parametrize(
    ("d", "flow_type"), [(1, "coupling"), (2, "coupling"), (2, "nsf"), (2, "maf"), (2, "realnvp")]
)
def test_flow_law_agrees_with_quadrature(d, flow_type):
    law, axis = flow_law(d, flow_type, n=2), torch.linspace(-12, 12, 2000 if d == 1 else 130)
    grid = torch.cartesian_prod(*[axis] * d).view(-1, 1, d)
    mass = law.log_prob(grid.double()).exp()[..., None] * (axis[1] - axis[0]) ** d
    mean = (mass * grid).sum(0)
    torch.testing.assert_close(mass.sum(0), torch.ones(2, 1), atol=0.01, rtol=0)
    torch.testing.assert_close(law.mean, mean, atol=0.03, rtol=0)
    torch.testing.assert_close(law.variance, (mass * (grid - mean).square()).sum(0), atol=0, rtol=0.05)
    draws, quantile = law.sample((4000,)), law.icdf(torch.tensor(0.3))
    torch.testing.assert_close(draws.mean(0), mean, atol=0.1, rtol=0)
    torch.testing.assert_close((draws < quantile).float().mean(0), torch.full((2, d), 0.3), atol=0.03, rtol=0)
    torch.testing.assert_close(law.cdf(quantile), torch.full((2, d), 0.3), atol=0.002, rtol=0)


def test_flow_law_of_a_row_ignores_its_batch_and_the_generator():
    law, state = flow_law(6), torch.get_rng_state()
    torch.testing.assert_close(law[torch.tensor([2])].points(50), law.points(50)[:, 2:], atol=1e-4, rtol=1e-4)
    assert torch.equal(state, torch.get_rng_state())


@given(n=st.integers(1, 4), k=st.integers(1, 4), temperature=st.floats(0.2, 3), margin=st.floats(0, 2))
def test_contrastive_loss_is_a_cross_entropy(n, k, temperature, margin):
    context, target, negatives = torch.randn(n, 2), torch.randn(n, 2), torch.randn(n, k, 2)
    log_probs = shifted_normal(torch.cat([context[:, None], negatives], 1)).log_prob(target[:, None])
    logits = (log_probs - margin * torch.eye(k + 1)[0]) / temperature
    loss = ContrastiveFlowLoss(shifted_normal, temperature=temperature, margin=margin)
    expected = torch.nn.functional.cross_entropy(logits, torch.zeros(n).long())
    torch.testing.assert_close(loss(context, target, negative_context=negatives), expected)
    ratios = loss.log_likelihood_ratio(context, target, negatives)
    torch.testing.assert_close(ratios, log_probs[:, :1] - log_probs[:, 1:])


@given(n=st.integers(1, 4), k=st.integers(1, 4), binary=st.booleans(), swap=st.booleans())
def test_ratio_loss_matches_torch_losses(n, k, binary, swap):
    classifier, functional = build_ratio_classifier(2, 3), torch.nn.functional
    theta, x, negatives, other = torch.randn(n, 2), torch.randn(n, 3), torch.randn(n, k, 2), torch.randn(n, 3)
    true = classifier(torch.cat([theta, x], 1))
    false = classifier(torch.cat([negatives, (other if swap else x)[:, None].expand(-1, k, -1)], 2))[..., 0]
    if binary:
        bce = functional.binary_cross_entropy_with_logits
        expected = bce(true, torch.ones_like(true)) + bce(false, torch.zeros_like(false))
    else:
        expected = functional.cross_entropy(torch.cat([true, false], 1), torch.zeros(n).long())
    loss = NeuralRatioLoss(classifier, criterion="bce" if binary else "multiclass")
    torch.testing.assert_close(loss(theta, x, negatives, other if swap else None), expected)


@pytest.mark.parametrize("kind", ["contrastive", "ratio"])
def test_ambiguous_negatives_are_refused(kind):
    loss = (
        ContrastiveFlowLoss(shifted_normal)
        if kind == "contrastive"
        else NeuralRatioLoss(torch.nn.Linear(4, 1))
    )
    context, target, bank = torch.randn(3, 3, 2)

    def value(negatives, **flag):
        return loss(context, target, negative_context=negatives, **flag)

    with pytest.raises(InputError, match="n_negatives"):
        value(bank)
    with pytest.raises(InputError, match="do not fit"):
        value(torch.randn(2, 4, 2))
    assert value(bank, shared_negative_context=True) == value(bank.expand(3, 3, 2))
    assert value(bank, shared_negative_context=False) == value(bank[:, None])
    assert value(bank[:2]) == value(bank[None, :2])


@pytest.mark.parametrize("settings", [{"temperature": 0}, {"margin": -1}, {"n_negatives": 0}])
def test_contrastive_settings_are_checked(settings):
    with pytest.raises(InputError):
        ContrastiveFlowLoss(shifted_normal, **settings)


def test_a_method_refuses_a_margin():
    with pytest.raises(InputError, match="margin=0"):
        started(ContrastiveFlowLoss(d=1, margin=0.2), d=1)


@pytest.mark.parametrize(
    "make", [NeuralRatioLoss, lambda **sizes: ContrastiveFlowLoss(temperature=0.5, **sizes)]
)
def test_ratio_law_starts_at_the_gaussian_posterior(make):
    loss = make(d=1, members=2)
    outputs, batch = started(loss, d=1)
    law, x = loss.predict(outputs[:, :4]), batch["x"][:4]
    grid = torch.linspace(-6, 6, 300)[:, None, None]
    torch.testing.assert_close(law.log_prob(grid).exp().sum(0) * 12 / 299, torch.ones(4), atol=0.02, rtol=0)
    torch.testing.assert_close(law.mean, 0.8 * x, atol=0.08, rtol=0)
    torch.testing.assert_close(law.variance, torch.full((4, 1), 0.2), atol=0.04, rtol=0)
    torch.testing.assert_close(law.sample((300,)).mean(0), 0.8 * x, atol=0.15, rtol=0)
    torch.testing.assert_close(loss.predict(outputs[:, 3:4]).log_prob(x[3:]), law.log_prob(x)[3:])


@pytest.mark.parametrize("kind", [NormalizingFlowLoss, NeuralRatioLoss, ContrastiveFlowLoss])
def test_members_share_no_parameters(kind):
    loss = shaken(kind(d=2, members=2))
    outputs, batch = started(loss, d=2, n=50)
    Objective.of(loss).training_loss(outputs, batch)[0].sum().backward()
    for parameter in loss.parameters():
        assert parameter.grad[0].any() and not parameter.grad[1].any()


def test_a_flow_law_is_the_mixture_of_its_members():
    loss = shaken(NormalizingFlowLoss(d=2, members=3))
    outputs, y = 0.3 * torch.randn(3, 4, loss.n_outputs(2)), torch.randn(4, 2)
    each = torch.stack([member.log_prob(y) for member in loss.predict_members(outputs)])
    torch.testing.assert_close(each.exp().mean(0).log(), loss.predict(outputs).log_prob(y))
