"""Choosing a linear model's ridge penalty by cross-validation."""

import math
from dataclasses import replace
from typing import TYPE_CHECKING

import pandas as pd
import torch
from torch import Tensor

from torchregress._utils.batches import Batch
from torchregress.model import Method
from torchregress.tables import Rows, blocks

if TYPE_CHECKING:
    from torchregress.methods.setup import Setup

FOLDS = 5
_STRONGEST, _WEAKEST = 100.0, 0.03
"""The candidates fall from the first penalty to the second over the number of rows."""

_RATIO = math.sqrt(10)


def with_chosen_penalty(setup: "Setup") -> Method:
    """The method with the penalty whose fits have the least loss on the rows that they did not see."""
    method, rows = setup.method, setup.sample.training
    folds = _folds(getattr(setup.data, "seen", rows), method)
    held = folds[:, None] == folds.unique()
    weights = rows["member_weight"][:, :1]
    # Each fold is one member of an ensemble, so that all are fitted at once.
    training = rows | {"member_weight": weights * ~held / (weights * ~held).mean(0)}

    def penalised(penalty: float) -> Method:
        return replace(method, backbone=method.backbone.with_arguments(penalty=penalty))

    @torch.no_grad()
    def held_out_loss(penalty: float) -> float:
        with torch.enable_grad():
            model = setup.start(replace(penalised(penalty), members=held.shape[1]), training)
        losses = model.objective.validation_loss(model.outputs(rows), rows)
        return (losses.T * weights)[held].double().sum().nan_to_num(math.inf).item()

    count = math.ceil(math.log(_STRONGEST * len(folds) / _WEAKEST, _RATIO))
    return penalised(min((float(f"{_STRONGEST / _RATIO**k:.2g}") for k in range(count)), key=held_out_loss))


def _folds(batch: Batch, method: Method) -> Tensor:
    """Each row's fold, which it shares with its group, its copies or its period."""
    rows = Rows(pd.DataFrame(batch["x"].flatten(1).numpy()), batch["y"].numpy())
    rows.group = None if method.by_group else batch.get("group")
    rows.time = batch["time"].numpy() if "time" in batch else None
    return torch.from_numpy(blocks(rows, FOLDS, method.seed))
