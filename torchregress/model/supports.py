"""How a trend or a drift may move each target of a model, and leave it a value that it can take."""

import math

import torch
from torch import Tensor

from torchregress.calibration import OnlineConformal
from torchregress.calibration.online import unadjusted
from torchregress.model.model import Model
from torchregress.model.trend import Form
from torchregress.predictions import Prediction
from torchregress.regions.adjusted import Adjustment


def counted_targets(model: Model) -> Tensor:
    """Whether each target has point masses on a run of whole numbers, and no other kind of value: (d,)."""
    if model.masses is None:
        return torch.zeros_like(model.limits.whole)
    return model.limits.whole & (model.masses.step == 1) & model.masses.latent.values[:, 0].isfinite()


def movable_targets(model: Model, prediction: Prediction) -> Tensor:
    """Whether updates may move and stretch each target's regions, (d,). The others have their level alone."""
    calibrator = model.region_calibrator
    corrects = calibrator.corrects if isinstance(calibrator, OnlineConformal) else True
    # Proportions that moved apart would no longer add up.
    allowed = corrects and model.method.constraint.total is None
    return (counted_targets(model) | ~_has_inner_masses(model, unadjusted(prediction[:1]))) & allowed


def trend_forms(model: Model, prediction: Prediction) -> list[Form]:
    """The trends that leave each target's support and point masses in place, or a lone target whole."""
    own = unadjusted(prediction[:1])
    if len(model.targets) == 1 and counted_targets(model).item():
        return ["none" if own.high.isfinite().item() else "any"]
    held = _has_inner_masses(model, own) | own.high[0].isfinite()
    # A trend reaches counts through their exposure.
    held |= model.loss.support.is_discrete and "exposure" not in model.loss.roles
    forms: dict[float, Form] = {-math.inf: "any", 0.0: "proportional"}
    lows = own.low[0].masked_fill(held, math.nan).tolist()
    return [forms.get(low, "none") for low in lows]


def _has_inner_masses(model: Model, own: Adjustment) -> Tensor:
    if model.masses is None:
        return torch.zeros_like(own.whole[0])
    values = model.masses.latent.values
    return ((own.low[0, :, None] < values) & (values < own.high[0, :, None])).any(1)
