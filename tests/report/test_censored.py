"""Rows that are known only to lie between inspections, from training through to the report."""

import numpy as np
import pytest
import torch
from scipy import stats

from torchregress import InputError, Regressor
from torchregress.model.checks import methods_reading
from torchregress.report.baseline import _censored_constant

LINEAR = {"backbone": "linear"}


@pytest.fixture(scope="module")
def parts():
    """Some fail before the first inspection, some are never inspected, and some are seen to fail."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(300, 1))
    life = 3 * np.exp(0.3 * X[:, 0]) * rng.weibull(2, 300)
    lower, upper = np.floor(life), np.floor(life) + 1
    lower[:10], upper[:10] = 0, np.inf
    lower[10:30] = upper[10:30] = life[10:30]
    return X, lower, upper


@pytest.mark.parametrize("method", methods_reading({"lower"}))
def test_a_lower_bound_of_zero(parts, method, tmp_path):
    X, lower, upper = parts
    model = Regressor(method, options={"trainer.max_epochs": 2}).fit(X, None, lower=lower, upper=upper)
    figures = model.report(X, None, tmp_path / "report.html", lower=lower, upper=upper)
    assert figures["coverage_at_most"] > 0.9 and figures.get("nll", 1) < 2.2
    assert -2.2 < model.score(X, None, lower=lower, upper=upper) < -1.5


def test_the_baseline_is_the_best_log_normal(parts):
    lower, upper = (end[10:] for end in parts[1:])
    peer = stats.lognorm(*stats.lognorm.fit(stats.CensoredData.interval_censored(lower, upper), floc=0))
    expected = np.where(lower == upper, peer.pdf(upper), peer.cdf(upper) - peer.cdf(lower))
    found = _censored_constant(torch.tensor(lower), torch.tensor(upper))
    np.testing.assert_allclose(found, -np.log(expected), atol=2e-3)


def test_times_that_only_have_upper_bounds_are_refused(parts):
    X, _, upper = parts
    with pytest.raises(InputError, match="left-censored in every training row"):
        Regressor("weibull_aft", options=LINEAR).fit(X, None, lower=0, upper=upper)
