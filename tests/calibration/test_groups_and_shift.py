import pytest
import torch
from torch.distributions import Normal

from torchregress._utils.errors import InputError
from torchregress.calibration import CQR, CTI, EllipsoidConformal, JointBox, SplitConformal, UnboundedWarning


@pytest.mark.parametrize("kind", [SplitConformal, CQR, JointBox, CTI, EllipsoidConformal])
def test_each_group_is_covered(kind):
    index, law = torch.randint(3, (6000,)), Normal(torch.zeros(6000), 1)
    groups, truth = [("low", "mid", "high")[i] for i in index], Normal(0, torch.tensor([0.5, 1, 4])[index])
    region = kind().calibrate(law, truth.sample(), groups=groups).predict_region(law, groups=groups)
    covered = region.contains(truth.sample((3,))[..., None]).double()
    assert [covered[:, index == i].mean().item() for i in range(3)] == pytest.approx([0.9] * 3, abs=0.025)


def test_tiny_empty_and_unseen_groups_are_unbounded_and_named():
    groups = ["big"] * 20 + ["tiny"] * 3 + ["empty"]
    with pytest.warns(UnboundedWarning, match="needs 9 rows, but group 'empty' has 0, group 'tiny' has 3"):
        calibrator = SplitConformal().calibrate(
            torch.zeros(24), torch.ones(24), groups=groups, mask=torch.arange(24) < 23
        )
    with pytest.warns(UnboundedWarning, match="group 'new' has 0"):
        _, upper = calibrator.predict_interval(torch.zeros(4), groups=["tiny", "big", "new", "empty"])
    assert upper.tolist() == [torch.inf, 1, torch.inf, torch.inf]
    assert calibrator.labels == ["big", "empty", "tiny"] and calibrator.q_hat.tolist() == [
        1,
        torch.inf,
        torch.inf,
    ]


def test_labels_agree_across_types():
    groups = torch.arange(40) % 2
    calibrator = SplitConformal().calibrate(torch.zeros(40), 1.0 + groups, groups=groups)
    for labels in ([1.0, 0.0], ["1", "0"]):
        assert calibrator.predict_interval(torch.zeros(2), groups=labels)[1].tolist() == [2, 1]


@pytest.mark.parametrize("name", ["groups", "weights"])
def test_an_argument_that_would_be_ignored_raises(name):
    y, given = torch.randn(20), {name: torch.ones(20)}
    with pytest.raises(InputError, match="both"):
        SplitConformal().calibrate(y, y, **given).predict_interval(y)
    with pytest.raises(InputError, match="both"):
        SplitConformal().calibrate(y, y).predict_interval(y, **given)


@pytest.mark.parametrize("weights", [-torch.ones(20), torch.zeros(20), torch.ones(20, 1), torch.ones(20) / 0])
def test_bad_weights_are_refused(weights):
    with pytest.raises(InputError, match="weight"):
        SplitConformal().calibrate(torch.zeros(20), torch.zeros(20), weights=weights)


@pytest.mark.filterwarnings("ignore::torchregress.calibration.UnboundedWarning")
@pytest.mark.parametrize("estimated", [False, True])
def test_weights_restore_coverage_under_a_shift(estimated):
    old, new, zeros = torch.randn(8000, 1), 1 + torch.randn(8000, 1), torch.zeros(8000, 1)
    y, y_new = (x.exp() * torch.randn(8000, 1) for x in (old, new))
    assert SplitConformal().calibrate(zeros, y).predict_region(zeros).contains(y_new).double().mean() < 0.8
    known = {"weights": old[:, 0].exp()}, {"weights": new[:, 0].exp()}
    first, second = ({"x": old, "unlabelled": new}, {"x": new}) if estimated else known
    calibrator = SplitConformal().calibrate(zeros, y, **first)
    covered = calibrator.predict_region(zeros, **second).contains(y_new)
    assert covered.double().mean() == pytest.approx(0.9, abs=0.02)
    assert calibrator.effective_sample_size == pytest.approx(8000 / torch.e, rel=0.25)
    assert calibrator.unbounded_share(8000, **second) < 0.01


def test_rows_unlike_any_seen_are_unbounded_and_counted():
    calibrator = SplitConformal().calibrate(torch.zeros(50), torch.ones(50), weights=torch.ones(50))
    weights = torch.tensor([1.0, 100.0])
    with pytest.warns(UnboundedWarning, match="1 of 2 rows"):
        assert calibrator.predict_interval(torch.zeros(2), weights=weights)[1].tolist() == [1, torch.inf]
    assert calibrator.unbounded_share(2, weights=weights) == 0.5
