"""A likelihood of the project's own. `torchregress.losses.check_loss` tests one."""

from torch import Tensor
from torch.distributions import Laplace

from torchregress.losses import Likelihood


class LaplaceLoss(Likelihood):
    """|y - μ| / b + log 2b, where b is at least `min_scale` standard deviations of the target."""

    def __init__(self, min_scale: float = 1e-3) -> None:
        super().__init__()
        self.min_scale = min_scale

    def n_outputs(self, d: int) -> int:
        return 2 * d

    def distribution(self, outputs: Tensor) -> Laplace:
        location, log_scale = outputs.chunk(2, -1)
        return Laplace(location, self.min_scale + log_scale.clamp(max=12).exp(), validate_args=False)
