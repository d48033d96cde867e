"""From a simulator's output, of any shape, to a network's inputs, and whether it is like the simulations."""

import math
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from torchregress._utils.batches import chunks
from torchregress._utils.errors import InputError
from torchregress._utils.layers import Float64Buffers
from torchregress.distributions.priors import on_cpu
from torchregress.inference.powers import PowerTransform
from torchregress.tables import ENVELOPE_COLUMNS, SAMPLE_ROWS, Envelope, Scaler

ROWS_AT_ONCE = 1024
EVENTS_AT_ONCE = 2**17
ROUNDING = 1e-15
"""A column whose range is no larger than this proportion of its size is constant."""

COMPONENTS = 16
LANDMARKS = 512
MOST_HELD_OUT = 4000
LEVEL = 0.999
"""The largest distance would not do, since one corrupt simulation would hide all observations like it."""


def as_numbers(name: str, values: Any) -> Tensor:
    """A tensor, array or table as float64 on the CPU, with rows on the first axis."""
    try:
        values = (
            values if isinstance(values, Tensor) else torch.from_numpy(np.array(values, dtype=np.float64))
        )
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be an array of numbers: {error}") from None
    if not values.ndim or not values.numel():
        raise InputError(f"{name} has shape {tuple(values.shape)}. Give at least one row.")
    return on_cpu(values.detach())


class Summaries(nn.Module):
    """Transforms each simulation by a power, flattens or embeds it, and drops the entries that never varied.

    An embedding is given float32 with one power, mean and deviation for all entries, which keeps any
    symmetry among them. An observation is first clamped to the simulations' range, widened by its own
    length at each end: each entry's range, or for an embedding the overall one. Further out the networks know
    nothing, and their arithmetic would overflow.

    Args:
        shape: The shape of one simulation.
        size: The size of its flattened or embedded form.
    """

    centre: Tensor
    spread: Tensor
    varies: Tensor
    low: Tensor
    high: Tensor

    def __init__(self, shape: list[int], size: int, embedding: nn.Module | None) -> None:
        super().__init__()
        self.shape, self.embedding = shape, deepcopy(embedding)
        self.power = PowerTransform(self._scaled_apart())
        for end in ("low", "high"):
            self.register_buffer(end, torch.zeros(self._scaled_apart(), dtype=torch.float64))
        self.register_buffer("centre", torch.zeros((), dtype=torch.float64))
        self.register_buffer("spread", torch.ones((), dtype=torch.float64))
        self.register_buffer("varies", torch.ones(size, dtype=torch.bool))
        if self.embedding is not None:
            self.embedding.cpu().float()
        self.eval()

    @classmethod
    def of(cls, x: Tensor, embedding: nn.Module | None) -> Self:
        """Summaries for simulations shaped like `x`, which are yet to be fitted."""
        return cls(list(x.shape[1:]), 0, embedding)

    @staticmethod
    def read(name: str, x: Any) -> Tensor:
        """A user's simulations as one tensor."""
        return as_numbers(name, x)

    @staticmethod
    def succeeded(x: Tensor) -> Tensor:
        """Whether each simulation is finite, (n,)."""
        return x.reshape(len(x), -1).isfinite().all(1)

    @staticmethod
    def join(parts: Sequence[Tensor]) -> Tensor:
        """Batches of simulations as one."""
        if len(shapes := {tuple(part.shape[1:]) for part in parts}) > 1:
            raise InputError(
                f"Simulations must have one shape, not {sorted(shapes)}. For a varying number of events, "
                "give embedding=SetEncoder(features)."
            )
        return torch.cat(list(parts))

    def fit_scale(self, x: Tensor, z: Tensor | None) -> None:
        """Find the simulations' range and scale and, given their parameters, their powers."""
        if z is not None:
            self.power.fit(x, z)
        x = self.power(x)
        self.centre, self.spread = x.mean(), x.std().clamp(min=1e-300)
        self._set_range(*x.aminmax(dim=0 if self.embedding is None else None))

    @property
    def n_entries(self) -> int:
        return math.prod(self.shape)

    def entries(self, x: Tensor) -> Tensor:
        """What describes each simulation before any embedding, (n, n_entries)."""
        return self.power(x).reshape(len(x), -1)

    def scaled(self, x: Tensor) -> Tensor:
        """What an embedding is given."""
        return ((self._bounded(x) - self.centre) / self.spread).float()

    @torch.no_grad()
    def vectors(self, x: Tensor) -> Tensor:
        if self.embedding is None:
            return self._bounded(x).reshape(len(x), -1)
        vectors = torch.cat([self.embedding(self.scaled(x[rows])) for rows in chunks(len(x), self._step(x))])
        if vectors.ndim != 2 or len(vectors) != len(x):
            raise InputError(
                f"An embedding must map {tuple(x.shape)} to (rows, size), not {tuple(vectors.shape)}."
            )
        return vectors.double()

    def select(self, x: Tensor) -> Tensor:
        """Note which entries vary among the simulations, and return those."""
        vectors = self.vectors(x)
        self.varies = (vectors != vectors[0]).any(0)
        if not self.varies.any():
            raise InputError(
                "x, or its embedding, is the same in every simulation, so it says nothing of theta."
            )
        return vectors[:, self.varies]

    def observations(self, x_observed: Any) -> Tensor:
        """Finite observations (n, *shape) or (n, m, *shape), as (n, m, *shape)."""
        x = self._by_parameter(self.read("x_observed", x_observed))
        if not (finite := self.succeeded(x.flatten(0, 1)).view(len(x), -1).all(1)).all():
            raise InputError(
                f"Observations {(~finite).nonzero()[:10, 0].tolist()} hold NaN or infinity. Leave them out."
            )
        return x

    def forward(self, x: Tensor) -> Tensor:
        """From observations (n, m, *shape) to (n, m, size)."""
        return self.vectors(x.flatten(0, 1))[:, self.varies].unflatten(0, x.shape[:2])

    def _by_parameter(self, x: Tensor) -> Tensor:
        shape = list(x.shape)
        if shape[1:] == self.shape:
            return x[:, None]
        if len(shape) < 2 or shape[2:] != self.shape:
            entry = "".join(f", {size}" for size in self.shape)
            raise InputError(
                f"The observations have shape {tuple(shape)}. Give (n{entry}), or (n, m{entry}) for m "
                "observations of each parameter. A single one is x[None]."
            )
        return x

    def _scaled_apart(self) -> list[int]:
        """The shape of the trailing axes whose entries each have their own power and range."""
        return self.shape if self.embedding is None else []

    def _set_range(self, least: Tensor, most: Tensor) -> None:
        self.low, self.high = 2 * least - most, 2 * most - least

    def _bounded(self, x: Tensor) -> Tensor:
        return self.power(x).clamp(self.low, self.high)

    def _step(self, x: Tensor) -> int:
        return ROWS_AT_ONCE


