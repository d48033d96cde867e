"""A fitted model, read as the log-likelihood of observations, with the chance that a simulation succeeds."""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.distributions import constraints

from torchregress._utils.batches import chunks
from torchregress.distributions.point_masses import at
from torchregress.inference.samplers import LogLikelihood
from torchregress.inference.summaries import InputScaler
from torchregress.losses.ratio import Contrast
from torchregress.model import Model

PAIRS_AT_ONCE = 2**13

LEAST_FAILURES = 5
MOST_ROWS = 3000
"""Of each outcome."""

HIDDEN = 16
PENALTIES = (300.0, 30.0, 3.0, 0.3, 0.03)
LEAST_GAIN = 3.0
"""The held-out log-likelihood, in nats over all rows, that a weaker penalty must gain."""


def density_likelihood(model: Model, inputs: InputScaler, x: Tensor) -> LogLikelihood:
    """Σⱼ log p(xⱼ | θ) for a model from θ to x, and observations (n, m, p)."""
    x = nearest_possible(model, x)

    def evaluate(z: Tensor, rows: Tensor) -> Tensor:
        law, seen = model.law({"x": inputs(z.flatten(0, 1))}), x[rows]
        # An observation beyond an end of the learned support would be impossible for every parameter.
        seen = seen.clamp(torch.as_tensor(law.low).to(seen), torch.as_tensor(law.high).to(seen))
        if z.shape[1] == 1:
            # Parameters that all rows share pass through the network once.
            return law.log_prob(seen[:, :, None]).sum(1).T
        return law.log_prob(seen.transpose(0, 1).repeat(1, len(z), 1)).sum(0).view(len(z), -1)

    return _in_pieces(evaluate, x.shape[1])


def nearest_possible(model: Model, x: Tensor) -> Tensor:
    """Observations (..., p), with each entry that no parameter could give moved to the nearest that one can.

    A declared range, the support of a family such as the Poisson, and point masses each rule values out.
    """
    x, support = x.clamp(*model.method.constraint.range(x.shape[-1])), model.loss.support
    if support.is_discrete:
        x = x.round()
    if support is constraints.positive:
        # Any smaller value would reach the network's float32 as zero, which has no density.
        x = x.clamp(min=torch.finfo(torch.float32).tiny * model.scaler.spread)
    elif hasattr(support, "lower_bound"):
        x = x.clamp(min=support.lower_bound)
    if model.masses is None:
        return x
    values = model.masses.latent.values
    nearest = at(values, (x[..., None] - values).abs().argmin(-1))
    return x.where(model.masses.possible(x), nearest)


def ratio_likelihood(model: Model, inputs: InputScaler, x: Tensor) -> LogLikelihood:
    """The members' mean Σⱼ s(θ, xⱼ), for a contrasting model from x to θ and observations (n, m, p)."""
    loss = model.loss
    n, m, _ = x.shape
    assert isinstance(loss, Contrast)
    outputs = model.outputs({"x": inputs(x.flatten(0, 1))}).unflatten(1, (n, m))

    def evaluate(z: Tensor, rows: Tensor) -> Tensor:
        y = model.scaler.encode(z).to(outputs)
        y = y if y.shape[1] == 1 else y.repeat_interleave(m, 1)
        scores = loss.score(outputs[:, rows].flatten(1, 2), y[:, None])
        return scores.double().mean(1).unflatten(1, (-1, m)).sum(-1)

    return _in_pieces(evaluate, m)


@dataclass(frozen=True)
class Success:
    """P(x is finite | θ), by a perceptron with one hidden layer.

    A likelihood that is learned from the successes alone leaves it out.
    For a finite x, p(x | θ) = p(x | θ, success) P(success | θ).

    Attributes:
        centre, spread: The scale of the prior's working coordinates, each (d,).
        first, first_bias, second, second_bias: The layers, (d, h), (h,), (h,) and ().
    """

    centre: Tensor
    spread: Tensor
    first: Tensor
    first_bias: Tensor
    second: Tensor
    second_bias: Tensor

    @classmethod
    def fit(cls, z: Tensor, succeeded: Tensor) -> "Success | None":
        """From parameters (n, d) and their outcomes (n,). None if there are too few failures to matter."""
        if (~succeeded).sum() < LEAST_FAILURES:
            return None
        from sklearn.exceptions import ConvergenceWarning
        from sklearn.model_selection import GridSearchCV
        from sklearn.neural_network import MLPClassifier

        centre = z.median(0).values
        spread = (z - centre).abs().median(0).values
        spread = spread.where(spread > 0, 1)
        order = torch.randperm(len(z), generator=torch.Generator().manual_seed(0))
        good, bad = order[succeeded[order]], order[~succeeded[order]]
        rows = torch.cat([good[:MOST_ROWS], bad[:MOST_ROWS]])

        def smoothest(results: dict[str, Any]) -> int:
            totals = len(rows) * results["mean_test_score"]
            return int((totals >= totals.max() - LEAST_GAIN).argmax())

        network = MLPClassifier((HIDDEN,), "tanh", solver="lbfgs", random_state=0)
        search = GridSearchCV(network, {"alpha": PENALTIES}, scoring="neg_log_loss", cv=3, refit=smoothest)
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            search.fit(((z[rows] - centre) / spread).asinh().numpy(), succeeded[rows].numpy())
        first, second = map(torch.tensor, search.best_estimator_.coefs_)
        first_bias, second_bias = map(torch.tensor, search.best_estimator_.intercepts_)
        # Thinning each outcome has changed the odds by a known factor.
        thinning = math.log(max(len(good), MOST_ROWS) / max(len(bad), MOST_ROWS))
        return cls(centre, spread, first, first_bias, second[:, 0], second_bias[0] + thinning)

    @staticmethod
    def shapes(d: int) -> list[tuple[int, ...]]:
        """The shapes of the attributes, for `d` working coordinates."""
        return [(d,), (d,), (d, HIDDEN), (HIDDEN,), (HIDDEN,), ()]

    def log_prob(self, z: Tensor) -> Tensor:
        """log P(success | θ): (..., d) to (...)."""
        hidden = (((z - self.centre) / self.spread).asinh() @ self.first + self.first_bias).tanh()
        return torch.nn.functional.logsigmoid(hidden @ self.second + self.second_bias)


def with_failures(log_likelihood: LogLikelihood, success: Success, m: int) -> LogLikelihood:
    """Add the log-probability that m simulations succeed, to a likelihood learned from those that did."""
    return lambda z, rows: log_likelihood(z, rows) + m * success.log_prob(z)


def _in_pieces(evaluate: Callable[[Tensor, Tensor], Tensor], m: int) -> LogLikelihood:
    @torch.no_grad()
    def log_likelihood(z: Tensor, rows: Tensor) -> Tensor:
        pieces = chunks(len(z), PAIRS_AT_ONCE // (m * len(rows)))
        return torch.cat([evaluate(z[piece], rows) for piece in pieces])

    return log_likelihood
