"""The level of each factor against which a linear model's coefficients are measured."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from torchregress._utils.errors import InputError, unknown
from torchregress.tables.categories import Categories
from torchregress.tables.columns import Header, as_labels, kind_of
from torchregress.tables.encoder import Encoder

FIRST, COMMONEST = "first", "commonest"
OTHERS = "(others)"
"""The key that stands for every factor that is not named."""


def linear_encoder(features: pd.DataFrame, y: np.ndarray | None, base: Any = None, **timing: str) -> Encoder:
    """The encoder of a linear model, with the chosen base levels.

    Args:
        base: "first", in alphabetical order, or "commonest". Or a mapping from columns to one of those or to
            a level. A column of numbers that it names becomes a factor, and `OTHERS` stands for the rest.
        timing: The `time` and `series` of `Encoder.fit`.

    Examples:
        >>> table = pd.DataFrame({"area": list("abbcab"), "band": [1, 2, 1, 2, 2, 1]})
        >>> linear_encoder(table, None, {"area": "commonest", "band": 2}).names
        ['area=a', 'area=c', 'band=1']
    """
    features = features.rename(columns=str)
    choices = dict(base) if isinstance(base, Mapping) else {OTHERS: FIRST if base is None else base}
    usual = choices.pop(OTHERS, FIRST)
    if usual not in (FIRST, COMMONEST):
        raise InputError(
            f"backbone.base must be {FIRST}, {COMMONEST}, or levels by column such as "
            f"'backbone.base={{area: C}}', not {usual!r}."
        )
    header = Header(features.columns)
    choices = {header.find(str(name), "feature"): level for name, level in choices.items()}
    factors = {name: "category" for name in choices if kind_of(features[name]) == "number"}
    encoder = Encoder.fit(features.astype(factors) if factors else features, y=y, linear=True, **timing)
    if others := sorted(choices.keys() - encoder.categories.keys()):
        raise InputError(
            f"Column {others[0]!r} has no levels to choose a base from ({encoder.readings[others[0]]}). "
            "Take it out of backbone.base."
        )
    categories = {
        name: _rebased(name, each, choices.get(name, usual)) for name, each in encoder.categories.items()
    }
    readings = encoder.readings | {name: each.describe() for name, each in categories.items()}
    return replace(encoder, categories=categories, readings=readings)


def _rebased(name: str, categories: Categories, choice: Any) -> Categories:
    assert categories.reference is not None
    proportions = dict(zip(categories.levels, categories.shares, strict=True))
    proportions = dict(sorted((proportions | {categories.reference: 1 - sum(categories.shares)}).items()))
    label = as_labels(pd.Series([choice], dtype=object), categories.apart)[1][0]
    if choice == FIRST and label not in proportions:
        return categories
    if choice == COMMONEST and label not in proportions:
        # Rounded, so that the first of two equally common levels wins.
        label = max(proportions, key=lambda level: round(proportions[level], 12))
    if label not in proportions:
        raise unknown(f"base level of {name!r},", choice, proportions)
    del proportions[label]
    return replace(categories, levels=list(proportions), reference=label, shares=list(proportions.values()))
