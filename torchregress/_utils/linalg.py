"""Linear algebra: ellipsoids and their precision factors, and ridge regression."""

import math
from collections.abc import Callable
from functools import cache, reduce

import torch
from torch import Tensor, nn

from torchregress._utils.errors import InputError, unknown
from torchregress._utils.numerics import bisect
from torchregress._utils.precision import has_float64

_TINY = 4
"""Up to this many targets, arithmetic on single entries is several times quicker than matrix routines."""


def transform(factors: Tensor, vectors: Tensor) -> Tensor:
    """Matrices (..., d, d) times vectors (..., d), broadcast against each other."""
    d = vectors.shape[-1]
    if d > _TINY:
        return torch.einsum("...ij,...j->...i", factors, vectors)
    columns, entries = factors.unbind(-1), vectors.unsqueeze(-2).unbind(-1)
    product = columns[0] * entries[0]
    for column, entry in zip(columns[1:], entries[1:], strict=True):
        product = product.addcmul(column, entry)
    return product


def mahalanobis(y: Tensor, centres: Tensor, factors: Tensor) -> Tensor:
    """G = |L (y - μ)|² for points (..., d), centres (..., K, d) and factors (..., K, d, d): (..., K)."""
    n, d = len(centres), centres.shape[-1]
    if centres.ndim == 3 and y.shape[-2:] == (n, d) and y.numel() >= 8 * n * d > 0:
        many = _by_entries if d <= _TINY else _by_product
        return many(y.reshape(-1, n, d), centres, factors).unflatten(0, y.shape[:-2])
    return squared_norm(transform(factors, y.unsqueeze(-2) - centres))


def _by_entries(y: Tensor, centres: Tensor, factors: Tensor) -> Tensor:
    """From points (S, n, d) to (S, n, K). A long axis lies last in memory, where a CPU vectorises."""
    points = y.permute(2, 0, 1)[:, None]
    centres = centres.permute(2, 1, 0)
    factors = factors.permute(2, 3, 1, 0)
    parts = [points, centres.unsqueeze(-2), factors.unsqueeze(-2)]
    turned = len(y) > y.shape[1] or len(y) >= 128
    points, centres, factors = ((part.mT if turned else part).contiguous() for part in parts)
    offsets, squares = (points - centres).unbind(), None
    for i, row in enumerate(factors):
        entries = row.unbind()
        white = entries[0] * offsets[0]
        for j in range(1, i + 1):
            white.addcmul_(entries[j], offsets[j])
        squares = white.square() if squares is None else squares.addcmul_(white, white)
    assert squares is not None
    return (squares.mT if turned else squares).movedim(0, -1)


def _by_product(y: Tensor, centres: Tensor, factors: Tensor) -> Tensor:
    """Likewise, by one product for all components."""
    # The origin moves among the components, so that float32 does not subtract large numbers.
    n, K, d = centres.shape
    origin = centres[:, :1]
    shifts = transform(factors, origin - centres).reshape(n, K * d, 1)
    white = torch.baddbmm(shifts, factors.reshape(n, K * d, d), (y.transpose(0, 1) - origin).mT)
    return white.square_().view(n, K, d, -1).sum(2).permute(2, 0, 1)


def over_components(reduction: Callable[[Tensor, int], Tensor], values: Tensor) -> Tensor:
    """Reduce the last axis of what `mahalanobis` gives, in memory's order, which is several times quicker.

    Args:
        reduction: Takes the values and an axis, which it keeps.
    """
    order = tuple(sorted(range(values.ndim), key=values.stride, reverse=True))
    reduced = reduction(values.permute(order), order.index(values.ndim - 1))
    return reduced.movedim(tuple(range(values.ndim)), order).squeeze(-1)


def place(centres: Tensor, roots: Tensor, chosen: Tensor, standard: Tensor) -> Tensor:
    """μₖ + Rₖ z, (S, n, d), for centres (n, K, d), roots (n, K, d, d), k (S, n) and z (S, n or 1, d)."""
    if centres.shape[-1] > _TINY:
        rows = torch.arange(len(centres), device=chosen.device)
        return centres[rows, chosen] + transform(roots[rows, chosen], standard)
    # Each target's values lie together in memory, which makes all later arithmetic on them quicker too.
    index, z = chosen.T.contiguous(), standard.permute(2, 1, 0).contiguous()
    placed = [centre.gather(1, index) for centre in centres.unbind(-1)]
    for i, target in enumerate(placed):
        for j in range(i + 1):
            target.addcmul_(roots[..., i, j].gather(1, index), z[j])
    return torch.stack(placed).permute(2, 1, 0)


