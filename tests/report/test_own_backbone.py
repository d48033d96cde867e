"""Reports on models whose inputs are no table, or whose backbone or constraint rules some remedies out."""

import numpy as np
import pandas as pd
import pytest
import torch
from lightning.pytorch import LightningDataModule
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from torchregress import Regressor
from torchregress.methods import fit
from torchregress.methods.building import compose_with
from torchregress.report import Verdict, report_model
from torchregress.report.evaluation import evaluate, gather
from torchregress.tables import Rows

QUICK = {"trainer.max_epochs": 0, "trainer.progress": False, "method.members": 1}


class RowMeans(nn.Module):
    """The right features for `images`. It counts the rows that it is given."""

    seen = 0

    def forward(self, x):
        RowMeans.seen += len(x)
        return x.flatten(1).unflatten(1, (3, -1)).mean(-1)


def images(n, seed=0):
    """The first row's brightness sets the target, and the second row's sets its noise."""
    generator = torch.Generator().manual_seed(seed)
    brightness = torch.randn(n, 3, generator=generator)
    x = 50 + brightness[:, None, :, None] + 0.01 * torch.randn(n, 1, 3, 4, generator=generator)
    noise = (1 + 4 * (brightness[:, 1] > 0.85)) * torch.randn(n, generator=generator)
    return x, 10 * brightness[:, 0] + noise


class Images(LightningDataModule):
    def train_dataloader(self):
        return DataLoader(TensorDataset(*images(1500)), 100)

    def test_dataloader(self):
        return DataLoader(TensorDataset(*images(800, 1)), 100)


def on_images(backbone=None):
    fitted = fit(compose_with(QUICK | {"method": "mse"}, backbone), Images())
    return fitted.model, fitted.data.held_out("test", fitted.model.embed)


def test_a_batch_of_learned_features_is_counted_and_sliced(tmp_path):
    model, test = on_images(RowMeans())
    figures, findings = report_model(tmp_path / "report.html", model, test)
    assert figures["n_test"] == 800
    assert figures["coverage"] == pytest.approx(model.region(test).contains(test["y"]).double().mean())
    assert figures["rmse"] == pytest.approx((0.8 + 0.2 * 25) ** 0.5, rel=0.15)
    assert findings["slices"].verdict is Verdict.FAIL
    assert "learned feature 1, part 5 of 5" in findings["slices"].text
    assert findings["ood"].verdict is Verdict.SKIPPED and "no columns to move" in findings["ood"].text
    assert "a linear fit to its learned features" in findings["scores"].text


def test_arrays_go_through_the_backbone_once_and_the_remedy_keeps_it(tmp_path):
    model = Regressor("mse", backbone=RowMeans(), options=QUICK).fit(*images(1500))
    RowMeans.seen = 0
    assert "slices" in model.report(*images(800, 1), tmp_path / "report.html")["problems"]
    assert RowMeans.seen == 800
    assert "backbone=your_backbone)" in (tmp_path / "report.html").read_text("utf-8")


def test_flattened_inputs_keep_their_units_and_can_be_moved():
    evidence = gather(*on_images())
    assert evidence.features == [f"input {index}" for index in range(12)] and not evidence.learned
    torch.testing.assert_close(evidence.x.sort(0).values.float(), images(800, 1)[0].flatten(1).sort(0).values)
    assert evidence.growth == pytest.approx({2: 1, 4: 1})


def test_a_table_keeps_its_columns_under_any_backbone():
    x, y = images(600)
    table = pd.DataFrame(RowMeans()(x).numpy(), columns=["a", "b", "c"])
    model = Regressor("gaussian", backbone=nn.Identity(), options=QUICK).fit(table[:400], y[:400]).model_
    rows = Rows.from_arrays(table[400:], y[400:])
    evidence = gather(model, rows)
    assert evidence.features == ["a", "b", "c"] and evidence.growth
    assert evaluate(model, rows)["nll"] == pytest.approx(evaluate(model, model.batch(rows))["nll"])


@pytest.mark.parametrize(
    ("arguments", "offered", "refused"),
    [
        ({"backbone": nn.Identity()}, {"mdn", "sls", "quantile"}, {"simex", "poisson"}),
        ({"options": {"constraint": "simplex"}}, {"huber"}, {"mdn", "gaussian", "quantile"}),
        ({"options": {"constraint": "bounded"}}, {"mdn", "quantile"}, {"gamma", "tweedie"}),
        ({"options": {"backbone": "monotone", "backbone.increasing": "x0"}}, {"gaussian"}, {"simex"}),
    ],
)
def test_only_methods_that_would_train_are_offered(arguments, offered, refused):
    rng = np.random.default_rng(0)
    x, y = pd.DataFrame(rng.normal(size=(200, 2))).add_prefix("x"), rng.dirichlet([2, 2], 200)
    arguments = arguments | {"options": QUICK | arguments.get("options", {})}
    usable = set(gather(Regressor("mse", **arguments).fit(x, y).model_, Rows.from_arrays(x, y)).usable)
    assert offered <= usable and not refused & usable
