"""Many rows are predicted in pieces, with the same answers."""

import numpy as np
import pytest
import torch

from torchregress import Regressor
from torchregress.model import predictor


@pytest.mark.parametrize("method", ["mdn", "sls", "poisson", "quantile"])
def test_pieces_change_no_answer(method, monkeypatch):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(300, 2))
    y = rng.poisson(10 * np.exp(X / 2))
    model = Regressor(method, options={"trainer.max_epochs": 0, "method.members": 2}).fit(X[40:], y[40:])

    def answers():
        region = model.calibrate(X[:40], y[:40]).predict_region(X[-20:])
        values = model.predict(X), *model.predict_interval(X), region.contains(y[-20:]), region.log_volume()
        return [torch.as_tensor(value) for value in values]

    whole = answers()
    monkeypatch.setattr(predictor, "_OUTPUTS_AT_ONCE", 7 * model.model_.backbone.intercepts.numel())
    monkeypatch.setattr(predictor, "_OUTPUTS_HELD", predictor._OUTPUTS_AT_ONCE)
    torch.testing.assert_close(answers(), whole, rtol=1e-3, atol=1e-3)
