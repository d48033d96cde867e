"""From simulations to amortised posteriors."""

import os
import warnings
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from torchregress.errors import InputError, unknown
from torchregress.inference.likelihoods import density_likelihood, ratio_likelihood
from torchregress.inference.summaries import Summaries, as_numbers
from torchregress.model import Model
from torchregress.posteriors.descriptions import describe, rebuild
from torchregress.posteriors.posterior import DirectPosterior, Posterior
from torchregress.posteriors.priors import Prior
from torchregress.storage import load_model, read_tensors, write_tensors
from torchregress.tables import Rows

METHODS: dict[str, dict[str, str]] = {
    "npe": {},
    "nle": {},
    "nre": {"method": "neural_ratio"},
    "contrastive": {"method": "contrastive_flow"},
}
LEAST_SIMULATIONS = 20

Priors = Distribution | Sequence[Distribution]


class PosteriorEstimator:
    """Learns p(θ | x) for every x at once, from pairs that a simulator made.

    Args:
        prior: A continuous torch distribution over a number or a vector, or a list of independent ones.
        method: What to learn: the posterior ("npe"), the likelihood ("nle"), or their ratio to the prior, by
            a classifier ("nre") or a flow ("contrastive"). The first two choose a mixture or a flow on
            validation rows. The last three accept several observations of one parameter.
        embedding: A network from simulations (n, ...) to summaries (n, size). A copy of it is trained.
        random_state: The seed. If it is None, one is drawn from torch's generator.
        options: The command line's dotted keys, such as {"method": "flow"} or {"method.members": 8}.

    Attributes:
        model_: The fitted network, in the prior's working coordinates.
        facts_: What the fit found: its `density`, `n_simulations`, `n_dropped` and `validation_loss`.

    Examples:
        >>> prior = torch.distributions.Normal(torch.zeros(2), 1.0)
        >>> theta = prior.sample((1000,))
        >>> estimator = PosteriorEstimator(prior, options={"trainer.max_epochs": 0})
        >>> posterior = estimator.fit(theta, theta + torch.randn(1000, 2)).posterior(torch.zeros(3, 2))
        >>> posterior.sample((100,)).shape
        torch.Size([100, 3, 2])
    """

    model_: Model

    def __init__(
        self,
        prior: Priors,
        method: str = "npe",
        *,
        embedding: nn.Module | None = None,
        random_state: int | None = None,
        options: Mapping[str, Any] | None = None,
    ) -> None:
        if method not in METHODS:
            raise unknown("method", method, METHODS)
        self.prior, self.method, self.embedding = prior, method, embedding
        self.random_state = random_state
        self.options = dict(options or {})
        self._prior = Prior(prior)
        if METHODS[method] and "method" in self.options:
            raise InputError(f"The option 'method' picks the density of npe or nle. Drop it for {method}.")

    def fit(self, theta: Any, x: Any) -> Self:
        """Train on parameters (n, d) and their simulations (n, ...). For "npe", θ must follow the prior."""
        from torchregress.inference.training import choose_coordinates, fit_simulations, train_embedding

        prior = Prior(self.prior)
        theta, x, dropped = self._usable(as_numbers("theta", theta), as_numbers("x", x))
        seed = int(torch.randint(2**31, ())) if self.random_state is None else self.random_state
        options = {"seed": seed} | METHODS[self.method] | self.options
        summaries = Summaries.of(x, self.embedding)
        if summaries.embedding is not None:
            summaries.vectors(x[:2])
            options["trainer.folds"] = 1
            train_embedding(summaries.embedding, summaries.scaled(x), prior.encode(theta), options)
        vectors = summaries.select(x)
        if self.method == "npe" and prior.boxed:
            prior = choose_coordinates([prior, Prior(self.prior, stretch=True)], vectors, theta, options)
        z = prior.encode(theta)
        fitted = fit_simulations(*((z, vectors) if self.method == "nle" else (vectors, z)), options)
        fitted.model.spec["data"]["posterior"] = True
        self.model_, self._summaries, self._prior = fitted.model, summaries, prior
        found = {
            "density": fitted.model.spec["method"]["name"],
            "n_simulations": len(z),
            "n_dropped": dropped,
        }
        self.facts_ = found | fitted.facts
        return self

    def posterior(self, x_observed: Any, particles: int | None = None) -> Posterior:
        """The posteriors of n observations (n, ...), or of m for each parameter, (n, m, ...).

        Args:
            particles: The size of the tempered sampler. More find narrower modes and sharpen `log_prob`.
        """
        self._require_fit()
        x = self._summaries(as_numbers("x_observed", x_observed))
        if self.method != "nle":
            self._warn_if_far(x)
        if self.method != "npe":
            likelihood = density_likelihood if self.method == "nle" else ratio_likelihood
            return Posterior(self._prior, likelihood(self.model_, x), len(x), particles)
        if x.shape[1] > 1:
            raise InputError(
                f"npe takes one observation of each parameter, not {x.shape[1]}. Use nle, nre or "
                "contrastive, or simulate whole sets and give an embedding."
            )
        return DirectPosterior(self._prior, self.model_.law(Rows.from_arrays(x[:, 0])), particles)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one file of plain data and tensors. It holds no class of yours, prior or embedding."""
        self._require_fit()
        own = {
            "method": self.method,
            "facts": self.facts_,
            "d": self._prior.d,
            "stretch": self._prior.stretch,
            "shape": self._summaries.shape,
            "embedded": self.embedding is not None,
            "summaries": dict(self._summaries.state_dict()),
        }
        with suppress(LookupError):
            own["prior"] = describe([factor.distribution for factor in self._prior.factors])
        state = dict(self.model_.state_dict())
        write_tensors(path, "model", {"spec": self.model_.spec, "state": state, "posterior": own})

    @classmethod
    def load(
        cls, path: str | os.PathLike[str], prior: Priors | None = None, embedding: nn.Module | None = None
    ) -> Self:
        """Read what `save` wrote. Nothing in the file is imported or run.

        Args:
            prior: The prior of training. Needed only if it is not built from torch's usual classes.
            embedding: A network like the one trained, if there was one. A copy gets the saved weights.
        """
        model, own = load_model(path), read_tensors(path, "model").get("posterior")
        if own is None:
            raise InputError(f"{path} holds a regression model. Open it with torchregress.load.")
        if prior is None and "prior" not in own:
            raise InputError(f"{path} was trained with a prior of your own class. Pass it again as prior=.")
        if own["embedded"] != (embedding is not None):
            raise InputError(
                f"{path} was trained with{'' if own['embedded'] else 'out'} an embedding. Load it so too."
            )
        estimator = cls(rebuild(own["prior"]) if prior is None else prior, own["method"], embedding=embedding)
        if estimator._prior.d != own["d"]:
            raise InputError(f"The prior has {estimator._prior.d} parameters, but {path} has {own['d']}.")
        estimator._prior = Prior(estimator.prior, own["stretch"])
        estimator.model_, estimator.facts_ = model, own["facts"]
        estimator._summaries = Summaries(own["shape"], len(own["summaries"]["varies"]), embedding)
        try:
            estimator._summaries.load_state_dict(own["summaries"])
        except RuntimeError as error:
            raise InputError(f"The embedding is not like the one in {path}. {error}") from None
        return estimator

    def _require_fit(self) -> None:
        if not hasattr(self, "model_"):
            raise InputError("This PosteriorEstimator is not fitted yet. Call fit(theta, x) first.")

    def _warn_if_far(self, x: Tensor) -> None:
        far = self.model_.encoder.far_outside(Rows.from_arrays(x.flatten(0, 1)).features)
        # Among many observations, a few lie beyond the simulations by chance.
        if far.mean() > 0.05:
            warnings.warn(
                f"{far.sum()} of {len(far)} observations lie far outside all the simulations, so their "
                "posteriors are guesses. Check their units, the prior and the simulator.",
                stacklevel=3,
            )

    def _usable(self, theta: Tensor, x: Tensor) -> tuple[Tensor, Tensor, int]:
        """The sound simulations, and how many were not sound."""
        theta, n, d = theta[:, None] if theta.ndim == 1 else theta, len(x), self._prior.d
        if theta.shape != (n, d):
            raise InputError(
                f"For this x and prior, theta must have shape {(n, d)}, not {tuple(theta.shape)}."
            )
        finite = theta.isfinite().all(1) & x.reshape(n, -1).isfinite().all(1)
        # A draw on a bound would have no place in the stretched coordinates.
        z = Prior(self.prior, stretch=True).encode(theta).cpu()
        usable = finite & self._prior.log_prob(theta).isfinite() & z.isfinite().all(1)
        # Rounding can put a rare draw on a bound, but no more than that.
        if (outside := int((finite & ~usable).sum())) > 0.01 * n:
            raise InputError(
                f"{outside} of {n} parameters lie outside the prior's support. Draw them from it."
            )
        if (count := int(usable.sum())) < LEAST_SIMULATIONS:
            raise InputError(
                f"Only {count} of {n} simulations are finite, and fitting needs {LEAST_SIMULATIONS}."
            )
        if count < n:
            bias = (
                ""
                if self.method == "npe"
                else " If failures depend on theta this biases the likelihood: use npe."
            )
            warnings.warn(
                f"Left out {n - count} of {n} simulations, as not finite or off the prior.{bias}",
                stacklevel=3,
            )
        return theta[usable], x[usable], n - count
