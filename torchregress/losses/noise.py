"""The algebra of Gaussian measurement noise, and of carrying it through a network."""

from collections.abc import Sequence
from functools import lru_cache
from math import isqrt

import torch
from torch import Tensor

from torchregress._utils import sampling
from torchregress._utils.batches import Batch
from torchregress._utils.errors import InputError
from torchregress.distributions.location import Gaussian
from torchregress.losses.objective import Network

Sigma = Tensor | float | Sequence


def noise(sigma: Sigma, like: Tensor, square: bool = True) -> Tensor:
    """The noise on rows `like`, (n, p): variances (..., p, 1) if independent, or covariances (..., p, p).

    A number, (p,) or (n, p) holds standard deviations, and (n, p, p) covariances. So does (p, p) if `square`.
    """
    sigma = torch.as_tensor(sigma, dtype=like.dtype, device=like.device)
    n, p = like.shape
    if sigma.shape in ((n, p, p), (1, p, p)) or (square and sigma.shape == (p, p)):
        if not torch.allclose(sigma, sigma.mT) or not (sigma.diagonal(dim1=-2, dim2=-1) >= 0).all():
            raise InputError("A square sigma is a covariance: it must be symmetric, with variances ≥ 0.")
        return sigma
    if sigma.shape not in ((), (p,), (n, p)):
        raise InputError(
            f"A sigma of shape {tuple(sigma.shape)} does not fit {n} rows of {p} columns. Give standard "
            f"deviations as a number, ({p},) or ({n}, {p}), or covariances as ({n}, {p}, {p})."
        )
    if not sigma.min() >= 0:
        raise InputError("Standard deviations must not be negative or NaN.")
    return (sigma if sigma.ndim else sigma.expand(p)).square()[..., None]


def dense(covariance: Tensor) -> Tensor:
    """What `noise` returns, as matrices (..., p, p)."""
    return covariance[..., 0].diag_embed() if covariance.shape[-1] == 1 else covariance


def shrunk(W: Tensor, errors: Tensor, mean: Tensor, covariance: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and covariance of a Gaussian X given W = X + U, with U's `errors` as from `noise`."""
    errors, offsets = dense(errors).double(), W.double() - mean
    # Written as a correction to W, so that columns without noise stay exactly as they are.
    pull = torch.linalg.solve_ex(covariance + errors, errors).result
    return (W - (offsets[:, None] @ pull)[:, 0]).to(W), (errors - errors @ pull).to(W)


def require_errors(batch: Batch) -> Tensor:
    """The standard deviations of a batch's inputs, (n, p)."""
    if "x_error" not in batch:
        raise InputError("This method needs the features' errors. Set dataset.x_error, or pass x_error=.")
    return batch["x_error"]


def deviations(covariance: Tensor) -> Tensor:
    """The standard deviations, (..., p, 1), of what `noise` returned."""
    return (
        covariance if covariance.shape[-1] == 1 else covariance.diagonal(dim1=-2, dim2=-1)[..., None]
    ).sqrt()


def linearise(network: Network, x: Tensor, d: int, graph: bool) -> tuple[Tensor, Tensor]:
    """The outputs at x, (..., n, p), and the Jacobian of the first d of them, (..., n, d, p).

    With `graph` the Jacobian can be differentiated in turn. No row's outputs may depend on another row.
    """
    tracked = torch.is_grad_enabled()
    with torch.inference_mode(False), torch.enable_grad():
        x = x.clone() if x.requires_grad else x.clone().requires_grad_()
        outputs = network(x)
        rows = [
            torch.autograd.grad(
                outputs, x, pick.expand_as(outputs), retain_graph=True, create_graph=graph and tracked
            )[0]
            for pick in torch.eye(d, outputs.shape[-1], dtype=outputs.dtype, device=outputs.device)
        ]
    return outputs if tracked else outputs.detach(), torch.stack(rows, -2)


def perturbed(x: Tensor, covariance: Tensor, count: int) -> Tensor:
    """Fixed points, (..., n, points, p), whose mean is exactly x and whose covariance is the `noise`."""
    offsets = _balanced(max(-(-count // 2), x.shape[-1]), x.shape[-1]).to(x)
    if covariance.shape[-1] == 1:
        return x.unsqueeze(-2) + offsets * covariance.sqrt().mT
    return x.unsqueeze(-2) + offsets @ symmetric_root(covariance)


def symmetric_root(covariance: Tensor) -> Tensor:
    """The square root of covariances (..., p, p), which may be singular."""
    spectrum, basis = torch.linalg.eigh(covariance)
    return (basis * spectrum.clamp(min=0).sqrt().unsqueeze(-2)) @ basis.mT


@lru_cache(maxsize=8)
def _balanced(pairs: int, p: int) -> Tensor:
    """Opposite pairs of nearly normal points, (2 pairs, p), whose covariance is the identity."""
    with torch.inference_mode(False):
        left, _, right = torch.linalg.svd(sampling.normal(pairs, p), full_matrices=False)
        points = pairs**0.5 * left @ right
        return torch.cat([points, -points])


def times(covariance: Tensor, matrix: Tensor) -> Tensor:
    """Σ @ matrix, for a Σ that `noise` returned."""
    return covariance * matrix if covariance.shape[-1] == 1 else covariance @ matrix


def product(a: Tensor, b: Tensor) -> Tensor:
    """a @ b, without the slow batched routine where a single target makes it an inner or outer product."""
    if a.shape[-1] == 1:
        return a * b
    return (a * b.mT).sum(-1, keepdim=True) if a.shape[-2] == b.shape[-1] == 1 else a @ b


def solve(matrix: Tensor, column: Tensor) -> Tensor:
    return column / matrix if matrix.shape[-1] == 1 else torch.linalg.solve_ex(matrix, column).result


def pack(mean: Tensor, covariance: Tensor) -> Tensor:
    """A Gaussian's mean (..., d) and covariance (..., d, d) as one tensor, (..., d + d²)."""
    return torch.cat([mean, covariance.flatten(-2)], -1)


def unpack(outputs: Tensor) -> tuple[Tensor, Tensor]:
    """The inverse of `pack`."""
    d = isqrt(outputs.shape[-1])
    return outputs[..., :d], outputs[..., d:].unflatten(-1, (d, d))


def marginals(outputs: Tensor) -> Gaussian:
    """Each target's own distribution under a packed Gaussian."""
    mean, covariance = unpack(outputs)
    return Gaussian(mean, covariance.diagonal(dim1=-2, dim2=-1).log())


def constrained(network: Network, head: Network | None) -> Network:
    """The network followed by its head, so that a Jacobian includes both."""
    return network if head is None else lambda x: head(network(x))
