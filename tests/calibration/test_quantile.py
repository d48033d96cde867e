import math
from fractions import Fraction

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from torchregress._utils.errors import InputError
from torchregress.calibration import SplitConformal, conformal_quantile, rows_needed


@pytest.mark.parametrize("percent", [1, 5, 10, 20, 30, 70])
def test_rank_is_exact(percent):
    for n in range(1, 501):
        rank = -(-(n + 1) * (100 - percent) // 100)
        scores, expected = torch.randperm(n) + 1.0, rank if rank <= n else math.inf
        assert conformal_quantile(scores, percent / 100) == expected
        assert conformal_quantile(scores, 1 - (100 - percent) / 100) == expected
        assert (
            conformal_quantile(scores, percent / 100, torch.full((n,), 0.1), torch.tensor([0.1])) == expected
        )


@given(st.integers(1, 999))
def test_rows_needed_is_the_least_that_bounds(thousandths):
    alpha = 1 - thousandths / 1000
    n = rows_needed(alpha)
    assert conformal_quantile(torch.ones(n), alpha) == 1
    assert conformal_quantile(torch.ones(n - 1), alpha) == math.inf


@given(st.lists(st.tuples(st.integers(0, 9), st.integers(0, 5)), min_size=1, max_size=30), st.integers(1, 5))
def test_weighted_quantile_follows_its_definition(rows, new):
    total = sum(weight for _, weight in rows) + new
    enough = [s for s, _ in rows if Fraction(sum(w for t, w in rows if t <= s), total) >= Fraction(7, 10)]
    scores, weights = torch.tensor(rows).double().T
    for factor in (1, 1e-9):
        found = conformal_quantile(scores, 0.3, factor * weights, factor * torch.tensor([new]).double())
        assert found == min(enough, default=math.inf)


@pytest.mark.parametrize("n", [9, 19, 50])
def test_mean_coverage_is_the_rank_over_n_plus_one(n):
    # A uniform score's chance of lying below a threshold is that threshold.
    coverage = torch.stack([conformal_quantile(torch.rand(n), 0.1) for _ in range(3000)]).mean()
    assert coverage == pytest.approx(-(-(n + 1) * 9 // 10) / (n + 1), abs=0.005)


@pytest.mark.parametrize("alpha", [0, 1, -0.1, 90, math.nan])
def test_alpha_must_be_a_share(alpha):
    with pytest.raises(InputError, match="between 0 and 1"):
        SplitConformal(alpha)


@pytest.mark.parametrize(("n", "coverage"), [(100, 0.9), (57, 0.8), (333, 0.95), (40, 0.5)])
def test_intervals_equal_mapies(n, coverage):
    regression = pytest.importorskip("mapie.regression")
    from sklearn.linear_model import LinearRegression

    rng = np.random.default_rng(n)
    x, y = rng.normal(size=(n, 2)), rng.normal(size=n)
    model = LinearRegression().fit(rng.normal(size=(20, 2)), rng.normal(size=20))
    theirs = regression.SplitConformalRegressor(model, confidence_level=coverage, prefit=True).conformalize(
        x, y
    )
    ours = SplitConformal(1 - coverage).calibrate(model.predict(x), y).predict_interval(model.predict(x))
    np.testing.assert_allclose(np.stack(ours, 1), theirs.predict_interval(x)[1][..., 0], atol=1e-12)
