import copy
import math

import numpy as np
import pytest
import torch
from scipy import stats
from torch import nn

from torchregress._utils.errors import InputError
from torchregress.calibration import SLSConformal
from torchregress.losses import SLSLoss, UnionFrontier, VolumePreservingFlow

SHAPES = [
    {"d": 1},
    {"d": 1, "K": 2},
    {"d": 2},
    {"d": 2, "K": 3},
    {"d": 3, "mode": "low_rank"},
    {"d": 3, "K": 2, "mode": "low_rank", "rank": 1, "n_transforms": 0},
]


def disturbed(module, size=0.15):
    for parameter in module.parameters():
        parameter.data += size * torch.randn_like(parameter)
    return module


@pytest.fixture(params=SHAPES, ids=str)
def loss(request):
    return disturbed(SLSLoss(context_dim=4, hidden_dim=8, warmup_steps=10, **request.param))


@pytest.mark.parametrize("d", [1, 2, 3, 5])
def test_the_flow_is_invertible_and_preserves_volume(d):
    flow = disturbed(VolumePreservingFlow(d, 3, hidden_dim=8), 0.5).double()
    y, context = torch.randn(d).double(), torch.randn(3).double()
    torch.testing.assert_close(flow.inverse(flow(y, context), context), y)
    assert torch.func.jacrev(flow)(y, context).det().item() == pytest.approx(1)
    assert d == 1 or (flow(y, context) != y).all()


@pytest.mark.parametrize("step", [0, 10, 11, 5000])
def test_with_a_step_the_loss_is_pure(loss, step):
    context, y = torch.randn(64, 4), torch.randn(64, loss.d)
    before, state = copy.deepcopy(loss.state_dict()), torch.get_rng_state()
    assert loss(context, y, step=step).equal(loss(context, y, step=step))
    assert all(value.equal(before[name]) for name, value in loss.state_dict().items())
    assert torch.get_rng_state().equal(state)


def test_the_counter_advances_in_training_only_and_is_saved(loss):
    context, y = torch.randn(8, 4), torch.randn(8, loss.d)
    for step in (1, 2):
        assert loss(context, y).equal(loss(context, y, step=step))
    loss.eval()(context, y)
    assert loss.state_dict()["step"] == 2


def test_gradients_reach_every_parameter_in_both_phases(loss):
    for step in (0, 100):
        loss.zero_grad()
        loss(torch.randn(256, 4), torch.randn(256, loss.d), step=step).backward()
        assert all(p.grad.isfinite().all() and p.grad.any() for p in loss.parameters())


def test_masked_rows_change_nothing(loss):
    context, y, mask = torch.randn(20, 4), torch.randn(20, loss.d), torch.arange(20) < 12
    masked = loss(context, y.where(mask[:, None], torch.nan), mask=mask, step=50)
    torch.testing.assert_close(masked, loss(context[:12], y[:12], step=50))


def test_the_region_is_the_set_that_the_score_describes(loss):
    context = torch.randn(3, 4)
    region, y = loss.region(context), 2 * torch.randn(2000, 3, loss.d)
    score, _ = loss.evaluate_frontier(y, context)
    assert (region.contains(y) == (score <= loss.quantile_net(context)[:, 1])).float().mean() > 0.999
    assert region.contains(region.sample(200)).float().mean() > 0.995

    lower, upper = region.bounds()
    probes = lower + (upper - lower) * (1.2 * torch.rand(60_000, 3, loss.d) - 0.1)
    inside = region.contains(probes)
    assert not (inside & ((probes < lower) | (probes > upper)).any(-1)).any()
    counted = inside.double().mean(0) * (1.2 * (upper - lower)).prod(1)
    np.testing.assert_allclose(region.log_volume().exp(), counted, rtol=0.08)


def test_calibration_covers_whatever_the_frontier(loss):
    conformal = SLSConformal(loss, alpha=0.2).calibrate(torch.randn(4000, 4), 5 * torch.rand(4000, loss.d))
    inside = conformal.predict_region(torch.randn(4000, 4)).contains(5 * torch.rand(4000, loss.d))
    assert inside.float().mean() == pytest.approx(0.8, abs=0.03)


def test_warm_up_is_the_gaussian_likelihood():
    loss = disturbed(SLSLoss(d=3, context_dim=2, n_transforms=0))
    context, y = torch.randn(1, 2), torch.randn(1, 3)
    parts = loss.frontier.components(context)
    centre, factor = (part.detach().squeeze().numpy() for part in parts[1:])
    expected = -stats.multivariate_normal(centre, np.linalg.inv(factor.T @ factor)).logpdf(y)
    value = loss.warmup_objective(loss.frontier.distances(y, context, parts), parts)
    assert value.item() + 1.5 * math.log(2 * math.pi) == pytest.approx(expected, rel=1e-4)


