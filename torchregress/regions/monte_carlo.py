"""Measuring a level set of several targets, from weighted points that fill it."""

import math
from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor

from torchregress._utils import sampling
from torchregress._utils.errors import InputError
from torchregress._utils.linalg import invert, total
from torchregress.distributions.law import Law, covariance
from torchregress.distributions.mixture import mixture_log_prob, shells

Test = Callable[[Tensor, Tensor], Tensor]
"""From points (..., n, d) and their log-densities (..., n) to whether each lies in its row's set."""


def point_count(law: Law) -> int:
    """How many points measure a set. Their weights grow more uneven with the dimension."""
    d = law.event_shape[0]
    if law.costly:
        return 1024 if d < 4 else 2048
    return 4096 if d == 2 else 8192


class WeightedPoints:
    """Fixed points, (count, n, d), and the volume of a set that each stands for.

    Half come from the distribution. The others come from a Gaussian as wide as the set, which reaches it
    where a low level takes it far beyond the distribution's mass. Whole numbers use the first half alone.

    Args:
        level: About the log-density at the set's boundary, (n,).
        test: What tells the set's members.
    """

    def __init__(self, law: Law, level: Tensor, test: Test) -> None:
        self.law, self.level, self.test, self.d = law, level, test, law.event_shape[0]
        points = law.points(point_count(law) // (1 if law.discrete else 2))
        self.rows = torch.arange(points.shape[1], device=points.device)
        log_p = proposal = law.log_prob(points)
        if not law.discrete:
            points, log_p, proposal = self._widen(points, log_p)
        self.points, self.log_p = points, log_p
        self.inside = test(points, log_p) & (log_p > -math.inf)
        self.log_volumes = (-proposal - math.log(len(points))).where(self.inside, -math.inf)
        if not law.discrete and any(end.isfinite().any() for end in law.ends(points)):
            # Point masses at the ends of the support have probability but no volume.
            self.log_volumes.masked_fill_(total((points <= law.low) | (points >= law.high)) > 0, -math.inf)

    @cached_property
    def empty(self) -> Tensor:
        return ~self.inside.any(0)

    @cached_property
    def weights(self) -> Tensor:
        # A set too small for any point is known by the densest of them.
        known = self.inside | (self.empty & (self.log_p == self.log_p.amax(0)))
        return self.log_volumes.clamp(min=-1e30).where(known, -math.inf).softmax(0)

    def log_volume(self) -> Tensor:
        return self.log_volumes.logsumexp(0)

    def holds(self, y: Tensor) -> Tensor:
        return self.test(y, self.law.log_prob(y))

    def spread(self, count: int) -> Tensor:
        """Points that are about evenly spread over the set, (count, n, d)."""
        return self._resample(sampling.uniform(count, 1)[:, 0])

    def bounds(self) -> tuple[Tensor, Tensor]:
        """The box of the outermost points found, or of the set's ellipsoid of inertia if that is wider."""
        found = self._outermost()
        mean = (self.weights[..., None] * self.points).sum(0)
        radius = ((self.d + 2) * (self.weights[..., None] * (self.points - mean).square()).sum(0)).sqrt()
        lower = found.amin(0).minimum(mean - radius)
        upper = found.amax(0).maximum(mean + radius)
        return self._padded(lower, upper, self.empty[:, None])

    def sample(self, k: int) -> Tensor:
        """Draws among the points, parted from them by Metropolis steps that keep the uniform distribution."""
        if self.empty.any():
            raise InputError("An empty region has no uniform draws. Leave out those rows.")
        y = self._resample(torch.rand(len(self.rows), k))
        pool = self.spread(128)
        for step in range(12):
            first, second = pool[torch.randint(len(pool), (2, *y.shape[:2]), device=y.device), self.rows]
            tried = self._moved(y, (first - second) * 0.5 ** (step % 4) / math.sqrt(self.d))
            y = tried.where(self.holds(tried)[..., None], y)
        return y

    def pieces(self) -> tuple[Tensor, Tensor, Tensor]:
        """The densest point and the corners of each connected part, densest part first."""
        nodes, scale = self._nodes()
        distance = torch.cdist((self.points / scale).transpose(0, 1), (nodes / scale).transpose(0, 1))
        label = self._components(nodes).gather(1, distance.argmin(-1)).T
        left = self.weights > 0
        parts: list[Tensor] = []
        while left.any() or not parts:
            best = self.log_p.where(left, -math.inf).argmax(0)
            member = left & (label == label[best, self.rows])
            lower = self.points.where(member[..., None], math.inf).amin(0)
            upper = self.points.where(member[..., None], -math.inf).amax(0)
            absent = (~member.any(0) | self.empty)[:, None]
            centre = self.points[best, self.rows].masked_fill(absent, math.nan)
            parts.append(torch.stack([centre, *self._padded(lower, upper, absent)]))
            left &= ~member
        centres, lower, upper = torch.stack(parts, 2)
        # The part nearest to each face of the bounds reaches it, so that together they span the set.
        low, high = (end[:, None] for end in self.bounds())
        lowest = lower.nan_to_num(math.inf).amin(1, True)
        highest = upper.nan_to_num(-math.inf).amax(1, True)
        return centres, low.where(lower == lowest, lower), high.where(upper == highest, upper)

    def _widen(self, points: Tensor, log_p: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        wide = points.double()
        mean, matrix = wide.mean(0), covariance(wide)
        matrix = matrix + (1e-6 * matrix.diagonal(dim1=-2, dim2=-1) + 1e-300).diag_embed()
        # If it were Gaussian, the set's squared radius would be d + 2 (E log p - level).
        excess = (log_p.nan_to_num(0, 0, 0).mean(0) - self.level).nan_to_num(0, 0, 0).clamp(min=0)
        stretch = ((self.d + 2 * excess) / (self.d + 1)).sqrt()
        root = torch.linalg.cholesky_ex(matrix).L * stretch[:, None, None]
        # The next stretch of the sequence, so that its errors do not repeat those of the first points.
        noise = shells(2 * len(points), self.d)[1][len(points) :]
        extra = mean[..., None] + root @ noise.T.to(root)
        # With the points last in memory, as a mixture leaves its own, a CPU vectorises along them.
        points = torch.cat([points.permute(2, 1, 0), extra.transpose(0, 1).to(points)], -1).permute(2, 1, 0)
        log_p = torch.cat([log_p.T, self.law.log_prob(points[len(log_p) :]).T], -1).T
        wide = mixture_log_prob(points.double(), 0 * mean[:, :1], mean[:, None], invert(root)[:, None])
        return points, log_p, torch.logaddexp(log_p, wide.to(log_p)) - math.log(2)

    def _resample(self, levels: Tensor) -> Tensor:
        return self.points[sampling.choose(self.weights.T, levels), self.rows]

    def _moved(self, y: Tensor, step: Tensor) -> Tensor:
        return y + (step.round() if self.law.discrete else step)

    def _candidates(self) -> tuple[Tensor, Tensor]:
        """The points and the distribution's peaks, and which of them lie in the set."""
        if (peaks := self.law.peaks()) is None:
            return self.points, self.weights > 0
        return torch.cat([self.points, peaks.to(self.points)]), torch.cat(
            [self.weights > 0, self.holds(peaks)]
        )

    def _outermost(self) -> Tensor:
        """For each face of the box, the furthest point of the set that a random walk finds: (2 d, n, d)."""
        eye = torch.eye(self.d).to(self.points)
        outward = torch.cat([eye, -eye])[:, None]
        tried, inside = self._candidates()
        height = torch.cat([tried, -tried], -1).where(inside[..., None], -math.inf)
        best, tries, rounds = tried[height.argmax(0).T, self.rows], 12, 12
        pool = self.spread(tries * rounds + 1)
        for step, moves in enumerate((pool[1:] - pool[:-1]).split(tries)):
            moves = moves[:, None] * 0.6 * 0.8**step
            if self.law.has_point_masses and step % 2:
                # Any step across a point mass's narrow cell would leave the set.
                moves = moves * outward.abs()
            tried = self._moved(best, moves * (moves * outward).sum(-1, keepdim=True).sign())
            gain = ((tried - best) * outward).sum(-1).where(self.holds(tried), 0)
            gain, chosen = gain.max(0)
            best = tried.take_along_dim(chosen[None, ..., None], 0)[0].where(gain[..., None] > 0, best)
        return best

    def _padded(self, lower: Tensor, upper: Tensor, absent: Tensor) -> tuple[Tensor, Tensor]:
        margin = (0.03 + 0.005 * self.d) * (upper - lower) + self.law.discrete
        return (lower - margin).masked_fill(absent, math.nan), (upper + margin).masked_fill(absent, math.nan)

    def _nodes(self, count: int = 32) -> tuple[Tensor, Tensor]:
        """Points of the set that lie far apart, so that small parts have one too, and the set's scale."""
        points, inside = self._candidates()
        scale = self.spread(128).std(0).clamp(min=1e-30)
        nodes = [self.points[self.log_p.argmax(0), self.rows]]
        nearest = points.new_tensor(math.inf)
        while len(nodes) < count:
            nearest = nearest.minimum(((points - nodes[-1]) / scale).square().sum(-1))
            nodes.append(points[nearest.where(inside, -1).argmax(0), self.rows])
        return torch.stack(nodes), scale

    def _components(self, nodes: Tensor) -> Tensor:
        """Each node's part, (n, count). Two nodes are joined if the segment between them stays in the set."""
        count = len(nodes)
        first, second = torch.triu_indices(count, count, 1, device=nodes.device)
        chord = nodes[second] - nodes[first]
        along = [self.holds(self._moved(nodes[first], chord * eighth / 8)) for eighth in range(1, 8)]
        joined = torch.eye(count, device=nodes.device).repeat(len(self.rows), 1, 1)
        joined[:, first, second] = joined[:, second, first] = torch.stack(along).all(0).T.to(joined)
        for _ in range(count.bit_length()):
            joined = (joined @ joined).clamp(max=1)
        return joined.argmax(-1)
