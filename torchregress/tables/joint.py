"""Whether a row's numbers go together as they did in training."""

from dataclasses import dataclass

import numpy as np

MAX_COLUMNS = 64
ROWS_PER_COLUMN = 10
MARGIN = 2

_NEARLY_AS_RESPONSIBLE = 0.9
_RIDGE = 1e-4
"""Without it, a column that is the sum of others would make any rounding look absurd."""


@dataclass
class Envelope:
    """The ellipsoid |W (z - centre)| ≤ radius around standardised rows, as built-in values only.

    The radius is twice the Mahalanobis distance that 99.9% of the training rows keep within. The largest
    distance would not do, since one corrupt training row would hide all others like it.

    Attributes:
        columns: The indices of the columns that it judges.
        whitener: W, the inverse of the covariance's Cholesky factor.

    Examples:
        >>> z = np.linspace(-1, 1, 100)[:, None].repeat(2, 1)
        >>> Envelope.fit(z, [0, 1]).outside(np.array([[0.5, 0.5], [0.5, -0.5]]))
        array([False,  True])
    """

    columns: list[int]
    centre: list[float]
    whitener: list[list[float]]
    radius: float

    @classmethod
    def fit(cls, z: np.ndarray, columns: list[int]) -> "Envelope | None":
        """From rows (n, len(columns)) with NaN for gaps. None if too little is known to judge by."""
        filled = np.flatnonzero(np.isnan(z).mean(0) <= 0.1)[: len(z) // ROWS_PER_COLUMN]
        z = z[:, filled]
        z = z[~np.isnan(z).any(1)]
        if len(filled) < 2 or len(z) < ROWS_PER_COLUMN * len(filled):
            return None
        centre = z.mean(0)
        whitener = np.linalg.inv(np.linalg.cholesky(np.cov(z.T) + _RIDGE * np.eye(len(filled))))
        distances = np.linalg.norm((z - centre) @ whitener.T, axis=1)
        radius = MARGIN * float(np.quantile(distances, 0.999))
        return cls([columns[j] for j in filled], centre.tolist(), whitener.tolist(), radius)

    def outside(self, z: np.ndarray) -> np.ndarray:
        """From all the standardised columns, (n, p), to bool (n,). A row with a gap here is not judged."""
        white = (z[:, self.columns] - self.centre) @ np.transpose(self.whitener)
        return np.linalg.norm(white, axis=1) > self.radius

    def responsible(self, z: np.ndarray) -> np.ndarray:
        """The cells that put their row outside, as bool (n, p).

        Each number is compared with what the row's others predict of it, in standard deviations. The worst
        is marked, with any that are nearly as bad: of two columns that disagree, either may be wrong.
        """
        marked = np.zeros(z.shape, bool)
        if (outside := self.outside(z)).any():
            cells = np.ix_(outside, np.array(self.columns))
            precision = np.transpose(self.whitener) @ self.whitener
            surprise = np.abs((z[cells] - self.centre) @ precision) / np.sqrt(np.diag(precision))
            marked[cells] = surprise >= _NEARLY_AS_RESPONSIBLE * surprise.max(1, keepdims=True)
        return marked