def squared_norm(vectors: Tensor) -> Tensor:
    """|v|², from (..., d) to (...)."""
    return total(vectors.square())


def total(values: Tensor) -> Tensor:
    """The sum over the targets, from (..., d) to (...)."""
    return reduce(torch.add, values.unbind(-1)) if 1 < values.shape[-1] <= _TINY else values.sum(-1)


def log_det(factors: Tensor) -> Tensor:
    """log det L for triangular factors: (..., d, d) to (...)."""
    return total(factors.diagonal(dim1=-2, dim2=-1).contiguous().log())


def decoupled(covariance: Tensor, observed: Tensor) -> Tensor:
    """Covariances, (..., d, d), under which a Gaussian's density is that of the `observed` entries alone.

    Each of the others becomes independent, with variance 1/2π. So at its mean it has a density of exactly 1.
    """
    eye = torch.eye(covariance.shape[-1]).to(covariance)
    return covariance.where(observed[..., None] & observed[..., None, :], eye / (2 * math.pi))


def marginal_factors(factors: Tensor, observed: Tensor) -> Tensor:
    """The lower triangles L, with LᵀL = Σ⁻¹, once each Σ is `decoupled`."""
    roots = invert(factors.double() if has_float64(factors.device) else factors)
    return invert(torch.linalg.cholesky_ex(decoupled(roots @ roots.mT, observed)).L).to(factors)


def invert(factors: Tensor) -> Tensor:
    """The inverses of lower-triangular matrices. L⁻¹ is the Cholesky factor of the covariance."""
    if (d := factors.shape[-1]) > _TINY or factors.shape[:-2].numel() < 64:
        identity = torch.eye(d, dtype=factors.dtype, device=factors.device)
        return torch.linalg.solve_triangular(factors, identity, upper=False)
    entries, found = factors.flatten(-2).unbind(-1), {}
    for i in range(d):
        found[i, i] = 1 / entries[i * d + i]
        for j in range(i):
            found[i, j] = -found[i, i] * reduce(
                torch.add, (entries[i * d + k] * found[k, j] for k in range(j, i))
            )
    zero = torch.zeros_like(found[0, 0])
    return torch.stack([found.get(divmod(k, d), zero) for k in range(d * d)], -1).view(factors.shape)


def log_ball_volume(d: int) -> float:
    """The log-volume of the unit ball."""
    return d / 2 * math.log(math.pi) - math.lgamma(d / 2 + 1)


@cache
def chi2_quantile(d: int, level: float) -> float:
    """The squared radius of the ball that holds a proportion `level` of a standard Gaussian.

    Examples:
        >>> round(chi2_quantile(2, 0.9), 3)
        4.605
    """
    # Bisection here spares loading a model the import of SciPy.
    start, end, shape = torch.tensor([0, d + 100 * d**0.5, d / 2], dtype=torch.float64, device="cpu")
    return bisect(lambda y: torch.special.gammainc(shape, y / 2) < level, start, end, 45)[1].item()


