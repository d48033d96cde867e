import math

import pytest
import torch
from scipy import stats
from torch.distributions import Exponential, MultivariateNormal, Normal

from torchregress._utils.errors import InputError
from torchregress._utils.linalg import log_ball_volume
from torchregress.distributions import Ensemble, GaussianMixture, as_law
from torchregress.distributions.family import Poisson
from torchregress.regions import Box, LevelSet


def holding(law, share):
    return LevelSet(law, law.log_prob(law.sample((2000,))).quantile(1 - share, 0))


@pytest.mark.parametrize("d", [1, 2, 3, 10])
@pytest.mark.parametrize("share", [0.5, 0.9, 1 - 1e-9])
def test_gaussian_level_set_is_its_ellipsoid(d, share):
    root = torch.eye(d) + 0.4 * torch.randn(d, d).tril(-1)
    normal, square = MultivariateNormal(torch.zeros(1, d), scale_tril=root), stats.chi2(d).ppf(share)
    region = LevelSet(as_law(normal), normal.log_prob(torch.zeros(1, d)) - square / 2)
    assert region.log_volume() == pytest.approx(log_ball_volume(d) + d / 2 * math.log(square), abs=0.04)
    reach = torch.stack(region.bounds()).abs() / (math.sqrt(square) * normal.stddev)
    assert reach.min() > 0.9999 and reach.max() < 1.35
    draws = region.sample(2000)
    radii = torch.linalg.solve_triangular(root, draws[:, 0].T, upper=False).square().sum(0) / square
    assert stats.kstest(radii ** (d / 2), "uniform").statistic < 0.05
    assert len(draws.unique(dim=0)) > 1950


@pytest.mark.parametrize("d", [1, 2, 3, 10])
@pytest.mark.parametrize("share", [0.5, 0.9])
def test_mixture_level_set_against_random_draws(d, share, mixture):
    law = mixture(6, 5, d)
    region, y = holding(law, share), law.sample((30_000,))
    inside, (lower, upper) = region.contains(y), region.bounds()
    counted = (inside / law.log_prob(y).exp()).mean(0)
    torch.testing.assert_close(region.log_volume().exp(), counted, rtol=0.08, atol=0)
    assert not (inside & ((y < lower) | (y > upper)).any(-1)).any()
    assert region.contains(region.sample(200)).double().mean() > 0.999


@pytest.mark.parametrize("d", [1, 2])
def test_modes_are_separate_pieces(d):
    centres = torch.tensor([[-5.0, 5.0], [-0.1, 0.1]])[..., None].expand(2, 2, d)
    region = holding(GaussianMixture(torch.zeros(2, 2), centres, torch.eye(d).expand(2, 2, d, d)), 0.9)
    middle, lower, upper = region.pieces()
    assert middle[0, :, 0].sort().values.tolist() == pytest.approx([-5, 5], abs=0.3)
    assert middle[1, :, 0].isnan().tolist() == [False, True]
    draws = region.sample(2000)
    assert ((draws[:, :, None] >= lower) & (draws[:, :, None] <= upper)).all(-1).any(
        -1
    ).double().mean() > 0.995
    assert (draws[:, 0, 0] > 0).double().mean() == pytest.approx(0.5, abs=0.05)


def test_a_narrow_light_mode_lies_within_the_bounds():
    factors = torch.tensor([1, 1e3]).view(1, 2, 1, 1)
    law = GaussianMixture(torch.tensor([[0.0, -7]]), torch.tensor([[[0.0], [20.0]]]), factors)
    assert holding(law, 0.9).bounds()[1] == pytest.approx(20, abs=0.01)


@pytest.mark.parametrize("d", [1, 2])
def test_counts_are_counted(d):
    law = Ensemble(Poisson, torch.tensor([[0.5, 2.0], [3.0, 2.5]])[..., None].expand(2, 2, d))
    region = LevelSet(law, holding(law, 0.8).level - 1e-3)
    grid = torch.cartesian_prod(*[torch.arange(60.0)] * d).view(-1, 1, d)
    inside, (lower, upper) = region.contains(grid), region.bounds()
    torch.testing.assert_close(
        region.log_volume().exp(), inside.sum(0).float(), atol=1e-3, rtol=0.05 * (d - 1)
    )
    assert not (inside & ((grid < lower) | (grid > upper)).any(-1)).any()
    assert region.contains(region.sample(100)).all()


def test_a_level_set_stops_at_the_support():
    region = LevelSet(as_law(Exponential(torch.ones(3))), torch.tensor([-2, -math.inf, 1]))
    lower, upper = region.bounds()
    assert lower[:2, 0].tolist() == [0, 0] and upper[:2, 0].tolist() == pytest.approx([2, math.inf], abs=1e-4)
    assert region.log_volume()[2] == -math.inf
    assert not region.contains(-torch.ones(3)).any()


def test_rows_are_taken_in_blocks():
    largest = []

    def family(loc):
        class Watched(Normal):
            def log_prob(self, value):
                largest.append(value.numel())
                return super().log_prob(value)

        return Watched(loc, 1.0)

    region = LevelSet(Ensemble(family, torch.zeros(1, 100, 2)), torch.full((100,), -4.0))
    region.contains(torch.zeros(2000, 100, 2)), region.log_volume()
    assert max(largest) <= 2**16


def test_box():
    box = Box(torch.tensor([[0.0, 2.0]]), torch.tensor([[2.0, 2.0]]), discrete=True)
    assert box.log_volume().exp() == pytest.approx(3)
    assert box.sample(3000)[:, 0, 0].long().bincount().min() > 900
    with pytest.raises(InputError, match="shape"):
        box.contains(torch.zeros(2))
    with pytest.raises(InputError, match="unbounded"):
        Box(torch.zeros(1, 1), torch.full((1, 1), math.inf)).sample(1)
