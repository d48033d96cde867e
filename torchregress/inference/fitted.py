"""All that a fit learns, and the posteriors that follow from it."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torchregress._utils.errors import InputError
from torchregress.distributions.priors import Prior
from torchregress.inference.approaches import Approach
from torchregress.inference.likelihoods import Success, with_failures
from torchregress.inference.posterior import DirectPosterior, Posterior
from torchregress.inference.proposals import Design, Vicinity
from torchregress.inference.summaries import InputScaler, Resemblance, Summaries
from torchregress.model import Model

MOST_FAR = 0.05
"""Among many observations of one parameter, this proportion may lie beyond the simulations by chance."""


@dataclass(frozen=True)
class Fitted:
    """A network with what reads it. Its methods take observations as `Summaries.observations` gives them.

    Attributes:
        design: Where the parameters were drawn, if the network learned that in place of the prior.
        vicinity: Where the network learned a likelihood, if that is not the whole prior.
        observed: The observation that the simulations were chosen for, if there is one: (1, m, ...).
    """

    approach: Approach
    prior: Prior
    summaries: Summaries
    inputs: InputScaler
    model: Model
    resemblance: Resemblance | None
    success: Success | None
    facts: dict[str, Any]
    design: Design | None = None
    vicinity: Vicinity | None = None
    observed: Tensor | None = None

    def posterior(self, observed: Tensor, particles: int | None = None) -> Posterior:
        x, (n, m) = self.summaries(observed), observed.shape[:2]
        if not self.approach.learns_prior:
            likelihood = self.approach.log_likelihood(self.model, self.inputs, x)
            if self.success is not None:
                likelihood = with_failures(likelihood, self.success, m)
            if self.vicinity is not None:
                likelihood = self.vicinity.confine(likelihood)
            return Posterior(self.prior, likelihood, n, particles)
        require_one_each(self.approach, m)
        return DirectPosterior(
            self.prior, self.model.law({"x": self.inputs(x[:, 0])}), particles, self.design
        )

    def far_outside(self, observed: Tensor) -> Tensor:
        """Whether each is unlike the simulations, as it stands or as the network sees it: (n,)."""
        far = self.approach.far_outside(self.model, self.inputs, self.summaries(observed))
        if self.resemblance is not None:
            far |= self.resemblance.outside(self.summaries.entries(observed.flatten(0, 1))).view_as(far)
        return far.double().mean(1) > MOST_FAR

    def is_other(self, observed: Tensor) -> Tensor:
        """Whether the simulations were chosen for another observation than each of these: (n,)."""
        if self.observed is None or self.observed.shape[1] != observed.shape[1]:
            return torch.full((len(observed),), self.observed is not None)
        given, own = (self.summaries.entries(each.flatten(0, 1)) for each in (observed, self.observed))
        # The same numbers may come again in float32, or from a text file.
        return ~given.view(len(observed), -1).isclose(own.flatten(), rtol=1e-5, atol=1e-9).all(1)


def require_one_each(approach: Approach, m: int) -> None:
    """Refuse m > 1 observations of each parameter, if their posteriors cannot be multiplied."""
    if approach.learns_prior and m > 1:
        raise InputError(
            f"{approach.name} takes one observation of each parameter, not {m}. Use nle, nre or "
            "contrastive, or simulate whole sets and give embedding=SetEncoder(features)."
        )