class SetSummaries(Summaries):
    """Summaries of experiments, (n, events, features), in which an event that is NaN throughout is padding.

    Each feature has its own power, range and scale. `shape` is that of one event.
    """

    def __init__(self, shape: list[int], size: int, embedding: nn.Module | None) -> None:
        super().__init__(shape, size, embedding)
        self.centre, self.spread = torch.zeros_like(self.low), torch.ones_like(self.low)

    @classmethod
    def of(cls, x: Tensor, embedding: nn.Module | None) -> Self:
        return cls(list(x.shape[2:]), 0, embedding)

    @staticmethod
    def read(name: str, x: Any) -> Tensor:
        """From (n, events, features), (n, events), or a list of n arrays of any numbers of events."""
        if isinstance(x, list | tuple) and x:
            if empty := [i for i, events in enumerate(x) if not np.size(events)]:
                raise InputError(
                    f"In {name}, experiments {empty[:10]} have no events. Simulate one event that stands "
                    "for none, or give NaN to count them as failed."
                )
            return SetSummaries.join([SetSummaries.read(name, as_numbers(name, each)[None]) for each in x])
        x = as_numbers(name, x)
        if x.ndim not in (2, 3):
            raise InputError(f"{name} must be (experiments, events, features), not {tuple(x.shape)}.")
        return x.reshape(*x.shape[:2], -1)

    @staticmethod
    def succeeded(x: Tensor) -> Tensor:
        """Whether each experiment has events, all of them finite."""
        finite = x.isfinite().all(2)
        return (finite | x.isnan().all(2)).all(1) & finite.any(1)

    @staticmethod
    def join(parts: Sequence[Tensor]) -> Tensor:
        most = max(part.shape[1] for part in parts)
        return Summaries.join(
            [nn.functional.pad(part, (0, 0, 0, most - part.shape[1]), value=math.nan) for part in parts]
        )

    def fit_scale(self, x: Tensor, z: Tensor | None) -> None:
        if z is not None:
            self.power.fit(x, z)
        events = self.power(x[~x[..., 0].isnan()])
        self.centre, self.spread = events.mean(0), events.std(0).clamp(min=1e-300)
        self._set_range(*events.aminmax(dim=0))

    @property
    def n_entries(self) -> int:
        return 2 * self.shape[0] + 1

    def entries(self, x: Tensor) -> Tensor:
        """Each feature's mean and standard deviation, and the logarithm of the number of events."""
        x = self.power(x)
        means, counts = x.nanmean(1), (~x[..., :1].isnan()).sum(1)
        return torch.cat([means, (x - means[:, None]).square().nanmean(1).sqrt(), counts.to(x).log()], 1)

    def _by_parameter(self, x: Tensor) -> Tensor:
        if list(x.shape[2:]) != self.shape:
            raise InputError(
                f"The observations have shape {tuple(x.shape)}. Give (n, events, {self.shape[0]}). "
                "A single experiment is x[None]."
            )
        return x[:, None]

    def _scaled_apart(self) -> list[int]:
        return self.shape

    def _step(self, x: Tensor) -> int:
        return EVENTS_AT_ONCE // x.shape[1]


