"""The distribution of parameters whose ratio of posterior to prior is known up to a factor."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Self

import torch
from torch import Tensor, nn

from torchregress._utils import sampling
from torchregress._utils.linalg import ridge
from torchregress.distributions.flow import covariance_root
from torchregress.distributions.law import Law

KERNELS = 256
SPREADS = (0.6, 1.0, 1.4, 2.5)
"""The proposal mixes these multiples of the typical error, as rows differ in how much they reveal."""


def whiten(root: Tensor, values: Tensor) -> Tensor:
    return torch.linalg.solve_triangular(
        root.T, values.reshape(-1, len(root)), upper=True, left=False
    ).view_as(values)


def log_normal(root: Tensor, squared: Tensor) -> Tensor:
    """The log-density of N(0, root rootᵀ), given the squared length of the whitened value."""
    return -squared / 2 - root.diag().log().sum() - len(root) * math.log(2 * math.pi) / 2


class Reference(nn.Module):
    """What turns ratios into a law: the training targets' density, and a linear guess at each row's targets.

    The density is a kernel estimate with Scott's bandwidth, shrunk so that it keeps the targets' covariance.
    """

    centres: Tensor
    bandwidth: Tensor
    slopes: Tensor
    intercepts: Tensor
    error: Tensor

    def __init__(self, n_outputs: int, d: int) -> None:
        super().__init__()
        self.register_buffer("centres", torch.zeros(KERNELS, d))
        self.register_buffer("bandwidth", torch.eye(d))
        self.register_buffer("slopes", torch.zeros(n_outputs, d))
        self.register_buffer("intercepts", torch.zeros(d))
        self.register_buffer("error", torch.eye(d))

    @torch.no_grad()
    def fit(self, outputs: Tensor, y: Tensor) -> None:
        """Fit to the members' mean outputs, (n, outputs), and the targets, (n, d)."""
        n, d = y.shape
        mean, root, width = y.mean(0), covariance_root(y), min(n, KERNELS) ** (-1 / (d + 4))
        chosen = y[y[:, 0].argsort()[((torch.arange(KERNELS, device=y.device) + 0.5) * n / KERNELS).long()]]
        white = whiten(covariance_root(chosen), chosen - chosen.mean(0))
        self.centres.copy_(mean + math.sqrt(1 - width**2) * white @ root.T)
        self.bandwidth.copy_(width * root)
        slopes, intercepts, _ = ridge(outputs, y)
        self.slopes.copy_(slopes)
        self.intercepts.copy_(intercepts)
        self.error.copy_(covariance_root(y - self.guess(outputs)))

    def guess(self, outputs: Tensor) -> Tensor:
        return outputs @ self.slopes + self.intercepts

    def log_prior(self, y: Tensor) -> Tensor:
        distance = torch.cdist(whiten(self.bandwidth, y).flatten(0, -2), whiten(self.bandwidth, self.centres))
        return log_normal(self.bandwidth, distance.square()).logsumexp(-1).view(y.shape[:-1]) - math.log(
            KERNELS
        )

    def offsets(self, noise: Tensor) -> tuple[Tensor, Tensor]:
        """Proposed errors of the guess and their log-densities, from normal noise (count, ..., d)."""
        spreads, d = noise.new_tensor(SPREADS), noise.shape[-1]
        turn = torch.arange(len(noise), device=noise.device) % len(spreads)
        white = noise * spreads[turn].view(-1, *[1] * (noise.ndim - 1))
        each = log_normal(self.error, white.square().sum(-1, keepdim=True) / spreads**2) - d * spreads.log()
        return white @ self.error.T, each.logsumexp(-1) - math.log(len(spreads))


class RatioLaw(Law):
    """p(y | x) = p(y) exp(s(y, x)) / Z(x), with Z and draws by importance sampling.

    This suits a few targets. `PosteriorEstimator` takes the true prior and has a sampler for many.

    Args:
        score: Maps outputs (M, n, outputs) and targets (..., 1, n, d) to each member's s, (..., M, n).
        reference: The prior and the proposal.
        outputs: Each member's outputs, (M, n, outputs). Their scores are averaged.
    """

    resolution, costly = 512, True

    def __init__(
        self, score: Callable[[Tensor, Tensor], Tensor], reference: Reference, outputs: Tensor
    ) -> None:
        self.score, self.reference, self.outputs = score, reference, outputs
        super().__init__(outputs.shape[1], len(reference.error))

    def __getitem__(self, rows: slice | Tensor) -> Self:
        part = type(self)(self.score, self.reference, self.outputs[:, rows])
        if "log_normaliser" in vars(self):
            part.log_normaliser = self.log_normaliser[rows]
        return part

    @cached_property
    def log_normaliser(self) -> Tensor:
        noise = self._fixed_noise(self.resolution)
        totals = [part._propose(noise)[1].logsumexp(0) for _, part in self.blocks(len(noise))]
        return torch.cat(totals) - math.log(len(noise))

    def log_prob(self, value: Tensor) -> Tensor:
        value = self.broadcast(value).to(self.outputs)
        log_prob = self._unnormalised(value) - self.log_normaliser
        # Far from the training targets, the squares in a score overflow.
        return log_prob.where(log_prob.isfinite() | value.isnan().any(-1), -math.inf)

    def points(self, count: int) -> Tensor:
        levels = (torch.arange(count).to(self.outputs) + 0.5) / count
        noise = self._fixed_noise(max(self.resolution, count))
        return torch.cat([part._resample(noise, levels) for _, part in self.blocks(len(noise))], 1)

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        count, like = math.prod(sample_shape), self.outputs
        size, draws = max(self.resolution, 8 * count), []
        for _, part in self.blocks(size):
            noise = torch.randn(
                size, *part.batch_shape, *self.event_shape, device=like.device, dtype=like.dtype
            )
            draws.append(part._resample(noise, torch.rand(*part.batch_shape, count).to(like)))
        return torch.cat(draws, 1).view(*sample_shape, *self.batch_shape, *self.event_shape)

    def _fixed_noise(self, count: int) -> Tensor:
        # Each spread gets a run of the sequence to itself: every fourth Sobol point would be lopsided.
        each = -(-count // len(SPREADS))
        noise = sampling.normal(each * len(SPREADS), self.event_shape[0]).to(self.outputs)
        return noise.view(len(SPREADS), each, 1, -1).transpose(0, 1).flatten(0, 1)

    @torch.no_grad()
    def _unnormalised(self, y: Tensor) -> Tensor:
        pieces = []
        for rows, part in self.blocks(len(self.outputs) * y.shape[:-2].numel()):
            scores = self.score(part.outputs, y[..., None, rows, :]).mean(-2)
            pieces.append(scores + self.reference.log_prior(y[..., rows, :]))
        return torch.cat(pieces, -1)

    def _propose(self, noise: Tensor) -> tuple[Tensor, Tensor]:
        offsets, log_proposal = self.reference.offsets(noise)
        proposed = self.reference.guess(self.outputs.detach().mean(0)) + offsets
        return proposed, self._unnormalised(proposed) - log_proposal

    def _resample(self, noise: Tensor, levels: Tensor) -> Tensor:
        proposed, log_weights = self._propose(noise)
        return sampling.resample(proposed, log_weights, levels)
