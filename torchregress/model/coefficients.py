"""A linear model's coefficients, in the user's units."""

from collections.abc import Sequence

import pandas as pd
import torch
from torch import Tensor

from torchregress._utils.errors import InputError
from torchregress.backbones import Backbone, Linear
from torchregress.distributions import Law
from torchregress.losses import Likelihood, Loss, Objective
from torchregress.tables import Encoder


@torch.no_grad()
def coefficients(
    backbone: Backbone, loss: Loss, encoder: Encoder, line: Sequence[Tensor], targets: list[str]
) -> pd.DataFrame:
    """A row for the intercept and for each term, and a column for each target, or each target and level.

    Args:
        line: The intercept and the slope, each (d,), of the map from training units to the user's.
    """
    if not isinstance(backbone, Linear):
        raise InputError("Only a linear model has coefficients. Use backbone=linear.")
    slopes, intercepts = backbone.slopes.double().mean(0), backbone.intercepts.double().mean((0, 1))
    slopes, intercepts = Objective.of(loss).effects(slopes, intercepts[: slopes.shape[1]])
    if not isinstance(loss, Likelihood) and isinstance(law := loss.predict(backbone.intercepts), Law):
        # A mixture or a flow is not centred on its location.
        intercepts = law.mean[0].double()
    names = [f"{name} at {level:g}" for level in getattr(loss, "levels", ()) for name in targets] or targets
    if slopes.shape[1] != len(names):
        raise InputError("This method's prediction is not linear in the features. Use method=gaussian.")
    centre, spread = (part.repeat(len(names) // len(targets)) for part in line)
    if loss.log_link:
        intercepts = intercepts + spread.log()
    else:
        slopes, intercepts = spread * slopes, centre + spread * intercepts
    terms = encoder.coefficients(slopes.numpy(force=True), intercepts.numpy(force=True))
    return pd.DataFrame.from_dict(terms, orient="index", columns=names)
