import torch

from torchregress.losses import MahalanobisFrontier, QuantileNetwork


def disturbed(module):
    for parameter in module.parameters():
        parameter.data += 0.05 * torch.randn_like(parameter)
    return module.requires_grad_(False)


def test_a_frontiers_level_set_has_the_area_of_its_ellipse():
    frontier, context = disturbed(MahalanobisFrontier(2, 3)), torch.randn(1, 3)
    axis = torch.linspace(-5, 5, 201)
    score, log_det = frontier(torch.cartesian_prod(axis, axis), context)
    area = (score <= 2).sum() * 0.05**2
    torch.testing.assert_close(area, 2 * torch.pi / log_det.flatten()[0].exp(), rtol=0.02, atol=0)


def test_thresholds_are_positive_and_ordered():
    thresholds = disturbed(QuantileNetwork(3))(30 * torch.randn(200, 3))
    assert thresholds.shape == (200, 3) and (thresholds > 0).all() and (thresholds.diff() >= 0).all()
