"""Parameters to recover from the summaries of simulated experiments."""

import numpy as np
import pandas as pd

from torchregress.designs.base import Design
from torchregress.posteriors import pseudo_experiments
from torchregress.tables import Rows


class PseudoExperiments(Design):
    """A signal strength and a nuisance shift as targets, and eight summaries of an experiment as features.

    Args:
        events, leaky: As in `torchregress.posteriors.pseudo_experiments.simulate`.
    """

    def __init__(self, n_fit: int = 1400, n_test: int = 600, events: int = 128, leaky: bool = False) -> None:
        super().__init__(n_fit, n_test)
        self.events, self.leaky = events, leaky

    def draw(self, n: int, rng: np.random.Generator) -> Rows:
        theta, x = pseudo_experiments.draw(n, int(rng.integers(2**31)), self.events, self.leaky)
        return Rows.from_arrays(
            pd.DataFrame(x.numpy(), columns=pseudo_experiments.SUMMARIES),
            pd.DataFrame(theta.numpy(), columns=pseudo_experiments.PARAMETERS),
        )
