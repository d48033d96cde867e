import pytest
import torch

from torchregress.distributions import GaussianMixture


@pytest.fixture
def mixture():
    """Random mixtures whose rows differ in place, shape and scale."""

    def build(n, components, d, apart=2.0):
        shear = torch.eye(d) + 0.6 * torch.randn(n, components, d, d).tril(-1) / d**0.5
        factors = shear * (0.4 * torch.randn(n, components, d, 1)).exp()
        return GaussianMixture(torch.randn(n, components), apart * torch.randn(n, components, d), factors)

    return build
