"""The chance that a simulation succeeds, which a likelihood learned from the successes alone leaves out."""

import math
import warnings
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

LEAST_FAILURES = 5
MOST_ROWS = 3000
"""Of each outcome."""

HIDDEN = 16
PENALTIES = (300.0, 30.0, 3.0, 0.3, 0.03)
LEAST_GAIN = 3.0
"""The held-out log-likelihood, in nats over all rows, that a weaker penalty must gain."""


@dataclass(frozen=True)
class Success:
    """P(x is finite | θ), by a perceptron with one hidden layer.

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
