"""Conditional normalising flows, and the law that their members predict."""

import math
from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import Self

import torch
from torch import Tensor, nn
from torch.distributions import Distribution, Independent, Normal

from torchregress import quasi
from torchregress.distributions.law import Law
from torchregress.errors import unknown
from torchregress.regression import ridge

EVALUATIONS = 2**15
"""How many points pass through a flow at once in prediction."""


def import_zuko() -> ModuleType:
    """Import zuko without letting it switch off torch's argument validation for the whole process."""
    validating = Distribution._validate_args
    import zuko

    Distribution.set_default_validate_args(validating)
    return zuko


def standard_normal(zeros: Tensor) -> Distribution:
    # Validation would synchronise with the device at every step.
    return Independent(Normal(zeros, torch.ones_like(zeros), validate_args=False), 1, validate_args=False)


def create_flow_model(
    n_features: int,
    context_dim: int = 0,
    flow_type: str = "nsf",
    n_transforms: int = 5,
    hidden_features: int = 64,
    n_hidden_layers: int = 2,
) -> nn.Module:
    """A zuko flow that starts as the standard normal, and maps a context to a distribution.

    Splines are the identity outside [-5, 5], so standardise the targets.

    Args:
        n_features: The size of a target.
        context_dim: The size of a context.
        flow_type: "nsf" (splines of 8 bins), "maf" (affine, autoregressive) or "realnvp" (affine coupling).

    Example:
        >>> create_flow_model(3, context_dim=2)(torch.zeros(5, 2)).sample((7,)).shape
        torch.Size([7, 5, 3])
    """
    zuko = import_zuko()
    families = {"nsf": zuko.flows.NSF, "maf": zuko.flows.MAF, "realnvp": zuko.flows.RealNVP}
    if flow_type not in families:
        raise unknown("flow type", flow_type, families)
    # Drawing costs a pass for each autoregressive step, so many targets go in four shuffled blocks.
    blocks = {"passes": 4, "randperm": True} if n_features > 4 and flow_type != "realnvp" else {}
    flow = families[flow_type](
        n_features,
        context_dim,
        transforms=n_transforms,
        hidden_features=[hidden_features] * n_hidden_layers,
        activation=nn.SiLU,
        **blocks,
    )
    flow.base = zuko.lazy.UnconditionalDistribution(standard_normal, torch.zeros(n_features), buffer=True)
    for layer in flow.transform.transforms:
        for parameter in (layer.hyper[-1] if hasattr(layer, "hyper") else layer).parameters():
            nn.init.zeros_(parameter)
    return flow


