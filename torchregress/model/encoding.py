"""From rows to a network's batches."""

import pandas as pd
import torch
from torch import Tensor
from torch.distributions import constraints

from torchregress._utils.batches import Batch
from torchregress.distributions.point_masses import PointMasses, find_point_masses
from torchregress.distributions.scaling import TargetScaler
from torchregress.losses import Loss
from torchregress.model.config import Spec
from torchregress.model.fingerprints import fingerprints
from torchregress.model.heads import declared_range
from torchregress.model.parts import has_law
from torchregress.model.targets import ROWS_FOR_LIMITS, limits
from torchregress.tables import Encoder, Rows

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
    # A rate grows with its exposure, and a censored target lies beyond what was seen.
    if not rows.extras.keys() & {"lower", "exposure"} and not encoder.linear:
        kept["range"] = [rows.y.min(0).tolist(), rows.y.max(0).tolist()]
    return kept | {"fingerprints": fingerprints(rows, encoder)}


def fit_scaler(
    spec: Spec, loss: Loss, encoder: Encoder, rows: Rows
) -> tuple[TargetScaler, PointMasses | None]:
    """The map to training units and the targets' point masses, if any, fitted to the training rows."""
    y = torch.tensor(rows.y)
    scaler = TargetScaler(y.shape[1])
    values = _point_masses(spec, rows)
    tied = torch.stack([torch.isin(column, own) for column, own in zip(y.T, values, strict=True)], 1)
    low, high = declared_range(spec["constraint"], y.shape[1])
    # A point mass at an end of the training range bounds the target already.
    low = low.masked_fill(tied.take_along_dim(y.argmin(0, True), 0)[0], -torch.inf)
    high = high.masked_fill(tied.take_along_dim(y.argmax(0, True), 0)[0], torch.inf)
    bounded = bool(low.isfinite().any() or high.isfinite().any())
    # Coefficients, the targets' errors and heads all presume an affine scale.
    affine = encoder.linear or "y_error" in rows.extras or (bounded and not has_law(loss))
    bend = spec["method"]["bend"] and not affine
    if loss.support is constraints.real and (bounded or bend):
        some = torch.randperm(len(y), generator=torch.Generator().manual_seed(0))
        # The scale is for the other values, however few they are.
        some = some[tied.all(1)[some].argsort(stable=True)][:_ROWS_FOR_SHAPE]
        x = torch.from_numpy(encoder.transform(rows.features.iloc[some.numpy()]))
        if bounded:
            scaler.range.fit(low, high, x, y[some], opened=has_law(loss))
        if bend:
            scaler.fit_transforms(x, y.masked_fill(tied, torch.nan)[some])
    scaler.fit(y, loss.support)
    return scaler, PointMasses.fit(y, values, scaler) if tied.any() else None


def _point_masses(spec: Spec, rows: Rows) -> list[Tensor]:
    y = torch.tensor(rows.y)
    if not spec["method"].get("point_masses"):
        return [column[:0] for column in y.T]
    blocks = None
    if rows.group is not None and not spec["calibration"]["mondrian"]:
        blocks = torch.tensor(pd.factorize(rows.group)[0])
    elif rows.time is not None:
        blocks = torch.tensor(rows.time > rows.time.mean()).long()
    if blocks is not None and len(blocks.unique()) < 2:
        blocks = None
    return [find_point_masses(column, blocks) for column in y.T]


def encode(rows: Rows, encoder: Encoder, scaler: TargetScaler, masses: PointMasses | None = None) -> Batch:
    """Rows in training units, as float32.

    A target on a point mass gets a random latent value from its interval. `lower` and `upper` give the
    interval itself, for a loss that can compute its probability.
    """
    batch = {name: torch.tensor(value) for name, value in rows.extras.items()}
    batch["x"] = torch.from_numpy(encoder.transform(rows.features))
    if rows.x_error is not None:
        batch["x_error"] = torch.tensor(encoder.transform_error(rows.features, rows.x_error))
    if rows.y is not None:
        batch["y"] = torch.tensor(rows.y)
    batch |= {name: scaler.encode(batch[name]) for name in batch.keys() & {"y", "lower", "upper"}}
    if masses is not None and rows.y is not None:
        batch |= _latent(torch.tensor(rows.y), scaler, masses)
    if "y_error" in batch:
        batch["y_error"] = batch["y_error"] / scaler.spread.cpu()
    return {name: value.float() for name, value in batch.items()}


def _latent(y: Tensor, scaler: TargetScaler, masses: PointMasses) -> Batch:
    # The rows of a streamed file may pass the ends that its sample showed.
    y = y.clamp(*masses.ends)
    level = torch.rand(y.shape, generator=torch.Generator().manual_seed(0), dtype=y.dtype)
    lower, upper = masses.interval(y, scaler)
    return {"y": masses.dequantise(y, level, scaler)[0], "lower": lower, "upper": upper}
