"""Synthetic data sets, whose truth is known."""

import numpy as np

from torchregress.tables import Rows


class SyntheticData:
    """A source of rows. A subclass defines `draw`, and a `dataset` config names it with `_target_`.

    Args:
        n_fit: The rows for training, validation and calibration together.
        n_test: The rows for testing.

    Examples:
        >>> class Line(SyntheticData):
        ...     def draw(self, n, rng):
        ...         x = rng.normal(size=(n, 1))
        ...         return Rows.from_arrays(x, 2 * x[:, 0] + rng.normal(size=n))
        >>> len(Line(n_fit=80, n_test=20).rows(seed=0))
        100
    """

    def __init__(self, n_fit: int = 1400, n_test: int = 600) -> None:
        self.n_fit, self.n_test = n_fit, n_test

    def draw(self, n: int, rng: np.random.Generator) -> Rows:
        """`n` independent rows, with all their randomness from `rng`."""
        raise NotImplementedError

    def rows(self, seed: int) -> Rows:
        """The rows to fit and to test, marked as such."""
        rows = self.draw(self.n_fit + self.n_test, np.random.default_rng(seed))
        rows.split = np.repeat(["train", "test"], [self.n_fit, self.n_test])
        return rows
