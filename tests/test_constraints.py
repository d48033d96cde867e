import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

from torchregress._utils.errors import InputError
from torchregress.constraints import (
    BoundedHead,
    NonCrossingSort,
    NonNegativeHead,
    SimplexHead,
    SpectralNormWrapper,
)

EXTREMES = [-math.inf, -3e38, -110, -17, 0, 17, 110, 3e38, math.inf]
inputs = st.lists(st.floats(allow_nan=False, width=32), max_size=8).map(lambda h: torch.tensor(h + EXTREMES))


@given(inputs, st.floats(-1e6, 1e6), st.floats(1, 1e6))
def test_no_input_breaks_a_constraint(h, low, width):
    bounded = BoundedHead(nn.Identity(), low, low + width)(h).double()
    assert ((low <= bounded) & (bounded <= low + width)).all()
    assert (NonNegativeHead(nn.Identity())(h) >= 0).all()
    shares, ordered = SimplexHead(nn.Identity())(h), NonCrossingSort()(h)
    assert (shares >= 0).all()
    assert_close(shares.sum(), torch.tensor(1.0))
    assert (ordered[:-1] <= ordered[1:]).all()


def test_heads_match_their_formulas():
    h = torch.randn(4, 2)
    assert_close(NonNegativeHead(nn.Identity(), beta=2)(h), (2 * h).exp().log1p() / 2)
    assert_close(BoundedHead(nn.Identity(), [-1, 0], 3)(h), 3 - torch.tensor([4, 3]) / (1 + h.exp()))
    assert_close(SimplexHead(nn.Identity(), dim=0)(h), h.exp() / h.exp().sum(0))


def test_heads_stack_and_pass_gradients():
    model = nn.Sequential(BoundedHead(NonNegativeHead(nn.Linear(3, 5)), 0, 100), NonCrossingSort())
    y = model(torch.randn(8, 3))
    assert (y >= 50).all()
    assert (y.diff() >= 0).all()
    y.sum().backward()
    assert all(parameter.grad.all() for parameter in model.parameters())


@pytest.mark.parametrize("head", [NonNegativeHead, BoundedHead, SimplexHead])
def test_nan_is_not_hidden(head):
    assert head(nn.Identity())(torch.tensor([math.nan])).isnan()


def test_spectral_norm_reaches_nested_layers_and_reloads():
    def build():
        inner = nn.Sequential(nn.LayerNorm(4), NonNegativeHead(nn.Linear(4, 2)))
        return SpectralNormWrapper(nn.Sequential(nn.Linear(6, 4), nn.ReLU(), inner))

    model, fresh, x = build(), build(), torch.randn(3, 6)
    for _ in range(20):
        model(x)
    norms = [
        torch.linalg.matrix_norm(m.weight, 2).item() for m in model.modules() if isinstance(m, nn.Linear)
    ]
    assert norms == pytest.approx([1, 1], abs=1e-3)
    fresh.load_state_dict(model.state_dict())
    assert_close(fresh.eval()(x), model.eval()(x))


@pytest.mark.parametrize(
    "build",
    [
        lambda: BoundedHead(0, 1),
        lambda: BoundedHead(nn.Identity(), 1, 1),
        lambda: BoundedHead(nn.Identity(), 0, math.inf),
        lambda: NonNegativeHead(nn.Identity(), beta=0),
        lambda: SpectralNormWrapper(nn.ReLU()),
    ],
)
def test_bad_settings_are_refused(build):
    with pytest.raises(InputError):
        build()
