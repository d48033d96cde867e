"""Conditional normalising flows, and the distribution that their members predict."""

import math
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Self

import torch
from torch import Tensor, nn
from torch.distributions import Distribution, Independent, Normal

from torchregress._utils import sampling
from torchregress._utils.errors import InputError, unknown
from torchregress._utils.linalg import ridge
from torchregress.distributions.law import Law
from torchregress.distributions.location import Gaussian, censored_log_prob

FLOW_TYPES = ("nsf", "coupling", "maf", "realnvp")
BINS = 8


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
    n_transforms: int | None = None,
    hidden_features: int = 64,
    n_hidden_layers: int = 2,
) -> nn.Module:
    """A zuko flow that starts as the standard normal, and maps a context to a distribution.

    Splines are the identity outside [-5, 5], so standardise the targets.

    Args:
        n_features: The size of a target.
        context_dim: The size of a context.
        flow_type: Splines ("nsf", "coupling") or affine maps ("maf", "realnvp"). The first of each pair is
            autoregressive, so a draw costs a pass for each target. The second couples halves, in one pass.
        n_transforms: By default 3, or as many couplings as let every target depend on every other.

    Examples:
        >>> create_flow_model(3, context_dim=2)(torch.zeros(5, 2)).sample((7,)).shape
        torch.Size([7, 5, 3])
    """
    zuko = import_zuko()
    if flow_type not in FLOW_TYPES:
        raise unknown("flow type", flow_type, FLOW_TYPES)
    digits = max(1, (n_features - 1).bit_length())
    if n_transforms is None:
        n_transforms = 3 if flow_type in ("nsf", "maf") or n_features == 1 else max(4, 2 * digits)
    if min(n_features, n_transforms, hidden_features) < 1 or context_dim < 0:
        raise InputError("A flow needs at least one target, one transform and one hidden feature.")
    options = {"hidden_features": [hidden_features] * n_hidden_layers, "activation": nn.SiLU}
    if flow_type in ("nsf", "coupling"):
        options |= {
            "univariate": zuko.transforms.MonotonicRQSTransform,
            "shapes": [(BINS,), (BINS,), (BINS - 1,)],
        }
    if flow_type in ("nsf", "maf"):
        flow = zuko.flows.MAF(n_features, context_dim, n_transforms, **options)
    else:
        # Splitting by each binary digit of the index in turn puts every pair of targets on opposite sides.
        index = torch.arange(n_features)
        masks = [(index >> (layer // 2 % digits)) % 2 == layer % 2 for layer in range(n_transforms)]
        layers = [
            zuko.flows.GeneralCouplingTransform(n_features, context_dim, mask, **options) for mask in masks
        ]
        for layer, mask in zip(layers, masks, strict=True):
            # zuko reads the mask at every step, which as a buffer would make the host wait for the device.
            layer._buffers.pop("mask", None)
            layer.mask = mask
        flow = zuko.flows.Flow(layers, None)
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
        rows, columns = torch.tril_indices(len(root), len(root), -1, device=y.device)
        return slopes, torch.cat([intercepts, root.diag().log(), shear[rows, columns]])

    def whiten(self, y: Tensor) -> Tensor:
        scaled = (y - self.loc) * (-self.log_scale).exp()
        return scaled + torch.einsum("...ij,...j->...i", self.shear, scaled)

    def colour(self, white: Tensor) -> Tensor:
        return self.loc + self.log_scale.exp() * torch.einsum("...ij,...j->...i", self._unshear(), white)

    def covariance(self) -> Tensor:
        """That of y if u is standard normal, (..., d, d). A little is added, so that it can be inverted."""
        root = self.log_scale.exp()[..., None] * self._unshear()
        return root @ root.mT + 1e-5 * root.square().sum(-1).diag_embed()

    def _unshear(self) -> Tensor:
        eye = torch.eye(self.loc.shape[-1]).to(self.shear)
        return torch.linalg.solve_triangular(self.shear + eye, eye, upper=False)


def covariance_root(rows: Tensor, weights: Tensor | None = None, floor: float = 1e-6) -> Tensor:
    """The Cholesky factor of the rows' covariance, with each variance times 1 + `floor`."""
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

    def log_prob_between(self, lower: Tensor, upper: Tensor) -> Tensor:
        """For one target, log P(lower < Y ≤ upper), or the log-density where they are equal."""
        ends = torch.stack(
            [end.expand(torch.broadcast_shapes(end.shape, self.loc.shape)) for end in (lower, upper)]
        )
        noise, log_det = self.residual.transform.call_and_ladj(self.whiten(ends.nan_to_num(0, 0, 0)))
        noise, zero = noise.where(ends.isfinite(), ends)[..., 0], self.loc.new_zeros(())
        change = (log_det[0] + self.log_det).where((lower == upper)[..., 0], 0)
        return censored_log_prob(Gaussian(zero, zero), noise[0], noise.amax(0)) + change

    def to_noise(self, y: Tensor) -> Tensor:
        return self.residual.transform(self.whiten(y))

    def from_noise(self, noise: Tensor) -> Tensor:
        return self.colour(self.residual.transform.inv(noise))


class FlowLaw(Law):
    """p(y) = (1/M) Σₘ pₘ(y), where each member is a flow on its own whitened residuals.

    With one target `cdf` and `icdf` are exact. Other marginal quantities come from quasi-random points.

    Args:
        flow: Maps a context to a zuko distribution with a standard normal base.
        outputs: Each member's outputs as `Whitened` reads them, (M, n, outputs).
        d: The number of targets.

    Examples:
        >>> law = FlowLaw(create_flow_model(1, 4), torch.zeros(2, 3, 6), d=1)
        >>> law.icdf(torch.tensor(0.975)).round(decimals=2)[0]
        tensor([1.9600])
    """

    costly = True

    def __init__(self, flow: nn.Module, outputs: Tensor, d: int) -> None:
        self.flow, self.outputs, self.d = flow, outputs, d
        super().__init__(outputs.shape[1], d)

    def __getitem__(self, rows: slice | Tensor) -> Self:
        return type(self)(self.flow, self.outputs[:, rows], self.d)

    @property
    def members(self) -> Whitened:
        return Whitened(self.flow, self.outputs, self.d)

    @property
    def exact_cdf(self) -> bool:
        return self.d == 1

    @torch.no_grad()
    def log_prob(self, value: Tensor) -> Tensor:
        value = self.broadcast(value).to(self.outputs).unsqueeze(-3)
        each = self._blockwise(value, Whitened.log_prob, -1)
        mixed = each.logsumexp(-2) - math.log(len(self.outputs))
        return mixed.masked_fill(value.isinf().any(-1).squeeze(-2), -math.inf)

    @torch.no_grad()
    def log_prob_between(self, lower: Tensor, upper: Tensor) -> Tensor:
        ends = torch.stack([self.broadcast(end).to(self.outputs) for end in (lower, upper)]).unsqueeze(-3)
        each = self._blockwise(ends, lambda members, both: members.log_prob_between(*both), -1)
        return each.logsumexp(-2) - math.log(len(self.outputs))

    def cdf(self, value: Tensor) -> Tensor:
        if not self.exact_cdf:
            return super().cdf(value)
        value = self.broadcast(value).to(self.outputs)
        share = torch.special.ndtr(self._blockwise(value.unsqueeze(-3), Whitened.to_noise)).mean(-3)
        return (value > 0).to(share).where(value.isinf(), share)

    def guess(self, level: Tensor) -> tuple[Tensor, Tensor]:
        noise = torch.special.ndtri(level).to(self.outputs).unsqueeze(-3).clamp(-9, 9)
        return self._blockwise(noise, Whitened.from_noise).mean(-3), self.members.log_scale.exp().mean(0)

    def points(self, count: int) -> Tensor:
        members = len(self.outputs)
        each = -(-count // members)
        noise = sampling.normal(each * members, self.d).to(self.outputs).view(members, each, 1, self.d)
        return self._blockwise(noise.transpose(0, 1), Whitened.from_noise).flatten(0, 1)[:count]

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        members, n, _ = self.outputs.shape
        device = self.outputs.device
        chosen = torch.randint(members, (math.prod(sample_shape), n), device=device)
        # Every member draws as often as the busiest must, and each choice takes its member's next draw.
        turn = nn.functional.one_hot(chosen, members).cumsum(0).gather(-1, chosen[..., None])[..., 0] - 1
        noise = torch.randn(int(turn.max()) + 1, members, n, self.d).to(self.outputs)
        drawn = self._blockwise(noise, Whitened.from_noise)
        return drawn[turn, chosen, torch.arange(n, device=device)].view(*sample_shape, n, self.d)

    @torch.no_grad()
    def _blockwise(
        self, values: Tensor, work: Callable[[Whitened, Tensor], Tensor], axis: int = -2
    ) -> Tensor:
        """Apply the members to values (..., M or 1, n or 1, d), a few rows at a time."""
        values = values.expand(*values.shape[:-3], *self.outputs.shape[:2], self.d)
        blocks = self.blocks(values.shape[:-2].numel())
        return torch.cat([work(part.members, values[..., rows, :]) for rows, part in blocks], axis)
