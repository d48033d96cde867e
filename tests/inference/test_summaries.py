import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from torchregress import InputError
from torchregress.inference.summaries import InputScaler, continuous_columns
from torchregress.tables import Encoder


def columns(n):
    """Two that go together, a long tail, a constant, a flag and a count."""
    a, b, c = torch.randn(3, n, dtype=torch.float64)
    return torch.stack([a, 1e6 + a + 0.1 * b, (2 * c).exp(), 0 * a + 7, (b > 0).double(), c.exp().round()], 1)


@given(seed=st.integers(0, 1000), n=st.integers(20, 400), linear=st.booleans())
def test_inputs_are_scaled_and_judged_as_a_tables_are(seed, n, linear):
    torch.manual_seed(seed)
    x = columns(n)
    new = torch.cat([columns(50), columns(50) + torch.randn(50, 6), 1e20 * columns(5)])
    encoder, scaler = Encoder.fit(pd.DataFrame(x.numpy()), linear=linear), InputScaler.fit(x, linear)
    table = pd.DataFrame(new.numpy())
    np.testing.assert_allclose(scaler(new), encoder.transform(table), rtol=1e-6, atol=1e-6)
    assert scaler.far_outside(new).tolist() == encoder.far_outside(table).tolist()
    assert continuous_columns(scaler(x)) == encoder.continuous


def test_the_scaling_has_the_gradient_of_its_formula():
    x = columns(500)
    scaler, new = InputScaler.fit(x), x[:20].clone().requires_grad_()
    scaler(new).sum().backward()
    slopes = Encoder.fit(pd.DataFrame(x.numpy())).scaler.slope(x[:20, scaler.used].numpy())
    assert scaler.knee.isfinite().any() and not new.grad[:, ~scaler.used].any()
    np.testing.assert_allclose(new.grad[:, scaler.used], slopes, rtol=1e-6)


@pytest.mark.skipif(not torch.accelerator.is_available(), reason="needs a GPU")
def test_the_scaling_works_on_an_accelerator():
    x, device = columns(500).float(), torch.accelerator.current_accelerator()
    scaler = InputScaler.fit(x.to(device))
    expected = scaler(x)
    torch.testing.assert_close(scaler.to(device)(x.to(device)), expected.to(device))


def test_inputs_that_never_vary_are_refused():
    with pytest.raises(InputError, match="the same in all"):
        InputScaler.fit(torch.ones(30, 2))
