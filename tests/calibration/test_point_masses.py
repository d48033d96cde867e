"""Calibrators and metrics on distributions whose CDF jumps inside a continuous support."""

import math

import pytest
import torch
from scipy import stats
from torch.special import ndtr, ndtri

from torchregress import metrics
from torchregress._utils import sampling
from torchregress._utils.errors import InputError
from torchregress.calibration import CQR, JointBox, PITRecalibration, SplitConformal, VarianceScaling
from torchregress.distributions import Law


class Collapsed(Law):
    """N(mean, 1), with each cell (start, end] collapsed on to one value."""

    has_point_masses = True

    def __init__(self, centre, cells):
        self.centre, self.cells = centre.double(), cells
        self.low = cells[0][1] if cells[0][0] == -math.inf else -math.inf
        self.high = cells[-1][1] if cells[-1][2] == math.inf else math.inf
        super().__init__(len(centre), 1)

    def __getitem__(self, rows):
        return type(self)(self.centre[rows], self.cells)

    def _cumulative(self, y, passed):
        y = latent = self.broadcast(y).double()
        for start, value, end in self.cells:
            edge = torch.where(passed(y, value), y.new_tensor(end), start)
            latent = edge.where((start <= y) & (y <= end), latent)
        return ndtr(latent - self.centre)

    def cdf(self, value):
        return self._cumulative(value, torch.ge)

    def cdf_below(self, value):
        return self._cumulative(value, torch.gt)

    def icdf(self, value):
        y = latent = self.centre + ndtri(self.broadcast(value).double())
        for start, atom, end in self.cells:
            y = y.masked_fill((start < latent) & (latent <= end), atom)
        return y

    def points(self, count):
        return self.icdf(sampling.uniform(count, 1)[:, None])

    def sample(self, sample_shape=()):
        return self.icdf(torch.rand(self._extended_shape(sample_shape), dtype=torch.float64))


class Undeclared(Collapsed):
    has_point_masses, cdf_below = False, Law.cdf_below


CELLS = {
    "zeros": [(-math.inf, 0.0, 0.0)],
    "cap": [(1.0, 1.0, math.inf)],
    "inside": [(-0.5, 0.1, 0.7)],
    "rating": [
        (-math.inf, -2.0, -1.5),
        *((k - 0.5, float(k), k + 0.5) for k in (-1, 0, 1)),
        (1.5, 2.0, math.inf),
    ],
    "halves": [(k / 2 - 0.25, k / 2, k / 2 + 0.25) for k in range(-12, 13)],
}
every_shape = pytest.mark.parametrize("cells", CELLS.values(), ids=CELLS)


def is_uniform(values):
    return stats.kstest(values.flatten(), "uniform").pvalue > 1e-3


@every_shape
@pytest.mark.parametrize("kind", [Collapsed, Undeclared])
def test_pit_is_uniform_only_under_the_truth(cells, kind):
    truth = kind(0.5 * torch.randn(3000, 1), cells)
    y, wrong = truth.sample(), kind(truth.centre + 0.5, cells)
    assert is_uniform(metrics.pit(truth, y)) and not is_uniform(metrics.pit(wrong, y))
    assert metrics.calibration_error(truth, y) < 0.02 < metrics.calibration_error(wrong, y)


@every_shape
def test_pit_recalibration_undoes_a_bias_and_keeps_the_point_masses(cells):
    truth = Collapsed(0.5 * torch.randn(4000, 1), cells)
    wrong = Collapsed(truth.centre + 0.5, cells)
    corrected = PITRecalibration().fit(wrong, truth.sample())(wrong)
    assert metrics.calibration_error(corrected, truth.sample()) < 0.04
    value = torch.tensor(cells[len(cells) // 2][1], dtype=torch.float64)
    mass, true_mass = ((each.cdf(value) - each.cdf_below(value)).mean() for each in (corrected, truth))
    assert mass == pytest.approx(true_mass.item(), abs=0.06)
    with pytest.raises(InputError, match="PITRecalibration"):
        VarianceScaling().fit(wrong, truth.sample())


@every_shape
def test_crps_is_the_integral_of_the_squared_error_of_the_cdf(cells):
    truth = Collapsed(torch.randn(20, 1), cells)
    y, grid = truth.sample(), torch.linspace(-8, 8, 16_001).double()[:, None, None]
    expected = (truth.cdf(grid) - (grid >= y).double()).square().sum(0)[:, 0] / 1000
    torch.testing.assert_close(metrics.crps(truth, y, reduction="none"), expected, atol=0.01, rtol=0)


@every_shape
@pytest.mark.parametrize("kind", [SplitConformal, CQR, JointBox])
def test_boxes_cover_no_more_than_they_must(cells, kind):
    truth = Collapsed(0.5 * torch.randn(3000, 1), cells)
    region = kind().calibrate(truth, truth.sample()).predict_region(truth)
    assert region.contains(truth.sample((4,))).double().mean() == pytest.approx(0.9, abs=0.02)
    assert (region.lower >= truth.low).all() and (region.upper <= truth.high).all()


@pytest.mark.parametrize(
    "cell", [(-math.inf, 3.0, 3.0), (-3.0, -3.0, math.inf), (-2.1, 0.3, 2.1), (-3.0, 0.0, 3.0)]
)
@pytest.mark.parametrize("kind", [CQR, JointBox])
def test_a_point_mass_that_holds_the_coverage_is_the_whole_interval(cell, kind):
    truth = Collapsed(0.05 * torch.randn(500, 1), [cell])
    lower, upper = kind().calibrate(truth, truth.sample()).predict_interval(truth)
    assert (lower == cell[1]).all() and (upper == cell[1]).all()
