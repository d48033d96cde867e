"""Least trimmed squares: a linear start that outliers cannot capture, even at points of high leverage."""

import torch
from torch import Tensor, nn

from torchregress._utils.batches import Batch
from torchregress._utils.linalg import ridge
from torchregress.losses.point import robust_scale

SEARCH_ROWS = 1500
CUTOFF = 2.5
GROSS = 4.0


def robust_start(batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
    """Reweighted least trimmed squares for each target: slopes (p, d), intercepts (d,) and scales (d,).

    The search follows Rousseeuw and Van Driessen (2006). It draws from a generator of its own.

    Examples:
        >>> x = torch.linspace(-1, 1, 100)[:, None]
        >>> y = 2 * x + 0.01 * torch.randn(100, 1)
        >>> x[:30] += 10
        >>> round(robust_start({"x": x, "y": y})[0].item(), 1)
        2.0
    """
    weights = batch.get("weight", torch.ones_like(batch["y"][:, 0]))
    x, y, weights = (column[weights > 0] for column in (batch["x"], batch["y"], weights))
    fits = []
    for target in y.split(1, 1):
        kept = inliers(x, target[:, 0])
        fits.append(ridge(x[kept], target[kept], weights[kept])[:2])
    slopes, intercepts = (torch.cat(part, -1) for part in zip(*fits, strict=True))
    return slopes, intercepts, fitted_scale(y - x @ slopes - intercepts, x.shape[1])


def without_levers(batch: Batch) -> Batch:
    """The rows, less those that are 4 robust deviations out both in a feature and from the trimmed fit.

    A loss that only bounds a residual's influence still lets such a row pull a line as far as it likes.

    Examples:
        >>> x, y = torch.randn(2, 100, 1)
        >>> y += 5 * x
        >>> x[:3] = 20
        >>> len(without_levers({"x": x, "y": y})["x"])
        97
    """
    offsets = (batch["x"] - batch["x"].median(0).values).abs()
    spread = 1.4826 * offsets.median(0).values
    # An indicator has no spread, and its rare value is no outlier.
    if not (far := ((offsets > GROSS * spread) & (spread > 0)).any(1)).any():
        return batch
    slopes, intercepts, scale = robust_start(batch)
    wrong = ((batch["y"] - batch["x"] @ slopes - intercepts).abs() > GROSS * scale).any(1)
    return {name: column[~(far & wrong)] for name, column in batch.items()}


def fitted_scale(residuals: Tensor, p: int) -> Tensor:
    """The robust scale without the p smallest residuals, which p slopes can remove whatever the noise."""
    return robust_scale(residuals.abs().sort(0).values[min(p, len(residuals) // 2) :])


def inliers(x: Tensor, y: Tensor) -> Tensor:
    """Which rows lie near the trimmed fit of y (n,) on x (n, p)."""
    generator = torch.Generator().manual_seed(0)
    rows = torch.randperm(len(x), generator=generator)[: max(SEARCH_ROWS, 5 * x.shape[1])].to(x.device)
    design, y = nn.functional.pad(x, (0, 1), value=1.0).double(), y.double()
    if len(x) < 2 * design.shape[1]:
        # Any half of so few rows can be fitted exactly.
        return torch.ones_like(y, dtype=torch.bool)
    residuals = y - design @ search(design[rows], y[rows], generator)
    limit = CUTOFF * fitted_scale(residuals[:, None], x.shape[1])
    kept = residuals.abs() <= limit
    # Trimming may drop a rare category whole, and its effect would then pass for a cluster of outliers.
    for column in x.T:
        rare = column != column.median()
        if column[rare].unique().numel() == 1 and kept[rare].float().mean() < 0.5:
            kept |= rare & ((residuals - residuals[rare].median()).abs() <= limit)
    return kept


def search(design: Tensor, y: Tensor, generator: torch.Generator) -> Tensor:
    """The coefficients whose smaller half of squared residuals has the least sum, among many starts."""
    n, p = design.shape
    half, count = (n + p + 1) // 2, max(2, min(200, int(2e7 / (n * p**2))))
    # A few random rows are likely to be clean only if p is small, so all rows and the central ones start too.
    both = torch.cat([design, y[:, None]], 1)
    both = both - both.median(0).values
    central = smallest((both / robust_scale(both)).square().sum(1), half)
    random = smallest(torch.rand(count, n, generator=generator).to(y), p)
    subsets = torch.cat([torch.ones_like(central)[None], central[None], random])
    for steps, survivors in ((3, 3), (12, 1)):
        for _ in range(steps):
            squares = (y - solve(design, y, subsets) @ design.T).square()
            subsets = smallest(squares, half)
        subsets = subsets[(squares * subsets).sum(1).argsort()[:survivors]]
    return solve(design, y, subsets)[0]


def smallest(values: Tensor, count: int) -> Tensor:
    """1 at the `count` smallest values along the last axis, and 0 elsewhere."""
    return torch.zeros_like(values).scatter(-1, values.topk(count, largest=False, sorted=False).indices, 1)


def solve(design: Tensor, y: Tensor, subsets: Tensor) -> Tensor:
    """Least squares on each subset of the rows, (subsets, p)."""
    chosen = subsets[:, None] * design.T
    gram = chosen @ design
    diagonal = gram.diagonal(dim1=1, dim2=2)
    diagonal += 1e-10 * diagonal + 1e-20
    return torch.linalg.solve(gram, (chosen @ y)[..., None])[..., 0]