class Whitening:
    """The map u = T (y - μ) / σ of each row, with T unit lower-triangular.

    Args:
        outputs: Shape (..., outputs): μ (d), log σ (d), T below its diagonal by rows, then any context.
    """

    def __init__(self, outputs: Tensor, d: int) -> None:
        sizes = [d, d, d * (d - 1) // 2, outputs.shape[-1] - self.size(d)]
        self.loc, log_scale, below, self.context = outputs.split(sizes, -1)
        self.log_scale = log_scale.clamp(-12, 12)
        self.log_det = -self.log_scale.sum(-1)
        rows, columns = torch.tril_indices(d, d, -1, device=outputs.device)
        self.shear = outputs.new_zeros(*outputs.shape[:-1], d, d)
        self.shear[..., rows, columns] = below

    @staticmethod
    def size(d: int) -> int:
        return d * (d + 3) // 2

    @staticmethod
    def start(
        x: Tensor, y: Tensor, weights: Tensor | None = None, floor: float = 1e-6
    ) -> tuple[Tensor, Tensor]:
        """The slopes of μ, and the constant μ, log σ and T, of a linear Gaussian model."""
        slopes, intercepts, _ = ridge(x, y, weights)
        root = covariance_root(y - x @ slopes - intercepts, weights, floor)
        shear = torch.linalg.solve_triangular(root, root.diag().diag(), upper=False)
        rows, columns = torch.tril_indices(*root.shape, -1, device=y.device)
        return slopes, torch.cat([intercepts, root.diag().log(), shear[rows, columns]])

    def whiten(self, y: Tensor) -> Tensor:
        scaled = (y - self.loc) * (-self.log_scale).exp()
        return scaled + torch.einsum("...ij,...j->...i", self.shear, scaled)

    def colour(self, white: Tensor) -> Tensor:
        eye = torch.eye(white.shape[-1]).to(white)
        inverse = torch.linalg.solve_triangular(self.shear + eye, eye, upper=False)
        return self.loc + self.log_scale.exp() * torch.einsum("...ij,...j->...i", inverse, white)


def covariance_root(rows: Tensor, weights: Tensor | None = None, floor: float = 1e-6) -> Tensor:
    """The Cholesky factor of the rows' covariance, each variance raised by the share `floor` of itself."""
    covariance = rows.double().T.cov(correction=0, aweights=weights).reshape(rows.shape[1], -1)
    return torch.linalg.cholesky(covariance + (floor * covariance.diag() + 1e-10).diag()).to(rows)


class Whitened(Whitening):
    """A flow on whitened residuals, which stay inside the splines' bounds whatever a row's scale.

    Args:
        flow: Maps the context to a zuko distribution with a standard normal base.
    """

    def __init__(self, flow: nn.Module, outputs: Tensor, d: int) -> None:
        super().__init__(outputs, d)
        self.residual = flow(self.context)

    def log_prob(self, y: Tensor) -> Tensor:
        return self.residual.log_prob(self.whiten(y)) + self.log_det

    def to_noise(self, y: Tensor) -> Tensor:
        return self.residual.transform(self.whiten(y))

    def from_noise(self, noise: Tensor) -> Tensor:
        return self.colour(self.residual.transform.inv(noise))


class DrawnLaw(Law):
    """A law with no closed-form marginals, which reads them off its own `points`."""

    resolution = 1024

    @property
    def mean(self) -> Tensor:
        return torch.cat([points.mean(0) for _, points in self._pieces()])

    @property
    def variance(self) -> Tensor:
        return torch.cat([points.var(0) for _, points in self._pieces()])

    def cdf(self, value: Tensor) -> Tensor:
        value = self._expand(value)
        shares = []
        for rows, points in self._pieces():
            ordered = points.permute(1, 2, 0).sort().values.contiguous()
            asked = value[..., rows, :].to(points)
            flat = asked.reshape(-1, *points.shape[1:]).permute(1, 2, 0).contiguous()
            below = torch.searchsorted(ordered, flat, right=True).permute(2, 0, 1)
            shares.append(below.reshape(asked.shape).to(points) / len(points))
        return torch.cat(shares, -2)

    def icdf(self, value: Tensor) -> Tensor:
        value = self._expand(value)
        quantiles = []
        for rows, points in self._pieces():
            ordered, asked = points.sort(0).values, value[..., rows, :].to(points)
            rank = (asked.reshape(-1, *points.shape[1:]) * len(points) - 0.5).clamp(0, len(points) - 1)
            low, high = ordered.gather(0, rank.floor().long()), ordered.gather(0, rank.ceil().long())
            quantiles.append(low.lerp(high, rank.frac()).reshape(asked.shape))
        return torch.cat(quantiles, -2)

    def _expand(self, value: Tensor) -> Tensor:
        value = torch.as_tensor(value)
        return value.expand(torch.broadcast_shapes(value.shape, self.batch_shape + self.event_shape))

    def _blocks(self, per_row: int) -> list[slice]:
        """Runs of rows that are small enough to evaluate `per_row` points of each at once."""
        step = max(1, EVALUATIONS // max(1, per_row))
        return [slice(first, first + step) for first in range(0, max(1, self.batch_shape[0]), step)]

    def _pieces(self) -> Iterator[tuple[slice, Tensor]]:
        return ((rows, self[rows].points(self.resolution)) for rows in self._blocks(self.resolution))


class FlowLaw(DrawnLaw):
    """p(y) = (1/M) Σₘ pₘ(y), where each member is a flow on its own whitened residuals.

    With one target `cdf` and `icdf` are exact. Other marginal quantities come from quasi-random points.

    Args:
        flow: Maps a context to a zuko distribution with a standard normal base.
        outputs: Each member's outputs as `Whitened` reads them, (M, n, outputs).
        d: The number of targets.

    Example:
        >>> law = FlowLaw(create_flow_model(1, 4), torch.zeros(2, 3, 6), d=1)
        >>> law.icdf(torch.tensor(0.975)).round(decimals=2)[0]
        tensor([1.9600])
    """

    def __init__(self, flow: nn.Module, outputs: Tensor, d: int) -> None:
        self.flow, self.outputs, self.d = flow, outputs, d
        super().__init__(outputs.shape[1], d)

    def __getitem__(self, rows: slice | Tensor) -> Self:
        return type(self)(self.flow, self.outputs[:, rows], self.d)

    def _members(self, rows: slice = slice(None)) -> Whitened:
        return Whitened(self.flow, self.outputs[:, rows], self.d)

    @torch.no_grad()
    def log_prob(self, value: Tensor) -> Tensor:
        value = self._expand(value).to(self.outputs).unsqueeze(-3)
        blocks = self._blocks(len(self.outputs) * value.shape[:-2].numel())
        each = torch.cat([self._members(rows).log_prob(value[..., rows, :]) for rows in blocks], -1)
        mixed = each.logsumexp(-2) - math.log(len(self.outputs))
        return mixed.masked_fill(value.isinf().any(-1).squeeze(-2), -math.inf)

    def points(self, count: int) -> Tensor:
        members = len(self.outputs)
        each = -(-count // members)
        noise = quasi.normal(each * members, self.d).to(self.outputs).view(members, each, 1, self.d)
        return self._from_noise(noise.transpose(0, 1).expand(-1, -1, *self.batch_shape, -1)).flatten(0, 1)[
            :count
        ]

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        (members, n, _), device = self.outputs.shape, self.outputs.device
        chosen = torch.randint(members, (math.prod(sample_shape), n), device=device)
        # Every member draws as often as the busiest must, and each choice takes its member's next draw.
        turn = nn.functional.one_hot(chosen, members).cumsum(0).gather(-1, chosen[..., None])[..., 0] - 1
        drawn = self._from_noise(torch.randn(int(turn.max()) + 1, members, n, self.d).to(self.outputs))
        return drawn[turn, chosen, torch.arange(n, device=device)].view(*sample_shape, n, self.d)

    @torch.no_grad()
    def _from_noise(self, noise: Tensor) -> Tensor:
        blocks = self._blocks(noise.shape[:2].numel())
        return torch.cat([self._members(rows).from_noise(noise[..., rows, :]) for rows in blocks], -2)

    @torch.no_grad()
    def cdf(self, value: Tensor) -> Tensor:
        if self.d > 1:
            return super().cdf(value)
        return self._share(self._members(), self._expand(value).to(self.outputs))

    @torch.no_grad()
    def icdf(self, value: Tensor) -> Tensor:
        if self.d > 1:
            return super().icdf(value)
        members, level = self._members(), self._expand(value).to(self.outputs)
        each = members.from_noise(
            torch.special.ndtri(level).unsqueeze(-3).expand(*level.shape[:-2], *members.loc.shape)
        )
        # A mixture's quantile lies between those of its members.
        low, high = each.aminmax(dim=-3)
        for _ in range(20):
            middle = (low + high) / 2
            short = self._share(members, middle) < level
            low, high = middle.where(short, low), high.where(short, middle)
        return (low + high) / 2

    @staticmethod
    def _share(members: Whitened, value: Tensor) -> Tensor:
        share = torch.special.ndtr(members.to_noise(value.unsqueeze(-3))).mean(-3)
        return share.where(value.isfinite(), (value > 0).to(share))
