"""Simulations on any scale, and experiments of many events."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.distributions import Normal

from torchregress._utils.errors import InputError
from torchregress.inference import PosteriorEstimator, Rounds, SetEncoder
from torchregress.inference.powers import PowerTransform

PRIOR = Normal(0.0, 1.0)
LINEAR = {"trainer.max_epochs": 0, "method.members": 1, "method.K": 1}


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def test_each_kind_of_noise_gets_its_own_power():
    z, noise = torch.rand(1500, 1).double(), torch.randn(1500, 1)
    kinds = [1 + 9 * z + 0.1 * noise, torch.poisson(200 * z), (20 * z + noise).exp(), z - 0.5 + noise]
    assert PowerTransform([4]).fit(torch.cat(kinds, 1), z).power.tolist() == [1, 0.5, 0, 1]


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.lists(st.floats(-1e30, 1e30), min_size=2, max_size=20), st.sampled_from([0.0, 0.25, 0.5, 1.0]))
def test_a_transform_is_finite_and_keeps_the_order_of_any_numbers(values, power):
    transform = PowerTransform([])
    transform.power.fill_(power)
    transform.least.fill_(1e-3)
    found = transform(torch.tensor(sorted(values), dtype=torch.float64))
    assert found.isfinite().all() and (found.diff() >= 0).all()


@pytest.mark.parametrize("method", ["npe", "nle"])
def test_data_over_thirty_orders_of_magnitude_give_the_exact_posterior(method):
    theta = PRIOR.sample((2000, 1))
    x = (10 * (theta + 0.1 * torch.randn_like(theta)).double()).exp()
    estimator = PosteriorEstimator(PRIOR, method, random_state=0, options=LINEAR).fit(theta, x)
    posterior = estimator.posterior(torch.tensor([[-25.0], [0.0], [20.0]]).double().exp())
    assert posterior.mean.flatten().tolist() == pytest.approx([-2.475, 0, 1.98], abs=0.03)
    assert posterior.stddev.numpy() == pytest.approx(0.0995, rel=0.1)
    assert estimator.far_outside(torch.tensor([[1e60], [1.0]], dtype=torch.float64)).tolist() == [True, False]


def experiments(theta, counts):
    """Each event has a measurement in large units, and a useless number in small ones."""
    scale = torch.tensor([1e4, 1e-3])
    return [
        scale * (torch.randn(count, 2) + torch.tensor([mean, 0]))
        for mean, count in zip(theta, counts, strict=True)
    ]


@pytest.fixture(scope="module")
def for_sets():
    torch.manual_seed(0)
    theta, counts = PRIOR.sample((1500,)), torch.randint(3, 31, (1500,))
    options = {"trainer.max_epochs": 20, "method.members": 1, "method.K": 1}
    estimator = PosteriorEstimator(PRIOR, embedding=SetEncoder(2), random_state=0, options=options)
    return estimator.fit(theta, experiments(theta, counts))


def test_the_posterior_narrows_with_the_number_of_events_as_it_should(for_sets):
    for count in (5, 25):
        observed = experiments(PRIOR.sample((60,)), 60 * [count])
        posterior, deviation = for_sets.posterior(observed), (count + 1) ** -0.5
        exact = torch.stack(observed)[..., 0].sum(1) / 1e4 / (count + 1)
        assert (posterior.mean[:, 0] - exact).abs().mean() < 0.3 * deviation
        assert posterior.stddev.mean().item() == pytest.approx(deviation, rel=0.2)


def test_order_padding_and_saving_change_nothing(for_sets, tmp_path):
    (events,) = experiments([0.5], [10])
    for_sets.save(tmp_path / "posterior.pt")
    loaded = PosteriorEstimator.load(tmp_path / "posterior.pt")
    padded = torch.cat([torch.full((40, 2), math.nan), events.flip(0)])[None]
    assert loaded.posterior(padded).mean.item() == pytest.approx(
        for_sets.posterior([events]).mean.item(), abs=1e-4
    )
    assert loaded.far_outside([events, events.repeat(300, 1)]).tolist() == [False, True]


def test_a_set_encoder_trains_on_a_last_batch_of_one():
    encoder, events = SetEncoder(2), torch.randn(1, 9, 2)
    assert torch.equal(encoder.train()(events), encoder.eval()(events))


def test_bad_experiments_are_named(for_sets):
    half = torch.tensor([[[1.0, math.nan], [1.0, 1.0]]])
    for observed, message in [
        (half, "NaN"),
        (torch.ones(1, 5, 3), r"Give \(n, events, 2\)"),
        ([[]], "no events"),
    ]:
        with pytest.raises(InputError, match=message):
            for_sets.posterior(observed)


def test_rounds_take_experiments_of_any_size(tmp_path):
    estimator = PosteriorEstimator(PRIOR, embedding=SetEncoder(2), random_state=0, options=LINEAR)
    observed = experiments([0.5], [12])
    rounds = Rounds(estimator, observed, 200)
    for count in (10, 14):
        rounds.tell(experiments(rounds.ask()[:, 0], 100 * [count]))
        rounds.save(tmp_path / "rounds.pt")
        rounds = Rounds.load(tmp_path / "rounds.pt")
    assert rounds.x.shape == (200, 14, 2) and not rounds.n_failed
    posterior = rounds.fit().posterior(observed)
    assert posterior.mean.item() == pytest.approx(observed[0][:, 0].sum().item() / 1e4 / 13, abs=0.3)
