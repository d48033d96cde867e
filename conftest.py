"""Settings shared by the tests and the docstring examples."""

import pytest
import torch
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")

# The tests run side by side on small tensors, where more threads only contend.
torch.set_num_threads(1)


WHOLE_RECIPE = (
    "tests/calibration/test_cross.py",
    "tests/cli/",
    "tests/forecasting/",
    "tests/jobs/",
    "tests/methods/test_stacking.py",
    "tests/test_own_project.py",
)
"""The tests that fit as users do. For the others a stack and CV+ would only multiply the time."""


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """Not a fixture, since the models that a whole module shares are fitted before those run."""
    with pytest.MonkeyPatch.context() as patch:
        if not item.nodeid.startswith(WHOLE_RECIPE):
            for step in ("stacks", "crosses"):
                patch.setattr(f"torchregress.methods.fitting.{step}", lambda *_: False)
        return (yield)


@pytest.fixture(autouse=True)
def seeded(doctest_namespace):
    torch.manual_seed(0)
    doctest_namespace["torch"] = torch
