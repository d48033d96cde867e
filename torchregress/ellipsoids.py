"""The algebra of ellipsoids |L (y - μ)|² ≤ t, with L lower triangular and LᵀL the precision."""

import math

import torch
from torch import Tensor, nn

from torchregress.errors import InputError, unknown


def transform(factors: Tensor, vectors: Tensor) -> Tensor:
    """Matrices (..., d, d) times vectors (..., d), broadcast against each other."""
    d = vectors.shape[-1]
    if d > 4:
        return torch.einsum("...ij,...j->...i", factors, vectors)
    # Batched matrix products are several times slower than this on tiny matrices.
    columns, entries = factors.unbind(-1), vectors.unsqueeze(-2).unbind(-1)
    total = columns[0] * entries[0]
    for column, entry in zip(columns[1:], entries[1:], strict=True):
        total = total.addcmul(column, entry)
    return total


def mahalanobis(y: Tensor, centres: Tensor, factors: Tensor) -> Tensor:
    """G = |L (y - μ)|² for points (..., d), centres (..., K, d) and factors (..., K, d, d): (..., K)."""
    n, (K, d) = len(centres), centres.shape[-2:]
    if centres.ndim == 3 and y.shape[-2:] == (n, d) and y.numel() >= 8 * n * d > 0:
        # With many points a row, one product over all components is far quicker. The origin moves
        # among them so that float32 does not subtract large numbers.
        origin = centres[:, :1]
        points = (y.reshape(-1, n, d).transpose(0, 1) - origin).mT
        shifts = transform(factors, origin - centres).reshape(n, K * d, 1)
        standard = torch.baddbmm(shifts, factors.reshape(n, K * d, d), points).view(n, K, d, -1)
        return standard.square().sum(2).permute(2, 0, 1).unflatten(0, y.shape[:-2])
    return transform(factors, y.unsqueeze(-2) - centres).square().sum(-1)


def log_det(factors: Tensor) -> Tensor:
    """log det L for triangular factors: (..., d, d) to (...)."""
    return factors.diagonal(dim1=-2, dim2=-1).log().sum(-1)


def invert(factors: Tensor) -> Tensor:
    """The inverses of lower-triangular matrices. L⁻¹ is the Cholesky factor of the covariance."""
    if factors.shape[-1] == 1:
        return 1 / factors
    identity = torch.eye(factors.shape[-1], dtype=factors.dtype, device=factors.device)
    return torch.linalg.solve_triangular(factors, identity, upper=False)


def log_ball_volume(d: int) -> float:
    """The log-volume of the unit ball."""
    return d / 2 * math.log(math.pi) - math.lgamma(d / 2 + 1)


def chi2_quantile(d: int, level: float) -> float:
    """The squared radius of the ball that holds a share `level` of a standard Gaussian.

    Example:
        >>> round(chi2_quantile(2, 0.9), 3)
        4.605
    """
    # Bisection here spares loading a model the import of SciPy.
    low, high, shape = 0.0, d + 100.0 * d**0.5, torch.tensor(d / 2, dtype=torch.float64)
    for _ in range(45):
        middle = (low + high) / 2
        below = torch.special.gammainc(shape, shape.new_tensor(middle / 2)) < level
        low, high = (middle, high) if below else (low, middle)
    return high


class PrecisionFactor(nn.Module):
    """Turns unconstrained numbers (..., size) into factors L (..., d, d), zeros into about the identity.

    The first d numbers are log scales s. With D = diag(exp(-2s)), the precision is D in "diagonal" mode,
    UᵀDU for a unit lower-triangular U in "full" mode, and D + VVᵀ for V (d, rank) in "low_rank" mode.

    Args:
        rank: By default ⌈√d⌉.

    Example:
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
