"""Every method on other devices and precisions.

A tensor on the meta device has no values, so a step there fails wherever it would wait for a GPU's result,
or mix in a tensor from the CPU.
"""

import copy
from functools import cache

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from torchregress._utils.configs import choices
from torchregress.methods import fit
from torchregress.methods.building import build_method
from torchregress.methods.config import compose
from torchregress.methods.training import Stages
from torchregress.model.storage import load_model, save_model
from torchregress.tables import Rows

METHODS = list(choices("method"))
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


def problem(method, options=()):
    quick = {"method.members": 2, "trainer.max_epochs": 2, "trainer.progress": False}
    spec, rng = compose({"method": method} | quick | dict(options)), np.random.default_rng(0)
    x, roles = rng.normal(size=(150, 2)), build_method(spec).build_loss(2, 2).roles
    given = {"x_error": np.full_like(x, 0.1), "propensity": np.full(150, 0.5)}
    y = 1 + rng.poisson(np.exp(1 + x / 2))
    return spec, Rows.from_arrays(x, y, **{role: value for role, value in given.items() if role in roles})


@cache
def steps(method):
    """The untrained module and first batch of each stage."""
    spec, rows = problem(method, {"trainer.max_epochs": 1, "calibration": "none"})
    found = []

    class Recorded(Stages):
        def run(self, stage, module, batches, *rest):
            found.append((copy.deepcopy(module), next(iter(batches))))
            super().run(stage, module, batches, *rest)

    fit(spec, rows, Recorded(spec.trainer))
    assert found
    return found


def on_cpu(function):
    return lambda device="cpu", *arguments, **options: function("cpu", *arguments, **options)


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        self.seen.add(operation.__name__.split(".")[0])
        return result


@pytest.mark.parametrize("method", METHODS)
def test_a_step_never_waits_for_the_device(method, monkeypatch):
    # The meta device has no autocast.
    for name in ("autocast", "get_autocast_dtype", "is_autocast_enabled"):
        monkeypatch.setattr(torch, name, on_cpu(getattr(torch, name)))
    for module, batch in steps(method):
        module = copy.deepcopy(module).train().to("meta")
        with Operations() as operations:
            module.training_step({name: value.to("meta") for name, value in batch.items()}, 0).backward()
        assert "_linalg_check_errors" not in operations.seen
        assert any(parameter.grad is not None for parameter in module.parameters())


@pytest.mark.parametrize("method", METHODS)
def test_mixed_precision_leaves_the_loss_in_float32(method):
    """A network's body begins at zero, so any change would come from rounding the loss itself."""
    for module, batch in steps(method):
        losses = []
        for mixed in (False, True):
            torch.manual_seed(0)
            with torch.autocast("cpu", torch.bfloat16, enabled=mixed):
                losses.append(copy.deepcopy(module).train().training_step(batch, 0))
        torch.testing.assert_close(*losses, rtol=1e-6, atol=1e-6)


def test_a_fit_in_mixed_precision_keeps_its_state_and_its_regions():
    plain, mixed = (fit(*problem("sls", {"trainer.precision": each})) for each in ("32-true", "bf16-mixed"))
    dtypes = [
        {name: value.dtype for name, value in each.model.state_dict().items()} for each in (plain, mixed)
    ]
    assert dtypes[0] == dtypes[1]
    volumes = [each.model.region(each.data.test).log_volume().mean().item() for each in (plain, mixed)]
    assert volumes[0] == pytest.approx(volumes[1], abs=0.3)


@needs_gpu
@pytest.mark.parametrize("precision", ["32-true", "bf16-mixed"])
@pytest.mark.parametrize("method", METHODS)
def test_a_model_trained_on_a_gpu_predicts_anywhere(method, precision, tmp_path):
    fitted = fit(*problem(method, {"trainer.accelerator": "gpu", "trainer.precision": precision}))
    save_model(fitted.model, tmp_path / "model.pt")
    saved, test = torch.load(tmp_path / "model.pt", weights_only=True), fitted.data.test
    assert all(value.device.type == "cpu" for value in saved["state"].values())
    there, here = load_model(tmp_path / "model.pt").interval(test), fitted.model.cuda().interval(test)
    torch.testing.assert_close(there, here, check_device=False, rtol=1e-2, atol=1e-2)
