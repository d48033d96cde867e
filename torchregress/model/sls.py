"""The frontier of `method=sls`: a fitted mixture's ellipsoids, which the window objective then adjusts."""

import math

import torch
from torch import Tensor, nn

from torchregress._utils.batches import Batch
from torchregress._utils.layers import perceptron
from torchregress._utils.linalg import chi2_quantile, invert, log_det, mahalanobis, transform
from torchregress._utils.numerics import bisect
from torchregress.distributions.mixture import GaussianMixture
from torchregress.distributions.scaling import TargetScaler
from torchregress.frontiers import Components, Frontier, QuantileNetwork, VolumePreservingFlow
from torchregress.losses.objective import Objective
from torchregress.losses.sls import SLSLoss

_CLUES = 5


def equal_density_radii(log_weights: Tensor, log_peaks: Tensor, d: int, coverage: float) -> Tensor:
    """Squared radii rₖ² = 2 log peakₖ + c, (n, K), that put the same density on every boundary.

    c solves Σₖ wₖ P(χ²_d ≤ rₖ²) = coverage, which is exact where the components lie apart or coincide.
    """
    ceiling = chi2_quantile(d, 1 - (1 - coverage) / 20)
    grid = torch.linspace(0, (2 * ceiling) ** 0.5, 256).to(log_peaks)
    table = torch.special.gammainc(grid.new_tensor(d / 2), grid.square() / 2)
    weights, heights = log_weights.exp(), 2 * log_peaks
    low = -heights.amax(-1, keepdim=True)
    high = ceiling - heights.amin(-1, keepdim=True)

    def mass(offset: Tensor) -> Tensor:
        position = ((heights + offset).clamp(min=0).sqrt() / grid[1]).clamp(max=254.999)
        cell = position.long()
        return (weights * table[cell].lerp(table[cell + 1], position - cell)).sum(-1, keepdim=True)

    return heights + bisect(lambda offset: mass(offset) < coverage, low, high, 18)[1]


def merge_members(distribution: GaussianMixture, K: int) -> GaussianMixture:
    """Replace the members' versions of each of K components by one Gaussian with their mean and covariance.

    The members start from the same components, so these correspond. A union of all the versions would be
    larger, since it would take in whatever any one member believes.
    """
    if distribution.centres.shape[1] == K:
        return distribution
    log_weights, centres, roots = (
        part.unflatten(1, (-1, K))
        for part in (distribution.log_weights, distribution.centres, distribution.roots)
    )
    shares = log_weights.softmax(1).unsqueeze(-1)
    mean = (shares * centres).sum(1)
    columns = torch.cat([roots, (centres - mean[:, None]).unsqueeze(-1)], -1) * shares.sqrt().unsqueeze(-1)
    columns = columns.permute(0, 2, 3, 1, 4).flatten(-2).double()
    factors = invert(torch.linalg.cholesky_ex(columns @ columns.mT).L)
    return GaussianMixture(log_weights.logsumexp(1), mean, factors.to(mean))


class AnchoredFrontier(Frontier):
    """Ellipsoids that the context itself lists, each moved and stretched along its own axes.

    One small network serves every axis of every ellipsoid. It reads how much denser than the ellipsoid's own
    Gaussian the whole mixture is at the axis's two ends, so it learns to follow the mixture's contour.

    Args:
        K: The number of ellipsoids.
        scaler: The user's units, in which the volume should be small.
    """

    def __init__(self, d: int, K: int, scaler: TargetScaler) -> None:
        super().__init__(d, VolumePreservingFlow(d, 0, n_transforms=0))
        self.K = K
        self.scaler = scaler
        self.sizes = [d, d * d, d * d, d * _CLUES, 1]
        self.net = perceptron([_CLUES, 16, 2], zero_output=True)
        self.offsets = nn.Parameter(torch.zeros(K, d, 2))

    def components(self, context: Tensor) -> Components:
        d = self.d
        listed = context[..., : self.K * sum(self.sizes)].unflatten(-1, (self.K, -1))
        centres, factors, roots, clues, alive = listed.split(self.sizes, -1)
        moves = self.net(clues.unflatten(-1, (d, -1))).to(context.dtype) + 0.3 * self.offsets
        shifts, stretches = (moves * alive.unsqueeze(-1)).unbind(-1)
        centres = centres + transform(roots.unflatten(-1, (d, d)), shifts)
        factors = factors.unflatten(-1, (d, d)) * stretches.neg().exp().unsqueeze(-1)
        return Components(torch.zeros_like(alive[..., 0]), centres, factors)


class WindowObjective(Objective):
    """Trains on targets and on the mixture's draws, and validates on the regions' volumes."""

    loss: "WindowLoss"

    def training_loss(self, outputs: Tensor, batch: Batch) -> Tensor:
        """Half of the rows, at random, swap their target for one of their `draws` from the mixture.

        The mixture fits its training rows too well, and the draws keep the frontier from following them.
        """
        draws = batch["draws"]
        choice = torch.randint(2 * draws.shape[1], (len(draws), 1, 1), device=draws.device)
        drawn = draws.take_along_dim(choice % draws.shape[1], 1)[:, 0]
        return self.loss.pointwise(outputs, drawn.where(choice[:, 0] < draws.shape[1], batch["y"]))

    def validation_loss(self, outputs: Tensor, batch: Batch) -> Tensor:
        """Each row's log-volume after a calibration on these very rows."""
        loss, tau = self.loss, self.loss.tau
        scores = loss.evaluate_frontier(batch["y"], outputs)[0] / loss.quantile_net(outputs)[..., 1]
        # The mean of the quantiles around τ is steadier than the one at τ.
        half = min(tau, 1 - tau) / 5
        scale = scores.quantile(torch.linspace(tau - half, tau + half, 9).to(scores)).mean()
        return loss.region(outputs, scale).in_units(loss.frontier.scaler).log_volume(points=128).to(scores)


