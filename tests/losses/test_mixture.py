import numpy as np
import pytest
import torch
from scipy import special, stats
from torch.distributions import MultivariateNormal

from torchregress._utils.errors import InputError
from torchregress.distributions import GaussianMixture
from torchregress.losses import AnchoredMixtureLoss, MDNLoss, MixtureDensityLoss, Objective


@pytest.mark.parametrize("covariance_type", ["diagonal", "full"])
def test_the_density_is_scipys(covariance_type):
    loss = MixtureDensityLoss(2, 3, covariance_type)
    y_pred, y = torch.randn(1, loss.n_outputs(3)).double(), torch.randn(1, 3).double()
    logits, means, raw = np.split(y_pred[0].numpy(), [2, 8])
    each = []
    for mean, entries in zip(means.reshape(2, 3), raw.reshape(2, -1), strict=True):
        if covariance_type == "diagonal":
            covariance = np.diag((special.softplus(entries) + 1e-3) ** 2)
        else:
            root = np.zeros((3, 3))
            root[np.tril_indices(3)] = entries
            np.fill_diagonal(root, special.softplus(root.diagonal()) + 1e-3)
            covariance = np.linalg.inv(root @ root.T)
        each.append(stats.multivariate_normal(mean, covariance).logpdf(y[0]))
    expected = special.logsumexp(special.log_softmax(logits) + each)
    assert -loss(y_pred, y).item() == pytest.approx(expected)
    assert loss.distribution(y_pred).log_prob(y).item() == pytest.approx(expected)


@pytest.mark.parametrize("covariance_type", ["diagonal", "full"])
def test_moments_and_intervals_agree_with_draws(covariance_type):
    loss = MDNLoss(3, 2, covariance_type)
    y_pred = 0.5 * torch.randn(4, loss.n_outputs(2))
    draws, (mean, std) = loss.sample(y_pred, 40_000), loss.predict_mean_std(y_pred)
    torch.testing.assert_close((draws.mean(0), draws.std(0)), (mean, std), atol=0.06, rtol=0.02)
    lower, upper = loss.predict_interval(y_pred, confidence=0.8)
    np.testing.assert_allclose(
        [(draws < lower).double().mean(0), (draws > upper).double().mean(0)], 0.1, atol=0.01
    )


def test_the_wrong_number_of_outputs_is_named():
    with pytest.raises(InputError, match="needs 10 outputs"):
        MixtureDensityLoss(2, 2)(torch.zeros(3, 9), torch.zeros(3, 2))


@pytest.mark.parametrize("mode", ["full", "low_rank", "diagonal"])
@pytest.mark.parametrize("d", [1, 2, 5])
def test_the_anchored_loss_is_the_likelihood_of_its_prediction(mode, d):
    loss = AnchoredMixtureLoss(d, K=3, mode=mode, reduction="none")
    Objective.of(loss).start({"x": torch.randn(200, 2), "y": torch.randn(200, d) @ torch.randn(d, d)})
    outputs, y = 0.3 * torch.randn(6, loss.n_outputs(d)), 0.3 * torch.randn(6, d)
    torch.testing.assert_close(
        loss(outputs, y), -loss.predict(outputs[None]).log_prob(y), rtol=1e-3, atol=1e-3
    )


@pytest.mark.parametrize("d", [1, 2, 4, 6])
def test_full_covariances_agree_on_every_path(d):
    loss = MixtureDensityLoss(2, d, "full")
    y_pred, y = torch.randn(3, loss.n_outputs(d)).double(), torch.randn(20, 3, d).double()
    log_weights, centres, factors = loss.components(y_pred)
    each = MultivariateNormal(centres, precision_matrix=factors.mT @ factors).log_prob(y.unsqueeze(-2))
    expected = (log_weights + each).logsumexp(-1)
    torch.testing.assert_close(loss.log_prob(y_pred[0], y[0, 0]), expected[0, 0])
    torch.testing.assert_close(loss.log_prob(y_pred, y[0]), expected[0])
    torch.testing.assert_close(loss.log_prob(y_pred.expand(20, -1, -1), y), expected)
    for law in (loss.distribution(y_pred), GaussianMixture(log_weights, centres, factors)):
        torch.testing.assert_close(law.log_prob(y), expected)
