"""What a model learns of its targets before training: their scale, their point masses and their limits."""

import numpy as np
import torch
from torch import Tensor
from torch.distributions import constraints

from torchregress._utils.batches import Batch
from torchregress._utils.layers import Float64Buffers
from torchregress.distributions.point_masses import PointMasses, find_point_masses
from torchregress.distributions.scaling import TargetScaler
from torchregress.losses import Loss
from torchregress.model.imputation import with_placeholders
from torchregress.model.method import Method

ROWS_FOR_LIMITS = 100
"""A limit that n rows have kept to costs at most 1 / (e n) of coverage, on average."""

_ROWS_FOR_SHAPE = 5000
_LABELS = ("group", "time", "row")


def fit_scaler(method: Method, loss: Loss, rows: Batch) -> tuple[TargetScaler, PointMasses | None]:
    """The map to training units and the targets' point masses, if any, from the training rows."""
    y = rows["y"]
    scaler = TargetScaler(y.shape[1])
    blocks = _blocks(method, rows)
    # A stand-in for a missing target repeats another row's value, which makes that no point mass.
    observed = rows.get("observed", torch.ones_like(y, dtype=torch.bool))
    values = [
        find_point_masses(column[own], None if blocks is None else blocks[own])
        if method.point_masses
        else column[:0]
        for column, own in zip(y.T, observed.T, strict=True)
    ]
    tied = torch.stack([torch.isin(column, own) for column, own in zip(y.T, values, strict=True)], 1)
    low, high = method.constraint.range(y.shape[1])
    # A point mass at an end of the training range bounds the target already.
    low = low.masked_fill(tied.take_along_dim(y.argmin(0, True), 0)[0], -torch.inf)
    high = high.masked_fill(tied.take_along_dim(y.argmax(0, True), 0)[0], torch.inf)
    bounded, density = bool(low.isfinite().any() or high.isfinite().any()), loss.predicts == "distribution"
    # Coefficients, the targets' errors and heads all presume an affine scale.
    affine = method.linear or "y_error" in rows or (bounded and not density)
    bend = method.bend and not affine
    if loss.support is constraints.real and (bounded or bend):
        some = torch.randperm(len(y), generator=torch.Generator().manual_seed(0))
        # The scale is for the other values, however few they are.
        some = some[tied.all(1)[some].argsort(stable=True)][:_ROWS_FOR_SHAPE]
        if bounded:
            scaler.range.fit(low, high, rows["x"][some], y[some], opened=density)
        if bend:
            scaler.fit_transforms(rows["x"][some], y.masked_fill(tied, torch.nan)[some])
    scaler.fit(y, loss.support)
    return scaler, PointMasses.fit(y, values, scaler) if tied.any() else None


def scale(batch: Batch, scaler: TargetScaler, masses: PointMasses | None) -> Batch:
    """Rows in training units and float32, each entry on the device that it came on. `x` is left alone.

    A target on a point mass gets a random latent value from its interval. `lower` and `upper` give the
    interval itself, for a loss that can compute its probability.
    """
    home, own = batch["y"].device, scaler.centre
    targets = {name: batch[name].to(own.device).to(own) for name in batch.keys() & {"y", "lower", "upper"}}
    if masses is None:
        targets = {name: scaler.encode(value) for name, value in targets.items()}
    else:
        # The rows of a stream may pass the ends that its sample showed.
        y = targets["y"].clamp(*masses.ends)
        level = torch.rand(y.shape, generator=torch.Generator().manual_seed(0), dtype=y.dtype).to(y)
        lower, upper = masses.interval(y, scaler)
        targets = {"y": masses.dequantise(y, level, scaler)[0], "lower": lower, "upper": upper}
    if "entry" in batch:
        targets["entry"] = scaler.encode(batch["entry"][:, None])[:, 0]
    if "y_error" in batch:
        targets["y_error"] = batch["y_error"].to(own.device) / scaler.spread
    others = {name: value for name, value in batch.items() if name not in ("x", *_LABELS)}
    scaled = {name: value.float().to(home) for name, value in (others | targets).items()}
    return with_placeholders({"x": batch["x"]} | scaled, batch["y"])


