"""Box-Cox transforms, which put counts and positive data on a scale where their noise is even."""

import torch
from torch import Tensor, nn

POWERS = (1.0, 0.5, 0.25, 0.0)
MOST_ROWS, MOST_NUMBERS = 2000, 2_000_000
ROWS_FOR_EACH_TERM = 5
MOST_COUNT, LEAST_CELL = 10_000, 1e-3
LEAST_GAIN, LEAST_TOTAL_GAIN = 0.01, 4.0
"""What a transform must add to the log-likelihood, in nats: for each simulation, and for all together."""


class PowerTransform(nn.Module):
    """g(x) = (uᵖ - 1) / p for u = (x + shift) / least, or log u where p = 0. Where p = 1 it is x itself.

    Below the least value of the simulations it goes on as a straight line, so every number has an image.

    Args:
        shape: That of the trailing axes of x whose entries each have a transform of their own.

    Examples:
        >>> z = torch.randn(500, 1).double()
        >>> x = torch.cat([z, (3 * z).exp()], 1) * (1 + 0.1 * torch.rand(500, 2))
        >>> PowerTransform([2]).fit(x, z).power.tolist()
        [1.0, 0.0]
    """

    power: Tensor
    shift: Tensor
    least: Tensor

    def __init__(self, shape: list[int]) -> None:
        super().__init__()
        for name, value in (("power", 1.0), ("shift", 0.0), ("least", 1.0)):
            self.register_buffer(name, torch.full(shape, value, dtype=torch.float64))

    def fit(self, x: Tensor, z: Tensor) -> "PowerTransform":
        """Choose the powers under which the simulations' noise is most like that of one Gaussian.

        The distribution of x alone would not do, since it shows the prior as much as the noise. So each
        simulation is compared with that of the nearest parameters, or with a quadratic fit if that is closer.

        Args:
            x: Simulations, (n, ..., *shape), with NaN for absent entries. One that is ever negative is left.
            z: Their parameters, in working coordinates, (n, d).
        """
        shape = self.power.shape
        x = x.reshape(len(x), -1, shape.numel())
        lowest = x.nan_to_num(torch.inf).amin((0, 1))
        if not (eligible := lowest >= 0).any():
            return self
        least = x.where(x > 0, torch.inf).amin((0, 1)).nan_to_num(posinf=1)
        shift = least.where(lowest == 0, 0)
        count = min(MOST_ROWS, max(MOST_NUMBERS // x[0].numel(), 100))
        rows = torch.randperm(len(x), generator=torch.Generator().manual_seed(0))[:count]
        log_u, z = ((x[rows] + shift) / least).log(), (z[rows] - z.mean(0)) / z.std(0).clamp(min=1e-300)
        neighbours, basis = torch.cdist(z, z).fill_diagonal_(torch.inf).argmin(1), _basis(z)

        def log_likelihood(power: float) -> Tensor:
            values = _box_cox(log_u, log_u.new_tensor(power))
            trend = basis @ (basis.T @ values.nanmean(1))
            variance = torch.minimum(
                (values - values[neighbours]).square().nanmean((0, 1)) / 2,
                (values - trend[:, None]).square().nanmean((0, 1)),
            )
            return (power - 1) * log_u.nanmean((0, 1)) - variance.log() / 2

        fits = torch.stack([log_likelihood(power) for power in POWERS]).nan_to_num(-torch.inf)
        # Zeros would make any logarithm look good, though it is the root that evens out the noise of counts.
        small_counts = (lowest == 0) & are_counts(x.flatten(0, 1)) & ~(x > MOST_COUNT).any((0, 1))
        fits[POWERS.index(0.5) + 1 :, small_counts] = -torch.inf
        best, choice = fits.max(0)
        worthwhile = eligible & (best - fits[0] > LEAST_GAIN + LEAST_TOTAL_GAIN / len(rows))
        self.power = x.new_tensor(POWERS)[choice].where(worthwhile, 1).view(shape)
        self.shift, self.least = shift.view(shape), least.view(shape)
        return self

    def dequantise(self, x: Tensor) -> Tensor:
        """Counts, (n, *shape), spread over their cells, whose root this transform takes from now on.

        A density of them does not collapse on ties, and at a whole number it approximates its probability.
        """
        counts = are_counts(x) & (x != x[0]).any(0)
        self.power = self.power.clamp(max=0.5).where(counts, self.power)
        self.shift, self.least = (
            self.shift.masked_fill(counts, 0.5),
            self.least.masked_fill(counts, LEAST_CELL),
        )
        return x + counts * (torch.rand(x.shape, generator=torch.Generator().manual_seed(0)) - 0.5)

    def forward(self, x: Tensor) -> Tensor:
        if (self.power == 1).all():
            return x
        u = (x + self.shift) / self.least
        return x.where(self.power == 1, _box_cox(u.log(), self.power).where(u >= 1, u - 1))


def are_counts(x: Tensor) -> Tensor:
    """Whether each entry of (n, ...) is always a whole number and never negative, or else NaN: (...)."""
    x = x.nan_to_num()
    return ((x >= 0) & (x.frac() == 0)).all(0)


def _box_cox(log_u: Tensor, power: Tensor) -> Tensor:
    return log_u.where(power == 0, (power * log_u).expm1() / power)


def _basis(z: Tensor) -> Tensor:
    """Orthonormal columns that span a quadratic in z, or as much of one as the rows allow."""
    first, second = torch.triu_indices(z.shape[1], z.shape[1])[:, : len(z)]
    terms = torch.cat([torch.ones_like(z[:, :1]), z, z[:, first] * z[:, second]], 1)
    return torch.linalg.qr(terms[:, : max(len(z) // ROWS_FOR_EACH_TERM, 1)]).Q
