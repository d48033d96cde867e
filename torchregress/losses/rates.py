"""What the losses for counts and amounts share: a log link, with exposure as an offset."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import constraints

from torchregress._utils.batches import Batch
from torchregress.losses.base import Likelihood, average, least_squares


class RateLoss(Likelihood):
    """A loss whose first d outputs are log rates.

    As a method it adds log(exposure) to them, so a row observed for twice as long expects twice as much.
    A weight says something else: that the row counts twice.
    """

    support: Any = constraints.nonnegative_integer
    roles = frozenset({"exposure"})
    log_link = True

    def start(self, batch: Batch) -> tuple[Tensor, Tensor]:
        y = batch["y"]
        exposure = batch.get("exposure", torch.ones_like(y[:, 0]))[:, None]
        rate = (average(y, batch) / average(exposure, batch)).clamp(min=1e-10)
        # Drawing each row towards the overall rate gives zeros a logarithm, and tames short exposures.
        slopes, _, _ = least_squares(batch, ((y + 0.1 * rate * exposure) / exposure).log())
        intercepts = (average(y, batch) / average(exposure * (batch["x"] @ slopes).exp(), batch)).log()
        d = y.shape[1]
        return slopes, nn.functional.pad(intercepts.clamp(min=-23), (0, self.n_outputs(d) - d))

    def outputs(self, network: Callable[[Tensor], Tensor], batch: Batch) -> Tensor:
        outputs = network(batch["x"])
        if "exposure" not in batch:
            return outputs
        d = outputs.shape[-1] // self.n_outputs(1)
        offset = batch["exposure"].log()[..., None].to(outputs)
        return torch.cat([outputs[..., :d] + offset, outputs[..., d:]], -1)
