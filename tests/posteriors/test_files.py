import json
from pathlib import Path

import pytest
import torch
from torch import nn

from torchregress.inference import PosteriorEstimator

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.mark.parametrize("name", ["npe", "nle", "nre", "contrastive", "embedded", "broadcast", "bounded"])
def test_a_posterior_of_format_1_answers_as_it_did(name, tmp_path):
    path, embedding = FIXTURES / f"posterior_v1_{name}.pt", nn.Linear(5, 3) if name == "embedded" else None
    expected = {
        key: torch.tensor(each) for key, each in json.loads(path.with_suffix(".json").read_text()).items()
    }
    PosteriorEstimator.load(path, embedding=embedding).save(again := tmp_path / "again.pt")
    for file in (path, again):
        posterior = PosteriorEstimator.load(file, embedding=embedding).posterior(expected["x"])
        found = posterior.log_likelihood(expected["theta"]).float()
        torch.testing.assert_close(found, expected["log_likelihood"], atol=1e-3, rtol=1e-4)
    # The normaliser is a Monte Carlo estimate, which the last digits of another processor can change.
    torch.testing.assert_close(
        posterior.log_prob(expected["theta"]), expected["log_prob"], atol=0.1, rtol=1e-4
    )