class PrecisionFactor(nn.Module):
    """Turns unconstrained numbers (..., size) into factors L (..., d, d), zeros into about the identity.

    The first d numbers are log scales s. With D = diag(exp(-2s)), the precision is D in "diagonal" mode,
    UᵀDU for a unit lower-triangular U in "full" mode, and D + VVᵀ for V (d, rank) in "low_rank" mode.

    Args:
        rank: By default ⌈√d⌉.

    Examples:
        >>> PrecisionFactor(2)(torch.tensor([0.0, 0.0, 0.5]))
        tensor([[1.0000, 0.0000],
                [0.5000, 1.0000]])
    """

    basis: Tensor

    def __init__(self, d: int, mode: str = "full", rank: int | None = None) -> None:
        super().__init__()
        rank = math.ceil(math.sqrt(d)) if rank is None else rank
        extra = {"full": d * (d - 1) // 2, "low_rank": d * rank, "diagonal": 0}
        if mode not in extra:
            raise unknown("mode", mode, extra)
        if rank < 1:
            raise InputError(f"The rank must be at least 1, not {rank}.")
        self.d, self.mode, self.size = d, mode, d + extra[mode]
        # V = 0 is a saddle, where no gradient would ever reach V.
        self.register_buffer("basis", 0.1 * torch.eye(d, rank), persistent=False)

    def forward(self, raw: Tensor) -> Tensor:
        d = self.d
        diagonal, extra = raw[..., :d].neg().clamp(-15, 15).exp(), raw[..., d:]
        if self.mode == "low_rank":
            loadings = (extra.unflatten(-1, self.basis.shape) + self.basis).double()
            precision = diagonal.double().square().diag_embed() + loadings @ loadings.mT
            # Reversing both axes turns Cholesky's LLᵀ into LᵀL.
            return torch.linalg.cholesky_ex(precision.flip(-2, -1)).L.mT.flip(-2, -1).to(raw.dtype)
        if self.size == d:
            return diagonal.diag_embed()
        rows, columns = torch.tril_indices(d, d, -1, device=raw.device)
        unit = torch.eye(d, dtype=raw.dtype, device=raw.device).flatten().expand(*raw.shape[:-1], -1)
        return diagonal.unsqueeze(-1) * unit.index_copy(-1, rows * d + columns, extra).unflatten(-1, (d, d))

    def measure(self, raw: Tensor, vectors: Tensor) -> tuple[Tensor, Tensor]:
        """|L v|² and log det L, each (..., n), from numbers (..., size, n) and vectors (..., d, n).

        With the rows on the last axis and L never formed, this is several times quicker than `forward`.
        """
        if self.mode == "low_rank":
            factors = self(raw.mT)
            return transform(factors, vectors.mT).square().sum(-1), log_det(factors)
        log_scales, extra = raw.split([self.d, self.size - self.d], -2)
        if self.size > self.d:
            rows, columns = torch.tril_indices(self.d, self.d, -1, device=raw.device)
            vectors = vectors.index_add(-2, rows, extra * vectors.index_select(-2, columns))
        log_diagonal = log_scales.neg().clamp(-15, 15)
        return (vectors * log_diagonal.exp()).square().sum(-2), log_diagonal.sum(-2)

    def inverse(self, factors: Tensor) -> Tensor:
        """The numbers whose factors equal `factors` in "full" mode, and resemble them in the others."""
        d = self.d
        if self.mode != "full":
            log_scales = invert(factors).norm(dim=-1).log()
            return nn.functional.pad(log_scales, (0, self.size - d))
        diagonal = factors.diagonal(dim1=-2, dim2=-1)
        rows, columns = torch.tril_indices(d, d, -1, device=factors.device)
        return torch.cat([-diagonal.log(), (factors / diagonal.unsqueeze(-1))[..., rows, columns]], -1)


def principal_axes(x: Tensor) -> tuple[Tensor, Tensor]:
    """The eigenvalues (k,) and eigenvectors (p, k) of xᵀx, for x of shape (n, p) and k = min(n, p).

    With fewer rows than columns they come from x xᵀ, and an axis along which x does not vary is zero.
    """
    if len(x) >= x.shape[1]:
        spectrum, basis = torch.linalg.eigh(x.T @ x)
        return spectrum.clamp(min=0), basis
    spectrum, rows = torch.linalg.eigh(x @ x.T)
    varies = spectrum > 1e-12 * spectrum[-1]
    return spectrum * varies, x.T @ (rows * spectrum.rsqrt().where(varies, 0))


def ridge(x: Tensor, y: Tensor, weights: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
    """Minimise Σ w |y - xW - b|² + λ |W|², each target's λ chosen by generalised cross-validation.

    Args:
        x: Features, (n, p).
        y: Targets, (n, d).
        weights: Row weights, (n,). Only their ratios matter.

    Returns:
        The slopes W (p, d), the intercepts b (d,) and the penalties λ (d,).

    Examples:
        >>> x = torch.randn(100, 1)
        >>> slopes, intercepts, _ = ridge(x, 2 * x + 1)
        >>> round(slopes.item(), 3), round(intercepts.item(), 3)
        (2.0, 1.0)
    """
    dtype, n = x.dtype, len(x)
    x, y = x.double(), y.double()
    w = x.new_ones(n, 1) if weights is None else (weights / weights.mean()).double()[:, None]
    x_mean, y_mean = (w * x).mean(0), (w * y).mean(0)
    x, y = w.sqrt() * (x - x_mean), w.sqrt() * (y - y_mean)
    spectrum, basis = principal_axes(x)
    projected = basis.T @ (x.T @ y)

    penalties = n * torch.logspace(-8, 3, 45).to(x)[:, None]
    inverse = 1 / (spectrum + penalties)
    squared_error = y.square().sum(0) - (inverse * (2 - spectrum * inverse)) @ projected.square()
    freedom = n - 1 - (spectrum * inverse).sum(1, keepdim=True)
    # Near interpolation the criterion is 0 / 0, so a fit must leave a tenth of the rows' freedom.
    criterion = (squared_error / freedom.square()).masked_fill(freedom < 0.1 * (n - 1), torch.inf)
    best = criterion.argmin(0)
    slopes = basis @ (inverse[best].T * projected)
    return slopes.to(dtype), (y_mean - x_mean @ slopes).to(dtype), penalties[best, 0].to(dtype)
