"""The data module of a table in time order."""

from typing import Any

import numpy as np

from torchregress.data.module import RegressionDataModule
from torchregress.data.streaming import Remainder
from torchregress.tables import Rows


class SeriesDataModule(RegressionDataModule):
    """A `RegressionDataModule` that keeps its rows, so that a model can be fitted at any origin."""

    def __init__(self, rows: Rows, rest: Remainder | None = None, **settings: Any) -> None:
        super().__init__(rows, rest, **settings)
        self.rows, self.rest, self.settings = rows, rest, settings

    def only(self, rows: np.ndarray) -> RegressionDataModule:
        """The data of a fit that trains on all of some rows, and neither calibrates nor tests."""
        settings: dict[str, Any] = self.settings | {"calibrate": False, "test_fraction": 0, "by_group": False}
        return RegressionDataModule(self.rows[rows], self.rest, **settings)
