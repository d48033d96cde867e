"""The optimiser."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

_LARGEST_SIDE = 1024


class SOAP(torch.optim.Optimizer):
    """AdamW in the eigenbases of each weight matrix's gradient covariances (Vyas et al., 2024).

    On small regression networks it reaches a given loss in several times fewer steps than AdamW. A
    parameter of shape (members, a, b) is a batch of matrices. Other parameters take plain AdamW steps.

    Args:
        refresh: The number of steps between updates of the eigenbases.

    Examples:
        >>> weight, wanted = torch.nn.Parameter(torch.zeros(3, 2)), torch.randn(3, 2)
        >>> optimizer = SOAP([weight], lr=0.03)
        >>> for _ in range(300):
        ...     optimizer.zero_grad()
        ...     (weight - wanted).square().sum().backward()
        ...     optimizer.step()
        >>> torch.allclose(weight, wanted, atol=0.05)
        True
    """

    def __init__(
        self,
        params: Iterable[Tensor],
        lr: float = 1e-2,
        betas: tuple[float, float] = (0.9, 0.99),
        weight_decay: float = 0.0,
        refresh: int = 40,
    ) -> None:
        super().__init__(
            params, {"lr": lr, "betas": betas, "weight_decay": weight_decay, "refresh": refresh, "t": 0}
        )

    def step(self, closure: Callable[[], Any] | None = None) -> Any:  # type: ignore[override]
        loss = None if closure is None else closure()
        for group in self.param_groups:
            group["t"] += 1
            if parameters := [parameter for parameter in group["params"] if parameter.grad is not None]:
                with torch.no_grad(), torch.autocast(parameters[0].device.type, enabled=False):
                    self._update(parameters, group)
        return loss

    def _update(self, parameters: list[Tensor], group: dict[str, Any]) -> None:
        t = group["t"]
        lr = group["lr"]
        beta1, beta2 = group["betas"]
        states = [self.state[parameter] or self._begin(parameter) for parameter in parameters]
        gradients = [
            _rotated(p.grad, s, t, group["refresh"]) for p, s in zip(parameters, states, strict=True)
        ]
        means, squares = ([state[name] for state in states] for name in ("mean", "square"))
        torch._foreach_lerp_(means, gradients, 1 - beta1)
        torch._foreach_mul_(squares, beta2)
        torch._foreach_addcmul_(squares, gradients, gradients, 1 - beta2)
        roots = torch._foreach_sqrt(squares)
        torch._foreach_add_(roots, 1e-9)
        size = lr * (1 - beta2**t) ** 0.5 / (1 - beta1**t)
        for parameter, state, move in zip(parameters, states, torch._foreach_div(means, roots), strict=True):
            if "left" in state:
                move = state["left"] @ move @ state["right"].mT
            parameter.mul_(1 - lr * group["weight_decay"]).sub_(move, alpha=size)

    def _begin(self, parameter: Tensor) -> dict[str, Tensor]:
        state = self.state[parameter]
        state.update(mean=torch.zeros_like(parameter), square=torch.zeros_like(parameter))
        if (
            parameter.ndim in (2, 3)
            and parameter.shape[-2] > 1
            and max(parameter.shape[-2:]) <= _LARGEST_SIDE
        ):
            for side, size in zip(("left", "right"), parameter.shape[-2:], strict=True):
                state[side] = parameter.new_ones(*parameter.shape[:-2], size).diag_embed()
                state[f"{side}_covariance"] = torch.zeros_like(state[side])
        return state


def _rotated(gradient: Any, state: dict[str, Tensor], t: int, refresh: int) -> Tensor:
    """The gradient in the eigenbases, which it also keeps up to date."""
    if "left" not in state:
        return gradient
    if t < 10 or t % 2 == 0:
        state["left_covariance"].mul_(0.95).add_(gradient @ gradient.mT)
        state["right_covariance"].mul_(0.95).add_(gradient.mT @ gradient)
    if t in (1, 2, 4, 8, 20) or t % refresh == 0:
        mean = state["left"] @ state["mean"] @ state["right"].mT
        for side in ("left", "right"):
            # One power iteration keeps the axes in order, so each keeps its own second moment.
            covariance = state[f"{side}_covariance"]
            floor = 1e-6 * covariance.diagonal(dim1=-2, dim2=-1).mean(-1)[..., None, None] + 1e-30
            state[side] = torch.linalg.qr(covariance @ state[side] / floor + state[side]).Q
        state["mean"] = state["left"].mT @ mean @ state["right"]
    return state["left"].mT @ gradient @ state["right"]
