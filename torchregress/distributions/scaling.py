"""The map between the user's units and those in which a network trains."""

import torch
from torch import Tensor, nn
from torch.distributions import constraints

from torchregress._utils.layers import Float64Buffers
from torchregress._utils.linalg import ridge

_WORTH_A_BEND = 0.15
"""The gain in log-likelihood, for each row, below which a mixture does as well without one."""

_CURVE_MARGIN = 0.7
"""How far g stays curved beyond the training targets: to about twice the distance of the farthest."""

_POWERS = (0.0, 0.15, 0.3, 0.5)
"""A logarithm alone would give a gamma-like target too long a tail, and so too large a mean."""

_NO_POWER = 1e-12
_ROWS_TO_BEND = 20

_MARGIN = 0.02
"""How far inside a range, in units of its softness, lies the value that stands for a target on its end."""


def soft_clip(u: Tensor, low: Tensor, high: Tensor, softness: Tensor) -> Tensor:
    """low + k softplus((u - low) / k) - k softplus((u - high) / k), which is u itself far from both ends.

    Either end may be infinite.

    Examples:
        >>> soft_clip(torch.tensor([-50.0, 0.0, 50.0]), *torch.tensor([0.0, 100.0, 1.0])).round(decimals=3)
        tensor([ 0.0000,  0.6930, 50.0000])
    """
    lift, drop = ((-(u - end).abs().nan_to_num(torch.inf) / softness).exp().log1p() for end in (low, high))
    return (u.clamp(low, high) + softness * (lift - drop)).clamp(low, high)


class Range(Float64Buffers):
    """Each target's declared range, and a smooth one-to-one map between it and the real line.

    Attributes:
        softness: The distance from an end within which the map bends.
        opened: Whether a distribution is fitted on the real line. Otherwise the map is the identity, and a
            head keeps predictions in the range.
    """

    low: Tensor
    high: Tensor
    softness: Tensor
    opened: Tensor

    def __init__(self, d: int) -> None:
        super().__init__()
        for name, value in (("low", -torch.inf), ("high", torch.inf), ("softness", 1.0)):
            self.register_buffer(name, torch.full((d,), value, dtype=torch.float64))
        self.register_buffer("opened", torch.tensor(False))

    def fit(self, low: Tensor, high: Tensor, x: Tensor, y: Tensor, opened: bool) -> None:
        """Declare the ends, (d,). The map bends on the noise's scale, so a distant end changes nothing."""
        slopes, intercepts, _ = ridge(x.double(), y)
        noise = (y - x.double() @ slopes - intercepts).std(0).maximum(1e-3 * y.std(0))
        gaps = (y - low).minimum(high - y)
        typical = gaps.where(gaps > 0, torch.nan).nanmedian(0).values
        self.low, self.high, self.softness = low, high, (0.6 * noise).fmin(typical)
        self.opened.fill_(opened)

    def open(self, y: Tensor) -> Tensor:
        """From the range to the real line. A value outside becomes infinite, but not one on an end."""
        if not self.opened:
            return y
        y = self.stand_in(y)
        gaps = torch.stack([y - self.low, self.high - y]).nan_to_num(torch.inf).clamp(min=0)
        below, above = (-gaps / self.softness).expm1().neg().log()
        return y + self.softness * (below - above)

    def stand_in(self, y: Tensor) -> Tensor:
        """Move the values on an end just inside it, where a density can reach them."""
        return y + self._margin * ((y == self.low).to(y) - (y == self.high).to(y))

    @property
    def _margin(self) -> Tensor:
        return _MARGIN * self.softness * self.opened

    def confine(self, u: Tensor) -> Tensor:
        """The inverse of `open`."""
        return soft_clip(u, self.low, self.high, self.softness) if self.opened else u

    def log_slope(self, u: Tensor) -> Tensor:
        """The log of the derivative of `confine`."""
        gaps = torch.stack([u - self.low, self.high - u]) / self.softness
        whole = ((self.low - self.high) / self.softness).expm1().neg().log()
        each = nn.functional.logsigmoid(gaps.nan_to_num(torch.inf).clamp(min=-1e30))
        return (each.sum(0) + whole) * self.opened

    def close(self, lower: Tensor, upper: Tensor) -> tuple[Tensor, Tensor]:
        """Move the bounds that pass the stand-in for an end on to that end, (..., d)."""
        return (
            self.low.where(lower <= self.low + self._margin, lower),
            self.high.where(upper >= self.high - self._margin, upper),
        )


