"""Stacking: other learners correct the network's locations, and with them the rest of its outputs."""

from collections.abc import Mapping
from typing import Any, Self

import torch
from torch import Tensor, nn

from torchregress._utils.precision import Conversion, full_precision, unrounded
from torchregress.losses import Objective
from torchregress.model.learners import LEARNERS

FEATURES = 2
"""For each target: the blend, and how far the learners disagree."""


class Stack(nn.Module):
    """Moves each member's prediction to a convex blend of its own and the learners' (Wolpert, 1992).

    The other outputs, such as log scales, change linearly with the blend and with the learners'
    disagreement, so that the spread suits the blend's errors and not the network's. `methods.stacking` fits
    all of it to predictions that were made out of fold.

    Args:
        learners: Modules from features (n, p) to locations (n, d) in training units, by their names in
            `LEARNERS`.
        d: The number of targets.
        outputs: The number of the network's outputs.

    Attributes:
        logits: Those of the weights of the network and then of each learner, (1 + learners, d).
        ends: The least and the greatest location that counts, (2, d).
        error: The typical error of the blend, (d,).
        typical: The mean and the spread of the network's outputs, less its locations, (2, outputs).
        reweighting: As for `Objective.relocated`.
        gate: What decides, row by row, how much of the way to the blend a member goes. Where its distribution
            is far sharper than the learners are precise, it had better stay.
    """

    ends: Tensor
    error: Tensor
    typical: Tensor
    reweighting: Tensor

    def __init__(self, learners: Mapping[str, nn.Module], d: int, outputs: int) -> None:
        super().__init__()
        self.learners = nn.ModuleDict(learners)
        self.register_buffer("ends", torch.zeros(2, d))
        self.register_buffer("error", torch.ones(d))
        self.register_buffer("typical", torch.zeros(2, outputs))
        self.logits = nn.Parameter(torch.zeros(1 + len(learners), d))
        self.offset = nn.Parameter(torch.zeros(d))
        self.intercepts = nn.Parameter(torch.zeros(outputs))
        self.slopes = nn.Parameter(torch.zeros(FEATURES * d, outputs))
        self.stretch = nn.Parameter(torch.zeros(outputs))
        self.gate = nn.Parameter(torch.zeros(outputs + 1, d))
        self.register_buffer("reweighting", torch.zeros(()))

    @classmethod
    def of(cls, arguments: Mapping[str, Mapping[str, Any]], d: int, outputs: int) -> Self:
        """An unfitted stack, ready for a state dict, from each learner's name and arguments."""
        learners = {name: LEARNERS[name](**own) for name, own in arguments.items()}
        return cls(learners, d, outputs).requires_grad_(False)

    @property
    def weights(self) -> dict[str, float]:
        """The weight in the blend of the method's own network and of each learner, averaged over targets."""
        names = ["network", *self.learners]
        return dict(zip(names, self.logits.softmax(0).mean(1).tolist(), strict=True))

    @torch.no_grad()
    def predict(self, x: Tensor) -> Tensor:
        """Each learner's locations, (n, learners, d), from features (n, p)."""
        with full_precision():
            return torch.stack([learner.eval()(x.to(self.error)) for learner in self.learners.values()], 1)

    def blend(self, own: Tensor, learned: Tensor) -> tuple[Tensor, Tensor]:
        """The weighted mean and variance of the network's locations (members, n, d) and the learners'."""
        weights = self.logits.softmax(0)
        differences = learned.clamp(*self.ends) - own[:, :, None]
        shift = (weights[1:] * differences).sum(-2)
        return own + shift + self.error * self.offset, (weights[1:] * differences**2).sum(-2) - shift**2

    def forward(self, outputs: Tensor, learned: Tensor, objective: Objective) -> Tensor:
        """The corrected outputs (members, n, outputs), given the result of `predict`."""
        own = objective.location(outputs, self.ends)
        blend, variance = self.blend(own, learned)
        centre, spread = self.typical
        deviations = objective.centred(outputs, own) - centre
        gate = (self.gate[0] + 3 + (deviations / spread).clamp(-4, 4) @ self.gate[1:]).sigmoid()
        disagreement = (variance / self.error**2).clamp(0, 100).add(0.1).log() + 1
        features = torch.cat([blend.clamp(-4, 4), disagreement], -1)
        outputs = outputs + self.intercepts + self.stretch * deviations + features @ self.slopes
        return objective.relocated(outputs, own.lerp(blend, gate), self.ends, self.reweighting)

    def _apply(self, fn: Conversion, recurse: bool = True) -> Self:
        return super()._apply(unrounded(fn), recurse)
