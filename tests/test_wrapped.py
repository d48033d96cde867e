"""Every wrapper over every base is a distribution, and hides nothing that its base declares."""

import pytest
import torch
from torch.distributions import Gamma, Normal

from torchregress.distributions import GaussianMixture, Scalar, Transformed, as_law
from torchregress.distributions.flow import FlowLaw, create_flow_model
from torchregress.distributions.scaling import TargetScaler
from torchregress.distributions.wrappers import Deferred, Relevelled, Stretched
from torchregress.regions import LevelSet

KNOTS = torch.tensor([-5.0, 0.0, 5.0])
WRAPPERS = {
    "transformed": lambda law: Transformed(law, TargetScaler(law.event_shape[0])),
    "stretched": lambda law: Stretched(law, torch.ones(law.event_shape)),
    "relevelled": lambda law: Relevelled(law, KNOTS, KNOTS),
    "deferred": lambda law: Deferred(lambda rows: law[rows["index"]], {"index": torch.arange(3)}, 2),
}


def spiked():
    parts = (
        torch.tensor([0.996, 0.004]).log(),
        torch.tensor([[0.0], [30.0]]),
        torch.tensor([[[1.0]], [[1e3]]]),
    )
    return GaussianMixture(*(part.expand(3, *part.shape) for part in parts))


BASES = {
    "mixture": spiked,
    "gamma": lambda: as_law(Gamma(torch.tensor([1.0, 2.0, 3.0]), 1)),
    "flow": lambda: FlowLaw(create_flow_model(1, 4), torch.randn(2, 3, 6), d=1),
    "joint flow": lambda: FlowLaw(create_flow_model(2, 4), torch.randn(2, 3, 9), d=2),
}


@pytest.mark.parametrize(
    ("wrapper", "base"), [(w, b) for w in WRAPPERS for b in BASES if (w, b) != ("relevelled", "joint flow")]
)
def test_a_wrapper_that_changes_nothing_answers_as_its_base(wrapper, base):
    base = BASES[base]()
    law = WRAPPERS[wrapper](base)
    for trait in ("discrete", "costly", "bulk", "resolution", "exact_cdf", "batch_shape", "event_shape"):
        assert getattr(law, trait) == getattr(base, trait)
    assert (torch.as_tensor(law.low) == base.low).all() and (law.peaks() is None) == (base.peaks() is None)
    y = base.quantile([0.2, 0.7]).transpose(0, 1)
    close = {"atol": 2e-3, "rtol": 1e-3, "check_dtype": False}
    torch.testing.assert_close(law.quantile([0.2, 0.7]).transpose(0, 1), y, **close)
    for method in ("log_prob", "cdf", "cdf_below"):
        torch.testing.assert_close(getattr(law, method)(y), getattr(base, method)(y), **close)
    torch.testing.assert_close(law[1:].log_prob(y[:, 1:]), base.log_prob(y)[:, 1:], **close)


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_the_bounds_of_a_wrapped_mixture_reach_its_narrow_mode(wrapper):
    region = LevelSet(WRAPPERS[wrapper](spiked()), torch.full((3,), -2.3))
    assert region.contains(torch.full((3, 1), 30.0)).all() and (region.bounds()[1] > 30).all()


@pytest.mark.parametrize("n", [1, 3])
def test_a_prediction_offers_the_rest_of_torchs_interface(n):
    normal = Normal(torch.arange(n).double(), 2.0)
    law = Scalar(Transformed(as_law(normal), TargetScaler(1)))
    torch.testing.assert_close(law.entropy(), normal.entropy(), atol=0.01, rtol=0)
    assert law.support.check(law.rsample((5,))).shape == (5, n)
    wide, y = law.expand((2, 3)), torch.randn(4, 2, 3).double()
    assert wide.sample((4,)).shape == y.shape and len(wide.sample().unique()) == 6
    torch.testing.assert_close(wide.log_prob(y), normal.expand((2, 3)).log_prob(y))
    assert Scalar(as_law(Gamma(torch.ones(1), 1))).support.check(torch.tensor([-1.0, 1.0])).tolist() == [
        False,
        True,
    ]


def test_an_end_of_the_support_keeps_all_its_digits():
    ends = torch.tensor([[0.1], [0.7]], dtype=torch.float64)
    distribution = as_law(torch.distributions.Uniform(*ends))
    region = LevelSet(distribution, torch.full((1,), -torch.inf))
    assert [end.item() for end in region.bounds()] == [0.1, 0.7]
    assert Transformed(distribution, TargetScaler(1)).low.item() == 0.1
