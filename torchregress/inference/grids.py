"""Grids of parameters, and the posterior that scores on a grid imply."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torchregress._utils.errors import InputError
from torchregress.distributions.priors import Prior, on_cpu

MOST_POINTS = 10**6


def posterior_log_weights(
    log_ratio: Tensor, *, log_prior: Tensor | None = None, log_reference: Tensor | None = None, dim: int = -1
) -> Tensor:
    """log softmax(log_ratio + log_prior - log_reference) along `dim`: the posterior of some candidates.

    Args:
        log_ratio: Each candidate's log-likelihood up to a constant, (K,) or (N, K). Divide contrastive scores
            by their temperature first.
        log_prior: The candidates' prior log-density, which broadcasts to `log_ratio`.
        log_reference: Likewise, the log-density from which the candidates were drawn.

    Examples:
        >>> posterior_log_weights(torch.tensor([1.0, 3.0]).log()).exp()
        tensor([0.2500, 0.7500])
    """
    total = torch.zeros_like(log_ratio)
    terms = {"log_ratio": (1, log_ratio), "log_prior": (1, log_prior), "log_reference": (-1, log_reference)}
    for name, (sign, term) in terms.items():
        if term is None:
            continue
        if not term.isfinite().all():
            raise InputError(f"{name} has values that are not finite. Leave those candidates out.")
        if term.ndim > total.ndim or any(
            a not in (1, b) for a, b in zip(term.shape[::-1], total.shape[::-1], strict=False)
        ):
            raise InputError(
                f"{name} of shape {tuple(term.shape)} does not broadcast to {tuple(total.shape)}."
            )
        total = total + sign * term
    return total.log_softmax(dim)


def product(axes: Sequence[Tensor]) -> Tensor:
    """Every combination of the axes' values, the first the slowest: (points, d)."""
    return torch.cartesian_prod(*axes).view(-1, len(axes))


class Grid:
    """Points with a cell around each. Cells meet halfway between points, so those at the ends are halved.

    Args:
        axes: Ascending values of each parameter. The default spans the prior with up to 31 on each axis.

    Attributes:
        points, corners, widths: Each point, and its cell's lower corner and size, (points, d).
        low, high, steps: The grid's corners and mean spacings, (d,).
    """

    def __init__(self, prior: Prior, axes: Sequence[Tensor] | None = None) -> None:
        if prior.working_d != prior.d:
            raise InputError("A grid cannot cover a simplex. Summarise the posterior's draws instead.")
        draws = prior.points(2**15).double()
        if axes is None:
            ends = draws.quantile(draws.new_tensor([1e-4, 1 - 1e-4]), 0)
            count = min(max(int(20_000 ** (1 / prior.d)), 2), 31)
            axes = [torch.linspace(low, high, count, dtype=torch.float64) for low, high in ends.T]
        self.axes = [on_cpu(axis) for axis in axes]
        if len(axes) != prior.d or any(
            a.ndim != 1 or len(a) < 2 or not (a.diff() > 0).all() for a in self.axes
        ):
            raise InputError(
                f"Give {prior.d} axes, one for each parameter, of at least two ascending values."
            )
        self.shape = torch.Size(map(len, self.axes))
        if self.shape.numel() > MOST_POINTS:
            raise InputError(
                f"A grid of {self.shape.numel():,} points is too large. Give the nuisance parameters two or "
                "three values each, since profiling refines them, or summarise the posterior's draws."
            )
        edges = [torch.cat([axis[:1], (axis[1:] + axis[:-1]) / 2, axis[-1:]]) for axis in self.axes]
        self.points, self.corners = product(self.axes), product([edge[:-1] for edge in edges])
        self.widths = product([edge.diff() for edge in edges])
        self.low, self.high = self.points[0], self.points[-1]
        self.steps = (self.high - self.low) / (draws.new_tensor(self.shape) - 1)
        # At its centre a cell is inside the support even where the grid ends on an open bound.
        self.log_prior = prior.log_prob(self.corners + self.widths / 2)
        if not self.log_prior.isfinite().all():
            raise InputError("The grid leaves the prior's support, where nothing was simulated. Narrow it.")
        self.log_mass = self.log_prior + self.widths.log().sum(-1)

    def along(self, values: Tensor, parameter: int) -> Tensor:
        """Values of the points, (points, ...), as (the parameter's axis, all other axes, ...)."""
        shaped = values.unflatten(0, self.shape).movedim(parameter, 0)
        return shaped.reshape(self.shape[parameter], -1, *values.shape[1:])

    def median(self, mass: Tensor, parameter: int) -> Tensor:
        """A parameter's median, (n,), if each cell's mass, (points, n), is spread evenly within it."""
        mass = self.along(mass, parameter).sum(1)
        widths = self.along(self.widths, parameter)[:, 0, parameter]
        below = ((0.5 - mass.cumsum(0) + mass) / mass.clamp(min=1e-300)).clamp(0, 1)
        return self.low[parameter] + widths @ below
