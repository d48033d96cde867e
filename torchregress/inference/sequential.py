"""Rounds of simulations that close in on the posterior of one observation."""

import math
import os
import warnings
import zlib
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from torchregress._utils.errors import InputError
from torchregress.distributions.priors import Prior
from torchregress.inference import files
from torchregress.inference.approaches import Approach, contenders
from torchregress.inference.estimator import PosteriorEstimator
from torchregress.inference.files import Priors
from torchregress.inference.fitted import Fitted, require_one_each
from torchregress.inference.powers import PowerTransform, are_counts
from torchregress.inference.proposals import Design, Proposal, Vicinity
from torchregress.inference.summaries import summaries_for
from torchregress.model.model import seeded
from torchregress.model.storage import saved_options

MOST_ROUNDS = 7
LEAST_ROUND, LEAST_FOR_EACH_PARAMETER = 100, 20
LEAST_BUDGET = 50
SETTLED = 0.4
"""A proposal within this many nats of the last one has settled, and its round is twice as large."""

FROM_PRIOR = 0.05
"""The proportion of each round that is drawn from the prior, so that no region is ever given up."""

POSTERIOR_DRAWS = 2000

NEAR, MARGIN = 0.5, 1.8
"""A simulation is near the observation within `MARGIN` times the distance of `NEAR` of the latest round."""

MOST_ENTRIES = 32
"""A density of more entries than this is too hard to learn for it to be worth a trial."""

HELD_OUT, MOST_HELD_OUT, RIVALS = 0.3, 300, 1000
WORST_SCORE = -4.0


