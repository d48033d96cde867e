import json
import os
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.distributions import LogNormal, Normal, Uniform

from torchregress._utils.errors import InputError
from torchregress.inference import PosteriorEstimator
from torchregress.model.storage import load_model

FIXTURES = Path(__file__).parents[1] / "fixtures"
UNTRAINED = {"trainer.max_epochs": 0, "method.members": 1}


@pytest.mark.parametrize("name", ["npe", "nle", "nre", "contrastive", "embedded", "broadcast", "bounded"])
def test_a_posterior_of_format_1_answers_as_it_did(name, tmp_path):
    path, embedding = FIXTURES / f"posterior_v1_{name}.pt", nn.Linear(5, 3) if name == "embedded" else None
    expected = {
        key: torch.tensor(each) for key, each in json.loads(path.with_suffix(".json").read_text()).items()
    }
    PosteriorEstimator.load(path, embedding=embedding).save(again := tmp_path / "again.pt")
    for file in (path, again):
        assert load_model(file).metadata["posterior"]
        posterior = PosteriorEstimator.load(file, embedding=embedding).posterior(expected["x"])
        found = posterior.log_likelihood(expected["theta"]).float()
        torch.testing.assert_close(found, expected["log_likelihood"], atol=1e-3, rtol=1e-4)
    # The normaliser is a Monte Carlo estimate, which the last digits of another processor can change.
    torch.testing.assert_close(
        posterior.log_prob(expected["theta"]), expected["log_prob"], atol=0.1, rtol=1e-4
    )


def normal(*arguments):
    return [{"name": "Normal", "arguments": list(arguments)}]


def shared_parts(depth):
    parts = normal(torch.tensor(0.0), torch.tensor(1.0))
    for _ in range(depth):
        parts = [parts, parts]
    return parts


HUGE = 10**11
DAMAGE = {
    "d": lambda own: own.update(d=HUGE),
    "no d": lambda own: own.pop("d"),
    "shape": lambda own: own.update(shape=[HUGE]),
    "varies": lambda own: own["summaries"].update(varies=torch.tensor(True).expand(HUGE)),
    "too few vary": lambda own: own["summaries"]["varies"].fill_(False),
    "repeated": lambda own: own.update(prior=normal(torch.zeros(()).expand(HUGE), 1.0)),
    "broadcast": lambda own: own.update(prior=normal(torch.zeros(10**5, 1), torch.ones(10**5))),
    "nested": lambda own: own.update(prior=shared_parts(60)),
    "another size": lambda own: own.update(prior=normal(torch.zeros(3), 1.0)),
    "bad scale": lambda own: own.update(prior=normal(torch.zeros(2), -1.0)),
    "resemblance": lambda own: own["resemblance"].update(landmarks=torch.zeros(1, 2).expand(HUGE, 2)),
    "no inputs": lambda own: own.pop("inputs"),
    "inputs": lambda own: own["inputs"].update(used=torch.tensor(True).expand(HUGE)),
    "whitener": lambda own: own["inputs"].update(whitener=torch.eye(3)),
    "limits": lambda own: own["resemblance"].update(limits=torch.zeros(3)),
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    torch.manual_seed(0)
    prior, folder = Uniform(torch.zeros(2), 1.0), tmp_path_factory.mktemp("posteriors")
    theta = prior.sample((500,))
    for method in ("npe", "nle"):
        estimator = PosteriorEstimator(prior, method, random_state=3, options=UNTRAINED)
        estimator.fit(theta, theta + 0.1 * torch.randn(500, 2)).save(folder / f"{method}.pt")
    return folder


@pytest.mark.parametrize("name", DAMAGE)
def test_sizes_are_checked_before_anything_is_built(name, saved, tmp_path):
    content = torch.load(saved / "npe.pt")
    DAMAGE[name](content["posterior"])
    torch.save(content, tmp_path / "damaged.pt")
    with pytest.raises(InputError, match="Restore the file") as refusal:
        PosteriorEstimator.load(tmp_path / "damaged.pt")
    assert "allocate" not in str(refusal.value.__cause__)


def test_another_prior_at_loading_is_used_or_refused(saved):
    other, x = Normal(torch.full((2,), 0.4), 0.1), [[0.6, 0.6]]
    for path in (saved / "npe.pt", FIXTURES / "posterior_v1_broadcast.pt"):
        with pytest.raises(InputError, match="another prior"):
            PosteriorEstimator.load(path, other)
    with pytest.raises(InputError, match="kind of support"):
        PosteriorEstimator.load(saved / "nle.pt", LogNormal(torch.zeros(2), 1.0))
    mean = PosteriorEstimator.load(saved / "nle.pt", other).posterior(x).mean
    assert mean[0].tolist() == pytest.approx([0.5, 0.5], abs=0.02)
    same = PosteriorEstimator.load(saved / "npe.pt", 2 * [Uniform(0.0, 1.0)])
    assert (same.random_state, same.options) == (3, UNTRAINED)


def test_inference_writes_only_the_file_that_it_is_given(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("logs.csv").write_text("mine")
    theta, options = torch.randn(100), {"trainer.max_epochs": 1, "method.members": 1, "method.K": 1}
    estimator = PosteriorEstimator(Normal(0.0, 1.0), embedding=nn.Linear(3, 2), options=options)
    estimator.fit(theta, theta[:, None] + torch.randn(100, 3)).save("posterior.pt")
    before = Path("posterior.pt").read_bytes()

    def full_disk(descriptor):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises((OSError, InputError)):
        estimator.fit(theta, torch.randn(100, 3)).save("posterior.pt")
    assert sorted(os.listdir()) == ["logs.csv", "posterior.pt"]
    assert (Path("logs.csv").read_text(), Path("posterior.pt").read_bytes()) == ("mine", before)