def summaries_for(embedding: nn.Module | None) -> type[Summaries]:
    """The kind of summaries that an embedding declares that it needs."""
    return SetSummaries if getattr(embedding, "takes_sets", False) else Summaries


class InputScaler(Float64Buffers):
    """Scales vectors as a table's numbers are scaled, in torch: from (..., p) to float32 (..., q).

    It drops the constant columns. Each other becomes (g(x - anchor) - centre) / spread, clipped to `limits`,
    where g(u) is asinh(u / knee) for a long tail, and u itself where the knee is infinite.

    Attributes:
        used: Whether each column is kept, (p,).
        anchor, knee, centre, spread: Each (q,).
        limits: The least and the greatest output, (2, q).
        familiar: The outputs' widened training range, (2, q). These are the limits, but for a linear model.
        judged: Whether each output is one of the e that `far_outside` also judges together, (q,).
        mean, whitener, radius: Their familiar ellipsoid, |whitener (z - mean)| ≤ radius: (e,), (e, e) and ().

    Examples:
        >>> x = torch.tensor([[1.0, 7.0], [3.0, 7.0]])
        >>> InputScaler.fit(x)(torch.tensor([[3.0, 7.0], [99.0, 7.0]])).flatten()
        tensor([1.0000, 1.5000])
    """

    used: Tensor
    anchor: Tensor
    knee: Tensor
    centre: Tensor
    spread: Tensor
    limits: Tensor
    familiar: Tensor
    judged: Tensor
    mean: Tensor
    whitener: Tensor
    radius: Tensor

    def __init__(self, **buffers: Tensor) -> None:
        super().__init__()
        for name, values in buffers.items():
            self.register_buffer(name, values)

    @classmethod
    def fit(cls, x: Tensor, linear: bool = False) -> Self:
        """From the training rows, (n, p). For a `linear` model the map is affine."""
        values = on_cpu(x).numpy(force=True)
        used = np.ptp(values, axis=0) > ROUNDING * np.abs(values).max(0)
        if not used.any():
            raise InputError("theta, or x, is the same in all training simulations. Simulate varied ones.")
        values = values[:, used]
        scaler = Scaler.fit(list(np.ascontiguousarray(values.T)), linear)
        judged = continuous_columns(torch.from_numpy(values))[:ENVELOPE_COLUMNS]
        rows = np.random.default_rng(0).choice(len(values), min(len(values), SAMPLE_ROWS), replace=False)
        envelope = Envelope.fit(scaler[judged].standardise(values[:, judged][rows]), judged)
        return cls.of(used.tolist(), scaler, envelope, linear)

    @classmethod
    def of(cls, used: list[bool], scaler: Scaler, envelope: Envelope | None, linear: bool) -> Self:
        """From what was fitted in NumPy to the `used` columns."""
        envelope, q = envelope or Envelope([], [], [], np.inf), sum(used)
        numbers = {name: getattr(scaler, name) for name in ("anchor", "knee", "centre", "spread")} | {
            "limits": scaler.clip(np.array([[-np.inf], [np.inf]]).repeat(q, 1), linear),
            "familiar": np.stack([scaler.low, scaler.high]),
            "mean": envelope.centre,
            "whitener": np.reshape(envelope.whitener, 2 * [len(envelope.columns)]),
            "radius": envelope.radius,
        }
        return cls(
            used=torch.tensor(used),
            judged=torch.from_numpy(np.isin(range(q), envelope.columns)),
            **{name: torch.tensor(values, dtype=torch.float64) for name, values in numbers.items()},
        )

    def shapes(self) -> dict[str, tuple[int, ...]]:
        """The shapes that the buffers must have, given `used` and `judged`."""
        q, e = int(self.used.sum()), int(self.judged.sum())
        return (
            dict.fromkeys(["anchor", "knee", "centre", "spread", "judged"], (q,))
            | dict.fromkeys(["limits", "familiar"], (2, q))
            | {"used": (len(self.used),), "mean": (e,), "whitener": (e, e), "radius": ()}
        )

    def forward(self, x: Tensor) -> Tensor:
        return self._standardised(x).clamp(*self.limits).float().to(x.device)

    def far_outside(self, x: Tensor) -> Tensor:
        """Whether each vector, (..., p), leaves the familiar range or the familiar ellipsoid: bool, (...)."""
        z, (low, high) = self._standardised(x), self.familiar
        distance = ((z[..., self.judged] - self.mean) @ self.whitener.T).norm(dim=-1)
        return (((z < low) | (z > high)).any(-1) | (distance > self.radius)).to(x.device)

    def _standardised(self, x: Tensor) -> Tensor:
        u = x.to(self.anchor.device)[..., self.used] - self.anchor
        if (warped := self.knee.isfinite()).any():
            u[..., warped] = (u[..., warped] / self.knee[warped]).asinh()
        return (u - self.centre) / self.spread


