"""Whether an observation resembles the simulations, judged before any embedding.

An embedding keeps only what tells of θ, so it maps noise to summaries that look ordinary.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

COMPONENTS = 16
LANDMARKS = 512
MOST_HELD_OUT = 4000
LEVEL = 0.999
"""The largest distance would not do, since one corrupt simulation would hide all observations like it."""


@dataclass(frozen=True)
class Resemblance:
    """Limits on two distances of a standardised observation, set by simulations that were held out.

    One is the distance from the space of the simulations' leading principal components. The other, within
    that space, is the distance to the nearest of some simulations.

    Attributes:
        centre, spread: Each entry's scale, (p,).
        components: Orthonormal directions, (p, k).
        landmarks: Simulations in those directions, (count, k).
        limits: The two limits.

    Examples:
        >>> waves = torch.sin(torch.arange(50) / 4 + 7 * torch.rand(300, 1)).double()
        >>> Resemblance.fit(waves).outside(torch.stack([waves[0], waves[0][torch.randperm(50)]]))
        tensor([False,  True])
    """

    centre: Tensor
    spread: Tensor
    components: Tensor
    landmarks: Tensor
    limits: Tensor

    @classmethod
    def fit(cls, x: Tensor) -> "Resemblance":
        """From flattened simulations, (n, p), in which some entry varies."""
        centre, spread, varies = x.mean(0), x.std(0), (x != x[0]).any(0)
        spread = spread.where(varies, spread[varies].median())
        order = torch.randperm(len(x), generator=torch.Generator().manual_seed(0))
        count = min(LANDMARKS, len(x) // 2)
        chosen = (x[order[:count]] - centre) / spread
        components = torch.linalg.svd(chosen, full_matrices=False).Vh[:COMPONENTS].T.clone()
        fitted = cls(centre, spread, components, chosen @ components, x.new_zeros(2))
        distances = fitted._distances(x[order[count : count + MOST_HELD_OUT]])
        typical, far = distances.quantile(x.new_tensor([0.5, LEVEL]), 0)
        return replace(fitted, limits=far + (far - typical).clamp(min=1))

    def shapes(self, p: int) -> list[tuple[int, ...]]:
        """The shapes that the attributes must have, for simulations of `p` entries."""
        count, k = self.landmarks.shape
        return [(p,), (p,), (p, min(k, COMPONENTS)), (min(count, LANDMARKS), k), (2,)]

    def outside(self, x: Tensor) -> Tensor:
        """From flattened observations, (n, p), to bool (n,). A distance that overflows is outside."""
        return ~torch.cat([self._distances(part) <= self.limits for part in x.split(4096)]).all(1)

    def _distances(self, x: Tensor) -> Tensor:
        z = (x - self.centre) / self.spread
        projected = z @ self.components
        off = (z - projected @ self.components.T).norm(dim=1)
        return torch.stack([off, torch.cdist(projected, self.landmarks).amin(1)], 1)
