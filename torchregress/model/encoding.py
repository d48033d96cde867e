"""From rows to a network's batches."""

import torch
from torch.distributions import constraints

from torchregress.losses import Loss
from torchregress.losses.base import Batch
from torchregress.model.fingerprints import fingerprints
from torchregress.model.heads import declared_range
from torchregress.model.parts import has_law
from torchregress.model.targets import ROWS_FOR_LIMITS, limits
from torchregress.spec import Spec
from torchregress.tables import Encoder, Rows
from torchregress.units import Units

_ROWS_FOR_SHAPE = 5000


def roles(rows: Rows) -> set[str]:
    """The columns with a role that only some methods read."""
    return set(rows.extras) - {"weight"} | ({"x_error"} if rows.x_error is not None else set())


def describe(rows: Rows, encoder: Encoder) -> Spec:
    """What a model keeps of its training rows, under "data" in its spec."""
    assert rows.y is not None
    kept = {"encoder": encoder.state(), "targets": rows.targets, "given": sorted(roles(rows))}
    # The values of censored or noisy targets say little of the true ones.
    if len(rows) >= ROWS_FOR_LIMITS and not rows.extras.keys() & {"lower", "y_error"}:
        kept["limits"] = limits(rows.y)
    return kept | {"fingerprints": fingerprints(rows, encoder)}


def fit_units(spec: Spec, loss: Loss, encoder: Encoder, rows: Rows) -> Units:
    """The map to training units, fitted to the training rows."""
    y = torch.tensor(rows.y)
    units = Units(y.shape[1])
    low, high = declared_range(spec["constraint"], y.shape[1])
    bounded = bool(low.isfinite().any() or high.isfinite().any())
    # Coefficients, the targets' errors and heads all presume an affine scale.
    affine = encoder.linear or "y_error" in rows.extras or (bounded and not has_law(loss))
    bend = spec["method"]["bend"] and not affine
    if loss.support is constraints.real and (bounded or bend):
        some = torch.randperm(len(y), generator=torch.Generator().manual_seed(0))[:_ROWS_FOR_SHAPE]
        x = torch.from_numpy(encoder.transform(rows.features.iloc[some.numpy()]))
        if bounded:
            units.range.fit(low, high, x, y[some], opened=has_law(loss))
        if bend:
            units.fit_knees(x, y[some])
    units.fit(y, loss.support)
    return units


def encode(rows: Rows, encoder: Encoder, units: Units) -> Batch:
    """Rows in training units, as float32."""
    batch = {name: torch.tensor(value) for name, value in rows.extras.items()}
    batch["x"] = torch.from_numpy(encoder.transform(rows.features))
    if rows.x_error is not None:
        batch["x_error"] = torch.tensor(encoder.transform_error(rows.features, rows.x_error))
    if rows.y is not None:
        batch["y"] = torch.tensor(rows.y)
    batch |= {name: units.encode(batch[name]) for name in batch.keys() & {"y", "lower", "upper"}}
    if "y_error" in batch:
        batch["y_error"] = batch["y_error"] / units.spread.cpu()
    return {name: value.float() for name, value in batch.items()}