def test_the_window_narrows_along_a_logistic_curve_after_warm_up():
    loss = SLSLoss(d=2, context_dim=1, tau=0.5, warmup_steps=100, k=0.01, t0=700)
    assert loss.levels(0).equal(loss.levels(100))
    np.testing.assert_allclose(loss.levels(800), [0.275, 0.5, 0.725], rtol=1e-6)
    np.testing.assert_allclose(loss.levels(10**6), [0.45, 0.5, 0.55], rtol=1e-6)
    assert SLSLoss(d=2, context_dim=1, tau=0.99).levels(0).max() < 1


def test_a_unions_weights_are_uniform_in_warm_up_and_learned_afterwards():
    loss = disturbed(SLSLoss(d=2, context_dim=4, K=3, warmup_steps=10), 0.3)
    context, y = torch.randn(5, 4), torch.randn(5, 2)
    distances = loss.frontier.distances(y, context, loss.frontier.components(context))
    torch.testing.assert_close(loss.evaluate_frontier(y, context, step=10)[0], 3 * distances.amin(-1))
    torch.testing.assert_close(
        loss.evaluate_frontier(y, context, step=11), loss.evaluate_frontier(y, context)
    )
    assert isinstance(loss.frontier, UnionFrontier)


def trained(loss, draw, steps=700):
    optimizer = torch.optim.Adam(loss.parameters(), 1e-2)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, steps)
    for _ in range(steps):
        optimizer.zero_grad()
        loss(torch.ones(512, 1), draw(512)).backward()
        optimizer.step()
        schedule.step()
    return SLSConformal(loss).calibrate(torch.ones(20_000, 1), draw(20_000))


def test_the_window_finds_the_shortest_interval_of_a_skewed_law():
    """The likelihood would centre the interval on the mean, and be 13% wider."""
    loss = SLSLoss(d=1, context_dim=1, hidden_dim=4, warmup_steps=100, k=0.05, t0=100)
    conformal = trained(loss, lambda n: torch.empty(n, 1).exponential_())
    lower, upper = conformal.predict_interval(torch.ones(1, 1))
    assert (upper - lower).item() == pytest.approx(stats.expon.ppf(0.9), rel=0.05)
    on_grid = conformal.predict_interval_from_grid(torch.ones(1, 1), -2, 5)
    np.testing.assert_allclose(torch.cat(on_grid), torch.cat([lower, upper]), atol=0.02)


def test_a_union_leaves_the_gap_between_two_modes():
    loss = SLSLoss(d=2, context_dim=1, K=2, hidden_dim=4, n_transforms=0, warmup_steps=300, k=0.05, t0=100)
    conformal = trained(loss, lambda n: 0.4 * torch.randn(n, 2) + 3 * torch.randint(2, (n, 1)) - 1.5)
    region = conformal.predict_region(torch.ones(1, 1))
    assert not region.contains(torch.zeros(1, 2))
    assert region.log_volume().exp() == pytest.approx(2 * np.pi * 0.16 * stats.chi2.ppf(0.9, 2), rel=0.06)


def test_the_frontiers_parts_can_be_used_directly():
    network, loss = nn.Linear(10, 64), SLSLoss(d=2, context_dim=64, K=1, mode="full", tau=0.9)
    with torch.no_grad():
        context = network(torch.randn(1, 10))
        score, log_det = loss.frontier(torch.randn(30, 2), context)
        assert (score <= loss.quantile_net(context)[..., 1]).shape == log_det.shape == (30,)
        centre, _ = loss.frontier._get_params(context)
        assert loss.frontier.flow.inverse(torch.randn(1000, 2) + centre, context).shape == (1000, 2)


@pytest.mark.parametrize("bad", [{"tau": 1.0}, {"K": 0}, {"mode": "ful"}, {"error_min": 0.5}])
def test_bad_settings_are_refused(bad):
    with pytest.raises(InputError):
        SLSLoss(d=2, context_dim=3, **bad)


def test_a_flat_target_is_refused_rather_than_broadcast():
    with pytest.raises(InputError, match="shape"):
        SLSLoss(d=1, context_dim=3)(torch.randn(5, 3), torch.randn(5))


def test_the_plain_loop_example_nears_the_smallest_area():
    from examples.sls_plain_loop import main

    result = main()
    assert result["coverage"] == pytest.approx(0.9, abs=0.03)
    assert result["area"] == pytest.approx(2 * np.pi * 0.09 * stats.chi2.ppf(0.9, 2), rel=0.12)