class WindowLoss(SLSLoss):
    """SLS on top of a mixture fitted by likelihood, so that warm-up trains the thresholds alone.

    Args:
        K: The number of components of each member.

    Examples:
        >>> distribution = GaussianMixture(torch.zeros(1, 1), torch.zeros(1, 1, 2), torch.eye(2)[None, None])
        >>> loss = WindowLoss(d=2, K=1, tau=0.9, scaler=TargetScaler(2))
        >>> round(loss.region(loss.context(distribution)).log_volume().exp().item(), 1)  # π χ²₂(0.9)
        14.5
    """

    objective_type = WindowObjective
    frontier: AnchoredFrontier

    def __init__(self, d: int, K: int, tau: float, scaler: TargetScaler) -> None:
        frontier, features = AnchoredFrontier(d, K, scaler), d + 2
        context_dim, thresholds = K * sum(frontier.sizes) + features, QuantileNetwork(features, 16)
        super().__init__(d, context_dim, tau=tau, error_init=0.2, frontier=frontier, quantile_net=thresholds)
        thresholds.start_at(self.initial_thresholds())
        self.squared_radius = chi2_quantile(d, tau)

    def context(self, distribution: GaussianMixture) -> Tensor:
        """Lists each row's ellipsoids, scaled so that about τ of the mixture's mass has G ≤ χ²_d(τ)."""
        pooled = self._tilted(distribution)
        merged = merge_members(pooled, self.frontier.K)
        log_weights = distribution.log_weights.unflatten(1, (-1, self.frontier.K)).logsumexp(1)
        log_peaks = merged.log_weights + log_det(merged.factors)
        squared = equal_density_radii(log_weights, log_peaks, self.d, self.tau).unsqueeze(-1)
        # A component below the level everywhere becomes a speck inside the densest one.
        alive, squared = squared > 1e-4, squared.clamp(min=1e-4)
        centres = merged.centres.where(
            alive, merged.centres.take_along_dim(log_peaks.argmax(-1)[:, None, None], 1)
        )

        axes = (merged.roots * squared.sqrt().unsqueeze(-1)).movedim(-1, 0)
        ends = torch.stack([centres + axes, centres - axes]).transpose(-3, -2)
        own = log_peaks.unsqueeze(-1) - squared / 2 - self.d / 2 * math.log(2 * math.pi)
        ahead, behind = (pooled.log_prob(ends).permute(0, 3, 2, 1) - own).clamp(0, 20).log1p()
        least = ahead.minimum(behind).amin(-1, keepdim=True)
        size = (squared / self.squared_radius).sqrt()
        weight = log_weights.exp().unsqueeze(-1)
        clues = torch.stack(torch.broadcast_tensors(ahead, behind, least, size, weight), -1)

        shapes = merged.factors / size.unsqueeze(-1), merged.roots * size.unsqueeze(-1)
        listed = torch.cat([centres, *(part.flatten(-2) for part in (*shapes, clues)), alive.to(centres)], -1)
        overlap = ((weight * part).sum(1).mean(-1, keepdim=True) for part in (least, ahead + behind))
        return torch.cat([listed.flatten(1), distribution.stddev.log(), *overlap], -1)

    def window_objective(self, scores: Tensor, parts: Components, since: Tensor) -> Tensor:
        """A stand-in with the gradient of the union's true volume at each row's score, up to a factor.

        Summed volumes would count overlaps many times. But a volume changes only where its surface is
        exposed, so random points of that surface give the gradient.
        """
        score = scores.amin(-1) + 1e-12
        with torch.no_grad():
            direction = nn.functional.normalize(torch.randn_like(parts.centres), dim=-1)
            reach = transform(invert(parts.factors), direction * score.sqrt()[:, None, None])
            surface = torch.stack([parts.centres + reach, parts.centres - reach]).transpose(1, 2)
        at_surface = mahalanobis(surface, parts.centres, parts.factors).amin(-1) + 1e-12
        with torch.no_grad():
            slopes = self.frontier.scaler.log_slope(surface).sum(-1).to(score)
            areas = (slopes - log_det(parts.factors).T).flatten(0, 1).softmax(0)
        exposed = at_surface.flatten(0, 1) > 0.999 * score
        return self.d / 2 * (areas * exposed * (score.log() - at_surface.flatten(0, 1).log())).sum(0)

    def warmup_objective(self, distances: Tensor, parts: Components) -> Tensor:
        return distances.new_zeros(())

    def _tilted(self, distribution: GaussianMixture) -> GaussianMixture:
        """The shape of the density in the user's units, to first order in the log slope."""
        scaler = self.frontier.scaler
        if scaler.affine:
            return distribution
        ahead, behind = (
            scaler.log_slope(distribution.centres + sign * distribution.scales) for sign in (1, -1)
        )
        tilt = transform(
            distribution.roots.mT, ((ahead - behind) / (2 * distribution.scales)).to(distribution.centres)
        )
        tilt = tilt / tilt.norm(dim=-1, keepdim=True).clamp(min=1)
        logits = (
            distribution.log_weights
            - scaler.log_slope(distribution.centres).sum(-1).to(tilt)
            + tilt.square().sum(-1) / 2
        )
        return GaussianMixture(
            logits, distribution.centres - transform(distribution.roots, tilt), distribution.factors
        )
