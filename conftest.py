"""Settings shared by the tests and the docstring examples."""

import pytest
import torch
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")

# The tests run side by side on small tensors, where more threads only contend.
torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def seeded(doctest_namespace):
    torch.manual_seed(0)
    doctest_namespace["torch"] = torch