class Limits(Float64Buffers):
    """Undeclared limits that the training and calibration targets have all kept to.

    Attributes:
        non_negative, whole: Whether each target is never negative, and always whole, (d,).
        confines: Whether a distribution keeps to the sign too. That of a model of format 1 does not.
        seen: Each target's least and greatest value, (2, d), or infinite ones where that is no guide.
        widest: What `Objective.narrowed` keeps the network's distribution within, (d,).

    Examples:
        >>> limits = Limits(1)
        >>> limits.fit({"y": torch.arange(100.0).double()[:, None]}, inferred=True, extrapolates=False)
        >>> [end.item() for end in limits.interval(torch.tensor([[-1.3]]), torch.tensor([[1e9]]))]
        [0.0, 198.0]
    """

    non_negative: Tensor
    whole: Tensor
    confines: Tensor
    seen: Tensor
    widest: Tensor

    def __init__(self, d: int) -> None:
        super().__init__()
        for name in ("non_negative", "whole"):
            self.register_buffer(name, torch.zeros(d, dtype=torch.bool))
        self.register_buffer("confines", torch.tensor(True))
        self.register_buffer("seen", torch.tensor([[-torch.inf], [torch.inf]]).double().repeat(1, d))
        self.register_buffer("widest", torch.full((d,), torch.inf, dtype=torch.float64))

    def fit(self, rows: Batch, inferred: bool, extrapolates: bool) -> None:
        """Learn the limits of the training rows.

        Args:
            inferred: Whether signs and whole numbers count, as they do unless a range is declared.
            extrapolates: Whether the model is a straight line, which keeps to no limit.
        """
        y = rows["y"]
        if extrapolates:
            return
        # The values of censored or noisy targets say little of the true ones.
        if inferred and len(y) >= ROWS_FOR_LIMITS and not rows.keys() & {"lower", "y_error"}:
            self.non_negative.fill_(True), self.whole.fill_(True)
        # A rate grows with its exposure, and a censored target lies beyond what was seen.
        if not rows.keys() & {"lower", "exposure", "entry"}:
            self.seen.copy_(y[:1])
        self.admit(y)

    def admit(self, y: Tensor) -> None:
        """Give up or widen the limits that some targets, (n, d), break."""
        y = y.to(self.seen.device)
        self.non_negative = self.non_negative & (y >= 0).all(0)
        self.whole = self.whole & (y == y.round()).all(0)
        self.seen = torch.stack([self.seen[0].minimum(y.amin(0)), self.seen[1].maximum(y.amax(0))])

    def point(self, values: Tensor) -> Tensor:
        """Finite values, (..., d), clipped to the range `seen`, widened by its own length at each end.

        A mean or a bound that lies further out says more of a distribution's assumed tail than of any data.
        An infinite bound stays, since it says that calibration vouches for none.
        """
        least, most = self.seen.to(values)
        values = values.clamp(2 * least - most, 2 * most - least).where(values.isfinite(), values)
        return values.clamp(min=0).where(self.non_negative, values)

    def interval(self, lower: Tensor, upper: Tensor) -> tuple[Tensor, Tensor]:
        """Intervals, (n, d), without the values that the limits rule out."""
        rounded = self.whole & (lower.ceil() <= upper)
        # Adding zero turns the -0.0 of rounding up into 0.0.
        lower, upper = (lower.ceil() + 0).where(rounded, lower), upper.floor().where(rounded, upper)
        return self.point(lower), self.point(upper)


def _blocks(method: Method, rows: Batch) -> Tensor | None:
    """Each row's group, or its half of the period, if the rows are not independent."""
    if "group" in rows and not method.by_group:
        blocks = torch.from_numpy(np.unique(rows["group"].astype(str), return_inverse=True)[1])
    elif "time" in rows:
        blocks = (rows["time"] > rows["time"].mean()).long()
    else:
        return None
    return blocks if blocks.any() else None
