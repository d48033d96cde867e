"""The fitted base learners that stand beside the network. Each maps features (n, p) to predictions (n, d).

They are plain tensors, of which none is a training row. `methods.learners` fits them.
"""

from typing import Any

import torch
from torch import Tensor, nn

from torchregress._utils.batches import chunks
from torchregress._utils.layers import Resizable
from torchregress.backbones import MLP

MAX_DEPTH = 16

_ENTRIES = 2**17
"""How many numbers a step works on, so that they stay in cache."""


class Affine(Resizable):
    """x W + b.

    Args:
        slopes, intercepts: W, (p, d), and b, (d,).
    """

    slopes: Tensor
    intercepts: Tensor

    def __init__(self, slopes: Tensor | None = None, intercepts: Tensor | None = None) -> None:
        super().__init__()
        _register(self, slopes=slopes, intercepts=intercepts)

    def forward(self, x: Tensor) -> Tensor:
        return self.intercepts.addmm(x, self.slopes)


class RandomFeatures(Resizable):
    """x W + b + cos(x P Ω + φ) V: a kernel regression on random Fourier features (Rahimi and Recht, 2007).

    Args:
        projection: P, (p, q), which also divides by the kernel's length scales.
        frequencies, phases: Ω, (q, features), and φ, (features,).
        amplitudes: V, (features, d).
        line: The affine part.
    """

    projection: Tensor
    frequencies: Tensor
    phases: Tensor
    amplitudes: Tensor

    def __init__(
        self,
        projection: Tensor | None = None,
        frequencies: Tensor | None = None,
        phases: Tensor | None = None,
        amplitudes: Tensor | None = None,
        line: Affine | None = None,
    ) -> None:
        super().__init__()
        _register(self, projection=projection, frequencies=frequencies, phases=phases, amplitudes=amplitudes)
        self.line = line or Affine()

    def features(self, x: Tensor) -> Tensor:
        return self.phases.addmm(x @ self.projection, self.frequencies).cos()

    def forward(self, x: Tensor) -> Tensor:
        pieces = chunks(len(x), _ENTRIES // len(self.phases))
        return self.line(x) + torch.cat([self.features(x[rows]) @ self.amplitudes for rows in pieces])


class Forest(Resizable):
    """A sum of regression trees, whose nodes are numbered across all the trees.

    A row moves from a node to `left`, or to the next node after that if its feature is above the threshold.
    A leaf is its own `left` and has an infinite threshold, so every row can take the same number of steps.

    Args:
        feature, threshold, left, value: For each node, (nodes,).
        roots: Each tree's first node, (trees,).
        targets: Each tree's weight in each target, (trees, d).
        depth: That of the deepest tree.

    Examples:
        >>> feature, left, roots = torch.zeros(3).int(), torch.tensor([1, 1, 2]).int(), torch.zeros(1).int()
        >>> threshold, value = torch.tensor([[0.5, torch.inf, torch.inf], [0.0, 10.0, 20.0]])
        >>> stump = Forest(feature, threshold, left, value, roots, torch.ones(1, 1), torch.tensor(1))
        >>> stump(torch.tensor([[0.0], [1.0]])).flatten()
        tensor([10., 20.])
    """

    feature: Tensor
    threshold: Tensor
    left: Tensor
    value: Tensor
    roots: Tensor
    targets: Tensor
    depth: Tensor

    def __init__(
        self,
        feature: Tensor | None = None,
        threshold: Tensor | None = None,
        left: Tensor | None = None,
        value: Tensor | None = None,
        roots: Tensor | None = None,
        targets: Tensor | None = None,
        depth: Tensor | None = None,
    ) -> None:
        super().__init__()
        _register(self, threshold=threshold, value=value, targets=targets)
        _register(self, torch.int32, feature=feature, left=left, roots=roots, depth=depth)

    def forward(self, x: Tensor) -> Tensor:
        depth = min(int(self.depth), MAX_DEPTH)
        # A few trees at a time keep their nodes in cache, unless the rows are too few to be worth it.
        rows_at_once = max(min(len(x), 1024), 1)
        groups, sums = list(chunks(len(self.roots), _ENTRIES // rows_at_once)), []
        for rows in chunks(len(x), rows_at_once):
            parts = [
                self._leaves(x[rows], self.roots[trees], depth) @ self.targets[trees] for trees in groups
            ]
            sums.append(torch.stack(parts).sum(0))
        return torch.cat(sums)

    def _leaves(self, x: Tensor, roots: Tensor, depth: int) -> Tensor:
        """The value that each tree gives each row, (n, trees)."""
        n, p = x.shape
        cells, node = x.flatten(), roots.repeat(n)
        row = (p * torch.arange(n, dtype=node.dtype, device=x.device)).repeat_interleave(len(roots))
        for _ in range(depth):
            values = cells.index_select(0, self.feature.index_select(0, node).add_(row))
            node = self.left.index_select(0, node).add_(values > self.threshold.index_select(0, node))
        return self.value.index_select(0, node).view(n, len(roots))


class MeanNetwork(nn.Module):
    """The average of perceptrons that are trained on squared error. The arguments are `MLP`'s."""

    def __init__(self, **arguments: Any) -> None:
        super().__init__()
        self.members = MLP(**arguments)

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([self.members(x[rows]).mean(0) for rows in chunks(len(x), 2048)])


LEARNERS = {
    "ridge": Affine,
    "lasso": Affine,
    "kernel": RandomFeatures,
    "trees": Forest,
    "deep_trees": Forest,
    "mean_network": MeanNetwork,
}
"""The class of each learner, by its name in a model's file."""


def _register(module: Resizable, dtype: torch.dtype = torch.float32, **buffers: Tensor | None) -> None:
    for name, value in buffers.items():
        module.register_buffer(name, torch.empty(0, dtype=dtype) if value is None else value.to(dtype))
