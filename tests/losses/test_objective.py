"""Objectives train a user's own network, and agree with the losses that offer them."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from torchregress import losses
from torchregress.losses import Objective


@pytest.mark.parametrize(
    "cls", [losses.NormalizingFlowLoss, losses.NeuralRatioLoss, losses.ContrastiveFlowLoss]
)
def test_a_network_of_tokens_learns_without_a_linear_start(cls):
    tokens = torch.randint(4, (256, 1))
    means = torch.tensor([[1.2], [-1.2], [0.4], [-0.4]])
    batch = {"x": tokens, "y": means[tokens[:, 0]] + 0.3 * torch.randn(256, 1)}
    loss = cls(d=1, context_dim=2, members=1)
    objective, table = Objective.of(loss), torch.zeros(4, loss.n_outputs(1), requires_grad=True)
    intercepts = objective.start(batch | {"x": torch.zeros(256, 1)})[1]

    def network(x):
        return intercepts + table[x[:, 0]][None]

    optimizer = torch.optim.Adam(
        [{"params": [table], "lr": 0.05}, {"params": loss.parameters(), "lr": 0.003}]
    )
    for _ in range(80):
        optimizer.zero_grad()
        objective.training_loss(objective.outputs(network, batch), batch).mean().backward()
        optimizer.step()
    with torch.no_grad():
        objective.finish(objective.outputs(network, batch), batch)
        prediction = loss.predict(objective.outputs(network, {"x": torch.arange(4)[:, None]}))
        assert_close(prediction.mean.float(), means, atol=0.25, rtol=0)


@pytest.mark.parametrize("d", [1, 2, 3])
def test_errors_in_variables_train_on_the_closed_form_of_a_linear_model(d):
    x, y, slopes = torch.randn(7, 2), torch.randn(7, d), torch.randn(2, d)
    batch = {"x": x, "y": y, "x_error": torch.full_like(x, 0.5), "y_error": torch.ones_like(y)}
    residuals, covariance = y - x @ slopes, 0.25 * slopes.T @ slopes + torch.eye(d)
    # The network's log variances of 0 add the identity.
    gaussian = torch.distributions.MultivariateNormal(torch.zeros(d), covariance + torch.eye(d))
    expected = {
        losses.FunctionalEIVLoss(): -gaussian.log_prob(residuals),
        losses.OrthogonalDistanceRegressionLoss(): (residuals @ covariance.inverse() * residuals).sum(1),
    }
    for loss, values in expected.items():
        objective, extra = Objective.of(loss), loss.n_outputs(d) - d
        outputs = objective.outputs(
            lambda x, extra=extra: nn.functional.pad(x @ slopes, (0, extra)).view(1, x.shape[-2], -1), batch
        )
        assert_close(objective.training_loss(outputs, batch)[0], values, atol=1e-4, rtol=1e-4)
        assert_close(loss.predict(outputs).mean.float(), x @ slopes)


def test_simex_averages_the_squared_errors_of_its_noise_levels():
    objective, levels = Objective.of(losses.SIMEXLoss()), torch.tensor([1.0, 10.0, 2.0, 20.0, 4.0, 40.0])
    batch = {"x": torch.randn(5, 1), "x_error": torch.ones(5, 1), "y": torch.zeros(5, 2)}
    outputs = objective.outputs(lambda x: levels.expand(1, len(x), -1), batch)
    assert_close(objective.training_loss(outputs, batch), torch.full((1, 5), 101 * (1 + 4 + 16) / 3))
    assert_close(objective.loss.predict(outputs).value, torch.tensor([[1.0, 10.0]]).expand(5, -1))


@pytest.mark.parametrize(
    "loss",
    [
        losses.MSELoss(),
        losses.MAELoss(),
        losses.WeightedHuberLoss(),
        losses.TukeyBiweightLoss(),
        losses.BarronLoss(alpha=0),
        losses.BarronLoss(alpha=2),
        losses.QuantileLoss(),
        losses.ExpectileLoss(),
        losses.MultiQuantileLoss([0.5]),
        losses.MultiExpectileLoss([0.5]),
        losses.QuantileCrossoverLoss([0.5]),
        losses.ExpectileCrossoverLoss([0.5]),
        losses.StudentTLoss(),
        losses.GaussianNLLLoss(),
    ],
)
def test_a_loss_is_declared_robust_if_an_outlier_has_bounded_influence(loss):
    y_pred = torch.zeros(1, loss.n_outputs(1), requires_grad=True)
    influence = torch.autograd.grad(loss(y_pred, torch.tensor([[1e4]])), y_pred)[0][0, 0].abs()
    assert loss.robust == (influence < 10)
