import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from torch.testing import assert_close

from torchregress import metrics
from torchregress._utils.errors import InputError
from torchregress.calibration import CQR
from torchregress.predictions import Point, Quantiles

LEVELS = (0.05, 0.25, 0.5, 0.75, 0.95)
GAUSSIAN = Quantiles(LEVELS, torch.tensor(stats.norm.ppf(LEVELS)).view(1, -1, 1))


@given(st.floats(0.05, 0.9))
def test_predictions_calibrators_and_metrics_read_the_same_quantiles(coverage):
    tail = (1 - coverage) / 2
    expected = stats.norm.isf(tail)
    assert GAUSSIAN.quantile([1 - tail]).item() == pytest.approx(expected, abs=1e-5)
    assert CQR(1 - coverage).faces(GAUSSIAN).upper.item() == pytest.approx(expected, abs=1e-5)
    assert metrics.interval_width(GAUSSIAN, coverage).item() == pytest.approx(2 * expected, abs=1e-5)


def test_a_fitted_level_is_returned_exactly():
    fitted = Quantiles((0.05, 0.95), torch.tensor([[[0.0], [7.0]]], dtype=torch.float64))
    assert fitted.quantile([1 - 0.95, 0.95]).flatten().tolist() == [0, 7]


def test_levels_beyond_the_fitted_ones_need_extrapolation():
    assert GAUSSIAN.quantile([0.999], extrapolate=True).item() == pytest.approx(stats.norm.ppf(0.999))
    for levels, message in (([0.999], r"span 0\.05 to 0\.95"), ([1.0], "strictly"), ([], "strictly")):
        with pytest.raises(InputError, match=message):
            GAUSSIAN.quantile(levels)
    with pytest.raises(InputError, match="predicts a point"):
        Point(torch.zeros(1, 1)).quantile([0.5])


@pytest.mark.parametrize("scale", [2.0, torch.rand(2), torch.rand(1, 2), torch.rand(4, 2), torch.rand(4, 1)])
@pytest.mark.parametrize("rows", [slice(1, 3), torch.tensor([3, 0, 0])])
def test_rows_keep_their_values_and_scales(scale, rows):
    values = torch.randn(4, 2, 2).sort(1).values
    for prediction in (Point(values[:, 0], scale), Quantiles((0.6, 0.9), values, scale)):
        part = prediction[rows]
        assert_close(part.point() * part.scale, (values[:, 0] * scale)[rows])
