import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from torchregress.distributions import GaussianMixture
from torchregress.distributions.point_masses import PointMasses
from torchregress.distributions.scaling import TargetScaler


@pytest.fixture(scope="module")
def skewed():
    """Units fitted to one log-normal target and one normal target, and those targets."""
    x, noise = torch.randn(2, 2000, 2, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    y = torch.stack([(x + noise)[:, 0].exp(), noise[:, 1]], 1)
    scaler = TargetScaler(2)
    scaler.fit_transforms(x, y)
    scaler.fit(y)
    return scaler, y


def test_only_the_skewed_target_is_bent(skewed):
    assert skewed[0].knee.isfinite().tolist() == [True, False]


@given(st.floats(-60, 60))
def test_decoding_inverts_encoding_with_the_stated_slope(skewed, value):
    scaler, z = skewed[0], torch.full((2,), value, dtype=torch.float64, requires_grad=True)
    y = scaler.decode(z)
    torch.testing.assert_close(scaler.encode(y), z)
    torch.testing.assert_close(torch.autograd.grad(y.sum(), z)[0].log(), scaler.log_slope(z))


def test_infinite_ends_stay_infinite(skewed):
    ends = torch.tensor([[-torch.inf], [torch.inf]], dtype=torch.float64).expand(2, 2)
    assert skewed[0].decode(ends).equal(ends) and skewed[0].encode(ends).equal(ends)


def test_a_faint_wide_component_does_not_rule_the_mean(skewed):
    scaler = skewed[0]
    factors = torch.tensor([3.0, 0.2])[None, :, None, None] * torch.eye(2)
    law = GaussianMixture(torch.tensor([[0.0, -10.0]]), torch.ones(1, 2, 2), factors)
    plain = GaussianMixture(torch.zeros(1, 1), torch.ones(1, 1, 2), factors[:, :1])
    faint, without = (each.transformed(scaler).mean[0, 0].item() for each in (law, plain))
    assert faint == pytest.approx(without, rel=0.05)


@pytest.mark.parametrize("cast", ["bfloat16", "half"])
def test_a_cast_of_the_module_rounds_neither_the_scaler_nor_the_point_masses(cast):
    y = 1e9 + torch.randn(200, 1, dtype=torch.float64).clamp(min=0)
    scaler = TargetScaler(1)
    scaler.fit(y)
    module = torch.nn.ModuleList([scaler, PointMasses.fit(y, [y.min()[None]], scaler)])
    before = {name: value.clone() for name, value in module.state_dict().items()}
    torch.testing.assert_close(dict(getattr(module, cast)().state_dict()), before, rtol=0, atol=0)
