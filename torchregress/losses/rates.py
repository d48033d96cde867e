"""What the losses for counts and amounts share: a log link, with exposure as an offset."""

from typing import Any

import torch
from torch import Tensor
from torch.distributions import constraints

from torchregress._utils.batches import Batch
from torchregress.losses.base import Likelihood
from torchregress.losses.objective import Network, Objective, average, least_squares


class RateObjective(Objective):
    """Starts from a regression of log rates, and adds log(exposure) to the network's log rates."""

    def start(self, batch: Batch) -> tuple[Tensor, Tensor]:
        y = batch["y"]
        exposure = batch.get("exposure", torch.ones_like(y[:, 0]))[:, None]
        rate = (average(y, batch) / average(exposure, batch)).clamp(min=1e-10)
        # Drawing each row towards the overall rate gives zeros a logarithm, and tames short exposures.
        slopes, _, _ = least_squares(batch, ((y + 0.1 * rate * exposure) / exposure).log())
        intercepts = (average(y, batch) / average(exposure * (batch["x"] @ slopes).exp(), batch)).log()
        return slopes, self.padded(intercepts.clamp(min=-23), y.shape[1])

    def outputs(self, network: Network, batch: Batch, head: Network | None = None) -> Tensor:
        outputs = super().outputs(network, batch, head)
        if "exposure" not in batch:
            return outputs
        d = outputs.shape[-1] // self.loss.n_outputs(1)
        offset = batch["exposure"].log()[..., None].to(outputs)
        return torch.cat([outputs[..., :d] + offset, outputs[..., d:]], -1)


class RateLoss(Likelihood):
    """A loss whose first d outputs are log rates.

    As a method it adds log(exposure) to them, so a row observed for twice as long expects twice as much.
    A weight says something else: that the row counts twice.
    """

    support: Any = constraints.nonnegative_integer
    roles = frozenset({"exposure"})
    log_link = True
    mass_at_zero = True
    objective_type = RateObjective
