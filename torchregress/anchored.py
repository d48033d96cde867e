"""The frontier of `method=sls`: a fitted mixture's ellipsoids, which the window objective then adjusts."""

import torch
from torch import Tensor

from torchregress.distributions.mixture import GaussianMixture
from torchregress.ellipsoids import chi2_quantile, log_det, transform
from torchregress.frontiers import Components, Frontier, QuantileNetwork, VolumePreservingFlow, perceptron
from torchregress.losses.base import Batch
from torchregress.losses.sls import SLSLoss
from torchregress.units import Units


def equal_density_radii(log_weights: Tensor, log_peaks: Tensor, d: int, coverage: float) -> Tensor:
    """Squared radii rₖ² = 2 log peakₖ + c, (n, K), that put the same density on every boundary.

    c solves Σₖ wₖ P(χ²_d ≤ rₖ²) = coverage, which is exact where the components lie apart or coincide.
    """
    ceiling = chi2_quantile(d, 1 - (1 - coverage) / 20)
    grid = torch.linspace(0, 2 * ceiling, 256).to(log_peaks)
    table = torch.special.gammainc(grid.new_tensor(d / 2), grid / 2)
    weights, heights = log_weights.exp(), 2 * log_peaks
    low, high = -heights.amax(-1, keepdim=True), ceiling - heights.amin(-1, keepdim=True)
    for _ in range(18):
        middle = (low + high) / 2
        position = ((heights + middle) / grid[1]).clamp(0, 254.999)
        cell = position.long()
        mass = (weights * table[cell].lerp(table[cell + 1], position - cell)).sum(-1, keepdim=True)
        low, high = middle.where(mass < coverage, low), high.where(mass < coverage, middle)
    return heights + high


class AnchoredFrontier(Frontier):
    """Ellipsoids that the context itself lists, each shifted, reshaped and resized by a network.

    Args:
        K: The number of ellipsoids.
        features: How many trailing entries of the context the network sees.
        units: The user's units, in which the volume should be small.
    """

    def __init__(self, d: int, K: int, features: int, hidden_dim: int, units: Units) -> None:
        super().__init__(d, VolumePreservingFlow(d, 0, n_transforms=0))
        self.K, self.features = K, features
        self.net = perceptron(features, hidden_dim, K * (1 + 2 * d))
        self.units = units

    def components(self, context: Tensor) -> Components:
        d = self.d
        listed = context[..., : -self.features].unflatten(-1, (self.K, -1))
        centres, factors, scales = listed.split([d, d * d, d], -1)
        raw = self.net(context[..., -self.features :]).to(context.dtype).unflatten(-1, (self.K, -1))
        logits, shifts, stretches = raw.split([1, d, d], -1)
        factors = factors.unflatten(-1, (d, d)) * stretches.exp().unsqueeze(-1)
        return Components(logits.squeeze(-1).log_softmax(-1), centres + scales * shifts, factors)

    def log_det(self, parts: Components) -> Tensor:
        slopes = self.units.log_slope(parts.centres).sum(-1).to(parts.log_shares)
        return super().log_det(parts._replace(log_shares=parts.log_shares + slopes))


class WindowLoss(SLSLoss):
    """SLS on top of a mixture that has been fitted by likelihood, so that warm-up trains the thresholds alone.

    Args:
        K: The number of the mixture's components, over all members.
        p: The number of encoded features.
    """

    frontier: AnchoredFrontier

    def __init__(self, d: int, K: int, p: int, tau: float, units: Units, hidden_dim: int = 32) -> None:
        features = p + 2 * d
        frontier = AnchoredFrontier(d, K, features, hidden_dim, units)
        super().__init__(d, K * d * (d + 2) + features, tau=tau, hidden_dim=1, frontier=frontier)
        start = tuple(self.quantile_net.log_start.exp().tolist())
        self.quantile_net = QuantileNetwork(features, hidden_dim, start)

    def context(self, law: GaussianMixture, x: Tensor) -> Tensor:
        """Lists each row's ellipsoids, scaled so that the law puts about τ of its mass at G ≤ χ²_d(τ)."""
        centres, log_peaks = self._tilted(law)
        squared = equal_density_radii(law.log_weights, log_peaks, self.d, self.tau)
        # A component below the level everywhere becomes a speck inside the densest one.
        densest = centres.take_along_dim(log_peaks.argmax(-1)[:, None, None], 1)
        centres = centres.where(squared.unsqueeze(-1) > 1e-4, densest)
        shrink = (chi2_quantile(self.d, self.tau) / squared.clamp(min=1e-4)).sqrt().unsqueeze(-1)
        shrink = shrink * self.frontier.K ** (-1 / self.d)
        factors = (law.factors * shrink.unsqueeze(-1)).flatten(-2)
        listed = torch.cat([centres, factors, 0.3 * law.scales * (squared.unsqueeze(-1) > 1e-4)], -1)
        return torch.cat([listed.flatten(1), x, law.mean, law.stddev.log()], -1)

    def warmup_objective(self, distances: Tensor, parts: Components) -> Tensor:
        return distances.new_zeros(())

    def criterion(self, outputs: Tensor, batch: Batch) -> Tensor:
        """Each row's share of the mean log-volume after a calibration on these very rows."""
        score = self.evaluate_frontier(batch["y"], outputs)[0] / self.quantile_net(outputs)[..., 1]
        excess = self.d / 2 * (score + 1e-12).log()
        # Averaging the quantiles around τ steadies the estimate, and the clamped scores carry its error.
        half = min(self.tau, 1 - self.tau) / 2
        quantiles = excess.quantile(torch.linspace(self.tau - half, self.tau + half, 11).to(excess))
        influence = excess.clamp(quantiles[0], quantiles[-1]) / (2 * half)
        log_volume = self.region(outputs).in_units(self.frontier.units).log_volume(points=64).to(excess)
        return log_volume + quantiles.mean() + influence - influence.mean()

    def _tilted(self, law: GaussianMixture) -> tuple[Tensor, Tensor]:
        """Where each component peaks in the user's units, and how high, to first order in the log slope."""
        units, log_peaks = self.frontier.units, law.log_weights + log_det(law.factors)
        if units.affine:
            return law.centres, log_peaks
        ahead, behind = (units.log_slope(law.centres + sign * law.scales) for sign in (1, -1))
        tilt = transform(law.roots.mT, ((ahead - behind) / (2 * law.scales)).to(law.centres))
        log_slopes = units.log_slope(law.centres).sum(-1).to(log_peaks)
        return law.centres - transform(law.roots, tilt), log_peaks - log_slopes + tilt.square().sum(-1) / 2
