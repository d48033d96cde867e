import pytest

from torchregress.methods import fit
from torchregress.methods.config import compose
from torchregress.tables import Rows


@pytest.fixture
def train():
    """A quick fit, by default of the linear start alone. Options are written with __ for a dot."""

    def train(method, X, y, roles=None, **options):
        quick = {"method.members": 1, "trainer.max_epochs": 0, "trainer.test_fraction": 0}
        options = {key.replace("__", "."): value for key, value in options.items()}
        spec = compose(quick | {"method": method, "trainer.progress": False} | options)
        return fit(spec, Rows.from_arrays(X, y, **roles or {})).model

    return train
