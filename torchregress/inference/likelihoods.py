"""A fitted model, read as the log-likelihood of observations."""

from collections.abc import Callable

import torch
from torch import Tensor

from torchregress.distributions.point_masses import at
from torchregress.inference.failures import Success
from torchregress.inference.smc import LogLikelihood
from torchregress.losses.ratio import Contrast
from torchregress.model import Model
from torchregress.tables import Rows

PAIRS_AT_ONCE = 2**13


def density_likelihood(model: Model, x: Tensor) -> LogLikelihood:
    """Σⱼ log p(xⱼ | θ) for a model from θ to x, and observations (n, m, p)."""
    x = nearest_possible(model, x)

    def evaluate(z: Tensor, rows: Tensor) -> Tensor:
        law, seen = model.law(Rows.from_arrays(z.flatten(0, 1))), x[rows]
        # An observation beyond an end of the learned support would be impossible for every parameter.
        seen = seen.clamp(torch.as_tensor(law.low).to(seen), torch.as_tensor(law.high).to(seen))
        if z.shape[1] == 1:
            # Parameters that all rows share pass through the network once.
            return law.log_prob(seen[:, :, None]).sum(1).T
        return law.log_prob(seen.transpose(0, 1).repeat(1, len(z), 1)).sum(0).view(len(z), -1)

    return _in_pieces(evaluate, x.shape[1])


def nearest_possible(model: Model, x: Tensor) -> Tensor:
    """Observations (..., p), with each entry that the point masses rule out moved to the nearest of them."""
    if model.masses is None:
        return x
    values = model.masses.latent.values
    nearest = at(values, (x[..., None] - values).abs().argmin(-1))
    return x.where(model.masses.possible(x), nearest)


def ratio_likelihood(model: Model, x: Tensor) -> LogLikelihood:
    """The members' mean Σⱼ s(θ, xⱼ), for a contrasting model from x to θ and observations (n, m, p)."""
    loss = model.loss
    n, m, _ = x.shape
    assert isinstance(loss, Contrast)
    outputs = model.outputs(model.batch(Rows.from_arrays(x.flatten(0, 1)))).unflatten(1, (n, m))

    def evaluate(z: Tensor, rows: Tensor) -> Tensor:
        y = model.scaler.encode(z).to(outputs)
        y = y if y.shape[1] == 1 else y.repeat_interleave(m, 1)
        scores = loss.score(outputs[:, rows].flatten(1, 2), y[:, None])
        return scores.double().mean(1).unflatten(1, (-1, m)).sum(-1)

    return _in_pieces(evaluate, m)


def with_failures(log_likelihood: LogLikelihood, success: Success, m: int) -> LogLikelihood:
    """Add the log-probability that m simulations succeed, to a likelihood learned from those that did."""
    return lambda z, rows: log_likelihood(z, rows) + m * success.log_prob(z)


def _in_pieces(evaluate: Callable[[Tensor, Tensor], Tensor], m: int) -> LogLikelihood:
    @torch.no_grad()
    def log_likelihood(z: Tensor, rows: Tensor) -> Tensor:
        pieces = z.split(max(1, PAIRS_AT_ONCE // (m * len(rows))))
        return torch.cat([evaluate(piece, rows) for piece in pieces])

    return log_likelihood
