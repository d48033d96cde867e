import numpy as np
import pytest
import torch
from lightning.pytorch import Trainer
from sklearn.linear_model import Ridge
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from torchregress import Regressor
from torchregress._utils.errors import InputError
from torchregress._utils.linalg import ridge
from torchregress.backbones import MLP
from torchregress.constraints import NonNegativeHead
from torchregress.data import Batches
from torchregress.losses import GaussianNLLLoss, MSELoss
from torchregress.methods import BestWeights, RegressionModule
from torchregress.methods.config import compose
from torchregress.methods.soap import SOAP
from torchregress.methods.start import choose_components

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")


def trainer(epochs, **options):
    quiet = dict.fromkeys(
        ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False
    )
    return Trainer(max_epochs=epochs, accelerator="cpu", **quiet, **options)


def test_ridge_is_scikit_learns_at_the_penalty_it_chose():
    x, weights = torch.randn(60, 20).double(), torch.rand(60).double()
    y = x[:, :2] + torch.randn(60, 2)
    slopes, intercepts, penalties = ridge(x, y, weights)
    peer = Ridge(penalties.numpy()).fit(x, y, (weights / weights.mean()).numpy())
    np.testing.assert_allclose(slopes.T, peer.coef_, atol=1e-8)
    np.testing.assert_allclose(intercepts, peer.intercept_, atol=1e-8)


def test_soap_solves_an_ill_conditioned_problem_that_adam_cannot_in_as_many_steps():
    x = torch.randn(200, 10) * torch.logspace(0, -2, 10) @ torch.linalg.qr(torch.randn(10, 10)).Q
    y = x @ torch.randn(2, 10, 3)

    def final_loss(kind):
        weight = nn.Parameter(torch.zeros(2, 10, 3))
        optimizer = kind([weight], lr=0.1)
        schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, 150)
        for _ in range(150):
            optimizer.zero_grad()
            (loss := (x @ weight - y).square().mean()).backward()
            optimizer.step()
            schedule.step()
        return loss.item()

    assert final_loss(SOAP) < final_loss(torch.optim.Adam) / 100


@pytest.mark.parametrize("modes", [1, 2, 4])
def test_k_is_the_number_of_modes(modes):
    x = torch.randn(1500, 3)
    y = x[:, :2] + 8 * torch.tensor([[0, 0], [1, 0], [0, 1], [1, 1]])[torch.randint(modes, (1500,))]
    assert choose_components({"x": x, "y": y + torch.randn(1500, 2)}) == modes


def test_each_member_ends_on_its_own_best_weights():
    """Training helps the first member's validation rows, and harms the second's."""
    x = torch.randn(400, 1)
    halves = torch.stack([torch.arange(400) < 200, torch.arange(400) >= 200], 1)
    validation = {"x": x, "y": x * halves[:, :1] - x * halves[:, 1:], "member_weight": 2.0 * halves}
    module = RegressionModule(MLP(1, 1, 1, members=2, width=8, depth=1), MSELoss())
    best = BestWeights(validation, patience=10, separately=True)
    batches = Batches({"x": x, "y": x, "member_weight": torch.ones(400, 2)}, 100)
    trainer(10, callbacks=[best], limit_val_batches=0).fit(module, batches)
    first, second = module(x).detach()
    assert (first - x).square().mean() < 0.05
    assert not second.any() and best.best_epoch[1] == -1


def test_the_module_trains_a_users_network_in_a_users_trainer():
    x = torch.randn(512, 1)
    loader = DataLoader(TensorDataset(x, 2 * x + 0.5 * torch.randn(512, 1)), batch_size=128, shuffle=True)
    module = RegressionModule(
        nn.Linear(1, 2), GaussianNLLLoss(), optimizer=lambda p: torch.optim.Adam(p, 0.2)
    )
    fitter = trainer(25)
    fitter.fit(module, loader, loader)
    mean, log_variance = module(torch.ones(1, 1))[0].tolist()
    assert (mean, np.exp(log_variance / 2)) == pytest.approx((2, 0.5), abs=0.1)
    assert fitter.callback_metrics["val_loss"] == pytest.approx(0.726, abs=0.1)
    assert (RegressionModule(nn.Linear(1, 1), MSELoss(), NonNegativeHead(nn.Identity()))(x) >= 0).all()


def test_the_network_learns_what_the_linear_start_cannot():
    rng = np.random.default_rng(0)
    x = rng.uniform(-2, 2, (3000, 2))
    mean, sd = np.sin(3 * x[:, 0]), 0.1 * np.exp(x[:, 1] / 2)
    y = rng.normal(mean, sd)
    law = Regressor("gaussian").fit(x[:1500], y[:1500]).predict_distribution(x[1500:])
    entropy = np.mean(np.log(sd[1500:]) + 0.5 * np.log(2 * np.pi * np.e))
    assert -law.log_prob(torch.tensor(y[1500:])).mean() < entropy + 0.12


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "mnd"}, "Did you mean 'mdn'"),
        ({"coverage": 90}, "between 0 and 1"),
        ({"method.member": 2}, "Did you mean 'method.members'"),
        ({"method.members": 0}, "whole number"),
        ({"trainer.max_epochs": "many"}, "whole number"),
        ({"point": "avg"}, "Unknown point"),
    ],
)
def test_bad_options_name_the_cure(options, message):
    with pytest.raises(InputError, match=message):
        compose(options)