def continuous_columns(x: Tensor) -> list[int]:
    """The indices of the columns of (n, p) that have more than two values."""
    least, most = x.aminmax(dim=0)
    return ((least < x) & (x < most)).any(0).nonzero()[:, 0].tolist()


@dataclass(frozen=True)
class Resemblance:
    """Limits on two distances of a standardised observation, set by simulations that were held out.

    It judges x before any embedding, which keeps only what tells of θ and so makes noise look ordinary.

    One distance is from the space of the simulations' leading principal components. The other, within
    that space, is to the nearest of some simulations.

    Attributes:
        centre, spread: Each entry's scale, (p,).
        components: Orthonormal directions, (p, k).
        landmarks: Simulations in those directions, (count, k).
        limits: The two limits.

    Examples:
        >>> waves = torch.sin(torch.arange(50) / 4 + 7 * torch.rand(300, 1)).double()
        >>> Resemblance.fit(waves).outside(torch.stack([waves[0], waves[0][torch.randperm(50)]]))
        tensor([False,  True])
    """

    centre: Tensor
    spread: Tensor
    components: Tensor
    landmarks: Tensor
    limits: Tensor

    @classmethod
    def fit(cls, x: Tensor) -> "Resemblance":
        """From flattened simulations, (n, p), in which some entry varies."""
        centre, spread, varies = x.mean(0), x.std(0), (x != x[0]).any(0)
        spread = spread.where(varies, spread[varies].median())
        order = torch.randperm(len(x), generator=torch.Generator().manual_seed(0))
        count = min(LANDMARKS, len(x) // 2)
        chosen = (x[order[:count]] - centre) / spread
        components = torch.linalg.svd(chosen, full_matrices=False).Vh[:COMPONENTS].T.clone()
        fitted = cls(centre, spread, components, chosen @ components, x.new_zeros(2))
        distances = fitted._distances(x[order[count : count + MOST_HELD_OUT]])
        typical, far = distances.quantile(x.new_tensor([0.5, LEVEL]), 0)
        return replace(fitted, limits=far + (far - typical).clamp(min=1))

    def shapes(self, p: int) -> list[tuple[int, ...]]:
        """The shapes that the attributes must have, for simulations of `p` entries."""
        count, k = self.landmarks.shape
        return [(p,), (p,), (p, min(k, COMPONENTS)), (min(count, LANDMARKS), k), (2,)]

    def outside(self, x: Tensor) -> Tensor:
        """From flattened observations, (n, p), to bool (n,). A distance that overflows is outside."""
        distances = torch.cat([self._distances(x[rows]) for rows in chunks(len(x), ROWS_AT_ONCE)])
        return ~(distances <= self.limits).all(1)

    def _distances(self, x: Tensor) -> Tensor:
        z = (x - self.centre) / self.spread
        projected = z @ self.components
        off = (z - projected @ self.components.T).norm(dim=1)
        return torch.stack([off, torch.cdist(projected, self.landmarks).amin(1)], 1)