class TargetScaler(Float64Buffers):
    """An increasing map for each target, worked in float64: z = (g(y) - centre) / spread.

    Where the knee is finite, g(y) = sinh(λ asinh((y - origin) / knee)) / λ (Jones and Pewsey, 2009). On a
    skewed target it acts as the power λ, or for λ = 0 as a logarithm, yet it accepts every real value. Well
    beyond the training targets it goes on as a straight line, or else one faint, wide component could rule a
    mean. Where the knee is infinite, g(y) = y. For a distribution with a declared range, y first goes through
    `Range.open`.

    Examples:
        >>> scaler = TargetScaler(1)
        >>> _ = scaler.centre.fill_(10), scaler.spread.fill_(2)
        >>> scaler.encode(torch.tensor([[14.0]])).item(), scaler.decode(torch.tensor([[2.0]])).item()
        (2.0, 14.0)
    """

    centre: Tensor
    spread: Tensor
    origin: Tensor
    knee: Tensor
    power: Tensor
    curved: Tensor

    def __init__(self, d: int) -> None:
        super().__init__()
        for name, value in (("centre", 0.0), ("spread", 1.0), ("origin", 0.0), ("knee", torch.inf)):
            self.register_buffer(name, torch.full((d,), value, dtype=torch.float64))
        self.register_buffer("power", torch.zeros(d, dtype=torch.float64))
        self.register_buffer("curved", torch.tensor([[-700.0], [700.0]]).double().repeat(1, d))
        self.range = Range(d)

    def fit(self, y: Tensor, support: constraints.Constraint = constraints.real) -> None:
        """Centre and scale targets (n, d), as far as that keeps them inside `support`."""
        if support.is_discrete:
            return
        self.centre.zero_(), self.spread.fill_(1)
        g = self.encode(y)
        # A censored row's value may lie outside a declared range.
        g = g.where(g.isfinite(), g.where(g.isfinite(), torch.nan).nanmedian(0).values)
        if support is not constraints.real:
            self.spread.copy_(g.abs().sum(0) / (g != 0).sum(0))
            return
        self.centre.copy_(g.median(0).values)
        # A few wild values must not squeeze all the others into float32's last digits.
        ceiling = 5 * (g - self.centre).abs().median(0).values
        self.spread.copy_(g.std(0).minimum(ceiling.where(ceiling > 0, torch.inf)))

    def fit_transforms(self, features: Tensor, y: Tensor) -> None:
        """Bend each target that is then clearly likelier under a linear Gaussian model. NaN is left out."""
        for j, column in enumerate(self.range.open(y.double()).T):
            x, column = features[~column.isnan()], column[~column.isnan()]
            if len(column) < len(y) and len(column) < _ROWS_TO_BEND:
                continue
            ends = torch.stack([column.min(), column.median(), column.max()])
            gaps = (column[:, None] - ends).abs()
            knees = gaps.where(gaps > 0, torch.nan).nanquantile(column.new_tensor([0.03, 0.2, 0.7]), 0)
            powers = column.new_tensor(_POWERS).repeat_interleave(knees.numel())
            origins, knees = ends.repeat(3 * len(_POWERS)), knees.flatten().repeat(len(_POWERS))
            angles = torch.asinh((column[:, None] - origins) / knees)
            candidates = torch.cat([column[:, None] - ends[1], _raise(angles, powers)], 1)
            slopes, intercepts, _ = ridge(x.double(), candidates)
            losses = (candidates - x.double() @ slopes - intercepts).std(0).log()
            losses[1:] += (knees * _steepness(angles, powers)).log().mean(0) + _WORTH_A_BEND
            if best := int(losses.argmin()):
                self.origin[j], self.knee[j], self.power[j] = (a[best - 1] for a in (origins, knees, powers))
                least, most = angles[:, best - 1].aminmax()
                self.curved[:, j] = torch.stack([least - _CURVE_MARGIN, most + _CURVE_MARGIN])

    @property
    def affine(self) -> bool:
        return not self._bent and not self.range.opened

    @property
    def _bent(self) -> bool:
        return bool(self.knee.isfinite().any())

    def encode(self, y: Tensor) -> Tensor:
        """From the user's units to training units, (..., d)."""
        y = self.range.open(y.to(self.centre.device).to(self.centre))
        if self._bent:
            y = y.where(self.knee.isinf(), self._bend(y))
        return (y - self.centre) / self.spread

    def decode(self, z: Tensor) -> Tensor:
        """From training units to the user's, (..., d)."""
        g = self.centre + self.spread * z.to(self.centre.device)
        return self.range.confine(self._unbend(g) if self._bent else g)

    def log_slope(self, z: Tensor) -> Tensor:
        """log dy/dz for each target, (..., d)."""
        z = z.to(self.centre.device)
        # On an accelerator, reading `affine` would stall every step of SLS's training.
        if z.is_cpu and self.affine:
            return self.spread.log().expand(z.shape)
        g = self.centre + self.spread * z
        bend = (self.knee.nan_to_num(posinf=1) * _steepness(self._angle(g), self.power)).log()
        slope = self.spread.log() + bend.where(self.knee.isfinite(), 0)
        return slope if z.is_cpu and not self.range.opened else slope + self.range.log_slope(self._unbend(g))

    def _bend(self, y: Tensor) -> Tensor:
        u = (y - self.origin) / self.knee
        inner = u.clamp(*self.curved.sinh())
        angle = inner.asinh()
        return _raise(angle, self.power) + (u - inner) / _steepness(angle, self.power)

    def _unbend(self, g: Tensor) -> Tensor:
        straight, angle = self.knee.isinf(), self._angle(g)
        beyond = g - g.clamp(*_raise(self.curved, self.power))
        u = angle.sinh() + _steepness(angle, self.power) * beyond.masked_fill(straight, 0)
        return g.where(straight, self.origin + self.knee.where(~straight, 1) * u)

    def _angle(self, g: Tensor) -> Tensor:
        """asinh((y - origin) / knee), as far as g is curved."""
        # The branch that is not taken must still have a finite gradient.
        inner = g.masked_fill(self.knee.isinf(), 0).clamp(*_raise(self.curved, self.power))
        power = self.power.clamp(min=_NO_POWER)
        return (power * inner).asinh() / power


def _raise(angle: Tensor, power: Tensor) -> Tensor:
    power = power.clamp(min=_NO_POWER)
    return (power * angle).sinh() / power


def _steepness(angle: Tensor, power: Tensor) -> Tensor:
    """The derivative of sinh(angle) with respect to `_raise(angle, power)`."""
    return angle.cosh() / (power * angle).cosh()
