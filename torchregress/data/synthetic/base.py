"""Synthetic data sets, whose truth is known."""

import numpy as np

from torchregress.tables import Rows


class SyntheticData:
    """A source of rows. A subclass defines `draw`.

    Args:
        n_fit: The rows for training, validation and calibration together.
        n_test: The rows for testing.
    """

    def __init__(self, n_fit: int = 1400, n_test: int = 600) -> None:
        self.n_fit, self.n_test = n_fit, n_test

    def draw(self, n: int, rng: np.random.Generator) -> Rows:
        raise NotImplementedError

    def rows(self, seed: int) -> Rows:
        """The rows to fit and to test, marked as such."""
        rows = self.draw(self.n_fit + self.n_test, np.random.default_rng(seed))
        rows.split = np.repeat(["train", "test"], [self.n_fit, self.n_test])
        return rows