class Rounds:
    """`fit_sequential` for a simulator that runs elsewhere: ask for parameters, and tell their simulations.

    The first round comes from the prior. Each later one comes from a widened copy of the posterior so far,
    with a few more draws of the prior. Only `ask` and `fit` train, so `tell` and `save` are quick.

    Args:
        estimator: It gives the prior, the method, the embedding, the seed and the options.
        x_observed: One observation, (1, ...), or m of the same parameters, (1, m, ...).
        simulations: The budget. Those that fail count towards it.

    Attributes:
        theta, x: All that has been told, failures included: (n, d) and (n, ...).
        sizes: How many of those each round had.

    Examples:
        >>> prior = torch.distributions.Normal(torch.zeros(2), 1.0)
        >>> estimator = PosteriorEstimator(prior, "npe", options={"trainer.max_epochs": 0})
        >>> rounds = Rounds(estimator, torch.ones(1, 2), simulations=300)
        >>> while rounds.remaining:
        ...     theta = rounds.ask()
        ...     rounds.tell(theta + 0.1 * torch.randn_like(theta))
        >>> rounds.fit().posterior(torch.ones(1, 2)).mean.round()
        tensor([[1., 1.]])
    """

    def __init__(self, estimator: PosteriorEstimator, x_observed: Any, simulations: int) -> None:
        if not isinstance(simulations, int | np.integer) or simulations < LEAST_BUDGET:
            raise InputError(
                f"simulations must be a whole number from {LEAST_BUDGET} up, not {simulations!r}."
            )
        self.estimator, self.budget = estimator, int(simulations)
        self.prior, self.options = Prior(estimator.prior), estimator.checked_options()
        self._kind = summaries_for(estimator.embedding)
        self.x_observed = self._kind.read("x_observed", x_observed)
        if len(self.x_observed) != 1:
            raise InputError(
                f"Rounds serve one observation, (1, ...), but x_observed has shape "
                f"{tuple(self.x_observed.shape)}. A single one is x[None]."
            )
        if not self._kind.succeeded(self.x_observed).all():
            raise InputError("x_observed holds NaN or infinity. Give a finite observation.")
        self.theta = torch.empty(0, self.prior.d, dtype=torch.float64)
        self.x = torch.empty(0, dtype=torch.float64)
        self.sizes: list[int] = []
        self._asked: Tensor | None = None
        self._proposals: list[Proposal] = []
        self._counts: list[int] = []
        self._scores: dict[str, float] = {}

    @property
    def remaining(self) -> int:
        """How many simulations of the budget have yet to be told."""
        return self.budget - len(self.theta)

    @property
    def n_failed(self) -> int:
        return int((~self._kind.succeeded(self.x)).sum()) if self.sizes else 0

    def ask(self) -> Tensor:
        """The next round's parameters, (k, d), as the prior would draw them. They stand until `tell`."""
        if not self.remaining:
            raise InputError(f"All {self.budget} simulations are told. Call fit().")
        if self._asked is None:
            with seeded(seed_for(self.options["seed"], f"round {len(self.sizes)}")):
                self._asked = self._next_round()
        return self._asked.to(self.prior.device, copy=True)

    def tell(self, x: Any) -> None:
        """Record the simulations of the last `ask`, (k, ...), in its order, with NaN for failures."""
        if self._asked is None:
            raise InputError("No parameters are waiting for simulations. Call ask() first.")
        x = self._kind.read("x", x)
        if len(x) != len(self._asked):
            raise InputError(
                f"This round has {len(self._asked)} parameters, but x has shape {tuple(x.shape)}. Give a row "
                "for each, in order, with NaN for a simulation that failed."
            )
        self._kind.of(x, self.estimator.embedding).observations(self.x_observed)
        self.x = self._kind.join([self.x, x] if self.sizes else [x])
        self.theta = torch.cat([self.theta, self._asked.double()])
        self.sizes.append(len(x))
        self._asked = None

    def fit(self) -> PosteriorEstimator:
        """Fit the estimator to all that has been told, and return it. The rounds may go on afterwards."""
        if not self.sizes:
            raise InputError("Nothing has been simulated yet. Call ask() and tell(x) first.")
        if self.n_failed:
            warnings.warn(f"{self.n_failed} of {len(self.x)} simulations failed.", stacklevel=2)
        approach = max(self._contenders(), key=lambda each: self._scores.get(each.name, 0))
        fitted = self._learn(approach, torch.ones(len(self.x), dtype=torch.bool), concluding=True)
        counts = {"n_simulations": len(self.x) - self.n_failed, "n_dropped": self.n_failed}
        facts = fitted.facts | counts | {"rounds": list(self.sizes)}
        return self.estimator.adopt(replace(fitted, facts=facts, observed=self._observed()))

    def like_latest(self, count: int) -> Design:
        """A design of `count` more draws of the latest proposal, on which the posterior can be checked."""
        return Design(self.prior, self._proposals[-1:], [0, count] if self._proposals else [count])

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the settings, the simulations and any parameters that wait, as plain data and tensors."""
        state = {
            "method": self.estimator.method,
            "options": saved_options(self.estimator.options),
            "seed": int(self.options["seed"]),
            "proposals": [vars(proposal) for proposal in self._proposals],
        }
        state |= {name: getattr(self, name) for name in _SAVED}
        files.write_rounds(path, self.prior, self.estimator.embedding, state)

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        prior: Priors | None = None,
        embedding: nn.Module | None = None,
        options: Mapping[str, Any] | None = None,
    ) -> Self:
        """Read what `save` wrote. `prior` and `embedding` are needed as for `PosteriorEstimator.load`.

        Args:
            options: The estimator's from now on. The file keeps all but those that name a class.
        """
        with files.read_rounds(path, prior, embedding) as (prior, embedding, state):
            options = saved_options(state["options"]) if options is None else options
            settings = {"random_state": state["seed"], "options": options}
            estimator = PosteriorEstimator(prior, state["method"], embedding=embedding, **settings)
            rounds = cls(estimator, state["x_observed"], state["budget"])
            vars(rounds).update({name: state[name] for name in _SAVED})
            rounds._proposals = files.read_proposals(state["proposals"], rounds.prior)
        return rounds

    def _next_round(self) -> Tensor:
        from torchregress.inference.simulations import LEAST_SIMULATIONS

        size = max(math.ceil(self.budget / MOST_ROUNDS), LEAST_ROUND, LEAST_FOR_EACH_PARAMETER * self.prior.d)
        if len(self.theta) - self.n_failed < 3 * LEAST_SIMULATIONS:
            return self.prior.sample(self._fitting_budget(size))
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            # An early posterior may well be poor. Only the last one is the user's concern.
            draws = self._best_so_far().posterior(self._observed()).sample((POSTERIOR_DRAWS,))[:, 0].cpu()
        z = self.prior.encode(draws)
        proposal = Proposal.around(z[z.isfinite().all(1)], self.prior)
        size = self._fitting_budget(2 * self.sizes[-1] if self._settled(proposal) else size)
        broad = math.ceil(FROM_PRIOR * size)
        theta = Design(self.prior, [proposal], [broad, size - broad]).sample()
        self._proposals.append(proposal)
        self._counts.append(size - broad)
        return theta

    def _fitting_budget(self, size: int) -> int:
        """A round's size, with what it would leave if that is too little for another."""
        return size if self.remaining >= 1.5 * size else self.remaining

    def _settled(self, proposal: Proposal) -> bool:
        z = proposal.sample(POSTERIOR_DRAWS, self.prior)
        last = self._proposals[-1].log_ratio(z, self.prior) if self._proposals else 0
        return bool((proposal.log_ratio(z, self.prior) - last).median() < SETTLED)

    def _observed(self) -> Tensor:
        return self._kind.of(self.x, self.estimator.embedding).observations(self.x_observed)

    def _contenders(self) -> list[Approach]:
        """The approaches that the estimator allows, and that suit the observation and the simulations."""
        from torchregress.inference import training

        allowed, m = contenders(self.estimator.method), self._observed().shape[1]
        if m > 1:
            approach = min(allowed, key=lambda each: each.learns_prior)
            require_one_each(approach, m)
            return [approach]
        x = self.x[self._kind.succeeded(self.x)]
        x = x.reshape(len(x), -1)
        plain = self.estimator.embedding is None and not training.names_density(self.options)
        if plain and x.shape[1] <= MOST_ENTRIES and not training.has_ties(x[:, ~are_counts(x)]):
            return allowed
        return allowed[:1]

    def _best_so_far(self) -> Fitted:
        """A quick fit. If several approaches contend, it is the best on some of the latest round."""
        approaches, rows = self._contenders(), torch.ones(len(self.x), dtype=torch.bool)
        if len(approaches) == 1:
            return self._learn(approaches[0], rows)
        latest = torch.arange(len(rows))[-self.sizes[-1] :]
        held_out = latest[-min(int(HELD_OUT * len(latest)), MOST_HELD_OUT) :]
        rows[held_out] = False
        fits = [self._learn(approach, rows) for approach in approaches]
        held_out = held_out[self._near()[held_out]]
        for fitted in fits if len(held_out) else []:
            name = fitted.approach.name
            # Earlier rounds count too, but less, since the best approach can change as simulations gather.
            self._scores[name] = self._scores.get(name, 0) / 2 + self._score(fitted, held_out)
        return max(fits, key=lambda fitted: self._scores.get(fitted.approach.name, 0))

    def _score(self, fitted: Fitted, rows: Tensor) -> float:
        """The mean log-probability of picking a simulation's own parameters from among the latest ones."""
        posterior = fitted.posterior(self.x[rows, None])
        own = posterior.log_likelihood(self.theta[rows])
        rivals = posterior.log_likelihood(self.theta[-self.sizes[-1] :][-RIVALS:, None])
        scores = own - rivals.logsumexp(0) + math.log(len(rivals))
        return scores.nan_to_num(WORST_SCORE).clamp(min=WORST_SCORE).mean().item()

    def _near(self) -> Tensor:
        """Which simulations lie about as near the observation as the latest round's, (n,).

        Choosing by x alone leaves p(θ | x) as it is, so no mode is lost however far its parameters lie.
        """
        near = self._kind.succeeded(self.x)
        x, latest = self.x[near], (torch.arange(len(near)) >= len(near) - self.sizes[-1])[near]
        if self.estimator.embedding is not None or latest.sum() < LEAST_BUDGET:
            return near
        power = PowerTransform(list(x.shape[1:])).fit(x, self.prior.encode(self.theta[near]))
        offsets = (power(x) - power(self.x_observed)).abs().reshape(len(x), -1)
        smallest = offsets.where(offsets > 0, math.inf).amin(0)
        distances = (offsets / _quantile(offsets[latest], NEAR).maximum(smallest)).norm(dim=1)
        return near.masked_scatter(near, distances <= MARGIN * _quantile(distances[latest], NEAR))

    def _learn(self, approach: Approach, rows: Tensor, concluding: bool = False) -> Fitted:
        from torchregress.inference import training

        design = vicinity = None
        if self._proposals and approach.learns_prior:
            rows, design = rows & self._near(), self._design()
        elif self._proposals and self._observed().shape[1] == 1:
            # Choosing by x would bias a likelihood. Choosing by θ does not, and keeps all that came near.
            z = self.prior.encode(self.theta)
            vicinity = Vicinity.around(z[rows & self._near() & z.isfinite().all(1)])
            rows = rows & (vicinity.distance(z) <= 1)
        prior, embedding = self.estimator.prior, self.estimator.embedding
        purpose = training.CONCLUDING if concluding else training.GUIDING
        # An approximate likelihood is safe where it has had to beat another approach.
        purpose = purpose._replace(dequantise=len(self._contenders()) > 1)
        fitted = training.learn(
            approach, prior, self.theta[rows], self.x[rows], self.options, embedding, purpose
        )
        return replace(fitted, design=design, vicinity=vicinity)

    def _design(self) -> Design:
        """That of the rounds that have been told."""
        told = len(self._proposals) - (self._asked is not None)
        counts = self._counts[:told]
        return Design(self.prior, self._proposals[:told], [len(self.theta) - sum(counts), *counts])


_SAVED = ("budget", "x_observed", "theta", "x", "sizes", "_asked", "_counts", "_scores")


def seed_for(seed: int, purpose: str) -> int:
    """A seed unlike any that a user would give a simulator, whose noise must not repeat the parameters'."""
    return zlib.crc32(f"{purpose} {seed}".encode())


def _quantile(values: Tensor, level: float) -> Tensor:
    # `Tensor.quantile` refuses large inputs.
    return values.kthvalue(math.ceil(level * len(values)), 0).values
