"""A linear fit through a loss's objective, as a trainer makes it."""

from types import SimpleNamespace

import pytest
import torch

from torchregress.losses import Objective


def fit_linear(loss, batch, iterations=100):
    objective = Objective.of(loss)
    slopes, intercepts = (part.clone().contiguous().requires_grad_() for part in objective.start(batch))

    def network(x):
        outputs = torch.nn.functional.pad(x @ slopes, (0, len(intercepts) - slopes.shape[1])) + intercepts
        return outputs if x.ndim == 3 else outputs[None]

    def closure():
        optimiser.zero_grad()
        value = (
            objective.training_loss(objective.outputs(network, batch), batch) * batch.get("weight", 1)
        ).mean()
        value.backward()
        return value.detach()

    optimiser = torch.optim.LBFGS([slopes, intercepts], max_iter=iterations, line_search_fn="strong_wolfe")
    before = closure()
    optimiser.step(closure)
    after = closure()
    with torch.no_grad():
        outputs = objective.outputs(network, batch)
        objective.finish(outputs, batch)
    return SimpleNamespace(
        slopes=slopes.detach(),
        intercepts=intercepts.detach(),
        network=network,
        outputs=outputs,
        gain=before - after,
    )


@pytest.fixture
def fit():
    return fit_linear
