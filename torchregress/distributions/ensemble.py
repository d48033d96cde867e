"""The mixture of several members' distributions."""

import math
from collections.abc import Callable

from torch import Tensor
from torch.distributions import Distribution

from torchregress.distributions.law import Law


class Ensemble(Law):
    """p(y) = (1/M) Σₘ Πⱼ pₘⱼ(yⱼ).

    Args:
        family: Maps outputs (..., n, outputs) to a distribution of batch shape (..., n, d).
        outputs: Each member's outputs, (M, n, outputs).
    """

    def __init__(self, family: Callable[[Tensor], Distribution], outputs: Tensor) -> None:
        self.family, self.outputs, self.members = family, outputs, family(outputs)
        super().__init__(*self.members.batch_shape[1:])

    def log_prob(self, value: Tensor) -> Tensor:
        each = self.members.log_prob(value.to(self.outputs).unsqueeze(-3)).sum(-1)
        return each.logsumexp(-2) - math.log(len(self.outputs))
